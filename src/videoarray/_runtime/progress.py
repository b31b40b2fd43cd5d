"""Progress bars for a terminal or a notebook."""

import threading
import warnings
from functools import cache
from typing import Any

from videoarray._runtime.forking import after_fork

QUIET_SECONDS = 2.0


def progress_bar(label: str, total: int, unit: str = "frames", **settings: Any) -> Any:
    """A tqdm bar with the count, the rate and the time left."""
    return _bar_class()(desc=label, total=total, unit=f" {unit}", **{"miniters": 1} | settings)


def scan_bar(label: str, total: int, unit: str) -> Any:
    """A bar that appears only once the work has proved slow."""
    return progress_bar(label, total, unit, delay=QUIET_SECONDS, leave=False, unit_scale=True)


@cache  # touching the warning filters makes Python repeat warnings that it has shown
def _bar_class() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # tqdm then draws the bar as text
        from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        """A tqdm bar without the watchdog thread, which would outlive it."""

        monitor_interval = 0

    Bar.set_lock(threading.RLock())  # tqdm's own lock is shared with forked children
    return Bar


after_fork(_bar_class.cache_clear)
