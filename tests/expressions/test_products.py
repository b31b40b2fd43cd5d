"""Products over time, over the tiles of a frame and with sparse matrices give what NumPy and SciPy give."""

import tracemalloc

import dask
import dask.array as da
import hooks
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from distributed import Client

import videoarray as va

FRAMES, HEIGHT, WIDTH = 37, 16, 7
PIXELS = HEIGHT * WIDTH * 3
DTYPES = ["?", "u1", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", "c8"]
SPARSE_FORMATS = ["csr", "csc", "coo", "bsr", "lil", "dok"]


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """The path of a video of noise with a keyframe every 20 frames, and its pixels."""
    path = tmp_path_factory.mktemp("noise") / "noise.mkv"
    pixels = np.random.default_rng(0).integers(256, size=(FRAMES, HEIGHT, WIDTH, 3), dtype="u1")
    va.imwrite(path, pixels, fps=10, lossless=True, gop=20, progress=False)
    return path, pixels


def choice(random, options):
    return options[random.integers(len(options))]


def flat(x):
    return x.reshape(len(x), -1)


def as_dtype(x, dtype):
    """Values that use every bit of an integer, and small whole floats, whose products have no rounding."""
    kind = np.dtype(dtype).kind
    if kind == "b":
        return x > 250
    if kind in "fc":
        return (x % 3).astype(dtype)
    return x.astype(dtype) * np.array(0x0101010101010101).astype(dtype)


def assert_same(found, expected, drawn):
    """Integers must be equal. Floats may differ by the rounding of the largest terms, which can cancel."""
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(found, expected, strict=True, err_msg=repr(drawn))
        return
    largest = np.max(abs(expected), where=np.isfinite(expected), initial=0)
    tolerance = 20 * np.finfo(expected.dtype).eps * largest
    np.testing.assert_allclose(found, expected, 0, tolerance, strict=True, err_msg=repr(drawn))


def draw_product(random):
    """A function of a video that has a product, in NumPy's forms, and what was drawn."""
    dtype, weights_dtype = choice(random, DTYPES), choice(random, DTYPES)
    columns = choice(random, [1, 3, 16])
    is_lazy = random.random() < 0.3
    selection = choice(
        random, [np.s_[:], np.s_[:], np.s_[::-2], np.s_[3:4], random.integers(FRAMES, size=21)]
    )
    keywords = choice(random, [{}, {}, {}, {"dtype": "i2", "casting": "unsafe"}])
    seed = random.integers(2**32)

    def w(x, *shape):
        values = as_dtype(np.random.default_rng(seed).integers(256, size=shape, dtype="u1"), weights_dtype)
        return da.from_array(values, 9) if is_lazy and isinstance(x, da.Array) else values

    forms = {
        "weights first": lambda x: np.tensordot(w(x, len(x)), x, 1),
        "weights last": lambda x: np.tensordot(x, w(x, columns, len(x)), (0, 1)),
        "time and width": lambda x: np.tensordot(x, w(x, WIDTH, columns, len(x)), ([2, 0], [0, 2])),
        "x.T @ w": lambda x: flat(x).T @ w(x, len(x), columns),
        "w @ x": lambda x: w(x, columns, len(x)) @ flat(x),
        "vector @ x": lambda x: w(x, len(x)) @ flat(x),
        "stacks": lambda x: x.transpose(3, 1, 2, 0) @ w(x, HEIGHT, len(x), columns),
        "dot": lambda x: np.dot(x.T, w(x, len(x))),
        "dot method": lambda x: flat(x).T.dot(w(x, len(x), columns)),
        "inner": lambda x: np.inner(w(x, columns, len(x)), x.T),
        "squares": lambda x: np.einsum("tijc,tijc->ijc", x, x, **keywords),
        "neighbours": lambda x: np.einsum("t...,t...->...", x[:, 1:], x[::-1, :-1], **keywords),
        "channels": lambda x: np.einsum("tijc,tijd", x, x, **keywords),
        "rows by rows": lambda x: np.einsum("ti,tk->ki", x[:, :, 0, 0], x[:, :, 0, 0], **keywords),
        "three": lambda x: np.einsum("tijc,t,ij->c", x, w(x, len(x)), w(x, HEIGHT, WIDTH), **keywords),
        "broadcast": lambda x: np.einsum("tijc,tijc->ji", x, w(x, len(x), 1, WIDTH, 1), **keywords),
        "optimized": lambda x: np.einsum(
            "ti,tk,kc->ic", x[:, :, 0, 0], flat(x), w(x, PIXELS, 2), optimize=isinstance(x, da.Array)
        ),
        "one factor": lambda x: np.einsum("tijc->ci", x, **keywords),
        "sublists": lambda x: np.einsum(x, [0, ..., 30], w(x, len(x)), [0], [30, ...]),
        "a number": lambda x: x[:, 0, 0, 0] @ x[:, 1, 1, 1],
        "covariance": lambda x: flat(x).T @ flat(x),
        "x.T @ (x @ w)": lambda x: flat(x).T @ (flat(x) @ w(x, PIXELS, columns)),
        "basis": lambda x: flat(x) @ w(x, PIXELS, columns),
        "basis of images": lambda x: np.einsum("kij,tijc->ckt", w(x, columns, HEIGHT, WIDTH), x),
    }
    name = choice(random, list(forms))
    drawn = (name, dtype, weights_dtype, columns, is_lazy, selection, keywords)
    return lambda x, cast=None: forms[name](as_dtype(x[selection], dtype).astype(cast or dtype)), drawn


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning", "ignore:overflow")
@pytest.mark.parametrize("tile_elements", [64, 700, 2**19])
def test_random_products_equal_numpys(noise, monkeypatch, tile_elements):
    path, pixels = noise
    hooks.set_tile_elements(monkeypatch, tile_elements)
    x = va.imread(path)
    random = np.random.default_rng(tile_elements)
    for _ in range(45):
        product, drawn = draw_product(random)
        lazy, expected = product(x), product(pixels)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype), drawn
        found = lazy.compute()
        if expected.dtype.kind in "fc" and not np.array_equal(found, expected):  # it must then be no worse
            exact = product(pixels, np.clongdouble)
            assert found.dtype == expected.dtype
            rounding = 20 * np.finfo(expected.dtype).eps * abs(exact).max()
            assert abs(found - exact).max() <= abs(expected - exact).max() + rounding, drawn
        else:
            assert_same(found, expected, drawn)


