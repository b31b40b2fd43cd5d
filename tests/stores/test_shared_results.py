"""Several calls of `map_frames` on one store: each gives the right result or a clear refusal."""

import itertools
import os
import pickle
import shutil
import uuid
from functools import partial

import clips
import dask
import fsspec
import numpy as np
import pytest
import xarray as xr
from interleaving import killed_at, paused_at, taking_turns

import videoarray as va
from videoarray._io import files
from videoarray._io.place import Place
from videoarray._stores import joining, saved_pieces

FRAMES = [1, 2, 13]  # two tasks
INTERLEAVINGS = int(os.environ.get("INTERLEAVINGS", "20"))


class Model:
    """Its `mark` changes its values and its numbers of rows, as with a model that is not deterministic."""

    def __init__(self, mark):
        self.mark, self.done = mark, []

    def __call__(self, batch):
        self.done += (numbers := clips.numbers_of(batch))
        return {"rows": [np.full(self.mark, 100 * self.mark + number) for number in numbers]}


def marks(result):
    """Which model did each frame, once each frame is shown to have all the rows of one model."""
    assert result["frame"].values.tolist() == FRAMES and result.attrs["complete"]
    rows, frames = result["rows"].values, result["rows_frame"].values
    found = [int((frames == number).sum()) for number in FRAMES]
    assert all(found)
    assert rows.tolist() == [100 * m + n for m, n in zip(found, FRAMES, strict=True) for _ in range(m)]
    return found


@pytest.fixture
def run(clip, monkeypatch):
    monkeypatch.setattr(joining, "CHUNK_BYTES", 24)
    monkeypatch.setattr(saved_pieces, "INLINE_BYTES", 8)
    monkeypatch.setattr(saved_pieces, "REMOTE_THREADS", 1)
    video = va.VideoArray(clip)

    def call(func, store, **options):
        options = options or {"resume": "force"}
        return va.map_frames(func, video, store, frames=FRAMES, batch_size=2, progress=False, **options)

    with dask.config.set(scheduler="synchronous"):
        yield call


@pytest.fixture(params=["local", "object store"])
def stores(request, tmp_path):
    """Numbered new places."""
    root = str(tmp_path / "stores") if request.param == "local" else f"memory://{uuid.uuid4().hex}"
    place = Place.parse(root, {})

    def numbered():
        for step in itertools.count():
            files.remove(place)  # a listing in memory takes longer with every file there
            yield step, f"{root}/{step}.zarr"

    yield numbered()
    files.remove(place)


def stored(store):
    return marks(xr.open_zarr(store, chunks=None))


def test_a_second_call_may_run_at_any_step_of_the_first(run, stores):
    for step, store in stores:
        first, second = Model(1), Model(2)
        with paused_at(step, lambda: marks(run(second, store))) as outcome:  # noqa: B023
            result = run(first, store)
        if not outcome:
            break
        assert marks(result) == outcome[0] == stored(store), step
    assert step > 30


def test_a_call_may_be_killed_at_any_step(run, stores):
    for step, store in stores:
        if not killed_at(step, partial(run, first := Model(1), store)):
            break
        filesystem, path = fsspec.core.url_to_fs(store)
        pieces = filesystem.glob(f"{path}/_unfinished/*-*-*/zarr.json")
        saved = [n for p in pieces for n in FRAMES[slice(*map(int, p.split("/")[-2].split("-")[1:]))]]
        found = marks(run(second := Model(2), store))
        assert found == stored(store) and not set(saved) & set(second.done), step
        assert {n for n, mark in zip(FRAMES, found, strict=True) if mark == 1} <= set(first.done)
    assert step > 30


def test_three_calls_that_take_turns_write_one_result(run, stores):
    for seed, store in itertools.islice(stores, INTERLEAVINGS):
        futures = taking_turns(seed, *(partial(run, Model(mark), store) for mark in (1, 2, 3)))
        assert [marks(future.result()) for future in futures] == [stored(store)] * 3, seed


