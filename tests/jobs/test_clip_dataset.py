"""`Clips` without torch. extras/test_torch.py has it in loaders."""

import copy
import multiprocessing
import pickle
import warnings
from fractions import Fraction

import clips
import hooks
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from servers import serve as serve_files

import videoarray as va


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for at, length in enumerate((40, 5, 13)):
        clips.write(folder / f"{at}.mp4", length, first=100 * at)
    return folder


def starts(dataset):
    return [int(item["frames"][0]) for item in dataset]


def test_an_item_is_a_clip_of_its_video(folder):
    dataset = va.Clips(folder, (4, 3), per_video=2, height=24)
    assert len(dataset) == 6 and dataset.sources == tuple(str(folder / f"{at}.mp4") for at in range(3))
    for at, item in enumerate(dataset):
        assert item["video"] == at // 2
        assert_array_equal(item["pixels"], va.VideoArray(dataset.sources[at // 2], height=24)[item["frames"]])
        assert item["pixels"].flags.writeable and item["pixels"].flags.c_contiguous
        assert at // 2 == 1 or set(np.diff(item["frames"])) == {3}
    assert dataset[2]["frames"].tolist() == [0, 3, 4, 4]
    assert_array_equal(dataset[np.int64(-6)]["frames"], dataset[0]["frames"])


def test_starts_depend_on_the_seed_the_item_and_the_epoch_alone(folder):
    dataset, seen = va.Clips([folder / "2.mp4"] * 3, (4, 3), per_video=4), []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        seen.append(starts(dataset))
    assert seen[0] == seen[2] != seen[1] and set(seen[0] + seen[1]) == {0, 1, 2, 3}
    assert starts(va.Clips(dataset.sources, (4, 3), per_video=4, seed=1)) not in seen
    dataset.set_epoch(1)
    others = pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset)
    dataset.set_epoch(2)
    assert list(map(starts, others)) == [seen[1]] * 2


def test_without_chance_they_are_those_of_count(folder):
    for count in (1, 3):
        rows = va.map_videos(lambda batch: [0] * len(batch), folder, clip=(4, 3), count=count, progress=False)
        assert (
            starts(va.Clips(folder, (4, 3), per_video=count, random=False)) == rows["frame"].values.tolist()
        )


def test_a_clip_of_a_recording_stays_in_one_file(folder):
    dataset = va.Clips({"all": folder, "lazy": va.imread(folder / "0.mp4")[30:]}, (4, 3), per_video=150)
    assert set(starts(dataset)[:150]) <= {*range(31), *range(45, 49)} and dataset[-1]["frames"][0] == 30
    assert dataset.sources == ("all", "lazy") and max(starts(dataset)) >= 45


def serve(dataset, pipe):
    while pipe.recv():
        pipe.send(starts(dataset))


def test_a_running_process_sees_the_epoch(folder):
    dataset, context = va.Clips(folder, (2, 1), per_video=3), multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    (worker := context.Process(target=serve, args=(dataset, far_end), daemon=True)).start()
    for epoch in (1, 2):
        dataset.set_epoch(epoch)
        pipe.send(True)
        assert pipe.recv() == starts(dataset)
    pipe.send(False)
    worker.join()


@pytest.mark.small_files
def test_a_file_is_opened_when_first_read_and_once(folder, counts):
    dataset = va.Clips([folder / "0.mp4", *(folder / f"absent {at}.mp4" for at in range(5000))], (2, 1))
    assert len(dataset) == 5001 and not counts.bytes and not counts.opens
    for epoch in range(3):
        dataset.set_epoch(epoch)
        dataset[0]
    assert len(counts.scans) == 1
    with pytest.raises(FileNotFoundError, match=r"absent 6\.mp4"):
        dataset[7]


def test_an_unreadable_file_is_named_and_check_finds_it(folder, tmp_path, capsys):
    for name, data in {"cat": (folder / "0.mp4").read_bytes(), "dog": b"nothing", "emu": b""}.items():
        (tmp_path / f"{name}.mp4").write_bytes(data)
    with pytest.raises(va.VideoError, match=r"dog\.mp4(.|\n)*videoarray check"):
        list(va.Clips(tmp_path, (2, 1)))
    assert hooks.run_command(["check", str(tmp_path)]) == 2
    lines = capsys.readouterr().out.splitlines()
    assert [name for name in ("cat", "dog", "emu") if any(f"{name}.mp4: unreadable" in x for x in lines)] == [
        "dog",
        "emu",
    ]
    for name in ("dog", "emu"):
        (tmp_path / f"{name}.mp4").write_bytes((folder / "1.mp4").read_bytes())
    assert hooks.run_command(["check", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"clip": None},
        {"clip": (0, 1)},
        {"clip": 4},
        {"clip": 0, "fps": 8},
        {"fps": 8},
        {"fps": 0, "clip": 4},
        {"per_video": 0},
        {"seed": None},
        {"random": "yes"},
        {"unreadable": "skip"},
        {"height": 0},
    ],
)
def test_bad_options_are_refused(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        va.Clips(folder, **{"clip": (2, 1)} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"rate": 30},
        {"rate": 8},
        {"rate": 5},
        {"rate": Fraction(30000, 1001), "container": "matroska"},
        {"rate": 100, "pts": np.cumsum(np.arange(40) % 7 + 1).tolist()},
    ],
)
def test_with_fps_the_frames_are_the_nearest_to_even_moments(tmp_path, options):
    path = clips.write(tmp_path / "a.mp4", 40, **options)
    times = va.VideoArray(path).times
    items = list(va.Clips([path], 9, fps=8, per_video=40, random=False))
    for item in items:
        moments = item["times"][0] + np.arange(9) / 8
        least_distances = abs(times[:, None] - moments).min(axis=0)
        np.testing.assert_allclose(abs(item["times"] - moments), least_distances, atol=1e-9)
        assert clips.numbers_of(item["pixels"]) == item["frames"].tolist()
        assert_array_equal(item["times"], times[item["frames"]])
    assert set(starts(items)) == set(np.flatnonzero(times + 1 <= times[-1] + 1e-6))


