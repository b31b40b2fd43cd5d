"""Pickles in which some values are only names, for what the loading process has under those names."""

import io
import itertools
import pickle
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Saves the `named` values by name, and notes if it had to save any other code whole."""

    def __init__(self, file: Any, named: Mapping[str, Any], **options: Any) -> None:
        super().__init__(file, **options)
        self._names = {id(value): name for name, value in named.items()}
        self.holds_code = False

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._names:
            return _definition, (self._names[id(value)],)
        if type(value) is itertools.count:  # Python 3.14 no longer pickles it
            arguments = repr(value).removeprefix("count(").removesuffix(")")  # only the repr has its state
            return itertools.count, tuple(map(int, arguments.split(",")))
        reduced = super().reducer_override(value)
        if isinstance(value, type | FunctionType) and reduced is not NotImplemented:
            self.holds_code = True
        return reduced


class Unpickler(pickle.Unpickler):
    """Loads what `Pickler` saved. A value that was saved by name becomes the one that `named` has now."""

    def __init__(self, file: io.BytesIO, named: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._named = named

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("videoarray.") and name == _definition.__name__:  # it has been in other modules
            return lambda saved_name: _definition(saved_name, self._named)
        return super().find_class(module, name)


def _definition(name: str, named: Mapping[str, Any]) -> Any:
    """Look up a value that was saved by name. Stored pickles refer to this function, so it keeps its name."""
    if name not in named:
        raise ValueError(f"the code no longer has {name}")
    return named[name]
