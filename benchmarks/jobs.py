"""Time whole jobs beside the peers, check their results, and print a Markdown table for each video.

    python benchmarks/jobs.py flies.mp4 1080p.mp4 --jobs jumps loop

The videos should have GOPs of 250. Every run is a new process with an empty cache folder. Each peer runs once
at each setting, and the fastest then runs in turn with videoarray. Needs Linux.
"""

import argparse
import contextlib
import importlib
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import job_code
import numpy as np

CORES, CLIPS, LATENCY_SECONDS = os.cpu_count(), 500, 0.03
LEVELS = 3  # the most that results may differ by on average, since libraries scale and convert differently


class Row(NamedTuple):
    title: str
    job: str
    input: str
    target: float | None
    rivals: tuple[tuple[str, int], ...]  # a library and its threads


def peers(*threads):
    return tuple((name, count) for name in ("torchcodec", "decord2", "opencv") for count in threads)


OWN, PYAV = (("own pass", 0),), (("pyav", 0),)
ROWS = {
    "frames": Row(
        "Shuffled frames at 224 x 224, a frame", "shuffled_frames", "ten minutes", 10, peers(CORES)
    ),
    "clips": Row(
        "Shuffled clips of 16 at step 4, a clip", "shuffled_clips", "ten minutes", 2.5, peers(CORES)
    ),
    "open": Row("A first open of a short MP4", "first_opens", "clips", 0.5, (("opencv", 0), ("opencv", 1))),
    "epoch": Row("A clip of 16 at step 4 from each of 200 files", "first_epoch", "clips", 1.5, peers(1)),
    "later-epoch": Row("The same in a later epoch", "later_epoch", "clips", 1.5, peers(1)),
    "robot": Row("A random frame of AV1 with GOPs of 2", "random_frames", "robot", 1.1, peers(0, 1)[:2]),
    "robot-window": Row("A random window of three", "random_windows", "robot", 1.1, peers(0, 1)[:2]),
    "local": Row("500 clips at 1 fps, local, a clip", "many_clips", "clips", 1.2, peers(CORES)),
    "http": Row("The same over HTTP with 30 ms of latency", "many_clips", "urls", 1.5, peers(CORES)[::2]),
    "http-threads": Row(
        "The same, with four threads a core for peers", "many_clips", "urls", None, peers(4 * CORES)[::2]
    ),
    "background": Row("A median background from 100 frames", "background", "video", 1.5, peers(0)),
    "spread": Row("The same without NumPy's median", "spread_frames", "video", None, peers(0)),
    "jumps": Row("A jump on a background-subtracted layer", "jumps", "video", 1.5, peers(0)),
    "arenas": Row("Eight arenas through dask, a frame", "arenas", "1000 frames", 0.8, OWN),
    "differences": Row("Frame differences through dask, a frame", "differences", "1000 frames", 0.8, OWN),
    "loop": Row("`for i in range(1000): v[i]` after other reads, a frame", "loop", "video", 1, peers(0)),
    "loop-work": Row("The same with 5 ms of work a frame", "loop_with_work", "video", 1.2, peers(0)),
    "iteration-work": Row(
        "Iterating with 5 ms of work a frame", "iteration_with_work", "video", 1.2, peers(0)
    ),
    "start": Row("From a new process to the first frame", "first_frame", "video", 2, peers(0)[:1]),
    "write": Row(
        "Read, draw and write as H.264, a frame", "read_draw_write_in_a_loop", "250 frames", 1, PYAV
    ),
    "write-lazy": Row("The same through `apply`", "read_draw_write", "250 frames", 1, PYAV),
    "carry": Row("A running background as `carry`, with a store, a frame", "tracker", "video", 1, OWN),
    "warmup": Row("A slow function with `warmup=25`, a frame", "slow_tracker", "1000 frames", 1.6, OWN),
    "count": Row(
        "`count=8` of 200 clips on a cluster, a clip", "sampled_on_a_cluster", "clips", 1, peers(1)[:1]
    ),
}


class Run(NamedTuple):
    seconds: float  # an item
    peak_bytes: int
    pictures: dict


def run(row, name, threads, given):
    """In a new process. Imports are timed only where starting is the job."""
    with tempfile.TemporaryDirectory() as cache:
        task = pickle.dumps(
            (row.job, name, threads, given, time.perf_counter(), answer := Path(cache, "answer"))
        )
        subprocess.run(
            [sys.executable, __file__, "--inside"],
            input=task,
            env=os.environ | {"XDG_CACHE_HOME": cache},
            check=True,
        )
        return Run(*pickle.loads(answer.read_bytes()))


