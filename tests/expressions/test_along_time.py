"""Windows, bins and trials equal NumPy's and xarray's, decode each frame once, and hold few frames."""

import math
import pickle
import shutil
import warnings

import clips
import dask
import dask.array as da
import hooks
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.callbacks import Callback
from distributed import Client
from numpy.lib.stride_tricks import sliding_window_view

import videoarray as va

FRAMES = 60
REDUCTIONS = "sum mean std var min max median".split()  # noqa: SIM905
INPUTS = {
    "u1": lambda x: x,
    "u2": lambda x: x.astype("u2") * 257,
    "i2": lambda x: x.astype("i2") * 200 - 20000,
    "i4": lambda x: x.astype("i4") * 70000 - 9,
    "widened": lambda x: x.astype("f4"),
    "f4": lambda x: x / np.float32(7) - 11,
    "f8": lambda x: x / 7 + 1e6,
    "nan": lambda x: np.where(x % 5 < 2, np.nan, x / 7),
    "bool": lambda x: x > 99,
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """A video of noise with a keyframe every seven frames, and its pixels."""
    path = tmp_path_factory.mktemp("noise") / "noise.mkv"
    pixels = np.random.default_rng(0).integers(256, size=(FRAMES, 6, 8, 3), dtype="u1")
    pixels[:, :1] = 255
    va.imwrite(path, pixels, fps=10, lossless=True, gop=7, progress=False)
    return va.VideoArray(path), pixels


def choice(random, options):
    return options[random.integers(len(options))]


def labelled_pair(noise, random, name):
    """The same values as a lazy and as a loaded DataArray."""
    video, pixels = noise
    may_be_bool = name in ("count", "max", "min")  # for the others, xarray pads truth values to objects
    make = INPUTS[choice(random, [kind for kind in INPUTS if kind != "bool" or may_be_bool])]
    lazy = video.to_xarray(choice(random, [3, "gop", "auto"]))
    pair = lazy.copy(data=make(lazy.data)), lazy.copy(data=make(pixels))
    order = choice(random, [lazy.dims, lazy.dims, ("y", "time", "x", "channel"), lazy.dims[::-1]])
    return [frames.transpose(*order) for frames in pair]


def assert_close(lazy, expected, rows=slice(None)):
    """The result must be a video again, since only then has it gone through the evaluator."""
    lazy.data.to_xarray()
    found, expected = lazy.isel(time=rows).compute(scheduler="sync"), expected.isel(time=rows)
    assert (found.dtype, found.dims) == (expected.dtype, expected.dims)
    xr.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-3 if expected.dtype == "f4" else 1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_random_rolling_windows_of_xarray(noise, monkeypatch, seed):
    for case in range(25 * seed, 25 * seed + 25):
        random = np.random.default_rng(case)
        hooks.set_tile_elements(monkeypatch, choice(random, [50, 2**17]))
        size = choice(random, [1, 2, 3, 4, 9, 10, 17, 40, FRAMES, FRAMES + 9])
        windows = choice(random, [{"time": size}] * 4 + [{"time": size, "x": 3}, {"y": 2, "time": size}])
        options = {"center": bool(random.integers(2)), "min_periods": choice(random, [None, 1, 1, size])}
        name = choice(random, [*REDUCTIONS, "count", "argmax", "quantile"])
        rows = choice(
            random, [slice(None), slice(None), slice(3, None, 4), slice(None, None, -1), [50, 2, 2], 33]
        )
        results = []
        for frames in labelled_pair(noise, random, name):
            rolling = frames.rolling(windows, **options)
            if name == "quantile":
                results.append(rolling.reduce(np.nanpercentile, q=10))
            elif name != "argmax" or len(windows) == 1:
                with xr.set_options(use_numbagg=False):
                    results.append(getattr(rolling, name)())
        try:
            if results:
                assert_close(*results, rows)
        except Exception as error:
            error.add_note(f"case {case}: {name} {windows} {options} {rows} {frames.dtype} {frames.dims}")
            raise


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_rolling_with_bottleneck(noise, name, center):
    for case, size in enumerate([1, 2, 5, 12]):
        random = np.random.default_rng([case, REDUCTIONS.index(name), center])
        lazy, loaded = labelled_pair(noise, random, name)
        options = {"time": size, "center": center, "min_periods": choice(random, [None, 1])}
        with xr.set_options(use_bottleneck=True, use_numbagg=False):
            result, by_bottleneck = (getattr(frames.rolling(**options), name)() for frames in (lazy, loaded))
        with xr.set_options(use_bottleneck=False, use_numbagg=False):
            exact = getattr(loaded.astype(float).rolling(**options), name)()
        assert result.dtype == lazy.dtype if lazy.dtype.kind == "f" else result.dtype.kind == "f"
        assert_close(result, exact.astype(result.dtype))
        np.testing.assert_array_equal(np.isnan(result), np.isnan(by_bottleneck))
        np.testing.assert_array_equal(result.data.to_xarray().frame, range(FRAMES))


@pytest.mark.parametrize("seed", range(4))
def test_random_bins_of_xarray(noise, seed):
    for case in range(25 * seed, 25 * seed + 25):
        random = np.random.default_rng(case)
        name = choice(random, [*REDUCTIONS, "count"])
        size = choice(random, [2, 7, 10, 25])
        windows = choice(random, [{"time": size}, {"time": size, "y": 2, "x": 3}, {"x": 2}])
        options = {"boundary": choice(random, ["trim", "pad"]), "side": choice(random, ["left", "right"])}
        period = choice(random, [None, None, "350ms", "1s"])
        results = []
        for frames in labelled_pair(noise, random, name):
            if period:
                timed = frames.assign_coords(time=pd.to_timedelta(frames.time.values, "s"))
                with xr.set_options(use_flox=False):
                    results.append(getattr(timed.resample(time=period), name)())
            else:
                results.append(getattr(frames.drop_vars("frame").coarsen(windows, **options), name)())
        try:
            assert_close(*results)
        except Exception as error:
            error.add_note(f"case {case}: {name} {windows} {options} {period} {frames.dtype} {frames.dims}")
            raise


@pytest.mark.parametrize("kind", ["u1", "i2", "f4", "nan", "bool"])
def test_rolling_quantiles_equal_numpys_bit_for_bit(noise, kind):
    lazy, values = (INPUTS[kind](x) for x in (noise[0].to_dask(), noise[1]))
    functions = [lambda w: np.median(w, axis=-1), lambda w: np.nanmedian(w, axis=(-1, 2))]
    if kind != "bool":
        functions += [
            lambda w: np.nanpercentile(w, [10, 99.5], axis=-1),
            lambda w: np.quantile(w, 0.3, axis=-1, method="nearest", keepdims=True),
        ]
    for size in (4, 45):
        for function in functions:
            found, expected = (function(sliding_window_view(x, size, 0)) for x in (lazy, values))
            found.to_xarray()
            np.testing.assert_array_equal(found.compute(), expected, strict=True)


@pytest.mark.parametrize("function", [np.sum, np.nanmean, np.var, np.nanstd, np.max, np.nanmedian])
def test_no_value_depends_on_where_a_read_began(noise, function):
    def floats(x):
        values = np.exp(x / 9)  # so unequal that the order of a sum shows
        return np.where(x == 3, np.nan, np.where(x == 4, np.inf, values))

    windows = sliding_window_view(np.pad(floats(noise[0].to_dask()), [(9, 7), *[(0, 0)] * 3]), 17, 0)
    result = function(windows, axis=-1)
    whole = result.compute()
    expected = function(
        sliding_window_view(np.pad(floats(noise[1]), [(9, 7), *[(0, 0)] * 3]), 17, 0), axis=-1
    )
    np.testing.assert_allclose(whole, expected, 1e-12, 1e-3)  # NaN and infinity spoil only their own windows
    for key in (*range(0, FRAMES, 5), slice(13, 41), slice(1, None, 11), slice(None, None, -3), [59, 58, 3]):
        np.testing.assert_array_equal(result[key].compute(), whole[key])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[2],
        np.s_[2, 1],
        np.s_[:, 1],
        np.s_[1:3, 1:, 2],
        np.s_[::-1, ::2],
        np.s_[[3, 0], :, None, 1:],
        np.s_[1, [2, 0]],
        np.s_[:, [2, 2], ..., 0],
        np.s_[..., 1],
        np.s_[:0],
    ],
)
def test_selections_of_groups(noise, key):
    table = np.array([[5, 6, 7], [30, 20, 10], [6, 7, 8], [59, 0, 0]])
    for group in (
        lambda x: x[table],
        lambda x: x.reshape(-1, 5, *x.shape[1:]) / 2,
        lambda x: sliding_window_view(x, 4, 0),
    ):
        lazy, values = group(noise[0].to_dask(7))[key], group(noise[1])[key]
        np.testing.assert_array_equal(lazy.compute(), values, strict=True)
        for axis in range(values.ndim if values.size else 0):
            np.testing.assert_array_equal(lazy.max(axis).compute(), values.max(axis), strict=True)


