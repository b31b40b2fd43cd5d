"""Time a job whose model only waits, as one on a GPU does, and print a Markdown table.

    python benchmarks/feeding.py 1080p.mp4

The model takes half, once and twice as long as all cores take to decode its frames to 224 x 224. The job can
at best be as fast as the slower of the two. Each repeat is a new process. Each job has a new store, and is
timed between two runs of decoding alone, since a shared machine's speed drifts.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SIZE = {"height": 224, "width": 224}
SHARES, TARGET = (0.5, 1, 2), 0.9
FILE_FRAMES = 250


def corner(batch):
    return batch[:, 0, 0, 0]


def timed(func, source, **options):
    import videoarray as va

    with tempfile.TemporaryDirectory() as store:
        start = time.perf_counter()
        if Path(source).is_dir():
            result = va.map_videos(func, source, store, progress=False, **SIZE, **options)
        else:
            result = va.map_frames(func, va.VideoArray(source, **SIZE), store, progress=False, **options)
        return time.perf_counter() - start, result["result"].values


def job_with_model(source, seconds_a_frame, expected):
    """The seconds of the job, and of its model alone."""
    calls = []

    def model(batch, _):
        start = time.perf_counter()
        time.sleep(len(batch) * seconds_a_frame)
        calls.append((start, time.perf_counter()))
        return corner(batch)

    seconds, rows = timed(model, source, setup=object)
    assert np.array_equal(rows, expected), "the rows are wrong"
    assert (np.diff(np.ravel(calls)) >= 0).all(), "calls overlapped"
    return seconds, float(np.diff(calls).sum())


def measure(source):
    """For each of the model's shares, the seconds of the job, of decoding alone, and of the model alone."""
    import videoarray as va

    with tempfile.TemporaryDirectory() as store:  # for the imports
        va.map_frames(corner, va.sample_video(), store, frames=[0], progress=False)
    # Decoding alone is the faster of tasks side by side, and of reading ahead of one caller.
    trials = {count: timed(corner, source, concurrency=count) for count in (os.cpu_count(), 1)}
    concurrency = min(trials, key=lambda count: trials[count][0])
    before, expected = trials[concurrency]

    measured = []
    for share in SHARES:
        job, model = job_with_model(source, share * before / len(expected), expected)
        after, _ = timed(corner, source, concurrency=concurrency)
        measured.append((job, (before + after) / 2, model))
        before = after
    return measured


def lines(title, source, repeats):
    command = [sys.executable, __file__, "--inside", str(source)]
    processes = [json.loads(subprocess.check_output(command)) for _ in range(repeats)]
    for share, runs in zip(SHARES, zip(*processes, strict=True), strict=True):
        ratio = statistics.median(max(decoding, model) / job for job, decoding, model in runs)
        times = " | ".join(f"{statistics.median(column):.1f}" for column in zip(*runs, strict=True))
        yield f"| {title} | {share} | {times} | {ratio:.2f} | {'yes' if ratio >= TARGET else '**no**'} |"


def main():
    import videos

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=4500)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    video = videos.describe(arguments.video)
    print(
        "| Input | Model's share | Job, s | Decoding, s | Model, s | Ratio to the slower | Met |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for number in range(arguments.frames // FILE_FRAMES):
            shutil.copy(videos.resized(video, FILE_FRAMES).path, Path(folder, f"{number}.mp4"))
        for title, source in (
            ("One video", videos.resized(video, arguments.frames).path),
            ("Short files", folder),
        ):
            print(*lines(title, source, arguments.repeats), sep="\n", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[2]))) if sys.argv[1:2] == ["--inside"] else main()