def labelled(x):
    return xr.DataArray(x, dims=("time", "y", "x", "channel"))


def with_nan(x):
    return np.where(x > 240, np.nan, x.astype("f4"))


COSINE = np.cos(np.arange(120) / 9)
BY_TIME = xr.DataArray(COSINE + 2, dims="time")
TRIALS = scipy.sparse.csr_array(np.eye(4)[np.arange(120) % 4])
OVER_TIME = {
    "tensordot": lambda x: np.tensordot(COSINE, x, 1),
    "lazy weights": lambda x: (da.from_array(COSINE, 50) if isinstance(x, da.Array) else COSINE) @ flat(x),
    "weights from the video": lambda x: flat(x).T @ x.mean(axis=(1, 2)),
    "one frequency": lambda x: np.tensordot(np.exp(1j * np.arange(120)), x, 1),
    "squares": lambda x: np.einsum("tijc,tijc->ij", x, x, dtype="u4"),
    "average": lambda x: np.average(x, 0, COSINE + 2),
    "sparse": lambda x: flat(x).T @ TRIALS,
    "xarray's dot": lambda x: xr.dot(labelled(x), BY_TIME).data,
    "weighted mean": lambda x: labelled(x).weighted(BY_TIME).mean("time").data,
    "weighted mean with NaN": lambda x: labelled(with_nan(x)).weighted(BY_TIME).mean("time").data,
}


@pytest.mark.parametrize("name", OVER_TIME)
def test_a_product_over_time_decodes_once_and_puts_no_frames_in_the_graph(clip, truth, counts, name):
    lazy = OVER_TIME[name](va.imread(clip, chunks=60))
    counts.conversions.clear()
    sizes = []
    with dask.callbacks.Callback(posttask=lambda key, result, *_: sizes.append(dask.sizeof.sizeof(result))):
        found = lazy.compute()
    np.testing.assert_allclose(found, OVER_TIME[name](truth), 1e-9, 1e-9, strict=True)
    assert len(counts.conversions) == len(truth)
    assert max(sizes) < truth[:60].nbytes


