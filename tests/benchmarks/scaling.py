"""Time videoarray's whole passes on more and more cores, check their frames, and print a Markdown table.

    python tests/benchmarks/scaling.py 1080p.mp4 --cores 1 2 4 8 16
    python tests/benchmarks/scaling.py 1080p.mp4 --cores 2 16 --device cuda

The video is looped by stream copy to four GOPs a core. Each cell is one new process, held to its cores.
Needs Linux.
"""

import argparse
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import report
import videos
from readers import CORES
from reference import column_maxima, fingerprint, wrong_frames

GOPS_A_CORE, FRAMES_CHECKED = 4, 6


def iterated(va, path, device):
    return enumerate(va.VideoArray(path, **device))


def mapped(va, path, device):
    return enumerate(
        va.map_frames(column_maxima, va.VideoArray(path, **device), progress=False).result.values
    )


def reduced(va, path, device):
    return enumerate(column_maxima(va.imread(path, **device)).compute())


def shuffled(va, path, device):
    for frames, batch in va.VideoArray(path, height=224, width=224, **device).batches(shuffle=True, seed=0):
        yield from zip(frames.tolist(), batch, strict=True)


def limit(va, path, device):
    import readers

    return readers.Limit(path, "rgb", len(os.sched_getaffinity(0))).iterated(
        range(videos.describe(path).frames)
    )


PASSES = {  # a title, and how its frames are compared
    iterated: ("Iterating in RGB", "rgb"),
    mapped: ("`map_frames`", "reduced"),
    reduced: ("A dask reduction", "reduced"),
    shuffled: ("Shuffled batches at 224 x 224", "likeness"),
    limit: ("Decoding alone, a GOP a core", "rgb"),
}


def measure(one_pass, video, cores, device):
    """Frames a second, the cores that were busy, the peak memory, and some of the frames."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import videoarray as va

    np.empty(2**25 - 2**16, np.uint8)  # see stopwatch.py
    list(one_pass(va, videos.resized(video.origin, 1).path, device))  # which imports all that it needs
    va.VideoArray(video.path)
    checked, pictures = set(np.linspace(0, video.frames - 1, FRAMES_CHECKED, dtype=int).tolist()), {}
    start, used = time.perf_counter(), time.process_time()
    for number, picture in one_pass(va, video.path, device):
        if number in checked and picture is not None:
            pictures[number] = np.array(picture)
    seconds, used = time.perf_counter() - start, time.process_time() - used
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return video.frames / seconds, used / seconds, peak, {n: fingerprint(p) for n, p in pictures.items()}


def cell(one_pass, video, cores, device):
    video = videos.resized(video, GOPS_A_CORE * cores * video.keyframes[1])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        rate, busy, peak, pictures = pool.submit(measure, one_pass, video, cores, device).result()
    assert not wrong_frames(video, pictures, PASSES[one_pass][1]), "videoarray gave a wrong frame"
    return f"{rate:,.0f} ({busy:.1f}, {peak / 1e9:.1f})"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("video", type=Path)
    parser.add_argument("--cores", nargs="+", type=int, default=[1, CORES])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    video, device = videos.describe(arguments.video), {"device": "cuda"} if arguments.device == "cuda" else {}
    print(report.heading(video))
    print(report.header(["Frames a second (cores busy, peak GB)", *map(str, arguments.cores)]))
    for one_pass, (title, _) in PASSES.items():
        if one_pass is not limit or not device:
            cells = [cell(one_pass, video, cores, device) for cores in arguments.cores]
            print(f"| {' | '.join([title, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
