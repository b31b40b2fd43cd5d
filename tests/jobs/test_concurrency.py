"""One model is called by one thread at a time, in order, while the other cores decode ahead."""

import functools
import shutil
import threading
import time

import clips
import dask
import hooks
import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_array_equal
from probes import Net, wait_for

import videoarray as va

QUIET = {"batch_size": 5, "progress": False}
IMPORTS = """
import collections, dataclasses, functools, io, itertools, logging, math, os, pathlib, random, re, threading
import dask.array as da, numpy as np, pandas as pd, PIL.Image, scipy.ndimage, skimage.filters, trackpy, zarr
"""
# Each defines `work`, which `func` calls on its batch.
STATELESS = {
    "NumPy": "work = lambda b: np.add(np.r_[b.mean(), np.ma.sum(b)], math.pi)",
    "arrays and tables": "A, T = np.ones(3), pd.DataFrame(dict(a=[1]))\nwork = lambda b: b * A * T.a[0]",
    "a lazy array": "Z, D = zarr.zeros(3), da.ones(3)\nwork = lambda b: Z[0] + D.size",
    "plain data": "C = dict(a=[1], p=pathlib.Path(), r=re.compile('a'))\nwork = lambda b: C['a'][0]",
    "a frozen record": "@dataclasses.dataclass(frozen=True)\nclass K: a: int\nC = K(1)\nwork = lambda b: C.a",
    "SciPy and Pillow": "work = lambda b: PIL.Image.fromarray(scipy.ndimage.sobel(b[0]))",
    "scikit-image": "work = functools.partial(skimage.filters.gaussian, sigma=1)",
    "its own batch": "A = np.ones(3, 'u1')\ndef work(b):\n np.add(b, A, out=b)\n b[b > 9] = 0\n b.sort()",
    "a log": "L, seen = logging.getLogger(), []\ndef work(b): L.debug('a'), seen.append(len(b))",
    "a file that it only writes": "def work(b):\n with open(os.devnull, 'w') as log: log.write('a')",
    "a file in memory": "def work(b):\n np.save(f := io.BytesIO(), b), f.seek(0), np.load(f)",
    "a seeded generator": "work = lambda b: np.random.default_rng(0).random()",
}
STATEFUL = {
    "an object": "class Net:\n def run(self, b): pass\nnet = Net()\nwork = lambda b: net.run(b)",
    "a reader": "class R:\n shape = (1,)\n def __getitem__(self, i): pass\nr = R()\nwork = lambda b: r[0]",
    "a method": "class Net:\n def run(self, b): pass\nwork = Net().run",
    "another library": "work = lambda b: trackpy.quiet",
    "an import of one": "def work(b): import trackpy",
    "a global": "def work(b):\n global last\n last = b",
    "a closure": "def make():\n n = 0\n def work(b):\n  nonlocal n\n  n += 1\n return work\nwork = make()",
    "a rare change": "S = {'n': []}\ndef work(b):\n if len(b) == 2: S['n'].append(len(S['n']))",
    "a rare item": "S = np.zeros(1)\ndef work(b):\n if len(b) == 2: S[0] += 1",
    "a class": "class T:\n n = 0\n def __init__(self): type(self).n += 0\nwork = lambda b: T()",
    "a buffer": "B = np.zeros((48, 64, 3), 'u1')\nwork = lambda b: np.add(b[0], 1, out=B)",
    "a rare out=": "B = np.zeros(1)\nwork = lambda b: len(b) == 2 and np.add(1, 1, out=B[:1], order='C')",
    "a rare np.add.at": "B = np.zeros(1)\nwork = lambda b: len(b) == 2 and np.add.at(B, 0, 1)",
    "a helper's argument": "S = {}\ndef note(s, b): s['last'] = b\nwork = lambda b: note(S, b)",
    "a cached loader": "load = functools.cache(lambda: 1)\nwork = lambda b: load()",
    "a counter": "ids = itertools.count()\nwork = lambda b: next(ids)",
    "a shared generator": "work = lambda b: np.random.rand() + random.random()",
}


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    hooks.set_cores(monkeypatch, 4)


def with_work(cell):
    func = "\ndef func(b): work(b); return [threading.get_ident()] * len(b)"
    exec(IMPORTS + cell + func, names := {"__name__": "__main__"})
    return names["func"]


