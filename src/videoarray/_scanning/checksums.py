"""Which of a file's bytes stand for it: see Note [Copies]. The choice must never change."""

from dataclasses import replace

from videoarray._bitstream import mp4
from videoarray._decoding.tiff import is_tiff
from videoarray._io.checksums import WholeFile, span_of
from videoarray._io.source import SAMPLE_BYTES, SMALL_BYTES, Source
from videoarray._model.identity import Checksums
from videoarray._model.index import Index


def checksummed_while_read(source: Source) -> tuple[Source, WholeFile]:
    """A source for a scan to read, and an object that takes the whole file's checksums from those reads.

    It is not shown the reads of a small file, which is held in memory, nor those of a TIFF or of a large MP4,
    whose scans read only small parts.
    """
    if source.size <= SMALL_BYTES:  # a scan makes dozens of small reads
        held_source = replace(source, held=source.read(0, source.size))
        return held_source, WholeFile(held_source.read, source.size)
    whole_file = WholeFile(source.read, source.size)
    if is_tiff(source) or _large_mp4_header(source):
        return source, whole_file
    return replace(source, tap=whole_file.see), whole_file


def checksums_of(source: Source, index: Index, whole_file: WholeFile | None = None) -> Checksums:
    """The checksums that identify a file. `whole_file` is that from `watched`, and saves reading it again.

    For a large TIFF or MP4 they cover both ends, the first keyframe and the MP4's header. For any other file
    they cover all of it.
    """
    key_start, key_size = index.header.primer
    beginning = (0, SAMPLE_BYTES)
    first_keyframe = (key_start, key_start + key_size)
    end = (source.size - SAMPLE_BYTES, source.size)
    moov = _large_mp4_header(source) if index.header.by_position else None
    if moov:
        ranges = [beginning, first_keyframe, (moov.body, moov.stop), end]
    elif index.header.is_of_images and source.size > SMALL_BYTES:
        ranges = [beginning, first_keyframe, end]
    else:
        return (whole_file or WholeFile(source.read, source.size)).finish()
    return Checksums(tuple(span_of(source.read, start, stop) for start, stop in ranges), is_whole=False)


def _large_mp4_header(source: Source) -> mp4.Box | None:
    """The moov box, if the file is a large MP4 without fragments, so that this box lists every packet."""
    if source.size <= SMALL_BYTES:
        return None
    moov = mp4.find_moov(source.read, source.size)
    if moov is None:
        return None
    children = mp4.boxes(source.read, moov.body, min(moov.stop, source.size))
    is_fragmented = any(box.kind == b"mvex" for box in children)
    return None if is_fragmented else moov
