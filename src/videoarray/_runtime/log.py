"""Warnings, and the logger ``videoarray``, which tells of scans, retries and caches if it is configured."""

import logging
import sys
import warnings

LOG = logging.getLogger("videoarray")
LOG.addHandler(logging.NullHandler())


def warn_at_caller(message: str, category: type[Warning]) -> None:
    """Warn at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("videoarray."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
