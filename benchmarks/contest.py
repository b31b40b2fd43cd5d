"""Who is measured on what, and how often.

Every peer first reads a short sample at each of its thread settings. The fastest then does the same work as
videoarray, taking turns with it, several times. So a ratio to the fastest peer compares equal work at the
same moment, and slow peers cost seconds.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import videos
from processes import Launcher, ReaderError
from readers import CORES, READERS
from reference import wrong_frames
from rows import Row, Work, scattered
from stopwatch import Job
from turns import TURN_SECONDS, race
from videos import Video


@dataclass
class Result:
    reader: str
    work: Work
    threads: int = 0
    finalist: bool = False
    sampled: bool = False
    times: list[float] = field(default_factory=list)  # Seconds a frame.
    peak_bytes: int = 0
    fault: str | None = None

    @property
    def seconds(self) -> float:
        return math.inf if self.fault else statistics.median(self.times)


class Contest:
    """The measurements of one video."""

    def __init__(
        self,
        video: Video,
        launchers: dict[str, Launcher],
        cache: Path,
        repeats: int,
        thorough: bool,
        unbroken: bool,
    ):
        self.video, self._turn_seconds = video, None if unbroken else TURN_SECONDS
        self._launchers, self._cache, self._repeats, self._thorough = launchers, cache, repeats, thorough
        self._results: dict[tuple[str, Work], Result] = {}

    @functools.cached_property
    def excerpt(self) -> Video:
        return self.video if self._thorough else videos.excerpt(self.video, CORES)

    def row(self, row: Row) -> dict[str, Result]:
        work = row.peer_work or row.work
        peers = self._trial([peer for peer in row.peers if peer in self._launchers], work)
        rivals = [peer for peer in peers if peer.finalist and not peer.fault] or self._finalists(peers)
        entries = [("videoarray", row.work), *((peer.reader, work) for peer in rivals), *row.others.items()]
        results = {result.reader: result for result in (*peers, *self.in_turn(entries))}
        while rivals and all(peer.fault for peer in rivals):
            rivals = self._finalists(peers)
            self.in_turn([(peer.reader, work) for peer in rivals])
        return results

    def in_turn(self, entries: Sequence[tuple[str, Work]], repeats: int | None = None) -> list[Result]:
        """Measure those of `entries` that are present, afresh: the machine's speed drifts between rows."""
        results = [self._results.setdefault(e, Result(*e)) for e in entries if e[0] in self._launchers]
        for result in results:
            if result.work.primed:
                self._measure([result])
            result.finalist, result.times, result.peak_bytes = True, [], 0
        for _ in range(repeats or self._repeats):
            self._measure(results)
        return results

    def _trial(self, readers: list[str], work: Work) -> list[Result]:
        untried = [reader for reader in readers if (reader, work) not in self._results]
        settings = [Result(r, work, threads) for r in untried for threads in READERS[r].thread_settings]
        self._measure(settings, trial=True)
        for result in sorted(settings, key=lambda result: result.seconds):
            self._results.setdefault((result.reader, work), result)
        return [self._results[reader, work] for reader in readers]

    def _finalists(self, peers: list[Result]) -> list[Result]:
        """The fastest in the trial, and those so close behind that the trial may have misjudged them."""
        ranked = sorted((peer for peer in peers if not peer.fault), key=lambda peer: peer.seconds)
        margin, places = (2, len(ranked)) if self._thorough else (1.25, 2)
        return [peer for peer in ranked[:places] if peer.seconds <= margin * ranked[0].seconds]

    def _measure(self, results: list[Result], trial: bool = False) -> None:
        plans = [(result, *self._plan(result, trial)) for result in results if not result.fault]
        runners = race([(self._launchers[job.reader], job) for _, _, job in plans], self._turn_seconds)
        for (result, video, job), runner in zip(plans, runners, strict=True):
            if isinstance(timing := runner.outcome, ReaderError):
                result.fault = str(timing)
                continue
            result.times.append(runner.seconds_per_frame)
            result.peak_bytes = max(result.peak_bytes, timing.peak_bytes)
            if wrong := wrong_frames(video, timing.fingerprints, _comparison(job.reader, job.work)):
                result.fault = f"wrong frames {wrong}"

    def _plan(self, result: Result, trial: bool) -> tuple[Video, Job]:
        reader, work = result.reader, result.work
        wanted = video = self._video_for(work)
        if (reader, work.method) == ("pims", "open"):
            video = wanted.origin
        numbers = _sample(reader, work, video, trial)
        result.sampled = video is not wanted or len(numbers) < len(work.numbers(video))
        threads = work.workers or result.threads
        return video, Job(reader, threads, work, video.path, video.frames, numbers, self._cache, trial)

    def _video_for(self, work: Work) -> Video:
        if work.on == "tenfold":
            return videos.resized(self.video, 10 * self.video.frames)
        return self.excerpt if work.on == "excerpt" else self.video


def _sample(reader: str, work: Work, video: Video, trial: bool) -> Sequence[int]:
    """The frames to read: all that the work asks for, or a few that cost the same on average."""
    numbers = work.numbers(video)
    if reader == "dask-image":
        return scattered(video)[:4]
    if work.method == "one_by_one" and reader != "videoarray":
        step = max(1, len(numbers) // (2 if trial else 6))  # Each step back is a seek, however long it is.
        return numbers[step // 2 :: step]
    if not trial:
        return numbers
    if work.method == "at_once":
        return sorted(numbers)[: math.ceil(len(numbers) / 8)]
    return numbers[: math.ceil(len(numbers) / 4)]


def _comparison(reader: str, work: Work) -> str:
    if work.method in ("mapped", "reduced"):
        return "grid" if work.mode == "luma" else "reduced"
    if reader != "videoarray" or work.mode in ("gray", "scaled"):
        return "likeness"
    return "luma" if work.mode == "luma" else "rgb"
