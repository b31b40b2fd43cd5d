"""A plane is a video of its own: for caches, jobs, xarray, the command and napari."""

import json
import pickle

import hooks
import microscopes
import numpy as np
import pytest
import servers
import tifffile
import xarray
import zarr
from distributed import Client
from microscopes import pixels
from numpy.testing import assert_allclose, assert_array_equal

import videoarray as va
from videoarray._apps.napari_reader import get_reader

VALUES = pixels(6, 3, 2)
PLANE = {"Z": 2, "C": 1}


def sums(batch):
    return batch.sum(axis=(1, 2))


def in_parts(r, t, z, c):
    return f"run_Pos{r}{f'_{t // 2}' * (t > 1)}.ome.tif"


def in_pages(r, t, z, c):
    return f"run_Cycle{t}_Ch{c}_{z}.ome.tif"


@pytest.fixture
def stack(tmp_path):
    metadata = {"axes": "TZCYX", "finterval": 0.5}
    tifffile.imwrite(tmp_path / "scan.tif", VALUES, imagej=True, metadata=metadata)
    return tmp_path / "scan.tif"


@pytest.fixture(params=["one file", "stacks", "single pages"])
def source(request, tmp_path, stack):
    if request.param == "one file":
        return stack
    file_of = in_parts if request.param == "stacks" else in_pages
    return microscopes.ome_set(tmp_path / "set", VALUES[None], file_of, attributes='TimeIncrement="0.5"')[0]


@pytest.mark.parametrize(
    ("plane", "error", "words"),
    [
        ([0, 1], TypeError, "plane must be a dict"),
        ({"c": 0}, ValueError, "capitals"),
        ({"T": 0}, ValueError, "other than T"),
        ({"C": -1}, ValueError, "whole number"),
        ({"C": "green"}, ValueError, "whole number"),
        ({"C": 1}, va.VideoError, r'plane={"Z": 0, "C": 1}'),
        ({"C": 2, "Z": 0}, va.VideoError, "C is 0 to 1"),
        ({**PLANE, "R": 0}, va.VideoError, "Leave R out"),
    ],
)
def test_a_plane_that_is_none_says_why(stack, plane, error, words):
    with pytest.raises(error, match=words):
        va.VideoArray(stack, plane=plane)


def test_a_file_that_names_no_axes_takes_no_plane(tmp_path, clip):
    tifffile.imwrite(tmp_path / "plain.tif", pixels(6))
    for number in range(2):
        tifffile.imwrite(tmp_path / f"{number}.tif", pixels())
    for source in (tmp_path / "plain.tif", tmp_path / "[01].tif", clip):
        with pytest.raises(va.VideoError, match=r"plane.*Leave"):
            va.VideoArray(source, plane={"C": 0})


def test_planes_are_told_apart_everywhere(source, tmp_path):
    for channel in range(2):
        plane, frames = {"Z": 2, "C": channel}, VALUES[:, 2, channel]
        assert_array_equal(pickle.loads(pickle.dumps(va.VideoArray(source, plane=plane)))[:], frames)
        assert_array_equal(va.VideoArray(source, plane=plane, frame_cache=True)[:], frames)
        with xarray.open_dataset(source, engine="videoarray", plane=plane) as dataset:
            assert_array_equal(dataset["frames"], frames)
            assert_allclose(dataset["time"], np.arange(6) / 2)
    red, green = (va.imread(source, plane={"Z": 2, "C": channel}) for channel in range(2))
    assert_array_equal((green - red).compute(), VALUES[:, 2, 1] - VALUES[:, 2, 0])

    va.VideoArray(source, plane=PLANE, frame_cache=tmp_path / "cache.zarr")[:]
    with pytest.raises(va.VideoError, match="another video"):
        va.VideoArray(source, plane={"Z": 2, "C": 0}, frame_cache=tmp_path / "cache.zarr")
    assert_array_equal(zarr.open(tmp_path / "cache.zarr")["frames"], VALUES[:, 2, 1])

    job = {"store": tmp_path / "sums.zarr", "resume": True, "progress": False}
    for _ in range(2):
        assert_array_equal(va.map_frames(sums, green, **job)["result"], sums(VALUES[:, 2, 1]))
    with pytest.raises(ValueError, match="started with another"):
        va.map_frames(sums, red, **job | {"resume": "force"})


def test_virtual_stores_of_two_planes_side_by_side(stack, tmp_path):
    for channel in range(2):
        va.VideoArray(stack, plane={"Z": 0, "C": channel}).to_virtual_zarr(
            store := tmp_path / f"{channel}.zarr"
        )
        assert_array_equal(zarr.open(store)["frames"][:], VALUES[:, 0, channel])


