"""Pickles and results of version 0.1.0 open whole, and today's pickles name nothing that may move."""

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
FIXTURE = zipfile.Path(Path(__file__).parents[1] / "fixtures" / "objects-of-0.1.0.zip")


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


def released(name):
    return pickle.loads((FIXTURE / f"{name}.pickle").read_bytes())


def again(thing):
    """Through a pickle, which may name only what is public and the functions in `_pickled`."""

    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("videoarray.") or module == "videoarray._pickled", (module, name)
            return super().find_class(module, name)

    return Strict(io.BytesIO(pickle.dumps(thing))).load()


EXPECTED = {
    "array": lambda frames: frames,
    "dask": lambda frames: frames,
    "selection": lambda frames: frames[[30, 2, 17], 2:, ::2],
    "frame": lambda frames: frames[20],
    "derived": lambda frames: frames[6:] // 2,
    "optimised": lambda frames: frames[6:] // 2,
    "to_xarray": lambda frames: frames,
    "open_dataset": lambda frames: frames,
    "open_dataset_chunked": lambda frames: frames,
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_pickle_gives_its_frames_and_can_be_pickled_again(name, truth):
    for thing in (released(name), again(released(name))):
        array = thing["frames"] if isinstance(thing, xr.Dataset) else thing
        np.testing.assert_array_equal(np.asarray(array[3:]), EXPECTED[name](truth)[3:], strict=True)
        np.testing.assert_array_equal(np.asarray(array), EXPECTED[name](truth), strict=True)


@pytest.mark.parametrize("name", ["array_with_options", "dask_with_options"])
def test_a_released_pickle_keeps_its_options_and_its_cache(name, truth, counts):
    expected = va.VideoArray([URL, URL], format="gray", height=8)[:]
    np.testing.assert_array_equal(np.asarray(released(name)), expected, strict=True)
    counts.packets.clear()
    np.testing.assert_array_equal(np.asarray(again(released(name))), expected)
    assert not counts.packets and released("array_with_options").times[71] == 7.1


def test_released_facts(truth):
    info, report = again(released("info")), again(released("report"))
    assert isinstance(info, va.Info) and (info.codec, info.duration_seconds) == ("h264", 1.2)
    assert truth[0][info.crop].shape == truth[0].shape
    assert isinstance(report, va.Report) and report.ok and not len(report.damaged)


def test_a_released_pickle_loads_before_anything_is_imported():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).shape)"
    data = (FIXTURE / "derived.pickle").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", code], input=data).strip() == b"(30, 16, 32, 3)"


@pytest.mark.parametrize(("name", "left"), [("finished.zarr", []), ("unfinished.zarr", list(range(28, 36)))])
def test_released_results_are_resumed(name, left, truth, tmp_path):
    FIXTURE.root.extractall(tmp_path)
    seen = []

    def model(batch):
        seen.extend(numbers := clips.numbers_of(batch))
        return {"number": np.array(numbers), "boxes": [np.full((n % 3, 2), n) for n in numbers]}

    result = again(va.map_frames(model, URL, tmp_path / name, batch_size=4, resume=True, progress=False))
    assert sorted(seen) == left and result["number"].values.tolist() == list(range(36))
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
def test_todays_pickles_name_only_stable_constructors(make, truth):
    assert np.array_equal(again(make(va.VideoArray(URL, frame_cache="memory://released/frames.zarr"))), truth)


def test_released_results_open_without_their_video_and_say_how_to_resume_a_copy(truth, tmp_path):
    FIXTURE.root.extractall(tmp_path)
    for name, count in (("finished.zarr", 36), ("unfinished.zarr", 28)):
        result = va.open_results(tmp_path / name)
        assert result["number"].values.tolist() == result["frame"].values.tolist() == list(range(count))
        with pytest.raises(ValueError, match=r"another video.*touch -r.*open_results"):
            va.map_frames(len, tmp_path / "clip.mp4", tmp_path / name, resume=True)
