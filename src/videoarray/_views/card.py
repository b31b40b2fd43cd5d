"""How a video presents itself: a line of text, and a card for notebooks."""

import base64
import io
from html import escape
from typing import Any

import numpy as np
from dask.utils import format_bytes
from numpy.typing import NDArray

from videoarray._model.index import Ints
from videoarray._model.wording import clock, counted, printable
from videoarray._reading.opened_video import Video
from videoarray._reading.previews import previews

THUMBNAILS = 6
THUMBNAIL_HEIGHT = 96
MOST_DECODED_FRAMES, MOST_DECODED_PIXELS = 1000, 10**9  # for the thumbnails of a video with few keyframes
TIMELINE_WIDTH = 720
MOST_TAGS = 12
KEYFRAME_COLOUR = "#2a7fd4"
GAP_COLOUR = "#e4572e"


def one_line(video: Video) -> str:
    """The ``repr`` of a video."""
    file_count = f" ({len(video.places)} files)" if len(video.places) > 1 else ""
    return (
        f"<VideoArray {video.short_name!r}{file_count} {video.shape} {video.dtype}, "
        f"{video.info.codec}, {video.fps:.4g} fps, {clock(video.info.duration_seconds)}>"
    )


def facts(video: Video) -> dict[str, str]:
    """Describe a video in a few short texts, by the labels that they are shown with."""
    info = video.info
    decoded_size = format_bytes(video.shape[0] * video.frame_bytes)
    coding = f"{info.codec} {info.pixel_format} in {_container(video)}"
    if info.rotation:
        coding += f", turned by {info.rotation} degrees"
    audio = info.audio
    texts = {
        "array": f"{video.shape} {video.dtype}, {decoded_size} decoded",
        "time": _timing(video),
        "coding": coding,
        "keyframes": _keyframes(video),
        "sound": f"{audio.codec}, {audio.rate} Hz, {counted(audio.channels, 'channel')}" if audio else "none",
    }
    if len(video.streams) > 1:
        texts["segments"] = str(len(video.streams))
    return texts


def _keyframes(video: Video) -> str:
    """Say how many keyframes there are, and how far a read may have to go from one."""
    count = len(video.keyframes)
    if count == 1:
        return "1"
    longest_gop = int(np.diff(video.keyframes, append=video.shape[0]).max())
    return f"{count}, at most {counted(longest_gop, 'frame')} apart"


def _timing(video: Video) -> str:
    """Describe the duration and the rate, and say if the times have gaps or are not the file's."""
    text = f"{clock(video.info.duration_seconds)} at {video.fps:.5g} fps"
    if len(video.gaps):
        text += f", {counted(len(video.gaps), 'gap')}"
    if video.info.times_repaired:
        is_of_images = video.indexes[0].header.is_of_images
        text += ", a rate that is made up" if is_of_images else ", timestamps repaired"
    return text


def _container(video: Video) -> str:
    """The container's name. FFmpeg names a family, such as ``mov,mp4,m4a``, and the extension picks one."""
    names = video.info.container.split(",")
    extension = video.places[0].basename.lower().rpartition(".")[2]
    return extension if extension in names else names[0]


def card(video: Video) -> str:
    """The HTML that a notebook shows for a video: its name, thumbnails, timeline, facts and tags."""
    tags = [(key[:80], value[:200]) for key, value in list(video.info.tags.items())[:MOST_TAGS]]
    tags_section = f"<details><summary>tags</summary>{_table(tags)}</details>" if tags else ""
    return (
        '<div style="font:13px sans-serif;border:1px solid #8886;border-radius:6px;padding:10px;'
        f'max-width:{TIMELINE_WIDTH}px"><div style="margin-bottom:6px"><b>VideoArray</b> '
        f"<code>{_text(video.short_name)}</code></div>"
        f'<div style="display:flex;gap:4px">{"".join(_thumbnails(video))}</div>'
        f"{_timeline(video)}{_table(list(facts(video).items()))}{tags_section}</div>"
    )


