"""Earlier versions of the scanner: which of their indexes still hold, and which files they misread."""

from dataclasses import replace

import numpy as np

from videoarray._bitstream import framing, mp4, stamps
from videoarray._bitstream.codecs import needs_proof, syntax_for
from videoarray._bitstream.picture_types import IS_INTRA
from videoarray._decoding import alpha
from videoarray._io.source import Source
from videoarray._model.index import STARTS_EDIT, Index
from videoarray._model.options import Pixels
from videoarray._pixels.misconverted import was_converted_wrongly
from videoarray._scanning import duration, edits, headers
from videoarray._scanning.describe import crop_of


def upgraded(source: Source, index: Index, scanner_version: int) -> Index | None:
    """An earlier version's index as a scan would make it now, or None if it takes that scan to know."""
    known = index if scanner_version >= 3 else _as_of_version_3(source, index, scanner_version)
    # Up to version 3, the last frame always got the usual step.
    return (
        None
        if not known or duration.needs_demuxer(source, known)
        else duration.with_last_frame(source, known)
    )


def _as_of_version_3(source: Source, index: Index, scanner_version: int) -> Index | None:
    header = index.header
    changes = len(header.preambles) > 1 or any(kind == "new_extradata" for _, kind, _ in header.side_data)
    # Version 1 missed changing colour tags. For these codecs, the index does not show whether headers change.
    if scanner_version == 1 and (changes or header.codec in ("av1", "mjpeg")):
        return None
    if has_doubtful_keys(index) or _has_doubtful_times(source, index) or _has_doubtful_order(source, index):
        return None
    if header.container.startswith("mov") and (header.patches or header.cut_short):  # or an unknown box
        return None
    if header.container in ("flv", "mpegts"):
        is_cut = framing.is_cut_short(header.container, source.read, source.size)
        header = replace(header, cut_short=header.cut_short or is_cut)
    return replace(index, header=replace(header, crop=crop_of(source, header)))


def was_misread(index: Index, pixels: Pixels) -> bool:
    """True if a reader of version 2 or earlier may have given wrong pixels for this stream."""
    header = index.header
    if was_converted_wrongly(header, pixels) or (pixels.format == "rgba" and alpha.is_hidden_in(header)):
        return True
    if header.codec in ("png", "apng") or (index.packet_flags & STARTS_EDIT).any():
        return True
    unproven = needs_proof(header.codec, header.decoder)
    if unproven and 1 < len(index.keyframes) == len(index):
        return True
    return (unproven or header.codec in IS_INTRA) and not index.key_safe.all()


def has_doubtful_keys(index: Index) -> bool:
    """True if the keyframes want proof, or if all packets are flagged and reads would have to try each."""
    header, count = index.header, len(index.keyframes)
    if needs_proof(header.codec, header.decoder):
        return count > 1
    return header.codec in IS_INTRA and 1 < count == len(index)


def _has_doubtful_times(source: Source, index: Index) -> bool:
    header, steps = index.header, np.diff(index.times)
    if header.container == "avi" and len(steps) > 1 and steps[0] > 1.5 * np.median(steps):
        return True
    return not header.times_repaired and stamps.are_made_up(header.container, source.read)


def _has_doubtful_order(source: Source, index: Index) -> bool:
    header = index.header
    is_mp4 = header.container.startswith("mov")
    if is_mp4 and edits.are_several(mp4.Track(source.read, source.size, header.stream_id).edits()):
        return True
    if header.codec != "hevc" or header.method in ("decoding", "packet order"):
        return False
    syntax = syntax_for(header.codec, bytes.fromhex(header.extradata))
    packets = index.packet_positions, index.packet_sizes, index.key_packets
    return not header.by_position or headers.may_lose_pictures(source, *packets, syntax)
