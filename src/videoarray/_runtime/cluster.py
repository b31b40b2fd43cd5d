"""The dask.distributed client that this process's work should go to."""

import contextlib
import sys
from typing import Any

import dask.base
import dask.config

from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import current_worker

_inherited_clients: list[Any] = []


def scheduler() -> tuple[Any, Any]:
    """The active client, and the ``get`` of a local scheduler that the user has set. One or both are None."""
    if current_worker():  # inside a task, waiting for more tasks could take the cluster's last thread
        return None, None
    # There can be no client yet, but dask would import the package to look for one, which is slow.
    if "distributed" not in sys.modules and not dask.config.get("scheduler", None):
        return None, None
    get = dask.base.get_scheduler()
    client = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(client, sys.modules["distributed"].Client):
        usable_client = None if client in _inherited_clients else client
        return usable_client, None
    return None, get


def futures_in(graph: dict[Any, Any]) -> list[Any]:
    """The futures by which a graph refers to data on a cluster."""
    futures: list[Any] = sys.modules["distributed"].futures_of(graph) if "distributed" in sys.modules else []
    return futures


def _note_inherited_client() -> None:
    """Mark the parent's client as unusable in a forked child, which lacks its thread."""
    with contextlib.suppress(KeyError, ValueError):
        _inherited_clients.append(sys.modules["distributed"].default_client())


after_fork(_note_inherited_client)
