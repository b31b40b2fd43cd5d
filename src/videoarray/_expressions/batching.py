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

USUAL_BATCH, USUAL_CLIPS = 32, 8
ROWS_A_NEIGHBOUR = 8  # in a batch that has grown, so that its neighbours add an eighth to the work
USUAL_BATCH_BYTES, GROWN_BATCH_BYTES = 2**26, 2**28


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
        """The user's ``batch_size``, ``overlap`` and ``clip``, before anything is known of the frames."""
        if not isinstance(overlap, Sequence) or len(overlap) != 2:
            raise ValueError(f"overlap must be a pair (before, after), not {overlap!r}")
        before, after = (whole_number("overlap", count, 0) for count in overlap)
        if clip is not None and (before or after):
            raise ValueError("clip and overlap exclude each other. For more neighbours, take a longer clip.")
        size = 0 if size is None else whole_number("batch_size", size, 1)
        return cls(size, (before, after), 0, check_clip(clip))

    def fitted(self, length: int, row_bytes: int, least: int = 0) -> "Batching":
        """The same for an array of such rows. The default size grows from the `least` with the overlap.

        Large frames come in smaller batches, unless those are padded for a model of a fixed size.
        """
        least = least or (USUAL_BATCH if self.pad else rows_within(USUAL_BATCH_BYTES, row_bytes))
        room, neighbours = GROWN_BATCH_BYTES // row_bytes, sum(self.overlap)
        if self.clip:
            size = max(1, min(USUAL_CLIPS, room // self.clip[0]))
        else:
            size = max(least, min(ROWS_A_NEIGHBOUR * neighbours, room - neighbours))
        return self._replace(size=self.size or size, length=length)

    @property
    def is_serial(self) -> bool:
        """True if a video's rows can only be done one after another."""
        return self.carries and self.warmup is None

    def lead(self, earlier: Any) -> Any:
        """Those of all the `earlier` rows that a new state must see."""
        return earlier if self.is_serial else earlier[max(0, len(earlier) - (self.warmup or 0)) :]

    def spans(self, rows: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Each batch's own rows, and all that go into it. With an overlap, a gap begins a new batch."""
        breaks = (np.flatnonzero(np.diff(rows) != 1) + 1).tolist() if any(self.overlap) else []
        for start, stop in pairwise([0, *breaks, len(rows)]):
            for at in range(start, stop, self.size):
                own = padded = rows[at : min(stop, at + self.size)]
                if any(self.overlap):
                    padded = np.arange(own[0] - self.overlap[0], own[-1] + self.overlap[1] + 1)
                elif self.clip:
                    padded = (own[:, None] + clip_offsets(self.clip)).ravel()
                yield own, padded.clip(0, self.length - 1)

    def needed(self, rows: Ints) -> Ints:
        """All the rows that go into the batches of these, rising and distinct."""
        if len(rows) and (any(self.overlap) or self.clip):
            rows = np.concatenate([padded for _, padded in self.spans(rows)])
        return rows if (np.diff(rows) > 0).all() else np.unique(rows)

    def shaped(self, values: NDArray[Any]) -> NDArray[Any]:
        """Values for all the rows of a batch, as the function gets them."""
        return (
            values.reshape(len(values) // self.clip[0], self.clip[0], *values.shape[1:])
            if self.clip
            else values
        )

    def own(self, values: NDArray[Any]) -> NDArray[Any]:
        """Of values for all the rows of a batch, those for its own."""
        return values[self.overlap[0] : len(values) - self.overlap[1] : self.clip[0] if self.clip else 1]

    def worst(self, status: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """For each of a batch's own rows, the worst `status` among it and its neighbours, or in its clip."""
        worst: NDArray[np.uint8] = self.own(status)
        if status.any() and self.clip:
            worst = self.shaped(status).max(axis=1)
        elif status.any():
            worst = np.lib.stride_tricks.sliding_window_view(status, sum(self.overlap) + 1).max(axis=1)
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