@pytest.mark.parametrize("name", ["mean", "sum", "std", "max"])
@pytest.mark.parametrize(
    "step", [lambda x: x, lambda x: x[..., 0].astype("f4") - 3, lambda x: x / 255, lambda x: 1 / x]
)
def test_averages_with_masked_lags(noise, step, name):
    video, _ = noise
    numbers = np.array([-3, 20, 22, 57])[:, None] + np.arange(6)
    mask = (numbers < 0) | (numbers >= FRAMES)
    mask[:, 4] = True
    numbers = np.ma.masked_array(numbers, mask)
    lazy, expected = (getattr(step(x[numbers]), name)(axis=0) for x in (video.to_dask(), video))
    found = lazy.compute()
    np.testing.assert_array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(expected))
    np.testing.assert_allclose(found.filled(0), expected.filled(0), 1e-5)


EVENTS = np.arange(5, 580, 12)[:, None] + np.arange(20)  # they overlap, and cross keyframes


def centred_background(x):
    frames = xr.DataArray(x, dims=("time", "y", "x", "channel")[: x.ndim])
    return (frames - frames.rolling(time=25, center=True, min_periods=1).mean()).data


def in_seconds(x):
    frames = xr.DataArray(
        x, {"time": pd.to_timedelta(np.arange(600) / 30, "s")}, ("time", "y", "x", "channel")
    )
    with xr.set_options(use_flox=False):
        return (frames / 2).resample(time="700ms").sum().data


