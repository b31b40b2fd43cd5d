"""Names for content. Stores are matched by them, so the way that they are made must not change."""

import hashlib


def digest_of(*parts: object) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()
