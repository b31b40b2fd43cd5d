import base64
import io
import re
import sys
from html.parser import HTMLParser

import clips
import dask.array as da
import numpy as np
import pytest
import tifffile
from PIL import Image

import videoarray as va
from videoarray._decoding.decoder import Decoder


class Card(HTMLParser):
    def __init__(self, video):
        super().__init__()
        self.elements, self.text, self.html = [], "", video._repr_html_()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def thumbnails(self):
        return {
            int(image["alt"].split()[1]): np.asarray(
                Image.open(io.BytesIO(base64.b64decode(image["src"].split(",")[1])))
            )
            for tag, image in self.elements
            if tag == "img"
        }

    @property
    def timeline(self):
        """Where the keyframes and the gaps begin, as fractions of the width."""
        paths = [path["d"] for tag, path in self.elements if tag == "path"]
        return [[float(x) / 720 for x in re.findall(r"M([\d.]+)", path)] for path in paths]


def test_the_text_repr_is_one_line(clip):
    assert repr(va.VideoArray(clip)) == "<VideoArray 'clip.mp4' (120, 48, 64, 3) uint8, h264, 30 fps, 4.00 s>"


def test_the_card_gives_the_facts(clip):
    text = Card(va.VideoArray(clip)).text
    for fact in ("clip.mp4", "(120, 48, 64, 3) uint8", "4.00 s at 30 fps", "h264 yuv420p", "at most 12"):
        assert fact in text


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("plain.mp4", {}),
        ("open_gop.mp4", {"params": "open-gop=1"}),
        ("hevc.mkv", {"codec": "libx265"}),
        ("stream.ts", {"codec": "mpeg2video", "options": {"bf": "2"}}),
        ("b_frames.avi", {}),
        ("gray16.mkv", {"codec": "ffv1", "pix_fmt": "gray16le"}),
    ],
)
def test_each_thumbnail_is_the_keyframe_that_it_names(tmp_path, name, kind):
    video = va.VideoArray(clips.write(tmp_path / name, 84, **kind))
    thumbnails = Card(video).thumbnails
    assert len(thumbnails) == 6
    assert set(thumbnails) <= set(video.keyframes)
    assert clips.numbers_of(thumbnails.values()) == list(thumbnails)
    assert max(thumbnails) >= 72


@pytest.mark.parametrize("name", ["camera.mkv", "camera.tif"])
@pytest.mark.parametrize("channels", [0, slice(None)], ids=["gray", "rgb"])
def test_12_bits_in_a_16_bit_file_are_visible(tmp_path, name, channels):
    frames = np.stack([clips.draw(number) for number in range(6)]).astype(np.uint16)[..., channels] * 16
    if name.endswith(".tif"):
        tifffile.imwrite(tmp_path / name, frames, photometric="rgb" if frames.ndim == 4 else "minisblack")
    else:
        va.imwrite(tmp_path / name, frames, fps=30, lossless=True, progress=False)
    thumbnails = Card(va.VideoArray(tmp_path / name)).thumbnails
    assert thumbnails and clips.numbers_of(thumbnails.values()) == list(thumbnails)
    assert all(np.percentile(picture, 99) > 200 and picture.min() < 30 for picture in thumbnails.values())


def test_an_hour_costs_a_few_keyframes_and_kilobytes(clip, tmp_path, monkeypatch):
    video = va.VideoArray(clips.remux(clip, tmp_path / "hour.mp4", repeats=900))
    real, pictures = Decoder.decode, []

    def decode(self, packet):
        pictures.extend(decoded := real(self, packet))
        return decoded

    monkeypatch.setattr(Decoder, "decode", decode)
    card = Card(video)
    assert 6 <= len(pictures) <= 12
    assert all(picture.key_frame for picture in pictures)
    assert "1:00:00" in card.text
    assert len(card.html) < 80_000


def test_the_timeline_marks_keyframes_and_gaps(tmp_path):
    path = clips.write(tmp_path / "gap.mp4", 48, pts=[*range(30), *range(42, 60)])
    card = Card(va.VideoArray(path))
    keyframes, gaps = card.timeline
    assert keyframes == pytest.approx(np.array([0, 12, 24, 48]) / 60, abs=0.02)
    assert gaps == pytest.approx([29 / 60], abs=0.02)
    assert "1 gap" in card.text


def test_one_frame_makes_a_card(tmp_path):
    card = Card(va.VideoArray(clips.write(tmp_path / "still.mp4", 1)))
    assert list(card.thumbnails) == [0]
    assert "keyframes1sound" in card.text


def test_the_card_counts_in_good_grammar(tmp_path):
    path = clips.write(tmp_path / "gap.mkv", 9, "mjpeg", pix_fmt="yuvj420p", pts=[*range(8), 20])
    text = Card(va.VideoArray(path)).text
    assert "9, at most 1 frame apart" in text and ", 1 gapcoding" in text


def test_few_keyframes_give_six_thumbnails_from_one_decoding(tmp_path, counts):
    video = va.VideoArray(clips.write(tmp_path / "short.mp4", 390, gop=250))
    assert video.keyframes.tolist() == [0, 250]
    counts.packets.clear()
    thumbnails = Card(video).thumbnails
    assert clips.numbers_of(thumbnails.values()) == list(thumbnails) == [0, 78, 156, 233, 311, 389]
    assert len(counts.packets) <= 400


def test_a_long_video_with_one_keyframe_is_not_decoded_to_its_end(tmp_path, counts):
    video = va.VideoArray(clips.write(tmp_path / "long.mp4", 1500, gop=1500))
    counts.packets.clear()
    assert list(Card(video).thumbnails) == [0, 200, 400, 599, 799, 999]
    assert len(counts.packets) <= 1010


def test_damage_or_a_lost_file_costs_only_thumbnails(tmp_path):
    path = clips.write(tmp_path / "garbled.mp4", 72)
    video = va.VideoArray(clips.overwrite(path, *clips.packet_spans(path)[24]), errors="raise")
    assert list(Card(video).thumbnails) == [0, 12, 36, 48, 60]
    path.unlink()
    card = Card(video)
    assert not card.thumbnails
    assert "(72, 48, 64, 3)" in card.text


def test_names_and_tags_are_escaped(tmp_path):
    name = "a&amp;b.mkv" if sys.platform == "win32" else "<img src=x onerror=alert(1)>\n.mkv"
    tags = {"title": "</td><script>alert(1)</script>\x1b", "<IFRAME>": "$5 and $6"}
    path = clips.write(tmp_path / name, 3, prepare=lambda stream: stream.metadata.update(tags))
    video = va.VideoArray(path)
    card = Card(video)
    assert [tag for tag, _ in card.elements if tag in ("img", "script", "iframe")] == [
        "img"
    ] * 3  # its thumbnails
    for text in (name.replace("\n", r"\n"), r"</td><script>alert(1)</script>\x1b", "<IFRAME>", "$5 and $6"):
        assert text in card.text
    assert "$5 and $" not in card.html  # Jupyter would typeset it
    assert repr(video).isprintable()


def test_the_dask_array_keeps_its_own_picture(clip, counts):
    frames = va.imread(clip, chunks="gop")
    counts.packets.clear()
    plain = da.empty(frames.shape, dtype=frames.dtype, chunks=frames.chunks)
    assert plain.to_svg(size=120) in frames._repr_html_()
    assert not counts.packets
