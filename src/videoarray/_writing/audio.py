"""The sound of a file that is written: which stretch belongs to the frames, and how it gets into the file."""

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
    Part,
    Sound,
    first_sample,
    frame_of,
    layout_of,
    stretches,
)
from videoarray._audio.track import NoSound, Track, borrowed
from videoarray._frame_source import FrameSource
from videoarray._reading.opened_video import Video
from videoarray._writing.timestamps import Timestamps

# By container: the usual codec, and the numbers of channels that it keeps in their order.
CODECS = {
    **dict.fromkeys(("mp4", "mov", "matroska"), ("aac", (1, 2, 3, 4, 5, 6, 8))),
    "webm": ("libopus", (1, 2, 3, 4, 6, 8)),
    "avi": ("pcm_s16le", (1, 2, 3, 4, 5, 6, 7, 8)),  # it cannot hide an encoder's delay
}
MOST_LOSSY_RATE = 96_000  # a higher one is for ultrasound, which a lossy codec would remove
EVEN_PACKETS = ("aac", "ac3", "eac3", "mp3")  # all their packets have the same number of samples
COPIED = {"mov": EVEN_PACKETS, "mp4": (*EVEN_PACKETS, "opus")}
SURROUND_CODECS = ("aac", "aac_latm", "ac3", "eac3", "dts", "opus", "vorbis")
LEAST_SURROUND_CHANNELS = 6  # of the layouts that are written with a bass channel
BITS_A_SAMPLE, USUAL_RATE, READ_SECONDS = 2, 48_000, 30


class Stretch(NamedTuple):
    """The sound that goes with some frames: `seconds` of it from `start`, on their video's clock."""

    video: Video
    start: float
    seconds: float

    @classmethod
    def of(cls, video: Video, frames: range) -> "Stretch":
        end = video.times[frames.stop] if frames.stop < len(video) else video.times[0] + video.duration
        return cls(video, float(video.times[frames[0]]), float(end - video.times[frames[0]]))


def check_frames(given: FrameSource, container: str) -> None:
    """Raise unless the frames are an unbroken stretch of a video with sound, and the container holds any."""
    remedy = "Leave out audio=True."
    if container not in CODECS:
        raise ValueError(f"a {container.upper()} has no sound. Write .mp4, or leave out audio=True.")
    if given.video is None or given.numbers is None:
        raise ValueError(
            "these frames don't know their video, so they have no sound. Pass a VideoArray, or a selection "
            f"or frame-by-frame result of imread or apply. {remedy}"
        )
    Sound(given.video)
    if (np.diff(given.numbers) != 1).any():
        raise ValueError(f"these frames skip, repeat or go back, so no stretch of sound is theirs. {remedy}")


def stretch_for(given: FrameSource, timestamps: Timestamps) -> Stretch:
    """For frames that passed `check_frames`. Raises ValueError unless they keep their video's times."""
    assert given.video is not None and given.numbers is not None
    own, written = given.video.times[given.numbers], timestamps.seconds(len(given.numbers))
    if np.abs(written[:-1] - (own - own[0])).max() > MOST_DRIFT_SECONDS:
        raise ValueError(
            "these frames get other times than they have in their video, so its sound would not fit them. "
            "Leave out fps= and times=, or audio=True."
        )
    return Stretch(given.video, float(own[0]), float(written[-1]))


class AudioStream:
    """An audio stream in an open container, which keeps up with the video's."""

    def __init__(self, stream: Any, packets: Iterator[Any]) -> None:
        self.stream, self._packets, self._reached = stream, packets, -np.inf

    def write_until(self, seconds: float) -> None:
        while self._reached <= seconds and (packet := next(self._packets, None)) is not None:
            self._reached = packet.pts * float(packet.time_base)
            self.stream.container.mux_one(packet)


def encoding_for(sound: Sound, container: str, lossless: bool) -> tuple[str, Sound]:
    """The codec, and the sound at a rate that it takes. Raises `NoSound` if the container has none for it."""
    usual, channel_counts = CODECS[container]
    fits = sound.rate <= MOST_LOSSY_RATE and sound.channels in channel_counts
    if (container == "webm" and not fits) or (container == "mp4" and sound.channels not in LAYOUTS):
        raise NoSound(f".{container} cannot hold {sound.channels} channel(s) at {sound.rate} Hz. Write .mov.")
    if container == "webm":
        return usual, sound.at_rate(USUAL_RATE)
    if fits and not lossless and (usual.startswith("pcm") or not _would_lose_a_channel(sound)):
        is_taken = sound.rate in (av.Codec(usual, "w").audio_rates or [sound.rate])
        return usual, sound if is_taken else sound.at_rate(USUAL_RATE)
    codecs = sound.codecs
    if container == "mp4" and sound.channels <= 2 and not any(re.match("pcm_(f|s32)", own) for own in codecs):
        return "alac", sound  # few players take plain samples in an MP4
    return "pcm_s16le" if all(re.match("pcm_(s16|u8)", own) for own in codecs) else "pcm_f32le", sound


