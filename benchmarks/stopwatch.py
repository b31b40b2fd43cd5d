"""One measurement, taken inside the process that is given over to it."""

import os
import resource
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
from readers import READERS, Reader
from reference import Fingerprint, fingerprint
from rows import Work

FRAMES_CHECKED = 6
PIMS_TRIAL_SECONDS = 0.7  # Of the processor's time, which stands still in a rival's turn.
Span = tuple[float, float]  # By `perf_counter`, which is one clock for all processes.
Measured = tuple[list[Span], int, dict[int, np.ndarray]]


@dataclass(frozen=True)
class Job:
    reader: str
    threads: int
    work: Work
    path: Path
    frames: int
    numbers: Sequence[int]
    cache: Path
    trial: bool


@dataclass(frozen=True)
class Timing:
    spans: list[Span]
    frames: int
    peak_bytes: int
    fingerprints: dict[int, Fingerprint]


def measure(job: Job) -> Timing:
    if job.work.workers and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job.work.workers])
    spans, frames, pictures = {"cold": _cold, "open": _opening}.get(job.work.method, _reading)(job)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Timing(spans, frames, peak, {number: fingerprint(found) for number, found in pictures.items()})


def _open(job: Job) -> Reader:
    return READERS[job.reader](job.path, job.work.mode, job.threads)


def _reading(job: Job) -> Measured:
    reader = _open(job)
    checked = {job.numbers[int(at)] for at in np.linspace(0, len(job.numbers) - 1, FRAMES_CHECKED)}
    pictures, count, enough = {}, 0, process_time() + PIMS_TRIAL_SECONDS
    start = perf_counter()
    frames = getattr(reader, job.work.method)(job.numbers)
    if job.trial and job.work.method in ("iterated", "strided") and len(job.numbers) > 1:
        next(frames)  # Starting up would weigh more in a sample than in the whole.
        start = perf_counter()
    for number, picture in frames:
        count += 1
        if number in checked and picture is not None:
            pictures[number] = np.array(picture)  # A view would keep its whole batch in memory.
        if job.trial and job.reader == "pims" and process_time() > enough:
            break
    return [(start, perf_counter())], count, pictures


def _cold(job: Job) -> Measured:
    """Each frame comes from a new reader that has shown frame 0: set up, but with nothing useful in hand."""
    pictures, spans = {}, []
    for number in job.numbers:
        reader = _open(job)
        reader.frame(0)
        start = perf_counter()
        picture = reader.frame(number)
        spans.append((start, perf_counter()))
        pictures[number] = np.array(picture)
        reader.close()
    return spans, len(job.numbers), pictures


def _opening(job: Job) -> Measured:
    if job.reader == "videoarray" and job.work.mode == "unindexed":
        shutil.rmtree(job.cache, ignore_errors=True)
    start = perf_counter()
    reader = _open(job)
    frames = len(reader)
    span = start, perf_counter()
    if frames != job.frames:
        raise ValueError(f"counted {frames} frames, not {job.frames}")
    pictures = {number: np.array(reader.frame(number)) for number in job.numbers[:2]}
    reader.close()
    return [span], frames, pictures