def is_on_this_thread(result):
    return (result["result"] == threading.get_ident()).values


@pytest.mark.parametrize("name", STATELESS)
def test_a_function_that_keeps_no_state_runs_on_all_cores(clip, name):
    assert not is_on_this_thread(va.map_frames(with_work(STATELESS[name]), clip, **QUIET))[5:].any()


@pytest.mark.parametrize("name", STATEFUL)
def test_any_other_runs_on_the_calling_thread(clip, name):
    assert is_on_this_thread(va.map_frames(with_work(STATEFUL[name]), clip, **QUIET)).all()


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos])
def test_setup_and_func_run_on_the_calling_thread_also_with_a_store(clip, tmp_path, call):
    def func(batch, made_by):
        return np.tile([made_by, threading.get_ident()], (len(batch), 1))

    for options in ({}, {"overwrite": True}, {"resume": True}):
        result = call(func, clip, tmp_path / "out", setup=threading.get_ident, **QUIET, **options)
        assert is_on_this_thread(result).all()


def test_a_model_that_keeps_its_input_gives_the_rows_of_a_loop(clip):
    net, numbers = Net(), np.arange(120)
    assert_array_equal(va.map_frames(lambda b, net: net(b), clip, setup=Net, **QUIET)["result"], numbers)
    assert_array_equal(va.map_videos(net, {"a": clip, "b": clip}, **QUIET)["result"], np.tile(numbers, 2))
    x = va.imread(clip, chunks=12)
    two_functions = va.apply(lambda b: net(b), x, batch_size=5), va.apply(lambda b: -net(b), x[::-1])
    with dask.config.set(num_workers=4):
        assert_array_equal(dask.compute(*two_functions), [numbers, -numbers[::-1]])
    inner = va.apply(lambda b: b + 0 * net(b).astype("u1")[:, None, None, None], x)
    assert_array_equal(va.map_frames(net, inner, **QUIET)["result"], numbers)
    assert net.most_at_once == 1


def test_a_function_in_apply_may_compute_an_array_that_uses_its_model(clip):
    net = Net()
    inner = va.apply(net, clip)
    outer = va.apply(lambda batch, *, frames: net(batch) + inner[frames].compute(), va.imread(clip)[:9])
    assert_array_equal(outer.compute(), 2 * np.arange(9))


def test_an_output_that_the_model_writes_to_again_is_copied(clip):
    buffer = np.zeros(5, int)

    def func(batch):
        buffer[: len(batch)] = clips.numbers_of(batch)
        return buffer[: len(batch)]

    lazy = va.apply(func, clip, batch_size=5)
    assert_array_equal((lazy[7:] - lazy[:-7]).compute(), [7] * 113)


@pytest.mark.parametrize("way", ["map_frames", "map_videos", "apply"])
@pytest.mark.parametrize("concurrency", [2, 6])
def test_a_number_is_the_users_word(clip, way, concurrency):
    """Each call waits for as many others as may run, and no more than those ever do."""
    together, net = threading.Barrier(concurrency, timeout=60), Net()

    def func(batch):
        return net(batch[:1], together.wait if len(batch) > 1 else bool).repeat(len(batch))

    video = va.imread(clip, chunks=12)[:72]
    if way == "apply":
        va.apply(func, video, concurrency=concurrency).compute(num_workers=6)
    elif way == "map_frames":
        va.map_frames(func, video, batch_size=12, concurrency=concurrency, progress=False)
    else:
        sources = dict.fromkeys(range(6), video[:12])
        va.map_videos(
            lambda b, *, carry: func(b), sources, carry=list, concurrency=concurrency, progress=False
        )
    assert net.most_at_once == concurrency


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos, va.apply])
@pytest.mark.parametrize("concurrency", [0, 1.5, True])
def test_a_bad_concurrency_is_refused(clip, call, concurrency):
    with pytest.raises(ValueError, match="concurrency must be a whole number of 1 or more"):
        call(np.copy, clip, concurrency=concurrency)


