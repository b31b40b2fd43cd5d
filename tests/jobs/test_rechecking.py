"""A resume computes a few saved batches again, and is refused if the function no longer gives them."""

import collections
import errno
import itertools
import os
import pickle
import shutil
import sys
import types
import uuid

import clips
import hooks
import numpy as np
import probes
import pyarrow
import pytest
import scipy.ndimage
import scipy.signal
import xarray as xr
from numpy.testing import assert_array_equal
from servers import serve
from store_files import contents

import videoarray as va

QUIET = {"batch_size": 6, "resume": True, "progress": False}
CHANGED = "no longer gives the saved rows"


def numbers(batch):
    return np.array(clips.numbers_of(batch))


@pytest.fixture
def weights(tmp_path):
    """A file that functions read, and that no hash sees into."""
    np.save(path := str(tmp_path / "weights.npy"), 1.0)
    return path


@pytest.fixture(params=["finished", "stopped"])
def start(request, monkeypatch):
    """Runs a job to its end, or until it has saved a part."""

    def run(call, *arguments, **options):
        if request.param == "finished":
            return call(*arguments, **QUIET | options)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
            hooks.fail_after_pieces(patch, 1, OSError("stopped"))
            hooks.save_every_batch(patch)
            call(*arguments, **QUIET | options)

    return run


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos])
@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": (1, 1)}, {"pad": True}, {"carry": list}, {"carry": list, "warmup": 2}],
    ids=str,
)
def test_weights_on_disk_are_part_of_the_job(clip, tmp_path, weights, start, call, options):
    def detect(batch, model, **_):
        return {"number": numbers(batch), "score": model * numbers(batch)}

    arguments, options = (detect, clip, tmp_path / "out"), options | {"setup": lambda: np.load(weights)}
    start(call, *arguments, **options)
    before = contents(tmp_path / "out")
    np.save(weights, 1.05)
    of_video = r" of .*clip\.mp4" if call is va.map_videos else ""
    with pytest.raises(
        ValueError, match=rf"detect {CHANGED}\. Its output 'score' differs at frame \d+{of_video},"
    ):
        call(*arguments, **QUIET, **options)
    assert contents(tmp_path / "out") == before
    np.save(weights, 1.0)
    assert_array_equal(call(*arguments, **QUIET, **options)["score"], range(120))


class Slotted:
    __slots__ = ("__level",)

    def __init__(self, level):
        self.__level = level

    def __call__(self, values):
        return values + self.__level


def static(level):
    return type("Static", (), {"__call__": staticmethod(lambda values: values + level)})()


def with_attrs(level):
    labelled = xr.DataArray([0], attrs={"level": level})
    return lambda values: values + labelled.attrs["level"]


def with_factory(level):
    table = collections.defaultdict(lambda: level)
    return lambda values: values + table.default_factory()


def with_arrow(level):
    table = pyarrow.table({"level": [level]})
    return lambda values: values + table["level"][0].as_py()


def with_convolve(level):
    convolve = (scipy.ndimage.convolve, scipy.signal.convolve)[level]
    return lambda values: convolve(values, [1, 2, 3])[: len(values)]


def with_frompyfunc(level):
    add = np.frompyfunc(lambda value: value + level, 1, 1)
    return lambda values: add(values).astype(int)


@pytest.mark.parametrize(
    "make", [Slotted, static, with_attrs, with_factory, with_arrow, with_convolve, with_frompyfunc]
)
def test_changes_that_no_hash_sees(clip, tmp_path, make):
    def run(level):
        change = make(level)
        return va.map_frames(lambda batch: change(numbers(batch)), clip, tmp_path / "out", **QUIET)

    xr.testing.assert_identical(run(0), run(0))
    with pytest.raises(ValueError, match="cannot resume"):
        run(1)


def centred(batch):
    return numbers(batch) - numbers(batch).mean()


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos])
@pytest.mark.parametrize("where", ["job", "apply"])
def test_the_batch_size_counts_only_if_the_rows_depend_on_it(long_gops, tmp_path, call, where):
    def run(func, size):
        store = tmp_path / func.__name__
        if where == "job":
            return call(func, long_gops, store, **QUIET | {"batch_size": size})
        return call(np.copy, va.apply(func, long_gops, batch_size=size), store, **QUIET)

    xr.testing.assert_identical(run(centred, 7), run(centred, 7))
    with pytest.raises(ValueError, match=f"{CHANGED}.*such as batch_size"):
        run(centred, 14)
    xr.testing.assert_identical(run(numbers, 7), run(numbers, 14))


