"""One plane of a TIFF recording as streams, whose indexes have only that plane's pages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from videoarray._decoding.stream import Stream
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.index import Index, Ints
from videoarray._model.options import AS_TIME, Options, Plane
from videoarray._scanning import tiff_times
from videoarray._scanning.images import ImagePackets, index_of_images, open_series
from videoarray._scanning.tiff_times import PlaneTiming
from videoarray._tiff.labels import UNDESCRIBED, Labels
from videoarray._tiff.planes import SegmentLabels, choose_plane
from videoarray._tiff.stack import Stack


class StackFile(NamedTuple):
    """A TIFF with the index of all its pages, and their labels within its recording."""

    stream: Stream
    stack: Stack  # what the file alone says
    labels: Labels  # those of the `stack`, or those that its set gives
    recording: int  # files with the same number count their time points and seconds from one start


def plane_streams(name: str, files: Sequence[StackFile], plane: Plane | None) -> list[Stream]:
    """A stream for each file that has pages of the plane. Each lasts until the next begins."""
    pages = choose_plane(name, [SegmentLabels(file.labels, file.recording) for file in files], plane)
    files_with_pages = []
    rows_of_files = []
    timings = []
    for file, labels, rows in zip(files, pages.labels, pages.rows, strict=True):
        if len(rows):
            files_with_pages.append(file)
            rows_of_files.append(rows)
            timings.append(tiff_times.timing_of(file.recording, labels, rows))
    if AS_TIME not in (plane or {}).values():  # or else each file counts its time points anew
        _check_no_overlap([file.stream.source.place for file in files_with_pages], timings)

    streams = []
    for file, rows, timing in zip(
        files_with_pages, rows_of_files, tiff_times.join_timings(timings), strict=True
    ):
        index = _with_timing(_index_of_rows(file, rows), timing, pages.plane)
        streams.append(Stream(file.stream.source, index, file_index=file.stream.index))
    return streams


def plane_of_images(name: str, places: Sequence[Place], labels: Labels, options: Options) -> Stream | None:
    """Of files that have a page each, those of the plane as one stream, in the order given.

    `labels` has a row for each file. None if the files are not single images after all.
    """
    pages = choose_plane(name, [SegmentLabels(labels, recording=0)], options.plane)
    (merged_labels,) = pages.labels
    (rows_by_time,) = pages.rows
    rows = np.sort(rows_by_time)
    series = open_series([places[row] for row in rows.tolist()], options)
    if series is None:
        return None
    timing = tiff_times.timing_of(0, merged_labels, rows)
    return Stream(series.source, _with_timing(series.index, timing, pages.plane))


def left_out(file: StackFile) -> list[str]:
    """A sentence for the user if the file has pages that belong to no plane, and otherwise none."""
    page_count = int((file.labels.axes["T"] == UNDESCRIBED).sum())
    if not page_count:
        return []
    place = file.stream.source.place
    return [f"Left out {page_count} of the pages of {place}, which its metadata does not describe."]


def _check_no_overlap(places: Sequence[Place], timings: Sequence[PlaneTiming]) -> None:
    """Raise if two files of one recording cover some of the same time points."""
    timing_of = dict(zip(places, timings, strict=True))

    def order_in_time(place: Place) -> tuple[int, int, int]:
        timing = timing_of[place]
        return timing.recording, timing.time_points[0], timing.time_points[-1]

    for early_place, late_place in pairwise(sorted(timing_of, key=order_in_time)):
        early = timing_of[early_place]
        late = timing_of[late_place]
        if early.recording == late.recording and late.time_points[0] <= early.time_points[-1]:
            raise VideoError(
                f"{early_place} and {late_place} have frames of the same stretch of time, as copies do. "
                "Move one away."
            )


def _index_of_rows(file: StackFile, rows: Ints) -> Index:
    """An index of only these pages of the file, still without their times. Raises unless they are alike."""
    whole = file.stream.index
    header = whole.header
    first_layout, *other_layouts = dict.fromkeys(file.stack.layout_numbers[rows].tolist())
    shape, dtype = file.stack.layouts[first_layout]
    if other_layouts:
        other_shape, other_dtype = file.stack.layouts[other_layouts[0]]
        raise VideoError(
            f"{file.stream.source.place}: it has a page of {other_shape} {other_dtype}, but its first is "
            f"{shape} {dtype}. Read it with tifffile, and save the pages that are alike as a stack of their "
            "own."
        )
    packets = ImagePackets(
        whole.packet_positions[rows],
        whole.packet_sizes[rows],
        whole.packet_flags[rows],
        whole.packet_ticks[rows],
    )
    is_interleaved = bool((np.diff(rows) != 1).any())
    return index_of_images(
        shape,
        np.dtype(dtype),
        packets,
        container=header.container,
        codec=header.codec,
        method=header.method,
        decoder_settings=header.decoder_settings | {"is_interleaved": is_interleaved},
        frames_from_header=header.frames_from_header if len(rows) == len(whole) else 0,
        cut_short=header.cut_short or file.labels.is_cut_short,
    )


def _with_timing(index: Index, timing: PlaneTiming, plane: dict[str, int]) -> Index:
    """The index with the plane's times in place of its made-up ones, and with a note of which plane it is."""
    header = replace(
        index.header,
        start_seconds=float(timing.times[0]),
        duration_seconds=timing.duration,
        times_repaired=bool(timing.is_made_up or timing.labels.are_times_made_up),
        plane=plane or None,
    )
    return replace(index, header=header, times=timing.times - timing.times[0])
