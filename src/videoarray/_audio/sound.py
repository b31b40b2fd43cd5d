"""The sound of a whole video, on the clock of its frames. Sample `k` is heard at ``k / rate`` seconds."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._audio import blocks
from videoarray._audio.blocks import Samples
from videoarray._audio.track import NoSound, Track, borrowed
from videoarray._decoding.stream import Stream
from videoarray._model.errors import DecodeError
from videoarray._model.facts import Audio
from videoarray._model.wording import clock
from videoarray._reading import policy
from videoarray._reading.opened_video import Video
from videoarray._runtime.look_ahead import map_in_order
from videoarray._runtime.threads import check_wanted, divide_threads

MOST_DRIFT_SECONDS = 1.5e-3  # by which given timestamps may leave the file's own, but for a constant
PIECE_SECONDS = 60  # of a long stretch, whose pieces are read side by side
JOIN_SECONDS = 1  # how far one segment's sound may reach into the next one's frames
MOST_RATE = 10**7  # a second of sound is resampled at once where two rates have no common divisor
FILTER_SAMPLES = 64  # the reach of the resampler's filter, at the lower rate
LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}


class Part(NamedTuple):
    """One file's share of the video's clock, in seconds, and what to add to that clock for the file's."""

    stream: Stream
    start: float
    stop: float
    shift: float
    track: int | None = None  # the number of an audio stream, if it is not to be the main one


class Sound:
    """A video's sound at one rate. Making it raises ValueError if there is none that fits the frames."""

    def __init__(self, video: Video, rate: int | None = None, only: Part | None = None) -> None:
        """By default it is the main track of every file."""
        if not (audio := video.audio):
            raise NoSound(f"{video.name} has no sound. info.audio tells whether a video has any.")
        if rate is not None and rate > MOST_RATE:
            raise ValueError(f"rate must be at most {MOST_RATE} samples a second, not {rate}")
        self.parts = [part for part, has in zip(_parts(video), video.audios, strict=True) if has]
        if only:
            with borrowed(only.stream, only.track) as track:
                audio, self.parts = Audio(track.rate, track.layout.nb_channels, track.codec), [only]
        self.video, self.rate, self.channels, self._only = video, rate or audio.rate, audio.channels, only
        self.codecs = {audio.codec} if only else {own.codec for own in video.audios if own}

    def at_rate(self, rate: int) -> "Sound":
        return Sound(self.video, rate, self._only)

    def sample_at(self, seconds: float) -> int:
        """The first sample at or after a time."""
        if abs(seconds) * self.rate >= 2**62:
            raise ValueError(f"start and stop must be times that a sample can have, not {seconds:g} s")
        return first_sample(seconds, self.rate)

    def read(self, start: int, stop: int) -> Samples:
        out = np.zeros((self.channels, stop - start), np.float32)
        pieces, step = [], PIECE_SECONDS * self.rate
        for part in self.parts:
            begin, end = _within(start, stop, part.start, part.stop, self.rate)
            pieces += [
                (part, at, out[:, at - start : min(at + step, end) - start]) for at in range(begin, end, step)
            ]

        def read_piece(piece: tuple[Part, int, Samples]) -> None:
            with borrowed(piece[0].stream, piece[0].track) as track:
                self._read_part(piece[0], track, *piece[1:])
            check_wanted()

        for _ in map_in_order(read_piece, pieces, divide_threads(len(pieces))[0]):
            pass
        for before, after in pairwise(self.parts):
            if before.stop == after.start:
                self._mend_join(before, after, start, out)
        return out

    def _mend_join(self, before: Part, after: Part, start: int, out: Samples) -> None:
        """Sound is seldom cut just where the frames are, so each file fills in for the other."""
        join, reach = self.sample_at(after.start), JOIN_SECONDS * self.rate
        halves = (before.start + before.stop) / 2, (after.start + after.stop) / 2
        first, stop = _within(join - reach, join + reach, *halves, self.rate)
        if (begin := max(first, start)) >= (end := min(stop, start + out.shape[1])):
            return
        early, late = np.zeros((2, self.channels, stop - first), np.float32)
        for part, own in ((before, early), (after, late)):
            with borrowed(part.stream, part.track) as track:
                self._read_part(part, track, first, own)
        ends = np.flatnonzero(early.any(axis=0)).max(initial=-1) + 1
        begins = np.flatnonzero(late.any(axis=0)).min(initial=stop - first)
        cut = min(ends, max(begins, join - first))
        out[:, begin - start : end - start] = np.hstack([early[:, :cut], late[:, cut:]])[
            :, begin - first : end - first
        ]

    def _read_part(self, part: Part, track: Track, start: int, out: Samples) -> None:
        """A track whose rate changes is the sum of its stretches at each rate, which are resampled whole."""
        for rate in sorted(self._read_at_one_rate(part, track, start, out)):
            other = np.zeros_like(out)
            self._read_at_one_rate(part, track.at_rate(rate), start, other)
            out += other

    def _read_at_one_rate(self, part: Part, track: Track, start: int, out: Samples) -> set[int]:
        """Read what has the rate of `track`, and give the other rates that occur there."""
        if (track.rate, track.layout.nb_channels) == (self.rate, self.channels):
            return self._read_own(part, track, start, out)
        # Resampling starts where a sample of each rate coincides, so that any read gives the same values.
        common = math.gcd(track.rate, self.rate)
        own_step, step = track.rate // common, self.rate // common
        margin = math.ceil(FILTER_SAMPLES / min(own_step, step))
        first, after = start // step - margin, (start + out.shape[1]) // step + margin + 1
        own = np.zeros((track.layout.nb_channels, (after - first) * own_step), np.float32)
        other_rates = self._read_own(part, track, first * own_step, own)
        frame = blocks.converted(frame_of(own, track.rate), "flt", layout_of(self.channels), self.rate)
        out[:] = frame.to_ndarray().reshape(-1, self.channels).T[:, start - first * step :][:, : out.shape[1]]
        return other_rates

    def _read_own(self, part: Part, track: Track, start: int, out: Samples) -> set[int]:
        """As `_read_at_one_rate`, without resampling."""
        other_rates: set[int] = set()
        for begin, end, shift in stretches(part, track, start, start + out.shape[1]):
            reading = blocks.read_into(track, begin + shift, out[:, begin - start : end - start])
            other_rates |= reading.other_rates
            if reading.damaged:
                place, when = part.stream.source.place, clock(max(0, reading.damaged[0] - shift) / track.rate)
                if self.video.options.errors == "raise":
                    remedy = "Pass errors='warn' to read on."
                    raise DecodeError(f"{place}: damage in the sound at {when}. {remedy}", place.name)
                policy.warn(f"{place}: damage in the sound at {when}; it is silent there.")
        return other_rates


