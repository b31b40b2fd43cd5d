import os
import signal
from types import SimpleNamespace

import buckets
import clips
import dask
import hooks
import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored


@pytest.fixture(autouse=True)
def fresh_process(tmp_path_factory, monkeypatch, request):
    """Each test has a cache folder of its own and finds nothing warm."""
    home = tmp_path_factory.mktemp("cache")
    for name in ("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):  # for the processes that a test starts
        monkeypatch.setenv(name, str(home))
    hooks.reset_process(monkeypatch, home / "videoarray")
    if not request.node.get_closest_marker("small_files"):  # the tiny clips stand for videos worth an index
        hooks.save_every_index(monkeypatch)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """120 frames of H.264 with B-frames in MP4, a keyframe every 12. Not to be changed."""
    return clips.write(tmp_path_factory.mktemp("clip") / "clip.mp4", 120)


@pytest.fixture(scope="session")
def truth(clip):
    return clips.play(clip)


@pytest.fixture(scope="session")
def long_gops(tmp_path_factory):
    """600 frames in three GOPs. Not to be changed."""
    return clips.write(tmp_path_factory.mktemp("clip") / "long_gops.mp4", 600, gop=200)


@pytest.fixture
def as_large(monkeypatch):
    """Tiny clips are handled as large files are: fetched in ranges, and as MP4 checksummed only in part."""
    hooks.treat_files_as_large(monkeypatch)


@pytest.fixture
def counts(monkeypatch):
    """The packets, seeks, scans, scanned_packets, opens, bytes and conversions: see `hooks.count`."""
    return hooks.count(monkeypatch)


@pytest.fixture
def frames_alive(monkeypatch):
    """How many decoded frames were in memory after each read by an expression, with no decoding ahead."""
    hooks.set_tile_elements(monkeypatch, 2**14)  # or else a tile would hold dozens of the tiny frames
    with dask.config.set({"videoarray.look-ahead": 0}):
        yield hooks.count_frames_alive(monkeypatch)


@pytest.fixture(scope="session")
def moto():
    with buckets.s3_server() as server:
        yield server


@pytest.fixture
def s3(moto, clip):
    return buckets.new_bucket(moto, clip)


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between retries, which are noted instead of being waited out."""
    monkeypatch.setattr("videoarray._io.retries.time", SimpleNamespace(sleep=(asked := []).append))
    return asked
