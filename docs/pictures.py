"""Make the manual's pictures, most by running its pages: python docs/pictures.py [NAME...]

player.png and reviewing.png are screenshots, which tests/extras/test_browser.py takes.
"""

import contextlib
import importlib
import io
import itertools
import json
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

import videoarray as va

FOLDER = Path(__file__).resolve().parent / "images"
sys.path.append(str(FOLDER.parents[1] / "tests"))
manual = importlib.import_module("manual")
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


def result_of(page: str, *extras: str) -> SimpleNamespace:
    """The variables that a page's examples leave behind. Its files are in the current folder."""
    names = None
    for extra in extras or [""]:
        names = manual.run(manual.ROOT / "docs" / f"{page}.md", extra, names)
    return SimpleNamespace(**names)


def panels(*items: tuple[str, object], widths: list[float] | None = None) -> Image.Image:
    """Side by side under their titles: pictures, and plots as functions that take the axes."""
    figure = Figure((8.6, 2.5), layout="constrained")
    for axes, (title, item) in zip(
        figure.subplots(1, len(items), squeeze=False, width_ratios=widths)[0], items, strict=True
    ):
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        if callable(item):
            item(axes)
        else:
            axes.imshow(item, cmap="gray")
            axes.set_axis_off()
    return image_of(figure)


def image_of(figure: Figure) -> Image.Image:
    figure.savefig(file := io.BytesIO(), bbox_inches="tight")
    return Image.open(file).convert("RGB")


def tutorial() -> Image.Image:
    result_of("tutorial")
    return panels(*((f"frame {at} of marked.mp4", va.VideoArray("marked.mp4")[at]) for at in (0, 30, 140)))


def numpy() -> Image.Image:
    page = result_of("numpy")
    return panels(
        ("one", page.one),
        ("heat", np.log1p(page.heat)),
        ("area, by frame", lambda axes: axes.plot(page.area)),
    )


def recordings() -> Image.Image:
    result_of("recordings")
    return panels(*((f"frame {at} of both.mp4", va.VideoArray("both.mp4")[at]) for at in (140, 155)))


def images() -> Image.Image:
    page = result_of("images")
    named = ((Path(segment.source).name, page.images[segment.frames[0]]) for segment in page.images.segments)
    return panels(*named, ("darkest", page.darkest))


def microscopes() -> Image.Image:
    result_of("microscopes")
    planes = [{"C": channel, "Z": depth} for channel in range(2) for depth in range(3)]
    return panels(*((json.dumps(plane), va.VideoArray("scan.tif", plane=plane)[0]) for plane in planes))


def backgrounds() -> Image.Image:
    page = result_of("backgrounds")
    return panels(
        ("background", page.background),
        ("rolling_mean[317]", page.rolling_mean[317].values),
        ("one", page.one),
    )


def calcium() -> Image.Image:
    page = result_of("calcium")
    traces = "dF/F, by seconds", lambda axes: axes.plot(page.dff.time, page.traces[:, :10] + np.arange(10))
    return panels(("before", page.green[:].mean(axis=0)), ("correlation", page.correlation), traces)


def trials() -> Image.Image:
    result_of("trials")
    return Image.fromarray(va.VideoArray("trials.mp4")[35])


def bouts() -> Image.Image:
    page = result_of("bouts")

    def plot(axes):
        axes.plot(page.motion)
        for bout in page.bouts:
            axes.axvspan(bout.start, bout.stop, alpha=0.2, color="C1")

    firsts = np.hstack(page.x[[bout[0] for bout in page.bouts]].compute())
    return panels(("motion, by frame", plot), ("the first frame of each bout", firsts), widths=[1, 1.6])


def inference() -> Image.Image:
    page = result_of("inference")
    path = page.spots.groupby("frame")[["x", "y"]].mean()

    def plot(axes):
        axes.imshow(va.VideoArray(va.sample_video())[-1])
        axes.plot(path["x"], path["y"], "k", linewidth=1)

    return panels(("the mean of each frame's spots", plot))


def tracking() -> Image.Image:
    overlay = result_of("tracking", "motpy").overlay
    return Image.fromarray(np.hstack(overlay[[75, 215, 355]].compute())).resize((864, 216))


