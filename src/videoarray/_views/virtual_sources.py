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
    location = _location_of(group)
    if location is None:
        return None
    if location.local:
        return Place(os.path.dirname(location.url), True)
    return location.edited(_parent_or_bucket)


def _location_of(group: Place) -> Place | None:
    """The path or URL of a Zarr group, which may be in a zarr Store. None if the Store doesn't say."""
    store = unwrapped(group.store)
    if isinstance(store, LocalStore):
        return Place(os.path.abspath(store.root / group.key), True)
    if isinstance(store, ObjectStore):
        root = getattr(store.store, "prefix", None)
        if isinstance(root, Path):  # it is one of local files
            return Place(os.path.abspath(root / group.key), True)
    if isinstance(store, FsspecStore):
        filesystem = getattr(store.fs, "sync_fs", store.fs)
        if "reference" in filesystem.protocol:
            return None
        options = dict(filesystem.storage_options)
        options.pop("asynchronous", None)
        options.pop("loop", None)
        return Place.parse(filesystem.unstrip_protocol(posixpath.join(store.path, group.key)), options)
    return None if store else group


def _parent_or_bucket(path: str) -> str:
    """A remote path without its last part. A bucket or a host, which has only one, stays as it is."""
    path = path.strip("/")
    parent, _, _ = path.rpartition("/")
    return parent or path


def allowed_sources() -> tuple[str, ...]:
    """The folders in the setting ``videoarray.allowed-sources``, which may be one or a list."""
    folders = dask.config.get("videoarray.allowed-sources", None) or ()
    if isinstance(folders, str | os.PathLike):
        return (str(folders),)
    return tuple(map(str, folders))


def resolve(name: str, relative_path: str | None, folder: Place | None, allowed: tuple[str, ...]) -> Place:
    """Find a store's video: by its path from the store's `folder` if both are known, else by its `name`.

    Raises VideoError unless it lies in the store's own folder or bucket, or under one that is `allowed`.
    """
    if folder and relative_path is not None:
        file = _joined(folder, relative_path)
        trusted_folder = folder
        if folder.protocol in BUCKETS:
            trusted_folder = folder.edited(lambda path: path.split("/")[0])  # the whole bucket
        if _is_under(file, trusted_folder):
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


def _joined(folder: Place, relative_path: str) -> Place:
    """Follow a relative path, which may hold "..", from a local or a remote folder."""
    if folder.local:
        return Place(os.path.normpath(os.path.join(os.path.realpath(folder.url), relative_path)), True)
    return folder.edited(lambda path: posixpath.normpath(f"/{path}/{relative_path}").lstrip("/"))


def _is_under(file: Place, folder: Place) -> bool:
    """True if a file lies within a folder, and no link, ".." or chained URL leads it out again."""
    if file.local != folder.local:
        return False
    if file.local:
        return Path(os.path.realpath(file.url)).is_relative_to(os.path.realpath(folder.url))
    folder_prefix = folder.url.rstrip("/") + "/"
    file_url = f"{file.url}/"
    if not file_url.startswith(folder_prefix):
        return False
    inner_path = unquote(file_url.removeprefix(folder_prefix)).replace("\\", "/")
    return "::" not in inner_path and ".." not in inner_path.split("/")
