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
    return _TAGS.pack(picture.format.name.startswith("yuvj"), picture.color_range, picture.colorspace).hex()


def restored(picture: av.VideoFrame, packet: int, changes: list[list[Any]]) -> av.VideoFrame:
    """The picture with the tags that it had in the scan. `changes` are the side data entries of this kind."""
    tags = changes[max(0, bisect_right(changes, packet, key=lambda entry: entry[0]) - 1)][2]
    is_yuvj, color_range, colorspace = _TAGS.unpack(bytes.fromhex(tags))
    stored = picture.format.name
    played = stored.replace("yuvj", "yuv").replace("yuv", "yuvj" if is_yuvj else "yuv")
    if played != stored and played in av.video.format.names:
        picture.color_range = ColorRange.JPEG  # on both sides, so that the values are only copied
        picture = picture.reformat(None, None, played, "ITU601", "ITU601", threads=1)
    picture.color_range, picture.colorspace = color_range, colorspace
    return picture
