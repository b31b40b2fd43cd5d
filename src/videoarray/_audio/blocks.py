"""Decode a track's packets, and find the exact sample at which each lies.

Note [Blocks of sound]
    A decoder's output depends on what it decoded before, and many containers round a packet's time to a
    millisecond. So the track is cut into fixed blocks, and each is decoded and placed from its own packets
    and a fixed preroll alone. A sample then has one value and one place, whichever read asks for it.

    Where the packets' times are enough to place them, a read stops decoding at its own end. It must still
    begin at the start of a block. Shorter blocks would not help: each costs a preroll or a new decoder.

All positions and times in this file are in samples, on the track's clock.
"""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from videoarray._audio.track import REFUSES_SILENCE, AudioTrack, TimedPacket, delay_and_padding
from videoarray._model.index import Floats, Ints

Samples = NDArray[np.float32]  # with the axes channel and time
BLOCK_SECONDS = 2
ROUNDING_SECONDS = 1.01e-3  # how far a clock of milliseconds can move packets against each other
# A step in the packets' times is noise, and no gap, unless it is larger than both of these.
LEAST_GAP_SECONDS, JITTERS_IN_A_GAP = 2e-3, 6

# The lengths that their packets can have differ by more than that rounding.
FEW_PACKET_LENGTHS = ("aac", "aac_latm", "ac3", "eac3", "mp2", "mp3", "opus")


class PacketBlock(NamedTuple):
    """The packets whose times fall in one block, and those before that the decoder needs."""

    preroll: list[TimedPacket]
    packets: list[TimedPacket]
    is_last: bool = False  # of the track


class DecodedBlock(NamedTuple):
    """The samples that the packets of a block gave at the rate of its track, end to end."""

    samples: Samples
    sample_counts: Ints  # for each packet
    damaged_packets: list[int]  # by their indices in the block
    other_rates: set[int]  # of the frames that were left out
    had_other_channels: bool  # some frames had another number of channels, and were converted


class SoundFaults(NamedTuple):
    """What a read of some samples had to leave silent."""

    damaged_positions: list[int]  # of packets that could not be decoded
    other_rates: set[int]  # of sound that does not have the track's rate


def _packet_time_limits(track: AudioTrack, start: int, stop: int) -> tuple[int, int]:
    """The earliest and the latest time that a packet with a sample from `start` up to `stop` may state."""
    slack = track.rate // 50  # a packet may be placed a little off the time that it states
    return start - 2 * track.most_packet_samples - slack, stop + slack


