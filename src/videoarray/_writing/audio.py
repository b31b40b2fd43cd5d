"""The sound of a written file: which range belongs to the frames, and how it is encoded or copied."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._audio import blocks
from videoarray._audio.sound import (
    LAYOUTS,
    MOST_DRIFT_SECONDS,
    PlayedRange,
    SegmentSound,
    Sound,
    first_sample,
    frame_of,
    layout_of,
    played_ranges,
)
from videoarray._audio.track import AudioTrack, NoSound, borrowed_track
from videoarray._frame_source import FrameSource
from videoarray._model.wording import counted
from videoarray._reading.opened_video import Video
from videoarray._writing.timestamps import Timestamps

# By container: the usual codec, and the numbers of channels that it keeps in their order.
CODECS = {
    **dict.fromkeys(("mp4", "mov", "matroska"), ("aac", (1, 2, 3, 4, 5, 6, 8))),
    "webm": ("libopus", (1, 2, 3, 4, 6, 8)),
    "avi": ("pcm_s16le", (1, 2, 3, 4, 5, 6, 7, 8)),  # it cannot hide an encoder's delay
}
MOST_LOSSY_RATE = 96_000  # a higher one is for ultrasound, which a lossy codec would remove
EVEN_PACKET_CODECS = ("aac", "ac3", "eac3", "mp3")  # all their packets have the same number of samples
COPIED_CODECS = {"mov": EVEN_PACKET_CODECS, "mp4": (*EVEN_PACKET_CODECS, "opus")}
SURROUND_CODECS = ("aac", "aac_latm", "ac3", "eac3", "dts", "opus", "vorbis")
LEAST_SURROUND_CHANNELS = 6  # of the layouts that are written with a bass channel
LOSSY_BITS_PER_SAMPLE = 2
USUAL_RATE = 48_000
READ_SECONDS = 30  # of sound that is held in memory at once


class SoundRange(NamedTuple):
    """The part of a video's sound that goes with some frames. It is timed by the clock of the frames."""

    video: Video
    start_seconds: float
    duration_seconds: float

    @classmethod
    def of(cls, video: Video, frames: range) -> "SoundRange":
        """The time from when the first of the frames appears until the last of them ends."""
        start = video.times[frames[0]]
        end = video.times[frames.stop] if frames.stop < len(video) else video.times[0] + video.duration
        return cls(video, float(start), float(end - start))

    def samples(self, rate: int) -> range:
        """The numbers of its samples at this rate."""
        first = round(self.start_seconds * rate)
        return range(first, first + first_sample(self.duration_seconds, rate))


class SoundEncoding(NamedTuple):
    """The sound that is to be encoded into a file, and the codec for it."""

    sound: Sound  # at a rate that the codec takes
    sound_range: SoundRange
    codec: str


class AudioStream:
    """An audio stream in an open container. Its packets are muxed bit by bit, to keep up with the video's."""

    def __init__(self, stream: Any, packets: Iterator[Any]) -> None:
        self.stream = stream
        self._packets = packets
        self._reached_seconds = -np.inf

    def write_until(self, seconds: float) -> None:
        """Mux packets until one lies after this time, or none is left."""
        while self._reached_seconds <= seconds:
            packet = next(self._packets, None)
            if packet is None:
                return
            self._reached_seconds = packet.pts * float(packet.time_base)
            self.stream.container.mux_one(packet)


def sound_of_frames(source: FrameSource, container: str) -> Sound:
    """The sound of the video that the frames come from.

    Raises ValueError unless they are consecutive frames of a video with sound, and the container holds sound.
    """
    remedy = "Leave out audio=True."
    if container not in CODECS:
        raise ValueError(f"a {container.upper()} has no sound. Write .mp4, or leave out audio=True.")
    if source.video is None or source.numbers is None:
        raise ValueError(
            "these frames don't know their video, so they have no sound. Pass a VideoArray, or a selection "
            f"or frame-by-frame result of imread or apply. {remedy}"
        )
    sound = Sound(source.video)
    if (np.diff(source.numbers) != 1).any():
        raise ValueError(f"these frames skip, repeat or go back, so no stretch of sound is theirs. {remedy}")
    return sound


