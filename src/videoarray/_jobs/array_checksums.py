"""Know at a resume whether the saved rows came from the arrays that the job has now.

Note [Checksums of rows]
    Nothing short of reading an array shows that it is unchanged: a Zarr array has no one time of change, and
    the name of a dask array may be new in each process, or stay while its files change. To hash it before the
    job would take a whole pass, and all the work of a dask array. So a job takes the checksum of each row
    that it reads anyway, and each piece records a hash of those that went into it. A resume reads these rows
    again, and no others. A change in any other row can do no harm, since no saved row has seen it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from videoarray._expressions.batching import Batching
from videoarray._expressions.columns import union
from videoarray._expressions.nodes.arrays import ArrayOrigin
from videoarray._expressions.nodes.base import Expression, Fields
from videoarray._expressions.nodes.operands import RowChecksums, RowOperand
from videoarray._expressions.traversal import distinct, needed_rows, rebuilt
from videoarray._model.entries import JsonObject, PacketChecksums
from videoarray._model.identity import digest_of
from videoarray._planning.selecting import Numbers, as_array


def with_checksums(expression: Expression) -> Expression:
    """The same expression, whose arrays note checksums as they are read, if they are not hashed at once."""
    checksums = {
        node.token: RowChecksums(len(node))
        for node in distinct(expression)
        if isinstance(node, ArrayOrigin) or (node.is_lazy and node.has_rows)
    }

    def changed_fields(node: Expression) -> Fields:
        return {"checksums": checksums[node.token]} if node.token in checksums else {}

    return rebuilt([expression], changed_fields)[expression] if checksums else expression


def checksummed_arrays(expression: Expression) -> list[RowOperand]:
    return [node for node in distinct(expression) if isinstance(node, RowOperand) and node.checksums]


def may_be_hashed_whole(expression: Expression) -> bool:
    """True if an earlier version could run it, which hashed all of its lazy operands beforehand."""
    arrays = checksummed_arrays(expression)
    return bool(arrays) and not any(isinstance(array, ArrayOrigin) for array in arrays)


def without_checksums(expression: Expression) -> Expression:
    """The same expression, whose fingerprint has all the values of its lazy operands."""

    def changed_fields(node: Expression) -> Fields:
        return {"checksums": None} if isinstance(node, RowOperand) else {}

    return rebuilt([expression], changed_fields)[expression]


def records_of(expression: Expression, rows: Numbers, start: int, batching: Batching) -> list[JsonObject]:
    """What a piece records of the arrays, if there are any. Its `rows` begin at `start` among the job's."""
    if not checksummed_arrays(expression):
        return []
    return [{"rows": [start, start + len(rows)], "arrays": _hash_of(expression, rows, batching)}]


def of_packets(checksums: PacketChecksums) -> PacketChecksums:
    """Those of a video's recorded checksums that are of packets."""
    return [record for record in checksums if not isinstance(record, dict)]


def match(expression: Expression, rows: Numbers, batching: Batching, checksums: Sequence[Any]) -> bool:
    """True if the arrays have the values that the recorded `checksums` were made of. `rows` are the job's."""
    records = [record for record in checksums if isinstance(record, dict)]
    if not records:
        return True
    recorded_rows = [rows[slice(*record["rows"])] for record in records]
    _hash_of(expression, union(recorded_rows), batching)  # so that all is read in one pass
    return all(
        _hash_of(expression, some_rows, batching) == record["arrays"]
        for some_rows, record in zip(recorded_rows, records, strict=True)
    )


def _hash_of(expression: Expression, rows: Numbers, batching: Batching) -> str:
    """A hash of all the rows of arrays that go into these rows of a job."""
    fitted = batching.fitted(len(expression), expression.row_bytes)
    needed = needed_rows([(expression, fitted.needed(as_array(rows)))])
    checksums = [array.checksums_of(needed[array.token].rows) for array in checksummed_arrays(expression)]
    return digest_of(*(np.asarray(of_array, "<u4").tobytes() for of_array in checksums))
