"""Tell the user's own code from a library's, by where its file lies.

An *installed* library lies in the standard library, in site-packages, or in any other folder into which an
installer has put it. A *checkout* is another project's source, such as an editable install or a cloned
repository. All else is the user's own.
"""

import csv
import inspect
import os
import site
import sys
import sysconfig
from functools import cache
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

THIS_PACKAGE = Path(__file__).parents[1]
PROJECT_FILES = (".git", "pyproject.toml", "setup.py", "hubconf.py", "requirements.txt", "LICENSE")
MOST_USER_MODULES = 64  # a package with more is taken for a checkout, wherever it lies


def package_of(value: Any) -> str:
    """The name of the top-level package that defines a module, a function, a class, or an object's class."""
    if isinstance(value, ModuleType):
        module = value.__name__
    elif isinstance(value, FunctionType):  # a decorator may have given it another's `__module__`
        module = value.__globals__.get("__name__", "")
    elif isinstance(value, type) or inspect.isbuiltin(value):
        module = value.__module__
    else:
        module = type(value).__module__
    return str(module or "").partition(".")[0]


def file_of(value: Any) -> str | None:
    """The file that defines a module, a function, a class, or an object's class. None for the script."""
    if isinstance(value, FunctionType):
        return None if package_of(value) == "__main__" else value.__code__.co_filename
    if isinstance(value, ModuleType):
        return _file_of_module(value)
    return _file_of_class(value if isinstance(value, type) else type(value))


def _file_of_class(cls: type) -> str | None:
    """The file of a class's module, or ``"built-in"`` for a compiled class whose module has none."""
    module = sys.modules.get(str(cls.__module__))
    path = file_of(module) if module else None
    if path:
        return path
    is_compiled = not isinstance(vars(cls).get("__module__"), str)
    return "built-in" if is_compiled else None


def _file_of_module(module: ModuleType) -> str | None:
    """A module's file, or else an origin such as ``"frozen"``, or else the folder of a namespace package."""
    if module.__name__ == "__main__":
        return None
    members = vars(module)
    origin = getattr(members.get("__spec__"), "origin", None)
    candidates: list[str | None] = [members.get("__file__"), origin, *members.get("__path__", ())]
    for path in candidates:
        if path:
            return path
    # A compiled library has made the module, so that library's file stands in.
    top_package = sys.modules.get(package_of(module), module)
    return None if top_package is module else file_of(top_package)


def is_installed(value: Any) -> bool:
    """True if an installed library defines this module, function or class, or this object's class."""
    path = file_of(value)
    return path is not None and is_installed_file(path)


@cache
def is_installed_file(path: str) -> bool:
    """True if a path from `file_of` is that of Python itself, of this package or of an installed library."""
    if path.startswith("<frozen") or path in ("built-in", "frozen"):
        return True
    if path.startswith("<"):  # such as <stdin> or a notebook's cell
        return False
    file = Path(path).resolve()
    if "site-packages" in file.parts or "dist-packages" in file.parts or file.suffix in (".so", ".pyd"):
        return True
    folders: list[Any] = [sysconfig.get_path("stdlib"), *site.getsitepackages(), THIS_PACKAGE]
    if any(file.is_relative_to(Path(folder).resolve()) for folder in folders if folder != sys.prefix):
        return True
    return any(ancestor.name in _installed_in(ancestor.parent) for ancestor in (file, *file.parents))


@cache
def _installed_in(folder: Path) -> set[str]:
    """The names of the packages and modules that an installer has put in a folder, by its own records."""
    names = set()
    for record in folder.glob("*.dist-info/RECORD"):
        rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
        installed_paths = [row[0] for row in rows if row]
        names |= {path.partition("/")[0] for path in installed_paths}
    return names


def is_in_large_package(path: str) -> bool:
    """True if the outermost package that holds this file has over `MOST_USER_MODULES` modules."""
    file = Path(path)
    packages = [folder for folder in file.parents if _is_package(folder)]
    return file.is_file() and bool(packages) and _is_large(packages[-1])


@cache
def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


@cache
def _is_large(package: Path) -> bool:
    first_modules = list(islice(package.rglob("*.py"), MOST_USER_MODULES + 1))
    return len(first_modules) > MOST_USER_MODULES


@cache
def project_of(path: Path) -> Path | None:
    """The nearest folder, from `path` upwards, that is the root of a project."""
    for folder in (path, *path.parents):
        if any(os.path.exists(folder / name) for name in PROJECT_FILES):
            return folder
    return None


def calling_file() -> Path:
    """The script that has called this library, or for a notebook its folder."""
    frame = sys._getframe()
    while frame.f_back and is_installed_file(frame.f_code.co_filename):
        frame = frame.f_back
    return Path(frame.f_globals.get("__file__") or Path.cwd()).resolve()


def is_in_checkout(path: str, caller: Path) -> bool:
    """For a file that is not installed: True if it is of a large package, or not of the caller's project."""
    if not os.path.exists(path):
        return False
    file = Path(path).resolve()
    if file == caller:
        return False
    project = project_of(file)
    is_in_other_project = project is not None and project != project_of(caller)
    return is_in_other_project or is_in_large_package(path)
