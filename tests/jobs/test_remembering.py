"""A function that remembers earlier batches outside a carry is refused a resume. One with noise is not."""

import random

import hooks
import numpy as np
import pytest
from store_files import contents

import videoarray as va

QUIET = {"batch_size": 6, "resume": True, "progress": False}
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Each case adds `step`, which gives a frame's row, and may replace `setup`.
CELL = """
import os, random, threading
import numpy as np
class Sum:
    count = 0
    def __init__(self):
        self.total = 0
    def add(self, n):
        self.total += n
        return self.total
setup = None
def func(batch, model=None, *, frames):
    if os.getenv("STOP") and frames[0] >= 90:
        raise ZeroDivisionError
    return np.array([step(n, model) for n in frames.tolist()], float) * float(os.getenv("GAIN", 1))
"""
REMEMBERING = {
    "in setup's object": "setup = Sum\nstep = lambda n, model: model.add(n)",
    "after an empty start": "setup = Sum\nstep = lambda n, model: model.add(n) if n >= 30 else 0",
    "there and on its class": (
        "setup = Sum\ndef step(n, model):\n Sum.count += 1\n return (model.add(n) + Sum.count) * (n > 29)"
    ),
    "with noise besides": "setup = Sum\nstep = lambda n, model: model.add(n) + np.random.rand()",
    "in a global object": "total = Sum()\nstep = lambda n, _: total.add(n) if n >= 30 else 0",
    "in one that cannot be copied": (
        "total = Sum()\ntotal.lock = threading.Lock()\nstep = lambda n, _: total.add(n)"
    ),
}
NOISY = {
    "NumPy's": "step = lambda n, _: n + np.random.rand()",
    "NumPy's, seeded": "np.random.seed(0)\nstep = lambda n, _: n + 9 * np.random.rand()",
    "Python's, seeded": "setup = lambda: random.seed(0)\nstep = lambda n, _: n + 9 * random.random()",
    "a seeded global": "rng = np.random.default_rng(0)\nstep = lambda n, _: n + 9 * rng.random()",
    "setup's, seeded": "setup = lambda: [np.random.default_rng(0)]\nstep = lambda n, m: 9 * m[0].random()",
    "a spawned one": "setup = lambda: np.random.default_rng(0)\nstep = lambda n, m: m.spawn(1)[0].random()",
    "setup's": "setup = random.Random\nstep = lambda n, rng: n + 9 * rng.random()",
    "the system's": "setup = Sum\nstep = lambda n, _: n + os.urandom(1)[0]",
    "the system's, with a count of calls": "def step(n, _):\n Sum.count += 1\n return n + os.urandom(1)[0]",
}


@pytest.fixture(autouse=True)
def own_generators(monkeypatch):
    """The cases seed the shared generators."""
    hooks.save_every_batch(monkeypatch)
    yield
    np.random.seed()
    random.seed()


def run(call, case, source, store, **options):
    """As a new process would."""
    exec(CELL + case, names := {"__name__": "__main__"})
    return call(names["func"], source, store, setup=names["setup"], **QUIET | options)


def stop(monkeypatch, *arguments):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("STOP", "1")
        run(*arguments)


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos])
@pytest.mark.parametrize("name", REMEMBERING)
def test_a_resume_that_would_lose_the_state_is_refused(clip, tmp_path, monkeypatch, call, name):
    arguments = call, REMEMBERING[name], clip, tmp_path / "out"
    stop(monkeypatch, *arguments)
    before = contents(tmp_path / "out")
    with pytest.raises(ValueError, match=r"func's rows depend on .*Keep that state in carry"):
        run(*arguments)
    assert contents(tmp_path / "out") == before
    assert len(run(*arguments, resume="force")["result"]) == 120


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos])
@pytest.mark.parametrize("name", NOISY)
def test_noise_resumes(clip, tmp_path, monkeypatch, call, name):
    arguments = call, NOISY[name], clip, tmp_path / "out"
    stop(monkeypatch, *arguments)
    saved = va.open_results(tmp_path / "out")["result"].values
    for _ in range(2):
        rows = run(*arguments)["result"].values
        assert len(rows) == 120 and np.isin(saved, rows).all()


@pytest.mark.parametrize("name", REMEMBERING)
def test_a_finished_job_needs_no_state(clip, tmp_path, name):
    first, second = (run(va.map_frames, REMEMBERING[name], clip, tmp_path / "out") for _ in range(2))
    assert first.identical(second)


def test_a_finished_job_whose_model_remembers_is_checked_by_its_first_batch(clip, tmp_path, monkeypatch):
    arguments = va.map_frames, REMEMBERING["in setup's object"], clip, tmp_path / "out"
    run(*arguments)
    monkeypatch.setenv("GAIN", "2")
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run(*arguments)


def test_the_latest_identity_is_among_the_rows_that_are_checked(clip, tmp_path, monkeypatch):
    """The first visitor moves, and so fills most batches best. The second comes briefly and stands still."""
    tracker = """
setup = dict
def step(n, identities):
    visitor = "first" if n < 66 else "second" if n == 73 else "third" if n > 100 else None
    if visitor is None:
        return [0, 0]
    return [identities.setdefault(visitor, len(identities) + 1), n if visitor == "first" else 0]
"""
    arguments = va.map_frames, tracker, clip, tmp_path / "out"
    stop(monkeypatch, *arguments)
    whole = run(va.map_frames, tracker, clip, None, resume=False)["result"].values
    assert whole[-1, 0] == 3
    assert np.array_equal(run(*arguments)["result"].values, whole)


def test_a_function_that_remembers_the_last_frames_goes_on_from_them(clip, tmp_path, monkeypatch):
    """Its saved rows do not show that it remembers."""
    changes = """
seen = []
def step(n, _):
    seen.append(n)
    return seen[-1] - seen[-4] if n >= 90 else n * (n < 30)
"""
    arguments = va.map_frames, changes, clip, tmp_path / "out"
    stop(monkeypatch, *arguments)
    assert run(*arguments)["result"].values.tolist() == [*range(30), *[0] * 60, *[3] * 30]
