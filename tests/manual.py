"""The manual's examples, and the files that they expect."""

import re
import shutil
from pathlib import Path

import clips
import numpy as np
import tifffile
from PIL import Image

import videoarray as va

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, extra=""):
    """An example that needs more than the tests install names it after its language."""
    fence = f"```python {extra}".strip()
    return re.findall(rf"^{fence}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(page, extra=""):
    names = {"__name__": "__main__"}
    for example in examples(page, extra):
        exec(compile(example, str(page), "exec"), names)
    return names


def make_files(folder):
    shutil.copy(va.sample_video(), folder / "video.mp4")
    for name in ("rig", "miniscope", "clips"):
        (folder / name).mkdir()
        for number in range(3):
            clips.write(folder / name / f"{number}.avi", 20, "mjpeg", pix_fmt="yuvj420p", first=20 * number)
    (folder / "rig" / "times.csv").write_text(
        "frame,seconds\n" + "".join(f"{i},{i / 30}\n" for i in range(60))
    )
    (folder / "miniscope" / "3.avi").touch()
    stamps = "".join(f"{i},{33 * (i - (i == 9)) - 12},0\n" for i in range(61))
    (folder / "miniscope" / "timeStamps.csv").write_text(
        "Frame Number,Time Stamp (ms),Buffer Index\n" + stamps
    )
    stack = np.stack([clips.draw(number)[..., 0] for number in range(20)])
    tifffile.imwrite(
        folder / "calcium.tif", stack.astype("i2"), imagej=True, metadata={"axes": "TYX", "finterval": 0.1}
    )
    (folder / "images").mkdir()
    for number, frame in enumerate(stack):
        Image.fromarray(frame).save(folder / "images" / f"frame_{number}.png")
    return folder
