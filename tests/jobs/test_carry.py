"""`carry` and `warmup`: the result is that of a plain loop, whatever happens on the way."""

import os
import shutil
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

import clips
import hooks
import numpy as np
import probes
import pytest
from numpy.testing import assert_array_equal
from probes import Chain, chained

import videoarray as va
from videoarray._jobs import carry as carries

QUIET = {"batch_size": 5, "progress": False}
CHECKED = list(range(15))  # the frames that a resume computes again first, if they are saved
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def every_batch_is_saved(monkeypatch):
    hooks.save_every_batch(monkeypatch)


def run(monkeypatch, store, video, fails_at=None, func=probes.follow, carry=Chain, **options):
    """The result, or None if the job failed, and the frames that `func` saw."""
    seen = []
    monkeypatch.setattr(probes, "fails_at", lambda: fails_at)
    monkeypatch.setattr(probes, "note", seen.append)
    call = va.map_videos if isinstance(video, list | dict) else va.map_frames
    try:
        return call(func, video, store, carry=carry, **{"resume": True} | QUIET | options), seen
    except ZeroDivisionError:
        return None, seen


@pytest.fixture(autouse=True)
def probes_count_by_name(monkeypatch):
    """So that the switches in `probes` are no part of a job, as for an installed library."""
    hooks.treat_as_installed(monkeypatch, probes.__file__)


@pytest.mark.parametrize(
    "frames", [None, slice(7, 100, 3), slice(None, None, -1), [5, 90, 5, 4], slice(3, 4)], ids=str
)
def test_the_result_is_that_of_a_loop(clip, frames):
    numbers = np.arange(120)[slice(None) if frames is None else frames]
    selected = va.imread(clip)[slice(None) if frames is None else frames]
    for video, own in ((clip, frames), (selected, None)):
        ds = va.map_frames(probes.follow, video, carry=Chain, frames=own, **QUIET)
        assert_array_equal(ds["frame"], numbers)
        assert_array_equal(ds["result"], chained(numbers))


def test_each_frame_is_decoded_once_and_ahead_of_the_function(clip, monkeypatch, counts):
    threads = set()
    hooks.set_cores(monkeypatch, 2)
    hooks.watch(monkeypatch, "conversion", lambda *_: threads.add(threading.get_ident()))

    def follow(batch, *, carry):
        carry.add(threading.get_ident())
        return [len(carry)] * len(batch)

    threads_of_func = set()
    ds = va.map_frames(follow, clip, carry=lambda: threads_of_func, **QUIET)
    assert (ds["result"] == 1).all() and not threads & threads_of_func
    assert len(counts.conversions) == 120


def test_a_saved_state_is_unpickled_once(clip, tmp_path, monkeypatch):
    rows, real_loads = [], carries.loads

    def counted_loads(state, *arguments):
        rows.append(state.stop)
        return real_loads(state, *arguments)

    run(monkeypatch, tmp_path / "out", clip, fails_at=63)
    monkeypatch.setattr(carries, "loads", counted_loads)
    run(monkeypatch, tmp_path / "out", clip)
    assert rows == [60]


@pytest.mark.parametrize("fails_at", [0, 5, 63, 119])
def test_a_resume_repeats_only_the_batch_that_failed(clip, tmp_path, monkeypatch, fails_at):
    assert run(monkeypatch, tmp_path / "out", clip, fails_at)[0] is None
    assert len(list(tmp_path.glob("out/_unfinished/*/_carry"))) == (fails_at > 0)
    ds, seen = run(monkeypatch, tmp_path / "out", clip)
    saved = fails_at // 5 * 5
    assert seen == CHECKED[:saved] + list(range(saved, 120))
    assert_array_equal(ds["result"], chained(range(120)))
    assert not list(tmp_path.glob("out/**/_carry"))


def test_a_state_that_a_failed_batch_has_changed_is_not_saved(clip, tmp_path, monkeypatch):
    run(monkeypatch, tmp_path / "out", clip, 22)
    monkeypatch.setattr(*hooks.SAVE_SECONDS, 1000)
    run(monkeypatch, tmp_path / "out", clip, 63)
    assert len(va.open_results(tmp_path / "out")["frame"]) == 60
    ds, seen = run(monkeypatch, tmp_path / "out", clip)
    assert seen == CHECKED + list(range(20, 120))
    assert_array_equal(ds["result"], chained(range(120)))


SCRIPT = """
import os, sys, clips, videoarray as va, videoarray._jobs.task as task
task.SAVE_SECONDS = -1
class Total:
    def __init__(self):
        self.value = 0
    def add(self, number):
        if number == int(os.environ["KILL_AT"]):
            os.kill(os.getpid(), 9)
        print(number, flush=True)
        self.value += number {}
        return self.value
def follow(batch, *, carry):
    return [carry.add(number) for number in clips.numbers_of(batch)]
va.map_frames(follow, *sys.argv[1:], carry=Total, batch_size=5, progress=False, resume={})
"""


