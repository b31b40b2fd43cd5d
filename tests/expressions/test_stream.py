"""All ways of getting frames take one stream, which decodes each frame and runs each function once."""

import shutil
import tracemalloc

import clips
import dask
import dask.array as da
import hooks
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from dask.sizeof import sizeof
from distributed import Client

import videoarray as va


def same(batch):
    return batch


def corner(batch):
    return batch[:, 0, 0]


def by_imwrite(array, folder):
    va.imwrite(folder / "out.mkv", array.astype("u1"), lossless=True, overwrite=True, progress=False)
    return va.VideoArray(folder / "out.mkv")[:]


WAYS = {
    "blocks": lambda array, _: array.compute(),
    "small output": lambda array, _: array[:, :1, :1].compute(),
    "map_frames": lambda array, _: va.map_frames(same, array, progress=False)["result"].values,
    "batches": lambda array, _: np.concatenate([batch for _, batch in array.batches(7)]),
    "imwrite": by_imwrite,
}


@pytest.mark.parametrize("way", WAYS)
def test_shifted_selections_share_their_frames_and_functions(long_gops, tmp_path, counts, way):
    seen, truth = [], clips.play(long_gops)

    def halved(batch, *, frames):
        seen.extend(frames)
        return batch // 2

    x = va.imread(long_gops, chunks=50)
    y = va.apply(halved, x)
    seen.clear(), counts.conversions.clear()
    found = WAYS[way](y[2:] - y[:-2] + x[1:-1], tmp_path)
    expected = truth[2:] // 2 - truth[:-2] // 2 + truth[1:-1]
    np.testing.assert_array_equal(found, expected[:, : found.shape[1], : found.shape[2]])
    # Where there are several tasks, each also makes the two neighbours at its end.
    assert 600 <= len(seen) <= 604 and len(counts.conversions) - 598 * (way == "imwrite") <= 604


@pytest.mark.parametrize("way", WAYS)
def test_a_long_overlap_runs_the_inner_function_once_in_its_own_batches(long_gops, tmp_path, way):
    inner, outer = [], []
    y = va.apply(lambda batch: (inner.append(len(batch)), batch)[1], long_gops, batch_size=50)
    z = va.apply(lambda batch: (outer.append(len(batch)), batch[300:])[1], y, overlap=(150, 150))
    inner.clear(), outer.clear()
    found, truth = WAYS[way](z, tmp_path), clips.play(long_gops)[np.minimum(np.arange(150, 750), 599)]
    np.testing.assert_array_equal(found, truth[:, : found.shape[1], : found.shape[2]])
    assert inner == [50] * 12 and outer == [900]


def test_the_default_batch_grows_with_the_overlap_only_within_memory(tmp_path):
    path, sizes = clips.write(tmp_path / "a.mp4", 400), []
    wide = va.imread(path, height=500, width=600)  # 298 of these frames fit
    va.apply(lambda batch: (sizes.append(len(batch)), corner(batch))[1], wide, overlap=(40, 40)).compute()
    assert max(sizes) == 298


@pytest.mark.parametrize(
    ("select", "most_packets"),
    [
        (lambda x: x[300:] - x[:300], 720),  # a decoder each, one of which starts within a GOP
        (lambda x: x[::-1][1:] - x[::-1][:-1], 3000),
        (lambda x: x[np.r_[400:600, 0:200]] + 1, 400),
    ],
)
def test_frames_that_are_far_apart_or_backwards_are_not_all_held(
    long_gops, tmp_path, counts, frames_alive, select, most_packets
):
    truth = clips.play(long_gops)
    array = select(va.imread(long_gops, chunks=10))
    counts.packets.clear()
    with dask.config.set({"videoarray.look-ahead": 40 * truth[0].nbytes, "videoarray.threads": 1}):
        va.imwrite(tmp_path / "out.mkv", array, fps=30, lossless=True, progress=False)
    assert max(frames_alive) <= 100 and len(counts.packets) <= most_packets
    np.testing.assert_array_equal(va.VideoArray(tmp_path / "out.mkv")[:], select(truth))


