"""The container, codec and pixel format for a file's name and its frames."""

import io
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._model.options import whole_number

# By extension: FFmpeg's name for the container, its usual codec, and its lossless one.
CONTAINERS = {
    ".mp4": ("mp4", "libx264", "png"),
    ".m4v": ("mp4", "libx264", "png"),
    ".mov": ("mov", "libx264", "png"),
    ".mkv": ("matroska", "libx264", "ffv1"),
    ".avi": ("avi", "mpeg4", "ffv1"),  # FFmpeg reads H.264 in AVI a frame late
    ".webm": ("webm", "libvpx-vp9", "libvpx-vp9"),
    ".gif": ("gif", "gif", ""),
}
ENCODERS = {
    "h264": "libx264",
    "hevc": "libx265",
    "h265": "libx265",
    "vp9": "libvpx-vp9",
    "vp8": "libvpx",
    "av1": "libsvtav1",
}
# The usual crf, and the highest.
CRF = {
    "libx264": (18, 51),
    "libx264rgb": (18, 51),
    "libx265": (20, 51),
    "libvpx-vp9": (24, 63),
    "libvpx": (10, 63),
    "libsvtav1": (26, 63),
}
# By dtype and channels: the frames' pixel format, and the one in which each lossless codec keeps every bit.
LAYOUTS = {
    ("uint8", 1): ("gray", {"ffv1": "gray", "png": "gray"}),
    ("uint16", 1): ("gray16le", {"ffv1": "gray16le", "png": "gray16be"}),
    ("uint8", 3): ("rgb24", {"ffv1": "bgr0", "png": "rgb24", "libx264rgb": "rgb24", "libvpx-vp9": "gbrp"}),
    ("uint16", 3): ("rgb48le", {"ffv1": "gbrp16le", "png": "rgb48be"}),
    ("uint8", 4): ("rgba", {"ffv1": "bgra", "png": "rgba"}),
}
OPTIONS = {
    "libx264": {"x264-params": "stitchable=1:scenecut=0"},  # so that workers' streams can be joined
    "libx264rgb": {"x264-params": "stitchable=1:scenecut=0"},
    "libx265": {"x265-params": "log-level=none:info=0:open-gop=0:scenecut=0"},
    "libvpx-vp9": {"cpu-used": "4", "row-mt": "1"},
    "libvpx": {"b": "50M"},  # its crf works under a cap
    "gif": {"gifflags": "0"},  # each frame has its own palette, so none can be coded as a change
}
LOSSLESS_OPTIONS = {
    "libx264rgb": {"qp": "0"},
    "libvpx-vp9": {"lossless": "1"},
    "png": {"compression_level": "3"},
}
MOST_GOP = 250


class Request(NamedTuple):
    """What the user asked for, checked before any frame is known."""

    container: str
    codec: str
    crf: float | None
    lossless: bool
    gop: int | None


@dataclass(frozen=True)
class Settings:
    """All that an encoder is made from."""

    container: str
    codec: str
    options: dict[str, str]
    shape: tuple[int, ...]  # of a frame as given
    dtype: str
    given_format: str
    pixel_format: str
    size: tuple[int, int]  # as stored
    rate: Fraction
    gop: int
    aspect_ratio: Fraction
    threads: int = 1  # some headers depend on it, so the client and all workers must have the same


def checked_request(name: str, codec: object, crf: Any, lossless: object, gop: object) -> Request:
    extension = "." + name.lower().rpartition(".")[2]
    if extension not in CONTAINERS:
        raise ValueError(
            f"{name}: the extension picks the container, and must be one of {', '.join(CONTAINERS)}"
        )
    container, *usual = CONTAINERS[extension]
    if not isinstance(codec, str | None):
        raise TypeError(f"codec must be the name of an encoder or None, not {codec!r}")
    if not (chosen := usual[bool(lossless)] if codec is None else ENCODERS.get(codec, codec)):
        raise ValueError("a GIF has at most 256 colours. For lossless=True, write .mkv.")
    try:
        encoder = av.Codec(chosen, "w")
    except ValueError:
        encoder = None
    if encoder is None or encoder.type != "video":
        known = ", ".join(sorted({*CRF, "ffv1", "png", "mjpeg", "mpeg4", "prores"} & av.codecs_available))
        raise ValueError(
            f"this PyAV has no video encoder for the codec {chosen!r}. It has, among others, {known}."
        )
    with av.open(io.BytesIO(), "w", container) as probe:
        if encoder.name not in probe.supported_codecs:
            raise ValueError(
                f"{extension} cannot hold the codec {chosen!r}. Leave codec out, or use another extension."
            )
    if crf is not None and (lossless or encoder.name not in CRF):
        raise ValueError(
            "crf and lossless=True exclude each other" if lossless else f"the codec {chosen!r} has no crf"
        )
    if crf is not None and (
        isinstance(crf, bool)
        or not isinstance(crf, int | float | np.number)
        or not 0 <= crf <= CRF[encoder.name][1]
    ):
        raise ValueError(f"crf must be from 0 (the best) to {CRF[encoder.name][1]}, not {crf!r}")
    return Request(
        container,
        encoder.name,
        None if crf is None else float(crf),
        bool(lossless),
        None if gop is None else whole_number("gop", gop, 1),
    )


