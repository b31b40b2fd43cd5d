"""Time NumPy on a video beside the loop that a user would write on torchcodec or OpenCV, and print a table.

    python benchmarks/expressions.py 1080p.mp4 --frames 750

Every run is a new process with default settings, and its result is held against the loop's. Imports are not
timed, but opening the video is. Needs Linux.
"""

import argparse
import importlib
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from functools import reduce
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import job_code
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LUMA = np.array([0.299, 0.587, 0.114])
PEERS = ("torchcodec", "opencv")
EVENTS = np.arange(10, 490, 12)[:, None] + np.arange(8)


def changed(frames, first):
    return (abs(frames.astype("f4") - first) > 20).any(axis=-1)


def running(ufunc, frames, dtype):
    """The frames reduced by a ufunc in place, and their number."""
    total, count = next(frames).astype(dtype), 1
    for frame in frames:
        ufunc(total, frame, out=total)
        count += 1
    return total, count


def deviation(frames, _):
    sums = squares = count = 0
    for frame in frames:
        values = frame.astype(float)
        sums += values
        values *= values
        squares += values
        count += 1
    return np.sqrt((squares / count - (sums / count) ** 2).clip(0))


def differences(frames, _):
    return [abs(now - before).mean() for before, now in pairwise(frame.astype("i2") for frame in frames)]


def green(frames):
    return (np.ascontiguousarray(frame[..., 1]) for frame in frames)


def less_rolling_mean(x):
    frames = x[..., 1].to_xarray()
    return abs(frames - frames.rolling(time=100).mean()).mean(("y", "x"))[99:].data


def loop_less_rolling_mean(frames):
    window = deque()
    total = 0
    for frame in green(frames):
        window.append(frame)
        total += frame.astype("i4")
        if len(window) == 100:
            yield abs(frame - total / 100).mean()
            total -= window.popleft()


def loop_rolling_max(frames):
    window = deque(maxlen=50)
    for frame in green(frames):
        window.append(frame)
        if len(window) == 50:
            yield reduce(np.maximum, window).mean()


def loop_bins(frames):
    for ten in zip(*[green(frames)] * 10, strict=True):
        yield np.mean(ten, axis=0)


def loop_events(frames, first):
    totals = np.zeros((EVENTS.shape[1], *first.shape[:2]))
    lag_of = {number: lag for numbers in EVENTS for lag, number in enumerate(numbers)}
    for number, frame in enumerate(frames):
        if number in lag_of:
            totals[lag_of[number]] += frame[..., 1]
    return totals / len(EVENTS)


