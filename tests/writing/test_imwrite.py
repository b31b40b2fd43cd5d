"""`imwrite`, held against a plain PyAV decode."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from fractions import Fraction

import av
import clips
import dask
import dask.array as da
import fsspec
import hooks
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import videoarray as va

FRAMES = np.stack([clips.draw(number) for number in range(30)])
PRECISION = {"mp4": 6e-6, "mov": 6e-6, "mkv": 5.01e-4, "webm": 5.01e-4, "avi": 1e-6, "gif": 5.01e-3}
TIMES = {
    "even": np.arange(30) * 1001 / 30000,
    "gaps": np.r_[0:9, 14:33, 50, 300] / 25,
    "uneven": 1.7e9 + np.cumsum(np.random.default_rng(0).uniform(0.03, 0.2, 30)),
}


def write(path, frames, **options):
    va.imwrite(path, frames, progress=False, **options)
    return path


def played(path):
    """The numbers in the pictures, and their times."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    return [clips.number_of(frame.to_ndarray(format="rgb24")) for frame in frames], [
        frame.time for frame in frames
    ]


@pytest.mark.parametrize("times", TIMES)
@pytest.mark.parametrize("extension", PRECISION)
def test_the_same_frames_and_times(tmp_path, extension, times):
    path, given = tmp_path / f"a.{extension}", TIMES[times]
    if (extension, times) == ("avi", "uneven"):
        with pytest.raises(ValueError, match="only an even rate"):
            write(path, FRAMES, times=given)
        return
    numbers, found = played(write(path, FRAMES, times=given))
    video = va.VideoArray(path)
    assert numbers == clips.numbers_of(video) == list(range(30))
    assert_allclose([found, video.times], [given - given[0]] * 2, rtol=0, atol=PRECISION[extension])
    assert video.check().ok and os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("count", [1, 2, 3, 15])
@pytest.mark.parametrize("extension", PRECISION)
def test_a_few_frames(tmp_path, extension, count):
    assert played(write(tmp_path / f"a.{extension}", iter(FRAMES[:count]), fps=10))[0] == list(range(count))
    assert va.VideoArray(tmp_path / f"a.{extension}").info.duration_seconds == pytest.approx(count / 10)


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "mpeg4", "mjpeg", "prores", "png"])
def test_colours_come_back_with_each_codec(tmp_path, codec):
    colours = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255] * 3, [0] * 3, [40, 130, 200]], "u1")
    path = write(
        tmp_path / ("a.mp4" if codec == "vp9" else "a.mov"),
        np.tile(colours[:, None, None], (1, 64, 64, 1)),
        fps=29.97,
        codec=codec,
    )
    assert_allclose(va.VideoArray(path)[:, 9, 9], colours, atol=4)


def test_the_default_is_what_players_want(clip, truth, tmp_path):
    data = write(path := tmp_path / "a.mp4", truth, fps=30).read_bytes()
    with av.open(str(path)) as container:
        context = container.streams.video[0].codec_context
        assert (context.name, context.pix_fmt, context.profile, context.framerate) == (
            "h264",
            "yuv420p",
            "High",
            30,
        )
        assert (context.colorspace, context.color_range, context.color_primaries, context.color_trc) == (
            1,
            1,
            1,
            1,
        )
    assert data.index(b"moov") < data.index(b"mdat") and va.VideoArray(path).keyframes.tolist() == [
        0,
        30,
        60,
        90,
    ]
    assert va.VideoArray(write(tmp_path / "b.mp4", clip, gop=50, crf=40)).keyframes.tolist() == [0, 50, 100]
    assert (tmp_path / "b.mp4").stat().st_size < len(data) / 2


@pytest.mark.parametrize("extension", ["mp4", "mov", "mkv", "avi"])
@pytest.mark.parametrize("size", [(1, 1), (33, 17), (48, 64)])
@pytest.mark.parametrize(
    ("dtype", "format"), [("u1", None), ("u2", None), ("u1", "rgb24"), (">u2", "rgb48"), ("u1", "rgba")]
)
def test_lossless_gives_back_every_bit(tmp_path, extension, size, dtype, format):
    channels = {None: (), "rgba": (4,)}.get(format, (3,))
    frames = (
        np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, (4, *size, *channels)).astype(dtype)
    )
    path = write(tmp_path / f"a.{extension}", frames, fps=10, lossless=True)
    assert_array_equal(va.VideoArray(path, format=format)[:], frames)


def test_lossless_webm_and_a_buffer_that_is_used_again(tmp_path):
    def reusing(buffer):
        for frame in FRAMES:
            buffer[:] = frame
            yield buffer

    for name in ("a.webm", "a.mp4"):
        assert_array_equal(
            clips.play(write(tmp_path / name, reusing(FRAMES[0].copy()), fps=10, lossless=True)), FRAMES
        )


