"""What ``errors=`` does about damaged frames."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from itertools import chain

from videoarray._io.place import Place
from videoarray._model.errors import DecodeError, DecodeWarning
from videoarray._model.wording import frame_ranges
from videoarray._planning.selecting import Numbers, as_array
from videoarray._reading.frame_reader import Reader
from videoarray._runtime.limits import current_worker
from videoarray._runtime.log import warn_at_caller

Damage = dict[int, tuple[int, range]]  # by frame: its status, and the damaged stretch that it is in
MOST_MESSAGES = 20
_gathering: ContextVar[tuple[str, Damage]] = ContextVar("gathering")


def apply(reader: Reader, damage: Damage, wanted: Numbers) -> None:
    """Raise or warn for the damage that a read of `wanted` met."""
    check(reader, damage, wanted)
    token, gathering = _gathering.get(("", damage))
    if token == reader.token:
        return gathering.update(damage)
    by_file = defaultdict(set)
    for frame, (_, stretch) in damage.items():
        by_file[reader.locate(frame)[0]].add(stretch)
    for place, stretches in by_file.items():
        _warn_of_damage(place, stretches)


@contextlib.contextmanager
def gathered(token: str, damage: Damage) -> Iterator[None]:
    """In this thread, add the damage of one video to `damage` in place of warning of it."""
    before = _gathering.set((token, damage))
    try:
        yield
    finally:
        _gathering.reset(before)


def check(reader: Reader, damage: Damage, wanted: Numbers) -> None:
    """Raise for the first damage, if that is the policy."""
    if damage and reader.errors == "raise":
        place = reader.locate(min(damage))[0]
        stretch = damage[min(damage)][1]
        numbers = as_array(wanted)
        frames = numbers[(numbers >= stretch.start) & (numbers < stretch.stop)].tolist()
        remedy = "Pass errors='warn' to read on; check() lists all damage."
        raise DecodeError(f"{place}: damage in {frame_ranges(frames)}. {remedy}", place.name, frames)


def _warn_of_damage(place: Place, stretches: Iterable[range]) -> None:
    """The message names whole stretches, so that Python shows it once however the frames are read."""
    message = f"{place}: damage in {frame_ranges(chain(*stretches))}; pixels there are concealed or zero."
    said = _said(place.name)
    if message not in said and len(said) >= MOST_MESSAGES:
        message = f"{place}: damage in yet more frames; check() lists them all."
    said.add(message)
    warn(message)


def warn(message: str) -> None:
    """Warn at the user's own line, and from a worker on the client as well."""
    if current_worker():
        from distributed import warn as warn_client

        warn_client(message, DecodeWarning)
        return
    warn_at_caller(message, DecodeWarning)


@lru_cache(maxsize=256)
def _said(name: str) -> set[str]:
    return set()
