"""What a lazy array keeps of its video's looks: the order of channels, the shape of pixels, the colours."""

import operator
import struct
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._expressions.nodes import Expression, Operation, Read, Take, Window, rebuilt, walk
from videoarray._expressions.rules import joined
from videoarray._model.identity import token_of
from videoarray._pixels import ycbcr
from videoarray._pixels.ycbcr import BT709, UNSPECIFIED, Coding
from videoarray._reading.batches import key_picture
from videoarray._reading.frame_reader import Reader
from videoarray._reading.reader_spec import ReaderSpec

HDR_TRANSFERS = (16, 18)  # PQ and HLG, by their numbers in H.273
RESERVED = (0, 3)  # some files have these tags, which encoders refuse
SELECTIONS = (operator.getitem, np.take, np.transpose)  # they move pixels, and change none


class Planes(NamedTuple):
    """The YCbCr planes that a selection was decoded from."""

    coding: Coding
    pixel_format: str
    siting: int  # of chroma, by FFmpeg's number; 0 if unknown
    kind: str  # see `ycbcr.kind_of`; empty unless a copy of the planes is read as the same frames


class Appearance(NamedTuple):
    """How frames are meant to be shown. The defaults are those of a plain array."""

    is_bgr: bool = False
    aspect_ratio: Fraction = Fraction(1)  # a pixel's width over its height
    primaries: int = BT709
    transfer: int = BT709
    mastering: tuple[float, ...] = ()  # x and y of red, green, blue and white; the least and most luminance
    light_levels: tuple[int, ...] = ()  # MaxCLL and MaxFALL
    planes: Planes | None = None

    @property
    def is_hdr(self) -> bool:
        return self.transfer in HDR_TRANSFERS


class _Axes(NamedTuple):
    """Where a node has the axes of its video, if at all."""

    read: Read
    y: int | None
    x: int | None
    channel: int | None
    colours: str  # for a BGR video a letter a channel, such as "bgr", or "b" once that axis is gone
    is_selection: bool = True


def appearance_of(expression: Expression | None) -> Appearance:
    """For an expression that has time first."""
    if expression is None or not (axes := _axes_of(expression)):
        return Appearance()
    reader, colours = axes.read.reader, axes.colours if axes.channel == 3 else ""
    looks = Appearance(
        is_bgr=len(colours) >= 3 and colours[0] != "r" and colours[2] != "b",
        aspect_ratio=_aspect_ratio(reader) ** (-1 if axes.y == 2 or axes.x == 1 else 1),
    )
    picture = key_picture(reader, int(expression.frames[0])) if axes.is_selection else None
    if picture is None:
        return looks
    primaries, transfer = (
        UNSPECIFIED if tag in RESERVED else int(tag) for tag in (picture.color_primaries, picture.color_trc)
    )
    looks = looks._replace(primaries=primaries, transfer=transfer)
    is_colour = axes.channel == 3 and reader.frame_shape[2:] == (3,)
    planes = _planes(expression, reader, picture) if is_colour else None
    return looks._replace(planes=planes, **_hdr_metadata(picture) if looks.is_hdr else {})


def in_ycbcr(expression: Expression, coding: Coding) -> Expression:
    """The same selection, of frames with the video's own Y, Cb and Cr in place of RGB."""

    def changes(node: Expression) -> dict[str, Any]:
        fields: dict[str, Any] = {"token": token_of(node.token, coding)}
        if isinstance(node, Read):
            pixels, token = (
                replace(node.reader.pixels, format=coding.format),
                token_of(node.reader.token, coding),
            )
            reader = replace(node.reader, pixels=pixels, cache=None, token=token)
            fields["spec"] = ReaderSpec(reader, 0, len(node) - 1)
        return fields | ({} if node.frames is None else {"dtype": np.dtype(coding.dtype)})

    recoded: Expression = rebuilt([expression], changes)[expression]
    return recoded


def _aspect_ratio(reader: Reader) -> Fraction:
    """The shape of the video's pixels, unless they were stretched to a size of the user's."""
    pixels = reader.pixels
    if pixels.fit == "stretch" and pixels.height and pixels.width:
        return Fraction(1)
    ratio = Fraction(*reader.streams[0].index.header.sample_aspect_ratio) or Fraction(1)
    return 1 / ratio if reader.converters[0].transpose else ratio