def stretches(part: Part, track: Track, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Which of these samples each edit plays, and what to add to their numbers for the track's."""
    for edit in track.edits:
        begin, end = _within(start, stop, edit.start - part.shift, edit.stop - part.shift, track.rate)
        if begin < end:
            yield begin, end, round((part.shift + edit.shift) * track.rate)


def first_sample(seconds: float, rate: int) -> int:
    return math.ceil(seconds * rate - max(1e-4, 4 * math.ulp(seconds) * rate))


def layout_of(channels: int) -> str:
    return LAYOUTS.get(channels, f"{channels} channels")


def frame_of(samples: Samples, rate: int) -> Any:
    packed = np.ascontiguousarray(samples.T).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(packed, "flt", layout_of(len(samples)))
    frame.sample_rate = rate
    return frame


def _within(start: int, stop: int, earliest: float, latest: float, rate: int) -> tuple[int, int]:
    return (
        start if earliest == -math.inf else max(start, first_sample(earliest, rate)),
        stop if latest == math.inf else min(stop, first_sample(latest, rate)),
    )


def _parts(video: Video) -> list[Part]:
    """A segment's sound lasts until the next segment begins."""
    edges = [-math.inf, *video.times[video.starts[1:]].tolist(), math.inf]
    parts = []
    for at, (stream, first) in enumerate(zip(video.streams, video.starts, strict=True)):
        times = video.times[first : first + len(stream.index)]
        drift = float(np.abs(times - times[0] - stream.index.times[: len(times)]).max())
        if drift > MOST_DRIFT_SECONDS:
            raise NoSound(
                f"{stream.source.place}: timestamps= move its frames by up to {drift:.3g} s against each "
                "other, and the sound cannot follow them. Open the video without timestamps= for its sound."
            )
        parts.append(Part(stream, edges[at], edges[at + 1], stream.index.header.start_seconds - times[0]))
    return parts
