"""Random chains of operations give what NumPy gives, however the frames are cut into tiles and tasks."""

import operator
import warnings
from functools import partial

import dask
import dask.array as da
import hooks
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import videoarray as va

FRAMES, HEIGHT, WIDTH = 23, 11, 13
DTYPES = ["?", "u1", "i1", "u2", "i2", "i4", "u4", "i8", "f2", "f4", "f8"]
EXACT = "min max any all count_nonzero argmin argmax nanmin nanmax nanargmax ptp".split()  # noqa: SIM905
ROUNDED = "sum mean var std nansum nanmean nanvar nanstd".split()  # noqa: SIM905
KEYWORDS = [
    {"initial": 100},
    {"dtype": "f8"},
    {"where": False},
    {"correction": 1},
    {"mean": 3.0},
    {"out": None},
]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Two videos of noise, with a keyframe every five frames, and their pixels."""
    folder, random = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    pixels = random.integers(256, size=(2, FRAMES, HEIGHT, WIDTH, 3), dtype="u1")
    pixels[:, :, :2] = [[[[0]], [[255]]]]  # ties, and sums that need every bit
    for name, frames in zip("ab", pixels, strict=True):
        va.imwrite(folder / f"{name}.mkv", frames, fps=10, lossless=True, gop=5, progress=False)
    return [va.VideoArray(folder / f"{name}.mkv") for name in "ab"], pixels


@pytest.fixture
def tile_of(monkeypatch):
    return partial(hooks.set_tile_elements, monkeypatch)


def choice(random, options):
    return options[random.integers(len(options))]


def some_axes(random, ndim):
    axes = tuple(int(axis) for axis in np.flatnonzero(random.random(ndim) < 0.4))
    return choice(random, [axes or None, axes or -1, int(random.integers(-ndim, ndim)), 0])


def draw_step(random, value):
    """A function of an array like `value` and of a second video, and two things that it may do.

    It may round differently, and it may be refused for a keyword.
    """
    shape, ndim = value.shape, value.ndim
    axis, other_axis = (int(own) for own in random.integers(ndim, size=2))
    lead, size, dtype = (slice(None),) * axis, shape[axis], choice(random, DTYPES)
    operand_shape = [choice(random, [1, n]) for n in shape[random.integers(ndim + 1) :]]
    operand = random.integers(1, 9, operand_shape).astype(choice(random, ["u1", "i2", "f4", "f8"]))
    scalar = choice(random, [2, 100, 0.5, np.float32(3), True])
    binary = choice(
        random, [operator.add, operator.sub, operator.mul, operator.truediv, operator.gt, np.maximum]
    )
    start, stride = int(random.integers(size)), choice(random, [1, 1, 2, -1, -3])
    rows, mask = random.integers(-size, size, 4), random.random(shape[axis : axis + 2]) < 0.6
    weights, order = random.integers(-2, 3, (shape[-1], 2)), tuple(map(int, random.permutation(ndim)))
    name, axes, keeps = choice(random, EXACT + ROUNDED), some_axes(random, ndim), bool(random.integers(2))
    axes = axis if "arg" in name else axes
    keywords = {} if name in ("count_nonzero", "ptp") else {"keepdims": keeps}
    keywords |= {"ddof": 1} if name in ("var", "nanstd") and keeps and 1 not in shape else {}
    keywords |= choice(random, [{}, {}, {}, *KEYWORDS])
    ufunc_keywords = choice(random, [{"dtype": "f4"}, {"dtype": "f8", "casting": "safe"}, {"order": "F"}])
    infinity, layout = choice(random, [np.inf, np.float32("inf")]), choice(random, "CCF")
    lazily = choice(random, [lambda x, y: y, lambda x, y: da.from_array(y, 4) if hasattr(x, "dask") else y])
    lags = int(random.integers(1, size + 1))
    table = random.integers(size, size=(choice(random, [2, 3]), choice(random, [2, 4])))
    mode = choice(random, ["constant", "constant", "edge", "reflect", "wrap"])
    widths = [(int(keeps), 2) if number in (axis, other_axis) else (0, 0) for number in range(ndim)]
    other_rows = random.integers(shape[other_axis], size=4)
    points = [{axis: rows, other_axis: other_rows}.get(number, slice(None)) for number in range(ndim)]
    keyed = {} if name in ("count_nonzero", "ptp") else {"keepdims": keeps}

    def binned(x):
        count = max(1, min(lags, size // 2))
        return x[(*lead, slice(size // count * count))].reshape(*shape[:axis], -1, count, *shape[axis + 1 :])

    steps = {
        "cast": lambda x, _: (np.nan_to_num(x).clip(0, 100) if x.dtype.kind == "f" else x).astype(dtype),
        "scalar": lambda x, _: binary(x, scalar),
        "scalar first": lambda x, _: binary(scalar, x),
        "operand": lambda x, _: binary(x, lazily(x, operand)),
        "second video": lambda x, y: binary(y, x),
        "itself": lambda x, _: binary(x, abs(x)) + x,
        "shift": lambda x, _: binary(x[(*lead, slice(2, None))], x[(*lead, slice(-2))]),
        "mirror": lambda x, _: binary(x, np.flip(x, axis)),
        "first row": lambda x, _: binary(x, x[:1]),
        "own extreme": lambda x, _: binary(
            x, x.max(axis=(axis, -1) if axis < ndim - 1 else axis, keepdims=True)
        ),
        "nan": lambda x, _: np.where(x % 7 == 3, np.nan, x),
        "infinity": lambda x, _: np.where(x % 11 == 3, infinity, np.where(x % 31 == 5, -np.inf, x)),
        "ufunc keywords": lambda x, _: np.multiply(x, scalar, **ufunc_keywords),
        "int and list": lambda x, _: x[(*lead, rows, ..., -1) if keeps else (0, ..., rows % shape[-1])],
        "distance": lambda x, y: abs(x.astype(dtype if x.dtype.kind == "u" else x.dtype)[::-1] - y[..., :1]),
        "square": lambda x, _: x**2,
        "diff": lambda x, _: np.diff(x, 1 + keeps, axis),
        "slice": lambda x, _: x[(*lead, slice(start, None, stride))],
        "item": lambda x, _: x[(*lead, start)],
        "list": lambda x, _: x[(*lead, rows)],
        "mask": lambda x, _: x[(*lead, mask)],
        "new axis": lambda x, _: x[(*lead, None)],
        "transpose": lambda x, _: x.transpose(order),
        "flatten": lambda x, _: x.reshape(*shape[:axis], -1, order=layout),
        "pad": lambda x, _: np.pad(x, widths, mode),
        "windows": lambda x, _: sliding_window_view(x, min(lags, 4), axis),
        "bins": lambda x, _: binned(x),
        "trials": lambda x, _: x[(*lead, table)],
        "median": lambda x, _: np.median(x, axes, keepdims=keeps),
        "percentiles": lambda x, _: np.percentile(x, [10, 75], axis),
        "points": lambda x, _: x[tuple(points)],
        "stack": lambda x, _: np.stack([x, x], other_axis),
        "concatenate": lambda x, _: np.concatenate([x, x], other_axis),
    }
    rounded = {
        "reduce": lambda x, _: getattr(np, name)(x, axis=axes, **keywords),
        "scaled": lambda x, _: getattr(np, name)(x * 0.5, axis=axes, **keywords),
        "rolling": lambda x, _: getattr(np, name)(sliding_window_view(x, lags, axis), axis=-1, **keyed),
        "binning": lambda x, _: getattr(np, name)(binned(x), axis=axis + 1, **keyed),
        "trial average": lambda x, _: getattr(np, name)(x[(*lead, table)], axis=axis, **keyed),
        "einsum over time": lambda x, _: np.einsum("t...,t...->...", x, x),
        "tensordot over time": lambda x, _: np.tensordot(np.ones(len(x), x.dtype), x, 1),
        "matmul": lambda x, _: x @ weights,
        "vector": lambda x, _: x @ weights[:, 0],
        "tensordot": lambda x, _: np.tensordot(x, weights, 1),
        "einsum": lambda x, _: np.einsum("...c,cd->...d", x, weights),
    }
    kind = choice(
        random, [*steps, *rounded, *["reduce"] * 8, "scaled", "nan", "infinity", "cast", "second video"]
    )
    may_refuse = kind in ("reduce", "scaled") and bool(keywords.keys() - {"keepdims", "ddof"})
    may_refuse |= kind == "ufunc keywords"
    return f"{kind} {name} {axis} {axes} {keywords}", (steps | rounded)[kind], kind in rounded, may_refuse


def assert_like(found, expected, before, may_round):
    """Sums of floats may round otherwise than NumPy's, by what their terms' size allows."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if not may_round or expected.dtype.kind != "f":
        return np.testing.assert_array_equal(found, expected)
    finite = np.isfinite(expected)  # NumPy overflows in the narrow floats, where we need not
    largest = np.abs(before[np.isfinite(before)].astype(float)).max(initial=1)
    floats = [own.dtype for own in (expected, before) if own.dtype.kind == "f"]
    slack = max(float(np.finfo(dtype).eps) for dtype in floats) * 64  # NumPy's steps may be in either
    np.testing.assert_allclose(found[finite], expected[finite], rtol=slack * 8, atol=slack * largest * 8)
    if expected.dtype == float or (expected.dtype == "f4" and largest < 1e15):  # no overflow
        np.testing.assert_array_equal(found[~finite], expected[~finite])


