"""A path or URL, the filesystem behind it, and a name for it that holds no secret."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar, cast

import fsspec
from dask.tokenize import tokenize

from videoarray._io import urls
from videoarray._io.remote import connections
from videoarray._io.retries import BUGS, PERMANENT, with_retries
from videoarray._model.options import PathLike, StoreLike, is_store
from videoarray._model.wording import printable
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import limit

if TYPE_CHECKING:
    from zarr.abc.store import Store

T = TypeVar("T")
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://|(\w*cache::)")  # one letter before the colon is a drive
_ARCHIVES = ("zip", "tar", "libarchive")


@dataclass(frozen=True)
class Place:
    """An absolute local path, an fsspec URL with its options, a key in a zarr Store, or bytes in memory."""

    url: str = field(repr=False)
    local: bool
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    options_token: str = field(default="", repr=False)
    holder: "Store | bytes | None" = field(default=None, repr=False, compare=False)
    key: str = ""  # within a Store

    @classmethod
    def parse(cls, where: StoreLike, storage_options: Mapping[str, Any]) -> "Place":
        if is_store(where):
            label = type(where).__name__ if "\n" in str(where) else str(where)
            return cls(label, False, {}, str(id(where)), where)
        text = os.fsdecode(cast(PathLike, where))
        if text.startswith(("file://", "local://")):
            return cls(os.path.abspath(fsspec.core.url_to_fs(text)[1]), True)
        if not _URL.match(text) or os.path.exists(text):
            return cls(os.path.abspath(text if os.path.exists(text) else os.path.expanduser(text)), True)
        text, options = urls.checked(text), dict(storage_options)
        if options and all(key in fsspec.available_protocols() for key in options):
            chain = [link.split("://")[0] for link in text.split("::")]
            options = {key: value for key, value in options.items() if key in chain}
            options = options if len(chain) > 1 else options.get(chain[0], {})
        return cls(text, False, options, tokenize(options))

    def plain(self) -> tuple[Any, ...]:
        """The arguments that make this place again, for a pickle."""
        return self.url, self.local, self.options, self.options_token, self.holder, self.key

    @property
    def store(self) -> "Store | None":
        return None if isinstance(self.holder, bytes) else self.holder

    def beside(self, where: StoreLike, storage_options: Mapping[str, Any]) -> "Place":
        """Another place for the same job. Options meant for one protocol are not handed to another."""
        by_protocol = all(key in fsspec.available_protocols() for key in storage_options)
        is_alike = str(where).split("://")[0] == self.url.split("://")[0]
        shared = by_protocol or self.local or self.holder is not None or is_alike
        return Place.parse(where, storage_options if shared else {})

    @property
    def name(self) -> str:
        """The path or URL without user, password, query or fragment."""
        return self.url if self.local else urls.redacted(self.url)

    @property
    def basename(self) -> str:
        if self.local:
            return os.path.basename(self.url)
        inner = next((link for link in self.name.split("::") if "://" in link), self.name)
        return inner.rstrip("/").rsplit("/", 1)[-1]

    @property
    def folder(self) -> "Place":
        return self.edited(os.path.dirname if self.local else lambda path: path.rpartition("/")[0])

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
        """The place whose innermost path is ``change(path)``."""
        if self.local:
            return Place(change(self.url), True)
        links = self.url.split("::")
        at = next((i for i, link in enumerate(links) if "://" in link), len(links) - 1)
        protocol, separator, path = links[at].rpartition("://")
        path, mark, query = path.partition("?") if protocol.startswith("http") else (path, "", "")
        links[at] = protocol + separator + change(path) + mark + query
        return replace(self, url="::".join(links))

    def connect(self) -> tuple[Any, str]:
        """The filesystem and the path within it. An archive is opened anew, since it may have changed."""
        if self.local:
            return fsspec.filesystem("file"), self.url
        for link in self.url.split("::"):
            if "://" in link:
                fsspec.get_filesystem_class(link.split("://")[0])  # its errors say what to install
        return self.retry(self._connection)

    def call(self, action: Callable[[Any, str], T]) -> T:
        """``action(filesystem, path)``, with retries."""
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
                if self.protocol not in connections.SESSIONS or (
                    isinstance(error, PERMANENT + BUGS) and connections.is_alive(filesystem)
                ):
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

    def _connection(self) -> tuple[Any, str]:
        return (_connect if self.protocol in _ARCHIVES else _connect_once)(self, limit("timeout-seconds"))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _connect(place: Place, timeout_seconds: int) -> tuple[Any, str]:
    return connections.connect(place.url, place.options, timeout_seconds)


_connect_once = lru_cache(maxsize=64)(_connect)
after_fork(_connect_once.cache_clear)
