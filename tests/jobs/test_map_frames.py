import contextlib
import io
import json
import re
import shutil
import signal
import threading
import tracemalloc
import uuid
import weakref

import clips
import dask
import hooks
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from probes import press_ctrl_c_in_a_finalizer

import videoarray as va
from videoarray._jobs import task
from videoarray._runtime.buffers import BUFFERS
from videoarray._stores import joining, saved_pieces


def run(func, video, store=None, **options):
    return va.map_frames(func, video, store, **{"progress": False, "batch_size": 5, **options})


def numbers(batch):
    return np.array(clips.numbers_of(batch))


def model(batch):
    """Dense, all-zero and ragged outputs, and one that tells how the frames were batched."""
    found = numbers(batch)
    return {
        "number": found,
        "colour": batch.mean(axis=(1, 2), dtype="float32"),
        "zero": np.zeros((len(batch), 2)),
        "boxes": [np.full((number % 3, 4), number, "float32") for number in found],
        "batch_start": np.full(len(batch), found[0]),
    }


class Spy:
    """`model`, which notes the frames that it has done, and raises at one."""

    def __init__(self, fails_at=None, error=RuntimeError):
        self.done, self.fails_at, self.error = [], fails_at, error

    def __call__(self, batch):
        output = model(batch)
        if self.fails_at in output["number"]:
            raise self.error("the model failed")
        self.done += output["number"].tolist()
        return output


def forced(func, video, store, **options):
    """Resume with other code. The result says so, and is given without that."""
    result = run(func, video, store, resume="force", **options)
    assert result.attrs.pop("forced")
    return result


def interrupted(video, store, error=RuntimeError, **options):
    with pytest.raises(error, match="the model failed"):
        run(spy := Spy(66, error), video, store, **options)
    return spy.done


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["memory", "store"])
def store(request, tmp_path):
    return tmp_path / "out.zarr" if request.param == "store" else None


@pytest.fixture(scope="module")
def expected(clip):
    return run(model, va.VideoArray(clip, index=False))


def test_every_result_is_on_its_frame(clip, truth, store):
    result = run(lambda batch: batch, clip, store)
    assert_array_equal(result["result"], truth, strict=True)
    assert set(result.coords) == {"time", "frame"} and set(result.data_vars) == {"result", "status"}
    assert_array_equal(result["frame"], range(120))
    assert_array_equal(result["time"], va.VideoArray(clip).times)
    assert not result["status"].any()


@pytest.mark.parametrize("scheduler", ["synchronous", "processes"])
def test_other_local_schedulers(clip, expected, scheduler):
    with dask.config.set(scheduler=scheduler, num_workers=1):
        xr.testing.assert_identical(run(model, clip), expected)


def test_ragged_rows_have_no_padding_and_name_their_frames(clip, store):
    result = run(model, clip, store)
    frames = np.repeat(np.arange(120), np.arange(120) % 3)
    assert result["boxes"].dims[0] == "boxes_row" and "boxes_frame" in result["boxes"].coords
    assert_array_equal(result["boxes_frame"], frames)
    assert_array_equal(result["boxes"], np.tile(frames[:, None], 4).astype("float32"), strict=True)


@pytest.mark.parametrize("nothing", [[], np.empty(0), np.empty((0, 2), "int16")])
@pytest.mark.parametrize("seen", [[], [0], [77, 119]])
def test_frames_without_rows_may_give_any_empty_array(clip, store, nothing, seen):
    def detect(batch):
        return [np.full((1, 2), number, "int16") if number in seen else nothing for number in numbers(batch)]

    result = run(detect, clip, store, batch_size=32)
    assert result["result_frame"].values.tolist() == seen
    assert result["result"].values.tolist() == [[number, number] for number in seen]
    assert not seen or result["result"].dtype == "int16"


