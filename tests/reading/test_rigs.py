"""Recordings that ended badly, their files' names, their dates, and looking up events."""

import datetime
import json
import pickle
import warnings

import clips
import dask
import hooks
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import videoarray as va


@pytest.fixture
def rig(tmp_path):
    (folder := tmp_path / "rig").mkdir()
    for number in range(3):
        clips.write(folder / f"{number}.avi", 10, "mjpeg", pix_fmt="yuvj420p", first=10 * number)
    return folder


def test_a_miniscope_folder_that_crashed(rig, tmp_path):
    (rig / "3.avi").touch()
    stamps = np.arange(31) * 33 / 1000
    stamps[5] = stamps[4]
    for options in ({}, {"timestamps": stamps}):
        with pytest.raises((va.VideoError, ValueError), match="recover=True"):
            va.VideoArray(rig, **options)
    with pytest.warns(va.DecodeWarning) as caught:
        video = va.VideoArray(rig, timestamps=stamps, recover=True)
    said, report = [str(warning.message) for warning in caught], video.check()
    for words, warning in zip(
        ("3.avi: the file is empty", "last 1 of 31 timestamps", "of frame 5 repeated"), said, strict=True
    ):
        assert words in warning and any(words in finding for finding in report.findings)
    assert np.allclose(video.times, np.arange(30) * 0.033) and video.info.times_repaired and not report.ok
    assert clips.numbers_of(pickle.loads(pickle.dumps(video))) == list(range(30))
    with pytest.warns(va.DecodeWarning):
        assert len(xr.open_dataarray(rig, engine="videoarray", recover=True)) == 30


@pytest.mark.parametrize("count", [25, 20, 1])
def test_frames_without_a_timestamp_are_left_out_everywhere(rig, tmp_path, count):
    with pytest.raises(ValueError, match=f"{count} timestamps for 30 frames.*recover=True"):
        va.VideoArray(rig, timestamps=range(count))
    with pytest.warns(va.DecodeWarning, match=f"frames {count}-29"):
        video = va.VideoArray(
            rig, timestamps=[*range(count), np.nan], recover=True, frame_cache=tmp_path / "cache"
        )
    video.to_virtual_zarr(tmp_path / "v.zarr")
    batched = np.concatenate([batch for _, batch in video.batches(4)])
    for frames in (
        video,
        [video[i] for i in range(count)],
        batched,
        pickle.loads(pickle.dumps(video.to_dask("gop"))).compute(),
        xr.open_zarr(tmp_path / "v.zarr")["frames"].values,
    ):
        assert clips.numbers_of(frames) == list(range(count))
    assert video.keyframes[-1] == video.segments[-1].frames[-1] == count - 1 and video.check().ok


def test_nothing_in_the_middle_is_dropped(rig):
    (rig / "1.avi").write_bytes(
        (data := (rig / "1.avi").read_bytes())[: clips.packet_spans(rig / "1.avi")[5][0]]
    )
    with pytest.raises(ValueError, match=r"1\.avi is cut short"):
        va.VideoArray(rig, timestamps=range(30), recover=True)
    (rig / "1.avi").write_bytes(data[:0])
    with pytest.raises(va.VideoError, match=r"1\.avi.*would shift"):
        va.VideoArray(rig, recover=True)


def test_a_missing_or_short_segment_is_not_taken_for_a_surplus_at_the_end(rig):
    clips.write(rig / "1.avi", 6, "mjpeg", pix_fmt="yuvj420p", first=10)
    with pytest.raises(ValueError, match=r"1\.avi has 6 frames where others have 10"):
        va.VideoArray(rig, timestamps=range(30), recover=True)
    (rig / "1.avi").unlink()
    rig = [rig / "0.avi", rig / "2.avi"]
    with pytest.raises(ValueError, match=r"missing after .*0\.avi"):
        va.VideoArray(rig, timestamps=range(30), recover=True)
    with pytest.warns(va.DecodeWarning, match="last 1 of 21"):
        va.VideoArray(rig, timestamps=range(21), recover=True)


@pytest.mark.parametrize("dtype", ["f8", "i8", "M8[s]", "m8[s]"])
def test_a_masked_timestamp_is_unknown(rig, dtype):
    with pytest.raises(ValueError, match=r"timestamps\[4\] is nan"):
        va.VideoArray(rig, timestamps=np.ma.array(np.arange(30).astype(dtype), mask=np.arange(30) == 4))


