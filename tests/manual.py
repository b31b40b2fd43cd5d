"""The manual's examples, and the files that they expect."""

import re
from pathlib import Path

import clips
import sounds

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
    ROOT / "src/videoarray/_stores/FORMATS.md",
]


def examples(page, extra=""):
    """An example that needs more than the tests install names it after its language."""
    fence = f"```python {extra}".strip()
    return re.findall(rf"^{fence}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(page, extra="", names=None):
    names = names or {"__name__": "__main__"}
    for example in examples(page, extra):
        exec(compile(example, str(page), "exec"), names)
    return names


def make_files(folder):
    """The files that the manual asks users to bring."""
    (folder / "clips").mkdir()
    for number in range(3):
        clips.write(folder / "clips" / f"{number}.avi", 20, "mjpeg", pix_fmt="yuvj420p", first=20 * number)
    sounds.write(folder / "talk.mp4", sounds.signal(4, clicks=[2.2]))
    return folder
