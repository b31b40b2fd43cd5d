"""The records in a store of results: of the store itself, its job, the job's code, and its joins.

Each class becomes JSON, and comes from it, only in its `to_json` and `from_json`. FORMATS.md lists the keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from videoarray._model.entries import JsonObject, SavedRanges, TableEntry, VideoEntry
from videoarray._model.identity import Identity
from videoarray._model.pieces import Schema, schema_from_json, schema_to_json

KIND = "results"
FORMAT_VERSION = 3
READER_VERSION = 2  # raise it when a fix changes the pixels of any file

Hashes = dict[str, str]  # of the user's functions and of the values that they refer to, by name


TIMES = "set of timestamps"  # the name of a parameter


@dataclass(frozen=True)
class JobParameters:
    """What must stay the same for a job to be resumed, such as its selection of frames.

    Each value is plain JSON, under the name by which an error calls it. Which names there are depends on the
    job, and on the release that began it.
    """

    values: Mapping[str, Any] = field(default_factory=dict)

    @property
    def function(self) -> str:
        """``"map_frames"`` or ``"map_videos"``."""
        return str(self.values["function"])

    @property
    def first_date(self) -> Sequence[Any] | None:
        """The date and time zone of the first frame, if the result of `map_frames` has dates."""
        return self.values.get("first date")

    @property
    def has_times(self) -> bool:
        """False if `map_frames` was given an array without times."""
        return self.values.get(TIMES, "") is not None

    def __or__(self, other: "JobParameters") -> "JobParameters":
        return JobParameters({**self.values, **other.values})

    def missing_from(self, other: "JobParameters") -> "JobParameters":
        """Those of these parameters for which `other` has no value."""
        return JobParameters({name: value for name, value in self.values.items() if name not in other.values})

    def first_difference(self, recorded: "JobParameters") -> str | None:
        """The name of the first that has another value in `recorded`. One that is absent there fits any."""
        for name, value in self.values.items():
            if recorded.values.get(name, value) != value:
                return name
        return None

    def to_json(self) -> JsonObject:
        return dict(self.values)


@dataclass(frozen=True)
class CodeRecord:
    """The user's code, as a store knows it. Version 0.3.0 recorded only the hashes."""

    hashes: Hashes
    python: str | None  # the minor version whose bytecode was hashed
    batch_sizes: Mapping[str, Any] | None  # the arguments that shape batches, by function

    def to_json(self) -> JsonObject:
        return {"code": self.hashes, "python": self.python, "batch_sizes": self.batch_sizes}

    @classmethod
    def from_json(cls, stored: JsonObject) -> "CodeRecord":
        return cls(stored["code"], stored.get("python"), stored.get("batch_sizes"))


@dataclass(frozen=True)
class JobRecord:
    """The job for which a store was claimed."""

    parameters: JobParameters
    identity: Identity | None = None  # of the video of `map_frames`
    attributes: JsonObject | None = None  # of the result of `map_frames`, to show before that is finished
    code: CodeRecord | None = None  # formats 1 and 2 recorded none

    def to_json(self) -> JsonObject:
        stored: JsonObject = {"job": self.parameters.to_json()}
        if self.identity is not None:
            stored["identity"] = {name: value for name, value in self.identity._asdict().items() if value}
        if self.attributes is not None:
            stored["attributes"] = self.attributes
        if self.code is None:
            stored["code"] = None
        else:  # a key that an earlier release left out stays out, since its absence marks that release
            stored |= {key: value for key, value in self.code.to_json().items() if value is not None}
        return stored

    @classmethod
    def from_json(cls, stored: JsonObject) -> "JobRecord":
        identity = None
        if "identity" in stored:
            fields = {name: value for name, value in stored["identity"].items() if name in Identity._fields}
            identity = Identity(**fields)
        return cls(
            parameters=JobParameters(stored["job"]),
            identity=identity,
            attributes=stored.get("attributes"),
            code=None if stored.get("code") is None else CodeRecord.from_json(stored),
        )


