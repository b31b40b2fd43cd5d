"""The pictures of a series of image files, or of a TIFF stack. Each stands alone."""

import io
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from videoarray._decoding import tiff_pages
from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import SIGNATURES, TiffReader
from videoarray._decoding.tiff_pages import DamagedImage
from videoarray._decoding.tiff_stacks import pages
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import REQUESTS
from videoarray._model.errors import VideoError
from videoarray._pixels.images import Image
from videoarray._pixels.planes import first_plane
from videoarray._runtime.look_ahead import map_in_order
from videoarray._runtime.size_checks import check_frame_size

FORMATS = ("PNG", "JPEG", "BMP")
DEEP_PNGS = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}  # the channels, by bit depth and colour type
MODES = {"1": "L", "LA": "RGBA", "PA": "RGBA", "P": "RGB", "CMYK": "RGB"}  # to those that a frame can have
# What Pillow raises for bad bytes.
BAD_BYTES = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error, av.error.InvalidDataError)


class SeveralFrames(VideoError):
    """A file that was taken for one image has more."""


class _PlainTiff(NamedTuple):
    """The bytes around the pixels of an uncompressed TIFF. Another file that has them needs no parsing."""

    file_size: int
    before: bytes
    after: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # in the byte order of the file

    def matches(self, data: bytes) -> bool:
        """True if a file differs from this one in its pixels alone."""
        return len(data) == self.file_size and data.startswith(self.before) and data.endswith(self.after)

    def pixels_in(self, data: bytes) -> NDArray[Any]:
        """The pixels of a file that `matches`, in this machine's byte order."""
        stored: NDArray[Any] = np.ndarray(self.shape, self.dtype, data, len(self.before))
        return stored.astype(self.dtype.newbyteorder("="), copy=False)


_PLAIN_TIFFS: deque[_PlainTiff] = deque(maxlen=4)


def pictures(stream: Stream, frames: Sequence[int], threads: int, rotate: bool) -> Iterator[Image | None]:
    """The picture of each of these frames of the stream, or None where it is damaged."""
    source = stream.source
    if not isinstance(source, ImageFiles):
        return pages(stream, frames, threads)

    def picture(frame: int) -> Image | None:
        try:
            image, _ = decode_file(source, frame + stream.first_frame, rotate)
        except DamagedImage:
            return None
        return image

    most_threads = threads if source.place.local else REQUESTS
    return map_in_order(picture, frames, min(len(frames), most_threads))


def decode_file(source: ImageFiles, number: int, rotate: bool) -> tuple[Image, str]:
    """The picture in one of the files of a series, and the name of its format, such as "png"."""
    data = source.read_file(number)
    name = source.files[number - source.first]
    if data[:4] in SIGNATURES:
        return _decode_tiff(data, name), "tiff"
    return _decode_with_pillow(data, name, rotate)


def _decode_tiff(data: bytes, name: Place) -> Image:
    """The picture in a TIFF of one page. tifffile is not needed if a recent file was laid out the same."""
    for recent in tuple(_PLAIN_TIFFS):  # a copy, since other threads append
        if recent.matches(data):
            return Image.of(recent.pixels_in(data))
    tiff = TiffReader(data, name)
    with tiff.guarded():
        if tiff.is_stack:
            raise _several_frames(name)
        page = tiff.first_image
        values = tiff_pages.values_of(page, name)
        palette = tiff_pages.palette_of(page)
    if tiff_pages.is_plain(page) and tiff_pages.separate_samples_of(page) == 1 and palette is None:
        start = page.dataoffsets[0]
        stop = start + values.nbytes
        stored_dtype = values.dtype.newbyteorder(tiff.file.byteorder)
        _PLAIN_TIFFS.append(_PlainTiff(len(data), data[:start], data[stop:], values.shape, stored_dtype))
    return Image.of(values, palette)


def _several_frames(name: Place) -> SeveralFrames:
    return SeveralFrames(f"{name}: it has several frames, but the first file has one. Open it on its own.")


def _decode_with_pillow(data: bytes, name: Place, rotate: bool) -> tuple[Image, str]:
    """The picture in a PNG, JPEG or BMP, and the name of its format. `rotate` applies EXIF's orientation."""
    from PIL import Image as pillow  # slow to import
    from PIL import ImageFile, ImageOps, UnidentifiedImageError

    try:
        image: Any = pillow.open(io.BytesIO(data), formats=FORMATS)
        codec = "jpeg" if image.format == "MPO" else image.format.lower()
        check_frame_size(name, image.height, image.width)
        if codec == "png":
            if image.n_frames > 1:
                raise _several_frames(name)
            pillow.open(io.BytesIO(data), formats=FORMATS).verify()  # loading checks no checksum
            depth_and_colour_type = data[24:26]
            if depth_and_colour_type in DEEP_PNGS:
                return Image.of(_decode_deep_png(data, DEEP_PNGS[depth_and_colour_type])), codec
        elif ImageFile.LOAD_TRUNCATED_IMAGES and _is_cut_short(data, codec):  # Pillow would not say
            raise EOFError("it is cut short")
        if rotate and "exif" in image.info:
            image = ImageOps.exif_transpose(image)
        picture = Image.of(_frame_values(image))
        if codec == "png":
            picture = picture._replace(transparent=_transparent_in(image, data))
        return picture, codec
    except (*BAD_BYTES, pillow.DecompressionBombError) as error:
        cause = "it is no PNG, JPEG, BMP or TIFF" if isinstance(error, UnidentifiedImageError) else error
        raise DamagedImage(f"{name}: this image cannot be read: {cause}.") from None


def _frame_values(image: Any) -> NDArray[Any]:
    """The values of a Pillow image, converted to gray, RGB or RGBA if it has another mode."""
    if image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode in MODES:
        image = image.convert(MODES[image.mode])
    return np.asarray(image)


def _transparent_in(image: Any, data: bytes) -> int | tuple[int, ...] | None:
    """The gray level or the colour that a PNG's tRNS chunk names, on the scale of Pillow's values."""
    if image.mode == "P":  # its transparency has become an alpha channel
        return None
    transparent: int | tuple[int, ...] | None = image.info.get("transparency")
    bit_depth = data[24]
    if isinstance(transparent, int) and bit_depth < 8:
        return min(255, transparent * 255 // (2**bit_depth - 1))
    return transparent


def _is_cut_short(data: bytes, codec: str) -> bool:
    """True if a BMP is shorter than it says, or a JPEG's last scan has no end."""
    if codec == "bmp":
        stated_size = int.from_bytes(data[2:6], "little")
        return len(data) < stated_size
    last_scan = data.rfind(b"\xff\xda")
    end_of_image = data.rfind(b"\xff\xd9")
    return end_of_image < last_scan


def _decode_deep_png(data: bytes, channels: int) -> NDArray[Any]:
    """Have FFmpeg decode a PNG with colours or alpha of 16 bits, of which Pillow keeps only 8."""
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count = 1
    packet = av.Packet(data)
    packet.is_keyframe = True
    (picture,) = decoder.decode(packet)
    values = first_plane(picture, "uint16", (len(picture.format.components),)).astype(np.uint16)
    is_gray_with_alpha = channels == 2
    return values[..., [0, 0, 0, 1]] if is_gray_with_alpha else values
