"""`to_table`: results as pandas, trackpy and Parquet take them."""

import clips
import dask
import numpy as np
import pandas as pd
import pytest
import trackpy
import xarray as xr
from numpy.testing import assert_array_equal

import videoarray as va

QUIET = {"progress": False}
LABELS = ["source", "frame", "time", "status"]


def outputs(batch):
    numbers = np.array(clips.numbers_of(batch))
    return {
        "number": numbers,
        "label": [f"n{number}" for number in numbers],
        "pair": np.stack([numbers, -numbers], axis=1),
        "colour": xr.DataArray(batch[:, 0, 0], dims=("time", "c"), coords={"c": ["r", "g", "b"]}),
        "image": batch[..., 0],
        "spots": [
            {"x": np.arange(n % 3) * 20.0, "y": np.full(n % 3, 5.0), "number": np.full(n % 3, n)}
            for n in numbers
        ],
        "boxes": [np.full((n % 2, 4), n) for n in numbers],
    }


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return [clips.write(folder / f"{at}.mp4", 10 + at, first=100 * at, rate=10 * (at + 1)) for at in range(3)]


def test_a_row_a_frame(videos, tmp_path):
    ds = va.map_videos(outputs, videos, tmp_path / "out", **QUIET)
    table = va.to_table(ds)
    narrow = ["number", "label", "pair_0", "pair_1", "colour_r", "colour_g", "colour_b"]
    assert list(table) == [*LABELS, *narrow, "image", "spots_x", "spots_y", "spots_number", "boxes"]
    assert_array_equal(np.stack(table["image"]).reshape(ds["image"].shape), ds["image"], strict=True)
    assert [cell.tolist() for cell in table["spots_x"][:3]] == [[], [0], [0, 20]]
    assert [np.array(list(cell)).tolist() for cell in table["boxes"][:2]] == [[], [[1] * 4]]
    assert table["source"].tolist() == np.repeat(list(map(str, videos)), [10, 11, 12]).tolist()
    assert_array_equal(table["pair_1"], -table["number"])
    assert_array_equal(table["number"] % 100, table["frame"])
    assert table["colour_r"].dtype == np.uint8
    table.to_parquet(tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "table.parquet"), table)
    for other in (tmp_path / "out", xr.open_zarr(tmp_path / "out")):
        pd.testing.assert_frame_equal(va.to_table(other)[list(table)], table)


def test_a_row_a_detection(videos):
    ds = va.map_videos(outputs, videos, **QUIET)
    spots, frames = va.to_table(ds, rows="spots"), va.to_table(ds)
    assert list(spots) == [
        *frames.drop(columns=["spots_x", "spots_y", "spots_number"]),
        "x",
        "y",
        "spots_number",
    ]
    assert_array_equal(spots["spots_number"], np.repeat(frames["number"], frames["number"] % 3))
    joined = spots.merge(frames, on=["source", "frame"], validate="many_to_one")
    assert_array_equal(joined["time_x"], joined["time_y"])
    assert_array_equal(joined["spots_number_x"], joined["number_y"])
    assert list(va.to_table(ds, rows="boxes"))[-4:] == [f"boxes_{at}" for at in range(4)]
    with pytest.raises(ValueError, match=r"rows must be one of .*'spots'.*not 'number'"):
        va.to_table(ds, rows="number")
    with pytest.raises(ValueError, match="videos that were left out"):
        va.to_table(ds.isel(video=[2]))


def test_trackpy_links_the_table_as_it_is(clip):
    def locate(batch):
        return [pd.DataFrame({"y": [5.0, 40], "x": [n, 200.0 - n]}) for n in clips.numbers_of(batch)]

    ds = va.map_frames(
        locate, va.VideoArray(clip, timestamps=pd.date_range("2026", periods=120, freq="s")), **QUIET
    )
    table = va.to_table(ds.isel(time=slice(10, 50)), rows="result")
    assert list(table) == ["source", "frame", "time", "datetime", "status", "y", "x"]
    assert (
        set(table["source"]) == {str(clip)}
        and table["frame"].tolist() == np.repeat(range(10, 50), 2).tolist()
    )
    trackpy.quiet()
    assert (
        trackpy.link(table, 3).groupby("particle")["y"].agg(["size", "nunique"]).values.tolist()
        == [[40, 1]] * 2
    )


def test_an_output_that_does_not_fit_in_memory_is_refused_with_the_remedy(clip):
    ds = va.map_frames(outputs, clip, **QUIET)
    with dask.config.set({"videoarray.max-read": 2**16}):
        with pytest.raises(MemoryError, match=r"drop_vars\('image'\)"):
            va.to_table(ds)
        assert len(va.to_table(ds.drop_vars("image"))) == 120


def test_a_job_without_rows_gives_an_empty_table(clip):
    assert list(va.to_table(va.map_frames(outputs, clip, frames=[], **QUIET))) == LABELS
