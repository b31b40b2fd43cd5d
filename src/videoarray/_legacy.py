"""Load the pickles of version 0.1.0, which name classes by the modules that they were in then.

Those modules are stood in for here. Each old class loads as a `_Record` of its fields, and is turned into
today's plain data where something that users hold is built from it.
"""

import pkgutil
import sys
from dataclasses import astuple, replace
from types import ModuleType
from typing import Any

import numpy as np

from videoarray import _pickled
from videoarray._array import VideoArray
from videoarray._io.place import Place
from videoarray._model.facts import Info, Report
from videoarray._model.index import Header, pack, unpack
from videoarray._model.options import Pixels
from videoarray._reading.reader_spec import ReaderSpec
from videoarray._scanning.upgrade import has_doubtful_keys, was_misread

_FORMATS = {"rgb48le": "rgb48", "gray16le": "gray16"}


class _Record:
    """The fields of an object of any old class."""

    def __init__(self, *fields: Any) -> None:
        self.fields = fields


def _place(old: Any) -> tuple[Any, ...]:
    return old.url, old.local, dict(old.options), old.options_token


def _excerpt(old: Any, first: int = 0, last: int = 0) -> ReaderSpec:
    """From a Reader. What that version would have read wrongly is not taken over."""
    streams, cache = [], old.cache
    for segment in old.segments:
        _, source, stream, converter, header, packed, file_start, frames = segment.fields
        format = "luma" if converter.plane_only else _FORMATS.get(converter.target, converter.target)
        height, width = converter.shape[:2]
        pixels = Pixels(format, height, width, converter.transpose or converter.steps != (1, 1))
        index = unpack(Header(**vars(header)), packed)
        if has_doubtful_keys(index):  # the start of the file is safe, and a later part is scanned again
            index = replace(index, key_safe=(index.keyframes + frames.start == file_start).astype(np.int64))
        cache = None if was_misread(index, pixels) else cache
        streams.append(
            {
                "place": _place(source.place),
                "content": (source.size, source.version, source.fingerprint),
                "header": vars(header),
                "index": pack(index),
                "first_frame": frames.start - file_start,
                "start": frames.start,
            }
        )
    if cache:
        cache = cache.given and _place(cache.given), cache.key, cache.source, cache.shape, cache.dtype, None
    options = {"stream": stream, "pixels": astuple(pixels), "errors": old.errors, "token": old.token}
    options["name"] = Place(*streams[0]["place"]).basename
    return ReaderSpec({"streams": streams, "cache": cache, **options}, first, last)


def _array_state(old: dict[str, Any]) -> dict[str, Any]:
    options = {**vars(old["_options"]), "pixels": tuple(vars(old["_options"].pixels).values())}
    return {"places": list(map(_place, old["_places"])), "options": options, "id": old["_identity"]}


def _selected(layout: Any, selection: Any) -> Any:
    chosen = selection.frames, selection.crop
    return _pickled.frame_array(_excerpt(layout.reader), layout.boundaries, None, *chosen)


def _lazy_frames_class() -> type:
    class Frames(pkgutil.resolve_name("videoarray._views.lazy_frames:Frames")):  # type: ignore[misc]
        """xarray's lazy array."""

        def __setstate__(self, state: dict[str, Any]) -> None:
            self.__dict__.update(
                vars(
                    _pickled.lazy_frames(
                        _excerpt(state["_reader"]), state["shape"], state["dtype"].name, None
                    )
                )
            )

    return Frames


def _layer_class() -> type:
    from videoarray._views.read_layer import FrameLayer, SelectionLayer

    class Layer(FrameLayer):
        """A layer of a dask graph, with one task or with the fields of a ReadTasks."""

        def __setstate__(self, state: dict[str, Any]) -> None:
            self.tasks = old = state.pop("mapping")
            if isinstance(old, _Record):
                self.__class__ = SelectionLayer  # type: ignore[assignment]
                fields = [vars(old)[f"_{name}"] for name in ("name", "whole", "frames", "edges", "crop")]
                self.__dict__ = vars(SelectionLayer(*fields, 1 + len(vars(old)["_zeros"]), None))  # type: ignore[call-arg]
            self.__dict__.update(state)

    return Layer


_MADE_ON_DEMAND = {"_Frames": _lazy_frames_class, "ReadLayer": _layer_class}  # they import xarray and dask
_NAMES: dict[str, dict[str, Any]] = {
    "_apps.xarray_backend": {},
    "_decoding.convert": {"Converter": _Record},
    "_planning.selection": {"Selection": _Record},
    "_reading.reader": {"Reader": _Record, "_Sent": _excerpt},
    "_reading.report": {"Report": Report},
    "_reading.segment": {"Segment": _Record},
    "_reading.video": {"Info": Info},
    "_storage.frame_cache": {"FrameCache": _Record},
    "_storage.place": {"Place": _Record},
    "_storage.source": {"Source": _Record},
    "_values.index": {"Header": _Record},
    "_values.options": {"Options": _Record, "Pixels": _Record},
    "_views.dask_array": {"_selected": _selected},
    "_views.dask_graph": {
        **{"Layout": _Record, "ReadTasks": _Record},
        # Names of today's functions that take the same arguments. They are imported only when needed.
        **{"read_frame": "read_frame", "read_frames": "read_frames", "_Baton": "baton"},
        **{"_turn": "turn", "_chunk": "chunk"},
    },
}


class _OldModule(ModuleType):
    """Stands in for a module that is gone."""

    def __getattr__(self, name: str) -> Any:
        if name in _MADE_ON_DEMAND:
            return _MADE_ON_DEMAND[name]()
        if (found := _NAMES[self.__name__.removeprefix("videoarray.")].get(name)) is None:
            raise AttributeError(name)
        return getattr(_pickled, found) if isinstance(found, str) else found


def install() -> None:
    sys.modules.update({f"videoarray.{name}": _OldModule(f"videoarray.{name}") for name in _NAMES})
    VideoArray._upgrade_state = staticmethod(_array_state)