def test_calls_that_take_turns_with_an_overwrite_are_right_or_refused(run, stores):
    for seed, store in itertools.islice(stores, INTERLEAVINGS):
        calls = [partial(run, Model(mark), store) for mark in (1, 2)]
        found = []
        for future in taking_turns(seed, *calls, partial(run, Model(3), store, overwrite=True)):
            try:
                found.append(marks(future.result()))
            except va.VideoError as error:
                assert "overwritten" in str(error) or "resume=True" in str(error), seed
        assert found and found == [stored(store)] * len(found), seed


def test_a_call_that_is_overwritten_at_any_step_leaves_the_new_result_alone(run, stores):
    refusals = 0
    for step, store in stores:
        with paused_at(step, partial(run, Model(2), store, overwrite=True)) as outcome:
            try:
                assert marks(run(Model(1), store)) in ([1] * 3, [2] * 3), step
            except va.VideoError as error:
                assert "overwritten" in str(error), step
                refusals += 1
        if not outcome:
            break
        assert marks(outcome[0]) == stored(store) == [2] * 3, step
    assert refusals > 30


@pytest.mark.parametrize("other", ["resume", "overwrite"])
def test_another_call_may_run_at_any_step_of_an_overwrite(run, stores, other):
    for step, store in itertools.islice(stores, 45):
        run(Model(3), store)
        second = partial(run, Model(2), store, **{other: other == "overwrite" or "force"})
        with paused_at(step, lambda: marks(second())) as outcome:  # noqa: B023
            try:
                assert marks(run(Model(1), store, overwrite=True)) == stored(store), step
            except va.VideoError as error:
                assert "overwritten" in str(error) and other == "overwrite", step
        assert outcome and 3 not in stored(store), step


def test_an_overwrite_may_be_killed_at_any_step(run, stores):
    for step, store in itertools.islice(stores, 45):
        run(Model(3), store)
        assert killed_at(step, partial(run, Model(1), store, overwrite=True))
        found = marks(run(Model(2), store))
        assert found == stored(store) and (found == [3] * 3 or 3 not in found), step


def test_a_piece_that_is_lost_after_a_join_began_is_done_again(run, tmp_path):
    for step in itertools.count():
        store = tmp_path / f"{step}.zarr"
        assert killed_at(step, partial(run, Model(1), store))
        if (store / "rows").exists():
            break
    shutil.rmtree(next(store.glob("_unfinished/*-2-3")))
    assert marks(run(Model(2), store)) == stored(store) == [1, 1, 2]


@pytest.mark.parametrize("chunk", ["rows/c.1", "rows_frame/c.0", "status/c.0", "time/c.0"])
def test_a_complete_store_that_lacks_a_chunk_is_refused(run, tmp_path, chunk):
    run(Model(2), tmp_path / "out")
    (tmp_path / "out" / chunk).unlink()
    with pytest.raises(va.VideoError, match=r"absent.*overwrite=True"):
        run(pytest.fail, tmp_path / "out")
    assert marks(run(Model(1), tmp_path / "out", overwrite=True)) == [1] * 3


def test_the_dataset_and_its_pickle_raise_for_a_chunk_that_goes(run, stores):
    _, store = next(stores)
    result = run(Model(2), store)
    sent = pickle.dumps(result)
    assert marks(pickle.loads(sent)) == [2] * 3
    fsspec.core.url_to_fs(store)[0].rm(f"{store}/rows/c.1")
    for dataset in (result, pickle.loads(sent), pickle.loads(sent).chunk()):
        assert dataset["rows"][0] == 201
        with pytest.raises(va.VideoError, match="'rows' is absent"):
            dataset["rows"].load()


def test_the_dataset_never_shows_the_job_that_overwrote_it(run, tmp_path):
    result = run(Model(2), tmp_path / "out")
    run(lambda batch: {"rows": [np.zeros(2, int)] * len(batch)}, tmp_path / "out", overwrite=True)
    with pytest.raises(va.VideoError, match="overwritten"):
        result["rows"].load()


@pytest.mark.parametrize(
    "key", [1, -1, slice(None, None, -2), slice(0), [2, 0, 2], (1, 2, 3), ([2, 0], [5, 1], 0), (..., [2, 0])]
)
def test_the_dataset_is_indexed_like_one_in_memory(run, tmp_path, key):
    lazy, held = run(np.copy, tmp_path / "out"), run(np.copy, None, resume=False)
    xr.testing.assert_identical(lazy["result"][key], held["result"][key])
