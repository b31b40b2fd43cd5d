"""Time videoarray's whole passes on more and more cores, check their frames, and print a Markdown table.

    python benchmarks/scaling.py 1080p.mp4 --cores 1 2 4 8 16

The video is looped by stream copy to four GOPs a core. Each cell is one new process, held to its cores.
Needs Linux.
"""

import argparse
import dataclasses
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import report
import stopwatch
import videos
from readers import CORES
from reference import wrong_frames
from rows import Work, everything

GOPS_A_CORE = 4
PASSES = {  # the reader, its method and mode, and how the frames are compared
    "Iterating in RGB": ("videoarray", "iterated", "rgb", "rgb"),
    "`map_frames`": ("videoarray", "mapped", "rgb", "reduced"),
    "A dask reduction": ("videoarray", "reduced", "rgb", "reduced"),
    "Shuffled batches at 224 x 224": ("videoarray", "shuffled", "scaled", "likeness"),
    "Decoding alone, a GOP a core": ("limit", "iterated", "rgb", "rgb"),
}


def measure(job, one_frame):
    """The timing, and how many cores were busy. A pass over `one_frame` first imports all that is needed."""
    stopwatch.measure(dataclasses.replace(job, path=one_frame, frames=1, numbers=range(1)))
    start, used = time.perf_counter(), time.process_time()
    timing = stopwatch.measure(job)
    return timing, (time.process_time() - used) / (time.perf_counter() - start)


def cell(video, cores, reader, method, mode, comparison):
    looped = videos.resized(video, GOPS_A_CORE * cores * video.keyframes[1])
    work = Work(method, everything, mode, workers=cores)
    job = stopwatch.Job(
        reader=reader,
        path=looped.path,
        frames=looped.frames,
        work=work,
        numbers=everything(looped),
        threads=cores if reader == "limit" else 0,
        trial=False,
        cache=None,
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        timing, busy = pool.submit(measure, job, videos.resized(video, 1).path).result()
    assert not wrong_frames(looped, timing.fingerprints, comparison), "videoarray gave a wrong frame"
    ((start, stop),) = timing.spans
    return f"{timing.frames / (stop - start):,.0f} ({busy:.1f}, {timing.peak_bytes / 1e9:.1f})"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("video", type=Path)
    parser.add_argument("--cores", nargs="+", type=int, default=[1, CORES])
    arguments = parser.parse_args()
    video = videos.describe(arguments.video)
    print(report.heading(video))
    print(report.header(["Frames a second (cores busy, peak GB)", *map(str, arguments.cores)]))
    for title, how in PASSES.items():
        print(report.line([title, *(cell(video, cores, *how) for cores in arguments.cores)]), flush=True)


if __name__ == "__main__":
    main()
