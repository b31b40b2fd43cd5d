"""`apply`, and `map_frames` on lazy arrays and with keywords."""

import pickle
import shutil

import clips
import cloudpickle
import dask
import numpy as np
import pytest
import xarray as xr

import videoarray as va


def numbers(batch):
    return np.array(clips.numbers_of(batch.astype("u1")))


def labelled(batch, *, frames, times):
    return np.stack([numbers(batch), frames, times * 30], axis=1).round()


def test_a_selection_calls_the_function_on_just_its_frames(clip, truth, counts):
    calls, tracks = [], np.arange(120) % 40

    def follow(batch, *, frames):
        calls.append(frames.tolist())
        return np.stack([frame[:8, x : x + 8] for frame, x in zip(batch, tracks[frames], strict=True)])

    heads, expected = va.apply(follow, clip, batch_size=7), follow(truth, frames=np.arange(120))
    assert (heads.shape, heads.dtype, calls[0]) == ((120, 8, 8, 3), np.uint8, [0])
    for key, frames in [(50, [50]), ([90, 3, 90], [3, 90]), (np.s_[70:10:-20, 2:], [30, 50, 70])]:
        calls.clear(), counts.packets.clear()
        np.testing.assert_array_equal((heads + 0)[key].compute(), expected[key])
        assert calls == [frames] and len(counts.packets) <= 13 * len(frames)
    calls.clear()
    np.testing.assert_array_equal(heads.compute(), expected)
    assert sorted(np.concatenate(calls)) == list(range(120)) and max(map(len, calls)) == 7
    np.testing.assert_array_equal(pickle.loads(cloudpickle.dumps(heads[5:]))[4].compute(), expected[9])


INPUTS = {
    "source": (lambda path: path, np.arange(120)),
    "dask": (lambda path: va.imread(path, chunks=5), np.arange(120)),
    "list": (lambda path: va.imread(path)[[90, 3, 3, 40]], np.array([90, 3, 3, 40])),
    "backwards": (lambda path: va.imread(path)[::-7], np.arange(120)[::-7]),
    "cropped": (lambda path: va.imread(path)[30:, :, :, :2], np.arange(30, 120)),
    "derived": (lambda path: (va.imread(path, chunks=5).astype("f4") + 1)[10:100:3], np.arange(10, 100, 3)),
    "shuffled and derived": (lambda path: va.imread(path)[[90, 3, 3, 40]] + 1, np.array([90, 3, 3, 40])),
    "xarray": (lambda path: va.VideoArray(path).to_xarray().sel(time=slice(1, 2)) + 1, np.arange(30, 61)),
    "xarray without dask": (lambda path: xr.open_dataarray(path)[5:50:2], np.arange(5, 50, 2)),
    "time last": (lambda path: va.VideoArray(path).to_xarray().transpose(..., "time"), np.arange(120)),
    "applied": (lambda path: va.apply(np.copy, va.imread(path)[::2])[5:], np.arange(10, 120, 2)),
}


@pytest.mark.parametrize("name", INPUTS)
def test_numbers_and_times_are_those_of_the_video(clip, name):
    video, frames = INPUTS[name][0](clip), INPUTS[name][1]
    expected = np.stack([frames] * 3, axis=1)
    np.testing.assert_array_equal(va.apply(labelled, video, batch_size=5), expected)
    result = va.map_frames(labelled, video, batch_size=5, progress=False)
    np.testing.assert_array_equal(result["result"], expected)
    np.testing.assert_array_equal(result["frame"], frames)
    np.testing.assert_allclose(result["time"], frames / 30)
    result = va.map_frames(labelled, video, frames=[2, 0], progress=False)
    np.testing.assert_array_equal(result["result"], expected[[2, 0]])


@pytest.mark.parametrize("name", INPUTS)
def test_neighbours_are_those_in_the_array(clip, name):
    def ends(batch):
        return np.stack([numbers(batch[:-3]), numbers(batch[3:])], axis=1)

    video, frames = INPUTS[name][0](clip), INPUTS[name][1]
    expected = frames[(np.arange(len(frames))[:, None] + [-2, 1]).clip(0, len(frames) - 1)]
    lazy = va.apply(ends, video, batch_size=4, overlap=(2, 1))
    for key in (slice(None), [3, 0], -1):
        np.testing.assert_array_equal(lazy[key], expected[key])
    result = va.map_frames(ends, video, batch_size=4, overlap=(2, 1), progress=False)
    np.testing.assert_array_equal(result["result"], expected)


