"""The text of a URL: which parts are secret, which pick the file, and how it is spelled in a request.

A URL may be a *chain*, whose *links* are joined by ``::``, as in ``zip://a.mp4::s3://bucket/all.zip``.
"""

import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote, unquote

# The names of query parameters that only grant access, and so do not pick the file.
_SIGNATURE = (
    r"(x-amz|x-goog|x-oss|x-obs|x-cos|x-tos|response)-.*|temp_url_.*|q-(sign-.*|ak|key-time|.*-list|signature)"
    r"|(aws|oss)?accesskeyid|googleaccessid|key-pair-id|keyname|policy|expires?|exp|signature|sig|hmac"
    r"|hdnts|access_token|security-token|authorization"
)
_AZURE = r"s(v|s|r|rt|p|t|e|i|ip|pr|dd|es|k\w+|[au]oid|cid|duoid)|rsc[cdelt]"  # only beside `sig`
_TOKEN = r"token|auth|jwt|api_?key"  # only after a file's name: `download?token=` may be all that picks it
_FILE_NAME = re.compile(r"://[^/]*/.*\.(?!php|aspx?|ashx|jsp|cgi)\w+$", re.IGNORECASE)
# The characters that `escaped` leaves as they are.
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


def protocol_of(link: str) -> str:
    """What stands before ``://``, or all of a link such as ``simplecache``."""
    return link.partition("://")[0]


def _is_http(link: str) -> bool:
    return link.lower().startswith(("http://", "https://"))


def _unescaped_password(link: str) -> str:
    """Find a ``user:password`` whose password holds a ``/``, ``?``, ``#`` or ``::``. Empty if there is none.

    A parser ends the host at such a character, and takes the start of the password for a port. The signs
    are thus a colon that no valid port follows, and an ``@`` further on.
    """
    authority = re.search(r"://(\[[^]/]*\]|.)*?(?=[/?#]|::|$)", link, re.DOTALL)
    if not authority or _NO_HOST.match(link):
        return ""
    rest = link[authority.end() :]
    if "@" not in rest:
        return ""
    authority_start = authority.start() + len("://")
    _, _, host_and_port = link[authority_start : authority.end()].rpartition("@")
    _, _, after_ipv6_address = host_and_port.rpartition("]")
    _, colon, port = after_ipv6_address.partition(":")
    is_valid_port = port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 2**16
    if not colon or (is_valid_port and rest.startswith("/")):
        return ""
    return link[authority_start : link.rindex("@")]


def redacted(url: str) -> str:
    """A URL, or a chain of them, without user, password, query and fragment."""
    # Only once unescaped passwords are gone does every "::" part two links.
    url = "::".join(map(_without_unescaped_password, _LINKS.split(url)))
    return "::".join(map(_redacted_link, url.split("::")))


def _without_unescaped_password(link: str) -> str:
    login = _unescaped_password(link)
    return link.replace(f"{login}@", "", 1) if login else link


def _redacted_link(link: str) -> str:
    if not (_NO_HOST.match(link) or _AZURE_CONTAINER.match(link)):
        link = re.sub(r"://[^/?]*@", "://", link)
    link = link.partition("#")[0] if _is_http(link) else _SECRET_FRAGMENT.sub("", link)
    return link.partition("?")[0] if has_query(link) else link


def shown(url: str) -> str:
    """The URL for a message: `redacted`, and with stars for what may be a password."""
    placeholder = "://\0"  # `redacted` would remove the stars as a login
    links = []
    for link in _LINKS.split(url):
        if not (_NO_HOST.match(link) or _unescaped_password(link)):
            link = _POSSIBLE_PASSWORD.sub(placeholder, link)
        links.append(link)
    return redacted("::".join(links)).replace(placeholder, "://***@")


def scrubbed(text: str, urls: Iterable[str] = (), secrets: Iterable[str] = ()) -> str:
    """A client's message without the secrets of any URL in it, of the `urls`, and without the `secrets`.

    A secret stays if it is very short, or also occurs in the part of the `urls` that is shown anyway.
    """
    all_secrets = set(secrets)
    shown_anyway = ""
    for url in urls:
        safe_url = shown(url)
        shown_anyway += safe_url
        as_in_a_repr = repr(url)[1:-1]
        text = text.replace(url, safe_url).replace(as_in_a_repr, safe_url)
        all_secrets |= _secrets_in(url)
    text = re.sub(r"\w+://[^\s'\"]+", _shown_once, text)
    for secret in sorted(all_secrets, key=len, reverse=True):
        if len(secret) > 3 and secret not in shown_anyway:
            text = text.replace(secret, "***")
    return text


def _shown_once(match: re.Match[str]) -> str:
    """`shown` of a URL that was found in a text, unless it has its stars already."""
    url = match[0]
    return url if "***@" in url else shown(url)


def _secrets_in(url: str) -> set[str]:
    """A URL's logins, passwords, queries and secret fragments, in each form that a client might quote."""
    logins = re.findall(r"://([^/?]+)@", url)
    logins += [match[1] for match in _POSSIBLE_PASSWORD.finditer(url)]
    secrets = set(logins)
    for login in logins:
        _, _, password = login.partition(":")
        secrets.update([password, unquote(password), *re.split("[/@]", password)])
    secrets.update(re.findall(r"\?([^:]+)", url))
    secrets.update(match[0] for match in _SECRET_FRAGMENT.finditer(url))
    return secrets


def escaped(url: str) -> str:
    """The URL as it is spelled, since a signature covers that. Only what no URL may hold is escaped."""
    url = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", url)  # a percent sign that begins no escape
    path, question_mark, query = url.partition("?")
    path = quote(path, _KEPT, errors="surrogateescape")
    return path + question_mark + quote(query, _KEPT_IN_A_QUERY, errors="surrogateescape")


def has_query(url: str) -> bool:
    """True if the URL has a query. Outside HTTP, a lone question mark is a glob."""
    return bool(re.search(r"^https?://[^?]*\?|\?[\w-]+=", url))


def selectors(url: str) -> list[tuple[str, str]]:
    """The parameters of the query that are not known to be part of a signature, sorted by name."""
    if not has_query(url):
        return []
    path, _, query = url.partition("?")
    parameters = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
    patterns = [_SIGNATURE]
    if "sig" in dict(parameters):
        patterns.append(_AZURE)
    if _FILE_NAME.search(path):
        patterns.append(_TOKEN)
    grants_access = re.compile("|".join(patterns), re.IGNORECASE)
    kept = [(name, value) for name, value in parameters if not grants_access.fullmatch(name)]
    return sorted(kept, key=lambda pair: pair[0])
