"""Which frames the first release converted wrongly, so that a cache of them must be filled again."""

import av

from videoarray._model.index import Header
from videoarray._model.options import Pixels
from videoarray._pixels import workarounds
from videoarray._pixels.convert import Converter

# These have no interlacing, or allow it only at heights that give both fields all their chroma.
_WHOLE_FIELDS = ("h264", "vp8", "vp9", "av1", "theora", "mpeg1video")


def was_converted_wrongly(header: Header, pixels: Pixels) -> bool:
    """True if the first release, with either PyAV, may have given other pixels than this one does.

    A header does not tell whether pictures are interlaced, nor always whether a palette is gray, so both are
    assumed. Raises what `Converter.plan` does.
    """
    plan = Converter.plan(header, pixels, "the video")
    stored, target = av.VideoFormat(header.pixel_format), plan.target
    same_size = (plan.height, plan.width) == (header.height, header.width)
    if stored.name == "pal8" or stored.name.startswith(workarounds.FEW_BITS):
        return target in workarounds.GRAY_OR_DEEP
    if stored.name.startswith(workarounds.FLOAT_GRAY):
        return not (stored.name == "grayf32le" and target == "gray" and same_size)
    if stored.name.startswith("mono"):
        return not same_size
    if stored.is_bayer:
        return header.width % 2 == 1 or (
            stored.name.endswith("8") and target == workarounds.RGB48 and same_size
        )
    if stored.name.startswith("ya16"):
        return plan.plane_only
    if plan.plane_only or target.startswith("gray"):
        return False
    if header.codec not in _WHOLE_FIELDS and workarounds.lacks_a_chroma_row(stored, header.height):
        return True
    height = plan.height if len(header.preambles) > 1 else header.height  # later pictures may have any size
    is_odd_rgb48 = target == workarounds.RGB48 and plan.width % 2 == 1
    return is_odd_rgb48 and workarounds.may_garble_odd_rgb48(stored, height, plan.height)
