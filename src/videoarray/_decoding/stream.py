"""A video stream ready to be decoded: its bytes, its index, and where decoding can start."""

from collections.abc import Sequence
from typing import Any

import av
import numpy as np

from videoarray._bitstream.codecs import needs_proof, syntax_for
from videoarray._bitstream.syntax import Syntax
from videoarray._decoding.decoder import H264_MOST_DELAY
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.identity import token_of
from videoarray._model.index import STARTS_EDIT, Index, Ints
from videoarray._model.lazy import cached_property


class NeedsEarlierPackets(Exception):
    """A part of an index holds no keyframe that is safe to start from."""


class Stream:
    """A file and its index, or a part of the index that begins at the file's frame `first_frame`.

    For a plane of a TIFF, `index` has that plane's pages, and `file_index`, the one to save, has all.
    """

    def __init__(
        self, source: Source, index: Index, first_frame: int = 0, *, file_index: Index | None = None
    ) -> None:
        self.source, self.index, self.first_frame = source, index, first_frame
        self.file_index = index if file_index is None else file_index
        self.distrusted: set[int] = set()  # keyframes that a read found unsafe

    @cached_property
    def token(self) -> str:
        return token_of(self.source.token, self.index.digest, self.first_frame)

    @property
    def places(self) -> Sequence[Place]:
        """The stream's file, or the files of a series of images."""
        if isinstance(self.source, ImageFiles):
            return self.source.files
        return [self.source.place]

    @property
    def file_starts(self) -> Ints:
        """The stream's number for the first frame of each file. It is negative if the index begins later."""
        if isinstance(self.source, ImageFiles):
            return np.arange(len(self.source.files))
        return np.array([-self.first_frame])

    @property
    def is_interleaved(self) -> bool:
        """True if the pages of other planes lie between its own."""
        return bool(self.index.header.decoder_settings.get("is_interleaved"))

    @cached_property
    def picture_bytes(self) -> int:
        header = self.index.header
        return header.height * header.width * av.VideoFormat(header.pixel_format).bits_per_pixel // 8 + 4096

    @cached_property
    def syntax(self) -> Syntax:
        header = self.index.header
        syntax = syntax_for(header.codec, bytes.fromhex(header.extradata))
        for preamble in header.preambles[:64]:
            syntax.note_headers(bytes.fromhex(preamble))
        return syntax

    @cached_property
    def needs_proof(self) -> bool:
        """True if its keyframes were shown to be safe only for a new decoder: see Note [Safe keyframes]."""
        return needs_proof(self.index.header.codec, self.index.header.decoder)

    @cached_property
    def _edit_starts(self) -> Ints:
        index = self.index
        return index.keyframes[index.packet_flags[index.key_packets] & STARTS_EDIT > 0]

    def starts_afresh(self, key: int) -> bool:
        """True if playing begins at this keyframe, as at the file's start, so nothing earlier can help."""
        starts_edit = self.index.packet_flags[self.index.key_packets[key]] & STARTS_EDIT
        return key == self.first_frame == 0 or bool(starts_edit)

    def end_of_edit(self, frame: int) -> tuple[int, int]:
        """One past the last frame and the last packet that a decoder can reach from `frame`."""
        index = self.index
        if (at := self._edit_starts.searchsorted(frame, "right")) == len(self._edit_starts):
            return len(index), len(index.packet_sizes)
        stop = self._edit_starts.item(at)
        return stop, self.after(index.last_packets.item(stop - 1))

    @cached_property
    def threaded_settings(self) -> dict[str, Any]:
        """Settings with the reorder depth of the whole stream: see Note [Late damage flags]."""
        header = self.index.header
        if header.decoder != "h264":
            return header.decoder_settings
        shown = self.index.packet_frames[self.index.packet_frames >= 0]
        seen = int((np.arange(len(shown)) - shown).max())
        may_change = len(header.preambles) > 1 or bool(header.side_data)
        depth = max(header.decoder_settings.get("reorder_depth", 0), min(seen, H264_MOST_DELAY), may_change)
        return {**header.decoder_settings, "reorder_depth": int(depth)}

    def key_for(self, frame: int) -> int:
        """The last keyframe, by its place in `Index.keyframes`, from which `frame` can be decoded."""
        safe = self.index.safe_keys
        at = int(self.index.safe_keyframes.searchsorted(frame, "right")) - 1
        while at >= 0 and safe[at] in self.distrusted:
            at -= 1
        if at < 0:
            raise NeedsEarlierPackets
        return int(safe[at])

    def keyframe_for(self, frame: int) -> int:
        """The frame at which decoding must start to give `frame`."""
        return self.index.keyframes.item(self.key_for(frame))

    def hole_follows(self, packet: int) -> bool:
        """True if zeros at the end of a packet run on into the next, and so are no padding."""
        index, zeros = self.index, bytes(16)
        if not index.header.by_position or packet + 1 == len(index.packet_sizes):
            return False
        end = index.packet_positions.item(packet) + index.packet_sizes.item(packet)
        adjoins = index.packet_positions.item(packet + 1) == end
        return adjoins and self.syntax.is_malformed(zeros) and self.source.read(end - 2, end + 14) == zeros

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
        return next_key if last < next_key else self.after(last)

    def after(self, packet: int) -> int:
        """One past a picture's packet, and past the next if that may be its second field."""
        index, following = self.index, packet + 1
        if following == len(index.packet_sizes) or index.packet_flags[following] & STARTS_EDIT:
            return following
        return following + int(index.packet_frames[following] < 0 and not index.header.is_of_images)
