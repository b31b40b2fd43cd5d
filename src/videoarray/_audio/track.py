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

FIRST_PACKETS = 8  # that are decoded when a track is opened
BATCH_PACKETS = 32
MOST_IDLE_TRACKS = 8
MOST_READ_AHEAD_BYTES = 2**23
# A flush does not reset these, or the noise that they make up, so each block gets a new decoder.
STATEFUL_CODECS = ("aac", "aac_latm", "ac3", "eac3", "amr_nb", "amr_wb")
REFUSES_SILENCE = ("amr_nb", "amr_wb")  # FFmpeg fails on their packets that stand for silence
KEEP_DELAY = {"flags2": "+skip_manual"}  # the decoder trims nothing, so a packet's samples lie at its time
# How long a decoder must run before it gives what it would have given from the start, to within a step of
# 16 bits. Opus's standard suggests 0.08 s, but hum and speech after a pause are still off after 0.4.
PREROLL_SECONDS = {"aac": 0.03, "ac3": 0.03, "opus": 0.6}
USUAL_PREROLL_SECONDS = 0.3
HE_AAC_PREROLL_SECONDS = 1
# AAC's Main profile predicts from earlier packets. One of its 30 groups of predictors is reset at least every
# 8 packets of 1024 samples.
MAIN_AAC_PREROLL_SAMPLES = (30 * 8 + 2) * 1024
# An MP3 frame's data may begin 255 bytes back, and below this rate a frame may hold as few as 3 of them.
LEAST_MPEG1_RATE, LOW_RATE_MP3_PREROLL_SECONDS = 32_000, 2.2
MOST_CLOCK_ERROR_SECONDS = 0.5
TimedPacket = tuple[float, Any]  # a packet's time in samples, as the file states it, and the packet


class NoSound(ValueError):
    """A video has no sound, or none that can be placed beside its frames."""


class AudioEdit(NamedTuple):
    """An entry of a track's edit list: the time on the file's clock during which it plays."""

    start_seconds: float
    stop_seconds: float
    shift_seconds: float  # added to a time on the file's clock, it gives that on the track's


