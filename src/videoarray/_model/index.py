"""The index: where a stream's packets lie and which frame each one shows.

Note [Pictures are named by packet]
    Timestamps can be missing, repeated or wrong, so no read relies on them. A packet goes to the decoder
    with its number in place of its pts; the picture comes back with that number, and `frame_packets` says
    which frame it is.
"""

import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._model.lazy import cached_property

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

# Bits of `Index.packet_flags`.
FOLLOWS_HOLE = 1  # packets were lost just before this one
INCOMPLETE = 2  # the container lost part of this packet
UNDECODABLE = 4  # it shows nothing and nothing shown needs it, so a failure to decode it is no damage
EDITED_OUT = 8  # it decodes to a picture that an edit list hides
STARTS_EDIT = 16  # decoding starts afresh here: see Note [Edits]

NO_CROP = (0, 0, 0, 0)
IMAGE_DECODER = "images"  # the decoder of TIFF stacks and series of images: tifffile or Pillow


@dataclass(frozen=True)
class Header:
    """The facts of an index that are not arrays. Every field is plain JSON; bytes are in hex."""

    container: str
    stream_id: int
    stream_position: int
    codec: str
    decoder: str
    decoder_settings: dict[str, Any]
    extradata: str
    preambles: list[str]  # see Note [Parameter sets]
    side_data: list[list[Any]]  # [packet, kind, bytes]: palettes, and changes of extradata or colour tags
    primer: list[int]  # position and size of the first keyframe's packet
    by_position: bool  # a packet is the bytes at its position, so no demuxer is needed
    keys_inspected: bool
    may_skip: bool
    method: str
    pixel_format: str
    height: int
    width: int
    display_matrix: list[int]
    sample_aspect_ratio: list[int]
    start_seconds: float
    duration_seconds: float
    times_repaired: bool
    frames_from_header: int
    cut_short: bool
    patches: list[list[int]]  # [position, size] of holes that the demuxer must be told to step over
    tags: dict[str, str]
    crop: Sequence[int] = NO_CROP  # what the container says to trim from the top, bottom, left and right
    audio: Sequence[Any] | None = None  # the fields of `Audio`, or none; None in an index of 0.2.0 or earlier
    stack: dict[str, Any] | None = None  # in the index of all pages of a TIFF, their axes: see `_tiff.stack`
    plane: dict[str, int] | None = None  # in the index of one plane among several, which one it is

    @property
    def is_of_images(self) -> bool:
        """True for a TIFF stack or a series of images, which FFmpeg does not decode."""
        return self.decoder == IMAGE_DECODER


