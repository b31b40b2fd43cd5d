"""Delete what a store of results no longer needs once a run has finished joining."""

import re
from collections.abc import Collection

from videoarray._io import files
from videoarray._stores import zarr_files
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.results import PIECE_FOLDERS, RECORD, STAGED, ResultStore


def tidy(store: ResultStore, catalogue: Catalogue, listings: Collection[str]) -> None:
    """Delete the pieces that are in the arrays now, the run's `listings`, and what earlier joins left."""
    paths = sorted(store.paths or ())
    for folder in PIECE_FOLDERS:
        in_folder = [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]
        garbage = _garbage_files(store, in_folder, catalogue, listings)
        if garbage:
            _remove_from_folder(store, folder, garbage)
    _remove_earlier_tables(store, paths)


def _garbage_files(
    store: ResultStore, paths: list[str], catalogue: Catalogue, listings: Collection[str]
) -> list[str]:
    """Of the `paths` within a folder of pieces, those to delete. The folder's metadata goes with the last."""
    if not paths:
        return []
    top_names = {path: path.partition("/")[0] for path in paths}
    garbage_names = store.garbage_among(set(top_names.values()), catalogue, listings)
    garbage = [path for path in paths if top_names[path] in garbage_names]
    remaining = set(paths) - set(garbage)
    return paths if remaining <= {zarr_files.METADATA} else garbage


def _remove_from_folder(store: ResultStore, folder: str, paths: list[str]) -> None:
    """Delete some files in a folder of pieces, and the folder too if that leaves it empty."""
    place = store.place / folder
    # What is staged goes first, so that no run takes the store over just as its list of variables goes.
    files.remove_files(place, [path for path in paths if STAGED in path])
    store.reloaded()  # it raises if one has taken it over already
    files.remove_files(place, [path for path in paths if STAGED not in path])
    last_joins = range(store.joins)[-2:]
    staging_folders = [store.among_pieces(f"{STAGED}{number}") for number in last_joins]
    files.remove_if_empty(*staging_folders, place)


def _remove_earlier_tables(store: ResultStore, paths: list[str]) -> None:
    """Delete the tables of videos that joins before the last one wrote."""
    pattern = re.compile(rf"{RECORD}/videos-{store.prefix}-(?P<join>\d+)/{zarr_files.METADATA}")
    for path in paths:
        match = pattern.fullmatch(path)
        if match and int(match["join"]) < store.joins:
            files.remove(store.in_record("videos", int(match["join"])))