FOLDS = "sum mean var std min max any all count_nonzero argmin argmax"
FOLDS += " nansum nanmean nanvar nanstd nanmin nanmax nanargmin nanargmax"


def largest_result(*lazy):
    sizes = []
    with Callback(posttask=lambda key, result, *_: sizes.append(sizeof(result))):
        return dask.compute(*lazy), max(sizes)


def test_reductions_share_one_decoding_and_put_no_chunk_into_the_graph(long_gops, counts):
    def results(x):
        floats = np.where(x[:, 2:4] == 255, np.nan, x[:, 2:4] / 2)
        floats = np.where(np.arange(600)[:, None, None, None] == 7, 1, floats)
        folds = [getattr(np, name)(floats, axis=0) for name in FOLDS.split()]
        return [*folds, x.max(axis=0), x.mean(axis=(1, 2)), (x > 9).sum(), x[100:].any(axis=(0, 3))]

    truth, x = clips.play(long_gops), va.imread(long_gops, chunks="gop")
    counts.packets.clear()
    found, largest = largest_result(*results(x))
    assert len(counts.packets) == 600 and largest < truth[:200].nbytes / 8
    for own, expected in zip(found, results(truth), strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "min", "max", "any", "all", "argmax", "count"])
@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_xarrays_reductions_over_time_are_folds(clip, name, dtype):
    frames = va.VideoArray(clip).to_xarray().astype(dtype)
    (found,), largest = largest_result(getattr(frames, name)("time"))
    xr.testing.assert_allclose(found, getattr(frames.compute(), name)("time"))
    assert largest < 30 * 48 * 64 * 3


def test_a_lazy_operand_that_reads_no_video_shares_the_decoding(long_gops, counts):
    truth, x = clips.play(long_gops), va.imread(long_gops, chunks=50)
    gains = da.arange(600, chunks=70)[:, None, None, None]
    total = (x * gains).sum(axis=0)
    counts.packets.clear()
    found = dask.compute(total, x.max(axis=(1, 2, 3)))
    np.testing.assert_array_equal(found[0], (truth * gains.compute()).sum(axis=0))
    assert len(counts.packets) == 600
    key = (total.name, 0, 0, 0)
    np.testing.assert_array_equal(dask.get(total.dask.cull([key]).cull([key]).cull([key]), key), found[0])


@pytest.mark.parametrize(
    "work",
    [
        lambda x: (abs(x.astype("f4") - np.float32(9)) > 20).any(axis=-1).sum(axis=0),
        lambda x: np.median(x / 255, axis=1).mean(axis=(1, 2)),
        lambda x: x.std(axis=0),
    ],
)
def test_no_temporary_is_the_size_of_a_chunk(clip, work):
    x = va.imread(clip, height=480, width=640)
    assert x.numblocks[0] == 1
    tracemalloc.start()
    try:
        with dask.config.set({"videoarray.threads": 1}):
            work(x).compute()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        hooks.stop_tracing_memory()


@pytest.mark.parametrize("boundary", ["none", "reflect", "nearest", "periodic", 7])
@pytest.mark.parametrize("depth", [(0, 2, 1, 0), (3, 0, 2, 0)])
@pytest.mark.parametrize("time", [0, 2])
def test_map_overlap_is_dasks_but_reads_only_its_reach(clip, truth, counts, boundary, depth, time):
    def shifted(block, by):
        """What comes in at an edge shows the boundary."""
        total = block.astype("i2")
        for axis, size in enumerate(by):
            own = np.moveaxis(total, axis, 0)
            own[size:] += np.moveaxis(block, axis, 0)[: len(own) - size]
            own[: len(own) - size] -= 2 * np.moveaxis(block, axis, 0)[size:].astype("i2")
        return total

    depth = (*depth[1 : time + 1], depth[0], *depth[time + 1 :])
    lazy, plain = (
        np.moveaxis(x, 0, time).map_overlap(shifted, depth, boundary, by=depth, dtype="i2")
        for x in (va.imread(clip, chunks="gop"), da.from_array(truth, (12, -1, -1, -1)))
    )
    np.testing.assert_array_equal(lazy.compute(), expected := plain.compute(), strict=True)
    counts.conversions.clear()
    key = (*[slice(None)] * time, 50)
    np.testing.assert_array_equal(lazy[key].compute(), expected[key])
    assert len(counts.conversions) == 1 + 2 * depth[time] or (boundary == "periodic" and depth[time])


