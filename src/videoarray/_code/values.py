"""The sorts of value that the code of a job may refer to."""

import datetime
import decimal
import enum
import fractions
import gc
import logging
import re
import sys
from collections import deque
from pathlib import PurePath
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from videoarray._code.libraries import is_installed, package_of

SCALARS = {type(None), type(...), bool, int, float, complex, str, bytes, range, slice}
IMMUTABLE = (
    *(int, float, str, bytes, np.generic, np.dtype, enum.Enum, PurePath, re.Pattern),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
)
# Several threads may read the arrays and tables of these at once.
ARRAY_PACKAGES = {
    "numpy",
    "scipy",
    "pandas",
    "xarray",
    "dask",
    "zarr",
    "h5py",
    "pyarrow",
    "polars",
    "videoarray",
}
SEQUENCES = (list, tuple, deque)
MAPPINGS = (dict, MappingProxyType)
SETS = (set, frozenset)
MOST_OBJECTS = 10_000  # that are searched within a carry or a model


def is_array(value: Any) -> bool:
    """True for a library's array or table, in memory or not. It reads none."""
    cls = type(value)
    package = package_of(value)
    if package == "xarray":
        return hasattr(cls, "variable") or hasattr(cls, "variables")
    if isinstance(value, np.ndarray):
        return True
    has_values = hasattr(cls, "shape") and (hasattr(cls, "__getitem__") or hasattr(cls, "toarray"))
    return has_values and (package in ARRAY_PACKAGES or is_installed(value))


def is_lazy_array(value: Any) -> bool:
    """True for an array whose values may lie on a disk or a server, or have yet to be computed."""
    if not is_array(value):
        return False
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        return type(value.base).__name__ == "mmap"
    if package_of(value) == "xarray":
        variables = value.variables.values() if hasattr(value, "variables") else [value.variable]
        return any(not variable._in_memory or is_lazy_array(variable.data) for variable in variables)
    if isinstance(value, np.generic) or is_tensor(value):
        return False
    return package_of(value) not in ("pandas", "scipy")


def is_mutable_data(value: Any) -> bool:
    """True for a container, or an array or a table in memory, that can be changed in place."""
    if isinstance(value, np.ndarray):
        return value.flags.writeable and not is_lazy_array(value)
    is_table = is_array(value) and not is_lazy_array(value) and not isinstance(value, np.generic)
    return is_table or isinstance(value, list | dict | set | deque | bytearray)


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes, from its slots and its `__dict__`."""
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    attributes = {name: getattr(value, name, None) for name in slots}
    attributes.update(getattr(value, "__dict__", {}))
    return attributes


def objects_in(root: Any) -> list[Any]:
    """An object and those that it holds, nearest first, but for code and numbers."""
    seen = {id(root): root}
    waiting = deque([root])
    while waiting and len(seen) < MOST_OBJECTS:
        for value in gc.get_referents(waiting.popleft()):
            is_left_out = isinstance(value, type | ModuleType | FunctionType | int | float)
            if id(value) not in seen and not is_left_out:
                seen[id(value)] = value
                waiting.append(value)
    return list(seen.values())


def is_set_by_python(name: str) -> bool:
    """True for the name of an attribute that Python itself keeps in a module or a class."""
    return name.startswith("__") or name == "_abc_impl"


def is_tensor(value: Any) -> bool:
    """True for a torch tensor. It does not import torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_resource(value: Any) -> bool:
    """True for a logger, a lock, the environment, or what can be closed, as a file or a progress bar can."""
    can_be_closed = hasattr(type(value), "__enter__") and hasattr(type(value), "close")
    return (
        can_be_closed
        or isinstance(value, logging.Logger)
        or package_of(value) in ("_thread", "threading", "os")
    )
