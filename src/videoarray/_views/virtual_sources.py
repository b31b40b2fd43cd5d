"""Which file a virtual store leads to, and whether its reader may open that.

A store may come from a stranger, so it gets only the files in its own folder or bucket, and those under
``videoarray.allowed-sources``.
"""

import os
import posixpath
from pathlib import Path
from urllib.parse import unquote

import dask.config
from zarr.storage import FsspecStore, LocalStore, ObjectStore

from videoarray._io.place import Place
from videoarray._io.zarr_stores import unwrapped
from videoarray._model.errors import VideoError

BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")


def folder_of(group: Place) -> Place | None:
    """The folder that holds a store. None for a zarr Store that does not say where it lies."""
    store = unwrapped(group.store)
    if isinstance(store, LocalStore):
        group = Place(os.path.abspath(store.root / group.key), True)
    elif isinstance(store, ObjectStore) and isinstance(root := getattr(store.store, "prefix", None), Path):
        group = Place(os.path.abspath(root / group.key), True)
    elif isinstance(store, FsspecStore):
        filesystem = getattr(store.fs, "sync_fs", store.fs)
        options = {
            key: value
            for key, value in filesystem.storage_options.items()
            if key not in ("asynchronous", "loop")
        }
        if "reference" in filesystem.protocol:
            return None
        group = Place.parse(filesystem.unstrip_protocol(posixpath.join(store.path, group.key)), options)
    elif store:
        return None
    if group.local:
        return Place(os.path.dirname(group.url), True)
    return group.edited(lambda path: path.strip("/").rpartition("/")[0] or path.strip("/"))


def allowed_sources() -> tuple[str, ...]:
    given = dask.config.get("videoarray.allowed-sources", None) or ()
    return tuple(map(str, [given] if isinstance(given, str | os.PathLike) else given))


def resolve(name: str, relative: str | None, folder: Place | None, allowed: tuple[str, ...]) -> Place:
    """The file: by its way from the store's folder if that is known, else by the name that it had."""
    if folder and relative is not None:
        if folder.local:
            file = Place(os.path.normpath(os.path.join(os.path.realpath(folder.url), relative)), True)
        else:
            file = folder.edited(lambda path: posixpath.normpath(f"/{path}/{relative}").lstrip("/"))
        is_bucket = folder.protocol in BUCKETS
        if _is_under(file, folder.edited(lambda path: path.split("/")[0]) if is_bucket else folder):
            return file
        if file.local and not os.path.exists(file.url):  # the store was moved without the video
            file = Place.parse(name, {})
    else:
        file = Place.parse(name, {})
    if any(_is_under(file, Place.parse(prefix, {})) for prefix in allowed):
        return file
    raise VideoError(
        f"the store's video is {file}, outside its own folder or bucket. If you trust the store, allow the "
        "video's folder: add it to videoarray.allowed-sources in dask.config."
    )


def _is_under(file: Place, folder: Place) -> bool:
    if file.local or folder.local:
        return file.local == folder.local and Path(os.path.realpath(file.url)).is_relative_to(
            os.path.realpath(folder.url)
        )
    start = folder.url.rstrip("/") + "/"
    rest = unquote(f"{file.url}/".removeprefix(start)).replace("\\", "/")
    return f"{file.url}/".startswith(start) and "::" not in rest and ".." not in rest.split("/")
