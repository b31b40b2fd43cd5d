"""Open a file, pick its video stream, and say plainly why when that fails."""

import contextlib
from itertools import islice
from typing import Any

import av
from av.stream import Disposition

from videoarray._bitstream import mp4
from videoarray._decoding.demuxer import BLOCK_BYTES, Demuxer, SourceFile
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._runtime.limits import limit

# FFmpeg would draw the first kind as pictures of text, and follow the second to other files.
TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")
LIST_FORMATS = ("concat", "hls", "dash", "imf", "sdp")
LIST_MARKS = (b"#EXTM3U", b"ffconcat", b"<MPD", b"v=0\n", b"v=0\r")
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
    if not (moov := mp4.find_moov(source.read, source.size)) or moov.stop - moov.body > mp4.MOST_MOOV_BYTES:
        return
    header = source.read(moov.body, moov.stop, moov.stop + 64)
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(mp4.first_reads(header, limit("max-frames"))):
        start, stop = max(0, start - 64), min(source.size, stop + BLOCK_BYTES, start + MOST_PREFETCH_BYTES)
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    list(source.read_each(merged[:16]))


def open_demuxer(file: SourceFile, **options: str) -> Demuxer:
    source = file.source
    if not source.size:
        raise VideoError(f"{source.place}: the file is empty. Check that the recording or the copy finished.")
    if any(mark in source.read(0, 256) for mark in LIST_MARKS[:3]) or source.read(0, 4) in LIST_MARKS:
        raise _not_a_video(source, "a playlist or a script that names other files")
    try:
        demuxer = Demuxer(file, max_pixels=str(PROBE_PIXELS), skip_loop_filter="all", **options)
    except (av.FFmpegError, UnicodeDecodeError) as error:
        if source.read(4, 8) in (b"styp", b"sidx", b"moof"):
            raise part_of_a_stream(source, "one media segment") from None
        if source.read(4, 8) in mp4.TOP_LEVEL and mp4.read_moov(source.read, source.size) is None:
            raise VideoError(
                f"{source.place}: this MP4 has no moov box, which lists its frames: the recording or the "
                "copy never finished. Copy it again, or rebuild it with a repair tool such as untrunc."
            ) from None
        cause = getattr(error, "strerror", error)
        raise _not_a_video(source, f"not a video that FFmpeg can read: {cause}") from None
    if (name := demuxer.container.format.name) in (*TEXT_FORMATS, *LIST_FORMATS):
        demuxer.close()
        raise _not_a_video(source, "text, not a video" if name in TEXT_FORMATS else "a playlist")
    return demuxer


def pick_stream(demuxer: Demuxer, wanted: int | None) -> Any:
    container, place = demuxer.container, demuxer.file.source.place
    videos = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not videos:
        kinds = " and ".join(sorted({s.type for s in container.streams if s.type != "video"})) or "no stream"
        raise VideoError(
            f"{place}: it has no video stream (it holds {kinds}). Check that this is the right file."
        )
    if wanted is None:
        best = container.streams.best("video")
        stream = next((s for s in videos if best is not None and s.index == best.index), videos[0])
    elif wanted < len(videos):
        stream = videos[wanted]
    else:
        raise ValueError(f"{place}: stream must be from 0 to {len(videos) - 1}, or None, not {wanted}")
    if stream.codec_context is None:
        raise VideoError(
            f"{place}: the FFmpeg {av.ffmpeg_version_info} in PyAV has no decoder for this video's "
            f"codec{_tag(demuxer, stream)}. Upgrade av, or build it against an FFmpeg that has one."
        )
    check_limits(demuxer.file.source, *_claimed_size(demuxer, stream), stream.frames)
    return stream


def part_of_a_stream(source: Source, part: str) -> VideoError:
    return VideoError(
        f"{source.place}: this is {part} of an HLS or DASH stream, and holds no video on its own. Join the "
        "init file and its .m4s segments, in order, into one file: cat init.mp4 s0.m4s s1.m4s > video.mp4"
    )


def _tag(demuxer: Demuxer, stream: Any) -> str:
    """Words that give the file's tag for a codec that FFmpeg does not know, which PyAV does not expose."""
    source, container = demuxer.file.source, demuxer.container.format.name
    if container.startswith("mov"):
        tag = mp4.Track(source.read, source.size, stream.id).codec_tag()
    else:
        formats = source.read(0, 2**16).split(b"strf")[1:] if container == "avi" else []
        tag = b"".join(bitmap[20:24] for bitmap in formats[stream.index : stream.index + 1])
    return f" (its tag is {tag.decode(errors='replace')!a})" if tag else ""


def _claimed_size(demuxer: Demuxer, stream: Any) -> tuple[int, int]:
    """The height and width in the header. Probing erases a size that is too large, so it may be avoided."""
    if stream.codec_context.width:
        return stream.codec_context.height, stream.codec_context.width
    with (
        contextlib.suppress(av.FFmpegError, UnicodeDecodeError),
        contextlib.closing(Demuxer(SourceFile(demuxer.file.source), codec_whitelist="none")) as unprobed,
    ):
        for same in unprobed.container.streams.video:
            if same.index == stream.index and same.codec_context is not None:
                return same.codec_context.height, same.codec_context.width
    return 0, 0


def check_limits(source: Source, height: int = 0, width: int = 0, frames: int = 0) -> None:
    for key, count, claim in (
        ("max-pixels", height * width, f"frames of {height} x {width}"),
        ("max-frames", frames, f"{frames} frames"),
    ):
        if count > limit(key):
            raise VideoError(
                f"{source.place}: it claims {claim}, over the limit of {limit(key)}. "
                f"If that is real, raise videoarray.{key} in dask.config."
            )


def _not_a_video(source: Source, cause: str) -> VideoError:
    return VideoError(
        f"{source.place}: this is {cause}. Give the path of the video file itself, or a list of them."
    )
