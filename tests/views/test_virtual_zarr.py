"""The video itself as a Zarr array."""

import json
import pickle
import shutil
import subprocess
import sys

import clips
import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from servers import serve
from store_files import contents

import videoarray as va
from videoarray._decoding.pool import IDLE
from videoarray._views import virtual_store


@pytest.fixture
def store(clip, tmp_path, monkeypatch):
    monkeypatch.setattr(virtual_store, "CHUNK_BYTES", 30 * 48 * 64 * 3)
    (folder := tmp_path / "project").mkdir()
    va.VideoArray(shutil.copy(clip, folder)).to_virtual_zarr(folder / "video.zarr")
    return folder / "video.zarr"


def frames_of(store, mode="r"):
    return zarr.open(store, mode=mode)["frames"]


def test_a_process_that_imports_only_xarray_reads_a_copy_of_the_folder(store, truth, tmp_path):
    copy = shutil.copytree(store.parent, tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(store.parent)
    code = "import sys, xarray; frames = xarray.open_zarr(sys.argv[1]).frames.sel(time=slice(1, 2));"
    code += "sys.stdout.buffer.write(frames.values.tobytes())"
    assert (
        subprocess.check_output([sys.executable, "-W", "error::UserWarning", "-c", code, copy / store.name])
        == truth[30:61].tobytes()
    )
    assert sum(map(len, contents(copy / store.name).values())) < 20_000


def test_every_kind_of_selection(store, truth):
    frames, mask = frames_of(store), np.arange(120) % 7 == 0
    assert frames.chunks == (24, 48, 64, 3)
    for key in (
        ...,
        119,
        slice(20, 100, 7),
        (5, 3, 2, 1),
        (slice(None), 4),
        ([90, 3, 3, 50],),
        (mask, slice(3, 9)),
    ):
        assert_array_equal(frames[key], truth[key])
    assert_array_equal(frames.oindex[[70, 2], 5, [9, 1], :2], truth[[70, 2], 5][:, [9, 1], :2])
    assert_array_equal(frames.vindex[[70, 2], [1, 2], [3, 4], [0, 1]], truth[[70, 2], [1, 2], [3, 4], [0, 1]])
    assert_array_equal(
        pickle.loads(pickle.dumps(xr.open_zarr(store)))["frames"].max("time"), truth.max(axis=0)
    )


@pytest.mark.parametrize("key", [slice(None), 333, slice(150, 450, 9), [5, 180, 590]], ids=str)
def test_it_decodes_no_more_than_a_video_array(long_gops, tmp_path, counts, monkeypatch, key):
    monkeypatch.setattr(virtual_store, "MOST_CHUNK_BYTES", 70 * 48 * 64 * 3)
    monkeypatch.setattr(virtual_store, "CHUNK_BYTES", 1)
    (video := va.VideoArray(shutil.copy(long_gops, tmp_path))).to_virtual_zarr(tmp_path / "v.zarr")
    expected, packets = video[key], len(counts.packets)
    IDLE.clear(), counts.packets.clear()
    assert_array_equal(frames_of(tmp_path / "v.zarr")[key], expected)
    assert len(counts.packets) <= packets + 2  # where a chunk ends inside a GOP, the next B-frames are kept


def test_segments_options_and_times(tmp_path):
    for number in range(3):
        clips.write(tmp_path / f"{number}.mkv", 10, first=10 * number)
    video = va.VideoArray(tmp_path, format="gray16", height=24, timestamps=np.arange(30) ** 2)
    for _ in range(2):
        video.to_virtual_zarr(tmp_path / "v.zarr")
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "v.zarr")["frames"], video.to_xarray())


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("fault", ["missing", "changed", "chunk"])
def test_a_fault_is_an_error_and_never_black_frames(store, fault, was_read):
    video = store.parent / "clip.mp4"
    frames_of(store)[: int(was_read)]
    {
        "missing": video.unlink,
        "changed": lambda: clips.overwrite(video, *clips.packet_spans(video)[100]),
        "chunk": (store / "frames" / "c.1.0.0.0").unlink,
    }[fault]()
    with pytest.raises(va.VideoError, match=r"missing|not the video|changed|absent"):
        frames_of(store)[30]


def test_it_cannot_be_written_to_nor_replace_anything(store, clip):
    before = contents(store.parent)
    for key, value in ((3, 0), (..., 0), (slice(24), np.ones((24, 48, 64, 3), "u1"))):
        with pytest.raises(PermissionError, match="cannot be written"):
            frames_of(store, "r+")[key] = value
    with pytest.raises(ValueError, match="destroy"):
        va.VideoArray(store.parent / "clip.mp4").to_virtual_zarr(store.parent)
    with pytest.raises(FileExistsError):
        va.VideoArray(clip).to_virtual_zarr(store.parent)
    assert contents(store.parent) == before


@pytest.mark.parametrize("way", ["up", "absolute", "link", "url"])
def test_a_file_outside_the_stores_folder_needs_the_readers_leave(store, truth, tmp_path, way):
    (outside := tmp_path / "private").mkdir()
    video = shutil.move(store.parent / "clip.mp4", outside)
    if way == "link" and sys.platform == "win32":
        pytest.skip("links need a privilege")
    with serve(outside) as server:
        source = {
            "up": [video, "../private/clip.mp4"],
            "absolute": [video, video],
            "link": [video, "clip.mp4"],
        }
        if way == "link":
            (store.parent / "clip.mp4").symlink_to(video)
        root = json.loads((store / "zarr.json").read_text())
        codec = root["consolidated_metadata"]["metadata"]["frames"]["codecs"][0]
        codec["configuration"]["sources"] = [source.get(way, [server.url("clip.mp4"), None])]
        (store / "zarr.json").write_text(json.dumps(root))
        with pytest.raises(va.VideoError, match="allowed-sources"):
            frames_of(store)[0]
        assert not server.requests
        with dask.config.set({"videoarray.allowed-sources": [outside, server.url("")]}):
            assert_array_equal(frames_of(store)[7], truth[7])


def test_a_published_folder_and_a_bucket(store, truth, s3):
    with serve(store.parent.parent) as server:
        assert_array_equal(xr.open_zarr(server.url("project/video.zarr"))["frames"][50], truth[50])
    va.VideoArray(f"{s3.root}/clip.mp4", storage_options=s3.options).to_virtual_zarr(
        url := f"{s3.root}/deep/v.zarr"
    )
    assert_array_equal(xr.open_zarr(url, storage_options=s3.options)["frames"][50], truth[50])


def test_icechunk(clip, truth, tmp_path):
    import icechunk  # here, since it does not load under Wine

    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path)))
    va.VideoArray(clip).to_virtual_zarr((session := repository.writable_session("main")).store)
    session.commit("the video")
    with dask.config.set({"videoarray.allowed-sources": str(clip.parent)}):
        assert_array_equal(frames_of(repository.readonly_session("main").store)[40:50], truth[40:50])
