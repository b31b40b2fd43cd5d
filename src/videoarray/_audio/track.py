"""One file's audio packets, found by time, and what its header and first packets say of them."""

import contextlib
import copy
import math
import struct
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import av
from av.stream import Discard

from videoarray._bitstream import mp4
from videoarray._decoding.demuxer import BLOCK_BYTES, Demuxer, SourceFile
from videoarray._decoding.packets import SEEKS_BY_BYTE
from videoarray._decoding.stream import Stream
from videoarray._runtime.idle_pool import IdlePool
from videoarray._scanning.describe import audio_stream_of

FIRST_PACKETS, BATCH_PACKETS = 8, 32
MOST_IDLE, MOST_READ_AHEAD_BYTES = 8, 2**23
# A flush does not reset these, or the noise that they make up, so each block gets a new decoder.
KEEP_STATE = ("aac", "aac_latm", "ac3", "eac3", "amr_nb", "amr_wb")
KEEP_DELAY = {"flags2": "+skip_manual"}  # the decoder trims nothing, so a packet's samples lie at its time
# How long a decoder must run before it gives what it would have given from the start.
PREROLL_SECONDS, USUAL_PREROLL_SECONDS, SBR_PREROLL_SECONDS = {"aac": 0.03, "ac3": 0.03, "opus": 0.6}, 0.3, 1
MOST_CLOCK_ERROR_SECONDS = 0.5
Stamped = tuple[float, Any]  # a packet's time in samples, as the file states it, and the packet


class NoSound(ValueError):
    """A video has no sound, or none that can be placed beside its frames."""


class Edit(NamedTuple):
    """A stretch of the file's clock, in seconds, and what to add to it for the track's own."""

    start: float
    stop: float
    shift: float


