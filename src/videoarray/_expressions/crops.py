"""Find the crops and channels that a video's decoders can cut out, so that no whole frame has to wait."""

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from videoarray._expressions.nodes.base import Expression, Read
from videoarray._expressions.nodes.operation import Operation
from videoarray._expressions.nodes.selection import Take
from videoarray._expressions.requests import RowRequest, RowsWithStatus
from videoarray._expressions.traversal import distinct
from videoarray._planning.selecting import Crop, as_array


class CroppedVideo(NamedTuple):
    """An operation ``selection[:, *crop]``, where the selection is the `video` or a rising slice of it."""

    video: Read
    selection: Expression
    crop: Crop

    def make_rows(self, request: RowRequest) -> Iterator[RowsWithStatus]:
        _, frames = self.selection.without_selection(request.rows)
        return self.video.cropped_rows(replace(request, rows=as_array(frames)), self.crop)


def lone_crops(roots: Sequence[Expression]) -> dict[str, CroppedVideo]:
    """By token, the crops that are the only use of their video. Any other use would decode it again."""
    nodes = distinct(*roots)
    used_nodes = [*roots, *(operand for node in nodes for operand in node.operands)]
    use_counts = Counter(node.token for node in used_nodes)
    crops = {}
    for node in nodes:
        cropped = _as_cropped_video(node)
        if cropped and use_counts[cropped.selection.token] == use_counts[cropped.video.token] == 1:
            crops[node.token] = cropped
    return crops


def _as_cropped_video(node: Expression) -> CroppedVideo | None:
    if not isinstance(node, Operation) or node.function is not operator.getitem or 0 in node.shape:
        return None
    (selection,) = node.operands
    if node.row_bytes >= selection.row_bytes or not node.row_shape:  # one value is no array to decode into
        return None
    _, (_, *crop) = node.arguments
    video = selection
    if isinstance(selection, Take) and isinstance(selection.rows, range) and selection.rows.step > 0:
        (video,) = selection.operands
    adds_axis = node.axis != 0 or None in crop
    return CroppedVideo(video, selection, tuple(crop)) if isinstance(video, Read) and not adds_axis else None
