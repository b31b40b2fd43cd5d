"""Threads, processes, many files, long files and Ctrl-C."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import pickle
import platform
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import clips
import dask
import hooks
import numpy as np
import psutil
import pytest
from fsspec.implementations.http import HTTPFileSystem
from servers import serve

import videoarray as va

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux only")


@pytest.fixture(autouse=True)
def without_earlier_objects():
    """A child that collects garbage would copy every page that earlier tests left."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=["a.mp4", "a.ts", "http a.mp4", "http a.ts"])
def video(request, clip, tmp_path, as_large):
    name = request.param.split()[-1]
    clips.remux(clip, tmp_path / name)
    with (
        serve(tmp_path) as server,
        dask.config.set({"videoarray.threads": 2, "videoarray.byte-cache": 4000, "videoarray.retries": 0}),
    ):
        yield va.VideoArray(server.url(name) if "http" in request.param else tmp_path / name)


def read_at_random(video, truth, seed, count=25):
    for frame in np.random.default_rng(seed).integers(0, len(truth) - 3, count):
        key = slice(frame, frame + 3) if frame % 4 == 0 else frame
        np.testing.assert_array_equal(video[key], truth[key])


def test_sixteen_threads(video, truth):
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda seed: read_at_random(video, truth, seed), range(16)))


def child_reads(video, truth):
    faulthandler.dump_traceback_later(80, file=sys.__stderr__)  # so that a hang shows its place
    gc.collect()
    read_at_random(video, truth, 1, 8)
    video.close()
    gc.collect()


def run_children(method, count, video, truth):
    for _ in range(count):
        child = multiprocessing.get_context(method).Process(target=child_reads, args=(video, truth))
        child.start()
        child.join(90)
        code = child.exitcode
        child.kill()
        assert code == 0


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_forked_children(video, truth):
    read_at_random(video, truth, 0)
    run_children("fork", 1, video, truth)
    done = threading.Event()

    def keep_reading():
        while not done.is_set():
            read_at_random(video, truth, 2, 5)

    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(keep_reading)
        try:
            run_children("fork", 6, video, truth)
        finally:
            done.set()
        reading.result()


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_child_leaves_its_parents_sessions_open(clip, truth, monkeypatch):
    parent = os.getpid()
    monkeypatch.setattr(
        HTTPFileSystem, "close_session", staticmethod(lambda *_: os.getpid() == parent or os._exit(3))
    )
    with serve(clip.parent) as server:
        video = va.VideoArray(server.url(clip.name), storage_options={"headers": {"X-Session": "new"}})
        run_children("fork", 1, video, truth)


def test_spawned_children(clip, truth):
    with serve(clip.parent) as server:
        run_children("spawn", 1, va.VideoArray([server.url(clip.name)]), truth)


@needs_fork
def test_parent_and_child_exit_with_reads_under_way(long_gops):
    code = f"""
import os, dask, videoarray
dask.config.set({{"videoarray.threads": 2}})
video = videoarray.VideoArray({str(long_gops)!r})
video[100]
frames = iter(video)
next(frames)
lazy = video.to_dask()
[lazy[i].compute() for i in range(300, 306)]
if pid := os.fork():
    assert os.waitpid(pid, 0)[1] == 0
video[101]
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, timeout=90)


def resources():
    gc.collect()
    process = psutil.Process()
    handles = process.num_handles() if os.name == "nt" else process.num_fds()
    return np.array([handles, process.num_threads(), tracemalloc.get_traced_memory()[0] // 2**18])


@pytest.fixture
def traced():
    tracemalloc.start()
    yield
    hooks.stop_tracing_memory()


def test_many_videos_leave_nothing_behind(tmp_path, traced):
    kinds = [clips.write(tmp_path / name, 14).read_bytes() for name in ("a.mp4", "a.ts")]

    def open_and_read(numbers):
        for number in numbers:
            (path := tmp_path / f"{number}.bin").write_bytes(kinds[number % 2])
            assert clips.number_of(va.VideoArray(path, index=False)[3]) == 3

    with dask.config.set({"videoarray.decoders": 8}):
        open_and_read(range(30))
        before = resources()
        open_and_read(range(30, 180))
        assert (resources() - before <= [0, 0, 1]).all()


def test_many_reads_leave_nothing_behind(clip, truth, traced):
    video = va.VideoArray(clip)
    with dask.config.set({"videoarray.threads": 1}):
        read_at_random(video, truth, 0, 100)
        before = resources()
        read_at_random(video, truth, 1, 800)
        assert (resources() - before <= [0, 0, 1]).all()


class HeapFigures(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc's allocator")
def test_ffmpegs_heap_does_not_grow(tmp_path):
    """tracemalloc cannot see it. Each of these reads leaves a demuxer's packets half-way."""
    video = va.VideoArray(clips.write(tmp_path / "a.ts", 80, gop=2))
    figures = ctypes.CDLL(None).mallinfo2
    figures.restype = HeapFigures

    def in_use_after(rounds):
        for frame in [70, 60, 50, 40, 30, 20] * rounds:
            assert clips.number_of(video[frame]) == frame
        video.close()
        gc.collect()
        return figures().in_use

    with dask.config.set({"videoarray.threads": 1, "videoarray.picture-cache": 0}):
        sizes = [in_use_after(50) for _ in range(4)]
    assert np.diff(sizes).min() < 300 * 32  # a leaked packet is over 100 bytes


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("read", [lambda video: video[:], list, va.VideoArray.check])
def test_ctrl_c_ends_a_long_read_and_leaves_the_array_usable(
    clip, truth, tmp_path, monkeypatch, threads, read
):
    video = va.VideoArray(clips.remux(clip, tmp_path / "long.mp4", repeats=100))
    decoded = []

    def interrupting(*args):
        decoded.append(None)
        if len(decoded) == 100:
            signal.raise_signal(signal.SIGINT)

    hooks.watch(monkeypatch, "packet", interrupting)
    with dask.config.set({"videoarray.threads": threads}), pytest.raises(KeyboardInterrupt):
        read(video)
    for thread in threading.enumerate():
        if thread.name.startswith("videoarray") and not thread.daemon:
            thread.join()
    assert len(decoded) < 6000
    np.testing.assert_array_equal(video[6050:6060], truth[50:60])


def test_a_long_video_costs_its_index_and_no_more(tmp_path, counts):
    short = clips.write(tmp_path / "short.mp4", 60, gop=30, size=(16, 32))
    path = clips.remux(short, tmp_path / "hour.mp4", repeats=1800)
    va.VideoArray(path)
    array = va.imread(path, chunks="gop")
    assert len(array) == 108_000 and len(counts.scans) == 1 and not counts.packets
    frame = array[107_999]
    assert len(pickle.dumps(dict(frame.dask))) < 6000
    assert clips.number_of(frame.compute()) == 59 and len(counts.packets) <= 30


def test_opening_one_video_does_not_hold_up_another(clip, long_gops, monkeypatch):
    scanning, go_on = threading.Event(), threading.Event()

    def slow_scan(source, stream):
        if source.place.url == str(long_gops):
            scanning.set()
            assert go_on.wait(30)

    hooks.watch(monkeypatch, "scan", slow_scan)
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(va.VideoArray, long_gops)
        scanning.wait()
        assert len(va.VideoArray(clip)) == 120
        go_on.set()
        assert len(slow.result()) == 600
