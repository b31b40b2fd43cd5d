"""Patch a finished file's header with what FFmpeg can write there but PyAV cannot ask it to.

PyAV refuses HEVC in AVI, and in Matroska the codecs that are stored as in an AVI, such as HuffYUV. Their
packets are muxed as `STAND_IN`, whose name is then replaced. Nor can PyAV give Matroska the shape of pixels.
A Matroska track gets a long title, which makes room for both.
"""

import io
from collections.abc import Iterator
from typing import Any

import av

from videoarray._bitstream.framing import ebml_element
from videoarray._bitstream.matroska import SEGMENT, TRACK, TRACKS, VIDEO
from videoarray._writing.encoder import configure
from videoarray._writing.settings import EncoderSettings, codecs_of

STAND_IN = "mjpeg"  # it has no extradata, and muxers leave its packets as they are
# The ids of Matroska elements.
NAME, CODEC_ID, CODEC_PRIVATE, VOID = 0x536E, 0x86, 0x63A2, 0xEC
DISPLAY_WIDTH, DISPLAY_HEIGHT, DISPLAY_UNIT = 0x54B0, 0x54BA, 0x54B2
AS_A_RATIO = 3  # a display unit; WebM has only pixels
SPARE_BYTES = 128
HEADER_BYTES = 2**16


def needs_stand_in(settings: EncoderSettings) -> bool:
    """True if PyAV refuses the codec in this container, so that its packets must be muxed as `STAND_IN`."""
    return settings.codec not in codecs_of(settings.container)


def bytes_to_reserve(settings: EncoderSettings) -> int:
    """The bytes that a Matroska track must keep free for `patch`; 0 if there is nothing to add."""
    if settings.container not in ("matroska", "webm"):
        return 0
    if needs_stand_in(settings):
        return SPARE_BYTES + len(_bitmap_header(settings))
    return 0 if settings.appearance.aspect_ratio == 1 else SPARE_BYTES


def patch(path: str, settings: EncoderSettings) -> None:
    """Put the true codec and the shape of pixels in the header of a finished file. No byte after it moves."""
    if not (bytes_to_reserve(settings) or needs_stand_in(settings)):
        return
    with open(path, "rb+") as file:
        head = file.read(HEADER_BYTES)
        if settings.container == "avi":
            file.seek(0)
            file.write(head.replace(b"MJPG", b"HEVC", 2))  # in the stream's header, and in its format
        else:
            offset, track = _first_track(head)
            patched = _patched_track(track, settings)
            file.seek(offset)
            file.write(patched)


def _first_track(head: bytes) -> tuple[int, bytes]:
    """Find the first track's entry in the start of a Matroska file.

    Gives its body's offset, and that body.
    """
    offset = 0
    parent = head
    for wanted_id in (SEGMENT, TRACKS, TRACK):
        matches = ((start, body) for element_id, start, body in _elements(parent) if element_id == wanted_id)
        start_in_parent, parent = next(matches)
        offset += start_in_parent
    return offset, parent


def _patched_track(track: bytes, settings: EncoderSettings) -> bytes:
    """Rewrite a Matroska track's entry at the same length. Its title gives way to the new fields."""
    fields = {element_id: body for element_id, _, body in _elements(track) if element_id not in (NAME, VOID)}
    if needs_stand_in(settings):
        fields[CODEC_ID] = b"V_MS/VFW/FOURCC"
        fields[CODEC_PRIVATE] = _bitmap_header(settings)
    if settings.appearance.aspect_ratio != 1:
        video_fields = {element_id: body for element_id, _, body in _elements(fields[VIDEO])}
        video_fields.pop(DISPLAY_UNIT, None)
        for element_id, value in _display_size(settings).items():
            video_fields[element_id] = value.to_bytes(8)
        fields[VIDEO] = _serialised(video_fields)
    used_bytes = len(_serialised(fields | {VOID: b""}))
    return _serialised(fields | {VOID: bytes(len(track) - used_bytes)})


def _display_size(settings: EncoderSettings) -> dict[int, int]:
    """The values, by element id, that tell a player the shape in which to show the frames."""
    height, width = settings.size
    pixel_ratio = settings.appearance.aspect_ratio
    if settings.container == "webm":
        return {
            DISPLAY_WIDTH: round(width * max(float(pixel_ratio), 1)),
            DISPLAY_HEIGHT: round(height / min(float(pixel_ratio), 1)),
        }
    frame_ratio = width * pixel_ratio / height
    return {
        DISPLAY_WIDTH: frame_ratio.numerator,
        DISPLAY_HEIGHT: frame_ratio.denominator,
        DISPLAY_UNIT: AS_A_RATIO,
    }


def _bitmap_header(settings: EncoderSettings) -> bytes:
    """The description of the codec that an AVI would have: the body of its ``strf`` chunk."""
    file = io.BytesIO()
    with av.open(file, "w", "avi") as avi:
        stream: Any = avi.add_stream(settings.codec, settings.rate)
        configure(stream.codec_context, settings)
        avi.start_encoding()
    _, _, after_name = file.getvalue().partition(b"strf")
    body_bytes = int.from_bytes(after_name[:4], "little")
    return after_name[4 : 4 + body_bytes]


def _elements(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the id of each Matroska element in `data`, where its body starts, and that body."""
    offset = 0
    while offset < len(data):
        element_id, header_bytes, body_bytes = ebml_element(data[offset : offset + 16])
        if body_bytes is None:  # an element of unknown size takes all the rest
            body_bytes = len(data)
        body_start = offset + header_bytes
        offset = body_start + body_bytes
        yield element_id, body_start, data[body_start:offset]


def _serialised(bodies_by_id: dict[int, bytes]) -> bytes:
    """Write Matroska elements one after another. Each size takes three bytes, whatever its value."""
    elements = []
    for element_id, body in bodies_by_id.items():
        id_field = element_id.to_bytes((element_id.bit_length() + 7) // 8)
        size_field = (2**21 + len(body)).to_bytes(3)  # the high bit marks the field's length
        elements.append(id_field + size_field + body)
    return b"".join(elements)
