"""The container, codec and pixel format for a file's name and its frames."""

import io
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._io.finding import TIFF_EXTENSIONS
from videoarray._model.options import whole_number
from videoarray._pixels import ycbcr
from videoarray._pixels.ycbcr import BT601, BT709, UNSPECIFIED, Coding
from videoarray._writing.appearance import Appearance
from videoarray._writing.frames import channels_of
from videoarray._writing.timestamps import Timestamps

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
TAGGED = ("libx26", "libvpx-vp9", "libsvtav1", "prores")  # players take the other codecs to be BT.601
# By dtype and channels: the frames' pixel format, and those that keep every bit of it.
LAYOUTS = {
    ("uint8", 1): ("gray", ["gray"]),
    ("uint16", 1): ("gray16le", ["gray16le", "gray16be"]),
    ("uint8", 3): ("rgb24", ["rgb24", "bgr0", "gbrp", "bgr24"]),
    ("uint16", 3): ("rgb48le", ["gbrp16le", "rgb48be"]),
    ("uint8", 4): ("rgba", ["rgba", "bgra", "argb"]),
    ("uint16", 4): ("rgba64le", ["gbrap16le", "rgba64be"]),
}
OPTIONS = {
    "libx264": {"x264-params": "stitchable=1:scenecut=0"},  # so that workers' streams can be joined
    "libx264rgb": {"x264-params": "stitchable=1:scenecut=0"},
    "libx265": {"x265-params": "log-level=none:info=0:open-gop=0:scenecut=0"},
    "libvpx-vp9": {"cpu-used": "4", "row-mt": "1"},
    "libvpx": {"b": "50M", "qmin": "0"},  # its crf works under a cap, and no lower than qmin
    "gif": {"gifflags": "0"},  # each frame has its own palette, so none can be coded as a change
}
LOSSLESS_OPTIONS = {
    "libx264rgb": {"qp": "0"},
    "libvpx-vp9": {"lossless": "1"},
    "png": {"compression_level": "3"},
}
MOST_GOP = 250
TIFF = "tiff"  # the one container that is not FFmpeg's


class Request(NamedTuple):
    """What the user asked for, checked before any frame is known."""

    container: str
    codec: str
    crf: float | None
    lossless: bool
    gop: int | None
    is_usual: bool  # the codec was left to the container


@dataclass(frozen=True)
class Settings:
    """All that an encoder is made from."""

    container: str
    codec: str
    options: dict[str, str]
    shape: tuple[int, ...]  # of a frame as given
    dtype: str
    given_format: str  # "ycbcr" for frames that are already in the `coding`
    pixel_format: str
    coding: Coding | None  # unless the pixel format is RGB or gray
    size: tuple[int, int]  # as stored
    rate: Fraction
    gop: int
    appearance: Appearance
    threads: int = 1  # some headers depend on it, so the client and all workers must have the same


@cache
def codecs_of(container: str) -> frozenset[str]:
    """The codecs that PyAV puts in a container. `headers.py` adds a few."""
    with av.open(io.BytesIO(), "w", container) as probe:
        return frozenset(probe.supported_codecs)


