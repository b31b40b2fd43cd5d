"""Jobs, `apply` and `batches` on arrays that are no videos: NumPy, Zarr, HDF5, plain dask and xarray."""

import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import weakref
from collections import Counter

import clips
import cloudpickle
import dask
import dask.array as da
import h5py
import hooks
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
import zarr
from dask.callbacks import Callback
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

import videoarray as va

QUIET = {"progress": False}
VALUES = np.random.default_rng(0).integers(0, 256, (200, 6, 8), np.uint8)
SUMS = VALUES.sum(axis=(1, 2), dtype=np.int64)
TIMES = np.arange(200) / 10 + 5
KINDS = ("numpy", "memmap", "zarr", "hdf5", "dask", "xarray", "xarray from a file")


def sums(batch):
    return batch.reshape(len(batch), -1).sum(axis=1, dtype=np.int64)


def spans(batch):
    """For an overlap of (2, 1)."""
    return sums(batch)[3:] - sums(batch)[:-3]


def running_sums(batch, *, carry):
    totals = sum(carry) + sums(batch).cumsum()
    carry[:] = [totals[-1]]
    return totals


def spans_of(row_sums):
    padded = np.pad(row_sums, (2, 1), "edge")
    return padded[3:] - padded[:-3]


def labelled(values):
    return xr.DataArray(values, {"time": TIMES}, ("time", "y", "x"), name="frames")


@pytest.fixture
def stored(tmp_path):
    """Makes an array of one of the `KINDS`, in chunks of ten rows if it has any."""
    files = []

    def make(kind, values=VALUES, name="frames"):
        path = tmp_path / f"{name}.{kind.replace(' ', '_')}"
        chunks = (10, *values.shape[1:])
        if kind == "memmap":  # a view that begins within the file, and runs backwards
            with path.open("wb") as file:
                np.save(file, np.concatenate([values[:3], values[::-1]]))
            return np.load(path, mmap_mode="r")[3:][::-1]
        if kind.startswith("zarr"):
            return zarr.create_array({} if "memory" in kind else path, data=values, chunks=chunks)
        if kind.startswith("hdf5"):
            files.append(h5py.File(path, "w"))
            dataset = files[-1].create_dataset("video0/video", data=values, chunks=chunks, compression="gzip")
            if kind == "hdf5 being written":
                return dataset
            files[-1].close()
            files.append(h5py.File(path))
            return files[-1]["video0/video"]
        if kind == "xarray from a file":
            labelled(values).chunk(time=10).to_zarr(path, zarr_format=2, consolidated=False)
            return xr.open_zarr(path, chunks=None, consolidated=False)["frames"]
        if kind == "xarray":
            return labelled(values).transpose("y", "time", "x")
        return da.from_array(values, (10, 3, -1)) if kind == "dask" else values.copy()

    yield make
    for file in files:
        file.close()


