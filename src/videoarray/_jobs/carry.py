"""The object that `func` carries from batch to batch, and its saved state.

A state has the object, and the variables that the job has changed outside it. Where the object is not
needed or cannot be saved, a state has only those variables, as they were at the start of a video.

Note [Signed states]
    A state is a pickle, loading a pickle runs code, and a store may come from anyone. So each state is signed
    with a key that never leaves the user's cache folder, and is loaded only if its signature holds. Workers
    get a key that is derived from it and from the job's parameters.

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
from videoarray._model.entries import VideoEntry
from videoarray._model.identity import digest_of
from videoarray._model.pieces import Piece
from videoarray._model.wording import error_text, printable
from videoarray._runtime.limits import current_worker
from videoarray._stores import user_cache
from videoarray._stores.result_records import JobParameters
from videoarray._stores.results import ResultStore

SIGNATURE_BYTES = 32
CODE_BYTES = 16  # of the hash of the job's code, with which a state's data begins
# The bits of a state's last byte.
HOLDS_CODE = 1  # a function is pickled in it by value
HAS_VARIABLES = 2  # a second pickle holds the variables, which version 0.3.0 did not save
MOST_BYTES = 2**31 - 2**20  # of one chunk that Blosc compresses
SMALL_BYTES = 2**16  # a variable of no more is copied at the start of each video, in case it changes
IMMUTABLE = (type(None), int, float, complex, str, bytes, frozenset)


class State(NamedTuple):
    """A carry as it was before the row `stop`, whose signature has been checked."""

    stop: int
    data: bytes
    piece: str = ""  # that holds it in the store
    is_inherited: bool = False  # from the last finished video, by whichever comes next


class LoadedState(NamedTuple):
    """What a state holds, unpickled."""

    value: Any  # the carry's object, or None if only the variables were saved
    snapshot: Snapshot  # the variables


@dataclass(frozen=True)
class Signer:
    """Signs the states of one job, and finds them again: see Note [Signed states]."""

    key: bytes = field(repr=False)
    code: bytes  # a hash of the job's code

    @classmethod
    def of(cls, parameters: JobParameters, code_hashes: Mapping[str, str]) -> "Signer | None":
        """The signer for a job, or None, with a warning, if the user's key cannot be read or created."""
        try:
            secret = user_cache.secret()
        except OSError as error:
            say(
                f"carry is not saved, since its key cannot be kept ({error}). A resume will replay the video."
            )
            return None
        key = hmac.digest(secret, json.dumps(parameters.to_json(), sort_keys=True).encode(), "sha256")
        return cls(key, digest_of(sorted(code_hashes.items()))[:CODE_BYTES].encode())

    def signed(self, video: VideoEntry, state: State) -> bytes:
        """The bytes to store: a signature of the video, the row and the data, and then the data."""
        return self._signature(video.id, state.stop, state.data) + state.data

    def latest(
        self, store: ResultStore, pieces: Iterable[Piece], video: VideoEntry, stop: int
    ) -> State | None:
        """The last state of a video that this user saved in these pieces, at or before the row `stop`."""
        with_carry = [piece for piece in pieces if piece.has_saved_carry]
        for piece in sorted(with_carry, key=lambda piece: -piece.contents[-1].stop):
            rows = piece.contents[-1]
            if rows.video.id != video.id or rows.stop > stop:
                continue
            signed = store.pieces.carry(piece)
            signature = signed[:SIGNATURE_BYTES]
            data = signed[SIGNATURE_BYTES:]
            row = rows.stop if rows.carry_row is None else rows.carry_row
            if hmac.compare_digest(signature, self._signature(video.id, row, data)):
                return State(row, data, piece.name)
        return None

    def _signature(self, video_id: str, stop: int, data: bytes) -> bytes:
        return hmac.digest(self.key, digest_of(video_id, stop).encode() + data, "sha256")


