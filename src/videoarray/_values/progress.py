"""Progress bars for a terminal or a notebook."""

import threading
import warnings
from typing import Any

QUIET_SECONDS = 2.0


def progress_bar(label: str, total: int, unit: str = "frames", **settings: Any) -> Any:
    """A tqdm bar with the count, the rate and the time left."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # tqdm then draws the bar as text
        from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # tqdm's watchdog thread would outlive the bar

    Bar.set_lock(threading.RLock())  # tqdm's own lock is shared with forked children
    return Bar(desc=label, total=total, unit=f" {unit}", miniters=1, **settings)


def scan_bar(label: str, total: int, unit: str) -> Any:
    """A bar that appears only once the work has proved slow."""
    return progress_bar(label, total, unit, delay=QUIET_SECONDS, leave=False, unit_scale=True)
