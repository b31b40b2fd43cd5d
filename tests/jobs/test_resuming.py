"""A resume never returns another job's rows: a job includes its code, and the values that it refers to."""

import os
import shutil
import subprocess
import sys
import textwrap

import clips
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from store_files import contents

import videoarray as va

IMPORTS = """
import dataclasses, functools, logging, pathlib, re, threading
import numpy as np, pandas as pd, xarray as xr
"""
# Each is a notebook's cell that defines `func`, and the name by which a change of its {} is told.
CELLS = {
    "a constant": ("func = lambda b: b[:, 0, 0, 0] > {}", "func"),
    "a global": ("LEVEL = {}\nfunc = lambda b: b[:, 0, 0, 0] > LEVEL", "LEVEL"),
    "a default": ("def func(b, level={}): return b[:, 0, 0, 0] > level", "level"),
    "a closure": ("func = (lambda level: lambda b: b[:, 0, 0, 0] > level)({})", "level"),
    "a partial": ("func = functools.partial(lambda b, k: b[:, 0, 0, 0] > k, k={})", "k"),
    "a helper": ("def over(v): return v > {}\nfunc = lambda b: [over(f[0, 0, 0]) for f in b]", "over"),
    "a cached helper": ("get = functools.cache(lambda: {})\nfunc = lambda b: b[:, 0, 0, 0] > get()", "get"),
    "a decorated one": ("func = np.errstate(all='ignore')(lambda b: b[:, 0, 0, 0] > {})", "func"),
    "a large array": ("W = np.zeros(9999); W[5000] = {}\nfunc = lambda b: b[:, 0, 0, 0] > W.sum()", "W"),
    "containers": ("C = dict(a=[set('xyz'), ({},)])\nfunc = lambda b: b[:, 0, 0, 0] > C['a'][1][0]", "C"),
    "a table": ("T = pd.DataFrame(dict(a=[{}], b=['x']))\nfunc = lambda b: b[:, 0, 0, 0] > T.a[0]", "T"),
    "a Dataset": ("D = xr.Dataset(dict(a=('x', [{}])))\nfunc = lambda b: b[:, 0, 0, 0] > int(D.a[0])", "D"),
    "a path": ("P = pathlib.Path('{}')\nfunc = lambda b: b[:, 0, 0, 0] > int(P.name)", "P"),
    "a pattern": ("R = re.compile('{}')\nfunc = lambda b: b[:, 0, 0, 0] > int(R.pattern)", "R"),
    "an attribute": (
        "@dataclasses.dataclass\nclass Model:\n level: int\n def __call__(self, b):\n"
        "  with self.lock: return b[:, 0, 0, 0] > self.level\nfunc = Model({}); func.lock = threading.Lock()",
        "Model.level",
    ),
    "a method": (
        "class Model:\n def over(self, b): return b[:, 0, 0, 0] > {}\n"
        " def run(self, b): return self.over(b)\nfunc = Model().run",
        "Model.over",
    ),
}


def defined(cell):
    exec(IMPORTS + cell, names := {"__name__": "__main__"})
    return names["func"]


def first(batch):
    return batch[:, 0, 0, 0]


@pytest.fixture
def run(clip, tmp_path):
    def call(func, video=clip, **options):
        options = {"resume": "overwrite" not in options, "progress": False, "frames": slice(6)} | options
        return va.map_frames(func, video, tmp_path / "out", **options)

    return call


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_that_is_run_again_resumes_and_an_edited_one_is_refused(run, tmp_path, counts, name):
    cell, told = CELLS[name]
    done = run(defined(cell.format(20)))
    before = contents(tmp_path / "out")
    xr.testing.assert_identical(run(defined(f"# a comment\n\n{cell.format(20)}")), done)
    counts.packets.clear()
    with pytest.raises(ValueError, match=rf'saved: {told}\. Pass overwrite=True.*resume="force"'):
        run(defined(cell.format(200)))
    assert not counts.packets and contents(tmp_path / "out") == before


