"""Times are the file's own or are marked as made up, and looking them up forgives rounding."""

import datetime
from fractions import Fraction
from struct import pack

import av
import clips
import crafted
import hooks
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import videoarray as va

SECONDS = np.array([0, 0.01, 0.02, 0.05, 0.06])
PIXELS = np.arange(5 * 4 * 8, dtype="u1").reshape(5, 4, 8)


def write_ser(path, seconds):
    head = b"LUCAM-RECORDER" + pack("<7i", 0, 0, 0, 8, 4, 8, 5) + bytes(136)
    stamps = (
        b"" if seconds is None else (np.int64(seconds * 10**7 + 0.5) + 638 * 10**15).astype("<i8").tobytes()
    )
    path.write_bytes(head + PIXELS.tobytes() + stamps)
    return path


def write_cine(path, seconds):
    """Recorded at 1,000 frames a second, by its header, and then thinned out."""
    setup = bytearray(0x2000)
    setup[140:144], setup[760:764], setup[768:772] = (
        b"ST" + pack("<H", len(setup)),
        pack("<I", 1),
        pack("<I", 1000),
    )
    blocks = pack("<IHH", 28, 1003, 1) + bytes(20)
    if seconds is not None:
        stamps = (np.uint64((seconds + 0.98) * 2**32) + np.uint64(1_700_000_000 << 32)) | np.uint64(3)
        blocks += pack("<IHH", 48, 1002, 0) + stamps.astype("<u8").tobytes()
    table = 84 + len(setup) + len(blocks)
    head = pack("<2s3HiIi4I8x", b"CI", 44, 0, 1, 0, 5, 0, 5, 44, 84, table)
    bitmap = pack("<IiiHHII16x", 40, 8, 4, 1, 8, 0, 32)
    offsets = (table + 40 + 40 * np.arange(5)).astype("<i8").tobytes()
    frames = b"".join(pack("<II", 8, 32) + frame.tobytes() for frame in PIXELS)
    path.write_bytes(head + bitmap + setup + blocks + offsets + frames)
    return path


@pytest.mark.parametrize(("name", "write"), [("a.ser", write_ser), ("a.cine", write_cine)])
def test_a_cameras_own_stamps_are_used_or_the_times_are_marked(name, write, tmp_path):
    video = va.VideoArray(write(tmp_path / name, SECONDS))
    np.testing.assert_allclose(video.times, SECONDS, atol=1e-8)
    assert not video.info.times_repaired and video.check().gaps.tolist() == [3]
    assert np.array_equal(video[:], PIXELS)
    for seconds in (None, SECONDS * 0, SECONDS[[0, 1, 1, 3, 4]]):
        assert va.VideoArray(write(tmp_path / name, seconds), index=False).info.times_repaired


def without_rate(path, codec, pix_fmt, change, **settings):
    path.write_bytes(change(clips.write(path, 5, codec, pix_fmt=pix_fmt, rate=25, **settings).read_bytes()))
    return path


def zeroed(data, *places):
    data = bytearray(data)
    for mark, offset, size in places:
        at = -1
        while (at := data.find(mark, at + 1)) >= 0:
            data[at + offset : at + offset + size] = bytes(size)
    return data


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "change"),
    [
        ("a.y4m", "rawvideo", "yuv420p", lambda data: data.replace(b" F25:1", b" F0:0")),
        ("a.avi", "mjpeg", "yuvj420p", lambda data: zeroed(data, (b"avih", 8, 4), (b"vids", 20, 8))),
        ("a.gif", "gif", "rgb8", lambda data: zeroed(data, (b"\x21\xf9\x04", 4, 2))),
    ],
)
def test_a_rate_that_ffmpeg_guessed_is_marked(name, codec, pix_fmt, change, tmp_path):
    assert not va.VideoArray(
        without_rate(tmp_path / name, codec, pix_fmt, bytes), index=False
    ).info.times_repaired
    assert va.VideoArray(
        without_rate(tmp_path / name, codec, pix_fmt, change), index=False
    ).info.times_repaired


@pytest.mark.parametrize(("codec", "pix_fmt"), [("mjpeg", "yuvj420p"), ("png", "rgb24")])
def test_pictures_in_a_row_have_no_times_of_their_own(codec, pix_fmt, tmp_path):
    video = va.VideoArray(clips.write(tmp_path / "a.bin2", 5, codec, pix_fmt=pix_fmt, container="image2pipe"))
    assert len(video) == 5 and video.info.times_repaired


def test_an_encoders_delay_in_an_avi_is_no_gap(tmp_path):
    packed = crafted.packed_b_frames(tmp_path / "packed.avi", 2)
    slots = [0, *range(3, 62)]
    video = va.VideoArray(crafted.mux(packed, tmp_path / "a.avi", crafted.payloads(packed), slots, slots))
    np.testing.assert_allclose(video.times, np.arange(60) / 30)
    assert not len(video.check().gaps) and video.info.times_repaired
    dropped = clips.write(tmp_path / "dropped.avi", 60, "mpeg4", pts=slots)
    assert va.VideoArray(dropped).check().gaps.tolist() == [1]


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "flv", "ts", "avi"])
@pytest.mark.parametrize("rate", [24, 30, Fraction(30000, 1001), 120], ids=str)
def test_rounding_is_forgiven_and_nothing_else(suffix, rate, tmp_path):
    video, numbers = va.VideoArray(clips.write(tmp_path / f"a.{suffix}", 90, rate=rate)), np.arange(90)
    spans = (video.times * 1e9).round().astype("m8[ns]")
    for seconds in (
        *(numbers / float(rate), np.float32(numbers / float(rate)), video.times.astype("f4")),
        *(spans, spans.astype("m8[us]"), spans.astype("m8[ms]"), pd.to_timedelta(spans)),
        *((numbers + share) / float(rate) for share in (0.2, 0.7)),
    ):
        assert np.array_equal(video.frame_at(seconds), numbers)


