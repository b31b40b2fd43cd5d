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
MOST_OWN_MODULES = 64  # a package with more is taken for a checkout, wherever it lies


def package_of(value: Any) -> str:
    """The name of the top-level package that defines a module, a function, a class, or an object's class."""
    if isinstance(value, ModuleType):
        module = value.__name__
    elif isinstance(value, FunctionType):  # a decorator may have given it another's `__module__`
        module = value.__globals__.get("__name__", "")
    else:
        module = (value if isinstance(value, type) or inspect.isbuiltin(value) else type(value)).__module__
    return str(module or "").partition(".")[0]


def file_of(value: Any) -> str | None:
    """The file that defines a module, a function, a class, or an object's class. None for the script."""
    if isinstance(value, FunctionType):
        return None if package_of(value) == "__main__" else value.__code__.co_filename
    if not isinstance(value, ModuleType):
        kind = value if isinstance(value, type) else type(value)
        module = sys.modules.get(str(kind.__module__))
        is_compiled = not isinstance(vars(kind).get("__module__"), str)
        return (module and file_of(module)) or ("built-in" if is_compiled else None)
    if value.__name__ == "__main__":
        return None
    members = vars(value)
    origin = getattr(members.get("__spec__"), "origin", None)
    path = next(filter(None, (members.get("__file__"), origin, *members.get("__path__", ()))), None)
    top = sys.modules.get(package_of(value), value)
    return file_of(top) if path is None and top is not value else path  # a compiled library made the module


def is_installed(value: Any) -> bool:
    path = file_of(value)
    return path is not None and is_installed_file(path)


@cache
def is_installed_file(path: str) -> bool:
    if path.startswith("<") or path in ("built-in", "frozen"):
        return path.startswith(("<frozen", "built-in", "frozen"))
    folders: list[Any] = [sysconfig.get_path("stdlib"), *site.getsitepackages(), THIS_PACKAGE]
    file = Path(path).resolve()
    return (
        not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        or file.suffix in (".so", ".pyd")
        or any(file.is_relative_to(Path(folder).resolve()) for folder in folders if folder != sys.prefix)
        or any(part.name in _installed_in(part.parent) for part in (file, *file.parents))
    )


@cache
def _installed_in(folder: Path) -> set[str]:
    """The names of the packages and modules that an installer has put in a folder, by its own records."""
    names = set()
    for record in folder.glob("*.dist-info/RECORD"):
        rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
        names |= {row[0].partition("/")[0] for row in rows if row}
    return names


def is_in_large_package(path: str) -> bool:
    file = Path(path)
    packages = [folder for folder in file.parents if _is_package(folder)]
    return file.is_file() and bool(packages) and _is_large(packages[-1])


@cache
def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


@cache
def _is_large(package: Path) -> bool:
    return next(islice(package.rglob("*.py"), MOST_OWN_MODULES, None), None) is not None


@cache
def project_of(path: Path) -> Path | None:
    """The nearest folder, from `path` upwards, that is the root of a project."""
    folders = (path, *path.parents)
    return next((at for at in folders if any(os.path.exists(at / name) for name in PROJECT_FILES)), None)


def calling_file() -> Path:
    """The script that has called this library, or for a notebook its folder."""
    frame = sys._getframe()
    while frame.f_back and is_installed_file(frame.f_code.co_filename):
        frame = frame.f_back
    return Path(frame.f_globals.get("__file__") or Path.cwd()).resolve()


def is_in_checkout(path: str, caller: Path) -> bool:
    """For a file that is not installed: True if it is of a large package, or not of the caller's project."""
    if not os.path.exists(path) or (file := Path(path).resolve()) == caller:
        return False
    project = project_of(file)
    is_callers = project is None or (project == project_of(caller))
    return not is_callers or is_in_large_package(path)