@pytest.mark.parametrize("seed", range(20))
def test_random_chains(videos, tile_of, seed):
    (first, second), pixels = videos
    for case in range(25 * seed, 25 * seed + 25):
        random, done = np.random.default_rng(case), []
        tile_of(choice(random, [50, 100, 170, 1000, 2**17]))
        chunks = choice(random, [2, "gop", 10, "auto"])
        lazy, other, value = first.to_dask(chunks), second.to_dask(chunks), pixels[0]
        while len(done) < 6 and value.ndim and 0 < value.size < 10**5 and value.ndim < 6:
            name, step, may_round, may_refuse = draw_step(random, value)
            done.append(name)
            with warnings.catch_warnings(action="ignore"):
                try:
                    expected = np.asarray(step(value, pixels[1]))
                except (TypeError, ValueError, OverflowError, IndexError):  # such as subtracting truth values
                    continue
                try:
                    if not expected.size:
                        break
                    try:
                        lazy = step(lazy, other)
                    except TypeError as error:
                        if may_refuse and "keyword" in str(error):
                            continue
                        raise
                    if may_round or len(done) == 6:
                        found = np.asarray(lazy.compute(scheduler="sync"))
                        assert_like(found, expected, value, may_round)
                        expected = found  # so that later steps must be equal again
                except Exception as error:
                    error.add_note(f"case {case}: {done}")
                    raise
            value = expected