def test_an_exact_clock_forgives_nothing(clip):
    video = va.VideoArray(clip)
    assert np.array_equal(video.frame_at(video.times[1:] - 1e-6), np.arange(119))


def test_time_spans_keep_their_units(clip):
    video = va.VideoArray(clip)
    assert video.frame_at(np.timedelta64(10, "ms")) == 0
    for span in (np.timedelta64(2, "s"), datetime.timedelta(seconds=2), pd.Timedelta("2s")):
        assert video.frame_at(span) == 60 and type(video.frame_at(span)) is int
        assert video.frame_at([span, span / 2]).tolist() == [60, 30]
    for span in (np.timedelta64(1, "m"), np.timedelta64("NaT", "s"), -datetime.timedelta(seconds=1)):
        with pytest.raises(ValueError, match="outside the video"):
            video.frame_at(span)


@pytest.mark.parametrize(
    "moment",
    [
        np.datetime64("1970-01-01T00:00:01"),
        datetime.datetime(2020, 1, 1),
        np.array([1], "m8[M]"),
        [1.0, datetime.timedelta(1)],
    ],
    ids=str,
)
def test_what_is_neither_seconds_nor_a_span_is_refused(clip, moment):
    with pytest.raises(TypeError, match="time span"):
        va.VideoArray(clip).frame_at(moment)


def held(path, codec, ticks=30, pix_fmt="yuv420p", options=None, container_options=None):
    """Eight frames at 10 fps, of which the last lasts so many tenths of a second."""
    with av.open(str(path), "w", container_options=container_options or {}) as out:
        stream = out.add_stream(codec, 10, options)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 48, 64, pix_fmt
        packets = []
        for number in range(8):
            frame = av.VideoFrame.from_ndarray(clips.draw(number)).reformat(format=pix_fmt)
            frame.pts, frame.time_base = number, Fraction(1, 10)
            packets += stream.encode(frame)
        for packet in [*packets, *stream.encode()]:
            packet.duration = ticks if packet.pts == 7 else 1
            out.mux(packet)
        if path.suffix == ".avi" and ticks > 1:
            empty = av.Packet(0)
            empty.stream, empty.time_base, empty.pts, empty.dts = stream, Fraction(1, 10), *[6 + ticks] * 2
            out.mux(empty)
    return path


HELD = {
    "a.mp4": {"codec": "libx264", "options": {"bf": "0"}},
    "reordered.mp4": {"codec": "libx264", "options": {"x264-params": "bframes=3:b-adapt=0"}},
    "fragmented.mp4": {"codec": "mpeg4", "container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mov": {"codec": "png", "pix_fmt": "rgb24"},
    "a.mkv": {"codec": "libx264"},
    "a.webm": {"codec": "libvpx"},
    "a.avi": {"codec": "mpeg4"},
    "a.gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


@pytest.mark.parametrize("name", HELD)
def test_the_last_frame_lasts_as_the_file_says(name, tmp_path):
    video = va.VideoArray(held(path := tmp_path / name, **HELD[name]))
    assert len(video) == 8 and video.info.duration_seconds == pytest.approx(3.7)
    assert video.frame_at(3.6) == 7 and video.check().ok
    assert va.VideoArray([path, path]).times[8] == pytest.approx(3.7)
    plain = va.VideoArray(held(tmp_path / f"plain_{name}", ticks=1, **HELD[name]))
    assert (plain.info.duration_seconds, plain.fps) == (0.8, 10)


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
@pytest.mark.parametrize("last", [20, 120, 3000])
def test_the_last_frame_of_an_animation_has_its_own_delay(name, last, tmp_path):
    first, *rest = (Image.fromarray(clips.draw(number)) for number in range(4))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=[100, 100, 100, last])
    assert va.VideoArray(tmp_path / name).info.duration_seconds == pytest.approx(0.3 + last / 1000)


@pytest.mark.parametrize(
    ("name", "ticks", "scans"),
    [
        ("a.mp4", 30, 0),
        ("reordered.mp4", 30, 0),
        ("a.avi", 30, 0),
        ("a.mkv", 1, 0),
        ("a.mkv", 30, 1),
        ("a.gif", 30, 1),
    ],
)
def test_an_index_without_the_last_frames_duration_is_brought_up_to_date(
    name, ticks, scans, tmp_path, counts
):
    path, store = held(tmp_path / name, ticks=ticks, **HELD[name]), tmp_path / "index.zarr"
    with pytest.MonkeyPatch.context() as as_released:
        hooks.give_last_frames_the_usual_step(as_released)
        assert va.VideoArray(path, index=store).info.duration_seconds == pytest.approx(0.8)
    counts.scans.clear()
    assert va.VideoArray(path, index=store).info.duration_seconds == pytest.approx(0.7 + ticks / 10)
    assert len(counts.scans) == scans
