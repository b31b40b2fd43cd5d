"""Whether calls of the user's function can run side by side, since it is known to keep no state."""

import dataclasses
import os
import sys
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from videoarray._code import values
from videoarray._code.libraries import package_of
from videoarray._code.reach import Reach, is_users

STATELESS_PACKAGES = {
    *sys.stdlib_module_names,
    "numpy",
    "scipy",
    "skimage",
    "cv2",
    "PIL",
    "pandas",
    "videoarray",
}
# With these, code can reach what the walk has not seen.
INDIRECTIONS = (eval, exec, globals, setattr, __import__)
# Their objects put no state into rows: loggers, annotations, `pd.NA`, `np.r_`, `np.ma.sum` and the like.
HARMLESS_MODULES = {
    "logging",
    "typing",
    "dataclasses",
    "pandas.api.typing",
    "pandas._libs.missing",
    "numpy.lib._index_tricks_impl",
    "numpy.ma.core",
    "uarray",  # the functions of `scipy.fft`
}
# Names by which code is seen to write files, to read them or run a program, and to make temporary ones.
FILE_WRITERS = {
    *("dump", "imsave", "imwrite", "save", "savemat", "savetxt", "savez", "to_csv", "tofile"),
    *("write", "write_bytes", "write_text"),
}
FILE_READERS = {
    *("fromfile", "imread", "load", "loadmat", "loadtxt", "read", "read_bytes", "read_csv", "read_text"),
    *("Popen", "check_call", "check_output", "popen", "subprocess", "system"),
}
FILES_OF_ONE_CALL = {
    "BytesIO",
    "NamedTemporaryFile",
    "TemporaryDirectory",
    "TemporaryFile",
    "mkdtemp",
    "mkstemp",
}
# They only lead to other values, each of which is judged by itself.
HOLDERS = (MethodType, partial, staticmethod, classmethod, property, bytearray)
CONTAINERS = (*values.SEQUENCES, *values.SETS, *values.MAPPINGS)


def is_stateless(reach: Reach) -> bool:
    """True if the code is seen to change nothing, and all that it refers to is known to keep no state."""
    packages = {module.partition(".")[0] for module in reach.imports}
    changes_something = reach.assigned or _may_share_a_file(reach)
    return not changes_something and packages <= STATELESS_PACKAGES and not stateful_values(reach)


def _may_share_a_file(reach: Reach) -> bool:
    """True if the code writes a file and reads one, as when it hands each frame to a program as "tmp.png"."""
    functions = [
        value for value in reach.values.values() if isinstance(value, FunctionType | BuiltinFunctionType)
    ]
    names = reach.names_used | {function.__name__ for function in functions}
    opens_image = "open" in names and not any(value is open for value in functions)  # as ``Image.open`` does
    reads = opens_image or not names.isdisjoint(FILE_READERS)
    return reads and not names.isdisjoint(FILE_WRITERS) and names.isdisjoint(FILES_OF_ONE_CALL)


def stateful_values(reach: Reach) -> list[Any]:
    """What the code refers to that may keep a state, such as a model."""
    return [value for value in reach.values.values() if not keeps_no_state(value)]


def keeps_no_state(value: Any) -> bool:
    """True if this value itself is known to keep no state. What it leads to is judged separately."""
    if isinstance(value, type | FunctionType | ModuleType) and is_users(value):
        return True
    if isinstance(value, BuiltinFunctionType):
        if any(value is function for function in INDIRECTIONS):
            return False
        # OpenCV's functions name no module. Nor do methods, whose object is judged by itself.
        package = package_of(value)
        return not package or package in STATELESS_PACKAGES
    if isinstance(value, type | FunctionType | ModuleType):
        return package_of(value) in STATELESS_PACKAGES
    if isinstance(value, (*values.IMMUTABLE, *HOLDERS, *CONTAINERS)):
        return True
    if value is os.environ or value is NotImplemented:
        return True
    if values.is_array(value):
        return package_of(value) in values.ARRAY_PACKAGES
    if is_users(value):
        return dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    return _is_library_function(value) or type(value).__module__ in HARMLESS_MODULES


def _is_library_function(value: Any) -> bool:
    """True for the other callables that stand for functions in NumPy and SciPy, such as ufuncs."""
    if isinstance(value, np.ufunc):
        return "vectorized" not in value.__name__  # `np.frompyfunc` hides its function
    is_cython = type(value).__name__ in ("cython_function_or_method", "fused_cython_function")
    if not is_cython and "__wrapped__" not in getattr(value, "__dict__", ()):
        return False
    # A cache or another wrapper around the user's own function has that function's module.
    return str(value.__module__).partition(".")[0] in STATELESS_PACKAGES
