"""What a lazy array keeps of its video's appearance: order of channels, shape of pixels and colours."""

import operator
import struct
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np

from videoarray._expressions.nodes.base import Expression, Read
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.nodes.window import Window
from videoarray._expressions.rules import joined
from videoarray._expressions.traversal import rebuilt, walk
from videoarray._model.identity import token_of
from videoarray._pixels import ycbcr
from videoarray._pixels.ycbcr import BT709, UNSPECIFIED, Coding
from videoarray._reading.batches import key_picture
from videoarray._reading.frame_reader import Reader
from videoarray._reading.reader_spec import ReaderSpec

HDR_TRANSFERS = (16, 18)  # PQ and HLG, by their numbers in H.273
RESERVED_TAGS = (0, 3)  # some files have these colour tags, which encoders refuse
SELECTIONS = (operator.getitem, np.take, np.transpose)  # they move pixels, and change none
Y_AXIS, X_AXIS, CHANNEL_AXIS = 1, 2, 3  # of an array of frames


class SourcePlanes(NamedTuple):
    """The YCbCr planes that a selection was decoded from."""

    coding: Coding
    pixel_format: str
    chroma_location: int  # by FFmpeg's number; 0 if unknown
    kind: str  # see `ycbcr.kind_of`; empty unless a copy of the planes is read as the same frames


class Appearance(NamedTuple):
    """How frames are meant to be shown. The defaults are those of a plain array."""

    is_bgr: bool = False
    aspect_ratio: Fraction = Fraction(1)  # a pixel's width over its height
    primaries: int = BT709
    transfer: int = BT709
    mastering: tuple[float, ...] = ()  # x and y of red, green, blue and white; the least and most luminance
    light_levels: tuple[int, ...] = ()  # MaxCLL and MaxFALL
    planes: SourcePlanes | None = None

    @property
    def is_hdr(self) -> bool:
        return self.transfer in HDR_TRANSFERS


class _VideoAxes(NamedTuple):
    """Which axes of an expression's node are its video's y, x and channel. An axis that is gone is None."""

    read: Read  # the node that reads the video
    y: int | None
    x: int | None
    channel: int | None
    # For a BGR video, a letter for each channel, such as "bgr", or "b" once that axis is gone. Else empty.
    colours: str
    is_selection: bool = True  # the video's pixels were only picked or moved, and none was changed


def appearance_of(expression: Expression | None) -> Appearance:
    """Work out how the frames of an expression are to be shown. It must have time as its first axis.

    Any result keeps its video's order of channels and shape of pixels. Only a selection keeps colour tags.
    """
    if expression is None:
        return Appearance()
    axes = _video_axes_of(expression)
    if axes is None:
        return Appearance()
    reader = axes.read.reader
    aspect_ratio = _pixel_aspect_ratio(reader)
    is_transposed = axes.y == X_AXIS or axes.x == Y_AXIS
    has_colour_channels = expression.shape[CHANNEL_AXIS:] in ((3,), (4,))  # a reduction may have left one
    is_bgr = has_colour_channels and _is_bgr(axes)
    appearance = Appearance(is_bgr, 1 / aspect_ratio if is_transposed else aspect_ratio)
    if not axes.is_selection:
        return appearance
    picture = key_picture(reader, int(expression.frames[0]))
    if picture is None:
        return appearance
    appearance = appearance._replace(
        primaries=_writable_tag(picture.color_primaries), transfer=_writable_tag(picture.color_trc)
    )
    if axes.channel == CHANNEL_AXIS and reader.frame_shape[2:] == (3,):
        appearance = appearance._replace(planes=_source_planes(expression, reader, picture))
    if appearance.is_hdr:
        appearance = appearance._replace(
            mastering=_mastering_display(picture), light_levels=_light_levels(picture)
        )
    return appearance


def in_ycbcr(expression: Expression, coding: Coding) -> Expression:
    """Rebuild a selection so that its frames have the video's Y, Cb and Cr in place of RGB."""

    def changed_fields(node: Expression) -> dict[str, Any]:
        fields: dict[str, Any] = {"token": token_of(node.token, coding)}
        if isinstance(node, Read):
            pixels = replace(node.reader.pixels, format=coding.format)
            token = token_of(node.reader.token, coding)
            reader = replace(node.reader, pixels=pixels, cache=None, token=token)
            fields["spec"] = ReaderSpec(reader, 0, len(node) - 1)
        if node.frames is not None:
            fields["dtype"] = np.dtype(coding.dtype)
        return fields

    return rebuilt([expression], changed_fields)[expression]


