"""Process-wide state that a forked child must not inherit."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

__all__ = ["after_fork", "cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Without Python 3.11's one lock for all instances, which a fork could catch held."""

        def __init__(self, func: Callable[..., object]) -> None:
            super().__init__(func)
            self.lock = contextlib.nullcontext()


def after_fork(reset: Callable[[], None]) -> None:
    """Call `reset` in every forked child, where another thread may have held a lock at the fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