def blocks_between(track: AudioTrack, start: int, stop: int) -> Iterator[PacketBlock]:
    """Yield the blocks that may hold a sample from `start` up to `stop`."""
    block_samples = BLOCK_SECONDS * track.rate
    earliest_time, latest_time = _packet_time_limits(track, start, stop)
    # The edges of the first and the last block that are wanted.
    wanted_start = earliest_time // block_samples * block_samples
    wanted_stop = (latest_time // block_samples + 1) * block_samples
    if not track.first_packet_time < wanted_stop:
        return
    previous_packets: list[TimedPacket] = []
    packets: list[TimedPacket] = []
    block_start = -math.inf  # packets before the first wanted block are gathered as one, for its preroll
    block_stop = float(wanted_start)

    def preroll() -> list[TimedPacket]:
        preroll_start = block_start - track.preroll_samples
        preroll_count = 1 + sum(time >= preroll_start for time, _ in previous_packets)
        return previous_packets[-preroll_count:]

    for timed_packet in track.packets(wanted_start - track.preroll_samples, wanted_stop):
        time, _ = timed_packet
        if time >= block_stop:
            if packets and block_start >= wanted_start:
                yield PacketBlock(preroll(), packets)
            if time >= wanted_stop:
                return
            previous_packets = preroll() + packets  # a preroll may be longer than a block
            packets = []
            block_start = time // block_samples * block_samples
            block_stop = block_start + block_samples
        packets.append(timed_packet)
    if packets and block_start >= wanted_start:
        yield PacketBlock(preroll(), packets, is_last=True)


def read_into(track: AudioTrack, start: int, out: Samples) -> SoundFaults:
    """Put the track's samples from `start` on into `out`, which must be silent.

    It stays silent in gaps, at damage, and where the sound has another rate than the track.
    """
    stop = start + out.shape[1]
    faults = SoundFaults([], set())
    for block in blocks_between(track, start, stop):
        positions = _even_positions(track, block)
        if positions is not None:
            block, positions = _narrowed(track, block, positions, start, stop)
        if not block.packets:
            continue
        decoded = decode_block(track, block)
        if positions is None:
            positions = packet_positions(track, block, decoded.sample_counts)
        _copy_samples(track, block, decoded, positions, start, out)
        faults.other_rates.update(decoded.other_rates)
        faults.damaged_positions.extend(_damaged_positions(track, block, decoded, start, stop))
    return faults


def _narrowed(
    track: AudioTrack, block: PacketBlock, positions: Ints, start: int, stop: int
) -> tuple[PacketBlock, Ints]:
    """Keep only those of a block's packets that a read needs, and their positions.

    Earlier packets join the preroll, so that the decoder is given just what it is given for the whole block.
    """
    first_packet, stop_packet = positions.searchsorted(_packet_time_limits(track, start, stop)).tolist()
    preroll = block.preroll + block.packets[:first_packet]
    kept = slice(first_packet, stop_packet)
    return PacketBlock(preroll, block.packets[kept]), positions[kept]


def _copy_samples(
    track: AudioTrack, block: PacketBlock, decoded: DecodedBlock, positions: Ints, start: int, out: Samples
) -> None:
    """Copy a block's samples to their positions in `out`, which begins at the sample `start`.

    The encoder's delay at the start of the track, and its padding at the end, are left out.
    """
    counts = decoded.sample_counts
    audible_start = max(start, round(track.audible_start))
    audible_stop = start + out.shape[1]
    if block.is_last:
        _, last_packet = block.packets[-1]
        _, padding = delay_and_padding(last_packet)
        if padding:
            audible_stop = min(audible_stop, int(positions[-1] + counts[-1]) - padding)
    # Each run of packets with no gap between them is copied at once.
    packets_after_gaps = (np.flatnonzero(np.diff(positions) != counts[:-1]) + 1).tolist()
    run_offset = 0  # in the decoded samples
    for first_packet, stop_packet in pairwise([0, *packets_after_gaps, len(counts)]):
        last = stop_packet - 1
        begin = max(audible_start, int(positions[first_packet]))
        end = min(audible_stop, int(positions[last] + counts[last]))
        if begin < end:
            to_offset = run_offset - int(positions[first_packet])
            out[:, begin - start : end - start] = decoded.samples[:, begin + to_offset : end + to_offset]
        run_offset += int(counts[first_packet:stop_packet].sum())


def _damaged_positions(
    track: AudioTrack, block: PacketBlock, decoded: DecodedBlock, start: int, stop: int
) -> list[int]:
    """The times of a block's damaged packets that reach into the samples from `start` up to `stop`.

    The track's first and last packets don't count, since a recording may begin and end in the middle of one.
    """
    after = max(track.origin, start - track.most_packet_samples)
    positions = []
    for packet_index in decoded.damaged_packets:
        time, _ = block.packets[packet_index]
        ends_track = block.is_last and packet_index == len(block.packets) - 1
        if after < time < stop and not ends_track:
            positions.append(round(time))
    return positions


def decode_block(track: AudioTrack, block: PacketBlock) -> DecodedBlock:
    """Decode a block with a fresh decoder. The sound of its preroll is dropped."""
    decoder = track.fresh_decoder()
    other_rates = set()
    for _, packet in block.preroll:
        for frame in _decode_packet(decoder, packet) or []:
            if frame.rate != track.rate:
                other_rates.add(frame.rate)
    kept_frames = []
    sample_counts = []
    damaged_packets = []
    for packet_index, (_, packet) in enumerate(block.packets):
        frames = _decode_packet(decoder, packet)
        if frames is None and track.codec not in REFUSES_SILENCE:
            damaged_packets.append(packet_index)
        sample_count = 0
        for frame in frames or []:
            if frame.rate == track.rate:
                kept_frames.append(frame)
                sample_count += frame.samples
            else:
                other_rates.add(frame.rate)
        sample_counts.append(sample_count)
    runs = _join_like_frames(kept_frames)
    had_other_channels = any(run.layout.nb_channels != track.layout.nb_channels for run in runs)
    samples = _samples_of(track, runs)
    return DecodedBlock(samples, np.array(sample_counts), damaged_packets, other_rates, had_other_channels)


def _decode_packet(decoder: Any, packet: Any) -> list[Any] | None:
    """The audio frames of a packet, or None if the decoder refuses it."""
    try:
        frames: list[Any] = decoder.decode(packet)
    except MemoryError:
        raise
    except av.FFmpegError:
        return None
    return frames


def _join_like_frames(frames: list[Any]) -> list[Any]:
    """Join each run of audio frames with one format and layout. Broadcasts change their channels part-way."""
    joined_frames = []
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name)):
        fifo = av.AudioFifo()
        for frame in run:
            frame.pts = None
            fifo.write(frame)
        joined = fifo.read()
        if joined:
            joined_frames.append(joined)
    return joined_frames


