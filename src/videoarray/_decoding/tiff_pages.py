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

# What tifffile decodes by itself, by the numbers of the TIFF tags: none, Deflate, PackBits and LZMA.
OWN_COMPRESSIONS, OWN_PREDICTORS, OWN_BITS = (1, 8, 32946, 32773, 34925), (1, 2), (1, 8, 16, 32, 64)
BYTE_COMPRESSIONS = (*OWN_COMPRESSIONS, 5, 50000)  # these, LZW and Zstandard know nothing of pictures
JPEG_COMPRESSIONS = (6, 7)
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6  # the photometrics
ALPHAS = ((1,), (2,))  # as a page's extra samples


class Unreadable(VideoError):
    """An image is damaged."""


def colours_of(page: Any) -> str | None:
    """What a page's samples are: "gray", "gray with alpha", "rgb" or "cmyk". None if they are no colours."""
    samples = page.shaped[0] * page.shaped[4]
    is_rgb = page.photometric == RGB or (page.photometric == YCBCR and page.compression in JPEG_COMPRESSIONS)
    if samples == 1:
        return "gray"
    if samples == 2 and page.photometric == BLACK_IS_ZERO and tuple(page.extrasamples) in ALPHAS:
        return "gray with alpha"
    if samples in (3, 4) and is_rgb:
        return "rgb"
    if samples == 4 and page.photometric == CMYK and page.dtype in (np.uint8, np.uint16):
        return "cmyk"
    return None


def layout_of(page: Any, name: Place, *, apart: bool = False) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and the dtype of a page as a frame, or of each of its samples if they are read `apart`."""
    planes, depth, height, width, samples = page.shaped
    if page.dtype is None or not height * width:
        raise Unreadable(f"{name}: this TIFF has a page with no pixels, or of an unknown type.")
    colours = "gray" if apart else colours_of(page)
    if depth > 1 or colours is None or page.dtype.kind not in "biuf":
        raise VideoError(
            f"{name}: its pages have the axes {page.axes}, the shape {page.shape} and the dtype "
            f"{page.dtype}, but a frame is gray or RGB. Read it with tifffile, and save one channel."
        )
    if height * width > limit("max-pixels"):
        raise VideoError(
            f"{name}: it claims frames of {height} x {width}, over the limit of "
            f"{limit('max-pixels')}. If that is real, raise videoarray.max-pixels in dask.config."
        )
    if page.is_tiled and page.tilewidth * page.tilelength * page.tiledepth > limit("max-pixels"):
        raise Unreadable(f"{name}: this TIFF is damaged: its tiles are over the limit videoarray.max-pixels.")
    is_own = page.compression in OWN_COMPRESSIONS and page.predictor in OWN_PREDICTORS
    if not (is_own and page.bitspersample in OWN_BITS) and not find_spec("imagecodecs"):
        raise VideoError(
            f"{name}: its compression ({compression_of(page)}, {page.bitspersample} bits) needs "
            "imagecodecs, the extra 'tiff': pip install 'videoarray[tiff]'"
        )
    channels = {"gray": (), "gray with alpha": (4,), "rgb": (planes * samples,), "cmyk": (3,)}[colours]
    return (height, width, *channels), np.dtype(page.dtype).newbyteorder("=")


def values_of(page: Any, name: Place, threads: int = 1, sample: int | None = None) -> NDArray[Any]:
    """The page as a frame, or one of the samples that it keeps in planes of their own."""
    shape, _ = layout_of(page, name, apart=sample is not None)
    if end_of(page) > page.parent.filehandle.size:  # tifffile would fill in zeros
        raise Unreadable(f"{name}: this TIFF is cut short.")
    segments = range(len(page.dataoffsets))
    if sample is not None and not page.is_contiguous:  # tifffile skips those that have no bytes
        each = len(segments) // page.shaped[0]
        segments = segments[sample * each : (sample + 1) * each]
        page.databytecounts = tuple(size * (at in segments) for at, size in enumerate(page.databytecounts))
    if page.compression in BYTE_COMPRESSIONS and page.fillorder == 1 and not page.is_contiguous:
        _refuse_short_segments(page, segments)
    stored: NDArray[Any] = page.asarray(squeeze=False, maxworkers=None if threads > 1 else 1)
    values = np.moveaxis(stored, 0, -1).reshape(*shape[:2], -1)
    if sample is not None:
        return values[..., sample]
    if colours_of(page) == "gray with alpha":
        return values[..., [0, 0, 0, 1]]
    return _rgb_of_cmyk(values) if colours_of(page) == "cmyk" else values.reshape(shape)


def _refuse_short_segments(page: Any, segments: range) -> None:
    """Make the page's decoder raise if one of these strips or tiles is too short, which tifffile pads."""
    from tifffile import TIFF

    if len(page.dataoffsets) < math.prod(page.chunked):
        raise ValueError("a strip is missing")
    decompress, plain = TIFF.DECOMPRESSORS[page.compression], copy.copy(page)
    plain.compression = 1

    def decode(data: bytes | None, index: int, **settings: Any) -> Any:
        if data is None and (page.is_tiled or index not in segments):  # a sparse file leaves out empty tiles
            return plain.decode(None, index, **settings)
        _, (_, _, top, left, _), (_, rows, columns, samples) = plain.decode(None, index)
        decompressed = decompress(data or b"", out=rows * columns * samples * page.dtype.itemsize)
        # Some programs leave out what a tile has beyond the edges of the page.
        rows_inside, columns_inside = min(rows, page.imagelength - top), min(columns, page.imagewidth - left)
        row_bytes, bytes_inside = (
            math.ceil(count * samples * page.bitspersample / 8) for count in (columns, columns_inside)
        )
        if len(decompressed) < rows_inside * row_bytes and len(decompressed) != rows_inside * bytes_inside:
            raise ValueError("a strip is too short")
        return plain.decode(decompressed, index, **settings)

    if isinstance(page.bitspersample, int):  # and not one for each colour
        page.decode = decode


def _rgb_of_cmyk(inks: NDArray[Any]) -> NDArray[Any]:
    white = np.iinfo(inks.dtype).max
    light = white - inks.astype(np.uint32)
    return np.asarray((light[..., :3] * light[..., 3:] + white // 2) // white, inks.dtype)


def palette_of(page: Any) -> NDArray[Any] | None:
    """The colour or the gray level that each value stands for, if that is not the value itself."""
    if page.samplesperpixel > 1 or page.dtype not in (bool, np.uint8, np.uint16):
        return None
    count = 2**page.bitspersample
    if page.photometric == PALETTE and page.colormap is not None:
        colours = np.zeros((count, 3), np.uint16)
        given = np.reshape(page.colormap, (3, -1)).T[:count]
        colours[: len(given)] = given
        return colours if colours.max() > 255 else colours * 257  # early programs wrote 8 bits
    if page.photometric != WHITE_IS_ZERO and page.bitspersample not in (2, 4):
        return None
    levels = np.arange(count, dtype=np.uint16) if count > 256 else np.linspace(0, 255, count).astype(np.uint8)
    return levels[::-1] if page.photometric == WHITE_IS_ZERO else levels


def is_plain(page: Any) -> bool:
    """True if the page's bytes are the values of its frame."""
    return bool(page.is_final) and colours_of(page) not in ("gray with alpha", "cmyk")


def end_of(page: Any) -> int:
    """One past the last byte of a page's pixels."""
    return int(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))))


def compression_of(page: Any) -> str:
    return (
        "raw" if page.compression == 1 else str(getattr(page.compression, "name", page.compression)).lower()
    )
