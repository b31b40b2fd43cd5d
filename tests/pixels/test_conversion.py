"""The quick ways of converting a picture give PyAV's pixels. They serve only frames of some size."""

import ctypes
import os
import subprocess
import sys
import threading

import av
import clips
import dask
import numpy as np
import pytest

import videoarray as va
from videoarray._pixels import convert, swscale

SIZE = 256, 320
LARGE = 512, 768
needs_swscale = pytest.mark.skipif(sys.platform == "win32", reason="its functions are not found there")


@pytest.fixture(autouse=True)
def nothing_proven(monkeypatch):
    monkeypatch.setattr(swscale, "_latest", threading.local())
    swscale._is_proven.cache_clear()
    with dask.config.set({"videoarray.threads": 2}):
        yield
    swscale._is_proven.cache_clear()


@pytest.fixture(scope="module")
def sizeable(tmp_path_factory):
    """48 frames in four GOPs, and their pixels."""
    path = clips.write(tmp_path_factory.mktemp("clip") / "sizeable.mp4", 48, size=SIZE)
    return path, clips.play(path)


@pytest.fixture
def reformats(monkeypatch):
    """The threads of each conversion that a read leaves to PyAV."""
    seen = []

    class Reformatter:
        def __init__(self):
            self._real = av.video.reformatter.VideoReformatter()

        def reformat(self, *args, **kwargs):
            seen.append(kwargs["threads"])
            return self._real.reformat(*args, **kwargs)

    monkeypatch.setattr(convert, "VideoReformatter", Reformatter)
    return seen


