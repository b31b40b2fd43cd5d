"""Hashes of modules by their source, for code that is not imported yet or that is another project's."""

import contextlib
import importlib.util
from collections import deque
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from videoarray._code.bytecode import Import, code_hash, references
from videoarray._code.libraries import is_installed_file

MOST_SOURCE_BYTES = 2**20  # compiling and hashing so much takes about a second


class SourceHasher:
    """Hashes modules that are not installed, and those that they import, nearest first. It imports none."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._hashed_bytes = 0

    def hashes(self, imported: Import, package: str | None) -> dict[str, str]:
        """A hash for each module that an import in `package` runs, but for those that were hashed before."""
        hashes = {}
        waiting = deque(_module_names(imported, package))
        while waiting:
            name = waiting.popleft()
            if name in self._seen:
                continue
            spec = find_source(name)
            if spec is None:
                continue
            self._seen.add(name)
            with contextlib.suppress(ImportError, OSError, SyntaxError):  # the user's own import will say so
                source = Path(str(spec.origin)).read_bytes()
                hashes[name], imports = _hash_and_imports(source)
                self._hashed_bytes += len(source)
                is_package = bool(spec.submodule_search_locations)
                base_of_imports = name if is_package else name.rpartition(".")[0]
                for statement in imports:
                    waiting += _module_names(statement, base_of_imports)
            if self._hashed_bytes > MOST_SOURCE_BYTES:
                break
        return hashes


@lru_cache(maxsize=256)
def _hash_and_imports(source: bytes) -> tuple[str, list[Import]]:
    code = compile(source, "<module>", "exec", dont_inherit=True)
    return code_hash(code), [reference for reference in references(code) if isinstance(reference, Import)]


def _module_names(imported: Import, package: str | None) -> list[str]:
    """The full names of the imported module and of its imported members, which may be modules too."""
    try:
        name = importlib.util.resolve_name(imported.module, package)
    except ImportError:
        return []
    return [name, *(f"{name}.{member}" for member in imported.members)]


def find_source(name: str) -> ModuleSpec | None:
    """The spec of a module that has Python source and is not installed, or else None.

    It searches package by package, since Python's own search would import the module's parents.
    """
    top, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in parts:
        folders = spec.submodule_search_locations if spec else None
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    is_source = spec and spec.origin and spec.origin.endswith(".py") and not is_installed_file(spec.origin)
    return spec if is_source else None
