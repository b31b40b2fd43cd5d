"""The object that `func` carries from batch to batch, and its saved state.

Note [Signed states]
    A state is a pickle, loading a pickle runs code, and a store may come from anyone. So each state is signed
    with a key that never leaves the user's cache folder, and is loaded only if its signature holds. Workers
    get a key that is derived from it and from the job's terms.

    The user's classes and functions are saved as names, which stand for today's code when the state is
    loaded. A crash that was mended therefore does not come back with the state.
"""

import hmac
import io
import json
import pickle
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from videoarray._model.identity import digest_of
from videoarray._model.pieces import Entry, Piece
from videoarray._model.wording import error_text, printable
from videoarray._runtime.limits import current_worker
from videoarray._stores import user_cache
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node

SIGNATURE_BYTES, CODE_BYTES = 32, 16
MOST_BYTES = 2**31 - 2**20  # of one chunk that Blosc compresses
IMMUTABLE = (type(None), int, float, complex, str, bytes, frozenset)


class State(NamedTuple):
    """A carry as it was before the row `stop`, whose signature has been checked."""

    stop: int
    data: bytes
    piece: str = ""  # that holds it in the store


@dataclass(frozen=True)
class Signer:
    """Signs the states of one job, and finds them again: see Note [Signed states]."""

    key: bytes = field(repr=False)
    code: bytes  # a hash of the job's code

    @classmethod
    def of(cls, terms: Node, code: Mapping[str, str]) -> "Signer | None":
        try:
            key = hmac.digest(user_cache.secret(), json.dumps(terms, sort_keys=True).encode(), "sha256")
        except OSError as error:
            say(
                f"carry is not saved, since its key cannot be kept ({error}). A resume will replay the video."
            )
            return None
        return cls(key, digest_of(sorted(code.items()))[:CODE_BYTES].encode())

    def signed(self, entry: Entry, state: State) -> bytes:
        return self._signature(entry["id"], state.stop, state.data) + state.data

    def latest(self, store: ResultStore, pieces: Iterable[Piece], entry: Entry, stop: int) -> State | None:
        """The last state of a video that this user saved at or before the row `stop`."""
        held = [(piece, piece.notes[-1]) for piece in pieces if piece.notes and "carry" in piece.notes[-1]]
        for piece, note in sorted(held, key=lambda pair: -pair[1]["stop"]):
            if note["id"] == entry["id"] and note["stop"] <= stop:
                found = store.pieces.carry(piece)
                signature, data = found[:SIGNATURE_BYTES], found[SIGNATURE_BYTES:]
                if hmac.compare_digest(signature, self._signature(note["id"], note["stop"], data)):
                    return State(note["stop"], data, piece.name)
        return None

    def _signature(self, id: str, stop: int, data: bytes) -> bytes:
        return hmac.digest(self.key, digest_of(id, stop).encode() + data, "sha256")


class Carry:
    """One video's `value`, and how many of its rows that has seen: None while a batch is under way."""

    def __init__(self, value: Any, stop: int, definitions: Mapping[str, Any], piece: str = "") -> None:
        if isinstance(value, IMMUTABLE):
            raise TypeError(
                f"carry must make an object that func can change, such as a dict, but gave {value!r:.80}"
            )
        self.value, self.piece, self._definitions = value, piece, definitions
        self.stop: int | None = stop
        self._can_be_pickled = True

    @classmethod
    def loaded(cls, state: State, signer: Signer, make: Any, definitions: Mapping[str, Any]) -> "Carry":
        """Raises whatever keeps the state from being loaded."""
        file = io.BytesIO(state.data)
        is_of_other_code, holds_code = file.read(CODE_BYTES) != signer.code, state.data[-1]
        if is_of_other_code and holds_code:
            raise ValueError("it holds functions as they were before the code changed")
        value = _Unpickler(file, definitions).load()
        if is_of_other_code and hasattr(value, "__dict__") and vars(make()).keys() - vars(value).keys():
            raise ValueError("it lacks attributes that the changed code gives it")
        return cls(value, state.stop, definitions, state.piece)

    def state(self, signer: Signer) -> State | None:
        """None if a batch failed half-way, or if the value cannot be pickled."""
        if self.stop is None or not self._can_be_pickled:
            return None
        (file := io.BytesIO()).write(signer.code)
        try:
            (pickler := _Pickler(file, self._definitions)).dump(self.value)
            if file.tell() > MOST_BYTES:
                raise ValueError("it has over 2 GiB")
        except Exception as error:
            self._can_be_pickled = False
            say(f"carry cannot be pickled ({error_text(error)}), so a resume will replay the video.")
            return None
        file.write(bytes([pickler.holds_code]))
        return State(self.stop, file.getvalue())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Saves the `definitions` by name, and notes if it had to save any other code whole."""

    def __init__(self, file: io.BytesIO, definitions: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._names, self.holds_code = {id(value): name for name, value in definitions.items()}, False

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._names:
            return _definition, (self._names[id(value)],)
        reduced = super().reducer_override(value)
        self.holds_code |= isinstance(value, type | FunctionType) and reduced is not NotImplemented
        return reduced


class _Unpickler(pickle.Unpickler):
    """Takes the names of definitions for today's."""

    def __init__(self, file: io.BytesIO, definitions: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._definitions = definitions

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _definition.__name__):
            return lambda name: _definition(name, self._definitions)
        return super().find_class(module, name)


def _definition(name: str, definitions: Mapping[str, Any]) -> Any:
    if name not in definitions:
        raise ValueError(f"the code no longer has {name}")
    return definitions[name]


def say_replay(entry: Entry, reason: str) -> None:
    name = f"{entry['name']}: " if entry.get("name") else ""
    say(f"{name}the saved carry {reason}. The video is replayed from its start; saved rows stay as they are.")


def say(message: str) -> None:
    """Warn the user now, also from a worker."""
    if current_worker():
        from distributed import warn

        warn(printable(message), RuntimeWarning)
    else:
        warnings.warn(printable(message), RuntimeWarning, stacklevel=1)
