"""The text of a URL: which parts are secret, which pick the file, and how it is spelled in a request."""

import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote, unquote

_SIGNATURE = (
    r"(x-amz|x-goog|x-oss|x-obs|x-cos|x-tos|response)-.*|temp_url_.*|q-(sign-.*|ak|key-time|.*-list|signature)"
    r"|(aws|oss)?accesskeyid|googleaccessid|key-pair-id|keyname|policy|expires?|exp|signature|sig|hmac"
    r"|hdnts|access_token|security-token|authorization"
)
_AZURE = r"s(v|s|r|rt|p|t|e|i|ip|pr|dd|es|k\w+|[au]oid|cid|duoid)|rsc[cdelt]"  # only beside `sig`
_TOKEN = r"token|auth|jwt|api_?key"  # only after a file's name: `download?token=` may be all that picks it
_FILE_NAME = re.compile(r"://[^/]*/.*\.(?!php|aspx?|ashx|jsp|cgi)\w+$", re.IGNORECASE)
_KEPT = "%/:=&?~#+!$,;'@()*[]"
_KEPT_IN_A_QUERY = _KEPT + "|{}^`"  # as browsers keep them

_LINKS = re.compile(r"::(?=(?:\w+::)*[\w+.-]+://)")  # a password may hold two colons as well
_NO_HOST = re.compile(r"(\w+::)*(zip|tar|libarchive|memory|bytes|file|local|dir|reference|\w*cached?)://")
_AZURE_CONTAINER = re.compile(r"(abfss?|az|wasbs?)://[^/?:]*@")  # it is no secret
# Outside HTTP a "#" is part of a name, unless it plainly brings a credential.
_SECRET_FRAGMENT = re.compile(r"(?i)#([^#/]*&)?[\w-]*(token|key|secret|password|sig|signature|auth|jwt)=.*")
# In ``me:12/34@lab.org/a.mp4``, only the server can tell a port and a folder from a password and a host.
_POSSIBLE_PASSWORD = re.compile(r"://([^/?]*:[^/?]*/[^?]*)@(?=(localhost|[\w-]+[.:][\w.:-]+)/)")


def checked(url: str) -> str:
    """The URL without an HTTP fragment, which no server is sent. ValueError if a password cuts it short."""
    if any(_unescaped_password(link) for link in _LINKS.split(url)):
        raise ValueError(
            f"{redacted(url)}: the password in this URL holds a '/', '?', '#' or '::'. Give it in "
            "storage_options, or for HTTP escape it with urllib.parse.quote(password, safe='')."
        )
    return "::".join(link.partition("#")[0] if _is_http(link) else link for link in url.split("::"))


def _is_http(link: str) -> bool:
    return link.lower().startswith(("http://", "https://"))


def _unescaped_password(link: str) -> str:
    """The user and password, if a character in them ends the host where no valid port stands."""
    found = re.search(r"://(\[[^]/]*\]|.)*?(?=[/?#]|::|$)", link, re.DOTALL)
    if not found or _NO_HOST.match(link) or "@" not in (rest := link[found.end() :]):
        return ""
    _, colon, port = found[0][3:].rpartition("@")[2].rpartition("]")[2].partition(":")
    has_port = port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 2**16
    if not colon or (has_port and rest.startswith("/")):
        return ""
    return link[found.start() + 3 : link.rindex("@")]


def redacted(url: str) -> str:
    """A URL, or a chain of them, without user, password, query and fragment."""
    links = (
        link.replace(f"{login}@", "", 1) if (login := _unescaped_password(link)) else link
        for link in _LINKS.split(url)
    )
    return "::".join(map(_redacted_link, "::".join(links).split("::")))


def _redacted_link(link: str) -> str:
    if not (_NO_HOST.match(link) or _AZURE_CONTAINER.match(link)):
        link = re.sub(r"://[^/?]*@", "://", link)
    link = link.partition("#")[0] if _is_http(link) else _SECRET_FRAGMENT.sub("", link)
    return link.partition("?")[0] if has_query(link) else link


def shown(url: str) -> str:
    """The URL for a message: `redacted`, and with stars for what may be a password."""
    links = (
        link if _NO_HOST.match(link) or _unescaped_password(link) else _POSSIBLE_PASSWORD.sub("://\0", link)
        for link in _LINKS.split(url)
    )
    return redacted("::".join(links)).replace("://\0", "://***@")


def scrubbed(text: str, urls: Iterable[str] = (), secrets: Iterable[str] = ()) -> str:
    """A client's message without the secrets of any URL in it, of the `urls`, and without the `secrets`."""
    hidden, names = set(secrets), ""
    for url in urls:
        names += shown(url)
        text = text.replace(url, shown(url)).replace(repr(url)[1:-1], shown(url))
        for login in (*re.findall(r"://([^/?]+)@", url), *(f[0] for f in _POSSIBLE_PASSWORD.findall(url))):
            password = login.partition(":")[2]
            hidden |= {login, password, unquote(password), *re.split("[/@]", password)}
        hidden |= {*re.findall(r"\?([^:]+)", url), *(found[0] for found in _SECRET_FRAGMENT.finditer(url))}
    text = re.sub(r"\w+://[^\s'\"]+", lambda found: found[0] if "***@" in found[0] else shown(found[0]), text)
    for secret in sorted(hidden, key=len, reverse=True):
        if len(secret) > 3 and secret not in names:
            text = text.replace(secret, "***")
    return text


def escaped(url: str) -> str:
    """The URL as it is spelled, since a signature covers that. Only what no URL may hold is escaped."""
    path, mark, query = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", url).partition("?")
    path = quote(path, _KEPT, errors="surrogateescape")
    return path + mark + quote(query, _KEPT_IN_A_QUERY, errors="surrogateescape")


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