def _is_bgr(axes: _VideoAxes) -> bool:
    """True if the frames come from a BGR video, and their red and blue have not been swapped back."""
    if axes.channel != CHANNEL_AXIS or len(axes.colours) < 3:
        return False
    return axes.colours[0] != "r" and axes.colours[2] != "b"


def _writable_tag(tag: int) -> int:
    return UNSPECIFIED if tag in RESERVED_TAGS else int(tag)


def _pixel_aspect_ratio(reader: Reader) -> Fraction:
    """The width over the height of the reader's pixels. Scaling to a height and a width makes them square."""
    pixels = reader.pixels
    if pixels.fit == "stretch" and pixels.height and pixels.width:
        return Fraction(1)
    ratio = Fraction(*reader.streams[0].index.header.sample_aspect_ratio) or Fraction(1)
    return 1 / ratio if reader.converters[0].transpose else ratio


def _source_planes(expression: Expression, reader: Reader, picture: av.VideoFrame) -> SourcePlanes | None:
    """Describe the planes of `picture`, a keyframe of the selection. Gives None unless they are YCbCr."""
    if not ycbcr.is_ycbcr(picture.format) or picture.colorspace not in ycbcr.WEIGHTS:
        return None
    coding = Coding.of(picture)
    if not _has_whole_pictures(expression, reader, picture):
        return SourcePlanes(coding, picture.format.name, chroma_location=0, kind="")
    chroma_location = int(getattr(picture, "chroma_location", -1))  # PyAV 18 does not tell
    matroska_keeps_location = 0 <= chroma_location <= 4
    can_copy_exactly = matroska_keeps_location and not picture.interlaced_frame
    kind = ycbcr.kind_of(picture) if can_copy_exactly else ""
    return SourcePlanes(coding, picture.format.name, max(0, chroma_location), kind)


def _has_whole_pictures(expression: Expression, reader: Reader, picture: av.VideoFrame) -> bool:
    """True if the frames are the decoded pictures as they are: not cropped, scaled, turned or mirrored."""
    selected_from, _ = expression.without_selection(range(0))
    if not selected_from.is_plain_video:
        return False
    picture_size = (picture.height, picture.width)
    for converter in reader.converters:
        is_turned = converter.transpose or converter.steps != (1, 1)
        if is_turned or (converter.height, converter.width) != picture_size:
            return False
    return reader.frame_shape[:2] == picture_size


def _mastering_display(picture: av.VideoFrame) -> tuple[float, ...]:
    """The value for `Appearance.mastering`, which is empty unless the picture states all of it."""
    side_data = picture.side_data.get("MASTERING_DISPLAY_METADATA")
    if side_data is None:
        return ()
    # FFmpeg's AVMasteringDisplayMetadata: ten fractions, and two flags.
    *fractions, has_primaries, has_luminance = struct.unpack_from("22i", bytes(side_data))
    numerators, denominators = fractions[::2], fractions[1::2]
    if not (has_primaries and has_luminance and all(denominators)):
        return ()
    return tuple(map(operator.truediv, numerators, denominators))


def _light_levels(picture: av.VideoFrame) -> tuple[int, ...]:
    side_data = picture.side_data.get("CONTENT_LIGHT_LEVEL")
    return () if side_data is None else struct.unpack_from("2I", bytes(side_data))


def _video_axes_of(expression: Expression) -> _VideoAxes | None:
    """Follow the axes of the videos, node by node, to the result. Gives None if it is made from no video."""
    axes_by_node: dict[Expression, _VideoAxes | None] = {}
    for node in walk(expression):
        operand_axes = [axes_by_node[operand] for operand in node.operands]
        first_axes = operand_axes[0] if operand_axes else None
        if isinstance(node, Read):
            colours = "bgr" if node.reader.pixels.format == "bgr24" else ""
            channel = CHANNEL_AXIS if len(node.shape) == 4 else None
            axes_by_node[node] = _VideoAxes(node, Y_AXIS, X_AXIS, channel, colours)
        elif isinstance(node, Operation):
            axes_by_node[node] = _axes_after_operation(node, operand_axes)
        elif isinstance(node, Window):
            axes_by_node[node] = _axes_after_function(node, first_axes) if first_axes else None
        else:
            axes_by_node[node] = first_axes
    return axes_by_node[expression]


