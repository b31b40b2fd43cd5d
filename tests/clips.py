"""Make small clips whose frames show their own number, and play them the plain way."""

from fractions import Fraction

import av
import numpy as np

BITS = 16
X264 = "keyint={gop}:min-keyint={gop}:scenecut=0:bframes=3:b-adapt=0"
X265 = X264 + ":log-level=none:pools=none:frame-threads=1"


def draw(number, height=48, width=64):
    """The number in binary across the top half, and below it a texture that moves."""
    y, x = np.mgrid[:height, :width]
    waves = 128 + 60 * np.sin((x + 2 * number) / 5) + 60 * np.cos((y - number) / 3)
    picture = np.stack([waves, waves[::-1], 255 - waves], axis=-1).astype(np.uint8)
    bit = (y * 4 // height) * 8 + x * 8 // width
    picture[: height // 2] = np.where(number >> bit[: height // 2] & 1, 235, 20)[..., None]
    return picture


def number_of(frame):
    """The number drawn in an upright frame of any size and format."""
    height, width = frame.shape[:2]
    half = np.iinfo(frame.dtype).max / 2
    cells = (
        frame[(2 * (bit // 8) + 1) * height // 8, (2 * (bit % 8) + 1) * width // 16] for bit in range(BITS)
    )
    return sum(1 << bit for bit, cell in enumerate(cells) if np.atleast_1d(cell)[:3].mean() > half)


def numbers_of(frames):
    return [number_of(frame) for frame in frames]


def write(
    path,
    frames=60,
    codec="libx264",
    *,
    gop=12,
    size=(48, 64),
    rate=30,
    pix_fmt="yuv420p",
    params="",
    options=None,
    container=None,
    container_options=None,
    first=0,
    pts=None,
    prepare=None,
):
    """Encode frames numbered from `first`. `params` adds to x264's or x265's; `prepare` gets the stream."""
    options = dict(options or {})
    if codec in ("libx264", "libx265"):
        key, usual = ("x264-params", X264) if codec == "libx264" else ("x265-params", X265)
        options = {"preset": "veryfast", key: usual.format(gop=gop) + (params and f":{params}"), **options}
    with av.open(str(path), "w", format=container, container_options=container_options or {}) as out:
        stream = out.add_stream(codec, rate, options)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *size, pix_fmt
        context.gop_size, context.thread_count = gop, 1
        if prepare:
            prepare(stream)
        for at in range(frames):
            frame = av.VideoFrame.from_ndarray(draw(first + at, *size), format="rgb24").reformat(
                format=pix_fmt, threads=1
            )
            frame.pts, frame.time_base = at if pts is None else pts[at], 1 / Fraction(rate)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return path


def remux(source, path, change=None, *, repeats=1, container=None, container_options=None, prepare=None):
    """Copy the packets, `repeats` times. ``change(number, packet)`` gives the packet to write, or None."""
    with (
        av.open(str(source)) as old,
        av.open(str(path), "w", container, container_options=container_options or {}) as new,
    ):
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        if prepare:
            prepare(stream)
        packets = [packet for packet in old.demux(video=0) if packet.size]
        length = sum(packet.duration for packet in packets)
        for number in range(repeats * len(packets)):
            lap, original = number // len(packets), packets[number % len(packets)]
            packet = av.Packet(original.size)
            packet.update(original)
            packet.pts, packet.dts = (
                t if t is None else t + lap * length for t in (original.pts, original.dts)
            )
            packet.duration, packet.time_base = original.duration, original.time_base
            packet.is_keyframe, packet.stream = original.is_keyframe, stream
            if (packet := change(number, packet) if change else packet) is not None:
                new.mux(packet)
    return path


def packet_spans(path):
    """Where each packet's bytes lie, for containers that keep them in one piece."""
    data = path.read_bytes()
    with av.open(str(path)) as container:
        starts = [(data.index(bytes(p), p.pos), p.size) for p in container.demux(video=0) if p.size]
    return [(start, start + size) for start, size in starts]


def overwrite(path, start, stop, seed=None):
    """Fill a stretch of a file with zeros, or with a seed with noise."""
    data = bytearray(path.read_bytes())
    data[start:stop] = (
        bytes(stop - start) if seed is None else np.random.default_rng(seed).bytes(stop - start)
    )
    path.write_bytes(data)
    return path


def play(path, format="rgb24", **size):
    """Every picture of one sequential decode: the truth that the library is held to."""
    pictures = []
    with open(path, "rb") as file, av.open(file) as container:
        stream = container.streams.best("video")
        stream.codec_context.thread_count = 1
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                continue
            for frame in frames:
                size = size or {"width": frame.width, "height": frame.height}
                pictures.append(frame.to_ndarray(format=format, threads=1, **size))
    return np.stack(pictures)