class Track:
    """The sound of one file, with an open demuxer. The pool lends it to one thread at a time.

    Positions are in samples on the track's own clock, which is the file's unless it has an edit list.
    """

    def __init__(self, video: Stream, number: int | None = None) -> None:
        """`number` is that of its stream in the container. By default it is the main one."""
        self.video, self.number = video, number
        self._is_mp4 = video.index.header.container.startswith("mov")
        self._open()
        context = self.stream.codec_context
        self.codec: str = context.codec.canonical_name
        self.rate: int = context.sample_rate
        self._stated_rate = self.rate
        self.layout: Any = context.layout
        self._check_clock()
        seconds = PREROLL_SECONDS.get(self.codec, USUAL_PREROLL_SECONDS * (not self.codec.startswith("pcm")))
        self.preroll = self.rate * (SBR_PREROLL_SECONDS if "HE-" in str(context.profile) else seconds)
        self._scale: float = float(self.stream.time_base) * self.rate
        self._look_at_start(list(islice(self._stamped(), FIRST_PACKETS)))
        self.edits = self._edits()

    def at_rate(self, rate: int) -> "Track":
        """A view with positions at another rate, for the stretches of a broadcast that have it."""
        view, ratio = copy.copy(self), rate / self.rate
        view.rate, view.longest = rate, math.ceil(self.longest * max(1, ratio))
        view.first, view.start, view.origin = self.first * ratio, self.start * ratio, self.origin * ratio
        view.preroll, view._scale = self.preroll * ratio, self._scale * ratio
        return view

    def _open(self) -> None:
        header = self.video.index.header
        options = {"ignore_editlist": "1"} if self._is_mp4 else {}
        file = SourceFile(self.video.source, header.patches)
        self._demuxer = Demuxer(file, header.container.split(",")[0], skip_loop_filter="all", **options)
        container = self._demuxer.container
        self.stream: Any = (
            audio_stream_of(container) if self.number is None else container.streams[self.number]
        )
        self.stream.codec_context.options = dict(KEEP_DELAY)
        for other in self._demuxer.container.streams if self._is_mp4 else ():
            other.discard = Discard.default if other.index == self.stream.index else Discard.all

    def _check_clock(self) -> None:
        header, container = self.video.index.header, self._demuxer.container
        stated = (container.duration or math.inf) / av.time_base
        is_repaired = header.times_repaired and header.container != "avi"
        if is_repaired and header.duration_seconds - stated > MOST_CLOCK_ERROR_SECONDS:
            raise NoSound(
                f"{self.video.source.place}: its clock restarts, as in files that were joined, so its sound "
                "cannot be placed beside its frames. Open the parts as segments."
            )

    def _look_at_start(self, packets: list[Stamped]) -> None:
        """Find `start`, the first sample to be heard, and `origin`, where the first decoded packet lies."""
        self.first = self.start = self.origin = packets[0][0] if packets else math.inf
        if packets and not self._is_mp4 and (delay := trims_of(packets[0][1])[0]):
            # FFmpeg has taken the delay off the packet's time, but rounded to the file's clock.
            self.start += math.floor(delay / self._scale + 0.5) * self._scale
            self.origin = self.start - delay
        decoder, counts = self.decoder(), []
        for _, packet in packets:
            frames = []
            with contextlib.suppress(av.FFmpegError):
                frames = decoder.decode(packet)
            counts.append(sum(frame.samples for frame in frames))
        if silent := next((at for at, count in enumerate(counts) if count), 0):
            self.origin = packets[silent][0]
        self.longest, self.packet_samples = max(counts, default=0), math.gcd(*counts[:-1] or counts)

    def _edits(self) -> list[Edit]:
        source, edits, at = self.video.source, [], 0.0
        listed = mp4.Track(source.read, source.size, self.stream.id).edits() if self._is_mp4 else []
        for edit in listed:
            seconds = edit.seconds or (math.inf if edit is listed[-1] else 0)
            if edit.start_seconds is not None and edit.speed == 1:
                edits.append(Edit(at, at + seconds, edit.start_seconds - at))
            at += seconds
        return edits if listed else [Edit(-math.inf, math.inf, 0)]

    def decoder(self) -> Any:
        """A decoder that remembers nothing."""
        own = self.stream.codec_context
        if self.codec not in KEEP_STATE:
            own.flush_buffers()
            return own
        new: Any = av.CodecContext.create(own.name, "r")
        new.extradata, new.sample_rate, new.layout = own.extradata, self._stated_rate, self.layout
        new.options, new.thread_count = dict(KEEP_DELAY), 1
        return new

    def packets(self, start: float, stop: float) -> Iterator[Stamped]:
        """The packets from one that lies before `start`, or from the first. They are wanted up to `stop`."""
        header, size = self.video.index.header, self.video.source.size
        wanted = size * (stop - start) / self.rate / header.duration_seconds
        back = 0.0 if self._is_mp4 else 0.5
        while True:
            seconds = start / self.rate - back
            at_start = seconds * self.rate <= self.first
            if (at_start and not self._is_mp4) or not self._seek(max(seconds, self.first / self.rate)):
                self._open()
                at_start = True
            self._demuxer.file.read_ahead = int(min(max(wanted, BLOCK_BYTES), MOST_READ_AHEAD_BYTES))
            first = next(coming := self._stamped(), None)
            if at_start or (first and first[0] < start):
                return chain([first], coming) if first else coming
            back = 4 * back + 0.5

    def _seek(self, seconds: float) -> bool:
        """Most containers list only the video's keyframes, and some can be entered only by position."""
        index, container = self.video.index, self._demuxer.container
        frame = int(index.times.searchsorted(seconds - index.header.start_seconds, "right")) - 1
        try:
            with self._demuxer.file.guarded():
                if self._is_mp4:
                    container.seek(math.floor(seconds * self.rate / self._scale), stream=self.stream)
                elif frame < 0:
                    return False
                elif index.header.container in SEEKS_BY_BYTE:
                    position = int(index.packet_positions[: index.frame_packets[frame] + 1].max())
                    container.seek(max(0, position), unsupported_byte_offset=True)
                else:
                    video: Any = container.streams[index.header.stream_position]
                    seconds = index.times.item(frame) + index.header.start_seconds
                    container.seek(round(seconds / float(video.time_base)), stream=video)
        except av.FFmpegError:
            return False
        return True

    def _stamped(self) -> Iterator[Stamped]:
        following = math.nan
        for packet in self._demuxer.packets([self.stream], BATCH_PACKETS):
            stamp = following if packet.pts is None else packet.pts * self._scale
            following = stamp + (packet.duration or 0) * self._scale
            if stamp == stamp:
                yield stamp, packet

    @property
    def has_fine_clock(self) -> bool:
        return self._scale <= 1 + 1e-9


def trims_of(packet: Any) -> tuple[int, int]:
    """The samples of a packet, and of those after it, that are the encoder's delay, and its padding."""
    if not packet.has_sidedata("skip_samples"):
        return 0, 0
    delay, padding = struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))
    return delay, padding


@contextlib.contextmanager
def borrowed(video: Stream, number: int | None = None) -> Iterator[Track]:
    """One of the file's tracks. One that fails or is interrupted is dropped."""
    video.source.check_unchanged()
    key = video.token, number
    track = IDLE_TRACKS.take(
        lambda idle: next((one for one in idle if (one.video.token, one.number) == key), None)
    )
    yield (track := track or Track(video, number))
    IDLE_TRACKS.put(track, lambda idle: idle[:-MOST_IDLE])


IDLE_TRACKS: IdlePool[Track] = IdlePool()
