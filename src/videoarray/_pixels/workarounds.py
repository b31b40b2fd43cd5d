"""Ways round the conversions that swscale gets wrong. Each names its test in test_colour_values.py."""

from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from videoarray._pixels.planes import byte_rows, first_plane

RGB48 = "rgb48le"
GRAY_OR_DEEP = ("gray", "gray16le", RGB48)  # the targets that need not equal PyAV's 8-bit colour
FLOAT_GRAY = ("grayf", "yaf")
FEW_BITS = ("rgb555", "bgr555", "rgb565", "bgr565")
# From these, at an even height and unscaled, swscale goes to RGB by a loop of its own.
OWN_LOOP = ("yuv420p", "yuvj420p", "yuva420p", "yuv422p", "yuvj422p")
_OWN_LOOP_SKIPS_ODD_COLUMN = av.library_versions["libswscale"] < (10, 5)
_KINDS = ("pal8", "mono", "bayer", *FLOAT_GRAY, *FEW_BITS)


def prepared(
    picture: av.VideoFrame, target: str, height: int, width: int, reformatter: VideoReformatter
) -> av.VideoFrame:
    """The picture in a format from which swscale reaches the target rightly. Nearly always it is in one."""
    stored = picture.format.name
    if target == RGB48 and width % 2 and _garbles_odd_rgb48(picture, height, width):
        return reformatter.reformat(picture, width, height, "yuv444p16le", threads=1)
    if target == "rgba64le" and width % 2 and _garbles_odd_rgb48(picture, height, width):
        return reformatter.reformat(picture, width, height, "yuva444p16le", threads=1)
    if not stored.startswith(_KINDS):
        return picture
    same_size = (picture.height, picture.width) == (height, width)
    # The way through limited-range YUV keeps 220 of 256 levels (test_a_gray_palette_keeps_every_level).
    if stored == "pal8" and target in GRAY_OR_DEEP and (levels := palette_levels(picture)) is not None:
        return _picture_of(levels, "gray")
    # These two are stretched as if they had a limited range (test_every_format_matches_the_planes).
    if stored.startswith(FLOAT_GRAY):
        return _float_gray_as_integers(picture, deep=target in ("gray16le", RGB48))
    if stored.startswith("mono") and not same_size:
        return reformatter.reformat(picture, format="gray", threads=1)
    # In the same test: an odd last column is garbage, and so is all of the rgb48 of 8-bit Bayer.
    if stored.startswith("bayer") and picture.width % 2:
        return _odd_bayer_as_rgb(picture, reformatter)
    if stored.startswith("bayer") and stored.endswith("8") and target == RGB48 and same_size:
        return reformatter.reformat(picture, format="rgb24", threads=1)
    if stored.startswith(FEW_BITS) and target in GRAY_OR_DEEP:  # white of five bits comes out as 248
        return reformatter.reformat(picture, format="rgb24", threads=1)
    return picture


def palette_levels(picture: av.VideoFrame) -> NDArray[Any] | None:
    """The level that the palette gives each pixel, or None if any of them has a colour."""
    palette = bytes(picture.planes[1])
    entries, coloured = first_plane(picture, "uint8"), coloured_entries(palette)
    if coloured.any() and coloured.take(entries).any():
        return None
    return np.asarray(np.frombuffer(palette, np.uint32).astype(np.uint8).take(entries))


def coloured_entries(palette: bytes) -> NDArray[Any]:
    """Which entries are not gray, given the bytes of FFmpeg's palette of 0xAARRGGBB."""
    colours = np.frombuffer(palette, np.uint32) & 0xFFFFFF
    coloured: NDArray[Any] = colours != (colours & 0xFF) * 0x010101
    return coloured


def lacks_a_chroma_row(stored: av.VideoFormat, height: int) -> bool:
    """True if the second field of an interlaced picture has less chroma than swscale reads or writes."""
    return bool(stored.chroma_height(height) // 2 < stored.chroma_height(height // 2)) if height > 1 else True


def needs_parting(picture: av.VideoFrame, target: str, height: int, width: int) -> bool:
    """True if the fields of an interlaced picture must be converted one by one (test_interlaced_pictures).

    swscale parts them itself, but refuses a field that lacks a row, or in PyAV 18 reads past its end.
    """
    if (stored := picture.format).has_palette or stored.is_bayer:
        return False
    if lacks_a_chroma_row(stored, picture.height) or lacks_a_chroma_row(av.VideoFormat(target), height):
        return True
    return target == RGB48 and width % 2 == 1 and may_garble_odd_rgb48(stored, picture.height, height)


def field(picture: av.VideoFrame, parity: int) -> av.VideoFrame:
    """The even or the odd rows as a progressive picture. A row that a plane lacks repeats the one before."""
    part = av.VideoFrame(picture.width, max(1, (picture.height + 1 - parity) // 2), picture.format.name)
    part.colorspace, part.color_range = picture.colorspace, picture.color_range
    for whole, half in zip(picture.planes, part.planes, strict=True):
        rows, out = byte_rows(whole), byte_rows(half)
        rows, length = rows[min(parity, len(rows) - 1) :: 2], min(rows.shape[1], out.shape[1])
        out[:, :length] = rows[:, :length].take(np.arange(len(out)), axis=0, mode="clip")
    return part


def may_garble_odd_rgb48(stored: av.VideoFormat, stored_height: int, height: int) -> bool:
    """True if swscale may spoil rgb48 of an odd width, in a picture or in one of its fields."""
    return abs(height - stored_height) <= 1 and (stored.chroma_height(2) == 1 or stored.name in OWN_LOOP)


def _garbles_odd_rgb48(picture: av.VideoFrame, height: int, width: int) -> bool:
    """True if swscale overflows in blending two rows of chroma (test_every_format_matches_the_planes)."""
    if picture.height != height:
        return False
    if picture.format.name in OWN_LOOP and picture.width == width and height % 2 == 0:
        return bool(_OWN_LOOP_SKIPS_ODD_COLUMN)
    return bool(picture.format.chroma_height(2) == 1)


def _float_gray_as_integers(picture: av.VideoFrame, deep: bool) -> av.VideoFrame:
    components = picture.format.components
    values = first_plane(picture, f"float{components[0].bits}", (len(components),)).astype(np.float32)
    dtype, names = ("<u2", ("gray16le", "ya16le")) if deep else ("u1", ("gray", "ya8"))
    levels = np.rint(np.nan_to_num(values).clip(0, 1) * np.iinfo(dtype).max).astype(dtype)
    return _picture_of(levels, names[len(components) - 1])


def _odd_bayer_as_rgb(picture: av.VideoFrame, reformatter: VideoReformatter) -> av.VideoFrame:
    dtype, rgb = ("uint8", "rgb24") if picture.format.name.endswith("8") else ("uint16", RGB48)
    even = _picture_of(np.pad(first_plane(picture, dtype), ((0, 0), (0, 1)), "reflect"), picture.format.name)
    colours = first_plane(reformatter.reformat(even, format=rgb, threads=1), dtype, (3,))
    return _picture_of(colours[:, :-1], rgb)


def _picture_of(samples: NDArray[Any], pixel_format: str) -> av.VideoFrame:
    picture = av.VideoFrame(samples.shape[1], samples.shape[0], pixel_format)
    first_plane(picture, samples.dtype.name, samples.shape[2:])[:] = samples
    return picture
