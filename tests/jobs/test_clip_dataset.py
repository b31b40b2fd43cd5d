"""`Clips` without torch. extras/test_torch.py has it in loaders."""

import copy
import multiprocessing
import pickle

import clips
import hooks
import numpy as np
import pytest
from numpy.testing import assert_array_equal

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
    [{"clip": None}, {"clip": (0, 1)}, {"per_video": 0}, {"seed": None}, {"random": "yes"}, {"height": 0}],
)
def test_bad_options_are_refused(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        va.Clips(folder, **{"clip": (2, 1)} | options)
