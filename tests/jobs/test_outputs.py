"""Masks in what `func` returns, and names that some filesystems take for one."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import xarray as xr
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


@pytest.fixture(params=["memory", "store"])
def store(request, tmp_path):
    return tmp_path / "out" if request.param == "store" else None


def same_in_zarr(result, store):
    if store:
        xr.testing.assert_equal(xr.open_zarr(store), result)
        xr.testing.assert_identical(va.open_results(store), result)


@pytest.mark.parametrize("form", [list, np.array, pd.Series])
def test_strings(clip, store, form):
    result = run({"label": form(["", "mäuse 🐭", "a" * 99]), "words": [["a", "bc"], [], ["d"]]}, clip, store)
    assert result["label"].values.tolist() == ["", "mäuse 🐭", "a" * 99]
    assert result["words"].values.tolist() == ["a", "bc", "d"] and result["words_frame"].values.tolist() == [
        0,
        0,
        2,
    ]
    same_in_zarr(result, store)


@pytest.mark.parametrize("key", [None, "found"])
def test_the_keys_of_a_dict_for_each_frame_share_one_dimension(clip, store, key):
    found = [{"boxes": np.ones((n, 4)), "labels": ["fly"] * n, "count": n} for n in (2, 0, 1)]
    result, prefix = run({key: found} if key else found, clip, store), f"{key}_" if key else ""
    assert result[f"{prefix}boxes"].dims[0] == result[f"{prefix}labels"].dims[0] == f"{key or 'result'}_row"
    assert result[f"{key or 'result'}_frame"].values.tolist() == [0, 0, 2] and result[
        f"{prefix}count"
    ].dims == ("time",)
    same_in_zarr(result, store)


def detections(batch, *, frames):
    """As a pipeline of transformers gives them. Only a few frames have any."""
    return [
        [
            {"score": n / 8, "label": "fly", "box": {"xmin": at, "ymin": n}, "size": (at, 2)}
            for at in range(n % 3)
        ]
        if 30 < n < 34
        else []
        for n in frames.tolist()
    ]


@pytest.mark.parametrize("call", [va.map_frames, va.map_videos])
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_list_of_dicts_for_each_frame_is_a_list_of_detections(clip, store, call, concurrency):
    result = call(detections, clip, store, batch_size=4, concurrency=concurrency, progress=False)
    table = va.to_table(result, rows="result")
    assert table[["frame", "score", "label", "box_xmin", "box_ymin", "size_1"]].values.tolist() == [
        [31, 31 / 8, "fly", 0, 31, 2],
        [32, 4, "fly", 0, 32, 2],
        [32, 4, "fly", 1, 32, 2],
    ]
    assert "result" not in result
    same_in_zarr(result, store)


def test_a_list_that_was_empty_gets_its_keys_from_videos_that_are_added(clip, tmp_path):
    early, late = va.imread(clip)[:9], va.imread(clip)[30:40]
    for sources in ({"a": early}, {"a": early, "b": late}, {"c": early, "b": late}):
        result = va.map_videos(detections, sources, tmp_path / "out", resume=True, progress=False)
    assert result["box_ymin"].values.tolist() == result["result_frame"].values.tolist() == [31, 32, 32]
    assert "result" not in xr.open_zarr(tmp_path / "out")


@pytest.mark.filterwarnings("error")
def test_bytes_keep_every_byte(clip, store):
    jpegs = [b"\xff\xd8\x00\x00", b"", bytes(range(256)) * 99]
    result = run({"jpeg": jpegs, "crops": [[b"\x00"], [], [bytearray(b"ab"), b"c"]]}, clip, store)
    assert result["jpeg"].values.tolist() == jpegs
    assert result["crops"].values.tolist() == [b"\x00", b"ab", b"c"]
    assert va.to_table(result)["jpeg"].tolist() == jpegs
    same_in_zarr(result, store)


def test_large_bytes_are_stored_in_small_chunks(clip, tmp_path):
    va.map_frames(
        lambda batch: [bytes(2**20)] * len(batch), clip, tmp_path / "out", frames=slice(20), progress=False
    )
    assert xr.open_zarr(tmp_path / "out")["result"].encoding["chunks"][0] <= 8


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", [np.asarray, list, pd.Series])
def test_short_floats_are_stored_without_a_warning(clip, store, form):
    values = np.array([0.5, -3, 60000], "float16")
    assert_array_equal(run(form(values), clip, store)["result"], values, strict=True)


@pytest.mark.parametrize("form", [np.asarray, list])
def test_bfloat16_is_widened(clip, form):
    values = np.array([0.5, -3, 2.0**100], ml_dtypes.bfloat16)
    assert_array_equal(run(form(values), clip)["result"], values.astype("float32"), strict=True)


class Detections:
    """Like supervision's, it has a length and items, so NumPy takes an empty one for an empty array."""

    def __len__(self):
        return 0

    def __getitem__(self, index):
        raise IndexError