@pytest.mark.parametrize("dtype", ["bool", "float16", ">i4", "uint64", "complex64"])
def test_dtypes_are_kept(clip, tmp_path, dtype):
    run(lambda batch: numbers(batch).astype(dtype), clip, tmp_path / "out", frames=slice(20))
    stored = xr.open_zarr(tmp_path / "out")["result"].values
    assert_array_equal(stored, np.arange(20).astype(np.dtype(dtype).name), strict=True)


def test_func_may_keep_large_batches(clip):
    kept = []
    run(lambda batch: kept.append(batch) or numbers(batch), va.VideoArray(clip, height=960), frames=slice(20))
    assert sorted(number for batch in kept for number in numbers(batch)) == list(range(20))


def test_a_list_of_numbers_is_not_ragged(clip):
    assert run(clips.numbers_of, clip)["result"].dims == ("time",)


def test_func_may_reuse_its_output_and_change_its_batch(clip):
    buffer = np.zeros(5, int)

    def careless(batch):
        buffer[: len(batch) - 2] = numbers(batch[:-2])
        batch[:] = 0
        return buffer[: len(batch) - 2]

    with dask.config.set(scheduler="synchronous"):
        assert_array_equal(run(careless, clip, overlap=(0, 2))["result"], range(120))


@pytest.mark.parametrize(
    "frames",
    [
        slice(7, 100, 9),
        slice(None, None, -7),
        [90, 4, 4, -1, 5],
        range(3, 9),
        np.arange(120) > 99,
        [],
        slice(0),
    ],
    ids=str,
)
def test_frames(clip, store, frames):
    wanted = np.arange(120)[frames]
    result = run(spy := Spy(), clip, store, frames=frames)
    assert_array_equal(result["frame"], wanted)
    assert sorted(spy.done) == sorted(set(wanted))
    if len(wanted):
        assert_array_equal(result["number"], wanted)
        assert_array_equal(result["boxes"][:, 0], np.repeat(wanted, wanted % 3))
        assert_array_equal(result["boxes"][:, 0], result["boxes_frame"])


@pytest.mark.parametrize("overlap", [(1, 0), (0, 1), (3, 2), (30, 130)])
@pytest.mark.parametrize("frames", [slice(None), [0, 2, 11, 12, 13, 60, 119]])
def test_overlap_gives_true_neighbours(clip, truth, overlap, frames):
    def windows(batch):
        return np.lib.stride_tricks.sliding_window_view(batch[:, -1, 5, 0], sum(overlap) + 1)

    around = np.arange(120)[frames][:, None] + np.arange(-overlap[0], overlap[1] + 1)
    result = run(windows, clip, overlap=overlap, frames=frames)
    assert_array_equal(result["result"], truth[around.clip(0, 119), -1, 5, 0])


def test_rows_for_the_overlap_are_dropped(clip, expected):
    result = run(model, clip, overlap=(2, 1))
    xr.testing.assert_identical(result.drop_vars("batch_start"), expected.drop_vars("batch_start"))


def test_overlap_crosses_segments(tmp_path):
    paths = [clips.write(tmp_path / f"{at}.mp4", 15, first=15 * at) for at in range(3)]
    result = run(lambda batch: numbers(batch[2:]) - numbers(batch[:-2]), paths, overlap=(1, 1))
    assert result["result"].values.tolist() == [1, *[2] * 43, 1]


def test_setup_runs_once_and_its_state_is_let_go(clip):
    made = []

    def setup():
        made.append(weakref.ref(state := np.array(1000)))
        return state

    with dask.config.set(num_workers=4):
        result = run(lambda batch, state: numbers(batch) + state, clip, setup=setup)
    assert_array_equal(result["result"], range(1000, 1120))
    assert [reference() for reference in made] == [None]


def test_a_task_seeks_once_and_decodes_each_packet_once(long_gops, counts):
    run(lambda batch: batch[:, 0, 0], long_gops)
    assert (len(counts.seeks), len(counts.packets)) == (3, 600)


