"""However many selections of a video one computation holds, each frame is decoded about once."""

import clips
import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from computations import JOBS

import videoarray as va


@pytest.fixture(scope="module", params=[100, 400])
def video(request, tmp_path_factory):
    path = clips.write(tmp_path_factory.mktemp("clip") / "a.mp4", 400, gop=request.param)
    return path, clips.play(path)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("scheduler", ["threads", "sync"])
@pytest.mark.parametrize("job", JOBS)
def test_a_job_decodes_each_frame_once(video, counts, frames_alive, job, scheduler, fuse):
    (path, truth), (work, most_packets) = video, JOBS[job]
    x = va.imread(path, chunks=10)
    counts.packets.clear()
    with dask.config.set({"optimization.fuse.active": fuse}):
        found = dask.compute(*work(x), scheduler=scheduler, num_workers=4)
    for own, expected in zip(found, work(truth), strict=True):
        np.testing.assert_allclose(own, expected)
    assert len(counts.packets) <= most_packets * 400
    assert scheduler == "threads" or max(frames_alive) <= 60


@pytest.mark.parametrize("fuse", [True, False])
def test_xarrays_own_chunks_decode_each_frame_once(video, counts, fuse):
    path, truth = video
    with dask.config.set({"array.chunk-size": 10 * truth[0].nbytes, "optimization.fuse.active": fuse}):
        frames = xr.open_dataset(path, engine="videoarray", chunks={})["frames"]
        assert frames.chunks[0] == (10,) * 40
        counts.packets.clear()
        np.testing.assert_allclose(frames.mean("time"), truth.mean(axis=0))
        assert len(counts.packets) == 400


def test_a_background_that_all_frames_wait_for_holds_only_a_gop(long_gops, frames_alive):
    x, truth = va.imread(long_gops, chunks=10), clips.play(long_gops)
    for part in (np.s_[::40], np.s_[-30:]):
        found = (x - x[part].mean(axis=0)).max(axis=(1, 2, 3)).compute(scheduler="sync")
        np.testing.assert_allclose(found, (truth - truth[part].mean(axis=0)).max(axis=(1, 2, 3)))
    assert max(frames_alive) <= 230


def test_sparse_selections_stay_narrow_beside_each_other(clip, counts):
    x = va.imread(clip)
    counts.packets.clear()
    found = dask.compute(x[::24], x[[12, 13]], x[60:62, :, ::-1][:, :, ::-1])
    assert [clips.numbers_of(frames) for frames in found] == [[0, 24, 48, 72, 96], [12, 13], [60, 61]]
    assert len(counts.packets) <= 5 * 3 + 2 * 8


def test_blocks_that_share_a_read_share_no_memory(clip, truth):
    def spoil(block):
        block[:] = 0
        return block

    x = va.imread(clip, chunks="gop")
    _, kept = dask.compute(x[:, :8].map_blocks(spoil), x[:, :16], scheduler="sync")
    assert np.array_equal(kept, truth[:, :16])


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    "block",
    [
        lambda x: x.to_delayed()[8, 0, 0, 0],
        lambda x: (x + 0).to_delayed()[8, 0, 0, 0],
        lambda x: x.map_blocks(np.copy)[160:180],
        lambda x: x.map_blocks(np.copy).blocks[8],
        lambda x: x.rechunk({1: 24})[160:180],
        lambda x: da.concatenate([x, x])[160:180],
    ],
)
def test_plain_dask_reads_only_the_chunks_that_it_needs(long_gops, frames_alive, block, fuse):
    with dask.config.set({"optimization.fuse.active": fuse}):
        assert clips.numbers_of(block(va.imread(long_gops, chunks=20)).compute()) == list(range(160, 180))
    assert frames_alive == [20]


def test_task_names_say_what_they_do_and_name_the_file(long_gops):
    (optimised,) = dask.optimize(va.imread(long_gops, chunks=50))
    shown = {dask.utils.key_split(key) for key in optimised.dask}
    assert all("long_gops" in name for name in shown) and any(name.startswith("read") for name in shown)


def test_odd_chunks(clip):
    assert va.imread(clip, chunks=10**30).chunks[0] == va.imread(clip, chunks="1000PB").chunks[0] == (120,)
    with pytest.raises(ValueError, match="a number of frames as an int"):
        va.imread(clip, chunks="10")
