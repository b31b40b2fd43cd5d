"""A small clip to try things on, generated on first use."""

import io
from pathlib import Path

import av
import numpy as np

from videoarray._io import files
from videoarray._stores import user_cache

HEIGHT, WIDTH = 360, 480
FRAME_COUNT = 600
FPS = 30
GOP = 60


def sample_video() -> Path:
    """The path of a 20-second H.264 clip of two discs that move in bouts, each frame showing its number.

    It is generated on first use, with no download, and kept in the user's cache folder.
    """
    place = user_cache.folder() / "sample-v1.mp4"
    if not Path(place.url).exists():
        files.create(place, _encode())
    return Path(place.url)


def _encode() -> bytes:
    """Draw and encode the clip, and give the bytes of its MP4 file."""
    seconds = np.arange(FRAME_COUNT) / FPS
    speeds = np.maximum(0, np.sin(seconds * 1.3) + 0.4 * np.sin(seconds * 3.1))  # 0 between bouts
    travelled = np.cumsum(speeds) / FPS
    encoded = io.BytesIO()
    with av.open(encoded, "w", format="mp4") as container:
        options = {"preset": "veryfast", "x264-params": f"keyint={GOP}:scenecut=0"}
        stream = container.add_stream("libx264", FPS, options)
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        context.height, context.width = HEIGHT, WIDTH
        context.pix_fmt = "yuv420p"
        for number in range(FRAME_COUNT):
            container.mux(stream.encode(_draw(number, travelled[number])))
        container.mux(stream.encode())
    return encoded.getvalue()


def _draw(number: int, travelled: float) -> av.VideoFrame:
    """Draw one frame: an arena, two discs that have `travelled` so far along their paths, and its number."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (WIDTH, HEIGHT), (24, 28, 36))
    draw = ImageDraw.Draw(image)
    draw.ellipse((30, 20, WIDTH - 30, HEIGHT - 20), fill=(214, 208, 192))
    red, blue = (200, 70, 40), (40, 100, 190)
    for colour, radius, phase, y_frequency in ((red, 22, 0.0, 2), (blue, 15, 2.5, 1.5)):
        angle = 1.7 * travelled + phase
        x = WIDTH / 2 + 150 * np.sin(angle)
        y = HEIGHT / 2 + 95 * np.sin(angle * y_frequency)
        draw.circle((x, y), radius, fill=colour)
    draw.text((10, 4), str(number), fill="white", font_size=36)
    return av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")
