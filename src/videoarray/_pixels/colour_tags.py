"""The colour tags of pictures, in a stream whose headers change them.

Note [Changing colour tags]
    There FFmpeg's decoders tag a picture by their history. What a header leaves unsaid may stay as the last
    one had it, an untagged picture that is held back gets the next header's tags, and "yuvj" is chosen only
    on some changes. So the scan plays such a stream, the index keeps the tags that its pictures had, and a
    read puts those back (test_colour_tags.py).
"""

import struct
from bisect import bisect_right
from typing import Any

import av
from av.video.reformatter import ColorRange

KIND = "colour_tags"  # of an entry in `Header.side_data`, which holds from its packet on
_TAGS = struct.Struct(">?ii")  # whether the format is a "yuvj" one, the range, and the matrix


def tags_of(picture: av.VideoFrame) -> str:
    """Encode a picture's colour tags in hex, as the index stores them."""
    is_yuvj = picture.format.name.startswith("yuvj")
    return _TAGS.pack(is_yuvj, picture.color_range, picture.colorspace).hex()


def restored(picture: av.VideoFrame, packet: int, changes: list[list[Any]]) -> av.VideoFrame:
    """Give the picture of a packet the tags that it had in the scan.

    `changes` are the side data entries of this kind: each is a first packet, the kind, and the tags in hex.
    """
    latest_change = bisect_right(changes, packet, key=lambda entry: entry[0]) - 1
    _, _, hex_tags = changes[max(0, latest_change)]
    is_yuvj, color_range, colorspace = _TAGS.unpack(bytes.fromhex(hex_tags))
    decoded_format = picture.format.name
    scanned_format = decoded_format.replace("yuvj", "yuv")
    if is_yuvj:
        scanned_format = scanned_format.replace("yuv", "yuvj")
    if scanned_format != decoded_format and scanned_format in av.video.format.names:
        picture.color_range = ColorRange.JPEG  # on both sides, so that the values are only copied
        picture = picture.reformat(
            format=scanned_format, src_colorspace="ITU601", dst_colorspace="ITU601", threads=1
        )
    picture.color_range = color_range
    picture.colorspace = colorspace
    return picture
