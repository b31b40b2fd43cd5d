"""What a task carries to a worker."""

from typing import Any

from videoarray._reading.reader import Reader


class Part:
    """Stands in a task for a reader, and pickles as just the part of it that the task needs."""

    __slots__ = ("_first", "_last", "reader")

    def __init__(self, reader: Reader, first: int, last: int) -> None:
        self.reader, self._first, self._last = reader, first, last

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sent, (self.reader.part(self._first, self._last), self._first, self._last)

    def __dask_tokenize__(self) -> tuple[str, int, int]:
        return self.reader.token, self._first, self._last


class _Sent(Part):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sent, (self.reader, self._first, self._last)
