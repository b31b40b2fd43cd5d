"""What `map_frames` and `map_videos` share on the client: their arguments, and the pieces so far."""

import os
from collections.abc import Callable
from typing import Any

from videoarray._jobs.columns import Load, in_memory
from videoarray._jobs.outputs import agreeing, merged
from videoarray._model.index import Ints
from videoarray._model.options import is_store
from videoarray._model.pieces import Piece, Schema
from videoarray._model.wording import frame_ranges
from videoarray._stores.results import ResultStore


def check_arguments(
    func: object, setup: object, store: object, version: object, resume: bool, overwrite: bool
) -> None:
    if not callable(func) or not (setup is None or callable(setup)):
        raise TypeError("func, which comes first, and setup must be functions")
    if not (isinstance(store, str | os.PathLike | None) or is_store(store)):
        raise TypeError(f"store must be a path, a URL, a zarr Store or None, not {type(store).__name__}")
    if not isinstance(version, str | None):
        raise TypeError(f"version must be a text that names the model, or None, not {version!r:.80}")
    if resume and overwrite:
        raise ValueError("resume and overwrite exclude each other")
    if resume and store is None:
        raise ValueError("resume=True needs a store")


class Done:
    """The pieces so far, all checked to be of one schema. `frames_of` names a piece's frames in errors."""

    def __init__(
        self, store: ResultStore | None, frames_of: Callable[[Piece], Ints], *, verify: bool
    ) -> None:
        self.store, self._frames_of = store, frames_of
        self.pieces: list[Piece] = []
        self.schema: Schema | None = None
        self.load: Load = store.pieces.load if store else in_memory
        if store and not store.is_new:
            self.add(agreeing(store.pieces.all(verify=verify)))

    def add(self, pieces: list[Any]) -> None:
        for piece in pieces:
            try:
                self.schema = merged(self.schema, piece.schema, self._frames_of(piece))
            except ValueError as error:
                error.add_note(f"The others include {frame_ranges(self._frames_of(self.pieces[0]))}.")
                raise
            self.pieces.append(self.store.save(piece) if self.store and not piece.name else piece)
