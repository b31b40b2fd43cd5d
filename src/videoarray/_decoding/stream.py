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

    Frames and packets are numbered as in `index`. A `key` is a keyframe's position in `Index.keyframes`.
    """

    def __init__(
        self, source: Source, index: Index, first_frame: int = 0, *, file_index: Index | None = None
    ) -> None:
        self.source = source
        self.index = index
        self.first_frame = first_frame
        self.file_index = index if file_index is None else file_index
        self.distrusted: set[int] = set()  # the keys that a read found unsafe

    @cached_property
    def token(self) -> str:
        """A hash that is equal for streams that can use each other's decoders."""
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
        """About how much memory one decoded picture takes."""
        header = self.index.header
        bits_per_pixel = av.VideoFormat(header.pixel_format).bits_per_pixel
        return header.height * header.width * bits_per_pixel // 8 + 4096

    @cached_property
    def syntax(self) -> Syntax:
        """The parser of this codec's packet headers, which has been shown the stream's parameter sets."""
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
        """The keyframes at which an edit list makes decoding start afresh: see Note [Edits]."""
        key_flags = self.index.packet_flags[self.index.key_packets]
        return self.index.keyframes[(key_flags & STARTS_EDIT) > 0]

    def starts_afresh(self, key: int) -> bool:
        """True if playing begins at this keyframe, as at the file's start, so nothing earlier can help."""
        starts_edit = self.index.packet_flags[self.index.key_packets[key]] & STARTS_EDIT
        starts_file = key == 0 and self.first_frame == 0
        return starts_file or bool(starts_edit)

    def end_of_edit(self, frame: int) -> tuple[int, int]:
        """The frame and the packet at which the edit that holds `frame` stops, or else the stream does.

        A decoder cannot go past them without starting afresh.
        """
        index = self.index
        next_edit = self._edit_starts.searchsorted(frame, "right")
        if next_edit == len(self._edit_starts):
            return len(index), len(index.packet_sizes)
        stop_frame = self._edit_starts.item(next_edit)
        return stop_frame, self.after(index.last_packets.item(stop_frame - 1))

    @cached_property
    def threaded_settings(self) -> dict[str, Any]:
        """The settings for a decoder with threads. For H.264, they have the whole stream's reorder depth.

        See Note [Late damage flags].
        """
        header = self.index.header
        if header.decoder != "h264":
            return header.decoder_settings
        frames_in_decoding_order = self.index.packet_frames[self.index.packet_frames >= 0]
        delays = np.arange(len(frames_in_decoding_order)) - frames_in_decoding_order
        observed_depth = min(int(delays.max()), H264_MOST_DELAY)
        declared_depth = header.decoder_settings.get("reorder_depth", 0)
        parameters_may_change = len(header.preambles) > 1 or bool(header.side_data)
        least_depth = 1 if parameters_may_change else 0
        depth = max(declared_depth, observed_depth, least_depth)
        return {**header.decoder_settings, "reorder_depth": int(depth)}

    def key_for(self, frame: int) -> int:
        """The last keyframe, by its position in `Index.keyframes`, from which `frame` can be decoded."""
        safe_keys = self.index.safe_keys
        position = int(self.index.safe_keyframes.searchsorted(frame, "right")) - 1
        while position >= 0 and safe_keys[position] in self.distrusted:
            position -= 1
        if position < 0:
            raise NeedsEarlierPackets
        return int(safe_keys[position])

    def keyframe_for(self, frame: int) -> int:
        """The frame at which decoding must start to give `frame`."""
        return self.index.keyframes.item(self.key_for(frame))

    def hole_follows(self, packet: int) -> bool:
        """True if zeros at the end of a packet run on into the next, and so are a hole and not padding."""
        index = self.index
        if not index.header.by_position or packet + 1 == len(index.packet_sizes):
            return False
        packet_end = index.packet_positions.item(packet) + index.packet_sizes.item(packet)
        if index.packet_positions.item(packet + 1) != packet_end:
            return False
        zeros = bytes(16)
        if not self.syntax.is_malformed(zeros):  # an intact packet of this codec may begin with zeros
            return False
        return self.source.read(packet_end - 2, packet_end + 14) == zeros

    def stop_frame(self, frame: int) -> int:
        """Where the GOP of `frame` stops: at the next safe keyframe, or else at the stream's length."""
        keyframes = self.index.safe_keyframes
        position = keyframes.searchsorted(frame, "right")
        return int(keyframes[position]) if position < len(keyframes) else len(self.index)

    def stop_packet(self, frame: int) -> int:
        """One past the last packet that any frame in the GOP of `frame` needs."""
        index = self.index
        next_keyframe = self.stop_frame(frame)
        if next_keyframe == len(index):
            return len(index.packet_sizes)
        next_key_packet = int(index.key_packets[index.keyframes.searchsorted(next_keyframe)])
        last_packet = int(index.last_packets[next_keyframe - 1])
        if last_packet < next_key_packet:
            return next_key_packet
        return self.after(last_packet)  # in an open GOP, the last pictures are stored after the next keyframe

    def after(self, packet: int) -> int:
        """One past a picture's packet, and past the next if that may be its second field."""
        index = self.index
        next_packet = packet + 1
        if next_packet == len(index.packet_sizes) or index.packet_flags[next_packet] & STARTS_EDIT:
            return next_packet
        may_be_second_field = index.packet_frames[next_packet] < 0 and not index.header.is_of_images
        return next_packet + 1 if may_be_second_field else next_packet
