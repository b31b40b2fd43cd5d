"""What cannot fit in memory is refused before a frame is decoded, and what can is not."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client

import videoarray as va


@pytest.fixture
def x(clip, counts):
    """A video of 1.05 MiB in chunks of 108 kiB, with room for 500 kiB."""
    array = va.imread(clip, chunks=12)
    counts.packets.clear()
    with dask.config.set({"videoarray.max-read": "500KiB"}):
        yield array


def labelled(x):
    return xr.DataArray(x, dims=("time", "y", "x", "channel"))


def by_apply_ufunc(frames):
    whole_time = frames.chunk(time=-1, y=4)
    return xr.apply_ufunc(
        np.ptp, whole_time, input_core_dims=[["time"]], kwargs={"axis": -1}, dask="parallelized"
    )


TOO_LARGE = {
    "sort": lambda x: np.sort(x, axis=0),
    "a function that dask lacks": lambda x: np.partition(x, 3, axis=0),
    "one block": lambda x: x.rechunk({0: -1}).map_blocks(np.sort, axis=0)[60],
    "small blocks that wait for each other": lambda x: x.rechunk({0: -1, 1: 4}).max(axis=0),
    "in several stages": lambda x: x.rechunk((-1, 2, 8, 3), threshold=1, block_size_limit=2**17).max(axis=0),
    "plain dask above": lambda x: da.median(x, axis=0),
    "fft": lambda x: abs(np.fft.rfft(x.rechunk({0: -1, 1: 4}), axis=0)).argmax(axis=0),
    "median of plain dask": lambda x: np.median(np.cumsum(x, 0, "u1"), 0),
    "drop_axis": lambda x: x.map_blocks(np.ptp, axis=0, drop_axis=0),
    "apply_ufunc": lambda x: by_apply_ufunc(labelled(x)).data,
    "reshape": lambda x: x.T.reshape(-1).max(),
}
WAYS_IN = {
    "compute": lambda array: array.compute(),
    "asarray": np.asarray,
    "dask.compute": lambda array: dask.compute(array, da.ones(3), scheduler="sync"),
    "xarray's compute": lambda array: xr.DataArray(array).compute(),
    "values": lambda array: xr.DataArray(array).values,
    "load": lambda array: xr.Dataset({"a": xr.DataArray(array)}).load(),
    "persist": lambda array: array.persist(),
}


@pytest.mark.filterwarnings("ignore:.*not implemented by Dask")
@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_step_that_needs_all_frames_is_refused_with_the_figures(x, counts, name):
    with pytest.raises(MemoryError, match=r"takes 1\.05 MiB, and there is room for 500\.00 kiB.*max-read"):
        TOO_LARGE[name](x).compute()
    assert not counts.packets


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(
    "operation", [lambda x: x + 1, TOO_LARGE["plain dask above"]], ids=["result", "step"]
)
def test_every_way_in_is_guarded(x, counts, way, operation):
    with pytest.raises(MemoryError, match=r"\(120, 48, 64, 3\).*1\.05 MiB"):
        WAYS_IN[way](operation(x))
    assert not counts.packets


def test_results_that_fit_only_one_by_one_are_refused_together(x, counts):
    with pytest.raises(MemoryError, match=r"The 2 arrays that are to be kept take 720\.00 kiB"):
        dask.compute(x[..., 0], x[..., 1])
    assert not counts.packets


def test_chunks_that_dask_or_xarray_is_to_keep_are_refused(x, counts):
    for persist in (lambda: dask.persist(x + 1), lambda: labelled(x).persist()):
        with pytest.raises(MemoryError, match=r"The 10 arrays that are to be kept take 1\.05 MiB"):
            persist()
    assert not counts.packets


def test_parts_that_delayed_functions_take_in_turn_are_not_added_up(x, truth):
    sums = dask.compute(*(dask.delayed(np.sum)(x[start : start + 24]) for start in range(0, 120, 24)))
    assert sum(sums) == truth.sum()


def test_a_video_in_one_chunk_is_refused(clip, x, counts):
    frames = va.VideoArray(clip).to_xarray()
    counts.packets.clear()
    with pytest.raises(MemoryError, match=r"1\.05 MiB"):
        by_apply_ufunc(frames).compute()
    with pytest.raises(MemoryError, match=r"One chunk of shape \(120, 48, 64, 3\)"):
        da.median(va.imread(clip, chunks=120), axis=0).compute()
    assert not counts.packets


FITTING = {
    "a part of the pixels": (
        lambda x: x.rechunk({0: -1, 1: 4}, threshold=100).max(axis=0)[:8],
        lambda y: y.max(axis=0)[:8],
    ),
    "longer chunks": (lambda x: x.rechunk({0: 30}).max(axis=0), lambda y: y.max(axis=0)),
    "cumsum": (lambda x: np.cumsum(x, 0, "u1")[-1], lambda y: y.sum(0, "u1")),
    "a broadcast": (lambda x: np.broadcast_to(x[0], (500, 48, 64, 3)).max(axis=0), lambda y: y[0]),
    "a step that is not asked for": (
        lambda x: np.stack([TOO_LARGE["drop_axis"](x), TOO_LARGE["plain dask above"](x), x[3]])[2],
        lambda y: y[3],
    ),
}


@pytest.mark.parametrize("name", FITTING)
def test_what_fits_is_computed(x, truth, name):
    lazy, in_memory = FITTING[name]
    np.testing.assert_array_equal(lazy(x).compute(), in_memory(truth))


def test_what_streams_needs_no_chunk(clip, x, truth):
    np.testing.assert_array_equal(va.imread(clip, chunks=120).max(axis=0).compute(), truth.max(axis=0))


def test_a_graph_that_nobody_runs_is_not_refused(x):
    (optimized,) = dask.optimize(TOO_LARGE["one block"](x))
    assert optimized.shape == x.shape[1:]


def test_a_cluster_is_not_held_to_this_process_s_memory(x, truth):
    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None, set_as_default=False) as client:
        for name in ("small blocks that wait for each other", "drop_axis"):
            found = TOO_LARGE[name](x).compute(scheduler=client)
            np.testing.assert_array_equal(found, np.ptp(truth, 0) if name == "drop_axis" else truth.max(0))
        np.testing.assert_array_equal(x.persist(scheduler=client)[5].compute(scheduler=client), truth[5])


STORING = {
    "to_zarr": lambda x, path: x.to_zarr(path),
    "later": lambda x, path: dask.compute((x + 0).to_zarr(path, compute=False)),
    "later, by its method": lambda x, path: x.to_zarr(path, compute=False).compute(),
    "kept open": lambda x, path: x.to_zarr(path, return_stored=True),
    "store": lambda x, path: da.store(x, zarr.create_array(path, shape=x.shape, dtype="u1"), lock=True),
    "xarray": lambda x, path: labelled(x).to_dataset(name="frames").to_zarr(path.parent, consolidated=False),
}


@pytest.mark.parametrize("way", STORING)
def test_storing_more_than_fits_is_not_refused(x, truth, tmp_path, way):
    path = tmp_path / "group" / "frames"
    STORING[way](x, path)
    np.testing.assert_array_equal(zarr.open_array(path)[:], truth)


def test_the_values_in_other_graphs_are_left_alone(x):
    class Settings:
        def __getattr__(self, name):
            raise AttributeError(name) if name.startswith("_") else KeyError(name)

    x[:2].compute()
    assert dask.delayed(len)({"settings": Settings()}).compute() == 1