def model(batch, error):
    """Outputs as a network's, each value of which is off by up to `error`, as it would be on another GPU."""
    draw = np.random.default_rng(0).standard_normal
    logits = np.tanh(batch[:, -4:].reshape(len(batch), -1) / 255 - 0.5) @ draw((768, 100))
    logits = logits + error * abs(logits).max() * np.sin(1e6 * logits)
    return {
        "logits": logits.astype("f4"),
        "label": logits.argmax(axis=1),
        "mask": logits > 0,
        "found": [{"score": row[row > 9].tolist()} for row in logits],
    }


@pytest.mark.parametrize(("dtype", "error"), [("f8", 1e-6), ("f4", 5e-4), ("f2", 5e-4)])
def test_rounding_is_no_change(long_gops, tmp_path, weights, dtype, error):
    def func(batch):
        outputs = model(batch, np.load(weights))
        return outputs | {"logits": outputs["logits"].astype(dtype)}

    def run(error):
        np.save(weights, error)
        return va.map_frames(func, long_gops, tmp_path / "out", **QUIET | {"batch_size": 32})

    xr.testing.assert_identical(run(0), run(error))
    with pytest.raises(ValueError, match=CHANGED):
        run(0.05)


@pytest.mark.parametrize(
    "output",
    [
        lambda found, level: found + 5000 + level,
        lambda found, level: np.c_[found * 1000.0, found * 0 + 0.5 + level / 20],
        lambda found, level: found.astype(("f4", "f8")[level]),
        lambda found, level: [f"{level}"] * len(found),
        lambda found, level: [bytes(level)] * len(found),
        lambda found, level: np.where(found % 2 | level, np.nan, 1),
        lambda found, level: [np.ones(level)] * len(found),
        lambda found, level: [[{"x": 1}] * (1 - level)] * len(found),
        lambda found, level: {"ab"[level]: found},
        lambda found, level: {"score": found * (1.5 + level), "id": [uuid.uuid4().hex for _ in found]},
        lambda found, level: found[:, None] + np.r_[level * 99.5, np.ones(999)],
        lambda found, level: np.eye(1000)[found + level] + 1e-9,  # a softmax that is sure of itself
        lambda found, level: np.c_[found * 1e6, np.full((len(found), 20), 0.5 + level)],
    ],
)
def test_small_changes_of_every_kind_of_output_are_seen(clip, tmp_path, weights, output):
    def run(level):
        np.save(weights, level)
        return va.map_frames(
            lambda b: output(numbers(b), int(np.load(weights))), clip, tmp_path / "out", **QUIET
        )

    xr.testing.assert_identical(run(0), run(0))
    with pytest.raises(ValueError, match=CHANGED):
        run(1)


@pytest.mark.filterwarnings("error")
def test_a_function_with_noise_is_judged_by_its_code(clip, tmp_path, start):
    def noisy(batch):
        return numbers(batch) + np.random.default_rng().random(len(batch))

    start(va.map_frames, noisy, clip, tmp_path / "out")
    assert_array_equal(
        va.map_frames(noisy, clip, tmp_path / "out", **QUIET)["result"].astype(int), range(120)
    )


def test_detections_may_change_places(clip, tmp_path, weights):
    def run(step):
        np.save(weights, step)
        return va.map_frames(
            lambda batch: [{"x": [n, 500.5][:: np.load(weights)]} for n in numbers(batch)],
            clip,
            tmp_path / "out",
            **QUIET,
        )

    xr.testing.assert_identical(run(1), run(-1))


def test_noise_is_looked_for_in_several_runs_of_a_few_rows(clip, tmp_path):
    def rarely_one(batch):
        calls.append(None)
        return [int(next(draws) in (0, 6))]

    calls, draws = [], itertools.count()
    first = va.map_frames(rarely_one, clip, tmp_path / "out", frames=[0], **QUIET)
    xr.testing.assert_identical(va.map_frames(rarely_one, clip, tmp_path / "out", frames=[0], **QUIET), first)
    assert len(calls) == 7