def test_the_terms_of_a_product_are_never_all_in_memory(clip, truth):
    weights = np.random.default_rng(0).random((120, 20))
    lazy = flat(va.imread(clip)).T @ weights
    tracemalloc.start()
    try:
        found = lazy.compute(scheduler="sync")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        hooks.stop_tracing_memory()
    assert peak < 20 * found.nbytes
    np.testing.assert_allclose(found, flat(truth).T @ weights)


def test_a_randomised_svd_takes_three_passes(clip, truth, counts, monkeypatch):
    hooks.set_tile_elements(monkeypatch, 2**14)
    x = flat(va.imread(clip)).astype("f4")
    omega = np.random.default_rng(0).standard_normal((x.shape[1], 40))
    counts.conversions.clear()
    basis, _ = np.linalg.qr((x.T @ (x @ omega)).compute())
    basis, _ = np.linalg.qr((x.T @ (x @ basis)).compute())
    _, values, vectors = np.linalg.svd((x @ basis).compute(), full_matrices=False)
    assert len(counts.conversions) == 3 * len(truth)

    _, true_values, true_vectors = np.linalg.svd(flat(truth).astype(float), full_matrices=False)
    np.testing.assert_allclose(values[:3], true_values[:3], rtol=1e-5)
    assert abs(vectors[0] @ basis.T @ true_vectors[0]) == pytest.approx(1)


def test_floats_are_summed_in_double_precision(noise):
    path, pixels = noise
    weights = np.random.default_rng(0).standard_normal(FRAMES).astype("f4")
    found = np.tensordot(weights, va.imread(path), 1).compute()
    np.testing.assert_array_equal(
        found, np.tensordot(weights.astype(float), pixels, 1).astype("f4"), strict=True
    )


