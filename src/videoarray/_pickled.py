"""The functions that pickles name.

A pickle holds only these, the public classes and plain data, so that all else is free to move. Each name here
keeps its arguments for ever, wherever its function lives.
"""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
HOMES = {
    "_model.facts": ("Segment",),
    "_stores.stored_dataset": ("stored_variable", "loaded_variable"),
    "_reading.reader_spec": ("excerpt",),
    "_views.read_tasks": ("read_frames", "read_frame", "join_reads", "baton", "turn", "chunk"),
    "_views.read_layer": ("frame_layer", "selection_layer", "shared_layer"),
    "_views.frame_array": ("operation",),
    "_views.masks": ("masked_blocks", "masked_block"),
    "_views.selections": ("frame_array",),
    "_views.lazy_frames": ("lazy_frames",),
    "_views.virtual_codec": ("frames_codec",),
    "_jobs.applied": ("applied", "apply_block"),
}


def stable(function: Function) -> Function:
    """Make pickle write this module as the function's own. It must be listed in `HOMES`."""
    function.__module__ = __name__
    return function


def __getattr__(name: str) -> Any:
    for home, names in HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"videoarray.{home}"), name)
    raise AttributeError(f"a pickle names {name!r}, which this videoarray lacks. Upgrade it.")