def many_videos() -> Image.Image:
    tables = result_of("many-videos").table.groupby("source")
    return panels(
        *(
            (
                f"{Path(name).name}: x, by seconds",
                lambda axes, own=own: axes.plot(own["time"], own["x"], "o-"),
            )
            for name, own in tables
        )
    )


def cluster() -> Image.Image:
    return Image.fromarray(result_of("cluster").darkest)


def training() -> Image.Image:
    spans = pd.DataFrame({"source": [va.sample_video()], "start": 0.2, "stop": 2.4})
    item = va.Clips(spans, clip=8, fps=8, height=78, width=104)[0]
    return Image.fromarray(np.hstack(item["pixels"]))


def writing() -> Image.Image:
    result_of("writing")
    return panels(*((name, va.VideoArray(name)[0]) for name in ("crop.mp4", "negative.gif", "counts.mkv")))


def sound() -> Image.Image:
    page = result_of("sound")
    wave = "sound, by seconds", lambda axes: axes.plot(page.sound["time"], page.sound[:, 0], linewidth=0.6)
    return panels(wave, (f"the frame at {page.loudest:.2f} s", page.frame), widths=[2.5, 1])


def storage() -> Image.Image:
    video = va.VideoArray(va.sample_video(), height=54)
    sheet = Image.new("RGB", (860, 240), "white")
    draw, sizes = ImageDraw.Draw(sheet), np.cumsum([150, 300, 60, 90, 50, 110, 80])
    for top, label in ((25, "the index"), (110, "the video file"), (200, "the frame cache")):
        draw.text((10, top), label, INK, anchor="lm", font_size=15)
    for number, (start, stop) in enumerate(itertools.pairwise(sizes.tolist())):
        left = 150 + 115 * number
        draw.rectangle((left, 10, left + 110, 40), PALE, BLUE)
        draw.text((left + 55, 25), f"frame {300 + number}", INK, anchor="mm", font_size=13)
        draw.line((left + 55, 40, (start + stop) / 2, 95), BLUE, 2)
        draw.rectangle((start, 95, stop - 3, 125), PALE if number else ORANGE, BLUE)
        draw.text(
            ((start + stop) / 2, 110), "change" if number else "keyframe", INK, anchor="mm", font_size=12
        )
        sheet.paste(Image.fromarray(video[300 + number]), (left + 19, 173))
    return sheet


def performance() -> Image.Image:
    """Every ratio in the tables of performance.md."""
    rows = [line.split("|") for line in (FOLDER.parent / "performance.md").read_text().splitlines()]
    ratios = {
        row[1].strip(" ").replace("`", ""): float(row[2].strip(" *"))
        for row in rows
        if len(row) > 4 and re.fullmatch(r" \**[\d.]+\** ", row[2])
    }
    figure = Figure((8.6, 0.21 * len(ratios) + 0.6), layout="constrained")
    axes, values = figure.subplots(), np.array(sorted(ratios.values()))
    bars = axes.barh(
        sorted(ratios, key=ratios.get), values - 1, left=1, color=np.where(values < 1, "C1", "C0")
    )
    axes.bar_label(bars, [f"{value:g}" for value in values], padding=2, fontsize=8)
    axes.set(
        xscale="log", xlim=(0.12, 300), ylim=(-1, len(ratios)), xlabel="times as fast as the fastest peer"
    )
    axes.set_xticks([0.2, 1, 3, 10, 100], ["0.2", "1", "3", "10", "100"])
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    return image_of(figure)


PICTURES = (
    job,
    chunks,
    tutorial,
    numpy,
    backgrounds,
    recordings,
    images,
    microscopes,
    calcium,
    trials,
    bouts,
    inference,
    tracking,
    many_videos,
    cluster,
    training,
    writing,
    sound,
    storage,
    performance,
)

if __name__ == "__main__":
    for picture in (one for one in PICTURES if one.__name__ in sys.argv or not sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(manual.make_files(Path(folder))):
            small = picture().quantize(128, Image.Quantize.FASTOCTREE)
        small.save(FOLDER / f"{picture.__name__.replace('_', '-')}.png", optimize=True)