def _planes(expression: Expression, reader: Reader, picture: av.VideoFrame) -> Planes | None:
    if not ycbcr.is_ycbcr(picture.format) or picture.colorspace not in ycbcr.WEIGHTS:
        return None
    is_whole = all(isinstance(node, Read | Take) for node in walk(expression)) and all(
        (own.transpose, own.steps, own.height, own.width) == (False, (1, 1), picture.height, picture.width)
        for own in reader.converters
    )
    is_whole = is_whole and reader.frame_shape[:2] == (picture.height, picture.width)
    siting = int(
        getattr(picture, "chroma_location", -1)
    )  # PyAV 18 does not tell; Matroska has the first five
    is_exact = is_whole and 0 <= siting <= 4 and not picture.interlaced_frame
    kind = ycbcr.kind_of(picture) if is_exact else ""
    return Planes(Coding.of(picture), picture.format.name, max(0, siting) if is_whole else 0, kind)


def _hdr_metadata(picture: av.VideoFrame) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if (data := picture.side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
        *terms, has_primaries, has_luminance = struct.unpack_from("22i", bytes(data))
        if has_primaries and has_luminance and all(terms[1::2]):
            found["mastering"] = tuple(map(operator.truediv, terms[::2], terms[1::2]))
    if (data := picture.side_data.get("CONTENT_LIGHT_LEVEL")) is not None:
        found["light_levels"] = struct.unpack_from("2I", bytes(data))
    return found


def _axes_of(expression: Expression) -> _Axes | None:
    """Follow the videos' axes up through the expression."""
    found: dict[Expression, _Axes | None] = {}
    for node in walk(expression):
        known = [found[operand] for operand in node.operands]
        if isinstance(node, Read):
            colours = "bgr" if node.reader.pixels.format == "bgr24" else ""
            found[node] = _Axes(node, 1, 2, 3 if len(node.shape) == 4 else None, colours)
        elif isinstance(node, Operation):
            found[node] = _after_operation(node, known)
        elif isinstance(node, Window):
            found[node] = known[0] and _after_function(node, known[0])
        else:
            found[node] = known[0] if known else None
    return found[expression]


def _after_function(node: Window, axes: _Axes) -> _Axes:
    """A user's function is taken to keep the order of channels, and of axes unless its shape says not."""
    before, after = node.operands[0].shape, node.shape
    if before[1:3] == after[2:0:-1] != after[1:3]:
        axes = axes._replace(y=axes.x, x=axes.y)
    return axes._replace(colours=axes.colours if len(before) == len(after) else "", is_selection=False)


def _after_operation(node: Operation, known: list[_Axes | None]) -> _Axes | None:
    moved = [axes and _moved(node, at, axes) for at, axes in enumerate(known)]
    if not (videos := [axes for axes in moved if axes]):
        return None
    # The operand that has most to say leads: a video before the mask that was made from it.
    axes = max(videos, key=lambda own: (own.y is not None, own.x is not None, len(own.colours)))
    axis = node.keywords.get("axis")
    if (
        node.function is not joined
        or not axes.colours
        or axes.channel not in (None, axis)
        or axis in (axes.y, axes.x)
    ):
        return axes
    is_stack, colours = len(node.shape) > len(node.operands[0].shape), ""
    for operand, own in zip(node.operands, moved, strict=True):
        size = 1 if is_stack else operand.shape[node.keywords["axis"]]
        colours += own.colours if own and len(own.colours) == size else "?" * size
    return axes._replace(channel=axis, colours=colours)


def _moved(node: Operation, at: int, axes: _Axes) -> _Axes:
    """One operand's axes in the result."""
    maps, colours, selects = list(node.axes[at]), axes.colours, node.function in SELECTIONS
    keeps_channels = axes.channel is None or maps[axes.channel] is not None
    if node.function is operator.getitem:
        after = iter(range(len(node.shape)))
        places = [(item, None if isinstance(item, int) else next(after)) for item in node.arguments[1]]
        items, maps = map(list, zip(*(pair for pair in places if pair[0] is not None), strict=True))
        colours = colours[items[axes.channel]] if colours and axes.channel is not None else colours
    elif len(node.shape) == len(maps):  # an axis that the function needs all of stays where it is
        maps = [axis if after is None else after for axis, after in enumerate(maps)]
        if node.function is np.take and node.keywords["axis"] == axes.channel and colours:
            colours = "".join(colours[index] for index in node.operands[1].values)  # type: ignore[attr-defined]
    elif not keeps_channels:
        colours = ""
    y, x, channel = (None if axis is None else maps[axis] for axis in (axes.y, axes.x, axes.channel))
    return _Axes(axes.read, y, x, channel, colours, axes.is_selection and selects and keeps_channels)
