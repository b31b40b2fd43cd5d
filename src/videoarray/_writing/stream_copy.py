"""Cut some frames out of a video without encoding them again.

The packets from the keyframe before the first frame are copied, up to the last that any of the frames needs.
An edit list hides the frames that were not asked for. The file is read back before it gets its name.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
import numpy as np

from videoarray._audio.sound import Sound
from videoarray._audio.track import NoSound
from videoarray._bitstream import mp4
from videoarray._decoding import alpha
from videoarray._decoding.demuxer import Demuxer, SourceFile
from videoarray._decoding.packets import PacketsByDemuxing, PacketsByPosition
from videoarray._decoding.stream import Stream
from videoarray._io.files import check_spared
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.index import EDITED_OUT, UNDECODABLE, Floats, Ints
from videoarray._model.options import Pixels
from videoarray._reading.batches import RunReader
from videoarray._reading.opened_video import Video
from videoarray._runtime.log import warn_at_caller
from videoarray._runtime.look_ahead import map_in_order
from videoarray._scanning.describe import audio_streams_of
from videoarray._writing import audio as sounds
from videoarray._writing import target as targets
from videoarray._writing.settings import CONTAINERS

USUAL_TIMESCALE, LEAST_TIMESCALE, MOST_TIMESCALE = 90_000, 10_000, 10**7
MOST_TIME_ERROR_SECONDS = 1e-4


class NoExactCopy(ValueError):
    """Says why."""


def copy_frames(place: Place, video: Video, frames: range, *, audio: bool, overwrite: bool) -> None:
    """Raises `NoExactCopy`, and writes nothing, unless the file shows exactly these frames."""
    container = CONTAINERS.get("." + place.basename.lower().rpartition(".")[2], [""])[0]
    if container not in ("mp4", "mov"):
        raise NoExactCopy("only .mp4 and .mov can hide the frames back to the keyframe")
    segment = video.reader.segment_of(frames[0])
    stream, start = video.streams[segment], video.starts[segment]
    if stream.index.header.is_of_images:
        raise NoExactCopy("images are no coded video")
    if alpha.is_hidden_in(stream.index.header):
        raise NoExactCopy("its alpha lies beside its packets, where only Matroska keeps it")
    if frames[-1] - start >= stream.end_of_edit(frames[0] - start)[0]:
        raise NoExactCopy("the frames lie in several files, or on both sides of a cut in an edit list")
    check_spared(video.places, place)
    targets.check_free(place, overwrite)
    stretch = sounds.Stretch.of(video, frames)
    with targets.staged(place, overwrite) as path:
        try:
            _write(path, container, stream, range(frames.start - start, frames.stop - start), stretch, audio)
        except (av.FFmpegError, ValueError) as error:
            if isinstance(error, OSError | MemoryError | NoSound):
                raise
            cause = getattr(error, "strerror", error)
            raise NoExactCopy(f"FFmpeg cannot put its {stream.index.header.codec} there ({cause})") from None
        _verify(path, video, frames)


def _write(
    path: str, format: str, stream: Stream, frames: range, stretch: sounds.Stretch, audio: bool
) -> None:
    header = stream.index.header
    own_parts = [part for part in Sound(stretch.video).parts if part.stream is stream] if audio else []
    file = SourceFile(stream.source, header.patches)
    with contextlib.closing(Demuxer(file, header.container.split(",")[0], skip_loop_filter="all")) as source:
        template: Any = source.container.streams[header.stream_position]
        own = template.time_base.denominator
        scale = own * math.ceil(LEAST_TIMESCALE / own) if own <= MOST_TIMESCALE // 10 else USUAL_TIMESCALE
        # On a clock that has both frames and samples, the edit lists can begin and end exactly.
        tracks = _tracks_of(source.container, stream) if own_parts else []
        both = math.lcm(scale, *(track.codec_context.sample_rate for track in tracks))
        movie_scale = both if both <= MOST_TIMESCALE else scale
        options = {"video_track_timescale": str(scale), "movie_timescale": str(movie_scale)}
        options |= {"movflags": "+faststart", "use_editlist": "1", "strict": "unofficial"}
        with av.open(path, "w", format, container_options=options) as out:
            copy: Any = out.add_stream_from_template(template, opaque=True)
            copy.time_base = Fraction(1, scale)
            copy.codec_context.sample_aspect_ratio = Fraction(*header.sample_aspect_ratio)
            if header.codec == "hevc" and template.codec_context.codec_tag == "hvc1":
                copy.codec_context.codec_tag = "hvc1"
            copies = [
                sounds.copied(out, stretch, own_parts[0]._replace(track=track.index)) for track in tracks
            ]
            for sound, track in zip(copies, tracks, strict=True):
                title = track.metadata.get("title") or track.metadata.get("name")
                names = {"title": title, "language": track.language}
                sound.stream.metadata.update({key: text for key, text in names.items() if text})
            for packet in _packets(stream, frames, scale, stretch.seconds):
                packet.stream, packet.time_base = copy, Fraction(1, scale)
                for sound in copies:
                    sound.write_until(packet.dts / scale)
                out.mux_one(packet)
            for sound in copies:
                sound.write_until(math.inf)
    with open(path, "rb+") as written:
        mp4.shorten(written, round(stretch.seconds * scale) * movie_scale // scale)


def _tracks_of(container: Any, stream: Stream) -> list[Any]:
    """The file's audio streams. The main one comes first, so that it stays the main one."""
    tracks = audio_streams_of(container)
    if left_out := len(container.streams.audio) - len(tracks):
        message = (
            f"{stream.source.place}: left out {left_out} of its tracks of sound, which FFmpeg cannot read."
        )
        warn_at_caller(message, UserWarning)
    return tracks


