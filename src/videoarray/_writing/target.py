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
    """Raise unless a file can be written at `place`, and either none is there or it may be overwritten."""
    if place.local and os.path.isdir(place.url):
        raise IsADirectoryError(f"{place} is a folder. Give the name of a file.")
    if place.protocol in ("http", "https") or place.archive:
        raise ValueError(f"{place}: a video cannot be written there. Write it to a folder or a bucket.")
    if overwrite:
        return
    exists = os.path.lexists(place.url) if place.local else place.call(_exists_remotely)
    if exists:
        raise FileExistsError(f"{place} exists. Pass overwrite=True to replace it.")


def _exists_remotely(filesystem: Any, path: str) -> bool:
    refresh(filesystem, path)
    try:
        filesystem.info(path)  # `exists` would take any failure for a no
    except FileNotFoundError:
        return False
    return True


@contextlib.contextmanager
def staged(place: Place, overwrite: bool) -> Iterator[str]:
    """Give a hidden local path to write to.

    If the block ends well, that file is moved or uploaded to `place`.
    """
    final_path = os.path.realpath(place.url) if place.local else ""
    folder = os.path.dirname(final_path) if place.local else tempfile.gettempdir()
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, f".{uuid.uuid4().hex}{PARTIAL}")
    mode = 0o666 if place.local else 0o600  # others may not read it in the shared temporary folder
    Path(path).touch(mode, exist_ok=False)  # now, so that a folder that takes no file fails at once
    try:
        yield path
        check_free(place, overwrite)
        if place.local:
            _move_into_place(path, final_path)
        else:
            upload(path, place)
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)


def _move_into_place(path: str, final_path: str) -> None:
    """Flush a file to the disk and rename it. It takes on the permissions of any file that it replaces."""
    with open(path, "rb+") as file:
        os.fsync(file.fileno())
    with contextlib.suppress(OSError):  # there may be no file to replace, or the disk may have no modes
        shutil.copymode(final_path, path)
    os.replace(path, final_path)
