"""Make the Zarr and HDF5 arrays under a dask array safe to send to another process."""

import copy
from typing import Any

from dask.array.core import Array as ClassicArray
from dask.array.core import getter, getter_inline, getter_nofancy
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode

from videoarray._model.imported import is_instance
from videoarray._reading.array_places import stored_in
from videoarray._reading.stored_arrays import StoredArray

GETTERS = (getter, getter_inline, getter_nofancy)


def with_stored_arrays(array: Any) -> Any:
    """The classic dask array, with a `StoredArray` for each such array that `from_array` has put in it."""
    graph = array.dask
    changed: dict[str, Any] = {}
    for name, layer in graph.layers.items():
        if not (isinstance(layer, Blockwise) and getattr(layer.task, "func", None) in GETTERS):
            continue
        arguments: list[Any] = list(layer.indices)
        (source, source_axes), *other_arguments = arguments
        if _is_in_zarr_or_hdf5(source):  # as with inline_array=True
            stored: Any = StoredArray.of(source)
            changed[name] = Blockwise(
                layer.output,
                layer.output_indices,
                layer.task,
                [(stored, source_axes), *other_arguments],
                layer.numblocks,
                output_blocks=layer.output_blocks,
                annotations=layer.annotations,
                io_deps=copy.copy(layer.io_deps),
            )
        for key in graph.dependencies[name]:
            holder = graph.layers[key]
            task = holder.get(key) if isinstance(holder, MaterializedLayer) and len(holder) == 1 else None
            source = task.value if isinstance(task, DataNode) else task
            if _is_in_zarr_or_hdf5(source):
                changed[key] = MaterializedLayer({key: DataNode(key, StoredArray.of(source))})
    if not changed:
        return array
    graph = HighLevelGraph({**graph.layers, **changed}, graph.dependencies)
    return ClassicArray(graph, array.name, array.chunks, meta=array._meta)


def _is_in_zarr_or_hdf5(source: Any) -> bool:
    if isinstance(source, StoredArray) or not hasattr(source, "shape"):
        return False
    return any(
        is_instance(stored, "zarr", "Array") or is_instance(stored, "h5py", "Dataset")
        for stored in stored_in(source)
    )
