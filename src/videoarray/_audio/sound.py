"""The sound of a whole video, on the clock of its frames. Sample `k` is heard at ``k / rate`` seconds."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._audio import blocks
from videoarray._audio.blocks import Samples
from videoarray._audio.track import AudioTrack, NoSound, borrowed_track
from videoarray._decoding.stream import Stream
from videoarray._model.errors import DecodeError
from videoarray._model.facts import Audio
from videoarray._model.index import Floats
from videoarray._model.wording import clock
from videoarray._reading import policy
from videoarray._reading.opened_video import Video
from videoarray._runtime.look_ahead import map_in_order
from videoarray._runtime.threads import check_wanted, divide_threads

MOST_DRIFT_SECONDS = 1.5e-3  # by which given timestamps may leave the file's own, but for a constant
PIECE_SECONDS = 60  # a long read is cut into such pieces, which are read side by side
JOIN_SECONDS = 1  # how far one segment's sound may reach into the next one's frames
MOST_RATE = 10**7  # a second of sound is resampled at once where two rates have no common divisor
FILTER_SAMPLES = 64  # the reach of the resampler's filter, at the lower rate
LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}


class SegmentSound(NamedTuple):
    """The sound of one of a video's files, and the time on the video's clock during which it is heard."""

    stream: Stream  # the file's video stream
    start_seconds: float
    stop_seconds: float
    shift_seconds: float  # added to a time on the video's clock, it gives that on the file's
    track_number: int | None = None  # of an audio stream, if it is not to be the main one


class PlayedRange(NamedTuple):
    """Consecutive samples, numbered on the video's clock, that one entry of an edit list plays."""

    start: int
    stop: int
    shift: int  # added to a sample's number on the video's clock, it gives that in the track

    @property
    def in_track(self) -> range:
        return range(self.start + self.shift, self.stop + self.shift)


