"""The pictures of a TIFF stack or of a series of image files. Each stands alone."""

import io
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import SIGNATURES, TiffReader, Unreadable, is_truncated
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import REQUESTS, Source
from videoarray._model.errors import VideoError
from videoarray._model.index import INCOMPLETE
from videoarray._pixels.convert import Array
from videoarray._pixels.images import Image, layout_of
from videoarray._pixels.planes import first_plane
from videoarray._runtime.idle_pool import IdlePool
from videoarray._runtime.limits import limit
from videoarray._runtime.look_ahead import map_in_order

FORMATS = ("PNG", "JPEG", "BMP")
READ_AHEAD_BYTES = 2**23
DEEP_PNGS = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}  # the channels, by bit depth and colour type
MODES = {"1": "L", "LA": "RGBA", "PA": "RGBA", "P": "RGB", "CMYK": "RGB"}  # to those that a frame can have
# What Pillow raises for bad bytes.
BAD_BYTES = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error, av.error.InvalidDataError)
MOST_IDLE_TIFFS = 16
IDLE_TIFFS: IdlePool[TiffReader] = IdlePool()


class SeveralFrames(VideoError):
    """A file that was taken for one image has more."""


class _PlainTiff(NamedTuple):
    """The bytes around the pixels of an uncompressed TIFF. Another file that has them needs no parsing."""

    size: int
    before: bytes
    after: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


_PLAIN_TIFFS: deque[_PlainTiff] = deque(maxlen=4)


def pictures(stream: Stream, frames: Sequence[int], threads: int, rotate: bool) -> Iterator[Image | None]:
    """The picture of each of these frames of the stream, or None where it is damaged."""
    if not isinstance(source := stream.source, ImageFiles):
        return _pages(stream, frames, threads)

    def picture(frame: int) -> Image | None:
        try:
            return Image.of(decoded(source, frame + stream.first_frame, rotate)[0])
        except Unreadable:
            return None

    return map_in_order(picture, frames, min(len(frames), threads if source.place.local else REQUESTS))


def decoded(source: ImageFiles, number: int, rotate: bool) -> tuple[Array, str]:
    """The values of one of the files, and the name of its format."""
    data, name = source.read_file(number), source.files[number - source.first]
    if data[:4] not in SIGNATURES:
        return _by_pillow(data, name, rotate)
    for known in tuple(_PLAIN_TIFFS):
        if len(data) == known.size and data.startswith(known.before) and data.endswith(known.after):
            values: Array = np.ndarray(known.shape, known.dtype, data, len(known.before))
            return values.astype(known.dtype.newbyteorder("="), copy=False), "tiff"
    tiff = TiffReader(data, name, pages_only=True)
    with tiff.guarded():
        if is_stack(tiff):
            raise _several_frames(name)
        values, page = tiff.values(tiff.first), tiff.first
    if page.is_final and page.shaped[0] == 1:
        start, stored = page.dataoffsets[0], values.dtype.newbyteorder(tiff.file.byteorder)
        around = data[:start], data[start + values.nbytes :]
        _PLAIN_TIFFS.append(_PlainTiff(len(data), *around, values.shape, stored))
    return values, "tiff"


def is_stack(tiff: TiffReader) -> bool:
    """True if a TIFF has more than one page, not counting previews, or says that it has."""
    first, file = tiff.first, tiff.file
    claims_more = first.is_imagej and file.imagej_metadata.get("images", 1) > 1
    if claims_more or first.is_stk or is_truncated(first):
        return True
    return bool(file.pages.is_multipage) and any(not page.is_reduced for page in file.pages[1:3])


def _several_frames(name: Place) -> SeveralFrames:
    return SeveralFrames(f"{name}: it has several frames, but the first file has one. Open it on its own.")


def _by_pillow(data: bytes, name: Place, rotate: bool) -> tuple[Array, str]:
    from PIL import Image as pillow  # slow to import
    from PIL import ImageFile, ImageOps, UnidentifiedImageError

    try:
        image: Any = pillow.open(io.BytesIO(data), formats=FORMATS)
        kind = "jpeg" if image.format == "MPO" else image.format.lower()
        if image.height * image.width > limit("max-pixels"):
            raise VideoError(f"{name}: it claims {image.height} x {image.width}, over videoarray.max-pixels.")
        if kind == "png":
            if image.n_frames > 1:
                raise _several_frames(name)
            pillow.open(io.BytesIO(data), formats=FORMATS).verify()  # loading checks no checksum
            if channels := DEEP_PNGS.get(data[24:26]):
                return _deep_png(data, channels), kind
        elif ImageFile.LOAD_TRUNCATED_IMAGES and _is_cut_short(data, kind):  # Pillow would not say
            raise EOFError("it is cut short")
        if rotate and "exif" in image.info:
            image = ImageOps.exif_transpose(image)
        mode = "RGBA" if image.mode == "P" and image.has_transparency_data else MODES.get(image.mode)
        return np.asarray(image.convert(mode) if mode else image), kind
    except (*BAD_BYTES, pillow.DecompressionBombError) as error:
        cause = "it is no PNG, JPEG, BMP or TIFF" if isinstance(error, UnidentifiedImageError) else error
        raise Unreadable(f"{name}: this image cannot be read: {cause}.") from None


def _is_cut_short(data: bytes, kind: str) -> bool:
    """True if a BMP is shorter than it says, or a JPEG's last scan has no end."""
    if kind == "bmp":
        return len(data) < int.from_bytes(data[2:6], "little")
    return data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda")


def _deep_png(data: bytes, channels: int) -> Array:
    """A PNG with colours or alpha of 16 bits, of which Pillow keeps only 8."""
    decoder, packet = av.CodecContext.create("png", "r"), av.Packet(data)
    decoder.thread_count, packet.is_keyframe = 1, True
    (picture,) = decoder.decode(packet)
    values = first_plane(picture, "uint16", (len(picture.format.components),)).astype(np.uint16)
    return values[..., [0, 0, 0, 1]] if channels == 2 else values


def _pages(stream: Stream, frames: Sequence[int], threads: int) -> Iterator[Image | None]:
    index, source = stream.index, stream.source
    shape, dtype = layout_of(index.header)
    is_dense = len(frames) > 1 and frames[-1] - frames[0] < 2 * len(frames)
    end = index.packet_positions.item(frames[-1]) + index.packet_sizes.item(frames[-1]) if is_dense else 0
    for frame in frames:
        start, offset = index.packet_positions.item(frame), index.packet_ticks.item(frame)
        reach = min(end, start + READ_AHEAD_BYTES)
        if index.packet_flags.item(frame) & INCOMPLETE:
            yield None
        elif not offset:
            yield Image(shape, dtype, partial(_raw_page, stream, start, reach, shape, dtype))
        else:
            if not source.place.local:  # in one request, and not one for each strip
                source.read(start, start + min(index.packet_sizes.item(frame), READ_AHEAD_BYTES), reach)
            yield _coded_page(source, offset, threads)


def _coded_page(source: Source, offset: int, threads: int) -> Image | None:
    tiff = IDLE_TIFFS.take(lambda idle: next((one for one in idle if one.source == source), None))
    tiff = tiff or TiffReader(source, source.place, pages_only=True)
    try:
        with tiff.guarded():
            values = tiff.values(tiff.page_at(offset), threads)
    except Unreadable:
        return None
    IDLE_TIFFS.put(tiff, lambda idle: idle[:-MOST_IDLE_TIFFS])
    return Image.of(values)


def _raw_page(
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
