"""A small Zarr store in which the video itself is the array ``frames``. _stores/FORMATS.md describes it."""

import json
import math
import os
import posixpath
from dataclasses import astuple, replace

import numpy as np

from videoarray._decoding.stream import Stream
from videoarray._io import files
from videoarray._io.checksums import WholeFile
from videoarray._io.place import Place
from videoarray._model.dates import date_attributes, dates_of
from videoarray._model.identity import digest_of
from videoarray._model.options import StoreLike
from videoarray._reading.opened_video import Video
from videoarray._runtime.look_ahead import map_in_order
from videoarray._scanning import reuse
from videoarray._stores import saved_index, zarr_files
from videoarray._stores.frame_cache import DIMENSIONS, INDEXES
from videoarray._stores.zarr_files import Node
from videoarray._views.labelled import attributes_of
from videoarray._views.virtual_sources import folder_of

FORMAT_VERSION = 1
CODEC = "videoarray.frames"
CHUNK_BYTES, MOST_CHUNK_BYTES = 2**27, 2**31
REQUESTS = 16


def write(video: Video, store: StoreLike) -> None:
    place = video.places[0].beside(store, video.options.storage_options)
    _check(video, place)
    separator = zarr_files.separator_for(place)
    length = len(video)
    size = _chunk_length(video)
    streams = [_fully_checksummed(stream) for stream in video.checksummed]
    if zarr_files.read_record(place):
        for name in ("frames", INDEXES, "datetime"):
            files.remove(place / name)
    record = {"videoarray": json.dumps({"kind": "virtual", "format_version": FORMAT_VERSION})}
    if not place.store or place.store.supports_deletes:  # so that an interrupted write can be redone
        zarr_files.write_node(place, zarr_files.group_node(record, {}))

    columns = {"time": (video.times, {"units": "s"}), "frame": (np.arange(length), {})}
    if first := video.options.first_date:
        columns["datetime"] = dates_of(video.times, first[0]).view(np.int64), date_attributes(first[1])
    members: Node = {INDEXES: saved_index.folder_node()}
    zarr_files.write_node(place / INDEXES, members[INDEXES])
    for name, (values, attributes) in columns.items():
        members[name] = zarr_files.array_node([length], values.dtype.name, ["time"], separator) | {
            "attributes": attributes
        }
        zarr_files.write_array(place / name, members[name], [values])
    for number, stream in enumerate(streams):
        nodes = reuse.nodes_of(home := place / f"{INDEXES}/{number}", stream, video.options.stream)
        members[f"{INDEXES}/{number}"], members[f"{INDEXES}/{number}/{saved_index.TABLES}"] = nodes
        saved_index.save(home, stream.index, *nodes)

    configuration = {
        "format_version": FORMAT_VERSION,
        "sources": [[file.name, _relative(file, folder_of(place))] for file in video.places],
        "id": digest_of(*((stream.source.content.origin, stream.index.digest) for stream in streams)),
        "options": [video.options.stream, list(astuple(video.options.pixels)), video.options.errors],
    }
    frames = zarr_files.array_node(
        video.shape, video.dtype.name, DIMENSIONS[: len(video.shape)], separator, size
    )
    frames["codecs"] = [{"name": CODEC, "configuration": configuration}]
    frames["attributes"] = attributes_of(video) | {"coordinates": " ".join(list(columns)[1:])}
    zarr_files.write_node(place / "frames", frames)

    def write_chunk(number: int) -> None:
        files.put(
            place / "frames" / zarr_files.chunk_name(number, len(video.shape), separator),
            b"%d" % (number * size),
        )

    list(map_in_order(write_chunk, range(math.ceil(length / size)), 1 if place.local else REQUESTS))
    zarr_files.write_node(
        place, zarr_files.group_node(attributes_of(video) | record, members | {"frames": frames})
    )


def _check(video: Video, place: Place) -> None:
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
    files.check_spared(video.places, place)
    if zarr_files.read_record(place).get("kind") != "virtual" and files.children(place):
        raise FileExistsError(
            f"{place} holds something that to_virtual_zarr did not write. Give a new place."
        )


def _fully_checksummed(stream: Stream) -> Stream:
    """Every frame is promised, so every byte must be known."""
    source = stream.source
    if not source.checksums.is_whole:
        source = replace(source, checksums=WholeFile(source.read, source.size).finish())
    return Stream(source, stream.index)  # of a TIFF, the store keeps the index of just its plane


def _chunk_length(video: Video) -> int:
    """A number of the usual GOPs, so that each chunk of a regular video begins at a keyframe."""
    lengths, counts = np.unique(np.diff(video.reader.safe_keyframes, append=len(video)), return_counts=True)
    gop = min(int(lengths[(lengths * counts).argmax()]), max(1, MOST_CHUNK_BYTES // video.frame_bytes))
    return min(len(video), gop * max(1, CHUNK_BYTES // (gop * video.frame_bytes)))


def _relative(file: Place, folder: Place | None) -> str | None:
    """The way from the folder that holds the store to the file, if they are on one disk, host or bucket."""
    if folder is None or folder.local != file.local or "::" in file.url:
        return None
    if file.local:
        is_one_disk = os.path.splitdrive(file.url)[0] == os.path.splitdrive(folder.url)[0]
        own = os.path.join(os.path.realpath(os.path.dirname(file.url)), file.basename)
        return (
            os.path.relpath(own, os.path.realpath(folder.url)).replace(os.sep, "/") if is_one_disk else None
        )
    if file.name.split("/")[:3] != folder.name.split("/")[:3]:
        return None
    return posixpath.relpath(*("/" + place.name.split("://")[-1] for place in (file, folder)))