@pytest.mark.parametrize("extension", ["mp4", "gif"])
def test_booleans_and_gray_keep_their_levels(tmp_path, extension):
    for frames, levels in ((np.arange(2) > 0, [0, 255]), (np.array([0, 100, 255], "u1"), [0, 100, 255])):
        path = write(
            tmp_path / f"{len(levels)}.{extension}", np.tile(frames[:, None, None], (1, 16, 16)), fps=5
        )
        assert_allclose(clips.play(path)[:, 8, 8, 1], levels, atol=2)


def test_an_odd_size_gains_a_row_or_a_column_and_alpha_is_not_dropped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="47 x 63 are written as 48 x 64"):
        assert played(write(tmp_path / "a.mp4", FRAMES[:, :47, :63], fps=10))[0] == list(range(30))
    with pytest.warns(UserWarning, match="alpha"):
        write(tmp_path / "b.mp4", np.zeros((2, 8, 8, 4), "u1"), fps=10)


WAYS = {
    "selection": lambda v: v.to_dask(5)[20:110:3],
    "processed": lambda v: np.maximum(v.to_dask(5), v.to_dask()[::50].min(axis=0))[20:110:3],
    "applied": lambda v: va.apply(np.copy, v)[20:110:3],
    "xarray": lambda v: v.to_xarray()[20:110:3].transpose("y", "x", "time", "channel"),
    "lazy xarray": lambda v: xr.open_dataarray(v.segments[0].source)[20:110:3],
    "loaded xarray": lambda v: v.to_xarray()[20:110:3].load(),
}


@pytest.mark.parametrize("way", WAYS)
def test_times_come_from_the_video(clip, tmp_path, way):
    numbers, times = played(write(tmp_path / "a.mp4", WAYS[way](va.VideoArray(clip))))
    assert numbers == list(range(20, 110, 3))
    assert_allclose(times, np.arange(30) / 10)


def test_any_array_and_masked_frames(clip, tmp_path):
    for at, frames in enumerate(
        (list(FRAMES), da.from_array(FRAMES, (7, 20, 20, 2)), va.imread(clip)[:30].map_blocks(np.copy))
    ):
        assert played(write(tmp_path / f"{at}.mkv", frames, fps=Fraction(25)))[0] == list(range(30))
    video = va.VideoArray(clip)
    assert played(
        write(tmp_path / "m.mp4", video.to_dask()[video.frame_at([1, 9, 2], missing="mask")], fps=1)
    )[0] == [30, 0, 60]


def test_memory_does_not_grow_and_each_frame_is_decoded_once(long_gops, tmp_path, monkeypatch, counts):
    hooks.set_stream_batch_bytes(monkeypatch, 2**21)
    monkeypatch.setitem(dask.config.config, "videoarray", {"look-ahead": 2**21})
    array, peaks = va.imread(long_gops, height=192) // 2, []
    for length in (20, 60, 600):
        hooks.forget_decoders(), counts.packets.clear(), tracemalloc.start()
        try:
            write(tmp_path / f"{length}.mp4", array[:length], crf=51)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            hooks.stop_tracing_memory()
    assert peaks[2] < 12 * 2**21 < array.nbytes / 3 and len(counts.packets) < 660


def test_large_frames_for_a_function_are_not_decoded_far_ahead(clip, tmp_path, monkeypatch, counts):
    def note_waiting(batch, *, frames):
        hooks.wait_for_reading_ahead()
        waiting.append(len(counts.conversions) - frames[-1] - 1)
        return batch

    hooks.set_cores(monkeypatch, 4)
    waiting = []
    video = va.apply(note_waiting, va.imread(clip, height=1080, width=1920)[:36])
    counts.conversions.clear()
    write(tmp_path / "out.mp4", video, crf=51)
    assert 0 < max(waiting) <= 10  # two batches


