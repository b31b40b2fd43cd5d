"""Frames to packets. A packet's pts is its frame's place in the order; times are the muxer's business."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from videoarray._runtime.forking import leak_in_children
from videoarray._runtime.log import warn_at_caller
from videoarray._writing.settings import Settings

BT709, BT601, LIMITED, FULL = 1, 5, 1, 2  # FFmpeg's numbers for colour tags


class Chunk(NamedTuple):
    """Closed GOPs that a worker has encoded."""

    extradata: bytes
    packets: list[
        tuple[bytes, int, bool]
    ]  # its bytes, its frame within the chunk, and whether it is a keyframe
    lost_alpha: bool


def configure(context: Any, settings: Settings) -> None:
    context.height, context.width = settings.size
    context.pix_fmt, context.gop_size = settings.pixel_format, settings.gop
    context.time_base, context.framerate = 1 / settings.rate, settings.rate
    context.options, context.bit_rate = dict(settings.options), 0
    if settings.aspect_ratio != 1:
        context.sample_aspect_ratio = settings.aspect_ratio
    if tags := _tags(settings):
        context.colorspace, context.color_range = tags
        context.color_primaries = context.color_trc = BT709
    context.thread_type = "AUTO"
    context.thread_count = settings.threads


def _tags(settings: Settings) -> tuple[int, int] | None:
    """The matrix and range. Players take those of a JPEG, and of the older codecs, to be BT.601's."""
    if not settings.pixel_format.startswith("yuv"):
        return None
    is_tagged = "crf" in settings.options and settings.codec != "libvpx"
    return BT709 if is_tagged or settings.codec.startswith(
        "prores"
    ) else BT601, FULL if "yuvj" in settings.pixel_format else LIMITED


class Encoder:
    """Checks frames, converts them and encodes them with an FFmpeg context that `configure` has set up."""

    def __init__(self, context: Any, settings: Settings) -> None:
        self._context, self._settings, self._scaler = context, settings, VideoReformatter()
        self._tags, self.count, self.lost_alpha = _tags(settings), 0, False
        leak_in_children(self)

    def encode(self, frames: Iterable[Any]) -> Iterator[Any]:
        for frame in frames:
            picture = self._picture(self._checked(frame))
            picture.pts, picture.time_base, self.count = self.count, self._context.time_base, self.count + 1
            yield from self._context.encode(picture)
        yield from self._context.encode(None)

    def _checked(self, frame: Any) -> NDArray[Any]:
        pixels = np.asarray(np.ma.filled(frame, 0) if np.ma.isMaskedArray(frame) else frame)
        settings = self._settings
        if (pixels.shape, pixels.dtype.name) != (settings.shape, settings.dtype):
            raise ValueError(
                f"frame {self.count} has the shape {pixels.shape} and dtype {pixels.dtype}, but the first "
                f"has {settings.shape} and {settings.dtype}. All must be alike."
            )
        pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels.astype(settings.dtype, copy=False)
        pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
        if settings.given_format == "rgba" and settings.pixel_format not in ("rgba", "bgra"):
            self.lost_alpha = self.lost_alpha or bool(pixels[..., 3].min() < 255)
        if pixels.shape[:2] != settings.size:
            extra = [(0, stored - own) for stored, own in zip(settings.size, pixels.shape, strict=False)]
            pixels = np.pad(pixels, extra + [(0, 0)] * (pixels.ndim - 2), "edge")
        return np.ascontiguousarray(pixels)

    def _picture(self, pixels: NDArray[Any]) -> Any:
        settings = self._settings
        if settings.pixel_format == "pal8":
            return _with_palette(pixels)
        if settings.pixel_format == "gbrp16le":  # it is RGB, which PyAV deals out to the planes
            return av.VideoFrame.from_ndarray(pixels, "gbrp16le").reformat()
        if (
            settings.pixel_format == settings.given_format
        ):  # an encoder's threads keep it, and the user may reuse it
            pixels = pixels.copy()
        picture = av.VideoFrame.from_numpy_buffer(pixels, settings.given_format)
        if not self._tags:
            return self._scaler.reformat(picture, format=settings.pixel_format, threads=1)
        matrix = "ITU709" if self._tags[0] == BT709 else "ITU601"
        ranges = {"src_color_range": FULL, "dst_color_range": self._tags[1]}
        picture = self._scaler.reformat(
            picture, None, None, settings.pixel_format, matrix, matrix, **ranges, threads=1
        )
        picture.colorspace, picture.color_range = self._tags
        return picture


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