@pytest.mark.parametrize(
    "output",
    [Detections(), [Detections()] * 3, {"a": [[Detections()]] * 3}, [{"a": Detections()}] * 3],
)
def test_an_unknown_object_is_named_at_the_first_batch(clip, output):
    with pytest.raises(
        TypeError, match=r"of the type test_outputs\.Detections.*fields of an object in a dict"
    ):
        run(output, clip)


def test_dimensions_and_columns_keep_their_names(clip, store):
    pose = xr.DataArray(np.ones((3, 2, 2)), {"node": ["nose", "tail"]}, ("batch", "node", "xy"))
    table = pd.DataFrame({"x": [1.0, 2, 3], "y": [4, 5, 6]})
    result = run({"pose": pose, "table": table, "spots": [table[:n] for n in (1, 0, 2)]}, clip, store)
    assert result["pose"].dims == ("time", "node", "xy") and result["node"].values.tolist() == [
        "nose",
        "tail",
    ]
    assert result["table"].sel(table_dim_1="y").values.tolist() == [4, 5, 6]
    assert result["spots"].to_pandas().columns.tolist() == ["x", "y"]
    same_in_zarr(result, store)


@pytest.mark.parametrize(
    ("output", "words"),
    [
        pytest.param(np.ones(3, np.longdouble), r"longdouble.*astype"),
        ([1, "a", 2], "numbers or strings"),
        (pd.DataFrame({"x": [1, 2, 3], "label": list("abc")}), r"dict\(table\)"),
        ([{"a": np.ones(2), "b": np.ones(1)}] * 3, "other numbers of rows"),
        ([{"a": np.ones(2)}, {}, {}], "same keys"),
        ([[{"a": 1}, {"b": 1}], [], []], "same keys in each detection"),
        ([[{"box": {"x": 1}, "box_x": 2}], [], []], "'box_x': a dict within"),
        ([[{"id": 1}, {"id": None}], [], []], "is None for some detections"),
        (xr.DataArray(np.ones((3, 2)), dims=("batch", "frame")), "Rename"),
        (
            {name: xr.DataArray(np.ones((3, len(name))), dims=("batch", "x")) for name in ("a", "bb")},
            "another size",
        ),
    ],
)
def test_what_cannot_be_stored_gets_its_remedy(clip, output, words):
    with pytest.raises((TypeError, ValueError), match=words):
        run(output, clip)


LARGE = 1_700_000_000_000_000_001 + np.arange(3)
TABLE = pd.DataFrame({"ns": LARGE, "x": [0.5, 1, 2]})


@pytest.mark.parametrize(
    "output",
    [TABLE, [TABLE] * 3, [[int(n), 0.5] for n in LARGE], pd.DataFrame({"a": LARGE, "b": LARGE.astype("u8")})],
)
def test_integers_are_never_rounded_among_floats(clip, output):
    with pytest.raises(ValueError, match=r"would round.*dict\(table\)"):
        run(output, clip)
    assert_array_equal(run(dict(TABLE), clip)["ns"], LARGE, strict=True)