@pytest.mark.parametrize("kind", ["number", "text", "list"])
def test_the_batches_are_those_that_have_something_in_them(long_gops, tmp_path, weights, kind):
    def detect(batch):
        seen.append(numbers(batch)[0])
        found = (numbers(batch) == 345) * np.load(weights)
        if kind == "text":
            return ["fly" * int(level) for level in found]
        return found if kind == "number" else [np.full(int(level > 0), level) for level in found]

    seen = []
    va.map_frames(detect, long_gops, tmp_path / "out", **QUIET)
    seen.clear()
    va.map_frames(detect, long_gops, tmp_path / "out", **QUIET)
    assert seen == [0, 344, 400]  # the others begin at keyframes
    np.save(weights, 2.0)
    with pytest.raises(ValueError, match="'result' differs at frame 345"):
        va.map_frames(detect, long_gops, tmp_path / "out", **QUIET)


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos])
@pytest.mark.parametrize("nothing", [[], 0, -1, np.nan], ids=str)
@pytest.mark.parametrize("counts_frames", [False, True])
def test_a_trackers_batches_are_the_first_that_have_something_in_them(
    long_gops, tmp_path, monkeypatch, weights, call, nothing, counts_frames
):
    def track(batch, gain, *, carry):
        seen.append(numbers(batch)[0])
        if os.getenv("STOP") and numbers(batch)[0] >= 300:
            raise ZeroDivisionError
        rows = []
        for number in numbers(batch):
            carry.append(gain * (len(carry) if counts_frames else number))
            rows.append(nothing if number < 200 else [carry[-1]] if nothing == [] else carry[-1])
        found = [np.array(row, float) for row in rows] if nothing == [] else np.array(rows, float)
        return {"brightness": batch.mean(axis=(1, 2, 3)), "found": found}

    def run():
        seen.clear()
        return call(track, long_gops, tmp_path / "out", setup=lambda: np.load(weights), carry=list, **QUIET)

    seen = []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("STOP", "1")
        hooks.save_every_batch(patch)
        run()
    for rest in (range(300, 600, 6), []):  # first while it is unfinished
        np.save(weights, 2.0)
        with pytest.raises(ValueError, match="'found' differs at frame 200"):
            run()
        np.save(weights, 1.0)
        assert_array_equal(run()["found"][-400:], range(200, 600))
        assert counts_frames or seen == [192, 198, 204, *rest]


@pytest.mark.parametrize(
    "output",
    [
        lambda frames, found: [f"[{x}]" if x else "[]" for x in found],
        lambda frames, found: np.c_[frames + 1.0, found],
        lambda frames, found: [
            np.array([x or 1.0] * bool(x or n == 3)) for n, x in zip(frames, found, strict=True)
        ],
    ],
    ids=["a word for nothing", "beside a full column", "after a stray detection"],
)
def test_a_tracker_is_checked_where_it_finds_something(clip, tmp_path, weights, output):
    def track(batch, *, carry, frames):
        return output(frames, (frames >= 60) * np.load(weights))

    first, second = (va.map_frames(track, clip, tmp_path / "out", carry=list, **QUIET) for _ in range(2))
    xr.testing.assert_identical(first, second)
    np.save(weights, 2.0)
    with pytest.raises(ValueError, match="differs at frame 60"):
        va.map_frames(track, clip, tmp_path / "out", carry=list, **QUIET)


def test_a_tracker_that_fails_without_its_first_frame_is_replayed_to_be_checked(clip, tmp_path, weights):
    def track(batch, *, carry, frames):
        assert frames[0] == len(carry)
        carry.extend(frames)
        return (frames >= 60) * np.load(weights)

    first, second = (va.map_frames(track, clip, tmp_path / "out", carry=list, **QUIET) for _ in range(2))
    xr.testing.assert_identical(first, second)
    np.save(weights, 2.0)
    with pytest.raises(ValueError, match="differs at frame 60"):
        va.map_frames(track, clip, tmp_path / "out", carry=list, **QUIET)


@pytest.mark.parametrize("frames", [slice(None, None, -1), [9, 3, 3, 50], slice(5, None, 7)], ids=str)
def test_rows_are_found_in_any_order(clip, tmp_path, weights, frames):
    def run():
        def func(batch):
            return {
                "a": numbers(batch),
                "b": [np.full(n % 3 + 1, n * np.load(weights)) for n in numbers(batch)],
            }

        return va.map_frames(func, clip, tmp_path / "out", frames=frames, **QUIET)

    xr.testing.assert_identical(run(), run())
    np.save(weights, 2.0)
    with pytest.raises(ValueError, match="'b' differs"):
        run()


