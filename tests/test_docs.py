"""Every Python example in the manual runs, and every link and test that it names exists."""

import re
import shutil
from pathlib import Path

import clips
import pytest

import videoarray as va

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        shutil.copy(va.sample_video(), folder / "video.mp4")
    (folder / "rig").mkdir()
    for number in range(3):
        clips.write(folder / "rig" / f"{number}.avi", 20, "mjpeg", pix_fmt="yuvj420p", first=20 * number)
    (folder / "rig" / "times.csv").write_text(
        "frame,seconds\n" + "".join(f"{i},{i / 30}\n" for i in range(60))
    )
    return folder


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    names = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8")


def test_tests_that_are_cited_exist():
    defined = "".join(
        f"{path.name}\n{path.read_text(encoding='utf-8')}" for path in ROOT.glob("tests/**/test_*.py")
    )
    texts = [path.read_text(encoding="utf-8") for path in (*PAGES, *ROOT.glob("src/**/*.py"))]
    cited = {name for text in texts for name in re.findall(r"\btest_\w+", text)}
    assert cited and [name for name in cited if not re.search(rf"def {name}\(|{name}\.py\n", defined)] == []