def test_layout_and_docstrings_are_no_change(run):
    done = run(defined("def func(b):\n a = b; c = a\n for _ in (): pass\n return np.add(a, c)[:, 0]"))
    cell = 'def func(b):\n "A."\n a = b\n c = a\n for _ in ():\n  pass'
    cell += "\n return np.add(\n a,\n c)[:, 0]"
    exec(cell, names := {"np": np})
    xr.testing.assert_identical(run(names["func"]), done)


def test_a_new_process_resumes_and_sees_the_users_own_modules(clip, tmp_path):
    script = """
        import logging, sys, threading, numpy as np, videoarray as va, settings
        class Kind:
            def __init__(self, name): self.name = name
        KINDS, LOG = {Kind(name) for name in "abcdef"}, logging.getLogger("lab")
        DRAW = np.random.default_rng()
        def func(batch):
            import model
            assert LOG and DRAW and sys.argv[2] not in {"x", "y", "z"}
            return model.apply(batch) + settings.LEVEL + len(KINDS)
        va.map_frames(func, sys.argv[1], "out", frames=[0], resume=True, progress=False)
    """

    def errors(number, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        command = [sys.executable, "-B", "script.py", clip, "again" if number else "first"]
        environment = os.environ | {"PYTHONHASHSEED": str(number)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stderr

    assert not errors(0, script=script, settings="LEVEL = 1", model="apply = lambda b: b[:, 0, 0, 0]")
    assert not errors(1, settings="OTHER = 2\nLEVEL = 1", model="# moved\napply = lambda b: b[:, 0, 0, 0]")
    shown = errors(2, settings="LEVEL = 2", model="apply = lambda b: b[:, 0, 0, 1]")
    assert "saved: the module model, settings.LEVEL." in shown


def test_what_func_itself_changes_is_no_change(run):
    seen, cache, level = [], {}, [1]

    def func(batch):
        seen.append(len(batch))
        return first(batch) + cache.setdefault("model", level[0])

    xr.testing.assert_identical(run(func), run(func))
    seen.clear()
    run(func)
    level[0] = 2
    with pytest.raises(ValueError, match=r"saved: level\."):
        run(func)
    assert seen == [6]  # by the resume's check


def test_setup_and_functions_in_apply_count(run, clip):
    def job(start=1, step=1, **options):
        array = va.apply(defined(f"func = lambda b: b + {step}"), clip)
        return run(lambda b, state: first(b), array, setup=defined(f"func = lambda: {start}"), **options)

    xr.testing.assert_identical(job(), job())
    for change, told in (({"start": 2}, "setup"), ({"step": 2}, "the function in apply")):
        with pytest.raises(ValueError, match=rf"saved: {told}\."):
            job(**change)
    assert job(step=2, resume="force").attrs["forced"] == "the function in apply"


def test_force_keeps_the_saved_rows_and_is_recorded(run, tmp_path):
    def crashing(batch, *, frames):
        return frames * 0 + 1 // (4 not in frames)

    def mended(batch, *, frames):
        return frames * 0 + 2

    with pytest.raises(ZeroDivisionError):
        run(crashing, batch_size=2)
    with pytest.raises(ValueError, match="has changed"):
        run(mended)
    assert run(mended, resume="force")["result"].values.tolist() == [1, 1, 1, 1, 2, 2]
    assert run(mended).attrs["forced"] == va.open_results(tmp_path / "out").attrs["forced"] == "func"
    assert xr.open_zarr(tmp_path / "out").attrs["forced"] == "func"
    with pytest.raises(ValueError, match="has changed"):
        run(crashing)
    assert "forced" not in run(mended, overwrite=True).attrs


def test_a_function_that_never_worked_may_be_mended(run):
    with pytest.raises(AttributeError):
        run(lambda batch: batch.typo)
    assert "forced" not in run(first).attrs


def test_overwrite_deletes_nothing_until_func_has_worked_once(run, tmp_path):
    run(first)
    before = contents(tmp_path / "out")
    for func, options in ((lambda batch: batch.typo, {}), (len, {}), (max, {"setup": lambda: 1 / 0})):
        with pytest.raises((AttributeError, ValueError, ZeroDivisionError)):
            run(func, overwrite=True, **options)
    assert contents(tmp_path / "out") == before
    with pytest.raises(ZeroDivisionError):
        run(lambda batch, *, frames: frames + 1 // (4 not in frames), overwrite=True, batch_size=2)
    assert va.open_results(tmp_path / "out")["result"].values.tolist() == [1, 2, 3, 4]


def columns(middle):
    return np.r_[[0] * 10, [middle] * 2980, [0] * 10]


ARRAYS = {
    "a large index": lambda x, clip, n: x[:, :, columns(n)],
    "a number": lambda x, clip, n: x + n,
    "a background": lambda x, clip, n: x - x[: n + 1].max(axis=0),
    "a row a frame": lambda x, clip, n: x * np.r_[1, n, [1] * 118][:, None, None, None],
    "a second video's options": lambda x, clip, n: x - va.imread(clip, format=("rgb24", "bgr24")[n]),
    "a shift": lambda x, clip, n: x[9:99] - x[n : 90 + n],
    "its own times": lambda x, clip, n: xr.DataArray(x, {"time": np.arange(120.0) + n}, ("time", *"yxc")),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_every_operand_counts_by_value(run, clip, name):
    done = run(first, ARRAYS[name](va.imread(clip), clip, 0))
    xr.testing.assert_identical(run(first, ARRAYS[name](va.imread(clip, chunks=7), clip, 0)), done)
    with pytest.raises(ValueError, match=r"same operations and operands|another set of options"):
        run(first, ARRAYS[name](va.imread(clip), clip, 1), resume="force")


def test_a_lazy_operand_counts_by_value(run, clip, tmp_path):
    x = va.imread(clip)
    masks = zarr.create_array(tmp_path / "masks", shape=x.shape, dtype="u1", fill_value=1)
    for chunks in (5, 50):
        run(first, x * da.from_zarr(masks, chunks=chunks))
    masks[3] = 0
    with pytest.raises(ValueError, match="same operations and operands"):
        run(first, x * da.from_zarr(masks))


def test_a_video_that_func_refers_to_counts_without_being_decoded(run, clip, counts):
    def job(**options):
        video, x = va.VideoArray(clip, **options), va.imread(clip)
        return run(lambda batch, *, frames: video.times[frames] + video.shape[1] + len(x))

    job(), job()
    assert len(counts.packets) < 2 * 12  # the job's own six frames, done and checked
    with pytest.raises(ValueError, match=r"saved: video\."):
        job(height=8)


def test_the_path_counts_if_func_is_told_it(run, clip, tmp_path):
    def told(batch, *, source):
        return source

    run(told)
    with pytest.raises(ValueError, match="another path"):
        run(told, shutil.copy(clip, tmp_path / "copy.mp4"))


def test_an_absent_chunk_is_refused_after_the_user_has_added_a_variable(run, tmp_path):
    run(first)
    xr.Dataset({"note": ("time", np.arange(6))}).to_zarr(tmp_path / "out", mode="a")
    assert_array_equal(run(first)["note"], range(6))
    (tmp_path / "out" / "result" / "c.0").unlink()
    for read in (lambda: run(first), lambda: va.open_results(tmp_path / "out")):
        with pytest.raises(va.VideoError, match="'result' is absent"):
            read()


@pytest.fixture
def damaged(clip, tmp_path):
    path = shutil.copy(clip, tmp_path / "damaged.mp4")
    return clips.overwrite(path, *clips.packet_spans(path)[49])


@pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
def test_errors_raise_holds_for_saved_rows(run, damaged):
    run(first, damaged, frames=None)
    with pytest.raises(va.DecodeError, match="rows are saved"):
        run(first, va.VideoArray(damaged, errors="raise"), frames=None)


@pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
def test_status_is_the_worst_of_all_the_frames_of_a_row(clip, damaged):
    def status(video, **options):
        return va.map_frames(first, video, progress=False, **options)["status"].values

    alone = status(damaged)
    assert alone.any()
    assert_array_equal(
        status(damaged, overlap=(1, 2)), [alone[max(0, n - 1) : n + 3].max() for n in range(120)]
    )
    assert_array_equal(status(va.imread(clip) - va.imread(damaged)), alone)
