"""What napari asks of the library, without napari. The real one is in extras/test_napari.py."""

import re
import threading
from importlib import metadata, resources

import clips
import dask.config
import numpy as np
import pytest
import tifffile

import videoarray as va
from videoarray._apps.napari_reader import get_reader
from videoarray._io.finding import VIDEO_EXTENSIONS


def layer_of(path):
    ((data, settings, kind),) = get_reader(path)(path)
    assert kind == "image"
    return data, settings


def show(data, frame):
    """The number in a frame, read as napari reads it, once any reading ahead is over."""
    with dask.config.set({"optimization.fuse.active": False}):
        number = clips.number_of(np.asarray(data[frame, :, :]))
    for thread in threading.enumerate():
        if thread.name == "videoarray":
            thread.join()
    return number


def test_the_manifest_is_installed_and_claims_every_video_extension():
    (entry,) = metadata.entry_points(group="napari.manifest", name="videoarray")
    package, name = entry.value.split(":")
    manifest = resources.files(package).joinpath(name).read_text()
    assert f"{get_reader.__module__}:get_reader" in manifest
    assert tuple(re.findall(r'"\*(\.\w+)"', manifest)) == (
        *VIDEO_EXTENSIONS,
        ".cine",
        ".dav",
        ".ser",
        ".tif",
        ".tiff",
        ".btf",
        ".tf8",
    )


@pytest.mark.parametrize(
    ("pix_fmt", "rgb", "dtype", "white"),
    [
        ("yuv420p", True, "uint8", 255),
        ("yuv420p10le", True, "uint8", 255),
        ("gray", False, "uint8", 255),
        ("gray12le", False, "uint16", 4095),
        ("gray16le", False, "uint16", 65535),
    ],
)
def test_a_layer_is_described_from_no_pixels_or_if_deep_from_one_keyframe(
    tmp_path, counts, pix_fmt, rgb, dtype, white
):
    path = clips.write(tmp_path / "day 1.5.MKV", 5, "ffv1", pix_fmt=pix_fmt)
    video = va.VideoArray(path)
    counts.packets.clear()
    data, settings = layer_of(str(path))
    assert len(counts.packets) <= (0 if dtype == np.uint8 else 1)
    assert (settings["name"], settings["rgb"], data.dtype) == ("day 1.5", rgb, dtype)
    assert settings["contrast_limits"] == (0, white)
    assert 0.8 * white < video[1].max() <= white
    np.testing.assert_array_equal(settings["metadata"]["times"], video.times)


def test_a_folder_or_a_stack_is_one_layer(tmp_path):
    paths = [str(clips.write(tmp_path / f"{n}.avi", 3, "mpeg4", first=3 * n)) for n in range(3)]
    (tmp_path / "times.csv").touch()
    for source in (str(tmp_path), paths):
        data, settings = layer_of(source)
        assert settings["name"] == tmp_path.name
        assert [show(data, frame) for frame in range(9)] == list(range(9))


def test_a_recording_that_crashed_opens_with_a_warning(tmp_path):
    clips.write(tmp_path / "0.avi", 3, "mpeg4")
    (tmp_path / "1.avi").touch()
    with pytest.warns(va.DecodeWarning, match=r"1\.avi"):
        assert len(layer_of(str(tmp_path))[0]) == 3


def test_a_tiff_stack_and_a_folder_of_images_are_layers_that_can_be_seen(tmp_path):
    stack = np.arange(5 * 8 * 8, dtype="u2").reshape(5, 8, 8)
    tifffile.imwrite(tmp_path / "stack.tif", stack)
    (folder := tmp_path / "images").mkdir()
    for number, frame in enumerate(stack):
        tifffile.imwrite(folder / f"{number}.tif", frame)
    for source in (tmp_path / "stack.tif", folder):
        data, settings = layer_of(str(source))
        np.testing.assert_array_equal(data, stack)
        assert settings["contrast_limits"] == (0, 319) and settings["name"] == source.stem
    assert get_reader(str(folder / "0.tif")) is None


def test_other_data_is_left_to_other_readers(clip, tmp_path):
    (image := tmp_path / "cells.tif").touch()
    for source in (str(image), str(tmp_path), [str(clip), str(image)]):
        assert get_reader(source) is None


def test_asking_for_more_than_any_memory_is_a_quick_error(long_gops, counts):
    video = va.VideoArray([long_gops] * 30, height=16_000, width=16_000)
    counts.packets.clear()
    for array in (video, video.to_dask(), video.to_dask()[:, :, :]):
        with pytest.raises(
            MemoryError, match=r"\(18000, 16000, 16000, 3\) takes 12.57 TiB, and there is room"
        ):
            np.asarray(array)
    assert not counts.packets


def test_12_bits_in_a_16_bit_video_fill_the_contrast_limits(tmp_path):
    frames = np.stack([clips.draw(number)[..., 0] for number in range(6)]).astype(np.uint16) * 16
    va.imwrite(tmp_path / "camera.mkv", frames, fps=30, lossless=True, progress=False)
    _, settings = layer_of(str(tmp_path / "camera.mkv"))
    assert settings["contrast_limits"] == pytest.approx((frames[3].min(), frames[3].max()), abs=32)
