"""The dask.distributed client that this process's work should go to."""

import contextlib
import sys
from typing import Any

import dask.base

from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import current_worker

_inherited_clients: list[Any] = []


def scheduler() -> tuple[Any, Any]:
    """The active client or None, and the local scheduler that the user has set or None."""
    # Inside a task, waiting for more tasks could take the cluster's last thread.
    get = None if current_worker() else dask.base.get_scheduler()
    client = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(client, sys.modules["distributed"].Client):
        return None if client in _inherited_clients else client, None
    return None, get


def _note_inherited_client() -> None:
    """Mark the parent's client as unusable in a forked child, which lacks its thread."""
    with contextlib.suppress(KeyError, ValueError):
        _inherited_clients.append(sys.modules["distributed"].default_client())


after_fork(_note_inherited_client)
