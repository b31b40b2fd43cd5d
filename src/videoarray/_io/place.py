"""A path or URL, the filesystem behind it, and a name for it that holds no secret."""

import contextlib
import gzip
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar, cast

import fsspec
from dask.tokenize import tokenize

from videoarray._io import urls
from videoarray._io.remote import connections
from videoarray._io.retries import BUGS, PERMANENT, with_retries
from videoarray._model.errors import VideoError
from videoarray._model.options import PathLike, StoreLike, is_store
from videoarray._model.wording import printable
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import limit

if TYPE_CHECKING:
    from zarr.abc.store import Store

T = TypeVar("T")
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://|(\w*cache::)")  # one letter before the colon is a drive
_ARCHIVES = ("zip", "tar", "libarchive")
_BAD_ARCHIVE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


@dataclass(frozen=True)
class Place:
    """An absolute local path, an fsspec URL with its options, a key in a zarr Store, or bytes in memory.

    A URL may be a *chain*, whose *links* are joined by ``::``, as in ``zip://clip.mp4::s3://bucket/all.zip``.
    """

    url: str = field(repr=False)
    local: bool
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    options_token: str = field(default="", repr=False)  # stands for `options` or `holder` in comparisons
    holder: "Store | bytes | None" = field(default=None, repr=False, compare=False)
    key: str = ""  # within a Store

    @classmethod
    def parse(cls, where: StoreLike, storage_options: Mapping[str, Any]) -> "Place":
        """The place for a path, a URL or a zarr Store that the user gave."""
        if is_store(where):
            label = type(where).__name__ if "\n" in str(where) else str(where)
            return cls(label, local=False, options_token=str(id(where)), holder=where)
        text = os.fsdecode(cast(PathLike, where))
        if text.startswith(("file://", "local://")):
            _, path = fsspec.core.url_to_fs(text)
            return cls(os.path.abspath(path), local=True)
        if os.path.exists(text):  # even if it looks like a URL, or begins with a tilde
            return cls(os.path.abspath(text), local=True)
        if not is_url(text):
            return cls(os.path.abspath(os.path.expanduser(text)), local=True)
        url = _with_absolute_file(urls.checked(text.lstrip()))
        options = _options_for(url, storage_options)
        return cls(url, local=False, options=options, options_token=tokenize(options))

    def plain(self) -> tuple[Any, ...]:
        """The arguments that make this place again, for a pickle."""
        return self.url, self.local, self.options, self.options_token, self.holder, self.key

    @property
    def store(self) -> "Store | None":
        """The zarr Store that this place is in, if any."""
        return None if isinstance(self.holder, bytes) else self.holder

    def beside(self, where: StoreLike, storage_options: Mapping[str, Any]) -> "Place":
        """Another place for the same job. Options meant for one protocol are not handed to another."""
        is_same_protocol = urls.protocol_of(str(where)) == urls.protocol_of(self.url)
        needs_no_options = self.local or self.holder is not None  # so they were meant for the other place
        options_apply = _is_keyed_by_protocol(storage_options) or needs_no_options or is_same_protocol
        return Place.parse(where, storage_options if options_apply else {})

    @property
    def name(self) -> str:
        """The path or URL without user, password, query or fragment."""
        return self.url if self.local else urls.redacted(self.url)

    @property
    def basename(self) -> str:
        if self.local:
            return os.path.basename(self.url)
        link_with_path = next((link for link in self.name.split("::") if "://" in link), self.name)
        return link_with_path.rstrip("/").rsplit("/", 1)[-1]

    @property
    def folder(self) -> "Place":
        """The folder that this place is in."""
        if self.local:
            return self.edited(os.path.dirname)
        return self.edited(lambda path: path.rpartition("/")[0])

    @property
    def has_query(self) -> bool:
        return not self.local and any(map(urls.has_query, self.url.split("::")))

    @property
    def protocol(self) -> str:
        """The protocol, or the first of a chain of them."""
        return "file" if self.local else self.url.split(":")[0]

    @property
    def inner(self) -> "Place":
        """For ``simplecache::s3://bucket/a.mp4``, the place without the first link of the chain."""
        options = {key: value for key, value in self.options.items() if key in fsspec.available_protocols()}
        return Place.parse(self.url.split("::", 1)[-1], options)

    @property
    def archive(self) -> "Place | None":
        """For ``zip://clip.mp4::archive.zip``, the place of the archive."""
        return self.inner if self.protocol in _ARCHIVES and "::" in self.url else None

    def __str__(self) -> str:
        return printable(self.url if self.local else urls.shown(self.url))

    def __truediv__(self, child: str) -> "Place":
        if self.local:
            return Place(os.path.join(self.url, *child.split("/")), True)
        if self.store:
            return replace(self, url=f"{self.url}/{child}", key=f"{self.key}/{child}".strip("/"))
        return self.edited(lambda path: f"{path.rstrip('/')}/{child}" if path else child)

    def edited(self, change: Callable[[str], str]) -> "Place":
        """The place whose path is ``change(path)``. In a chain that is the first path. A query stays."""
        if self.local:
            return Place(change(self.url), True)
        links = self.url.split("::")
        position = next((number for number, link in enumerate(links) if "://" in link), len(links) - 1)
        protocol, separator, path = links[position].rpartition("://")
        question_mark = query = ""
        if protocol.startswith("http"):
            path, question_mark, query = path.partition("?")
        links[position] = protocol + separator + change(path) + question_mark + query
        return replace(self, url="::".join(links))

    def connect(self) -> tuple[Any, str]:
        """The filesystem and the path within it. An archive is opened anew, since it may have changed."""
        if self.local:
            return fsspec.filesystem("file"), self.url
        for link in self.url.split("::"):
            if "://" in link:
                fsspec.get_filesystem_class(urls.protocol_of(link))  # its errors say what to install
        return self.retry(self._connection)

    def call(self, action: Callable[[Any, str], T]) -> T:
        """Call ``action(filesystem, path)`` with retries, and return its result."""
        self.connect()

        def attempt() -> T:
            with self.in_use() as (filesystem, path):
                answer = action(filesystem, path)
                # fsspec's `exists` and `glob` take a dropped connection for an absent file.
                is_in_doubt = answer is not None and self.protocol in connections.SESSIONS
                if is_in_doubt and not connections.is_alive(filesystem):
                    raise ConnectionResetError
                return answer

        return self.retry(attempt)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[tuple[Any, str]]:
        """The filesystem and the path, for one try. A connection that has dropped is not used again."""
        filesystem, path = self._connection()
        with connections.lock_for(filesystem, path):
            try:
                yield filesystem, path
            except Exception as error:
                if self.protocol not in connections.SESSIONS:
                    raise
                if isinstance(error, PERMANENT + BUGS) and connections.is_alive(filesystem):
                    raise
                filesystem.clear_instance_cache()
                _connect_once.cache_clear()
                raise ConnectionError(f"the connection failed: {error!r}") from None

    def retry(self, action: Callable[[], T]) -> T:
        """Do I/O with retries. What is raised names this place, and none of its secrets."""
        return with_retries(action, self, self.scrub)

    def scrub(self, text: str) -> str:
        """The text without the secrets in this place's URL and options. What is in its `name` stays."""
        return printable(urls.scrubbed(text, [self.url], _strings(self.options)))

    @contextlib.contextmanager
    def blaming_archive(self) -> Iterator[None]:
        """Turn the error of a damaged archive into a VideoError, which is not retried as I/O is."""
        try:
            yield
        except _BAD_ARCHIVE as error:
            cause = self.scrub(str(error))
            raise VideoError(f"{self}: the archive is damaged ({cause}). Get a whole copy of it.") from None

    def _connection(self) -> tuple[Any, str]:
        timeout_seconds = limit("timeout-seconds")
        if self.protocol in _ARCHIVES:
            with self.blaming_archive():
                return _connect(self, timeout_seconds)
        return _connect_once(self, timeout_seconds)


