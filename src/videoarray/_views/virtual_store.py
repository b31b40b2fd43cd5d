"""Write a small Zarr store whose array ``frames`` is the video itself. _stores/FORMATS.md describes it."""

import json
import math
import os
import posixpath
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding.stream import Stream
from videoarray._io import files
from videoarray._io.checksums import WholeFile
from videoarray._io.overwriting import check_not_an_input
from videoarray._io.place import Place
from videoarray._model.dates import date_attributes, dates_of
from videoarray._model.entries import JsonObject
from videoarray._model.identity import digest_of
from videoarray._model.options import StoreLike
from videoarray._reading.opened_video import Video
from videoarray._runtime.look_ahead import map_in_order
from videoarray._scanning import reuse
from videoarray._stores import saved_index, zarr_files
from videoarray._stores.frame_cache import DIMENSIONS, INDEXES
from videoarray._stores.zarr_files import ArrayMetadata, GroupMetadata, Metadata
from videoarray._views.labelled import attributes_of
from videoarray._views.virtual_sources import folder_of

FORMAT_VERSION = 1
CODEC = "videoarray.frames"
KIND = "virtual"  # in the store's attribute ``videoarray``
CHUNK_BYTES = 2**27  # of decoded frames, unless one GOP has more
MOST_CHUNK_BYTES = 2**31
CONCURRENT_REQUESTS = 16


@dataclass(frozen=True)
class CodecConfiguration:
    """What the codec of the array ``frames`` needs to find the video and to decode it."""

    sources: list[tuple[str, str | None]]  # each file's name, and its path from the folder of the store
    id: str  # a hash of the files' origins and indexes
    stream: int | None
    pixels: list[Any]  # the fields of `Pixels`, in order
    errors: str

    @classmethod
    def from_json(cls, configuration: JsonObject) -> Self:
        stream, pixels, errors = configuration["options"]
        sources = [(name, relative_path) for name, relative_path in configuration["sources"]]
        return cls(sources, configuration["id"], stream, pixels, errors)

    def to_json(self) -> JsonObject:
        return {
            "format_version": FORMAT_VERSION,
            "sources": [list(source) for source in self.sources],
            "id": self.id,
            "options": [self.stream, self.pixels, self.errors],
        }


class _Coordinate(NamedTuple):
    """An array of the store with one value for each frame."""

    values: NDArray[Any]
    attributes: JsonObject


def write(video: Video, store: StoreLike) -> None:
    """Write the virtual store of a video, at a place that is empty or holds an earlier one."""
    place = video.places[0].beside(store, video.options.storage_options)
    _check(video, place)
    chunk_length = _chunk_length(video)
    streams = [_fully_checksummed(stream) for stream in video.checksummed]

    if zarr_files.read_record(place):
        for name in ("frames", INDEXES, "datetime"):
            files.remove(place / name)
    record = {"videoarray": json.dumps({"kind": KIND, "format_version": FORMAT_VERSION})}
    if not place.store or place.store.supports_deletes:  # so that an interrupted write can be redone
        GroupMetadata.new(record, {}).write(place)

    members: dict[str, Metadata] = {INDEXES: saved_index.folder_metadata()}
    members[INDEXES].write(place / INDEXES)
    coordinates = _coordinates(video)
    members |= _write_coordinates(place, coordinates)
    members |= _write_indexes(place, streams, video.options.stream)
    frames = _frames_metadata(video, place, streams, chunk_length, list(coordinates))
    _write_frames(place / "frames", frames)
    members["frames"] = frames
    GroupMetadata.new(attributes_of(video) | record, members).write(place)


def _check(video: Video, place: Place) -> None:
    """Raise if no virtual store can stand for this video, or if the place holds anything else."""
    if video.is_series:
        raise ValueError(
            f"{video.name}: a virtual store cannot stand for a series of image files. Pass frame_cache= "
            "for a Zarr store of their frames."
        )
    for file in video.places:
        if file.has_query or file.holder is not None:
            raise ValueError(
                f"{file}: a store names its video by a path or a URL without a query. Save the video beside "
                f"the store."
            )
    check_not_an_input(video.places, place)
    if zarr_files.read_record(place).get("kind") != KIND and files.children(place):
        raise FileExistsError(
            f"{place} holds something that to_virtual_zarr did not write. Give a new place."
        )


def _fully_checksummed(stream: Stream) -> Stream:
    """The stream with checksums of its whole file. The store promises every frame, so every byte counts."""
    source = stream.source
    if not source.checksums.is_whole:
        source = replace(source, checksums=WholeFile(source.read, source.size).finish())
    return Stream(source, stream.index)  # of a TIFF, the store keeps the index of just its plane


