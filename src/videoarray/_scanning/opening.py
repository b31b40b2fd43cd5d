"""Open a file, pick its video stream, and say plainly why when that fails."""

import contextlib
from collections.abc import Iterable
from itertools import islice
from typing import Any

import av
from av.stream import Disposition

from videoarray._bitstream import mp4
from videoarray._decoding.demuxer import BLOCK_BYTES, Demuxer, SourceFile
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._runtime.limits import limit
from videoarray._runtime.size_checks import check_frame_count, check_frame_size

# FFmpeg would draw the first kind as pictures of text, and follow the second to other files.
TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")
LIST_FORMATS = ("concat", "hls", "dash", "imf", "sdp")
LIST_MARKS = (b"#EXTM3U", b"ffconcat", b"<MPD")  # anywhere near the start
SDP_STARTS = (b"v=0\n", b"v=0\r")
PROBE_PIXELS = 2**27  # a larger picture is not decoded just to learn its size
MOST_PREFETCH_BYTES = 2**25


def fetch_mp4_start(source: Source) -> None:
    """Fetch what opening a remote MP4 will read, in two round trips: the header, then the first packets."""
    if source.place.local or source.place.holder is not None or source.read(4, 8) not in mp4.TOP_LEVEL:
        return
    for box in islice(mp4.boxes(source.read, 0, source.size), 8):
        if box.kind == b"moov":
            break
        if box.kind == b"mdat" and source.size - box.stop <= MOST_PREFETCH_BYTES:
            source.read(box.stop, source.size)  # the header is there, and its size would take a request
    moov = mp4.find_moov(source.read, source.size)
    if moov is None or moov.stop - moov.body > mp4.MOST_MOOV_BYTES:
        return
    header = source.read(moov.body, moov.stop, moov.stop + 64)
    ranges = _widen_and_merge(mp4.first_reads(header, limit("max-frames")), source.size)
    list(source.read_each(ranges[:16]))  # the source keeps what it has read


def _widen_and_merge(ranges: Iterable[tuple[int, int]], file_size: int) -> list[tuple[int, int]]:
    """Widen byte ranges by what the demuxer reads around them, and join those that then touch."""
    merged: list[tuple[int, int]] = []
    for wanted_start, wanted_stop in sorted(ranges):
        start = max(0, wanted_start - 64)
        stop = min(file_size, wanted_stop + BLOCK_BYTES, wanted_start + MOST_PREFETCH_BYTES)
        if merged:
            previous_start, previous_stop = merged[-1]
            if start <= previous_stop:
                merged[-1] = (previous_start, max(previous_stop, stop))
                continue
        merged.append((start, stop))
    return merged


def open_demuxer(file: SourceFile, **options: str) -> Demuxer:
    """Open a file in FFmpeg, or raise a `VideoError` that says what it is if it is not a video."""
    source = file.source
    if not source.size:
        raise VideoError(f"{source.place}: the file is empty. Check that the recording or the copy finished.")
    beginning = source.read(0, 256)
    if any(mark in beginning for mark in LIST_MARKS) or beginning.startswith(SDP_STARTS):
        raise _not_a_video(source, "a playlist or a script that names other files")
    try:
        demuxer = Demuxer(file, max_pixels=str(PROBE_PIXELS), skip_loop_filter="all", **options)
    except (av.FFmpegError, UnicodeDecodeError) as error:
        raise _explain_failure(source, error) from None
    container = demuxer.container.format.name
    if container in TEXT_FORMATS or container in LIST_FORMATS:
        demuxer.close()
        raise _not_a_video(source, "text, not a video" if container in TEXT_FORMATS else "a playlist")
    return demuxer


