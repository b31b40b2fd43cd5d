"""Decode the pictures that are asked for, and start again with more care if the output is not as indexed.

Note [Rounds]
    Decoding a picture pushes Python's code out of the processor's caches, and lets another thread take the
    GIL. So pictures go in rounds: a few packets are prepared, then decoded, then checked. A round never goes
    past the last packet that the request is sure to need. A decoder with threads gets one packet a round,
    since they would stand idle while a whole round is converted.

Note [Skipped pictures]
    On the way to a frame, a read skips pictures that nothing refers to, but only those that the index knows
    to be out of order. Where timestamps stop showing the order late in a file, the index takes B-frames there
    for pictures in order, and skipping those would remove the one sign that the index is wrong. A flagged
    packet is never skipped either, since it may be the one sign of a hole.
"""

import contextlib
from bisect import bisect_left
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import av

from videoarray._decoding import alpha
from videoarray._decoding.decoder import Decoder, check_memory, make_packet, threads_for
from videoarray._decoding.ledger import NEVER, Ledger, Mode, Picture, PicturesOutOfOrder, UnexpectedOutput
from videoarray._decoding.packets import PacketsByDemuxing, PacketsByPosition
from videoarray._decoding.stream import Stream
from videoarray._model.status import GOOD
from videoarray._pixels import colour_tags

# The memory of a decoder: some pictures in any case, and more pictures and bytes for each of its threads.
HELD_PICTURES = 10
THREAD_PICTURES = 3
THREAD_BYTES = 2**21
# The size of a round. More pictures gain nothing, and crowd the caches themselves.
ROUND_BYTES = 2**24
MOST_ROUND_PACKETS = 8
READ_AHEAD_PACKETS = 300


class _UnsafeStart(Exception):
    """The keyframe that decoding began at turns out to depend on earlier packets."""


class _Request(NamedTuple):
    """What a caller wants from the GOPs that are being decoded, which says what may be skipped or dropped."""

    wanted: Container[int]  # frame numbers
    last_frame: int  # pictures from this one on are kept, wanted or not, since the next request may want them
    stop_packet: int  # on reaching this packet, the decoder is drained
    read_ahead_packet: int  # bytes may be fetched up to this packet


def bytes_of_decoder(stream: Stream, threads: int) -> int:
    """About how much memory a decoder of this stream holds if it has so many threads."""
    pictures = HELD_PICTURES + THREAD_PICTURES * threads
    return stream.picture_bytes * pictures + THREAD_BYTES * threads


