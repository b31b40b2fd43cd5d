"""What `_views` takes for granted of dask and xarray. If one of these fails, they have changed."""

import itertools
import sys
from contextvars import ContextVar

import dask
import dask.array as da
import dask.threaded
import numpy as np
import xarray as xr
from dask._task_spec import convert_legacy_graph
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed import Client, get_worker, wait

import videoarray as va
from videoarray._views.tasks import Weight


def test_culling_hands_any_dependency_to_the_layer_below():
    """Note [Shared reads] rests on this. Without it, `compute` would miss the keys of its blocks."""
    request, seen = object(), []

    class Upper(MaterializedLayer):
        def cull(self, keys, all_hlg_keys):
            return MaterializedLayer({}), {("upper", 0): {("lower", request)}}

    class Lower(MaterializedLayer):
        def cull(self, keys, all_hlg_keys):
            seen.extend(keys)
            return MaterializedLayer({("upper", 0): Task(("upper", 0), np.ones, 2)}), {("upper", 0): set()}

    upper = Upper({("upper", 0): Task(("upper", 0), np.zeros, 2)})
    lower = Lower({"lower": Task("lower", int)})
    graph = HighLevelGraph({"upper": upper, "lower": lower}, {"upper": {"lower"}, "lower": set()})
    array = da.Array(graph, "upper", ((2,),), meta=np.empty(0))
    assert (array + 1).compute().tolist() == [2, 2], "dask no longer runs what a layer's cull returns"
    assert ("lower", request) in seen, "dask no longer hands keys that are in no layer to those below"


def test_dasks_ufuncs_ask_the_array_for_its_elemwise():
    class Answering(da.Array):
        _elemwise = property(lambda self: lambda *args, **kwargs: "asked")

    plain = da.ones(3)
    result = da.sqrt(Answering(plain.dask, plain.name, plain.chunks, plain.dtype))
    assert isinstance(result, str), "dask.array.sqrt(x) would no longer keep x frame by frame"


def test_tasks_on_threads_see_the_context_that_a_callback_sets():
    """`cancelling.py` rests on this. Without it, tasks would run on after Ctrl-C."""
    variable = ContextVar("variable", default="unset")
    with Callback(start=lambda graph: variable.set("set")):
        assert dask.delayed(lambda: variable.get())().compute(scheduler="threads") == "set"


def test_of_two_equal_tasks_the_one_whose_key_sorts_last_runs_first():
    """Note [Chains] rests on this. Without it, the chunks of a long GOP would pile up."""
    for keys in (["_link", "read"], ["read", "_link"]):
        order = []
        graph = {"part": Task("part", int)}
        for key in keys:
            graph[key] = Task(key, lambda _, key=key, order=order: order.append(key), TaskRef("part"))
        graph["turn"] = Task("turn", lambda *_: None, *map(TaskRef, keys))
        dask.get(graph, "turn")
        assert order == ["read", "_link"]


def test_a_cluster_runs_a_task_beside_the_result_that_claims_most_bytes():
    """Note [Chains] rests on this. Without it, a chain would move among workers and decode its GOP again."""
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        for heavy_worker, light_worker in itertools.permutations(client.nthreads()):
            heavy = client.submit(Weight, 10**8, workers=heavy_worker, pure=False)
            light = client.submit(bytes, 10**4, workers=light_worker, pure=False)
            wait([heavy, light])
            after_both = client.submit(lambda *_: get_worker().address, heavy, light)
            assert after_both.result() == heavy_worker


def test_one_computation_takes_callbacks_and_old_tasks_can_be_converted():
    """`in_order.py` rests on these."""
    graph = convert_legacy_graph({"one": (int, "1"), "two": (sum, ["one", "one"])})
    assert graph["two"].dependencies == {"one"}
    finished = []
    callback = Callback(posttask=lambda key, result, *_: finished.append((key, result)))
    dask.threaded.get(graph, "two", callbacks=[callback._callback])
    assert finished == [("one", 1), ("two", 2)]


def test_xarray_and_dask_get_the_order_of_axes_that_they_count_on(clip, truth):
    """Note [Order of axes]: the caller is told by its module, so they must index the array themselves."""
    x = va.imread(clip)
    assert da.from_array(truth)[3, :, [1, 2]].shape == (48, 2, 3), "dask now has NumPy's order: drop our move"
    assert x[3, :, [1, 2]].shape == truth[3, :, [1, 2]].shape == (2, 48, 3)
    picked = xr.DataArray(x, dims=["time", "y", "x", "channel"]).isel(time=3, x=[1, 2])
    np.testing.assert_array_equal(picked, truth[3][:, [1, 2]], strict=True)


def test_the_class_claims_to_be_dasks_only_for_the_xarray_of_python_3_11(clip):
    assert (type(va.imread(clip)) == da.Array) == (sys.version_info < (3, 12))  # noqa: E721
