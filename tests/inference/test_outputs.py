"""Masks in what `func` returns, and names that some filesystems take for one."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import videoarray as va


def run(output, clip, store=None):
    return va.map_frames(lambda batch: output, clip, store, frames=slice(3), progress=False)


FORMS = {
    "array": lambda values: values,
    "dict": lambda values: {"result": values},
    "scalars": list,
    "ragged": lambda values: [values[:2], values[:0], values[2:]],
    "nested": lambda values: [[values[:1], values[1:2]], [], [values[2:]]],
    "nested scalars": lambda values: [list(values[:2]), [], list(values[2:])],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_a_masked_float_becomes_nan(clip, tmp_path, form, dtype):
    values = np.ma.array([1, 2, 3], dtype, mask=[0, 1, 0])
    result = run(FORMS[form](values), clip, tmp_path / "out")["result"]
    assert_array_equal(result.values.ravel(), np.array([1, np.nan, 3], dtype), strict=True)
    assert values.data[1] == 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool"])
def test_other_masked_values_are_refused(clip, form, dtype):
    with pytest.raises(TypeError, match=rf"'result' for frame.* masked values of dtype {dtype}.*filled"):
        run(FORMS[form](np.ma.array([1, 2, 3], dtype, mask=[0, 1, 0])), clip)


def test_a_mask_that_hides_nothing_loses_nothing(clip):
    assert run(np.ma.array([1, 2, 3], mask=False), clip)["result"].values.tolist() == [1, 2, 3]


def test_a_batch_of_masked_scalars_alone_is_nan(clip):
    assert np.isnan(run([np.ma.masked] * 3, clip)["result"]).all()


@pytest.mark.parametrize(
    "keys",
    [
        *(["Time"], ["FRAME"], ["status."], ["time "], ["Zarr.json"], ["zarr.json."]),
        *(["x", "X"], ["x", "x."], ["x", "x "], ["x", "X_frame"], ["x_Frame", "x"], ["x.", "x._frame"]),
        *(["\u00c5", "\u212b"], ["\uac00", "\u1100\u1161"], ["x.", "x_frame", "x._FRAME"]),
    ],
    ids=ascii,
)
def test_names_that_are_one_folder_somewhere_are_refused(clip, keys):
    with pytest.raises(ValueError, match=r"func must not use.*Rename"):
        run({key: [np.ones(2)] * 3 for key in keys}, clip)


def test_names_that_only_look_alike_are_kept(clip, tmp_path):
    keys = ["X", "x_frame", "Times", "y.", "x_row"]
    assert set(run(dict.fromkeys(keys, np.ones(3)), clip, tmp_path / "out")) == {*keys, "status"}
