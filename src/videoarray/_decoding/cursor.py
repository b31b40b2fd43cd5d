"""Decode the pictures that are asked for, starting again with more care where the stream surprises.

Note [Rounds]
    Decoding a picture pushes Python's code out of the processor's caches, and lets another thread take the
    GIL. So pictures go in rounds: a few packets are prepared, then decoded, then checked. A round never goes
    past the last packet that the request is sure to need. A decoder with threads gets one packet a round,
    since they would stand idle while a whole round is converted.
"""

import contextlib
from bisect import bisect_left
from collections.abc import Container, Iterator, Sequence
from typing import Any

import av

from videoarray._decoding import alpha
from videoarray._decoding.decoder import Decoder, check_memory, make_packet, threads_for
from videoarray._decoding.ledger import NEVER, Ledger, Misordered, Mode, Picture, Surprise
from videoarray._decoding.packets import PacketsByDemuxing, PacketsByPosition
from videoarray._decoding.stream import Stream
from videoarray._pixels import colour_tags

Wanted = Container[int]  # frame numbers
HELD_PICTURES, THREAD_PICTURES, THREAD_BYTES = 10, 3, 2**21  # by a decoder, and more for each of its threads
READ_AHEAD_PACKETS = 300
ROUND_BYTES, MOST_ROUND_PACKETS = 2**24, 8  # more pictures gain nothing, and crowd the caches themselves


class _UnsafeStart(Exception):
    """The keyframe that decoding began at turns out to depend on earlier packets."""


