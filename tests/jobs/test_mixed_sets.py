"""Sets of videos as they come: of several pixel formats, and with names that are not UTF-8."""

import os
import shutil
import sys

import clips
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import videoarray as va
from videoarray._video_sets.sources import ListedVideo

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    formats = {"colour": "yuv420p", "gray": "gray", "gray10": "gray10le", "gray16": "gray16le"}
    found = {
        name: clips.write(folder / f"{name}.mkv", 3, "ffv1", pix_fmt=own) for name, own in formats.items()
    }
    return found | {"absent": folder / "absent.mp4"}


@pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
@pytest.mark.parametrize(
    ("first", "other", "format"),
    [("colour", "gray", "rgb24"), ("gray16", "gray", "gray16"), ("gray16", "gray10", "gray16")],
)
def test_all_are_read_like_the_first_readable_one_where_that_loses_nothing(files, first, other, format):
    expected = va.VideoArray(files[other], format=format)[:]
    for given in (files[other], va.VideoArray(files[other])):
        sources = [files["absent"], files[first], given]
        assert_array_equal(va.Clips(sources, (3, 1))[2]["pixels"], expected, strict=True)
        assert_array_equal(va.map_videos(np.copy, sources, **QUIET)["result"][3:], expected, strict=True)


@pytest.mark.parametrize(
    ("first", "other", "format"),
    [
        ("gray", "colour", "rgb24"),
        ("colour", "gray16", "rgb48"),
        ("gray", "gray16", "gray16"),
        ("gray10", "gray16", "gray16"),
    ],
)
def test_one_that_would_lose_is_named_with_the_format_to_pass(files, first, other, format):
    sources, message = [files[first], files[other]], rf"{other}\.mkv is .* format='{format}'"
    with pytest.raises(ValueError, match=message):
        va.Clips(sources, (3, 1))[1]
    with pytest.warns(va.DecodeWarning, match=message):
        result = va.map_videos(np.copy, sources, **QUIET)
    assert result.sizes["row"] == 3 and "format=" in result["error"].values[1]
    assert va.map_videos(np.copy, sources, format=format, **QUIET).sizes["row"] == 6


def test_the_video_that_sets_the_format_is_opened_once(files, monkeypatch):
    opened, real_open = [], ListedVideo.open

    def counted_open(video, *arguments):
        opened.append(video.name)
        return real_open(video, *arguments)

    monkeypatch.setattr(ListedVideo, "open", counted_open)
    va.map_videos(np.copy, [files["colour"], files["gray"]], **QUIET)
    assert len(opened) == len(set(opened)) == 2


def test_a_store_keeps_the_format_that_it_began_with(files, tmp_path):
    for names in (["colour"], ["gray"], ["gray", "colour"]):
        result = va.map_videos(
            np.copy, [files[name] for name in names], tmp_path / "out", resume=True, **QUIET
        )
        assert result["result"].shape == (3 * len(names), 48, 64, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only Unicode names")
def test_a_name_that_is_not_utf8_is_spelled_out(files, tmp_path):
    def told(batch, *, source):
        return source

    (folder := tmp_path / "in").mkdir()
    odd = shutil.copy(files["colour"], folder / os.fsdecode(b"caf\xe9.mkv"))
    (folder / os.fsdecode(b"empty\xe9.mkv")).touch()
    spelled = f"{folder}/caf\\udce9.mkv"
    for _ in range(2):
        with pytest.warns(va.DecodeWarning, match="empty"):
            result = va.map_videos(told, folder, tmp_path / "out", resume=True, **QUIET)
        assert result["source"].values[0] == result["result"].values[0] == spelled
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out"), result)
    for own in (result, va.map_frames(told, odd, tmp_path / "one", **QUIET)):
        assert set(va.to_table(own)["source"]) == {spelled}
        va.to_table(own).to_parquet(tmp_path / "table.parquet")