@pytest.mark.parametrize("frames", [np.s_[:], np.s_[:21]], ids=["all", "a last step of one frame"])
def test_nan_and_infinity_spread_even_through_a_weight_of_zero(noise, frames):
    path, pixels = noise
    weights = np.arange(FRAMES)[frames] % 4 * (-1.0) ** np.arange(FRAMES)[frames]

    def product(x):
        spoilt = np.where(x[frames] > 250, np.inf, with_nan(255 - x[frames] // 8 * 8 - 14))
        return np.einsum(
            "t,t...->...", weights, np.where(x[frames] > 8, np.nan_to_num(spoilt, posinf=np.inf), spoilt)
        )

    with np.errstate(invalid="ignore"):
        found, expected = product(va.imread(path)).compute(), product(pixels)
    assert all(test(expected).any() for test in (np.isnan, np.isposinf, np.isneginf, np.isfinite))
    np.testing.assert_array_equal(found, expected, strict=True)


def test_lengths_that_numpy_refuses_are_refused(noise):
    x = va.imread(noise[0])
    for product in (lambda: np.tensordot(np.ones(5), x, 1), lambda: flat(x).T @ np.ones((5, 2))):
        with pytest.raises(ValueError):
            product().compute()
    with pytest.raises(ValueError, match=rf"{PIXELS}.*5"):
        flat(x) @ scipy.sparse.eye_array(5)


def draw_sparse(random, length, dtype):
    """A matrix with so many rows, in any format. It has an empty column, duplicates and stored zeros."""
    count = choice(random, [0, 40, 40, 40])
    data = as_dtype(random.integers(256, size=count, dtype="u1"), dtype)
    places = (random.integers(12, size=count) * (length // 12), random.choice([0, 1, 3], count))
    kind = choice(random, [scipy.sparse.coo_array, scipy.sparse.coo_matrix])
    return kind((data, places), shape=(length, 5)).asformat(choice(random, SPARSE_FORMATS))


SPARSE_FORMS = {
    "traces": (PIXELS, lambda x, matrix: flat(x) @ matrix),
    "on the left": (PIXELS, lambda x, matrix: matrix.T @ flat(x).T),
    "over time": (FRAMES, lambda x, matrix: flat(x).T @ matrix),
    "over time, on the left": (FRAMES, lambda x, matrix: matrix.T @ flat(x)),
    "one frame": (PIXELS, lambda x, matrix: matrix.T @ flat(x)[5]),
    "after plain dask": (PIXELS, lambda x, matrix: flat(np.roll(x, 1, 0)) @ matrix),
    "a vector": (PIXELS, lambda x, matrix: flat(x) @ scipy.sparse.coo_array(matrix.toarray()[:, 0])),
}


@pytest.mark.filterwarnings("ignore:overflow encountered in scalar")  # in SciPy's own product
@pytest.mark.parametrize("name", SPARSE_FORMS)
def test_random_sparse_products_equal_scipys(noise, monkeypatch, name):
    path, pixels = noise
    length, product = SPARSE_FORMS[name]
    x = va.imread(path)
    random = np.random.default_rng(len(name))
    for _ in range(10):
        hooks.set_tile_elements(monkeypatch, choice(random, [200, 2**19]))
        matrix = draw_sparse(random, length, choice(random, ["?", "u1", "i1", "i8", "f4", "f8", "c8"]))
        dtype = choice(random, ["?", "u1", "u2", "i4", "f4", "f8"])
        lazy, expected = (
            product(with_nan(y) if dtype == "f4" else as_dtype(y, dtype), matrix) for y in (x, pixels)
        )
        assert isinstance(lazy, da.Array)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        assert_same(lazy.compute(), expected, matrix)


def test_a_diagonal_matrix_and_more_axes(noise):
    path, pixels = noise
    matrix = scipy.sparse.diags_array([1.0, -2.0], offsets=[0, 1], shape=(HEIGHT, HEIGHT))
    found = (matrix @ va.imread(path)[..., 0]).compute()
    np.testing.assert_array_equal(found, matrix.toarray() @ pixels[..., 0], strict=True)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_array, scipy.sparse.csc_matrix])
def test_a_sparse_matrix_on_the_left_loads_nothing(clip, truth, counts, kind):
    cells = kind(scipy.sparse.random_array((truth[0].size, 6), density=0.01, random_state=0))
    x = va.imread(clip)
    counts.conversions.clear()
    traces = cells.T @ flat(x).T
    assert not counts.conversions
    np.testing.assert_allclose(traces[:, 50].compute(), cells.T @ truth[50].ravel())
    assert len(counts.conversions) == 1


def test_the_star_of_a_sparse_matrix_is_still_its_product(noise):
    path, pixels = noise
    cells = scipy.sparse.csr_matrix(np.eye(PIXELS)[:4])
    np.testing.assert_array_equal(cells * flat(va.imread(path)).T, flat(pixels).T[:4])


def test_a_job_on_traces_resumes_only_with_the_same_cells(noise, tmp_path):
    path, pixels = noise
    cells = scipy.sparse.random_array((PIXELS, 4), density=0.1, random_state=0, format="csr")

    def job(matrix):
        traces = flat(va.imread(path)) @ matrix
        return va.map_frames(
            lambda batch: {"trace": batch}, traces, tmp_path / "out.zarr", resume=True, progress=False
        )

    for matrix in (cells, cells.tocsc()):
        np.testing.assert_allclose(job(matrix)["trace"], flat(pixels) @ cells)
    for other in (cells * 2, cells[:, ::-1], cells[::-1]):
        with pytest.raises(ValueError, match="same operations and operands"):
            job(other)


def test_products_on_a_cluster(clip, truth):
    cells = scipy.sparse.random_array((truth[0].size, 6), density=0.1, random_state=0)
    omega = np.random.default_rng(0).random((truth[0].size, 3))
    products = [*OVER_TIME.values(), lambda x: flat(x) @ cells, lambda x: flat(x).T @ (flat(x) @ omega)]
    x = va.imread(clip)
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None):
        results = dask.compute(*(product(x) for product in products))
    for product, found in zip(products, results, strict=True):
        np.testing.assert_allclose(found, product(truth), 1e-9, 1e-9, strict=True)
