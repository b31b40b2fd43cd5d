"""Verify once that a file has the checksums of another origin: see Note [Copies]."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from videoarray._io.source import SMALL_BYTES, Source
from videoarray._model.identity import digest_of
from videoarray._runtime.log import LOG
from videoarray._runtime.progress import scan_bar
from videoarray._stores import user_cache


def has_checksums(source: Source, spans: Iterable[Sequence[int]]) -> bool:
    """True if the file has these checksums. Those that a large file passes are noted in the cache folder."""
    listed = [(int(start), int(stop), int(crc)) for start, stop, crc in spans]
    if source.size <= SMALL_BYTES or source.place.holder is not None:
        return source.passes(listed)
    notes = Path((user_cache.folder() / "proofs" / digest_of(source.place.name, source.content.origin)).url)
    if not (unverified := [span for span in listed if str(span) not in _passed(notes)]):
        return True
    total = sum(stop - start for start, stop, _ in unverified)
    LOG.info(
        "%s: reading %d bytes, to see if it is the video that a store was made from", source.place, total
    )
    with scan_bar(f"Comparing {source.place}", total, "B") as bar:
        for span in unverified:
            if not source.passes([span]):
                return False
            bar.update(span[1] - span[0])
    _passed(notes).update(map(str, unverified))
    text = "".join(f"{span}\n" for span in unverified)
    with contextlib.suppress(OSError):
        if user_cache.QUOTA.admit(len(text)):
            notes.parent.mkdir(parents=True, exist_ok=True)
            with notes.open("a", encoding="ascii") as file:
                file.write(text)
    return True


@lru_cache(maxsize=64)
def _passed(notes: Path) -> set[str]:
    with contextlib.suppress(OSError):
        return set(notes.read_text("ascii", "replace").splitlines())
    return set()
