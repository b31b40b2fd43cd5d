"""Resume a store whose rows an earlier release labelled by another of an expression's videos.

Up to version 0.3.0 that was the video whose path sorted first. The saved rows have its numbers and times, so
the others must get them too.
"""

from videoarray._expressions.nodes.base import Expression, Read
from videoarray._expressions.traversal import distinct_reads, walk
from videoarray._jobs import parameters
from videoarray._model.options import StoreLike
from videoarray._stores import claiming
from videoarray._stores.results import ResultStore


def labelled_as_in(store: StoreLike, expression: Expression) -> Expression:
    """The expression, labelled by the video that an earlier release has recorded in the store, if any."""
    reads = distinct_reads(expression)
    origin = expression.origin
    if len(reads) == 1 or not isinstance(origin, Read):
        return expression
    video = origin.video
    existing = claiming.store_at(video.places[0].beside(store, video.options.storage_options))
    if not existing or not existing.was_begun_by_0_3_or_earlier:
        return expression
    for read in (origin, *reads):
        if _is_recorded_in(existing, read):
            return _labelled_by(read, expression)
    return expression


def _is_recorded_in(store: ResultStore, read: Read) -> bool:
    """True if the store names this file as its video, read with the same options and times."""
    if parameters.recorded_identity(store).content_hash != read.video.content_hash:
        return False
    return parameters.of_reading(read.video).values.items() <= store.record.job.parameters.values.items()


def _labelled_by(origin: Read, expression: Expression) -> Expression:
    """A copy of the expression in which `origin` labels every node that is made from it."""
    copies: dict[Expression, Expression] = {}
    for node in walk(expression):
        operands = tuple(copies[operand] for operand in node.operands)
        labelled = [operand for operand in operands if operand.frames is not None]
        of_origin = [operand for operand in labelled if operand.origin.token == origin.token]
        if not of_origin or (node.origin.token == origin.token and operands == node.operands):
            copies[node] = node
        else:
            copies[node] = node.relabelled(operands, preferred=of_origin)
    return copies[expression]