def test_memory_follows_the_batch_and_not_the_gop(tmp_path, monkeypatch):
    monkeypatch.setattr(task, "SAVE_BYTES", 2**20)
    peaks = []
    for length in (20, 60, 600):  # the first pays for imports
        video = va.VideoArray(clips.write(tmp_path / f"{length}.mp4", length, gop=length), height=480)
        BUFFERS.reset()  # or the batch would be one that an earlier pass left
        tracemalloc.start()
        try:
            run(lambda batch: batch[:, 0, 0], video, tmp_path / f"{length}.zarr", batch_size=10)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            hooks.stop_tracing_memory()
    batch_bytes = 10 * video[0].nbytes
    assert batch_bytes < peaks[2] < 1.5 * batch_bytes and peaks[2] < 1.1 * peaks[1]


def test_damage_shows_in_the_status_and_in_one_warning(clip, tmp_path, store):
    path = shutil.copy(clip, tmp_path / "damaged.mp4")
    start, stop = clips.packet_spans(path)[49]
    clips.overwrite(path, start, stop)
    report = va.VideoArray(path).check()
    with pytest.warns(va.DecodeWarning, match=r"damaged\.mp4: damage in frames \d+-59") as caught:
        result = run(numbers, path, store)
    assert [warning.filename for warning in caught] == [__file__]
    assert_array_equal(np.flatnonzero(result["status"]), report.damaged)
    assert_array_equal(np.flatnonzero(result["status"] == 2), report.missing)
    good = result["status"].values == 0
    assert_array_equal(result["result"][good], result["frame"][good])
    with pytest.raises(va.DecodeError, match=r"damaged\.mp4"):
        run(numbers, va.VideoArray(path, errors="raise"))


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (lambda found: found[1:], ValueError, "has 4 rows, but must have 5"),
        (lambda found: found.sum(), ValueError, "is a single value"),
        (lambda found: [found] * 6, ValueError, "has 6 rows"),
        (lambda found: found[:, None], ValueError, r"shape \(1,\)"),
        (lambda found: found / 2, ValueError, "float64"),
        (lambda found: [found] * 5, ValueError, "a list of arrays"),
        (lambda found: {"other": found}, ValueError, "'other'"),
        (lambda found: None, TypeError, "NoneType"),
        (lambda found: (found, found), TypeError, "tuple"),
        (lambda found: found.astype("m8[s]"), TypeError, "return numbers or strings"),
    ],
)
def test_a_wrong_output_is_named_with_its_frames(clip, bad, error, words):
    with pytest.raises(error, match=words) as caught:
        run(lambda batch: bad(found) if 41 in (found := numbers(batch)) else found, clip)
    assert "frames 41-45" in str(caught.value)


def test_a_change_between_tasks_is_refused_and_the_rest_is_kept(clip, tmp_path, expected):
    def changing(batch):
        output = model(batch)
        return (
            {**output, "number": output["number"].astype("int8")}
            if 84 <= output["number"][0] < 96
            else output
        )

    with (
        dask.config.set(scheduler="synchronous"),
        pytest.raises(ValueError, match=r"frames 84-95 .*int8.*int64"),
    ):
        run(changing, clip, tmp_path / "out")
    xr.testing.assert_identical(forced(spy := Spy(), clip, tmp_path / "out"), expected)
    assert sorted(spy.done) == list(range(84, 120))


def test_a_resume_with_the_wrong_func_does_not_spoil_the_store(clip, tmp_path, expected):
    interrupted(clip, tmp_path / "out")
    with pytest.raises(ValueError, match="the outputs"):
        forced(numbers, clip, tmp_path / "out")
    xr.testing.assert_identical(forced(model, clip, tmp_path / "out"), expected)


