"""The colour tags of pictures, in a stream whose headers change them.

Note [Changing colour tags]
    There FFmpeg's decoders tag a picture by their history. What a header leaves unsaid may stay as the last
    one had it, an untagged picture that is held back gets the next header's tags, and "yuvj" is chosen only
    on some changes. So the scan plays such a stream, the index keeps the tags that its pictures had, and a
    read puts those back (test_colour_tags.py).
"""

import struct
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import av
from av.video.reformatter import ColorRange

KIND = "colour_tags"  # of an entry in `Header.side_data`, which holds from its packet on
_TAGS = struct.Struct(">?ii")  # whether the format is a "yuvj" one, the range, and the matrix


def tags_of(picture: av.VideoFrame) -> str:
    return _TAGS.pack(picture.format.name.startswith("yuvj"), picture.color_range, picture.colorspace).hex()


class PlayedTags:
    def __init__(self, side_data: Iterable[list[Any]]) -> None:
        entries = [(packet, tags) for packet, kind, tags in side_data if kind == KIND]
        self._packets, self._tags = [packet for packet, _ in entries], [tags for _, tags in entries]

    def __bool__(self) -> bool:
        return bool(self._packets)

    def restored(self, picture: av.VideoFrame, packet: int) -> av.VideoFrame:
        tags = self._tags[max(0, bisect_right(self._packets, packet) - 1)]
        is_yuvj, color_range, colorspace = _TAGS.unpack(bytes.fromhex(tags))
        stored = picture.format.name
        played = stored.replace("yuvj", "yuv").replace("yuv", "yuvj" if is_yuvj else "yuv")
        if played != stored and played in av.video.format.names:
            picture.color_range = ColorRange.JPEG  # on both sides, so that the values are only copied
            picture = picture.reformat(None, None, played, "ITU601", "ITU601", threads=1)
        picture.color_range, picture.colorspace = color_range, colorspace
        return picture