def test_kills_lose_nothing_and_mended_code_replaces_the_saved(clip, tmp_path):
    def attempt(kill_at, *changes):
        script = SCRIPT.format(*changes or ("", True))
        own = os.environ | {"KILL_AT": str(kill_at)}
        own["PYTHONPATH"] = os.pathsep.join([str(Path(clips.__file__).parent), *sys.path])
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script, clip, tmp_path / "out"]
        return list(map(int, subprocess.run(command, env=own, stdout=subprocess.PIPE).stdout.split()))

    assert attempt(33) == list(range(33))
    assert attempt(71) == CHECKED + list(range(30, 71))
    assert attempt(-1, "* 2", "'force'") == list(range(70, 120))
    expected = np.cumsum(np.arange(120) * np.repeat([1, 2], [70, 50]))
    assert_array_equal(va.open_results(tmp_path / "out")["result"], expected)


def test_only_this_users_state_is_loaded(clip, tmp_path, monkeypatch):
    run(monkeypatch, tmp_path / "out", clip, 63)
    saved = set(tmp_path.glob("out/_unfinished/*-*-*"))
    hooks.reset_process(monkeypatch, tmp_path / "another user")
    monkeypatch.setattr(Chain, "__setstate__", lambda *_: pytest.fail("it was loaded"), raising=False)
    assert len(va.open_results(tmp_path / "out")["frame"]) == 60
    with pytest.warns(RuntimeWarning, match="not signed with this user's key.*replayed"):
        _, seen = run(monkeypatch, tmp_path / "out", clip, 67)
    assert seen == list(range(67))
    assert [path.name[-6:] for path in set(tmp_path.glob("out/_unfinished/*-*-*")) - saved] == ["-60-65"]
    monkeypatch.delattr(Chain, "__setstate__")
    ds, seen = run(monkeypatch, tmp_path / "out", clip)
    assert seen == CHECKED + list(range(65, 120))
    assert_array_equal(ds["result"], chained(range(120)))
    assert os.name != "posix" or (tmp_path / "another user" / "key").stat().st_mode & 0o077 == 0


def test_a_state_counts_only_for_its_own_row(clip, tmp_path, monkeypatch):
    run(monkeypatch, tmp_path / "out", clip, 63)
    (earlier,) = tmp_path.glob("out/_unfinished/*/_carry")
    shutil.copytree(earlier, tmp_path / "state")
    run(monkeypatch, tmp_path / "out", clip, 68)
    (later,) = tmp_path.glob("out/_unfinished/*/_carry")
    shutil.copytree(tmp_path / "state", later, dirs_exist_ok=True)
    with pytest.warns(RuntimeWarning, match="replayed"):
        assert_array_equal(run(monkeypatch, tmp_path / "out", clip)[0]["result"], chained(range(120)))


def test_a_state_that_cannot_be_pickled_or_loaded_is_replayed(clip, tmp_path, monkeypatch):
    def locked():
        (chain := Chain()).lock = threading.Lock()
        return chain

    with pytest.warns(RuntimeWarning, match="cannot be pickled") as said:
        run(monkeypatch, tmp_path / "a", clip, 63, carry=locked)
    assert len(said) == 1
    with pytest.warns(RuntimeWarning) as said:
        ds, seen = run(monkeypatch, tmp_path / "a", clip, carry=locked)
    assert "replayed from its start" in str(said[0].message) and seen == list(range(120))
    assert_array_equal(ds["result"], chained(range(120)))

    run(monkeypatch, tmp_path / "b", clip, 63)
    monkeypatch.setattr(Chain, "__setstate__", lambda *_: [][0], raising=False)
    with pytest.warns(RuntimeWarning, match="cannot be loaded .list index"):
        assert_array_equal(run(monkeypatch, tmp_path / "b", clip)[0]["result"], chained(range(120)))


def test_old_code_in_a_state_is_not_run_after_a_change(clip, tmp_path, monkeypatch):
    def follow(batch, *, carry):
        return [carry["scale"](value) for value in probes.follow(batch, carry=carry["chain"])]

    run(monkeypatch, tmp_path / "a", clip, 63, follow, lambda: {"chain": Chain(), "scale": lambda x: x})
    mended = {"func": follow, "carry": lambda: {"chain": Chain(), "scale": lambda x: -x}}
    with pytest.raises(ValueError, match="has changed since its rows were saved: carry"):
        run(monkeypatch, tmp_path / "a", clip, **mended)
    with pytest.warns(RuntimeWarning, match="as they were before the code changed"):
        ds, _ = run(monkeypatch, tmp_path / "a", clip, resume="force", **mended)
    assert_array_equal(ds["result"], chained(range(120)) * np.repeat([1, -1], 60))


