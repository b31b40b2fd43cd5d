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
from videoarray._stores import assembly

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


def test_videos_may_be_sorted_or_left_out_with_their_rows(videos, tmp_path):
    sources = [videos[0], tmp_path / "lost.mp4", *videos[1:]]
    with pytest.warns(va.DecodeWarning, match="lost.mp4"):
        va.map_videos(outputs, sources[::-1], tmp_path / "out", **QUIET)
    with pytest.warns(va.DecodeWarning, match="lost.mp4"):
        returned = va.map_videos(outputs, sources, tmp_path / "out", resume=True, **QUIET)
    for ds in (returned, va.open_results(tmp_path / "out"), xr.open_zarr(tmp_path / "out").load()):
        readable = ds.isel(video=ds["error"] == "")
        for changed in (ds.isel(video=[2, 0, 3, 1]), readable, readable.sortby("source", ascending=False)):
            for rows in (None, "spots"):
                table = va.to_table(changed, rows)
                assert table["source"].tolist() == [str(videos[n // 100]) for n in table["number"]]


def test_a_store_without_video_numbers_gets_them(videos, tmp_path, monkeypatch):
    video_columns = assembly._video_columns

    def as_in_0_3_0(*arguments):
        columns = video_columns(*arguments)
        del columns["video_number"]
        return columns

    with monkeypatch.context() as patch:
        patch.setattr(assembly, "_video_columns", as_in_0_3_0)
        va.map_videos(outputs, videos[:2], tmp_path / "out", **QUIET)
    assert not (tmp_path / "out/video_number").exists()
    table = va.to_table(va.open_results(tmp_path / "out").isel(video=[1, 0]))
    assert table["source"].tolist() == [str(videos[n // 100]) for n in table["number"]]
    va.map_videos(outputs, videos, tmp_path / "out", resume=True, **QUIET)
    assert xr.open_zarr(tmp_path / "out")["video_number"].values.tolist() == [0, 1, 2]


def test_results_that_were_joined_are_refused_and_repeated_rows_are_not(videos):
    first, second = (va.map_frames(outputs, video, **QUIET) for video in videos[:2])
    sets = [
        va.map_videos(outputs, [video], **QUIET).drop_dims(["spots_row", "boxes_row"]) for video in videos
    ]
    early = va.map_frames(outputs, videos[0], frames=slice(0, 4), **QUIET)
    late = va.map_frames(outputs, videos[1], frames=slice(4, 8), **QUIET)
    as_first = {"data_vars": "minimal", "coords": "minimal", "compat": "override", "join": "override"}
    for joined in (
        xr.concat([first[["status"]], second[["status"]]], "time", **as_first),
        xr.concat([early[["status"]], late[["status"]]], "time", **as_first),
        xr.concat(sets, "row", **as_first),
        xr.concat(sets, "row", data_vars="all", coords="different", compat="equals"),
    ):
        with pytest.raises(ValueError, match="Join their tables"):
            va.to_table(joined)
    assert len(va.to_table(first.isel(time=np.repeat(range(10), 2)))) == 20
    assert len(va.to_table(early[["status"]].reindex(time=first["time"]))) == first.sizes["time"]
    repeated = va.map_frames(outputs, videos[0], frames=[5, 2, 5], **QUIET)
    assert va.to_table(repeated)["number"].tolist() == [5, 2, 5]


def test_outputs_that_where_has_spread_are_refused(videos):
    ds = va.map_videos(outputs, videos, **QUIET)[["status", "error", "number", "spots_x"]]
    for spread in (ds.where(ds["status"] == 0, drop=True), ds[["status", "number"]].where(ds["error"] == "")):
        with pytest.raises(ValueError, match=r"spread over the dimension .* isel"):
            va.to_table(spread)
    assert len(va.to_table(ds.drop_vars("spots_x").where(ds["number"] < 5, drop=True))) == 5
    with pytest.raises(TypeError, match="whole Dataset"):
        va.to_table(ds["number"])


def test_the_table_of_an_unfinished_store_comes_with_a_warning(clip, tmp_path):
    def fails_late(batch, *, frames):
        if 100 in frames:
            raise RuntimeError("stopped")
        return frames

    with pytest.raises(RuntimeError, match="stopped"):
        va.map_frames(fails_late, clip, tmp_path / "out", concurrency=1, **QUIET)
    with pytest.warns(UserWarning, match="lacks rows"):
        assert 0 < len(va.to_table(tmp_path / "out")) <= 100


def test_a_store_keeps_its_source_when_the_user_adds_a_variable(clip, tmp_path):
    ds = va.map_frames(outputs, clip, tmp_path / "out", **QUIET)
    (2 * ds["number"]).rename("twice").to_zarr(tmp_path / "out", mode="a", consolidated=False)
    assert va.open_results(tmp_path / "out").attrs == ds.attrs
    assert set(va.to_table(tmp_path / "out")["source"]) == {str(clip)}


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
