import copy
import dataclasses
import os
import pickle
import subprocess
import sys
from fractions import Fraction

import av
import clips
import dask
import numpy as np
import pytest

import videoarray as va


def test_shape_times_and_facts(clip, truth):
    video = va.VideoArray(clip)
    assert (video.shape, video.dtype, video.ndim, video.size, len(video)) == (
        truth.shape,
        "uint8",
        4,
        truth.size,
        120,
    )
    np.testing.assert_allclose(video.times, np.arange(120) / 30)
    assert video.keyframes.tolist() == list(range(0, 120, 12))
    assert video.fps == 30
    info = video.info
    assert (info.codec, info.pixel_format, info.duration_seconds, info.rotation) == ("h264", "yuv420p", 4, 0)
    assert (info.sample_aspect_ratio, info.times_repaired) == (Fraction(1), False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.codec = "other"


@pytest.mark.parametrize("threads", [1, 3])
def test_every_way_of_reading_gives_the_frames_that_play(clip, truth, long_gops, threads):
    with dask.config.set({"videoarray.threads": threads}):
        video = va.VideoArray(clip)
        assert clips.numbers_of(truth) == list(range(120))
        np.testing.assert_array_equal(np.asarray(video), truth)
        np.testing.assert_array_equal(list(video), truth)
        np.testing.assert_array_equal(list(reversed(video)), truth[::-1])
        np.testing.assert_array_equal(va.VideoArray(long_gops)[150:450:7], clips.play(long_gops)[150:450:7])


@pytest.mark.parametrize("format", [None, "luma", "gray"])
def test_a_frame_is_the_users_own(clip, format):
    video = va.VideoArray(clip, format=format)
    first = video[5]
    expected = first.copy()
    assert first.flags.c_contiguous
    first[:] = 0
    np.testing.assert_array_equal(video[5], expected)


def test_frame_at(clip):
    video = va.VideoArray(clip)
    assert video.frame_at(0) == 0 and type(video.frame_at(1.0)) is int
    assert video.frame_at(np.arange(120) * (1 / 30)).tolist() == list(range(120))
    assert video.frame_at([0.05, 3.999]).tolist() == [1, 119]
    for outside in (-0.01, 4.0, np.nan, [1, 9]):
        with pytest.raises(ValueError, match="outside the video"):
            video.frame_at(outside)


@pytest.mark.parametrize("key", [120, -121, [0, 120], (0, 48), np.ones(7, bool), (0, 0, 0, 0, 0), 1.5, "a"])
def test_a_bad_index_is_an_index_error(clip, key):
    with pytest.raises(IndexError):
        va.VideoArray(clip)[key]


def test_it_pickles_small_whatever_the_length(clip, tmp_path):
    long = va.VideoArray(clips.remux(clip, tmp_path / "long.mp4", repeats=100))
    pickled = pickle.dumps(long)
    assert len(pickled) < 1500
    assert clips.number_of(pickle.loads(pickled)[-3]) == 117
    assert clips.number_of(copy.deepcopy(long)[121]) == 1


def test_closing_frees_decoders_and_leaves_it_readable(long_gops, counts):
    with va.VideoArray(long_gops) as video:
        video[50]
    assert clips.number_of(video[51]) == 51
    assert len(counts.seeks) == 2


def test_opening_decodes_a_few_packets(long_gops, counts):
    va.imread(long_gops)
    assert 0 < len(counts.scanned_packets) <= 6 and not counts.packets


def test_a_read_that_cannot_fit_fails_at_once_with_the_numbers(clip, counts):
    with dask.config.set({"videoarray.max-read": "100kB"}):
        for array in (va.VideoArray(clip), va.imread(clip)):
            with pytest.raises(MemoryError, match=r"\(120, 48, 64, 3\) takes 1\.05 MiB.*97\.66 kiB"):
                np.asarray(array)
        with pytest.raises(MemoryError, match=r"np\.median\(video\.to_dask\(\)"):
            np.median(va.VideoArray(clip), axis=0)
        assert not counts.packets


@pytest.mark.parametrize(
    ("option", "allowed"),
    [
        ({"format": "rgb"}, "'rgb24', 'bgr24'"),
        ({"errors": "ignore"}, "'warn', 'raise'"),
        ({"height": 0}, "1 or more"),
        ({"width": 2.5}, "whole number"),
        ({"stream": -1}, "0 or more"),
        ({"rotate": 90}, "True, False"),
        ({"index": True}, "a zarr Store, False or None"),
        ({"frame_cache": 3}, "a zarr Store, True or None"),
        ({"chunks": "big"}, "'auto', 'gop'"),
        ({"chunks": 0}, "'auto', 'gop'"),
        ({"chunks": (1, 2)}, "'auto', 'gop'"),
    ],
)
def test_a_wrong_option_names_the_allowed_values_before_any_io(option, allowed):
    with pytest.raises(ValueError, match=allowed):
        va.imread("no such file.mp4", **option)


def audio_only(path):
    with av.open(str(path), "w") as out:
        stream = out.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f4"), "fltp", "mono")
        frame.sample_rate = 8000
        out.mux([*stream.encode(frame), *stream.encode()])


def unfinished(path):
    data = clips.write(path).read_bytes()
    path.write_bytes(data[: data.rindex(b"moov") - 4])


def unknown_codec(path):
    path.write_bytes(clips.write(path, codec="mpeg4").read_bytes().replace(b"FMP4", b"QQ99"))


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("empty.mp4", lambda path: path.touch(), "empty. Check"),
        ("notes.txt", lambda path: path.write_text("some words\n" * 500), "not a video.*Give the path"),
        ("notes.mp4", lambda path: path.write_text("some words\n" * 500), "not a video.*Give the path"),
        ("sound.mp4", audio_only, r"no video stream \(it holds audio\). Check"),
        ("unfinished.mp4", unfinished, "no moov.*never finished. Copy it again"),
        ("odd.avi", unknown_codec, "no decoder.*Upgrade av"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause_and_what_to_do(tmp_path, name, make, cause):
    make(tmp_path / name)
    with pytest.raises(va.VideoError, match=f"{name}: .*{cause}"):
        va.imread(tmp_path / name)


@pytest.mark.parametrize(
    "name", ["absent.mp4", "absent[1].mp4", "no/such/*.mp4", r"C:\videos\absent.mp4", "C://absent.mp4"]
)
def test_a_missing_file(name):
    with pytest.raises(FileNotFoundError):
        va.imread(name)


@pytest.mark.parametrize(
    "name",
    ["a b.mp4", "caf\u00e9 \u9f20.mp4", "take[1].mp4", "100%d%20.mp4", "concat:a.mp4", "a::b.mp4", "*.mp4"],
)
def test_an_existing_name_is_never_a_glob_or_a_protocol(clip, tmp_path, monkeypatch, name):
    if os.name == "nt" and {":", "*"} & set(name):
        pytest.skip("Windows has no such names")
    clips.write(tmp_path / "take1.mp4", 3)
    (tmp_path / name).write_bytes(clip.read_bytes())
    monkeypatch.chdir(tmp_path)
    video = va.VideoArray(name)
    monkeypatch.chdir(clip.parent)
    assert len(video) == 120 and clips.number_of(video[77]) == 77


def test_streams_count_from_zero_and_cover_art_is_none_of_them(tmp_path):
    with av.open(str(tmp_path / "two.mp4"), "w") as out:
        cover = out.add_stream("mjpeg", 30, height=480, width=640, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        streams = [out.add_stream("libx264", 30, height=48, width=64) for _ in range(2)]
        out.mux(
            [*cover.encode(av.VideoFrame.from_ndarray(clips.draw(9, 480, 640), "rgb24")), *cover.encode()]
        )
        for first, stream in zip((0, 100), streams, strict=True):
            for number in range(10):
                out.mux(stream.encode(av.VideoFrame.from_ndarray(clips.draw(first + number), "rgb24")))
            out.mux(stream.encode())
    assert va.VideoArray(tmp_path / "two.mp4").shape == (10, 48, 64, 3)
    assert [clips.number_of(va.VideoArray(tmp_path / "two.mp4", stream=n)[3]) for n in (0, 1, 0)] == [
        3,
        103,
        3,
    ]
    with pytest.raises(ValueError, match="from 0 to 1"):
        va.VideoArray(tmp_path / "two.mp4", stream=2)


@pytest.mark.small_files
def test_importing_and_reading_load_no_heavy_adapter(clip):
    heavy = {"xarray", "zarr", "napari", "distributed", "dask.array"}
    reading = f"v = videoarray.VideoArray({str(clip)!r}); v[3], v[::9], list(v), v.info, repr(v)"
    code = f"import sys, videoarray; {reading}; print(list({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("opener", [va.VideoArray, va.imread])
def test_frames_in_place_of_a_source_are_refused_before_any_is_decoded(clip, counts, opener):
    video = va.VideoArray(clip)
    counts.packets.clear()
    for frames in (video, video.to_dask(), video.to_xarray()):
        with pytest.raises(TypeError, match=f"not {type(frames).__name__}. .*to_dask"):
            opener(frames)
    assert not counts.packets