class AudioTrack:
    """One audio stream of a file, with an open demuxer. The pool lends it to one thread at a time.

    Positions are in samples on the track's own clock, which is the file's unless it has an edit list.
    `number` is that of the stream in the container, or None for the main one.
    """

    first_packet_time: float  # as the file states it; infinite if there is no packet
    audible_start: float  # the first sample after the encoder's delay
    origin: float  # where the first packet that gives samples lies
    most_packet_samples: int  # among the first packets
    packet_unit_samples: int  # the lengths of the first packets are multiples of it

    def __init__(self, video_stream: Stream, number: int | None = None) -> None:
        self.video_stream = video_stream
        self.number = number
        self.is_in_mp4 = video_stream.index.header.container.startswith("mov")
        self._is_in_matroska = video_stream.index.header.container.startswith("matroska")
        self._open()
        context = self.stream.codec_context
        self.codec: str = context.codec.canonical_name
        self.rate: int = context.sample_rate
        self._stated_rate = self.rate  # it stays when `at_rate` changes `rate`
        self.layout: Any = context.layout
        self._check_clock()
        self.preroll_samples = self.rate * _preroll_seconds(self.codec, str(context.profile), self.rate)
        self._samples_per_tick: float = float(self.stream.time_base) * self.rate
        self._measure_start(list(islice(self._timed_packets(), FIRST_PACKETS)))
        self.edits = self._read_edits()

    @property
    def has_fine_clock(self) -> bool:
        """True if the packets' times can be exact to the sample."""
        return self._samples_per_tick <= 1 + 1e-9

    def at_rate(self, rate: int) -> "AudioTrack":
        """A view of the track with positions at another rate, for the parts of a broadcast that have it."""
        ratio = rate / self.rate
        view = copy.copy(self)
        view.rate = rate
        view.most_packet_samples = math.ceil(self.most_packet_samples * max(1, ratio))
        view.first_packet_time *= ratio
        view.audible_start *= ratio
        view.origin *= ratio
        view.preroll_samples *= ratio
        view._samples_per_tick *= ratio
        return view

    def _open(self) -> None:
        """Open a new demuxer at the start of the file, and find the audio `stream` in it."""
        header = self.video_stream.index.header
        options = {"ignore_editlist": "1"} if self.is_in_mp4 else {}
        file = SourceFile(self.video_stream.source, header.patches)
        demuxer_name = header.container.split(",")[0]
        self._demuxer = Demuxer(file, demuxer_name, skip_loop_filter="all", **options)
        container = self._demuxer.container
        self.stream: Any = (
            audio_stream_of(container) if self.number is None else container.streams[self.number]
        )
        self.stream.codec_context.options = dict(KEEP_DELAY)
        if self.is_in_mp4 or self._is_in_matroska:
            for stream in container.streams:
                stream.discard = Discard.default if stream.index == self.stream.index else Discard.all

    def _check_clock(self) -> None:
        """Raise `NoSound` if the file's clock restarts: its repaired frames then outlast what it states."""
        header = self.video_stream.index.header
        stated_seconds = (self._demuxer.container.duration or math.inf) / av.time_base
        is_repaired = header.times_repaired and header.container != "avi"
        if is_repaired and header.duration_seconds - stated_seconds > MOST_CLOCK_ERROR_SECONDS:
            raise NoSound(
                f"{self.video_stream.source.place}: its clock restarts, as in files that were joined, so its "
                "sound cannot be placed beside its frames. Open the parts as segments."
            )

    def _measure_start(self, packets: list[TimedPacket]) -> None:
        """Decode the track's first packets, to learn where its sound starts and how long a packet is."""
        self.first_packet_time = math.inf
        delay = 0
        if packets:
            self.first_packet_time, first_packet = packets[0]
            if not self.is_in_mp4:  # there, the edit list hides the delay
                delay, _ = delay_and_padding(first_packet)
        self.audible_start = self.origin = self.first_packet_time
        if delay:
            # FFmpeg has taken the delay off the packet's time, but rounded to the file's clock.
            delay_ticks = math.floor(delay / self._samples_per_tick + 0.5)
            self.audible_start += delay_ticks * self._samples_per_tick
            self.origin = self.audible_start - delay
        sample_counts = self._sample_counts(packets)
        first_sounding = next((number for number, count in enumerate(sample_counts) if count), 0)
        if first_sounding > 0:
            self.origin, _ = packets[first_sounding]
        self.most_packet_samples = max(sample_counts, default=0)
        # The last of them may end the track, and so be short.
        full_counts = sample_counts[:-1] if len(sample_counts) > 1 else sample_counts
        self.packet_unit_samples = math.gcd(*full_counts)

    def _sample_counts(self, packets: list[TimedPacket]) -> list[int]:
        """The number of samples that each packet gives when they are decoded in turn, or 0 if it fails."""
        decoder = self.fresh_decoder()
        counts = []
        for _, packet in packets:
            frames = []
            with contextlib.suppress(av.FFmpegError):
                frames = decoder.decode(packet)
            counts.append(sum(frame.samples for frame in frames))
        return counts

    def _read_edits(self) -> list[AudioEdit]:
        """The entries of the edit list that play sound at its normal speed.

        Without a list, one plays it all.
        """
        source = self.video_stream.source
        entries = mp4.Track(source.read, source.size, self.stream.id).edits() if self.is_in_mp4 else []
        if not entries:
            return [AudioEdit(-math.inf, math.inf, 0)]
        edits = []
        start_seconds = 0.0
        for entry in entries:
            is_open_ended = not entry.seconds and entry is entries[-1]
            stop_seconds = math.inf if is_open_ended else start_seconds + entry.seconds
            if entry.start_seconds is not None and entry.speed == 1:
                edits.append(AudioEdit(start_seconds, stop_seconds, entry.start_seconds - start_seconds))
            start_seconds = stop_seconds
        return edits

    def fresh_decoder(self) -> Any:
        """A decoder that remembers nothing of earlier packets."""
        context = self.stream.codec_context
        if self.codec not in STATEFUL_CODECS:
            context.flush_buffers()
            return context
        decoder: Any = av.CodecContext.create(context.name, "r")
        decoder.extradata = context.extradata
        decoder.sample_rate = self._stated_rate
        decoder.layout = self.layout
        decoder.options = dict(KEEP_DELAY)
        decoder.thread_count = 1
        return decoder

    def packets(self, start: float, stop: float) -> Iterator[TimedPacket]:
        """Iterate over the packets, from one that lies before the sample `start`, or else from the first.

        `stop` only says how far to read ahead. If a seek lands too late, it is tried again from further back.
        """
        file_bytes = self.video_stream.source.size
        file_seconds = self.video_stream.index.header.duration_seconds
        wanted_bytes = file_bytes * (stop - start) / self.rate / file_seconds
        read_ahead_bytes = int(min(max(wanted_bytes, BLOCK_BYTES), MOST_READ_AHEAD_BYTES))
        margin_seconds = 0.0 if self.is_in_mp4 else 0.5
        while True:
            is_at_start = self._go_to(start / self.rate - margin_seconds)
            self._demuxer.file.read_ahead = read_ahead_bytes
            packets = self._timed_packets()
            first = next(packets, None)
            if first is not None:
                first_time, _ = first
                if is_at_start or first_time < start:
                    return chain([first], packets)
            elif is_at_start:
                return packets
            margin_seconds = 4 * margin_seconds + 0.5

    def _go_to(self, seconds: float) -> bool:
        """Bring the demuxer near a time, or failing that to the start. Gives True if it is at the start."""
        is_at_start = seconds * self.rate <= self.first_packet_time
        can_seek = self.is_in_mp4 or not is_at_start
        if can_seek and self._seek(max(seconds, self.first_packet_time / self.rate)):
            return is_at_start
        self._open()
        return True

    def _seek(self, seconds: float) -> bool:
        """Seek to about this time on the track's clock, and give True if that worked.

        Only an MP4 is entered by the sound's own time. Most containers list only the video's keyframes, and
        some can be entered only by position, so for those the seek is to the frame that is shown then.
        """
        index = self.video_stream.index
        container = self._demuxer.container
        frame = int(index.times.searchsorted(seconds - index.header.start_seconds, "right")) - 1
        try:
            with self._demuxer.file.guarded():
                if self.is_in_mp4:
                    container.seek(
                        math.floor(seconds * self.rate / self._samples_per_tick), stream=self.stream
                    )
                elif frame < 0:
                    return False
                elif index.header.container in SEEKS_BY_BYTE:
                    position = int(index.packet_positions[: index.frame_packets[frame] + 1].max())
                    container.seek(max(0, position), unsupported_byte_offset=True)
                else:
                    self._seek_in_video(index.times.item(frame) + index.header.start_seconds)
        except av.FFmpegError:
            return False
        return True

    def _seek_in_video(self, seconds: float) -> None:
        """Seek to the video's last keyframe before a time on the file's clock.

        Matroska's demuxer can then pass over the packets up to that time, which is faster than yielding them.
        """
        container = self._demuxer.container
        video: Any = container.streams[self.video_stream.index.header.stream_position]
        ticks = round(seconds / float(video.time_base))
        discard = video.discard
        video.discard = Discard.default  # where a file lists no keyframes, the demuxer must see them
        try:
            container.seek(ticks, stream=video, any_frame=self._is_in_matroska)
        finally:
            video.discard = discard

    def _timed_packets(self) -> Iterator[TimedPacket]:
        """Yield the packets from where the demuxer stands, each with its time in samples.

        A packet with no pts follows the one before. It is dropped if no packet before it had a time.
        """
        next_time = math.nan
        for packet in self._demuxer.packets([self.stream], BATCH_PACKETS):
            time = next_time if packet.pts is None else packet.pts * self._samples_per_tick
            next_time = time + (packet.duration or 0) * self._samples_per_tick
            if not math.isnan(time):
                yield time, packet