WORK = {
    "centred background": centred_background,
    "its mean": lambda x: centred_background(x[..., 0]).mean(axis=(1, 2)),
    "rolling max": lambda x: sliding_window_view(x, 50, 0).max(axis=-1),
    "rolling median": lambda x: np.median(sliding_window_view(x[:, :4], 9, 0), axis=-1),
    "weighted windows": lambda x: sliding_window_view(x[:, :4], 3, 0) @ np.array([0.25, 0.5, 0.25]),
    "bins": lambda x: x.reshape(-1, 10, *x.shape[1:]).mean(axis=1),
    "long bins": lambda x: (x.reshape(2, 300, *x.shape[1:]) / 2).std(axis=1),
    "resample": in_seconds,
    "events": lambda x: x[EVENTS].mean(axis=0),
    "kymograph": lambda x: x[:, [1, 2, 3], [5, 5, 6]],
}


@pytest.mark.parametrize("name", WORK)
def test_frames_are_decoded_once_and_few_are_held(long_gops, monkeypatch, counts, frames_alive, name):
    truth = clips.play(long_gops)
    hooks.set_stream_batch_bytes(monkeypatch, 5 * truth[0].nbytes)
    hooks.set_cores(monkeypatch, 1)
    result = WORK[name](va.imread(long_gops, chunks=20))
    counts.conversions.clear()
    with dask.config.set({"videoarray.look-ahead": 60 * truth[0].nbytes}):
        np.testing.assert_allclose(result.compute(scheduler="sync"), WORK[name](truth), 1e-9, 1e-9)
    neighbours = 0 if name == "events" else 30
    assert len(counts.conversions) <= 600 + neighbours
    assert max(frames_alive) <= 100


def test_a_window_too_long_for_memory_takes_a_second_decoder(long_gops, monkeypatch, counts, frames_alive):
    truth = clips.play(long_gops)
    hooks.set_stream_batch_bytes(monkeypatch, 5 * truth[0].nbytes)
    hooks.set_cores(monkeypatch, 1)
    x = va.imread(long_gops, chunks=20)
    for function in (np.mean, np.max):
        counts.conversions.clear(), frames_alive.clear()
        with dask.config.set({"videoarray.look-ahead": 30 * truth[0].nbytes}):
            found = function(sliding_window_view(x, 400, 0), axis=-1).compute(scheduler="sync")
        np.testing.assert_array_equal(
            found[::50], function(sliding_window_view(truth, 400, 0)[::50], axis=-1)
        )
        assert len(counts.conversions) <= 600 + 220 and max(frames_alive) <= 50


