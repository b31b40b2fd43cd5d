"""Process-wide state that a forked child must not inherit."""

import os
from collections.abc import Callable


def after_fork(reset: Callable[[], None]) -> None:
    """Call `reset` in every forked child, where another thread may have held a lock at the fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
