"""Recognise the values of a library without importing it."""

import sys
from typing import Any


def is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """`isinstance` for a class whose module is slow to import. If nobody has imported it, nothing is one."""
    return module_name in sys.modules and isinstance(value, getattr(sys.modules[module_name], class_name))