def test_one_frame_of_the_result_costs_one_window(long_gops, counts):
    frames = va.VideoArray(long_gops).to_xarray()
    for name in ("mean", "max", "std", "median"):
        counts.conversions.clear()
        getattr(frames.rolling(time=21, center=True), name)()[300].compute()
        assert len(counts.conversions) == 21


def test_a_frame_of_a_trial_is_read_alone(long_gops, counts):
    x = va.imread(long_gops)
    for frame in (x[EVENTS][3, 4], (x.reshape(2, 300, *x.shape[1:]) + 1)[1, 7]):
        counts.conversions.clear()
        frame.compute()
        assert len(counts.conversions) == 1


def test_a_job_on_a_rolling_baseline_has_the_frames_labels_and_reads_once(long_gops, tmp_path, counts):
    video, truth = va.VideoArray(long_gops), clips.play(long_gops)
    corrected = centred_background(video.to_dask())
    counts.conversions.clear()
    result = va.map_frames(np.copy, corrected, tmp_path / "rows.zarr", progress=False)
    assert len(counts.conversions) <= 600 * 1.2
    np.testing.assert_allclose(result["result"], centred_background(truth))
    np.testing.assert_array_equal(result["frame"], range(600))
    np.testing.assert_array_equal(result["time"], video.times)

    va.map_frames(np.copy, centred_background(video.to_dask()), tmp_path / "rows.zarr", resume=True)
    frames = video.to_xarray()
    other_window = frames - frames.rolling(time=27, center=True, min_periods=1).mean()
    with pytest.raises(ValueError, match="another"):
        va.map_frames(np.copy, other_window, tmp_path / "rows.zarr", resume=True)


@pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
@pytest.mark.parametrize("function", [np.sum, np.max, np.median, np.argmax])
def test_a_window_has_the_worst_status_of_its_frames(clip, tmp_path, function):
    path = shutil.copy(clip, tmp_path / "damaged.mp4")
    clips.overwrite(path, *clips.packet_spans(path)[49])
    is_damaged = np.isin(np.arange(120), va.VideoArray(path).check(progress=False).damaged)
    assert is_damaged.any()
    for group in (
        lambda x: sliding_window_view(x, 17, 0),
        lambda x: sliding_window_view(x, 17, 0)[::-5],
        lambda x: x.reshape(-1, 8),
    ):
        reduced = function(group(va.imread(path)[:, 0, 0, 0]), axis=-1)
        status = va.map_frames(np.copy, reduced, progress=False)["status"]
        np.testing.assert_array_equal(status > 0, group(is_damaged).any(axis=-1))


def test_a_task_that_gets_no_stream_opens_its_own(long_gops, counts):
    def without_streams(graph, keys, **options):
        """A scheduler that sends every result through pickle, as a cluster may."""
        sent = Callback(posttask=lambda key, value, _, state, __: state["cache"].update({key: copied(value)}))
        with sent:
            return dask.local.get_sync(graph, keys, **options)

    def copied(value):
        return pickle.loads(pickle.dumps(value))

    result = centred_background(va.imread(long_gops, chunks=20)[:200])
    expected = centred_background(clips.play(long_gops)[:200])
    counts.conversions.clear()
    np.testing.assert_allclose(result.compute(scheduler=without_streams), expected)
    assert len(counts.conversions) > 300  # each block has read its window again


@pytest.mark.parametrize("key", [np.s_[..., 1], np.s_[:, 3:9, ::-2], np.s_[:, 2, 5]])
def test_no_whole_frame_waits_for_a_window_of_a_crop(long_gops, monkeypatch, key):
    x, truth = va.imread(long_gops)[5::2][key], clips.play(long_gops)[5::2][key]
    shapes = hooks.shapes_of_decoded_rows(monkeypatch)
    found, expected = (sliding_window_view(frames, 50, 0).sum(axis=-1) for frames in (x, truth))
    np.testing.assert_array_equal(found.compute(), expected)
    assert shapes == {truth.shape[1:]}


