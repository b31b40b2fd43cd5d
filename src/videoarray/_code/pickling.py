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
        if (
            type(value) is itertools.count
        ):  # Python 3.14 no longer pickles it, and only its repr has its state
            return itertools.count, tuple(map(int, repr(value).removeprefix("count(")[:-1].split(",")))
        reduced = super().reducer_override(value)
        self.holds_code |= isinstance(value, type | FunctionType) and reduced is not NotImplemented
        return reduced


class Unpickler(pickle.Unpickler):
    """Takes the names in a pickle for today's values."""

    def __init__(self, file: io.BytesIO, named: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._named = named

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("videoarray.") and name == _definition.__name__:  # it has been in other modules
            return lambda name: _definition(name, self._named)
        return super().find_class(module, name)


def _definition(name: str, named: Mapping[str, Any]) -> Any:
    if name not in named:
        raise ValueError(f"the code no longer has {name}")
    return named[name]