def _text(value: str) -> str:
    """Make any text safe to put in the card's HTML."""
    return escape(printable(value)).replace("$", "<span>$</span>")  # Jupyter would typeset $...$ as maths


def _table(rows: list[tuple[str, str]]) -> str:
    """Lay out names and their values as an HTML table."""
    style = "text-align:left;vertical-align:top;padding:1px 12px 1px 0"
    # With `anywhere` a narrow table takes room from a column. With `break-word` only a very long name breaks.
    name_style = f"{style};max-width:12em;overflow-wrap:break-word;opacity:.6"
    value_style = f"{style};overflow-wrap:anywhere"
    lines = (
        f'<tr style="background:none"><td style="{name_style}">{_text(name)}</td>'
        f'<td style="{value_style}">{_text(value)}</td></tr>'
        for name, value in rows
    )
    return f'<table style="margin:0;font:inherit;table-layout:auto">{"".join(lines)}</table>'


def _timeline(video: Video) -> str:
    """Draw the video's duration as an SVG bar, with a tick at each keyframe and a box over each gap."""
    times = video.times
    duration_seconds = video.info.duration_seconds

    def columns(frames: Ints) -> Ints:
        return np.asarray((times[frames] - times[0]) / duration_seconds * (TIMELINE_WIDTH - 1), np.int64)

    ticks = "".join(f"M{x + 0.5} 0v14" for x in np.unique(columns(video.keyframes)))
    # A gap is named by the frame after it. Of those that begin in one column, only the first is drawn.
    gap_starts, drawn_gaps = np.unique(columns(video.gaps - 1), return_index=True)
    gap_widths = np.maximum(columns(video.gaps[drawn_gaps]) - gap_starts, 2)
    gaps = "".join(f"M{x} 0h{width}v14h-{width}z" for x, width in zip(gap_starts, gap_widths, strict=True))
    return (
        f'<svg viewBox="0 0 {TIMELINE_WIDTH} 14" preserveAspectRatio="none" '
        'style="display:block;width:100%;height:14px;margin-top:6px;background:#8882">'
        f'<path d="{ticks}" stroke="{KEYFRAME_COLOUR}" stroke-width="1.5"/>'
        f'<path d="{gaps}" fill="{GAP_COLOUR}"/></svg>'
        f'<div style="font-size:11px;margin:2px 0 6px"><span style="color:{KEYFRAME_COLOUR}">keyframes</span>'
        f' and <span style="color:{GAP_COLOUR}">gaps</span> over time</div>'
    )


def _thumbnails(video: Video) -> list[str]:
    """Make the HTML of a few evenly spread thumbnails."""
    candidates = _frames_that_decode_quickly(video)
    positions = np.linspace(0, len(candidates) - 1, THUMBNAILS).round().astype(int)
    frames = np.unique(candidates[positions]).tolist()
    return [
        f'<div style="min-width:0;font-size:11px"><img src="data:image/jpeg;base64,{_jpeg(pixels)}" '
        f'alt="frame {frame}" style="display:block;max-width:100%;margin:0">{frame}</div>'
        for frame, pixels in previews(video, frames, THUMBNAIL_HEIGHT, None).items()
    ]


def _frames_that_decode_quickly(video: Video) -> Ints:
    """The keyframes. If there are too few for the thumbnails, also the frames that follow each closely."""
    keyframes = video.reader.safe_keyframes
    if len(keyframes) >= THUMBNAILS:
        return keyframes
    header = video.indexes[0].header
    most_frames = min(MOST_DECODED_FRAMES, MOST_DECODED_PIXELS // (header.width * header.height))
    most_of_a_gop = max(THUMBNAILS, most_frames // len(keyframes))
    frames = np.unique(keyframes[:, None] + np.arange(most_of_a_gop))
    return frames[frames < video.shape[0]]


def _jpeg(pixels: NDArray[Any]) -> str:
    """Encode a picture as a JPEG, in base64."""
    from PIL import Image

    encoded = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(encoded, "JPEG", quality=80)
    return base64.b64encode(encoded.getvalue()).decode()
