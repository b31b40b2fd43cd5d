"""What ``recover=True`` leaves out or mends in a recording that ended badly. Only its end is ever dropped."""

from collections.abc import Sequence

import numpy as np

from videoarray._decoding.stream import Stream
from videoarray._io import series
from videoarray._model.errors import VideoError
from videoarray._model.index import Floats
from videoarray._model.wording import frame_ranges


def readable(outcomes: Sequence[Stream | VideoError], recover: bool) -> tuple[list[Stream], list[str]]:
    """The segments that could be opened, and a sentence for each that is left out."""
    streams = [outcome for outcome in outcomes if isinstance(outcome, Stream)]
    errors = [outcome for outcome in outcomes if isinstance(outcome, VideoError)]
    if errors and not streams:
        raise errors[0]
    if errors and streams != list(outcomes[: len(streams)]):
        raise VideoError(
            f"{errors[0]} Readable segments follow it, so recover=True cannot leave it out: their frames "
            "would shift. Open the segments before it and after it apart."
        )
    if errors and not recover:
        raise VideoError(f"{errors[0]} It is at the end of the recording: pass recover=True to leave it out.")
    return streams, [f"Left out an unreadable segment at the end: {error}" for error in errors]


def matched(
    given: Floats, streams: Sequence[Stream], name: str, recover: bool
) -> tuple[Floats, list[str], bool]:
    """One time for each frame that is kept, a sentence for each change, and whether times were made up."""
    times = given[np.isfinite(given)]
    length = sum(len(stream.index) for stream in streams)
    notes = []
    if len(given) != length or len(times) != length:
        problem = f"{name}: there are {len(times)} timestamps for {length} frames"
        if hole := _hole(streams, len(times) - length):
            raise ValueError(
                f"{problem}, and {hole}, so recover=True cannot tell which belong together. Pass the "
                "timestamps of just the frames that are there."
            )
        if not recover or not len(times):
            raise ValueError(
                f"{problem}. If the recording ended badly, pass recover=True to leave out the surplus at the "
                f"end."
            )
        if len(times) < length:
            notes.append(
                f"Left out {frame_ranges(range(len(times), length))} at the end, for lack of timestamps."
            )
        else:
            notes.append(
                f"Left out the last {len(given) - length} of {len(given)} timestamps, for lack of frames."
            )
    spread = _spread(times)[:length]
    if len(moved := np.flatnonzero(spread != times[:length])):
        notes.append(f"The timestamps of {frame_ranges(moved)} repeated the one before, and were spread.")
    return spread, notes, bool(len(moved))


def _hole(streams: Sequence[Stream], surplus: int) -> str | None:
    """A sign that frames were lost before the last segment, where `surplus` timestamps have no frame."""
    *inner, _ = streams
    lengths = [len(stream.index) for stream in streams]
    is_full_length_known = lengths.count(full := max(lengths)) > 1
    for stream, length in zip(inner, lengths, strict=False):
        if stream.index.header.cut_short:
            return f"{stream.source.place} is cut short"
        if is_full_length_known and 0 < full - length <= surplus:
            return f"{stream.source.place} has {length} frames where others have {full}"
    names = [str(stream.source.place) for stream in streams]
    if inner and surplus >= min(lengths[:-1]) and (last := series.missing_after(names)):
        return f"a file seems to be missing after {last}"
    return None


def _spread(times: Floats) -> Floats:
    """Equal times become even steps up to the next, but no longer than the usual step."""
    values, firsts, counts = np.unique(times, return_index=True, return_counts=True)
    if len(values) == len(times):
        return times
    if len(values) == 1:
        raise ValueError("all timestamps are equal, so there is no rate to spread them by")
    steps = np.diff(values, append=np.inf) / counts
    steps = np.minimum(steps, np.median(steps[:-1]))
    spread: Floats = times + (np.arange(len(times)) - np.repeat(firsts, counts)) * np.repeat(steps, counts)
    return spread
