"""The part of each picture that the container says to show."""

from videoarray._bitstream import matroska, mp4
from videoarray._io.source import Source
from videoarray._model.index import NO_CROP, Header

HEADER_READ_BYTES = 2**14  # a remote request goes on for this many, since the next box is near


def crop_of(source: Source, header: Header) -> tuple[int, ...]:
    """The pixels to trim from the top, bottom, left and right. A crop that does not fit is ignored."""

    def read(start: int, stop: int) -> bytes:
        return source.read(start, stop, start + HEADER_READ_BYTES)

    if header.container.startswith("mov"):
        crop = mp4.Track(read, source.size, header.stream_id).crop(header.height, header.width)
    elif header.container.startswith("matroska"):
        crop = matroska.crop(read, source.size, header.stream_position)
    else:
        return NO_CROP
    fits = min(crop) >= 0 and sum(crop[:2]) < header.height and sum(crop[2:]) < header.width
    return tuple(crop) if fits else NO_CROP
