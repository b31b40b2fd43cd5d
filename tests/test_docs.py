"""Every Python example in the manual runs, and every link and test that it names exists."""

import json
import re
import shutil

import fsspec
import hooks
import pytest
from manual import PAGES, ROOT, examples, make_files, run

import videoarray as va


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return make_files(tmp_path_factory.mktemp("files"))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, files, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    if "s3://" in "".join(examples(page)):
        s3 = request.getfixturevalue("s3")
        s3.filesystem.call_s3("create_bucket", Bucket="lab")
        s3.filesystem.pipe(
            {f"lab/clips/{path.name}": path.read_bytes() for path in (files / "clips").iterdir()}
        )
        monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    assert "va" in run(page)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```sh\nvideoarray " in page.read_text("utf-8")],
    ids=lambda page: page.name,
)
def test_commands_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    va.imwrite("recordings/a.mkv", "talk.mp4", progress=False)
    for line in re.findall(r"^videoarray ((?:clip|index) .*)", page.read_text("utf-8"), re.MULTILINE):
        assert hooks.run_command(line.split()) == 0


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_outside_the_site_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reviewing_notebook_has_the_code_of_its_page():
    cells = json.loads((ROOT / "notebooks/reviewing.ipynb").read_text(encoding="utf-8"))["cells"]
    code = ["".join(cell["source"]) + "\n" for cell in cells if cell["cell_type"] == "code"]
    assert code == examples(ROOT / "docs/reviewing.md", "ipympl")


def test_the_manual_names_no_test():
    assert [page.name for page in PAGES if re.search(r"\btest_\w", page.read_text(encoding="utf-8"))] == []


def test_tests_that_are_cited_exist():
    defined = "".join(
        f"{path.name}\n{path.read_text(encoding='utf-8')}" for path in ROOT.glob("tests/**/test_*.py")
    )
    texts = [
        path.read_text(encoding="utf-8")
        for path in (ROOT / "ARCHITECTURE.md", ROOT / "tests/README.md", *ROOT.glob("src/**/*.py"))
    ]
    cited = {name for text in texts for name in re.findall(r"\btest_\w+", text)}
    assert cited and [name for name in cited if not re.search(rf"def {name}\(|{name}\.py\n", defined)] == []
