"""Make the manual's pictures from the sample video: python docs/pictures.py"""

import contextlib
import re
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import videoarray as va

FOLDER = Path(__file__).parent / "images"
INK, BLUE, PALE, ORANGE = (40, 44, 52), (42, 127, 212), (214, 228, 244), (228, 87, 46)


def job() -> Image.Image:
    """A frame, its difference from the background, a crop that follows the disc, and an overlay."""
    video, number = va.VideoArray(va.sample_video(), height=150), 317
    moving = (abs(video.to_dask().astype("f4") - np.median(video[::20], axis=0)) > 60).any(axis=-1)
    frames = video[number - 60 : number + 1]
    track = [
        tuple(np.argwhere((frame[..., 0] > 150) & (frame[..., 1] < 110)).mean(axis=0)[::-1])
        for frame in frames
    ]
    (x, y), frame = track[-1], Image.fromarray(frames[-1])
    overlay = frame.copy()
    ImageDraw.Draw(overlay).line(track, INK, 2)
    panels = {
        "va.imread": frame,
        "abs(x - background) > 60": Image.fromarray(moving[number].compute()),
        "va.apply": frame.crop((x - 32, y - 24, x + 32, y + 24)).resize(frame.size),
        "va.imwrite": overlay,
    }
    sheet = Image.new("RGB", (4 * 210 + 10, 190), "white")
    for at, (label, panel) in enumerate(panels.items()):
        sheet.paste(panel, (10 + 210 * at, 10))
        ImageDraw.Draw(sheet).text((110 + 210 * at, 174), label, INK, anchor="mm", font_size=14)
    return sheet


def chunks() -> Image.Image:
    """The frames, GOPs and chunks of the sample."""
    video, left, scale = va.VideoArray(va.sample_video(), height=54), 130, 1.2
    sheet = Image.new("RGB", (860, 210), "white")
    draw = ImageDraw.Draw(sheet)
    for number, frame in zip(video.keyframes, video[video.keyframes], strict=True):
        sheet.paste(Image.fromarray(frame), (left + round(scale * number), 10))
    draw.text((10, 37), "frames", INK, anchor="lm", font_size=15)
    rows = {"GOPs": "gop", "chunks=200": 200, "chunks=20": 20}
    for row, (label, target) in enumerate(rows.items()):
        top, sizes = 74 + 36 * row, video.to_dask(target).chunks[0]
        draw.text((10, top + 13), label, INK, anchor="lm", font_size=15)
        for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
            x = left + scale * start
            draw.rectangle((x, top, x + scale * size - 3, top + 26), PALE, BLUE)
            draw.text((x + scale * size / 2, top + 13), str(size), INK, anchor="mm", font_size=12)
        for x in left + scale * video.keyframes:
            draw.rectangle((x - 1, top, x + 1, top + 26), ORANGE)
    draw.text(
        (left, 192), "A red line is a keyframe. The numbers count frames.", INK, anchor="lm", font_size=14
    )
    return sheet


def tracking() -> Image.Image:
    """Frames of the tracking how-to's overlay. It needs motpy."""
    page, names = (Path(__file__).parent / "tracking.md").read_text(), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("".join(re.findall(r"^```python.*?\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), names)
        return Image.fromarray(np.hstack(names["overlay"][[75, 215, 355]].compute())).resize((864, 216))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for picture in (job, chunks, tracking):
        picture().quantize(128, Image.Quantize.FASTOCTREE).save(
            FOLDER / f"{picture.__name__}.png", optimize=True
        )
