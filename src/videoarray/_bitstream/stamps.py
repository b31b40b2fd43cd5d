"""Where a file's times come from: its own stamps, a rate that it states, or FFmpeg's guess."""

import re
from fractions import Fraction

import numpy as np

from videoarray._bitstream.framing import Read
from videoarray._model.index import Floats

# These stamp each packet or state a rate. For any other, FFmpeg's times count as made up.
TIMED_CONTAINERS = frozenset(
    "mov matroska avi flv live_flv mpegts mpeg asf ogg mxf ivf nut rm yuv4mpegpipe dv gif apng dhav wtv gxf "  # noqa: SIM905
    "swf nuv bink smk flic mlv r3d".split()
)
SER_HEADER_BYTES, SER_TICK = 178, Fraction(1, 10**7)
CINE_TIMES, CINE_TICK = 1002, Fraction(1, 2**30)  # a stamp's two lowest bits are flags
HEAD_BYTES = 4096


def are_made_up(container: str, read: Read) -> bool:
    """True if the file gives FFmpeg no times and no rate to go by."""
    name = container.split(",")[0]
    if name == "yuv4mpegpipe":
        return not re.search(rb" F0*[1-9]\d*:0*[1-9]", read(0, HEAD_BYTES).partition(b"\n")[0])
    if name == "avi":  # the stream's rate, and else the file's
        stream = (head := read(0, HEAD_BYTES)).partition(b"vids")[2]
        return bytes(4) in (stream[16:20], stream[20:24]) and head[32:36] == bytes(4)
    if name == "gif":
        delay = read(0, HEAD_BYTES).partition(b"\x21\xf9\x04")[2][1:3]
        return not int.from_bytes(delay, "little")
    if name == "apng":
        return read(0, HEAD_BYTES).partition(b"fcTL")[2][20:22] == bytes(2)
    return name not in TIMED_CONTAINERS


def own_stamps(container: str, read: Read, count: int, end: int) -> tuple[Floats, Fraction] | None:
    """The ticks of `count` frames, and the tick, where FFmpeg ignores them. The last frame ends at `end`."""
    if container == "ser":
        table, shift, tick = read(end, end + 8 * count), 0, SER_TICK
    elif container == "cine":
        table, shift, tick = _cine_times(read)[: 8 * count], 2, CINE_TICK
    else:
        return None
    if len(table) < 8 * count:
        return None
    ticks = (np.frombuffer(table, "<u8") >> shift).astype(np.int64)
    return ((ticks - ticks[0]).astype(float), tick) if ticks.all() and np.ptp(ticks) else None


def _cine_times(read: Read) -> bytes:
    """A Cine file's block of times, which lies between the camera's setup and the table of frames."""

    def number(at: int, size: int) -> int:
        return int.from_bytes(read(at, at + size), "little")

    setup, stop = number(28, 4), number(32, 4)
    at = setup + number(setup + 142, 2)
    while at + 8 <= stop and (size := number(at, 4)) >= 8:
        if number(at + 4, 2) == CINE_TIMES:
            return read(at + 8, min(stop, at + size))
        at += size
    return b""