class Cursor:
    """A decoder and its position in one stream. One thread uses it at a time.

    Its `Ledger` checks what the decoder gives against the index. `key` is always a keyframe's position in
    `Index.keyframes`.
    """

    def __init__(self, stream: Stream) -> None:
        header = stream.index.header
        self.stream = stream
        self._packets = PacketsByPosition(stream) if header.by_position else PacketsByDemuxing(stream)
        self._round_packets = max(1, min(MOST_ROUND_PACKETS, ROUND_BYTES // stream.picture_bytes))
        self._ready: dict[int, Picture] = {}  # checked, and wanted by this request or perhaps by the next

        # `_start` sets these.
        self._decoder: Decoder | None = None
        self._error_detector: Decoder | None = None  # a strict decoder that is fed the same packets
        self._ledger: Ledger | None = None  # None before the first start, and once the decoder is drained
        self._mode = Mode.QUICK
        self._key = 0  # at which decoding began
        self._is_fresh_start = False  # playing begins at that keyframe too
        self._stop_frame = 0  # it cannot reach this frame, or this packet, without a new start
        self._stop_packet = 0
        self._highest_frame_fed = -1
        self._may_reuse_decoder = False  # a flush makes it as good as new

        self._tag_changes = []
        self._side_data: dict[int, list[tuple[str, bytes]]] = {}  # by packet
        for entry in header.side_data:
            packet, kind, hex_data = entry
            if kind == colour_tags.KIND:
                self._tag_changes.append(entry)
            else:
                self._side_data.setdefault(packet, []).append((kind, bytes.fromhex(hex_data)))

    @property
    def decoder_bytes(self) -> int:
        """About how much memory its decoder holds."""
        return bytes_of_decoder(self.stream, self._decoder.threads if self._decoder else 0)

    def lacks_threads(self, threads: int) -> bool:
        """True if a new start with `threads` would give it more than it has. A careful read needs none."""
        if self._decoder is None or self._mode is not Mode.QUICK or self._decoder.threads >= threads:
            return False
        name = self.stream.index.header.decoder
        return self._decoder.threads < threads_for(name, self.stream.threaded_settings, threads)

    @property
    def next_frame(self) -> int | None:
        """The first frame that it has yet to decode; None if it must seek first."""
        return self._ledger.next_frame if self._ledger else None

    def distance(self, frame: int) -> int | None:
        """How many frames it must decode to give `frame`; None if it would have to seek."""
        if frame in self._ready:
            return 0
        ledger = self._ledger
        if ledger is None or not ledger.next_frame <= frame < self._stop_frame or frame in ledger.skipped:
            return None
        keyframe_packet = self.stream.index.key_packets[self.stream.key_for(frame)]
        if keyframe_packet > ledger.next_packet:  # a seek to there is cheaper than decoding on
            return None
        return frame - ledger.next_frame + 1

    def pictures(self, frames: Sequence[int], threads: int, *, reads_on: bool = False) -> Iterator[Picture]:
        """Yield the pictures of rising, distinct `frames`, each with its status.

        `reads_on` says that the next GOP is likely to follow, so the decoder is not drained at a GOP's end.
        """
        wanted = frames if isinstance(frames, range) else set(frames)
        run_stop_frame = 0
        for position, frame in enumerate(frames):
            if frame >= run_stop_frame:
                run_stop_frame = len(self.stream.index) if reads_on else self._end_of_run(frames, position)
                request = self._request_for_run(wanted, frames[-1], run_stop_frame)
            if frame not in self._ready:
                self._decode_with_retries(frame, request, threads)
            oldest_ready = next(iter(self._ready))
            while oldest_ready < frame:
                del self._ready[oldest_ready]
                oldest_ready = next(iter(self._ready))
            yield self._ready.pop(frame)

    def pictures_from(self, key: int, frames: Sequence[int], packets: int = NEVER) -> Iterator[Picture]:
        """Yield the pictures of consecutive `frames`, decoding at most so many `packets` from keyframe `key`.

        They end at the first output that the index does not predict: no earlier keyframe is tried.
        """
        stop_packet = min(NEVER, self.stream.index.key_packets.item(key) + packets)
        with contextlib.suppress(UnexpectedOutput, _UnsafeStart):
            for frame in frames:
                if frame == frames[0]:
                    self._start(frame, key, Mode.QUICK, 1)
                request = _Request(wanted=(), last_frame=frame, stop_packet=stop_packet, read_ahead_packet=0)
                self._decode_until(frame, request)
                if frame not in self._ready:
                    return
                yield self._ready.pop(frame)

    def _end_of_run(self, frames: Sequence[int], position: int) -> int:
        """Find how far to decode without a seek, from ``frames[position]`` on.

        That is up to the keyframe of the first GOP that holds none of the `frames`, or the stream's end.
        """
        if isinstance(frames, range) and frames.step == 1:
            return self.stream.stop_frame(frames[-1])
        stop_frame = self.stream.stop_frame(frames[position])
        while True:
            position = bisect_left(frames, stop_frame, position)
            if position == len(frames):
                return stop_frame
            next_gop_stop = self.stream.stop_frame(stop_frame)
            if frames[position] >= next_gop_stop:
                return stop_frame
            stop_frame = next_gop_stop

    def _request_for_run(self, wanted: Container[int], last_frame: int, run_stop_frame: int) -> _Request:
        """Work out the packets at which decoding and reading ahead end, for GOPs up to `run_stop_frame`."""
        stop_packet = self.stream.stop_packet(run_stop_frame - 1)
        last_wanted_packet = self.stream.index.frame_packets.item(min(last_frame, run_stop_frame - 1))
        read_ahead_packet = min(last_wanted_packet + READ_AHEAD_PACKETS, stop_packet)
        return _Request(wanted, last_frame, stop_packet, read_ahead_packet)

    def _decode_with_retries(self, frame: int, request: _Request, threads: int) -> None:
        """Decode until `frame` is ready, seeking if need be. Start again after each unexpected output."""
        stream = self.stream
        if self.distance(frame) is None:
            self._start(frame, stream.key_for(frame), Mode.QUICK, threads)
        is_first_failure = True
        while True:
            try:
                self._decode_until(frame, request)
            except _UnsafeStart:
                stream.distrusted.add(self._key)  # so `key_for` now gives an earlier one
                self._start(frame, stream.key_for(frame), self._mode, threads)
            except UnexpectedOutput as failure:
                key, mode = self._next_attempt(frame, failure, is_first_failure)
                self._start(frame, key, mode, 1)
                is_first_failure = False
            else:
                if frame not in self._ready:
                    raise AssertionError(f"frame {frame} was never settled")
                return

    def _next_attempt(
        self, frame: int, failure: UnexpectedOutput, is_first_failure: bool
    ) -> tuple[int, Mode]:
        """Choose the keyframe and the mode with which to try again for `frame`.

        The first careful attempt starts a GOP early, in case the keyframe leans on it. If that GOP is itself
        damaged it is no help, and the second starts at the keyframe. If pictures are out of order even then,
        the index has their order wrong, and the third counts them.
        """
        key = self.stream.key_for(frame)
        if self._mode is Mode.QUICK and key > 0 and is_first_failure and not self.stream.starts_afresh(key):
            return self._safe_key_before(key), Mode.CAREFUL
        if isinstance(failure, PicturesOutOfOrder) and self._key == key and self._mode is Mode.CAREFUL:
            return key, Mode.COUNTING
        return key, Mode.CAREFUL

    def _safe_key_before(self, key: int) -> int:
        """The latest of the four safe keyframes before `key` that no read has found unsafe, or else `key`."""
        safe_keys = self.stream.index.safe_keys
        earlier_keys: list[int] = safe_keys[: safe_keys.searchsorted(key)][-4:].tolist()
        for earlier_key in reversed(earlier_keys):
            if earlier_key not in self.stream.distrusted:
                return earlier_key
        return key

    def _start(self, frame: int, key: int, mode: Mode, threads: int) -> None:
        """Seek to keyframe `key` in order to decode `frame`: reset the decoder, and begin a new ledger."""
        stream = self.stream
        header = stream.index.header
        is_quick = mode is Mode.QUICK
        self._ready.clear()
        self._ledger = None
        self._is_fresh_start = stream.starts_afresh(key)

        threads = threads_for(header.decoder, stream.threaded_settings, threads)
        if self._decoder and self._decoder.threads == threads and is_quick and self._may_reuse_decoder:
            self._decoder.context.flush_buffers()
        else:
            self._decoder = self._new_decoder(threads, strict=is_quick)
        # A strict decoder gives no picture for a faulty packet. So a careful read takes its pictures from a
        # lenient one, and runs a strict one beside it to find the faults. H.264's marks its pictures instead.
        if is_quick or header.decoder == "h264":
            self._error_detector = None
        else:
            self._error_detector = self._new_decoder(1, strict=True)
        # See Note [Parameter sets]: a flush keeps them, which is right only if they never change.
        has_constant_parameters = (
            header.keys_inspected and len(header.preambles) == 1 and not header.side_data
        )
        self._may_reuse_decoder = is_quick and has_constant_parameters and not stream.needs_proof

        self._mode = mode
        self._key = key
        self._highest_frame_fed = -1
        self._stop_frame, self._stop_packet = stream.end_of_edit(frame)
        if not is_quick:  # the next GOP gets a quick attempt of its own
            self._stop_frame = stream.stop_frame(frame)
        self._ledger = Ledger(stream.index, key, self._stop_frame, mode)

    def _new_decoder(self, threads: int, strict: bool) -> Decoder:
        """Make a decoder, and show it the file's first packet if its codec needs that before any other."""
        stream = self.stream
        header = stream.index.header
        settings = stream.threaded_settings if threads > 1 else header.decoder_settings
        decoder = Decoder(header.decoder, settings, bytes.fromhex(header.extradata), threads, strict)
        if stream.syntax.needs_primer and not (stream.needs_proof and self._is_fresh_start):
            self._try_to_decode(decoder, make_packet(self._packets.primer(), -1, is_key=True))
            decoder.context.flush_buffers()
        return decoder

    def _decode_until(self, frame: int, request: _Request) -> None:
        """Feed the decoder rounds of packets until `frame` is ready, or the decoder is drained.

        See Note [Rounds]. A careful read goes a packet at a time, skips none, and stops at the GOP's end.
        """
        stream = self.stream
        index = stream.index
        ledger = self._ledger
        assert ledger is not None and self._decoder is not None
        if self._mode is Mode.QUICK:
            stop_packet = min(request.stop_packet, self._stop_packet)
            keyframe_packet = 0  # a quick ledger records no damage, so there is none to place
            skip_before_frame = request.last_frame if index.header.may_skip else 0
            round_packets = 1 if self._decoder.threads > 1 else self._round_packets
        else:
            stop_packet = min(stream.stop_packet(frame), self._stop_packet)
            keyframe_packet = index.key_packets.item(stream.key_for(frame))
            skip_before_frame = 0
            round_packets = 1
        wanted = request.wanted
        last_certain_frame = wanted[-1] if isinstance(wanted, range) and wanted.step == 1 else frame
        certain_stop_packet = min(stop_packet, index.frame_packets.item(last_certain_frame) + 1)

        while frame not in self._ready and self._ledger:
            is_at_end = ledger.next_packet >= stop_packet
            if is_at_end:
                self._drain(ledger)
            else:
                count = max(1, min(round_packets, certain_stop_packet - ledger.next_packet))
                packets = [self._next_packet(ledger, request, skip_before_frame) for _ in range(count)]
                self._decode(ledger, [packet for packet in packets if packet is not None])
            for picture in ledger.settled(is_at_end):
                is_wanted = picture.frame >= frame and picture.frame in wanted
                if is_wanted or picture.frame >= request.last_frame:
                    if ledger.is_damaged_before(keyframe_packet):
                        raise UnexpectedOutput  # starting a GOP early only brought in that GOP's damage
                    self._keep(picture)

    def _keep(self, picture: Picture) -> None:
        """Put a checked picture among the ready ones, with the colour tags that playing the file gives it.

        See Note [Changing colour tags]. Raises MemoryError if what seems damage is a lack of memory.
        """
        index = self.stream.index
        if picture.status != GOOD:
            check_memory(index.header.height * index.header.width)
        if self._tag_changes and picture.pixels is not None:
            packet = index.frame_packets.item(picture.frame)
            picture = picture._replace(pixels=colour_tags.restored(picture.pixels, packet, self._tag_changes))
        self._ready[picture.frame] = picture

    def _next_packet(self, ledger: Ledger, request: _Request, skip_before_frame: int) -> Any:
        """Read the next packet, enter it in the ledger, and return it ready for the decoder.

        Returns None if it is skipped: see Note [Skipped pictures].
        """
        stream = self.stream
        index = stream.index
        syntax = stream.syntax
        number = ledger.next_packet
        data = self._packets.get(number, max(request.read_ahead_packet, number + 1))

        frame = index.packet_frames.item(number)
        is_in_order = frame > self._highest_frame_fed
        if is_in_order:
            self._highest_frame_fed = frame
        elif (
            0 <= frame < skip_before_frame
            and frame not in request.wanted
            and not index.packet_flags.item(number)
            and syntax.is_disposable(data)
        ):
            ledger.skip(frame)
            return None

        # Only a careful ledger needs to know whether damage here would spread.
        ledger.feed(is_disposable=self._mode is not Mode.QUICK and syntax.is_disposable(data))
        # Decoders often take zeros for a picture.
        if syntax.has_hole(data) or (data.endswith(b"\0\0") and stream.hole_follows(number)):
            ledger.fail(number)

        side_data = self._side_data.get(number, [])
        coded_alpha = alpha.of_packet(stream.source, index, number)
        if number == ledger.first_packet:
            self._check_safe_start(data, coded_alpha)
            parameter_sets = bytes.fromhex(index.header.preambles[index.key_preambles[self._key]])
            data = parameter_sets + data
            side_data = self._side_data_in_force(number)
        if coded_alpha:
            side_data = [*side_data, (alpha.KIND, alpha.PREFIX + coded_alpha)]
        return make_packet(data, number, side_data, is_key=index.packet_is_key.item(number))

    def _check_safe_start(self, data: bytes, coded_alpha: bytes) -> None:
        """Raise `_UnsafeStart` if the header of the first packet, or of its alpha, refers to earlier ones."""
        if self._is_fresh_start:
            return
        # A header that does not say gives None.
        verdicts = (self.stream.syntax.starts_cleanly(part) for part in (data, coded_alpha) if part)
        if False in verdicts:
            raise _UnsafeStart

    def _side_data_in_force(self, number: int) -> list[tuple[str, bytes]]:
        """The latest side data of each kind up to packet `number`, such as a palette that a seek passed."""
        latest_by_kind: dict[str, bytes] = {}
        for packet, side_data in self._side_data.items():
            if packet <= number:
                latest_by_kind.update(side_data)
        return list(latest_by_kind.items())

    def _decode(self, ledger: Ledger, packets: list[Any]) -> None:
        """Decode one round of packets, and tell the ledger of the faults and of the pictures."""
        assert self._decoder is not None
        round_pictures: list[av.VideoFrame] = []
        for packet in packets:
            pictures = self._try_to_decode(self._decoder, packet)
            if pictures is None:
                if self._mode is Mode.QUICK:
                    raise UnexpectedOutput  # with threads, the error may be any recent packet's
                ledger.fail(packet.pts)
                continue
            if self._error_detector and self._try_to_decode(self._error_detector, packet) is None:
                ledger.fail(packet.pts)
            round_pictures += pictures
        for pixels in round_pictures:
            ledger.arrive(pixels)

    def _drain(self, ledger: Ledger) -> None:
        """Take the pictures that the decoder still holds back. After this the cursor must seek."""
        assert self._decoder is not None
        self._ledger = None
        self._error_detector = None
        self._packets.free_read_ahead()
        if self.stream.index.header.codec == "hevc":  # it can keep pictures through a flush
            self._may_reuse_decoder = False
        pictures = self._try_to_decode(self._decoder, None)
        if pictures is None and self._mode is Mode.QUICK:
            raise UnexpectedOutput
        for pixels in pictures or ():
            ledger.arrive(pixels)
        ledger.finish()

    def _try_to_decode(self, decoder: Decoder, packet: Any) -> list[av.VideoFrame] | None:
        """Return the pictures that a packet releases, or None if the decoder reports an error in the data."""
        try:
            return decoder.decode(packet)
        except av.FFmpegError as error:
            if decoder.threads == 1:  # else the next attempt, with one thread, needs less memory
                header = self.stream.index.header
                check_memory(header.height * header.width, error)
            return None
