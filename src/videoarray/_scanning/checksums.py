"""Which of a file's bytes stand for it: see Note [Copies]. The choice must never change."""

from dataclasses import replace

from videoarray._bitstream import mp4
from videoarray._decoding.tiff import is_tiff
from videoarray._io.checksums import WholeFile, span_of
from videoarray._io.source import SAMPLE_BYTES, SMALL_BYTES, Source
from videoarray._model.identity import Checksums
from videoarray._model.index import Index


def watched(source: Source) -> tuple[Source, WholeFile]:
    """The source for a scan, and what takes checksums of the bytes that the scan reads."""
    if source.size <= SMALL_BYTES:  # a scan makes dozens of small reads
        source = replace(source, held=source.read(0, source.size))
    whole = WholeFile(source.read, source.size)
    return source if is_tiff(source) or _header_of(source) else replace(source, tap=whole.see), whole


def checksums_of(source: Source, index: Index, whole: WholeFile | None = None) -> Checksums:
    """Of the whole file, or of a large TIFF's or MP4's ends and first packet, and the MP4's header."""
    (start, size), end = index.header.primer, source.size
    parts = [(0, SAMPLE_BYTES), (start, start + size), (end - SAMPLE_BYTES, end)]
    if index.header.by_position and (header := _header_of(source)):
        parts.insert(2, (header.body, header.stop))
    elif not (index.header.is_of_images and end > SMALL_BYTES):
        return (whole or WholeFile(source.read, source.size)).finish()
    return Checksums(tuple(span_of(source.read, *part) for part in parts), False)


def _header_of(source: Source) -> mp4.Box | None:
    """The box that lists every packet, if the file is large and has one."""
    moov = mp4.find_moov(source.read, source.size) if source.size > SMALL_BYTES else None
    is_fragmented = moov and any(
        box.kind == b"mvex" for box in mp4.boxes(source.read, moov.body, min(moov.stop, source.size))
    )
    return None if is_fragmented else moov
