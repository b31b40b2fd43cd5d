"""The pictures of a TIFF stack. Plain values are read from their position, and others by tifffile."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import TiffReader
from videoarray._decoding.tiff_pages import DamagedImage, palette_of, separate_samples_of, values_of
from videoarray._io.source import REQUESTS, Source
from videoarray._model.index import INCOMPLETE
from videoarray._pixels.images import Image, layout_of
from videoarray._runtime.idle_pool import IdlePool
from videoarray._runtime.look_ahead import map_in_order

READ_AHEAD_BYTES = 2**23
MOST_IDLE_TIFFS = 16
IDLE_TIFFS: IdlePool[TiffReader] = IdlePool()


def pages(stream: Stream, frames: Sequence[int], threads: int) -> Iterator[Image | None]:
    """The picture of each of these rising frames, or None where it is damaged."""
    index = stream.index
    source = stream.source
    shape, dtype = layout_of(index.header)
    read_ahead_limit = _read_ahead_limit(stream, frames)
    palette = None
    if index.header.decoder_settings.get("has_palette"):
        with _borrow_reader(source) as tiff:
            palette = palette_of(tiff.first_image)

    def lazy_picture(frame: int) -> Image | None:
        """A page that needs no decoding is read only when its values are asked for."""
        if index.packet_flags.item(frame) & INCOMPLETE:
            return None
        start = index.packet_positions.item(frame)
        read_ahead_stop = min(read_ahead_limit, start + READ_AHEAD_BYTES)
        directory_offset = index.packet_ticks.item(frame)  # 0 for a page that needs no decoding
        if not directory_offset:
            read = partial(_read_plain_page, stream, start, read_ahead_stop, shape, dtype)
            return Image(shape, dtype, read, palette)
        if not source.place.local:  # fetch it in one request, and not in one for each strip
            size = index.packet_sizes.item(frame)
            source.read(start, start + min(size, READ_AHEAD_BYTES), read_ahead_stop)
        return _decode_page(source, directory_offset, start, threads, is_gray=len(shape) == 2)

    def loaded_picture(frame: int) -> Image | None:
        image = lazy_picture(frame)
        if image is None:
            return None
        return Image.of(image.read(None), image.palette)

    if source.place.local or not stream.is_interleaved:
        return map(lazy_picture, frames)
    # Pages of other planes lie between these, so each takes a request. Several are sent at once.
    page_bytes = max(1, index.packet_sizes.item(frames[0]))
    request_count = min(len(frames), REQUESTS, 1 + READ_AHEAD_BYTES // page_bytes)
    return map_in_order(loaded_picture, frames, request_count)


def _read_ahead_limit(stream: Stream, frames: Sequence[int]) -> int:
    """How far requests may read ahead: to the end of the last frame, or 0 if the frames lie apart."""
    are_dense = len(frames) > 1 and frames[-1] - frames[0] < 2 * len(frames)
    if not are_dense or stream.is_interleaved:
        return 0
    return stream.index.packet_positions.item(frames[-1]) + stream.index.packet_sizes.item(frames[-1])


@contextlib.contextmanager
def _borrow_reader(source: Source) -> Iterator[TiffReader]:
    """Lend an idle reader of this source, or else a new one. It is kept for reuse unless the block raises."""

    def reader_of_source(idle_readers: Sequence[TiffReader]) -> TiffReader | None:
        return next((reader for reader in idle_readers if reader.source == source), None)

    tiff = IDLE_TIFFS.take(reader_of_source) or TiffReader(source, source.place)
    with tiff.guarded():
        yield tiff
    IDLE_TIFFS.put(tiff, lambda idle_readers: idle_readers[:-MOST_IDLE_TIFFS])  # this drops the oldest


def _decode_page(
    source: Source, directory_offset: int, start: int, threads: int, *, is_gray: bool
) -> Image | None:
    """Have tifffile decode a page. None if it is damaged.

    If the frames are gray but the page has several samples, the frame is the sample whose first strip lies at
    `start`.
    """
    try:
        with _borrow_reader(source) as tiff:
            page = tiff.page_at(directory_offset)
            sample_count = separate_samples_of(page)
            sample = None
            if is_gray and sample_count > 1:
                first_strip = page.dataoffsets.index(start)
                sample = first_strip * sample_count // len(page.dataoffsets)
            return Image.of(values_of(page, source.place, threads, sample), palette_of(page))
    except DamagedImage:
        return None


def _read_plain_page(
    stream: Stream,
    start: int,
    read_ahead_stop: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    out: NDArray[Any] | None,
) -> NDArray[Any]:
    """Read an uncompressed page, straight into `out` unless its colours are stored as planes."""
    settings = stream.index.header.decoder_settings
    if settings["planar"]:
        height, width, channels = shape
        out = np.empty((channels, height, width), dtype)
    elif out is None:
        out = np.empty(shape, dtype)
    flat = out.reshape(-1)
    stream.source.read_into(start, flat.view(np.uint8).data, read_ahead_stop)
    if not dtype.newbyteorder(settings["byteorder"]).isnative:
        np.copyto(flat, flat.view(dtype.newbyteorder()))  # swap the bytes in place
    return np.moveaxis(out, 0, -1) if settings["planar"] else out
