"""Decode a track's packets, and find the exact sample at which each lies.

Note [Blocks of sound]
    A decoder's output depends on what it decoded before, and many containers round a packet's time to a
    millisecond. So the track is cut into fixed blocks, and each is decoded and placed from its own packets
    and a fixed preroll alone. A sample then has one value and one place, whichever read asks for it.
"""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from videoarray._audio.track import Stamped, Track, trims_of
from videoarray._model.index import Floats, Ints

Samples = NDArray[np.float32]  # with the axes channel and time
BLOCK_SECONDS = 2
ROUNDING_SECONDS = 1.01e-3
LEAST_GAP_SECONDS, JITTERS_IN_A_GAP = 2e-3, 6  # a smaller step in the packets' times is noise


class Block(NamedTuple):
    """The packets whose times fall in one block, and those before that the decoder needs."""

    preroll: list[Stamped]
    packets: list[Stamped]
    is_last: bool = False


class Decoded(NamedTuple):
    """What the packets of a block gave at the rate of its track."""

    samples: Samples
    counts: Ints  # of the samples of each packet
    failed: list[int]  # the numbers of damaged packets
    other_rates: set[int]  # of the frames that were left out
    is_converted: bool  # some frames had other channels


class Reading(NamedTuple):
    """What a read of some samples came across."""

    damaged: list[int]  # the places of packets
    other_rates: set[int]


def blocks(track: Track, start: int, stop: int) -> Iterator[Block]:
    """The blocks that may hold a sample from `start` up to `stop`."""
    size, margin = BLOCK_SECONDS * track.rate, 2 * track.longest + track.rate // 50
    first, last = (start - margin) // size, (stop + track.rate // 50) // size
    if not track.first < (last + 1) * size:
        return
    earlier: list[Stamped] = []
    own: list[Stamped] = []
    begin, end = -math.inf, float(first * size)

    def block(is_last: bool) -> Block:
        count = sum(stamp >= begin - track.preroll for stamp, _ in earlier) + 1
        return Block(earlier[-count:], own, is_last)

    for stamped in track.packets(first * size - track.preroll, (last + 1) * size):
        if stamped[0] >= end:
            if own and begin >= first * size:
                yield block(False)
            if stamped[0] >= (last + 1) * size:
                return
            earlier, own, begin = own or earlier, [], stamped[0] // size * size
            end = begin + size
        own.append(stamped)
    if own and begin >= first * size:
        yield block(True)


def read_into(track: Track, start: int, out: Samples) -> Reading:
    """Put the samples from `start` on into `out`, which is silent and stays so where the rate is another."""
    stop, damaged, other_rates = start + out.shape[1], list[int](), set[int]()
    for block in blocks(track, start, stop):
        samples, counts, failed, own_rates, _ = decoded(track, block)
        other_rates |= own_rates
        offsets = np.cumsum(counts) - counts
        places = placed(track, block, counts)
        heard = max(start, round(track.start)), stop
        if block.is_last and (padding := trims_of(block.packets[-1][1])[1]):
            heard = heard[0], min(stop, int(places[-1] + counts[-1]) - padding)
        edges = [0, *(np.flatnonzero(np.diff(places - offsets)) + 1).tolist(), len(counts)]
        for first, after in pairwise(edges):
            shift = int(offsets[first] - places[first])
            begin = max(heard[0], int(places[first]))
            if begin < (end := min(heard[1], int(places[after - 1] + counts[after - 1]))):
                out[:, begin - start : end - start] = samples[:, begin + shift : end + shift]
        # A recording may begin and end in the middle of a packet.
        stamps = [block.packets[at][0] for at in failed if not (block.is_last and at == len(counts) - 1)]
        damaged += [round(at) for at in stamps if max(track.origin, start - track.longest) < at < stop]
    return Reading(damaged, other_rates)


