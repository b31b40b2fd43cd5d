"""Tell the part of a URL's query that picks a file from the part that only grants access to it."""

import re
from urllib.parse import parse_qsl

_SIGNATURE = (
    r"(x-amz|x-goog|x-oss|x-obs|x-cos|x-tos|response)-.*|temp_url_.*|q-(sign-.*|ak|key-time|.*-list|signature)"
    r"|(aws|oss)?accesskeyid|googleaccessid|key-pair-id|keyname|policy|expires?|exp|signature|sig|hmac"
    r"|hdnts|access_token|security-token|authorization"
)
_AZURE = r"s(v|s|r|rt|p|t|e|i|ip|pr|dd|es|k\w+|[au]oid|cid|duoid)|rsc[cdelt]"  # only beside `sig`
_TOKEN = r"token|auth|jwt|api_?key"  # only after a file's name: `download?token=` may be all that picks it
_FILE_NAME = re.compile(r"://[^/]*/.*\.(?!php|aspx?|ashx|jsp|cgi)\w+$", re.IGNORECASE)


def has_query(url: str) -> bool:
    """True if the URL has a query. Outside HTTP, a lone question mark is a glob."""
    return bool(re.search(r"^https?://[^?]*\?|\?[\w-]+=", url))


def selectors(url: str) -> list[tuple[str, str]]:
    """The parameters of the query that are not known to be part of a signature, sorted by name."""
    if not has_query(url):
        return []
    path, _, query = url.partition("?")
    parameters, patterns = parse_qsl(query, keep_blank_values=True, errors="surrogateescape"), [_SIGNATURE]
    if "sig" in dict(parameters):
        patterns.append(_AZURE)
    if _FILE_NAME.search(path):
        patterns.append(_TOKEN)
    kept = [pair for pair in parameters if not re.fullmatch("|".join(patterns), pair[0], re.IGNORECASE)]
    return sorted(kept, key=lambda pair: pair[0])