def _preroll_seconds(codec: str, profile: str, rate: int) -> float:
    if "HE-" in profile:
        return HE_AAC_PREROLL_SECONDS
    if codec.startswith("aac") and profile == "Main":
        return MAIN_AAC_PREROLL_SAMPLES / rate
    if codec == "mp3" and rate < LEAST_MPEG1_RATE:
        return LOW_RATE_MP3_PREROLL_SECONDS
    if codec.startswith("pcm"):
        return 0
    return PREROLL_SECONDS.get(codec, USUAL_PREROLL_SECONDS)


def delay_and_padding(packet: Any) -> tuple[int, int]:
    """The encoder's delay and padding in samples, to drop from a packet's start on and from its end."""
    if not packet.has_sidedata("skip_samples"):
        return 0, 0
    delay, padding = struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))
    return delay, padding


@contextlib.contextmanager
def borrowed_track(video_stream: Stream, number: int | None = None) -> Iterator[AudioTrack]:
    """Lend an audio track of the file that holds `video_stream`: an idle one if there is one, or a new one.

    Afterwards it goes to the pool, unless the block failed or was interrupted.
    """
    video_stream.source.check_unchanged()
    token = video_stream.token

    def find_match(idle_tracks: list[AudioTrack]) -> AudioTrack | None:
        for track in idle_tracks:
            if track.video_stream.token == token and track.number == number:
                return track
        return None

    track = IDLE_TRACKS.take(find_match) or AudioTrack(video_stream, number)
    yield track
    IDLE_TRACKS.put(track, lambda idle_tracks: idle_tracks[:-MOST_IDLE_TRACKS])


IDLE_TRACKS: IdlePool[AudioTrack] = IdlePool()
