"""Progress: a bar in a terminal, one line that changes in a notebook, and a few lines in a log."""

import importlib
import io
import sys
import threading
from functools import cache
from html import escape
from typing import Any

from videoarray._runtime.forking import after_fork

QUIET_SECONDS = 2.0
LOG_SECONDS, LOG_GROWTH, MOST_LOG_SECONDS = 2.0, 4, 600  # a log gets a line after ever longer pauses


def progress_bar(label: str, total: int | None, unit: str = "frames", **settings: Any) -> Any:
    """A tqdm bar with the count, the rate and the time left."""
    return _bar_class()(desc=label, total=total, unit=f" {unit}", **{"miniters": 1} | settings)


def scan_bar(label: str, total: int, unit: str, *, disable: bool = False) -> Any:
    """A bar that appears only once the work has proved slow."""
    return progress_bar(
        label, total, unit, delay=QUIET_SECONDS, leave=False, unit_scale=True, disable=disable
    )


@cache
def _bar_class() -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        """A tqdm bar that redraws itself only where that leaves no trail."""

        monitor_interval = 0  # its watchdog thread would outlive it

        def __init__(self, **settings: Any) -> None:
            shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
            self._in_notebook = getattr(shell, "kernel", None) is not None
            self._is_terminal = not self._in_notebook and getattr(sys.stderr, "isatty", bool)()
            self._log, self._due = sys.stderr, 0.0
            self._output: Any = None
            super().__init__(**settings if self._is_terminal else settings | {"file": _Nowhere(), "ncols": 0})

        def display(self, msg: str | None = None, pos: int | None = None) -> Any:
            if self._is_terminal:
                return super().display(msg, pos)
            text, seconds = str(self) if msg is None else msg, self.format_dict["elapsed"]
            if self._in_notebook:
                self._show(text)
            elif text and self._log and (seconds >= self._due or self.disable):  # it is disabled as it closes
                self._due = seconds + min(MOST_LOG_SECONDS, max(LOG_SECONDS, seconds * (LOG_GROWTH - 1)))
                self._log.write(f"{text}\n")
            return None

        def _show(self, text: str) -> None:
            value = f' value="{self.n}" max="{self.total}"' if self.total else ""
            bundle = {
                "text/plain": text,
                "text/html": text and f"<progress{value}></progress> <code>{escape(text)}</code>",
            }
            if self._output:
                self._output.update(bundle, raw=True)
            else:
                self._output = importlib.import_module("IPython.display").display(
                    bundle, raw=True, display_id=True
                )

    Bar.set_lock(threading.RLock())  # tqdm's own lock is shared with forked children
    return Bar


class _Nowhere(io.StringIO):
    """Takes the carriage returns that tqdm writes by itself."""

    def write(self, text: str) -> int:
        return len(text)


after_fork(_bar_class.cache_clear)
