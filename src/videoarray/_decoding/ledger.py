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
OVERDUE_PACKETS = 200  # nor will one whose packet was fed so many packets ago
REORDERED_PACKETS = 64  # a packet is followed within so many by all that are shown before it


class Mode(enum.Enum):
    """How a cursor decodes, and so what its ledger does about the unexpected."""

    QUICK = enum.auto()  # anything unexpected raises UnexpectedOutput
    CAREFUL = enum.auto()  # damage is recorded
    COUNTING = enum.auto()  # and pictures are numbered as they come, since the index has their order wrong


class UnexpectedOutput(Exception):
    """The decoder did not do what the index expects."""


class PicturesOutOfOrder(UnexpectedOutput):
    """Undamaged pictures came in another order than the index has."""


class Picture(NamedTuple):
    """One frame's decoded pixels, or None if there are none, and how far they can be trusted."""

    frame: int
    pixels: av.VideoFrame | None
    status: int
    damage: range = range(0)  # the consecutive damaged frames that it is one of, as far as is known


class Ledger:
    """The record of the packets fed to a decoder since a keyframe, and of the pictures that came out.

    A packet is *disposable* if no other picture refers to its own. Damage to such a packet spoils one frame,
    and damage to any other spoils the pictures of all later packets too.
    """

    def __init__(self, index: Index, key: int, stop_frame: int, mode: Mode) -> None:
        self._index = index
        self._mode = mode
        self._first_frame = int(index.keyframes[key])
        self._stop_frame = stop_frame
        self.first_packet = int(index.key_packets[key])
        self.next_packet = self.first_packet  # to feed
        self.next_frame = self._first_frame  # to hand on
        self.skipped: set[int] = set()  # frames whose packets were not fed

        self._pending_packets: dict[int, None] = {}  # fed, with no picture out yet; oldest first
        # By frame: a picture that is out but not handed on, and the last packet that it waits for.
        self._arrived: dict[int, tuple[av.VideoFrame, int]] = {}
        self._highest_arrived_frame = self._first_frame - 1
        self._last_arrived_packet = -1

        self._disposable_packets: set[int] = set()
        self._damaged_disposable_packets: set[int] = set()
        self._first_damaged_packet = NEVER  # that is not disposable
        self._first_doubtful_frame = NEVER  # from here on, pictures may have the wrong numbers

    def skip(self, frame: int) -> None:
        """Record that the next packet, which shows `frame`, is not fed to the decoder."""
        self.skipped.add(frame)
        self.next_packet += 1

    def feed(self, is_disposable: bool) -> None:
        """Record that the next packet goes to the decoder, with any damage that the index knows of in it."""
        packet = self.next_packet
        self.next_packet += 1
        flags = self._index.packet_flags.item(packet)
        gives_picture = self._index.packet_frames.item(packet) >= self._first_frame or flags & EDITED_OUT
        if gives_picture:
            self._pending_packets[packet] = None
        # This comes before the packet is marked disposable, since what the hole took may not have been.
        if flags & FOLLOWS_HOLE and packet != self.first_packet:
            self._record_damage(packet)
        if is_disposable:
            self._disposable_packets.add(packet)
        if flags & INCOMPLETE:
            self.fail(packet)
        oldest_pending = next(iter(self._pending_packets), NEVER)
        if oldest_pending < packet - OVERDUE_PACKETS:
            self._give_up_on(oldest_pending)

    def fail(self, packet: int) -> None:
        """Record that a packet is faulty, unless nothing that is shown from this keyframe on needs it."""
        is_of_earlier_gop = 0 <= self._index.packet_frames[packet] < self._first_frame
        if not is_of_earlier_gop and not self._index.packet_flags[packet] & UNDECODABLE:
            self._record_damage(packet)

    def is_damaged_before(self, packet: int) -> bool:
        """True if starting to decode at this packet would have avoided some of the damage."""
        if self._first_damaged_packet == packet and packet != self.first_packet:
            return bool(self._index.packet_flags[packet] & FOLLOWS_HOLE)  # the hole lies before the packet
        return self._first_damaged_packet < packet

    def arrive(self, pixels: av.VideoFrame) -> None:
        """Record a picture that the decoder gave, under the number of its frame.

        Its pts is the number of its packet. A picture that shows no frame from this keyframe on is dropped.
        """
        index = self._index
        packet = pixels.pts
        was_pending = packet in self._pending_packets
        frame = -1
        if packet is not None and 0 <= packet < self.next_packet:
            frame = index.packet_frames.item(packet)
            if was_pending or frame < 0:
                self._pending_packets.pop(packet, None)
                if pixels.is_corrupt:
                    self.fail(packet)

        expected_frame = self._highest_arrived_frame + 1
        if was_pending:
            if frame < 0:  # an edit list hides it
                return
        elif self._is_further_frame_of_last_packet(expected_frame):
            frame = expected_frame
            packet = self._last_arrived_packet
        else:
            return
        assert packet is not None
        self._last_arrived_packet = packet

        if self._mode is Mode.COUNTING:
            frame = expected_frame
            packet = self.next_packet - 1
        elif frame != expected_frame:
            self._handle_wrong_order(frame, expected_frame)
        self._arrived[frame] = (pixels, packet)
        self._highest_arrived_frame = max(frame, self._highest_arrived_frame)
        if self._mode is Mode.CAREFUL:
            self._give_up_on_frames_before(frame - OVERTAKEN_FRAMES)

    def _is_further_frame_of_last_packet(self, frame: int) -> bool:
        """True if the index says that the packet of the last picture shows this frame as well."""
        index = self._index
        return 0 < frame < len(index) and index.frame_packets.item(frame) == self._last_arrived_packet

    def _handle_wrong_order(self, frame: int, expected_frame: int) -> None:
        """Deal with a picture that is not the next one: raise, unless damage or skipping explains it."""
        if frame < expected_frame:
            if not self._damaged_disposable_packets and self._first_damaged_packet == NEVER:
                raise PicturesOutOfOrder
            self._first_doubtful_frame = min(self._first_doubtful_frame, frame)
        elif self._mode is Mode.QUICK and not self.skipped.issuperset(range(expected_frame, frame)):
            raise UnexpectedOutput

    def finish(self) -> None:
        """Record that the decoder is drained, so that the pictures still pending are lost."""
        for packet in list(self._pending_packets):
            self._give_up_on(packet)

    def settled(self, is_drained: bool) -> Iterator[Picture]:
        """Yield the next frames in order, for as long as their status can no longer change.

        See Note [When a frame is settled]. Skipped frames are passed over.
        """
        while self.next_frame < self._stop_frame:
            frame = self.next_frame
            if frame in self.skipped:
                self.skipped.remove(frame)
                self._highest_arrived_frame = max(frame, self._highest_arrived_frame)
                self.next_frame += 1
                continue

            pixels: av.VideoFrame | None = None
            if frame in self._arrived:
                pixels, packet = self._arrived[frame]
            else:
                packet = self._index.frame_packets.item(frame)
            oldest_pending = next(iter(self._pending_packets), NEVER)
            if packet >= self.next_packet or oldest_pending <= packet:
                return
            is_damaged = packet >= self._first_damaged_packet or packet in self._damaged_disposable_packets
            if pixels is None and not is_drained and not is_damaged:
                return  # it may yet come: a further frame of a packet, or one not yet counted

            self._arrived.pop(frame, None)
            self.next_frame += 1
            if pixels is None:
                self._record_damage(packet)
                yield Picture(frame, None, MISSING, self._damaged_range(frame))
            elif is_damaged or frame >= self._first_doubtful_frame:
                yield Picture(frame, pixels, CONCEALED, self._damaged_range(frame))
            else:
                yield Picture(frame, pixels, GOOD)

    def _give_up_on_frames_before(self, frame: int) -> None:
        """Stop waiting for the pictures of all frames before this one."""
        for packet in list(self._pending_packets):
            if 0 <= self._index.packet_frames[packet] < frame:
                self._give_up_on(packet)

    def _give_up_on(self, packet: int) -> None:
        """Stop waiting for the picture of a pending packet, and count the packet as damaged."""
        del self._pending_packets[packet]
        self._record_damage(packet)

    def _record_damage(self, packet: int) -> None:
        """Mark a packet as damaged. A quick read raises instead, so that it is done again with care."""
        if self._mode is Mode.QUICK:
            raise UnexpectedOutput
        if self._mode is Mode.COUNTING:  # a lost picture would shift the count
            self._first_doubtful_frame = min(self._first_doubtful_frame, self.next_frame)
        if packet in self._disposable_packets:
            self._damaged_disposable_packets.add(packet)
        else:
            self._first_damaged_packet = min(self._first_damaged_packet, packet)

    def _damaged_range(self, frame: int) -> range:
        """The consecutive damaged frames that include `frame`.

        That is the frame alone, unless its damage spreads: then it is from the first frame reached by that
        damage to the end of the GOP.
        """
        first_damaged = self._first_damaged_packet
        if self._index.frame_packets[frame] < first_damaged:
            return range(frame, frame + 1)
        next_frames = self._index.packet_frames[first_damaged : first_damaged + REORDERED_PACKETS]
        earliest_frame = next_frames[next_frames >= self._first_frame].min(initial=frame)
        return range(int(earliest_frame), self._stop_frame)
