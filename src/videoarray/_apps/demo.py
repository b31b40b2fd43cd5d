"""``videoarray demo``: motion per frame, saved as a contact sheet with a plot."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._array import VideoArray
from videoarray._io.overwriting import check_not_an_input
from videoarray._io.place import Place
from videoarray._jobs.map_frames import map_frames
from videoarray._model.wording import counted, printable
from videoarray._reading.previews import previews

MOST_LISTED_CHUNKS = 24
MOTION_WIDTH = 160  # frames are scaled down to this for measuring motion
COLUMNS, ROWS = 4, 2  # of thumbnails
CELL_WIDTH, MARGIN, PLOT_HEIGHT = 280, 12, 220  # in pixels
INK = (40, 44, 52)  # the colour of text
LINE = (42, 127, 212)  # of the curve
FAINT = (208, 212, 218)  # of the grid


def demo(source: str | Path, output: Path, options: Mapping[str, Any]) -> bool:
    """Run the demo with these options of `VideoArray`, and give True if the video is undamaged."""
    if not output.parent.is_dir():
        raise FileNotFoundError(f"{output}: there is no folder {output.parent} to save it in")
    video = VideoArray(source, **options)
    check_not_an_input(video._video.places, Place(str(output.absolute()), True))
    _print_chunks(video)

    can_be_gray = video.dtype.name in ("bool", "uint8", "uint16")  # other dtypes have no format="gray"
    width = min(MOTION_WIDTH, video.shape[2])
    small = VideoArray(source, **options, format="gray" if can_be_gray else None, width=width)
    result = map_frames(_motion, small, overlap=(1, 0))
    motion = result["result"].values
    print(f"Most motion at frame {motion.argmax()}, {video.times[motion.argmax()]:.2f} s")

    sheet = _contact_sheet(_thumbnails(video), video.times, motion)
    sheet.save(output, "PNG")
    print(f"Saved {printable(output)}")
    return not (video._video.cut_short or result["status"].values.any())


def _print_chunks(video: VideoArray) -> None:
    chunk_lengths = video.to_dask().chunks[0]
    listed = ", ".join(map(str, chunk_lengths[:MOST_LISTED_CHUNKS]))
    if len(chunk_lengths) > MOST_LISTED_CHUNKS:
        listed += ", ..."
    print(video)
    print(f"Frames in its {counted(len(chunk_lengths), 'chunk')}: {listed}", flush=True)


def _motion(batch: NDArray[Any]) -> Any:
    """For each frame but the first, the mean absolute change of its pixels from the frame before."""
    changes = np.abs(np.diff(batch.astype(np.float32), axis=0))
    return changes.mean(axis=tuple(range(1, batch.ndim)))


def _thumbnails(video: VideoArray) -> dict[int, NDArray[Any]]:
    """Evenly spaced frames by their numbers, each scaled so that its longer side fills a cell."""
    frames = np.unique(np.linspace(0, len(video) - 1, COLUMNS * ROWS).round().astype(int)).tolist()
    height, width = video.shape[1:3]
    if width >= height:
        return previews(video._video, frames, None, CELL_WIDTH, warn=True)
    return previews(video._video, frames, CELL_WIDTH, None, warn=True)


def _contact_sheet(thumbnails: dict[int, NDArray[Any]], times: NDArray[Any], motion: NDArray[Any]) -> Any:
    """Draw a PIL image with a grid of the thumbnails, and below it a plot of the motion over time."""
    from PIL import Image, ImageDraw

    cell_width = CELL_WIDTH + MARGIN
    cell_height = max(map(len, thumbnails.values()), default=0) + 30  # with room for a caption
    row_count = math.ceil(len(thumbnails) / COLUMNS)
    plot_top = MARGIN + cell_height * row_count + 26
    sheet = Image.new("RGB", (MARGIN + COLUMNS * cell_width, plot_top + PLOT_HEIGHT + 34), "white")
    draw = ImageDraw.Draw(sheet)
    for cell, (frame, pixels) in enumerate(thumbnails.items()):
        row, column = divmod(cell, COLUMNS)
        x = MARGIN + column * cell_width
        y = MARGIN + row * cell_height
        sheet.paste(Image.fromarray(pixels), (x, y))
        draw.text((x, y + len(pixels) + 3), f"frame {frame}, {times[frame]:.2f} s", INK, font_size=14)
    _draw_plot(draw, times, motion, list(thumbnails), top=plot_top, right=sheet.width - 2 * MARGIN)
    return sheet


def _draw_plot(
    draw: Any, times: NDArray[Any], motion: NDArray[Any], marked_frames: list[int], *, top: int, right: int
) -> None:
    """Plot the motion over time, with a vertical line at each of the marked frames."""
    left = 56
    bottom = top + PLOT_HEIGHT
    duration_seconds = max(times[-1] - times[0], 1e-9)
    peak = max(motion.max(), 1e-9)
    xs = left + (times - times[0]) / duration_seconds * (right - left)
    ys = bottom - motion / peak * PLOT_HEIGHT
    for frame in marked_frames:
        draw.line((xs[frame], top, xs[frame], bottom), FAINT)
        draw.text((xs[frame], bottom + 6), f"{times[frame]:.1f} s", INK, anchor="ma", font_size=13)
    for level in (0, peak / 2, peak):
        y = round(bottom - level / peak * PLOT_HEIGHT)
        draw.line((left, y, right, y), FAINT)
        draw.text((left - 6, y), f"{level:.2f}", INK, anchor="rm", font_size=13)
    draw.text((left, top - 24), "Motion: mean change in gray level from the frame before", INK, font_size=15)
    draw.line(list(zip(xs.tolist(), ys.tolist(), strict=True)), LINE, 2)