def test_with_fps_a_short_video_repeats_its_last_frame_and_a_clip_stays_in_its_file_or_span(folder):
    assert va.Clips(folder / "1.mp4", 4, fps=10)[0]["frames"].tolist() == [0, 3, 4, 4]
    recording = va.Clips({"all": folder}, 4, fps=10, per_video=35, random=False)
    assert starts(recording) == [*range(31), *range(45, 49)]
    table = pd.DataFrame({"source": folder / "0.mp4", "start": [0.5, 1], "stop": [0.9, 1.15]})
    spans = va.Clips(table, 4, fps=10, per_video=20)
    assert {tuple(item["frames"]) for item in spans} == {
        *((at, at + 3, at + 6, at + 9) for at in (15, 16, 17)),
        (30, 33, 34, 34),
    }


def test_fps_needs_times():
    with pytest.raises(ValueError, match="has no times"):
        va.Clips([np.zeros((9, 4, 4))], 4, fps=8)[0]


@pytest.fixture
def with_bad_files(folder, tmp_path):
    """Items 1, 3 and 4 cannot be read, and the last two have one file."""
    (tmp_path / "text.mp4").write_bytes(b"no video")
    good = [folder / f"{at}.mp4" for at in range(3)]
    return [good[0], tmp_path / "absent.mp4", good[1], tmp_path / "text.mp4", tmp_path / "text.mp4", good[2]]


def videos_and_starts(items):
    return [(item["video"], int(item["frames"][0])) for item in items]


@pytest.mark.parametrize("as_sources", [list, lambda paths: pd.DataFrame({"source": paths})])
def test_an_unreadable_item_becomes_another_with_one_warning_a_file(with_bad_files, as_sources):
    def dataset(**options):
        return va.Clips(as_sources(with_bad_files), (2, 1), per_video=3, unreadable="replace", **options)

    first, by_epoch = dataset(), []
    with pytest.warns(va.DecodeWarning) as caught:
        for epoch in range(3):
            first.set_epoch(epoch)
            by_epoch.append(videos_and_starts(first))
    assert sorted("absent.mp4" in str(warning.message) for warning in caught) == [False, True]
    for seen in by_epoch:
        for item, (video, start) in enumerate(seen):
            assert video in (0, 2, 5) and seen[3 * video + item % 3] == (video, start)
            assert item // 3 in (video, 1, 3, 4)
    videos = [[video for video, _ in seen] for seen in by_epoch]
    assert videos[0] != videos[1] != videos[2]

    with warnings.catch_warnings(action="ignore"):
        backwards = dataset()
        assert videos_and_starts(backwards[item] for item in range(17, -1, -1))[::-1] == by_epoch[0]
        assert [item["video"] for item in dataset(seed=1)] != videos[0]


