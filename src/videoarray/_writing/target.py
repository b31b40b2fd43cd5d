"""The file that is written. It appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from videoarray._io.files import PARTIAL, upload
from videoarray._io.place import Place
from videoarray._io.remote.connections import refresh


def check_free(place: Place, overwrite: bool) -> None:
    if place.local and os.path.isdir(place.url):
        raise IsADirectoryError(f"{place} is a folder. Give the name of a file.")
    if place.protocol in ("http", "https") or place.archive:
        raise ValueError(f"{place}: a video cannot be written there. Write it to a folder or a bucket.")
    if not overwrite and (os.path.lexists(place.url) if place.local else place.call(_exists)):
        raise FileExistsError(f"{place} exists. Pass overwrite=True to replace it.")


def _exists(filesystem: Any, path: str) -> bool:
    refresh(filesystem, path)
    try:
        filesystem.info(path)  # `exists` would take any failure for a no
    except FileNotFoundError:
        return False
    return True


@contextlib.contextmanager
def staged(place: Place, overwrite: bool) -> Iterator[str]:
    """A local path to write to. If the block ends well, that file becomes the target."""
    final = os.path.realpath(place.url) if place.local else ""
    os.makedirs(folder := os.path.dirname(final) or tempfile.gettempdir(), exist_ok=True)
    name = f".{uuid.uuid4().hex}{PARTIAL}"
    # Made now, so that a folder that takes no file fails at once. Others may not read it in a shared one.
    Path(path := os.path.join(folder, name)).touch(0o666 if place.local else 0o600, exist_ok=False)
    try:
        yield path
        check_free(place, overwrite)
        if place.local:
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # if there is a file to replace, and the disk has modes
                shutil.copymode(final, path)
            os.replace(path, final)
        else:
            upload(path, place)
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)
