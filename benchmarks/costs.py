"""Measure videoarray's own costs, each beside its baseline in the same run.

    python benchmarks/costs.py VIDEO

VIDEO should have long GOPs. Needs `fork`: Linux or macOS.
"""

import multiprocessing
import os
import resource
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask
import numpy as np
import xarray  # noqa: F401 (imports are not timed)
import zarr

import videoarray as va
from videoarray._decoding.decoder import Decoder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import clips


def milliseconds(*works, repeats=3):
    """The median time of each work, taken in turn."""
    times = [[] for _ in works]
    for repeat in range(repeats):
        for work, own in zip(works, times, strict=True):
            start = time.perf_counter()
            work(repeat)
            own.append(1000 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def reduction(path, scratch):
    packets, decode = [], Decoder.decode
    Decoder.decode = lambda self, packet: (packets.append(packet is not None), decode(self, packet))[1]
    array = va.imread(path)
    array.mean().compute(num_workers=2)
    peak = peak_megabytes()
    return f"`mean()` on 2 threads: peak {peak:.0f} MB, {sum(packets) / len(array):.2f} packets a frame"


def map_frames_overhead(path, scratch):
    def func(batch):
        return batch.max(axis=1)

    def by_hand(_):
        frames, rows = iter(va.VideoArray(path)), []
        for start in range(0, count, 32):
            batch = np.empty((min(32, count - start), *shape), np.uint8)
            for row, frame in zip(batch, frames, strict=False):
                row[:] = frame
            rows.append(func(batch))

    def mapped(repeat):
        va.map_frames(func, path, scratch / f"{repeat}.zarr", frames=slice(count), progress=False)

    length, *shape = va.VideoArray(path).shape
    count = min(500, length)
    with dask.config.set({"videoarray.threads": 1, "scheduler": "sync"}):
        hand, ours = milliseconds(by_hand, mapped)
    return f"`map_frames` with a store, on one thread: {ours / hand:.2f} times the loop by hand"


def first_cached_read(path, scratch):
    def read(repeat, **options):
        with va.VideoArray(path, **options) as video:
            video[(repeat * 337 + 101) % len(video)]

    plain, caching = milliseconds(
        read, lambda repeat: read(repeat, frame_cache=scratch / "c.zarr"), repeats=7
    )
    return f"Opening and a first random read, with a frame cache: {caching / plain:.2f} times without"


def zarrs_own_cost(path, scratch):
    video = va.VideoArray(
        path, height=224, width=224, index=scratch / "i.zarr", frame_cache=scratch / "f.zarr"
    )
    video[:50]
    frames = zarr.open(scratch / "f.zarr", mode="r")["frames"]
    ours, theirs = milliseconds(video.__getitem__, lambda i: frames[i], repeats=50)
    opening, loading = milliseconds(
        lambda _: va.VideoArray(path, index=scratch / "i.zarr"),
        lambda _: zarr.open(scratch / "i.zarr", mode="r")["tables"][:],
        repeats=20,
    )
    return (
        f"A cached frame of 224 x 224: {ours:.2f} ms, and {theirs:.2f} ms through zarr. A whole second open: "
        f"{opening:.1f} ms, and {loading:.1f} ms for the index alone through zarr"
    )


def many_clips(_, scratch):
    data, lines = clips.write(scratch / "tiny.mp4", 10, size=(32, 32)).read_bytes(), []
    (folder := scratch / "clips").mkdir()

    def job(count, store):
        for at in range(len(list(folder.iterdir())), count):
            (folder / f"{at}.mp4").write_bytes(data)
        start = time.perf_counter()
        va.map_videos(lambda batch: batch.mean(axis=(1, 2)), folder, store, resume=True, progress=False)
        return time.perf_counter() - start

    for count in (1000, 10_000):
        seconds = job(count, store := scratch / f"{count}.zarr")
        objects = sum(path.is_file() for path in store.rglob("*"))
        lines.append(
            f"`map_videos` of {count:,} tiny clips: {seconds:.1f} s, peak {peak_megabytes():.0f} MB, "
            f"{objects} objects"
        )
    return "\n- ".join([*lines, f"With 20 more: {job(10_020, store):.1f} s"])


def writing(path, scratch):
    array, peaks = va.imread([path] * 7, height=360) // 2, []
    for length in (1000, 10_000):
        va.imwrite(scratch / f"{length}.mp4", array[:length], progress=False)
        peaks.append(peak_megabytes())
    return "`imwrite` of 1,000 and of 10,000 frames of 360 rows: peak {:.0f} and {:.0f} MB".format(*peaks)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def ctrl_c(path, scratch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    video, sent = va.VideoArray([path] * 20, height=64), []
    threading.Timer(
        1, lambda: (sent.append(time.perf_counter()), os.kill(os.getpid(), signal.SIGINT))
    ).start()
    try:
        video[:]
    except KeyboardInterrupt:
        return f"Ctrl-C in a long read returns after {1000 * (time.perf_counter() - sent[0]):.0f} ms"
    return "The read ended before Ctrl-C"


def long_videos(_, scratch):
    clip, lines = clips.write(scratch / "clip.mp4", 250, gop=10, size=(16, 32)), []
    for laps in (4, 432, 4320):
        path = clips.remux(clip, scratch / f"{laps}.mp4", repeats=laps)

        def opened(_, path=path):
            return va.imread(path, chunks="gop")

        (first,) = milliseconds(lambda _, path=path: va.VideoArray(path), repeats=1)
        (again,), array = milliseconds(opened), opened(0)
        (one,) = milliseconds(lambda i, array=array: array[i * 7919 % array.shape[0]].compute(), repeats=100)
        lines.append(
            f"{len(array):,} frames in {array.numblocks[0]:,} chunks: first open {first:.0f} ms, "
            f"`imread` from the saved index {again:.0f} ms, `x[i].compute()` {one:.1f} ms"
        )
    return "\n- ".join(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for measure in (
            reduction,
            map_frames_overhead,
            first_cached_read,
            zarrs_own_cost,
            many_clips,
            writing,
            ctrl_c,
            long_videos,
        ):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                print("-", process.submit(measure, sys.argv[1], Path(folder)).result(), flush=True)
