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
from videoarray._io.remote import archives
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
_locks_guard = threading.Lock()
_loops: set[Any] = set()  # the event loops of the filesystems that were made here


def connect(url: str, storage_options: Mapping[str, Any], timeout_seconds: int) -> tuple[Any, str]:
    """The filesystem and the path. Every request of it gives up after `timeout_seconds` without a reply."""
    timeout = timeout_seconds if 0 < timeout_seconds < 2**21 else None
    links = url.split("::")
    options = dict(storage_options)
    if len(links) == 1:
        _add_defaults(options, urls.protocol_of(url), timeout, is_chained=False)
    else:  # a chain's options are keyed by protocol
        for protocol in map(urls.protocol_of, links):
            link_options = dict(options.get(protocol, {}))
            _add_defaults(link_options, protocol, timeout, is_chained=True)
            if link_options:
                options[protocol] = link_options
    links = [urls.escaped(link) if urls.protocol_of(link) in ("http", "https") else link for link in links]
    links[0] = archives.without_leading_dot(links[0])
    filesystem, path = fsspec.core.url_to_fs("::".join(links), **options)
    archives.drop_leading_dots(filesystem)

    is_sftp = hasattr(getattr(filesystem, "ftp", None), "get_channel")
    if is_sftp:  # paramiko applies its timeout only to connecting
        filesystem.ftp.get_channel().settimeout(filesystem.ssh_kwargs.get("timeout"))
    if getattr(filesystem, "async_impl", False) and not filesystem.asynchronous:
        _loops.add(filesystem.loop)
        leak_in_children(filesystem)  # to close its session, a child would wait for the parent's loop
    return filesystem, path


def _add_defaults(options: dict[str, Any], protocol: str, timeout: int | None, *, is_chained: bool) -> None:
    """Add this library's settings to the options of one filesystem. What the user has set stays."""
    if protocol in ("s3", "s3a"):
        if not is_chained:
            options.setdefault("use_listings_cache", False)  # other processes write to the same stores
        options["config_kwargs"] = _s3_timeouts(protocol, timeout) | (options.get("config_kwargs") or {})
    elif protocol in ("http", "https"):
        options.setdefault("encoded", True)
        options["client_kwargs"] = _http_options(timeout) | (options.get("client_kwargs") or {})
    elif protocol in SESSIONS:
        options.setdefault("timeout", timeout)


def _s3_timeouts(protocol: str, seconds: int | None) -> dict[str, int]:
    """Settings that cut s3fs's timeouts down to `seconds`. It retries by itself, so shorter ones stay."""
    s3_class = fsspec.get_filesystem_class(protocol)
    if seconds is None:
        return {}
    names = ("connect_timeout", "read_timeout")
    return {name: seconds for name in names if seconds < getattr(s3_class, name)}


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
    """The lock to hold during I/O on a path.

    There is one for each FTP or SFTP connection, one for each class of filesystem whose instances share
    files, and otherwise one for each path. Asynchronous filesystems need none.
    """
    if isinstance(filesystem, AsyncFileSystem):
        return contextlib.nullcontext()
    protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
    if protocols.intersection(SESSIONS):
        return _lock_named(id(filesystem))
    if protocols.intersection(_SHARING):
        return lock_of_class(type(filesystem))
    return _lock_named((type(filesystem), path))


def lock_of_class(filesystem_class: type) -> contextlib.AbstractContextManager[Any]:
    """The one lock of all filesystems of a class whose instances share files, such as archives."""
    return _lock_named(filesystem_class)


def _lock_named(key: object) -> contextlib.AbstractContextManager[Any]:
    with _locks_guard:
        lock: contextlib.AbstractContextManager[Any] = _locks.setdefault(key, threading.RLock())
    return lock


def is_alive(filesystem: Any) -> bool:
    """True if an FTP or SFTP connection still answers. FTP calls every file absent once it has dropped."""
    try:
        if hasattr(filesystem.ftp, "pwd"):
            filesystem.ftp.pwd()
        else:
            filesystem.ftp.stat(".")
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
    global _locks_guard
    _locks.clear()
    _locks_guard = threading.Lock()
    while _loops:
        selector = getattr(_loops.pop(), "_selector", None)  # asyncio has no public way to it
        if hasattr(select, "epoll") and selector is not None:
            with select.epoll() as new_epoll:
                os.dup2(new_epoll.fileno(), selector.fileno(), inheritable=False)


after_fork(_leave_parent)
