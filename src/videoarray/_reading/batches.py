"""Read frames in batches. Every way of reading comes through here."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding import alpha, pool
from videoarray._decoding.stream import NeedsEarlierPackets, Stream
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.index import Ints
from videoarray._model.status import GOOD
from videoarray._planning.runs import split
from videoarray._planning.selecting import Crop, Frames, shifted
from videoarray._reading import evidence
from videoarray._reading.frame_reader import Reader
from videoarray._reading.policy import Damage
from videoarray._runtime.limits import limit
from videoarray._runtime.look_ahead import LookAhead
from videoarray._runtime.threads import busy, check_wanted, share
from videoarray._scanning.scan import scan

Rows = Callable[[Frames], Any]  # gives, for a batch's frames, an array or a list of arrays to fill
RUNS_A_WORKER = 8  # so that all finish at about the same time
HELD_RUN_BYTES, MOST_HELD_RUN_FRAMES = 2**24, 256  # of a run whose frames must wait for their turn
LEAST_ROOM_FRAMES = 32
MOST_WORKERS = 16  # of an iterator: more would only queue for the GIL


class Batch(NamedTuple):
    """Some frames and their pixels. The caller applies the error policy to `damage`."""

    frames: Frames
    pixels: Any
    damage: Damage


class _Frame(NamedTuple):
    """A decoded picture or cached pixels, by the video's numbers."""

    number: int
    pixels: Any
    status: int = GOOD
    stretch: range = range(0)


def own_arrays(frames: Frames) -> list[None]:
    """`Rows` by which each frame gets an array of its own."""
    return [None] * len(frames)


def batches(
    reader: Reader,
    frames: Frames,
    size: int,
    threads: int,
    rows: Rows | None = own_arrays,
    crop: Crop = (),
    *,
    stepping: bool = False,
) -> Iterator[Batch]:
    """Rising, distinct `frames`, by one decoder. Without `rows` they are only decoded, and perhaps cached."""
    found = (
        frame
        for segment, own in reader.by_segment(frames)
        for frame in _frames(reader, segment, own, threads, stepping)
    )
    for start in range(0, len(frames), size):
        numbers = frames[start : start + size]
        batch = Batch(numbers, rows and rows(numbers), {})
        with busy():
            for row, frame in enumerate(islice(found, size + (start + size >= len(frames)))):  # to its end
                if frame.status != GOOD:
                    batch.damage[frame.number] = frame.status, frame.stretch
                if rows:
                    _place(reader, frame, threads, crop, batch.pixels, row)
                check_wanted()
        yield batch
        del batch  # so that its memory can serve the next


