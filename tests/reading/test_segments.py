import pickle
import shutil
import threading

import clips
import fsspec
import hooks
import numpy as np
import probes
import psutil
import pytest

import videoarray as va

LENGTHS = [7, 15, 1, 7, 7, 7, 7, 7, 7, 7, 4, 3]
STARTS = np.cumsum([0, *LENGTHS]).tolist()
ALL = list(range(STARTS[-1]))


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """0.avi to 11.avi, among the other things that a rig and a Mac leave there. Not to be changed."""
    folder = tmp_path_factory.mktemp("rigs") / "mouse [3]"
    (folder / "behaviour.avi").mkdir(parents=True)
    for segment, length in enumerate(LENGTHS):
        clips.write(folder / f"{segment}.avi", length, "mpeg4", first=STARTS[segment])
    for name in ("timeStamps.csv", "metaData.json", "._0.avi"):
        (folder / name).write_text("not a video")
    return folder


@pytest.fixture
def own_rig(rig, tmp_path):
    return shutil.copytree(rig, tmp_path / "rig")


@pytest.mark.parametrize("pattern", ["", "*.avi", "*", "[0-9]*.avi", "**/*.avi"])
def test_a_folder_or_a_glob_is_one_array_in_natural_order(rig, pattern):
    assert clips.numbers_of(va.VideoArray(rig / pattern)) == ALL


def test_a_list_keeps_its_order_and_its_repeats(rig):
    video = va.VideoArray([rig / "10.avi", str(rig / "2.avi"), rig / "10.avi"])
    expected = [72, 73, 74, 75, 22, 72, 73, 74, 75]
    assert clips.numbers_of(video[:]) == expected
    assert clips.numbers_of(pickle.loads(pickle.dumps(video.to_dask("gop"))).compute()) == expected
    assert video.locate(6) == (str(rig / "10.avi"), 1)


@pytest.mark.parametrize("pattern", ["", "/", "/*.avi"])
def test_segments_in_another_filesystem(rig, tmp_path, pattern):
    memory, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    memory.pipe({f"{folder}/{path.name}": path.read_bytes() for path in rig.iterdir() if path.is_file()})
    try:
        assert clips.numbers_of(va.VideoArray(f"memory://{folder}{pattern}")[:]) == ALL
    finally:
        memory.rm(folder, recursive=True)


def test_selections_cross_segments(rig):
    video, truth = va.VideoArray(rig), np.concatenate([clips.play(rig / f"{n}.avi") for n in range(12)])
    for key in (22, -1, slice(5, 40), slice(None, None, -3), [78, 0, 22, 21, 78], np.s_[20:25, 3:9, ::2, 0]):
        np.testing.assert_array_equal(video[key], truth[key])
        np.testing.assert_array_equal(video.to_dask(10)[key].compute(), truth[key])


def test_times_run_on(rig):
    video = va.VideoArray(rig)
    np.testing.assert_allclose(video.times, np.arange(79) / 30, atol=1e-9)
    assert video.frame_at(np.arange(79) / 30).tolist() == ALL
    assert (video.fps, video.info.duration_seconds) == pytest.approx((30, 79 / 30))
    assert repr(video).startswith("<VideoArray 'mouse [3]' (12 files) (79, 48, 64, 3)")


def test_segments_may_differ_in_container_codec_and_rate(tmp_path):
    clips.write(tmp_path / "part1.ts", 10)
    clips.write(tmp_path / "part2.mkv", 10, "mpeg4", first=10, rate=10)
    clips.write(tmp_path / "Part3.mp4", 10, first=20)
    video = va.VideoArray(tmp_path)
    assert clips.numbers_of(video) == list(range(30))
    np.testing.assert_allclose(np.diff(video.times), [1 / 30] * 10 + [0.1] * 10 + [1 / 30] * 9, atol=1e-3)


def test_locate(rig):
    video = va.VideoArray(rig)
    expected = [(str(rig / f"{n}.avi"), at) for n, length in enumerate(LENGTHS) for at in range(length)]
    assert [video.locate(frame) for frame in ALL] == expected
    assert video.locate(-1) == expected[-1]
    with pytest.raises(IndexError):
        video.locate(79)


def test_chunks_follow_each_segments_keyframes(rig):
    video = va.VideoArray(rig)
    assert video.keyframes.tolist() == sorted([*STARTS[:-1], 7 + 12])
    assert video.to_dask("gop").chunks[0] == (7, 12, 3, *LENGTHS[2:])
    grouped = va.imread(rig, chunks=20)
    assert grouped.chunks[0] == (19, 18, 14, 14, 14)
    assert clips.numbers_of(grouped.compute()) == ALL


@pytest.mark.parametrize("named", [False, True])
def test_each_segment_is_scanned_once(own_rig, tmp_path, counts, named):
    index = tmp_path / "indexes.zarr" if named else None
    va.VideoArray(own_rig, index=index)
    assert len(counts.scans) == 12
    clips.write(own_rig / "12.avi", 5, "mpeg4", first=79)
    assert clips.numbers_of(va.VideoArray(own_rig, index=index)) == list(range(84))
    assert len(counts.scans) == 13


def test_one_frame_cache_serves_all_segments(rig, tmp_path, counts):
    first = va.VideoArray(rig, frame_cache=tmp_path / "frames.zarr")[:]
    counts.packets.clear()
    np.testing.assert_array_equal(va.VideoArray(rig, frame_cache=tmp_path / "frames.zarr")[:], first)
    assert clips.numbers_of(first) == ALL
    assert not counts.packets