@pytest.mark.parametrize("tile", [100, 2**17])
@pytest.mark.parametrize("axis", [0, (1, 2), (0, 2), None])
@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "nanvar"])
@pytest.mark.parametrize(
    "floats", [lambda x: x, lambda x: x / np.float32(7) + 1000, lambda x: x / 7, lambda x: x / 7 + 1e9]
)
def test_floats_are_as_close_to_the_exact_value_as_numpys(videos, tile_of, floats, name, axis, tile):
    tile_of(tile)
    function, values = getattr(np, name), floats(videos[1][0][:, 2:])
    found = function(floats(videos[0][0].to_dask("gop")[:, 2:]), axis=axis).compute(scheduler="sync")
    numpys, offset = function(values, axis=axis), values.flat[0] * (name in ("var", "std", "nanvar"))
    exact = function(values.astype(np.longdouble) - offset, axis=axis)
    ours, theirs = (np.abs((own - exact) / exact).max() for own in (found, numpys))
    # Where long doubles are doubles, the exact value is itself a rounding or two off.
    assert found.dtype == numpys.dtype and ours <= max(theirs, 2 * np.finfo(np.result_type(found, 1.0)).eps)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [0, -1, (1, 2), None])
@pytest.mark.parametrize(
    "scaled",
    [
        lambda x: x.astype("f4") / 255,
        lambda x: [0.3, 0.6, 0.1] * x,
        lambda x: x @ [0.3, 0.6, 0.1],
        lambda x: x @ np.full((3, 2), 0.3, "f4"),
        lambda x: x[..., 0, 0] * np.full((2, 1, 1, 1), 0.1),
        lambda x: 7 / (x | 1),
        lambda x: x * np.linspace(1, 2, FRAMES)[:, None, None, None],
    ],
)
def test_sums_of_scaled_integers(videos, scaled, axis, keepdims):
    lazy, values = scaled(videos[0][0].to_dask("gop")), scaled(videos[1][0])
    for function in (np.sum, np.mean):
        found = function(lazy, axis=axis, keepdims=keepdims).compute(scheduler="sync")
        exact = function(values.astype(np.longdouble), axis=axis, keepdims=keepdims).astype(values.dtype)
        numpys = np.abs(function(values, axis=axis, keepdims=keepdims) - exact)
        numpys = (numpys / np.maximum(exact, np.finfo(exact.dtype).tiny)).max()
        np.testing.assert_allclose(found, exact, max(numpys, 4 * np.finfo(values.dtype).eps), strict=True)


