"""The pictures of a series of image files, or of a TIFF stack. Each stands alone."""

import io
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._decoding import tiff_pages
from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import SIGNATURES, TiffReader
from videoarray._decoding.tiff_pages import Unreadable
from videoarray._decoding.tiff_stacks import pages
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import REQUESTS
from videoarray._model.errors import VideoError
from videoarray._pixels.convert import Array
from videoarray._pixels.images import Image
from videoarray._pixels.planes import first_plane
from videoarray._runtime.limits import limit
from videoarray._runtime.look_ahead import map_in_order

FORMATS = ("PNG", "JPEG", "BMP")
DEEP_PNGS = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}  # the channels, by bit depth and colour type
MODES = {"1": "L", "LA": "RGBA", "PA": "RGBA", "P": "RGB", "CMYK": "RGB"}  # to those that a frame can have
# What Pillow raises for bad bytes.
BAD_BYTES = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error, av.error.InvalidDataError)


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
        return pages(stream, frames, threads)

    def picture(frame: int) -> Image | None:
        try:
            return decoded(source, frame + stream.first_frame, rotate)[0]
        except Unreadable:
            return None

    return map_in_order(picture, frames, min(len(frames), threads if source.place.local else REQUESTS))


def decoded(source: ImageFiles, number: int, rotate: bool) -> tuple[Image, str]:
    """The picture in one of the files, and the name of its format."""
    data, name = source.read_file(number), source.files[number - source.first]
    if data[:4] not in SIGNATURES:
        return _by_pillow(data, name, rotate)
    for known in tuple(_PLAIN_TIFFS):
        if len(data) == known.size and data.startswith(known.before) and data.endswith(known.after):
            values: Array = np.ndarray(known.shape, known.dtype, data, len(known.before))
            return Image.of(values.astype(known.dtype.newbyteorder("="), copy=False)), "tiff"
    tiff = TiffReader(data, name)
    with tiff.guarded():
        if tiff.is_stack:
            raise _several_frames(name)
        page = tiff.first
        values, palette = tiff_pages.values_of(page, name), tiff_pages.palette_of(page)
    if tiff_pages.is_plain(page) and page.shaped[0] == 1 and palette is None:
        start, stored = page.dataoffsets[0], values.dtype.newbyteorder(tiff.file.byteorder)
        around = data[:start], data[start + values.nbytes :]
        _PLAIN_TIFFS.append(_PlainTiff(len(data), *around, values.shape, stored))
    return Image.of(values, palette), "tiff"


def _several_frames(name: Place) -> SeveralFrames:
    return SeveralFrames(f"{name}: it has several frames, but the first file has one. Open it on its own.")


def _by_pillow(data: bytes, name: Place, rotate: bool) -> tuple[Image, str]:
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
                return Image.of(_deep_png(data, channels)), kind
        elif ImageFile.LOAD_TRUNCATED_IMAGES and _is_cut_short(data, kind):  # Pillow would not say
            raise EOFError("it is cut short")
        if rotate and "exif" in image.info:
            image = ImageOps.exif_transpose(image)
        mode = "RGBA" if image.mode == "P" and image.has_transparency_data else MODES.get(image.mode)
        picture = Image.of(np.asarray(image.convert(mode) if mode else image))
        return picture._replace(transparent=_transparent_in(image, data) if kind == "png" else None), kind
    except (*BAD_BYTES, pillow.DecompressionBombError) as error:
        cause = "it is no PNG, JPEG, BMP or TIFF" if isinstance(error, UnidentifiedImageError) else error
        raise Unreadable(f"{name}: this image cannot be read: {cause}.") from None


def _transparent_in(image: Any, data: bytes) -> int | tuple[int, ...] | None:
    """The gray level or the colour that a PNG's tRNS chunk names, on the scale of Pillow's values."""
    named: int | tuple[int, ...] | None = None if image.mode == "P" else image.info.get("transparency")
    bits = data[24]
    if isinstance(named, int) and bits < 8:
        return min(255, named * 255 // (2**bits - 1))
    return named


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
