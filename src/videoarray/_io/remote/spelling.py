"""URLs are sent as they are spelled, since a signature covers that. Only what no URL may hold is escaped."""

import re
from typing import Any
from urllib.parse import quote

import aiohttp

KEPT = "%/:=&?~#+!$,;'@()*[]"
KEPT_IN_A_QUERY = KEPT + "|{}^`"  # as browsers keep them


def escaped(url: str) -> str:
    path, mark, query = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", url).partition("?")
    return (
        quote(path, KEPT, errors="surrogateescape")
        + mark
        + quote(query, KEPT_IN_A_QUERY, errors="surrogateescape")
    )


class Request(aiohttp.ClientRequest):
    """A request that also escapes the target of a redirect, which may have spaces in it."""

    def __init__(self, method: str, url: Any, **options: Any) -> None:
        super().__init__(method, type(url)(escaped(str(url)), encoded=True), **options)
