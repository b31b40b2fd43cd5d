"""The object that `func` carries from batch to batch, and its saved state.

A state has the object, and the variables that the job has changed outside it. Where the object is not
needed or cannot be saved, a state has only those variables, as they were at the start of a video.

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
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from videoarray._code.pickling import Pickler, Unpickler
from videoarray._code.variables import Snapshot, Variables
from videoarray._model.identity import digest_of
from videoarray._model.pieces import Entry, Piece
from videoarray._model.wording import error_text, printable
from videoarray._runtime.limits import current_worker
from videoarray._stores import user_cache
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node

SIGNATURE_BYTES, CODE_BYTES = 32, 16
HOLDS_CODE, HAS_VARIABLES = 1, 2  # bits of a state's last byte
MOST_BYTES = 2**31 - 2**20  # of one chunk that Blosc compresses
SMALL_BYTES = 2**16  # a variable of no more is copied at the start of each video, in case it changes
IMMUTABLE = (type(None), int, float, complex, str, bytes, frozenset)


class State(NamedTuple):
    """A carry as it was before the row `stop`, whose signature has been checked."""

    stop: int
    data: bytes
    piece: str = ""  # that holds it in the store
    is_inherited: bool = False  # from the last finished video, by whichever comes next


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
                row = note["carry_row" if "carry_row" in note else "stop"]
                signature, data = found[:SIGNATURE_BYTES], found[SIGNATURE_BYTES:]
                if hmac.compare_digest(signature, self._signature(note["id"], row, data)):
                    return State(row, data, piece.name)
        return None

    def _signature(self, id: str, stop: int, data: bytes) -> bytes:
        return hmac.digest(self.key, digest_of(id, stop).encode() + data, "sha256")


class Carry:
    """One video's `value`, and how many of its rows that has seen: None while a batch is under way."""

    def __init__(self, value: Any, stop: int, piece: str = "") -> None:
        if isinstance(value, IMMUTABLE):
            raise TypeError(
                f"carry must make an object that func can change, such as a dict, but gave {value!r:.80}"
            )
        self.value, self.piece = value, piece
        self.stop: int | None = stop
        self.snapshot: Snapshot = {}  # the variables, as its last batch left them
        self._first_snapshot: Snapshot = {}  # a copy of them before its first batch
        self._was_saved = bool(piece)
        self._can_be_pickled = True

    @classmethod
    def new(cls, make: Callable[[], Any], variables: Variables, snapshot: Snapshot) -> "Carry":
        """A carry at the start of a video, where the variables get the values in `snapshot`."""
        variables.restore(snapshot)
        before = variables.copy(SMALL_BYTES)
        carry = cls(make(), 0)
        variables.watch(carry.value)
        carry._first_snapshot = variables.copy(SMALL_BYTES) | before  # some counters are known only now
        return carry

    def state(self, row: int, signer: Signer, variables: Variables, *, is_last: bool) -> State | None:
        """What to save with its rows up to `row`, if anything. With `is_last` they end the video."""
        stop = row if self.stop == row else None  # or else it has seen a batch whose rows were lost
        variables.watch(self.value)
        has_new_changes = variables.find_changes()
        if is_last:  # the next video goes on from these variables
            snapshot = variables.current()
            return self._pickled(stop, None, snapshot, signer, variables) if snapshot else None
        state = self._pickled(stop, self.value, variables.current(), signer, variables)
        if not state and (has_new_changes or not self._was_saved):
            state = self.first_variables(0, signer, variables)
        self._was_saved |= bool(state)
        return state

    def first_variables(self, stop: int, signer: Signer, variables: Variables) -> State | None:
        """The variables as they were before its first batch, as a state for the row `stop`."""
        snapshot = variables.changed_among(self._first_snapshot)
        return State(stop, _dumps(None, snapshot, signer, variables)) if snapshot else None

    def _pickled(
        self, stop: int | None, value: Any, snapshot: Snapshot, signer: Signer, variables: Variables
    ) -> State | None:
        """None if a batch failed half-way, or if something cannot be pickled."""
        if stop is None or not self._can_be_pickled:
            return None
        try:
            if variables.unpicklable:
                name = variables.unpicklable[0]
                raise ValueError(f"{name} may be part of its state. If that is a model, make it in setup")
            return State(stop, _dumps(value, snapshot, signer, variables))
        except Exception as error:
            self._can_be_pickled = False
            say(f"carry cannot be pickled ({error_text(error)}), so a resume will replay the video.")
            return None


def _dumps(value: Any, snapshot: Snapshot, signer: Signer, variables: Variables) -> bytes:
    file = io.BytesIO()
    file.write(signer.code)
    pickler = Pickler(file, variables.named)
    pickler.dump(value)
    pickler.dump(snapshot)  # by the same pickler, so that an object that both hold stays one
    if file.tell() > MOST_BYTES:
        raise ValueError("it has over 2 GiB")
    file.write(bytes([HAS_VARIABLES | HOLDS_CODE * pickler.holds_code]))
    return file.getvalue()


def loads(
    state: State, signer: Signer, make: Callable[[], Any], variables: Variables
) -> tuple[Any, Snapshot]:
    """A state's object, or None, and its variables. It raises whatever keeps them from being used."""
    file, flags = io.BytesIO(state.data), state.data[-1]
    is_of_other_code = file.read(CODE_BYTES) != signer.code
    if is_of_other_code and flags & HOLDS_CODE:
        raise ValueError("it holds functions as they were before the code changed")
    unpickler = Unpickler(file, variables.named)
    value = unpickler.load()
    snapshot = unpickler.load() if flags & HAS_VARIABLES else {}
    if not flags & HAS_VARIABLES:
        variables.watch(value)
        if variables.may_change:
            raise ValueError("an earlier release saved it, without what is kept on classes and in globals")
    if is_of_other_code and hasattr(value, "__dict__") and vars(make()).keys() - vars(value).keys():
        raise ValueError("it lacks attributes that the changed code gives it")
    variables.assignments(snapshot)
    return value, snapshot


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