def is_url(text: str) -> bool:
    """True if the text has the form of a URL or of a chain of them. A CSV may have put a space before it."""
    return bool(_URL.match(text.lstrip()))


def _with_absolute_file(url: str) -> str:
    """Make absolute the local path that ends a chain, as in ``tar://a.mp4::all.tar``.

    Otherwise it would name another file after a change of folder, and on a cluster's workers.
    """
    *outer_links, last_link = url.split("::")
    if not outer_links:
        return url
    outer_protocol = outer_links[-1].partition("://")[0]
    if outer_protocol not in _ARCHIVES and not outer_protocol.endswith("cache"):
        return url  # the colons are part of it, as in an IPv6 address or a query
    path = last_link.removeprefix("file://").removeprefix("local://")
    if not path or is_url(path) or os.path.isabs(path):
        return url
    return "::".join([*outer_links, os.path.abspath(os.path.expanduser(path))])


def _is_keyed_by_protocol(storage_options: Mapping[str, Any]) -> bool:
    """True for options such as ``{"s3": {...}, "https": {...}}``."""
    return all(key in fsspec.available_protocols() for key in storage_options)


def _options_for(url: str, storage_options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options that apply to a URL, as fsspec takes them: by protocol for a chain, and else directly."""
    if not storage_options or not _is_keyed_by_protocol(storage_options):
        return dict(storage_options)
    protocols = [urls.protocol_of(link) for link in url.split("::")]
    if len(protocols) > 1:
        return {protocol: value for protocol, value in storage_options.items() if protocol in protocols}
    options: Mapping[str, Any] = storage_options.get(protocols[0], {})
    return options


def _strings(value: object) -> Iterator[str]:
    """All strings among the values of nested mappings, lists and tuples."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def _connect(place: Place, timeout_seconds: int) -> tuple[Any, str]:
    return connections.connect(place.url, place.options, timeout_seconds)


_connect_once = lru_cache(maxsize=64)(_connect)
after_fork(_connect_once.cache_clear)
