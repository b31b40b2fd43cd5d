"""What the user's function is given: batches, their neighbouring frames, and keywords."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.options import whole_number
from videoarray._reading.opened_video import Video
from videoarray._runtime.buffers import BUFFERS

KEYWORDS = ("frames", "times", "source")
Labels = dict[str, NDArray[Any]]  # by keyword, a value for each row


class Batching(NamedTuple):
    """How the rows of an array with `length` of them are put into batches."""

    size: int
    overlap: tuple[int, int]
    length: int

    @classmethod
    def checked(cls, size: object, overlap: object) -> "Batching":
        """With no length as yet."""
        if not isinstance(overlap, Sequence) or len(overlap) != 2:
            raise ValueError(f"overlap must be a pair (before, after), not {overlap!r}")
        before, after = (whole_number("overlap", count, 0) for count in overlap)
        return cls(whole_number("batch_size", size, 1), (before, after), 0)

    def spans(self, rows: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Each batch's own rows, and those with its neighbours. With an overlap, a gap begins a new batch."""
        breaks = (np.flatnonzero(np.diff(rows) > 1) + 1).tolist() if any(self.overlap) else []
        for start, stop in pairwise([0, *breaks, len(rows)]):
            for at in range(start, stop, self.size):
                own = padded = rows[at : min(stop, at + self.size)]
                if any(self.overlap):
                    padded = np.arange(own[0] - self.overlap[0], own[-1] + self.overlap[1] + 1)
                yield own, padded.clip(0, self.length - 1)

    def needed(self, rows: Ints) -> Ints:
        """Rising `rows` and their neighbours."""
        if not any(self.overlap) or not len(rows):
            return rows
        return np.unique(np.concatenate([padded for _, padded in self.spans(rows)]))

    def assembled(self, rows: Ints, frames: Iterator[NDArray[Any]]) -> Iterator[NDArray[Any]]:
        """A fresh array for each span, from the `frames` of the rows that are needed."""
        recent: dict[int, NDArray[Any]] = {}
        for _, padded in self.spans(rows):
            batch = None
            for at, row in enumerate(padded.tolist()):
                frame = recent[row] = recent[row] if row in recent else next(frames)
                batch = BUFFERS.empty((len(padded), *frame.shape), frame.dtype) if batch is None else batch
                batch[at] = frame
                if len(recent) > sum(self.overlap):
                    del recent[next(iter(recent))]
            assert batch is not None
            yield batch


def keywords_of(func: Callable[..., Any]) -> tuple[str, ...]:
    """Those of `KEYWORDS` that are required keyword-only parameters of the function."""
    try:
        parameters = inspect.signature(func).parameters.values()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return ()
    required = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty]
    return tuple(name for name in KEYWORDS if name in required)


def labels(video: Video, frames: Ints, keywords: tuple[str, ...]) -> Labels:
    """The frames' numbers, and whatever else `keywords` asks of them."""
    found: Labels = {"frames": frames}
    if "times" in keywords:
        found["times"] = video.times[frames]
    if "source" in keywords:
        names = np.array([place.name for place in video.places], object)
        found["source"] = names[np.searchsorted(video.starts, frames, "right") - 1]
    return found


def call(
    func: Callable[..., Any],
    batch: NDArray[Any],
    known: Labels,
    keywords: tuple[str, ...],
    where: Callable[[], str],
) -> Any:
    """Call the function with the labels that it asks for. An exception gets a note of `where` it was."""
    try:
        return func(batch, **{name: known[name] for name in keywords})
    except Exception as error:
        error.add_note(f"func raised this for {where()}")
        raise


def filled(batch: NDArray[Any], known: Labels, extra: int) -> tuple[NDArray[Any], Labels]:
    """The batch and its labels, with the last frame `extra` more times."""
    rows = np.minimum(np.arange(len(batch) + extra), len(batch) - 1)
    return (batch[rows], {name: values[rows] for name, values in known.items()}) if extra else (batch, known)
