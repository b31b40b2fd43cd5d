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
SER_TICK = Fraction(1, 10**7)
CINE_TIMES = 1002  # the type of the block that holds them
CINE_TICK = Fraction(1, 2**30)  # once a stamp's two lowest bits, which are flags, are dropped
HEAD_BYTES = 4096


def are_made_up(container: str, read: Read) -> bool:
    """True if the file gives FFmpeg no times and no rate to go by."""
    name, _, _ = container.partition(",")
    if name == "yuv4mpegpipe":
        first_line, _, _ = read(0, HEAD_BYTES).partition(b"\n")
        states_rate = re.search(rb" F0*[1-9]\d*:0*[1-9]", first_line)  # such as F30000:1001
        return not states_rate
    if name == "avi":
        head = read(0, HEAD_BYTES)
        _, _, stream_header = head.partition(b"vids")
        zero = bytes(4)
        stream_lacks_rate = zero in (stream_header[16:20], stream_header[20:24])  # its two parts
        file_lacks_rate = head[32:36] == zero  # the microseconds a frame
        return stream_lacks_rate and file_lacks_rate
    if name == "gif":
        _, _, graphic_control = read(0, HEAD_BYTES).partition(b"\x21\xf9\x04")
        first_delay = int.from_bytes(graphic_control[1:3], "little")
        return first_delay == 0
    if name == "apng":
        _, _, frame_control = read(0, HEAD_BYTES).partition(b"fcTL")
        first_delay_numerator = frame_control[20:22]
        return first_delay_numerator == bytes(2)
    return name not in TIMED_CONTAINERS


def stored_timestamps(container: str, read: Read, count: int, end: int) -> tuple[Floats, Fraction] | None:
    """Read the table of timestamps that a SER or Cine file has and FFmpeg ignores.

    Returns the ticks of `count` frames since the first, and the seconds in a tick. None for other files, or
    if the table is short, has a zero, or never changes. `end` is where the last frame ends in the file.
    """
    if container == "ser":
        table = read(end, end + 8 * count)
        flag_bits = 0
        tick = SER_TICK
    elif container == "cine":
        table = _cine_times(read)[: 8 * count]
        flag_bits = 2
        tick = CINE_TICK
    else:
        return None
    if len(table) < 8 * count:
        return None
    ticks = (np.frombuffer(table, "<u8") >> flag_bits).astype(np.int64)
    if not ticks.all() or np.ptp(ticks) == 0:
        return None
    return (ticks - ticks[0]).astype(float), tick


def _cine_times(read: Read) -> bytes:
    """A Cine file's block of times, which lies between the camera's setup and the table of frames."""

    def number_at(position: int, size: int) -> int:
        return int.from_bytes(read(position, position + size), "little")

    setup_start = number_at(28, 4)
    frame_table_start = number_at(32, 4)
    setup_bytes = number_at(setup_start + 142, 2)
    block_start = setup_start + setup_bytes
    while block_start + 8 <= frame_table_start:  # a block's header has its size and its type
        block_bytes = number_at(block_start, 4)
        if block_bytes < 8:
            break
        if number_at(block_start + 4, 2) == CINE_TIMES:
            return read(block_start + 8, min(frame_table_start, block_start + block_bytes))
        block_start += block_bytes
    return b""
