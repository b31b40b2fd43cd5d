"""Warnings, and the logger ``videoarray``, which tells of scans, retries and caches if it is configured."""

import logging
import sys
import warnings

LOG = logging.getLogger("videoarray")
LOG.addHandler(logging.NullHandler())


def warn_at_caller(message: str, category: type[Warning]) -> None:
    """Issue a warning that points to the nearest caller outside this package."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("videoarray."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
