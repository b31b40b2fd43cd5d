"""From a TIFF's page or an image file to the array that the options ask for.

swscale knows neither signed nor floating-point values, so images are scaled by Pillow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._model.errors import VideoError
from videoarray._model.index import Header
from videoarray._model.options import Pixels
from videoarray._pixels.convert import TARGETS, Converter, fitted

COLOURS = {(): "gray", (3,): "rgb", (4,): "rgba"}  # by what follows the height and the width in a shape
RGB_FORMATS = {"uint8": "rgb24", "uint16": "rgb48"}
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # those of BT.601, as in Pillow


class Image(NamedTuple):
    """A page of a TIFF or the picture in an image file, whose values may not have been read yet.

    `read(out)` returns the values. It may put them into `out`, if that is an array, and so save a copy.

    The `palette` and the `transparent` value say how they are shown, and count only with ``format=``.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[NDArray[Any] | None], NDArray[Any]]
    palette: NDArray[Any] | None = None  # for each value, its gray level or its colour in 16 bits
    transparent: int | tuple[int, ...] | None = None

    @classmethod
    def of(cls, values: NDArray[Any], palette: NDArray[Any] | None = None) -> "Image":
        """An image whose values are in memory."""
        return cls(values.shape, values.dtype, lambda _: values, palette)


