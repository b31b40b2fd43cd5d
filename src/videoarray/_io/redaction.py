"""Keep passwords, keys and signatures out of names and messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


def scrub(text: str, url: str, name: str, options: Mapping[str, Any]) -> str:
    """`text` without the secrets of `url` and its storage options. What is in its public `name` stays."""
    text = re.sub(r"\w+://[^\s'\"]+", lambda quoted: redact(quoted[0]), text)
    in_url = re.findall(r"://([^/@]+)@|\?([^:]+)", url)
    for secret in (*_strings(options), *(part for match in in_url for part in match)):
        if len(secret) > 3 and secret not in name:
            text = text.replace(secret, "***")
    return text


def has_query(url: str) -> bool:
    """Elsewhere than on the web, a lone question mark is a glob."""
    return bool(re.search(r"^https?://[^?]*\?|\?[\w-]+=", url))


def redact(url: str) -> str:
    url = re.sub(r"://[^/?]*@", "://", url)
    return url.split("?")[0] if has_query(url) else url


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