def test_an_unknown_time_span_has_no_frame(clip):
    assert va.VideoArray(clip).frame_at([pd.Timedelta(0), pd.NaT], missing="mask").tolist() == [0, None]


def test_the_commands_report_every_file_and_go_on(rig, capsys):
    (rig / "3.avi").touch()
    for flags, status, verdict in (([], 2, "unreadable"), (["--recover"], 1, "damaged")):
        assert hooks.run_command(["check", str(rig), "--json", *flags]) == status
        (result,) = json.loads(capsys.readouterr().out)
        assert (result["status"], [file["status"] for file in result["files"]]) == (
            verdict,
            ["sound"] * 3 + ["unreadable"],
        )
    assert hooks.run_command(["check", str(rig)]) == 2
    assert [line.split(": ")[1] for line in capsys.readouterr().out.splitlines()[1:]] == [
        "10 frames, no damage found"
    ] * 3 + ["unreadable"]
    with warnings.catch_warnings(action="default"):
        assert hooks.run_command(["info", str(rig), "--recover"]) == 1
    for command in ("index", "check"):
        assert hooks.run_command([command, str(rig / "none*.avi"), str(rig / "0.avi")]) == 2
        assert "0.avi" in capsys.readouterr().out


def test_rarer_kinds_are_found_only_where_no_usual_one_is(rig):
    clips.write(rig / "preview.gif", 4, "gif", pix_fmt="rgb8")
    assert len(va.VideoArray(rig)) == 30
    for path in list(rig.glob("*.avi")):
        path.rename(path.with_suffix(".dav"))
    assert len(va.VideoArray(rig)) == 30
    for path in list(rig.glob("*.dav")):
        path.unlink()
    assert len(va.VideoArray(rig)) == 4


def test_segments_and_locate(rig):
    video = va.VideoArray(rig)
    assert [tuple(segment) for segment in pickle.loads(pickle.dumps(video.segments))] == [
        (str(rig / f"{n}.avi"), range(10 * n, 10 * n + 10)) for n in range(3)
    ]
    sources, frames = video.locate([[0, 15], [-1, 10]])
    assert sources.tolist() == [[str(rig / f"{n}.avi") for n in pair] for pair in ((0, 1), (2, 1))]
    assert frames.tolist() == [[0, 5], [9, 0]] and video.locate(15) == (str(rig / "1.avi"), 5)


DATES = pd.date_range(
    "2024-03-31 01:59:59.5", periods=30, freq="33ms", tz="Europe/Berlin"
)  # over a change of clocks
FORMS = {
    "pandas": lambda dates: dates,
    "series": pd.Series,
    "python": lambda dates: list(dates.to_pydatetime()),
    "numpy": lambda dates: dates.tz_convert(None).to_numpy().astype("datetime64[ms]"),
    "naive": lambda dates: list(dates.tz_convert(None).to_pydatetime()),
}


@pytest.mark.parametrize("form", FORMS)
def test_dates_reach_lookups_xarray_and_results(rig, tmp_path, form):
    video, utc = va.VideoArray(rig, timestamps=FORMS[form](DATES)), DATES.tz_convert(None).to_numpy()
    assert_array_equal(video.times, np.arange(30) * 33 / 1000)
    assert_array_equal(video.frame_at(FORMS[form](DATES)), range(30))
    assert video.frame_at(FORMS[form](DATES + pd.Timedelta("20ms"))[7]) == video.frame_at(0.24) == 7
    results = [
        va.map_frames(clips.numbers_of, video, store, progress=False) for store in (None, tmp_path / "out")
    ]
    for labelled in (
        pickle.loads(pickle.dumps(video)).to_xarray(),
        *results,
        xr.open_zarr(tmp_path / "out"),
        va.open_results(tmp_path / "out"),
    ):
        assert_array_equal(labelled.coords["datetime"], utc)
    with pytest.raises(TypeError, match="time zone"):
        video.frame_at(DATES[3] if form in ("numpy", "naive") else datetime.datetime(2024, 3, 31, 1))


def test_seconds_since_1970_keep_their_precision(rig):
    video = va.VideoArray(rig, timestamps=1.7e9 + 0.1 + np.arange(30) / 30)
    assert_array_equal(video.frame_at((51e9 + 3 + np.arange(30)) / 30), range(30))
    assert_array_equal(video.frame_at(video.times[1:] - 1e-5), range(29))
    with pytest.raises(ValueError, match="float64"):
        video.frame_at(video.times.astype("f4"))


