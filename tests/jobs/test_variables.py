"""A tracker's identities outlast an interruption, wherever it keeps its counter."""

import contextlib
import os
import subprocess
import sys
import textwrap

import hooks
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import videoarray as va

QUIET = {"batch_size": 5, "resume": True, "progress": False}
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Each defines `new_id`, which counts from 1.
COUNTERS = {
    "a class": "class Track:\n n = 0\ndef new_id():\n Track.n += 1\n return Track.n",
    "a class method": (
        "class T:\n n = 0\n @classmethod\n def new(cls):\n  cls.n += 1\n  return cls.n\nnew_id = T.new"
    ),
    "a global": "n = 0\ndef new_id():\n global n\n n += 1\n return n",
    "a closure": "def make(n):\n def f():\n  nonlocal n\n  n += 1\n  return n\n return f\nnew_id = make(0)",
    "itertools": "import itertools\nids = itertools.count(1)\nnew_id = lambda: next(ids)",
    "a list": "ids = []\nnew_id = lambda: ids.append(0) or len(ids)",
    "an object": (
        "class Ids:\n n = 0\n def new(s):\n  s.n += 1\n  return s.n\nids = Ids()\nnew_id = lambda: ids.new()"
    ),
    "an array": "import numpy as np\nn = np.zeros((), int)\nnew_id = lambda: int(np.add(n, 1, out=n))",
    "an object with a state_dict": (
        "class Ids:\n n = 0\n state_dict = dict\nids = Ids()\ndef new_id():\n ids.n += 1\n return ids.n"
    ),
    "a default": "def new_id(ids=[]):\n ids.append(0)\n return len(ids)",
    "a function's attribute": "def new_id():\n new_id.n = getattr(new_id, 'n', 0) + 1\n return new_id.n",
}
TRACKER = """
import os
def func(batch, *, carry, frames, source):
    ids = []
    for frame in frames.tolist():
        if f"{os.path.basename(source[0])} {frame}" == os.getenv("STOP_AT"):
            raise ZeroDivisionError
        carry["id"] = new_id() if frame % 20 == 0 else carry["id"]
        ids.append(carry["id"])
    return ids
"""
IDS = 1 + np.arange(120) // 20


@pytest.fixture(autouse=True)
def every_batch_is_saved(monkeypatch):
    hooks.save_every_batch(monkeypatch)


def defined(cell):
    """`func` as a new process would have it."""
    exec(cell + TRACKER, names := {"__name__": "__main__"})
    return names["func"]


def stop(monkeypatch, at, call, *arguments, **options):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("STOP_AT", at)
        call(*arguments, **{"carry": dict} | QUIET | options)


@pytest.mark.parametrize("name", COUNTERS)
@pytest.mark.parametrize("is_new_process", [True, False])
def test_the_counter_goes_on_where_it_was(clip, tmp_path, monkeypatch, name, is_new_process):
    func = defined(COUNTERS[name])
    for frame in (43, 83):  # in a batch that has taken a number
        stop(monkeypatch, f"clip.mp4 {frame}", va.map_frames, func, clip, tmp_path / "out")
        func = defined(COUNTERS[name]) if is_new_process else func
    for _ in range(2):
        assert_array_equal(va.map_frames(func, clip, tmp_path / "out", carry=dict, **QUIET)["result"], IDS)


@pytest.mark.parametrize("name", ["a class", "an object"])
def test_a_replay_in_the_same_process_begins_with_the_first_counter(clip, tmp_path, monkeypatch, name):
    monkeypatch.setattr(*hooks.SAVE_SECONDS, 1000)  # so the only piece ends in the batch that failed
    func = defined(COUNTERS[name])
    stop(monkeypatch, "clip.mp4 43", va.map_frames, func, clip, tmp_path / "out")
    with pytest.warns(RuntimeWarning, match="replayed"):
        assert_array_equal(va.map_frames(func, clip, tmp_path / "out", carry=dict, **QUIET)["result"], IDS)