class Watched:
    """An array in chunks of ten rows that counts the reads of each chunk."""

    def __init__(self, values):
        self.values = values
        self.shape, self.dtype, self.chunks = values.shape, values.dtype, (10, *values.shape[1:])
        self.reads = Counter()

    def __getitem__(self, key):
        self.reads.update(np.unique(np.arange(len(self.values))[key] // 10).tolist())
        return self.values[key]


def watched_dask_array(values=VALUES):
    """A dask array in blocks of ten rows, and the number of times that each was computed."""
    counts = Counter()

    def block(block_id):
        counts[block_id[0]] += 1
        return values[10 * block_id[0] :][:10].copy()

    chunks = ((10,) * (len(values) // 10), *values.shape[1:])
    meta = np.empty((0,) * values.ndim, values.dtype)
    return da.map_blocks(block, chunks=chunks, meta=meta), counts


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_gives_the_rows_of_a_loop(stored, kind):
    array = stored(kind)
    result = va.map_frames(sums, array, **QUIET)
    assert_array_equal(result["result"], SUMS)
    assert_array_equal(result["frame"], range(200))
    if kind.startswith("xarray"):
        assert_array_equal(result["time"], TIMES)
    else:
        assert "time" not in result.coords

    assert_array_equal(va.map_frames(spans, array, overlap=(2, 1), **QUIET)["result"], spans_of(SUMS))
    assert_array_equal(va.map_frames(running_sums, array, carry=list, **QUIET)["result"], SUMS.cumsum())
    assert_array_equal(va.map_frames(sums, array, clip=(4, 1), **QUIET)["result"], SUMS.reshape(-1, 4).sum(1))
    chosen = [150, 3, 3, 4, 77]
    assert_array_equal(va.map_frames(sums, array, frames=chosen, **QUIET)["result"], SUMS[chosen])


@pytest.mark.parametrize(
    "array",
    [
        SUMS,
        pd.Series(SUMS, range(199, -1, -1)),
        VALUES.astype(">u2"),
        VALUES[:, ::2].T > 100,
        VALUES[:1],
        da.from_array(VALUES, ((90, 0, 110), -1, -1)),
        xr.DataArray(da.from_array(VALUES, 50)),
    ],
    ids=["numbers", "series", "big-endian", "transposed bool", "one row", "empty chunk", "no time"],
)
def test_arrays_of_any_layout(array, tmp_path):
    expected = sums(np.asarray(array))
    chosen = np.array([0, 1, 5, 90, 199]) % len(expected)
    for resume in (False, True):
        result = va.map_frames(sums, array, tmp_path / "sums.zarr", frames=chosen, resume=resume, **QUIET)
        assert_array_equal(result["result"], expected[chosen])
    assert_array_equal(va.apply(sums, array), expected)


@pytest.mark.parametrize("array", [VALUES[:0], da.from_array(VALUES[:0])], ids=["numpy", "dask"])
def test_an_array_with_no_rows_gives_none(array):
    assert va.map_frames(sums, array, **QUIET).sizes["time"] == 0


def test_a_chunk_that_cannot_fit_is_refused_before_it_is_computed():
    array, counts = watched_dask_array()
    with dask.config.set({"videoarray.max-read": 5000}), pytest.raises(MemoryError, match="shorter in time"):
        va.map_frames(sums, array.rechunk((-1, 2, 2)), **QUIET)
    assert not counts


@pytest.mark.parametrize("kind", ["numpy", "dask"])
def test_func_may_change_its_batch_and_the_array_stays(stored, kind):
    def cleared(batch):
        result = sums(batch)
        batch[...] = 0
        return result

    array = stored(kind)
    assert_array_equal(va.map_frames(cleared, array, **QUIET)["result"], SUMS)
    assert_array_equal(va.apply(cleared, array), SUMS)
    assert_array_equal(array, VALUES)


@pytest.mark.parametrize("kind", ["hdf5", "dask", "xarray"])
def test_apply_gives_a_full_expression(stored, kind, tmp_path):
    inverted = va.apply(np.invert, stored(kind))
    expected = ~VALUES
    assert_array_equal(inverted, expected)
    assert_array_equal(inverted[[150, 3, 3], 2], expected[[150, 3, 3], 2])
    assert_array_equal(inverted[7], expected[7])
    assert_allclose(inverted.mean(axis=0), expected.mean(axis=0))
    assert_array_equal((inverted[1:] - inverted[:-1]).max(axis=1), (expected[1:] - expected[:-1]).max(axis=1))
    assert_array_equal(va.apply(spans, inverted, overlap=(2, 1)), spans_of(sums(expected)))
    assert_array_equal(pickle.loads(cloudpickle.dumps(inverted))[5:9], expected[5:9])

    result = va.map_frames(sums, inverted[100::7] // 2, **QUIET)
    assert_array_equal(result["result"], sums(expected[100::7] // 2))
    assert_array_equal(result["frame"], range(100, 200, 7))
    for rows, batch in inverted.batches(16, shuffle=True, seed=0):
        assert_array_equal(batch, expected[rows])

    va.imwrite(tmp_path / "out.tif", inverted[20:40], **QUIET)
    written = va.VideoArray(tmp_path / "out.tif")
    assert_array_equal(written[:], expected[20:40])
    if kind.startswith("xarray"):
        assert_allclose(np.diff(written.times), 0.1)


def test_the_result_of_apply_can_be_encoded_and_played(tmp_path):
    inverted = va.apply(np.invert, VALUES)
    va.imwrite(tmp_path / "out.mkv", inverted[:9], fps=10, lossless=True, **QUIET)
    assert_array_equal(va.VideoArray(tmp_path / "out.mkv", format="gray")[:], ~VALUES[:9])
    with pytest.raises(ValueError, match="fps"):
        va.imwrite(tmp_path / "other.mkv", inverted, **QUIET)
    pytest.importorskip("anywidget")
    assert va.show(inverted[50:], frame=60).frame == 60


def test_an_array_and_a_video_in_one_expression(clip, truth, tmp_path):
    masks = truth > 100
    from_array, from_video = va.apply(np.logical_not, masks), va.imread(clip)
    for number, product in enumerate([from_array * from_video, from_video * from_array]):
        for resume in (False, True):
            result = va.map_frames(sums, product, tmp_path / f"{number}.zarr", resume=resume, **QUIET)
            assert_array_equal(result["result"], sums(~masks * truth))
        assert ("time" in result.coords) == (number == 1)  # the first operand labels the rows
    masks[50] = False
    with pytest.raises(ValueError, match="other values in rows that are done"):
        va.map_frames(sums, product, tmp_path / "1.zarr", resume=True, **QUIET)


def test_plain_dask_goes_on_from_a_video(clip, truth, counts):
    x = va.imread(clip, chunks=12)
    cases = [(x.rechunk(7), truth), (x.map_blocks(np.invert), ~truth), (np.cumsum(x, 0), truth.cumsum(0))]
    for array, expected in cases:
        counts.packets.clear()
        assert_array_equal(va.map_frames(sums, array, batch_size=4, **QUIET)["result"], sums(expected))
        assert len(counts.packets) <= 1.3 * len(truth)
        counts.packets.clear()
        assert_array_equal(np.concatenate([batch for _, batch in array.batches(5)]), expected)
        assert len(counts.packets) <= 1.1 * len(truth)
    seen = []
    for rows, batch in x.rechunk(30).batches(5, clip=(2, 1), shuffle=True, seed=1):
        assert_array_equal(batch, truth[rows])
        seen += rows.ravel().tolist()
    assert sorted(seen) == list(range(120))


def test_the_chunks_of_a_long_gop_are_decoded_in_turn(long_gops, counts):
    array = va.imread(long_gops, chunks=40)[:400].map_blocks(np.copy)
    result = va.map_frames(clips.numbers_of, array, concurrency=2, **QUIET)
    assert_array_equal(np.ravel(result["result"]), range(400))
    assert len(counts.packets) <= 1.2 * 400


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"concurrency": 2}])
def test_each_chunk_is_read_about_once(options, tmp_path):
    array = Watched(VALUES)
    va.map_frames(sums, array, tmp_path / "sums.zarr", batch_size=3, **options, **QUIET)
    assert array.reads == dict.fromkeys(range(20), 1)
    array.reads.clear()
    va.map_frames(spans, array, overlap=(2, 1), batch_size=3, **options, **QUIET)
    assert array.reads.total() <= 1.25 * 20


def test_apply_reads_only_what_is_selected():
    array = Watched(VALUES)
    with dask.config.set({"array.chunk-size": "1kB"}):
        smooth = va.apply(spans, array, overlap=(2, 1), batch_size=10)
        array.reads.clear()
        smooth[55].compute()
        assert array.reads == {5: 1}
        array.reads.clear()
        smooth.compute()
    assert array.reads == dict.fromkeys(range(20), 1)


@pytest.mark.parametrize(
    ("operation", "most_passes"),
    [
        (lambda x: x + 1, 1),
        (lambda x: x.cumsum(axis=0), 1),
        (lambda x: x - x.max(axis=0), 2),
        (lambda x: x[1:] - x[:-1], 1.25),
        (lambda x: x[::-1], 1),
    ],
)
def test_each_block_is_computed_about_once(operation, most_passes, tmp_path):
    array, counts = watched_dask_array()
    result = va.map_frames(sums, operation(array), tmp_path / "s.zarr", batch_size=3, concurrency=2, **QUIET)
    assert_array_equal(result["result"], sums(operation(VALUES)))
    assert counts.total() <= 20 * most_passes


def test_few_blocks_are_in_memory_though_all_went_into_a_mean(monkeypatch):
    hooks.set_cores(monkeypatch, 2)
    blocks = []

    def noted(block):
        copy = block.copy()
        blocks.append(weakref.ref(copy))
        return copy

    def blocks_alive(batch):
        return np.full(len(batch), sum(block() is not None for block in blocks))

    array = da.from_array(VALUES, (5, -1, -1)).map_blocks(noted, meta=VALUES[:0])
    result = va.map_frames(blocks_alive, array - array.mean(axis=0), batch_size=5, concurrency=1, **QUIET)
    assert result["result"].max() <= 4


def test_a_large_zarr_array_is_never_in_memory(tmp_path):
    array = zarr.create_array(
        tmp_path / "large.zarr", shape=(100, 512, 512), dtype="u1", chunks=(2, 512, 512)
    )
    va.map_frames(sums, array[:1], **QUIET)  # so that imports do not count
    tracemalloc.start()
    try:
        with dask.config.set({"videoarray.look-ahead": 0}):
            va.map_frames(sums, array, tmp_path / "sums.zarr", batch_size=2, concurrency=1, **QUIET)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        hooks.stop_tracing_memory()
    assert peak_bytes < array.nbytes / 4


def large_operand(x, gains):
    """The frames times a lazy array that is made from them, and is too large to be computed at once."""
    counts = Counter()

    def widened(block, block_id):
        counts[block_id[0]] += 1
        return np.broadcast_to(gains[12 * block_id[0] :][:12, None, None], (len(block), 1, 2**16 + 2**13))

    wide = x[:, 0].map_blocks(widened, meta=np.empty((0, 0, 0)), chunks=(12, 1, 2**16 + 2**13))
    return (x[:, :1, :1, 0] * wide)[:, 0, :2], counts


def test_a_lazy_operand_is_not_computed_while_a_job_is_planned(clip, truth, tmp_path):
    gains = np.arange(120.0)
    product, counts = large_operand(va.imread(clip, chunks=12), gains)
    computed_so_far = []

    def first(batch):
        computed_so_far.append(counts.total())
        return batch[:, 0]

    with dask.config.set({"videoarray.look-ahead": 0}):
        result = va.map_frames(first, product, tmp_path / "s.zarr", batch_size=4, concurrency=1, **QUIET)
    assert_array_equal(result["result"], truth[:, 0, 0, 0] * gains)
    assert computed_so_far[0] == 1
    assert counts == dict.fromkeys(range(10), 1)


@pytest.mark.parametrize("job", [va.map_frames, va.map_videos])
@pytest.mark.parametrize("was_hashed_whole", [False, True])
def test_a_resume_sees_a_change_in_a_lazy_operand(clip, truth, tmp_path, monkeypatch, job, was_hashed_whole):
    gains = np.arange(120.0)
    product, _ = large_operand(va.imread(clip, chunks=12), gains)
    store = tmp_path / "s.zarr"
    with monkeypatch.context() as patch:
        if was_hashed_whole:  # as by version 0.3.0
            patch.setattr("videoarray._jobs.array_checksums.with_checksums", lambda expression: expression)
        job(sums, product[:24], store, **QUIET)
    before = (store / "zarr.json").read_bytes()
    job(sums, product[:24], store, resume=True, **QUIET)
    assert (store / "zarr.json").read_bytes() == before

    gains[17] = 1000
    if job is va.map_frames:
        with pytest.raises(ValueError, match="cannot resume"):
            job(sums, product[:24], store, resume=True, **QUIET)
    else:
        result = job(sums, product[:24], store, resume=True, **QUIET)
        assert_array_equal(result["result"], 2 * gains[:24] * truth[:24, 0, 0, 0])


def stop_part_way(monkeypatch, func, array, store, **options):
    """Run a job until the rows up to 50 are saved."""
    with monkeypatch.context() as patch:
        hooks.save_every_batch(patch)
        hooks.fail_after_pieces(patch, 5, KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            va.map_frames(func, array, store, batch_size=10, concurrency=1, **options, **QUIET)


def changed_at(row):
    values = VALUES.copy()
    values[row, 0, :2] = values[row, 0, 1::-1] + np.array([1, 255], np.uint8)  # so its sum hardly tells
    return values


@pytest.mark.parametrize("kind", ["hdf5", "dask", "xarray"])
def test_a_resume_never_mixes_two_arrays(stored, kind, tmp_path, monkeypatch):
    store = tmp_path / "sums.zarr"
    stop_part_way(monkeypatch, sums, stored(kind), store)
    so_far = va.open_results(store)
    assert_array_equal(so_far["result"], SUMS[:50])
    assert ("time" in so_far.coords) == (kind == "xarray")

    with pytest.raises(ValueError, match="other values in rows that are done"):
        va.map_frames(sums, stored(kind, changed_at(23), "early"), store, resume="force", **QUIET)
    with pytest.raises(ValueError, match="another shape or dtype"):
        va.map_frames(sums, stored(kind, VALUES[:, 1:], "cropped"), store, resume=True, **QUIET)

    changed_later = VALUES.copy()
    changed_later[50:] //= 2
    result = va.map_frames(sums, stored(kind, changed_later, "late"), store, resume=True, **QUIET)
    assert_array_equal(result["result"], sums(changed_later))
    with pytest.raises(ValueError, match="other values in rows that are done"):
        va.map_frames(sums, stored(kind, name="first"), store, resume=True, **QUIET)

    table = va.to_table(store)
    assert_array_equal(table["result"], sums(changed_later))
    assert ("time" in table) == (kind == "xarray")


def test_neighbours_times_and_videos_count_for_a_resume(clip, truth, tmp_path, monkeypatch):
    stop_part_way(monkeypatch, spans, VALUES, tmp_path / "spans.zarr", overlap=(2, 1))
    with pytest.raises(ValueError, match="other values in rows that are done"):
        va.map_frames(spans, changed_at(50), tmp_path / "spans.zarr", overlap=(2, 1), resume=True, **QUIET)
    with pytest.raises(ValueError, match="another set of timestamps"):
        va.map_frames(spans, labelled(VALUES), tmp_path / "spans.zarr", overlap=(2, 1), resume=True, **QUIET)
    for name, (first, second) in enumerate([(clip, truth), (truth, clip)]):
        va.map_frames(sums, first, tmp_path / f"{name}.zarr", **QUIET)
        with pytest.raises(ValueError, match="another video"):
            va.map_frames(sums, second, tmp_path / f"{name}.zarr", resume=True, **QUIET)


def test_a_carry_goes_on_after_a_resume(tmp_path, monkeypatch):
    def last_three(batch, *, carry):
        carry += sums(batch).tolist()
        return np.convolve(carry, [1, 1, 1])[len(carry) - len(batch) : len(carry)]

    cases = [
        (running_sums, {}, SUMS.cumsum()),
        (last_three, {"warmup": 2}, np.convolve(SUMS, [1, 1, 1])[:200]),
    ]
    for number, (func, options, expected) in enumerate(cases):
        store = tmp_path / f"{number}.zarr"
        stop_part_way(monkeypatch, func, VALUES, store, carry=list, **options)
        for _ in range(2):  # the second finds it finished
            result = va.map_frames(
                func, VALUES, store, batch_size=10, carry=list, resume=True, **options, **QUIET
            )
            assert_array_equal(result["result"], expected)


RESUME_SCRIPT = """
import sys, uuid, dask.array, numpy, videoarray, zarr
array = dask.array.from_zarr(zarr.open_array(sys.argv[1]), name=uuid.uuid4().hex).cumsum(0)
videoarray.map_frames(numpy.copy, array, sys.argv[2], resume=True, progress=False)
"""


def test_a_new_process_resumes(stored, tmp_path, monkeypatch):
    store = tmp_path / "copy.zarr"
    stop_part_way(monkeypatch, np.copy, da.from_zarr(stored("zarr")).cumsum(0), store)
    subprocess.run([sys.executable, "-c", RESUME_SCRIPT, tmp_path / "frames.zarr", store], check=True)
    assert_array_equal(va.open_results(store)["result"], VALUES.cumsum(0))


def test_map_videos_takes_arrays_among_videos(stored, clip, truth, tmp_path):
    store = tmp_path / "all.zarr"
    in_memory = VALUES[:30].copy()
    sources = [in_memory, clip, stored("hdf5"), stored("dask"), stored("zarr")]
    result = va.map_videos(sums, sources, store, **QUIET)
    assert_array_equal(result["result"], [*SUMS[:30], *sums(truth), *SUMS, *SUMS, *SUMS])
    assert result["source"].values.tolist() == [
        "array 0",
        str(clip),
        f"{tmp_path / 'frames.hdf5'}:/video0/video",
        "array 3",
        str(tmp_path / "frames.zarr"),
    ]
    assert_array_equal(np.isnan(result["time"]), result["row_video"] != 1)

    in_memory[7] = 0  # a changed array is done again, as a changed file is
    result = va.map_videos(sums, sources, store, resume=True, **QUIET)
    assert_array_equal(result["result"], [*sums(in_memory), *sums(truth), *SUMS, *SUMS, *SUMS])
    assert len(va.to_table(store)) == 750


def test_times_choose_rows_where_there_are_any():
    def with_times(batch, *, times):
        return times

    result = va.map_videos(with_times, {"a": labelled(VALUES)}, fps=2, **QUIET)
    assert_array_equal(result["frame"], range(0, 200, 5))
    assert_array_equal(result["result"], TIMES[::5])
    assert_array_equal(
        va.map_frames(sums, labelled(VALUES).sel(time=slice(6, 7)), **QUIET)["time"], TIMES[10:21]
    )
    assert_array_equal(va.apply(with_times, labelled(da.from_array(VALUES, 7))), TIMES)
    assert len(va.map_videos(sums, VALUES, count=4, **QUIET)["result"]) == 4

    with pytest.raises(ValueError, match="fps chooses rows by their times, but this array has no times"):
        va.map_videos(sums, [VALUES], fps=2)
    for function in (va.map_frames, va.map_videos, va.apply):
        with pytest.raises(ValueError, match="func asks for times, but this array has no times"):
            function(with_times, VALUES)


def test_clips_come_from_arrays(stored):
    dataset = va.Clips([stored("hdf5"), stored("numpy"), stored("dask")], clip=(4, 2))
    dataset = pickle.loads(pickle.dumps(dataset))
    for item in map(dataset.__getitem__, range(3)):
        assert_array_equal(np.diff(item["frames"]), [2, 2, 2])
        assert_array_equal(item["pixels"], VALUES[item["frames"]])


def test_damage_shows_through_plain_dask(clip, tmp_path):
    path = shutil.copy(clip, tmp_path / "damaged.mp4")
    clips.overwrite(path, *clips.packet_spans(path)[49])
    damaged = va.VideoArray(path).check().damaged
    assert 48 <= min(damaged) <= max(damaged) < 60
    x = va.imread(path, chunks=12)
    cases = [
        (x.map_blocks(np.copy), range(48, 60)),  # a function of a block may mix all its frames
        (np.cumsum(x, 0), range(48, 120)),
        (va.imread(clip).map_blocks(np.add, x[int(damaged[0])]), range(120)),
    ]
    for array, marked in cases:
        with pytest.warns(va.DecodeWarning):
            result = va.map_frames(sums, array, **QUIET)
        assert_array_equal(np.flatnonzero(result["status"]), marked)
    with pytest.raises(va.DecodeError):
        va.map_frames(sums, va.imread(path, errors="raise").rechunk(7), **QUIET)


def test_inputs_are_not_overwritten(clip, tmp_path):
    path = shutil.copy(clip, tmp_path / "clip.mp4")
    with pytest.raises(ValueError, match="would destroy"):
        va.imwrite(path, va.apply(np.invert, va.imread(path).rechunk(7)), fps=30, overwrite=True)

    store = tmp_path / "results.zarr"
    result = va.map_frames(np.copy, VALUES, store, **QUIET)["result"]
    in_store = zarr.open_array(store / "result")
    for array in (result, in_store, da.from_zarr(in_store) + 1, va.apply(np.invert, in_store).rechunk(7)):
        for job in (va.map_frames, va.map_videos):
            with pytest.raises(ValueError, match="would destroy"):
                job(np.copy, array, store, overwrite=True)
    assert_array_equal(va.map_frames(sums, result, **QUIET)["result"], SUMS)


@pytest.mark.parametrize("function", [va.map_frames, va.map_videos, va.apply])
def test_what_is_no_video_is_refused_with_the_remedy(function, clip):
    x = va.imread(clip)
    lazy = da.from_array(VALUES, (10, -1, -1))
    cases = [
        (np.array(3), "no axes"),
        (x.sum(), "no axes"),
        (lazy[lazy[:, 0, 0] > 9], "compute_chunk_sizes"),
        (np.ma.masked_less(VALUES, 9), "masked values"),
        (da.ma.masked_less(lazy, 9), "masked values"),
        (np.zeros((48, 64, 3), np.uint8), "one colour frame"),
        (x[3, ..., 0], "one frame"),
        (x[..., 0].mean(axis=0), "reduction over time"),
        (labelled(VALUES)[3], "one frame"),
    ]
    for array, message in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            function(sums, array)


def test_a_dask_array_that_is_not_as_it_says_is_refused():
    lazy = da.from_array(VALUES, (10, -1, -1))
    cases = [
        (lambda block: block / 2, "dtype and the chunks"),
        (lambda block: block[:, :1], "dtype and the chunks"),
        (lambda block: block[::2], "should have 10 rows"),
        (lambda block: np.ma.masked_less(block, 9), "masked values"),
    ]
    for function, message in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            va.map_frames(sums, lazy.map_blocks(function, meta=VALUES[:0]), **QUIET)
    with pytest.raises(ValueError, match="height= is for videos"):
        va.map_videos(sums, [VALUES], height=4)


@pytest.fixture(scope="module")
def cluster():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=1, threads_per_worker=2, **settings) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with Client(cluster) as client:
        yield client
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.mark.parametrize("kind", ["numpy", "zarr", "hdf5", "hdf5 being written", "dask"])
def test_on_a_cluster(client, stored, kind, tmp_path):
    array = stored(kind)
    for resume in (False, True):
        result = va.map_frames(spans, array, tmp_path / "s.zarr", overlap=(2, 1), resume=resume, **QUIET)
        assert_array_equal(result["result"], spans_of(SUMS))
    with dask.config.set({"array.chunk-size": "4kB"}):
        assert_array_equal(va.apply(spans, array, overlap=(2, 1)).compute(), spans_of(SUMS))


def test_dask_arrays_on_a_cluster(client, stored, clip, truth):
    cumulative = np.cumsum(va.imread(clip, chunks=36), 0)
    persisted = (stored("dask") + 0).persist()
    cases = [(cumulative, truth.cumsum(0)), (persisted, VALUES), (da.from_array(stored("hdf5"), 50), VALUES)]
    for array, expected in cases:
        assert_array_equal(va.map_frames(sums, array, **QUIET)["result"], sums(expected))
    assert_array_equal(np.concatenate([batch for _, batch in cumulative.batches()]), truth.cumsum(0))
    assert_array_equal(va.apply(sums, persisted.cumsum(0))[-3:], SUMS.cumsum()[-3:])


def sent_bytes_of_job(array, values):
    """Run a job whose tasks are pickled, and give the size of each."""
    sizes = []

    def pickling_get(graph, keys, **options):
        if any(callback[3] for callback in options["callbacks"]):  # only the job's tasks have a posttask
            sizes.extend(len(cloudpickle.dumps(task)) for task in graph.values())
            graph = pickle.loads(cloudpickle.dumps(graph))
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=pickling_get):
        result = va.map_frames(sums, array, batch_size=50, **QUIET)
    assert_array_equal(result["result"], sums(values))
    return sizes


@pytest.mark.parametrize(
    ("kind", "most_copies"),
    [
        *[(kind, 1.2) for kind in ("numpy", "zarr in memory", "xarray", "dask")],
        *[(kind, 0.2) for kind in ("memmap", "hdf5", "xarray from a file")],
    ],
)
def test_tasks_carry_only_their_rows_or_a_reference(stored, kind, most_copies):
    if kind == "memmap" and sys.platform == "darwin":
        most_copies = 1.2  # there nothing tells which file is mapped, so its rows are sent
    values = np.random.default_rng(0).integers(0, 256, (200, 6, 1600), np.uint8)
    sizes = sent_bytes_of_job(stored(kind, values), values)
    assert len(sizes) >= 4
    assert sum(sizes) < most_copies * values.nbytes


def test_one_large_chunk_under_a_dask_array_is_not_sent_for_each_block():
    values = np.ones((200, 100, 100), np.uint8)
    sizes = sent_bytes_of_job(da.from_array(values, -1).rechunk({0: 50}), values)
    assert sum(sizes) < 1.2 * values.nbytes


ZARR_OPENERS = {
    "zarr": lambda path: zarr.open_array(f"{path}/frames"),
    "dask": lambda path: da.from_zarr(zarr.open_array(f"{path}/frames")) + 0,
    "inlined": lambda path: da.from_zarr(zarr.open_array(f"{path}/frames"), inline_array=True),
    "xarray": lambda path: (
        xr.open_zarr(zarr.storage.LocalStore(path), chunks=None, consolidated=False).frames
    ),
    "chunked xarray": lambda path: xr.open_zarr(zarr.storage.LocalStore(path), consolidated=False).frames,
}


def write_zarr(path, values=VALUES):
    labelled(values).chunk(time=100).to_zarr(path, zarr_format=2, consolidated=False)


@pytest.mark.parametrize("kind", ZARR_OPENERS)
def test_workers_in_another_folder_read_a_relative_zarr_array(client, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_zarr("in.zarr")
    array = ZARR_OPENERS[kind]("in.zarr")
    assert_array_equal(va.map_frames(sums, array, **QUIET)["result"], SUMS)
    assert_array_equal(va.map_videos(sums, [array], **QUIET)["result"], SUMS)
    assert_array_equal(va.apply(sums, array).compute(), SUMS)


@pytest.mark.parametrize("kind", ZARR_OPENERS)
def test_a_zarr_array_is_never_taken_for_fill_values(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_zarr("in.zarr")
    array = ZARR_OPENERS[kind]("in.zarr")
    lazy = va.apply(np.copy, array)
    pickled = cloudpickle.dumps(lazy)
    os.mkdir("other")
    monkeypatch.chdir("other")
    assert_array_equal(lazy, VALUES)
    with pytest.raises(va.VideoError, match="absent here"):
        va.map_frames(sums, array, **QUIET)

    os.rename(tmp_path / "in.zarr", tmp_path / "moved.zarr")  # as for a worker with a disk of its own
    with pytest.raises(va.VideoError, match="absent here"):
        pickle.loads(pickled).compute()
    write_zarr(tmp_path / "in.zarr", ~VALUES)
    os.utime(tmp_path / "in.zarr/frames/.zarray", (0, 0))  # the clock may be coarse
    with pytest.raises(va.VideoError, match="has been replaced"):
        pickle.loads(pickled).compute()


def test_an_hdf5_file_is_not_mistaken_for_one_of_its_name(stored, tmp_path, monkeypatch):
    stored("hdf5")
    stored("hdf5", ~VALUES, "inverted")
    (tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "inverted.hdf5", tmp_path / "other/frames.hdf5")
    monkeypatch.chdir(tmp_path)
    with h5py.File("frames.hdf5") as file:
        monkeypatch.chdir("other")
        sent_bytes_of_job(file["video0/video"], VALUES)
        sent_bytes_of_job(da.from_array(file["video0/video"], 100), VALUES)


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be replaced")
@pytest.mark.parametrize("kind", ["hdf5", "memmap"])
def test_a_file_that_is_replaced_is_not_read(stored, kind, tmp_path):
    array = stored(kind)
    pickled = cloudpickle.dumps(va.apply(np.copy, array))
    stored(kind, ~VALUES, "inverted")
    os.utime(tmp_path / f"inverted.{kind}", (0, 0))  # the clock may be coarse
    os.replace(tmp_path / f"inverted.{kind}", tmp_path / f"frames.{kind}")
    sent_bytes_of_job(array, VALUES)
    if sys.platform == "linux":
        with pytest.raises(va.VideoError, match="has been replaced"):
            pickle.loads(pickled).compute()


@pytest.mark.parametrize("inline_array", [False, True])
def test_hdf5_under_a_dask_array_is_sent(client, stored, inline_array, tmp_path):
    array = da.from_array(stored("hdf5"), 100, inline_array=inline_array)
    for resume in (False, True):
        result = va.map_frames(sums, array, tmp_path / "s.zarr", resume=resume, **QUIET)
        assert_array_equal(result["result"], SUMS)
    assert_array_equal(va.apply(sums, array).compute(), SUMS)
    item = pickle.loads(pickle.dumps(va.Clips([array], clip=(4, 2))))[0]
    assert_array_equal(item["pixels"], VALUES[item["frames"]])


@pytest.mark.filterwarnings("ignore:.*onsolidated metadata")
def test_inputs_in_wrappers_are_not_overwritten(tmp_path, monkeypatch):
    store, unfinished = tmp_path / "results.zarr", tmp_path / "unfinished.zarr"
    va.map_frames(np.copy, VALUES, store, **QUIET)
    arrays = [
        xr.open_zarr(store)["result"],
        xr.open_zarr(store, chunks=None)["result"][5:],
        xr.open_dataset(store, engine="zarr")["result"],
        xr.open_dataset(store, engine="zarr", chunks={}, inline_array=True)["result"] + 1,
        da.from_zarr(store / "result", inline_array=True),
        va.open_results(store)["result"].chunk(time=50),
    ]
    for array in arrays:
        for job in (va.map_frames, va.map_videos):
            with pytest.raises(ValueError, match="would destroy"):
                job(np.copy, array, store, overwrite=True)
    assert_array_equal(va.open_results(store)["result"], VALUES)

    stop_part_way(monkeypatch, np.copy, VALUES, unfinished)
    monkeypatch.setattr("videoarray._stores.stored_dataset.MOST_LOADED_BYTES", 0)
    with pytest.raises(ValueError, match="would destroy"):
        va.map_frames(np.copy, va.open_results(unfinished)["result"], unfinished, overwrite=True)


def test_a_job_leaves_the_callbacks_of_dask_in_place():
    seen = []

    def noting(block):
        seen.append(Callback.active.copy())
        return block

    array = da.from_array(VALUES, (50, -1, -1)).map_blocks(noting, meta=VALUES[:0])
    va.apply(np.copy, VALUES).compute()  # so that the library's own are registered
    with Callback(start=lambda graph: None):
        active = Callback.active.copy()
        assert_array_equal(va.map_frames(sums, array, concurrency=2, **QUIET)["result"], SUMS)
        assert Callback.active == active
    assert seen == [active] * 4


def test_encoded_frames_in_hdf5_are_rows(client, tmp_path):
    def decoded_sums(batch):
        return np.array([row.view(np.uint8).sum(dtype=np.int64) for row in batch])

    rows = [row.ravel()[: 10 + number % 7] for number, row in enumerate(VALUES[:40])]
    expected = [row.sum() for row in rows]
    with h5py.File(tmp_path / "labels.slp", "w") as file:
        dataset = file.create_dataset("video0/video", (40,), h5py.vlen_dtype(np.int8))
        for number, row in enumerate(rows):
            dataset[number] = row.view(np.int8)
        for scheduler in (client, "threads"):
            with dask.config.set(scheduler=scheduler):
                result = va.map_frames(decoded_sums, dataset, tmp_path / "s.zarr", resume=True, **QUIET)
                assert_array_equal(result["result"], expected)
                result = va.map_videos(decoded_sums, {"a": dataset, "b": dataset}, batch_size=7, **QUIET)
                assert_array_equal(result["result"], expected * 2)
                assert_array_equal(va.apply(decoded_sums, dataset)[[30, 3]], [expected[30], expected[3]])
        dataset[5] = rows[5][::-1].view(np.int8)
        with pytest.raises(ValueError, match="other values in rows that are done"):
            va.map_frames(decoded_sums, dataset, tmp_path / "s.zarr", resume=True, **QUIET)


def test_tracks_are_not_taken_for_one_frame(stored):
    values = np.random.default_rng(0).integers(0, 256, (100, 40, 3), np.uint8)
    in_files = [stored(kind, values) for kind in ("zarr", "hdf5", "memmap")]
    for array in (values.astype(float), da.from_array(in_files[0]), *in_files):
        assert_array_equal(va.map_frames(sums, array, **QUIET)["result"], sums(values))


def test_a_corrupt_chunk_is_the_error_of_its_array(stored, tmp_path):
    in_zarr, in_hdf5 = stored("zarr"), stored("hdf5")
    (tmp_path / "frames.zarr/c/3/0/0").write_bytes(b"junk")
    with (tmp_path / "frames.hdf5").open("r+b") as file:
        file.seek(in_hdf5.id.get_chunk_info(3).byte_offset)
        file.write(b"junk")
    sources = {"zarr": in_zarr, "dask": da.from_zarr(in_zarr), "hdf5": in_hdf5, "sound": VALUES}
    with pytest.warns(UserWarning):
        result = va.map_videos(sums, sources, tmp_path / "s.zarr", **QUIET)
    assert ["cannot be read" in error for error in result["error"].values] == [True, True, True, False]
    assert_array_equal(result["result"][-200:], SUMS)
    with pytest.raises(va.VideoError, match=r"frames\.zarr cannot be read"):
        va.map_frames(sums, in_zarr, **QUIET)


def test_a_copy_in_the_other_byte_order_resumes(tmp_path):
    for dtype in ("<u2", ">u2"):
        result = va.map_frames(sums, VALUES.astype(dtype), tmp_path / "s.zarr", resume=True, **QUIET)
        assert_array_equal(result["result"], SUMS)


def test_large_attributes_and_archives_are_sent_by_reference(stored, tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(0, 256, (200, 6, 1600), np.uint8)
    in_folder = stored("zarr", values)
    in_folder.attrs["notes"] = "x" * 70_000
    monkeypatch.chdir(tmp_path)
    with zarr.storage.ZipStore("frames.zip", mode="w") as archive:
        zarr.create_array(archive, data=values, chunks=(50, 6, 1600), compressors=None)
    with zarr.storage.ZipStore("frames.zip", mode="r") as archive:
        for array in (da.from_zarr(in_folder), zarr.open_array(archive, mode="r")):
            assert sum(sent_bytes_of_job(array, values)) < 0.3 * values.nbytes


def test_a_worker_raises_for_a_store_that_only_the_client_has(client, tmp_path):
    array = zarr.create_array(f"memory://{tmp_path.name}", data=VALUES)
    with pytest.raises(va.VideoError, match="where all workers see it"):
        va.map_frames(sums, array, **QUIET)


def test_imwrite_does_not_replace_the_file_of_a_memory_map(tmp_path):
    path = tmp_path / "stack.tif"
    frames = np.arange(5 * 8 * 8, dtype="u2").reshape(5, 8, 8)
    tifffile.imwrite(path, frames)
    with pytest.raises(ValueError, match="would destroy"):
        va.imwrite(path, tifffile.memmap(path, mode="r")[::-1], overwrite=True)
    np.testing.assert_array_equal(tifffile.imread(path), frames)
