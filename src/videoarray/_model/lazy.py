"""Properties that are computed on first use."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """A cached property without Python 3.11's shared lock, which a forked child could inherit held."""

        def __init__(self, func: Callable[..., object]) -> None:
            super().__init__(func)
            self.lock = contextlib.nullcontext()
