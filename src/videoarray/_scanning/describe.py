"""What a container and the first decoded picture say about a stream."""

from fractions import Fraction
from functools import partial
from typing import Any

import av

from videoarray._bitstream import stamps
from videoarray._bitstream.framing import Read
from videoarray._model.index import Header
from videoarray._scanning.playback import Playback
from videoarray._scanning.timing import Clock

LONGEST_TAG = 4096
HIGHEST_RATE = 10**7


def clock_of(stream: Any, read: Read, reorders: bool) -> Clock:
    container = stream.container.format
    rates = [stream.average_rate, stream.guessed_rate]
    kind = "slots" if container.name == "avi" else "pts"
    if container.flags & av.format.Flags.no_timestamps.value:
        kind, rates = "none", [stream.codec_context.framerate, *rates]
    rate = next((rate for rate in map(_fraction, rates) if 0 < rate < HIGHEST_RATE), 0)
    made_up = stamps.are_made_up(container.name, read)
    return Clock(abs(_fraction(stream.time_base)) or Fraction(1), float(rate), kind, made_up, reorders)


def header_of(stream: Any, head: Playback) -> "partial[Header]":
    """A header but for the fields that depend on the packets."""
    container, context, first = stream.container, stream.codec_context, head.first
    assert first is not None
    aspect = _fraction(stream.sample_aspect_ratio) or _fraction(context.sample_aspect_ratio) or 1
    tags = {**stream.metadata, **container.metadata}
    return partial(
        Header,
        container=container.format.name,
        stream_id=stream.id,
        stream_position=stream.index,
        codec=context.codec.canonical_name,
        decoder=context.name,
        decoder_settings=head.decoder_settings(container.format.name),
        extradata=head.extradata.hex(),
        pixel_format=first.format.name,
        height=first.height,
        width=first.width,
        display_matrix=head.display_matrix(),
        sample_aspect_ratio=[aspect.numerator, aspect.denominator],
        tags={_text(key): _text(value) for key, value in tags.items()},
    )


def _fraction(value: Any) -> Fraction:
    """PyAV 18 gives a Fraction or None, and PyAV 19 its own type."""
    if value is None or not value.denominator:
        return Fraction(0)
    return Fraction(value.numerator, value.denominator)


def _text(tag: str) -> str:
    return tag[:LONGEST_TAG].encode(errors="replace").decode()
