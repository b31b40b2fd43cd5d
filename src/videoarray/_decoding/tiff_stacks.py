"""The pictures of a TIFF stack. Plain values are read from their position, and others by tifffile."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import TiffReader
from videoarray._decoding.tiff_pages import Unreadable, palette_of, values_of
from videoarray._io.source import REQUESTS, Source
from videoarray._model.index import INCOMPLETE
from videoarray._pixels.convert import Array
from videoarray._pixels.images import Image, layout_of
from videoarray._runtime.idle_pool import IdlePool
from videoarray._runtime.look_ahead import map_in_order

READ_AHEAD_BYTES = 2**23
MOST_IDLE_TIFFS = 16
IDLE_TIFFS: IdlePool[TiffReader] = IdlePool()


def pages(stream: Stream, frames: Sequence[int], threads: int) -> Iterator[Image | None]:
    """The picture of each of these rising frames, or None where it is damaged."""
    index, source = stream.index, stream.source
    shape, dtype = layout_of(index.header)
    is_dense = len(frames) > 1 and frames[-1] - frames[0] < 2 * len(frames) and not stream.is_interleaved
    end = index.packet_positions.item(frames[-1]) + index.packet_sizes.item(frames[-1]) if is_dense else 0
    palette = None
    if index.header.decoder_settings.get("has_palette"):
        with _borrowed(source) as tiff:
            palette = palette_of(tiff.first)

    def picture(frame: int) -> Image | None:
        start, size = index.packet_positions.item(frame), index.packet_sizes.item(frame)
        directory, reach = index.packet_ticks.item(frame), min(end, start + READ_AHEAD_BYTES)
        if index.packet_flags.item(frame) & INCOMPLETE:
            return None
        if not directory:
            return Image(shape, dtype, partial(_plain_page, stream, start, reach, shape, dtype), palette)
        if not source.place.local:  # in one request, and not one for each strip
            source.read(start, start + min(size, READ_AHEAD_BYTES), reach)
        return _coded_page(source, directory, start, len(shape) == 2, threads)

    def fetched(frame: int) -> Image | None:
        image = picture(frame)
        return image and Image.of(image.read(None), image.palette)

    if source.place.local or not stream.is_interleaved:
        return map(picture, frames)
    page_bytes = max(1, index.packet_sizes.item(frames[0]))  # each page takes a request of its own
    return map_in_order(fetched, frames, min(len(frames), REQUESTS, 1 + READ_AHEAD_BYTES // page_bytes))


@contextlib.contextmanager
def _borrowed(source: Source) -> Iterator[TiffReader]:
    tiff = IDLE_TIFFS.take(lambda idle: next((one for one in idle if one.source == source), None))
    tiff = tiff or TiffReader(source, source.place)
    with tiff.guarded():
        yield tiff
    IDLE_TIFFS.put(tiff, lambda idle: idle[:-MOST_IDLE_TIFFS])


def _coded_page(source: Source, directory: int, start: int, is_gray: bool, threads: int) -> Image | None:
    """A gray frame of a page with several planes is the plane whose first strip lies at `start`."""
    try:
        with _borrowed(source) as tiff:
            page, sample = tiff.page_at(directory), None
            if is_gray and page.shaped[0] > 1:
                sample = page.dataoffsets.index(start) * page.shaped[0] // len(page.dataoffsets)
            return Image.of(values_of(page, source.place, threads, sample), palette_of(page))
    except Unreadable:
        return None


def _plain_page(
    stream: Stream, start: int, reach: int, shape: tuple[int, ...], dtype: np.dtype[Any], out: Array | None
) -> Array:
    settings = stream.index.header.decoder_settings
    if settings["planar"]:
        out = np.empty((shape[2], *shape[:2]), dtype)
    out = np.empty(shape, dtype) if out is None else out
    stream.source.read_into(start, out.reshape(-1).view(np.uint8).data, reach)
    if not dtype.newbyteorder(settings["byteorder"]).isnative:
        np.copyto(flat := out.reshape(-1), flat.view(dtype.newbyteorder()))
    return np.moveaxis(out, 0, -1) if settings["planar"] else out
