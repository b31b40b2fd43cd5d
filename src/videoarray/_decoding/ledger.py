"""Check a decoder's pictures against the index, and say which frames can be trusted.

Note [When a frame is settled]
    A decoder reports damage when it outputs the damaged picture, which can be after it has output B pictures
    that depend on it. So a frame is handed on only when every packet before its own has been accounted for.
    That makes its status the same in whatever order frames are read.
"""

import enum
import sys
from collections.abc import Iterator
from typing import NamedTuple

import av

from videoarray._model.index import EDITED_OUT, FOLLOWS_HOLE, INCOMPLETE, UNDECODABLE, Index
from videoarray._model.status import CONCEALED, GOOD, MISSING

NEVER = sys.maxsize
OVERTAKEN_FRAMES = 18  # more than any codec reorders: a picture that is this late will not come
OVERDUE_PACKETS = 200


class Mode(enum.Enum):
    """How a cursor decodes, and so what its ledger does about the unexpected."""

    QUICK = enum.auto()  # anything unexpected is a Surprise
    CAREFUL = enum.auto()  # damage is recorded
    COUNTING = enum.auto()  # and pictures are numbered as they come, since the index has their order wrong


class Surprise(Exception):
    """The decoder did not do what the index expects."""


class Misordered(Surprise):
    """Sound pictures came in another order than the index has."""


class Picture(NamedTuple):
    """One frame's decoded pixels, or None if there are none, and how far they can be trusted."""

    frame: int
    pixels: av.VideoFrame | None
    status: int
    damage: range = range(0)  # the stretch of damaged frames that it belongs to, as far as is known


class Ledger:
    """The record of the packets fed to a decoder since a keyframe, and of the pictures that came out."""

    def __init__(self, index: Index, key: int, stop_frame: int, mode: Mode) -> None:
        self._index, self._mode, self._stop_frame = index, mode, stop_frame
        self.first_packet = self.next_packet = int(index.key_packets[key])
        self._first_frame = self.next_frame = int(index.keyframes[key])
        self._last_arrived = self.next_frame - 1
        self._pending: dict[int, None] = {}  # fed and not yet out, oldest first
        self._arrived: dict[int, tuple[av.VideoFrame, int]] = {}  # with the last packet that it waits for
        self.skipped: set[int] = set()
        self._disposable: set[int] = set()
        self._bad: set[int] = set()
        self._last_label = -1
        self._doubtful_from = NEVER  # a frame number, where `damaged_from` is a packet's
        self.damaged_from = NEVER

    def skip(self, frame: int) -> None:
        self.skipped.add(frame)
        self.next_packet += 1

    def feed(self, disposable: bool) -> None:
        packet, index = self.next_packet, self._index
        self.next_packet += 1
        flags = index.packet_flags.item(packet)
        if index.packet_frames.item(packet) >= self._first_frame or flags & EDITED_OUT:
            self._pending[packet] = None
        if flags & FOLLOWS_HOLE and packet != self.first_packet:
            self._damage(packet)
        if disposable:
            self._disposable.add(packet)
        if flags & INCOMPLETE:
            self.fail(packet)
        if self._pending and (oldest := next(iter(self._pending))) < packet - OVERDUE_PACKETS:
            self._lose(oldest)

    def fail(self, packet: int) -> None:
        """Record that a packet is faulty."""
        leading = 0 <= self._index.packet_frames[packet] < self._first_frame
        if not leading and not self._index.packet_flags[packet] & UNDECODABLE:
            self._damage(packet)

    def is_damaged_before(self, packet: int) -> bool:
        """True if starting to decode at this packet would have avoided some of the damage."""
        if self.damaged_from != packet or packet == self.first_packet:
            return self.damaged_from < packet
        return bool(self._index.packet_flags[packet] & FOLLOWS_HOLE)

    def arrive(self, pixels: av.VideoFrame) -> None:
        index, label = self._index, pixels.pts
        expected = label in self._pending
        frame = index.packet_frames.item(label) if label is not None and 0 <= label < self.next_packet else -1
        if label is not None and (expected or frame < 0) and 0 <= label < self.next_packet:
            self._pending.pop(label, None)
            if pixels.is_corrupt:
                self.fail(label)
        following = self._last_arrived + 1
        if not expected and 0 < following < len(index) and index.frame_packets[following] == self._last_label:
            frame, label = following, self._last_label  # one packet shows several frames
        elif not expected or frame < 0:
            return
        assert label is not None
        self._last_label = label
        if self._mode is Mode.COUNTING:
            frame, label = following, self.next_packet - 1
        elif frame < following:
            if not self._bad and self.damaged_from == NEVER:
                raise Misordered
            self._doubtful_from = min(self._doubtful_from, frame)
        elif self._mode is Mode.QUICK and not self.skipped.issuperset(range(following, frame)):
            raise Surprise
        self._arrived[frame] = (pixels, label)
        self._last_arrived = max(frame, self._last_arrived)
        if self._mode is Mode.CAREFUL:
            overtaken = frame - OVERTAKEN_FRAMES
            for packet in [p for p in self._pending if 0 <= index.packet_frames[p] < overtaken]:
                self._lose(packet)

    def finish(self) -> None:
        """Record that the decoder is drained, so that the pictures still pending are lost."""
        for packet in list(self._pending):
            self._lose(packet)

    def settled(self, finished: bool) -> Iterator[Picture]:
        """The next frames in order, as far as they are settled."""
        while (frame := self.next_frame) < self._stop_frame:
            if frame in self.skipped:
                self.skipped.remove(frame)
                self._last_arrived = max(frame, self._last_arrived)
                self.next_frame += 1
                continue
            pixels, packet = self._arrived.get(frame) or (None, self._index.frame_packets.item(frame))
            if packet >= self.next_packet or next(iter(self._pending), NEVER) <= packet:
                return
            if pixels is None and not finished and packet not in self._bad and packet < self.damaged_from:
                return  # a further frame of a packet, or one not yet counted
            self._arrived.pop(frame, None)
            self.next_frame += 1
            if pixels is None:
                self._damage(packet)
            is_damaged = packet >= self.damaged_from or packet in self._bad or frame >= self._doubtful_from
            if pixels is None or is_damaged:
                yield Picture(frame, pixels, MISSING if pixels is None else CONCEALED, self._stretch(frame))
            else:
                yield Picture(frame, pixels, GOOD)

    def _lose(self, packet: int) -> None:
        del self._pending[packet]
        self._damage(packet)

    def _damage(self, packet: int) -> None:
        if self._mode is Mode.QUICK:
            raise Surprise
        if self._mode is Mode.COUNTING:  # a lost picture would shift the count
            self._doubtful_from = min(self._doubtful_from, self.next_frame)
        if packet in self._disposable:
            self._bad.add(packet)
        else:
            self.damaged_from = min(self.damaged_from, packet)

    def _stretch(self, frame: int) -> range:
        packets = self._index.frame_packets
        if packets[frame] < self.damaged_from:
            return range(frame, frame + 1)
        near = self._index.packet_frames[self.damaged_from : self.damaged_from + 64]
        return range(int(near[near >= self._first_frame].min(initial=frame)), self._stop_frame)
