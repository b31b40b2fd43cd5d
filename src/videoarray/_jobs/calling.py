"""Call the user's function on one batch, and check what it returns."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from videoarray._expressions import batching
from videoarray._jobs import outputs
from videoarray._jobs.carry import Carry
from videoarray._jobs.feeding import BatchPart
from videoarray._jobs.model import Model
from videoarray._jobs.plan import RowRange
from videoarray._jobs.shared import SharedSettings
from videoarray._model.pieces import Arrays, Schema
from videoarray._model.wording import frame_ranges, printable
from videoarray._runtime.buffers import BUFFERS


class Output(NamedTuple):
    """The rows that one batch gave. The `arrays` are copies, and include the `ROW_ARRAYS` of a piece."""

    schema: Schema
    arrays: Arrays


class Caller:
    """Calls `func` on the batches of one task in turn. If the job has a carry, each row range gets one."""

    def __init__(self, shared: SharedSettings, schema: Schema | None) -> None:
        self.schema = schema  # that all outputs so far fit
        self.carry: Carry | None = None
        self.row_range: RowRange | None = None  # the rows that the carry belongs to
        self._shared = shared

    def __call__(self, model: Model, parts: list[BatchPart], first_key: int) -> Output | None:
        """Call `func` on the batch that the `parts` make up. The calling thread must have passed the gate.

        The rows of the output are numbered from `first_key` on. A batch that only brings the carry up to date
        gives None.
        """
        batch = _joined(parts)
        row_range = batch.row_range
        if self._shared.batching.carries and row_range is not self.row_range:
            self.carry = model.carry_for(row_range, self._shared.signer)
            self.row_range = row_range
        gives_rows = batch.offset >= 0
        padding = self._padding(batch) if gives_rows else 0
        describe_batch = partial(self._describe, parts)

        if self.carry:
            self.carry.stop = None  # if this batch fails, the carry is in no known state
        returned = self._call_func(model, batch, padding, describe_batch)
        output = None
        if gives_rows:
            try:
                output = self._checked_output(returned, batch, padding, first_key)
            except (TypeError, ValueError) as error:
                error.add_note(f"The batch was {describe_batch()}.")
                raise
        if self.carry:
            self.carry.stop = row_range.start + batch.offset + batch.rows
        return output

    def carry_variables(self, model: Model) -> AbstractContextManager[None]:
        """A block in which the variables of the user's code are as the current carry left them.

        It does nothing unless those variables are saved with the carry.
        """
        if self.carry and self._shared.signer and self._shared.concurrency == 1:
            return model.variables_of(self.carry)
        return contextlib.nullcontext()

    def _padding(self, batch: BatchPart) -> int:
        """How often the last frame must be repeated to fill the batch, if the user asked for ``pad``."""
        if not self._shared.batching.pad:
            return 0
        expression = batch.row_range.part.expression
        full_size = self._shared.batching.fitted(len(expression), expression.row_bytes).size
        return full_size - batch.rows

    def _call_func(
        self, model: Model, batch: BatchPart, padding: int, describe_batch: Callable[[], str]
    ) -> Any:
        pixels, labels = batching.filled(batch.pixels, batch.labels, padding)
        func = partial(model, carry=self.carry.value) if self.carry else model
        with self.carry_variables(model):
            return batching.call(func, pixels, labels, self._shared.keywords, describe_batch)

    def _checked_output(self, returned: Any, batch: BatchPart, padding: int, first_key: int) -> Output:
        """Turn what `func` returned into arrays. Raise unless they fit the outputs of earlier batches."""
        frames = batch.row_arrays["_number"]
        keys = np.arange(first_key, first_key + batch.rows)
        overlap = self._shared.batching.overlap
        schema, arrays = outputs.checked(returned, frames, keys, overlap, padding, self._shared.taken)
        self.schema = outputs.merged(self.schema, schema, frames)
        return Output(schema, {"frame": keys} | batch.row_arrays | arrays)

    def _describe(self, parts: list[BatchPart]) -> str:
        """The frames of a batch, for an error message. In `map_videos` it also names their videos."""
        if not self._shared.opening:
            return frame_ranges(np.concatenate([part.row_arrays["_number"] for part in parts]))
        frames_by_video: dict[str, list[int]] = {}
        for part in parts:
            frames_by_video.setdefault(part.row_range.entry.name, []).extend(part.row_arrays["_number"])
        return "; ".join(
            f"{printable(name)}, {frame_ranges(frames)}" for name, frames in frames_by_video.items()
        )


def _joined(parts: list[BatchPart]) -> BatchPart:
    """Concatenate the parts of a batch into one, which keeps the row range and the offset of the first."""
    first = parts[0]
    if len(parts) == 1:
        return first
    row_count = sum(part.rows for part in parts)
    empty = np.empty if first.pixels.dtype.hasobject else BUFFERS.empty
    pixels = empty((row_count, *first.pixels.shape[1:]), first.pixels.dtype)
    np.concatenate([part.pixels for part in parts], out=pixels)
    labels = {name: np.concatenate([part.labels[name] for part in parts]) for name in first.labels}
    row_arrays = {
        name: np.concatenate([part.row_arrays[name] for part in parts]) for name in first.row_arrays
    }
    return first._replace(pixels=pixels, labels=labels, row_arrays=row_arrays)
