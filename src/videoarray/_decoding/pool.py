"""The process's idle decoders, bounded in number, in bytes and in time."""

from collections.abc import Iterable

from videoarray._decoding.stepping import STEP_FRAMES, Stepper
from videoarray._decoding.stream import Stream
from videoarray._runtime.idle_pool import IdlePool
from videoarray._runtime.limits import all_cores, limit

PLACES_IN_A_VIDEO = 3  # so many readers can take turns at different places before one loses its decoder
RETURN_FRAMES = 10  # a request so near after a place that a decoder has left goes on from there
IDLE: IdlePool[Stepper] = IdlePool()


def borrow(stream: Stream, frame: int) -> Stepper:
    """Lend the idle decoder that is best placed for `frame`, or a new one."""
    stepper = IDLE.take(lambda idle: _best_placed(idle, stream, frame)) or Stepper(stream)
    stepper.room_bytes = _free_cache_bytes()
    return stepper


def hand_back(stepper: Stepper) -> None:
    """Make a borrowed decoder idle. One whose read failed or was interrupted must be dropped instead."""
    IDLE.put(stepper, _surplus)


def release(streams: Iterable[Stream]) -> None:
    """Drop the idle decoders of these streams' files."""
    file_tokens = {stream.source.token for stream in streams}
    IDLE.drop(lambda idle: [stepper for stepper in idle if stepper.stream.source.token in file_tokens])


def _free_cache_bytes() -> int:
    """How much of ``videoarray.picture-cache`` a borrowed decoder may use.

    That is what the idle ones leave, but at least an equal part, so that two videos that are viewed side by
    side don't evict each other.
    """
    budget_bytes = limit("picture-cache")
    all_sizes = [stepper.cached_bytes for stepper in IDLE.items()]
    cache_sizes = [size for size in all_sizes if size]
    return max(budget_bytes - sum(cache_sizes), budget_bytes // (len(cache_sizes) + 1))


def _best_placed(idle: list[Stepper], stream: Stream, frame: int) -> Stepper | None:
    """Choose the idle decoder to use for `frame`, or return None if a new one is better."""
    candidates = [stepper for stepper in idle if stepper.stream.token == stream.token]
    return _nearest_without_seeking(candidates, frame) or _cheapest_to_move(candidates, frame)


def _nearest_without_seeking(steppers: list[Stepper], frame: int) -> Stepper | None:
    """The one with the fewest frames to decode up to `frame`. None if all would have to seek.

    But a reader that goes on from the frame before keeps its own, which has the threads that it wants.
    """
    costs = {}
    for stepper in reversed(steppers):
        frames_to_decode = stepper.distance(frame)
        if frames_to_decode is None:
            continue
        if stepper.last_frame == frame - 1:
            return stepper
        costs[stepper] = (frames_to_decode, abs(stepper.last_frame - frame))  # the second breaks ties
    return min(costs, key=costs.__getitem__, default=None)


def _cheapest_to_move(steppers: list[Stepper], frame: int) -> Stepper | None:
    """Choose one of a stream's decoders to seek to `frame`. None if their positions are all worth keeping.

    `steppers` run from the least to the most recently used.
    """
    unreserved = [stepper for stepper in steppers if not stepper.is_reserved]
    for stepper in reversed(unreserved):
        if abs(stepper.last_frame - frame) <= STEP_FRAMES:  # it is probably this caller's
            return stepper
    for stepper in unreserved:
        if stepper.is_between_gops:
            return stepper

    # Where decoders are large or GOPs are short, decoders multiply only for readers that come back to where
    # they were, not for random frames.
    total_bytes = sum(stepper.cursor.decoder_bytes for stepper in steppers)
    are_large = total_bytes > limit("decoder-memory") // PLACES_IN_A_VIDEO
    earlier_frames = [earlier_frame for stepper in steppers for earlier_frame in stepper.jumped_from]
    is_coming_back = any(0 < frame - earlier_frame <= RETURN_FRAMES for earlier_frame in earlier_frames)
    if not is_coming_back:
        for stepper in unreserved:
            if stepper.has_jumped and (are_large or stepper.has_short_gops):
                return stepper
    return unreserved[0] if len(unreserved) >= PLACES_IN_A_VIDEO else None


def _surplus(idle: list[Stepper]) -> list[Stepper]:
    """Choose the idle decoders to drop, so that the rest are within the limits on their number and memory.

    Room goes first to the latest and to reserved ones, and then to others from the most recently used on. The
    latest stays however large its decoder is.
    """
    # Every thread may be in the middle of a split GOP.
    free_count = limit("decoders", max(8, 2 * all_cores()))
    free_decoder_bytes = limit("decoder-memory")
    free_cache_bytes = limit("picture-cache")
    by_rising_priority = sorted(idle, key=lambda stepper: stepper is idle[-1] or stepper.is_reserved)

    surplus = []
    for stepper in reversed(by_rising_priority):
        decoder_bytes = stepper.cursor.decoder_bytes
        cached_bytes = stepper.cached_bytes
        decoder_fits = decoder_bytes <= free_decoder_bytes or stepper is idle[-1]
        if free_count and decoder_fits and cached_bytes <= free_cache_bytes:
            free_count -= 1
            free_decoder_bytes -= decoder_bytes
            free_cache_bytes -= cached_bytes
        else:
            surplus.append(stepper)
    return surplus