def _would_lose_a_channel(sound: Sound) -> bool:
    """True if a lossy codec would keep only the bass of a fourth channel that may have more.

    Programs call any six channels 5.1, so that name counts only where a lossy codec has been at work already.
    """
    if sound.channels < LEAST_SURROUND_CHANNELS:
        return False
    for part in sound.parts:
        with borrowed(part.stream, part.track) as track:
            names = [channel.name for channel in track.layout.channels]
            if track.codec not in SURROUND_CODECS or names[3:4] != ["LFE"]:
                return True
    return False


def encoded(container: Any, stretch: Stretch, lossless: bool, only: Part | None = None) -> AudioStream:
    codec, sound = encoding_for(Sound(stretch.video, only=only), container.format.name, lossless)
    stream = container.add_stream(codec, sound.rate, layout=layout_of(sound.channels))
    context = stream.codec_context
    context.time_base = Fraction(1, sound.rate)
    if codec == "alac":
        context.format = "s32p"
    elif not codec.startswith("pcm"):
        context.bit_rate = BITS_A_SAMPLE * min(sound.rate, USUAL_RATE) * sound.channels
    if codec == "libopus" and _would_lose_a_channel(sound):
        context.options = {"mapping_family": "255"}  # each channel is coded alone

    def packets() -> Iterator[Any]:
        first, count = round(stretch.start * sound.rate), first_sample(stretch.seconds, sound.rate)
        for start in range(0, count, READ_SECONDS * sound.rate):
            samples = sound.read(first + start, first + min(count, start + READ_SECONDS * sound.rate))
            for at in range(0, samples.shape[1], step := sound.rate // 2):
                frame = frame_of(samples[:, at : at + step], sound.rate)
                frame.pts, frame.time_base = start + at, Fraction(1, sound.rate)
                yield from stream.encode(frame)
        yield from stream.encode(None)

    return AudioStream(stream, packets())


def copied(container: Any, stretch: Stretch, part: Part) -> AudioStream:
    """The packets of one file as they are, for an edit list to trim. Where that can't be, a lossless copy."""
    with borrowed(part.stream, part.track) as track:
        start, count = round(stretch.start * track.rate), first_sample(stretch.seconds, track.rate)
        played = list(stretches(part, track, start, start + count))
        is_one_run = track.codec in COPIED[container.format.name] and [one[0] for one in played] == [start]
        if not is_one_run or _changes(track, *(at + played[0][2] for at in played[0][:2])):
            return encoded(container, stretch, lossless=True, only=part)
        stream = container.add_stream_from_template(track.stream, opaque=True)
        stream.time_base = tick = Fraction(1, track.rate)
    ((_, stop, shift),) = played
    first, stop = start + shift, stop + shift

    def packets() -> Iterator[Any]:
        last = -np.inf
        with borrowed(part.stream, part.track) as track:
            earliest = first - int(track.preroll) - 2 * track.longest
            for block in blocks.blocks(track, earliest, stop):
                counts = np.full(len(block.packets), track.longest)
                counts = counts if track.codec in EVEN_PACKETS else blocks.decoded(track, block).counts
                places = blocks.placed(track, block, counts).tolist()
                for (_, old), place, length in zip(block.packets, places, counts.tolist(), strict=True):
                    if max(earliest, last) < place < stop and length:
                        packet, last = av.Packet(bytes(old)), place
                        packet.stream, packet.time_base, packet.is_keyframe = stream, tick, True
                        packet.pts = packet.dts = place - first
                        packet.duration = min(length, stop - place)
                        yield packet

    return AudioStream(stream, packets())


def _changes(track: Track, start: int, stop: int) -> bool:
    """True if these samples do not all have the track's rate and channels, which an MP4 states only once."""
    if track.video.index.header.container.startswith("mov") and track.codec in ("aac", "opus"):
        return False  # the header has settled them
    found = (blocks.decoded(track, block) for block in blocks.blocks(track, start, stop))
    return any(block.other_rates or block.is_converted for block in found)
