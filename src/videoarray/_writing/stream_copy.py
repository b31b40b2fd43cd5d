"""Cut some frames out of a video without encoding them again.

The packets from the keyframe before the first frame are copied, up to the last that any of the frames needs.
An edit list hides the frames that were not asked for. The file is read back before it gets its name.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import Any

import av
import numpy as np

from videoarray._audio.sound import SegmentSound, Sound
from videoarray._audio.track import NoSound
from videoarray._bitstream import mp4
from videoarray._decoding import alpha
from videoarray._decoding.demuxer import Demuxer, SourceFile
from videoarray._decoding.packets import PacketsByDemuxing, PacketsByPosition
from videoarray._decoding.stream import Stream
from videoarray._io.overwriting import check_not_an_input
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.index import EDITED_OUT, UNDECODABLE, Floats, Header, Index, Ints
from videoarray._model.options import Pixels
from videoarray._reading.batches import RunReader
from videoarray._reading.frame_reader import Reader
from videoarray._reading.opened_video import Video
from videoarray._runtime.log import warn_at_caller
from videoarray._runtime.look_ahead import map_in_order
from videoarray._scanning.describe import audio_streams_of
from videoarray._writing import target as targets
from videoarray._writing.audio import AudioStream, SoundRange, add_copied_stream
from videoarray._writing.settings import CONTAINERS, extension_of

# A timescale is the number of ticks in a second.
USUAL_TIMESCALE, LEAST_TIMESCALE, MOST_TIMESCALE = 90_000, 10_000, 10**7
MOST_TIME_ERROR_SECONDS = 1e-4
MOST_ASPECT_ERROR = 0.01


class NoExactCopy(ValueError):
    """The frames cannot be cut out exactly by copying their packets. The message says why."""


def copy_frames(place: Place, video: Video, frames: range, *, audio: bool, overwrite: bool) -> None:
    """Write a file at `place` that shows exactly these frames, or raise `NoExactCopy` and write nothing."""
    container = _container_for(place)
    segment = video.reader.segment_of(frames[0])
    stream = video.streams[segment]
    segment_start = video.starts[segment]
    frames_in_segment = range(frames.start - segment_start, frames.stop - segment_start)
    _check_can_copy(stream, frames_in_segment)
    check_not_an_input(video.places, place)
    targets.check_free(place, overwrite)
    sound_range = SoundRange.of(video, frames)
    with targets.staged(place, overwrite) as path:
        try:
            _write(path, container, stream, frames_in_segment, sound_range, audio)
        except (av.FFmpegError, ValueError) as error:
            if isinstance(error, OSError | MemoryError | NoSound):
                raise
            cause = getattr(error, "strerror", error)
            raise NoExactCopy(f"FFmpeg cannot put its {stream.index.header.codec} there ({cause})") from None
        _verify(path, video, frames)


def _container_for(place: Place) -> str:
    """FFmpeg's name for the container that the extension picks. Raises unless it can have an edit list."""
    extension = extension_of(place.basename)
    if extension in CONTAINERS:
        container, _, _ = CONTAINERS[extension]
        if container in ("mp4", "mov"):
            return container
    raise NoExactCopy("only .mp4 and .mov can hide the frames back to the keyframe")


def _check_can_copy(stream: Stream, frames: range) -> None:
    if stream.index.header.is_of_images:
        raise NoExactCopy("images are no coded video")
    if alpha.is_hidden_in(stream.index.header):
        raise NoExactCopy("its alpha lies beside its packets, where only Matroska keeps it")
    stop_frame, _ = stream.end_of_edit(frames[0])
    if frames[-1] >= stop_frame:
        raise NoExactCopy("the frames lie in several files, or on both sides of a cut in an edit list")