def decoded(track: Track, block: Block) -> Decoded:
    decoder, kept, counts, failed, other_rates = track.decoder(), [], [], [], set()
    for at, (_, packet) in enumerate([*block.preroll, *block.packets], -len(block.preroll)):
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            frames = []
            is_pause = track.codec.startswith("amr")  # FFmpeg refuses the packets that stand for silence
            failed += [at] * (at >= 0 and not is_pause)
        count = 0
        for frame in frames:
            if frame.rate != track.rate:
                other_rates.add(frame.rate)
            elif at >= 0:
                kept.append(frame)
                count += frame.samples
        if at >= 0:
            counts.append(count)
    runs = _joined(kept)
    is_converted = any(run.layout.nb_channels != track.layout.nb_channels for run in runs)
    parts = [_as_floats(_with_channels_of(track, run)) for run in runs] or [np.zeros((1, 0), np.float32)]
    samples = parts[0] if len(parts) == 1 else np.hstack(parts)
    return Decoded(samples, np.array(counts), failed, other_rates, is_converted)


def _joined(frames: list[Any]) -> list[Any]:
    """One frame for each run of frames that are alike. Broadcasts change their channels part-way."""
    runs = []
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name)):
        held = av.AudioFifo()
        for frame in run:
            frame.pts = None
            held.write(frame)
        runs.append(held.read())
    return [run for run in runs if run]


def _with_channels_of(track: Track, frame: Any) -> Any:
    if frame.layout.name == track.layout.name:
        return frame
    return converted(frame, "flt", track.layout, frame.rate)


def converted(frame: Any, format: str, layout: Any, rate: int) -> Any:
    """One frame in another format, layout or rate."""
    resampler, held = av.AudioResampler(format, layout, rate), av.AudioFifo()
    for part in resampler.resample(frame) + resampler.resample(None):
        part.pts = None
        held.write(part)
    return held.read()


def _as_floats(frame: Any) -> Samples:
    # PyAV 18 crashes on eight planes (test_written_audio.py::test_channels_keep_their_order).
    if frame.layout.nb_channels >= 8:
        frame = converted(frame, "flt", frame.layout, frame.rate)
    values = frame.to_ndarray()
    values = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    samples: Samples = values.astype(np.float32, copy=False)
    if values.dtype.kind != "f":
        samples *= np.float32(2.0 ** (1 - 8 * values.itemsize))
        samples -= np.float32(values.dtype.kind == "u")
    return samples


def placed(track: Track, block: Block, counts: Ints) -> Ints:
    """Where each packet's first sample lies. Packets follow each other, but for gaps in their times."""
    offsets, places = np.cumsum(counts) - counts, np.zeros(len(counts), np.int64)
    if not len(sounding := np.flatnonzero(counts)):
        return places
    lags = np.array([stamp for stamp, _ in block.packets])[sounding] - offsets[sounding]
    steps = np.abs(np.diff(lags))
    jitter = np.sort(steps)[(len(steps) - 1) // 2] if len(steps) > 2 else 0
    gaps = np.flatnonzero(steps > max(LEAST_GAP_SECONDS * track.rate, JITTERS_IN_A_GAP * jitter)) + 1
    for first, stop in pairwise([0, *gaps.tolist(), len(sounding)]):
        at = sounding[first] if first else 0
        unit = math.gcd(track.packet_samples, *counts[sounding[first:stop]][:-1].tolist())
        places[at:] = offsets[at:] - offsets[at] + _run_start(track, lags[first:stop] + offsets[at], unit)
    return places


def _run_start(track: Track, guesses: Floats, unit: int) -> int:
    """The start of a run of packets, from what each one's time says of it.

    Unless there was a gap, it lies a whole number of packets after the track's origin, however coarse the
    clock is.
    """
    low, high, rounding = guesses.min(), guesses.max(), ROUNDING_SECONDS * track.rate
    guess = float((low + high) / 2 if high - low <= rounding else np.median(guesses))
    doubt = 1 if track.has_fine_clock and high - low <= 1 else max(rounding, high - low)
    counted = round(track.origin) + round((guess - track.origin) / unit) * unit
    return counted if abs(counted - guess) <= doubt else round(guess)