def settings_for(
    request: Request, shape: tuple[int, ...], dtype: np.dtype[Any], rate: Fraction, aspect_ratio: Fraction
) -> Settings:
    """For frames of this shape and dtype."""
    container, codec, crf, lossless, gop = request
    given_format, exact = _layout(shape, dtype, lossless)
    options = dict(OPTIONS.get(codec, {}))
    if lossless and codec not in exact:
        remedy = "Leave codec out, and write .mkv."
        raise ValueError(f"{codec} cannot keep every bit of {dtype} frames of shape {shape}. {remedy}")
    if lossless:
        options |= LOSSLESS_OPTIONS.get(codec, {})
    elif codec in CRF:
        options["crf"] = f"{CRF[codec][0] if crf is None else crf:g}"
    else:  # the older codecs would aim at a bit rate that suits a thumbnail
        options |= {"qmin": "2", "qmax": "3"}
    if codec == "ffv1" and min(shape[:2]) >= 16:  # with checksums, and slices for threads
        options["level"] = "3"
    if container == "avi":  # it has no times to put B-frames in order by
        options |= {"bf": "0"} | (
            {"x265-params": options["x265-params"] + ":bframes=0"} if codec == "libx265" else {}
        )
    offered = [format.name for format in av.Codec(codec, "w").video_formats or ()] or ["yuv420p"]
    usual = next(
        name
        for name in ("pal8" * (codec == "gif"), "yuvj420p" * (codec == "mjpeg"), "yuv420p", offered[0])
        if name in offered
    )
    pixel_format = exact[codec] if lossless else usual
    stored = av.VideoFormat(pixel_format)
    size = (
        shape[0] + shape[0] % 2 * (stored.chroma_height(2) < 2),
        shape[1] + shape[1] % 2 * (stored.chroma_width(2) < 2),
    )
    rate = 1 / (1 / rate).limit_denominator(2**16 - 1)  # MPEG-4's limit; the container has the true times
    gop = gop or (1 if codec == "ffv1" else min(MOST_GOP, max(1, round(rate))))
    return Settings(
        container,
        codec,
        options,
        shape,
        dtype.name,
        given_format,
        pixel_format,
        size,
        rate,
        gop,
        aspect_ratio,
    )


def _layout(shape: tuple[int, ...], dtype: np.dtype[Any], lossless: bool) -> tuple[str, dict[str, str]]:
    channels = shape[2] if len(shape) == 3 else 1
    if len(shape) not in (2, 3) or channels not in (1, 3, 4) or 0 in shape:
        raise ValueError(
            f"a frame must have the shape (height, width) or (height, width, 3 or 4), not {shape}"
        )
    if dtype.name == "uint16" and not (lossless and channels < 4):
        remedy = (
            "drop the alpha"
            if lossless
            else "pass lossless=True, or convert them, as with (frames >> 8).astype('uint8') for 16 bits"
        )
        raise TypeError(f"these uint16 frames would lose their range: {remedy}")
    if dtype.name not in ("bool", "uint8", "uint16"):
        raise TypeError(
            f"frames must be uint8, uint16 or bool, not {dtype}. Convert them, as with frames.clip(0, "
            "255).astype('uint8'), after multiplying by 255 if they run from 0 to 1."
        )
    return LAYOUTS["uint8" if dtype.name == "bool" else dtype.name, channels]
