"""Call the user's function on one batch, and check what it returns."""

import contextlib
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np

from videoarray._expressions import batching
from videoarray._jobs import outputs
from videoarray._jobs.carry import Carry
from videoarray._jobs.feeding import BatchPart
from videoarray._jobs.model import Model
from videoarray._jobs.plan import RowRange
from videoarray._jobs.shared import Shared
from videoarray._model.pieces import Arrays, Schema
from videoarray._model.wording import frame_ranges, printable
from videoarray._runtime.buffers import BUFFERS


class Output(NamedTuple):
    """The rows that one batch gave. The `arrays` are copies, and include the `OWN_ARRAYS` of a piece."""

    schema: Schema
    arrays: Arrays


class Caller:
    """Calls `func` on the batches of one task in turn, with a carry for each stretch."""

    def __init__(self, shared: Shared, schema: Schema | None) -> None:
        self.schema = schema  # that all outputs so far fit
        self.carry: Carry | None = None
        self._shared = shared
        self.stretch: RowRange | None = None  # of the carry

    def __call__(self, model: Model, shares: list[BatchPart], first_key: int) -> Output | None:
        """None for a batch that only brings a carry up to date. The caller must have passed the gate."""
        shared, first = self._shared, _joined(shares)
        stretch, numbers = first.stretch, first.own["_number"]
        if shared.batching.carries and stretch is not self.stretch:
            self.carry, self.stretch = model.carry_for(stretch, shared.signer), stretch
        padding = 0
        if shared.batching.pad and first.offset >= 0:
            expression = stretch.part.expression
            padding = shared.batching.fitted(len(expression), expression.row_bytes).size - first.rows
        batch, labels = batching.filled(first.pixels, first.labels, padding)
        where = partial(self._where, shares)
        func = partial(model, carry=self.carry.value) if self.carry else model
        if self.carry:
            self.carry.stop = None
        with self.own_variables(model):
            returned = batching.call(func, batch, labels, shared.keywords, where)
        output = None
        if first.offset >= 0:
            keys = np.arange(first_key, first_key + first.rows)
            try:
                schema, arrays = outputs.checked(
                    returned, numbers, keys, shared.batching.overlap, padding, shared.taken
                )
                self.schema = outputs.merged(self.schema, schema, numbers)
            except (TypeError, ValueError) as error:
                error.add_note(f"The batch was {where()}.")
                raise
            output = Output(schema, {"frame": keys} | first.own | arrays)
        if self.carry:
            self.carry.stop = stretch.start + first.offset + first.rows
        return output

    def own_variables(self, model: Model) -> AbstractContextManager[None]:
        """A block in which the code's variables are the carry's, where those are saved with it."""
        if self.carry and self._shared.signer and self._shared.concurrency == 1:
            return model.variables_of(self.carry)
        return contextlib.nullcontext()

    def _where(self, shares: list[BatchPart]) -> str:
        if not self._shared.opening:
            return frame_ranges(np.concatenate([share.own["_number"] for share in shares]))
        frames: dict[str, list[int]] = {}
        for share in shares:
            frames.setdefault(share.stretch.entry["name"], []).extend(share.own["_number"])
        return "; ".join(f"{printable(name)}, {frame_ranges(numbers)}" for name, numbers in frames.items())


def _joined(shares: list[BatchPart]) -> BatchPart:
    """The whole batch, as a share of its first stretch."""
    first = shares[0]
    if len(shares) == 1:
        return first
    pixels = BUFFERS.empty((sum(share.rows for share in shares), *first.pixels.shape[1:]), first.pixels.dtype)
    np.concatenate([share.pixels for share in shares], out=pixels)
    labels = {name: np.concatenate([share.labels[name] for share in shares]) for name in first.labels}
    own = {name: np.concatenate([share.own[name] for share in shares]) for name in first.own}
    return first._replace(pixels=pixels, labels=labels, own=own)
