"""Wording for messages, reports and reprs."""

from collections.abc import Iterable, Sequence

import numpy as np


def printable(text: object) -> str:
    """Spell out control characters, so that a name or a tag cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def valid_unicode(text: str) -> str:
    """Spell out the bytes of a file's name that are not UTF-8, which neither Zarr nor Parquet can hold."""
    return text.encode("utf-8", "backslashreplace").decode()


def counted(count: int, noun: str) -> str:
    """Give ``"1 frame"`` or ``"2 frames"``."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def name_of(files: Sequence[object]) -> str:
    """Name a video by its first file, as in ``"a.mp4 and 2 more"``."""
    return str(files[0]) + _and_more(len(files) - 1)


def some_of(names: Sequence[str], most: int = 8) -> str:
    """List the first `most` names, and count the others."""
    return printable(", ".join(names[:most]) + _and_more(len(names) - most))


def frame_ranges(frames: Iterable[int], most: int = 8) -> str:
    """Give ``"frames 3-5, 9"`` for 3, 4, 5, 9, naming at most `most` ranges."""
    numbers = np.unique(np.fromiter(frames, np.int64))
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    unnamed_count = sum(map(len, runs[most:]))
    noun = "frame" if len(numbers) == 1 else "frames"
    return f"{noun} {named}{_and_more(unnamed_count)}"


def _and_more(count: int) -> str:
    return f" and {count} more" if count > 0 else ""


def clock(seconds: float) -> str:
    """Give ``"4.00 s"`` below a minute and ``"1:02:03"`` above."""
    if seconds < 60:
        return f"{seconds:.2f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole_seconds:02}"


def error_text(error: Exception) -> str:
    """An error's message, without the number that Python puts before that of an OSError."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return printable(f"{error.filename}: {error.strerror}")
    return printable(error)
