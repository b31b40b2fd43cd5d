"""The syntax for each codec. Those of which only one field is read have no file of their own."""

from collections.abc import Callable

import av

from videoarray._bitstream.av1 import Av1
from videoarray._bitstream.bits import Bits
from videoarray._bitstream.h264 import H264
from videoarray._bitstream.hevc import Hevc
from videoarray._bitstream.mpeg import Mpeg2, Mpeg4
from videoarray._bitstream.nal import START_CODE
from videoarray._bitstream.syntax import SelfContained, Syntax
from videoarray._bitstream.vpx import Vp8, Vp9

IsIntra = Callable[[bytes, bytes], bool]  # takes a packet and the extradata; ValueError if they are garbled
VC1_FRAME_CODE = START_CODE + b"\x0d"
VC1_SEQUENCE_CODE = START_CODE + b"\x0f"
# Types of VVC's NAL units.
VVC_SLICES = range(12)
VVC_RANDOM_ACCESS = (7, 8, 9)


class PictureType(Syntax):
    """The syntax of a codec in `IS_INTRA`: it reads only whether a picture is coded without any other."""

    tells_keyframes = True

    def __init__(self, is_intra: IsIntra, extradata: bytes) -> None:
        self._is_intra = is_intra
        self._extradata = extradata

    def starts_cleanly(self, packet: bytes) -> bool | None:
        try:
            return self._is_intra(packet, self._extradata)
        except ValueError:
            return None


def _begins_with_zeros(bit_count: int, start: int = 0) -> IsIntra:
    """The test for a codec whose intra pictures have so many zero bits at the top of byte `start`."""

    def is_intra(packet: bytes, extradata: bytes) -> bool:
        return Bits(packet[start : start + 1]).fixed(bit_count) == 0

    return is_intra


def _is_intra_ffv1(packet: bytes, extradata: bytes) -> bool:
    """The keyframe flag is the range coder's first bit, at even odds."""
    return Bits(packet[:2]).fixed(16) >= 0x7F80


def _is_intra_flv1(packet: bytes, extradata: bytes) -> bool:
    bits = Bits(packet[:12])
    bits.skip(30)  # the start code, the version and the time
    size_code = bits.fixed(3)
    if size_code == 0:  # the width and the height follow, in 8 bits each
        bits.skip(16)
    elif size_code == 1:  # or in 16
        bits.skip(32)
    picture_type = bits.fixed(2)
    return picture_type == 0


def _is_intra_h263(packet: bytes, extradata: bytes) -> bool:
    bits = Bits(packet[:12])
    if bits.fixed(22) != 0x20:
        raise ValueError("no start code")
    bits.skip(13)  # the time, and flags
    has_extended_header = bits.fixed(3) == 7  # in place of a standard size
    if not has_extended_header:
        return bits.fixed(1) == 0
    has_optional_part = bits.fixed(3) == 1
    if has_optional_part:
        bits.skip(18)
    picture_type = bits.fixed(3)
    return picture_type == 0


def _is_intra_wmv3(packet: bytes, extradata: bytes) -> bool:
    """The picture's type is 1 for P. Otherwise it is 0 for I, or with B-frames 01 for I and 00 for B."""
    sequence_header = Bits(extradata[:4]).fixed(32)
    has_range_flag = (sequence_header >> 7) & 1
    most_b_frames = (sequence_header >> 4) & 7
    has_interpolation_flag = (sequence_header >> 1) & 1
    bits = Bits(packet[:1])
    bits.skip(has_interpolation_flag + 2 + has_range_flag)  # those flags, around the frame's count
    if bits.fixed(1):
        return False
    return most_b_frames == 0 or bits.fixed(1) == 1


def _is_intra_vc1(packet: bytes, extradata: bytes) -> bool:
    headers, frame_code, picture = packet[:1024].partition(VC1_FRAME_CODE)
    if not frame_code:  # the packet is a bare picture
        headers = b""
        picture = packet
    _, _, sequence_header = (headers + extradata).partition(VC1_SEQUENCE_CODE)
    may_be_interlaced = Bits.unescaped(sequence_header[:12]).fixed(42) & 1
    bits = Bits(picture[:1])
    # In such a stream a picture begins with 0 if it is progressive, 10 if interlaced, and 11 if two fields.
    is_two_fields = may_be_interlaced and bits.fixed(1) and bits.fixed(1)
    if is_two_fields:
        return bits.fixed(3) < 2  # the first field is intra
    return bits.fixed(3) == 0b110


def _is_intra_vvc(packet: bytes, extradata: bytes) -> bool:
    """Go through the packet's NAL units up to the first slice, and test its type."""
    length_bytes = 0  # before each unit; 0 if start codes part the units
    if extradata[:1] >= b"\xf8":  # it is a vvcC record
        length_bytes = ((extradata[0] >> 1) & 3) + 1
    position = 0 if length_bytes else packet.index(START_CODE)
    while True:
        unit_start = position + (length_bytes or len(START_CODE))
        unit_type = Bits(packet[unit_start + 1 : unit_start + 2]).fixed(5)
        if unit_type in VVC_SLICES:
            return unit_type in VVC_RANDOM_ACCESS
        if length_bytes:
            position = unit_start + int.from_bytes(packet[position:unit_start])
        else:
            position = packet.index(START_CODE, unit_start)


IS_INTRA: dict[str, IsIntra] = {
    **dict.fromkeys(("msmpeg4v2", "msmpeg4v3", "wmv1", "theora"), _begins_with_zeros(2)),
    **dict.fromkeys(("wmv2", "vp6", "vp6f"), _begins_with_zeros(1)),
    **dict.fromkeys(("h263", "h263p"), _is_intra_h263),
    "vp6a": _begins_with_zeros(1, start=3),
    "ffv1": _is_intra_ffv1,
    "flv1": _is_intra_flv1,
    "wmv3": _is_intra_wmv3,
    "vc1": _is_intra_vc1,
    "vvc": _is_intra_vvc,
}


class Jpeg(Syntax):
    """The syntax of Motion JPEG, where FFmpeg's encoder marks a limited range with a comment."""

    def colour_headers(self, packet: bytes) -> bytes:
        return b"CS=ITU601" if b"CS=ITU601" in packet[:256] else b""


_WITHOUT_EXTRADATA: dict[str, type[Syntax]] = {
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
    """A new reader of this codec's packet headers. For an unknown codec, it is one that reads nothing."""
    if codec == "h264":
        return H264(extradata)
    if codec == "hevc":
        return Hevc(extradata)
    if codec in IS_INTRA:
        syntax = PictureType(IS_INTRA[codec], extradata)
        syntax.needs_primer = codec != "ffv1"
        return syntax
    syntax_class = _WITHOUT_EXTRADATA.get(codec, Syntax)
    return syntax_class()


def needs_proof(codec: str, decoder: str) -> bool:
    """True if only decoding can show that a keyframe of this codec is safe: see Note [Safe keyframes]."""
    if codec == "png" or syntax_for(codec, b"").tells_keyframes:  # a PNG that is flagged as a keyframe is one
        return False
    return codec in _NOT_REALLY_INTRA or not av.Codec(decoder).intra_only
