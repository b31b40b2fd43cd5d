"""Verify that a file is a copy of the one that a store was made from: see Note [Copies]."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from videoarray._io.source import SMALL_BYTES, Source
from videoarray._model.identity import Span, digest_of
from videoarray._runtime.log import LOG
from videoarray._runtime.progress import scan_bar
from videoarray._stores import user_cache


def has_checksums(source: Source, spans: Iterable[Sequence[int]]) -> bool:
    """True if the file's bytes have these checksums. Each span is a start, a stop and a CRC-32C.

    The spans that a large file passes are noted in the cache folder, so that each is read only once.
    """
    checksums = [(int(start), int(stop), int(crc)) for start, stop, crc in spans]
    if source.size <= SMALL_BYTES or source.place.holder is not None:
        return source.passes(checksums)
    notes_place = user_cache.folder() / "proofs" / digest_of(source.place.name, source.content.origin)
    notes_path = Path(notes_place.url)
    unverified = [span for span in checksums if str(span) not in _passed_spans(notes_path)]
    if not unverified:
        return True
    if not _passes_with_progress(source, unverified):
        return False
    _note_as_passed(notes_path, unverified)
    return True


def _passes_with_progress(source: Source, spans: Sequence[Span]) -> bool:
    """Read the spans and check them, with a progress bar if that is slow."""
    total_bytes = sum(stop - start for start, stop, _ in spans)
    LOG.info(
        "%s: reading %d bytes, to see if it is the video that a store was made from",
        source.place,
        total_bytes,
    )
    with scan_bar(f"Comparing {source.place}", total_bytes, "B") as bar:
        for start, stop, crc in spans:
            if not source.passes([(start, stop, crc)]):
                return False
            bar.update(stop - start)
    return True


def _note_as_passed(notes_path: Path, spans: Sequence[Span]) -> None:
    """Add spans to the notes in memory, and if possible to those on disk."""
    _passed_spans(notes_path).update(map(str, spans))
    text = "".join(f"{span}\n" for span in spans)
    with contextlib.suppress(OSError):
        if user_cache.QUOTA.admit(len(text)):
            notes_path.parent.mkdir(parents=True, exist_ok=True)
            with notes_path.open("a", encoding="ascii") as file:
                file.write(text)


@lru_cache(maxsize=64)
def _passed_spans(notes_path: Path) -> set[str]:
    """The spans that a file is noted to have passed, as text. The set is cached, and callers add to it."""
    with contextlib.suppress(OSError):
        return set(notes_path.read_text("ascii", "replace").splitlines())
    return set()