def noise(pix_fmt, height, width, **tags):
    picture, random = av.VideoFrame(width, height, pix_fmt), np.random.default_rng(1)
    bits = picture.format.components[0].bits
    for plane in picture.planes:
        dtype = np.dtype("u1" if bits <= 8 else "<u2")
        plane.update(random.integers(0, 2**bits, plane.buffer_size // dtype.itemsize, dtype).view("u1"))
    for name, value in tags.items():
        setattr(picture, name, value)
    return picture


@needs_swscale
@pytest.mark.parametrize("target", swscale.TARGET_CHANNELS)
@pytest.mark.parametrize("pix_fmt", swscale.STORED_FORMATS)
def test_direct_conversion_is_pyavs_and_stays_in_its_array(pix_fmt, target):
    for size in [SIZE, (270, 336), (1080, 1920)]:
        for colorspace, color_range in [(2, 0), (1, 1), (1, 2), (5, 2), (6, 1), (7, 1), (9, 1)]:
            picture = noise(pix_fmt, *size, colorspace=colorspace, color_range=color_range)
            expected = picture.to_ndarray(format=target)
            batch = np.full((3, *expected.shape), 77, np.uint8)
            assert swscale.convert_into(picture, target, out := batch[1])
            assert np.array_equal(out, expected) and (batch[::2] == 77).all()


@pytest.mark.parametrize(
    "out",
    [
        np.zeros((SIZE[0] - 2, SIZE[1], 3), np.uint8),
        np.zeros((*SIZE, 3), np.uint16),
        np.zeros((*SIZE, 4), np.uint8)[..., :3],
        np.zeros((*SIZE, 3), np.uint8)[::-1],
        np.zeros(np.prod(SIZE) * 3 + 1, np.uint8)[1:].reshape(*SIZE, 3),
        np.frombuffer(bytes(np.prod(SIZE) * 3), np.uint8).reshape(*SIZE, 3),
    ],
    ids=["short", "16 bits", "strided", "upside down", "unaligned", "read-only"],
)
def test_an_array_that_does_not_fit_is_left_alone(out):
    assert not swscale.convert_into(noise("yuv420p", *SIZE), "rgb24", out)
    assert not out.any()


@needs_swscale
@pytest.mark.parametrize("fault", ["other pixels", "overrun", "no library"])
def test_pyav_converts_where_the_trial_fails(sizeable, monkeypatch, reformats, fault):
    write = swscale._Context.write

    def faulty(context, picture, out):
        write(context, picture, out)
        place = out.ctypes.data + out.nbytes - (fault == "other pixels")
        ctypes.c_uint8.from_address(place).value ^= 1
        return True

    if fault == "no library":
        monkeypatch.setattr(swscale, "_library", lambda: None)
    else:
        monkeypatch.setattr(swscale._Context, "write", faulty)
    path, truth = sizeable
    np.testing.assert_array_equal(va.VideoArray(path)[:], truth)
    assert len(reformats) == len(truth)


def test_shrinking_follows_a_change_of_chroma_siting(tmp_path):
    parts = [
        clips.write(tmp_path / "part.h264", 36, size=SIZE, params=f"chromaloc={place}").read_bytes()
        for place in (2, 1)
    ]
    (joined := tmp_path / "joined.h264").write_bytes(b"".join(parts))
    with dask.config.set({"videoarray.threads": 1}):
        found = va.VideoArray(joined, height=60, width=90)[:]
    np.testing.assert_array_equal(found, clips.play(joined, height=60, width=90))
    assert not np.array_equal(found[:36], found[36:])


READS = {
    "slice": lambda video: video[:],
    "list": lambda video: video[np.arange(48)[::-1].tolist()][::-1],
    "iterator": list,
    "dask": lambda video: video.to_dask("gop").compute(),
    "map_frames": lambda video: va.map_frames(np.copy, video, batch_size=5, progress=False)["result"].values,
}


@needs_swscale
@pytest.mark.parametrize("format", ["rgb24", "gray"])
@pytest.mark.parametrize("read", READS)
def test_frames_are_converted_in_their_place(sizeable, monkeypatch, read, format):
    in_place, real = [], convert.Converter.__call__

    def noting(converter, picture, out, threads):
        pixels = real(converter, picture, out, threads)
        in_place.append(pixels.flags.owndata if out is None else pixels is out)
        return pixels

    monkeypatch.setattr(convert.Converter, "__call__", noting)
    path, _ = sizeable
    with dask.config.set({"videoarray.look-ahead": "1GiB"}):
        found = READS[read](va.VideoArray(path, format=format))
    np.testing.assert_array_equal(found, clips.play(path, format))
    assert in_place == [True] * 48


@pytest.mark.parametrize(
    "key",
    [
        7,
        -1,
        np.s_[3:9, ::-1],
        np.s_[3:9, :, :, ::-1],
        np.s_[::5, 8:40, 16:],
        np.s_[4:8, 0, 0, 0],
        [9, 2, 9, 9],
    ],
    ids=str,
)
def test_crops_and_repeats_of_such_frames(sizeable, key):
    path, truth = sizeable
    np.testing.assert_array_equal(va.VideoArray(path)[key], truth[key], strict=True)


@pytest.mark.parametrize("degrees", [90, 180])
def test_turned_square_frames_and_a_change_of_colour_tags(tmp_path, degrees):
    for name, matrix in [("a", "bt709"), ("b", "smpte170m")]:
        clips.write(tmp_path / f"{name}.h264", 6, size=(256, 256), params=f"colormatrix={matrix}")
    joined = tmp_path / "joined.h264"
    joined.write_bytes((tmp_path / "a.h264").read_bytes() + (tmp_path / "b.h264").read_bytes())
    np.testing.assert_array_equal(va.VideoArray(joined)[:], clips.play(joined))
    plain = clips.write(tmp_path / "plain.mp4", 6, size=(256, 256))
    turned = clips.remux(
        plain, tmp_path / "a.mp4", prepare=lambda stream: stream.set_display_rotation(degrees)
    )
    np.testing.assert_array_equal(
        va.VideoArray(turned)[:], np.rot90(clips.play(plain), degrees // 90, (1, 2))
    )


@pytest.mark.parametrize(
    "written",
    [
        {"params": "interlaced=1"},
        {"params": "interlaced=1", "pix_fmt": "yuv422p10le"},
        {"params": "chromaloc=2:crop-rect=16,2,16,6"},
        {"params": "colorprim=bt2020:transfer=smpte2084:colormatrix=bt2020nc:cll=1000,400"},
        {"pix_fmt": "yuv420p10le"},
        {"pix_fmt": "yuv444p"},
        {"size": (514, 770)},
        {"codec": "mjpeg", "pix_fmt": "yuvj420p", "size": (513, 768)},
    ],
    ids=str,
)
def test_large_frames_of_other_kinds(tmp_path, written):
    path = clips.write(tmp_path / "a.mov", 4, **{"size": LARGE, **written})
    video, truth = va.VideoArray(path), clips.play(path)
    np.testing.assert_array_equal(video[:], truth)
    np.testing.assert_array_equal(video[2], truth[2])


@pytest.mark.parametrize(
    ("pix_fmt", "width", "most"),
    [
        *[(name, 1024, 8) for name in ("yuv420p10le", "yuv422p10le", "yuv444p", "yuv410p", "gbrp12le")],
        ("yuv444p", 1000, 1),
        ("bayer_rggb8", 1024, 1),
    ],
)
@pytest.mark.parametrize("target", ["rgb24", "rgba", "rgb48", "gray", "gray16"])
def test_threads_change_no_pixel(pix_fmt, width, most, target):
    picture = noise(pix_fmt, 1030, width)
    name, channels, dtype = convert.TARGETS[target]
    converter = convert.Converter(name, False, 1030, width, False, (1, 1), (1030, width, *channels), dtype)
    expected = converter(picture)
    for threads in (2, 3, 7, 64):
        assert convert.threads_to_convert(picture, threads) == min(threads, most)
        assert np.array_equal(converter(picture, None, threads), expected)


@pytest.fixture(scope="module")
def ten_bits(tmp_path_factory):
    """12 frames in two GOPs."""
    return clips.write(
        tmp_path_factory.mktemp("clip") / "a.mp4", 12, gop=6, size=LARGE, pix_fmt="yuv420p10le"
    )


def test_a_slow_conversion_gets_the_cores_that_other_gops_leave(ten_bits, reformats):
    video = va.VideoArray(ten_bits)
    video[3]
    assert reformats == [2]
    video[:]
    assert reformats == [2] + [1] * 12


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_does_not_wait_for_its_parents_converting_threads(ten_bits):
    code = f"""
import gc, os, signal, dask, videoarray
dask.config.set({{"videoarray.threads": 2}})
video = videoarray.VideoArray({str(ten_bits)!r})
frame = video[3]
signal.alarm(60)
if pid := os.fork():
    assert os.waitpid(pid, 0)[1] == 0
else:
    gc.collect()
assert (video[3] == frame).all()
"""
    with subprocess.Popen([sys.executable, "-W", "ignore", "-c", code], start_new_session=True) as process:
        if status := process.wait():
            os.killpg(process.pid, 9)
    assert status == 0