@pytest.mark.parametrize(
    "cell",
    [
        "ids = (n for n in range(1, 99))\nnew_id = lambda: next(ids)",
        "import functools, itertools\nids = functools.cache(lambda: itertools.count(1))\n"
        "new_id = lambda: next(ids())",
    ],
)
def test_a_counter_that_cannot_be_saved_is_replayed(clip, tmp_path, monkeypatch, cell):
    with pytest.warns(RuntimeWarning, match=r"__main__\.ids may be part of its state"):
        stop(monkeypatch, "clip.mp4 63", va.map_frames, defined(cell), clip, tmp_path / "out")
    with pytest.warns(RuntimeWarning) as said:
        result = va.map_frames(defined(cell), clip, tmp_path / "out", carry=dict, **QUIET)
    assert "replayed from its start" in str(said[0].message)
    assert_array_equal(result["result"], IDS)


def test_a_replay_is_refused_if_this_process_has_used_up_such_a_counter(clip, tmp_path, monkeypatch):
    func = defined("ids = (n for n in range(1, 99))\nnew_id = lambda: next(ids)")
    with pytest.warns(RuntimeWarning):
        stop(monkeypatch, "clip.mp4 63", va.map_frames, func, clip, tmp_path / "out")
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="no longer gives the saved rows"):
        va.map_frames(func, clip, tmp_path / "out", carry=dict, **QUIET)