def _write(
    path: str, container: str, stream: Stream, frames: range, sound_range: SoundRange, audio: bool
) -> None:
    """Copy the packets of these frames of one stream to `path`, and with `audio` all its tracks of sound."""
    header = stream.index.header
    segment_sound = _sound_of_stream(sound_range.video, stream) if audio else None
    file = SourceFile(stream.source, header.patches)
    demuxer_name = header.container.split(",")[0]
    with contextlib.closing(Demuxer(file, demuxer_name, skip_loop_filter="all")) as demuxer:
        template: Any = demuxer.container.streams[header.stream_position]
        tracks = _readable_tracks(demuxer.container, stream) if segment_sound else []
        timescale = _video_timescale(template.time_base.denominator)
        movie_timescale = _movie_timescale(timescale, tracks)
        options = {
            "video_track_timescale": str(timescale),
            "movie_timescale": str(movie_timescale),
            "movflags": "+faststart",
            "use_editlist": "1",
            "strict": "unofficial",
        }
        with av.open(path, "w", container, container_options=options) as output:
            video_stream = _add_video_stream(output, template, header, timescale)
            audio_streams = []
            if segment_sound:
                audio_streams = [_add_track(output, track, segment_sound, sound_range) for track in tracks]
            for packet in _packets(stream, frames, timescale, sound_range.duration_seconds):
                packet.stream = video_stream
                packet.time_base = Fraction(1, timescale)
                for audio_stream in audio_streams:
                    audio_stream.write_until(packet.dts / timescale)
                output.mux_one(packet)
            for audio_stream in audio_streams:
                audio_stream.write_until(math.inf)
    duration_ticks = round(sound_range.duration_seconds * timescale)
    with open(path, "rb+") as written:
        mp4.shorten(written, duration_ticks * movie_timescale // timescale)


def _sound_of_stream(video: Video, stream: Stream) -> SegmentSound | None:
    """The sound of the video's segment that holds `stream`, or None if that segment has none."""
    for segment in Sound(video).segments:
        if segment.stream is stream:
            return segment
    return None


def _readable_tracks(container: Any, stream: Stream) -> list[Any]:
    """The file's audio streams, with a warning if some are left out.

    The main one is first, and so stays it.
    """
    tracks = audio_streams_of(container)
    left_out_count = len(container.streams.audio) - len(tracks)
    if left_out_count:
        warn_at_caller(
            f"{stream.source.place}: left out {left_out_count} of its tracks of sound, which FFmpeg cannot "
            "read.",
            UserWarning,
        )
    return tracks


def _video_timescale(source_timescale: int) -> int:
    """The timescale of the copy's video: a multiple of the source's, unless that is very fine."""
    if source_timescale > MOST_TIMESCALE // 10:
        return USUAL_TIMESCALE
    return source_timescale * math.ceil(LEAST_TIMESCALE / source_timescale)


def _movie_timescale(video_timescale: int, tracks: list[Any]) -> int:
    """The timescale of the edit lists. Where it can, it has a tick for every frame and every audio sample.

    The edit lists can then begin and end exactly.
    """
    common_timescale = math.lcm(video_timescale, *(track.codec_context.sample_rate for track in tracks))
    return common_timescale if common_timescale <= MOST_TIMESCALE else video_timescale


def _add_video_stream(output: Any, template: Any, header: Header, timescale: int) -> Any:
    """Add a stream to `output` for the packets of the source's video stream, `template`."""
    video_stream = output.add_stream_from_template(template, opaque=True)
    video_stream.time_base = Fraction(1, timescale)
    video_stream.codec_context.sample_aspect_ratio = Fraction(*header.sample_aspect_ratio)
    if header.codec == "hevc" and template.codec_context.codec_tag == "hvc1":
        video_stream.codec_context.codec_tag = "hvc1"
    return video_stream


def _add_track(output: Any, track: Any, segment: SegmentSound, sound_range: SoundRange) -> AudioStream:
    """Add a copy of one of the source's audio streams to `output`, with its title and language."""
    audio_stream = add_copied_stream(output, sound_range, segment._replace(track_number=track.index))
    title = track.metadata.get("title") or track.metadata.get("name")
    if title:
        audio_stream.stream.metadata["title"] = title
    if track.language:
        audio_stream.stream.metadata["language"] = track.language
    return audio_stream


def _packets(stream: Stream, frames: range, timescale: int, duration_seconds: float) -> Iterator[Any]:
    """Yield copies of the packets that the frames need, with times in ticks from the first of the frames."""
    index = stream.index
    key = stream.key_for(frames[0])
    first = index.key_packets.item(key)
    stop = stream.after(index.last_packets.item(frames[-1]))
    preamble = b""
    if first > 0 and index.header.codec in ("h264", "hevc"):
        # Earlier packets may hold headers that this one needs: see Note [Parameter sets].
        preamble = bytes.fromhex(index.header.preambles[index.key_preambles[key]])

    # A packet with no picture of its own, such as a second field, is joined to the one before.
    is_hidden = (index.packet_flags[first:stop] & (EDITED_OUT | UNDECODABLE)) > 0
    shows_a_frame = index.packet_frames[first:stop] >= 0
    picture_packets = np.flatnonzero(shows_a_frame | is_hidden) + first
    edges = [first, *picture_packets[1:].tolist(), stop]

    pts = np.round(_display_seconds(index, picture_packets, frames[0]) * timescale).astype(np.int64)
    dts, durations = _dts_and_durations(pts, round(duration_seconds * timescale))
    source = PacketsByPosition(stream) if index.header.by_position else PacketsByDemuxing(stream)
    for picture, (start, end) in enumerate(pairwise(edges)):
        contents = [source.get(number, stop) for number in range(start, end)]
        if picture == 0:
            contents.insert(0, preamble)
        packet = av.Packet(b"".join(contents))
        packet.pts = pts.item(picture)
        packet.dts = dts.item(picture)
        packet.duration = durations.item(picture)
        packet.is_keyframe = picture == 0 or bool(index.packet_is_key[start])
        yield packet


def _dts_and_durations(pts: Ints, end_ticks: int) -> tuple[Ints, Ints]:
    """Work out each packet's dts and duration, from the pts of all of them in decoding order.

    The dts are the sorted pts, moved earlier until none is after its packet's pts. A picture lasts until the
    next is shown, and the last one until `end_ticks`.
    """
    sorted_pts = np.sort(pts)
    dts = sorted_pts - (sorted_pts - pts).max()
    sorted_durations = np.diff(sorted_pts, append=max(sorted_pts[-1] + 1, end_ticks))
    return dts, sorted_durations[sorted_pts.searchsorted(pts)]


def _display_seconds(index: Index, packets: Ints, first_frame: int) -> Floats:
    """When each packet's picture is shown, in seconds from `first_frame`.

    A picture that the source hides has no time. It gets one before all the others if it is undecodable or
    stored nearer to their start, and else one after them.
    """
    frames = index.packet_frames[packets]
    is_shown = frames >= 0
    times: Floats = index.times[frames] - index.times[first_frame]
    earliest, latest = times[is_shown].min(), times[is_shown].max()

    first_shown_packet = index.frame_packets[frames[is_shown].min()]
    last_shown_packet = packets[is_shown][-1]
    is_early = packets < (first_shown_packet + last_shown_packet + 1) / 2
    is_early |= (index.packet_flags[packets] & UNDECODABLE) > 0
    hidden_before = np.flatnonzero(~is_shown & is_early)
    hidden_after = np.flatnonzero(~is_shown & ~is_early)

    step_seconds = index.header.duration_seconds / len(index)
    times[hidden_before] = earliest - step_seconds * np.arange(len(hidden_before), 0, -1)
    times[hidden_after] = latest + step_seconds * np.arange(2, len(hidden_after) + 2)
    return times


def _verify(path: str, video: Video, frames: range) -> None:
    """Open the copy, and raise `NoExactCopy` unless it matches these frames of the video.

    Their number, their times, the shape of pixels, and the first and the last frame are compared.
    """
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
    if abs(copy.info.sample_aspect_ratio - video.info.sample_aspect_ratio) > MOST_ASPECT_ERROR:
        raise NoExactCopy("a copy of its packets does not keep the shape of its pixels")

    original = replace(video.reader, pixels=pixels)
    reads = [(copy.reader, 0), (original, frames[0]), (copy.reader, len(copy) - 1), (original, frames[-1])]
    copied_first, original_first, copied_last, original_last = map_in_order(_read_one, reads, len(reads))
    for copied, expected in ((copied_first, original_first), (copied_last, original_last)):
        if copied.damage or not np.array_equal(copied.pixels[0], expected.pixels[0]):
            raise NoExactCopy(f"in a copy of its packets, frame {expected.frames[0]} is damaged or differs")


def _read_one(reader_and_frame: tuple[Reader, int]) -> Any:
    """Read a batch of one frame, on one thread."""
    reader, frame = reader_and_frame
    return RunReader(reader, range(frame, frame + 1), 1).read(1)
