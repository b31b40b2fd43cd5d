"""Read a DataFrame of sources and spans into a few arrays.

A table may have millions of rows. Arrays are quick to pickle for a spawned worker, and a forked worker shares
their memory, whereas it copies every Python object that it touches.
"""

import os
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from videoarray._io import urls
from videoarray._io.place import is_url
from videoarray._model.index import Floats
from videoarray._model.options import Options
from videoarray._model.spans import SPAN_COLUMNS, Span
from videoarray._model.wording import some_of
from videoarray._video_sets.sources import ListedVideo, file_or_recording, item_of_a_list

if TYPE_CHECKING:
    import pandas

# A column may be meant as a start or a stop if one word of its name matches, as in start_sec or endtime.
LOOKALIKES = {
    "start": r"t?(start|begin|onset)(time|frame|s|secs?|ms)?|t0|tmin",
    "stop": r"t?(stop|end|finish)(time|frame|s|secs?|ms)?|t1|tmax",
}
LENGTHS = r"duration|dur|length|offset"  # beside a start, these may stand for the stop too


class SpanColumns(NamedTuple):
    """The start and the stop of each row of a table, in seconds. An empty cell is NaN."""

    starts: Floats
    stops: Floats
    precision: float  # as in `Span`

    def span_of(self, row: int) -> Span | None:
        """None if the row is a whole video."""
        span = Span(float(self.starts[row]), float(self.stops[row]), self.precision)
        return None if np.isnan(span.start) and np.isnan(span.stop) else span


class _PackedTexts:
    """Many strings in one. The beginning that all have in common, such as a folder, is kept once."""

    def __init__(self, texts: list[str]) -> None:
        self._prefix = os.path.commonprefix(texts)  # noqa: RUF071
        endings = [text[len(self._prefix) :] for text in texts]
        self._joined = "".join(endings)
        self._edges = np.cumsum([0, *map(len, endings)])

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, number: int) -> str:
        return self._prefix + self._joined[self._edges[number] : self._edges[number + 1]]


class TableVideos:
    """The distinct videos of a table. A path or bytes are looked at only when that video is asked for."""

    def __init__(
        self, first_rows: Mapping[int, Any], options: Options, passed_options: Collection[str]
    ) -> None:
        """`first_rows` has each distinct source, under the first row that has it."""
        self._options = options
        self._working_folder = os.getcwd()  # a worker, or this process later, may be in another
        paths = [source if isinstance(source, str) else "" for source in first_rows.values()]
        self._paths = _PackedTexts(paths)
        self._others: dict[int, bytes | ListedVideo] = {}
        for number, (row, source) in enumerate(first_rows.items()):
            if isinstance(source, bytes):
                self._others[number] = source
            elif not isinstance(source, str):
                self._others[number] = _listed_now(source, row, options, passed_options)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, number: int) -> ListedVideo:
        other = self._others.get(number)
        if isinstance(other, ListedVideo):
            return other
        if other is not None:
            return file_or_recording(other, self._options)
        path = self._path(number)
        if not is_url(path):
            path = os.path.join(self._working_folder, os.path.expanduser(path))
        return file_or_recording(path, self._options)._replace(name=self.name_of(number))

    def name_of(self, number: int) -> str:
        """A path stays as the table has it, so that results can be joined to the table."""
        if number in self._others:
            return self[number].name
        path = self._path(number)
        return urls.redacted(path) if is_url(path) else path

    def _path(self, number: int) -> str:
        path = self._paths[number]
        return path.lstrip() if is_url(path) else path


def _listed_now(source: Any, row: int, options: Options, passed_options: Collection[str]) -> ListedVideo:
    """List a source that is neither one path nor bytes: a list of files, an open file or an array."""
    if isinstance(source, Mapping):
        raise TypeError(
            f"{row_name(row)}: its source is a dict. Put the path or the bytes there, as in "
            "table['source'].str['bytes']."
        )
    try:
        return item_of_a_list(source, row, options, passed_options)
    except TypeError as error:
        raise TypeError(f"{row_name(row)}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{row_name(row)}: {error}") from None


def row_name(row: int) -> str:
    """A row as messages name it: by its position, whatever the table's index."""
    return f"row {row} of the table"