def test_overwriting_saves_as_it_goes(clip, tmp_path, monkeypatch):
    va.map_frames(probes.model, clip, tmp_path / "out", **QUIET)
    run(monkeypatch, tmp_path / "out", clip, 63, resume=False, overwrite=True)
    ds, seen = run(monkeypatch, tmp_path / "out", clip)
    assert seen == CHECKED + list(range(60, 120))
    assert_array_equal(ds["result"], chained(range(120)))


def test_each_video_has_its_own(clip, long_gops, tmp_path, monkeypatch):
    short = clips.write(tmp_path / "short.mp4", 13, first=1000)
    videos = [short, long_gops, clip]
    run(monkeypatch, tmp_path / "out", videos, 333)
    ds, seen = run(monkeypatch, tmp_path / "out", videos)
    assert [number for number in seen if 120 <= number < 1000] == list(range(330, 600))
    expected = [chained(numbers) for numbers in (range(1000, 1013), range(600), range(120))]
    assert_array_equal(ds["result"], np.concatenate(expected))


def test_videos_run_side_by_side(clip, tmp_path, monkeypatch):
    hooks.set_cores(monkeypatch, 2)
    both = threading.Barrier(2, timeout=60)

    def follow(batch, *, carry):
        both.wait()
        return probes.follow(batch, carry=carry)

    ds = va.map_videos(follow, {"a": clip, "b": clip}, carry=Chain, concurrency=2, **QUIET)
    assert_array_equal(ds["result"], np.tile(chained(range(120)), 2))


def recent(batch, *, carry):
    sums = []
    for number in clips.numbers_of(batch):
        probes.visit(number)
        carry.append(number)
        sums.append(sum(carry))
    return sums


@pytest.mark.parametrize("is_many", [False, True])
def test_warmup_rebuilds_the_state_in_tasks_side_by_side(long_gops, tmp_path, monkeypatch, is_many):
    video, expected = [long_gops] if is_many else long_gops, np.convolve(range(600), np.ones(8))[:600]
    options = {"func": recent, "carry": lambda: deque(maxlen=8), "warmup": 7}
    ds, seen = run(monkeypatch, tmp_path / "a", video, **options)
    assert_array_equal(ds["result"], expected)
    assert len(seen) - 600 in (7, 3 * 7)
    run(monkeypatch, tmp_path / "b", video, 333, **options)
    assert not list(tmp_path.glob("b/**/_carry"))
    assert_array_equal(run(monkeypatch, tmp_path / "b", video, **options)[0]["result"], expected)
    with pytest.raises(ValueError, match="another warmup"):
        run(monkeypatch, tmp_path / "b", video, **options | {"warmup": 8})


def test_clips_neighbours_and_padding_go_with_a_carry(clip):
    def follow(batch, *, carry):
        return probes.follow(batch[:, 1] if batch.ndim == 5 else batch[1:], carry=carry)

    ds = va.map_frames(follow, clip, carry=Chain, clip=(2, 2), **QUIET)
    assert_array_equal(ds["result"], chained(range(2, 120, 4)))
    ds = va.map_frames(follow, clip, carry=Chain, overlap=(1, 0), **QUIET)
    assert_array_equal(ds["result"], chained(range(120)))
    ds = va.map_frames(probes.follow, clip, carry=Chain, pad=True, batch_size=50, progress=False)
    assert_array_equal(ds["result"], chained(range(120)))


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warmup": 3}, "warmup needs carry"),
        ({"carry": Chain, "warmup": -1}, "warmup must be"),
        ({"carry": Chain()}, "carry must be a function or a class"),
        ({"carry": Chain, "warmup": 3, "pad": True}, "pad would show"),
        ({"clip": (4, 1), "overlap": (1, 0)}, "exclude each other"),
        ({"carry": Chain, "func": lambda batch: batch}, "func must take it"),
    ],
)
def test_bad_combinations_are_refused_before_any_work(call, options, message, tmp_path):
    options = dict(options)
    with pytest.raises((TypeError, ValueError), match=message):
        call(options.pop("func", probes.follow), tmp_path / "absent.mp4", tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_carry_must_be_changeable_and_is_part_of_the_job(clip, tmp_path):
    with pytest.raises(TypeError, match="an object that func can change"):
        va.map_frames(probes.follow, clip, carry=int, **QUIET)
    va.map_frames(lambda batch, **_: batch[:, 0, 0], clip, tmp_path / "out", **QUIET)
    with pytest.raises(ValueError, match="another use of carry"):
        va.map_frames(probes.follow, clip, tmp_path / "out", carry=Chain, resume="force", **QUIET)