@pytest.mark.parametrize("scheduler", ["threads", "sync"])
def test_an_array_that_knows_no_frames_is_written_from_one_computation(
    long_gops, tmp_path, frames_alive, scheduler
):
    calls, truth = [], clips.play(long_gops)

    def noted(block):
        calls.append(len(block))
        return block

    x = va.imread(long_gops, chunks=10)
    background = x[:20].map_blocks(noted, meta=x._meta).max(axis=0)
    with dask.config.set(scheduler=scheduler, num_workers=2):
        array = x.map_blocks(noted, meta=x._meta).cumsum(axis=0, dtype="u1") - background
        va.imwrite(tmp_path / "a.mkv", array, fps=30, lossless=True, progress=False)
    assert sum(calls) == 620 and max(frames_alive) <= 100
    expected = truth.cumsum(axis=0, dtype="u1") - truth[:20].max(axis=0)
    np.testing.assert_array_equal(va.VideoArray(tmp_path / "a.mkv")[:], expected)


def test_an_error_in_such_an_array_ends_the_writing(clip, tmp_path):
    array = va.imread(clip, chunks=12).map_blocks(lambda block: block.typo, dtype="u1")
    with pytest.raises(AttributeError, match="typo"):
        va.imwrite(tmp_path / "a.mp4", array, fps=30, progress=False)
    assert not list(tmp_path.iterdir())


def test_folds_and_writing_inside_a_task_on_a_cluster_of_one_thread(clip, truth, tmp_path):
    def write(name, array):
        va.imwrite(tmp_path / name, array(), fps=30, lossless=True, progress=False)

    arrays = {
        "plain.mkv": (lambda: va.imread(clip).rechunk(50), truth),
        "background.mkv": (lambda: (x := va.imread(clip)) - x.min(axis=0), truth - truth.min(axis=0)),
    }
    settings = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with Client(n_workers=1, threads_per_worker=1, processes=False, **settings) as client:
        for name, (array, expected) in arrays.items():
            client.submit(write, name, array).result(120)
            np.testing.assert_array_equal(va.VideoArray(tmp_path / name)[:], expected)
        x = va.imread(clip, chunks="gop")
        found = dask.compute(x.std(axis=0), (x - x.mean(axis=0)).max(axis=(1, 2, 3)))
        masks = da.ones(x.shape, dtype="u1", chunks=(50, 24, 64, 3)).persist()
        rows = va.map_frames(corner, x * masks - x.min(axis=0).persist(), progress=False)["result"]
    np.testing.assert_allclose(found[0], truth.std(axis=0), atol=1e-12)
    np.testing.assert_allclose(found[1], (truth - truth.mean(axis=0)).max(axis=(1, 2, 3)))
    np.testing.assert_array_equal(rows, corner(truth - truth.min(axis=0)))


@pytest.fixture
def damaged(clip, tmp_path):
    """A copy of the clip, and for each frame whether it is damaged."""
    path = shutil.copy(clip, tmp_path / "damaged.mp4")
    clips.overwrite(path, *clips.packet_spans(path)[49])
    return path, np.isin(np.arange(120), va.VideoArray(path).check(progress=False).damaged)


@pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
def test_a_rows_status_is_the_worst_of_all_frames_that_went_into_it(clip, damaged):
    good, bad, is_bad = va.imread(clip), va.imread(damaged[0]), damaged[1]
    first, everywhere = int(is_bad.argmax()), np.ones(120, bool)
    reach = np.convolve(is_bad, [1, 1, 1, 1], "full")[1:-2] > 0  # two frames before, and one after
    for array, expected in [
        (good - bad, is_bad),
        (bad[1:] - bad[:-1], is_bad[1:] | is_bad[:-1]),
        (va.apply(same, bad, overlap=(2, 1)), reach),
        (bad.map_overlap(same, {0: (2, 1)}, "none"), reach),
        (good - bad[first], everywhere),
        (good - bad[0], ~everywhere),
        (good - bad.max(axis=0), everywhere),
        (good - np.median(bad[40:70], axis=0), everywhere),
        (good - np.median(bad[:30], axis=0), ~everywhere),
    ]:
        status = va.map_frames(corner, array, progress=False)["status"].values
        np.testing.assert_array_equal(status > 0, expected)


