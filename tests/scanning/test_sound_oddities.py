"""Files that are odd but sound are read as they are meant, and never called damaged or cut short."""

import re

import av
import clips
import crafted
import dask
import mp4_boxes
import numpy as np
import pytest
from PIL import ExifTags, Image

import videoarray as va

FRAGMENTS = {"movflags": "frag_keyframe+empty_moov+default_base_moof+skip_trailer"}


def assert_sound_and_exact(path, truth, **options):
    video = va.VideoArray(path, errors="raise", **options)
    assert len(video) == len(truth) and video.check().ok
    for threads in (1, 4):
        with dask.config.set({"videoarray.threads": threads}):
            for number in np.random.default_rng(threads).permutation(len(truth)).tolist():
                assert np.array_equal(video[number], truth[number]), f"frame {number}"
            assert np.array_equal(video[:], truth) and np.array_equal(list(video), truth)
    return video


@pytest.fixture(scope="module")
def fragments(tmp_path_factory):
    path = clips.write(tmp_path_factory.mktemp("fragments") / "a.mp4", 48, container_options=FRAGMENTS)
    return mp4_boxes.split(path.read_bytes()), clips.play(path)


@pytest.mark.parametrize("kind", [b"pdin", b"gps ", b"\xa9xyz"])
@pytest.mark.parametrize("at", [0, 1, 2, 6, 10])
def test_unknown_boxes_in_a_fragmented_mp4_are_skipped(fragments, kind, at, tmp_path):
    boxes, truth = fragments
    assert len(boxes) == 10
    unknown = [(kind, bytes(12)), (b"abcd", b"")]
    (path := tmp_path / "a.mp4").write_bytes(mp4_boxes.join([*boxes[:at], *unknown, *boxes[at:]]))
    assert_sound_and_exact(path, truth)


def test_a_fragment_that_lost_its_name_is_no_unknown_box(fragments, tmp_path):
    boxes, _ = fragments
    (path := tmp_path / "a.mp4").write_bytes(mp4_boxes.join([*boxes[:4], (b"mxof", boxes[4][1]), *boxes[5:]]))
    assert "lost frames" in str(va.VideoArray(path).check())


def test_the_parts_of_an_hls_stream_ask_to_be_joined(fragments, tmp_path):
    boxes, _ = fragments
    (tmp_path / "init.mp4").write_bytes(mp4_boxes.join(boxes[:2]))
    (tmp_path / "0.m4s").write_bytes(mp4_boxes.join(boxes[2:4]))
    for source in (tmp_path, tmp_path / "0.m4s"):
        with pytest.raises(va.VideoError, match="Join the init file and its"):
            va.VideoArray(source)


