"""What a container and the first decoded picture say about a stream."""

from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import av

from videoarray._bitstream import matroska, mp4, stamps
from videoarray._bitstream.framing import Read
from videoarray._io.source import Source
from videoarray._model.index import Header, Index
from videoarray._scanning.playback import Playback
from videoarray._scanning.timing import StreamClock

LONGEST_TAG = 4096
HIGHEST_RATE = 10**7
HEADER_READ_BYTES = 2**14  # a remote request goes on for this many, since the next box is near


def clock_of(stream: Any, read: Read, reorders: bool) -> StreamClock:
    """How to read the timestamps of PyAV's `stream`. `reorders` says that it may have B-frames."""
    container = stream.container.format
    stated_rates = [stream.average_rate, stream.guessed_rate]
    kind = "slots" if container.name == "avi" else "pts"
    if container.flags & av.format.Flags.no_timestamps.value:
        kind = "none"
        stated_rates.insert(0, stream.codec_context.framerate)
    rate = next((rate for rate in map(_fraction, stated_rates) if 0 < rate < HIGHEST_RATE), 0)
    tick = abs(_fraction(stream.time_base)) or Fraction(1)
    return StreamClock(tick, float(rate), kind, stamps.are_made_up(container.name, read), reorders)


def header_of(stream: Any, first_pictures: Playback) -> "partial[Header]":
    """A header with all fields filled in but those that depend on the packets."""
    container = stream.container
    context = stream.codec_context
    picture = first_pictures.first_picture
    assert picture is not None
    aspect = _fraction(stream.sample_aspect_ratio) or _fraction(context.sample_aspect_ratio) or 1
    tags = {**stream.metadata, **container.metadata}
    return partial(
        Header,
        container=container.format.name,
        stream_id=stream.id,
        stream_position=stream.index,
        codec=context.codec.canonical_name,
        decoder=context.name,
        decoder_settings=first_pictures.decoder_settings(container.format.name),
        extradata=first_pictures.extradata.hex(),
        pixel_format=picture.format.name,
        height=picture.height,
        width=picture.width,
        display_matrix=first_pictures.display_matrix(),
        sample_aspect_ratio=[aspect.numerator, aspect.denominator],
        tags={_clean_tag(key): _clean_tag(value) for key, value in tags.items()},
        audio=audio_of(container),
    )


def audio_streams_of(container: Any) -> list[Any]:
    """The audio streams that can be decoded, beginning with the one that a player would take."""
    best = container.streams.best("audio") if container.streams.audio else None
    streams = sorted(container.streams.audio, key=lambda stream: best is None or stream.index != best.index)
    return [stream for stream in streams if _can_decode_audio(stream.codec_context)]


def _can_decode_audio(context: Any) -> bool:
    return bool(context and context.sample_rate and context.channels)


def audio_stream_of(container: Any) -> Any:
    """The main audio stream, or None."""
    return next(iter(audio_streams_of(container)), None)


def audio_of(container: Any) -> list[Any]:
    """The fields of `Audio` for the main audio stream, or an empty list if there is no such stream."""
    stream = audio_stream_of(container)
    if stream is None:
        return []
    context = stream.codec_context
    return [context.sample_rate, context.channels, context.codec.canonical_name]


def track_of(source: Source, header: Header) -> mp4.Track:
    """The stream's track in an MP4's header. It is empty for any other container."""
    size = source.size if header.container.startswith("mov") else 0
    return mp4.Track(partial(_read_header, source), size, header.stream_id)


def with_crop(source: Source, index: Index, track: mp4.Track) -> Index:
    """The index with the pixels that the container says to trim. A crop that does not fit is ignored."""
    header = index.header
    if header.container.startswith("mov"):
        crop = track.crop(header.height, header.width)
    elif header.container.startswith("matroska"):
        crop = matroska.crop(partial(_read_header, source), source.size, header.stream_position)
    else:
        return index
    top, bottom, left, right = crop
    fits = min(crop) >= 0 and top + bottom < header.height and left + right < header.width
    if not fits or not any(crop):
        return index
    return replace(index, header=replace(header, crop=tuple(crop)))


def _read_header(source: Source, start: int, stop: int) -> bytes:
    return source.read(start, stop, start + HEADER_READ_BYTES)


def _fraction(value: Any) -> Fraction:
    """A rate or a ratio as a Fraction, 0 if unknown. PyAV 18 may give None, and PyAV 19 has its own type."""
    if value is None or not value.denominator:
        return Fraction(0)
    return Fraction(value.numerator, value.denominator)


def _clean_tag(tag: str) -> str:
    """Shorten a tag, and replace its bytes that are not UTF-8, which PyAV 19 hands over as surrogates."""
    return tag[:LONGEST_TAG].encode(errors="surrogateescape").decode(errors="replace")
