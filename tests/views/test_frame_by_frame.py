"""A selection passes through whatever works frame by frame, and all else is plain dask and right."""

import operator
import pickle
from functools import reduce

import clips
import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import videoarray as va

BACKGROUND = np.random.default_rng(0).random((48, 64, 3)) * 255
WEIGHTS = np.array([0.3, 0.6, 0.1])
GAINS = np.linspace(1, 2, 120)


@pytest.fixture
def converted(counts):
    """A list that grows by one for each frame that is turned into an array."""
    return counts.conversions


OPERATIONS = {
    "background": lambda x: abs(x.astype("f4") - BACKGROUND) > 20,
    "reflected": lambda x: BACKGROUND - (255 - x),
    "ufunc": lambda x: np.maximum(np.sqrt(x.astype("f4")), 3),
    "dask's ufunc": lambda x: (da if isinstance(x, da.Array) else np).sqrt(x / 2),
    "clip": lambda x: np.clip(x.clip(10, 200), 20, 100),
    "where": lambda x: np.where(x > 100, x, BACKGROUND),
    "channels": lambda x: x @ WEIGHTS,
    "matrix": lambda x: x @ np.eye(3)[::-1],
    "reductions": lambda x: x.mean(axis=-1).max(axis=1) + np.sum(x, axis=(1, 3)),
    "crop": lambda x: (x / 2)[:, 5:20, ::2, 0],
    "list of channels": lambda x: (x / 2)[..., [2, 0]],
    "a row for each frame": lambda x: x * GAINS[:, None, None, None],
    "a dask row for each frame": lambda x: x * da.from_array(GAINS, 7)[:, None, None, None],
    "own mean": lambda x: x - x.mean(axis=(1, 2), keepdims=True),
    "channels first": lambda x: np.moveaxis(x, -1, 1),
    "differences across": lambda x: np.diff(np.diff(x.astype("i2"), axis=1), 2),
    "differences with an edge": lambda x: np.diff(x, axis=2, prepend=0),
    "bouts": lambda x: np.concatenate([x[100:], x[:100]]),
    "reshape": lambda x: (x / 2).reshape(len(x), -1, 3).max(axis=1),
    "blocks of pixels": lambda x: np.reshape(x, (-1, 24, 2, 32, 2, 3)).mean(axis=(2, 4)),
    "tensordot": lambda x: np.tensordot(x, BACKGROUND[..., 0], axes=([1, 2], [0, 1])),
    "einsum": lambda x: np.einsum("thwc,hw,c->tc", x, BACKGROUND[..., 0], WEIGHTS),
    "mask of pixels": lambda x: x[:, BACKGROUND[..., 0] > 100],
    "a thousand operations": lambda x: reduce(lambda y, step: y + step % 2, range(1000), x),
    "side by side": lambda x: np.concatenate([x, 255 - x], axis=2),
}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_selection_reads_only_its_frames(clip, truth, converted, name, fuse):
    lazy, expected = OPERATIONS[name](va.imread(clip, chunks=30)), np.asarray(OPERATIONS[name](truth))
    for key, count in [(50, 1), ([99, 3, 99], 2), (np.s_[10:70:20], 3), (np.array([[1, 2], [60, 61]]), 4)]:
        converted.clear()
        with dask.config.set({"optimization.fuse.active": fuse}):
            np.testing.assert_allclose(lazy[key].compute(), expected[key], rtol=1e-6, strict=True)
        assert len(converted) == count
    converted.clear()
    np.testing.assert_allclose(pickle.loads(pickle.dumps(lazy))[7].compute(), expected[7], rtol=1e-6)
    assert len(converted) == 1


def test_operands_may_be_other_videos_and_other_frames(clip, long_gops, truth, converted):
    x, other = va.imread(clip), va.imread(long_gops)[200:320]
    expected = truth[51] - truth[50] + clips.play(long_gops)[251]
    np.testing.assert_array_equal((x[1:] - x[:-1] + other[1:])[50].compute(), expected)
    assert len(converted) == 3


