"""The names that the outputs of the user's function may have."""

import re
import unicodedata
from collections.abc import Collection
from typing import Any

from videoarray._model.pieces import Schema

RESERVED = ("time", "frame", "status", "zarr.json")


def check_names(names: Collection[Any], lists: Collection[str], taken: tuple[str, ...]) -> None:
    """Each name becomes a folder, so it must be distinct on every filesystem."""
    keys: dict[str, str] = {}
    for name in (*lists, *names):
        if not isinstance(name, str) or not re.fullmatch(r"[^\W_][\w .+-]*", name):
            raise ValueError(
                f"func's keys must be plain names that begin with a letter or a digit, not {name!r}"
            )
    for name in names:
        if (other := keys.setdefault(_folded(name), name)) != name:
            raise ValueError(
                f"func must not use both the keys {other!r} and {name!r}: they are one name on macOS or "
                "Windows. Rename one."
            )
    ends = ("frame", "video") if "video" in taken else ("frame",)
    folders = {*RESERVED, *taken, *(_folded(f"{name}_{end}") for name in lists for end in ends)}
    for folded, name in keys.items():
        dimension = re.fullmatch(r"(.*)_(row|dim_\d+)", name)  # it has no folder, so its case counts
        if folded in folders or (dimension and dimension[1] in (lists if dimension[2] == "row" else names)):
            raise ValueError(
                f"func must not use the key {name!r}: the result has that name already, in upper or lower "
                "case. Rename it."
            )


def check_axes(schema: Schema, lists: Collection[str], taken: tuple[str, ...]) -> None:
    """Outputs that name a dimension alike must agree about it, or they could not be one Dataset."""
    known: dict[str, tuple[int, tuple[Any, ...]]] = {}
    for name, kind in schema.items():
        for (dimension, labels), size in zip(kind.axes, kind.shape, strict=False):
            other = known.setdefault(dimension, (size, labels)) if dimension else (size, labels)
            if dimension in schema or other[0] != size or (labels and other[1] and labels != other[1]):
                raise ValueError(
                    f"func's output {name!r} has the dimension {dimension!r}, which is the name of an "
                    "output or has another size or other labels in one. Rename it."
                )
    if known:
        check_names([*schema, *known], lists, taken)


def _folded(name: str) -> str:
    """macOS and Windows ignore case, macOS the Unicode form, and Windows dots and spaces at the end."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).upper().casefold()).rstrip(". ")