def range_of_frames(source: FrameSource, timestamps: Timestamps) -> SoundRange:
    """The range of sound for frames that passed `sound_of_frames`.

    Raises ValueError unless they are written at the times that they have in their video.
    """
    assert source.video is not None and source.numbers is not None
    video_times = source.video.times[source.numbers]
    written_edges = timestamps.seconds(len(source.numbers))
    written_times, written_end = written_edges[:-1], written_edges[-1]
    if np.abs(written_times - (video_times - video_times[0])).max() > MOST_DRIFT_SECONDS:
        raise ValueError(
            "these frames get other times than they have in their video, so its sound would not fit them. "
            "Leave out fps= and times=, or audio=True."
        )
    return SoundRange(source.video, float(video_times[0]), float(written_end))


def choose_encoding(sound: Sound, sound_range: SoundRange, container: str, lossless: bool) -> SoundEncoding:
    """Choose the codec and the rate for a sound. Raises `NoSound` if the container cannot hold it."""
    usual_codec, channel_counts = CODECS[container]
    fits_usual_codec = sound.rate <= MOST_LOSSY_RATE and sound.channels in channel_counts
    if (container == "webm" and not fits_usual_codec) or (
        container == "mp4" and sound.channels not in LAYOUTS
    ):
        channels = counted(sound.channels, "channel")
        raise NoSound(f".{container} cannot hold {channels} at {sound.rate} Hz. Write .mov.")
    if container == "webm":
        return SoundEncoding(sound.at_rate(USUAL_RATE), sound_range, usual_codec)
    is_lossy = not usual_codec.startswith("pcm")
    if lossless or not fits_usual_codec or (is_lossy and _would_lose_a_channel(sound)):
        return SoundEncoding(sound, sound_range, _lossless_codec(sound, container))
    codec_rates = av.Codec(usual_codec, "w").audio_rates
    if codec_rates and sound.rate not in codec_rates:
        sound = sound.at_rate(USUAL_RATE)
    return SoundEncoding(sound, sound_range, usual_codec)


def _lossless_codec(sound: Sound, container: str) -> str:
    """A codec that keeps every bit of the sound's samples."""
    has_32_bits = any(re.match("pcm_(f|s32)", codec) for codec in sound.codecs)
    if container == "mp4" and sound.channels <= 2 and not has_32_bits:
        return "alac"  # few players take plain samples in an MP4
    fits_16_bits = all(re.match("pcm_(s16|u8)", codec) for codec in sound.codecs)
    return "pcm_s16le" if fits_16_bits else "pcm_f32le"


def _would_lose_a_channel(sound: Sound) -> bool:
    """True if a lossy codec would keep only the bass of a fourth channel that may have more.

    Programs call any six channels 5.1, so that name counts only where a lossy codec has been at work already.
    """
    if sound.channels < LEAST_SURROUND_CHANNELS:
        return False
    for segment in sound.segments:
        with borrowed_track(segment.stream, segment.track_number) as track:
            channel_names = [channel.name for channel in track.layout.channels]
            if track.codec not in SURROUND_CODECS or channel_names[3:4] != ["LFE"]:
                return True
    return False


def add_encoded_stream(container: Any, encoding: SoundEncoding) -> AudioStream:
    """Add an audio stream to the container. Its sound is read and encoded as packets are asked for."""
    sound, sound_range, codec = encoding
    stream = container.add_stream(codec, sound.rate, layout=layout_of(sound.channels))
    context = stream.codec_context
    context.time_base = Fraction(1, sound.rate)
    if codec == "alac":
        context.format = "s32p"
    elif not codec.startswith("pcm"):
        context.bit_rate = LOSSY_BITS_PER_SAMPLE * min(sound.rate, USUAL_RATE) * sound.channels
    if codec == "libopus" and _would_lose_a_channel(sound):
        context.options = {"mapping_family": "255"}  # each channel is coded alone
    return AudioStream(stream, _encoded_packets(stream, sound, sound_range.samples(sound.rate)))


