"""Keep outputs from replacing or deleting the video that they are made from."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from videoarray._io.place import Place


def check_spared(inputs: Iterable[Place], output: Place) -> None:
    """Raise if `output` is one of the `inputs`, or a folder that holds one, under any name."""
    for place in inputs:
        if _holds(output, _outermost(place)):
            raise ValueError(
                f"writing {output} would destroy the video {place}. Give another place, or move the video."
            )


def _outermost(place: Place) -> Place:
    """The file at the end of a chain of caches and archives."""
    return place if place.local else Place.parse(place.url.split("::")[-1], {})


def _holds(output: Place, file: Place) -> bool:
    if not (output.local and file.local):
        return f"{file.name}/".startswith(f"{_outermost(output).name.rstrip('/')}/")
    given, real = Path(file.url), Path(os.path.realpath(file.url))
    for path in (real, *real.parents, *given.parents):
        with contextlib.suppress(OSError):
            if path.samefile(output.url):
                return True
    return False
