"""Stores as zarr and xarray see them, any `zarr.abc.store.Store`, and what they cost on S3."""

import pickle

import clips
import icechunk
import numpy as np
import obstore.store
import pytest
import xarray as xr
import zarr
from hooks import go_cold
from numpy.testing import assert_array_equal

import videoarray as va
from videoarray._stores import joining, saved_pieces, zarr_files


@pytest.fixture(params=["memory", "local", "obstore", "icechunk"])
def reopen(request, tmp_path):
    """Gives the store anew at each call, after a commit if it has those."""
    held, sessions = {}, []
    (folder := tmp_path / "store").mkdir()

    def session():
        if sessions and sessions[-1].has_uncommitted_changes:
            sessions[-1].commit("work")
        repository = icechunk.Repository.open_or_create(icechunk.local_filesystem_storage(str(folder)))
        sessions.append(repository.writable_session("main"))
        return sessions[-1].store

    return {
        "memory": lambda: zarr.storage.MemoryStore(held),
        "local": lambda: zarr.storage.LocalStore(folder),
        "obstore": lambda: zarr.storage.ObjectStore(obstore.store.LocalStore(folder)),
        "icechunk": session,
    }[request.param]


def model(batch):
    numbers = np.array(clips.numbers_of(batch))
    return {"number": numbers, "row": batch[:, :20], "boxes": [np.full((n % 3, 2), n) for n in numbers]}


def run(func, video, store, **options):
    return va.map_frames(func, video, store, progress=False, **{"batch_size": 6, "resume": "force"} | options)


def test_an_index_in_any_store(clip, truth, reopen, counts):
    for _ in range(2):
        video = va.VideoArray(clip, index=reopen())
    assert len(counts.scans) == 1 and zarr.open_group(reopen(), mode="r").attrs["frame_count"] == 120
    assert_array_equal(pickle.loads(pickle.dumps(video))[7], truth[7])


def test_a_frame_cache_in_any_store(clip, truth, reopen, counts, as_large):
    va.VideoArray(clip, frame_cache=reopen())[:30]
    go_cold(), counts.packets.clear(), counts.scans.clear()
    video = va.VideoArray(clip, frame_cache=reopen())
    assert_array_equal(video[:30], truth[:30])
    assert not counts.packets and not counts.scans
    assert_array_equal(pickle.loads(pickle.dumps(video.to_dask()))[25:35], truth[25:35])
    assert_array_equal(xr.open_zarr(reopen(), consolidated=False)["frames"][:30], truth[:30])
    with pytest.raises(va.VideoError, match="another video"):
        va.VideoArray(clip, height=8, frame_cache=reopen())


def test_results_in_any_store(clip, reopen):
    seen, expected = [], va.map_frames(model, clip, progress=False)
    with pytest.raises(ZeroDivisionError):
        run(lambda batch: 1 / 0 if 66 in clips.numbers_of(batch) else model(batch), clip, reopen())
    xr.testing.assert_equal(
        run(lambda batch: seen.extend(clips.numbers_of(batch)) or model(batch), clip, reopen()), expected
    )
    assert 66 in seen and 60 not in seen
    xr.testing.assert_equal(xr.open_zarr(reopen(), consolidated=False), expected)
    assert "_unfinished" not in dict(zarr.open_group(reopen(), mode="r", use_consolidated=False).members())
    xr.testing.assert_identical(
        run(pytest.fail, clip, reopen()).drop_attrs(deep=False), expected.drop_attrs(deep=False)
    )
    again = run(clips.numbers_of, clip, reopen(), resume=False, overwrite=True)
    assert set(again) == set(xr.open_zarr(reopen(), consolidated=False)) == {"result", "status"}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("how", ["alone", "with the rest", "unconsolidated"])
def test_results_that_xarray_has_added_to_are_still_recognised(clip, tmp_path, how):
    result = run(model, clip, store := tmp_path / "out.zarr")
    added = result.assign(double=2 * result["number"])
    (added.load() if how == "with the rest" else added[["double"]]).to_zarr(
        store, mode="a", consolidated=how != "unconsolidated"
    )
    again = run(pytest.fail, clip, store)
    assert again.attrs["complete"] and again["double"].values.tolist() == list(range(0, 240, 2))
    xr.testing.assert_equal(again["boxes"], result["boxes"])
    run(clips.numbers_of, clip, store, resume=False, overwrite=True)
    assert (store / "double").exists() and not (store / "boxes").exists()


def test_a_join_reads_each_piece_once_however_the_frames_are_shuffled(clip, truth, tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "CHUNK_BYTES", 10 * truth[0].nbytes)
    monkeypatch.setattr(saved_pieces, "INLINE_BYTES", 0)
    read, real, order = [], zarr_files.read_chunk, np.random.default_rng(0).permutation(120)
    monkeypatch.setattr(
        zarr_files, "read_chunk", lambda place, *more: read.append(place.url) or real(place, *more)
    )
    result = run(np.copy, clip, tmp_path / "out.zarr", frames=order)
    assert len(read) == len(set(read)) == 10
    assert_array_equal(result["result"], truth[order])


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", ["virtual", "results"])
def test_a_zip_store_is_written_once_and_then_refused_untouched(clip, tmp_path, kind):
    def write(mode):
        with zarr.storage.ZipStore(tmp_path / "a.zip", mode=mode) as store:
            if kind == "virtual":
                va.VideoArray(clip).to_virtual_zarr(store)
            else:
                run(clips.numbers_of, clip, store, resume=False, overwrite=True)

    write("w")
    before = (tmp_path / "a.zip").read_bytes()
    with pytest.raises(PermissionError, match=r"ZipStore cannot delete.*Write to a folder"):
        write("a")
    assert (tmp_path / "a.zip").read_bytes() == before


def test_an_index_on_s3_is_read_in_two_requests(s3, clip, counts):
    for _ in range(2):
        s3.log.clear()
        va.VideoArray(clip, index=f"{s3.root}/index.zarr", storage_options=s3.options)
    assert len(s3.log) == 2 and len(counts.scans) == 1


def test_a_few_rows_to_s3_take_few_requests(s3):
    for most in (25, 6):
        s3.log.clear()
        video = va.VideoArray(f"{s3.root}/clip.mp4", storage_options=s3.options)
        result = run(clips.numbers_of, video, f"{s3.root}/out.zarr", frames=[3, 50, 100])
        assert len(s3.log) <= most, "\n".join(s3.log)
        assert result["result"].values.tolist() == [3, 50, 100]
