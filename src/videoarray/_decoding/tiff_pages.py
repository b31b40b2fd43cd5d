"""A page of a TIFF, as tifffile has parsed it: its shape as a frame, its values and its palette."""

import copy
import math
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._runtime.limits import limit
from videoarray._runtime.size_checks import check_frame_size

# What tifffile decodes without imagecodecs, by the values of the TIFF tags.
BUILT_IN_COMPRESSIONS = (1, 8, 32946, 32773, 34925)  # none, Deflate twice, PackBits and LZMA
BUILT_IN_PREDICTORS = (1, 2)
BUILT_IN_BITS = (1, 8, 16, 32, 64)
BYTE_COMPRESSIONS = (*BUILT_IN_COMPRESSIONS, 5, 50000)  # these, LZW and Zstandard know nothing of pictures
JPEG_COMPRESSIONS = (6, 7)
UNCOMPRESSED = 1
ALPHAS = ((1,), (2,))  # as a page's extra samples

# The values of the tag PhotometricInterpretation.
WHITE_IS_ZERO = 0
BLACK_IS_ZERO = 1
RGB = 2
PALETTE = 3
CMYK = 5
YCBCR = 6


class DamagedImage(VideoError):
    """An image file, or a page of a TIFF, cannot be read because its bytes are wrong or missing."""


def separate_samples_of(page: Any) -> int:
    """How many samples the page stores one after another, each as a whole plane.

    The result is 1 if they are interleaved.
    """
    count: int = page.shaped[0]
    return count


def colours_of(page: Any) -> str | None:
    """What a page's samples are: "gray", "gray with alpha", "rgb" or "cmyk". None if they are not colours."""
    separate_samples, _, _, _, interleaved_samples = page.shaped
    sample_count = separate_samples * interleaved_samples
    is_rgb = page.photometric == RGB or (page.photometric == YCBCR and page.compression in JPEG_COMPRESSIONS)
    if sample_count == 1:
        return "gray"
    if sample_count == 2 and page.photometric == BLACK_IS_ZERO and tuple(page.extrasamples) in ALPHAS:
        return "gray with alpha"
    if sample_count in (3, 4) and is_rgb:
        return "rgb"
    if sample_count == 4 and page.photometric == CMYK and page.dtype in (np.uint8, np.uint16):
        return "cmyk"
    return None


