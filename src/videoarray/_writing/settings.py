"""Choose the container, the codec and the pixel format, from a file's name and its frames."""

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
ENCODER_ALIASES = {
    "h264": "libx264",
    "hevc": "libx265",
    "h265": "libx265",
    "vp9": "libvpx-vp9",
    "vp8": "libvpx",
    "av1": "libsvtav1",
}
USUAL_CRF = {"libx264": 18, "libx264rgb": 18, "libx265": 20, "libvpx-vp9": 24, "libvpx": 10, "libsvtav1": 26}
MOST_CRF = {"libx264": 51, "libx264rgb": 51, "libx265": 51, "libvpx-vp9": 63, "libvpx": 63, "libsvtav1": 63}
# The starts of the names of encoders that write colour tags. Players take the other codecs to be BT.601.
TAGGED_CODECS = ("libx26", "libvpx-vp9", "libsvtav1", "prores")
# By dtype and channels: the frames' pixel format, and those that keep every bit of it.
PIXEL_FORMATS = {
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
# What each encoder calls the mastering display and the light levels.
HDR_PARAM_NAMES = {
    "libx264": ("mastering-display", "cll"),
    "libx265": ("master-display", "max-cll"),
    "libsvtav1": ("mastering-display", "content-light"),
}
MOST_GOP = 250
MOST_RATE_NUMERATOR = 2**16 - 1  # MPEG-4's limit
TIFF = "tiff"  # the one container that is not FFmpeg's


class WriteRequest(NamedTuple):
    """What the user asked for, checked before any frame is known."""

    container: str
    codec: str
    crf: float | None
    lossless: bool
    gop: int | None
    is_usual_codec: bool  # the user named no codec, so it is the container's


@dataclass(frozen=True)
class EncoderSettings:
    """All that an encoder is made from."""

    container: str
    codec: str
    options: dict[str, str]
    shape: tuple[int, ...]  # of a frame as given
    dtype: str
    input_format: str  # the frames' pixel format, or "ycbcr" for frames that are already in the `coding`
    pixel_format: str  # as stored
    coding: Coding | None  # unless the pixel format is RGB or gray
    size: tuple[int, int]  # the height and width as stored
    rate: Fraction
    gop: int
    appearance: Appearance
    threads: int = 1  # some headers depend on it, so the client and all workers must have the same


@cache
def codecs_of(container: str) -> frozenset[str]:
    """The codecs that PyAV puts in a container. `headers.py` adds a few."""
    with av.open(io.BytesIO(), "w", container) as probe:
        return frozenset(probe.supported_codecs)


def extension_of(name: str) -> str:
    """The end of a file's name, in lower case and with its dot."""
    _, _, ending = name.lower().rpartition(".")
    return "." + ending


def checked_request(name: str, codec: object, crf: Any, lossless: object, gop: object) -> WriteRequest:
    """Check the arguments of `imwrite` for a file of this name, and settle its container and encoder."""
    extension = extension_of(name)
    if extension in TIFF_EXTENSIONS:
        for argument, value in (("codec", codec), ("crf", crf), ("gop", gop)):
            if value is not None:
                raise ValueError(f"a TIFF keeps its frames as they are, so it takes no {argument}")
        return WriteRequest(TIFF, codec="", crf=None, lossless=True, gop=None, is_usual_codec=True)
    if extension not in CONTAINERS:
        raise ValueError(
            f"{name}: the extension picks the container, and must be one of {', '.join(CONTAINERS)}, .tif"
        )
    container, lossy_codec, lossless_codec = CONTAINERS[extension]
    if codec is None:
        codec_name = lossless_codec if lossless else lossy_codec
    elif isinstance(codec, str):
        codec_name = ENCODER_ALIASES.get(codec, codec)
    else:
        raise TypeError(f"codec must be the name of an encoder or None, not {codec!r}")
    if not codec_name:
        raise ValueError("a GIF has at most 256 colours. For lossless=True, write .mkv.")
    encoder = _video_encoder_name(codec_name)
    if not _can_hold(container, encoder):
        raise ValueError(
            f"{extension} cannot hold the codec {codec_name!r}. Leave codec out, or use another extension."
        )
    if crf is not None:
        if lossless:
            raise ValueError("crf and lossless=True exclude each other")
        if encoder not in MOST_CRF:
            raise ValueError(f"the codec {codec_name!r} has no crf")
        crf = _checked_crf(crf, MOST_CRF[encoder])
    gop = None if gop is None else whole_number("gop", gop, 1)
    return WriteRequest(container, encoder, crf, bool(lossless), gop, is_usual_codec=not codec)


def _video_encoder_name(codec_name: str) -> str:
    """FFmpeg's name for the encoder of a codec. Raises ValueError if it has no such encoder for video."""
    try:
        encoder = av.Codec(codec_name, "w")
    except ValueError:
        encoder = None
    if encoder is None or encoder.type != "video":
        examples = sorted({*MOST_CRF, "ffv1", "png", "mjpeg", "mpeg4", "prores"} & av.codecs_available)
        raise ValueError(
            f"this PyAV has no video encoder for the codec {codec_name!r}. It has, among others, "
            f"{', '.join(examples)}."
        )
    return encoder.name


def _can_hold(container: str, encoder: str) -> bool:
    """True if PyAV puts this encoder's packets in the container, or `headers.py` can."""
    if encoder in codecs_of(container):
        return True
    if container == "avi":
        return encoder == "libx265"
    return container == "matroska" and encoder in codecs_of("avi")


def _checked_crf(crf: Any, most: int) -> float:
    is_number = isinstance(crf, int | float | np.number) and not isinstance(crf, bool)
    if not is_number or not 0 <= crf <= most:
        raise ValueError(f"crf must be from 0 (the best) to {most}, not {crf!r}")
    return float(crf)


def candidate_settings(
    request: WriteRequest,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    timestamps: Timestamps,
    appearance: Appearance,
) -> list[EncoderSettings]:
    """List the settings that may serve frames of this shape and dtype, the best first."""
    input_format, exact_formats = _formats_of_frames(shape, dtype, request.lossless, appearance)
    is_deep = appearance.is_hdr or dtype.itemsize > 1
    if is_deep and request.is_usual_codec and request.container == "webm" and not request.lossless:
        request = request._replace(codec="libsvtav1")  # PyAV's VP9 has only 8 bits
    encoder = av.Codec(request.codec, "w")
    offered_formats = [format.name for format in encoder.video_formats or ()]
    if not offered_formats:  # the encoder does not say, so the trial must tell
        offered_formats = ["yuv420p", "rgb24", *exact_formats]

    if request.lossless:
        can_be_lossless = request.codec in LOSSLESS_OPTIONS or (encoder.lossless and not encoder.lossy)
        wanted_formats = exact_formats if can_be_lossless else []
        problem = f"keep every bit of {dtype} frames of shape {shape}. Leave codec out, and write .mkv."
    elif is_deep:
        is_tagged = request.codec.startswith(TAGGED_CODECS)
        wanted_formats = ["yuv420p10le", "yuv422p10le", "yuv444p10le"] if is_tagged else []
        problem = "hold HDR, or more than 8 bits. Leave codec out, and write .mp4 or .mkv."
    else:
        usual_format = {"gif": "pal8", "mjpeg": "yuvj420p"}.get(request.codec, "yuv420p")
        wanted_formats = [usual_format, offered_formats[0], "rgb24"]
        problem = ""  # one of these is always on offer
    pixel_formats = [name for name in dict.fromkeys(wanted_formats) if name in offered_formats]
    if not pixel_formats:
        raise ValueError(f"{request.codec} cannot {problem}")

    # The encoder's rate need only be close, since the container has the times.
    rate = 1 / (1 / timestamps.rate).limit_denominator(MOST_RATE_NUMERATOR)
    base = EncoderSettings(
        container=request.container,
        codec=request.codec,
        options=_encoder_options(request, shape, timestamps, appearance),
        shape=shape,
        dtype=dtype.name,
        input_format=input_format,
        pixel_format="",  # each candidate has another
        coding=None,
        size=(shape[0], shape[1]),
        rate=rate,
        gop=request.gop or _usual_gop(request.codec, rate),
        appearance=appearance,
    )
    candidates = [_with_pixel_format(base, name) for name in pixel_formats]
    exact_copy = _exact_copy(base, offered_formats) if request.lossless else None
    return [exact_copy, *candidates] if exact_copy else candidates


def _usual_gop(codec: str, rate: Fraction) -> int:
    """The frames from one keyframe to the next: those of a second, except that FFV1 has only keyframes."""
    if codec == "ffv1":
        return 1
    return min(MOST_GOP, max(1, round(rate)))


def _exact_copy(base: EncoderSettings, offered_formats: list[str]) -> EncoderSettings | None:
    """Settings that store the source video's YCbCr planes unchanged, or None if that cannot be done.

    It takes FFV1 in Matroska, which keeps all the tags that turn the planes into RGB.
    """
    planes = base.appearance.planes
    if not planes or not planes.kind or (base.container, base.codec) != ("matroska", "ffv1"):
        return None
    pixel_format = planes.pixel_format.replace("yuvj", "yuv")  # the tags tell the range
    if pixel_format not in offered_formats or pixel_format.startswith("yuva") or not planes.coding.matrix:
        return None
    return _with_ycbcr_input(base, pixel_format, planes.coding._replace(only=planes.kind))


def _with_pixel_format(base: EncoderSettings, pixel_format: str) -> EncoderSettings:
    """Complete the settings for a pixel format. For YCbCr, that takes a coding and perhaps an even size."""
    stored = av.VideoFormat(pixel_format)
    if not ycbcr.is_ycbcr(stored):
        return replace(base, pixel_format=pixel_format)
    height, width = base.size
    if stored.chroma_height(2) < 2:  # two rows have one row of chroma
        height += height % 2
    if stored.chroma_width(2) < 2:
        width += width % 2
    base = replace(base, size=(height, width))
    is_tagged = base.codec.startswith(TAGGED_CODECS)
    coding = Coding(BT709 if is_tagged else BT601, "yuvj" in pixel_format, stored.components[0].bits)
    planes = base.appearance.planes
    if not planes or not ycbcr.is_planar(stored) or pixel_format.startswith("yuva"):
        return replace(base, pixel_format=pixel_format, coding=coding)
    if is_tagged:
        coding = coding._replace(matrix=planes.coding.matrix or UNSPECIFIED)
    return _with_ycbcr_input(base, pixel_format, coding)


def _with_ycbcr_input(base: EncoderSettings, pixel_format: str, coding: Coding) -> EncoderSettings:
    """Complete the settings for a selection that goes to the encoder as YCbCr, and not by way of RGB."""
    planes = base.appearance.planes
    options = base.options
    if planes and planes.chroma_location:
        source_subsampling = planes.pixel_format.replace("j", "")[:6]  # such as "yuv420"
        if source_subsampling == pixel_format[:6]:
            options = options | {"chroma_sample_location": str(planes.chroma_location)}
    return replace(
        base,
        pixel_format=pixel_format,
        coding=coding,
        input_format="ycbcr",
        dtype=coding.dtype,
        options=options,
    )


def _encoder_options(
    request: WriteRequest, shape: tuple[int, ...], timestamps: Timestamps, appearance: Appearance
) -> dict[str, str]:
    """FFmpeg's options for the encoder: its quality, its HDR metadata, and whether it may use B-frames."""
    codec = request.codec
    options = OPTIONS.get(codec, {}) | _quality_options(request)
    if codec == "ffv1" and min(shape[:2]) >= 16:  # with checksums, and slices for threads
        options["level"] = "3"
    params = _hdr_params(codec, appearance)
    # An AVI has no times to put B-frames in order by. An MP4 lists its length by the steps in decoding, and
    # with B-frames those leave out the last three steps in showing.
    if request.container == "avi" or (request.container in ("mp4", "mov") and not timestamps.ends_evenly):
        options["bf"] = "0"
        if codec == "libx265":
            params.append("bframes=0")
    if params:
        params_option = codec.removeprefix("lib").removesuffix("rgb") + "-params"  # such as "x264-params"
        if params_option in options:
            params.insert(0, options[params_option])
        options[params_option] = ":".join(params)
    return options


def _quality_options(request: WriteRequest) -> dict[str, str]:
    if request.lossless:
        return LOSSLESS_OPTIONS.get(request.codec, {})
    if request.codec not in USUAL_CRF:  # the older codecs would aim at a bit rate that suits a thumbnail
        return {"qmin": "2", "qmax": "3"}
    crf = USUAL_CRF[request.codec] if request.crf is None else request.crf
    if request.codec == "libsvtav1":
        crf = max(crf, 1)  # to FFmpeg, its 0 means "not given"
    return {"crf": f"{crf:g}"}


def _hdr_params(codec: str, appearance: Appearance) -> list[str]:
    """The mastering display and the light levels, each as ``name=value`` in the encoder's spelling."""
    if codec not in HDR_PARAM_NAMES:
        return []
    mastering_name, light_levels_name = HDR_PARAM_NAMES[codec]
    params = []
    if appearance.mastering:
        chromaticities, luminances = appearance.mastering[:8], appearance.mastering[8:]
        if codec != "libsvtav1":  # x264 and x265 take whole numbers of small units
            chromaticities = tuple(round(value * 50_000) for value in chromaticities)
            luminances = tuple(round(value * 10_000) for value in luminances)
        red_x, red_y, green_x, green_y, blue_x, blue_y, white_x, white_y = chromaticities
        least_luminance, most_luminance = luminances
        params.append(
            f"{mastering_name}=G({green_x},{green_y})B({blue_x},{blue_y})R({red_x},{red_y})"
            f"WP({white_x},{white_y})L({most_luminance},{least_luminance})"
        )
    if appearance.light_levels:
        max_cll, max_fall = appearance.light_levels
        params.append(f"{light_levels_name}={max_cll},{max_fall}")
    return params


def _formats_of_frames(
    shape: tuple[int, ...], dtype: np.dtype[Any], lossless: bool, appearance: Appearance
) -> tuple[str, list[str]]:
    """The pixel format of such frames, and the formats that keep every bit of it. Raises if video cannot."""
    channels = channels_of(shape)
    if dtype.name == "uint16" and not (lossless or appearance.planes):
        raise TypeError(
            "these uint16 frames would lose their range: pass lossless=True, or scale them by their "
            "brightest value, as with (frames * (255 / brightest)).clip(0, 255).astype('uint8')"
        )
    if dtype.name not in ("bool", "uint8", "uint16"):
        raise TypeError(
            f"frames must be uint8, uint16 or bool, not {dtype}. Convert them, as with frames.clip(0, "
            "255).astype('uint8'), after multiplying by 255 if they run from 0 to 1. Or write .tif."
        )
    return PIXEL_FORMATS["uint8" if dtype.name == "bool" else dtype.name, channels]
