"""What the evaluator asks of a node, and the form of the node's answer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.index import Ints

Status = NDArray[np.uint8]  # for each row, the worst status of the frames that went into it
RowsWithStatus = tuple[NDArray[Any], Status]  # the values of some rows, with time first

# For each of some rows, when it is needed. These are no seconds: they only put all the requests of one
# evaluation in order.
DueTimes = NDArray[Any]


class RunHint(NamedTuple):
    """A caller's promise that it asks for rows in runs, each of which one decoder can give after one seek."""

    starts: Ints  # the due time at which each run begins
    most_rows_back: int  # how far the caller goes back within a run


@dataclass(frozen=True)
class ReadSettings:
    """How one evaluation reads its videos."""

    threads: int = 0  # 0 stands for all cores, and 1 for the caller's thread alone
    warns: bool = True  # of damage, where the video's policy does not raise
    is_one_row: bool = False  # only one row is asked for, as by a viewer
    reads_ahead: bool = True
    splits_runs: bool = True  # rising frames may be decoded by several decoders side by side
    run_hint: RunHint | None = None


@dataclass(frozen=True, eq=False)
class RowRequest:
    """The `rows` that a node is to make, in that order."""

    rows: Ints
    due: DueTimes
    batch_edges: Ints | None  # where to cut them into batches that would need no copying, if there are such
    settings: ReadSettings

    def edges_or_every(self, batch_rows: int) -> Ints:
        """The `batch_edges`, or if there are none, the edges of batches of so many rows."""
        if self.batch_edges is not None:
            return self.batch_edges
        return np.append(np.arange(0, len(self.rows), batch_rows), len(self.rows))


def read_only(values: NDArray[Any]) -> NDArray[Any]:
    """A view of values that others hold too. A ring copies such rows for a caller that may change them."""
    view = values.view()
    view.flags.writeable = False
    return view
