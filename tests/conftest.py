import os
import signal
from types import SimpleNamespace

import buckets
import clips
import pytest

from videoarray._decoding import pool
from videoarray._decoding.cursor import Cursor
from videoarray._decoding.decoder import Decoder
from videoarray._io import source
from videoarray._io.place import Place
from videoarray._io.remote.byte_cache import BYTE_CACHE
from videoarray._pixels.convert import IDLE_SCALERS
from videoarray._reading import policy
from videoarray._reading.single_frames import PLAYERS
from videoarray._scanning import checksums, reuse
from videoarray._stores import copies, user_cache

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored


@pytest.fixture(autouse=True)
def fresh_process(tmp_path_factory, monkeypatch, request):
    """Each test has a cache folder of its own and finds nothing warm."""
    home = tmp_path_factory.mktemp("cache")
    for name in ("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):  # for the processes that a test starts
        monkeypatch.setenv(name, str(home))
    monkeypatch.setattr(user_cache, "folder", lambda: Place(str(home / "videoarray"), True))
    if not request.node.get_closest_marker("small_files"):  # the tiny clips stand for videos worth an index
        monkeypatch.setattr(reuse, "FEW_PACKETS", 0)
    for player in PLAYERS.items():
        player.stop()
    for kept in (PLAYERS, pool.IDLE, IDLE_SCALERS, BYTE_CACHE):
        kept.clear()
    policy._said.cache_clear()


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
    for module in (source, reuse, checksums, copies):
        monkeypatch.setattr(module, "SMALL_BYTES", 2 * source.SAMPLE_BYTES)


@pytest.fixture
def counts(monkeypatch):
    """Lists that grow by one for each packet decoded by a read, each seek and each scan in this process."""
    seen = SimpleNamespace(packets=[], seeks=[], scans=[])

    def spy(owner, name, log, when=lambda *args: True):
        real = getattr(owner, name)

        def counted(*args, **kwargs):
            if when(*args):
                log.append(None)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    spy(Decoder, "decode", seen.packets, lambda decoder, packet: packet is not None)
    spy(Cursor, "_start", seen.seeks)
    spy(reuse, "scan", seen.scans)
    return seen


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
