"""fsspec's filesystems: the options that they are made with, and which may serve several threads."""

import contextlib
import threading
import weakref
from collections.abc import Mapping
from typing import Any
from urllib.request import getproxies

import fsspec
from fsspec.asyn import AsyncFileSystem

from videoarray._io.remote.event_loops import note_loop_of
from videoarray._runtime.forking import after_fork

SESSIONS = ("ftp", "sftp", "ssh")  # each instance has one connection
# Instances of these share open files or folders.
_SHARING = (
    "zip",
    "tar",
    "libarchive",
    "memory",
    "simplecache",
    "filecache",
    "blockcache",
    "cached",
    "smb",
    "dir",
)

_turns: "weakref.WeakValueDictionary[object, Any]" = weakref.WeakValueDictionary()
_choosing = [threading.Lock()]


def connect(url: str, given: Mapping[str, Any]) -> tuple[Any, str]:
    options, links = dict(given), url.split("::")
    for at, link in enumerate(links):
        protocol = link.split("://")[0]
        own = options if len(links) == 1 else dict(options.get(protocol, {}))
        if protocol in ("s3", "s3a") and len(links) == 1:
            own.setdefault("use_listings_cache", False)  # other processes write to the same stores
        elif protocol in ("http", "https"):
            from videoarray._io.remote import spelling  # aiohttp takes long to import

            links[at] = spelling.escaped(link)
            own.setdefault("encoded", True)
            usual = {
                "requote_redirect_url": False,
                "request_class": spelling.Request,
                "trust_env": bool(getproxies().keys() - {"no"}),
            }
            own["client_kwargs"] = usual | (own.get("client_kwargs") or {})
            options |= {protocol: own} if len(links) > 1 else {}
    filesystem, path = fsspec.core.url_to_fs("::".join(links), **options)
    note_loop_of(filesystem)
    return filesystem, path


def turn(filesystem: Any, path: str = "") -> contextlib.AbstractContextManager[Any]:
    """A lock for I/O on a path: its connection's, its kind of filesystem's, or else its own."""
    if isinstance(filesystem, AsyncFileSystem):
        return contextlib.nullcontext()
    protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
    key = (
        id(filesystem)
        if protocols.intersection(SESSIONS)
        else (type(filesystem), not protocols.intersection(_SHARING) and path)
    )
    with _choosing[0]:
        lock: contextlib.AbstractContextManager[Any] = _turns.setdefault(key, threading.RLock())
    return lock


def is_alive(filesystem: Any) -> bool:
    """For FTP, which calls every file absent once the server has hung up, and for SFTP."""
    try:
        filesystem.ftp.pwd() if hasattr(filesystem.ftp, "pwd") else filesystem.ftp.stat(".")
    except Exception:
        return False
    return True


def refresh(filesystem: Any, path: str) -> None:
    """Forget what is cached of a path. Many filesystems answer from the listing of its folder."""
    for stale in (path, filesystem._parent(path)):
        filesystem.invalidate_cache(stale)


def _reset() -> None:
    _turns.clear()
    _choosing[0] = threading.Lock()


after_fork(_reset)
