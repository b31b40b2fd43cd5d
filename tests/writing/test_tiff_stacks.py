"""`imwrite` to a TIFF loses nothing, and other programs read the file."""

import os
import tracemalloc

import hooks
import numpy as np
import pytest
import tifffile
import xarray
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

import videoarray as va

VALUES = np.random.default_rng(0).normal(size=(12, 15, 17, 4)) * 99
TIMES = np.arange(12) ** 2 / 7


def write(path, frames, **options):
    va.imwrite(path, frames, progress=False, **options)
    return path


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "u2", ">u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
)
@pytest.mark.parametrize("count", [1, 3, 4, 12])
def test_any_dtype_comes_back_with_its_times(tmp_path, dtype, count):
    frames = VALUES[:count, ..., 0] > 0 if dtype == "?" else VALUES[:count, ..., 0].astype("i2").astype(dtype)
    for name, given in (("a.tif", frames), ("b.TIFF", iter(frames))):
        path = write(tmp_path / name, given, times=5 + TIMES[:count])
        native = frames.astype(frames.dtype.newbyteorder("="))
        assert_array_equal(tifffile.imread(path), native, strict=True)
        video = va.VideoArray(path)
        assert_array_equal(video[:], native, strict=True)
        assert_allclose(video.times, TIMES[:count], atol=1e-12)
        assert video.check(progress=False).ok and (count == 1 or not video.info.times_repaired)
        if dtype in ("?", "u1", "u2", "i2", "i4", "f4"):  # Pillow has no others
            with Image.open(path) as image:
                assert_array_equal([np.asarray(page) for page in ImageSequence.Iterator(image)], frames)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_colours(tmp_path, dtype, channels):
    frames = np.abs(VALUES[..., :channels]).clip(0, 255).astype(dtype)
    path = write(tmp_path / "a.tif", frames, fps=30)
    assert_array_equal(tifffile.imread(path), frames.squeeze(), strict=True)
    assert_array_equal(va.VideoArray(path)[:], frames[..., :3].squeeze(), strict=True)
    assert_allclose(va.VideoArray(path).times, np.arange(12) / 30)


def test_what_is_made_of_a_video_keeps_its_times_and_colours(tmp_path, clip):
    video = va.VideoArray(clip)
    copy = va.VideoArray(write(tmp_path / "a.tif", va.imread(clip, format="bgr24")[[3, 4, 50]]))
    assert_array_equal(copy[:], video[[3, 4, 50]])
    assert_allclose(copy.times, video.times[[3, 4, 50]] - video.times[3])

    green = video.to_xarray(chunks=30).isel(channel=1)
    change = (green / (1 + green.rolling(time=5, center=True, min_periods=1).mean()) - 1).astype("f4")
    copy = va.VideoArray(write(tmp_path / "b.tif", change))
    assert_array_equal(copy[:], change.values, strict=True)
    assert_allclose(copy.times, video.times)
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None):
        assert_array_equal(tifffile.imread(write(tmp_path / "c.tif", change)), copy[:])


def test_times_that_are_unknown_or_made_up_stay_so(tmp_path):
    first = va.VideoArray(write(tmp_path / "a.tif", VALUES[..., 0]))
    assert first.info.times_repaired
    assert va.VideoArray(write(tmp_path / "b.tif", first.to_dask() * 2)).info.times_repaired
    timed = first.to_xarray().assign_coords(time=TIMES)
    assert not va.VideoArray(write(tmp_path / "c.tif", timed)).info.times_repaired


def test_complex_and_masked_values(tmp_path):
    frames = VALUES[..., 0] + 1j * VALUES[..., 1]
    assert_array_equal(tifffile.imread(write(tmp_path / "a.tif", frames)), frames, strict=True)
    masked = np.ma.masked_less(VALUES[..., 0], 0)
    assert_array_equal(tifffile.imread(write(tmp_path / "b.tif", masked)), masked.filled(0))


def failing():
    yield VALUES[0, ..., 0]
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("frames", "options", "error", "words"),
    [
        (VALUES, {"codec": "h264"}, ValueError, "takes no codec"),
        (VALUES, {"audio": True}, ValueError, "has no sound"),
        (VALUES, {"times": TIMES[:5]}, ValueError, "5 times for 12 frames"),
        (lambda: iter(VALUES[:5]), {"times": TIMES}, ValueError, "12 times for 5 frames"),
        (VALUES[..., :2], {}, ValueError, "must have the shape"),
        (VALUES.astype(object), {}, TypeError, "no dtype object"),
        ([VALUES[0], VALUES[1].astype("f4")], {}, ValueError, "frame 1 has"),
        (lambda: iter([]), {}, ValueError, "no frames"),
        (xarray.DataArray(VALUES, {"time": -TIMES}, ("time", *"yxc")), {}, ValueError, "goes back in time"),
        (failing, {}, KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_old_file(tmp_path, frames, options, error, words):
    (path := tmp_path / "a.tif").write_bytes(b"old")
    with pytest.raises(error, match=words):
        write(path, frames() if callable(frames) else frames, overwrite=True, **options)
    assert os.listdir(tmp_path) == ["a.tif"] and path.read_bytes() == b"old"


def test_an_input_is_not_replaced(tmp_path):
    path = write(tmp_path / "a.tif", VALUES[..., 0])
    with pytest.raises(FileExistsError):
        write(path, VALUES[..., 1])
    with pytest.raises(ValueError, match="would destroy"):
        write(path, va.imread(path) + 1, overwrite=True)


def test_past_4_gb_in_flat_memory(tmp_path):
    numbers = np.arange(130, dtype="f4")
    frames = np.broadcast_to(numbers[:, None, None], (130, 2048, 4096))
    tracemalloc.start()
    try:
        path = write(tmp_path / "a.tif", frames, fps=2)
        assert tracemalloc.get_traced_memory()[1] < 4 * frames[0].nbytes
    finally:
        hooks.stop_tracing_memory()
    assert path.stat().st_size > 2**32
    video = va.VideoArray(path)
    assert video[-2:, -1, -1].tolist() == [128, 129] and video.times[-1] == 64.5
    assert tifffile.imread(path, key=129)[-1, -1] == 129
    with Image.open(path) as image:
        image.seek(129)
        assert image.getpixel((4095, 2047)) == 129
    path.unlink()


def test_the_command_writes_a_plane_in_its_own_dtype(tmp_path):
    values = VALUES.transpose(0, 3, 1, 2)[:, :2].astype("i2")
    tifffile.imwrite(tmp_path / "scan.tif", values, imagej=True, metadata={"axes": "TCYX", "finterval": 2})
    arguments = ["clip", tmp_path / "scan.tif", tmp_path / "green.tif", "--plane", "C=1", "--frames", "2:"]
    assert hooks.run_command(list(map(str, arguments))) == 0
    assert_array_equal((video := va.VideoArray(tmp_path / "green.tif"))[:], values[2:, 1], strict=True)
    assert video.fps == 0.5