def test_method_tolerance_and_missing(rig):
    video, events = va.VideoArray(rig, timestamps=np.r_[0:15, 25:40]), [-0.2, 3.6, 20, 39.5, 41, np.nan]
    for options, expected in (
        ({}, [None, 3, 14, 29, None, None]),
        ({"method": "nearest"}, [None, 4, 15, 29, None, None]),
        ({"tolerance": 0.55}, [None, None, None, 29, None, None]),
        ({"method": "nearest", "tolerance": datetime.timedelta(seconds=0.4)}, [0, 4, None, None, None, None]),
    ):
        assert video.frame_at(events, missing="mask", **options).tolist() == expected
    with pytest.raises(ValueError, match=r'20\.0 s has no frame within.*missing="mask"'):
        video.frame_at([3, 20], tolerance=1)
    for options in ({"tolerance": -1}, {"method": "next"}, {"missing": None}):
        with pytest.raises(ValueError, match=next(iter(options))):
            video.frame_at(1, **options)


@pytest.mark.parametrize("times", [[-1, 1, 9, 2], [[-0.1, 0, 0.1], [3.9, 4, 4.1]], [9, 8], 9], ids=str)
@pytest.mark.parametrize("crop", [(), (slice(5, 9), 3)], ids=str)
def test_absent_frames_are_masked_and_never_replaced(clip, truth, times, crop):
    video = va.VideoArray(clip)
    numbers = video.frame_at(times, missing="mask")
    expected = truth[(numbers.filled(0), *crop)].copy()
    expected[numbers.mask] = 0
    lazy = video.to_dask("gop")[(numbers, *crop)]
    for frames in (video[(numbers, *crop)], lazy.compute(), pickle.loads(pickle.dumps(lazy)).compute()):
        assert_array_equal(frames.data, expected, strict=True)
        assert_array_equal(frames.mask.reshape(*numbers.shape, -1).all(axis=-1), numbers.mask)
        assert frames.count() == numbers.count() * truth[(0, *crop)].size


@pytest.mark.parametrize("times", [1, [2, 1], [[0, 0.1], [3, 2]]], ids=str)
@pytest.mark.parametrize("rest", [(), (slice(5, 9), 3), ([1, 0],)], ids=str)
def test_a_mask_that_hides_nothing_is_no_mask(clip, truth, times, rest):
    video = va.VideoArray(clip)
    masked, plain = video.frame_at(times, missing="mask"), video.frame_at(times)
    frames = video[(masked, *rest)]
    assert type(frames) is np.ndarray
    assert_array_equal(frames, truth[(plain, *rest)], strict=True)
    assert_array_equal(video.locate(masked)[1], plain)
    if np.ndim(times) == 1:
        assert_array_equal(next(video.batches(frames=masked))[0], plain)
    else:
        with pytest.raises(ValueError, match="flat list"):
            video.batches(frames=masked)


def test_a_second_camera_lined_up_is_lazy(clip, long_gops, truth, counts):
    first, second = va.VideoArray(long_gops), va.VideoArray(clip, timestamps=5 + np.arange(120) / 20)
    lined_up = second.to_dask()[
        second.frame_at(first.times, method="nearest", tolerance=0.03, missing="mask")
    ]
    hooks.forget_decoders(), counts.packets.clear()
    assert_array_equal(lined_up[168].compute(), truth[12])
    assert len(counts.packets) < 8 and lined_up[0].compute().mask.all()


def test_none_means_no_limit(clip):
    with dask.config.set({"videoarray.max-pixels": None, "videoarray.max-frames": None}):
        assert clips.number_of(va.VideoArray(clip)[7]) == 7


def test_jobs_and_batches_leave_out_masked_numbers(clip, truth):
    video = va.VideoArray(clip)
    numbers = video.frame_at([-1, video.times[7], 1e3, video.times[2]], missing="mask")
    found = va.map_frames(lambda batch: batch, video, frames=numbers, progress=False)
    assert found["frame"].values.tolist() == next(video.batches(frames=numbers))[0].tolist() == [7, 2]
    assert_array_equal(found["result"], truth[[7, 2]])
    with pytest.raises(ValueError, match="compressed"):
        video.locate(numbers)