def inside():
    job, name, threads, given, start, answer = pickle.load(sys.stdin.buffer)
    if job != "first_frame":
        for module in job_code.MODULES[name]:
            importlib.import_module(module)
        start = time.perf_counter()
    count, pictures, *own = getattr(job_code, job)(name, threads, given)
    seconds = own[0] if own else time.perf_counter() - start
    peak = 1024 * int(
        Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    )  # getrusage's is inherited
    answer.write_bytes(pickle.dumps((seconds / count, peak, pictures)))


def is_right(found, video, ours):
    from reference import fingerprint, wrong_frames

    if "result" in found.pictures:
        result, expected = found.pictures["result"].astype(float), ours.pictures["result"]
        return result.shape == expected.shape and np.abs(result - expected).mean() < LEVELS
    return not wrong_frames(
        video, {number: fingerprint(picture) for number, picture in found.pictures.items()}, "likeness"
    )


@contextlib.contextmanager
def input_for(row, video):
    """The video as the row needs it, and what the job is given."""
    import videos

    lengths = {"ten minutes": 18_000, "1000 frames": 1000, "250 frames": 250}
    if row.input in ("clips", "urls"):
        folder = videos.derived(video.path, "clips", lambda folder: make_clips(video, folder))
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        with importlib.import_module("servers").serve(folder) as server:
            server.latency = LATENCY_SECONDS
            yield (
                video,
                [
                    server.url(f"{at}.mp4") if row.input == "urls" else str(folder / f"{at}.mp4")
                    for at in range(CLIPS)
                ],
            )
    else:
        video = videos.made("robot") if row.input == "robot" else video
        video = videos.resized(video, lengths[row.input]) if row.input in lengths else video
        yield video, str(video.path)


def make_clips(video, folder):
    """Of 2 to 10 s and 360 rows, with x264's own GOP. Each of 25 is there 20 times."""
    import videoarray as va

    frames, random = va.imread(video.path, height=360), np.random.default_rng(0)
    for at in range(CLIPS):
        if at < 25:
            first, length = random.integers(len(frames) - 300), 60 + at * 10
            va.imwrite(
                folder / f"{at}.mp4", frames[first : first + length], fps=30, crf=23, gop=250, progress=False
            )
        else:
            shutil.copy(folder / f"{at % 25}.mp4", folder / f"{at}.mp4")


def line(row, video, repeats):
    with input_for(row, video) as (video, given):
        ours = [run(row, "videoarray", 0, given)]
        tried = {rival: [run(row, *rival, given)] for rival in row.rivals}
        right = [rival for rival in tried if is_right(tried[rival][0], video, ours[0])]
        best = min(right, key=lambda rival: tried[rival][0].seconds)
        for _ in range(repeats - 1):
            ours.append(run(row, "videoarray", 0, given))
            tried[best].append(run(row, *best, given))
        assert all(is_right(found, video, tried[best][0]) for found in ours), "videoarray gave a wrong result"
    own, theirs = (1000 * statistics.median(found.seconds for found in runs) for runs in (ours, tried[best]))
    wrong = "".join(f" ({name} was wrong)" for name, _ in tried.keys() - set(right))
    met = "" if row.target is None else "yes" if theirs / own >= row.target else "**no**"
    peaks = (max(found.peak_bytes for found in runs) / 1e6 for runs in (ours, tried[best]))
    times = (f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}" for value in (own, theirs))
    cells = [
        row.title,
        next(times),
        f"{next(times)}, {best[0]}{wrong}",
        f"{theirs / own:.2f}",
        row.target or "",
        met,
    ]
    return f"| {' | '.join(map(str, cells))} | {next(peaks):.0f} ({next(peaks):.0f}) |"


def main():
    import report
    import videos

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("videos", nargs="+", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for video in map(videos.describe, arguments.videos):
        print(report.heading(video))
        print(
            "\n| Job (ms) | videoarray | Fastest peer | Ratio | Target | Met | Peak MB (peer's) |\n"
            + "|---" * 7
            + "|"
        )
        for name in arguments.jobs:
            print(line(ROWS[name], video, arguments.repeats), flush=True)


if __name__ == "__main__":
    inside() if sys.argv[1:] == ["--inside"] else main()