def _explain_failure(source: Source, error: Exception) -> VideoError:
    """The error for a file that FFmpeg could not open, with the likeliest cause."""
    first_box_kind = source.read(4, 8)
    if first_box_kind in (b"styp", b"sidx", b"moof"):
        return part_of_a_stream(source, "one media segment")
    if first_box_kind in mp4.TOP_LEVEL and mp4.read_moov(source.read, source.size) is None:
        return VideoError(
            f"{source.place}: this MP4 has no moov box, which lists its frames: the recording or the "
            "copy never finished. Copy it again, or rebuild it with a repair tool such as untrunc."
        )
    cause = getattr(error, "strerror", error)
    return _not_a_video(source, f"not a video that FFmpeg can read: {cause}")


def pick_stream(demuxer: Demuxer, stream_number: int | None) -> Any:
    """PyAV's video stream of this number, or for None the one that a player would take.

    Cover art is left out. Raises if there is no such stream, if it cannot be decoded, or if it is over the
    limits.
    """
    container = demuxer.container
    place = demuxer.file.source.place
    videos = [video for video in container.streams.video if not video.disposition & Disposition.attached_pic]
    if not videos:
        other_kinds = sorted({other.type for other in container.streams if other.type != "video"})
        contents = " and ".join(other_kinds) or "no stream"
        raise VideoError(
            f"{place}: it has no video stream (it holds {contents}). Check that this is the right file."
        )
    if stream_number is None:
        best = container.streams.best("video")
        stream = next(
            (video for video in videos if best is not None and video.index == best.index), videos[0]
        )
    elif stream_number < len(videos):
        stream = videos[stream_number]
    else:
        raise ValueError(f"{place}: stream must be from 0 to {len(videos) - 1}, or None, not {stream_number}")
    if stream.codec_context is None:
        tag = _codec_tag(demuxer, stream)
        tag_note = f" (its tag is {tag.decode(errors='replace')!a})" if tag else ""
        raise VideoError(
            f"{place}: the FFmpeg {av.ffmpeg_version_info} in PyAV has no decoder for this video's "
            f"codec{tag_note}. Upgrade av, or build it against an FFmpeg that has one."
        )
    height, width = _claimed_size(demuxer, stream)
    check_frame_size(place, height, width)
    check_frame_count(place, stream.frames)
    return stream


def part_of_a_stream(source: Source, part: str) -> VideoError:
    """The error for one file of an HLS or DASH stream. `part` says which, such as "the init file"."""
    return VideoError(
        f"{source.place}: this is {part} of an HLS or DASH stream, and holds no video on its own. Join the "
        "init file and its .m4s segments, in order, into one file: cat init.mp4 s0.m4s s1.m4s > video.mp4"
    )


def _codec_tag(demuxer: Demuxer, stream: Any) -> bytes:
    """The four letters by which an MP4 or an AVI names a codec, which PyAV does not expose.

    The result is empty if unknown.
    """
    source = demuxer.file.source
    container = demuxer.container.format.name
    if container.startswith("mov"):
        return mp4.Track(source.read, source.size, stream.id).codec_tag()
    if container != "avi":
        return b""
    _, *stream_formats = source.read(0, 2**16).split(b"strf")  # each stream has one chunk of that name
    if stream.index >= len(stream_formats):
        return b""
    tag: bytes = stream_formats[stream.index][20:24]
    return tag


def _claimed_size(demuxer: Demuxer, stream: Any) -> tuple[int, int]:
    """The height and the width that the file's header states, or zeros.

    FFmpeg erases a size that is too large when it probes a stream. Then the file is opened again, with no
    decoder to probe with.
    """
    if stream.codec_context.width:
        return stream.codec_context.height, stream.codec_context.width
    with (
        contextlib.suppress(av.FFmpegError, UnicodeDecodeError),
        contextlib.closing(Demuxer(SourceFile(demuxer.file.source), codec_whitelist="none")) as unprobed,
    ):
        for video in unprobed.container.streams.video:
            if video.index == stream.index and video.codec_context is not None:
                return video.codec_context.height, video.codec_context.width
    return 0, 0


def _not_a_video(source: Source, cause: str) -> VideoError:
    return VideoError(
        f"{source.place}: this is {cause}. Give the path of the video file itself, or a list of them."
    )