@pytest.mark.parametrize(
    "key", ["time", "frame", "status", "boxes_frame", "boxes_row", "../up", "_unfinished", 3]
)
def test_keys_that_would_clash_are_refused(clip, key):
    with pytest.raises(ValueError, match=re.escape(repr(key))):
        run(lambda batch: {**model(batch), key: numbers(batch)}, clip)


def test_an_exception_in_func_names_the_frames(clip):
    with pytest.raises(RuntimeError) as caught:
        run(Spy(66), clip)
    assert caught.value.__notes__ == ["func raised this for frames 65-69"]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"overlap": 2}, ValueError, "overlap"),
        ({"overlap": (-1, 0)}, ValueError, "overlap"),
        ({"frames": 3}, ValueError, "frames"),
        ({"frames": [[1, 2]]}, ValueError, "frames"),
        ({"frames": [120]}, IndexError, "120"),
        ({"resume": "yes"}, ValueError, "force"),
        ({"setup": 3}, TypeError, "setup"),
        ({"resume": True, "overwrite": True}, ValueError, "exclude"),
    ],
)
def test_bad_arguments_are_refused_before_the_store_is_made(clip, tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        run(numbers, clip, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", ["{folder}/out.zarr", "memory://{name}/out.zarr"])
def test_xarray_reads_the_store(clip, tmp_path, expected, place):
    place = place.format(folder=tmp_path, name=uuid.uuid4().hex)
    interrupted(clip, place)
    unfinished = xr.open_zarr(place)
    assert not unfinished.variables and not unfinished.attrs["complete"]
    xr.testing.assert_identical(forced(model, clip, place), expected)
    xr.testing.assert_equal(xr.open_zarr(place), expected)
    xr.testing.assert_equal(xr.open_zarr(place, consolidated=False), expected)


def test_a_result_of_several_chunks(clip, truth, tmp_path, monkeypatch):
    monkeypatch.setattr("videoarray._stores.joining.CHUNK_BYTES", 7 * truth[0].nbytes)
    run(lambda batch: batch, clip, tmp_path / "out")
    stored = xr.open_zarr(tmp_path / "out")["result"]
    assert stored.chunks[0][0] == 7
    assert_array_equal(stored, truth)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("workers", [(1, 3), (3, 1)])
def test_resume_does_only_what_is_missing(clip, tmp_path, expected, error, workers):
    with dask.config.set(num_workers=workers[0]):
        before = interrupted(clip, tmp_path / "out", error)
    with dask.config.set(num_workers=workers[1]):
        result = forced(spy := Spy(), clip, tmp_path / "out")
    assert 60 in before and sorted(before + spy.done) == list(range(120))
    xr.testing.assert_identical(result, expected)
    assert not (tmp_path / "out" / "_unfinished").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_finalizer_ends_the_call_after_its_batch(clip, tmp_path, expected):
    def pressing(batch):
        if len(first.done) == 5:
            press_ctrl_c_in_a_finalizer()
        return first(batch)

    first, handler = Spy(), signal.getsignal(signal.SIGINT)
    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        run(pressing, clip, tmp_path / "out")
    assert first.done == list(range(10))
    assert signal.getsignal(signal.SIGINT) is handler
    xr.testing.assert_identical(forced(second := Spy(), clip, tmp_path / "out"), expected)
    assert sorted(second.done) == list(range(10, 120))


def test_a_handler_of_ctrl_c_that_raises_nothing_lets_the_call_finish(clip):
    def pressing(batch):
        signal.raise_signal(signal.SIGINT)
        return clips.numbers_of(batch)

    heard = []
    previous = signal.signal(signal.SIGINT, lambda *_: heard.append(None))
    try:
        with dask.config.set(scheduler="synchronous"):
            result = run(pressing, clip, frames=slice(10))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_array_equal(result["result"], range(10))
    assert len(heard) == 2


def test_resuming_a_finished_store_computes_three_batches_and_writes_nothing(clip, tmp_path, counts, capsys):
    def call():
        return run(lambda batch, _: np.zeros(len(batch)), clip, tmp_path / "out", resume=True, setup=setup)

    def setup():
        print("set up")

    call(), capsys.readouterr(), counts.packets.clear()
    before = files(tmp_path)
    assert_array_equal(call()["result"], np.zeros(120))
    assert files(tmp_path) == before and capsys.readouterr().out == "set up\n"
    assert 3 * 5 <= len(counts.packets) <= 3 * 8


@pytest.mark.parametrize("name", ["zarr.json", "number/c.0"])
def test_a_piece_that_was_written_in_part_is_done_again(clip, tmp_path, expected, name, monkeypatch):
    monkeypatch.setattr(saved_pieces, "INLINE_BYTES", 0)
    before = interrupted(clip, tmp_path / "out")
    (path,) = (tmp_path / "out" / "_unfinished").glob(f"*-60-65/{name}")
    path.write_bytes(path.read_bytes()[:-3])
    xr.testing.assert_identical(forced(spy := Spy(), clip, tmp_path / "out"), expected)
    assert set(before) & set(spy.done) == set(range(60, 65))


def test_a_failure_while_the_arrays_are_written_loses_nothing(clip, tmp_path, expected, monkeypatch):
    real = joining._write_column

    def write(store, name, *more):
        if name == "boxes":
            raise OSError("the disk is full")
        return real(store, name, *more)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(joining, "_write_column", write)
        run(model, clip, tmp_path / "out")
    assert not xr.open_zarr(tmp_path / "out").variables
    xr.testing.assert_identical(forced(pytest.fail, clip, tmp_path / "out"), expected)


def test_a_long_task_saves_as_it_goes(long_gops, tmp_path, monkeypatch):
    monkeypatch.setattr(task, "SAVE_SECONDS", -1)

    def saved_so_far(batch):
        return [len(list(tmp_path.glob("out/_unfinished/*")))] * len(batch)

    result = run(saved_so_far, long_gops, tmp_path / "out", frames=slice(200), batch_size=50)
    assert result["result"].values[::50].tolist() == [0, 1, 2, 3]


def test_resuming_another_job_is_refused(clip, long_gops, tmp_path):
    interrupted(clip, tmp_path / "out")
    before = files(tmp_path)
    for video, options, words in [
        (long_gops, {}, "video"),
        (va.VideoArray(clip, height=24), {}, "set of options"),
        (va.VideoArray(clip, format="bgr24"), {}, "set of options"),
        (va.VideoArray(clip, timestamps=range(120)), {}, "set of timestamps"),
        (clip, {"frames": slice(100)}, "selection of frames"),
        (clip, {"overlap": (1, 0)}, "overlap"),
        (clip, {"version": "2"}, "version"),
    ]:
        with pytest.raises(ValueError, match=f"started with another {words}"):
            run(model, video, tmp_path / "out", resume="force", **options)
    with pytest.raises(FileExistsError, match="resume=True"):
        run(model, clip, tmp_path / "out")
    assert files(tmp_path) == before


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}])
def test_what_others_wrote_is_never_touched(clip, tmp_path, expected, options):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "notes.txt").write_text("mine")
    expected.to_zarr(tmp_path / "copy.zarr", consolidated=False)
    before = files(tmp_path)
    for name in ("folder", "folder/notes.txt", "copy.zarr"):
        with pytest.raises(FileExistsError, match="did not write"):
            run(model, clip, tmp_path / name, **options)
    assert files(tmp_path) == before