def check_columns(table: "pandas.DataFrame") -> None:
    """Raise unless it is clear which columns have the source and the span."""
    names = [str(name) for name in table.columns]
    if "source" not in names:
        raise ValueError(
            f"the table has no column 'source', but has {some_of(list(map(repr, names))) or 'none'}. Give "
            "that name to the column of paths, URLs or bytes, as in table.rename(columns={'path': 'source'})."
        )
    for name in ("source", *SPAN_COLUMNS):
        if names.count(name) > 1:
            raise ValueError(f"the table has more than one column {name!r}. Drop the others.")
    levels = [str(level) for level in table.index.names]
    for name in SPAN_COLUMNS:
        lookalike = None if name in names else _lookalike_of(name, [*names, *levels])
        if lookalike is not None:
            raise ValueError(
                f"the table has no column {name!r}, but has {lookalike!r}"
                f"{'' if lookalike in names else ' in its index'}. If that says where each span {name}s, "
                f"make a column {name!r} of it, in seconds. If not, drop it."
            )


def _lookalike_of(missing_name: str, names: Sequence[str]) -> str | None:
    """The column that may be meant as ``start`` or ``stop``, so that to ignore it would give other frames."""
    pattern = LOOKALIKES[missing_name]
    if missing_name == "stop" and "start" in names:
        pattern += f"|{LENGTHS}"
    for name in names:
        words = [word.lower() for word in re.findall(r"(?:[A-Z]?[a-z]+|[A-Z]+)\d*", name)]
        if "date" not in words and any(re.fullmatch(pattern, word) for word in words):
            return name
    return None


def distinct_sources(column: "pandas.Series") -> tuple[dict[int, Any], NDArray[np.int32]]:
    """Each distinct source under the first row that has it, and for each row the number of its source."""
    is_missing = column.isna().tolist()
    first_rows: dict[int, Any] = {}
    numbers_by_identity: dict[Hashable, int] = {}
    numbers = []
    for row, source in enumerate(column.tolist()):
        if not isinstance(source, str) and isinstance(source, os.PathLike):  # the first test is far quicker
            source = os.fsdecode(source)
        identity = source if isinstance(source, str) else _identity_of(source)
        number = numbers_by_identity.get(identity)
        if number is None:
            if is_missing[row] or identity == "":
                raise ValueError(f"{row_name(row)} has no source. Give it one, or drop the row.")
            number = len(first_rows)
            numbers_by_identity[identity] = number
            first_rows[row] = source
        numbers.append(number)
    return first_rows, np.array(numbers, np.int32)


def _identity_of(source: Any) -> Hashable:
    """A value that is equal for two cells that have the same video."""
    if isinstance(source, str | bytes):
        return source
    if isinstance(source, os.PathLike):
        return os.fsdecode(source)
    # A list comes out of Parquet as an array.
    is_array_of_paths = isinstance(source, np.ndarray) and source.dtype.kind in "OUT"
    if is_array_of_paths or isinstance(source, list | tuple):
        return tuple(map(_identity_of, source))
    return id(source)


def span_columns(table: "pandas.DataFrame") -> SpanColumns:
    """The spans of a table. It raises for the first row whose start is not before its stop."""
    starts, start_precision = _seconds(table, "start")
    stops, stop_precision = _seconds(table, "stop")
    is_empty = np.where(np.isnan(starts), -np.inf, starts) >= np.where(np.isnan(stops), np.inf, stops)
    if is_empty.any():
        row = int(is_empty.argmax())
        raise ValueError(
            f"{row_name(row)} has the start {starts[row]} and the stop {stops[row]}, but a start must be "
            f"before its stop. Mend or drop such rows, of which there are {np.count_nonzero(is_empty)}."
        )
    return SpanColumns(starts, stops, max(start_precision, stop_precision))


def _seconds(table: "pandas.DataFrame", name: str) -> tuple[Floats, float]:
    """A copy of a column of numbers or time spans, in seconds, and the precision of its dtype."""
    import pandas

    if name not in table.columns:
        return np.full(len(table), np.nan), 0.0
    column = table[name].infer_objects()
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    is_empty = column.isna().to_numpy(bool)
    if column.dtype.kind in "iuf":
        seconds = column.to_numpy(np.float64, copy=True, na_value=np.nan)
    else:
        texts = column.astype(str).str.strip()
        is_empty = is_empty | (texts == "").to_numpy(bool)
        seconds = pandas.to_numeric(texts, errors="coerce").to_numpy(np.float64, copy=True)
        is_wrong = np.isnan(seconds) & ~is_empty
        if is_wrong.any():
            row = int(is_wrong.argmax())
            raise ValueError(
                f"{row_name(row)} has the {name} {texts.iloc[row]!r}, which is no number of seconds. For "
                f"times such as 00:01:30.5, use pandas.to_timedelta(table[{name!r}].astype(str))."
            )
    is_float32 = column.dtype.kind == "f" and getattr(column.dtype, "itemsize", None) == 4
    return seconds, float(np.finfo(np.float32 if is_float32 else np.float64).eps) / 2