def test_only_required_keywords_are_given(clip, long_gops):
    def func(batch, state, times=None, *, source, frames="own"):
        assert (state, times, frames) == ("state", None, "own")
        return np.array([name == str(long_gops) for name in source])

    result = va.map_frames(func, [clip, long_gops], setup=lambda: "state", frames=[119, 120], progress=False)
    assert result["result"].values.tolist() == [False, True]


def test_a_background_is_computed_once_for_all_tasks(clip, truth, counts):
    x = va.imread(clip, chunks=5)
    counts.packets.clear()
    result = va.map_frames(lambda b: b.max(axis=(1, 2, 3)), x - x.mean(axis=0), batch_size=4, progress=False)
    np.testing.assert_allclose(result["result"], (truth - truth.mean(axis=0)).max(axis=(1, 2, 3)))
    assert len(counts.packets) == 240


def test_a_job_on_another_array_is_not_resumed(clip, tmp_path):
    x, store = va.imread(clip), tmp_path / "out.zarr"
    va.map_frames(numbers, x + 1, store, progress=False)
    assert (
        len(va.map_frames(pytest.fail, va.imread(clip, chunks=5) + 1, store, resume="force")["result"]) == 120
    )
    for other in (x + 2, x, x[:, :8] + 1, x + np.ones(3, "u1")):
        with pytest.raises(ValueError, match="cannot resume"):
            va.map_frames(numbers, other, store, resume=True)


def test_damage_shows_in_the_status_of_a_derived_array(clip, tmp_path):
    path = shutil.copy(clip, tmp_path / "damaged.mp4")
    clips.overwrite(path, *clips.packet_spans(path)[49])
    with pytest.warns(va.DecodeWarning, match="status marks them") as caught:
        result = va.map_frames(numbers, va.imread(path) + 0, progress=False)
    assert len(caught) == 1
    np.testing.assert_array_equal(np.flatnonzero(result["status"]), va.VideoArray(path).check().damaged)


def test_what_cannot_work_is_refused_with_the_reason(clip):
    x = va.imread(clip)
    with pytest.raises(ValueError, match="one colour frame"):
        va.apply(numbers, x[3])
    with pytest.raises(TypeError, match="Use map_frames"):
        va.apply(lambda batch: {"a": batch}, x)
    with pytest.raises(ValueError, match="one row a frame"):
        va.apply(lambda batch: batch[:1], x).compute()
    with pytest.raises(ValueError, match=r"frame 7 is .* but for the first frame"):
        va.apply(lambda batch, *, frames: batch[:, : frames[0] + 1], x)[7].compute()


def test_two_cameras_with_gaps_work_once_they_are_filled(clip, truth, tmp_path):
    video = va.VideoArray(shutil.copy(clip, tmp_path / "side.mp4"))
    frames = video.frame_at(video.times + 1, method="nearest", tolerance=0.01, missing="mask")
    late = video.to_dask()[frames]
    both = np.concatenate([va.imread(clip), late], axis=2)
    for call in (va.apply, va.map_frames):
        with pytest.raises(TypeError, match=r"np\.ma\.filled\(array, 0\)"):
            call(np.copy, both)
    expected = np.concatenate([truth, np.ma.filled(video[frames], 7)], axis=2)
    np.testing.assert_array_equal(va.apply(np.copy, np.ma.filled(both, 7)).compute(), expected, strict=True)
    result = va.map_frames(np.copy, np.ma.filled(both, 7), progress=False)
    np.testing.assert_array_equal(result["result"], expected)
    np.testing.assert_array_equal(result["frame"], range(120))

    alone = va.map_frames(lambda batch, *, frames: frames, np.ma.filled(late, 0)[88:92], progress=False)
    assert alone["frame"].values.tolist() == alone["result"].values.tolist() == [118, 119, -1, -1]
    assert np.isnan(alone["time"]).values.tolist() == [False, False, True, True]


def test_the_function_may_change_its_batch(clip, truth):
    def spoil(batch):
        batch[:] = 0
        return batch

    x = va.imread(clip)
    assert np.array_equal(dask.compute(va.apply(spoil, x), x)[1], truth)