class Sound:
    """A video's sound at one rate. Making it raises ValueError if there is none that fits the frames.

    It is the main track of every file, or else `only` that one. The default rate is the track's.
    """

    def __init__(self, video: Video, rate: int | None = None, only: SegmentSound | None = None) -> None:
        audio = video.audio
        if not audio:
            raise NoSound(f"{video.name} has no sound. info.audio tells whether a video has any.")
        if rate is not None and rate > MOST_RATE:
            raise ValueError(f"rate must be at most {MOST_RATE} samples a second, not {rate}")
        self.segments = _segments_with_sound(video)
        self.codecs = {segment_audio.codec for segment_audio in video.audios if segment_audio}
        if only:
            with borrowed_track(only.stream, only.track_number) as track:
                audio = Audio(track.rate, track.layout.nb_channels, track.codec)
            self.segments = [only]
            self.codecs = {audio.codec}
        self.video = video
        self.rate = rate or audio.rate
        self.channels = audio.channels
        self._only = only

    def at_rate(self, rate: int) -> "Sound":
        """The same sound, resampled."""
        return Sound(self.video, rate, self._only)

    def sample_at(self, seconds: float) -> int:
        """The first sample at or after a time."""
        if abs(seconds) * self.rate >= 2**62:
            raise ValueError(f"start and stop must be times that a sample can have, not {seconds:g} s")
        return first_sample(seconds, self.rate)

    def read(self, start: int, stop: int) -> Samples:
        """Decode the samples from `start` up to `stop`. Where there is no sound, they are zeros."""
        out = np.zeros((self.channels, stop - start), np.float32)
        piece_samples = PIECE_SECONDS * self.rate
        pieces = []
        for segment in self.segments:
            begin, end = _clipped(start, stop, segment.start_seconds, segment.stop_seconds, self.rate)
            for piece_start in range(begin, end, piece_samples):
                piece_stop = min(piece_start + piece_samples, end)
                pieces.append((segment, piece_start, out[:, piece_start - start : piece_stop - start]))

        def read_piece(piece: tuple[SegmentSound, int, Samples]) -> None:
            self._read_segment(*piece)
            check_wanted()

        side_by_side, _ = divide_threads(len(pieces))
        for _ in map_in_order(read_piece, pieces, side_by_side):
            pass
        for before, after in pairwise(self.segments):
            if before.stop_seconds == after.start_seconds:
                self._mend_join(before, after, start, out)
        return out

    def _mend_join(self, before: SegmentSound, after: SegmentSound, start: int, out: Samples) -> None:
        """Rewrite the samples of `out` that lie near the join of two segments. `out` begins at `start`.

        Sound is seldom cut just where the frames are, so where one file is silent the other fills in for it.
        """
        join = self.sample_at(after.start_seconds)
        reach = JOIN_SECONDS * self.rate
        middle_of_before = (before.start_seconds + before.stop_seconds) / 2
        middle_of_after = (after.start_seconds + after.stop_seconds) / 2
        near_start, near_stop = _clipped(
            join - reach, join + reach, middle_of_before, middle_of_after, self.rate
        )
        begin = max(near_start, start)
        end = min(near_stop, start + out.shape[1])
        if begin >= end:
            return
        near_count = near_stop - near_start
        earlier, later = np.zeros((2, self.channels, near_count), np.float32)
        self._read_segment(before, near_start, earlier)
        self._read_segment(after, near_start, later)
        earlier_ends = np.flatnonzero(earlier.any(axis=0)).max(initial=-1) + 1
        later_begins = np.flatnonzero(later.any(axis=0)).min(initial=near_count)
        cut = min(earlier_ends, max(later_begins, join - near_start))
        mended = np.hstack([earlier[:, :cut], later[:, cut:]])
        out[:, begin - start : end - start] = mended[:, begin - near_start : end - near_start]

    def _read_segment(self, segment: SegmentSound, start: int, out: Samples) -> None:
        """Put one file's samples from `start` on into `out`, which must be silent.

        A track whose rate changes is read and resampled once for each rate, and the results are added up.
        """
        with borrowed_track(segment.stream, segment.track_number) as track:
            other_rates = self._read_resampled(segment, track, start, out)
            for rate in sorted(other_rates):
                at_other_rate = np.zeros_like(out)
                self._read_resampled(segment, track.at_rate(rate), start, at_other_rate)
                out += at_other_rate

    def _read_resampled(self, segment: SegmentSound, track: AudioTrack, start: int, out: Samples) -> set[int]:
        """Read what has the rate of `track` into `out`, converted to this sound's rate and channels.

        Gives the other rates that occur there, whose sound is left out.
        """
        if (track.rate, track.layout.nb_channels) == (self.rate, self.channels):
            return self._read_unconverted(segment, track, start, out)
        # Resampling starts where a sample of each rate coincides, so that any read gives the same values.
        # A period is the time from one such moment to the next.
        periods_per_second = math.gcd(track.rate, self.rate)
        inputs_per_period = track.rate // periods_per_second
        outputs_per_period = self.rate // periods_per_second
        margin_periods = math.ceil(FILTER_SAMPLES / min(inputs_per_period, outputs_per_period))
        first_period = start // outputs_per_period - margin_periods
        stop_period = (start + out.shape[1]) // outputs_per_period + margin_periods + 1

        input_count = (stop_period - first_period) * inputs_per_period
        inputs = np.zeros((track.layout.nb_channels, input_count), np.float32)
        other_rates = self._read_unconverted(segment, track, first_period * inputs_per_period, inputs)
        frame = blocks.converted(frame_of(inputs, track.rate), "flt", layout_of(self.channels), self.rate)
        outputs = frame.to_ndarray().reshape(-1, self.channels).T
        offset = start - first_period * outputs_per_period
        out[:] = outputs[:, offset : offset + out.shape[1]]
        return other_rates

    def _read_unconverted(
        self, segment: SegmentSound, track: AudioTrack, start: int, out: Samples
    ) -> set[int]:
        """Read samples at the track's rate into `out`, following its edit list, and report any damage.

        Gives the other rates that occur there, whose sound is left out.
        """
        other_rates: set[int] = set()
        for begin, end, shift in played_ranges(segment, track, start, start + out.shape[1]):
            faults = blocks.read_into(track, begin + shift, out[:, begin - start : end - start])
            other_rates |= faults.other_rates
            if faults.damaged_positions:
                first_damaged = max(0, faults.damaged_positions[0] - shift)
                self._report_damage(segment, first_damaged / track.rate)
        return other_rates

    def _report_damage(self, segment: SegmentSound, seconds: float) -> None:
        """Raise or warn, as the video's option ``errors`` says."""
        place = segment.stream.source.place
        problem = f"{place}: damage in the sound at {clock(seconds)}"
        if self.video.options.errors == "raise":
            raise DecodeError(f"{problem}. Pass errors='warn' to read on.", place.name)
        policy.warn(f"{problem}; it is silent there.")


