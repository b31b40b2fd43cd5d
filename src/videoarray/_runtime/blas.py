"""Keep BLAS from starting its own threads inside ours, where they would only compete for the same cores.

Most BLAS libraries have one limit for the whole process. So the calls that are under way are counted here.
The limit is one thread while the evaluator multiplies, or while functions of the user's run side by side. A
function of the user's that runs alone has BLAS as the user left it, whatever the evaluator does meanwhile.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from videoarray._runtime.forking import after_fork


class _BlasUse(NamedTuple):
    """A call that is under way, and that may use BLAS."""

    thread: int
    is_users: bool  # of a function of the user's, and not of the evaluator


class _BlasLibraries(NamedTuple):
    """The BLAS libraries that are loaded, by what their limit applies to."""

    process_wide: Any
    per_thread: Any
    module_count: int  # when they were looked for. An import may load another, as SciPy's does.

    @classmethod
    def find(cls) -> "_BlasLibraries":
        controller = ThreadpoolController().select(user_api="blas")
        process_wide, per_thread = [], []
        for library in controller.info():
            if library["internal_api"] == "mkl" or library.get("threading_layer") == "openmp":
                per_thread.append(library["filepath"])
            else:
                process_wide.append(library["filepath"])
        return cls(
            controller.select(filepath=process_wide), controller.select(filepath=per_thread), len(sys.modules)
        )


class _BlasLimit:
    """The calls that are under way in this process, and the limit that follows from them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._uses: dict[object, _BlasUse] = {}
        self._libraries: _BlasLibraries | None = None
        # These are kept from the first limiting until the last call ends.
        self._users_limits: list[dict[str, Any]] | None = None
        self._is_limited = False

    @contextlib.contextmanager
    def counted(self, *, is_users: bool) -> Iterator[None]:
        """Count the block as a call that is under way."""
        ticket = object()
        try:
            with self._lock:
                self._uses[ticket] = _BlasUse(threading.get_ident(), is_users)
                self._update()
                libraries = self._libraries if self._is_limited else None
            with libraries.per_thread.limit(limits=1) if libraries else contextlib.nullcontext():
                yield
        finally:
            with self._lock:
                self._uses.pop(ticket, None)  # a fork has dropped it
                self._update()

    def reset_in_child(self) -> None:
        """Give a forked child the user's limits back, since the calls that would do so are the parent's."""
        self._lock = threading.Lock()
        self._uses = {}
        self._update()

    def _update(self) -> None:
        """Set or lift the limit, as the calls that are under way need it."""
        users_threads = {use.thread for use in self._uses.values() if use.is_users}
        needs_limit = bool(self._uses) and len(users_threads) != 1
        if needs_limit and not self._is_limited:
            if self._users_limits is None:
                self._users_limits = self._found_libraries().process_wide.info()
            self._set(1)
        elif not needs_limit and self._users_limits is not None:
            self._set(self._users_limits)
        self._is_limited = needs_limit
        if not self._uses:
            self._users_limits = None

    def _found_libraries(self) -> _BlasLibraries:
        """The libraries. Looking for them takes milliseconds, so that is done again only after an import."""
        if self._libraries is None or self._libraries.module_count != len(sys.modules):
            self._libraries = _BlasLibraries.find()
        return self._libraries

    def _set(self, limits: Any) -> None:
        """Set the limits of the process, so that any thread may change them again."""
        assert self._libraries is not None
        controller = self._libraries.process_wide
        controller.limit(limits=limits)
        # threadpoolctl ignores all other threads until the one that set a limit has left such a block.
        with controller.limit():
            pass


_LIMIT = _BlasLimit()
after_fork(_LIMIT.reset_in_child)


def one_blas_thread() -> contextlib.AbstractContextManager[None]:
    """Wrap a product of the evaluator's, which divides the cores among its own threads."""
    return _LIMIT.counted(is_users=False)


def blas_for_user() -> contextlib.AbstractContextManager[None]:
    """Wrap a call of a function of the user's. It gets one thread of BLAS unless it runs alone."""
    return _LIMIT.counted(is_users=True)
