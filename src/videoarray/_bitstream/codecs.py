"""The syntax for each codec. Those of which only one field is read have no file of their own."""

from collections.abc import Callable

import av

from videoarray._bitstream.av1 import Av1
from videoarray._bitstream.bits import Bits
from videoarray._bitstream.h264 import H264
from videoarray._bitstream.hevc import Hevc
from videoarray._bitstream.mpeg import Mpeg2, Mpeg4
from videoarray._bitstream.syntax import SelfContained, Syntax
from videoarray._bitstream.vpx import Vp8, Vp9

IsIntra = Callable[[bytes, bytes], bool]  # takes a packet and the extradata; ValueError if they are garbled
VVC_RANDOM_ACCESS, VVC_SLICES = (7, 8, 9), range(12)


class PictureType(Syntax):
    """The syntax of a codec in `IS_INTRA`: it reads only whether a picture is coded without any other."""

    tells_keyframes = True

    def __init__(self, is_intra: IsIntra, extradata: bytes) -> None:
        self._is_intra, self._extradata = is_intra, extradata

    def starts_cleanly(self, packet: bytes) -> bool | None:
        try:
            return self._is_intra(packet, self._extradata)
        except ValueError:
            return None


def _begins_with_zeros(count: int, start: int = 0) -> IsIntra:
    return lambda packet, _: not Bits(packet[start : start + 1]).fixed(count)


def _ffv1(packet: bytes, _: bytes) -> bool:
    """The flag is the range coder's first bit, at even odds."""
    return Bits(packet[:2]).fixed(16) >= 0x7F80


def _flv1(packet: bytes, _: bytes) -> bool:
    bits = Bits(packet[:12])
    bits.fixed(30)  # the start code, the version and the time
    bits.fixed({0: 16, 1: 32}.get(bits.fixed(3), 0))  # the size
    return not bits.fixed(2)


def _h263(packet: bytes, _: bytes) -> bool:
    bits = Bits(packet[:12])
    if bits.fixed(22) != 0x20:
        raise ValueError("no start code")
    if bits.fixed(16) % 8 < 7:  # the time, flags, and a size that is not 7 for "see below"
        return not bits.fixed(1)
    bits.fixed(18 * (bits.fixed(3) == 1))
    return not bits.fixed(3)


def _wmv3(packet: bytes, extradata: bytes) -> bool:
    sequence, bits = Bits(extradata[:4]).fixed(32), Bits(packet[:1])
    reduces_range, has_b_frames, interpolates = sequence >> 7 & 1, sequence >> 4 & 7, sequence >> 1 & 1
    bits.fixed(interpolates + 2 + reduces_range)
    return not bits.fixed(1) and (not has_b_frames or bool(bits.fixed(1)))


def _vc1(packet: bytes, extradata: bytes) -> bool:
    headers, found, picture = packet[:1024].partition(b"\0\0\1\x0d")
    sequence = (headers * bool(found) + extradata).partition(b"\0\0\1\x0f")[2]
    is_interlaced = Bits.unescaped(sequence[:12]).fixed(42) & 1
    bits = Bits((picture if found else packet)[:1])
    if is_interlaced and bits.fixed(1) and bits.fixed(1):
        return bits.fixed(3) < 2  # two fields, of which the first is intra
    return bits.fixed(3) == 0b110


def _vvc(packet: bytes, extradata: bytes) -> bool:
    size = (extradata[0] >> 1 & 3) + 1 if extradata[:1] >= b"\xf8" else 0  # of each unit's length
    at = 0 if size else packet.index(b"\0\0\1")
    while True:
        start = at + (size or 3)
        if (kind := Bits(packet[start + 1 : start + 2]).fixed(5)) in VVC_SLICES:
            return kind in VVC_RANDOM_ACCESS
        at = start + int.from_bytes(packet[at:start]) if size else packet.index(b"\0\0\1", start)


IS_INTRA: dict[str, IsIntra] = {
    **dict.fromkeys(("msmpeg4v2", "msmpeg4v3", "wmv1", "theora"), _begins_with_zeros(2)),
    **dict.fromkeys(("wmv2", "vp6", "vp6f"), _begins_with_zeros(1)),
    **dict.fromkeys(("h263", "h263p"), _h263),
    "vp6a": _begins_with_zeros(1, start=3),
    "ffv1": _ffv1,
    "flv1": _flv1,
    "wmv3": _wmv3,
    "vc1": _vc1,
    "vvc": _vvc,
}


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