@pytest.mark.parametrize("at", ["b.mp4 0", "b.mp4 43", "c.mp4 2"])
@pytest.mark.parametrize("saves_often", [True, False])
def test_it_goes_on_from_video_to_video_as_in_a_loop(clip, tmp_path, monkeypatch, at, saves_often):
    monkeypatch.setattr(*hooks.SAVE_SECONDS, -1 if saves_often else 1000)
    sources = {f"{name}.mp4": clip for name in "abc"}
    stop(monkeypatch, at, va.map_videos, defined(COUNTERS["a class"]), sources, tmp_path / "out")
    is_replayed = at == "b.mp4 43" and not saves_often
    with pytest.warns(RuntimeWarning, match="replayed") if is_replayed else contextlib.nullcontext():
        result = va.map_videos(defined(COUNTERS["a class"]), sources, tmp_path / "out", carry=dict, **QUIET)
    assert_array_equal(result["result"], 1 + np.arange(360) // 20)


@pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
def test_it_goes_on_past_a_video_that_cannot_be_read(clip, tmp_path, monkeypatch):
    sources = {"a.mp4": clip, "gone": tmp_path / "gone.mp4", "b.mp4": clip, "c.mp4": clip}
    stop(monkeypatch, "b.mp4 0", va.map_videos, defined(COUNTERS["a class"]), sources, tmp_path / "out")
    result = va.map_videos(defined(COUNTERS["a class"]), sources, tmp_path / "out", carry=dict, **QUIET)
    assert_array_equal(result["result"], 1 + np.arange(360) // 20)


def test_a_state_is_not_saved_if_ctrl_c_came_between_a_batch_and_its_rows(clip, tmp_path, monkeypatch):
    def hold(saver, parts, arrays):
        if 60 in arrays["frame"]:
            raise KeyboardInterrupt
        real(saver, parts, arrays)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*hooks.SAVE_SECONDS, 1000)
        real = hooks.task._Saver._hold
        patch.setattr(hooks.task._Saver, "_hold", hold)
        va.map_frames(defined(COUNTERS["a class"]), clip, tmp_path / "out", carry=dict, **QUIET)
    with pytest.warns(RuntimeWarning, match="replayed"):
        result = va.map_frames(defined(COUNTERS["a class"]), clip, tmp_path / "out", carry=dict, **QUIET)
    assert_array_equal(result["result"], IDS)


def test_an_overwrite_counts_its_first_batch_once(clip, tmp_path):
    for options in ({}, {"resume": False, "overwrite": True}):
        func = defined(COUNTERS["a class"])
        assert_array_equal(
            va.map_frames(func, clip, tmp_path / "out", carry=dict, **QUIET | options)["result"], IDS
        )


def test_a_counter_on_a_class_of_the_model(clip, tmp_path, monkeypatch):
    def follow(batch, model, *, carry, frames):
        if str(frames[0]) == os.getenv("STOP_AT"):
            raise ZeroDivisionError
        return [model.new() if frame % 20 == 0 else model.n for frame in frames]

    def new_class():
        exec(COUNTERS["a class method"], names := {"__name__": "__main__"})
        return names["T"]

    stop(monkeypatch, "65", va.map_frames, follow, clip, tmp_path / "out", setup=new_class())
    result = va.map_frames(follow, clip, tmp_path / "out", setup=new_class(), carry=dict, **QUIET)
    assert_array_equal(result["result"], IDS)


@pytest.mark.parametrize("line", ["from counting import new_id", "import counting; new_id = counting.new_id"])
def test_a_counter_in_a_module_that_func_imports(clip, tmp_path, monkeypatch, line):
    (tmp_path / "counting.py").write_text(COUNTERS["a class"])
    monkeypatch.syspath_prepend(tmp_path)
    cell = f"def new_id():\n {line}\n return new_id()"
    stop(monkeypatch, "clip.mp4 63", va.map_frames, defined(cell), clip, tmp_path / "out")
    del sys.modules["counting"]
    result = va.map_frames(defined(cell), clip, tmp_path / "out", carry=dict, **QUIET)
    del sys.modules["counting"]
    assert_array_equal(result["result"], IDS)


def test_without_a_carry_a_resume_that_would_lose_the_counter_is_refused(clip, tmp_path, monkeypatch):
    def run():
        cell = "\ndef func(batch): return [1 // (str(new_id()) != os.getenv('STOP_AT')) * n for _ in batch]"
        exec(COUNTERS["a global"] + cell, names := {"__name__": "__main__", "os": os})
        return va.map_frames(names["func"], clip, tmp_path / "out", **QUIET)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("STOP_AT", "63")
        run()
    with pytest.raises(ValueError, match=r"rows depend on __main__\.n.*Keep that state in carry"):
        run()


def test_a_counter_does_not_hide_a_changed_model(clip, tmp_path, monkeypatch):
    cell = COUNTERS["a class"] + TRACKER.replace("def func", "def follow") + "\n"
    cell += "def func(batch, *, carry, frames, source):\n"
    cell += " ids = follow(batch, carry=carry, frames=frames, source=source)\n"
    cell += " return {'id': ids, 'x': frames * int(os.getenv('GAIN'))}"

    def run(gain):
        monkeypatch.setenv("GAIN", gain)
        exec(cell, names := {"__name__": "__main__"})
        return va.map_frames(names["func"], clip, tmp_path / "out", carry=dict, **QUIET)

    assert run("1").identical(run("1"))
    with pytest.raises(ValueError, match="'x' differs at frame 1,"):
        run("2")


LIBRARY = {
    "__init__.py": "from trackers.tracker import Tracker",
    "base.py": """
        class Base:
            count, LOST, tally = 0, 2, {}
            @staticmethod
            def next_id():
                Base.count += 1
                Base.tally["all"] = Base.tally.get("all", 0) + 1
                return min(Base.count, Base.tally["all"])
    """,
    "tracker.py": """
        from trackers.base import Base
        class Tracker:
            def update(self, frame):
                self.id = Base.next_id() if frame % 20 == 0 else self.id
                return self.id
    """,
}
SCRIPT = """
import os, sys, trackers, videoarray as va, videoarray._jobs.task as task
task.SAVE_SECONDS = -1
def follow(batch, *, carry, frames):
    if int(os.environ["KILL_AT"]) in frames:
        os._exit(9)
    print(frames[0], flush=True)
    return [carry.update(frame) for frame in frames]
va.map_frames(follow, sys.argv[1], "out", carry=trackers.Tracker, batch_size=5, progress=False, resume=True)
"""


@pytest.mark.parametrize("folder", ["site-packages", "clone"])
def test_a_librarys_counter_outlasts_a_kill(clip, tmp_path, folder):
    (package := tmp_path / folder / "trackers").mkdir(parents=True)
    (tmp_path / folder / "LICENSE").touch()
    for name, text in LIBRARY.items():
        (package / name).write_text(textwrap.dedent(text))

    def attempt(kill_at):
        environment = os.environ | {"KILL_AT": str(kill_at), "PYTHONPATH": str(package.parent)}
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", SCRIPT, clip]
        done = subprocess.run(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE)
        return list(map(int, done.stdout.split()))

    assert attempt(63) == list(range(0, 60, 5))
    assert attempt(-1) == [0, 5, 10, *range(60, 120, 5)]
    assert_array_equal(va.open_results(tmp_path / "out")["result"], IDS)
