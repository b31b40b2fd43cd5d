"""Load the pickles of `VideoArray`, `Info`, `Report` and results that earlier releases made.

A pickle names each class by the module that it was in, so those names are registered here.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from videoarray._model.facts import Info, Report, Segment


def _loaded_variable(values: Any) -> Any:
    """A variable of the results of `map_videos`. The pickle holds its values, and may be their only copy."""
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
for _name, _classes in _OLD_NAMES.items():
    vars(sys.modules.setdefault(f"videoarray.{_name}", ModuleType(f"videoarray.{_name}"))).update(_classes)


def array_state(old: dict[str, Any]) -> dict[str, Any]:
    """The state of a `VideoArray` of 0.1.0, in today's form."""
    places = [(place.url, place.local, dict(place.options), place.options_token) for place in old["_places"]]
    options = {**vars(old["_options"]), "pixels": tuple(vars(old["_options"].pixels).values())}
    return {"places": places, "options": options, "id": old["_identity"]}