def test_one_saved_index_serves_all_planes(stack, tmp_path, counts):
    assert hooks.run_command(["index", str(stack)]) == 0
    for z, c in np.ndindex(3, 2):
        assert_array_equal(va.VideoArray(stack, plane={"Z": z, "C": c})[:], VALUES[:, z, c])
    assert len(counts.scans) == 1


def test_on_a_cluster(source):
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None):
        assert_array_equal(va.imread(source, plane=PLANE, chunks=2)[1:].compute(), VALUES[1:, 2, 1])


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_plane_costs_only_its_own_pages(tmp_path, as_large, compression):
    values = pixels(10, 4, frame=(256, 256))
    # Each time is one page, and its four channels are that page's planes.
    layout = {"photometric": "rgb", "planarconfig": "separate", "compression": compression}
    tifffile.imwrite(tmp_path / "a.tif", values, metadata={"axes": "TCYX"}, **layout)
    with servers.serve(tmp_path) as server:
        video = va.VideoArray(server.url("a.tif"), plane={"C": 2})
        for read in (
            lambda: sums(video[:]),
            lambda: va.map_frames(sums, video, tmp_path / "a.zarr")["result"],
        ):
            hooks.go_cold()
            server.reset()
            assert_array_equal(read(), sums(values[:, 2]))
            assert server.bytes < 1.25 * values[:, 2].nbytes


def test_a_set_on_a_web_server_and_in_a_bucket(tmp_path, s3):
    paths = microscopes.ome_set(tmp_path, VALUES[None], lambda *plane: f"my {in_parts(*plane)}")
    with servers.serve(tmp_path) as server:
        assert_array_equal(va.VideoArray(server.url(paths[0].name), plane=PLANE)[:], VALUES[:, 2, 1])
    for path in paths:
        s3.filesystem.pipe_file(f"{s3.root}/set/{path.name}", path.read_bytes())
    for source in (f"{s3.root}/set", f"{s3.root}/set/{paths[0].name}"):
        assert_array_equal(va.VideoArray(source, plane=PLANE, storage_options=s3.options)[:], VALUES[:, 2, 1])


def test_map_videos_takes_each_set_once(tmp_path):
    values = pixels(2, 6, 1, 2)
    paths = microscopes.ome_set(tmp_path / "set", values, in_parts)
    for sources in (tmp_path / "set", paths):
        found = va.map_videos(sums, sources, plane={"C": 1}, progress=False)
        assert found["source"].values.tolist() == [str(paths[0]), str(paths[3])]
        assert_array_equal(found["result"], sums(np.concatenate(values[:, :, 0, 1])))
    with pytest.warns(va.DecodeWarning, match="plane="):
        assert 'plane={"C": 0}' in va.map_videos(sums, paths, progress=False)["error"].values[0]


def test_map_videos_resumes_with_the_same_plane_and_sees_any_file_change(tmp_path):
    def job(plane=PLANE):
        return va.map_videos(sums, [paths[0]], tmp_path / "a.zarr", plane=plane, resume=True, progress=False)

    paths = microscopes.ome_set(tmp_path / "set", VALUES[None], in_parts)
    assert job().equals(job())
    with pytest.raises(ValueError, match="another set of options"):
        job({"Z": 0, "C": 0})
    with tifffile.TiffFile(paths[2]) as file, paths[2].open("r+b") as raw:
        raw.seek(file.pages[-1].dataoffsets[0])
        raw.write(bytes(VALUES[0, 0, 0].nbytes))
    assert job()["result"].values.tolist() == [*sums(VALUES[:5, 2, 1]), 0]


def test_the_command(source, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert hooks.run_command(["info", str(source)]) == 2
    assert "--plane Z=0,C=0." in capsys.readouterr().err.replace("C=0,Z=0", "Z=0,C=0")
    assert hooks.run_command(["info", str(source), "--plane", "Z=2,C=1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["frames"] == 6
    for command in (["check"], ["demo"], ["cache"], ["clip", "a.mkv", "--lossless"], ["clip", "a.mp4"]):
        assert hooks.run_command([command[0], str(source), *command[1:], "--plane", "Z=2,C=1"]) == 0
    assert_array_equal(va.VideoArray("a.mkv")[:], VALUES[:, 2, 1])


def test_napari_gets_a_layer_for_each_channel_with_a_slider_for_depth(source):
    layers = get_reader(str(source))(str(source))
    assert len(layers) == 2 and len({settings["name"] for _, settings, _ in layers}) == 2
    for channel, (data, settings, _) in enumerate(layers):
        assert settings["axis_labels"] == ("frame", "depth", "y", "x") and settings["blending"] == "additive"
        assert data.shape == VALUES[:, :, channel].shape
        for key in ((4, 1), 3, (slice(1, 3), 2, slice(None), 5), (..., 0)):
            assert_array_equal(data[key], VALUES[:, :, channel][key], strict=True)
