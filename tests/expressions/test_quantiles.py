"""Medians and quantiles over time equal NumPy's, whether the values fit in memory, on disk or nowhere."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import tracemalloc
import warnings
import weakref

import clips
import dask
import dask.array as da
import hooks
import numpy as np
import pytest
import xarray as xr
from distributed import Client
from numpy.testing import assert_array_equal

import videoarray as va

FRAMES, HEIGHT, WIDTH = 41, 7, 9
DTYPES = ["?", "u1", "i1", "u2", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "f4", "f8"]
METHODS = [
    *("linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf"),
    *("closest_observation", "interpolated_inverted_cdf", "hazen", "weibull", "median_unbiased"),
    "normal_unbiased",
]
SOME_TIMES = "will call a function several times"


def room(memory, disk="1GiB"):
    return dask.config.set({"videoarray.look-ahead": memory, "videoarray.disk-cache": disk})


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """A video of noise with a keyframe every five frames, and its pixels."""
    path = tmp_path_factory.mktemp("noise") / "noise.mkv"
    pixels = np.random.default_rng(0).integers(256, size=(FRAMES, HEIGHT, WIDTH, 3), dtype="u1")
    pixels[:, :2] = [[[0]], [[255]]]
    va.imwrite(path, pixels, fps=10, lossless=True, gop=5, progress=False)
    return va.VideoArray(path), pixels


@pytest.fixture
def files(monkeypatch):
    """A list of the temporary files that are opened."""
    opened, real = [], tempfile.TemporaryFile

    def temporary_file(**keywords):
        opened.append(real(**keywords))
        return opened[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", temporary_file)
    return opened


@pytest.fixture
def passes(clip, counts):
    """A function that computes an array of the clip, and also tells how often it decoded the clip."""

    def compute(array):
        counts.packets.clear()
        return array.compute(), round(len(counts.packets) / 120)

    return compute


def choice(random, options):
    return options[random.integers(len(options))]


def draw_values(random, shape):
    """Values of any dtype: over its whole range, close together, or with many ties."""
    dtype = np.dtype(choice(random, DTYPES))
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind != "f":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        least, most = choice(random, [(least, most), (least, least + 5), (most - 40, most), (0, 100)])
        return random.integers(least, most, shape, dtype, endpoint=True)
    values = random.normal(choice(random, [0, 1000]), choice(random, [1e-3, 1, 50]), shape)
    values = values.round(choice(random, [0, 2, 20])).astype(dtype)
    for special in (np.nan, -np.nan, np.inf, -np.inf, -0.0):
        values[random.random(shape) < choice(random, [0, 0, 0, 0.01, 0.3])] = special
    if random.random() < 0.3:
        values[:, -1] = np.nan
    return values


def draw_arrays(random, noise):
    """A lazy array, the same in memory, and its axis of time."""
    video, pixels = noise
    table = draw_values(random, pixels.shape)
    wide_dtype = choice(random, ["f4", "f8", "i4"])
    change = choice(
        random,
        [
            lambda x: x,
            lambda x: x.astype(wide_dtype),
            lambda x: x / 255 - 0.5,
            *[lambda x: np.where(x > 30, table, table[0])] * 6,
        ],
    )
    rows = choice(
        random, [slice(None), slice(1, None), slice(None, None, -3), [7], random.integers(FRAMES, size=30)]
    )
    order = choice(random, [(0, 1, 2, 3), tuple(random.permutation(4).tolist())])
    lazy = change(video.to_dask(chunks=choice(random, ["auto", 3])))
    return lazy[rows].transpose(order), change(pixels)[rows].transpose(order), order.index(0)


def draw_call(random, time_axis):
    function = choice(
        random, [np.median, np.percentile, np.quantile, np.nanmedian, np.nanpercentile, np.nanquantile]
    )
    others = [axis - 4 for axis in range(4) if axis != time_axis and random.random() < 0.5]
    axis = choice(random, [time_axis, time_axis - 4, (*others, time_axis), None])
    keywords = {"axis": axis, "keepdims": random.random() < 0.3}
    if "median" not in function.__name__:
        top = 100 if "percentile" in function.__name__ else 1
        some = random.random(4) * top
        keywords["q"] = choice(
            random,
            [
                0,
                top,
                top / 2,
                top / 4,
                float(some[0]),
                some[0],
                [0, top],
                [top / 10, top / 2],
                some,
                some.astype("f4"),
                some.reshape(2, 2),
            ],
        )
        keywords["method"] = choice(random, METHODS + ["linear"] * 4)
    return function, keywords


def draw_room(random, values):
    memory = choice(random, ["256MiB", values.nbytes // 2, values.nbytes // 8, 0])
    return room(memory, disk=choice(random, ["1GiB", 0]))


def by_numpy(function, values, keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        if function is np.nanmedian and values.dtype.kind != "f":  # its sum of large integers would overflow
            function = np.median
        if np.ndim(keywords.get("q")) < 2:
            return function(values, **keywords)
        flat = function(values, **keywords | {"q": keywords["q"].ravel()})  # a nan form would mix up the axes
        return flat.reshape(*keywords["q"].shape, *flat.shape[1:])


@pytest.mark.parametrize("seed", range(int(os.environ.get("QUANTILE_SEEDS", 4))))
def test_random_quantiles_equal_numpys(noise, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(
        "videoarray._expressions.quantiles.counting.TILE_COLUMNS", choice(random, [100, 2**14])
    )
    for _ in range(20):
        lazy, values, time_axis = draw_arrays(random, noise)
        function, keywords = draw_call(random, time_axis)
        try:
            expected = by_numpy(function, values, keywords)
        except TypeError:  # it cannot subtract truth values
            with pytest.raises(TypeError):
                function(lazy, **keywords)
            continue
        array = function(lazy, **keywords)
        with draw_room(random, values):
            result = array.compute()
        case = f"{function.__name__} of {values.dtype} {values.shape}, {keywords}"
        assert (result.shape, result.dtype) == (array.shape, array.dtype), case
        if np.isnan(expected).flat[0]:  # NumPy then gives all of the result the dtype of the values
            result = result.astype(expected.dtype)
        assert_array_equal(result, expected, case, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(2))
def test_random_quantiles_equal_xarrays(noise, seed):
    random = np.random.default_rng(seed)
    for _ in range(10):
        lazy, values, time_axis = draw_arrays(random, noise)
        if values.dtype == bool:
            continue
        dims = ["a", "b", "c"]
        dims.insert(time_axis, "time")
        dim = choice(random, ["time", ["b", "time"], None])
        q, method = choice(random, [0.3, [0.1, 0.5]]), choice(random, METHODS)
        frames, expected = xr.DataArray(lazy, dims=dims), xr.DataArray(values, dims=dims)
        with draw_room(random, values):
            xr.testing.assert_identical(frames.median(dim).rename(None).compute(), expected.median(dim))
            quantile = frames.quantile(q, dim, method=method).rename(None)
            xr.testing.assert_identical(quantile.compute(), expected.quantile(q, dim, method=method))


def test_what_fits_in_memory_takes_one_pass_and_no_file(clip, truth, passes, files):
    median, pass_count = passes(np.median(va.imread(clip) / 255, axis=0))
    assert_array_equal(median, np.median(truth / 255, axis=0))
    assert (pass_count, files) == (1, [])


@pytest.mark.parametrize(
    ("compute", "expected_passes"),
    [
        (lambda x: np.median(x, axis=0), 2),
        (lambda x: np.percentile(x, [5, 50, 95], axis=0), 2),
        (lambda x: np.percentile(x, [1, 99]), 1),
        (lambda x: np.median(x.astype("u2") * 200, axis=(0, 1, 2)), 1),
        (lambda x: np.median(x.astype("f4")[:, 2:], axis=0), 2),
        (lambda x: xr.DataArray(x.astype("f8"), dims=list("tyxc")).quantile(0.2, "t").data, 2),
    ],
)
def test_small_integers_are_counted_in_two_passes_with_no_file(
    clip, truth, passes, files, compute, expected_passes
):
    with room(truth.nbytes):
        result, pass_count = passes(compute(va.imread(clip)))
    assert_array_equal(result, compute(truth), strict=True)
    assert (pass_count, files) == (expected_passes, [])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_take_one_pass_with_a_file_and_a_few_without(clip, truth, passes, files, dtype):
    offsets = np.random.default_rng(0).normal(size=(120, 1, 64, 3)).astype(dtype)
    array = np.nanmedian(va.imread(clip) + offsets, axis=0)
    expected = np.median(truth + offsets, axis=0)
    for disk, most_passes, file_count in [(0, 5, 0), ("1GiB", 1, 1)]:
        with room(truth.nbytes, disk):
            result, pass_count = passes(array)
        assert_array_equal(result, expected, strict=True)
        assert pass_count <= most_passes
        assert [file.closed for file in files] == [True] * file_count


@pytest.mark.parametrize("disk", [0, "1GiB"])
def test_memory_does_not_grow_with_the_length(long_gops, disk):
    frames = va.imread(long_gops) / 255
    peaks = []
    with room("4MiB", disk), dask.config.set({"videoarray.threads": 1}):
        for length in (150, 150, 600):  # the first also imports
            tracemalloc.start()
            np.median(frames[:length], axis=0).compute()
            peaks.append(tracemalloc.get_traced_memory()[1])
            hooks.stop_tracing_memory()
    assert peaks[2] < peaks[1] + 4 * 2**20 < frames.nbytes / 2


class Recorder:
    """A function for `apply` that keeps a state: the frames that it got, and the threads that called it."""

    def __init__(self):
        self.frames, self.threads = [], set()

    def __call__(self, batch, *, frames):
        self.frames += frames.tolist()
        self.threads.add(threading.get_ident())
        return batch // 2


@pytest.mark.parametrize("axis", [0, (0, 1)])
def test_a_function_gets_each_frame_once_in_order_and_on_the_calling_thread(clip, truth, files, axis):
    recorder = Recorder()
    array = np.median(va.apply(recorder, va.imread(clip)), axis=axis)
    recorder.frames.clear()
    with room(30_000):
        assert_array_equal(array.compute(), np.median(truth // 2, axis=axis))
    assert (recorder.frames, recorder.threads) == (list(range(120)), {threading.get_ident()})
    assert [file.closed for file in files] == [True]


def test_a_function_under_a_lazy_median_is_called_on_the_calling_thread_too(clip, truth):
    recorder = Recorder()
    x = va.imread(clip)
    array = x - np.median(va.apply(recorder, x), axis=0)
    recorder.frames.clear()
    assert_array_equal(array.compute(), truth - np.median(truth // 2, axis=0))
    assert (recorder.frames, recorder.threads) == (list(range(120)), {threading.get_ident()})


def test_a_large_dask_operand_is_computed_once_and_a_few_blocks_at_a_time(clip, truth):
    alive, held = weakref.WeakValueDictionary(), []

    def flipped(block):
        result = 255 - block
        alive[id(result)] = result
        held.append(len(alive))
        return result

    x = va.imread(clip)
    operand = da.from_array(truth[::-1], chunks=(4, -1, -1, -1)).map_blocks(flipped, meta=truth[:0])
    with room(truth.nbytes // 2), dask.config.set({"videoarray.threads": 1}):
        result = np.median(np.maximum(x, operand), axis=0).compute()
    assert_array_equal(result, np.median(np.maximum(truth, 255 - truth[::-1]), axis=0))
    assert len(held) == 30 and max(held) < 10


def test_past_the_room_on_disk_a_function_gets_the_other_frames_again(clip, truth):
    recorder = Recorder()
    array = np.median(va.apply(recorder, va.imread(clip)), axis=0)
    recorder.frames.clear()
    with room(0, disk=truth[:70].nbytes), pytest.warns(RuntimeWarning, match=SOME_TIMES):
        assert_array_equal(array.compute(), np.median(truth // 2, axis=0))
    assert recorder.frames == [*range(120), *range(64, 120)]


def test_a_file_leaves_half_of_the_free_space(clip, truth, files, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=truth.nbytes * 8 * 2 - 2)
    monkeypatch.setattr(shutil, "disk_usage", {str(tmp_path): usage}.get)
    with room(truth.nbytes), dask.config.set({"temporary-directory": tmp_path}):
        assert_array_equal(np.median(va.imread(clip) / 3, axis=0).compute(), np.median(truth / 3, axis=0))
    assert files == []


def test_a_function_that_gives_other_values_the_second_time_is_an_error(clip):
    random = np.random.default_rng(0)
    array = np.median(va.apply(lambda batch: batch + random.random(), va.imread(clip)), axis=0)
    with (
        room(0, disk=0),
        pytest.warns(RuntimeWarning, match=SOME_TIMES),
        pytest.raises(ValueError, match="it gave other values"),
    ):
        array.compute()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_file_is_removed_after_an_error(clip, files, tmp_path, error):
    def fail(batch, *, frames):
        if 100 in frames:
            raise error
        return batch

    array = np.median(va.apply(fail, va.imread(clip), concurrency=1), axis=0)
    with room(0), dask.config.set({"temporary-directory": tmp_path}), pytest.raises(error):
        array.compute()
    assert [file.closed for file in files] == [True]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it sends a signal to one thread")
def test_ctrl_c_stops_the_passes(long_gops, monkeypatch):
    array = np.median(va.imread(long_gops), axis=0)
    packets, interrupted = itertools.count(), threading.Event()

    def interrupt(*_):
        number = next(packets)
        if number == 50:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if number >= 50:
            assert interrupted.wait(60)

    hooks.watch(monkeypatch, "packet", interrupt)
    with (
        dask.threaded.ContextAwareThreadPoolExecutor(2) as pool,
        room(0),
        dask.config.set({"pool": pool, "videoarray.threads": 2}),
    ):
        with pytest.raises(KeyboardInterrupt):
            array.compute()
        interrupted.set()
    hooks.wait_for_reading_ahead()
    assert next(packets) < 150


def test_only_long_work_shows_its_passes(clip, capsys, monkeypatch):
    array = np.median(va.imread(clip), axis=0)
    shown = []
    for seconds in (1000, 0):
        hooks.show_progress_after(monkeypatch, seconds)
        with room(0):
            array.compute()
        shown.append(capsys.readouterr().err)
    assert shown[0] == ""
    assert "median, pass 1" in shown[1] and "median, pass 2" in shown[1]


def test_it_is_lazy_and_an_operand_of_arrays_jobs_and_imwrite(clip, truth, counts, tmp_path):
    x = va.imread(clip)
    counts.packets.clear()
    deviation = abs(x - np.median(x, axis=0))
    spread = np.median(deviation, axis=0)
    assert counts.packets == []

    expected = abs(truth - np.median(truth, axis=0))
    with room(truth.nbytes):
        results = dask.compute(deviation, spread, x.max(axis=0))
        ds = va.map_frames(lambda batch: {"most": batch.max(axis=(1, 2, 3))}, deviation, progress=False)
        va.imwrite(tmp_path / "out.tif", deviation[..., 0].astype("u1"), progress=False)
    for result, values in zip(
        results, [expected, np.median(expected, axis=0), truth.max(axis=0)], strict=True
    ):
        assert_array_equal(result, values)
    assert_array_equal(ds["most"], expected.max(axis=(1, 2, 3)))
    assert_array_equal(va.VideoArray(tmp_path / "out.tif")[:].squeeze(), expected[..., 0].astype("u1"))


@pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
def test_damage_beneath_it_shows_in_the_status_of_a_job(clip, tmp_path):
    path = shutil.copy(clip, tmp_path / "damaged.mp4")
    clips.overwrite(path, *clips.packet_spans(path)[49])
    good, bad = va.imread(clip), va.imread(path)
    for frames, is_damaged in [(bad, True), (bad[:30], False)]:
        with room(0):
            array = good - np.percentile(frames, 10, axis=0)
            ds = va.map_frames(lambda batch: batch[:, 0, 0, 0], array, progress=False)
        assert_array_equal(ds["status"] > 0, is_damaged)


@pytest.mark.parametrize(
    "within",
    [
        lambda x: np.percentile(x, 5, axis=(1, 2, 3)),
        lambda x: np.quantile(x, [0.1, 0.9], axis=-1, method="lower", keepdims=True),
        lambda x: np.nanpercentile(x.astype("f4"), (10, 50), axis=(1, 2)),
    ],
)
def test_quantiles_within_frames_stay_frame_by_frame(clip, truth, counts, within):
    array, expected = within(va.imread(clip)), within(truth)
    assert_array_equal(array.compute(), expected, strict=True)
    key = (slice(None),) * expected.shape.index(120) + (24,)
    hooks.forget_decoders()
    counts.conversions.clear()
    assert_array_equal(array[key].compute(), expected[key])
    assert len(counts.conversions) == 1


def test_on_a_cluster(clip, truth):
    x = va.imread(clip)
    arrays = [
        lambda x: np.percentile(x[::-1], [10, 90], axis=0),
        lambda x: np.median(abs(x - np.median(x, axis=0)), axis=0),
        lambda x: np.median(np.maximum(x, x.cumsum(axis=0, dtype="u1")), axis=0),
        lambda x: np.nanquantile(x[1:] / (x[:-1] + 1.0), 0.3),
    ]
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with room(truth.nbytes), Client(**settings):
        results = dask.compute(*(array(x) for array in arrays))
    for result, array in zip(results, arrays, strict=True):
        assert_array_equal(result, array(truth), strict=True)


def test_under_query_planning(clip):
    program = """if True:
        import sys, numpy as np, videoarray as va
        video = va.VideoArray(sys.argv[1])
        x, truth = video.to_dask(), video[:]
        assert (np.percentile(x, [1, 99]).compute() == np.percentile(truth, [1, 99])).all()
        assert ((x - np.median(x, axis=0)).compute() == truth - np.median(truth, axis=0)).all()
        assert (video.to_xarray().median("time").values == np.median(truth, axis=0)).all()
        assert (video.to_xarray().quantile(0.2, "time").values == np.quantile(truth, [0.2], axis=0)).all()
    """
    environment = {**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"}
    subprocess.run([sys.executable, "-c", program, clip], env=environment, check=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.percentile(x, 101, axis=0),
        lambda x: np.nanquantile(x, [0.5, np.nan], axis=0),
        lambda x: np.quantile(x, 0.5, axis=0, method="median"),
        lambda x: np.median(x, axis=4),
        lambda x: np.median(x, axis=(0, 0)),
        lambda x: np.quantile(x > 3, 0.5, axis=0),
    ],
)
def test_bad_arguments_give_numpys_error_at_once(noise, call):
    video, pixels = noise
    with pytest.raises(Exception) as expected:
        call(pixels)
    with pytest.raises(expected.type) as raised:
        call(video.to_dask())
    assert str(raised.value) == str(expected.value)
