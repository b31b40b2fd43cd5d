"""Encode frames as packets. A packet's pts is its frame's number, and the muxer turns that into a time."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from videoarray._pixels import ycbcr
from videoarray._pixels.ycbcr import BT709, UNSPECIFIED, Coding
from videoarray._runtime.forking import leak_in_children
from videoarray._runtime.log import warn_at_caller
from videoarray._writing.frames import checked_frame, swap_red_and_blue
from videoarray._writing.settings import EncoderSettings

LIMITED_RANGE, FULL_RANGE = 1, 2  # FFmpeg's numbers for them
# Without these, swscale tints gray in full range (test_gray_and_white_stay_neutral).
EXACT_FLAGS = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


class EncodedChunk(NamedTuple):
    """Closed GOPs that a worker has encoded."""

    extradata: bytes
    packets: list[tuple[bytes, int, bool]]  # the bytes, the frame within the chunk, and if it is a keyframe
    lost_alpha: bool


def configure(context: Any, settings: EncoderSettings) -> None:
    """Apply the settings to an FFmpeg codec context that is not yet open."""
    context.height, context.width = settings.size
    context.pix_fmt = settings.pixel_format
    context.gop_size = settings.gop
    context.time_base = 1 / settings.rate
    context.framerate = settings.rate
    context.options = dict(settings.options)
    context.bit_rate = 0
    if settings.appearance.aspect_ratio != 1:
        context.sample_aspect_ratio = settings.appearance.aspect_ratio
    for name, value in _colour_tags(settings).items():
        setattr(context, name, value)
    context.thread_type = "AUTO"
    context.thread_count = settings.threads


def _colour_tags(settings: EncoderSettings) -> dict[str, int]:
    """The colour tags to set, by the names that they have on a picture and on a codec context.

    RGB and gray get none, unless their primaries or transfer are unusual.
    """
    tags = {"color_primaries": settings.appearance.primaries, "color_trc": settings.appearance.transfer}
    coding = settings.coding
    if coding:
        color_range = FULL_RANGE if coding.is_full_range else LIMITED_RANGE
        return tags | {"colorspace": coding.matrix, "color_range": color_range}
    are_usual = all(tag in (BT709, UNSPECIFIED) for tag in tags.values())
    return {} if are_usual else tags


class Encoder:
    """Checks frames, converts them and encodes them with an FFmpeg context that `configure` has set up."""

    def __init__(self, context: Any, settings: EncoderSettings) -> None:
        self._context = context
        self._settings = settings
        self._to_stored_format = VideoReformatter()
        self._to_rgb = VideoReformatter()
        self._tags = _colour_tags(settings)
        self.frame_count = 0
        self.lost_alpha = False  # some frame was not opaque, and the pixel format has no alpha
        leak_in_children(self)

    def encode(self, frames: Iterable[Any]) -> Iterator[Any]:
        """Yield the packets of all the frames, and flush the encoder."""
        for frame in frames:
            picture = self._picture(self._prepared_pixels(frame))
            for name, value in self._tags.items():
                setattr(picture, name, value)
            picture.pts = self.frame_count
            picture.time_base = self._context.time_base
            self.frame_count += 1
            yield from self._context.encode(picture)
        yield from self._context.encode(None)

    def _prepared_pixels(self, frame: Any) -> NDArray[Any]:
        """Check a frame, and give it as contiguous integers in RGB order, padded to the stored size."""
        settings = self._settings
        pixels = checked_frame(frame, self.frame_count, settings.shape, settings.dtype)
        pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels.astype(settings.dtype, copy=False)
        if pixels.shape[2:] == (1,):
            pixels = pixels[..., 0]
        if settings.appearance.is_bgr and settings.input_format != "ycbcr":
            pixels = swap_red_and_blue(pixels)
        drops_alpha = settings.input_format == "rgba" and settings.pixel_format not in (
            "rgba",
            "bgra",
            "argb",
        )
        if drops_alpha and not self.lost_alpha:
            self.lost_alpha = bool(pixels[..., 3].min() < 255)
        if pixels.shape[:2] != settings.size:
            pixels = _padded(pixels, *settings.size)
        return np.ascontiguousarray(pixels)

    def _picture(self, pixels: NDArray[Any]) -> Any:
        """Convert prepared pixels to a PyAV frame in the pixel format that is stored."""
        input_format = self._settings.input_format
        stored_format = self._settings.pixel_format
        coding = self._settings.coding
        if coding and input_format == "ycbcr":
            return ycbcr.to_picture(pixels, coding, stored_format)
        if stored_format == "pal8":
            return _picture_with_palette(pixels)
        if stored_format in ("gbrp16le", "gbrap16le") and pixels.itemsize > 1:
            return av.VideoFrame.from_ndarray(pixels, stored_format).reformat()  # PyAV splits RGB into planes
        if stored_format == input_format:  # an encoder's threads keep the array, and the user may reuse it
            pixels = pixels.copy()
        picture = av.VideoFrame.from_numpy_buffer(pixels, input_format)
        if coding:
            return self._in_ycbcr(picture, coding)
        return self._to_stored_format.reformat(picture, format=stored_format, threads=1)

    def _in_ycbcr(self, picture: Any, coding: Coding) -> Any:
        """Convert an RGB or gray picture to the YCbCr format that is stored."""
        if self._settings.input_format == "gray":  # straight from gray, swscale gives chroma a tint
            picture = self._to_rgb.reformat(picture, format="rgb24", threads=1)
        matrix = "ITU709" if coding.matrix == BT709 else "ITU601"
        return self._to_stored_format.reformat(
            picture,
            format=self._settings.pixel_format,
            src_colorspace=matrix,
            dst_colorspace=matrix,
            interpolation=EXACT_FLAGS if coding.is_full_range else None,
            src_color_range=FULL_RANGE,
            dst_color_range=self._tags["color_range"],
            threads=1,
        )


def _padded(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Enlarge a frame to this size by repeating its last row and column."""
    padding = [(0, height - pixels.shape[0]), (0, width - pixels.shape[1])]
    if pixels.ndim == 3:
        padding.append((0, 0))
    return np.pad(pixels, padding, "edge")


def _picture_with_palette(pixels: NDArray[Any]) -> Any:
    """Make a picture of palette indices, as a GIF needs. Gray keeps its levels, and colour is quantised."""
    palette = np.full((256, 4), 255, np.uint8)  # ARGB
    palette[:, 1:] = np.arange(256)[:, None]
    indices = pixels
    if pixels.ndim == 3:
        from PIL import Image

        image = Image.fromarray(pixels[..., :3]).quantize(255)  # FFmpeg takes a spare entry for transparency
        colours = np.reshape(image.getpalette() or (), (-1, 3))
        palette[: len(colours), 1:] = colours
        indices = np.asarray(image)
    return av.VideoFrame.from_ndarray((indices, palette), "pal8")


def encode_chunk(frames: NDArray[Any], settings: EncoderSettings, flags: int) -> EncodedChunk:
    """Encode one chunk of a dask array on a worker. `flags` are those of the client's codec context."""
    context: Any = av.CodecContext.create(settings.codec, "w")
    configure(context, settings)
    context.flags = flags
    encoder = Encoder(context, settings)
    packets = [(bytes(packet), packet.pts, packet.is_keyframe) for packet in encoder.encode(frames)]
    return EncodedChunk(context.extradata or b"", packets, encoder.lost_alpha)


def warn_of_lost_alpha() -> None:
    warn_at_caller("The frames' alpha is not written. Pass lossless=True to keep it.", UserWarning)
