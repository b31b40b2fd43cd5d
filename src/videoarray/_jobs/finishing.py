"""What a store has, and which join brings it nearer to having all that is finished."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from videoarray._jobs.assembly import Catalogue
from videoarray._jobs.outputs import agreeing
from videoarray._model.pieces import Entry, Piece, Schema, schema_from_plain
from videoarray._stores import stored_dataset
from videoarray._stores.joining import Join
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node


def next_join(store: ResultStore, catalogue: Catalogue, outcomes: list[Entry]) -> Join | None:
    """None once the store has all that is finished. `outcomes` are this call's videos."""
    if not store.can_grow:
        (entry,) = outcomes
        table = [entry | {"first": 0, "checksums": catalogue.checksums(entry)}]
        return None if store.joins else Join(catalogue.pieces, table, {})
    store.check_unchanged()
    table = [
        entry if entry.get("error") or catalogue.is_finished(entry) else _lost(entry)
        for entry in catalogue.videos(outcomes)
    ]
    kept = {
        name: size
        for name, size in store.record.get("sizes", {}).items()
        if name in _growing(catalogue.schema)
    }
    stale = [
        old["first"] for old, new in zip(catalogue.table, table, strict=False) if old["first"] != new["first"]
    ]
    if stale:
        return _cut_back(store, catalogue, table, kept, min(stale))
    added, first = [], kept.get("row", 0)
    for at, entry in enumerate(table):
        if entry["first"] is None and "id" in entry:
            table[at] = entry | {"first": first, "checksums": catalogue.checksums(entry)}
            added.append(entry)
            first += entry["rows"]
    return None if store.joins and table == catalogue.table else Join(catalogue.pieces_of(added), table, kept)


def catalogue_of(
    store: ResultStore, known: Sequence[Piece] = (), *, verify: bool = True
) -> tuple[Catalogue, dict[str, Node]]:
    """What a store has, and the listings of the calls that are running or were stopped."""
    listings = (
        store.listings() if store.can_grow else {}
    )  # first, so that a finished call's pieces are all seen
    catalogue = Catalogue(store.videos(), schema_from_plain(store.record.get("schema", {})))
    for piece in (
        agreeing(store.saved_pieces(known, verify=verify)) if store.can_grow or not store.joins else ()
    ):
        with contextlib.suppress(ValueError):  # it ended an earlier call with an error
            catalogue.check(piece)
            catalogue.add(piece)
    for listing in listings.values():
        for listed in listing.get("videos", ()):
            catalogue.add_listed(listed)
    return catalogue, listings


def _growing(schema: Schema | None) -> set[str]:
    return {"row", *(f"{kind.group or name}_row" for name, kind in (schema or {}).items() if kind.ragged)}


def _lost(entry: Entry) -> Entry:
    error = "its saved rows went missing. Call again with resume=True."
    return {"key": entry["key"], "name": entry["name"], "error": error, "first": None}


def _cut_back(
    store: ResultStore, catalogue: Catalogue, table: list[Entry], kept: dict[str, int], start: int
) -> Join:
    """End the arrays where a changed video begins, once the rows after it are saved as pieces again."""
    ids = {entry.get("id") for entry in table}
    for piece in stored_dataset.stored_pieces(store, list(catalogue.table), start):
        for dimension in _growing(catalogue.schema) - {"row"}:
            kept[dimension] -= piece.lengths[f"{dimension.removesuffix('_row')}_frame"]
        if notes := [note | {"copied_at": store.joins} for note in piece.notes if note["id"] in ids]:
            store.save(replace(piece, arrays={name: piece.load(name) for name in piece.lengths}, notes=notes))
    table = [entry if (entry["first"] or 0) < start else entry | {"first": None} for entry in table]
    return Join([], table, kept | {"row": start})


def spent_pieces(store: ResultStore, catalogue: Catalogue) -> list[str]:
    """The names of the pieces whose videos are all in the arrays, in that version or in a later one."""
    stored = [entry for entry in catalogue.table if entry["first"] is not None]
    ids, by_key = {entry["id"] for entry in stored}, {entry["key"]: entry for entry in stored}

    def is_spent(note: Entry) -> bool:
        own = by_key.get(note["key"])
        is_outdated = own is not None and (
            own["generation"] >= note["generation"] or own["stamp"] == note["stamp"]
        )
        return (note["id"] in ids or is_outdated) and note.get("copied_at", -1) < store.joins

    return (
        [piece.name for piece in catalogue.pieces if all(map(is_spent, piece.notes))]
        if store.can_grow
        else []
    )
