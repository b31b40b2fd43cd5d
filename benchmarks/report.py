"""Results as Markdown."""

import contextlib
import math
import platform
import statistics
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import av
import psutil
from contest import Result
from readers import CORES, READERS
from rows import FASTEST, Row
from videos import Video

MEMORY_TARGET_BYTES = 1e9
MEMORY_GROWTH_ALLOWED = 1.1
LEGEND = """\
Times are medians of {repeats} run(s), each in a new process, without imports and (except where opening is the
work) without opening. `~` marks a time scaled per frame from a sample: peers stepping back, dask-image,
PIMS's opening, and, more roughly, peers that lost a short trial on the first frames. `(1t)` marks a peer that
was fastest with one thread. In the `map_frames` and dask rows the peers other than dask-image only iterate.
Ratios above 1 mean that videoarray is faster."""


def preamble(readers: Iterable[str], repeats: int) -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(":\t ")
    versions = [f"Python {platform.python_version()}", f"PyAV {av.__version__}"]
    for name in readers:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions += [f"{name} {metadata.version(READERS[name].distribution)}"] * (name != "limit")
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{processor}, {CORES} cores, {memory:.0f} GiB, {platform.system()}"
    return f"{machine}. {', '.join(versions)}.\n\n{LEGEND.format(repeats=repeats)}"


def heading(video: Video) -> str:
    size = f"{video.width} x {video.height}, {video.frames:,} frames, {len(video.keyframes):,} GOPs"
    return f"\n### {video.path.name}: {video.codec}, {size}, {video.path.stat().st_size / 1e6:.0f} MB"


def speed_header(readers: list[str], unit: str) -> str:
    return header([f"Work ({unit})", *readers, "Ratio", "Target", "Met", "Peak MB (fastest peer's)"])


def speed_line(row: Row, results: dict[str, Result], readers: list[str], frames: int = 1) -> str:
    finalists = [result for name, result in results.items() if name in row.peers and result.finalist]
    fastest = min(finalists, key=lambda result: result.seconds, default=None)
    ours = results.get("videoarray")
    ratios, targets, met = [], [], []
    for name, target in row.targets.items():
        rival = fastest if name == FASTEST else results.get(name)
        targets += [f"{target:.3g}"] if target else []
        if ours and rival and not ours.fault and not rival.fault:
            ratios.append(f"{_figure(rival.seconds / ours.seconds)} x {rival.reader}")
            met += ["yes" if rival.seconds / ours.seconds >= target else "**no**"] if target else []
    peak = _megabytes(ours) + (f" ({_megabytes(fastest)})" if fastest else "")
    times = [_milliseconds(results.get(name), frames) for name in readers]
    return line([row.title, *times, "; ".join(ratios), "; ".join(targets), "; ".join(met), peak])


def memory_header() -> str:
    return header(
        ["Peak memory (MB, 2 threads, one run)", "Whole video", "Ten times as long", "Target", "Met"]
    )


def memory_line(once: Result, tenfold: Result) -> str:
    flat = tenfold.peak_bytes <= MEMORY_GROWTH_ALLOWED * once.peak_bytes
    small = max(once.peak_bytes, tenfold.peak_bytes) < MEMORY_TARGET_BYTES
    met = "yes" if flat and small and not once.fault and not tenfold.fault else "**no**"
    target = f"under {MEMORY_TARGET_BYTES / 1e6:.0f}, and the same"
    return line([f"videoarray, {once.work.method}", _megabytes(once), _megabytes(tenfold), target, met])


def fault_line(result: Result) -> str:
    return f"- {result.reader} failed ({result.work.method}, {result.work.mode}): {result.fault}"


def _milliseconds(result: Result | None, frames: int = 1) -> str:
    if result is None or not result.times:
        return "failed" if result else ""
    marks = " (1t)" * (result.threads == 1) + " (failed)" * bool(result.fault)
    return f"{'~' * result.sampled}{_figure(1000 * frames * statistics.median(result.times))}{marks}"


def _megabytes(result: Result | None) -> str:
    return f"{result.peak_bytes / 1e6:.0f}" if result and not result.fault else ""


def _figure(value: float) -> str:
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def header(titles: list[str]) -> str:
    return f"\n{line(titles)}\n|{'---|' * len(titles)}"


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