def test_within_a_video_labels_do_not_depend_on_the_order_of_operands(clip):
    x = va.imread(clip)
    for a, b, frames in [
        (x[1:], x[:-1], np.arange(1, 120)),
        (x[:9], x[8::-1], [8, 7, 6, 5, 4, 5, 6, 7, 8]),
        (x[:9], va.imread(clip, format="bgr24")[3:12], np.arange(3, 12)),
    ]:
        one, two = (va.map_frames(corner, own, progress=False) for own in (a + b, b + a))
        xr.testing.assert_equal(one, two)
        assert one["frame"].values.tolist() == list(frames)


@pytest.mark.parametrize("name", ["a.mp4", "z.mp4"])
def test_of_several_videos_the_first_operand_labels_the_rows(clip, long_gops, tmp_path, name):
    top = va.imread(shutil.copy(clip, tmp_path / "m.mp4"), timestamps=np.arange(120) + 50)[60:66]
    side = va.imread(shutil.copy(long_gops, tmp_path / name))[10:16]
    for both in (np.concatenate([top, side], axis=2), top - side, np.where(top > 9, side, 0)):
        result = va.map_frames(corner, both, progress=False)
        assert result["frame"].values.tolist() == list(range(60, 66))
        assert result["time"].values.tolist() == list(range(110, 116))
    assert va.map_frames(corner, side - top, progress=False)["frame"].values.tolist() == list(range(10, 16))


def test_a_dataarray_keeps_its_own_times(clip):
    def times_of(batch, *, times):
        return times

    frames = va.VideoArray(clip).to_xarray()[::2]
    frames = frames.assign_coords(time=frames.time * 10 + 100)
    applied = va.apply(times_of, frames)
    np.testing.assert_array_equal(applied.compute(), frames.time)
    for result in (
        va.map_frames(times_of, frames + 1, progress=False),
        va.map_frames(same, applied + 0, progress=False),
    ):
        np.testing.assert_array_equal(result["time"], frames.time)
        np.testing.assert_array_equal(result["result"], frames.time)


def test_a_mask_that_hides_nothing_is_no_mask(clip, truth):
    video = va.VideoArray(clip)
    x = video.to_dask()
    for array in (
        x[video.frame_at(video.times[10:20], missing="mask")],
        x[10:20] * np.ma.masked_array([1, 1, 1]),
    ):
        assert va.map_frames(corner, array, progress=False)["frame"].values.tolist() == list(range(10, 20))


@pytest.mark.parametrize(
    ("lazy", "expected"),
    [
        (lambda x: x.max(0, True), lambda x: x.max(0, keepdims=True)),  # a method has dask's signature
        (lambda x: x.std(1, None, True, 1), lambda x: x.std(1, keepdims=True, ddof=1)),
        (lambda x: np.sum(x, 0, "f4", None, True), None),  # and a function NumPy's
        (lambda x: np.var(x, 1, None, None, 1, True), None),
        (lambda x: np.prod(x, 2, "u1", None, True), None),
        (lambda x: np.median(x, 0, None, False, True), None),
        (lambda x: np.linalg.norm(x, 1, 0, True), None),
        (lambda x: np.average(x, 0, np.arange(48)), None),
        (lambda x: np.clip(x, 50, None), None),
    ],
)
def test_arguments_are_bound_by_signature(clip, truth, lazy, expected):
    """All axes are equally long here, so that a wrong axis of time would not show in a shape."""
    x, values = (own[:48, :, :48, 0].transpose(1, 2, 0) for own in (va.imread(clip), truth))
    found, expected = lazy(x), (expected or lazy)(values)
    for key in (np.s_[:, -1], np.s_[..., -1]):
        np.testing.assert_allclose(found[key].compute(), expected[key], rtol=1e-6, strict=True)
