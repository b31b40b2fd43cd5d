"""One plane of a TIFF recording as streams, whose indexes have only that plane's pages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from videoarray._decoding.stream import Stream
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.index import Index, Ints
from videoarray._model.options import AS_TIME, Options, Plane
from videoarray._pixels.images import layout_of
from videoarray._scanning import tiff_times
from videoarray._scanning.images import index_of, open_series
from videoarray._scanning.tiff_times import Timing
from videoarray._tiff.labels import UNDESCRIBED, Labels
from videoarray._tiff.planes import Part, choose
from videoarray._tiff.stack import Stack


class StackFile(NamedTuple):
    """A TIFF with the index of all its pages, and their labels within its recording."""

    stream: Stream
    stack: Stack
    part: Part


def of_stacks(name: str, files: Sequence[StackFile], plane: Plane | None) -> list[Stream]:
    """A stream for each file that has pages of the plane."""
    choice = choose(name, [file.part for file in files], plane)
    chosen = [own for own in zip(files, choice.labels, choice.rows, strict=True) if len(own[2])]
    timings = [tiff_times.timing_of(file.part.recording, labels, rows) for file, labels, rows in chosen]
    if AS_TIME not in (plane or {}).values():  # or else each file counts its moments anew
        _check_apart([file.stream.source.place for file, _, _ in chosen], timings)
    return [
        Stream(file.stream.source, _index_of(file, rows, timing, choice.plane), file_index=file.stream.index)
        for (file, _, rows), timing in zip(chosen, tiff_times.joined(timings), strict=True)
    ]


def of_images(name: str, places: Sequence[Place], labels: Labels, options: Options) -> Stream | None:
    """The plane's files as one stream, in the order given. None if they are not single images after all."""
    choice = choose(name, [Part(labels, 0)], options.plane)
    rows = np.sort(choice.rows[0])
    series = open_series([places[row] for row in rows.tolist()], options)
    if series is None:
        return None
    header, timing = series.index.header, tiff_times.timing_of(0, choice.labels[0], rows)
    facts = {
        "container": header.container,
        "codec": header.codec,
        "decoder_settings": header.decoder_settings,
    }
    index = _timed_index(*layout_of(header), series.index, np.arange(len(rows)), timing, choice.plane, facts)
    return Stream(series.source, index)


def left_out(file: StackFile) -> list[str]:
    """A sentence if the file has pages that belong to no plane."""
    count = int((file.part.labels.axes["T"] == UNDESCRIBED).sum())
    place = file.stream.source.place
    return (
        [f"Left out {count} of the pages of {place}, which its metadata does not describe."] if count else []
    )


def _check_apart(places: Sequence[Place], timings: Sequence[Timing]) -> None:
    """Raise if two files of one recording have frames of the same stretch of time."""
    stretches = {
        place: (timing.recording, timing.moments[0], timing.moments[-1])
        for place, timing in zip(places, timings, strict=True)
    }
    for (early, (recording, _, end)), (late, (other, start, _)) in pairwise(
        sorted(stretches.items(), key=lambda item: item[1])
    ):
        if recording == other and start <= end:
            raise VideoError(
                f"{early} and {late} have frames of the same stretch of time, as copies do. Move one away."
            )


def _index_of(file: StackFile, rows: Ints, timing: Timing, plane: dict[str, int]) -> Index:
    whole, header = file.stream.index, file.stream.index.header
    first, *others = dict.fromkeys(file.stack.layout_numbers[rows].tolist())
    shape, dtype = file.stack.layouts[first]
    if others:
        other_shape, other_dtype = file.stack.layouts[others[0]]
        raise VideoError(
            f"{file.stream.source.place}: it has a page of {other_shape} {other_dtype}, but its first is "
            f"{shape} {dtype}. Read it with tifffile, and save the pages that are alike as a stack of their "
            "own."
        )
    is_interleaved = bool((np.diff(rows) != 1).any())
    facts = {
        "container": header.container,
        "codec": header.codec,
        "method": header.method,
        "decoder_settings": header.decoder_settings | {"is_interleaved": is_interleaved},
        "frames_from_header": header.frames_from_header if len(rows) == len(whole) else 0,
        "cut_short": header.cut_short or file.part.labels.is_cut_short,
    }
    return _timed_index(shape, np.dtype(dtype), whole, rows, timing, plane, facts)


def _timed_index(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    whole: Index,
    rows: Ints,
    timing: Timing,
    plane: dict[str, int],
    facts: dict[str, Any],
) -> Index:
    tables = whole.packet_positions, whole.packet_sizes, whole.packet_flags, whole.packet_ticks
    index = index_of(shape, dtype, np.stack([table[rows] for table in tables]), **facts)
    header = replace(
        index.header,
        start_seconds=float(timing.times[0]),
        duration_seconds=timing.duration,
        times_repaired=bool(timing.is_made_up or timing.labels.are_times_made_up),
        plane=plane or None,
    )
    return replace(index, header=header, times=timing.times - timing.times[0])