def _packets(stream: Stream, frames: range, scale: int, seconds: float) -> Iterator[Any]:
    """With times in ticks from the first of the frames."""
    index = stream.index
    first = index.key_packets.item(key := stream.key_for(frames[0]))
    is_nal = index.header.codec in ("h264", "hevc")
    # Earlier packets may hold headers that this one needs: see Note [Parameter sets].
    preamble = bytes.fromhex(index.header.preambles[index.key_preambles[key]]) if first and is_nal else b""
    stop = stream.after(index.last_packets.item(frames[-1]))
    is_hidden = index.packet_flags[first:stop] & (EDITED_OUT | UNDECODABLE) > 0
    # A packet with no picture of its own, such as a second field, joins the one before.
    starts = np.flatnonzero((index.packet_frames[first:stop] >= 0) | is_hidden) + first
    shown = np.round(_times(stream, starts, frames[0]) * scale).astype(np.int64)
    in_order = np.sort(shown)
    decoded = in_order - (in_order - shown).max()
    durations = np.diff(in_order, append=max(in_order[-1] + 1, round(seconds * scale)))
    durations = durations[in_order.searchsorted(shown)]
    source = PacketsByPosition(stream) if index.header.by_position else PacketsByDemuxing(stream)
    ends = [*starts[1:].tolist(), stop]
    for at, (start, end) in enumerate(zip([first, *ends[:-1]], ends, strict=True)):
        packet = av.Packet(b"".join([preamble * (not at), *(source.get(n, stop) for n in range(start, end))]))
        packet.pts, packet.dts, packet.duration = shown.item(at), decoded.item(at), durations.item(at)
        packet.is_keyframe = not at or bool(index.packet_is_key[start])
        yield packet


def _times(stream: Stream, packets: Ints, first_frame: int) -> Floats:
    """Those that the source's own edit list hides go before its first frame, or after its last."""
    index, frames = stream.index, stream.index.packet_frames[packets]
    times: Floats = index.times[frames] - index.times[first_frame]
    step, shown = index.header.duration_seconds / len(index), packets[frames >= 0]
    is_early = packets < (index.frame_packets[frames[frames >= 0].min()] + shown[-1] + 1) / 2
    is_early |= index.packet_flags[packets] & UNDECODABLE > 0
    early, late = np.flatnonzero((frames < 0) & is_early), np.flatnonzero((frames < 0) & ~is_early)
    least, most = times[frames >= 0].min(), times[frames >= 0].max()
    times[early] = least - step * np.arange(len(early), 0, -1)
    times[late] = most + step * np.arange(2, len(late) + 2)
    return times


def _verify(path: str, video: Video, frames: range) -> None:
    pixels = Pixels("rgb48" if video.bits > 8 else None)
    try:
        copy = Video([Place(path, True)], replace(video.options, pixels=pixels, index=False, recover=False))
    except VideoError:
        raise NoExactCopy("a copy of its packets does not play") from None
    if len(copy) != len(frames):
        raise NoExactCopy(f"a copy of its packets shows {len(copy)} frames, and not {len(frames)}")
    times = video.times[frames.start : frames.stop]
    if np.abs(copy.times - (times - times[0])).max() > MOST_TIME_ERROR_SECONDS:
        raise NoExactCopy("a copy of its packets does not keep their times")
    if abs(copy.info.sample_aspect_ratio - video.info.sample_aspect_ratio) > 0.01:
        raise NoExactCopy("a copy of its packets does not keep the shape of its pixels")
    original = replace(video.reader, pixels=pixels)
    wanted = [(copy.reader, 0), (original, frames[0]), (copy.reader, len(copy) - 1), (original, frames[-1])]
    ends = list(map_in_order(lambda job: RunReader(job[0], range(job[1], job[1] + 1), 1).read(1), wanted, 4))
    for ours, theirs in (ends[:2], ends[2:]):
        if ours.damage or not np.array_equal(ours.pixels[0], theirs.pixels[0]):
            raise NoExactCopy(f"in a copy of its packets, frame {theirs.frames[0]} is damaged or differs")
