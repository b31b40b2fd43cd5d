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
# From these, at an even height and unscaled, swscale goes to RGB by a special loop.
SPECIAL_LOOP = ("yuv420p", "yuvj420p", "yuva420p", "yuv422p", "yuvj422p")
_SPECIAL_LOOP_SKIPS_ODD_COLUMN = av.library_versions["libswscale"] < (10, 5)
_TROUBLESOME_PREFIXES = ("pal8", "mono", "bayer", *FLOAT_GRAY, *FEW_BITS)


def prepared(
    picture: av.VideoFrame, target: str, height: int, width: int, reformatter: VideoReformatter
) -> av.VideoFrame:
    """Return the picture in a format that swscale converts correctly to the `target` format at this size.

    Nearly always it is in one already, and is returned as it is.
    """
    stored = picture.format.name
    if target == RGB48 and width % 2 and _garbles_odd_rgb48(picture, height, width):
        return reformatter.reformat(picture, width, height, "yuv444p16le", threads=1)
    if target == "rgba64le" and width % 2 and _garbles_odd_rgb48(picture, height, width):
        return reformatter.reformat(picture, width, height, "yuva444p16le", threads=1)
    if not stored.startswith(_TROUBLESOME_PREFIXES):
        return picture
    same_size = (picture.height, picture.width) == (height, width)
    # The way through limited-range YUV keeps 220 of 256 levels (test_a_gray_palette_keeps_every_level).
    if stored == "pal8" and target in GRAY_OR_DEEP:
        levels = palette_levels(picture)
        if levels is not None:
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
    """Look up each pixel's gray level in the picture's palette. None if any pixel has a colour."""
    palette = bytes(picture.planes[1])
    pixel_entries = first_plane(picture, "uint8")
    is_coloured = coloured_entries(palette)
    if is_coloured.any() and is_coloured.take(pixel_entries).any():
        return None
    entry_levels = np.frombuffer(palette, np.uint32).astype(np.uint8)  # the blue, which equals red and green
    return np.asarray(entry_levels.take(pixel_entries))


def coloured_entries(palette: bytes) -> NDArray[Any]:
    """Which entries are not gray, given the bytes of FFmpeg's palette of 0xAARRGGBB."""
    colours = np.frombuffer(palette, np.uint32) & 0xFFFFFF
    grays_of_their_blue = (colours & 0xFF) * 0x010101
    coloured: NDArray[Any] = colours != grays_of_their_blue
    return coloured


def lacks_a_chroma_row(stored: av.VideoFormat, height: int) -> bool:
    """True if the second field of an interlaced picture has less chroma than swscale reads or writes."""
    if height <= 1:
        return True
    rows_present = stored.chroma_height(height) // 2
    rows_needed = stored.chroma_height(height // 2)
    return bool(rows_present < rows_needed)


def needs_parting(picture: av.VideoFrame, target: str, height: int, width: int) -> bool:
    """True if the fields of an interlaced picture must be converted one by one (test_interlaced_pictures).

    swscale separates them itself, but refuses a field that lacks a row, or in PyAV 18 reads past its end.
    """
    stored = picture.format
    if stored.has_palette or stored.is_bayer:
        return False
    if lacks_a_chroma_row(stored, picture.height) or lacks_a_chroma_row(av.VideoFormat(target), height):
        return True
    return target == RGB48 and width % 2 == 1 and may_garble_odd_rgb48(stored, picture.height, height)


def field(picture: av.VideoFrame, parity: int) -> av.VideoFrame:
    """Copy the even rows (`parity` 0) or the odd rows (1) into a new progressive picture.

    A row that a plane lacks repeats the one before.
    """
    field_height = max(1, (picture.height + 1 - parity) // 2)
    field_picture = av.VideoFrame(picture.width, field_height, picture.format.name)
    field_picture.colorspace = picture.colorspace
    field_picture.color_range = picture.color_range
    for plane, field_plane in zip(picture.planes, field_picture.planes, strict=True):
        all_rows = byte_rows(plane)
        first_row = min(parity, len(all_rows) - 1)
        field_rows = all_rows[first_row::2]
        out = byte_rows(field_plane)
        row_bytes = min(all_rows.shape[1], out.shape[1])  # their padding may differ
        out[:, :row_bytes] = field_rows[:, :row_bytes].take(np.arange(len(out)), axis=0, mode="clip")
    return field_picture


def may_garble_odd_rgb48(stored: av.VideoFormat, stored_height: int, height: int) -> bool:
    """True if swscale may spoil rgb48 of an odd width, in a picture or in one of its fields."""
    if abs(height - stored_height) > 1:
        return False
    return _halves_chroma_rows(stored) or stored.name in SPECIAL_LOOP


def _garbles_odd_rgb48(picture: av.VideoFrame, height: int, width: int) -> bool:
    """True if swscale spoils rgb48 of this size, whose width is odd (test_every_format_matches_the_planes).

    Its special loop skips the last column in older versions. Its general one overflows in blending two rows
    of chroma.
    """
    if picture.height != height:
        return False
    if picture.format.name in SPECIAL_LOOP and picture.width == width and height % 2 == 0:
        return bool(_SPECIAL_LOOP_SKIPS_ODD_COLUMN)
    return _halves_chroma_rows(picture.format)


def _halves_chroma_rows(stored: av.VideoFormat) -> bool:
    """True if two rows of pixels have one row of chroma, as in 4:2:0."""
    return bool(stored.chroma_height(2) == 1)


def _float_gray_as_integers(picture: av.VideoFrame, deep: bool) -> av.VideoFrame:
    """Scale gray of 0 to 1, and any alpha, to a picture of 8 bits, or with `deep` of 16."""
    components = picture.format.components
    has_alpha = len(components) > 1
    if deep:
        dtype = "<u2"
        pixel_format = "ya16le" if has_alpha else "gray16le"
    else:
        dtype = "u1"
        pixel_format = "ya8" if has_alpha else "gray"
    values = first_plane(picture, f"float{components[0].bits}", (len(components),)).astype(np.float32)
    levels = np.rint(np.nan_to_num(values).clip(0, 1) * np.iinfo(dtype).max).astype(dtype)
    return _picture_of(levels, pixel_format)


def _odd_bayer_as_rgb(picture: av.VideoFrame, reformatter: VideoReformatter) -> av.VideoFrame:
    """Convert a Bayer picture of odd width to RGB, by adding a column and taking it away afterwards."""
    is_8_bit = picture.format.name.endswith("8")
    dtype = "uint8" if is_8_bit else "uint16"
    rgb_format = "rgb24" if is_8_bit else RGB48
    padded_samples = np.pad(first_plane(picture, dtype), ((0, 0), (0, 1)), "reflect")
    padded_bayer = _picture_of(padded_samples, picture.format.name)
    padded_rgb = reformatter.reformat(padded_bayer, format=rgb_format, threads=1)
    return _picture_of(first_plane(padded_rgb, dtype, (3,))[:, :-1], rgb_format)


def _picture_of(samples: NDArray[Any], pixel_format: str) -> av.VideoFrame:
    """Copy an array into a new picture, of a format that has one plane."""
    height, width = samples.shape[:2]
    picture = av.VideoFrame(width, height, pixel_format)
    first_plane(picture, samples.dtype.name, samples.shape[2:])[:] = samples
    return picture
