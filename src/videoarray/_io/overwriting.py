"""Refuse to write where that would destroy a video that is being read."""

import contextlib
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from videoarray._io.place import Place


def check_not_an_input(inputs: Iterable[Place], output: Place) -> None:
    """Raise if `output` is one of the `inputs`, or a folder that holds one, under any name."""
    if output.local and not os.path.exists(output.url):
        return

    @cache  # a series of images has few folders
    def output_holds(folder: str) -> bool:
        return _is_or_holds_folder(output, folder)

    for place in inputs:
        file = _underlying_file(place)
        if output.local and file.local:
            paths = [file.url]
            if os.path.islink(file.url):
                paths.append(os.path.realpath(file.url))
            is_lost = _is_same(output, file.url) or any(output_holds(os.path.dirname(path)) for path in paths)
        else:
            output_prefix = _underlying_file(output).name.rstrip("/") + "/"
            is_lost = f"{file.name}/".startswith(output_prefix)
        if is_lost:
            raise ValueError(
                f"writing {output} would destroy the video {place}. Give another place, or move the video."
            )


def _underlying_file(place: Place) -> Place:
    """The file at the end of a chain of caches and archives, or the one that bytes were read from."""
    if isinstance(place.holder, bytes) and "path" in place.options:
        return Place(place.options["path"], True)
    return place if place.local else Place.parse(place.url.split("::")[-1], {})


def _is_or_holds_folder(output: Place, folder: str) -> bool:
    """True if `output` is this local folder or one above it, before or after links are resolved."""
    for spelling in (Path(folder), Path(os.path.realpath(folder))):
        if any(_is_same(output, path) for path in (spelling, *spelling.parents)):
            return True
    return False


def _is_same(output: Place, path: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(path, output.url)
    return False
