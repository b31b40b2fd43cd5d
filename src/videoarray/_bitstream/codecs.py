"""The syntax for each codec."""

from videoarray._bitstream.av1 import Av1
from videoarray._bitstream.h264 import H264
from videoarray._bitstream.hevc import Hevc
from videoarray._bitstream.jpeg import Jpeg
from videoarray._bitstream.mpeg import Mpeg2, Mpeg4
from videoarray._bitstream.syntax import SelfContained, Syntax
from videoarray._bitstream.vpx import Vp8, Vp9

_PLAIN: dict[str, type[Syntax]] = {
    "av1": Av1,
    "mjpeg": Jpeg,
    "mpeg1video": Mpeg2,
    "mpeg2video": Mpeg2,
    "mpeg4": Mpeg4,
    "vp8": Vp8,
    "vp9": Vp9,
    **dict.fromkeys(("ffv1", "prores", "rawvideo", "jpeg2000", "dnxhd", "png"), SelfContained),
}


def syntax_for(codec: str, extradata: bytes) -> Syntax:
    if codec in ("h264", "hevc"):
        return (H264 if codec == "h264" else Hevc)(extradata)
    return _PLAIN.get(codec, Syntax)()
