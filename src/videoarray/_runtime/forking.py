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
    _to_leak.add(weakref.ref(owner, _to_leak.discard))


_to_leak: set["weakref.ref[object]"] = set()
_held: list[list[object]] = []  # strong references to those, in one list for each fork that is under way


def _hold_before_fork() -> None:
    _held.append([reference() for reference in _to_leak.copy()])


def _leak_held() -> None:
    """Add a reference that is never given up, so that not even the child's exit frees the objects."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held.copy()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_before_fork, after_in_parent=_held.pop, after_in_child=_leak_held)
