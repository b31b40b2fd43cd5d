"""Every Python example in the manual runs, and every link and test that it names exists."""

import re
import shutil

import fsspec
import pytest
from manual import PAGES, ROOT, examples, make_files, run


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return make_files(tmp_path_factory.mktemp("files"))


@pytest.mark.filterwarnings("ignore:.*miniscope:videoarray.DecodeWarning")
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
