"""The process's idle decoders, bounded in number, in bytes and in time."""

import contextlib
from collections.abc import Iterator

from videoarray._decoding.stepping import STEP_FRAMES, Stepper
from videoarray._decoding.stream import Stream
from videoarray._runtime.idle_pool import IdlePool
from videoarray._runtime.limits import all_cores, limit

PLACES_IN_A_VIDEO = 3  # so many readers can take turns at different places before one loses its decoder
RETURN_FRAMES = 10  # a request so near after a place that a decoder has left goes on from there
IDLE: IdlePool[Stepper] = IdlePool()


@contextlib.contextmanager
def borrowed(stream: Stream, frame: int) -> Iterator[Stepper]:
    """The decoder that is best placed for `frame`. One that fails or is interrupted is dropped."""
    stepper = IDLE.take(lambda idle: _best(idle, stream, frame)) or Stepper(stream)
    budget = limit("picture-cache")
    taken = [size for other in IDLE.items() if (size := other.cached_bytes)]
    # What is free, or else an equal share, so that two videos side by side don't evict each other.
    stepper.room_bytes = max(budget - sum(taken), budget // (len(taken) + 1))
    yield stepper
    IDLE.put(stepper, _surplus)


def release(streams: list[Stream]) -> None:
    """Drop the idle decoders of these streams' files."""
    files = {stream.source.token for stream in streams}
    IDLE.drop(lambda idle: [stepper for stepper in idle if stepper.stream.source.token in files])


def _best(idle: list[Stepper], stream: Stream, frame: int) -> Stepper | None:
    own = [stepper for stepper in idle if stepper.stream.token == stream.token]
    ahead = [(distance, stepper) for stepper in own if (distance := stepper.distance(frame)) is not None]
    if ahead:
        return min(ahead, key=lambda pair: (pair[0], abs(pair[1].last_frame - frame)))[1]
    free = [stepper for stepper in own if not stepper.awaited]
    near = [stepper for stepper in reversed(free) if abs(stepper.last_frame - frame) <= STEP_FRAMES]
    done = [stepper for stepper in free if stepper.is_between_gops]
    # Large decoders multiply only for readers that come back to where they were, not for random frames.
    is_dear = (
        sum(stepper.cursor.decoder_bytes for stepper in own) > limit("decoder-memory") // PLACES_IN_A_VIDEO
    )
    is_return = any(0 < frame - left <= RETURN_FRAMES for stepper in own for left in stepper.left_at)
    spare = [stepper for stepper in free if is_dear and not is_return and stepper.has_jumped]
    return next(iter(near + done + spare + (free if len(free) >= PLACES_IN_A_VIDEO else [])), None)


def _surplus(idle: list[Stepper]) -> list[Stepper]:
    """Those that no limit has room for. The latest stays whatever its size, and awaited ones come next."""
    room = limit("decoders", max(8, 2 * all_cores()))  # every thread may be in the middle of a split GOP
    memory, cache, surplus = limit("decoder-memory"), limit("picture-cache"), []
    for stepper in sorted(idle, key=lambda stepper: stepper is idle[-1] or stepper.awaited)[::-1]:
        size, cached = stepper.cursor.decoder_bytes, stepper.cached_bytes
        if room and cached <= cache and (size <= memory or stepper is idle[-1]):
            room, memory, cache = room - 1, memory - size, cache - cached
        else:
            surplus.append(stepper)
    return surplus
