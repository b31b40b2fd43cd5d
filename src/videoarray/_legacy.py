"""Load the pickles of `VideoArray`, `Info`, `Report` and results that earlier releases made.

A pickle names each class by the module that it was in, so those names are registered here.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from videoarray._model.facts import Info, Report, Segment


def _loaded_variable(values: Any) -> Any:
    """Rebuild a variable of the results of `map_videos`. The pickle may hold the only copy of its values."""
    from xarray.core import indexing

    return indexing.NumpyIndexingAdapter(values)  # type: ignore[no-untyped-call]


_OLD_NAMES: dict[str, dict[str, Any]] = {
    # 0.1.0
    "_reading.report": {"Report": Report},
    "_reading.video": {"Info": Info},
    "_storage.place": {"Place": SimpleNamespace},
    "_values.options": {"Options": SimpleNamespace, "Pixels": SimpleNamespace},
    # 0.2.0
    "_pickled": {"Segment": Segment, "loaded_variable": _loaded_variable},
}


def _register_old_modules() -> None:
    """Put a stand-in for each old module in `sys.modules`, where `pickle` looks for it."""
    for name, members in _OLD_NAMES.items():
        full_name = f"videoarray.{name}"
        module = sys.modules.setdefault(full_name, ModuleType(full_name))
        vars(module).update(members)


_register_old_modules()


def array_state(old: dict[str, Any]) -> dict[str, Any]:
    """Convert the pickled state of a `VideoArray` of 0.1.0 to today's form."""
    places = [(place.url, place.local, dict(place.options), place.options_token) for place in old["_places"]]
    options = dict(vars(old["_options"]))
    options["pixels"] = tuple(vars(options["pixels"]).values())
    return {"places": places, "options": options, "id": old["_identity"]}