@pytest.mark.parametrize("suffix", ["hevc", "mp4", "mkv", "ts"])
@pytest.mark.parametrize(
    "how", ["end of sequence", "end, in the keyframe's packet", "no output of prior pictures"]
)
def test_pictures_that_hevc_discards_are_no_frames(how, suffix, tmp_path):
    is_open = "prior" not in how
    params = f"open-gop={int(is_open)}:repeat-headers=1"
    plain = clips.write(tmp_path / f"plain.{suffix}", 56, "libx265", gop=14, params=params)
    keys = [number for number, (_, is_key) in enumerate(crafted.payloads(plain)) if is_key]
    end = b"\0\0\0" + (b"\2" if suffix in ("mp4", "mkv") else b"\1") + b"\x48\x01"

    def change(number, data):
        if number == keys[2] and not is_open:
            at = (
                list(
                    re.finditer(
                        b"[\x26\x28]\x01[\x80-\xbf]",
                        data[: data.index(b"\x01\xaf") + 2 if b"\x01\xaf" in data else None],
                    )
                )[-1].end()
                - 1
            )
            return data[:at] + bytes([data[at] | 0x40]) + data[at + 1 :]
        if number == keys[2] and "packet" in how:
            return end + data
        return data + end * (number == keys[2] - 1 and how == "end of sequence")

    path = tmp_path / f"a.{suffix}"
    if suffix == "hevc":
        path.write_bytes(b"".join(change(n, data) for n, (data, _) in enumerate(crafted.payloads(plain))))
    else:
        clips.remux(plain, path, lambda n, packet: crafted.packet_like(packet, change(n, bytes(packet))))
    truth = clips.play(path)
    assert len(truth) < 56
    video = assert_sound_and_exact(path, truth)
    if suffix != "hevc":
        np.testing.assert_allclose(video.times * 30, clips.numbers_of(truth), atol=0.05)


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_the_alpha_beside_vp8_and_vp9(codec, tmp_path):
    alphas = [np.roll(np.tile(np.arange(64, dtype="u1") * 4, (48, 1)), 2 * number, 1) for number in range(30)]
    with av.open(str(path := tmp_path / "a.webm"), "w") as out:
        stream = out.add_stream(codec, 30, {"auto-alt-ref": "0", "crf": "4", "b": "2M", "cpu-used": "4"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt, context.gop_size = 48, 64, "yuva420p", 10
        for number, alpha in enumerate(alphas):
            out.mux(
                stream.encode(
                    av.VideoFrame.from_ndarray(np.dstack([clips.draw(number), alpha]), format="rgba")
                )
            )
        out.mux(stream.encode())
    decoder = av.CodecContext.create(codec, "r")
    with av.open(str(path)) as container:
        truth = np.array([f.to_ndarray(format="rgba") for p in container.demux() for f in decoder.decode(p)])
    assert np.abs(truth[..., 3] - np.array(alphas, float)).mean() < 3
    assert_sound_and_exact(path, truth, format="rgba")
    assert_sound_and_exact(path, clips.play(path))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_clean_aperture_is_a_crop_of_whole_frames(clip, degrees, tmp_path):
    turned = clips.remux(clip, tmp_path / "turned.mp4", prepare=lambda s: s.set_display_rotation(degrees))
    path = mp4_boxes.with_aperture(turned, tmp_path / "a.mp4", 48, 36, right=4, down=-2)
    video, shown = va.VideoArray(path), va.VideoArray(clip)[5][4:40, 12:60]
    assert np.array_equal(video[5], np.rot90(va.VideoArray(clip)[5], degrees // 90))
    assert np.array_equal(video[5][video.info.crop], np.rot90(shown, degrees // 90))
    assert va.VideoArray(path, rotate=False, width=32).info.crop == (slice(2, 20), slice(6, 30))


def test_matroskas_crop(clip, tmp_path):
    """The muxer cannot be told a crop, so one takes the place of the track's colour element."""

    def tag(stream):
        context = stream.codec_context
        context.color_range, context.colorspace, context.color_primaries, context.color_trc = 1, 1, 1, 1

    path = clips.write(tmp_path / "a.mkv", 3, "ffv1", prepare=tag, container_options={"write_crc32": "0"})
    data = path.read_bytes()
    at = data.index(b"\x55\xb0")
    size, crop = 3 + (data[at + 2] & 127), b"\x54\xbb\x81\x02\x54\xdd\x81\x06"
    padding = b"\xec" + bytes([0x80 | size - len(crop) - 2]) + bytes(size - len(crop) - 2)
    path.write_bytes(data[:at] + crop + padding + data[at + size :])
    assert va.VideoArray(path).info.crop == (slice(2, 48), slice(0, 58))


def test_no_crop_or_one_that_does_not_fit_is_the_whole_frame(clip, tmp_path):
    for path in (clip, mp4_boxes.with_aperture(clip, tmp_path / "a.mp4", 80, 36)):
        assert va.VideoArray(path).info.crop == (slice(0, 48), slice(0, 64))


@pytest.mark.parametrize("suffix", ["avi", "mov"])
def test_an_unknown_codec_is_named_by_its_tag(suffix, tmp_path):
    path = clips.write(tmp_path / f"a.{suffix}", 3, "cinepak", pix_fmt="rgb24")
    path.write_bytes(path.read_bytes().replace(b"cvid", b"Y16 "))
    with pytest.raises(va.VideoError, match="its tag is 'Y16 '"):
        va.VideoArray(path)


def test_a_tag_that_is_not_utf_8_is_still_text(tmp_path):
    data = clips.write(tmp_path / "a.avi", 2, "mpeg4").read_bytes()
    tags = va.VideoArray(data.replace(b"Lavf", b"caf\xe9")).info.tags
    assert [tag[:4] for tag in tags.values()] == ["caf\ufffd"]


def test_pictures_with_exif_open_and_are_turned(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (64, 48)).save(path := tmp_path / "camera.mjpeg", "JPEG", exif=exif)
    path.write_bytes(path.read_bytes() * 3)
    assert va.VideoArray(path).shape == (3, 64, 48, 3)
