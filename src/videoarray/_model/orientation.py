"""What a display matrix does to a picture."""

import math
from collections.abc import Sequence


def rotation_degrees(matrix: Sequence[int]) -> int:
    """The matrix's rotation, counterclockwise as FFmpeg reports it."""
    if not matrix:
        return 0
    a, b, c, d = matrix
    return -round(math.degrees(math.atan2(b / (math.hypot(b, d) or 1), a / (math.hypot(a, c) or 1))))


def transpose_and_steps(matrix: Sequence[int]) -> tuple[bool, tuple[int, int]]:
    """Quarter turns and mirrors as a transpose and steps. The matrix maps (x, y) to (ax + cy, bx + dy)."""
    if not matrix or abs((rotation_degrees(matrix) + 45) % 90 - 45) > 1:
        return False, (1, 1)
    a, b, c, d = matrix
    transpose = abs(b) > abs(a)
    down, across = (b, c) if transpose else (d, a)
    return transpose, (-1 if down < 0 else 1, -1 if across < 0 else 1)