def test_results_do_not_depend_on_the_threads(videos, tile_of):
    tile_of(100)
    x = videos[0][0].to_dask("gop") / 7
    results = []
    for threads in (1, 2, 5):
        with dask.config.set({"videoarray.threads": threads, "num_workers": threads}):
            results.append(
                dask.compute(x.std(axis=0), x.mean(), x.var(axis=(1, 2)), (x @ [0.1, 0.2, 0.7]).sum(0))
            )
    for other in results[1:]:
        assert [own.tobytes() for own in other] == [own.tobytes() for own in results[0]]


@pytest.mark.parametrize(("dtype", "frames"), [("?", 255), ("?", 256), ("u1", 257), ("u1", 258), ("i1", 257)])
def test_sums_do_not_overflow_where_a_small_type_would(videos, dtype, frames):
    rows, make = np.arange(frames) // 20, lambda x: (x[:, 1] ^ (127 * (dtype == "i1"))).astype(dtype)
    x, values = make(videos[0][0].to_dask()[rows]), make(videos[1][0][rows])
    for function in (np.sum, np.mean, np.var):
        np.testing.assert_array_equal(function(x, axis=0).compute(), function(values, axis=0), strict=True)


@pytest.mark.parametrize("wide", ["u2", "i2", "i4", "f2", "f8"])
@pytest.mark.parametrize("narrow", ["u1", "i1", "u2"])
def test_absolute_differences_of_widened_integers(videos, narrow, wide):
    def distances(x, y):
        x = (x.astype("u2") * 257).astype(narrow).astype(wide)
        return abs(np.diff(x, axis=0)), abs(y[..., :1] - x), abs(x - x[:1]).max(axis=1)

    with np.errstate(all="ignore"):
        found = dask.compute(*distances(*(video.to_dask() for video in videos[0])), scheduler="sync")
        for own, expected in zip(found, distances(*videos[1]), strict=True):
            np.testing.assert_array_equal(own, expected, strict=True)


