"""Pickles and results of earlier releases open whole, and today's pickles name nothing that may move."""

import datetime
import io
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import clips
import dask
import fsspec
import numpy as np
import pytest
import xarray as xr

import videoarray as va

URL = "memory://released/clip.mp4"
FIXTURES = Path(__file__).parents[1] / "fixtures"
FIXTURE = zipfile.Path(FIXTURES / "objects-of-0.1.0.zip")


@pytest.fixture
def truth(tmp_path):
    """Puts the clip of the fixtures where they look for it, and gives its frames."""
    memory, data = fsspec.filesystem("memory"), (FIXTURE / "clip.mp4").read_bytes()
    memory.pipe(URL, data)
    file = memory.store["/released/clip.mp4"]
    file.created = file.modified = datetime.datetime(2001, 9, 9, tzinfo=datetime.UTC)
    (tmp_path / "clip.mp4").write_bytes(data)
    yield clips.play(tmp_path / "clip.mp4")
    memory.rm("/released", recursive=True)


def released(name, version):
    return (zipfile.Path(FIXTURES / f"objects-of-{version}.zip") / f"{name}.pickle").read_bytes()


@pytest.fixture(params=["0.1.0", "0.2.0"])
def load(request):
    return lambda name: pickle.loads(released(name, request.param))


def again(thing):
    """Through a pickle, which may name only what is public."""

    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("videoarray."), (module, name)
            return super().find_class(module, name)

    return Strict(io.BytesIO(pickle.dumps(thing))).load()


def test_a_released_array_gives_its_frames_and_can_be_pickled_again(load, truth):
    for video in (load("array"), again(load("array"))):
        np.testing.assert_array_equal(video[3:], truth[3:], strict=True)
        np.testing.assert_array_equal(np.asarray(video), truth, strict=True)


def test_a_released_array_keeps_its_options_and_its_cache(load, truth, counts):
    expected = va.VideoArray([URL, URL], format="gray", height=8)[:]
    np.testing.assert_array_equal(load("array_with_options")[:], expected, strict=True)
    counts.packets.clear()
    np.testing.assert_array_equal(again(load("array_with_options"))[:], expected)
    assert not counts.packets and load("array_with_options").times[71] == 7.1


def test_released_facts(load, truth):
    info, report = again(load("info")), again(load("report"))
    assert isinstance(info, va.Info) and (info.codec, info.duration_seconds) == ("h264", 1.2)
    assert truth[0][info.crop].shape == truth[0].shape
    assert isinstance(report, va.Report) and report.ok and not len(report.damaged)


def test_released_segments_and_results(truth):
    segments, results = (pickle.loads(released(name, "0.2.0")) for name in ("segments", "results"))
    assert [segment.frames for segment in segments] == [range(36), range(36, 72)]
    assert np.array_equal(results["result"], truth[:, 0, 0])


@pytest.mark.parametrize(
    ("name", "version", "kind"),
    [("array", "0.1.0", "VideoArray"), ("info", "0.1.0", "Info"), ("segments", "0.2.0", "tuple")],
)
def test_a_released_pickle_loads_before_anything_is_imported(name, version, kind):
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    shown = subprocess.check_output([sys.executable, "-c", code], input=released(name, version))
    assert shown.decode().strip() == kind


@pytest.mark.parametrize(("name", "left"), [("finished.zarr", []), ("unfinished.zarr", list(range(28, 36)))])
def test_released_results_are_resumed(name, left, truth, tmp_path):
    FIXTURE.root.extractall(tmp_path)
    seen = []

    def model(batch):
        seen.extend(numbers := clips.numbers_of(batch))
        return {"number": np.array(numbers), "boxes": [np.full((n % 3, 2), n) for n in numbers]}

    result = va.map_frames(model, URL, tmp_path / name, batch_size=4, resume=True, progress=False)
    result = pickle.loads(pickle.dumps(result))
    assert seen[3 * 4 :] == left  # after the three batches that it has checked
    assert result["number"].values.tolist() == list(range(36))
    assert np.array_equal(result["boxes"][:, 0], np.repeat(np.arange(36), np.arange(36) % 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda video: video,
        lambda video: video.to_dask(4)[::-1][::-1],
        lambda video: video.to_dask(4) + 0,
        lambda video: dask.array.stack([video.to_dask(4)[i] for i in range(36)]),
        lambda video: dask.optimize(video.to_dask(4) + 0)[0],
        lambda video: video.to_xarray(4),
        lambda video: xr.open_dataarray(URL, engine="videoarray"),
        lambda video: xr.open_dataarray(URL, engine="videoarray", chunks={}),
    ],
)
def test_todays_pickles_give_the_same_frames(make, truth):
    lazy = make(again(va.VideoArray(URL, frame_cache="memory://released/frames.zarr")))
    assert np.array_equal(np.asarray(pickle.loads(pickle.dumps(lazy))), truth)


def test_released_results_open_without_their_video_and_say_how_to_resume_a_copy(truth, tmp_path):
    FIXTURE.root.extractall(tmp_path)
    for name, count in (("finished.zarr", 36), ("unfinished.zarr", 28)):
        result = va.open_results(tmp_path / name)
        assert result["number"].values.tolist() == result["frame"].values.tolist() == list(range(count))
        with pytest.raises(ValueError, match=r"another video.*touch -r.*open_results"):
            va.map_frames(len, tmp_path / "clip.mp4", tmp_path / name, resume=True)
