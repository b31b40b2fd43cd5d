"""What the user's function is given: batches, their neighbouring frames, and keywords."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.options import whole_number
from videoarray._planning.sampling import Clip, check_clip, clip_offsets

KEYWORDS = ("frames", "times", "source")
Labels = dict[str, NDArray[Any]]  # by keyword, a value for each row

USUAL_BATCH = 32
USUAL_CLIPS = 8
ROWS_A_NEIGHBOUR = 8  # in a batch that has grown, so that its neighbours add an eighth to the work
USUAL_BATCH_BYTES = 2**26
GROWN_BATCH_BYTES = 2**28


class Batching(NamedTuple):
    """How the rows of an array with `length` of them are put into batches."""

    size: int  # 0 until `fitted` has chosen the default
    overlap: tuple[int, int]
    length: int
    clip: Clip | None = None  # with it, a row stands for the clip that begins there
    carries: bool = False  # the function keeps a state, so a video's batches go in order
    warmup: int | None = None  # how many rows are enough to rebuild that state, if not all
    pad: bool = False  # every batch is made full

    @classmethod
    def checked(cls, size: object, overlap: object, clip: object = None) -> "Batching":
        """The user's ``batch_size``, ``overlap`` and ``clip``, checked before any video is opened.

        The `length` stays 0 until `fitted` sets it, and so does the `size` unless the user has given one.
        """
        if not isinstance(overlap, Sequence) or len(overlap) != 2:
            raise ValueError(f"overlap must be a pair (before, after), not {overlap!r}")
        before, after = (whole_number("overlap", count, 0) for count in overlap)
        if clip is not None and (before or after):
            raise ValueError("clip and overlap exclude each other. For more neighbours, take a longer clip.")
        size = 0 if size is None else whole_number("batch_size", size, 1)
        return cls(size, overlap=(before, after), length=0, clip=check_clip(clip))

    def fitted(self, length: int, row_bytes: int, least_size: int = 0) -> "Batching":
        """The same for an array of `length` rows, with a default size if the user has given none.

        That size is smaller for large frames, unless batches are padded for a model of a fixed size. With a
        long overlap it grows, so that the neighbours add little to the work.
        """
        if not least_size:
            least_size = USUAL_BATCH if self.pad else rows_within(USUAL_BATCH_BYTES, row_bytes)
        most_rows = GROWN_BATCH_BYTES // row_bytes
        if self.clip:
            default_size = max(1, min(USUAL_CLIPS, most_rows // self._clip_length))
        else:
            neighbours = sum(self.overlap)
            default_size = max(least_size, min(ROWS_A_NEIGHBOUR * neighbours, most_rows - neighbours))
        return self._replace(size=self.size or default_size, length=length)

    @property
    def _clip_length(self) -> int:
        """How many rows go into a batch for each row of the result, besides neighbours."""
        return self.clip[0] if self.clip else 1

    @property
    def is_serial(self) -> bool:
        """True if a video's rows can only be done one after another."""
        return self.carries and self.warmup is None

    def lead(self, earlier_rows: Any) -> Any:
        """Of all the rows before some row, those that a function must see to rebuild its state there."""
        if self.is_serial:
            return earlier_rows
        return earlier_rows[max(0, len(earlier_rows) - (self.warmup or 0)) :]

    def spans(self, rows: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Cut rows into batches. For each, yield its rows, and all the rows that the function gets for them.

        With an overlap, a gap in the rows begins a new batch.
        """
        gaps = (np.flatnonzero(np.diff(rows) != 1) + 1).tolist() if any(self.overlap) else []
        for run_start, run_stop in pairwise([0, *gaps, len(rows)]):
            for start in range(run_start, run_stop, self.size):
                batch_rows = rows[start : min(run_stop, start + self.size)]
                yield batch_rows, self._padded(batch_rows)

    def _padded(self, rows: Ints) -> Ints:
        """The rows with their neighbours, or all rows of their clips. Past an end, the end's row repeats."""
        if any(self.overlap):
            before, after = self.overlap
            rows = np.arange(rows[0] - before, rows[-1] + after + 1)
        elif self.clip:
            rows = (rows[:, None] + clip_offsets(self.clip)).ravel()
        return rows.clip(0, self.length - 1)

    def needed(self, rows: Ints) -> Ints:
        """All the rows that go into the batches of these, rising and distinct."""
        if len(rows) and (any(self.overlap) or self.clip):
            rows = np.concatenate([padded for _, padded in self.spans(rows)])
        return rows if (np.diff(rows) > 0).all() else np.unique(rows)

    def shaped(self, values: NDArray[Any]) -> NDArray[Any]:
        """Values for all the rows that the function gets, with an axis for the rows of a clip, if any."""
        if not self.clip:
            return values
        return values.reshape(len(values) // self._clip_length, self._clip_length, *values.shape[1:])

    def without_neighbours(self, values: NDArray[Any]) -> NDArray[Any]:
        """Of values for all the rows that the function gets, one for each row of its result.

        Those of the neighbours are left out, and a clip has that of its first row.
        """
        before, after = self.overlap
        return values[before : len(values) - after : self._clip_length]

    def worst(self, status: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """For each row of the result, the worst `status` among it and its neighbours, or in its clip."""
        if not status.any():
            return self.without_neighbours(status)
        if self.clip:
            by_row = self.shaped(status)
        else:
            by_row = np.lib.stride_tricks.sliding_window_view(status, sum(self.overlap) + 1)
        worst: NDArray[np.uint8] = by_row.max(axis=1)
        return worst


def rows_within(batch_bytes: int, row_bytes: int) -> int:
    """The usual size of a batch, or less if its rows would take more than `batch_bytes`."""
    return max(1, min(USUAL_BATCH, batch_bytes // row_bytes))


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
    labels: Labels,
    keywords: tuple[str, ...],
    describe_frames: Callable[[], str],
) -> Any:
    """Call the function with the labels that its `keywords` name. An exception gets a note of the frames."""
    try:
        return func(batch, **{name: labels[name] for name in keywords})
    except Exception as error:
        error.add_note(f"func raised this for {describe_frames()}")
        raise


def filled(batch: NDArray[Any], labels: Labels, extra_rows: int) -> tuple[NDArray[Any], Labels]:
    """The batch and its labels, made longer by repeating the last row."""
    if not extra_rows:
        return batch, labels
    rows = np.minimum(np.arange(len(batch) + extra_rows), len(batch) - 1)
    return batch[rows], {name: values[rows] for name, values in labels.items()}
