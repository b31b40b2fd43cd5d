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
from dask.callbacks import Callback
from interleaving import killed_at, paused_at, taking_turns
from numpy.testing import assert_array_equal
from servers import serve
from store_files import contents

import videoarray as va
from videoarray._io import retries
from videoarray._jobs import opening, task
from videoarray._stores import stored_dataset

STRIDE = int(os.environ.get("STEP_STRIDE", "11"))  # 1 tries every step of a call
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


def unchecked(func, sources, store, **options):
    """Resume without computing saved rows again, so that `func` sees only what was missing."""
    return run(func, sources, store, resume="force", **options)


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


def test_a_long_video_is_split_and_each_packet_decoded_once(long_gops, counts):
    done = []
    with Callback(posttask=lambda key, result, *_: done.append(result.done)):
        assert run(clips.numbers_of, [long_gops])["result"].values.tolist() == list(range(600))
    assert sorted(done) == [0, 200, 200, 200] and len(counts.packets) < 620


def test_videos_that_a_task_has_no_time_for_become_new_tasks(paths, monkeypatch):
    monkeypatch.setattr(opening, "TASK_FRAMES", 10)
    check(run(Model(), paths))


def test_unreadable_files_are_recorded_named_once_and_tried_again(paths, tmp_path):
    good = {at: paths[at].read_bytes() for at in (1, 4, 6)}
    paths[1].write_text("no video"), paths[4].write_bytes(b""), paths[6].unlink()
    with pytest.warns(va.DecodeWarning, match=r"1\.mkv.*4\.mp4.*6\.mp4") as caught:
        result = run(Model(), paths, tmp_path / "out")
    check(result, [0, 2, 3, 5, 7, 8, 9])
    assert len(caught) == 1 and np.flatnonzero(result["error"].values).tolist() == [1, 4, 6]
    xr.testing.assert_identical(va.open_results(tmp_path / "out"), result)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out"), result)
    for at, data in good.items():
        paths[at].write_bytes(data)
    check(unchecked(model := Model(), paths, tmp_path / "out"))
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
    check(run(model := Model(), paths, tmp_path / "out", batch_size=3, resume="force"))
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
        check(run(pytest.fail, urls, tmp_path / "out", resume="force"))
        assert server.bytes == server.requests == 10


def test_resuming_does_only_new_and_changed_videos_in_any_order(paths, tmp_path, counts):
    run(Model(), paths[:7], tmp_path / "out")
    clips.remux(paths[2].rename(tmp_path / "old.mp4"), paths[2], container_options={"movflags": "faststart"})
    os.utime(paths[3], (10**9, 10**9))
    order = [9, 3, 0, 8, 2, 7, 1, 6, 5, 4]
    counts.scans.clear()
    check(unchecked(model := Model(), [paths[at] for at in order], tmp_path / "out"), order)
    assert model.videos == [2, 7, 8, 9] and len(counts.scans) <= 5
    check(va.open_results(tmp_path / "out"), [*range(7), 9, 8, 7])
    check(run(pytest.fail, paths[:2], tmp_path / "out", resume="force"), [0, 1])
    check(run(pytest.fail, paths, tmp_path / "out", setup=pytest.fail, resume="force"))


def test_a_copied_project_is_resumed(paths, tmp_path):
    run(Model(), paths, paths[0].parent / "out.zarr")
    copy = shutil.copytree(paths[0].parent, tmp_path / "copy", copy_function=shutil.copy)
    check(result := run(model := Model(), copy, copy / "out.zarr"))
    assert len(model.batches) == 3  # which it has checked
    xr.testing.assert_identical(va.open_results(copy / "out.zarr"), result)


def test_a_call_may_be_killed_at_any_step(paths, tmp_path, monkeypatch):
    monkeypatch.setattr(task, "SAVE_SECONDS", -1)
    with dask.config.set(scheduler="synchronous"):
        for step in itertools.count():
            store = tmp_path / f"{step}.zarr"
            if not killed_at(step, partial(run, Model(), paths[:4], store, index=False)):
                break
            saved = va.open_results(store).get("number", []) if (store / "zarr.json").exists() else []
            check(unchecked(model := Model(), paths[:4], store), range(4))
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
    assert len(contents(tmp_path / "out")) < 44  # two for each variable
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