@pytest.mark.parametrize("way", ["to_xarray", "chunks={}"])
@pytest.mark.parametrize(
    "operation",
    [
        lambda x: abs(x.astype("f4") - xr.DataArray(BACKGROUND, dims=x.dims[1:])) > 20,
        lambda x: xr.DataArray(BACKGROUND, dims=x.dims[1:]) - x,
        lambda x: np.sqrt(x / 2).clip(1, 9),
        lambda x: x.where(x > 100, 0),
        lambda x: xr.where(x > 100, 1, x),
        lambda x: (x / 2).mean("channel").max("x"),
        lambda x: x.isel(y=slice(5, 9)).sum(("y", "x")),
        lambda x: x * xr.DataArray(GAINS, dims="time"),
        lambda x: x @ xr.DataArray(WEIGHTS, dims="channel"),
        lambda x: (x / 2).transpose("channel", ...),
    ],
)
def test_xarrays_forms_read_only_their_frames(clip, converted, way, operation):
    video = va.VideoArray(clip)
    frames = video.to_xarray() if way == "to_xarray" else xr.open_dataarray(clip, chunks={})
    expected = operation(video.to_xarray().compute())
    for key, count in [(50, 1), ([99, 3], 2)]:
        converted.clear()
        xr.testing.assert_allclose(operation(frames).isel(time=key).compute(), expected.isel(time=key))
        assert len(converted) == count


@pytest.mark.parametrize("chunks", [None, {}])
def test_trials_by_lags_read_those_frames_alone(clip, truth, converted, chunks):
    numbers = np.array([[10], [70], [12]]) + np.arange(-2, 3)
    times = xr.DataArray(numbers / 30, dims=("trial", "lag"))
    frames = xr.open_dataarray(clip, chunks=chunks)
    found = frames.sel(time=times, method="nearest")
    assert found.dims == ("trial", "lag", "y", "x", "channel")
    np.testing.assert_array_equal(found, truth[numbers])
    assert len(converted) == len(np.unique(numbers))
    np.testing.assert_array_equal(
        found.isel(lag=1, x=[3, 1], channel=0), truth[numbers][:, 1, ..., 0][..., [3, 1]]
    )
    np.testing.assert_array_equal(frames.isel(time=(times * 30).round().astype(int), y=3), truth[numbers, 3])


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: np.isclose(x, BACKGROUND, atol=np.array([10, 20, 30.0]))[5:9],
        lambda x: np.einsum("thwc,t->thw", x, list(range(120)))[7],
        lambda x: np.concatenate([x[:, 0, :, 0], [[n] for n in range(120)]], 1)[7],
        lambda x: np.diff(x[:, 0, :, 0], axis=1, prepend=[[n] for n in range(120)])[7],
        lambda x: x[3, :, np.array([[1, 2], [5, 0]])],
        lambda x: x[:9, np.array([[1, 2], [5, 0]]), :, 1],
    ],
)
def test_lists_tolerances_and_tables_are_as_in_numpy(clip, truth, operation):
    found = operation(va.imread(clip, chunks=12)).compute()
    assert type(found) is np.ndarray
    np.testing.assert_array_equal(found, operation(truth), strict=True)


def test_the_memory_guard_covers_derived_arrays(clip, counts):
    x = va.imread(clip)
    counts.packets.clear()
    with dask.config.set({"videoarray.max-read": "2MB"}):
        for derived in (x.astype("f4") - BACKGROUND, va.apply(np.float64, x)):
            with pytest.raises(MemoryError):
                np.asarray(derived)
    assert len(counts.packets) < 12


def test_an_operand_that_changes_later_changes_nothing(clip, truth):
    background, x = BACKGROUND.copy(), va.imread(clip)
    difference = x - background
    background[:], x[5] = 0, 0
    np.testing.assert_array_equal(difference[5].compute(), truth[5] - BACKGROUND)


def test_results_can_be_written_in_place(clip, truth):
    x = va.imread(clip).astype("f4")
    x += 1
    np.multiply(x, 2, out=x)
    np.testing.assert_array_equal(x[5].compute(), (truth[5].astype("f4") + 1) * 2)


