"""Build the index of a TIFF, in which a page is a packet and a keyframe.

A page of plain values is read straight from its position. Any other is decoded by tifffile, for which
`Index.packet_ticks` holds the offset of its directory.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import TiffReader, Unreadable, compression_of, end_of, is_truncated
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.index import INCOMPLETE, Index
from videoarray._runtime.progress import scan_bar
from videoarray._scanning.images import check_stream, index_of
from videoarray._scanning.opening import check_limits
from videoarray._scanning.tiff_metadata import Metadata, metadata_of, of_tifffile, time_of
from videoarray._scanning.timing import frame_times

AXES = {"T": "time", "Z": "depth", "C": "channel", "S": "sample", "P": "position", "R": "position"}
# The kinds of TIFF whose pages only tifffile's series can put in order and count.
ARRANGED = ("ome", "stk", "lsm", "mmstack", "ndtiff", "fluoview", "nih")


class _Page(NamedTuple):
    """One page as a packet, and its own time if it has one."""

    position: int = 0
    size: int = 0
    flags: int = INCOMPLETE
    directory: int = 0
    time: float = math.nan


def scan_tiff(source: Source, stream: int | None) -> Index:
    check_stream(source.place, stream)
    tiff, listed_pages = TiffReader(source, source.place), []
    with tiff.guarded():
        first, said = tiff.first, metadata_of(tiff.file)
        shape, dtype = tiff.layout(first)
        if len(tiff.file.pages) > 1 or said.page_count > 1:
            _check_axes(source, said.sizes)
        check_limits(source, frames=max(said.page_count, len(tiff.file.pages)))
        pages = _following_the_first(tiff, source, said) or (listed_pages := _pages(tiff, source))
        is_broken = _ends_in_a_broken_link(tiff)
    # Pages beyond the end of the file were never written, or cut off.
    fitting = [at for at, page in enumerate(pages) if not page.flags]
    if not fitting:
        raise Unreadable(f"{source.place}: this TIFF is cut short, and has no whole page.")
    claimed, pages = max(len(pages), said.page_count), pages[: fitting[-1] + 1]
    listed = [np.array([page.time for page in pages]), np.array(said.times[: len(pages)])]
    stamps = next((own for own in listed if len(own) == len(pages) > 1 and np.isfinite(own).sum() > 1), None)
    timed = None if stamps is None else frame_times([stamps * 1e9], Fraction(1, 10**9), 0)
    times = None if timed is None else timed.times + timed.start_seconds
    is_repaired = timed.repaired if timed else said.is_guess or not 0 < said.step < math.inf
    return index_of(
        shape,
        dtype,
        np.array([page[:4] for page in pages], np.int64).T.copy(),
        times,
        said.step,
        container="tiff",
        method="packets" if listed_pages else "header",
        codec=compression_of(first),
        decoder_settings={
            "byteorder": tiff.file.byteorder,
            "planar": first.shaped[0] > 1,
            "axis": said.other_axis,
        },
        frames_from_header=claimed,
        cut_short=claimed > len(pages) or (is_broken and said.page_count < len(pages)),
        times_repaired=is_repaired,
    )


def check_joinable(streams: Sequence[Stream]) -> None:
    """Raise if the files of a recording are each a volume, or a set of channels."""
    for stream in streams if len(streams) > 1 else ():
        if (header := stream.index.header).is_of_images and (axis := header.decoder_settings.get("axis")):
            _check_axes(stream.source, [("T", len(streams)), (axis, len(stream.index))])


def _check_axes(source: Source, sizes: Iterable[tuple[str, int]]) -> None:
    if len(long := [(axis, size) for axis, size in sizes if size > 1]) > 1:
        named = " and ".join(f"{axis} ({AXES.get(axis, 'unnamed')}, {size})" for axis, size in long)
        raise VideoError(
            f"{source.place}: besides Y and X there are the axes {named}, but a video has one. Read it "
            "with tifffile, and save each plane or channel as a stack of its own."
        )


def _following_the_first(tiff: TiffReader, source: Source, said: Metadata) -> list[_Page]:
    """ImageJ and tifffile put all pixels behind the first directory, and the others at the end or nowhere."""
    pages, first = tiff.file.pages, tiff.first
    if (
        said.page_count < 2
        or not first.is_final
        or len(pages) > (1 if is_truncated(first) else said.page_count)
    ):
        return []
    if len(pages) > 1 and pages[1].offset < first.dataoffsets[0] + said.page_count * first.nbytes:
        return []
    return list(_in_a_row(source, first, first.dataoffsets[0], said.page_count))


def _pages(tiff: TiffReader, source: Source) -> list[_Page]:
    file = tiff.file
    with scan_bar(f"Indexing {source.place}", len(file.pages), "pages") as bar:
        is_arranged = any(getattr(file, f"is_{kind}") for kind in ARRANGED)
        if is_arranged and file.series[0].kind not in ("generic", "uniform"):
            found = _of_series(tiff, source)
        else:
            found = _listed(tiff, source)
        pages = []
        for page in found:
            pages.append(page)
            bar.update()
    return pages


def _listed(tiff: TiffReader, source: Source) -> Iterator[_Page]:
    """The pages in the order of their directories. One that is cut off can only be the last."""
    pages = tiff.file.pages
    pages.cache = pages.useframes = False
    for number in range(len(pages)):
        try:
            page = pages[number]
        except ValueError:
            if number + 1 < len(pages):
                raise
            return
        if not page.is_frame and page.is_shaped:  # an array that was appended has a description of its own
            _check_axes(source, (said := of_tifffile(page)).sizes)
            if is_truncated(page):
                _check_alike(tiff, source, page)
                yield from _in_a_row(source, page, page.dataoffsets[0], said.page_count)
                continue
        if not page.keyframe.is_reduced:
            yield _page(tiff, source, page)


def _of_series(tiff: TiffReader, source: Source) -> Iterator[_Page]:
    for series in tiff.file.series:
        if (keyframe := series.keyframe).is_reduced:
            continue
        outer = series.ndim - keyframe.ndim
        _check_axes(source, zip(series.axes[:outer], series.shape[:outer], strict=True))
        if series.dataoffset is None:
            yield from (_page(tiff, source, page) if page else _Page() for page in series)
        else:
            _check_alike(tiff, source, keyframe)
            yield from _in_a_row(source, keyframe, series.dataoffset, series.size // keyframe.size)


def _in_a_row(source: Source, page: Any, start: int, count: int) -> Iterator[_Page]:
    for position in range(start, start + count * (size := page.nbytes), size):
        yield _Page(position, size, 0) if position + size <= source.size else _Page()


def _page(tiff: TiffReader, source: Source, page: Any) -> _Page:
    if page.is_virtual:  # ScanImage's, past 2 GB
        return next(_in_a_row(source, page, page.dataoffsets[0], 1))
    page = tiff.page_at(page.offset) if page.is_frame else page  # a frame takes its tags from another page
    _check_alike(tiff, source, page)
    start, end = min(page.dataoffsets), end_of(page)
    if end > source.size:
        return _Page()
    is_raw = page.is_final and page.shaped == tiff.first.shaped and end - start >= page.nbytes
    return _Page(
        start, page.nbytes if is_raw else end - start, 0, 0 if is_raw else page.offset, time_of(page)
    )


def _check_alike(tiff: TiffReader, source: Source, page: Any) -> None:
    first = tiff.first
    if (page.shaped, page.dtype, page.compression) == (first.shaped, first.dtype, first.compression):
        return
    if (own := tiff.layout(page)) != (usual := tiff.layout(first)):
        raise VideoError(
            f"{source.place}: it has a page of {own[0]} {own[1]}, but its first is {usual[0]} {usual[1]}. "
            "Read it with tifffile, and save the pages that are alike as a stack of their own."
        )


def _ends_in_a_broken_link(tiff: TiffReader) -> bool:
    """True if the last directory that can be read names another."""
    handle, size = tiff.file.filehandle, tiff.file.tiff.offsetsize
    if tiff.file.is_scanimage and not tiff.file.is_bigtiff:  # its links overflow
        return False
    handle.seek(tiff.file.pages.next_page_offset)
    return bool(handle.read(size) != bytes(size))