@pytest.mark.parametrize("is_remote", [False, True])
def test_videos_that_still_exist_are_checked_even_if_the_call_does_not_name_them(
    tmp_path, weights, is_remote
):
    def detect(batch):
        return [np.full(int(300 <= n < 400), np.load(weights)) for n in numbers(batch)]

    paths = [
        clips.write(tmp_path / f"{at}.mp4", 4, first=first)
        for at, first in enumerate([0, 0, 0, 0, 300, 310, 0])
    ]
    with serve(tmp_path) as server:
        sources = [server.url(path.name) for path in paths] if is_remote else paths
        va.map_videos(detect, sources[:6], tmp_path / "out", **QUIET)
        paths[4].unlink(), np.save(weights, 2.0)
        with pytest.raises(ValueError, match=r"frame 0 of .*5\.mp4"):
            va.map_videos(detect, sources[6:], tmp_path / "out", **QUIET)
        if is_remote:  # a store cannot make a call fetch from a place that the call does not name
            server.reset()
            va.map_videos(detect, paths[6:], tmp_path / "out", **QUIET)
            assert not server.requests


def test_videos_that_shared_a_batch_resume(tmp_path):
    paths = [clips.write(tmp_path / f"{at}.mp4", 1 + at % 2 * 3, first=100 * at) for at in range(6)]
    for sources, store in ((paths, tmp_path / "a"), (paths[::2], tmp_path / "b")):
        first, second = (va.map_videos(centred, sources, store, **QUIET) for _ in range(2))
        xr.testing.assert_identical(first, second)


def test_rows_that_were_saved_after_a_force_are_checked_again(clip, tmp_path, weights):
    def crashing(batch):
        return numbers(batch) / (1 // (60 not in numbers(batch)))

    def mended(batch):
        return -numbers(batch) * np.load(weights)

    with pytest.raises(ZeroDivisionError):
        va.map_frames(crashing, clip, tmp_path / "out", concurrency=1, **QUIET)
    for resume in ("force", True):
        result = va.map_frames(mended, clip, tmp_path / "out", **QUIET | {"resume": resume})
        assert_array_equal(result["result"], [*range(60), *range(-60, -120, -1)])
    np.save(weights, 2.0)
    with pytest.raises(ValueError, match="differs at frame 60"):
        va.map_frames(mended, clip, tmp_path / "out", **QUIET)
    xr.testing.assert_identical(
        va.map_frames(mended, clip, tmp_path / "out", **QUIET | {"resume": "force"}), result
    )


def test_the_model_is_set_up_once_for_the_check_and_the_rest(clip, tmp_path, start):
    model = probes.Traced(tmp_path / "trace")
    start(va.map_frames, model, clip, tmp_path / "out", setup=model.setup)
    va.map_frames(model, clip, tmp_path / "out", setup=model.setup, **QUIET)
    assert len(model.set_up_in()) == 2


@pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
def test_damaged_frames_are_not_compared(clip, tmp_path):
    def func(batch, *, frames):
        seen.extend(frames)
        return batch[:, -1]

    path, seen = shutil.copy(clip, tmp_path / "damaged.mp4"), []
    clips.overwrite(path, *clips.packet_spans(path)[49])
    status = va.map_frames(func, path, tmp_path / "out", frames=slice(42, 60), **QUIET)["status"]
    seen.clear()
    va.map_frames(func, path, tmp_path / "out", frames=slice(42, 60), **QUIET)
    assert status[6:].any() and seen[:6] == list(range(42, 48)) and not status[np.array(seen) - 42].any()


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos])
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_full_disk_names_the_store_and_the_job_goes_on_later(
    clip, tmp_path, monkeypatch, call, concurrency
):
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"saving .*out\. .*resume=True") as caught,
    ):
        hooks.save_every_batch(patch)
        hooks.fail_after_pieces(patch, 3, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        call(numbers, clip, tmp_path / "out", concurrency=concurrency, **QUIET)
    assert caught.value.errno == errno.ENOSPC and len(va.open_results(tmp_path / "out")["frame"]) == 18
    assert_array_equal(call(numbers, clip, tmp_path / "out", **QUIET)["result"], range(120))


class Scaler:
    def __call__(self, batch, scale):
        return batch[:, 0, 0, 0] * scale if len(batch) else pyarrow.array([])


def test_a_library_that_only_the_models_methods_name_is_no_sign_of_a_network(
    clip, tmp_path, weights, monkeypatch
):
    monkeypatch.setitem(sys.modules, "tensorrt", types.ModuleType("tensorrt"))
    pickled = pickle.dumps(Scaler())

    def run(scale):
        np.save(weights, scale)
        return va.map_frames(
            lambda batch, model: model[0](batch.astype("f4") + 1, model[1]),
            clip,
            tmp_path / "a.zarr",
            setup=lambda: (pickle.loads(pickled), float(np.load(weights))),
            resume=True,
            progress=False,
        )

    run(1.0)
    with pytest.raises(ValueError, match="cannot resume"):
        run(1.01)
