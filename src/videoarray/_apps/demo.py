"""``videoarray demo``: motion per frame, saved as a contact sheet with a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._array import VideoArray
from videoarray._io.files import check_spared
from videoarray._io.place import Place
from videoarray._jobs.map_frames import map_frames
from videoarray._model.wording import printable
from videoarray._reading.previews import previews

MOST_CHUNKS, MOTION_WIDTH = 24, 160
COLUMNS, ROWS, CELL_WIDTH, MARGIN, PLOT_HEIGHT = 4, 2, 280, 12, 220
INK, LINE, FAINT = (40, 44, 52), (42, 127, 212), (208, 212, 218)


def demo(source: str | Path, output: Path, options: Mapping[str, Any]) -> bool:
    """Run the demo with these options of `VideoArray`, and give True if the video is sound."""
    if not output.parent.is_dir():
        raise FileNotFoundError(f"{output}: there is no folder {output.parent} to save it in")
    video = VideoArray(source, **options)
    check_spared(video._video.places, Place(str(output.absolute()), True))
    sizes = video.to_dask().chunks[0]
    listed = ", ".join(map(str, sizes[:MOST_CHUNKS])) + (", ..." if len(sizes) > MOST_CHUNKS else "")
    print(video)
    print(f"Frames in each of its {len(sizes)} chunk(s): {listed}", flush=True)

    is_plain = video.dtype.name in ("bool", "uint8", "uint16")  # other dtypes have no format="gray"
    size: Any = {"format": "gray" if is_plain else None, "width": min(MOTION_WIDTH, video.shape[2])}
    small = VideoArray(source, **options, **size)
    result = map_frames(_motion, small, overlap=(1, 0))
    motion = result["result"].values
    print(f"Most motion at frame {motion.argmax()}, {video.times[motion.argmax()]:.2f} s")

    shown = np.unique(np.linspace(0, len(video) - 1, COLUMNS * ROWS).round().astype(int))
    height, width = (None, CELL_WIDTH) if video.shape[2] >= video.shape[1] else (CELL_WIDTH, None)
    _sheet(previews(video._video, shown.tolist(), height, width, warn=True), video.times, motion).save(
        output, "PNG"
    )
    print(f"Saved {printable(output)}")
    return not (video._video.cut_short or result["status"].values.any())


def _motion(batch: NDArray[Any]) -> Any:
    return np.abs(np.diff(batch.astype(np.float32), axis=0)).mean(axis=tuple(range(1, batch.ndim)))


def _sheet(thumbnails: dict[int, NDArray[Any]], times: NDArray[Any], motion: NDArray[Any]) -> Any:
    from PIL import Image, ImageDraw

    cell_width, cell_height = CELL_WIDTH + MARGIN, max(map(len, thumbnails.values()), default=0) + 30
    top = MARGIN + cell_height * -(-len(thumbnails) // COLUMNS) + 26
    sheet = Image.new("RGB", (MARGIN + COLUMNS * cell_width, top + PLOT_HEIGHT + 34), "white")
    draw = ImageDraw.Draw(sheet)
    left, right, bottom = 56, sheet.width - 2 * MARGIN, top + PLOT_HEIGHT
    span, peak = max(times[-1] - times[0], 1e-9), max(motion.max(), 1e-9)
    xs = left + (times - times[0]) / span * (right - left)
    for at, (frame, pixels) in enumerate(thumbnails.items()):
        x, y = MARGIN + at % COLUMNS * cell_width, MARGIN + at // COLUMNS * cell_height
        sheet.paste(Image.fromarray(pixels), (x, y))
        draw.text((x, y + len(pixels) + 3), f"frame {frame}, {times[frame]:.2f} s", INK, font_size=14)
        draw.line((xs[frame], top, xs[frame], bottom), FAINT)
        draw.text((xs[frame], bottom + 6), f"{times[frame]:.1f} s", INK, anchor="ma", font_size=13)
    for level in (0, peak / 2, peak):
        y = round(bottom - level / peak * PLOT_HEIGHT)
        draw.line((left, y, right, y), FAINT)
        draw.text((left - 6, y), f"{level:.2f}", INK, anchor="rm", font_size=13)
    draw.text((left, top - 24), "Motion: mean change in gray level from the frame before", INK, font_size=15)
    draw.line(list(zip(xs.tolist(), (bottom - motion / peak * PLOT_HEIGHT).tolist(), strict=True)), LINE, 2)
    return sheet
