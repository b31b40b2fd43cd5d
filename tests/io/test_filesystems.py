"""FTP and SFTP for real, and mocks of filesystems that answer from cached listings."""

import contextlib
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import clips
import dask
import fsspec
import pytest
from fsspec.registry import _registry
from fsspec.spec import AbstractBufferedFile
from hooks import forget_connections, go_cold
from numpy.testing import assert_array_equal
from servers import ftp, sftp

import videoarray as va
from videoarray._io.remote import ranges


class Listed(fsspec.AbstractFileSystem):
    """Has only buffered files, and answers `info` from the cached listing of the folder."""

    protocol, cachable, folder, key = "abfs", False, None, "etag"
    seen = None

    @classmethod
    def _strip_protocol(cls, path):
        container, _, rest = path.removeprefix("abfs://").partition("/")
        return f"{container.split('@')[0]}/{rest}".rstrip("/")

    def invalidate_cache(self, path=None):
        self.dircache.clear() if path is None else self.dircache.pop(path, None)

    def ls(self, path, detail=True, **_):
        if path not in self.dircache:
            self.seen.listings += 1
            files = {file.name: file.stat() for file in self.folder.iterdir()} if path == "data" else {}
            listing = [
                {"name": f"data/{name}", "size": s.st_size, "type": "file", self.key: s.st_mtime_ns}
                for name, s in files.items()
            ]
            self.dircache[path] = listing if path else [{"name": "data", "size": 0, "type": "directory"}]
        return self.dircache[path] if detail else [item["name"] for item in self.dircache[path]]

    def _open(self, path, mode="rb", **options):
        return File(self, path, mode, **options)


class File(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.seen.during_read()
        self.fs.seen.bytes += len(data := (self.fs.folder / Path(self.path).name).read_bytes()[start:end])
        return data


@contextlib.contextmanager
def mock(folder, key="etag"):
    seen = SimpleNamespace(
        root="abfs://data@account.dfs.core.windows.net", options={}, listings=0, bytes=0, during_read=tuple
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            _registry, "abfs", type("Mock", (Listed,), {"folder": folder, "key": key, "seen": seen})
        )
        forget_connections()
        yield seen


HOSTS = {"ftp": ftp, "sftp": sftp, "azure": mock}
HOSTS |= {key: lambda folder, key=key: mock(folder, key) for key in ("modificationTime", "blob_id")}


@pytest.fixture
def folder(clip, tmp_path):
    shutil.copy(clip, tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", HOSTS)
def test_a_replaced_grown_or_new_file_is_seen_as_it_is(tmp_path, kind):
    def write(name, frames, first):
        os.utime(clips.write(tmp_path / name, frames, "rawvideo", first=first), (10**9 + first,) * 2)

    with HOSTS[kind](tmp_path) as host:
        write("0.y4m", 9, 0)
        video = va.VideoArray(f"{host.root}/0.y4m", storage_options=host.options)
        write("0.y4m", 9, 500)
        go_cold()
        with pytest.raises(va.VideoError, match="changed after it was opened"):
            video[5]
        assert video._video.contents[0].version
        write("0.y4m", 12, 100), write("1.y4m", 3, 112)
        assert clips.numbers_of(va.VideoArray(f"{host.root}/0.y4m", storage_options=host.options)) == list(
            range(100, 112)
        )
        both = va.VideoArray(f"{host.root}/*.y4m", storage_options=host.options)
        assert clips.numbers_of(both) == list(range(100, 115))
        assert both.segments[1].source == f"{host.root.replace('me:secret@', '')}/1.y4m"


@pytest.mark.parametrize("kind", ["ftp", "sftp"])
def test_a_dropped_connection_is_made_again(folder, truth, kind, as_large):
    with HOSTS[kind](folder) as host:
        video = va.VideoArray(f"{host.root}/clip.mp4", storage_options=host.options)
        for frame in (30, 100):
            go_cold(), host.drop()
            assert_array_equal(video[frame], truth[frame])
        with pytest.raises(FileNotFoundError):
            va.VideoArray(f"{host.root}/absent.mp4", storage_options=host.options)


@pytest.mark.parametrize("kind", ["ftp", "sftp"])
def test_a_dropped_connection_hides_no_file(folder, clip, truth, kind):
    (folder / "rig").mkdir(), shutil.copy(clip, target := folder / "rig/0.mp4")
    with HOSTS[kind](folder) as host:
        for name in ("rig", "rig/", "rig/*.mp4", "rig"):
            assert len(va.VideoArray(f"{host.root}/{name}", storage_options=host.options)) == len(truth)
            host.drop()
        with pytest.raises(FileExistsError):
            va.imwrite(f"{host.root}/rig/0.mp4", truth[:3], fps=10, storage_options=host.options)
    assert target.read_bytes() == clip.read_bytes()


def test_the_timeout_holds_for_ftp():
    settings = {"videoarray.timeout-seconds": 1, "videoarray.retries": 0}
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        dask.config.set(settings),
        pytest.raises(OSError, match="Timeout"),
    ):
        va.VideoArray(f"ftp://127.0.0.1:{silent.getsockname()[1]}/a.mp4")


@pytest.mark.parametrize("name", ["a.mov", "a.avi"])
def test_buffered_files_cost_the_file_once_and_few_listings(tmp_path, monkeypatch, name):
    monkeypatch.setattr(ranges, "CHECK_SECONDS", 1000)
    path = clips.write(
        tmp_path / name, 120, "rawvideo", size=(160, 192), pix_fmt="rgb24" if "mov" in name else "bgr24"
    )
    with mock(tmp_path) as host:
        array = va.imread(f"{host.root}/{name}", chunks=5)
        assert host.bytes < 1.1 * path.stat().st_size
        go_cold()
        host.bytes = host.listings = 0
        assert clips.numbers_of(array.compute(scheduler="synchronous")) == list(range(120))
        assert host.bytes < 1.2 * path.stat().st_size and not host.listings


def test_different_files_are_read_side_by_side(folder, clip, truth):
    shutil.copy(clip, folder / "other.mp4")
    with mock(folder) as host, ThreadPoolExecutor(2) as threads:
        videos = [va.VideoArray(f"{host.root}/{name}") for name in ("clip.mp4", "other.mp4")]
        go_cold()
        barrier, met = threading.Barrier(2), []
        host.during_read = lambda: met or met.append(barrier.wait(60))
        assert_array_equal(list(threads.map(lambda video: video[50], videos)), truth[[50, 50]])
        assert met and not barrier.broken