def test_videos_come_in_their_order_and_in_the_batches_of_any_concurrency(clip, long_gops, tmp_path):
    def func(batch):
        seen.extend(numbers := clips.numbers_of(batch))
        return np.full((len(batch), 2), [numbers[0], len(batch)])

    short = [clips.write(tmp_path / f"{at}.mp4", 7, first=1000 * at) for at in (1, 2, 3)]
    sources, seen = [short[0], short[1], long_gops, va.VideoArray(clip), short[2]], []
    in_order = va.map_videos(func, sources, concurrency=1, **QUIET)
    assert seen == [*range(1000, 1007), *range(2000, 2007), *range(600), *range(120), *range(3000, 3007)]
    assert_array_equal(va.map_videos(func, sources, concurrency=3, **QUIET)["result"], in_order["result"])


@pytest.mark.parametrize("way", ["tasks", "carry", "files"])
def test_other_cores_decode_later_gops_and_files_during_a_call(long_gops, tmp_path, monkeypatch, way):
    """The first GOP gives no frame until two other threads have begun theirs."""
    threads, counts = set(), hooks.count(monkeypatch)

    def wait_for_others(*_):
        threads.add(threading.get_ident())
        wait_for(lambda: len(threads) >= 3, 60)

    files = [
        shutil.copy(clips.write(tmp_path / "a.mp4", 200, gop=200), tmp_path / f"{at}.mp4") for at in range(3)
    ]
    hooks.watch(monkeypatch, "conversion", wait_for_others)
    if way == "files":
        result = va.map_videos(Net(), files, progress=False)
    else:
        options = {"carry": list} if way == "carry" else {}
        result = va.map_frames(
            functools.partial(lambda net, b, **_: net(b), Net()), long_gops, progress=False, **options
        )
    assert_array_equal(result["result"], result["frame"])
    assert threading.get_ident() not in threads and len(counts.packets) == 600


@pytest.mark.parametrize("room", [0, 40, 150])
def test_frames_that_wait_stay_within_look_ahead(long_gops, counts, room):
    def func(batch, _, *, frames):
        if frames[0] % 100 == 0:
            hooks.wait_for_reading_ahead()
        return [len(counts.conversions) - frames[-1] - 1] * len(batch)

    with dask.config.set({"videoarray.look-ahead": room * 48 * 64 * 3}):
        waiting = va.map_frames(func, long_gops, setup=object, **QUIET)["result"]
    assert 0 < waiting.max() <= room + 5  # the next batch is read whatever the limit


def test_the_first_call_runs_alone_also_where_a_resume_begins_with_a_warmup(clip, tmp_path, monkeypatch):
    def func(batch, *, carry, frames):
        return frames * gains[0]

    gains, options = np.ones(1), {"carry": list, "warmup": 10, "resume": True, **QUIET}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
        hooks.fail_after_pieces(patch, 1, OSError("stopped"))
        va.map_frames(func, clip, tmp_path / "out", **options)
    assert_array_equal(va.map_frames(func, clip, tmp_path / "out", **options)["result"], range(120))


@pytest.mark.parametrize("way", ["map_frames", "map_videos"])
@pytest.mark.parametrize("store", [None, "out"])
def test_a_change_that_shows_only_later_gives_the_rows_of_a_loop(clip, tmp_path, way, store):
    def since_event(state, frame):
        if frame % 50 == 40:
            state["event"] = frame
        return frame - state["event"]

    def func(batch, *, frames):
        return [since_event(state, frame) for frame in frames.tolist()]

    state, store = {"event": 0}, store and tmp_path / store
    source = clip if way == "map_frames" else {"a": va.imread(clip)[:30], "b": va.imread(clip)[30:]}
    with pytest.warns(RuntimeWarning, match="func has changed state while.*computed again in order"):
        result = getattr(va, way)(func, source, store, **QUIET)
    assert_array_equal(result["result"], [*range(40), *range(50), *range(30)])


def test_so_does_a_flag_that_is_back_at_its_value_by_the_end(clip):
    def is_on(state, frame):
        if frame in (43, 57):
            state["on"] = frame == 43
        return state["on"]

    state = {"on": False}
    with dask.config.set(num_workers=1), pytest.warns(RuntimeWarning, match="computed again in order"):
        result = va.map_frames(lambda b, *, frames: [is_on(state, n) for n in frames.tolist()], clip, **QUIET)
    assert_array_equal(np.flatnonzero(result["result"]), range(43, 57))


