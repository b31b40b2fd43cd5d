"""Process-wide state that a forked child must not inherit."""

import ctypes
import os
import weakref
from collections.abc import Callable


def after_fork(reset: Callable[[], None]) -> None:
    """Call `reset` in every forked child, where another thread may have held a lock at the fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def leak_in_children(owner: object) -> None:
    """Keep a forked child from freeing an object whose end would wait for threads that only the parent has.

    It is held from before the fork, since Python frees other threads' locals in the child before any hook
    runs (test_load.py::test_forked_children).
    """
    _owners.add(weakref.ref(owner, _owners.discard))


_owners: set["weakref.ref[object]"] = set()
_held: list[list[object]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _held.append([reference() for reference in _owners.copy()]),
        after_in_parent=_held.pop,
        after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held.copy())),
    )
