"""A video stream ready to be decoded: its bytes, its index, and where decoding can start."""

from typing import Any

import numpy as np

from videoarray._bitstream.codecs import syntax_for
from videoarray._bitstream.syntax import Syntax
from videoarray._decoding.decoder import H264_MOST_DELAY
from videoarray._storage.source import Source
from videoarray._values.forking import cached_property
from videoarray._values.index import Index


class NeedsEarlierPackets(Exception):
    """A part of an index holds no keyframe that is safe to start from."""


class Stream:
    """`index` may be a part of the file's; `first_frame` is then where that part begins."""

    def __init__(self, source: Source, index: Index, token: str, first_frame: int = 0) -> None:
        self.source, self.index, self.token, self.first_frame = source, index, token, first_frame
        self.distrusted: set[int] = set()  # keyframes that a read found unsafe

    @cached_property
    def syntax(self) -> Syntax:
        header = self.index.header
        syntax = syntax_for(header.codec, bytes.fromhex(header.extradata))
        for preamble in header.preambles[:64]:
            syntax.note_headers(bytes.fromhex(preamble))
        return syntax

    @property
    def has_one_preamble(self) -> bool:
        """Whether it is known that the parameter sets never change."""
        header = self.index.header
        return header.keys_inspected and len(header.preambles) == 1 and not header.side_data

    @property
    def headers_may_change(self) -> bool:
        """Each AV1 keyframe has a header of its own, which the index does not keep."""
        return not self.has_one_preamble or self.index.header.codec == "av1"

    @cached_property
    def threaded_settings(self) -> dict[str, Any]:
        """The header knows only how the file's start is reordered: see Note [Late damage flags]."""
        header = self.index.header
        if header.decoder != "h264":
            return header.decoder_settings
        shown = self.index.packet_frames[self.index.packet_frames >= 0]
        seen = int((np.arange(len(shown)) - shown).max())
        may_change = len(header.preambles) > 1 or bool(header.side_data)
        depth = max(
            header.decoder_settings.get("reorder_depth", 0), min(seen, H264_MOST_DELAY), int(may_change)
        )
        return {**header.decoder_settings, "reorder_depth": depth}

    def key_for(self, frame: int) -> int:
        """The last keyframe, by its place in `Index.keyframes`, from which `frame` can be decoded."""
        safe = self.index.safe_keys
        at = int(self.index.safe_keyframes.searchsorted(frame, "right")) - 1
        while at >= 0 and safe[at] in self.distrusted:
            at -= 1
        if at < 0:
            raise NeedsEarlierPackets
        return int(safe[at])

    def hole_follows(self, packet: int) -> bool:
        """Whether zeros at the end of a packet run on into the next, and so are no padding."""
        index, zeros = self.index, bytes(16)
        if not index.header.by_position or packet + 1 == len(index.packet_sizes):
            return False
        end = index.packet_positions.item(packet) + index.packet_sizes.item(packet)
        start = index.packet_positions.item(packet + 1)
        return (
            self.syntax.is_malformed(zeros) and start == end and self.source.read(end - 2, end + 14) == zeros
        )

    def stop_frame(self, frame: int) -> int:
        """The first safe keyframe after `frame`, or the length."""
        starts = self.index.safe_keyframes
        at = starts.searchsorted(frame, "right")
        return int(starts[at]) if at < len(starts) else len(self.index)

    def stop_packet(self, frame: int) -> int:
        """One past the last packet that any frame before ``stop_frame(frame)`` needs."""
        index, stop = self.index, self.stop_frame(frame)
        if stop == len(index):
            return len(index.packet_sizes)
        next_key = int(index.key_packets[index.keyframes.searchsorted(stop)])
        last = int(index.last_packets[stop - 1])  # leading pictures follow that key
        if last < next_key:
            return next_key
        second_field = last + 1 < len(index.packet_sizes) and index.packet_frames[last + 1] < 0
        return last + 1 + int(second_field)
