"""Brackets, stars and question marks in the name of a store stand for themselves, on every filesystem."""

import uuid
from types import SimpleNamespace

import clips
import fsspec
import numpy as np
import pytest
import zarr
from servers import ftp, sftp

import videoarray as va


@pytest.fixture(params=["s3", "memory", "ftp", "sftp", "cached memory", "s3 store", "memory store"])
def host(request, tmp_path):
    """`at(name)` is a place to write to, and `files(name)` has the bytes of all that lies there."""
    kind, options, root = request.param, {}, f"memory://{uuid.uuid4().hex}"
    if "s3" in kind:
        bucket = request.getfixturevalue("s3")
        root, options = bucket.root, bucket.options

    def at(name):
        if kind.endswith("store"):
            return zarr.storage.FsspecStore.from_url(f"{root}/{name}", options)
        return f"{'simplecache::' * kind.startswith('cached')}{root}/{name}"

    def files(name):
        filesystem, path = fsspec.url_to_fs(f"{root}/{name}", **options)
        filesystem.invalidate_cache()
        return {file[len(path) :]: filesystem.cat_file(file) for file in filesystem.find(path)}

    if "ftp" not in kind:
        yield SimpleNamespace(at=at, files=files, kind=kind, options={"storage_options": options})
        return
    with {"ftp": ftp, "sftp": sftp}[kind](tmp_path) as server:
        root, options = server.root, server.options
        yield SimpleNamespace(at=at, files=files, kind=kind, options={"storage_options": options})


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("short") / "short.mp4", 4)


def test_overwriting_results_spares_the_stores_that_the_name_would_match(short, host):
    video = va.VideoArray(short, **host.options)

    def run(name, output):
        func = lambda batch: {output: np.array(clips.numbers_of(batch))}  # noqa: E731
        return va.map_frames(func, video, host.at(name), overwrite=True, progress=False)

    run("cam1.zarr", "old")
    before = host.files("cam1.zarr")
    for name in ["cam[1].zarr", "cam*.zarr", "cam?.zarr"][: 3 if "s3" in host.kind else 1]:
        run(name, "old")
        assert run(name, "new")["new"].values.tolist() == [0, 1, 2, 3]
        assert {file.split("/")[1] for file in host.files(name)}.isdisjoint({"old", "_unfinished"})
    assert before and host.files("cam1.zarr") == before


def test_an_index_a_frame_cache_and_a_virtual_store(short, host, counts):
    def write(camera):
        places = {"index": host.at(f"{camera}/index"), "frame_cache": host.at(f"{camera}/frames")}
        video = va.VideoArray(short, **places, **host.options)
        assert clips.numbers_of(video[:]) == [0, 1, 2, 3]
        video.to_virtual_zarr(host.at(f"{camera}/virtual"))

    write("cam1")
    before = host.files("cam1")
    write("cam[1]")
    counts.scans.clear(), counts.packets.clear()
    write("cam[1]")
    assert not counts.scans and not counts.packets
    assert host.files("cam1") == before and host.files("cam[1]").keys() == before.keys()


@pytest.mark.parametrize("host", ["s3", "memory", "ftp", "sftp", "cached memory"], indirect=True)
def test_a_written_video(truth, host):
    for name, first in (("cam1/a1.mkv", 0), ("cam[1]/a[1].mkv", 10), ("cam[1]/a[1].mkv", 20)):
        va.imwrite(host.at(name), truth[first : first + 3], fps=10, overwrite=True, **host.options)
    assert list(host.files("cam1")) == ["/a1.mkv"] and list(host.files("cam[1]")) == ["/a[1].mkv"]
    assert clips.numbers_of(va.VideoArray(host.at("cam1/a1.mkv"), **host.options)) == [0, 1, 2]
    assert clips.numbers_of(va.VideoArray(host.at("cam[1]/a[1].mkv"), **host.options)) == [20, 21, 22]
