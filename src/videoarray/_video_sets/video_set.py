"""The items that the argument ``sources`` gives: whole videos, or the spans of a table."""

import os
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._expressions.labels import check_has_times, times_of
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.selection import take
from videoarray._frame_source import expression_of
from videoarray._model.errors import VideoError
from videoarray._model.imported import is_instance
from videoarray._model.options import Options
from videoarray._model.spans import Span
from videoarray._model.wording import printable
from videoarray._video_sets import tables
from videoarray._video_sets.sources import ListedVideo, listed_videos
from videoarray._video_sets.tables import SpanColumns, TableVideos, row_name

TABLE_EXTENSIONS = (".csv", ".tsv", ".parquet", ".xlsx")


@dataclass(frozen=True, eq=False)
class VideoSet:
    """Items, each of which is one of the `videos` or a span of it. Several items may share a video."""

    videos: list[ListedVideo] | TableVideos
    video_numbers: NDArray[np.int32]  # for each item
    spans: SpanColumns | None = None  # if the items are the rows of a table

    @classmethod
    def of(cls, sources: Any, options: Options, passed_options: Collection[str]) -> "VideoSet":
        """The set that the user passed. The arguments are those of `listed_videos`."""
        if is_instance(sources, "pandas", "DataFrame"):
            return cls._of_table(sources, options, passed_options)
        if isinstance(sources, str | os.PathLike) and os.fsdecode(sources).lower().endswith(TABLE_EXTENSIONS):
            raise ValueError("sources is the path of a table. Read it with pandas, and pass the DataFrame.")
        is_other_table = hasattr(sources, "columns") or hasattr(sources, "column_names")
        if is_other_table and hasattr(sources, "to_pandas"):
            raise TypeError("a table of sources must be a DataFrame of pandas. Pass table.to_pandas().")
        return cls._of_list(listed_videos(sources, options, passed_options))

    @classmethod
    def _of_table(cls, table: Any, options: Options, passed_options: Collection[str]) -> "VideoSet":
        tables.check_columns(table)
        if not len(table):
            raise FileNotFoundError("the table of videos is empty")
        spans = tables.span_columns(table)
        first_rows, video_numbers = tables.distinct_sources(table["source"])
        return cls(TableVideos(first_rows, options, passed_options), video_numbers, spans)

    @classmethod
    def _of_list(cls, listed: Iterable[ListedVideo]) -> "VideoSet":
        videos: list[ListedVideo] = []
        numbers_by_identity: dict[Hashable, int] = {}
        video_numbers = []
        for position, video in enumerate(listed):
            number = numbers_by_identity.setdefault(video.key if video.is_file else position, len(videos))
            if number == len(videos):
                videos.append(video)
            video_numbers.append(number)
        return cls(videos, np.array(video_numbers, np.int32))

    def __len__(self) -> int:
        return len(self.video_numbers)

    @property
    def is_table(self) -> bool:
        return self.spans is not None

    def span_of(self, position: int) -> Span | None:
        """The span of one item, or None if that is a whole video."""
        return None if self.spans is None else self.spans.span_of(position)

    def name_of_video(self, number: int) -> str:
        """The name of one of the `videos`. No file is looked at for it."""
        if isinstance(self.videos, TableVideos):
            return self.videos.name_of(number)
        return self.videos[number].name

    def items(self) -> list[ListedVideo]:
        """All the items, for a store. Two videos that may differ must not share a name there."""
        videos = [self._listed(number) for number in range(len(self.videos))]
        self._check_keys(videos)
        items = [videos[number] for number in self.video_numbers.tolist()]
        if not self.is_table:
            return items
        return [video._replace(row=row, span=self.span_of(row)) for row, video in enumerate(items)]

    def _listed(self, number: int) -> ListedVideo:
        try:
            return self.videos[number]
        except Exception as error:
            error.add_note(f"This was {self._first_row_of(number)}.")
            raise

    def _first_row_of(self, number: int) -> str:
        return row_name(int(np.argmax(self.video_numbers == number)))

    def _check_keys(self, videos: list[ListedVideo]) -> None:
        """Raise if two of the distinct videos have one key, and may differ. One file may be given twice."""
        first_by_key: dict[str, ListedVideo] = {}
        for number, video in enumerate(videos):
            first = first_by_key.setdefault(video.key, video)
            if first is video or (first.is_file and video.is_file):
                continue
            if not self.is_table:
                raise ValueError(
                    f"{video.name} is given twice. Pass a mapping, to give each a name of its own."
                )
            if not _have_same_frames(first, video):
                raise ValueError(
                    f"{self._first_row_of(number)} and an earlier one have different videos that are both "
                    f"called {video.name}. Give each to a call and a store of its own."
                )


def _have_same_frames(first: ListedVideo, second: ListedVideo) -> bool:
    """True for two cells of a table that are known to give one video, such as two `VideoArray`s of a file."""
    if first.opened is None or second.opened is None:
        is_alike = first.opened is second.opened and first.options is second.options
        return is_alike and first.places == second.places
    return _token_of(first.opened) == _token_of(second.opened)


def _token_of(opened: Any) -> str:
    return (opened if isinstance(opened, Expression) else expression_of(opened)).token


def frames_in_span(frames: Expression, span: Span | None, row: int) -> Expression:
    """Those of a video's `frames` that lie in the span which this `row` of a table gives, if it gives one."""
    if span is None:
        return frames
    check_has_times(frames, f"{row_name(row)} has a start or a stop")
    times = times_of(frames, range(len(frames)))
    positions = span.positions_in(times)
    if len(positions):
        return take(frames, positions)

    name, _ = frames.origin.name
    problem = f"{row_name(row)}: {printable(name)} has no frame {span}."
    if len(times):
        problem += f" Its frames go from {times.min():.3f} s to {times.max():.3f} s."
    video = frames.video_of_origin
    if video is not None and video.cut_short:  # so the file is to blame, and not the row
        raise VideoError(f"{problem} It is cut short: get a whole copy, or drop the row.")
    raise ValueError(f"{problem} Give start and stop in seconds within those, or drop the row.")