def test_bins_are_a_video_with_times(noise, tmp_path):
    video, pixels = noise
    by_reshape = video.to_dask().reshape(-1, 10, 6, 8, 3).max(axis=1)
    by_coarsen = video.to_xarray().coarsen(time=10).max()
    expected = pixels.reshape(-1, 10, 6, 8, 3).max(axis=1)
    for bins, times in ((by_reshape, video.times[9::10]), (by_coarsen, video.times.reshape(-1, 10).mean(1))):
        result = va.map_frames(np.copy, bins, progress=False)
        np.testing.assert_array_equal(result["result"], expected)
        np.testing.assert_array_equal(result["frame"], range(9, FRAMES, 10))
        np.testing.assert_allclose(result["time"], times)
        va.imwrite(tmp_path / "bins.mkv", bins, lossless=True, overwrite=True, progress=False)
        written = va.VideoArray(tmp_path / "bins.mkv")
        np.testing.assert_array_equal(written[:], expected)
        np.testing.assert_allclose(written.times, times - times[0], atol=1e-3)
    np.testing.assert_array_equal(np.concatenate([batch for _, batch in by_reshape.batches(4)]), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(by_reshape)), expected)


def test_to_xarray_of_processed_arrays(noise):
    video, pixels = noise
    x = video.to_dask()
    xr.testing.assert_identical(x.to_xarray(), video.to_xarray())
    motion = np.diff(x[10::2, ..., 0].astype("i2"), axis=0).to_xarray()
    assert motion.dims == ("time", "y", "x") and motion.chunks
    np.testing.assert_array_equal(motion.frame, range(12, FRAMES, 2))
    np.testing.assert_array_equal(motion.time, video.times[12::2])
    assert x.transpose(3, 0, 1, 2).to_xarray().dims == ("channel", "time", "y", "x")
    assert x.transpose(0, 2, 1, 3).to_xarray().dims == ("time", "dim_1", "dim_2", "dim_3")
    assert x[..., 0].reshape(-1, 3, 6, 8).to_xarray().dims == ("time", "lag", "y", "x")
    assert x.mean(axis=(1, 2)).to_xarray().dims == ("time", "dim_1")
    np.testing.assert_array_equal(x.max(axis=(1, 2, 3)).to_xarray(), pixels.max(axis=(1, 2, 3)))
    for timeless in (x[0], x.mean(axis=0), x.map_blocks(abs)):
        with pytest.raises(ValueError, match="has no times"):
            timeless.to_xarray()


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:, [1, 2, 3], [7, 0, -1]],
        np.s_[5:9, [[1], [2]], [0, 3], 1],
        np.s_[:, [1, 2], :, [0, 2]],
        np.s_[3, [1, 2], [4, 5]],
        np.s_[:, 2, [1, 2], [0, 0]],
        np.s_[[40, 3, 3], [1, 2, 5], [4, 0, 7]],
        np.s_[[[9], [8]], :, [4, 0, 7]],
        np.s_[..., None, [1, 2], [0, 1]],
    ],
)
def test_points_of_each_frame(noise, key):
    np.testing.assert_array_equal(noise[0].to_dask(7)[key].compute(), noise[1][key], strict=True)


def test_points_by_xarray(noise):
    lazy = noise[0].to_xarray()
    line = {"y": xr.DataArray([1, 2, 3], dims="along"), "x": xr.DataArray([5, 5, 6], dims="along")}
    assert_close(lazy.isel(line), lazy.compute().isel(line))
    assert_close(lazy.isel(y=[1, 2], x=[3, 4, 5]), lazy.compute().isel(y=[1, 2], x=[3, 4, 5]))


def test_dasks_sliding_window_view_is_unchanged_for_other_arrays():
    windows = da.lib.stride_tricks.sliding_window_view(da.arange(9, chunks=4), 3, automatic_rechunk=False)
    assert type(windows) is da.Array
    np.testing.assert_array_equal(windows, sliding_window_view(np.arange(9), 3))


def test_on_a_cluster(long_gops):
    truth = clips.play(long_gops)
    x = va.imread(long_gops, chunks=20)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        found = dask.compute(*(work(x) for work in WORK.values()))
    with warnings.catch_warnings(action="ignore"):
        for result, work in zip(found, WORK.values(), strict=True):
            np.testing.assert_allclose(result, work(truth), 1e-9, 1e-9)


