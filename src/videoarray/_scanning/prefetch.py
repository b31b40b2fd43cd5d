"""Fetch what opening a remote MP4 will read, in two round trips: the header, and then the first packets."""

from itertools import islice

from videoarray._bitstream import mp4
from videoarray._io.source import Source
from videoarray._runtime.limits import limit

MOST_BYTES = 2**25
SLACK_BYTES = 2**16  # FFmpeg reads in blocks of this size


def fetch_mp4_start(source: Source) -> None:
    if source.place.local or source.place.holder is not None or source.read(4, 8) not in mp4.TOP_LEVEL:
        return
    for box in islice(mp4.boxes(source.read, 0, source.size), 8):
        if box.kind == b"moov":
            break
        if box.kind == b"mdat" and source.size - box.stop <= MOST_BYTES:
            source.read(box.stop, source.size)  # the header is there, and its size would take a request
    if not (moov := mp4.find_moov(source.read, source.size)) or moov.stop - moov.body > mp4.MOST_MOOV_BYTES:
        return
    header = source.read(moov.body, moov.stop, moov.stop + 64)
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(mp4.first_reads(header, limit("max-frames"))):
        start, stop = max(0, start - 64), min(source.size, stop + SLACK_BYTES, start + MOST_BYTES)
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    list(source.read_each(merged[:16]))
