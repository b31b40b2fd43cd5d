"""The syntax for each codec."""

import av

from videoarray._bitstream.av1 import Av1
from videoarray._bitstream.h264 import H264
from videoarray._bitstream.hevc import Hevc
from videoarray._bitstream.mpeg import Mpeg2, Mpeg4
from videoarray._bitstream.picture_types import IS_INTRA, PictureType
from videoarray._bitstream.syntax import SelfContained, Syntax
from videoarray._bitstream.vpx import Vp8, Vp9


class Jpeg(Syntax):
    """The syntax of Motion JPEG, where FFmpeg's encoder marks a limited range with a comment."""

    def colour_headers(self, packet: bytes) -> bytes:
        return b"CS=ITU601" if b"CS=ITU601" in packet[:256] else b""


_PLAIN: dict[str, type[Syntax]] = {
    "av1": Av1,
    "mjpeg": Jpeg,
    "mpeg1video": Mpeg2,
    "mpeg2video": Mpeg2,
    "mpeg4": Mpeg4,
    "vp8": Vp8,
    "vp9": Vp9,
    **dict.fromkeys(("prores", "rawvideo", "jpeg2000", "dnxhd", "png"), SelfContained),
}
_NOT_REALLY_INTRA = ("fraps", "mss2")  # FFmpeg lists them as intra-only, but they have delta frames


def syntax_for(codec: str, extradata: bytes) -> Syntax:
    if codec in ("h264", "hevc"):
        return (H264 if codec == "h264" else Hevc)(extradata)
    if codec not in IS_INTRA:
        return _PLAIN.get(codec, Syntax)()
    syntax = PictureType(IS_INTRA[codec], extradata)
    syntax.needs_primer = codec != "ffv1"
    return syntax


def needs_proof(codec: str, decoder: str) -> bool:
    """True if only decoding can show that a keyframe of this codec is safe: see Note [Safe keyframes]."""
    if codec == "png" or syntax_for(codec, b"").tells_keyframes:  # a PNG that is flagged as a keyframe is one
        return False
    return codec in _NOT_REALLY_INTRA or not av.Codec(decoder).intra_only