def pixel_format_of(shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    """The name for images of this shape and dtype in `Header.pixel_format`, such as ``gray uint16``."""
    return f"{COLOURS[shape[2:]]} {dtype.name}"


def layout_of(header: Header) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and the dtype of the images that a header describes."""
    colours, dtype = header.pixel_format.split()
    channels = next(channels for channels, name in COLOURS.items() if name == colours)
    return (header.height, header.width, *channels), np.dtype(dtype)


def applies_palette(pixels: Pixels) -> bool:
    """True if these options show an image through its palette. Others give its values as they are stored."""
    return pixels.format not in (None, "luma")


def converter_for(header: Header, pixels: Pixels, name: str) -> Converter:
    """The converter for a stream of video or of images. `name` is the file's, for error messages."""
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
        """The converter from images of this shape and dtype to the frames that `pixels` asks for."""
        format, channels, frame_dtype = _frame_format(shape, dtype, pixels.format)
        frame_size, (scaled_height, scaled_width) = fitted(shape[0], shape[1], pixels)
        return cls(
            target=format,
            plane_only=False,
            height=scaled_height,
            width=scaled_width,
            transpose=False,
            steps=(1, 1),
            shape=(*frame_size, *channels),
            dtype=frame_dtype,
            pixels=pixels,
            stored=(shape, dtype.name),
        )

    @property
    def format(self) -> str:
        return self.target

    def __call__(self, picture: Any, out: NDArray[Any] | None = None, threads: int = 1) -> NDArray[Any]:
        """Convert an `Image` to a frame, in `out` if that saves a copy."""
        if (picture.shape, picture.dtype) != self.stored:
            return self._for_other_layout(picture)(picture, out, threads)
        is_as_stored = self.stored == (self.shape, self.dtype) and self.target != "bgr24"
        if not is_as_stored or self._uses_palette(picture):
            return super().__call__(picture, out, threads)
        can_read_into_out = out is not None and out.flags.c_contiguous
        values: NDArray[Any] = picture.read(out if can_read_into_out else None)
        return values

    def _for_other_layout(self, picture: Image) -> "ImageConverter":
        """The converter for an image whose shape or dtype is not the first's. Raises if its frames differ."""
        converter = self.for_images(picture.shape, picture.dtype, self.pixels)
        if (converter.shape, converter.dtype) != (self.shape, self.dtype):
            raise VideoError(
                f"its frames are {converter.shape} {converter.dtype}, but those of the first file are "
                f"{self.shape} {self.dtype}. Leave it out, or pass height=, width= and format= to make them "
                "alike."
            )
        return converter

    def _uses_palette(self, picture: Image) -> bool:
        return picture.palette is not None and applies_palette(self.pixels)

    def _convert_and_scale(self, picture: Any, out: NDArray[Any] | None, threads: int) -> NDArray[Any]:
        """Read an image, and give it the frame's dtype and channels and the scaled size."""
        channel_count = self.shape[2] if len(self.shape) == 3 else 1
        values: NDArray[Any] = picture.read(None)
        if self._uses_palette(picture):
            values = _through_palette(values, picture.palette, np.dtype(self.dtype))
        elif picture.transparent is not None and channel_count == 4:
            values = _with_alpha(values, picture.transparent)
        values = _with_depth(values, np.dtype(self.dtype))

        # Channels are dropped before scaling and added after it, so that the fewest are scaled.
        if values.ndim == 3:
            values = values[..., :channel_count] if channel_count > 1 else _gray(values)
        if values.shape[:2] != (self.height, self.width):
            values = _resized(values, self.height, self.width)
        if values.ndim == 2 and channel_count > 1:
            values = np.stack([values] * 3, axis=-1)
        if channel_count == 4 and values.shape[2] == 3:
            opaque = np.full_like(values[..., 0], np.iinfo(values.dtype).max)
            values = np.dstack([values, opaque])
        return values[..., ::-1] if self.target == "bgr24" else values


def _frame_format(
    shape: tuple[int, ...], dtype: np.dtype[Any], format: str | None
) -> tuple[str, tuple[int, ...], str]:
    """The format, the axis of channels if any, and the dtype of the frames that such images become.

    Without a `format` they keep their dtype, and lose only their alpha.
    """
    is_gray = len(shape) == 2
    if format == "luma" and not is_gray:
        raise VideoError("format='luma' needs a Y plane, but the image is RGB. Use 'gray'.")
    if format is None or format == "luma":
        if is_gray:
            return "luma", (), dtype.name
        return RGB_FORMATS.get(dtype.name, "rgb"), (3,), dtype.name
    if dtype.name not in ("bool", "uint8", "uint16"):
        raise VideoError(
            f"its values are {dtype.name}, which have no fixed black and white for format={format!r}. "
            "Leave format out, and scale the array yourself."
        )
    _, channels, frame_dtype = TARGETS[format]
    return format, channels, frame_dtype


def _through_palette(values: NDArray[Any], palette: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Replace each value with its entry in the palette. Colours are cut to 8 bits if `dtype` has no more."""
    if palette.ndim == 2 and dtype == np.uint8:  # programs widen 8 bits by 256 or by 257
        palette = (palette >> 8).astype(np.uint8)
    return np.asarray(palette.take(values, axis=0, mode="clip"))


def _with_alpha(values: NDArray[Any], transparent: int | tuple[int, ...]) -> NDArray[Any]:
    """The image as RGBA, in which the pixels of one gray level or colour are transparent."""
    colours = values if values.ndim == 3 else np.stack([values] * 3, axis=-1)
    is_opaque = (colours != transparent).any(axis=-1)
    full_alpha = values.dtype.type(np.iinfo(values.dtype).max)
    return np.dstack([colours, is_opaque * full_alpha])


def _with_depth(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Rescale values of 1, 8 or 16 bits to another depth, so that black stays black and white stays white."""
    if values.dtype == dtype:
        return values
    if values.dtype == np.uint16:
        return np.asarray((values + np.uint32(128)) // 257, dtype)
    old_white = 1 if values.dtype == bool else 255
    deeper: NDArray[Any] = values * dtype.type(np.iinfo(dtype).max // old_white)
    return deeper


def _gray(values: NDArray[Any]) -> NDArray[Any]:
    """The luma of an RGB or RGBA image, in the same dtype."""
    from PIL import Image as pillow

    if values.dtype == np.uint8:
        return np.asarray(pillow.fromarray(values).convert("L"))
    gray: NDArray[Any] = (values[..., :3] @ np.array(LUMA_WEIGHTS)).round().astype(values.dtype)
    return gray


def _resized(values: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Scale an image bilinearly, and keep its dtype. All but 8-bit gray and RGB go by channel, as float32."""
    from PIL import Image as pillow

    dtype = values.dtype
    if dtype == np.uint8 and values.shape[2:] != (4,):  # Pillow would weigh colours by their alpha
        return np.asarray(pillow.fromarray(values).resize((width, height), pillow.Resampling.BILINEAR))
    if values.ndim == 3:
        return np.dstack([_resized(plane, height, width) for plane in np.moveaxis(values, 2, 0)])
    image = pillow.fromarray(values.astype(np.float32)).resize((width, height), pillow.Resampling.BILINEAR)
    if dtype.kind in "iu":  # float32 may round a large number up, past the end of its range
        lowest = np.iinfo(dtype).min
        highest = np.nextafter(float(np.iinfo(dtype).max + 1), 0)
        return np.asarray(image, np.float64).round().clip(lowest, highest).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(image) >= 0.5
    return np.asarray(image, dtype)
