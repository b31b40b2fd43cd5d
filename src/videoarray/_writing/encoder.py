"""Frames to packets. A packet's pts is its frame's place in the order; times are the muxer's business."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from videoarray._pixels import ycbcr
from videoarray._pixels.ycbcr import BT709, UNSPECIFIED
from videoarray._runtime.forking import leak_in_children
from videoarray._runtime.log import warn_at_caller
from videoarray._writing.frames import checked_frame
from videoarray._writing.settings import Settings

LIMITED, FULL = 1, 2  # FFmpeg's numbers for the ranges
# Without these, swscale tints gray in full range (test_gray_and_white_stay_neutral).
EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


class Chunk(NamedTuple):
    """Closed GOPs that a worker has encoded."""

    extradata: bytes
    packets: list[tuple[bytes, int, bool]]  # the bytes, the frame within the chunk, and if it is a keyframe
    lost_alpha: bool


def configure(context: Any, settings: Settings) -> None:
    context.height, context.width = settings.size
    context.pix_fmt, context.gop_size = settings.pixel_format, settings.gop
    context.time_base, context.framerate = 1 / settings.rate, settings.rate
    context.options, context.bit_rate = dict(settings.options), 0
    if (looks := settings.appearance).aspect_ratio != 1:
        context.sample_aspect_ratio = looks.aspect_ratio
    for name, value in _tags(settings).items():
        setattr(context, name, value)
    context.thread_type = "AUTO"
    context.thread_count = settings.threads


def _tags(settings: Settings) -> dict[str, int]:
    """The colour tags, by their names on a picture and on a context."""
    looks, coding = settings.appearance, settings.coding
    tags = {"color_primaries": looks.primaries, "color_trc": looks.transfer}
    if coding:
        return tags | {"colorspace": coding.matrix, "color_range": FULL if coding.is_full_range else LIMITED}
    return {} if set(tags.values()) <= {BT709, UNSPECIFIED} else tags


class Encoder:
    """Checks frames, converts them and encodes them with an FFmpeg context that `configure` has set up."""

    def __init__(self, context: Any, settings: Settings) -> None:
        self._context, self._settings = context, settings
        self._scaler, self._to_rgb = VideoReformatter(), VideoReformatter()
        self._tags, self.count, self.lost_alpha = _tags(settings), 0, False
        leak_in_children(self)

    def encode(self, frames: Iterable[Any]) -> Iterator[Any]:
        for frame in frames:
            picture = self._picture(self._checked(frame))
            for name, value in self._tags.items():
                setattr(picture, name, value)
            picture.pts, picture.time_base, self.count = self.count, self._context.time_base, self.count + 1
            yield from self._context.encode(picture)
        yield from self._context.encode(None)

    def _checked(self, frame: Any) -> NDArray[Any]:
        settings = self._settings
        pixels = checked_frame(frame, self.count, settings.shape, settings.dtype)
        pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels.astype(settings.dtype, copy=False)
        pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
        if settings.appearance.is_bgr and settings.given_format != "ycbcr":
            pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
        if settings.given_format == "rgba" and settings.pixel_format not in ("rgba", "bgra", "argb"):
            self.lost_alpha = self.lost_alpha or bool(pixels[..., 3].min() < 255)
        if pixels.shape[:2] != settings.size:
            extra = [(0, stored - own) for stored, own in zip(settings.size, pixels.shape, strict=False)]
            pixels = np.pad(pixels, extra + [(0, 0)] * (pixels.ndim - 2), "edge")
        return np.ascontiguousarray(pixels)

    def _picture(self, pixels: NDArray[Any]) -> Any:
        given, stored, coding = (
            self._settings.given_format,
            self._settings.pixel_format,
            self._settings.coding,
        )
        if coding and given == "ycbcr":
            return ycbcr.to_picture(pixels, coding, stored)
        if stored == "pal8":
            return _with_palette(pixels)
        if stored in ("gbrp16le", "gbrap16le") and pixels.itemsize > 1:  # PyAV deals RGB out to the planes
            return av.VideoFrame.from_ndarray(pixels, stored).reformat()
        if stored == given:  # an encoder's threads keep it, and the user may reuse it
            pixels = pixels.copy()
        picture = av.VideoFrame.from_numpy_buffer(pixels, given)
        if not coding:
            return self._scaler.reformat(picture, format=stored, threads=1)
        if given == "gray":  # straight from gray, swscale gives chroma a tint
            picture = self._to_rgb.reformat(picture, format="rgb24", threads=1)
        matrix = "ITU709" if coding.matrix == BT709 else "ITU601"
        ranges = {"src_color_range": FULL, "dst_color_range": self._tags["color_range"]}
        flags = EXACT if coding.is_full_range else None
        return self._scaler.reformat(picture, None, None, stored, matrix, matrix, flags, **ranges, threads=1)


def _with_palette(pixels: NDArray[Any]) -> Any:
    palette = np.full((256, 4), 255, np.uint8)  # ARGB
    palette[:, 1:] = np.arange(256)[:, None]
    if pixels.ndim == 3:
        from PIL import Image

        image = Image.fromarray(pixels[..., :3]).quantize(255)  # FFmpeg takes a spare entry for transparency
        colours, pixels = np.reshape(image.getpalette() or (), (-1, 3)), np.asarray(image)
        palette[: len(colours), 1:] = colours
    return av.VideoFrame.from_ndarray((pixels, palette), "pal8")


def encode_chunk(frames: NDArray[Any], settings: Settings, flags: int) -> Chunk:
    context: Any = av.CodecContext.create(settings.codec, "w")
    configure(context, settings)
    context.flags = flags
    encoder = Encoder(context, settings)
    packets = [(bytes(packet), packet.pts, packet.is_keyframe) for packet in encoder.encode(frames)]
    return Chunk(context.extradata or b"", packets, encoder.lost_alpha)


def warn_of_lost_alpha() -> None:
    warn_at_caller("The frames' alpha is not written. Pass lossless=True to keep it.", UserWarning)
