"""What FFmpeg can put in a file's header but PyAV cannot ask it to, and is put there afterwards.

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
from videoarray._writing.settings import Settings, codecs_of

STAND_IN = "mjpeg"  # it has no extradata, and muxers leave its packets as they are
NAME, CODEC_ID, CODEC_PRIVATE, VOID = 0x536E, 0x86, 0x63A2, 0xEC
DISPLAY_WIDTH, DISPLAY_HEIGHT, DISPLAY_UNIT = 0x54B0, 0x54BA, 0x54B2
AS_A_RATIO = 3  # a display unit; WebM has only pixels
SPARE_BYTES, HEADER_BYTES = 128, 2**16


def needs_stand_in(settings: Settings) -> bool:
    return settings.codec not in codecs_of(settings.container)


def room(settings: Settings) -> int:
    """The bytes that a Matroska track must keep free for `complete`; 0 if there is nothing to add."""
    if settings.container not in ("matroska", "webm"):
        return 0
    if needs_stand_in(settings):
        return SPARE_BYTES + len(_bitmap_header(settings))
    return SPARE_BYTES * (settings.appearance.aspect_ratio != 1)


def complete(path: str, settings: Settings) -> None:
    """Put the rest in the header of a finished file. No byte after it moves."""
    if not (room(settings) or needs_stand_in(settings)):
        return
    with open(path, "rb+") as file:
        head = file.read(HEADER_BYTES)
        if settings.container == "avi":
            start, data = 0, head.replace(b"MJPG", b"HEVC", 2)  # in the stream's header, and in its format
        else:
            start, data = 0, head
            for wanted in (SEGMENT, TRACKS, TRACK):
                at, data = next((at, body) for kind, at, body in _elements(data) if kind == wanted)
                start += at
            data = _track(data, settings)
        file.seek(start)
        file.write(data)


def _track(body: bytes, settings: Settings) -> bytes:
    fields = {kind: data for kind, _, data in _elements(body) if kind not in (NAME, VOID)}
    if needs_stand_in(settings):
        fields |= {CODEC_ID: b"V_MS/VFW/FOURCC", CODEC_PRIVATE: _bitmap_header(settings)}
    if (ratio := settings.appearance.aspect_ratio) != 1:
        height, width = settings.size
        shown = width * ratio / height
        sizes = {DISPLAY_WIDTH: shown.numerator, DISPLAY_HEIGHT: shown.denominator, DISPLAY_UNIT: AS_A_RATIO}
        if settings.container == "webm":
            sizes = {
                DISPLAY_WIDTH: round(width * max(float(ratio), 1)),
                DISPLAY_HEIGHT: round(height / min(float(ratio), 1)),
            }
        video = {kind: data for kind, _, data in _elements(fields[VIDEO]) if kind != DISPLAY_UNIT}
        fields[VIDEO] = _joined(video | {kind: size.to_bytes(8) for kind, size in sizes.items()})
    used = len(_joined(fields | {VOID: b""}))
    return _joined(fields | {VOID: bytes(len(body) - used)})


def _bitmap_header(settings: Settings) -> bytes:
    """The description of the codec that an AVI would have."""
    with av.open(file := io.BytesIO(), "w", "avi") as avi:
        stream: Any = avi.add_stream(settings.codec, settings.rate)
        configure(stream.codec_context, settings)
        avi.start_encoding()
    chunk = file.getvalue().partition(b"strf")[2]
    return chunk[4 : 4 + int.from_bytes(chunk[:4], "little")]


def _elements(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The id of each Matroska element, where its body starts, and that body."""
    at = 0
    while at < len(data):
        kind, header, size = ebml_element(data[at : at + 16])
        yield kind, at + header, data[at + header :][:size]
        at += header + (len(data) if size is None else size)


def _joined(fields: dict[int, bytes]) -> bytes:
    return b"".join(
        kind.to_bytes((kind.bit_length() + 7) // 8) + (2**21 + len(body)).to_bytes(3) + body
        for kind, body in fields.items()
    )
