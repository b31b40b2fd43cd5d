"""Open the store of results at a place, or claim the place for a job. Only here is a store's class chosen."""

import errno
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from videoarray._io import files
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._stores import old_formats
from videoarray._stores.growing_store import GrowingStore
from videoarray._stores.result_records import JobRecord, StoreRecord
from videoarray._stores.results import MOST_ATTEMPTS, RECORD, UNFINISHED, Overtaken, ResultStore, read_root
from videoarray._stores.single_video_store import SingleVideoStore


class OpenedStore(NamedTuple):
    """A store, and whether this run has just created it."""

    store: ResultStore
    is_new: bool


def _class_for(job: JobRecord) -> type[ResultStore]:
    return GrowingStore if job.parameters.function == "map_videos" else SingleVideoStore


def store_at(place: Place) -> ResultStore | None:
    """The store of results that is at `place`, if any."""
    root = read_root(place)
    if root is None:
        return None
    return _class_for(root.record.job)(place, root.record, root.metadata)


def open_or_claim(place: Place, job: JobRecord) -> OpenedStore:
    """The store that is at `place`, whichever job it is of, or else a new one for this `job`."""
    existing = store_at(place)
    if existing:
        return OpenedStore(existing, is_new=False)

    store = _with_new_claim(place, job, variables=[])
    is_created = files.is_empty(place) and store.root_metadata().write(place, files.create)
    if not is_created:
        existing = store_at(place)
        if existing is None:
            raise FileExistsError(
                f"{place} holds something that {store.function} did not write. Give a new place."
            )
        # A write that was retried reports the file as present, although it was this run that created it.
        if existing.claim != store.claim:
            return OpenedStore(existing, is_new=False)
    store.prepare_for_pieces()
    return OpenedStore(store, is_new=True)


def overwrite(place: Place, job: JobRecord) -> ResultStore:
    """Claim `place` for this `job`, and delete what earlier runs wrote there."""
    for _ in range(MOST_ATTEMPTS):
        try:
            store, is_new = open_or_claim(place, job)
            return store if is_new else _take_over(store, job)
        except (Overtaken, FileNotFoundError):
            pass
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # that one means that the old job was saving a piece just then
                raise
    raise VideoError(f"cannot overwrite {place}: another process keeps using it. Stop that one first.")


def _with_new_claim(place: Place, job: JobRecord, variables: Sequence[str]) -> ResultStore:
    """A store for `job` whose root has yet to be written."""
    return _class_for(job)(place, StoreRecord(job, claim=uuid.uuid4().hex, variables=variables))


def _take_over(old_store: ResultStore, job: JobRecord) -> ResultStore:
    """Replace the claim of a store, and then delete its contents. It raises `Overtaken` if another run acts.

    The new root lists the old arrays, so that they are still known as the library's if this run is killed.
    """
    place = old_store.place
    old_variables = old_store.written_variables()
    new_store = _with_new_claim(place, job, old_variables)
    put = old_store.fenced(lambda: _check_owner(old_store, old_variables))
    new_store.root_metadata().write(place, put)

    present = set(files.children(place))
    leftovers = present.intersection([old_formats.PIECES, RECORD, *old_variables])
    for name in (UNFINISHED, *sorted(leftovers)):
        _check_owner(new_store, old_variables)
        files.remove(place / name)
    _check_owner(new_store, old_variables)
    new_store.prepare_for_pieces()
    return new_store


def _check_owner(store: ResultStore, variables: list[str]) -> None:
    """Raise `Overtaken` unless the place still has this store's claim and joins, and these `variables`."""
    root = read_root(store.place)
    if root is None:
        raise Overtaken
    has_same_variables = store.written_variables() == variables
    if not (has_same_variables and root.record.claim == store.claim and root.record.joins == store.joins):
        raise Overtaken