def _chunk_length(video: Video) -> int:
    """The frames in a chunk: a multiple of the usual GOP, so that a regular video's begin at keyframes."""
    gop_lengths = np.diff(video.reader.safe_keyframes, append=len(video))
    lengths, counts = np.unique(gop_lengths, return_counts=True)
    usual_length = int(lengths[(lengths * counts).argmax()])  # that of the GOPs which hold most frames
    usual_length = min(usual_length, max(1, MOST_CHUNK_BYTES // video.frame_bytes))
    gop_count = max(1, CHUNK_BYTES // (usual_length * video.frame_bytes))
    return min(len(video), gop_count * usual_length)


def _coordinates(video: Video) -> dict[str, _Coordinate]:
    """The arrays ``time`` and ``frame``, and ``datetime`` if the video's times were given as dates."""
    coordinates = {
        "time": _Coordinate(video.times, {"units": "s"}),
        "frame": _Coordinate(np.arange(len(video)), {}),
    }
    if video.options.first_date:
        first_date, time_zone = video.options.first_date
        dates = dates_of(video.times, first_date)
        coordinates["datetime"] = _Coordinate(dates.view(np.int64), date_attributes(time_zone))
    return coordinates


def _write_coordinates(place: Place, coordinates: dict[str, _Coordinate]) -> dict[str, Metadata]:
    """Write each coordinate as an array of one chunk, and return their metadata by name."""
    separator = zarr_files.separator_for(place)
    members: dict[str, Metadata] = {}
    for name, (values, attributes) in coordinates.items():
        metadata = ArrayMetadata.new([len(values)], values.dtype.name, ["time"], separator)
        metadata = metadata.with_attributes(attributes)
        zarr_files.write_array(place / name, metadata, [values])
        members[name] = metadata
    return members


def _write_indexes(place: Place, streams: Sequence[Stream], stream_number: int | None) -> dict[str, Metadata]:
    """Save the index of each of the video's files, and return the metadata of what was written, by path."""
    members: dict[str, Metadata] = {}
    for file_number, stream in enumerate(streams):
        path = f"{INDEXES}/{file_number}"
        metadata = reuse.index_metadata(place / path, stream, stream_number)
        saved_index.save(place / path, stream.index, metadata)
        members[path] = metadata.group
        members[f"{path}/{saved_index.TABLES}"] = metadata.tables
    return members


def _frames_metadata(
    video: Video, place: Place, streams: Sequence[Stream], chunk_length: int, coordinate_names: list[str]
) -> ArrayMetadata:
    """The metadata of the array ``frames`` in the store at `place`. Its only codec decodes the video."""
    configuration = CodecConfiguration(
        sources=[(file.name, _relative_path(file, folder_of(place))) for file in video.places],
        id=digest_of(*((stream.source.content.origin, stream.index.digest) for stream in streams)),
        stream=video.options.stream,
        pixels=list(astuple(video.options.pixels)),
        errors=video.options.errors,
    )
    dimensions = DIMENSIONS[: len(video.shape)]
    separator = zarr_files.separator_for(place)
    metadata = ArrayMetadata.new(video.shape, video.dtype.name, dimensions, separator, chunk_length)
    # xarray knows ``time`` as a coordinate by its name, and the others from this attribute.
    other_coordinates = " ".join(name for name in coordinate_names if name != "time")
    attributes = attributes_of(video) | {"coordinates": other_coordinates}
    return metadata.with_only_codec(CODEC, configuration.to_json()).with_attributes(attributes)


def _write_frames(array: Place, metadata: ArrayMetadata) -> None:
    """Write the array ``frames``. Each of its chunks holds only the number of its first frame, as text."""
    metadata.write(array)
    frame_count = metadata.shape[0]
    chunk_length = metadata.chunk_shape[0]

    def write_chunk(number: int) -> None:
        name = zarr_files.chunk_name(number, len(metadata.shape), metadata.separator)
        files.put(array / name, b"%d" % (number * chunk_length))

    chunk_count = math.ceil(frame_count / chunk_length)
    threads = 1 if array.local else CONCURRENT_REQUESTS
    list(map_in_order(write_chunk, range(chunk_count), threads))


def _relative_path(file: Place, folder: Place | None) -> str | None:
    """The path from the folder that holds the store to the file, if they are on one disk, host or bucket."""
    if folder is None or folder.local != file.local or "::" in file.url:
        return None
    if file.local:
        return _relative_local_path(file, folder)
    if _protocol_and_host(file) != _protocol_and_host(folder):
        return None
    return posixpath.relpath(_without_protocol(file), _without_protocol(folder))


def _relative_local_path(file: Place, folder: Place) -> str | None:
    """The path with slashes, or None on another drive. Only links that are folders are resolved."""
    file_drive, _ = os.path.splitdrive(file.url)
    folder_drive, _ = os.path.splitdrive(folder.url)
    if file_drive != folder_drive:
        return None
    file_path = os.path.join(os.path.realpath(os.path.dirname(file.url)), file.basename)
    return os.path.relpath(file_path, os.path.realpath(folder.url)).replace(os.sep, "/")


def _protocol_and_host(place: Place) -> list[str]:
    return place.name.split("/")[:3]


def _without_protocol(place: Place) -> str:
    """``/host/path`` for ``protocol://host/path``."""
    _, _, host_and_path = place.name.rpartition("://")
    return f"/{host_and_path}"
