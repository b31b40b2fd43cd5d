"""Cut frames into runs, choose how many decoders work on them with how many threads, and run those.

One single-threaded decoder on each core, each with a GOP of its own, is the cheapest way to decode. Where
there are fewer runs than cores, or memory for fewer, the other cores go to threads within each decoder.

The caller says where the pixels go. `arrays` has them written into an array that already exists, so decoders
may run ahead without limit. `iteration` has them handed over in order, so the frames of a later GOP wait in
memory for their turn, and `MemoryLimits` bound how many.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from videoarray._planning.runs import RUNS_A_WORKER, split
from videoarray._planning.selecting import Numbers
from videoarray._reading.batches import Batch, RunReader
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.threads import divide_threads

# `read_batch(run, position, count)` reads the next `count` frames of a run. `position` is how many frames
# come before them, counting through all runs in order.
ReadBatch = Callable[[RunReader, int, int], Batch]
LEAST_WAITING_FRAMES = 32  # for each worker, however short the runs are


class MemoryLimits(NamedTuple):
    """The bounds on a read whose decoded frames wait in memory until the caller takes them."""

    waiting_frames: int  # of all workers together
    run_frames: int  # short GOPs are grouped into runs up to this length
    workers: int


@dataclass(frozen=True)
class RunScheduler:
    """Decodes runs of frames, and gives their batches in order. It applies no error policy.

    The frames of a run rise and are distinct, and no run is empty. A batch has fewer than `batch_frames` only
    at the end of a run, or of a GOP that is decoded beside others.
    """

    reader: Reader
    batch_frames: int
    read_batch: ReadBatch
    cores: int = 0  # 0 means those that other reads leave to this one

    def decode_here(self, runs: Sequence[Numbers]) -> Iterator[Batch]:
        """Decode on the calling thread, with one decoder that has all the cores."""
        _, decoder_threads = divide_threads(1, self.cores)
        return self._batches(runs, decoder_threads)

    def decode_side_by_side(
        self, runs: Sequence[Numbers], limits: MemoryLimits | None = None, *, cut: bool = True
    ) -> Iterator[Batch]:
        """Decode several runs at once, each on a worker thread, as far as cores and `limits` allow.

        Without `limits`, the batches must hold no memory of their own, since no worker waits for the caller.
        With `cut`, long runs are first cut at keyframes, so that their GOPs can go to different workers.
        """
        worker_runs = self._cut_at_keyframes(runs, limits) if cut else runs
        workers, decoder_threads, waiting_frames = self._divide_cores(worker_runs, limits)
        if workers == 1:
            return self._with_one_decoder(runs, decoder_threads, waiting_frames)

        streams = self._batches_by_run(worker_runs, decoder_threads)
        if waiting_frames is None:
            return iter(LookAhead(streams, workers, sys.maxsize, eager=True, caller_helps=True))
        largest_batch = min(self.batch_frames, max(map(len, worker_runs)))
        # Each worker needs room for one batch, however large the batches are.
        waiting_batches = max(workers, waiting_frames // largest_batch)
        return iter(LookAhead(streams, workers, waiting_batches))

    def _cut_at_keyframes(self, runs: Sequence[Numbers], limits: MemoryLimits | None) -> Sequence[Numbers]:
        """Cut each run that is too large a part of the work for one core into shorter runs of whole GOPs."""
        total_frames = sum(map(len, runs))
        workers, _ = divide_threads(total_frames, self.cores)
        if workers == 1:
            return runs
        longest_uncut = total_frames // (RUNS_A_WORKER * workers)
        target_frames = longest_uncut if limits is None else min(longest_uncut, limits.run_frames)

        short_runs = []
        for run in runs:
            if len(run) <= longest_uncut:
                short_runs.append(run)
            else:
                edges = split(run, self.reader.safe_keyframes, target_frames).tolist()
                short_runs += [run[start:stop] for start, stop in pairwise(edges)]
        return short_runs

    def _divide_cores(
        self, runs: Sequence[Numbers], limits: MemoryLimits | None
    ) -> tuple[int, int, int | None]:
        """Choose how many runs to decode at once, the threads of each decoder, and how many frames may wait.

        The last is None if there are no `limits`.
        """
        if limits is None:
            workers, decoder_threads = divide_threads(len(runs), self.cores)
            return workers, decoder_threads, None

        typical_run_frames = _typical_length(runs)
        # The run that the caller is reading needs no room. Each later one must fit whole.
        runs_that_fit = 1 + limits.waiting_frames // typical_run_frames
        if limits.waiting_frames > 0 and not self.reader.overlaps_pictures:
            runs_that_fit += 1  # this decoder cannot use threads, so a part of a run beats an idle core
        workers, decoder_threads = divide_threads(min(len(runs), limits.workers, runs_that_fit), self.cores)
        useful_frames = (workers + 1) * max(typical_run_frames, LEAST_WAITING_FRAMES)
        return workers, decoder_threads, min(limits.waiting_frames, useful_frames)

    def _with_one_decoder(
        self, runs: Sequence[Numbers], decoder_threads: int, waiting_frames: int | None
    ) -> Iterator[Batch]:
        """Decode the runs one after another, and on another thread if the caller works between batches."""
        if waiting_frames is None:  # the caller only waits for the end
            return self._batches(runs, decoder_threads)
        if not self.cores:
            decoder_threads = self.reader.threads_for_long_pass(decoder_threads)
        batches = self._batches(runs, decoder_threads)
        if decoder_threads > 1 and waiting_frames >= self.batch_frames:
            return iter(LookAhead([batches], 1, 0))
        return batches

    def _batches_by_run(self, runs: Sequence[Numbers], decoder_threads: int) -> Iterator[Iterator[Batch]]:
        """Give an iterator of batches for each run, so that different threads can advance them."""
        position = 0
        for run in runs:
            yield self._batches([run], decoder_threads, position)
            position += len(run)

    def _batches(self, runs: Sequence[Numbers], decoder_threads: int, position: int = 0) -> Iterator[Batch]:
        """Read each run in turn, a batch at a time. `position` is how many frames earlier runs have."""
        for frames in runs:
            run = RunReader(self.reader, frames, decoder_threads)
            while len(run.unread):
                count = min(self.batch_frames, len(run.unread))
                yield self.read_batch(run, position, count)
                position += count


def _typical_length(runs: Sequence[Numbers]) -> int:
    """The median length of the runs, weighted by their frames: half of all frames are in runs no longer."""
    lengths = np.sort([len(run) for run in runs])
    middle = lengths.cumsum().searchsorted(lengths.sum() / 2)
    return int(lengths[middle])