def side_by_side(
    reader: Reader,
    frames: Frames,
    size: int,
    rows: Rows | None = own_arrays,
    crop: Crop = (),
    *,
    threads: int = 0,
    room: int | None = None,
) -> Iterator[Batch]:
    """As `batches`, with GOPs on all cores. At most `room` frames wait for their turn, if it is given."""
    workers = share(len(frames), threads)[0]
    target = len(frames) // (RUNS_A_WORKER * workers)
    if room is not None:
        target = min(target, MOST_HELD_RUN_FRAMES, HELD_RUN_BYTES // reader.frame_bytes)
    edges = split(frames, reader.safe_keyframes, target).tolist() if workers > 1 else [0, len(frames)]
    workers, own_threads, room = _shares(reader, np.diff(edges), threads, room)
    runs = [frames[start:stop] for start, stop in pairwise(edges)] if workers > 1 else [frames]
    return _in_turn(
        (batches(reader, run, size, own_threads, rows, crop) for run in runs),
        workers,
        own_threads,
        room and room // size,
    )


def each_run(reader: Reader, runs: Sequence[Frames], size: int, rows: Rows, room: int) -> Iterator[Batch]:
    """As `side_by_side`, for runs in any order."""
    workers, threads, held = _shares(reader, np.array([len(run) for run in runs]), 0, room)
    return _in_turn(
        (batches(reader, run, size, threads, rows) for run in runs), workers, threads, held and held // size
    )


def for_a_lone_pass(reader: Reader, threads: int) -> int:
    """The threads for a long pass by one decoder: four a core, if they wait for each other's pictures."""
    return 4 * threads if reader.overlaps_pictures and threads > 1 and not limit("threads") else threads


def _shares(reader: Reader, lengths: Ints, threads: int, room: int | None) -> tuple[int, int, int | None]:
    """How many runs of these lengths to decode at once, the threads for each, and the room that they need."""
    runs = len(lengths)
    if room is not None:
        lengths = np.sort(lengths)
        usual = int(lengths[lengths.cumsum().searchsorted(lengths.sum() / 2)])  # the run of the median frame
        # Where a decoder cannot use threads, a part of one more run is better than an idle core.
        in_part = room > 0 and not reader.overlaps_pictures
        runs = min(runs, MOST_WORKERS, 1 + room // usual + in_part)
        room = min(room, (min(runs, share(runs, threads)[0]) + 1) * max(usual, LEAST_ROOM_FRAMES))
    workers, threads = share(runs, threads)
    return workers, for_a_lone_pass(reader, threads) if workers == 1 and room is not None else threads, room


def _in_turn(
    streams: Iterable[Iterator[Batch]], workers: int, threads: int, room: int | None
) -> Iterator[Batch]:
    """`room` is in batches. Without it, the batches are in place already and none has to wait."""
    if workers > 1:
        return iter(LookAhead(streams, workers, sys.maxsize if room is None else room, eager=room is None))
    if threads > 1 and room:  # one thread decodes while the caller works
        return iter(LookAhead([chain.from_iterable(streams)], 1, 0))
    return chain.from_iterable(streams)


def _frames(reader: Reader, segment: int, frames: Frames, threads: int, stepping: bool) -> Iterator[_Frame]:
    """From the frame cache, or from a miss on by decoding, storing the good ones."""
    stream, start, cache = reader.streams[segment], reader.starts[segment], reader.cache
    stream.source.check_unchanged()
    if not cache:
        yield from _decoded(reader, stream, start, frames, threads, stepping)
        return
    by_gop, writable = cache.version > 1 and evidence.is_needed(stream), True
    decoding: Iterator[_Frame] | None = None  # it goes on from GOP to GOP, so that its requests are long
    at = 0
    while at < len(frames):
        stop = bisect_right(frames, start + stream.stop_frame(frames[at] - start) - 1, at)
        is_own = not by_gop or evidence.may_cache(cache, stream, start, frames[at:])
        while at < stop and is_own and (cached := cache.get(frames[at : stop if by_gop else None])):
            yield from map(_Frame, map(int, frames[at : at + len(cached)]), cached)
            at, decoding = at + len(cached), None
        if at < stop:
            decoding = decoding or _decoded(reader, stream, start, frames[at:], threads, stepping)
            for frame in islice(decoding, stop - at + (stop == len(frames))):  # to its end
                if is_own and writable and frame.status == GOOD:
                    frame = frame._replace(pixels=_converted(reader, frame, threads))
                    writable = cache.put(frame.number, frame.pixels)
                yield frame
            at = stop


def _decoded(
    reader: Reader, stream: Stream, start: int, frames: Frames, threads: int, stepping: bool
) -> Iterator[_Frame]:
    own, done = shifted(frames, -start), 0
    wanted: Sequence[int] = own if isinstance(own, range) else own.tolist()
    try:
        with pool.borrowed(stream, wanted[0]) as stepper:
            for picture in stepper.pictures(wanted, threads, stepping=stepping):
                done += 1
                stretch = range(picture.damage.start + start, picture.damage.stop + start)
                yield _Frame(picture.frame + start, picture.pixels, picture.status, stretch)
    except NeedsEarlierPackets:
        whole = _whole(stream.source, reader.stream_number, reader.pixels.format)
        yield from _decoded(reader, whole, start - stream.first_frame, frames[done:], threads, stepping)


@lru_cache(maxsize=2)
def _whole(source: Source, stream_number: int | None, format: str | None) -> Stream:
    """The last resort of a worker whose part of the index has only keyframes that prove unsafe."""
    return Stream(source, alpha.index_for(scan(source, stream_number), format))


def _converted(reader: Reader, frame: _Frame, threads: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """The frame's pixels: `out` if they could be made there, else perhaps a read-only view."""
    if frame.pixels is None:
        return np.broadcast_to(np.zeros((), reader.dtype), reader.frame_shape)
    if isinstance(frame.pixels, np.ndarray):
        return frame.pixels
    try:
        return reader.converters[reader.segment_of(frame.number)](frame.pixels, out, threads)
    except VideoError as error:
        raise VideoError(f"{reader.locate(frame.number)[0]}: {error}") from None


def _place(reader: Reader, frame: _Frame, threads: int, crop: Crop, rows: Any, row: int) -> None:
    """Put a frame's pixels in their row. One that is None becomes an array that the user may keep."""
    out = rows[row]
    whole = _converted(reader, frame, threads, None if crop else out)
    if out is None:
        is_own = whole.flags.writeable and whole.flags.c_contiguous and whole.dtype == reader.dtype
        rows[row] = whole if is_own else np.array(whole, reader.dtype, order="C")
    elif whole is not out:
        out[...] = whole[crop]
