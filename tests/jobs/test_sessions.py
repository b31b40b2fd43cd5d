"""Recordings of several files, with their own times and names, as the videos of `map_videos`."""

import ast
import re
import shutil

import clips
import numpy as np
import probes
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import videoarray as va

QUIET = {"progress": False}
TIMES = np.arange(30) * 0.05 + 2


@pytest.fixture
def folders(tmp_path):
    for at in range(3):
        (folder := tmp_path / "mouse" / f"day{at}" / "Miniscope").mkdir(parents=True)
        for part in range(3):
            clips.write(folder / f"{part}.avi", 10, "ffv1", first=100 * at + 10 * part)
    return {f"day{at}": tmp_path / "mouse" / f"day{at}" / "Miniscope" for at in range(3)}


def numbers(batch):
    return clips.numbers_of(batch)


def test_sessions_are_one_call_and_one_store(folders, tmp_path):
    def func(batch, *, carry, source):
        steps = np.diff(numbers(batch))
        return {"step": steps, "chain": probes.follow(batch[1:], carry=carry), "told": list(source[1:])}

    sessions = {name: va.VideoArray(folder, timestamps=TIMES) for name, folder in folders.items()}
    ds = va.map_videos(
        func, sessions, tmp_path / "out", overlap=(1, 0), carry=probes.Chain, batch_size=7, **QUIET
    )
    table = va.to_table(ds)
    assert table["source"].tolist() == table["told"].tolist() == np.repeat(list(folders), 30).tolist()
    assert_array_equal(table["time"], np.tile(TIMES, 3))
    assert_array_equal(table["step"], np.tile([0] + [1] * 29, 3))
    assert_array_equal(
        table["chain"], np.concatenate([probes.chained(range(a, a + 30)) for a in (0, 100, 200)])
    )
    assert xr.open_zarr(tmp_path / "out")["source"].values.tolist() == list(folders)


def test_an_item_may_be_any_video(folders, clip):
    a, b, c = folders.values()
    items = [
        va.VideoArray(a),
        [b / "2.avi", b / "0.avi"],
        va.imread(c)[::-7],
        va.VideoArray(clip).to_xarray()[5:7],
    ]
    ds = va.map_videos(numbers, [*items, a / "1.avi"], **QUIET)
    expected = [*range(30), *range(120, 130), *range(100, 110), *range(229, 199, -7), 5, 6, *range(10, 20)]
    assert ds["result"].values.tolist() == expected
    assert ds["source"][0] == f"{a / '0.avi'} and 2 more"
    assert va.map_videos(numbers, items[0], count=1, **QUIET)["result"].values.tolist() == [15]
    assert va.map_videos(numbers, [va.imread(clip)[30:]], fps=1, **QUIET)["frame"].values.tolist() == [
        30,
        60,
        90,
    ]
    with pytest.raises(ValueError, match=r"given twice\. Pass a mapping"):
        va.map_videos(numbers, [va.imread(clip)[:5], va.imread(clip)[5:]])


def test_an_unreadable_session_does_not_stop_the_others(folders, tmp_path):
    sessions = folders | {"open": va.VideoArray(shutil.copytree(folders["day0"], tmp_path / "gone"))}
    shutil.rmtree(tmp_path / "gone")
    good = (folders["day1"] / "1.avi").read_bytes()
    (folders["day1"] / "1.avi").write_bytes(b"nothing")
    (folders["day2"] / "1.avi").unlink()
    with pytest.warns(va.DecodeWarning, match="unreadable: day1, day2, open"):
        ds = va.map_videos(numbers, sessions, tmp_path / "out", **QUIET)
    assert ds["result"].values.tolist() == list(range(30))
    assert "1.avi" in ds["error"].values[1] and "not one recording" in ds["error"].values[2]
    (folders["day1"] / "1.avi").write_bytes(good)
    ds = va.map_videos(
        numbers, {name: folders[name] for name in ("day0", "day1")}, tmp_path / "out", resume=True, **QUIET
    )
    assert ds["result"].values.tolist() == [*range(30), *range(100, 130)]


def test_a_resume_does_only_the_sessions_that_changed(folders, tmp_path, counts):
    def spots(batch):
        return {"spots": [np.full(number % 3, number) for number in numbers(batch)]}

    def run(times=TIMES, rows=slice(None, None, -1)):
        counts.conversions.clear()
        sessions = {
            "a": va.VideoArray(folders["day0"], timestamps=times),
            "b": va.imread(folders["day1"])[rows],
        }
        ds = va.map_videos(spots, sessions, tmp_path / "out", resume="force", **QUIET)
        assert_array_equal(ds["spots"] % 100, ds["spots_frame"])
        assert_array_equal(ds["time"][:30], times)
        return len(counts.conversions), len(ds["spots"])

    assert [run(), run(), run(TIMES + 1), run(TIMES + 1, slice(5))] == [(60, 60), (0, 60), (30, 60), (5, 36)]


def test_a_function_in_a_session_is_part_of_the_job(folders, tmp_path):
    def run(shift, *names, resume=True):
        sessions = {
            name: va.apply(lambda batch: batch[:, 0, 0, 0] * 0 + shift, folders[name]) for name in names
        }
        return va.map_videos(lambda batch: batch, sessions, tmp_path / "out", resume=resume, **QUIET)[
            "result"
        ]

    assert (run(1, "day0") == 1).all() and (run(2, "day1") == 2).all() and (run(1, "day0") == 1).all()
    with pytest.raises(ValueError, match="shift in the video day1"):
        run(1, "day0", "day1")
    assert run(1, "day1", "day2", resume="force").values.tolist() == [2] * 30 + [1] * 30


def test_the_calls_options_hold_for_open_videos_and_are_recorded(folders, clip, tmp_path):
    videos = [va.VideoArray(folders["day0"], timestamps=TIMES, width=16, format="gray"), clip]
    ds = va.map_videos(
        lambda batch: [str(batch.shape[1:])] * len(batch), videos, tmp_path / "a", height=24, count=1, **QUIET
    )
    assert ds["result"].values.tolist() == ["(24, 32)", "(24, 32, 3)"] and ds["time"][0] == TIMES[15]
    for found in (ds, xr.open_zarr(tmp_path / "a")):
        assert found["read_format"].values.tolist() == ["gray", "rgb24"]
        assert (found["source_width"] / found["read_width"]).values.tolist() == [2, 2]
    with pytest.raises(ValueError, match="Pass them to imread"):
        va.map_videos(numbers, [va.imread(clip)], height=24)
    va.map_frames(numbers, va.imread(clip, height=12, width=12, fit="pad"), tmp_path / "b", **QUIET)
    attributes = xr.open_zarr(tmp_path / "b").attrs
    names = [
        "read_format",
        "read_height",
        "read_width",
        "read_fit",
        "read_rotate",
        "source_height",
        "source_width",
    ]
    assert [attributes[name] for name in names] == ["rgb24", 12, 12, "pad", 1, 48, 64]


@pytest.mark.parametrize("ending", ["", "/*", "/day0"])
def test_a_folder_of_folders_names_the_glob_that_works(folders, tmp_path, ending):
    with pytest.raises(FileNotFoundError, match="mapping of names to folders") as refusal:
        va.map_videos(numbers, f"{tmp_path / 'mouse'}{ending}")
    glob = ast.literal_eval(re.search("The glob ('.*?')", refusal.value.strerror)[1])
    assert va.map_videos(numbers, glob, count=1, **QUIET).sizes["video"] == (3 if ending == "/day0" else 9)
