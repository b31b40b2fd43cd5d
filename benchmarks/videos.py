"""The videos to measure: described, encoded or remuxed, and kept in a scratch folder."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np
from PIL import Image

SCRATCH = Path(os.environ.get("VIDEOARRAY_BENCHMARK_DIR", Path(tempfile.gettempdir(), "videoarray-bench")))
HOUR_FRAMES = 108_000
EXCERPT_PIXELS_PER_CORE = 1_000_000_000


@dataclass(frozen=True)
class Recipe:
    suffix: str
    encoder: str
    width: int
    height: int
    frames: int
    gop: int
    options: dict[str, str] = field(default_factory=dict)
    pixel_format: str = "yuv420p"


_X264 = {"preset": "veryfast", "x264-params": "scenecut=0"}
_X265 = {"preset": "ultrafast", "x265-params": "scenecut=0:log-level=none"}
GENERAL = {"h264": Recipe("mp4", "libx264", 1920, 1080, 1000, 250, _X264)}
KINDS = {
    "hevc": Recipe("mp4", "libx265", 1280, 720, 480, 120, _X265),
    "10bit": Recipe("mp4", "libx265", 1920, 1080, 240, 120, _X265, "yuv420p10le"),
    "vp9": Recipe("webm", "libvpx-vp9", 1280, 720, 480, 120, {"deadline": "realtime", "cpu-used": "8"}),
    "av1": Recipe("mp4", "libsvtav1", 1280, 720, 480, 120, {"preset": "10"}),
    "robot": Recipe("mp4", "libsvtav1", 640, 480, 600, 2, {"preset": "10", "crf": "30"}),
    "mjpeg": Recipe("avi", "mjpeg", 1280, 720, 240, 1, {"b": "40M"}, "yuvj420p"),
    "ffv1": Recipe("mkv", "ffv1", 640, 480, 240, 1, {"level": "3"}),
    "camera": Recipe("mp4", "libx264", 1920, 1080, 180, 15, {**_X264, "b": "24M", "bf": "0"}),
    "4k": Recipe("mp4", "libx264", 3840, 2160, 120, 30, _X264),
    "small": Recipe("mp4", "libx264", 200, 200, 6000, 250, _X264),
}
_HOUR_LOOP = Recipe("mp4", "libx264", 1280, 720, 500, 250, {**_X264, "b": "300k"})


@dataclass(frozen=True)
class Video:
    path: Path
    codec: str
    width: int
    height: int
    frames: int
    keyframes: tuple[int, ...]
    # The video whose packets this one repeats or cuts short: its frame `i % origin.frames` is frame `i` here.
    origin: "Video | None" = None


def describe(path: Path, origin: Video | None = None) -> Video:
    """Scan a file, which must be an ordinary one: a picture a packet."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        keys = [packet.is_keyframe for packet in container.demux(stream) if packet.size]
        keyframes = tuple(number for number, key in enumerate(keys) if key)
        return Video(
            path, stream.codec_context.name, stream.width, stream.height, len(keys), keyframes, origin
        )


def derived(source: Path, ending: str, write: Callable[[Path], object]) -> Path:
    """A scratch file made from `source` by `write`, once for each version of `source`."""
    status = source.stat()
    identity = source.resolve(), status.st_size, status.st_mtime_ns
    return _kept(f"{source.stem}-{_tag(identity)}-{ending}", write)


def made(name: str) -> Video:
    """The synthetic video of that name."""
    recipe = {**GENERAL, **KINDS, "hour": _HOUR_LOOP}[name]
    return describe(_kept(f"{name}-{_tag(recipe)}.{recipe.suffix}", lambda path: _encode(recipe, path)))


def one_hour() -> Video:
    return resized(made("hour"), HOUR_FRAMES)


def excerpt(video: Video, cores: int) -> Video:
    """The first GOPs: the same number for each core, and enough for a pass of some seconds.

    A video that is less than twice that long is taken whole.
    """
    wanted = cores * EXCERPT_PIXELS_PER_CORE / (video.width * video.height)
    end = next((number for number in video.keyframes[cores::cores] if number >= 0.95 * wanted), None)
    return video if end is None or end > video.frames / 2 else resized(video, end)


def resized(video: Video, frames: int) -> Video:
    """`video` cut short or looped to that many frames, without encoding."""
    path = derived(video.path, f"{frames}{video.path.suffix}", lambda path: _remux(video, frames, path))
    return describe(path, origin=video)


def _tag(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]


def _kept(name: str, write: Callable[[Path], object]) -> Path:
    path = SCRATCH / name
    if not path.exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial-{os.getpid()}-{name}")
        write(partial)
        partial.replace(path)
    return path


def _encode(recipe: Recipe, path: Path) -> None:
    """Pan over a texture while a patch of it moves the other way, so that no two frames are alike."""
    height, width = recipe.height, recipe.width
    texture = _texture(2 * height, 2 * width)
    with av.open(path, "w") as container:
        stream = container.add_stream(recipe.encoder, rate=30, options=recipe.options)
        stream.width, stream.height, stream.pix_fmt = width, height, recipe.pixel_format
        stream.codec_context.gop_size = recipe.gop
        stream.codec_context.thread_type = "FRAME"  # The default cuts each picture into slices.
        for number in range(recipe.frames):
            top, left = _bounce(number, height), _bounce(3 * number, width)
            planes = texture[:, top : top + height, left : left + width].copy()
            patch = texture[:, height - top :, width - left :][:, : height // 3, : width // 3]
            planes[:, height // 3 : 2 * (height // 3), width // 3 : 2 * (width // 3)] = patch
            packed = np.concatenate([planes[0].ravel(), planes[1:, ::2, ::2].ravel()]).reshape(-1, width)
            eight_bits = recipe.pixel_format.removesuffix("10le")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(packed, format=eight_bits)))
        container.mux(stream.encode())


def _bounce(distance: int, span: int) -> int:
    return span - abs(distance % (2 * span) - span)


def _texture(height: int, width: int) -> np.ndarray:
    """Y, U and V planes of noise, with fine detail in Y only."""
    random = np.random.default_rng(0)

    def noise(grain: int, amplitude: int) -> np.ndarray:
        coarse = random.uniform(-amplitude, amplitude, (height // grain, width // grain)).astype(np.float32)
        return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))

    luma = noise(64, 50) + noise(12, 25) + noise(3, 10)
    return (128 + np.stack([luma, noise(96, 14), noise(96, 14)])).astype(np.uint8)


def _remux(video: Video, frames: int, path: Path) -> None:
    with av.open(video.path) as source, av.open(path, "w") as target:
        stream = source.streams.video[0]
        copy = target.add_stream_from_template(stream)
        demuxed = itertools.islice((packet for packet in source.demux(stream) if packet.size), frames)
        packets = [(bytes(packet), packet.pts, packet.dts, packet.is_keyframe) for packet in demuxed]
        ticks = round(1 / (stream.guessed_rate * stream.time_base))
        shown = [pts for _, pts, _, _ in packets]
        period = max(shown) - min(shown) + ticks
        for number in range(frames):
            lap, position = divmod(number, len(packets))
            data, pts, dts, is_keyframe = packets[position]
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.duration = copy, stream.time_base, ticks
            packet.pts, packet.dts = pts + lap * period, None if dts is None else dts + lap * period
            packet.is_keyframe = is_keyframe
            target.mux(packet)