@pytest.mark.parametrize("tile", [100, 2**17])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("function", [np.var, np.std, np.nanvar])
def test_the_variance_with_a_value_that_is_not_finite(videos, tile_of, function, odd, dtype, tile):
    tile_of(tile)
    for row in (0, 7, FRAMES - 1):
        is_odd = (np.arange(FRAMES) == row)[:, None, None, None]
        lazy, values = (
            np.where(is_odd, odd, x).astype(dtype) for x in (videos[0][0].to_dask(5), videos[1][0])
        )
        for key, axis in ((np.s_[:], 0), (np.s_[:, :1], 1), (np.s_[row : row + 1], 0), (np.s_[:], (1, 2))):
            with warnings.catch_warnings(action="ignore"):
                found, expected = function(lazy[key], axis=axis).compute(), function(values[key], axis=axis)
            np.testing.assert_allclose(found, expected, 1e-4)


def test_errstate_reaches_the_threads_of_tiles(videos, tile_of, monkeypatch):
    hooks.set_cores(monkeypatch, 4)
    tile_of(100)
    inverse = (1 / videos[0][0].to_dask()).max(axis=(1, 2))
    for scheduler in ("sync", "threads"):
        with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
            inverse.compute(scheduler=scheduler)
        with np.errstate(divide="ignore"), warnings.catch_warnings(action="error"):
            assert np.isinf(inverse.compute(scheduler=scheduler)).all()


@pytest.mark.parametrize(
    "key",
    [
        np.s_[3, :, [1, 2]],
        np.s_[3, ..., [1, 2]],
        np.s_[:, 3, :, [1, 2]],
        np.s_[:, [4, 1], None, 2],
        np.s_[:, 3, ..., [True, False] * 6 + [True], :],
        np.s_[:, 3, [1, 2]],
        np.s_[3, :, [[1, 2], [0, 0]]],
    ],
)
def test_an_int_beside_a_list_gives_numpys_order_of_axes(videos, key):
    x, expected = videos[0][0].to_dask(5), videos[1][0][key]
    for array in (videos[0][0], x, x.rechunk(7), x.persist(), x.map_blocks(abs)):
        np.testing.assert_array_equal(array[key], expected)


def test_xarray_keeps_its_own_order_of_axes(videos):
    chosen = videos[0][0].to_xarray(5).isel(time=3, x=[1, 2])
    np.testing.assert_array_equal(chosen, videos[1][0][3][:, [1, 2]], strict=True)


@pytest.mark.parametrize("shape", [(WIDTH, 3), (FRAMES, 1, 1, 3)])
def test_a_masked_operand_keeps_its_mask(videos, shape):
    x, values = videos[0][0].to_dask(5), videos[1][0]
    numbers = np.arange(np.prod(shape)).reshape(shape) % 4
    for operand in (np.ma.masked_equal(numbers, 1), np.ma.masked_array(numbers)):  # 0 masks a quotient too
        expected = values / operand
        for own in (operand, da.ma.masked_array(da.from_array(numbers), operand.mask)):
            assert (x / own).compute().tolist() == expected.tolist()
    unsaid = da.from_array(numbers).map_blocks(np.ma.masked_equal, 1, meta=np.empty(0, int))
    with pytest.raises(TypeError, match="does not say so"):
        (x + unsaid).compute()
    np.testing.assert_array_equal(
        np.ma.getmask((x + da.ma.masked_array(unsaid)).compute())[0, 0, 0], numbers.flat[:3] == 1
    )


