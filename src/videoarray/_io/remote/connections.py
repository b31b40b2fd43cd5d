"""fsspec's filesystems: how they are made, waited for, shared between threads and left to a forked child."""

import asyncio
import contextlib
import functools
import os
import select
import threading
import weakref
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar
from urllib.request import getproxies

import fsspec
from fsspec.asyn import AsyncFileSystem

from videoarray._io import urls
from videoarray._runtime.forking import after_fork, leak_in_children
from videoarray._runtime.threads import check_wanted

T = TypeVar("T")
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

_locks: "weakref.WeakValueDictionary[object, Any]" = weakref.WeakValueDictionary()
_choosing = [threading.Lock()]
_loops: set[Any] = set()


def connect(url: str, given: Mapping[str, Any], timeout_seconds: int) -> tuple[Any, str]:
    """The filesystem and the path. Every request of it gives up after `timeout_seconds` without a reply."""
    options, links = dict(given), url.split("::")
    seconds = timeout_seconds if 0 < timeout_seconds < 2**21 else None
    for at, link in enumerate(links):
        protocol = link.split("://")[0]
        own = options if len(links) == 1 else dict(options.get(protocol, {}))
        if protocol in ("s3", "s3a"):
            if len(links) == 1:
                own.setdefault("use_listings_cache", False)  # other processes write to the same stores
            s3 = fsspec.get_filesystem_class(protocol)  # it retries by itself, so shorter timeouts stay
            usual = {name: getattr(s3, name) for name in ("connect_timeout", "read_timeout")}
            usual = {name: seconds for name, value in usual.items() if seconds and seconds < value}
            own["config_kwargs"] = usual | (own.get("config_kwargs") or {})
        elif protocol in ("http", "https"):
            links[at] = urls.escaped(link)
            own.setdefault("encoded", True)
            own["client_kwargs"] = _http_options(seconds) | (own.get("client_kwargs") or {})
        elif protocol in SESSIONS:
            own.setdefault("timeout", seconds)
        if own and len(links) > 1:
            options[protocol] = own
    filesystem, path = fsspec.core.url_to_fs("::".join(links), **options)
    if hasattr(session := getattr(filesystem, "ftp", None), "get_channel"):  # paramiko's is only to connect
        session.get_channel().settimeout(filesystem.ssh_kwargs.get("timeout"))  # type: ignore[union-attr]
    if getattr(filesystem, "async_impl", False) and not filesystem.asynchronous:
        _loops.add(filesystem.loop)
        leak_in_children(filesystem)  # to close its session, a child would wait for the parent's loop
    return filesystem, path


def _http_options(seconds: int | None) -> dict[str, Any]:
    import aiohttp  # it takes long to import

    return {
        "requote_redirect_url": False,
        "request_class": _request_class(),
        "trust_env": bool(getproxies().keys() - {"no"}),
        # aiohttp's own limit is on the whole request, so it would end any long download.
        "timeout": aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds),
    }


@functools.cache
def _request_class() -> type:
    import aiohttp

    class Request(aiohttp.ClientRequest):
        """A request that also escapes the target of a redirect, which may have spaces in it."""

        def __init__(self, method: str, url: Any, **options: Any) -> None:
            super().__init__(method, type(url)(urls.escaped(str(url)), encoded=True), **options)

    return Request


def wait(filesystem: Any, request: Coroutine[Any, Any, T]) -> T:
    """Run a request on fsspec's loop. Unlike with `fsspec.asyn.sync`, giving up also cancels it."""
    future = asyncio.run_coroutine_threadsafe(request, filesystem.loop)
    try:
        while True:
            try:
                return future.result(0.25)  # on Windows an endless wait cannot be interrupted
            except TimeoutError:
                if future.done():
                    return future.result()
            check_wanted()
    finally:
        future.cancel()


def lock_for(filesystem: Any, path: str = "") -> contextlib.AbstractContextManager[Any]:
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
        lock: contextlib.AbstractContextManager[Any] = _locks.setdefault(key, threading.RLock())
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


def _leave_parent() -> None:
    """Give a forked child locks of its own, and take it off its parent's event loops.

    Both share the epoll instance of fsspec's loop. When the child collects an inherited connection, it takes
    the socket off that instance, and the parent waits for a reply that it is never told of
    (test_load.py::test_forked_children).
    """
    _locks.clear()
    _choosing[0] = threading.Lock()
    while _loops:
        selector = getattr(_loops.pop(), "_selector", None)  # asyncio has no public way to it
        if hasattr(select, "epoll") and selector is not None:
            with select.epoll() as own:
                os.dup2(own.fileno(), selector.fileno(), inheritable=False)


after_fork(_leave_parent)