def test_a_late_change_in_apply_is_an_error_whose_remedy_gives_the_rows_of_a_loop(clip):
    def since_event(state, frame):
        if frame == 40:
            state["event"] = frame
        return frame - state["event"]

    def func(batch, *, frames):
        return [since_event(state, frame) for frame in frames.tolist()]

    state = {"event": 0}
    lazy = va.apply(func, clip)
    assert_array_equal(lazy[:5], range(5))
    state["event"] = 1  # the user's own change is no error
    assert_array_equal(lazy[:5], range(-1, 4))
    with pytest.raises(ValueError, match=r"func has changed state, .*concurrency=1"):
        lazy.compute()
    state["event"] = 0
    assert_array_equal(va.apply(func, clip, concurrency=1).compute(), [*range(40), *range(80)])


def test_a_late_change_of_a_value_too_large_to_set_back_is_an_error(clip):
    def note(values, frames):
        values[0] += frames[0] > 100

    large = np.zeros(2**24 + 1, "u1")
    with pytest.raises(ValueError, match=r"func has changed large while.*concurrency=1"):
        va.map_frames(lambda b, *, frames: note(large, frames) or frames, clip, **QUIET)


@pytest.mark.parametrize("read", [np.load, lambda path: np.asarray(PIL.Image.open(path))])
def test_a_function_that_goes_through_one_file_gives_the_rows_of_a_loop(clip, tmp_path, read):
    def func(batch):
        np.save(path, batch[0]) if path.suffix == ".npy" else PIL.Image.fromarray(batch[0]).save(path)
        time.sleep(0.002)
        return clips.numbers_of([read(path)])

    path = tmp_path / ("frame.npy" if read is np.load else "frame.png")
    assert_array_equal(va.map_frames(func, clip, batch_size=1, progress=False)["result"], range(120))


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y,
        lambda y: y[7],
        lambda y: y[7, 0],
        lambda y: y.T,
        lambda y: y[10:50].sum(axis=1) / 2,
        lambda y: y.max(axis=0),
        lambda y: y.sum(),
        lambda y: y[1:] - y[:-1],
    ],
)
def test_compute_calls_a_model_in_apply_in_order_on_the_calling_thread(long_gops, use):
    def func(batch):
        calls.append((threading.get_ident(), net(batch)))
        return np.tile(calls[-1][1][:, None], 2)

    net, calls = Net(), []
    lazy = va.apply(func, long_gops)
    calls.clear()
    expected = use(np.tile(np.arange(600)[:, None], 2))
    assert_array_equal(use(lazy).compute(), expected, strict=True)
    assert {thread for thread, _ in calls} == {threading.get_ident()}
    assert (np.diff(np.concatenate([numbers for _, numbers in calls])) == 1).all()


def test_a_chosen_scheduler_holds_for_a_model_in_apply(clip):
    def func(batch):
        return net(batch) * 0 + threading.get_ident()

    net = Net()
    lazy = va.apply(func, clip)
    assert threading.get_ident() not in lazy.compute(scheduler="threads")
    with dask.config.set(scheduler="threads"):
        assert threading.get_ident() not in lazy.compute()


def test_numpys_error_state_reaches_all_threads(clip):
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        va.map_frames(lambda batch: batch[:, 0, 0] / 0, clip, **QUIET)


def test_a_failure_of_func_stops_the_decoding_ahead(long_gops, counts):
    with pytest.raises(ZeroDivisionError), dask.config.set({"videoarray.look-ahead": "1MB"}):
        va.map_frames(lambda batch, _: 1 / 0, long_gops, setup=time.time, **QUIET)
    hooks.wait_for_reading_ahead()
    assert len(counts.conversions) < 150


def test_default_batches_are_sized_by_bytes(clip):
    def sizes(batch):
        return [len(batch)] * len(batch)

    large = va.imread(clip, height=1080, width=1920)[:12]
    assert va.apply(sizes, large).compute().max() == 5
    assert va.map_frames(sizes, large, progress=False)["result"].max() == 10
    assert va.map_frames(sizes, large[:2], pad=True, progress=False)["result"].max() == 32
