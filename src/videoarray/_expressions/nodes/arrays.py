"""The nodes for an array that is taken for a video: its first axis is time, and its rows count from 0."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from videoarray._expressions.nodes.base import Expression, Fields, FingerprintContext, Origin
from videoarray._expressions.nodes.operands import RowOperand, operands_in
from videoarray._expressions.requests import ReadSettings
from videoarray._expressions.traversal import reads_in
from videoarray._io.place import Place
from videoarray._model.identity import token_of
from videoarray._model.index import Floats, Ints
from videoarray._model.lazy import cached_property
from videoarray._planning.chunks import chunk_boundaries
from videoarray._planning.selecting import Numbers
from videoarray._reading.stored_arrays import StoredArray

UNNAMED = "array"  # the name of an array that lies in no known file


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ArrayOrigin(RowOperand, Origin):
    """An operand whose rows are labelled, as the frames of a video are."""

    stored_name = "Rows"

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        """Its values are left out, since a job keeps checksums of them: see Note [Checksums of rows]."""
        return [context.hasher.of(np.array(self.times))]

    def fields_for_task(self, rows: Numbers, is_precomputed: bool) -> Fields:
        label_fields = Origin.fields_for_task(self, rows, is_precomputed)
        return label_fields | super().fields_for_task(rows, is_precomputed)

    @property
    def segment_starts(self) -> Sequence[int]:
        return (0,)

    def sources_of(self, frames: Ints) -> Any:
        return np.full(len(frames), self.name[0], object)

    def task_name(self, action: str, *parts: object) -> str:
        return f"{action}_array-{token_of(self.token, *parts)}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredRead(ArrayOrigin):
    """All the rows of an array of NumPy, Zarr or HDF5, or the like. Its `values` are a `StoredArray`."""

    chunk_rows: int  # as it is stored
    stored_places: list[Place]

    @classmethod
    def of(cls, array: Any, times: Floats | None) -> "StoredRead":
        """The node for an array, which is neither read nor copied."""
        check_has_rows(array)
        values = StoredArray.of(array)
        return cls(
            token=uuid.uuid4().hex,  # its values may have changed since it was last seen
            values=values,
            chunk_rows=values.chunk_rows,
            stored_places=values.places,
            name=(values.name or UNNAMED, str(id(array))),
            **_fields_of(array, times),
        )

    def _batches(self, rows: Numbers, settings: ReadSettings) -> Iterator[tuple[Any, int]]:
        return ((values, 0) for values in self.values.batches(rows, self.batch_rows))

    def _values_for_task(self, rows: Numbers) -> Any:
        return self.values.for_task(rows)

    @cached_property
    def keyframes(self) -> Ints:
        return np.arange(0, max(1, len(self)), self.chunk_rows)

    @cached_property
    def chunk_boundaries(self) -> Ints:
        return chunk_boundaries(self.keyframes, len(self), self.row_bytes, "auto")

    @property
    def places(self) -> list[Place]:
        return self.stored_places


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LazyRead(ArrayOrigin):
    """All the rows of a dask array that has no expression. Its `values` are `Lazy`."""

    is_costly = False  # dask itself gives each of its blocks to all the tasks that need it

    block_edges: Ints

    @classmethod
    def of(cls, values: Any, array: Any, times: Floats | None) -> "LazyRead":
        """The node for a dask `array`, of which it keeps the `values`."""
        return cls(
            token=token_of("rows", array.name, times is not None and times.tobytes()),
            values=values,
            block_edges=np.unique(values.edges),
            name=(UNNAMED, array.name),
            **_fields_of(array, times),
        )

    @property
    def keyframes(self) -> Ints:
        starts: Ints = self.block_edges if self.values is None else self.values.starts
        return starts

    @property
    def chunk_boundaries(self) -> Ints:
        return self.block_edges

    @property
    def safe_boundaries(self) -> Ints:
        """All its boundaries, since within one graph dask does only once what the blocks share."""
        return self.block_edges


def check_has_rows(array: Any) -> None:
    """Raise unless an array has a first axis, and a known shape."""
    if not len(array.shape):
        raise ValueError("an array with no axes has no rows. Its first axis must be time.")
    if np.isnan(array.shape).any():
        raise ValueError(
            f"this dask array has the unknown shape {array.shape}. Call its compute_chunk_sizes() first."
        )


def _fields_of(array: Any, times: Floats | None) -> Fields:
    """The fields that describe an array with these times, or with none."""
    length = int(array.shape[0])
    return {
        "shape": tuple(map(int, array.shape)),
        "dtype": np.dtype(array.dtype),
        "masked": isinstance(getattr(array, "_meta", array), np.ma.MaskedArray),
        "frames": range(length),
        "times": np.broadcast_to(np.nan, length) if times is None else times,
    }


def input_places(expression: Expression) -> list[Place]:
    """The files that an expression reads, as far as they are known: those of its videos and its arrays."""
    places = [place for read in reads_in(expression) for place in read.video.places]
    return places + [place for operand in operands_in(expression) for place in operand.places]
