"""A frame as a small picture, together with what the player says of it."""

import io
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes import resolved
from videoarray._expressions.stream import stream
from videoarray._frame_source import FrameSource
from videoarray._model.errors import DecodeWarning
from videoarray._model.wording import printable
from videoarray._pixels.levels import Levels, to_8_bits
from videoarray._player.contrast import Contrast
from videoarray._player.rows import Rows

WIDTH, HEIGHT = 720, 540  # the most on screen, in CSS pixels
MOST_DENSITY = 3  # of a screen's own pixels to each of those


class Drawing(NamedTuple):
    """A picture and its label. They travel in one message, so that they cannot be shown apart."""

    row: int
    label: str
    note: str
    picture: bytes  # empty if the frame could not be had
    kind: str  # the picture's media type
    can_reset: bool  # True if its levels come from the frames shown so far


class Screen:
    """Draws the frames of one source."""

    def __init__(self, source: FrameSource, levels: Levels | None) -> None:
        frames: Any = np.asarray(source.frames) if isinstance(source.frames, list | tuple) else source.frames
        shape = tuple(getattr(frames, "shape", ()))
        if (
            len(shape) not in (3, 4)
            or shape[3:] not in ((), (1,), (3,), (4,))
            or not all(size > 0 for size in shape)
        ):
            raise ValueError(
                f"video must have the shape (frames, height, width) or (frames, height, width, 3 or 4), not "
                f"{shape}"
            )
        self._frames, self._expression = frames, source.expression
        self.rows, self.contrast = Rows(int(shape[0]), source.numbers, source.times), Contrast(levels)
        scale = min(WIDTH / shape[2], HEIGHT / shape[1])
        scale = min(scale, max(1, scale // 2))  # a small frame is enlarged, by whole steps
        self.size = max(1, round(shape[2] * scale)), max(1, round(shape[1] * scale))

    def draw(self, row: int, density: float = 1, *, may_raise: bool = False) -> Drawing:
        picture, kind, levels, notes = b"", "", None, []
        try:
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always", DecodeWarning)
                pixels, levels = self._in_8_bits(self._frame(row), density)
                picture, kind = _encoded(pixels, self.size, density)
            notes += ["damaged"] * any(warning.category is DecodeWarning for warning in said)
        except Exception as error:  # the kernel would drop it in silence
            if may_raise:
                raise
            notes.append(printable(f"{type(error).__name__}: {error}"))
        notes += [f"levels {levels[0]:.5g} to {levels[1]:.5g}"] if levels else []
        can_reset = bool(levels) and not self.contrast.is_fixed
        return Drawing(row, self.rows.label(row), ", ".join(notes), picture, kind, can_reset)

    def _frame(self, row: int) -> NDArray[Any]:
        if self._expression is None:
            frame = self._frames[row]
            whole: NDArray[Any] = np.asanyarray(frame.compute() if hasattr(frame, "compute") else frame)
            return whole
        self._expression = resolved(self._expression, 0)  # so that a lazy background is computed once
        (batch,) = stream(self._expression, [range(row, row + 1)])
        pixels: NDArray[Any] = batch.pixels[0]
        return pixels

    def _in_8_bits(self, frame: NDArray[Any], density: float) -> tuple[NDArray[np.uint8], Levels | None]:
        frame = np.ma.filled(frame[..., 0] if frame.shape[2:] == (1,) else frame, 0)
        if frame.dtype.kind not in "biuf":
            raise TypeError(f"frames of dtype {frame.dtype} cannot be shown. Convert them to real numbers.")
        if frame.dtype not in (np.uint8, bool):  # scaling costs by the pixel
            step = max(1, int(frame.shape[1] / (self.size[0] * density)))
            frame = frame[::step, ::step]
        has_alpha = frame.shape[2:] == (4,)
        colour = frame[..., :3] if has_alpha else frame
        if not (levels := self.contrast.levels_for(colour)):
            return (frame * np.uint8(255) if frame.dtype == bool else frame), None
        pixels = to_8_bits(colour, *levels)
        return (np.dstack([pixels, _opacity(frame[..., 3])]) if has_alpha else pixels), levels


def _opacity(alpha: NDArray[Any]) -> Any:
    """Alpha has a scale of its own, whatever the levels. Opaque is 1, 255 or the largest value."""
    most = float(np.max(alpha, where=np.isfinite(alpha), initial=0))
    return to_8_bits(alpha, 0, 1 if most <= 1 else max(most, 255))


def _encoded(pixels: NDArray[np.uint8], size: tuple[int, int], density: float) -> tuple[bytes, str]:
    from PIL import Image

    image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    density = min(max(density, 1), MOST_DENSITY)
    image.thumbnail(
        (round(size[0] * density), round(size[1] * density)), Image.Resampling.BILINEAR, reducing_gap=1
    )
    kind = "png" if image.mode == "RGBA" or image.width < size[0] else "jpeg"  # enlarged pixels stay sharp
    image.save(file, kind, quality=88, compress_level=1)
    return file.getvalue(), f"image/{kind}"
