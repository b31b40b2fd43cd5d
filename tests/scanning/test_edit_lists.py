"""Each entry of an edit list shows its own frames, at its own times."""

import pickle

import clips
import mp4_boxes
import numpy as np
import pytest

import videoarray as va

OPEN = {"gop": 14, "params": "open-gop=1"}
CODECS = {
    "hevc": {"codec": "libx265", **OPEN},
    "h264 open": OPEN,
    "h264 closed": {"gop": 14},
    "h264 no B-frames": {"gop": 14, "params": "bframes=0"},
    "mpeg2": {"codec": "mpeg2video", "gop": 15, "options": {"bf": "2"}},
    "mjpeg": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "qtrle": {"codec": "qtrle", "pix_fmt": "rgb24"},
}
EDITS = {
    "joined inside a GOP": [(0, 33), (33, 57)],
    "cuts on keyframes": [(14, 14), (42, 28)],
    "cuts off keyframes": [(5, 18), (47, 21), (80, 9)],
    "cuts among leading pictures": [(12, 15), (41, 1), (55, 14)],
    "swapped": [(45, 45), (0, 45)],
    "repeated": [(20, 21), (20, 21), (26, 6)],
    "single frames": [(89, 1), (0, 1), (27, 1), (28, 1)],
    "with pauses": [(None, 9), (30, 12), (None, 6), (3, 12)],
}


@pytest.fixture(scope="module", params=CODECS)
def track(request, tmp_path_factory):
    path = clips.write(tmp_path_factory.mktemp("track") / "a.mov", 90, **CODECS[request.param])
    return path, clips.play(path)


@pytest.mark.parametrize("name", EDITS)
def test_each_entry_shows_its_own_frames(track, name, tmp_path):
    (source, truth), numbers, slots, slot = track, [], [], 0
    for first, count in EDITS[name]:
        if first is not None:
            numbers += range(first, first + count)
            slots += range(slot, slot + count)
        slot += count
    video = va.VideoArray(mp4_boxes.with_edits(source, tmp_path / "a.mov", EDITS[name]), errors="raise")
    np.testing.assert_allclose(video.times + video.info.start_seconds, np.array(slots) / 30, atol=1.1e-3)
    assert video.info.duration_seconds == pytest.approx((slot - slots[0]) / 30, abs=2e-3)
    assert not video.info.times_repaired and video.check().ok
    truth = truth[numbers]
    for order in (np.random.default_rng(0).permutation(len(truth)).tolist(), range(len(truth))):
        assert [i for i in order if not np.array_equal(video[i], truth[i])] == []
    assert np.array_equal(list(video), truth) and np.array_equal(video[::4], truth[::4])
    graph = pickle.loads(pickle.dumps(video.to_dask(5) + 0))
    assert np.array_equal(graph.compute(), truth)


def test_slow_motion_and_a_held_frame(track, tmp_path):
    source, truth = track
    edits = [(0, 6), (6, 12, 0.5), (30, 9, 0), (60, 3)]
    video = va.VideoArray(mp4_boxes.with_edits(source, tmp_path / "a.mov", edits), errors="raise")
    assert np.array_equal(video[:], truth[[*range(12), 30, 60, 61, 62]])
    np.testing.assert_allclose(video.times * 30, [*range(6), *range(6, 18, 2), 18, 27, 28, 29], atol=0.01)


def test_entries_that_all_lie_past_the_end_are_refused(clip, tmp_path):
    with pytest.raises(va.VideoError, match="hides every frame"):
        va.VideoArray(mp4_boxes.with_edits(clip, tmp_path / "a.mp4", [(300, 3), (400, 3)]))