def _axes_after_function(node: Window, axes: _VideoAxes) -> _VideoAxes:
    """Guess where the video's axes are in the result of a user's function.

    It is taken to keep the order of channels, and to keep y and x unless it swaps the height and the width.
    """
    input_shape = node.operands[0].shape
    input_size, output_size = input_shape[1:3], node.shape[1:3]
    if output_size != input_size and output_size[::-1] == input_size:
        axes = axes._replace(y=axes.x, x=axes.y)
    colours = axes.colours if len(input_shape) == len(node.shape) else ""
    return axes._replace(colours=colours, is_selection=False)


def _axes_after_operation(node: Operation, operand_axes: list[_VideoAxes | None]) -> _VideoAxes | None:
    """Find the video's axes in the result of a NumPy operation, from where they are in each operand."""
    moved_axes = [
        _moved_to_result(node, position, axes) if axes else None for position, axes in enumerate(operand_axes)
    ]
    candidates = [axes for axes in moved_axes if axes]
    if not candidates:
        return None
    # The operand that has kept the most of its video decides: a video before the mask that was made from it.
    best = max(candidates, key=lambda axes: (axes.y is not None, axes.x is not None, len(axes.colours)))
    if node.function is not joined or not best.colours:
        return best
    join_axis = node.keywords.get("axis")
    joins_channels = best.channel in (None, join_axis) and join_axis not in (best.y, best.x)
    if not joins_channels:
        return best
    return best._replace(channel=join_axis, colours=_joined_colours(node, moved_axes))


def _joined_colours(node: Operation, operand_axes: list[_VideoAxes | None]) -> str:
    """The letters of the channels that `np.stack` or `np.concatenate` joins, with "?" for any unknown one."""
    is_stack = len(node.shape) > len(node.operands[0].shape)
    colours = ""
    for operand, axes in zip(node.operands, operand_axes, strict=True):
        channel_count = 1 if is_stack else operand.shape[node.keywords["axis"]]
        if axes and len(axes.colours) == channel_count:
            colours += axes.colours
        else:
            colours += "?" * channel_count
    return colours


def _moved_to_result(node: Operation, position: int, axes: _VideoAxes) -> _VideoAxes:
    """Translate `axes`, which are those of the operand at `position`, to the axes of the result."""
    result_axes = list(node.axes[position])  # for each axis of the operand
    keeps_channels = axes.channel is None or result_axes[axes.channel] is not None
    colours = axes.colours
    if node.function is operator.getitem:
        key = node.arguments[1]
        result_axes = _axes_after_indexing(key)
        if colours and axes.channel is not None:
            index_by_axis = [item for item in key if item is not None]
            colours = colours[index_by_axis[axes.channel]]
    elif len(node.shape) == len(result_axes):  # an axis that the function needs all of stays where it is
        result_axes = [axis if target is None else target for axis, target in enumerate(result_axes)]
        if node.function is np.take and node.keywords["axis"] == axes.channel and colours:
            colours = "".join(colours[index] for index in node.operands[1].values)  # type: ignore[attr-defined]
    elif not keeps_channels:
        colours = ""

    def moved(axis: int | None) -> int | None:
        return None if axis is None else result_axes[axis]

    is_selection = axes.is_selection and node.function in SELECTIONS and keeps_channels
    return _VideoAxes(axes.read, moved(axes.y), moved(axes.x), moved(axes.channel), colours, is_selection)


def _axes_after_indexing(key: tuple[Any, ...]) -> list[int | None]:
    """For each axis of an array, its axis in ``array[key]``, or None if an integer removes it."""
    result_axes: list[int | None] = []
    next_axis = 0
    for item in key:
        if isinstance(item, int):
            result_axes.append(None)
            continue
        if item is not None:  # None adds an axis that the array lacks
            result_axes.append(next_axis)
        next_axis += 1
    return result_axes