def cells(frame):
    """A sparse matrix that averages 200 sets of 150 pixels."""
    pixel_count = frame[..., 1].size
    pixels = np.random.default_rng(0).permutation(pixel_count)[: 200 * 150]
    entries = (np.full(len(pixels), 1 / 150), (pixels, np.arange(len(pixels)) // 150))
    return importlib.import_module("scipy.sparse").csc_array(entries, shape=(pixel_count, 200))


def loop_traces(frames, first):
    matrix = cells(first)
    return [frame.ravel() @ matrix for frame in green(frames)]


# By name: what the manual calls it, the expression, and the loop. Each gets frames and the first as floats.
JOBS = {
    "max": (
        "The maximum over time",
        lambda x, _: x.max(axis=0),
        lambda x, _: running(np.maximum, x, "u1")[0],
    ),
    "mean": (
        "The mean over time",
        lambda x, _: x.mean(axis=0),
        lambda x, _: np.divide(*running(np.add, x, float)),
    ),
    "std": ("The standard deviation over time", lambda x, _: x.std(axis=0), deviation),
    "motion": (
        "The mean difference of neighbours",
        lambda x, _: abs(np.diff(x.astype("i2"), axis=0)).mean(axis=(1, 2, 3)),
        differences,
    ),
    "gray": (
        "Each frame's brightness, by `x @ weights`",
        lambda x, _: (x @ LUMA).mean(axis=(1, 2)),
        lambda x, _: [(frame @ LUMA).mean() for frame in x],
    ),
    "colour": (
        "Each frame's mean colour, from `x / 255`",
        lambda x, _: (x / 255).mean(axis=(1, 2)),
        lambda x, _: [(frame / 255).mean(axis=(0, 1)) for frame in x],
    ),
    "area": (
        "Each frame's pixels that differ from a background",
        lambda x, first: changed(x, first).sum(axis=(1, 2)),
        lambda x, first: [changed(frame, first).sum() for frame in x],
    ),
    "heat": (
        "A heat map of those pixels",
        lambda x, first: changed(x, first).sum(axis=0),
        lambda x, first: running(np.add, (changed(frame, first) for frame in x), int)[0],
    ),
    "median": (
        "The median of one channel over time",
        lambda x, _: np.median(x[..., 1], axis=0),
        lambda x, _: np.median(list(green(x)), axis=0, overwrite_input=True),
    ),
    "rolling-mean": (
        "A rolling mean of 100, subtracted",
        lambda x, _: less_rolling_mean(x),
        lambda x, _: list(loop_less_rolling_mean(x)),
    ),
    "rolling-max": (
        "A rolling maximum of 50",
        lambda x, _: sliding_window_view(x[..., 1], 50, axis=0).max(axis=-1).mean(axis=(1, 2)),
        lambda x, _: list(loop_rolling_max(x)),
    ),
    "bins": (
        "Bins of ten",
        lambda x, _: x[..., 1].reshape(-1, 10, *x.shape[1:3]).mean(axis=1).max(axis=0),
        lambda x, _: reduce(np.maximum, loop_bins(x)),
    ),
    "events": ("An average around 40 events", lambda x, _: x[EVENTS][..., 1].mean(axis=0), loop_events),
    "traces": (
        "200 traces, as a sparse product",
        lambda x, first: x[..., 1].reshape(len(x), -1) @ cells(first),
        loop_traces,
    ),
    "regression": (
        "`tensordot` over time",
        lambda x, _: np.tensordot(np.arange(float(len(x))), x[..., 1], 1),
        lambda x, _: sum(float(number) * frame for number, frame in enumerate(green(x))),
    ),
}


class Summary(NamedTuple):
    seconds: float
    peak_mib: float
    result: np.ndarray
    run_count: int


def inside(job, library, path, count, answer):
    for module in (*job_code.MODULES[library], "scipy.sparse"):
        importlib.import_module(module)
    start = time.perf_counter()
    first = job_code.opened(library, path)[0].astype("f4")
    video = job_code.opened(library, path)
    if library == "own pass":
        result = sum(1 for _ in islice(video, int(count)))
    elif library == "videoarray":
        result = JOBS[job][1](video.to_dask()[: int(count)], first).compute()
    else:
        result = JOBS[job][2](islice(video, int(count)), first)
    seconds = time.perf_counter() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    Path(answer).write_bytes(pickle.dumps((seconds, peak, np.asarray(result))))


def run(job, library, arguments):
    """The seconds, the peak memory in MiB, and the result."""
    with tempfile.TemporaryDirectory() as folder:
        given = [job, library, arguments.video, arguments.frames, answer := Path(folder, "answer")]
        subprocess.run([sys.executable, __file__, "--inside", *map(str, given)], check=True)
        return pickle.loads(answer.read_bytes())


def medians(job, libraries, arguments):
    """For each library, the median seconds, the highest peak of memory, and a result.

    They run in turns. Of the peers, only the fastest in the first turn takes the others.
    """
    runs = {library: [run(job, library, arguments)] for library in libraries}
    slow_peers = sorted(arguments.peers, key=lambda peer: runs[peer][0][0])[1:]
    for _ in range(arguments.repeats - 1):
        for library in libraries:
            if library not in slow_peers:
                runs[library].append(run(job, library, arguments))
    summaries = {}
    for library in libraries:
        seconds, peaks, results = zip(*runs[library], strict=True)
        summaries[library] = Summary(statistics.median(seconds), max(peaks), results[0], len(seconds))
    return summaries


def line(job, arguments):
    summaries = medians(job, ["own pass", "videoarray", *arguments.peers], arguments)
    ours = summaries["videoarray"]
    passes = ours.seconds / summaries["own pass"].seconds
    cells = [JOBS[job][0], f"{ours.seconds:.1f}", f"{passes:.1f}", f"{ours.peak_mib:.0f}"]
    if not arguments.peers:
        return f"| {' | '.join(cells)} |"

    for peer in arguments.peers:  # libraries convert to RGB a little differently
        theirs = summaries[peer].result
        assert np.abs(theirs - ours.result.astype(float)).mean() <= 0.02 * np.abs(theirs).mean(), job
    repeated = [peer for peer in arguments.peers if summaries[peer].run_count == arguments.repeats]
    fastest = min(repeated, key=lambda peer: summaries[peer].seconds)
    loop = summaries[fastest]
    cells += [f"{loop.seconds:.1f}, {fastest}", f"{loop.peak_mib:.0f}", f"{loop.seconds / ours.seconds:.1f}"]
    return f"| {' | '.join(cells)} |"


def main():
    import report  # not in the processes that are measured

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=750, help="a multiple of ten, and at least 500")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="none, to see only memory")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--repeats", type=int, default=3, help="of each run, in turns with the others")
    arguments = parser.parse_args()

    columns = ["Job", "s", "Passes", "Peak MiB"]
    if arguments.peers:
        columns += ["Fastest peer, s", "Its peak MiB", "Ratio"]
    print(report.header(columns))
    for job in arguments.jobs:
        print(line(job, arguments), flush=True)


if __name__ == "__main__":
    inside(*sys.argv[2:]) if sys.argv[1:2] == ["--inside"] else main()