def checked_request(name: str, codec: object, crf: Any, lossless: object, gop: object) -> Request:
    extension = "." + name.lower().rpartition(".")[2]
    if extension in TIFF_EXTENSIONS:
        if given := [
            key for key, value in (("codec", codec), ("crf", crf), ("gop", gop)) if value is not None
        ]:
            raise ValueError(f"a TIFF keeps its frames as they are, so it takes no {given[0]}")
        return Request(TIFF, "", None, True, None, True)
    if extension not in CONTAINERS:
        raise ValueError(
            f"{name}: the extension picks the container, and must be one of {', '.join(CONTAINERS)}, .tif"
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
    more = {"avi": {"libx265"}, "matroska": codecs_of("avi")}.get(container, ())
    if encoder.name not in codecs_of(container).union(more):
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
    gop = None if gop is None else whole_number("gop", gop, 1)
    return Request(
        container, encoder.name, None if crf is None else float(crf), bool(lossless), gop, not codec
    )


def candidates(
    request: Request, shape: tuple[int, ...], dtype: np.dtype[Any], timestamps: Timestamps, looks: Appearance
) -> list[Settings]:
    """The settings that may serve frames of this shape and dtype, the best first."""
    given_format, exact = _layout(shape, dtype, request.lossless, looks)
    is_deep = looks.is_hdr or dtype.itemsize > 1
    if is_deep and request.is_usual and request.container == "webm" and not request.lossless:
        request = request._replace(codec="libsvtav1")  # PyAV's VP9 has only 8 bits
    encoder = av.Codec(request.codec, "w")
    offered = [format.name for format in encoder.video_formats or ()] or ["yuv420p", "rgb24", *exact]
    if request.lossless:
        is_lossless = request.codec in LOSSLESS_OPTIONS or (encoder.lossless and not encoder.lossy)
        wanted = exact * is_lossless
        problem = f"keep every bit of {dtype} frames of shape {shape}. Leave codec out, and write .mkv."
    elif is_deep:
        wanted = ["yuv420p10le", "yuv422p10le", "yuv444p10le"] * request.codec.startswith(TAGGED)
        problem = "hold HDR, or more than 8 bits. Leave codec out, and write .mp4 or .mkv."
    else:
        own = {"gif": "pal8", "mjpeg": "yuvj420p"}.get(request.codec, "yuv420p")
        wanted, problem = [own, offered[0], "rgb24"], ""
    if not (formats := [name for name in dict.fromkeys(wanted) if name in offered]):
        raise ValueError(f"{request.codec} cannot {problem}")
    rate = 1 / (1 / timestamps.rate).limit_denominator(
        2**16 - 1
    )  # MPEG-4's limit; the container has the times
    gop = request.gop or (1 if request.codec == "ffv1" else min(MOST_GOP, max(1, round(rate))))
    options = _options(request, shape, timestamps, looks)
    known = request.container, request.codec, options, shape, dtype.name, given_format
    plain = Settings(*known, "", None, (shape[0], shape[1]), rate, gop, looks)
    return [*_exact_copy(plain, offered, request), *(_in_format(plain, name) for name in formats)]


def _exact_copy(plain: Settings, offered: list[str], request: Request) -> list[Settings]:
    """The video's own planes, if nothing is to be lost. Matroska keeps all that turns them into RGB."""
    planes = plain.appearance.planes
    if not (planes and planes.kind and request.lossless and request[:2] == ("matroska", "ffv1")):
        return []
    stored = planes.pixel_format.replace("yuvj", "yuv")  # the tags tell the range
    if stored not in offered or stored.startswith("yuva") or not planes.coding.matrix:
        return []
    return [_from_planes(plain, stored, planes.coding._replace(only=planes.kind))]


def _in_format(plain: Settings, pixel_format: str) -> Settings:
    stored, (height, width), planes = av.VideoFormat(pixel_format), plain.size, plain.appearance.planes
    if not ycbcr.is_ycbcr(stored):
        return replace(plain, pixel_format=pixel_format)
    size = (
        height + height % 2 * (stored.chroma_height(2) < 2),
        width + width % 2 * (stored.chroma_width(2) < 2),
    )
    is_tagged = plain.codec.startswith(TAGGED)
    coding = Coding(BT709 if is_tagged else BT601, "yuvj" in pixel_format, stored.components[0].bits)
    if not (planes and ycbcr.is_planar(stored)) or pixel_format.startswith("yuva"):
        return replace(plain, pixel_format=pixel_format, coding=coding, size=size)
    coding = coding._replace(matrix=planes.coding.matrix or UNSPECIFIED) if is_tagged else coding
    return _from_planes(replace(plain, size=size), pixel_format, coding)


def _from_planes(plain: Settings, pixel_format: str, coding: Coding) -> Settings:
    planes, options = plain.appearance.planes, plain.options
    if planes and planes.siting and planes.pixel_format.replace("j", "")[:6] == pixel_format[:6]:
        options = options | {"chroma_sample_location": str(planes.siting)}
    own: dict[str, Any] = {"given_format": "ycbcr", "dtype": coding.dtype, "options": options}
    return replace(plain, pixel_format=pixel_format, coding=coding, **own)


def _options(
    request: Request, shape: tuple[int, ...], timestamps: Timestamps, looks: Appearance
) -> dict[str, str]:
    codec = request.codec
    options = dict(OPTIONS.get(codec, {}))
    if request.lossless:
        options |= LOSSLESS_OPTIONS.get(codec, {})
    elif codec in CRF:
        crf = CRF[codec][0] if request.crf is None else request.crf
        options["crf"] = f"{max(crf, codec == 'libsvtav1'):g}"  # to FFmpeg, its 0 means "not given"
    else:  # the older codecs would aim at a bit rate that suits a thumbnail
        options |= {"qmin": "2", "qmax": "3"}
    if codec == "ffv1" and min(shape[:2]) >= 16:  # with checksums, and slices for threads
        options["level"] = "3"
    params = _hdr_params(codec, looks)
    # An AVI has no times to put B-frames in order by. An MP4 lists its length by the steps in decoding, and
    # with B-frames those leave out the last three steps in showing.
    if request.container == "avi" or (request.container in ("mp4", "mov") and not timestamps.ends_evenly):
        options["bf"] = "0"
        params += ["bframes=0"] * (codec == "libx265")
    if params:
        key = codec.removeprefix("lib").removesuffix("rgb") + "-params"
        options[key] = ":".join(filter(None, [options.get(key), *params]))
    return options


def _hdr_params(codec: str, looks: Appearance) -> list[str]:
    """The mastering display and the light levels, as each encoder spells them."""
    names = {
        "libx264": ("mastering-display", "cll"),
        "libx265": ("master-display", "max-cll"),
        "libsvtav1": ("mastering-display", "content-light"),
    }.get(codec)
    params = []
    if names and looks.mastering:
        units = zip(looks.mastering, [50_000] * 8 + [10_000] * 2, strict=True)
        terms = looks.mastering if codec == "libsvtav1" else [round(value * unit) for value, unit in units]
        params.append(names[0] + "=G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*terms))
    if names and looks.light_levels:
        params.append(names[1] + "={},{}".format(*looks.light_levels))
    return params


def _layout(
    shape: tuple[int, ...], dtype: np.dtype[Any], lossless: bool, looks: Appearance
) -> tuple[str, list[str]]:
    channels = channels_of(shape)
    if dtype.name == "uint16" and not (lossless or looks.planes):
        raise TypeError(
            "these uint16 frames would lose their range: pass lossless=True, or scale them by their "
            "brightest value, as with (frames * (255 / brightest)).clip(0, 255).astype('uint8')"
        )
    if dtype.name not in ("bool", "uint8", "uint16"):
        raise TypeError(
            f"frames must be uint8, uint16 or bool, not {dtype}. Convert them, as with frames.clip(0, "
            "255).astype('uint8'), after multiplying by 255 if they run from 0 to 1. Or write .tif."
        )
    return LAYOUTS["uint8" if dtype.name == "bool" else dtype.name, channels]