def played_ranges(segment: SegmentSound, track: AudioTrack, start: int, stop: int) -> Iterator[PlayedRange]:
    """Split the samples from `start` up to `stop` among the track's edits that play them."""
    for edit in track.edits:
        earliest_seconds = edit.start_seconds - segment.shift_seconds
        latest_seconds = edit.stop_seconds - segment.shift_seconds
        begin, end = _clipped(start, stop, earliest_seconds, latest_seconds, track.rate)
        if begin < end:
            yield PlayedRange(begin, end, round((segment.shift_seconds + edit.shift_seconds) * track.rate))


def first_sample(seconds: float, rate: int) -> int:
    """The number of the first sample at or after a time, allowing for the rounding of floats."""
    tolerance_samples = max(1e-4, 4 * math.ulp(seconds) * rate)
    return math.ceil(seconds * rate - tolerance_samples)


def layout_of(channels: int) -> str:
    """FFmpeg's name for the usual layout of so many channels."""
    return LAYOUTS.get(channels, f"{channels} channels")


def frame_of(samples: Samples, rate: int) -> Any:
    """Make a PyAV audio frame of the samples."""
    interleaved = np.ascontiguousarray(samples.T).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout_of(len(samples)))
    frame.sample_rate = rate
    return frame


def _clipped(
    start: int, stop: int, earliest_seconds: float, latest_seconds: float, rate: int
) -> tuple[int, int]:
    """Narrow a range of samples to those between two times, which may be infinite."""
    if earliest_seconds != -math.inf:
        start = max(start, first_sample(earliest_seconds, rate))
    if latest_seconds != math.inf:
        stop = min(stop, first_sample(latest_seconds, rate))
    return start, stop


def _check_drift(stream: Stream, times: Floats) -> None:
    """Raise `NoSound` if the user's times for a file's frames differ from its own by more than a constant."""
    drift_seconds = float(np.abs(times - times[0] - stream.index.times[: len(times)]).max())
    if drift_seconds > MOST_DRIFT_SECONDS:
        raise NoSound(
            f"{stream.source.place}: timestamps= move its frames by up to {drift_seconds:.3g} s against "
            "each other, and the sound cannot follow them. Open the video without timestamps= for its sound."
        )


def _segments_with_sound(video: Video) -> list[SegmentSound]:
    """Place each file's sound on the video's clock. It lasts until the next file begins."""
    edges_seconds = [-math.inf, *video.times[video.starts[1:]].tolist(), math.inf]
    segments = []
    for number, (stream, first_frame) in enumerate(zip(video.streams, video.starts, strict=True)):
        times = video.times[first_frame : first_frame + len(stream.index)]
        if video.options.timestamps is not None:
            _check_drift(stream, times)
        if video.audios[number]:
            shift_seconds = stream.index.header.start_seconds - times[0]
            segments.append(
                SegmentSound(stream, edges_seconds[number], edges_seconds[number + 1], shift_seconds)
            )
    return segments