def _encoded_packets(stream: Any, sound: Sound, wanted: range) -> Iterator[Any]:
    """Read the `wanted` samples and encode them, with times that count from the first."""
    samples_per_read = READ_SECONDS * sound.rate
    samples_per_frame = sound.rate // 2
    for read_start in range(wanted.start, wanted.stop, samples_per_read):
        samples = sound.read(read_start, min(wanted.stop, read_start + samples_per_read))
        for offset in range(0, samples.shape[1], samples_per_frame):
            frame = frame_of(samples[:, offset : offset + samples_per_frame], sound.rate)
            frame.pts = read_start - wanted.start + offset
            frame.time_base = Fraction(1, sound.rate)
            yield from stream.encode(frame)
    yield from stream.encode(None)


def add_copied_stream(container: Any, sound_range: SoundRange, segment: SegmentSound) -> AudioStream:
    """Add an audio stream with the packets of one file as they are, for an edit list to trim.

    Where the packets cannot be copied, the sound is encoded again without loss.
    """
    format_name = container.format.name
    with borrowed_track(segment.stream, segment.track_number) as track:
        wanted = sound_range.samples(track.rate)
        played = list(played_ranges(segment, track, wanted.start, wanted.stop))
        if not _can_copy(track, played, wanted.start, format_name):
            sound = Sound(sound_range.video, only=segment)
            encoding = choose_encoding(sound, sound_range, format_name, lossless=True)
            return add_encoded_stream(container, encoding)
        stream = container.add_stream_from_template(track.stream, opaque=True)
        stream.time_base = Fraction(1, track.rate)
    (only_range,) = played
    return AudioStream(stream, _copied_packets(stream, segment, only_range.in_track))


def _can_copy(track: AudioTrack, played: list[PlayedRange], start: int, format_name: str) -> bool:
    """True if the container takes the track's packets, and one run of them plays from `start` on."""
    if track.codec not in COPIED_CODECS[format_name]:
        return False
    if len(played) != 1 or played[0].start != start:
        return False
    return not _changes_rate_or_channels(track, played[0].in_track)


def _changes_rate_or_channels(track: AudioTrack, samples: range) -> bool:
    """True if these samples do not all have the track's rate and channels, which an MP4 states only once."""
    if track.is_in_mp4 and track.codec in ("aac", "opus"):
        return False  # the header has settled them
    for block in blocks.blocks_between(track, samples.start, samples.stop):
        decoded = blocks.decode_block(track, block)
        if decoded.other_rates or decoded.had_other_channels:
            return True
    return False


def _copied_packets(stream: Any, segment: SegmentSound, wanted: range) -> Iterator[Any]:
    """Copy the packets that hold the track's `wanted` samples, and those before that a decoder needs.

    Their times count from the first wanted sample, so the earlier ones are negative.
    """
    last_position = -np.inf
    with borrowed_track(segment.stream, segment.track_number) as track:
        tick = Fraction(1, track.rate)
        earliest = wanted.start - int(track.preroll_samples) - 2 * track.most_packet_samples
        for block in blocks.blocks_between(track, earliest, wanted.stop):
            if track.codec in EVEN_PACKET_CODECS:
                sample_counts = np.full(len(block.packets), track.most_packet_samples)
            else:
                sample_counts = blocks.decode_block(track, block).sample_counts
            positions = blocks.packet_positions(track, block, sample_counts).tolist()
            for (_, original), position, sample_count in zip(
                block.packets, positions, sample_counts.tolist(), strict=True
            ):
                if not sample_count or not max(earliest, last_position) < position < wanted.stop:
                    continue
                last_position = position
                packet = av.Packet(bytes(original))
                packet.stream = stream
                packet.time_base = tick
                packet.is_keyframe = True
                packet.pts = packet.dts = position - wanted.start
                packet.duration = min(sample_count, wanted.stop - position)
                yield packet
