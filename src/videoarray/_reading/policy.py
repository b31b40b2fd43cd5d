"""What ``errors=`` does about damaged frames."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from videoarray._io.place import Place
from videoarray._model.errors import DecodeError, DecodeWarning
from videoarray._model.wording import frame_ranges
from videoarray._planning.selecting import Numbers, as_array
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.limits import current_worker
from videoarray._runtime.log import warn_at_caller


class FrameDamage(NamedTuple):
    """What is wrong with one frame."""

    status: int  # concealed or missing
    damaged_range: range  # the consecutive damaged frames that it is one of


Damage = dict[int, FrameDamage]  # by frame number; good frames have no entry
MOST_MESSAGES = 20  # different ones for one file
_gathering: ContextVar[tuple[str, Damage]] = ContextVar("gathering")  # the arguments of `gathered`


def apply(reader: Reader, damage: Damage, wanted: Numbers) -> None:
    """Raise or warn for the damage that a read of `wanted` met. There is one warning for each file."""
    check(reader, damage, wanted)
    gathering_token, gathered_damage = _gathering.get(("", damage))
    if gathering_token == reader.token:
        gathered_damage.update(damage)
        return
    ranges_by_file = defaultdict(set)
    for frame, frame_damage in damage.items():
        place, _ = reader.locate(frame)
        ranges_by_file[place].add(frame_damage.damaged_range)
    for place, damaged_ranges in ranges_by_file.items():
        _warn_of_damage(place, damaged_ranges)


@contextlib.contextmanager
def gathered(token: str, damage: Damage) -> Iterator[None]:
    """In this thread, add the damage of the reader with this `token` to `damage`, and don't warn of it."""
    reset_token = _gathering.set((token, damage))
    try:
        yield
    finally:
        _gathering.reset(reset_token)


def check(reader: Reader, damage: Damage, wanted: Numbers) -> None:
    """With ``errors="raise"``, raise DecodeError for the `wanted` frames in the first damaged range."""
    if not damage or reader.errors != "raise":
        return
    first_damaged = min(damage)
    place, _ = reader.locate(first_damaged)
    damaged_range = damage[first_damaged].damaged_range
    numbers = as_array(wanted)
    frames = numbers[(numbers >= damaged_range.start) & (numbers < damaged_range.stop)].tolist()
    remedy = "Pass errors='warn' to read on; check() lists all damage."
    raise DecodeError(f"{place}: damage in {frame_ranges(frames)}. {remedy}", place.name, frames)


def _warn_of_damage(place: Place, damaged_ranges: Iterable[range]) -> None:
    """Warn of damage in one file. After many different messages about it, all further ones are the same.

    The message names whole ranges, so that Python shows it once however the frames are read.
    """
    damaged_frames = frame_ranges(chain(*damaged_ranges))
    message = f"{place}: damage in {damaged_frames}; pixels there are concealed or zero."
    earlier_messages = _messages_about(place.name)
    if message not in earlier_messages and len(earlier_messages) >= MOST_MESSAGES:
        message = f"{place}: damage in yet more frames; check() lists them all."
    earlier_messages.add(message)
    warn(message)


def warn(message: str) -> None:
    """Warn at the user's own line, and from a worker on the client as well."""
    if current_worker():
        from distributed import warn as warn_client

        warn_client(message, DecodeWarning)
        return
    warn_at_caller(message, DecodeWarning)


@lru_cache(maxsize=256)
def _messages_about(file_name: str) -> set[str]:
    """The set of the warnings given so far about a file. Callers add to it, and the cache keeps it."""
    return set()
