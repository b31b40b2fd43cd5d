"""`map_videos`, and `open_results` of its stores."""

import itertools
import os
import pickle
import shutil
from functools import partial
from types import SimpleNamespace

import clips
import dask
import numpy as np
import pytest
import xarray as xr
from interleaving import killed_at
from numpy.testing import assert_array_equal
from servers import serve
from store_files import contents

import videoarray as va
from videoarray._io import retries
from videoarray._jobs import task, video_task
from videoarray._stores import stored_dataset

LENGTHS = [5, 9, 3, 14, 7, 1, 6, 11, 4, 8]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Clip n shows the numbers from 100 n on."""
    folder = tmp_path_factory.mktemp("clips")
    for at, length in enumerate(LENGTHS):
        clips.write(folder / f"{at}.{('mp4', 'mkv')[at % 2]}", length, first=100 * at, rate=(10, 25)[at % 2])
    return folder


@pytest.fixture
def paths(originals, tmp_path):
    return sorted(shutil.copytree(originals, tmp_path / "clips").iterdir())


class Model:
    def __init__(self):
        self.batches = []

    def __call__(self, batch):
        self.batches.append(numbers := clips.numbers_of(batch))
        return {
            "number": numbers,
            "label": [f"n{n}" for n in numbers],
            "boxes": [np.full((n % 3, 2), n) for n in numbers],
        }

    @property
    def videos(self):
        return sorted({number // 100 for batch in self.batches for number in batch})


def run(func, sources, store=None, **options):
    return va.map_videos(
        func, sources, store, **{"progress": False, "batch_size": 8, "resume": store is not None} | options
    )


def check(result, order=range(10)):
    numbers = np.concatenate([100 * at + np.arange(LENGTHS[at]) for at in order])
    assert_array_equal(result["number"], numbers)
    assert_array_equal(result["frame"], numbers % 100)
    assert result["label"].values.tolist() == [f"n{n}" for n in numbers]
    assert_array_equal(result["boxes"][:, 0], np.repeat(numbers, numbers % 3))
    assert_array_equal(result["boxes_video"], np.repeat(result["row_video"].values, numbers % 3))
    assert result.attrs["complete"] and not result["status"].any()


def test_every_row_is_on_its_video_and_clips_share_batches(paths):
    made = []
    result = run(
        lambda batch, model: model(batch), paths[0].parent, setup=lambda: made.append(Model()) or made[0]
    )
    check(result)
    assert result["source"].values.tolist() == list(map(str, paths)) and set(result["error"].values) == {""}
    assert_array_equal(result["row_video"], np.repeat(range(10), LENGTHS))
    assert_array_equal(result["time"], np.concatenate([va.VideoArray(path).times for path in paths]))
    assert len(made) == 1 and sum(len(batch) < 8 for batch in made[0].batches) <= 2


def test_func_is_told_each_frames_number_time_and_file_also_with_padding(paths):
    def told(batch, *, frames, times, source):
        assert len(batch) == len(frames) == len(times) == len(source) == 8
        return {"f": frames, "t": times, "s": source}

    result = run(told, paths, pad=True)
    assert_array_equal(result["f"], result["frame"]), assert_array_equal(result["t"], result["time"])
    assert_array_equal(result["s"], result["source"].values[result["row_video"]])


@pytest.mark.parametrize(
    ("fps", "frames"),
    [(2, [0, 5, 10]), (0.1, [0]), (15, [0, 0, 1, 2, 2, 3, 4, 4, 5, 6, 6, 7, 8, 8, 9, 10, 10])],
)
def test_fps_takes_the_frames_on_screen(tmp_path, fps, frames):
    result = run(clips.numbers_of, [clips.write(tmp_path / "a.mkv", 11, rate=10)], fps=fps)
    assert result["result"].values.tolist() == result["frame"].values.tolist() == frames


def test_mixed_sizes_bytes_and_repeats(paths, tmp_path):
    sources = [
        paths[0],
        clips.write(tmp_path / "tall.mp4", 4, size=(96, 32), first=40),
        paths[2].read_bytes(),
        paths[0],
    ]
    assert run(clips.numbers_of, sources)["result"].values.tolist() == [
        *range(5),
        *range(40, 44),
        200,
        201,
        202,
        *range(5),
    ]
    assert run(np.copy, sources, height=16, width=16, fit="crop")["result"].shape == (17, 16, 16, 3)


def test_a_long_video_is_split_and_each_packet_decoded_once(long_gops, counts, monkeypatch):
    tasks, real = [], video_task.Worker
    monkeypatch.setattr(video_task, "Worker", lambda *arguments: tasks.append(real(*arguments)) or tasks[-1])
    assert run(clips.numbers_of, [long_gops])["result"].values.tolist() == list(range(600))
    assert sorted(own.done for own in tasks) == [0, 200, 200, 200] and len(counts.packets) < 620


def test_videos_that_a_task_has_no_time_for_become_new_tasks(paths, monkeypatch):
    monkeypatch.setattr(video_task, "TASK_FRAMES", 10)
    check(run(Model(), paths))


def test_unreadable_files_are_recorded_named_once_and_tried_again(paths, tmp_path):
    good = {at: paths[at].read_bytes() for at in (1, 4, 6)}
    paths[1].write_text("no video"), paths[4].write_bytes(b""), paths[6].unlink()
    with pytest.warns(va.DecodeWarning, match=r"1\.mkv.*4\.mp4.*6\.mp4") as caught:
        result = run(Model(), paths, tmp_path / "out")
    check(result, [0, 2, 3, 5, 7, 8, 9])
    assert len(caught) == 1 and np.flatnonzero(result["error"].values).tolist() == [1, 4, 6]
    xr.testing.assert_identical(va.open_results(tmp_path / "out"), result)
    for at, data in good.items():
        paths[at].write_bytes(data)
    check(run(model := Model(), paths, tmp_path / "out"))
    assert model.videos == [1, 4, 6]


def test_damage_marks_rows_or_with_raise_leaves_the_file_out(paths):
    clips.overwrite(paths[8], *clips.packet_spans(paths[8])[2])
    with pytest.warns(va.DecodeWarning, match=r"Damaged.*8\.mp4"):
        result = run(Model(), paths)
    assert set(result["row_video"].values[result["status"] > 0]) == {8}
    with pytest.warns(va.DecodeWarning, match="unreadable"):
        check(run(Model(), paths, errors="raise"), [*range(8), 9])


def test_an_exception_in_func_names_the_files_and_frames_and_keeps_the_rest(paths, tmp_path):
    with pytest.raises(ValueError, match="a model") as caught, dask.config.set(scheduler="synchronous"):
        run(
            lambda batch: Model()(batch) if 303 not in clips.numbers_of(batch) else int("a model"),
            paths,
            tmp_path / "out",
        )
    assert caught.value.__notes__ == [f"func raised this for {paths[2]}, frame 2; {paths[3]}, frames 0-6"]
    partial = va.open_results(tmp_path / "out")
    assert not partial.attrs["complete"] and partial["finished"].values.tolist() == [True] * 2 + [False] * 8
    assert partial["number"].values.tolist() == [*range(5), *range(100, 109), 200, 201]
    check(run(model := Model(), paths, tmp_path / "out", batch_size=3))
    assert min(map(min, model.batches)) == 202


def test_a_failing_network_is_not_a_bad_file(paths, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=float))
    with serve(paths[0].parent) as server:
        urls = [server.url(path.name) for path in paths]
        server.always = lambda name, *_: 503 if name == "9.mkv" else None
        with pytest.raises(OSError, match="503"):
            run(Model(), urls, tmp_path / "out")
        server.reset()
        check(run(Model(), urls, tmp_path / "out"))
        server.reset()
        check(run(pytest.fail, urls, tmp_path / "out"))
        assert server.bytes == server.requests == 10


def test_resuming_does_only_new_and_changed_videos_in_any_order(paths, tmp_path, counts):
    run(Model(), paths[:7], tmp_path / "out")
    before = contents(tmp_path / "out" / "_pieces")
    clips.remux(paths[2].rename(tmp_path / "old.mp4"), paths[2], container_options={"movflags": "faststart"})
    os.utime(paths[3], (10**9, 10**9))
    order = [9, 3, 0, 8, 2, 7, 1, 6, 5, 4]
    counts.scans.clear()
    check(run(model := Model(), [paths[at] for at in order], tmp_path / "out"), order)
    assert model.videos == [2, 7, 8, 9] and len(counts.scans) <= 5
    assert before.items() <= contents(tmp_path / "out" / "_pieces").items()
    check(va.open_results(tmp_path / "out"), order)
    check(run(pytest.fail, paths[:2], tmp_path / "out"), [0, 1])
    check(run(pytest.fail, paths, tmp_path / "out", setup=pytest.fail))


def test_a_copied_project_is_resumed(paths, tmp_path):
    run(Model(), paths, paths[0].parent / "out.zarr")
    copy = shutil.copytree(paths[0].parent, tmp_path / "copy", copy_function=shutil.copy)
    check(result := run(pytest.fail, copy, copy / "out.zarr"))
    xr.testing.assert_identical(va.open_results(copy / "out.zarr"), result)


def test_a_call_may_be_killed_at_any_step(paths, tmp_path, monkeypatch):
    monkeypatch.setattr(task, "SAVE_SECONDS", -1)
    with dask.config.set(scheduler="synchronous"):
        for step in itertools.count():
            store = tmp_path / f"{step}.zarr"
            if not killed_at(step, partial(run, Model(), paths[:4], store, index=False)):
                break
            saved = va.open_results(store).get("number", []) if (store / "zarr.json").exists() else []
            check(run(model := Model(), paths[:4], store), range(4))
            assert len(saved) + sum(map(len, model.batches)) == sum(LENGTHS[:4]), step
    assert step > 10


def test_another_job_is_refused_and_overwrite_starts_again(paths, tmp_path, clip):
    run(Model(), paths, tmp_path / "out", version="a")
    for options in ({"version": "b"}, {"version": "a", "fps": 1}, {"version": "a", "height": 8}):
        with pytest.raises(ValueError, match="started with another"):
            run(Model(), paths, tmp_path / "out", **options)
    with pytest.raises(ValueError, match="another function"):
        va.map_frames(Model(), clip, tmp_path / "out", resume=True)
    assert set(run(clips.numbers_of, paths, tmp_path / "out", resume=False, overwrite=True)) == {
        "result",
        "status",
        "error",
    }


def test_a_large_result_is_lazy(paths, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_dataset, "MOST_LOADED_BYTES", 0)
    monkeypatch.setattr(stored_dataset, "BLOCK_BYTES", 200)
    result = run(Model(), paths, tmp_path / "out")
    check(pickle.loads(pickle.dumps(result))), check(result)


def test_many_clips_make_few_objects_and_show_progress(paths, tmp_path, capsys):
    for at in range(300):
        shutil.copy(paths[0], tmp_path / f"{at}.mp4")
    assert run(Model(), tmp_path / "*.mp4", tmp_path / "out", progress=True).sizes["row"] == 1500
    assert len(contents(tmp_path / "out")) < 40
    assert "300/300" in (shown := capsys.readouterr().err) and "1500 frames" in shown


@pytest.mark.parametrize(
    "options", [{"fps": 0}, {"timestamps": [0]}, {"frame_cache": "x"}, {"version": 2}, {"hieght": 2}], ids=str
)
def test_bad_arguments_are_refused_before_the_store_is_made(paths, tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        run(Model(), paths, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_no_video_of_a_folder_or_a_list_is_passed_over(paths):
    folder = paths[0].parent
    clips.write(folder / "rare.f4v", 2, container="flv")
    (folder / "dangling.mp4").symlink_to("gone"), (folder / "loop.mp4").symlink_to("loop.mp4")
    with serve(folder) as server, pytest.warns(va.DecodeWarning, match="unreadable"):
        server.always = 451
        result = run(clips.numbers_of, [folder, folder / "Song [dQw4].mp4", server.url("0.mp4")])
    assert [bool(error) for error in result["error"].values] == [False] * 10 + [True, True, False, True, True]
    assert result.sizes["row"] == sum(LENGTHS) + 2