class Carry:
    """The object that `func` carries through one video, and what it takes to save that."""

    def __init__(self, value: Any, stop: int, piece: str = "") -> None:
        if isinstance(value, IMMUTABLE):
            raise TypeError(
                f"carry must make an object that func can change, such as a dict, but gave {value!r:.80}"
            )
        self.value = value
        self.stop: int | None = stop  # how many rows it has seen, or None while a batch is under way
        self.piece = piece  # the name of the piece that holds its last saved state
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
        """The state to save with a piece whose rows end at `row`, if any. With `is_last` they end the video.

        If the object cannot be saved, the state has the variables from which a replay of the video can begin.
        """
        variables.watch(self.value)
        has_new_changes = variables.find_changes()
        if is_last:  # the object has done its work, but the next video goes on from these variables
            snapshot = variables.current()
            return self._pickled(row, None, snapshot, signer, variables) if snapshot else None
        state = self._pickled(row, self.value, variables.current(), signer, variables)
        if not state and (has_new_changes or not self._was_saved):
            state = self.first_variables(0, signer, variables)
        if state:
            self._was_saved = True
        return state

    def first_variables(self, stop: int, signer: Signer, variables: Variables) -> State | None:
        """The variables as they were before its first batch, as a state for the row `stop`."""
        snapshot = variables.changed_among(self._first_snapshot)
        return State(stop, _dumps(None, snapshot, signer, variables)) if snapshot else None

    def _pickled(
        self, row: int, value: Any, snapshot: Snapshot, signer: Signer, variables: Variables
    ) -> State | None:
        """A state for `row`. None if the carry is not at that row, or if something cannot be pickled."""
        if self.stop != row:  # it has seen a batch that failed half-way, or whose rows were lost
            return None
        if not self._can_be_pickled:
            return None
        try:
            if variables.unpicklable:
                name = variables.unpicklable[0]
                raise ValueError(f"{name} may be part of its state. If that is a model, make it in setup")
            return State(row, _dumps(value, snapshot, signer, variables))
        except Exception as error:
            self._can_be_pickled = False
            say(f"carry cannot be pickled ({error_text(error)}), so a resume will replay the video.")
            return None


def _dumps(value: Any, snapshot: Snapshot, signer: Signer, variables: Variables) -> bytes:
    """The data of a state: the hash of the code, pickles of the object and the variables, and the flags."""
    file = io.BytesIO()
    file.write(signer.code)
    pickler = Pickler(file, variables.named)
    pickler.dump(value)
    pickler.dump(snapshot)  # by the same pickler, so that an object that both hold stays one
    if file.tell() > MOST_BYTES:
        raise ValueError("it has over 2 GiB")
    flags = HAS_VARIABLES
    if pickler.holds_code:
        flags |= HOLDS_CODE
    file.write(bytes([flags]))
    return file.getvalue()


def loads(state: State, signer: Signer, make: Callable[[], Any], variables: Variables) -> LoadedState:
    """Unpickle a state. It raises whatever keeps today's code from going on with it."""
    file = io.BytesIO(state.data)
    flags = state.data[-1]
    is_of_other_code = file.read(CODE_BYTES) != signer.code
    if is_of_other_code and flags & HOLDS_CODE:
        raise ValueError("it holds functions as they were before the code changed")
    unpickler = Unpickler(file, variables.named)
    value = unpickler.load()
    if flags & HAS_VARIABLES:
        snapshot = unpickler.load()
    else:
        snapshot = {}
        variables.watch(value)
        if variables.may_change:
            raise ValueError("an earlier release saved it, without what is kept on classes and in globals")
    if is_of_other_code and hasattr(value, "__dict__") and vars(make()).keys() - vars(value).keys():
        raise ValueError("it lacks attributes that the changed code gives it")
    variables.assignments(snapshot)  # it raises if one of them cannot be set
    return LoadedState(value, snapshot)


def say_replay(video: VideoEntry | None, reason: str) -> None:
    """Warn that a video is run again from its start. The `reason` goes on from "the saved carry"."""
    name = f"{video.name}: " if video and video.name else ""
    say(f"{name}the saved carry {reason}. The video is replayed from its start; saved rows stay as they are.")


def say(message: str) -> None:
    """Warn the user now, also from a worker."""
    if current_worker():
        from distributed import warn

        warn(printable(message), RuntimeWarning)
    else:
        warnings.warn(printable(message), RuntimeWarning, stacklevel=1)
