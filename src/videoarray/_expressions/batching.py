"""What the user's function is given: batches, their neighbouring frames, and keywords."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.options import whole_number

KEYWORDS = ("frames", "times", "source")
Labels = dict[str, NDArray[Any]]  # by keyword, a value for each row

USUAL_BATCH = 32
ROWS_A_NEIGHBOUR = 8  # in a batch that has grown, so that its neighbours add an eighth to the work
GROWN_BATCH_BYTES = 2**28


class Batching(NamedTuple):
    """How the rows of an array with `length` of them are put into batches."""

    size: int  # 0 until `fitted` has chosen the default
    overlap: tuple[int, int]
    length: int

    @classmethod
    def checked(cls, size: object, overlap: object) -> "Batching":
        """The user's ``batch_size`` and ``overlap``, before anything is known of the frames."""
        if not isinstance(overlap, Sequence) or len(overlap) != 2:
            raise ValueError(f"overlap must be a pair (before, after), not {overlap!r}")
        before, after = (whole_number("overlap", count, 0) for count in overlap)
        return cls(0 if size is None else whole_number("batch_size", size, 1), (before, after), 0)

    def fitted(self, length: int, row_bytes: int, least: int = USUAL_BATCH) -> "Batching":
        """The same for an array of such rows. The default size grows with the overlap, within memory."""
        neighbours = sum(self.overlap)
        grown = min(ROWS_A_NEIGHBOUR * neighbours, GROWN_BATCH_BYTES // row_bytes - neighbours)
        return Batching(self.size or max(least, grown), self.overlap, length)

    def spans(self, rows: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Each batch's own rows, and those with its neighbours. With an overlap, a gap begins a new batch."""
        breaks = (np.flatnonzero(np.diff(rows) != 1) + 1).tolist() if any(self.overlap) else []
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

    def worst(self, status: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """For each of a batch's own rows, the worst `status` among it and its neighbours."""
        worst: NDArray[np.uint8] = status[: len(status) - sum(self.overlap)]
        if status.any():
            worst = np.lib.stride_tricks.sliding_window_view(status, sum(self.overlap) + 1).max(axis=1)
        return worst


def keywords_of(func: Callable[..., Any]) -> tuple[str, ...]:
    """Those of `KEYWORDS` that are required keyword-only parameters of the function."""
    try:
        parameters = inspect.signature(func).parameters.values()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return ()
    required = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty]
    return tuple(name for name in KEYWORDS if name in required)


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
