"""What napari asks of the library, without napari. The real one is in extras/test_napari.py."""

import re
import threading
from importlib import metadata, resources

import clips
import dask.config
import numpy as np
import pytest

import videoarray as va
from videoarray._apps.napari_reader import get_reader
from videoarray._io.finding import VIDEO_EXTENSIONS
from videoarray._reading.frame_reader import Reader
from videoarray._reading.stepping_ahead import AHEAD_FRAMES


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


@pytest.fixture
def read_ahead(monkeypatch):
    """The frames that were decoded before they were asked for."""
    frames, real = [], Reader.one

    def one(self, number, threads):
        if threading.current_thread().name == "videoarray":
            frames.append(number)
        return real(self, number, threads)

    monkeypatch.setattr(Reader, "one", one)
    return frames


def test_the_manifest_is_installed_and_claims_every_video_extension():
    (entry,) = metadata.entry_points(group="napari.manifest", name="videoarray")
    package, name = entry.value.split(":")
    manifest = resources.files(package).joinpath(name).read_text()
    assert f"{get_reader.__module__}:get_reader" in manifest
    assert tuple(re.findall(r'"\*(\.\w+)"', manifest)) == VIDEO_EXTENSIONS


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
def test_a_layer_is_described_without_reading_pixels(tmp_path, counts, pix_fmt, rgb, dtype, white):
    path = clips.write(tmp_path / "day 1.5.MKV", 5, "ffv1", pix_fmt=pix_fmt)
    video = va.VideoArray(path)
    counts.packets.clear()
    data, settings = layer_of(str(path))
    assert not counts.packets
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


def test_other_data_is_left_to_other_readers(clip, tmp_path):
    (image := tmp_path / "cells.tif").touch()
    for source in (str(image), str(tmp_path), [str(clip), str(image)]):
        assert get_reader(source) is None


def test_a_step_decodes_about_one_frame_either_way(long_gops, counts):
    data = va.imread(long_gops)
    for frames in (range(150, 250), range(599, 399, -1)):
        show(data, frames[0])
        counts.packets.clear()
        assert [show(data, frame) for frame in frames[1:]] == list(frames[1:])
        assert len(counts.packets) <= 1.1 * len(frames)


def test_only_playing_forwards_reads_ahead(clip, read_ahead):
    data = va.imread(clip)
    for frame in (50, 80, 79, 78, 77, 76, 20, 21):
        show(data, frame)
    assert not read_ahead
    for frame in range(22, 30):
        show(data, frame)
    assert read_ahead == list(range(24, 30 + AHEAD_FRAMES))


def test_a_thread_that_is_slow_to_exit_does_not_hold_up_reading_ahead(clip, read_ahead, monkeypatch):
    data, filled, may_exit = va.imread(clip), threading.Semaphore(0), threading.Event()

    def run(thread, run=threading.Thread.run):
        run(thread)
        if thread.name == "videoarray":
            filled.release()
            may_exit.wait(60)

    monkeypatch.setattr(threading.Thread, "run", run)
    try:
        for frame in range(6):
            assert clips.number_of(np.asarray(data[frame])) == frame
            assert frame < 2 or filled.acquire(timeout=30)
    finally:
        may_exit.set()
    assert read_ahead == list(range(3, 6 + AHEAD_FRAMES))


def test_reading_ahead_goes_on_after_ctrl_c_as_it_starts(clip, read_ahead, monkeypatch):
    data, start = va.imread(clip), threading.Thread.start

    def interrupted(thread):
        start(thread)
        if thread.name == "videoarray":
            thread.join()
            raise KeyboardInterrupt

    show(data, 0), show(data, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        show(data, 2)
    assert [show(data, frame) for frame in range(3, 10)] == list(range(3, 10))
    assert read_ahead == list(range(3, 10 + AHEAD_FRAMES))


def test_playing_survives_dropped_frames_turns_and_the_end(clip, read_ahead):
    data = va.imread(clip)
    frames = [*range(90, 96), 98, 101, 101, 100, *range(101, 120), 0, 1]
    assert [show(data, frame) for frame in frames] == frames
    assert {101, 105, 119} <= set(read_ahead)
    assert max(read_ahead) == 119


def test_two_cameras_both_read_ahead(clip, tmp_path, read_ahead):
    left, right = va.imread(clip), va.imread(clips.write(tmp_path / "right.mp4", 30, first=1000))
    for frame in range(10):
        assert (show(left, frame), show(right, frame)) == (frame, 1000 + frame)
    assert read_ahead.count(9 + AHEAD_FRAMES) == 2


def test_damage_ahead_is_reported_only_when_it_is_reached(tmp_path):
    path = clips.write(tmp_path / "garbled.mp4")
    clips.overwrite(path, *clips.packet_spans(path)[24])
    strict, lenient = va.imread(path, errors="raise"), va.imread(path)
    for data in (strict, lenient):
        assert [show(data, frame) for frame in range(24)] == list(range(24))
    with pytest.raises(va.DecodeError):
        show(strict, 24)
    with pytest.warns(va.DecodeWarning, match="24"):
        show(lenient, 24)


def test_a_frame_read_ahead_is_not_served_from_a_changed_file(tmp_path):
    data = va.imread(clips.write(tmp_path / "live.mp4", 30))
    for frame in range(6):
        show(data, frame)
    clips.write(tmp_path / "live.mp4", 40, first=500)
    with pytest.raises(va.VideoError, match="changed"):
        show(data, 6)


def test_asking_for_more_than_any_memory_is_a_quick_error(long_gops, counts):
    video = va.VideoArray([long_gops] * 30, height=16_000, width=16_000)
    counts.packets.clear()
    for array in (video, video.to_dask(), video.to_dask()[:, :, :]):
        with pytest.raises(
            MemoryError, match=r"\(18000, 16000, 16000, 3\) takes 12.57 TiB, and there is room"
        ):
            np.asarray(array)
    assert not counts.packets