def _samples_of(track: AudioTrack, frames: list[Any]) -> Samples:
    """The samples of these audio frames as one array, with the track's channels."""
    parts = []
    for frame in frames:
        if frame.layout.name != track.layout.name:
            frame = converted(frame, "flt", track.layout, frame.rate)
        parts.append(_as_floats(frame))
    if not parts:
        return np.zeros((1, 0), np.float32)
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def converted(frame: Any, format: str, layout: Any, rate: int) -> Any:
    """Convert one audio frame to another sample format, layout or rate."""
    resampler = av.AudioResampler(format, layout, rate)
    fifo = av.AudioFifo()
    for part in resampler.resample(frame) + resampler.resample(None):
        part.pts = None
        fifo.write(part)
    return fifo.read()


def _as_floats(frame: Any) -> Samples:
    """The samples of an audio frame. Integers are scaled to run from -1 to 1."""
    # PyAV 18 crashes on eight planes (test_written_audio.py::test_channels_keep_their_order).
    if frame.layout.nb_channels >= 8:
        frame = converted(frame, "flt", frame.layout, frame.rate)
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    samples: Samples = values.astype(np.float32, copy=False)
    if values.dtype.kind != "f":
        bits = 8 * values.itemsize
        samples *= np.float32(2.0 ** (1 - bits))
    if values.dtype.kind == "u":
        samples -= np.float32(1)
    return samples


def packet_positions(track: AudioTrack, block: PacketBlock, sample_counts: Ints) -> Ints:
    """Find where the first sample of each of a block's packets lies.

    The times that packets state are too coarse for that. So packets are laid end to end, and their times only
    tell where there is a gap, and where each run between gaps starts.
    """
    positions = np.zeros(len(sample_counts), np.int64)
    sounding = np.flatnonzero(sample_counts)  # the packets that gave samples
    if not len(sounding):
        return positions
    offsets = np.cumsum(sample_counts) - sample_counts  # if all lay end to end from 0
    stated_times = np.array([time for time, _ in block.packets])
    lags = stated_times[sounding] - offsets[sounding]  # constant within a run, but for jitter
    for first, stop in pairwise([0, *_gaps_in(lags, track.rate), len(sounding)]):
        first_packet = sounding[first] if first else 0
        counts_but_last = sample_counts[sounding[first : stop - 1]]
        unit_samples = math.gcd(track.packet_unit_samples, *counts_but_last.tolist())
        run_start = _run_start(track, lags[first:stop] + offsets[first_packet], unit_samples)
        positions[first_packet:] = offsets[first_packet:] - offsets[first_packet] + run_start
    return positions


def _even_positions(track: AudioTrack, block: PacketBlock) -> Ints | None:
    """Find the positions of a block's packets without decoding them, if their times show equal lengths.

    Gives None otherwise, and for the track's last block, since the padding is counted from its end.
    """
    if track.codec not in FEW_PACKET_LENGTHS or block.is_last:
        return None
    offsets = track.most_packet_samples * np.arange(len(block.packets))
    lags = np.array([time for time, _ in block.packets]) - offsets
    if not track.packet_unit_samples or np.ptp(lags) > ROUNDING_SECONDS * track.rate:
        return None
    return offsets + _run_start(track, lags, track.packet_unit_samples)


def _gaps_in(lags: Floats, rate: int) -> list[int]:
    """The indices at which the packets' lag jumps by much more than its usual jitter."""
    jumps = np.abs(np.diff(lags))
    median_jump = np.sort(jumps)[(len(jumps) - 1) // 2] if len(jumps) > 2 else 0
    most_jitter = max(LEAST_GAP_SECONDS * rate, JITTERS_IN_A_GAP * median_jump)
    indices: list[int] = (np.flatnonzero(jumps > most_jitter) + 1).tolist()
    return indices


def _run_start(track: AudioTrack, estimates: Floats, unit_samples: int) -> int:
    """Settle the sample at which a run of packets starts, from the estimate that each packet's time gives.

    Unless there was a gap, it lies a whole number of packets after the track's origin, however coarse the
    clock is. So the nearest multiple of `unit_samples` is taken, if the estimates allow it.
    """
    low, high = estimates.min(), estimates.max()
    spread = high - low
    rounding_samples = ROUNDING_SECONDS * track.rate
    estimate = float((low + high) / 2 if spread <= rounding_samples else np.median(estimates))
    tolerance = 1 if track.has_fine_clock and spread <= 1 else max(rounding_samples, spread)
    on_grid = round(track.origin) + round((estimate - track.origin) / unit_samples) * unit_samples
    return on_grid if abs(on_grid - estimate) <= tolerance else round(estimate)