def test_overwrite_deletes_only_its_own(clip, tmp_path):
    run(model, clip, out := tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    (out / "result").mkdir()
    with pytest.raises(FileExistsError, match="'result'"):
        run(numbers, clip, out, overwrite=True, frames=[7])
    (out / "result").rename(out / "moved")
    assert forced(pytest.fail, clip, out, frames=[7])["result"].values.tolist() == [7]
    kept = {path.name for path in out.iterdir()}
    assert kept == {"zarr.json", "time", "frame", "status", "result", "_videoarray", "notes.txt", "moved"}


def test_a_call_whose_store_is_overwritten_leaves_the_new_one_alone(clip, tmp_path):
    def overtaken(batch):
        other = threading.Thread(
            target=lambda: run(numbers, clip, tmp_path / "out", frames=[9], overwrite=True)
        )
        other.start()
        other.join()
        return numbers(batch)

    with pytest.raises(va.VideoError, match="overwritten"):
        run(overtaken, clip, tmp_path / "out", frames=[3])
    assert xr.open_zarr(tmp_path / "out")["result"].values.tolist() == [9]


def test_a_store_of_a_newer_format_is_left_alone(clip, tmp_path):
    interrupted(clip, tmp_path / "out")
    root = json.loads((path := tmp_path / "out" / "zarr.json").read_text())
    root["attributes"]["videoarray"] = json.dumps({"kind": "results", "format_version": 4})
    path.write_text(json.dumps(root))
    for option in ("resume", "overwrite"):
        with pytest.raises(va.VideoError, match="newer"):
            run(model, clip, tmp_path / "out", **{option: True})


def test_progress_shows_frames_rate_and_time_left(clip, tmp_path, capsys):
    before = interrupted(clip, tmp_path / "out")
    assert capsys.readouterr() == ("", "")
    forced(model, clip, tmp_path / "out", progress=True)
    shown = capsys.readouterr().err
    assert f"{len(before)}/120" in shown
    assert re.search(r"clip\.mp4.*120/120 \[[\d:]+<[\d:]+, *[\d.]+ frames/s", shown)


def test_progress_is_drawn_by_a_thread_of_this_call(clip):
    """Jupyter puts the output of dask's threads in whichever cell started them."""
    writers, drawn = set(), threading.Event()

    class Screen(io.StringIO):
        def write(self, text):
            if "5/10" in text:
                writers.add(threading.current_thread())
                drawn.set()

    def func(batch):
        assert numbers(batch)[0] == 0 or drawn.wait(120)
        return numbers(batch)

    with contextlib.redirect_stderr(Screen()):
        run(func, clip, frames=slice(10), progress=True)
    assert writers and not any(writer.is_alive() for writer in writers)


@pytest.mark.parametrize("overlap", [(0, 0), (2, 1)])
def test_pad_makes_every_batch_full(clip, expected, overlap):
    def fixed(batch, *, frames):
        assert len(batch) == len(frames) == 5 + sum(overlap)
        return model(batch)

    xr.testing.assert_identical(
        run(fixed, clip, pad=True, overlap=overlap).drop_vars("batch_start"),
        expected.drop_vars("batch_start"),
    )


def test_a_sparse_selection_has_full_batches(clip):
    sizes = []
    result = run(lambda batch: sizes.append(len(batch)) or numbers(batch), clip, frames=slice(0, None, 7))
    assert sorted(sizes) == [3, 5, 5, 5] and result["result"].values.tolist() == list(range(0, 120, 7))


def test_a_stopped_job_shows_its_rows_and_resumes_with_another_batch_size(clip, tmp_path, expected):
    done = sorted(interrupted(clip, tmp_path / "out"))
    partial = va.open_results(tmp_path / "out")
    assert not partial.attrs["complete"] and "partial" in repr(partial)
    xr.testing.assert_equal(
        partial, expected.isel(time=done, boxes_row=np.isin(expected["boxes_frame"], done))
    )
    result = forced(spy := Spy(), clip, tmp_path / "out", batch_size=2)
    xr.testing.assert_identical(result.drop_vars("batch_start"), expected.drop_vars("batch_start"))
    assert sorted(done + spy.done) == list(range(120))
    with pytest.raises(FileNotFoundError):
        va.open_results(tmp_path / "absent")