def layout_of(
    page: Any, name: Place, *, split_samples: bool = False
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and the dtype of a page as a frame. Raises if the page cannot be read as one.

    With `split_samples`, each of the page's samples is a gray frame.
    """
    separate_samples, depth, height, width, interleaved_samples = page.shaped
    if page.dtype is None or not height * width:
        raise DamagedImage(f"{name}: this TIFF has a page with no pixels, or of an unknown type.")
    colours = "gray" if split_samples else colours_of(page)
    if depth > 1 or colours is None or page.dtype.kind not in "biuf":
        raise VideoError(
            f"{name}: its pages have the axes {page.axes}, the shape {page.shape} and the dtype "
            f"{page.dtype}, but a frame is gray or RGB. Read it with tifffile, and save one channel."
        )
    check_frame_size(name, height, width)
    if page.is_tiled and page.tilewidth * page.tilelength * page.tiledepth > limit("max-pixels"):
        raise DamagedImage(
            f"{name}: this TIFF is damaged: its tiles are over the limit videoarray.max-pixels."
        )
    if _needs_imagecodecs(page) and not find_spec("imagecodecs"):
        raise VideoError(
            f"{name}: its compression ({compression_of(page)}, {page.bitspersample} bits) needs "
            "imagecodecs, the extra 'tiff': pip install 'videoarray[tiff]'"
        )
    sample_count = separate_samples * interleaved_samples
    channels = {"gray": (), "gray with alpha": (4,), "rgb": (sample_count,), "cmyk": (3,)}[colours]
    return (height, width, *channels), np.dtype(page.dtype).newbyteorder("=")


def _needs_imagecodecs(page: Any) -> bool:
    return (
        page.compression not in BUILT_IN_COMPRESSIONS
        or page.predictor not in BUILT_IN_PREDICTORS
        or page.bitspersample not in BUILT_IN_BITS
    )


def values_of(page: Any, name: Place, threads: int = 1, sample: int | None = None) -> NDArray[Any]:
    """Decode a page as a frame. With `sample`, decode only that one of its separately stored samples."""
    shape, _ = layout_of(page, name, split_samples=sample is not None)
    if _end_of(page) > page.parent.filehandle.size:  # tifffile would fill in zeros
        raise DamagedImage(f"{name}: this TIFF is cut short.")
    segments = range(len(page.dataoffsets))  # the numbers of the strips or tiles to decode
    if sample is not None and not page.is_contiguous:
        segments = _keep_only_sample(page, sample)
    if page.compression in BYTE_COMPRESSIONS and page.fillorder == 1 and not page.is_contiguous:
        _refuse_short_segments(page, segments)

    stored: NDArray[Any] = page.asarray(squeeze=False, maxworkers=None if threads > 1 else 1)
    values = np.moveaxis(stored, 0, -1).reshape(*shape[:2], -1)  # height, width and all samples
    if sample is not None:
        return values[..., sample]
    colours = colours_of(page)
    if colours == "gray with alpha":
        return values[..., [0, 0, 0, 1]]
    if colours == "cmyk":
        return _rgb_of_cmyk(values)
    return values.reshape(shape)


def _keep_only_sample(page: Any, sample: int) -> range:
    """Make tifffile decode only the strips or tiles of one sample, and return their numbers.

    All others get a size of 0, since tifffile skips those that have no bytes.
    """
    segments_per_sample = len(page.dataoffsets) // separate_samples_of(page)
    segments = range(len(page.dataoffsets))[sample * segments_per_sample : (sample + 1) * segments_per_sample]
    page.databytecounts = tuple(
        size if segment in segments else 0 for segment, size in enumerate(page.databytecounts)
    )
    return segments


def _refuse_short_segments(page: Any, segments: range) -> None:
    """Make the page's decoder raise if one of these strips or tiles is too short, which tifffile would pad.

    The new decoder decompresses a segment, checks its length, and leaves the rest to a copy of the page that
    takes it for uncompressed.
    """
    from tifffile import TIFF

    if len(page.dataoffsets) < math.prod(page.chunked):
        raise ValueError("a strip is missing")
    decompress = TIFF.DECOMPRESSORS[page.compression]
    uncompressed_page = copy.copy(page)
    uncompressed_page.compression = UNCOMPRESSED

    def decode(data: bytes | None, index: int, **settings: Any) -> Any:
        if data is None and (page.is_tiled or index not in segments):  # a sparse file leaves out empty tiles
            return uncompressed_page.decode(None, index, **settings)
        _, corner, segment_shape = uncompressed_page.decode(None, index)
        _, _, top, left, _ = corner
        _, rows, columns, samples = segment_shape
        decompressed = decompress(data or b"", out=rows * columns * samples * page.dtype.itemsize)

        # Some programs leave out what a tile has beyond the edges of the page.
        rows_inside = min(rows, page.imagelength - top)
        columns_inside = min(columns, page.imagewidth - left)
        full_bytes = rows_inside * math.ceil(columns * samples * page.bitspersample / 8)
        cropped_bytes = rows_inside * math.ceil(columns_inside * samples * page.bitspersample / 8)
        if len(decompressed) < full_bytes and len(decompressed) != cropped_bytes:
            raise ValueError("a strip is too short")
        return uncompressed_page.decode(decompressed, index, **settings)

    if isinstance(page.bitspersample, int):  # it is a tuple where the colours differ in their bits
        page.decode = decode


def _rgb_of_cmyk(inks: NDArray[Any]) -> NDArray[Any]:
    """Convert CMYK to RGB with no colour profile: each colour is the light that its ink and black pass."""
    white = np.iinfo(inks.dtype).max
    light = white - inks.astype(np.uint32)
    return np.asarray((light[..., :3] * light[..., 3:] + white // 2) // white, inks.dtype)


def palette_of(page: Any) -> NDArray[Any] | None:
    """The colour or the gray level that each value stands for, or None if values stand for themselves.

    Besides a page with a colour map, one whose zero is white or that has 2 or 4 bits gets a palette.
    """
    if page.samplesperpixel > 1 or page.dtype not in (bool, np.uint8, np.uint16):
        return None
    value_count = 2**page.bitspersample
    if page.photometric == PALETTE and page.colormap is not None:
        colours = np.zeros((value_count, 3), np.uint16)
        listed_colours = np.reshape(page.colormap, (3, -1)).T[:value_count]
        colours[: len(listed_colours)] = listed_colours
        return colours if colours.max() > 255 else colours * 257  # early programs wrote 8 bits
    if page.photometric != WHITE_IS_ZERO and page.bitspersample not in (2, 4):
        return None
    levels: NDArray[Any]
    if value_count > 256:
        levels = np.arange(value_count, dtype=np.uint16)
    else:
        levels = np.linspace(0, 255, value_count).astype(np.uint8)
    return levels[::-1] if page.photometric == WHITE_IS_ZERO else levels


def is_plain(page: Any) -> bool:
    """True if the page's bytes are the values of its frame, so that it needs no decoding."""
    return bool(page.is_final) and colours_of(page) not in ("gray with alpha", "cmyk")


def _end_of(page: Any) -> int:
    """One past the last byte of a page's pixels."""
    segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    return int(max(segment_ends))


def compression_of(page: Any) -> str:
    """The name of the page's compression, such as "lzw", or its number if tifffile has no name for it."""
    if page.compression == UNCOMPRESSED:
        return "raw"
    return str(getattr(page.compression, "name", page.compression)).lower()
