"""A hash of how the rows of an expression are made. A store records it, and a resume compares it."""

from videoarray._code.hashing import Hasher
from videoarray._expressions.nodes.base import Expression, FingerprintContext
from videoarray._expressions.traversal import distinct_reads, needed_rows, walk
from videoarray._model.identity import digest_of
from videoarray._planning.selecting import Numbers


def fingerprint_of(expression: Expression, rows: Numbers | None = None, *, may_read: bool = True) -> str:
    """The hash for some rising rows, or for all. It does not depend on where the videos lie.

    The code of the user's functions is left out. Unless it `may_read`, so are the packets of large files and
    the values of lazy operands.
    """
    if rows is None:
        rows = range(len(expression))
    needed = needed_rows([(expression, rows)])
    has_several_videos = len(distinct_reads(expression)) > 1
    context = FingerprintContext(Hasher(), expression.origin.token, has_several_videos, may_read)
    hashes: dict[Expression, str] = {}
    for node in walk(expression):
        hashes[node] = digest_of(
            node.stored_name,
            node.shape,
            str(node.dtype),
            node.axis,
            [hashes[operand] for operand in node.operands],
            *node.fingerprint(needed[node.token].rows, context),
        )
    return hashes[expression]