@dataclass(frozen=True, eq=False)
class Index:
    """Parallel arrays for packets (in decoding order), frames and keyframes. Never modified."""

    header: Header
    packet_positions: Ints
    packet_sizes: Ints
    packet_flags: Ints
    packet_checksums: Ints  # these two are empty where packets are read by position, but see `_scanning.tiff`
    packet_ticks: Ints
    frame_packets: Ints  # for each frame, the packet that shows it
    times: Floats  # for each frame, in seconds
    keyframes: Ints  # their frame numbers
    key_packets: Ints  # for each keyframe, its packet
    key_safe: Ints  # for each keyframe, whether decoding can start there without earlier packets
    key_preambles: Ints  # for each keyframe, which of `header.preambles` it needs

    def __post_init__(self) -> None:
        for array in self.arrays().values():
            array.flags.writeable = False

    def __len__(self) -> int:
        return len(self.frame_packets)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """All the arrays, by name."""
        return {name: getattr(self, name) for name in ARRAY_NAMES}

    @cached_property
    def packet_frames(self) -> Ints:
        """For each packet, the first frame that it shows, or -1."""
        frames = np.full(len(self.packet_sizes), -1, np.int64)
        frames[self.frame_packets[::-1]] = np.arange(len(self))[::-1]  # backwards, so the first one stays
        return frames

    @cached_property
    def last_packets(self) -> Ints:
        """For each frame, the last packet that it or any earlier frame comes from."""
        return np.maximum.accumulate(self.frame_packets)

    @cached_property
    def safe_keys(self) -> Ints:
        """The positions in `keyframes` of those from which decoding can safely start."""
        return np.flatnonzero(self.key_safe)

    @cached_property
    def safe_keyframes(self) -> Ints:
        """The frame numbers of the keyframes from which decoding can safely start."""
        return self.keyframes[self.safe_keys]

    @cached_property
    def packet_is_key(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.packet_sizes)), self.key_packets)

    @cached_property
    def digest(self) -> str:
        """A hash of the header and all arrays."""
        return self.digest_with(vars(self.header))

    def digest_with(self, header: dict[str, Any]) -> str:
        """The digest of these arrays under a header as it was saved, perhaps with fewer fields than now."""
        digest = hashlib.sha1(json.dumps(header, sort_keys=True).encode(), usedforsecurity=False)
        for array in self.arrays().values():
            digest.update(str(len(array)).encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def part(self, first_key: int, stop_key: int) -> "Index":
        """The index of the GOPs from `first_key` up to `stop_key`, numbered from 0, without times."""
        keys = slice(first_key, stop_key)
        first_frame = int(self.keyframes[first_key])
        stop_frame = int(self.keyframes[stop_key]) if stop_key < len(self.keyframes) else len(self)
        frame_packets = self.frame_packets[first_frame:stop_frame]
        first_packet = int(self.key_packets[first_key])
        packets = slice(first_packet, int(frame_packets.max()) + 2)  # with the one after the last frame's

        header = self.header
        key_preambles = self.key_preambles[keys]
        if len(header.preambles) > 1 or header.side_data:
            used_preambles, key_preambles = np.unique(key_preambles, return_inverse=True)
            header = replace(
                header,
                preambles=[header.preambles[number] for number in used_preambles],
                side_data=_side_data_of_part(header.side_data, packets),
            )
        return Index(
            header=header,
            **{name: array[packets] for name, array in self.arrays().items() if name.startswith("packet_")},
            frame_packets=frame_packets - first_packet,
            times=self.times[:0],
            keyframes=self.keyframes[keys] - first_frame,
            key_packets=self.key_packets[keys] - first_packet,
            key_safe=self.key_safe[keys],
            key_preambles=key_preambles,
        )


ARRAY_NAMES = tuple(field.name for field in fields(Index) if field.name != "header")
_PACKED_NAMES = tuple(name for name in ARRAY_NAMES if name != "times")


def _side_data_of_part(side_data: list[list[Any]], packets: slice) -> list[list[Any]]:
    """The side data of a range of packets, renumbered. The first also gets the latest of each kind so far."""
    latest_by_kind = {}
    later = []
    for packet, kind, data in side_data:
        if packet <= packets.start:
            latest_by_kind[kind] = data
        elif packet < packets.stop:
            later.append([packet - packets.start, kind, data])
    return [[0, kind, data] for kind, data in latest_by_kind.items()] + later


def pack(index: Index) -> bytes:
    """The arrays that decoding needs, at about four bytes a packet, for sending to a worker."""
    arrays = [getattr(index, name) for name in _PACKED_NAMES]
    lengths = [len(array) for array in arrays]
    return pack_numbers(np.concatenate([lengths, *arrays]))


def unpack(header: Header, packed: bytes) -> Index:
    """The inverse of `pack`. The index has no times."""
    values = unpack_numbers(packed)
    lengths = values[: len(_PACKED_NAMES)]
    arrays = np.split(values[len(_PACKED_NAMES) :], np.cumsum(lengths[:-1]))
    return Index(header, times=np.zeros(0), **dict(zip(_PACKED_NAMES, arrays, strict=True)))


def pack_numbers(values: Ints) -> bytes:
    """Compress integers that differ little from one to the next: by delta, zigzag, byte shuffle and zlib."""
    deltas = np.diff(values, prepend=0).astype("<i8")
    zigzag = (deltas << 1) ^ (deltas >> 63)  # small steps either way get zeros in their high bytes
    shuffled = zigzag.view(np.uint8).reshape(-1, 8).T  # all lowest bytes, then all second bytes, and so on
    return zlib.compress(shuffled.tobytes(), 1)


def unpack_numbers(packed: bytes, dtype: str = "i8") -> NDArray[Any]:
    """The inverse of `pack_numbers`. The numbers' bits may be viewed as another `dtype`."""
    shuffled = np.frombuffer(zlib.decompress(packed), np.uint8).reshape(8, -1)
    zigzag = shuffled.T.copy().view("<u8")[:, 0]
    deltas = (zigzag >> 1).astype(np.int64) ^ -(zigzag & 1).astype(np.int64)
    return np.cumsum(deltas).view(dtype)
