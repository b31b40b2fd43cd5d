"""A frame as a small picture, together with what the player says of it."""

import io
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.nodes import resolved
from videoarray._expressions.stream import stream
from videoarray._frame_source import FrameSource
from videoarray._model.errors import DecodeWarning
from videoarray._model.wording import printable

FPS = 30  # of frames without times
WIDTH, HEIGHT = 720, 540  # the most on screen, in CSS pixels
MOST_DENSITY = 3  # of a screen's own pixels to each of those


class Screen:
    """Draws the frames of one source."""

    def __init__(self, source: FrameSource) -> None:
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
        self._source, self._frames, self.length = source, frames, shape[0]
        self._expression = source.expression
        self._limits: tuple[float, float] | None = None
        scale = min(WIDTH / shape[2], HEIGHT / shape[1])
        scale = min(scale, max(1, scale // 2))  # a small frame is enlarged, by whole steps
        self.size = max(1, round(shape[2] * scale)), max(1, round(shape[1] * scale))
        steps = np.abs(np.diff(source.times)) if source.times is not None else np.zeros(self.length - 1)
        usual = np.median(steps[steps > 0]) if steps.any() else 1 / FPS
        self._clock = np.cumsum(
            [0, *np.where(steps > 0, steps, usual), usual]
        )  # when each is shown, and the end

    def row_at(self, seconds: float) -> int:
        return int(np.clip(self._clock.searchsorted(seconds + 1e-9, "right") - 1, 0, self.length - 1))

    def draw(self, row: int, density: float = 1, *, may_raise: bool = False) -> dict[str, Any]:
        """One message holds the picture and its label, so that they cannot be shown apart."""
        _, _, numbers, times = self._source
        label = f"frame {row if numbers is None else numbers[row]}" + (
            "" if times is None else f", {times[row]:.3f} s"
        )
        picture, kind, notes = b"", "", []
        try:
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always", DecodeWarning)
                picture, kind = _encoded(self._levels(self._frame(row), density), self.size, density)
            notes += ["damaged"] * any(warning.category is DecodeWarning for warning in said)
        except Exception as error:  # the kernel would drop it in silence
            if may_raise:
                raise
            notes.append(printable(f"{type(error).__name__}: {error}"))
        notes += [f"levels {self._limits[0]:.4g} to {self._limits[1]:.4g}"] if self._limits else []
        start, stop = self._clock[row : row + 2].tolist()
        return {
            "row": row,
            "label": label,
            "note": ", ".join(notes),
            "picture": picture,
            "kind": kind,
            "start": start,
            "stop": stop,
        }

    def _frame(self, row: int) -> NDArray[Any]:
        if self._expression is None:
            frame = self._frames[row]
            whole: NDArray[Any] = np.asanyarray(frame.compute() if hasattr(frame, "compute") else frame)
            return whole
        self._expression = resolved(self._expression, 0)  # so that a lazy background is computed once
        (batch,) = stream(self._expression, [range(row, row + 1)])
        pixels: NDArray[Any] = batch.pixels[0]
        return pixels

    def _levels(self, frame: NDArray[Any], density: float) -> NDArray[np.uint8]:
        frame = np.ma.filled(frame[..., 0] if frame.shape[2:] == (1,) else frame, 0)
        if frame.dtype in (np.uint8, bool):
            return frame * np.uint8(255) if frame.dtype == bool else frame
        if frame.dtype.kind not in "iuf":
            raise TypeError(f"frames of dtype {frame.dtype} cannot be shown. Convert them to real numbers.")
        step = max(1, int(frame.shape[1] / (self.size[0] * density)))
        values = frame[::step, ::step].astype(np.float32)
        if (finite := values[np.isfinite(values)]).size:
            sample = finite[:: max(1, finite.size // 2**16)]
            low, high = np.percentile(sample, [0.1, 99.9]).tolist()  # past hot pixels
            low, high = (low, high) if low < high else (float(finite.min(initial=0)), float(finite.max()))
            known = self._limits or (np.inf, -np.inf)
            self._limits = float(np.minimum(low, known[0])), float(np.maximum(high, known[1]))
        low, high = self._limits or (0, 1)
        levels: NDArray[np.uint8] = (
            np.nan_to_num((values - low) * (255 / (high - low or 1))).clip(0, 255).round().astype(np.uint8)
        )
        return levels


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
