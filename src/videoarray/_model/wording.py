"""Wording for messages, reports and reprs."""

from collections.abc import Iterable, Sequence

import numpy as np


def printable(text: object) -> str:
    """Spell out control characters, so that a name or a tag cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def valid_unicode(text: str) -> str:
    """Spell out the bytes of a file's name that are not UTF-8, which neither Zarr nor Parquet can hold."""
    return text.encode("utf-8", "backslashreplace").decode()


def name_of(files: Sequence[object]) -> str:
    return str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def some_of(names: Sequence[str], most: int = 8) -> str:
    return printable(
        ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
    )


def frame_ranges(frames: Iterable[int], most: int = 8) -> str:
    """Give ``"frames 3-5, 9"`` for 3, 4, 5, 9, naming at most `most` ranges."""
    numbers = np.unique(np.fromiter(frames, np.int64))
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    rest = sum(map(len, runs[most:]))
    return f"{'frame' if len(numbers) == 1 else 'frames'} {named}" + (f" and {rest} more" if rest else "")


def clock(seconds: float) -> str:
    """Give ``"4.00 s"`` below a minute and ``"1:02:03"`` above."""
    if seconds < 60:
        return f"{seconds:.2f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def error_text(error: Exception) -> str:
    """An error's message, without the number that Python puts before that of an OSError."""
    is_plain = isinstance(error, OSError) and error.filename and error.strerror
    return printable(f"{error.filename}: {error.strerror}" if is_plain else error)  # type: ignore[attr-defined]