def test_a_large_result_of_plain_dask_streams_too(long_gops):
    truth = clips.play(long_gops)
    plain = va.imread(long_gops, chunks=20).map_blocks(np.copy)
    with dask.config.set(
        {"videoarray.look-ahead": truth.nbytes // 4, "videoarray.max-read": truth.nbytes // 2}
    ):
        np.testing.assert_array_equal(np.median(plain, axis=0).compute(), np.median(truth, axis=0))
        found, expected = (
            xr.DataArray(x).rolling(dim_0=30, min_periods=1).max().sum(("dim_1", "dim_2"))
            for x in (plain, truth)
        )
        assert "time" not in found.data.to_xarray().coords  # it has rows, which have no times
        np.testing.assert_array_equal(found, expected)


def test_long_groups_have_chunks_as_small_as_the_videos(noise):
    x, values = (frames.reshape(2, 30, 6, 8, 3) for frames in (noise[0].to_dask(3), noise[1]))
    for work in (
        lambda g: g,
        lambda g: np.moveaxis(g // 2, 1, -1),
        lambda g: np.diff(g, axis=1),
        lambda g: g - g.max(axis=1, keepdims=True),
        lambda g: g.mean(axis=0),
        lambda g: g.argmax(axis=1),
    ):
        lazy = work(x)
        assert math.prod(lazy.chunksize) <= 4 * noise[1][0].size
        np.testing.assert_array_equal(lazy, work(values), strict=True)


@pytest.mark.parametrize("chunks", [3, "auto"])
@pytest.mark.parametrize("steps", [2, -2])
def test_a_shift_moves_no_frame_number(noise, steps, chunks):
    frames = noise[0].to_xarray(chunks)
    result = va.map_frames(np.copy, frames - frames.shift(time=steps), progress=False)
    np.testing.assert_array_equal(result["frame"], range(FRAMES))
    np.testing.assert_array_equal(result["result"], frames.compute() - frames.compute().shift(time=steps))


def test_a_single_bin_is_a_video_too(noise):
    video, pixels = noise
    frames = video.to_xarray()[20:30]
    timed = frames.assign_coords(time=pd.to_timedelta(frames.time.values, "s"))
    with xr.set_options(use_flox=False):
        resampled = timed.resample(time="1min").mean()
    for one_bin in (frames.coarsen(time=10).mean(), frames.data.reshape(1, 10, 6, 8, 3).mean(1), resampled):
        result = va.map_frames(np.copy, one_bin, progress=False)
        np.testing.assert_array_equal(result["result"], pixels[20:30].mean(axis=0, keepdims=True))
        assert result["frame"].values.tolist() == [29]


def test_a_job_takes_the_lags_of_any_reduction_of_trials(noise):
    table = np.array([[5], [20], [40]]) + np.arange(4)
    for reduce in (lambda t: np.median(t, axis=0), lambda t: (t - t[:, :1] // 2).max(axis=0)):
        result = va.map_frames(np.copy, reduce(noise[0].to_dask()[table]), progress=False)
        np.testing.assert_array_equal(result["result"], reduce(noise[1][table]))


def test_masked_frame_numbers_are_never_taken_for_real_ones(noise):
    with pytest.raises(IndexError, match="masked"):
        noise[0].to_dask()[np.ma.masked_array([1, 2], [False, True]), [1, 2], [3, 4]]


def test_an_average_of_masked_trials_masks_nan_as_numpy_does(noise):
    video, _ = noise
    numbers = np.ma.masked_less(np.array([[-1], [20]]) + np.arange(3), 0)
    lazy = INPUTS["nan"](video.to_dask())[numbers].mean(axis=0)
    expected = np.ma.masked_array(INPUTS["nan"](video[:])[numbers.filled(0)], video[numbers].mask).mean(
        axis=0
    )
    np.testing.assert_array_equal(lazy.compute().mask, expected.mask)


def test_tasks_with_windows_leave_no_decoders_behind(long_gops):
    windows = sliding_window_view(va.imread(long_gops, chunks=20), 5, 0).max(axis=-1)
    for result in (windows, windows.mean()):
        result.compute(scheduler="sync")
        assert not hooks.idle_decoders()


def test_bins_that_do_not_fit_get_the_error_of_numpy(clip):
    with pytest.raises(ValueError, match="cannot reshape array of size"):
        va.imread(clip)[:115].reshape(-1, 10, 48, 64, 3)
