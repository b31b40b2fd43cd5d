"""A job's hash covers the user's own code. It neither walks into a library nor reads a lazy array."""

import os
import subprocess
import sys
import textwrap

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import MemoryStore, WrapperStore

import videoarray as va

QUIET = {"frames": [0, 1], "resume": True, "progress": False}
# What it keeps in its module differs in each process, and importing its other part is an error.
LIBRARY = """
    import os, time
    STARTED, CACHE, LEVEL = time.time(), {{os.getpid(): 1}}, {level}
    class Model:
        def __init__(self): self.made = time.time()
        def __call__(self, batch):
            if not (STARTED and CACHE): from lab.optional import plots
            return batch[:, 0, 0, 0] + (LEVEL if len(batch) > 99 else 0)
"""
SCRIPT = """
    import sys, lab, videoarray as va
    model = lab.Model()
    va.map_frames(lambda batch: model(batch), sys.argv[1], "out", frames=[0], resume=True, progress=False)
"""


@pytest.mark.parametrize("kind", ["pip --target", "editable install", "clone", "large package"])
def test_a_library_anywhere_resumes_in_a_new_process(clip, tmp_path, kind):
    (home := tmp_path / "home").mkdir()
    (home / "script.py").write_text(textwrap.dedent(SCRIPT))
    root = home if kind == "large package" else home / "elsewhere"
    (root / "lab" / "optional").mkdir(parents=True)
    (root / "lab" / "optional" / "__init__.py").write_text("open('imported', 'w')")
    markers = {
        "pip --target": {"lab-1.0.dist-info/RECORD": "lab/__init__.py,,"},
        "editable install": {"pyproject.toml": ""},
        "clone": {".git/HEAD": ""},
        "large package": {f"lab/module_{number}.py": "" for number in range(70)},
    }
    for name, text in markers[kind].items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)

    def errors(source):
        (root / "lab" / "__init__.py").write_text(textwrap.dedent(source))
        environment = os.environ | {"PYTHONPATH": str(root)}
        command = [sys.executable, "-B", "script.py", clip]
        return subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True).stderr

    assert not errors(LIBRARY.format(level=1))
    assert not errors("\n    # A comment.\n" + LIBRARY.format(level=1))
    # An edit that touches no saved row is seen in any source that the user may be working on.
    assert ("saved: the module lab." in errors(LIBRARY.format(level=2))) == (kind != "pip --target")
    assert not (home / "imported").exists()


class Counting(WrapperStore):
    async def get(self, key, *arguments, **options):
        os.environ["CHUNKS_READ"] += "." * ("c/" in key)
        return await self._store.get(key, *arguments, **options)


@pytest.mark.parametrize("form", ["zarr", "dask", "xarray", "a Dataset", "an operand", "in a dict"])
def test_a_lazy_array_that_func_refers_to_is_not_read(clip, tmp_path, monkeypatch, form):
    monkeypatch.setenv("CHUNKS_READ", "")
    store = Counting(MemoryStore())
    array = zarr.create_group(store).create_array(
        "a", shape=(120, 1, 1, 1), chunks=(1, 1, 1, 1), dtype="u1", dimension_names=list("tyxc")
    )
    array[:] = 1
    lazy = {
        "zarr": lambda: array,
        "dask": lambda: da.from_zarr(array),
        "xarray": lambda: xr.open_zarr(store, chunks=None, consolidated=False)["a"],
        "a Dataset": lambda: xr.open_zarr(store, consolidated=False),
        "an operand": lambda: va.imread(clip) * da.from_zarr(array),
        "in a dict": lambda: {"masks": [array]},
    }[form]()
    monkeypatch.setenv("CHUNKS_READ", "")
    for _ in range(2):
        va.map_frames(
            lambda b, *, carry: b[:, 0, 0, 0] * (lazy is None), clip, tmp_path / "out", carry=list, **QUIET
        )
        va.map_frames(lambda b: b[:, 0, 0, 0] * (lazy is None), clip, tmp_path / "other", **QUIET)
    assert os.environ["CHUNKS_READ"] == ""


def test_a_mapped_file_counts_by_the_rows_that_it_gives(clip, tmp_path):
    gains = np.memmap(tmp_path / "gains", "u1", "w+", shape=120)

    def run():
        return va.map_frames(lambda b, *, frames: np.array(gains[frames]), clip, tmp_path / "out", **QUIET)

    run()
    gains[100] = 1
    assert not run()["result"].any()
    gains[1] = 1
    with pytest.raises(ValueError, match="differs at frame 1"):
        run()


def test_a_comment_above_an_annotated_class_is_no_change(clip, tmp_path):
    cell = """
        import dataclasses
        @dataclasses.dataclass
        class Settings:
            level: int = 3
        class Plain:
            level: int = 3
            def get(self) -> int: return self.level
        def func(batch):
            class Inner:
                level: int = 1
            return batch[:, 0, 0, 0] > Settings().level + Plain().get() + Inner.level
    """

    def run(comment):
        exec(comment + textwrap.dedent(cell), names := {"__name__": "__main__"})
        return va.map_frames(names["func"], clip, tmp_path / "out", **QUIET)

    xr.testing.assert_identical(run(""), run("# A comment.\n\n"))


def test_in_another_python_values_are_compared_and_code_is_run(clip, tmp_path, monkeypatch):
    def run(spelling, level=1):
        exec(f"LEVEL = {level}\nfunc = lambda b: {spelling} + 0 * LEVEL", names := {"__name__": "__main__"})
        return va.map_frames(names["func"], clip, tmp_path / "out", **QUIET)

    done = run("b[:, 0, 0, 0]")
    monkeypatch.setattr("videoarray._jobs.code_record.PYTHON", "3.99")
    with pytest.raises(ValueError, match=r"saved: LEVEL\."):
        run("b[:, 0, 0, 0]", level=2)
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run("b[:, -1, 0, 0]")
    xr.testing.assert_identical(run("b[:, 0, 0][:, 0]"), done)  # other bytecode
    with pytest.raises(ValueError, match=r"saved: func\."):
        run("b[:, 0][:, 0, 0]")