class Cursor:
    """A decoder and its position in one stream. One thread uses it at a time."""

    def __init__(self, stream: Stream) -> None:
        self.stream, header = stream, stream.index.header
        self._packets = PacketsByPosition(stream) if header.by_position else PacketsByDemuxing(stream)
        self._ready: dict[int, Picture] = {}  # settled, and wanted by this request or perhaps by the next
        self._decoder: Decoder | None = None
        self._witness: Decoder | None = None
        self._ledger: Ledger | None = None
        self._mode, self._key, self._stop_frame, self._highest_fed = Mode.QUICK, 0, 0, -1
        self._stop_packet, self._is_fresh_start, self._reusable = 0, False, False
        self._round_packets = max(1, min(MOST_ROUND_PACKETS, ROUND_BYTES // stream.picture_bytes))
        self._side_data: dict[int, list[tuple[str, bytes]]] = {}
        for packet, kind, data in header.side_data:
            if kind != colour_tags.KIND:
                self._side_data.setdefault(packet, []).append((kind, bytes.fromhex(data)))
        self._tag_changes = [entry for entry in header.side_data if entry[1] == colour_tags.KIND]

    @property
    def decoder_bytes(self) -> int:
        """About how much memory its decoder holds."""
        threads = self._decoder.threads if self._decoder else 0
        pictures = HELD_PICTURES + THREAD_PICTURES * threads
        return self.stream.picture_bytes * pictures + THREAD_BYTES * threads

    @property
    def next_frame(self) -> int | None:
        """The first frame that it has yet to decode; None if it must seek first."""
        return self._ledger.next_frame if self._ledger else None

    def distance(self, frame: int) -> int | None:
        """How many frames it must decode to give `frame`; None if it would have to seek."""
        if frame in self._ready:
            return 0
        ledger, index = self._ledger, self.stream.index
        if ledger is None or not ledger.next_frame <= frame < self._stop_frame or frame in ledger.skipped:
            return None
        if index.key_packets[self.stream.key_for(frame)] > ledger.next_packet:
            return None
        return frame - ledger.next_frame + 1

    def pictures(self, frames: Sequence[int], threads: int, *, reads_on: bool = False) -> Iterator[Picture]:
        """The pictures of rising, distinct `frames`. With `reads_on`, the next GOP is likely to follow."""
        index, wanted = self.stream.index, frames if isinstance(frames, range) else set(frames)
        stop_frame = 0
        for at, frame in enumerate(frames):
            if frame >= stop_frame:
                stop_frame = len(index) if reads_on else self._end_of_run(frames, at)
                stop = self.stream.stop_packet(stop_frame - 1)
                reach = index.frame_packets.item(min(frames[-1], stop_frame - 1)) + READ_AHEAD_PACKETS
            if frame not in self._ready:
                self._reach(frame, wanted, frames[-1], stop, min(reach, stop), threads)
            while (oldest := next(iter(self._ready))) < frame:
                del self._ready[oldest]
            yield self._ready.pop(frame)

    def pictures_from(self, key: int, frames: Sequence[int], packets: int = NEVER) -> Iterator[Picture]:
        """The pictures of consecutive `frames`, from at most so many `packets` of this keyframe on.

        They end at the first surprise: nothing earlier is tried.
        """
        stop = min(NEVER, self.stream.index.key_packets.item(key) + packets)
        with contextlib.suppress(Surprise, _UnsafeStart):
            for frame in frames:
                if frame == frames[0]:
                    self._start(frame, key, Mode.QUICK, 1)
                self._decode_until(frame, (), frame, stop, 0)
                if frame not in self._ready:
                    return
                yield self._ready.pop(frame)

    def _end_of_run(self, frames: Sequence[int], at: int) -> int:
        """The safe keyframe at which the frames from `at` on first leave a whole GOP out."""
        stop = self.stream.stop_frame(frames[at])
        if isinstance(frames, range) and frames.step == 1:
            return self.stream.stop_frame(frames[-1])
        while (at := bisect_left(frames, stop, at)) < len(frames):
            if frames[at] >= (following := self.stream.stop_frame(stop)):
                break
            stop = following
        return stop

    def _reach(self, frame: int, wanted: Wanted, keep_from: int, stop: int, reach: int, threads: int) -> None:
        """Decode until `frame` is kept, with more care after each surprise.

        The first careful attempt starts a GOP early, in case the keyframe leans on it. If that GOP is itself
        damaged it is no help, and the second starts at the keyframe.
        """
        stream, surprises = self.stream, 0
        if self.distance(frame) is None:
            self._start(frame, stream.key_for(frame), Mode.QUICK, threads)
        while True:
            try:
                self._decode_until(frame, wanted, keep_from, stop, reach)
            except _UnsafeStart:
                stream.distrusted.add(self._key)
                self._start(frame, stream.key_for(frame), self._mode, threads)
            except Surprise as surprise:
                surprises += 1
                key = stream.key_for(frame)
                if self._mode is Mode.QUICK and key > 0 and surprises == 1 and not stream.starts_afresh(key):
                    self._start(frame, self._earlier(key), Mode.CAREFUL, 1)
                elif isinstance(surprise, Misordered) and self._key == key and self._mode is Mode.CAREFUL:
                    self._start(frame, key, Mode.COUNTING, 1)
                else:
                    self._start(frame, key, Mode.CAREFUL, 1)
            else:
                if frame not in self._ready:
                    raise AssertionError(f"frame {frame} was never settled")
                return

    def _earlier(self, key: int) -> int:
        safe = self.stream.index.safe_keys
        earlier = [k for k in safe[: safe.searchsorted(key)][-4:].tolist() if k not in self.stream.distrusted]
        return int(earlier[-1]) if earlier else key

    def _start(self, frame: int, key: int, mode: Mode, threads: int) -> None:
        index, header = self.stream.index, self.stream.index.header
        quick = mode is Mode.QUICK
        self._ready.clear()
        self._ledger, self._is_fresh_start = None, self.stream.starts_afresh(key)
        threads = threads_for(header.decoder, self.stream.threaded_settings, threads)
        if self._decoder and self._decoder.threads == threads and quick and self._reusable:
            self._decoder.context.flush_buffers()
        else:
            self._decoder = self._new_decoder(threads, strict=quick)
        # A strict decoder gives no picture for a faulty packet, so one decodes beside the lenient one.
        self._witness = None if quick or header.decoder == "h264" else self._new_decoder(1, strict=True)
        # See Note [Parameter sets]: a flush keeps them, which is right only if they never change.
        never_change = header.keys_inspected and len(header.preambles) == 1 and not header.side_data
        self._reusable = quick and never_change and not self.stream.needs_proof
        self._mode, self._key, self._highest_fed = mode, key, -1
        self._stop_frame, self._stop_packet = self.stream.end_of_edit(frame)
        if not quick:
            self._stop_frame = self.stream.stop_frame(frame)
        self._ledger = Ledger(index, key, self._stop_frame, mode)

    def _new_decoder(self, threads: int, strict: bool) -> Decoder:
        header = self.stream.index.header
        settings = self.stream.threaded_settings if threads > 1 else header.decoder_settings
        decoder = Decoder(header.decoder, settings, bytes.fromhex(header.extradata), threads, strict)
        if self.stream.syntax.needs_primer and not (self.stream.needs_proof and self._is_fresh_start):
            self._try(decoder, make_packet(self._packets.primer(), -1, is_key=True))
            decoder.context.flush_buffers()
        return decoder

    def _decode_until(self, frame: int, wanted: Wanted, keep_from: int, stop: int, reach: int) -> None:
        ledger, index = self._ledger, self.stream.index
        assert ledger is not None and self._decoder is not None
        careful = self._mode is not Mode.QUICK
        stop = min(self.stream.stop_packet(frame) if careful else stop, self._stop_packet)
        own_key = index.key_packets.item(self.stream.key_for(frame)) if careful else 0
        sure = wanted[-1] if isinstance(wanted, range) and wanted.step == 1 else frame
        needed = min(stop, index.frame_packets.item(sure) + 1)
        skip_before = keep_from if index.header.may_skip and not careful else 0
        round_packets = 1 if careful or self._decoder.threads > 1 else self._round_packets
        while frame not in self._ready and self._ledger:
            if finished := ledger.next_packet >= stop:
                self._drain(ledger)
            else:
                count = max(1, min(round_packets, needed - ledger.next_packet))
                packets = [self._next_packet(ledger, wanted, skip_before, reach) for _ in range(count)]
                self._decode(ledger, [packet for packet in packets if packet is not None])
            for picture in ledger.settled(finished):
                if picture.frame >= keep_from or (picture.frame >= frame and picture.frame in wanted):
                    if ledger.is_damaged_before(own_key):
                        raise Surprise
                    if picture.status:
                        check_memory(index.header.height * index.header.width)
                    self._ready[picture.frame] = self._as_played(picture) if self._tag_changes else picture

    def _as_played(self, picture: Picture) -> Picture:
        """The picture with the colour tags that playing gives it: see Note [Changing colour tags]."""
        pixels, packet = picture.pixels, self.stream.index.frame_packets.item(picture.frame)
        return picture._replace(pixels=pixels and colour_tags.restored(pixels, packet, self._tag_changes))

    def _next_packet(self, ledger: Ledger, wanted: Wanted, skip_before: int, reach: int) -> Any:
        """The next packet, entered in the ledger and ready for the decoder; None if it is skipped."""
        stream, number = self.stream, ledger.next_packet
        index, syntax = stream.index, stream.syntax
        data = self._packets.get(number, max(reach, number + 1))
        shown = index.packet_frames.item(number)
        if shown > self._highest_fed:
            self._highest_fed = shown
        # Only pictures that the index knows to be out of order are skipped: see ARCHITECTURE.md.
        elif (
            0 <= shown < skip_before
            and shown not in wanted
            and not index.packet_flags.item(number)  # it may be the one sign of a hole
            and syntax.is_disposable(data)
        ):
            ledger.skip(shown)
            return None
        ledger.feed(self._mode is not Mode.QUICK and syntax.is_disposable(data))
        # Decoders often take zeros for a picture.
        if syntax.has_hole(data) or (data.endswith(b"\0\0") and stream.hole_follows(number)):
            ledger.fail(number)
        side_data = self._side_data.get(number, [])
        coded_alpha = alpha.of_packet(stream.source, index, number)
        if number == ledger.first_packet:
            verdicts = (syntax.starts_cleanly(part) for part in (data, coded_alpha) if part)
            if not self._is_fresh_start and False in verdicts:
                raise _UnsafeStart
            data = bytes.fromhex(index.header.preambles[index.key_preambles[self._key]]) + data
            latest = {k: v for packet, items in self._side_data.items() if packet <= number for k, v in items}
            side_data = list(latest.items())
        if coded_alpha:
            side_data = [*side_data, (alpha.KIND, alpha.PREFIX + coded_alpha)]
        return make_packet(data, number, side_data, is_key=index.packet_is_key.item(number))

    def _decode(self, ledger: Ledger, packets: list[Any]) -> None:
        assert self._decoder is not None
        pictures: list[av.VideoFrame] = []
        for packet in packets:
            found = self._try(self._decoder, packet)
            if found is None and self._mode is Mode.QUICK:
                raise Surprise  # with threads, the error may be any recent packet's
            if found is None or (self._witness and self._try(self._witness, packet) is None):
                ledger.fail(packet.pts)
            pictures += found or ()
        for pixels in pictures:
            ledger.arrive(pixels)

    def _drain(self, ledger: Ledger) -> None:
        assert self._decoder is not None
        self._ledger = self._witness = None
        self._packets.rest()
        self._reusable &= self.stream.index.header.codec != "hevc"  # it can keep pictures through a flush
        pictures = self._try(self._decoder, None)
        if pictures is None and self._mode is Mode.QUICK:
            raise Surprise
        for pixels in pictures or ():
            ledger.arrive(pixels)
        ledger.finish()

    def _try(self, decoder: Decoder, packet: Any) -> list[av.VideoFrame] | None:
        try:
            return decoder.decode(packet)
        except av.FFmpegError as error:
            if decoder.threads == 1:  # else the next attempt, with one thread, needs less
                check_memory(self.stream.index.header.height * self.stream.index.header.width, error)
            return None
