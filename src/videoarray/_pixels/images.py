"""From a TIFF's page or an image file to the array that the options ask for.

swscale knows neither signed nor floating-point values, so images are scaled by Pillow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from videoarray._model.errors import VideoError
from videoarray._model.index import Header
from videoarray._model.options import Pixels
from videoarray._pixels.convert import TARGETS, Array, Converter, fitted

COLOURS = {(): "gray", (3,): "rgb", (4,): "rgba"}
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # those of BT.601, as in Pillow


class Image(NamedTuple):
    """A picture's values. `read` gives them, if it can in the array that it is passed.

    The `palette` and the `transparent` value say how they are shown, and count only with ``format=``.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Array | None], Array]
    palette: Array | None = None  # for each value, its gray level or its colour in 16 bits
    transparent: int | tuple[int, ...] | None = None

    @classmethod
    def of(cls, values: Array, palette: Array | None = None) -> "Image":
        return cls(values.shape, values.dtype, lambda _: values, palette)


def pixel_format_of(shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    """A name such as ``gray uint16``."""
    return f"{COLOURS[shape[2:]]} {dtype.name}"


def layout_of(header: Header) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and the dtype of the images that a header describes."""
    colours, dtype = header.pixel_format.split()
    channels = next(channels for channels, name in COLOURS.items() if name == colours)
    return (header.height, header.width, *channels), np.dtype(dtype)


def converter_for(header: Header, pixels: Pixels, name: str) -> Converter:
    if not header.is_of_images:
        return Converter.plan(header, pixels, name)
    try:
        return ImageConverter.for_images(*layout_of(header), pixels)
    except VideoError as error:
        raise ValueError(f"{name}: {error}") from None


@dataclass(frozen=True)
class ImageConverter(Converter):
    """A function from images to frames. Its `target` is a value of the option ``format``."""

    pixels: Pixels = Pixels()  # noqa: RUF009
    stored: tuple[tuple[int, ...], str] = ((), "")  # the shape and the dtype of the images

    @classmethod
    def for_images(cls, shape: tuple[int, ...], dtype: np.dtype[Any], pixels: Pixels) -> "ImageConverter":
        channels: tuple[int, ...]
        is_gray, format = len(shape) == 2, pixels.format
        if format == "luma" and not is_gray:
            raise VideoError("format='luma' needs a Y plane, but the image is RGB. Use 'gray'.")
        if format in (None, "luma"):
            format = "luma" if is_gray else {"uint8": "rgb24", "uint16": "rgb48"}.get(dtype.name, "rgb")
            channels, kind = shape[2:] and (3,), dtype.name
        elif dtype.name in ("bool", "uint8", "uint16"):
            _, channels, kind = TARGETS[format]
        else:
            raise VideoError(
                f"its values are {dtype.name}, which have no fixed black and white for format={format!r}. "
                "Leave format out, and scale the array yourself."
            )
        size, scaled = fitted(shape[0], shape[1], pixels)
        frame = (*size, *channels)
        return cls(format, False, *scaled, False, (1, 1), frame, kind, None, pixels, (shape, dtype.name))

    @property
    def format(self) -> str:
        return self.target

    def __call__(self, picture: Any, out: Array | None = None, threads: int = 1) -> Array:
        if (picture.shape, picture.dtype) == self.stored:
            is_as_stored = self.stored == (self.shape, self.dtype) and self.target != "bgr24"
            if is_as_stored and not self._uses_palette(picture):
                values: Array = picture.read(out if out is None or out.flags.c_contiguous else None)
                return values
            return super().__call__(picture, out, threads)
        own = self.for_images(picture.shape, picture.dtype, self.pixels)
        if (own.shape, own.dtype) != (self.shape, self.dtype):
            raise VideoError(
                f"its frames are {own.shape} {own.dtype}, but those of the first file are {self.shape} "
                f"{self.dtype}. Leave it out, or pass height=, width= and format= to make them alike."
            )
        return own(picture, out, threads)

    def _uses_palette(self, picture: Image) -> bool:
        return picture.palette is not None and self.pixels.format not in (None, "luma")

    def _unturned(self, picture: Any, out: Array | None, threads: int) -> Array:
        values: Array = picture.read(None)
        if self._uses_palette(picture):
            values = _looked_up(values, picture.palette, np.dtype(self.dtype))
        elif picture.transparent is not None and self.shape[2:] == (4,):
            values = _with_alpha(values, picture.transparent)
        values = _with_depth(values, np.dtype(self.dtype))
        channels = self.shape[2] if len(self.shape) == 3 else 1
        if values.ndim == 3:
            values = values[..., :channels] if channels > 1 else _gray(values)
        if values.shape[:2] != (self.height, self.width):
            values = _resized(values, self.height, self.width)
        if values.ndim == 2 and channels > 1:
            values = np.stack([values] * 3, axis=-1)
        if channels == 4 and values.shape[2] == 3:
            values = np.dstack([values, np.full_like(values[..., 0], np.iinfo(values.dtype).max)])
        return values[..., ::-1] if self.target == "bgr24" else values


def _looked_up(values: Array, palette: Array, dtype: np.dtype[Any]) -> Array:
    if palette.ndim == 2 and dtype == np.uint8:  # programs widen 8 bits by 256 or by 257
        palette = (palette >> 8).astype(np.uint8)
    return np.asarray(palette.take(values, axis=0, mode="clip"))


def _with_alpha(values: Array, transparent: int | tuple[int, ...]) -> Array:
    colours = values if values.ndim == 3 else np.stack([values] * 3, axis=-1)
    is_opaque = (colours != transparent).any(axis=-1)
    return np.dstack([colours, is_opaque * values.dtype.type(np.iinfo(values.dtype).max)])


def _with_depth(values: Array, dtype: np.dtype[Any]) -> Array:
    """Black stays black, and white stays white."""
    if values.dtype == dtype:
        return values
    if values.dtype == np.uint16:
        return np.asarray((values + np.uint32(128)) // 257, dtype)
    deeper: Array = values * dtype.type(np.iinfo(dtype).max // (1 if values.dtype == bool else 255))
    return deeper


def _gray(values: Array) -> Array:
    from PIL import Image as pillow

    if values.dtype == np.uint8:
        return np.asarray(pillow.fromarray(values).convert("L"))
    gray: Array = (values[..., :3] @ np.array(LUMA_WEIGHTS)).round().astype(values.dtype)
    return gray


def _resized(values: Array, height: int, width: int) -> Array:
    from PIL import Image as pillow

    dtype = values.dtype
    if dtype == np.uint8 and values.shape[2:] != (4,):  # Pillow would weigh colours by their alpha
        return np.asarray(pillow.fromarray(values).resize((width, height), pillow.Resampling.BILINEAR))
    if values.ndim == 3:
        return np.dstack([_resized(plane, height, width) for plane in np.moveaxis(values, 2, 0)])
    image = pillow.fromarray(values.astype(np.float32)).resize((width, height), pillow.Resampling.BILINEAR)
    if dtype.kind in "iu":  # float32 may round a large number up, past the end of its range
        ends = np.iinfo(dtype).min, np.nextafter(float(np.iinfo(dtype).max + 1), 0)
        return np.asarray(image, np.float64).round().clip(*ends).astype(dtype)
    return np.asarray(image) >= 0.5 if dtype.kind == "b" else np.asarray(image, dtype)