def videos_in(result):
    """The clips that a result has, once each is shown to have all its rows, wherever they lie."""
    found = [int(os.path.basename(source)[0]) for source in result["source"].values]
    for at, clip in enumerate(found):
        numbers = 100 * clip + np.arange(LENGTHS[clip])
        assert_array_equal(result["number"].values[result["row_video"].values == at], numbers)
        assert_array_equal(
            result["boxes"].values[result["boxes_video"].values == at, 0], np.repeat(numbers, numbers % 3)
        )
    return found


def change(path):
    """Other bytes, with the same frames."""
    clips.remux(path.rename(path.with_suffix(".old")), path, container_options={"movflags": "faststart"})


@pytest.mark.filterwarnings("error")
def test_a_finished_store_is_plain_zarr_and_grows_by_the_new_videos_alone(paths, tmp_path, monkeypatch):
    monkeypatch.setattr("videoarray._stores.joining.CHUNK_ROWS", 32)
    run(Model(), paths[:7], out := tmp_path / "out")
    before = {path: path.stat().st_mtime_ns for path in out.glob("number/c.*")}
    check(unchecked(model := Model(), paths[7:], out), [7, 8, 9])
    assert model.videos == [7, 8, 9] and not (out / "_unfinished").exists()
    assert len(before) > 10 and sum(path.stat().st_mtime_ns != time for path, time in before.items()) == 1
    for consolidated in (True, False):
        check(xr.open_zarr(out, chunks=None, consolidated=consolidated))


def test_rows_outlive_their_videos(paths, tmp_path):
    run(Model(), paths[:4], tmp_path / "out")
    paths[0].unlink(), paths[1].write_text("no video")
    with pytest.warns(va.DecodeWarning, match=r"1\.mkv"):
        check(run(Model(), paths[1:5], tmp_path / "out"), [2, 3, 4])
    check(va.open_results(tmp_path / "out"), range(5))


def test_a_changed_video_has_only_its_new_rows(paths, tmp_path):
    first = run(Model(), paths[:4], tmp_path / "out", fps=30)
    paths[3].unlink()
    clips.write(paths[1], 3, first=900, rate=30)
    second = unchecked(model := Model(), paths[:3], tmp_path / "out", fps=30)
    assert model.videos == [9] and second["number"].values[second["row_video"] == 1].tolist() == [
        900,
        901,
        902,
    ]
    stored = xr.open_zarr(tmp_path / "out", chunks=None)
    for name, owner in (("number", "row_video"), ("boxes", "boxes_video"), ("boxes_frame", "boxes_video")):
        for at, truth in enumerate([first, second, first, first]):
            assert_array_equal(
                stored[name].values[stored[owner] == at], truth[name].values[truth[owner] == at]
            )


@pytest.mark.parametrize("consolidated", [True, False])
def test_a_variable_that_the_user_adds_is_shown_and_grows_or_is_refused(paths, tmp_path, consolidated):
    run(Model(), paths[:2], out := tmp_path / "out")
    xr.Dataset({"score": ("row", np.arange(14.0))}).to_zarr(out, mode="a", consolidated=consolidated)
    assert_array_equal(va.open_results(out)["score"], range(14))
    assert_array_equal(run(Model(), paths[1:3], out)["score"], [*range(5, 14), *[np.nan] * 3])
    assert_array_equal(xr.open_zarr(out)["score"], [*range(14), *[np.nan] * 3])
    xr.Dataset({"age": ("video", [1, 2, 3])}).to_zarr(out, mode="a", consolidated=consolidated)
    with pytest.raises(ValueError, match=r"'age'.*Move it"):
        run(Model(), paths[:4], out)
    assert xr.open_zarr(out, consolidated=consolidated)["age"].values.tolist() == [1, 2, 3]
    shutil.rmtree(out / "age")
    check(unchecked(model := Model(), paths[:4], out), range(4))
    assert not model.batches


def test_an_absent_chunk_is_refused(paths, tmp_path):
    run(Model(), paths[:2], tmp_path / "out")
    (tmp_path / "out" / "number" / "c.0").unlink()
    with pytest.raises(va.VideoError, match="'number' is absent"):
        va.open_results(tmp_path / "out")