def count_warnings(dataset, pipe):
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(dataset)
    pipe.send(sum(warning.category is va.DecodeWarning for warning in caught))


def test_a_warning_that_a_worker_gave_is_not_repeated(with_bad_files):
    dataset, context = (
        va.Clips(with_bad_files, (2, 1), unreadable="replace"),
        multiprocessing.get_context("spawn"),
    )
    pipe, far_end = context.Pipe()
    (worker := context.Process(target=count_warnings, args=(dataset, far_end), daemon=True)).start()
    assert pipe.recv() == 2
    worker.join()
    list(dataset)  # a warning would be an error


def test_one_readable_file_is_found_and_none_is_an_error(folder):
    absent = [folder / f"absent {at}.mp4" for at in range(200)]
    with pytest.warns(va.DecodeWarning):
        assert va.Clips([*absent, folder / "0.mp4"], (2, 1), unreadable="replace")[3]["video"] == 200
    with pytest.raises(FileNotFoundError, match=r"absent 3\.mp4(.|\n)*No other item could be read"):
        va.Clips(absent, (2, 1), unreadable="replace")[3]


def test_damage_shows_in_status_and_is_replaced_only_if_it_is_an_error(folder, tmp_path):
    damaged = clips.write(tmp_path / "damaged.avi", 4, "mjpeg", pix_fmt="yuvj420p")
    clips.overwrite(damaged, *clips.packet_spans(damaged)[2])
    sources = [damaged, folder / "0.mp4"]
    with pytest.warns(va.DecodeWarning, match="damage in frame 2"):
        item = va.Clips(sources, (4, 1), unreadable="replace")[0]
    assert item["video"] == 0 and item["status"].tolist() == [0, 0, 2, 0]
    with pytest.warns(va.DecodeWarning, match="Replaced.*damage in frame 2"):
        item = va.Clips(sources, (4, 1), unreadable="replace", errors="raise")[0]
    assert item["video"] == 1 and item["status"].tolist() == [0] * 4
    assert all(item[name].flags.writeable for name in ("frames", "times", "status"))  # or torch warns


def test_a_span_that_a_broken_download_lacks_is_replaced(folder, tmp_path):
    path = clips.write(tmp_path / "cut.mkv", 60, "ffv1")
    path.write_bytes(path.read_bytes()[: clips.packet_spans(path)[20][0] + 20])
    table = pd.DataFrame({"source": [path, folder / "0.mp4"], "start": 1})
    with pytest.warns(va.DecodeWarning) as caught:
        assert va.Clips(table, (2, 1), unreadable="replace")[0]["video"] == 1
    assert "It is cut short" in str(caught[-1].message)


def test_only_the_faults_of_a_file_are_replaced(folder, tmp_path, pauses):
    def fail(batch, *, frames):
        if frames[-1] > 35:
            raise ValueError("a bug")
        return batch

    good = folder / "0.mp4"
    gray = clips.write(tmp_path / "gray.mkv", 3, "ffv1", pix_fmt="gray")
    with pytest.raises(ValueError, match="format='rgb24'"):
        va.Clips([gray, good], (2, 1), unreadable="replace")[1]
    with pytest.raises(ValueError, match="a bug"):
        va.Clips([va.apply(fail, good), gray], (40, 1), unreadable="replace")[0]
    with serve_files(folder) as server, pytest.raises(OSError, match="I/O failed"):
        server.fail(*[503] * 100)
        va.Clips([server.url("0.mp4"), good], (2, 1), unreadable="replace")[0]


def test_only_the_latest_video_keeps_its_decoder(folder, monkeypatch):
    hooks.set_cores(monkeypatch, 1)
    assert len(list(va.Clips(folder, (2, 1)))) == 3 and hooks.idle_decoders() == 1
