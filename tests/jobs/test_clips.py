"""`clip` and `count`: windows and samples as rows of a job."""

import clips
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import videoarray as va

QUIET = {"progress": False}


def numbers(batch):
    return np.array([clips.numbers_of(item) if batch.ndim == 5 else clips.number_of(item) for item in batch])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for at, length in enumerate((40, 5, 23)):
        clips.write(folder / f"{at}.mp4", length, first=100 * at, rate=10)
    return folder


@pytest.mark.parametrize("frames", [None, slice(0, None, 5), [50, 3, 50], slice(2, 30)], ids=str)
def test_the_clips_are_those_of_batches(clip, folder, frames):
    for video in (va.VideoArray(clip), va.VideoArray([folder / "0.mp4", folder / "2.mp4"])):
        ds = va.map_frames(numbers, video, clip=(4, 3), frames=frames, **QUIET)
        own, pixels = map(np.concatenate, zip(*video.batches(frames=frames, clip=(4, 3)), strict=True))
        assert_array_equal(ds["result"], numbers(pixels))
        assert_array_equal(ds["frame"], own[:, 0])
        assert_array_equal(ds["time"], video.times[own[:, 0]])


def test_clips_are_made_of_a_selections_rows(clip):
    ds = va.map_frames(numbers, va.imread(clip)[100:10:-2], clip=(3, 2), frames=[0, 7], **QUIET)
    assert ds["result"].values.tolist() == [[100, 96, 92], [86, 82, 78]]


def test_a_named_clip_must_fit_and_a_short_video_repeats(clip, folder):
    with pytest.raises(ValueError, match="the clip at frame 115 needs frames up to 124"):
        va.map_frames(numbers, clip, clip=(4, 3), frames=[0, 115])
    ds = va.map_frames(numbers, folder / "1.mp4", clip=(4, 3), **QUIET)
    assert ds["result"].values.tolist() == [[100, 103, 104, 104]]


def test_overlapping_clips_decode_each_frame_once(long_gops, counts):
    video = va.VideoArray(long_gops)
    ds = va.map_frames(numbers, video, clip=(16, 3), frames=slice(0, None, 2), **QUIET)
    assert_array_equal(ds["result"], np.arange(0, 555, 2)[:, None] + np.arange(0, 48, 3))
    assert len(counts.conversions) <= 600 and len(counts.packets) <= 605


def test_sparse_clips_skip_gops(clip, counts):
    va.map_frames(numbers, clip, clip=(2, 1), frames=[12, 96], **QUIET)
    assert len(counts.conversions) == 4 and len(counts.packets) < 16


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"count": 4}, [[5, 15, 25, 35], [0, 1, 3, 4], [2, 8, 14, 20]]),
        ({"count": 1}, [[20], [2], [11]]),
        ({"count": 3, "clip": (4, 3)}, [[0, 15, 30], [0, 0, 0], [0, 6, 13]]),
        ({"count": 1, "clip": (4, 3)}, [[15], [0], [6]]),
        ({"fps": 1, "clip": (4, 3)}, [[0, 10, 20, 30], [0], [0, 10]]),
        ({"clip": (4, 3)}, [[0, 12, 24], [0], [0, 12]]),
    ],
    ids=str,
)
def test_the_rows_of_many_videos(folder, tmp_path, options, expected):
    sizes = []

    def func(batch, *, frames, times, source):
        sizes.append(len(batch))
        assert frames.shape == times.shape == batch.shape[:-3] and source.shape == batch.shape[:1]
        assert_array_equal(numbers(batch) % 100, frames)
        return numbers(batch)

    ds = va.map_videos(func, folder, tmp_path / "out", batch_size=4, **options, **QUIET)
    assert [ds["frame"].values[ds["row_video"] == at].tolist() for at in range(3)] == expected
    frames, videos = ds["frame"].values, ds["row_video"].values
    if "clip" in options:
        lasts = np.array([39, 4, 22])[videos, None]
        frames, videos = np.minimum(frames[:, None] + [0, 3, 6, 9], lasts), videos[:, None]
    assert_array_equal(ds["result"], frames + 100 * videos)
    assert set(sizes[:-1]) <= {4}
    with pytest.raises(ValueError, match=r"started with another (count|fps)"):
        va.map_videos(func, folder, tmp_path / "out", resume=True, clip=options.get("clip"), count=2)


def test_a_clip_has_the_worst_status_of_its_frames(tmp_path):
    path = clips.write(tmp_path / "a.avi", 20, "mjpeg", pix_fmt="yuvj420p")
    clips.overwrite(path, *clips.packet_spans(path)[7])
    with pytest.warns(va.DecodeWarning):
        ds = va.map_frames(lambda batch: batch[:, 0, 0, 0], path, clip=(3, 2), frames=slice(0, 10), **QUIET)
    assert np.flatnonzero(ds["status"].values).tolist() == [3, 5, 7]


def test_padding_fills_batches_of_clips(folder):
    ds = va.map_videos(
        lambda batch: [len(batch)] * len(batch), folder, clip=(2, 1), count=3, pad=True, batch_size=4, **QUIET
    )
    assert ds["result"].values.tolist() == [4] * 9


def test_count_and_fps_exclude_each_other(folder):
    with pytest.raises(ValueError, match="exclude each other"):
        va.map_videos(numbers, folder, count=2, fps=1)
    with pytest.raises(ValueError, match="count must be a whole number of 1 or more"):
        va.map_videos(numbers, folder, count=0)