@dataclass(frozen=True)
class StoreRecord:
    """The record in a store's root: whose the store is, and what its arrays hold."""

    job: JobRecord
    claim: str  # a random name that tells this job from an earlier one in the same place
    variables: Sequence[str]  # the arrays that the library wrote
    complete: bool = False  # every video in the table has its rows in the arrays, or an error
    joins: int = 0
    rewrites: int = 0  # how many of those joins took rows away
    format_version: int = FORMAT_VERSION
    reader_version: int | None = READER_VERSION  # version 0.1.0 recorded none
    started_in: int | None = None  # the earlier format in which the store was begun, if any
    # The first join in today's format adds these three.
    schema: Schema | None = None
    blank_chunks: Mapping[str, list[int]] | None = None  # by variable, the chunks that are all zeros
    sizes: Mapping[str, int] | None = None  # the length of each dimension that comes first in a variable

    def size_of(self, dimension: str, default: int = 0) -> int:
        return (self.sizes or {}).get(dimension, default)

    def blank_chunks_of(self, variable: str) -> list[int]:
        return (self.blank_chunks or {}).get(variable, [])

    def to_json(self) -> JsonObject:
        stored: JsonObject = {"kind": KIND, "format_version": self.format_version}
        if self.reader_version is not None:
            stored["reader_version"] = self.reader_version
        stored |= {
            "claim": self.claim,
            "variables": self.variables,
            "complete": self.complete,
            "joins": self.joins,
            "rewrites": self.rewrites,
        }
        stored |= self.job.to_json()
        optional = {
            "started_in": self.started_in,
            "schema": None if self.schema is None else schema_to_json(self.schema),
            "blank": self.blank_chunks,
            "sizes": self.sizes,
        }
        return stored | {key: value for key, value in optional.items() if value is not None}

    @classmethod
    def from_json(cls, stored: JsonObject) -> "StoreRecord":
        return cls(
            job=JobRecord.from_json(stored),
            claim=str(stored["claim"]),
            variables=stored["variables"],
            complete=stored["complete"],
            joins=int(stored["joins"]),
            rewrites=stored["rewrites"],
            format_version=stored["format_version"],
            reader_version=stored.get("reader_version"),
            started_in=stored.get("started_in"),
            schema=schema_from_json(stored["schema"]) if "schema" in stored else None,
            blank_chunks=stored.get("blank"),
            sizes=stored.get("sizes"),
        )


@dataclass(frozen=True)
class CodeChange:
    """A later run's record of its code, written where the store's record no longer described that."""

    code: CodeRecord
    changed: list[str]  # the names of what differed. Only ``resume="force"`` goes on if there are any.
    parameters: JobParameters  # that the store lacked until then
    kept: Mapping[str, SavedRanges] | None = None  # by a video's id, the rows of the code before the change

    def to_json(self) -> JsonObject:
        stored = self.code.to_json() | {"changed": self.changed, "terms": self.parameters.to_json()}
        if self.kept is not None:
            stored["kept"] = self.kept
        return stored

    @classmethod
    def from_json(cls, stored: JsonObject) -> "CodeChange":
        parameters = JobParameters(stored["terms"])
        return cls(CodeRecord.from_json(stored), stored["changed"], parameters, stored.get("kept"))


class VideoListing(NamedTuple):
    """The videos that one run of `map_videos` has set out to do. It is deleted once that run has finished."""

    videos: Sequence[VideoEntry]
    is_finished: bool = False  # only in format 2, which kept the listing of the last run

    def to_json(self) -> JsonObject:
        return {"videos": [video.to_json() for video in self.videos]}

    @classmethod
    def from_json(cls, stored: JsonObject) -> "VideoListing":
        """A listing that is garbled, or was deleted just now, has no videos."""
        return cls([VideoEntry.from_json(video) for video in stored.get("videos", ())])


class JoinRecord(NamedTuple):
    """What goes into one join. It is written before any array, and all runs then follow it."""

    piece_names: Sequence[str]
    table: list[TableEntry]
    kept_rows: dict[str, int]  # for each dimension that grows, how many of the stored rows stay
    variables: Sequence[str]

    def to_json(self) -> JsonObject:
        return {
            "pieces": self.piece_names,
            **table_to_json(self.table),
            "kept": self.kept_rows,
            "variables": self.variables,
        }

    @classmethod
    def from_json(cls, stored: JsonObject) -> "JoinRecord":
        """The record of an earlier format has no table and keeps no rows."""
        table = table_from_json(stored) or []
        return cls(stored.get("pieces", ()), table, stored.get("kept", {}), stored.get("variables", ()))


def table_to_json(table: Sequence[TableEntry]) -> JsonObject:
    """A table of videos, as the part of a record that holds it."""
    return {"videos": [entry.to_json() for entry in table]}


def table_from_json(stored: JsonObject) -> list[TableEntry] | None:
    """The table of videos in a record, or None if it has none."""
    if "videos" not in stored:
        return None
    return [TableEntry.from_json(entry) for entry in stored["videos"]]