def test_damage_is_numbered_along_the_whole_recording(tmp_path):
    paths = [clips.write(tmp_path / f"{n}.mp4", 36, first=36 * n) for n in range(3)]
    clips.overwrite(paths[1], *clips.packet_spans(paths[1])[12])
    report = va.VideoArray(tmp_path).check()
    assert (report.ok, report.damaged.tolist(), report.gaps.tolist()) == (False, list(range(48, 60)), [])
    with pytest.raises(va.DecodeError) as caught:
        va.VideoArray(tmp_path, errors="raise")[50]
    assert (caught.value.source, caught.value.frames) == (str(paths[1]), (50,))


def test_map_frames_sees_neighbours_across_segments(rig, tmp_path):
    def before(batch):
        return np.array(clips.numbers_of(batch[:-1]))

    video = va.VideoArray(rig, timestamps=5 + np.arange(79) / 20)
    result = va.map_frames(before, video, tmp_path / "out.zarr", batch_size=8, overlap=(1, 0), progress=False)
    assert result["result"].values.tolist() == [0, *ALL[:-1]]
    np.testing.assert_array_equal(result.time, video.times)


def test_a_thousand_segments_open_in_parallel_and_hold_few_handles(tmp_path, monkeypatch):
    pair = [clips.write(tmp_path / f"{n}.avi", 2, "mpeg4", first=2 * n).read_bytes() for n in range(2)]
    for n in range(2, 1000):
        (tmp_path / f"{n}.avi").write_bytes(pair[n % 2])
    process, together = psutil.Process(), threading.Barrier(2, timeout=60)
    handles = getattr(process, "num_fds", None) or process.num_handles
    before, seen = handles(), []

    def scan(source, stream):
        if source.place.basename in ("1.avi", "2.avi"):
            together.wait()
        seen.append(handles())

    hooks.watch(monkeypatch, "scan", scan)
    video = va.VideoArray(tmp_path, index=False)
    for frame, pixels in enumerate(video):
        assert clips.number_of(pixels) == frame % 4
        seen.append(handles())
    assert len(seen) == 3000
    assert max(seen) - before < 100
    probes.wait_for(lambda: not any(thread.name == "videoarray" for thread in threading.enumerate()), 30)
    assert video.locate(1999) == (str(tmp_path / "999.avi"), 1)
    assert video.frame_at(np.arange(2000) / 30).tolist() == list(range(2000))


def test_a_segment_of_another_size_is_named(own_rig):
    clips.write(own_rig / "5.avi", 7, "mpeg4", first=STARTS[5], size=(96, 64))
    with pytest.raises(
        va.VideoError, match=r"5\.avi: its frames are \(96, 64, 3\).*0\.avi are \(48, 64, 3\)"
    ):
        va.VideoArray(own_rig)
    assert clips.numbers_of(va.VideoArray(own_rig, height=48, width=64)) == ALL


@pytest.mark.parametrize("content", [b"", b"not a video" * 100], ids=["empty", "text"])
def test_an_unreadable_segment_is_named(own_rig, content):
    (own_rig / "7.avi").write_bytes(content)
    with pytest.raises(va.VideoError, match=r"7\.avi"):
        va.VideoArray(own_rig)


def test_nothing_to_open_is_file_not_found(rig, tmp_path):
    (tmp_path / "times.csv").touch()
    for source, named in [
        (tmp_path, tmp_path.name),
        (rig / "*.mp4", r"\*\.mp4"),
        (tmp_path / "absent" / "*.avi", "absent"),
        ([rig / "0.avi", rig / "12.avi"], r"12\.avi"),
        ([], "empty"),
    ]:
        with pytest.raises(FileNotFoundError, match=named):
            va.VideoArray(source)


def test_timestamps_are_kept_as_given(rig):
    given = 1.7e9 + np.arange(79) / 20
    video = va.VideoArray(rig, timestamps=given.tolist())
    np.testing.assert_array_equal(video.times, given)
    np.testing.assert_array_equal(video.to_xarray().time, given)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(video)).times, given)
    assert video.frame_at(given + 0.01).tolist() == ALL
    assert video.fps == pytest.approx(20)


def test_the_users_timestamps_stay_the_users(rig):
    given = np.arange(79.0)
    video = va.VideoArray(rig, timestamps=given)
    given[3] = 100
    assert video.times[3] == 3


def test_wrong_timestamps_give_the_counts_or_the_place(rig):
    with pytest.raises(ValueError, match="80 timestamps for 79 frames"):
        va.VideoArray(rig, timestamps=range(80))
    with pytest.raises(ValueError, match=r"timestamps\[40\] is 39.0 after 39.0"):
        va.VideoArray(rig, timestamps=[*range(40), *range(39, 78)])
    with pytest.raises(ValueError, match=r"timestamps\[78\] is nan"):
        va.VideoArray(rig, timestamps=[*range(78), np.nan])


def test_check_finds_dropped_frames_in_a_rigs_jittery_clock(rig):
    taken = np.delete(np.arange(83), [22, 50, 51, 52])
    milliseconds = np.round(taken * 1000 / 30 + np.random.default_rng(0).uniform(-4, 4, 79))
    report = va.VideoArray(rig, timestamps=milliseconds / 1000).check()
    assert (report.ok, report.gaps.tolist()) == (True, [22, 49])
    assert "about 4 dropped" in str(report)
    assert not va.VideoArray(rig).check().findings
