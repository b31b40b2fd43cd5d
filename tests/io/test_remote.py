"""Videos, indexes and caches on HTTP, S3 and chained URLs, against servers on loopback."""

import contextlib
import os
import pickle
import shutil
import signal
import tarfile
import threading
import time
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import av
import clips
import dask
import fsspec
import numpy as np
import pytest
import xarray as xr
from buckets import SECRET
from hooks import forget_connections, go_cold, run_command
from servers import serve
from store_files import cache_folder

import videoarray as va
from videoarray._decoding.demuxer import SourceFile
from videoarray._io.remote import ranges
from videoarray._runtime import progress

pytestmark = pytest.mark.usefixtures("pauses")
GOP, GOPS = 12, 40
KINDS = {
    "end.mp4": {},
    "start.mp4": {"movflags": "faststart"},
    "end.mov": {},
    "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "clip.mkv": {},
    "clip.ts": {},
}


@pytest.fixture
def server(clip, tmp_path, as_large):
    (folder := tmp_path / "served").mkdir()
    shutil.copy(clip, folder)
    with serve(folder) as server:
        yield server


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """A folder with the same 20 MB of noise in each container."""
    folder, random = tmp_path_factory.mktemp("heavy"), np.random.default_rng(0)
    with av.open(str(folder / "seed.mp4"), "w") as out:
        settings = {"preset": "ultrafast", "x264-params": clips.X264.format(gop=GOP) + ":qp=8"}
        stream = out.add_stream("libx264", 30, settings)
        stream.codec_context.height, stream.codec_context.width = 160, 192
        for _ in range(4 * GOP):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(random.integers(0, 255, (160, 192, 3), "u1"))))
        out.mux(stream.encode())
    for name, options in KINDS.items():
        clips.remux(folder / "seed.mp4", folder / name, repeats=GOPS // 4, container_options=options)
    return folder


@pytest.fixture(scope="module")
def noise(heavy):
    return clips.play(heavy / "seed.mp4")


# What reading costs


@pytest.mark.parametrize("name", ["end.mp4", "start.mp4", "end.mov"])
def test_an_mp4_is_indexed_from_its_header(heavy, name):
    with serve(heavy) as server:
        assert len(va.VideoArray(server.url(name))) == GOP * GOPS
        assert server.bytes < 2**20 < (heavy / name).stat().st_size / 10


def test_keyframes_with_parameters_in_band_are_only_peeked_at(tmp_path, as_large):
    seed = clips.write(tmp_path / "seed.mp4", 4, "libx265", size=(288, 384), params="qp=0:repeat-headers=1")
    path = clips.remux(seed, tmp_path / "a.mp4", repeats=60)
    start, stop = clips.packet_spans(seed)[0]
    with serve(tmp_path) as server:
        assert len(va.VideoArray(server.url(path.name)).keyframes) == 60
        assert server.bytes < 60 * (stop - start) / 2


@pytest.mark.parametrize("name", ["fragments.mp4", "clip.mkv", "clip.ts"])
def test_other_containers_are_read_once_with_progress(heavy, name, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with serve(heavy) as server:
        assert len(va.VideoArray(server.url(name))) == GOP * GOPS
        assert server.bytes < 1.05 * (heavy / name).stat().st_size
        assert server.requests < 40
        assert f"Indexing {name}" in capsys.readouterr().err
        go_cold()
        server.reset()
        va.VideoArray(server.url(name))
        assert server.bytes < 10_000 and server.requests == 3


@pytest.mark.parametrize("name", KINDS)
def test_one_frame_costs_its_gop_and_the_first_packet(heavy, noise, name):
    with av.open(str(heavy / name)) as container:
        starts = [packet.pos for packet in container.demux(video=0) if packet.size]
    with serve(heavy) as server:
        video = va.VideoArray(server.url(name))
        for frame in (17 * GOP, 20 * GOP + 5, 31 * GOP - 1):
            go_cold()
            server.reset()
            assert np.array_equal(video[frame], noise[frame % len(noise)])
            first = frame - frame % GOP
            budget = starts[first + GOP] - starts[first] + starts[1] - starts[0]
            if name == "clip.ts":  # FFmpeg probes the file's start, and reads on to find a packet's end
                budget += (
                    2**17 - (starts[1] - starts[0]) + starts[first + GOP + 1] - starts[first + GOP] + 2048
                )
            assert server.bytes <= budget
            assert server.requests <= 3


@pytest.mark.parametrize("name", ["end.mp4", "fragments.mp4", "clip.mkv", "clip.ts"])
def test_a_pass_costs_the_file_in_a_request_a_chunk(heavy, noise, name):
    with serve(heavy) as server:
        array = va.imread(server.url(name), chunks=2 * GOP)
        go_cold()
        server.reset()
        with dask.config.set({"videoarray.byte-cache": "4MiB"}):
            sums = array.sum(axis=(1, 2, 3)).compute(num_workers=2)
        assert np.array_equal(sums, np.tile(noise.sum(axis=(1, 2, 3)), GOPS // 4))
        assert server.bytes <= 1.1 * (heavy / name).stat().st_size
        assert server.requests <= array.numblocks[0] + 8  # the first packet, for a new decoder


# Faults


@pytest.mark.parametrize("fault", ["drop", "short", "less", "shift", 500, 503, 408, 421, 425, 429])
def test_passing_faults_are_retried(server, truth, fault):
    server.fail(None, fault, fault, None, None, fault, None, None, fault)
    video = va.VideoArray(server.url("clip.mp4"))
    go_cold()
    server.reset()
    server.fail(fault, fault, fault)
    assert np.array_equal(video[50:70], truth[50:70])
    assert server.requests > 3


@pytest.mark.parametrize("fault", ["drop", "short", "shift", 503])
def test_lasting_faults_are_io_errors_after_growing_pauses(server, truth, fault, pauses):
    video = va.VideoArray(server.url("clip.mp4"))
    go_cold()
    server.reset()
    server.always = fault
    with pytest.raises(OSError, match=r"clip.mp4: I/O failed, 6 attempt"):
        video[50]
    assert 6 <= server.requests <= 12  # aiohttp itself asks again after a dropped connection
    assert len(pauses) == 5 and pauses == sorted(pauses)
    server.reset()
    assert np.array_equal(video[50], truth[50])


def test_a_timeout_is_retried_and_then_raised(server, truth):
    video = va.VideoArray(server.url("clip.mp4"))
    go_cold()
    server.fail("stall")
    with dask.config.set({"videoarray.timeout-seconds": 1}):
        assert np.array_equal(video[50], truth[50])
        go_cold()
        server.always = "stall"
        with dask.config.set({"videoarray.retries": 0}), pytest.raises(OSError, match="Timeout"):
            video[100]


@pytest.mark.parametrize(
    "url", ["{}*.mp4", "simplecache::{}clip.mp4", "blockcache::{}clip.mp4", "s3://b/*.mp4"]
)
def test_the_timeout_holds_for_listings_and_caches(server, url, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    s3 = {"endpoint_url": server.url(""), "key": "testing", "secret": "testing"}
    s3["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    va.VideoArray(server.url("clip.mp4"))  # a connection made under the default timeout
    server.always = "stall"
    settings = {"videoarray.timeout-seconds": 1, "videoarray.retries": 0}
    with dask.config.set(settings), pytest.raises(OSError, match=r"I/O failed.*Timeout"):
        va.VideoArray(url.format(server.url("")), storage_options={"s3": s3})


def test_no_limit_is_set_on_a_whole_download(server, monkeypatch):
    timeouts, real = [], aiohttp.ClientSession._request

    def request(session, *arguments, **options):
        timeouts.append(options.get("timeout", session.timeout))
        return real(session, *arguments, **options)

    monkeypatch.setattr(aiohttp.ClientSession, "_request", request)
    va.VideoArray(f"simplecache::{server.url('clip.mp4')}")
    assert {(timeout.total, timeout.sock_read) for timeout in timeouts} == {(None, 60)}


@pytest.mark.parametrize("fault", ["drop", 503, 425])
def test_a_transient_fault_behind_a_cache_is_no_absent_file(server, truth, fault):
    server.fail(fault, fault, fault)
    assert np.array_equal(va.VideoArray(f"simplecache::{server.url('clip.mp4')}")[9], truth[9])


@pytest.mark.parametrize("bug", [AttributeError, KeyError, IndexError, TypeError])
def test_a_bug_in_a_filesystem_is_not_retried(bug, pauses):
    class Buggy(fsspec.AbstractFileSystem):
        def info(self, path, **options):
            raise bug("typo")

    fsspec.register_implementation(protocol := f"buggy{bug.__name__.lower()}", Buggy, clobber=True)
    with pytest.raises(OSError, match=f"{bug.__name__}: .?typo"):
        va.VideoArray(f"{protocol}://clip.mp4")
    assert not pauses


@pytest.mark.parametrize("unit", ["Bytes", "BYTES"])
def test_range_units_ignore_case(server, truth, unit):
    server.edit = lambda headers: headers.update({"Content-Range": unit + headers["Content-Range"][5:]})
    assert np.array_equal(va.VideoArray(server.url("clip.mp4"))[50], truth[50])


@pytest.mark.parametrize("name", ["clip.mkv", "clip.ts"])
def test_a_failure_during_a_scan_is_not_the_end_of_the_file(heavy, name):
    with serve(heavy) as server:
        server.always = lambda name, start, stop: "short" if 2**22 < start < 2**24 else None
        with pytest.raises(OSError, match="I/O failed"):
            va.VideoArray(server.url(name))
    assert not any(cache_folder().glob("*/*.zarr"))


def test_a_failure_while_demuxing_is_not_damage(heavy, noise):
    with serve(heavy) as server:
        video = va.VideoArray(server.url("clip.ts"))
        go_cold()
        server.always = lambda name, start, stop: 502 if start > 2**20 else None
        with pytest.raises(OSError, match="HTTP 502"):
            video[200]
        server.reset()
        assert np.array_equal(video[200], noise[200 % len(noise)])


@pytest.mark.parametrize(
    ("status", "error"),
    [(404, FileNotFoundError), (403, PermissionError), (400, PermissionError), (407, OSError)],
)
def test_refusals_are_not_retried(server, status, error):
    server.always = status
    with pytest.raises(error, match=r"clip\.mp4"):
        va.VideoArray(server.url("clip.mp4"))
    assert server.requests == 1


def test_a_refused_sidecar_costs_one_request(server):
    server.always = lambda name, start, stop: 403 if ".index.zarr" in name else None
    assert len(va.VideoArray(server.url("clip.mp4"))) == 120
    assert sum(".index.zarr" in path for path, _ in server.log) == 1


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_without_ranges_gets_one_download(clip, truth, lengths):
    with serve(clip.parent, ranges=False, lengths=lengths) as server:
        video = va.VideoArray(server.url(clip.name))
        assert np.array_equal(video[:], truth)
        assert server.bytes == clip.stat().st_size
        go_cold()
        forget_connections()  # as on a worker, whose threads all start at once
        with ThreadPoolExecutor(8) as threads:
            assert np.array_equal(list(threads.map(video.__getitem__, range(0, 120, 12))), truth[::12])
        assert server.bytes == 2 * clip.stat().st_size


def test_threads_that_connect_at_once_get_one_download(clip, truth, monkeypatch):
    new_file = ranges._new_file

    def slow_new_file(place):
        time.sleep(0.2)
        return new_file(place)

    with serve(clip.parent, ranges=False) as server:
        video = va.VideoArray(server.url(clip.name))
        go_cold()
        forget_connections()
        server.reset()
        monkeypatch.setattr(ranges, "_new_file", slow_new_file)
        with ThreadPoolExecutor(8) as threads:
            assert np.array_equal(list(threads.map(video.__getitem__, range(0, 120, 12))), truth[::12])
        assert server.bytes == clip.stat().st_size


def test_a_download_over_the_limit_is_refused(clip):
    with serve(clip.parent, ranges=False, lengths=False) as server:
        with dask.config.set({"videoarray.disk-cache": 1000}), pytest.raises(va.VideoError, match="Range"):
            va.VideoArray(server.url(clip.name))
        assert server.requests == 1


@pytest.mark.parametrize("etags", [True, False])
def test_a_replaced_video_is_noticed(tmp_path, etags):
    clips.write(tmp_path / "a.mp4", 40)
    with serve(tmp_path, etags=etags) as server:
        video = va.VideoArray(server.url("a.mp4"))
        clips.write(tmp_path / "a.mp4", 20, first=500)
        go_cold()
        with pytest.raises(va.VideoError, match="changed after it was opened"):
            video[30]
        assert clips.numbers_of(va.VideoArray(server.url("a.mp4"))) == list(range(500, 520))


def test_equal_etags_do_not_make_two_videos_one(tmp_path):
    for name, first in (("a.y4m", 0), ("b.y4m", 500)):
        os.utime(clips.write(tmp_path / name, 3, "rawvideo", first=first), (10**9, 10**9))
    with serve(tmp_path) as server:
        firsts = [va.VideoArray(server.url(name), frame_cache=True)[0] for name in ("a.y4m", "b.y4m")]
    assert clips.numbers_of(firsts) == [0, 500]


@contextlib.contextmanager
def default_ctrl_c():
    """A test run that was started in the background inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("moment", ["waiting for the server", "entering a callback"])
def test_ctrl_c_during_a_scan(heavy, moment, monkeypatch):
    real_read, pressed = SourceFile.read, []

    def press():
        pressed.append(True)
        signal.raise_signal(signal.SIGINT)

    def stall(name, start, stop):
        if 2**22 < start < 2**24 and not pressed:
            press()
            return "stall"
        return None

    def read(file, size):
        if file.position > 2**22 and not pressed:
            press()
        return real_read(file, size)

    with serve(heavy) as server, default_ctrl_c():
        if moment == "waiting for the server":
            server.always = stall
        else:
            monkeypatch.setattr(SourceFile, "read", read)
        with pytest.raises(KeyboardInterrupt):
            va.VideoArray(server.url("clip.mkv"))
        assert not any(cache_folder().glob("*/*.zarr"))
        assert len(va.VideoArray(server.url("clip.mkv"))) == GOP * GOPS


def test_ctrl_c_during_a_stalled_read(server, truth):
    video = va.VideoArray(server.url("clip.mp4"))
    go_cold()
    server.always = lambda *request: signal.raise_signal(signal.SIGINT) or "stall"
    with default_ctrl_c(), pytest.raises(KeyboardInterrupt):
        video[50]
    server.reset()
    assert np.array_equal(video[50], truth[50])


@pytest.mark.parametrize("read", [lambda video: video[:], list, va.VideoArray.check])
def test_ctrl_c_also_ends_the_threads_that_wait_for_the_server(long_gops, read, pauses):
    """Python would wait for them at exit, through every timeout and retry."""
    first, main_thread = threading.Lock(), threading.main_thread().ident

    def stall(*request):
        if first.acquire(blocking=False):
            signal.pthread_kill(main_thread, signal.SIGINT)
        return "stall"

    with serve(long_gops.parent) as server, dask.config.set({"videoarray.threads": 2}):
        video = va.VideoArray(server.url(long_gops.name))
        go_cold()
        server.always = stall
        with default_ctrl_c(), pytest.raises(KeyboardInterrupt):
            read(video)
        for thread in threading.enumerate():
            if thread.name.startswith("videoarray") and not thread.daemon and thread.is_alive():
                thread.join(20)
                assert not thread.is_alive()
    assert not pauses


# Kinds of URL


def test_storage_options_reach_the_server(server, truth):
    video = va.VideoArray(server.url("clip.mp4"), storage_options={"headers": {"X-Token": SECRET}})
    go_cold()
    assert np.array_equal(pickle.loads(pickle.dumps(video))[70], truth[70])
    assert {headers["X-Token"] for _, headers in server.log} == {SECRET}


def test_a_new_signature_finds_the_index_again(server, counts):
    for signature in ("old", "new"):
        va.VideoArray(f"{server.url('clip.mp4')}?signature={signature}")
    assert len(counts.scans) == 1
    assert all(path.startswith("/clip.mp4?signature=") for path, _ in server.log)


def test_a_published_sidecar_and_cache_are_read_over_http(server, truth, counts):
    url = server.url("clip.mp4")
    assert run_command(["index", url, "-o", str(server.folder / "clip.mp4.index.zarr")]) == 0
    assert run_command(["cache", url, str(server.folder / "frames.zarr")]) == 0
    assert run_command(["cache", "--clear"]) == 0
    counts.scans.clear(), counts.packets.clear()
    va.VideoArray(url)
    assert np.array_equal(va.VideoArray(url, frame_cache=server.url("frames.zarr"))[60:65], truth[60:65])
    assert not counts.scans and not counts.packets


def test_a_store_that_takes_no_writes_warns_without_retrying(server, truth, pauses):
    with pytest.warns(RuntimeWarning, match="cannot write the frame cache"):
        video = va.VideoArray(server.url("clip.mp4"), frame_cache=server.url("frames.zarr"))
        assert np.array_equal(video[5], truth[5])
    assert not pauses


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_whole_file_cache_downloads_once(server, clip, truth, tmp_path, cache):
    options = {cache: {"cache_storage": str(tmp_path / "copies")}, "http": {"headers": {"X-Token": "t"}}}
    for _ in range(2):
        go_cold()
        video = va.VideoArray(f"{cache}::{server.url('clip.mp4')}", storage_options=options)
        assert np.array_equal(video[::7], truth[::7])
    assert server.bytes <= 2 * clip.stat().st_size  # fsspec's test of existence is a GET too
    assert {headers["X-Token"] for _, headers in server.log} == {"t"}


def test_a_broken_download_is_not_taken_for_the_file(server, truth, tmp_path):
    server.fail(None, "short")
    options = {"simplecache": {"cache_storage": str(tmp_path / "copies")}}
    video = va.VideoArray(f"simplecache::{server.url('clip.mp4')}", storage_options=options)
    assert np.array_equal(video[:], truth)


def pack(archive, video, compression=zipfile.ZIP_STORED):
    if archive.suffix == ".tar":
        with tarfile.open(archive, "w") as file:
            file.add(video, "day/clip.mp4")
    else:
        with zipfile.ZipFile(archive, "w", compression) as file:
            file.write(video, "day/clip.mp4")
    return archive


@pytest.mark.parametrize(
    "url",
    [
        "zip://day/clip.mp4::{folder}/stored.zip",
        "zip://day/*.mp4::{folder}/deflated.zip",
        "zip://day/clip.mp4::{http}stored.zip",
        "zip://day::simplecache::{http}deflated.zip",
        "tar://day/clip.mp4::{folder}/all.tar",
        "blockcache::{http}clip.mp4",
        "memory://threads/clip.mp4",
        "file://{folder}/clip.mp4",
    ],
)
def test_any_url_is_exact_from_many_threads(server, clip, truth, url):
    pack(server.folder / "stored.zip", clip)
    pack(server.folder / "deflated.zip", clip, zipfile.ZIP_DEFLATED)
    pack(server.folder / "all.tar", clip)
    fsspec.filesystem("memory").pipe("/threads/clip.mp4", clip.read_bytes())
    video = va.VideoArray(url.format(folder=server.folder.as_posix(), http=server.url("")))
    frames = np.random.default_rng(0).permutation(120)[:32]
    go_cold()
    with dask.config.set({"videoarray.byte-cache": 0}), ThreadPoolExecutor(8) as threads:
        assert np.array_equal(list(threads.map(video.__getitem__, frames)), truth[frames])


@pytest.mark.parametrize("url", ["tar://a.mp4::all.tar", "tar://*.mp4::file://all.tar"])
def test_a_relative_archive_does_not_follow_the_current_folder(tmp_path, monkeypatch, url):
    for first, folder in ((10, tmp_path / "here"), (50, tmp_path / "there")):
        folder.mkdir()
        with tarfile.open(folder / "all.tar", "w") as archive:
            archive.add(clips.write(tmp_path / "member.mp4", 3, first=first), "a.mp4")
    monkeypatch.chdir(tmp_path / "here")
    video = va.VideoArray(url)
    monkeypatch.chdir(tmp_path / "there")
    assert clips.numbers_of(va.VideoArray(url)) == [50, 51, 52]
    go_cold()
    assert clips.numbers_of(video) == [10, 11, 12]


@pytest.mark.parametrize("where", ["{folder}/", "{http}"])
def test_an_archive_is_listed_once_for_all_its_members(server, tmp_path, monkeypatch, where):
    with tarfile.open(server.folder / "shard.tar", "w") as shard:
        for at in range(4):
            shard.add(clips.write(tmp_path / "member.mp4", 3, first=10 * at), f"{at}.mp4")
    listings, begin = [], tarfile.TarFile.__init__
    monkeypatch.setattr(tarfile.TarFile, "__init__", lambda *a, **k: listings.append(begin(*a, **k)))
    archive = where.format(folder=server.folder.as_posix(), http=server.url("")) + "shard.tar"
    videos = [va.VideoArray(f"tar://{at}.mp4::{archive}") for at in range(4)]
    with dask.config.set({"videoarray.byte-cache": 0}):
        go_cold()
        assert [clips.number_of(video[frame]) for frame in (2, 0) for video in videos] == [
            first + frame for frame in (2, 0) for first in (0, 10, 20, 30)
        ]
    assert len(listings) == 1


@pytest.mark.parametrize("protocol", ["tar", "zip"])
@pytest.mark.parametrize("prefixes", [("./", "./", "./"), ("", "./", ""), ("", "", "")])
def test_a_dot_before_a_members_name_makes_no_difference(tmp_path, protocol, prefixes):
    names = [prefix + name for prefix, name in zip(prefixes, ["0.mp4", "1.mp4", "day/2.mp4"], strict=True)]
    members = {name: clips.write(tmp_path / f"{at}.mp4", 2, first=2 * at) for at, name in enumerate(names)}
    path = tmp_path / f"all.{protocol}"
    if protocol == "tar":
        with tarfile.open(path, "w") as archive:
            archive.add(tmp_path, ".", recursive=False)
            for name, video in members.items():
                archive.add(video, name)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("./", b"")
            for name, video in members.items():
                archive.writestr(name, video.read_bytes())

    expected = {"1.mp4": [2, 3], "*.mp4": [0, 1, 2, 3], "": [0, 1, 2, 3], "day": [4, 5], "**/2.*": [4, 5]}
    for prefix in ("", "./"):
        for name, numbers in expected.items():
            assert clips.numbers_of(va.VideoArray(f"{protocol}://{prefix}{name}::{path}")) == numbers


def test_an_absent_member_of_an_archive(clip, tmp_path, pauses):
    with pytest.raises(FileNotFoundError, match=r"other\.mp4"):
        va.VideoArray(f"zip://day/other.mp4::{pack(tmp_path / 'a.zip', clip)}")
    assert not pauses


def test_a_replaced_archive_is_noticed(clip, tmp_path):
    url = f"zip://day/clip.mp4::{pack(tmp_path / 'a.zip', clip)}"
    video = va.VideoArray(url)
    pack(tmp_path / "a.zip", clips.write(tmp_path / "b.mp4", 20, first=500))
    go_cold()
    with pytest.raises(va.VideoError, match="changed after it was opened"):
        video[30]
    assert clips.numbers_of(va.VideoArray(url)) == list(range(500, 520))


def test_an_unknown_protocol_is_named():
    with pytest.raises(ValueError, match="nosuch"):
        va.VideoArray("nosuch://bucket/clip.mp4")


# S3


def test_video_index_and_cache_on_s3(s3, truth, counts):
    places = {"index": f"{s3.root}/index.zarr", "frame_cache": f"{s3.root}/frames.zarr"}
    for _ in range(2):
        go_cold()
        counts.packets.clear()
        video = va.VideoArray(f"{s3.root}/clip.mp4", storage_options=s3.options, **places)
        assert np.array_equal(video.to_dask("gop")[22:26].compute(), truth[22:26])
    assert len(counts.scans) == 1 and not counts.packets
    stored = xr.open_zarr(places["frame_cache"], storage_options=s3.options)
    assert np.array_equal(stored.frames[22:26], truth[22:26])
    with pytest.raises(va.VideoError, match="another video, version or options"):
        va.VideoArray(f"{s3.root}/clip.mp4", storage_options=s3.options, height=24, **places)
    for name in s3.filesystem.find(s3.root):
        assert not name.endswith(".json") or SECRET.encode() not in s3.filesystem.cat_file(name, start=0)


def test_folders_globs_and_chains_on_s3(s3, tmp_path):
    for number, first in ((9, 0), (10, 6)):
        s3.filesystem.pipe_file(
            f"{s3.root}/rig/{number}.mkv", clips.write(tmp_path / "a.mkv", 6, first=first).read_bytes()
        )
    for url in (f"{s3.root}/rig", f"{s3.root}/rig/*.mkv", f"simplecache::{s3.root}/rig/"):
        assert clips.numbers_of(va.VideoArray(url, storage_options={"s3": s3.options})) == list(range(12))
    with pytest.raises(FileNotFoundError, match=r"absent\.mp4"):
        va.VideoArray(f"{s3.root}/absent.mp4", storage_options=s3.options)


@pytest.mark.parametrize("change", [lambda data: data[:100], lambda data: data[::-1]])
def test_a_replaced_object_is_noticed(s3, clip, change):
    video = va.VideoArray(f"{s3.root}/clip.mp4", storage_options=s3.options)
    s3.filesystem.pipe_file(f"{s3.root}/clip.mp4", change(clip.read_bytes()))
    go_cold()
    with pytest.raises(va.VideoError, match="changed after it was opened"):
        video[100]


def test_an_empty_first_page_is_no_empty_folder(s3, moto, clip):
    s3.filesystem.pipe_file(f"{s3.root}/out/notes.txt", b"mine")
    with moto.empty_first_pages(), pytest.raises(FileExistsError, match="did not write"):
        video = va.VideoArray(clip, storage_options=s3.options)
        va.map_frames(clips.numbers_of, video, f"{s3.root}/out", progress=False)
    assert [name.rpartition("/")[2] for name in s3.filesystem.find(f"{s3.root}/out")] == ["notes.txt"]


def test_a_presigned_url(s3, truth):
    video = va.VideoArray(s3.filesystem.sign(f"{s3.root}/clip.mp4"))
    assert np.array_equal(video[77], truth[77])
    assert video.locate(0)[0].endswith("/clip.mp4")


# Secrets


def with_secret(server, way, name="clip.mp4"):
    url = server.url(name)
    return {
        "query": (f"{url}?user=me&signature={SECRET}", None),
        "password": (url.replace("://", f"://me:{SECRET}@"), None),
        "header": (url, {"headers": {"Authorization": f"Bearer {SECRET}"}}),
        "cache": (f"simplecache::{url}?signature={SECRET}", None),
        "archive": (f"zip://day/clip.mp4::{url.replace('.mp4', '.zip')}?signature={SECRET}", None),
    }[way]


WAYS = ["query", "password", "header", "cache", "archive"]


@pytest.mark.parametrize("way", WAYS)
def test_secrets_are_in_no_repr_task_name_or_store(server, clip, tmp_path, way, capsys):
    pack(server.folder / "clip.zip", clip)
    url, options = with_secret(server, way)
    video = va.VideoArray(url, storage_options=options, frame_cache=tmp_path / "frames.zarr")
    array, labelled = video.to_dask("gop"), video.to_xarray()
    results = va.map_frames(lambda b: b[:, 0, 0], video, tmp_path / "results.zarr", frames=slice(3))
    run_command(["cache", "--list"])
    shown = [video, video._repr_html_(), video.locate(3), video.info, video.check(), array, results]
    shown += [array._repr_html_(), dict(array.dask), labelled, labelled.attrs, capsys.readouterr()]
    assert SECRET not in repr(shown)
    files = [p for root in (tmp_path, cache_folder()) for p in root.rglob("*")]
    assert sum(path.name == "zarr.json" for path in files) > 10
    for path in files:
        assert SECRET not in str(path) and (path.is_dir() or SECRET.encode() not in path.read_bytes())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", ["drop", "short", 403, 404, 500, "not a video"])
def test_secrets_are_in_no_error_or_traceback(server, way, fault):
    for name in ("text.mp4", "text.zip"):
        (server.folder / name).write_text("no video")
    url, options = with_secret(server, way, "text.mp4")
    server.always = None if fault == "not a video" else fault
    with pytest.raises((OSError, va.VideoError), match=r"text\.") as caught:
        va.VideoArray(url, storage_options=options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
