"""dask fixes ``array.query-planning`` when it is imported, so these checks run in a process of their own."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import clips
import dask
import dask.array as da
import hooks
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import videoarray as va

GAINS = np.arange(120.0).reshape(-1, 1, 1, 1)


def gains_like(x):
    return da.from_array(GAINS, chunks=7) + 1 if isinstance(x, da.Array) else GAINS + 1


# Each with the most frames that it may convert. Plain dask would convert whole chunks of 12.
EXPRESSIONS = [
    (lambda x: x[30:70].sum(), 40),
    (lambda x: (x / 255)[95], 1),
    (lambda x: np.sqrt(x)[[5, 100]], 2),
    (lambda x: x.mean(axis=0), 120),
    (lambda x: np.abs(np.diff(x.astype("i2"), axis=0))[50:53].sum(axis=(1, 2, 3)), 4),
    (lambda x: (x - x[:3].min(axis=0))[50], 4),
    (lambda x: (x * gains_like(x))[30:32], 2),
    (lambda x: x.reshape(120, -1).argmax(axis=1)[7], 1),
    (lambda x: x[3, :, [1, 2]], 1),
    (lambda x: x[np.array([[1, 2], [65, 66]])], 4),
    (lambda x: x[np.array([[1, 2], [65, 66]])].mean(axis=0), 4),
    (lambda x: sliding_window_view(x, 20, 0).max(axis=-1)[40], 20),
    (lambda x: x.reshape(-1, 4, *x.shape[1:]).mean(axis=1)[3:5], 8),
    (lambda x: x[7:9, [1, 2], [3, 4]], 2),
    (lambda x: x[:24].cumsum(axis=0), 24),
]


def check_under_query_planning(clip, folder):
    assert da.array_expr_enabled()
    truth = clips.play(clip)
    x = va.imread(clip, chunks="gop")
    assert isinstance(x, da.Array)
    counts = hooks.count(pytest.MonkeyPatch())
    with dask.config.set({"videoarray.look-ahead": 1}):
        for number, (expression, most_frames) in enumerate(EXPRESSIONS):
            for compute in (lambda array: array.compute(), lambda array: dask.compute(array)[0]):
                counts.conversions.clear()
                assert_allclose(compute(expression(x)), expression(truth), rtol=1e-3)
                assert len(counts.conversions) <= most_frames, (number, len(counts.conversions))

    assert_array_equal(np.asarray(x[:20]), truth[:20])
    assert_array_equal(da.stack([x[1], x[50]]).compute(), truth[[1, 50]])
    assert_array_equal(pickle.loads(pickle.dumps(x + 1))[9].compute(), truth[9] + 1)
    assert_array_equal(pickle.loads(pickle.dumps(x.max(axis=0))).compute(), truth.max(axis=0))
    assert_array_equal(va.VideoArray(clip).to_xarray().max("time"), truth.max(axis=0))

    frames = va.VideoArray(clip).to_xarray()
    assert_array_equal(frames.rolling(time=3).max()[2:], sliding_window_view(truth, 3, 0).max(axis=-1))

    sums = va.apply(lambda batch: batch.sum(axis=(1, 2, 3)), x - x.min(axis=0))
    expected = (truth - truth.min(axis=0)).sum(axis=(1, 2, 3))
    assert_array_equal(va.map_frames(np.copy, sums, progress=False)["result"], expected)
    va.imwrite(folder / "copy.tif", x.rechunk(30), progress=False)
    assert_array_equal(va.VideoArray(folder / "copy.tif")[:], truth)


def test_the_evaluator_works_under_query_planning(clip, tmp_path):
    tests = Path(__file__).parents[1]
    paths = os.pathsep.join([str(tests), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True", "PYTHONPATH": paths}
    subprocess.run([sys.executable, __file__, clip, tmp_path], env=environment, check=True)


if __name__ == "__main__":
    check_under_query_planning(Path(sys.argv[1]), Path(sys.argv[2]))
