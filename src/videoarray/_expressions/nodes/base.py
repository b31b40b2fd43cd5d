"""An expression says how each row of an array is made from the frames of videos.

It is a graph of frozen *nodes*, with an `Origin` for each video at its leaves. A *row* is one item along
the array's axis of time. Making an expression reads nothing; `stream.py` evaluates it.

Note [Nodes]
    A node answers for itself, so a new kind of node is one new class. It derives from `Producer`, and says:

    - which rows of its operands it needs (`operand_rows`), if not the same ones as its own
    - where its labels come from (`relabelled`): the frame number and the time of each row
    - what makes its values (`fingerprint`, `hash_functions`), so that a resume can tell one job from another
    - how to make its rows (`make_rows`)

    The evaluator knows only three other kinds. A `Take` renumbers rows, a `Constant` has none, and chains of
    `Operation` are fused and run on tiles.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from videoarray._code.hashing import Hasher
from videoarray._expressions.columns import SparseColumn, values_at
from videoarray._expressions.decoded_rows import decoded_rows
from videoarray._expressions.requests import DueTimes, RowRequest, RowsWithStatus
from videoarray._model.identity import frames_id, token_of
from videoarray._model.index import Ints
from videoarray._model.lazy import cached_property
from videoarray._planning.selecting import Crop, Numbers, as_array
from videoarray._reading import packet_checksums
from videoarray._reading.frame_reader import Reader, task_name
from videoarray._reading.opened_video import Video
from videoarray._reading.reader_spec import ReaderSpec

Fields = dict[str, Any]  # values for some fields of a node, as `dataclasses.replace` takes them

BATCH_BYTES = 2**24  # of the batches in which a node makes its rows
MOST_BATCH_ROWS = 32


@dataclass(frozen=True)
class FingerprintContext:
    """What a node must know of the whole expression to give its fingerprint."""

    hasher: Hasher
    origin_token: str  # of the video that labels the result
    has_several_videos: bool
    may_read: bool  # packets of large files, and the values of lazy operands


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Expression(ABC):
    """A node, and with it all the nodes under it. Two with the same `token` have the same values."""

    stored_name: ClassVar[str]  # stands for the kind of node in fingerprints, which stores record
    is_plain_video: ClassVar[bool] = False  # all the frames of one video, with nothing done to them
    has_rows: ClassVar[bool] = True  # False for a node that has no axis of time
    is_costly: ClassVar[bool] = False  # tasks that need the same rows of it share them, and make them once
    is_streamed: ClassVar[bool] = (
        False  # a row may need more frames than fit in memory, so it takes them in turn
    )

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    token: str
    operands: tuple["Expression", ...] = ()
    axis: int = 0  # of time
    masked: bool = False  # its values are masked arrays

    # The labels of its rows. A node that is made from no video has none.
    labelled_by: "Origin | None" = None
    frames: Any = None  # for each row, the number of the frame that labels it
    times: Any = None  # for each row, if they are not those of its frame
    absent: Any = None  # for each row, True if a masked frame number chose it, so that it has no frame
    reach: tuple[int, int] = (0, 0)  # how many frames before and after that frame go into a row

    def __len__(self) -> int:
        return self.shape[self.axis]

    def __bool__(self) -> bool:
        return True

    @abstractmethod
    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        """All that decides the values of these rows, besides its shape, its dtype and its operands.

        It is the same in every process and wherever the videos lie. The code of the user's functions is left
        out, since a job records that apart: see `hash_functions`.
        """

    @abstractmethod
    def relabelled(
        self, operands: tuple["Expression", ...], preferred: Sequence["Expression"]
    ) -> "Expression":
        """The same node on these operands, with its rows labelled by the video of the `preferred` ones."""

    def hash_functions(self, hasher: Hasher) -> None:
        """Add the code of any functions that it calls to the hash of a job's code."""
        return

    def operand_rows(self, rows: Numbers) -> Numbers:
        """The rows of its operands that go into these rising rows of its own."""
        return rows

    def fields_for_task(self, rows: Numbers, is_precomputed: bool) -> Fields:
        """The fields of a smaller copy, for a task that needs only these rows.

        If the node `is_precomputed`, the task gets its values from other tasks.
        """
        return {
            "frames": self._column_for_task(self.frames, rows),
            "times": self._column_for_task(self.times, rows),
            "absent": self._column_for_task(self.absent, rows),
        }

    def fields_for_scheduler(self, is_precomputed: bool) -> Fields:
        """The fields of a copy for a cluster's scheduler, which plans tasks but reads nothing."""
        return {}

    def without_selection(self, rows: Numbers) -> tuple["Expression", Numbers]:
        """For a selection, the node that it selects from and which of its rows these are. Else no change."""
        return self, rows

    def without_widening(self) -> "Expression":
        """The node before any casts that change no value, such as uint8 to float32."""
        return self

    @property
    def dashboard_name(self) -> str | None:
        """A word for what it does, for the names of dask's tasks.

        None if it only selects from its operand.
        """
        return self.stored_name.lower()

    @property
    def is_lazy(self) -> bool:
        """True for an operand whose values have yet to be computed, such as a dask array."""
        return False

    @property
    def is_cheap(self) -> bool:
        """True if it takes no arithmetic, so that it is sooner made twice than kept."""
        return True

    @property
    def origin(self) -> "Origin":
        """The video whose frames label the rows."""
        assert self.labelled_by is not None
        return self.labelled_by

    @property
    def video_of_origin(self) -> Video | None:
        """The opened video whose frames label the rows. None if an array does."""
        origin = self.origin
        return origin.video if isinstance(origin, Read) else None

    @property
    def replaced_times(self) -> Any:
        """The time of each row, if the user has put other times in place of the video's. Else None."""
        return self.times

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], *self.shape[self.axis + 1 :])

    @cached_property
    def row_bytes(self) -> int:
        return max(1, math.prod(self.row_shape) * self.dtype.itemsize)

    @property
    def batch_rows(self) -> int:
        """How many rows it makes at once, unless whoever asks for them has a size of its own."""
        return max(1, min(MOST_BATCH_ROWS, BATCH_BYTES // self.row_bytes))

    def shape_with(self, row_count: int) -> tuple[int, ...]:
        """The shape of so many of its rows."""
        if not self.has_rows:
            return self.shape
        return (*self.shape[: self.axis], row_count, *self.shape[self.axis + 1 :])

    def _column_for_task(self, column: Any, rows: Numbers) -> Any:
        """The column with values for just these rows, if that makes it smaller."""
        if column is None or isinstance(column, range) or len(rows) == len(self):
            return column
        return SparseColumn(as_array(rows), values_at(column, rows))


class Evaluator(Protocol):
    """What a node can ask of the evaluator while that plans."""

    def batches_of(self, node: Expression, groups: Sequence[Ints], due: DueTimes) -> Iterator[RowsWithStatus]:
        """A batch of an operand for each group of its rows. `due` has a time for each group.

        The batches may be changed. None may be taken until planning is over.
        """

    def rows_of(self, node: Expression, rows: Ints, due: DueTimes) -> Iterator[RowsWithStatus]:
        """As `batches_of`, but each row comes alone and has a time of its own. They must not be changed."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Producer(Expression):
    """A node that makes its rows by itself: see Note [Nodes]."""

    @abstractmethod
    def make_rows(self, request: RowRequest, evaluator: Evaluator) -> Iterator[RowsWithStatus]:
        """The rows that are asked for, in batches of any size.

        It asks the evaluator for its operands' rows at once, but does no work until a batch is taken.
        """


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Origin(Producer):
    """A leaf that can label rows: all the frames of a video, or of an array that is taken for one.

    Its `times` are NaN if it has none.
    """

    is_plain_video = True
    is_costly = True

    name: tuple[str, str]  # the same for one video, whatever its options. Messages give the first part.

    @property
    @abstractmethod
    def keyframes(self) -> Ints:
        """The frames at which reading can start without any work on earlier ones."""

    @property
    @abstractmethod
    def chunk_boundaries(self) -> Ints:
        """The first frame of each chunk of its dask array, and then its length."""

    @property
    @abstractmethod
    def segment_starts(self) -> Sequence[int]:
        """The first frame of each recording that was joined into it. Clips do not cross those."""

    @abstractmethod
    def sources_of(self, frames: Ints) -> Any:
        """For each of the frames, the name of the file that holds it."""

    @abstractmethod
    def task_name(self, action: str, *parts: object) -> str:
        """A name for a dask task that reads it, which ends in a hash of itself and the `parts`."""

    def threads_for_long_pass(self, cores: int) -> int:
        """How many threads to give a reading that has `cores` to itself for many frames."""
        return cores

    def relabelled(self, operands: tuple[Expression, ...], preferred: Sequence[Expression]) -> Expression:
        return self

    @property
    def origin(self) -> "Origin":
        return self

    @property
    def replaced_times(self) -> None:
        return None

    @cached_property
    def safe_boundaries(self) -> Ints:
        """The first boundary of its chunks, and those at which decoding can start."""
        at_keyframes = np.intersect1d(self.chunk_boundaries, self.keyframes)
        return np.union1d(at_keyframes, self.chunk_boundaries[0])

    @cached_property
    def longest_chunk(self) -> int:
        return int(np.diff(self.chunk_boundaries).max())

    @cached_property
    def longest_gop(self) -> int:
        """The number of frames in its longest GOP. Short GOPs count as the chunk that they make up."""
        return int(np.diff(self.safe_boundaries, append=self.chunk_boundaries[-1]).max())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Read(Origin):
    """All the frames of a video that is read from files."""

    stored_name = "Read"

    spec: ReaderSpec
    owner: Any  # the `Video`, or a `VideoArray` that pickles in its place; None in a task
    boundaries: Ints | None  # of its chunks

    @classmethod
    def of(cls, video: Video, boundaries: Ints | None = None, owner: Any = None) -> "Read":
        has_users_times = video.options.timestamps is not None
        return cls(
            shape=video.shape,
            dtype=video.dtype,
            token=token_of(video.reader.token, has_users_times and video.times.tobytes()),
            frames=range(len(video)),
            times=video.times,
            spec=ReaderSpec(video.reader, 0, len(video) - 1),
            owner=video if owner is None else owner,
            name=(video.name, token_of([stream.source.token for stream in video.streams])),
            boundaries=boundaries,
        )

    def make_rows(self, request: RowRequest, evaluator: Evaluator) -> Iterator[RowsWithStatus]:
        return self.cropped_rows(request, crop=())

    def cropped_rows(self, request: RowRequest, crop: Crop) -> Iterator[RowsWithStatus]:
        """As `make_rows`, with just this part of each frame."""
        batch_size = self.batch_rows
        if self.boundaries is not None:
            batch_size = min(batch_size, self.longest_chunk)
        return decoded_rows(self.reader, request, crop, batch_size)

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        video = self.video
        parts: list[Any] = [
            frames_id(video.content_hash, video.indexes, video.options.pixels),
            context.hasher.of(video.times),
            # With one video, the status of the saved rows tells all that the error policy could.
            video.options.errors if context.has_several_videos else False,
        ]
        # A job keeps checksums of its own video as it goes, so only those of others are read now.
        if context.may_read and self.token != context.origin_token and len(rows):
            parts += [spans for *_, spans in packet_checksums.checksums_of(video.reader, rows)]
        return parts

    def fields_for_task(self, rows: Numbers, is_precomputed: bool) -> Fields:
        first, last = (int(rows[0]), int(rows[-1])) if len(rows) else (0, 0)
        fields = super().fields_for_task(rows, is_precomputed)
        fields["spec"] = ReaderSpec(self.reader, first, last)
        fields["owner"] = None
        if self.boundaries is not None:  # those of the chunks that hold the frames
            start, stop = self.boundaries.searchsorted([first, last], "right")
            fields["boundaries"] = self.boundaries[start - 1 : stop + 1]
        return fields

    def fields_for_scheduler(self, is_precomputed: bool) -> Fields:
        times = values_at(self.times, range(len(self)))
        return {"owner": None, "times": SparseColumn(np.arange(len(self)), times)}  # that pickles packed

    def sources_of(self, frames: Ints) -> Any:
        names, _ = self.reader.locate_each(frames)
        return names

    def task_name(self, action: str, *parts: object) -> str:
        return task_name(action, self.reader, *parts)

    def threads_for_long_pass(self, cores: int) -> int:
        return self.reader.threads_for_long_pass(cores)

    @property
    def keyframes(self) -> Ints:
        return self.reader.safe_keyframes

    @property
    def segment_starts(self) -> Sequence[int]:
        return self.reader.starts

    @property
    def video(self) -> Video:
        video: Video = getattr(self.owner, "_video", self.owner)
        return video

    @property
    def reader(self) -> Reader:
        return self.spec.reader

    @property
    def chunk_boundaries(self) -> Ints:
        return self.video.chunk_boundaries("auto") if self.boundaries is None else self.boundaries
