"""A frame as a small picture, together with what the player says of it."""

import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes.operands import resolved
from videoarray._expressions.stream import stream
from videoarray._frame_source import FrameSource
from videoarray._model.errors import DecodeWarning
from videoarray._model.wording import printable
from videoarray._pixels.levels import Levels, to_8_bits
from videoarray._player.contrast import Contrast
from videoarray._player.rows import PlayedRows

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
    """Draws the frames of one source. `size` is their width and height on screen, in CSS pixels."""

    def __init__(self, source: FrameSource, levels: Levels | None) -> None:
        frames: Any = np.asarray(source.frames) if isinstance(source.frames, list | tuple) else source.frames
        shape = tuple(getattr(frames, "shape", ()))
        _check_shape(shape)
        length, height, width = shape[:3]
        self._frames = frames
        self._expression = source.expression
        self.rows = PlayedRows(int(length), source.numbers, source.times)
        self.contrast = Contrast(levels, self._read_samples)
        self.size = _size_on_screen(width, height)

    def draw(self, row: int, density: float = 1, *, may_raise: bool = False) -> Drawing:
        """Read a row, and draw it for a screen with `density` pixels to a CSS pixel.

        Unless `may_raise`, an error becomes the drawing's note.
        """
        picture = b""
        media_type = ""
        levels = None
        notes = []
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", DecodeWarning)
                pixels, levels = self._in_8_bits(self._read_frame(row), density)
                picture, media_type = _encoded(pixels, self.size, density)
            if any(warning.category is DecodeWarning for warning in caught):
                notes.append("damaged")
        except Exception as error:  # the kernel would drop it in silence
            if may_raise:
                raise
            notes.append(printable(f"{type(error).__name__}: {error}"))
        if levels:
            black, white = levels
            notes.append(f"levels {black:.5g} to {white:.5g}")
        can_reset = bool(levels) and not self.contrast.is_fixed
        return Drawing(row, self.rows.label(row), ", ".join(notes), picture, media_type, can_reset)

    def _read_frame(self, row: int) -> NDArray[Any]:
        if self._expression is None:
            frame = self._frames[row]
            computed: NDArray[Any] = np.asanyarray(frame.compute() if hasattr(frame, "compute") else frame)
            return computed
        self._expression = resolved(self._expression, 0)  # so that a lazy background is computed once
        (batch,) = stream(self._expression, [range(row, row + 1)])
        pixels: NDArray[Any] = batch.pixels[0]
        return pixels

    def _read_samples(self) -> Iterator[NDArray[Any]]:
        """Yield the colours of the middle frame and of the last, as far as they can be had."""
        for row in (self.rows.length // 2, self.rows.length - 1):
            try:
                with warnings.catch_warnings(action="ignore"):
                    frame = self._read_frame(row)
            except Exception:  # it is reported if that frame is shown
                continue
            yield _colours_of(np.ma.filled(frame, 0))

    def _in_8_bits(self, frame: NDArray[Any], density: float) -> tuple[NDArray[np.uint8], Levels | None]:
        """Convert a frame to uint8. Gives it, and the levels that became black and white if it was scaled."""
        frame = np.ma.filled(frame[..., 0] if frame.shape[2:] == (1,) else frame, 0)
        if frame.dtype.kind not in "biuf":
            raise TypeError(f"frames of dtype {frame.dtype} cannot be shown. Convert them to real numbers.")
        if frame.dtype not in (np.uint8, bool):  # scaling costs by the pixel, so drop those that won't show
            screen_width, _ = self.size
            step = max(1, int(frame.shape[1] / (screen_width * density)))
            frame = frame[::step, ::step]
        colour = _colours_of(frame)
        levels = self.contrast.levels_for(colour)
        if not levels:
            pixels = frame * np.uint8(255) if frame.dtype == bool else frame
            return pixels, None
        pixels = to_8_bits(colour, *levels)
        if _has_alpha(frame):
            pixels = np.dstack([pixels, _alpha_in_8_bits(frame[..., 3])])
        return pixels, levels


def _check_shape(shape: tuple[int, ...]) -> None:
    is_of_frames = len(shape) in (3, 4) and shape[3:] in ((), (1,), (3,), (4,))
    if not is_of_frames or not all(size > 0 for size in shape):
        raise ValueError(
            f"video must have the shape (frames, height, width) or (frames, height, width, 3 or 4), not "
            f"{shape}"
        )


def _size_on_screen(width: int, height: int) -> tuple[int, int]:
    """The width and height at which a frame is shown.

    A large frame shrinks to fit the player. A small one grows by a whole factor, to at most half of it.
    """
    scale = min(WIDTH / width, HEIGHT / height)
    if scale > 1:
        scale = max(1, scale // 2)
    return max(1, round(width * scale)), max(1, round(height * scale))


def _has_alpha(frame: NDArray[Any]) -> bool:
    return frame.shape[2:] == (4,)


def _colours_of(frame: NDArray[Any]) -> NDArray[Any]:
    """The frame without any alpha."""
    return frame[..., :3] if _has_alpha(frame) else frame


def _alpha_in_8_bits(alpha: NDArray[Any]) -> Any:
    """Scale alpha by itself, whatever the levels of the colours. Opaque is 1, 255 or the largest value."""
    largest = float(np.max(alpha, where=np.isfinite(alpha), initial=0))
    opaque = 1 if largest <= 1 else max(largest, 255)
    return to_8_bits(alpha, 0, opaque)


def _encoded(pixels: NDArray[np.uint8], size: tuple[int, int], density: float) -> tuple[bytes, str]:
    """Shrink a frame to what the screen can show, and compress it. Gives the bytes and their media type."""
    from PIL import Image

    width, height = size
    density = min(max(density, 1), MOST_DENSITY)
    image = Image.fromarray(np.ascontiguousarray(pixels))
    image.thumbnail(
        (round(width * density), round(height * density)), Image.Resampling.BILINEAR, reducing_gap=1
    )
    is_enlarged = image.width < width  # by the browser; in a PNG its pixels stay sharp
    image_format = "png" if image.mode == "RGBA" or is_enlarged else "jpeg"
    file = io.BytesIO()
    image.save(file, image_format, quality=88, compress_level=1)
    return file.getvalue(), f"image/{image_format}"