def blockwise(function):
    def run(x):
        return (
            x.rechunk({0: -1}).map_blocks(function, dtype=x.dtype) if isinstance(x, da.Array) else function(x)
        )

    return run


@st.composite
def step(draw, shape):
    """A function that works on both kinds of array, if they have this shape."""
    ndim = len(shape)
    axis, other = draw(st.integers(0, ndim - 1)), draw(st.integers(-ndim, ndim - 1))
    lead, size = (slice(None),) * axis, shape[axis]
    numbers = st.integers(-size, size - 1)
    operand_shape = [draw(st.sampled_from([1, n])) for n in shape[draw(st.integers(0, ndim)) :]]
    operand = np.arange(np.prod(operand_shape)).reshape(operand_shape) % 7
    operate = draw(st.sampled_from([operator.add, operator.mul, operator.sub, np.maximum]))
    key = draw(
        numbers
        | st.slices(size)
        | st.lists(numbers, min_size=1, max_size=5)
        | st.lists(st.booleans(), min_size=size, max_size=size).map(np.array)
        | st.lists(numbers, min_size=4, max_size=4).map(lambda items: np.reshape(items, (2, 2)))
    )
    keep, order = draw(st.booleans()), draw(st.permutations(range(ndim)))
    steps = {
        "select": lambda x: x[(*lead, key)],
        "select again": lambda x: x[(*lead, key, ...)],
        "new axis": lambda x: x[(*lead, None)],
        "operand": lambda x: operate(x, operand),
        "operand first": lambda x: operate(operand, x),
        "reversed self": lambda x: operate(x, x[(*lead, slice(None, None, -1))]),
        "own row": lambda x: operate(x, x[0]),
        "own maximum": lambda x: x - x.max(axis=other, keepdims=True),
        "outer": lambda x: x[None] - x[:2, None],
        "sum": lambda x: x.sum(axis=other, keepdims=keep),
        "argmax": lambda x: np.argmax(x, axis=other),
        "where": lambda x: np.where(operand > 2, x, 1),
        "cumsum": lambda x: np.cumsum(x, axis=other),
        "diff": lambda x: np.diff(x, axis=other),
        "flip": lambda x: np.flip(x, other),
        "roll": lambda x: np.roll(x, 2, other),
        "repeat": lambda x: np.repeat(x, 2, axis=axis),
        "transpose": lambda x: x.transpose(order),
        "moveaxis": lambda x: np.moveaxis(x, axis, other),
        "stack": lambda x: np.stack([x, x + 1], axis=other),
        "concatenate": lambda x: np.concatenate([x, x * 2], other),
        "matmul": lambda x: x @ np.arange(shape[-1] * 2).reshape(-1, 2),
        "matmul vector": lambda x: x @ np.arange(shape[-1]),
        "vector matmul": lambda x: np.arange(shape[-min(2, ndim)]) @ x,
        "dot": lambda x: x.dot(np.arange(shape[-1])),
        "map_blocks": blockwise(lambda block: block[::-1]),
    }
    return steps[draw(st.sampled_from(list(steps)))]


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_chains_of_operations_and_selections_are_as_in_numpy(clip, data):
    video = va.VideoArray(clip, height=3, width=4)
    lazy = video.to_dask(data.draw(st.sampled_from([5, "gop", "auto"])))[8:26].astype(int)
    expected = video[8:26].astype(int)
    for _ in range(data.draw(st.integers(1, 5))):
        if expected.ndim and 0 < expected.size < 20_000 and expected.ndim < 6:
            function = data.draw(step(expected.shape))
            lazy, expected = function(lazy), function(expected)
    if expected.ndim and expected.size:
        key = (*[slice(None)] * data.draw(st.integers(0, expected.ndim - 1)), -1)
        np.testing.assert_array_equal(lazy[key].compute(scheduler="sync"), expected[key], strict=True)
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected, strict=True)