def test_map_overlap_changes_no_value_to_fit_its_dtype(videos):
    x, values = videos[0][0].to_dask(5), videos[1][0]

    def mapped(func, dtype):
        return x.map_overlap(func, {0: 1}, "reflect", dtype=dtype).compute()

    for func, dtype in ((lambda b: b / 255, "u1"), (lambda b: b + 1j, "f8"), (lambda b: b * 1e300, "f4")):
        with pytest.raises(TypeError, match="cannot hold"):
            mapped(func, dtype)
    with pytest.raises(TypeError, match="masked values"):
        x.map_overlap(lambda b: np.ma.masked_less(b, 9), {0: 1}, meta=values[:0]).compute()
    np.testing.assert_array_equal(mapped(lambda b: np.where(b > 9, 255, 0), "u1"), (values > 9) * 255)
    np.testing.assert_array_equal(mapped(lambda b: b / 255, "f4"), (values / 255).astype("f4"), strict=True)


@pytest.mark.parametrize("boundary", ["none", "reflect"])
@pytest.mark.parametrize(
    ("func", "axes"),
    [
        (lambda b: b[..., None], {"new_axis": 4}),
        (lambda b: b[..., None], {"new_axis": -1}),
        (lambda b: b[None, :, None], {"new_axis": [0, 2]}),
        (lambda b: b.max(axis=3)[:, None], {"new_axis": 1, "drop_axis": 3}),
    ],
)
def test_map_overlap_trims_the_right_axes_beside_a_new_one(videos, func, axes, boundary):
    found = videos[0][0].to_dask(5).map_overlap(func, {0: 2, 1: 1}, boundary, dtype="u1", **axes)
    assert found.shape == func(videos[1][0]).shape
    np.testing.assert_array_equal(found.compute(), func(videos[1][0]), strict=True)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2"])
def test_products_of_integers_over_time_wrap_as_numpys(videos, dtype):
    for product in (
        lambda x: np.einsum("thwc->hw", x),
        lambda x: np.einsum(x, [0, 1, 2, 3], x, [0, 1, 2, 3], [3]),
        lambda x: np.tensordot(x, x, ([0, 1], [0, 1])),
        lambda x: x[:, 3, :, 0].T @ x[:, 4, :, 0],
        lambda x: np.matmul(x[:, 3, :, 0].T, x[:, 4, :, 0]),
        lambda x: x[:, 3, 0, 0].dot(x[:, 4, :, 0]),
        lambda x: np.vdot(x[:, 3, 0, 0], x[:, 4, 0, 0]),
    ):
        found, expected = (product(x.astype(dtype)) for x in (videos[0][0].to_dask(5), videos[1][0]))
        assert found.dtype == expected.dtype
        np.testing.assert_array_equal(found.compute(), expected, strict=True)


def test_a_ufunc_computes_in_its_dtype_also_where_dask_does_the_work(videos):
    for part in (lambda x: x[3], lambda x: x.max(axis=0), lambda x: x[:, 5]):
        found, expected = (
            np.multiply(part(x), 100, dtype="f4") for x in (videos[0][0].to_dask(), videos[1][0])
        )
        np.testing.assert_array_equal(found.compute(), expected, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.linalg.norm(x[3, :, :, 0]),
        lambda x: np.linalg.norm(x, 1, axis=0),
        lambda x: np.percentile(x[:, 5, 5, 0], 50),
        lambda x: np.percentile(x.mean(axis=(1, 2, 3)), [10, 99]),
        lambda x: np.vecdot(x, x, dtype="i8"),
    ],
)
def test_where_dask_alone_would_wrap_or_estimate(videos, function):
    np.testing.assert_allclose(
        function(videos[0][0].to_dask(5)).compute(), function(videos[1][0]), strict=True
    )


def test_map_overlap_with_a_negative_axis_or_a_boundary_out_of_range(videos):
    x, values = videos[0][0].to_dask(5), videos[1][0]
    found = x.map_overlap(lambda b: np.roll(b, 1, 0), {-4: 1}, {-4: 7}, dtype="u1").compute()
    np.testing.assert_array_equal(found, np.concatenate([np.full_like(values[:1], 7), values[:-1]]))
    with pytest.raises((ValueError, OverflowError), match="300"):
        x.map_overlap(abs, {0: 1}, 300, dtype="u1").compute()
