"""Resume a store whose rows an earlier release labelled by another of an expression's videos.

Up to version 0.3.0 that was the video whose path sorted first. The saved rows have its numbers and times, so
the others must get them too.
"""

from dataclasses import replace

from videoarray._expressions.nodes import Expression, Read, Take, distinct, joint_labels, take, walk
from videoarray._jobs import parameters
from videoarray._model.options import StoreLike
from videoarray._stores import claiming
from videoarray._stores.results import ResultStore


def labelled_as_in(store: StoreLike, expression: Expression) -> Expression:
    """The expression, labelled by the video that an earlier release has recorded in the store, if any."""
    reads = [node for node in distinct(expression) if isinstance(node, Read)]
    if len(reads) == 1:
        return expression
    video = expression.origin.video
    existing = claiming.store_at(video.places[0].beside(store, video.options.storage_options))
    if not existing or not existing.was_begun_by_0_3_or_earlier:
        return expression
    for read in (expression.origin, *reads):
        if _is_recorded_in(existing, read):
            return _labelled_by(read, expression)
    return expression


def _is_recorded_in(store: ResultStore, read: Read) -> bool:
    """True if the store names this file as its video, read with the same options and times."""
    if parameters.recorded_identity(store).content_hash != read.video.content_hash:
        return False
    return parameters.of_reading(read.video).values.items() <= store.record.job.parameters.values.items()


def _labelled_by(origin: Read, expression: Expression) -> Expression:
    new: dict[Expression, Expression] = {}
    for node in walk(expression):
        operands = tuple(new[operand] for operand in node.operands)
        leading = [part for part in operands if part.frames is not None and part.origin.token == origin.token]
        if not leading or (node.origin.token == origin.token and operands == node.operands):
            new[node] = node
        elif isinstance(node, Take):
            new[node] = take(operands[0], node.rows)
        else:
            new[node] = replace(node, operands=operands, **joint_labels([*leading, *operands]))
    return new[expression]
