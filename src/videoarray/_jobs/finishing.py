"""The last step of a job: turn its pieces into a Dataset, through the store's arrays if it has a store."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import xarray

from videoarray._jobs.cataloguing import catalogue_of, merge_schema
from videoarray._model.entries import JsonObject, TableEntry, VideoEntry
from videoarray._model.pieces import Arrays, Column
from videoarray._stores import joining, stored_dataset, tidying
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.joining import NewRows
from videoarray._stores.results import Join, ResultStore

# Makes the result's variables from a table of videos, with the rows of those at the given positions in it.
Assemble = Callable[[Catalogue, Sequence[TableEntry], Sequence[int]], dict[str, Column]]


class ResultLayout(NamedTuple):
    """The form that `map_frames` or `map_videos` gives to its result."""

    assemble: Assemble
    attributes: JsonObject
    in_memory: Arrays  # the values of some variables, which need not be read back from the store
    kept_from_join: tuple[str, ...] = ()  # nor need these, which one join writes whole


class Finished(NamedTuple):
    """The result of a job, with every video that its store has."""

    dataset: xarray.Dataset
    table: Sequence[TableEntry]  # those videos, in the order of the dataset


def finish_in_memory(catalogue: Catalogue, videos: Sequence[VideoEntry], layout: ResultLayout) -> Finished:
    """The result of a job that has no store."""
    table = catalogue.table_with(videos)
    columns = layout.assemble(catalogue, table, range(len(table)))
    dataset = stored_dataset.of_columns(columns, layout.attributes | {"complete": 1}, may_be_lazy=False)
    return Finished(dataset, table)


def finish_in_store(
    store: ResultStore,
    catalogue: Catalogue,
    videos: Sequence[VideoEntry],
    layout: ResultLayout,
    *,
    listings: Collection[str],
    forced: JsonObject,
) -> Finished:
    """Join the pieces of a job's `videos` into the store's arrays, open those, and delete the pieces.

    The `listings` are deleted too. `forced` has the attribute for code that has changed on the way, if any.
    """
    joiner = _Joiner(catalogue, videos, layout.assemble)
    store, added = joining.join_all(store, joiner.propose, joiner.gather, layout.attributes | forced)
    from_join = {name: added[name].all_rows() for name in layout.kept_from_join if name in added}
    dataset = stored_dataset.of_store(store, layout.in_memory | from_join, forced)
    with contextlib.suppress(OSError):  # a worker of an interrupted run may be writing a piece
        tidying.tidy(store, joiner.catalogue, listings)
    return Finished(dataset, joiner.catalogue.table)


class _Joiner:
    """Tells `joining` which joins a job needs, and gathers their rows."""

    def __init__(self, catalogue: Catalogue, videos: Sequence[VideoEntry], assemble: Assemble) -> None:
        self.catalogue = catalogue  # from which the last join was proposed
        self._videos = videos
        self._assemble = assemble

    def propose(self, store: ResultStore) -> Join | None:
        """The next join, or None once the store's arrays have all that is finished."""
        work = store.work_of_all_runs(self.catalogue.pieces)
        if work is not None:
            self.catalogue = catalogue_of(work)
        return store.next_join(self.catalogue, self._videos)

    def gather(self, store: ResultStore, join: Join) -> NewRows:
        """The rows that a join adds. They come from its pieces alone, as it may be another run's."""
        catalogue = Catalogue(schema=store.record.schema)
        for piece in join.pieces:
            merge_schema(catalogue, piece)
            catalogue.add(piece)
        return NewRows(catalogue.schema or {}, self._assemble(catalogue, join.table, _added_videos(join)))


def _added_videos(join: Join) -> list[int]:
    """The positions in its table of the videos whose rows a join adds, in the order of those rows."""
    kept_rows = join.kept_rows.get("row", 0)
    first_rows = {
        position: entry.first_row
        for position, entry in enumerate(join.table)
        if entry.first_row is not None and entry.first_row >= kept_rows
    }
    return sorted(first_rows, key=lambda position: first_rows[position])