@pytest.fixture
def grown(paths, tmp_path, monkeypatch):
    """Gives copies of a store of three videos. The first has changed since, and the second is gone."""
    monkeypatch.setattr("videoarray._stores.joining.CHUNK_ROWS", 128)
    with dask.config.set(scheduler="synchronous"):
        run(Model(), paths[:3], tmp_path / "base")
        change(paths[0]), paths[1].unlink()
        yield lambda number: shutil.copytree(tmp_path / "base", tmp_path / f"{number}.zarr")


def test_no_finished_row_is_lost_by_a_kill_while_a_store_changes(paths, grown):
    for step in itertools.count(0, STRIDE):
        if not killed_at(step, partial(run, Model(), [paths[0], paths[3]], store := grown(step))):
            break
        seen = va.open_results(store)
        assert videos_in(seen.isel(video=slice(3))) == [0, 1, 2], step
        check(unchecked(model := Model(), [paths[0], paths[3]], store), [0, 3])
        assert videos_in(xr.open_zarr(store, chunks=None)) == [0, 1, 2, 3], step
        assert set(model.videos) <= {0, 3} and va.open_results(store).attrs["complete"], step
    assert step > 100


def test_another_call_may_add_videos_at_any_step(paths, grown):
    for step in itertools.count(0, STRIDE):
        with paused_at(step, partial(run, Model(), paths[2:5], store := grown(step))) as outcome:
            check(run(Model(), [paths[0], paths[3]], store), [0, 3])
        if not outcome:
            break
        check(outcome[0], [2, 3, 4])
        assert sorted(videos_in(xr.open_zarr(store, chunks=None))) == [0, 1, 2, 3, 4], step
    assert step > 100


def test_calls_that_take_turns_all_add_their_videos(paths, grown):
    lists = [[0, 3], [4, 3, 2], [5, 0]]
    for seed in range(int(os.environ.get("INTERLEAVINGS", "6"))):
        store = grown(seed)
        calls = (partial(run, Model(), [paths[at] for at in order], store) for order in lists)
        for future, order in zip(taking_turns(seed, *calls), lists, strict=True):
            try:
                check(future.result(), order)
            except va.VideoError as error:
                assert "done again" in str(error), seed
        assert sorted(videos_in(xr.open_zarr(store, chunks=None))) == list(range(6)), seed


def test_errors_raise_holds_for_saved_rows(paths, tmp_path):
    clips.overwrite(paths[8], *clips.packet_spans(paths[8])[2])
    with pytest.warns(va.DecodeWarning, match="Damaged"):
        run(Model(), paths, tmp_path / "out")
    with pytest.warns(va.DecodeWarning, match="unreadable"):
        check(result := run(Model(), paths, tmp_path / "out", errors="raise"), [*range(8), 9])
    assert "damage in frame" in result["error"].values[8]


def test_a_moved_video_is_done_again_if_func_is_told_its_path(paths, tmp_path):
    def told(batch, *, source):
        return source

    run(told, paths[:1], tmp_path / "out")
    copy = shutil.copy(paths[0], tmp_path / paths[0].name)
    assert set(run(told, [copy], tmp_path / "out")["result"].values) == {str(copy)}


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ({"videoarray.max-pixels": "many"}, {}),
        ({"videoarray.max-frames": []}, {}),
        ({}, {"height": 2**15, "width": 2**15}),
        ({}, {"index": "nosuch://a"}),
    ],
)
def test_a_bad_setting_ends_the_job(paths, setting, options):
    with dask.config.set(setting), pytest.raises(ValueError, match=r"videoarray\.max|nosuch"):
        run(Model(), paths, **options)


def test_overwrite_waits_until_func_has_worked(paths, tmp_path):
    run(Model(), paths, tmp_path / "out")
    before, again = contents(tmp_path / "out"), {"resume": False, "overwrite": True}
    with pytest.raises(AttributeError):
        run(lambda batch: batch.typo, paths, tmp_path / "out", **again)
    with pytest.warns(va.DecodeWarning, match="unreadable"):
        run(Model(), [tmp_path / "typo.mp4"], tmp_path / "out", **again)
    assert contents(tmp_path / "out") == before
