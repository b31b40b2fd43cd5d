"""Earlier versions of the scanner: which of their indexes still hold, and which files they misread."""

from dataclasses import replace

import av
import numpy as np

from videoarray._bitstream import framing, mp4, stamps
from videoarray._bitstream.codecs import IS_INTRA, needs_proof, syntax_for
from videoarray._decoding import alpha
from videoarray._io.source import Source
from videoarray._model.index import STARTS_EDIT, Header, Index
from videoarray._model.options import Pixels
from videoarray._pixels import workarounds
from videoarray._pixels.convert import Converter
from videoarray._pixels.images import applies_palette
from videoarray._scanning import duration, edits, headers
from videoarray._scanning.describe import track_of, with_crop

# These have no interlacing, or allow it only at heights that give both fields all their chroma.
_WHOLE_FIELDS = ("h264", "vp8", "vp9", "av1", "theora", "mpeg1video")


def upgraded(source: Source, index: Index, scanner_version: int) -> Index | None:
    """An earlier version's index as a scan would make it now, or None if it takes that scan to know."""
    if scanner_version >= 4:  # version 5 differs only for TIFFs, whose earlier indexes are never used
        return index
    if scanner_version < 3:
        if _may_be_wrong(source, index, scanner_version):
            return None
        index = _as_of_version_3(source, index)
    # Up to version 3, the last frame always got the usual step.
    if duration.needs_demuxer(source, index):
        return None
    return duration.with_last_frame(source, index, track_of(source, index.header))


def _may_be_wrong(source: Source, index: Index, scanner_version: int) -> bool:
    """True if the file is of a kind that version 1 or 2 of the scanner may have indexed wrongly."""
    header = index.header
    has_new_extradata = any(kind == "new_extradata" for _, kind, _ in header.side_data)
    headers_change = len(header.preambles) > 1 or has_new_extradata
    # Version 1 missed changing colour tags. For these codecs, the index does not show whether headers change.
    if scanner_version == 1 and (headers_change or header.codec in ("av1", "mjpeg")):
        return True
    if _has_doubtful_keys(index) or _has_doubtful_times(source, index) or _has_doubtful_order(source, index):
        return True
    # What those versions took for a hole or for the end of an MP4 may be a box that they did not know.
    return header.container.startswith("mov") and bool(header.patches or header.cut_short)


def _as_of_version_3(source: Source, index: Index) -> Index:
    """Add to an older index what version 3 began to note: the crop, and an FLV or TS that is cut short."""
    header = index.header
    if header.container in ("flv", "mpegts"):
        is_cut = framing.is_cut_short(header.container, source.read, source.size)
        header = replace(header, cut_short=header.cut_short or is_cut)
    return with_crop(source, replace(index, header=header), track_of(source, header))


def was_misread(index: Index, pixels: Pixels) -> bool:
    """True if a reader of version 2 or earlier may have given wrong pixels for this stream."""
    header = index.header
    if header.is_of_images:
        return False
    if was_converted_wrongly(header, pixels) or (pixels.format == "rgba" and alpha.is_hidden_in(header)):
        return True
    if header.codec in ("png", "apng") or (index.packet_flags & STARTS_EDIT).any():
        return True
    keys_need_proof = needs_proof(header.codec, header.decoder)
    if keys_need_proof and _are_all_keyframes(index):
        return True
    return (keys_need_proof or header.codec in IS_INTRA) and not index.key_safe.all()


def was_shown_wrongly(header: Header, pixels: Pixels) -> bool:
    """True for images whose palette, white-is-zero or transparent colour 0.3.0 ignored with these options."""
    settings = header.decoder_settings
    uses_palette = settings.get("has_palette") and applies_palette(pixels)
    uses_transparency = settings.get("has_trns") and pixels.format == "rgba"
    return bool(uses_palette or uses_transparency)


def was_converted_wrongly(header: Header, pixels: Pixels) -> bool:
    """True if the first release, with either PyAV, may have given other pixels than this one does.

    A header does not tell whether pictures are interlaced, nor always whether a palette is gray, so both are
    assumed. Raises what `Converter.plan` does.
    """
    plan = Converter.plan(header, pixels, "the video")
    stored = av.VideoFormat(header.pixel_format)
    target = plan.target
    same_size = (plan.height, plan.width) == (header.height, header.width)
    if stored.name == "pal8" or stored.name.startswith(workarounds.FEW_BITS):
        return target in workarounds.GRAY_OR_DEEP
    if stored.name.startswith(workarounds.FLOAT_GRAY):
        return not (stored.name == "grayf32le" and target == "gray" and same_size)
    if stored.name.startswith("mono"):
        return not same_size
    if stored.is_bayer:
        is_only_deepened = stored.name.endswith("8") and target == workarounds.RGB48 and same_size
        return header.width % 2 == 1 or is_only_deepened
    if stored.name.startswith("ya16"):
        return plan.plane_only
    if plan.plane_only or target.startswith("gray"):
        return False
    if header.codec not in _WHOLE_FIELDS and workarounds.lacks_a_chroma_row(stored, header.height):
        return True
    height = plan.height if len(header.preambles) > 1 else header.height  # later pictures may have any size
    is_odd_rgb48 = target == workarounds.RGB48 and plan.width % 2 == 1
    return is_odd_rgb48 and workarounds.may_garble_odd_rgb48(stored, height, plan.height)


def _are_all_keyframes(index: Index) -> bool:
    """True if there are several frames, and each of them is flagged as a keyframe."""
    return len(index) > 1 and len(index.keyframes) == len(index)


def _has_doubtful_keys(index: Index) -> bool:
    """True if the keyframes need proof, or if all packets are flagged and reads would have to try each."""
    header = index.header
    if needs_proof(header.codec, header.decoder):
        return len(index.keyframes) > 1
    return header.codec in IS_INTRA and _are_all_keyframes(index)


def _has_doubtful_times(source: Source, index: Index) -> bool:
    """True if an AVI's first step may be an encoder's delay, or if made-up times are not marked as such."""
    header = index.header
    steps = np.diff(index.times)
    if header.container == "avi" and len(steps) > 1 and steps[0] > 1.5 * np.median(steps):
        return True
    return not header.times_repaired and stamps.are_made_up(header.container, source.read)


def _has_doubtful_order(source: Source, index: Index) -> bool:
    """True for an MP4 with several edits, and for HEVC that may discard pictures but was not played."""
    header = index.header
    is_mp4 = header.container.startswith("mov")
    if is_mp4 and edits.are_several(mp4.Track(source.read, source.size, header.stream_id).edits()):
        return True
    if header.codec != "hevc" or header.method in ("decoding", "packet order"):
        return False
    syntax = syntax_for(header.codec, bytes.fromhex(header.extradata))
    if not header.by_position:  # its packets cannot be looked into
        return True
    return headers.may_lose_pictures(
        source, index.packet_positions, index.packet_sizes, index.key_packets, syntax
    )