@pytest.mark.parametrize(
    ("name", "frames", "options", "words"),
    [
        ("a.mp4", FRAMES, {"fps": None}, "pass fps="),
        ("a.mp4", FRAMES / 255, {}, "astype"),
        ("a.mp4", FRAMES.astype("u2"), {}, "lossless=True"),
        ("a.mp4", FRAMES[..., :2], {}, "shape"),
        ("a.mp4", FRAMES[0, 0], {}, "shape"),
        ("a.mp4", np.zeros((48, 64, 3), "u1"), {}, "one colour frame"),
        ("a.mp4", FRAMES[:0], {}, "no frames"),
        ("a.mp4", (), {}, "no frames"),
        ("a.mp4", [*FRAMES, FRAMES[0, :8]], {}, r"frame 30 has the shape \(8"),
        ("a.mp4", FRAMES, {"fps": None, "times": range(29)}, "29 times for 30"),
        ("a.mp4", FRAMES, {"fps": None, "times": [0] * 30}, "times must rise"),
        ("a.mp4", FRAMES, {"times": range(30)}, "exclude"),
        ("a.mp4", FRAMES, {"codec": "nosuch"}, "no video encoder"),
        ("a.mp4", FRAMES, {"crf": 99}, "crf must"),
        ("a.mp4", FRAMES, {"codec": "h264", "lossless": True}, "cannot keep every bit"),
        ("a.mov", FRAMES, {"codec": "smc"}, "so that they read back"),
        ("a.webm", FRAMES, {"codec": "h264"}, "cannot hold"),
        ("a.mkv", FRAMES, {"fps": 2000}, "less than 0.001 s apart"),
        ("a.avi", FRAMES, {"fps": 1001}, "at most 1000 fps"),
        ("a.avi", FRAMES, {"fps": None, "times": TIMES["gaps"], "codec": "h264"}, "shift the gaps"),
        ("a.gif", FRAMES, {"fps": 60}, "less than 0.02 s apart"),
        ("a.txt", FRAMES, {}, "extension"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_remedy_and_leaves_nothing(tmp_path, name, frames, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        write(tmp_path / name, frames, **{"fps": 10} | options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("root", ["{}", "memory://{}"])
def test_the_target_is_whole_or_as_it_was(tmp_path, root, error):
    def failing():
        yield from FRAMES
        raise error

    url = write(f"{root.format(tmp_path.as_posix())}/new/a.mp4", FRAMES[:5], fps=10)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(url, FRAMES, fps=10)
    with pytest.raises(error):
        write(url, failing(), fps=10, overwrite=True)
    filesystem, path = fsspec.url_to_fs(url)
    assert len(va.VideoArray(url)) == 5 and len(filesystem.ls(path.rpartition("/")[0])) == 1
    assert len(va.VideoArray(write(url, FRAMES, fps=10, overwrite=True))) == 30


def test_a_killed_writer_leaves_nothing_under_the_name(tmp_path):
    code = "import os, sys, numpy, videoarray; frames = ("
    code += "os._exit(9) if n == 200 else numpy.zeros((32, 32), 'u1')"
    code += " for n in range(300)); videoarray.imwrite(sys.argv[1], frames, fps=10)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "a.mkv"]).returncode == 9
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]


def test_a_bucket(s3):
    write(url := f"{s3.root}/out/a.mp4", FRAMES, fps=10, storage_options=s3.options)
    assert clips.numbers_of(va.VideoArray(url, storage_options=s3.options)) == list(range(30))
    with pytest.raises(FileExistsError):
        write(url, FRAMES, fps=10, storage_options=s3.options)


def through_zarr(video):
    video.to_virtual_zarr(store := f"{video.segments[0].source}.zarr")
    return xr.open_zarr(store)["frames"][:5]


def through_an_open_file(video):
    with open(video.segments[0].source, "rb") as file:
        return va.imread(file)


@pytest.mark.parametrize(
    "make",
    [
        lambda v, other: v,
        lambda v, other: v.to_dask().map_blocks(np.copy),
        lambda v, other: other - v.to_dask()[0],
        lambda v, other: (frame for frame in v),
        lambda v, other: (v[i] for i in range(9)),
        lambda v, other: da.from_array(v, (10, -1, -1, -1)),
        lambda v, other: da.from_delayed(dask.delayed(lambda: v[:5])(), (5, *v.shape[1:]), "u1"),
        lambda v, other: through_zarr(v),
        lambda v, other: through_an_open_file(v),
    ],
)
def test_it_is_never_one_of_the_inputs(clip, tmp_path, make):
    path = shutil.copy(clip, tmp_path / "a.mp4")
    with pytest.raises(ValueError, match="destroy"):
        write(path, make(va.VideoArray(path), va.imread(clip)), fps=10, overwrite=True)
    assert path.read_bytes() == clip.read_bytes()


def test_damage_warns_or_raises_as_the_video_says(clip, tmp_path):
    clips.overwrite(path := shutil.copy(clip, tmp_path / "bad.mp4"), *clips.packet_spans(clip)[49])
    with pytest.warns(va.DecodeWarning):
        assert len(va.VideoArray(write(tmp_path / "a.mp4", va.imread(path)[:]))) == 120
    with pytest.raises(va.DecodeError):
        write(tmp_path / "b.mp4", va.VideoArray(path, errors="raise"))
    assert not (tmp_path / "b.mp4").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes, and a temporary folder for each user")
def test_a_remote_target_is_staged_where_only_the_user_can_read_it(tmp_path, monkeypatch):
    def frames():
        yield from FRAMES[:2]
        modes.extend(path.stat().st_mode & 0o777 for path in tmp_path.iterdir())

    modes = []
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    va.imwrite(f"memory://{tmp_path.name}/a.mp4", frames(), fps=10, progress=False)
    assert modes == [0o600]
