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
# A log gets a line after ever longer pauses.
LOG_SECONDS = 2.0
LOG_GROWTH = 4
MOST_LOG_SECONDS = 600


def progress_bar(label: str, total: int | None, unit: str = "frames", **settings: Any) -> Any:
    """A tqdm bar with the count, the rate and the time left."""
    settings.setdefault("miniters", 1)
    return _bar_class()(desc=label, total=total, unit=f" {unit}", **settings)


def scan_bar(label: str, total: int, unit: str, *, disable: bool = False) -> Any:
    """A bar that appears only once the work has proved slow."""
    return progress_bar(
        label, total, unit, delay=QUIET_SECONDS, leave=False, unit_scale=True, disable=disable
    )


@cache
def _bar_class() -> Any:
    """The class of the bars. It is made on first use, so that importing this module does not import tqdm."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        """A tqdm bar that redraws itself only where that leaves no trail."""

        monitor_interval = 0  # its watchdog thread would outlive it

        def __init__(self, **settings: Any) -> None:
            shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
            self._in_notebook = getattr(shell, "kernel", None) is not None
            self._is_terminal = not self._in_notebook and getattr(sys.stderr, "isatty", bool)()
            self._log = sys.stderr
            self._next_log_seconds = 0.0
            self._notebook_output: Any = None
            if not self._is_terminal:
                settings |= {"file": _Nowhere(), "ncols": 0}
            super().__init__(**settings)

        def display(self, msg: str | None = None, pos: int | None = None) -> Any:
            """tqdm calls this to draw the bar, or with an empty `msg` to clear it."""
            if self._is_terminal:
                return super().display(msg, pos)
            text = str(self) if msg is None else msg
            if self._in_notebook:
                self._show_in_notebook(text)
            elif text and self._log:
                self._log_if_due(text)
            return None

        def _log_if_due(self, text: str) -> None:
            elapsed_seconds = self.format_dict["elapsed"]
            is_closing = self.disable  # tqdm disables a bar before it draws it for the last time
            if elapsed_seconds >= self._next_log_seconds or is_closing:
                pause_seconds = min(MOST_LOG_SECONDS, max(LOG_SECONDS, elapsed_seconds * (LOG_GROWTH - 1)))
                self._next_log_seconds = elapsed_seconds + pause_seconds
                self._log.write(f"{text}\n")

        def _show_in_notebook(self, text: str) -> None:
            attributes = f' value="{self.n}" max="{self.total}"' if self.total else ""
            html = f"<progress{attributes}></progress> <code>{escape(text)}</code>" if text else ""
            bundle = {"text/plain": text, "text/html": html}
            if self._notebook_output:
                self._notebook_output.update(bundle, raw=True)
            else:
                display = importlib.import_module("IPython.display").display
                self._notebook_output = display(bundle, raw=True, display_id=True)

    Bar.set_lock(threading.RLock())  # tqdm's own lock is shared with forked children
    return Bar


class _Nowhere(io.StringIO):
    """Takes the carriage returns that tqdm writes by itself."""

    def write(self, text: str) -> int:
        return len(text)


after_fork(_bar_class.cache_clear)
