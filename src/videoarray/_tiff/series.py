"""The axes of a TIFF by tifffile's series, and by the descriptions that ImageJ and tifffile write.

A dialect is one program's way to put metadata into a TIFF. tifffile's series answers for every dialect that
has no module here. Files of ImageJ and of tifffile itself are read from their descriptions, because their
series give up on a file that is cut short, and leave its channels unnamed.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from videoarray._decoding.tiff import TiffReader, array_in
from videoarray._decoding.tiff_pages import DamagedImage
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.index import Ints
from videoarray._tiff.labels import SECONDS, Labels, Sizes, as_float, named_sizes, unravel
from videoarray._tiff.listing import Listing, StoredArray

# tifffile's flags that are not a dialect, or whose metadata has been read already and has named no axes.
PLAIN_FLAGS = {"shaped", "multipage", "subifd", "micromanager", "ome"}
MOST_USUAL_CHANNELS = 4


def has_dialect(tiff: TiffReader) -> bool:
    """True if tifffile recognises metadata in the file, so that its series may name axes."""
    return bool(tiff.head.flags - PLAIN_FLAGS)


def series_labels(tiff: TiffReader, listing: Listing, page_count: int) -> Labels:
    """Label the pages by the axes of tifffile's first series."""
    if listing.has_loop:  # tifffile would follow it for ever
        raise DamagedImage(f"{tiff.name}: this TIFF is damaged: its pages link in a loop.")
    tiff.file.is_lsm = tiff.head.is_lsm  # `TiffReader` turned this off
    series = tiff.file.series[0]
    outer_ndim = series.ndim - series.keyframe.ndim  # the other axes lie within a page
    sizes = _checked_sizes(tiff.name, series.axes[:outer_ndim], series.shape[:outer_ndim])
    return Labels.of(unravel(np.arange(page_count), sizes))


def imagej_labels(metadata: dict[str, Any], page_count: int, samples_per_pixel: int) -> Labels:
    """Label the pages by ImageJ's description.

    A doubtful axis is taken for time if the file has a rate, or has channels that it does not show in
    colours.
    """
    sizes = _imagej_sizes(metadata, samples_per_pixel)
    step_seconds, is_step_guessed = _imagej_step(metadata)
    step: dict[str, Any] = {"step_seconds": step_seconds, "is_step_guessed": is_step_guessed}

    doubtful_axis = _imagej_doubtful_axis(metadata, sizes)
    is_shown_as_movie = doubtful_axis == "C" and metadata.get("mode") not in ("composite", "color")
    if doubtful_axis and (is_shown_as_movie or math.isfinite(step_seconds)):
        sizes = [("T" if axis == doubtful_axis else axis, size) for axis, size in sizes if axis != "T"]
        doubtful_axis = ""
    if not any(size > 1 and axis != "T" for axis, size in sizes):
        return Labels.time_series(page_count, **step)
    return Labels.of(unravel(np.arange(page_count), sizes), doubtful_axis=doubtful_axis, **step)


def _imagej_sizes(metadata: dict[str, Any], samples_per_pixel: int) -> Sizes:
    """The lengths of T, Z and C in pages, the slowest axis first."""
    counts = {
        "T": int(metadata.get("frames", 1)),
        "Z": int(metadata.get("slices", 1)),
        "C": int(metadata.get("channels", 1)),
    }
    # Bio-Formats calls R, G and B channels, although they lie in one page.
    if counts["C"] == samples_per_pixel and metadata.get("images") != math.prod(counts.values()):
        counts["C"] = 1
    fastest_first = str(metadata.get("order", "czt")).upper()
    if sorted(fastest_first) != list("CTZ"):
        fastest_first = "CZT"
    return [(axis, counts[axis]) for axis in reversed(fastest_first)]


def _imagej_step(metadata: dict[str, Any]) -> tuple[float, bool]:
    """The seconds from one time point to the next, or NaN, and whether that is a guess."""
    unit = str(metadata.get("tunit", "s")).lower()
    interval_seconds = as_float(metadata.get("finterval")) * SECONDS.get(unit, math.nan)
    if interval_seconds > 0:
        return interval_seconds, False
    playing_rate = as_float(metadata.get("fps"))  # it need not be the rate of the recording
    return (1 / playing_rate if playing_rate else math.nan), True


def _imagej_doubtful_axis(metadata: dict[str, Any], sizes: Sizes) -> str:
    """The axis that may really be time, or an empty string.

    tifffile calls the frames of a plain movie channels, and ImageJ calls them slices.
    """
    long_axes = {axis: size for axis, size in sizes if size > 1}
    if list(long_axes) == ["C"] and long_axes["C"] > MOST_USUAL_CHANNELS:
        return "C"
    if "Z" in long_axes and "T" not in long_axes and "spacing" not in metadata:
        return "Z"
    return ""


def with_described_times(labels: Labels, description: str) -> Labels:
    """Add the times and the step in tifffile's description of an array, where `imwrite` puts them."""
    if not array_in(description):
        return labels
    metadata = json.loads(description)
    planes = metadata["Plane"] if isinstance(metadata.get("Plane"), dict) else {}
    stamps = planes["DeltaT"] if isinstance(planes.get("DeltaT"), list) else []
    if len(stamps) >= len(labels) and "DeltaTUnit" not in planes:
        labels = replace(labels, times=np.array([as_float(stamp) for stamp in stamps[: len(labels)]]))
    unit = str(metadata.get("TimeIncrementUnit", "s"))
    return replace(
        labels,
        step_seconds=as_float(metadata.get("TimeIncrement")) * SECONDS.get(unit, math.nan),
        are_times_made_up=metadata.get("times_repaired") is True,
    )


def array_labels(name: Place, listing: Listing) -> Labels:
    """Label the frames of the arrays that tifffile wrote.

    Arrays that were appended follow each other in time.
    """
    are_all_in_arrays = len(listing) == sum(array.frame_count for array in listing.arrays)
    if are_all_in_arrays and all(_is_one_unnamed_page(array, listing) for array in listing.arrays):
        # Each is a few gray frames, or the samples of one frame.
        axes = {"T": np.cumsum(listing.samples == 0) - 1, "S": listing.samples}
        return Labels.of(axes, doubtful_axis="S" if len(listing.arrays) == 1 else "")

    array_sizes = [_outer_sizes(name, array) for array in listing.arrays]
    sizes_besides_time = {_without_time(sizes) for sizes in array_sizes}
    other_axes = [(axis, size) for sizes in sizes_besides_time for axis, size in sizes]
    if not any(size > 1 for _, size in other_axes):
        zeros = {axis: np.zeros(len(listing), np.int64) for axis, _ in other_axes}
        return Labels.of({"T": np.arange(len(listing))} | zeros)
    has_frames_outside = sum(array.frame_count for array in listing.arrays) < len(listing)
    if len(sizes_besides_time) > 1 or has_frames_outside:
        raise VideoError(
            f"{name}: it holds several arrays whose axes differ. Read it with tifffile, and save each as a "
            "stack of its own."
        )
    return Labels.of(_joined_along_time(listing, array_sizes))


def _without_time(sizes: Sizes) -> Sizes:
    return tuple((axis, size) for axis, size in sizes if axis != "T")


def _is_one_unnamed_page(array: StoredArray, listing: Listing) -> bool:
    """True if all frames of an array are samples of one page, and none of its axes has a name."""
    last_frame = array.first_frame + array.frame_count - 1
    is_one_page = listing.directories[array.first_frame] == listing.directories[last_frame]
    return bool(is_one_page) and set(array.axes) == {"Q"}


def _joined_along_time(listing: Listing, array_sizes: Sequence[Sizes]) -> dict[str, Ints]:
    """Each frame's number along each axis, where each array's T counts on from the array before it."""
    array_axes = []
    first_time_point = 0
    for array, sizes in zip(listing.arrays, array_sizes, strict=True):
        frames_in_file = min(array.frame_count, len(listing) - array.first_frame)
        axes = unravel(np.arange(frames_in_file), sizes)
        array_axes.append(axes | {"T": axes["T"] + first_time_point})
        first_time_point += dict(sizes).get("T", 1)
    return {axis: np.concatenate([axes[axis] for axes in array_axes]) for axis in array_axes[0]}


def _outer_sizes(name: Place, array: StoredArray) -> Sizes:
    """The array's axes and their lengths, but for the last ones, which lie within a frame."""
    outer_ndim = len(array.shape)
    while outer_ndim and math.prod(array.shape[:outer_ndim]) > array.frame_count:
        outer_ndim -= 1
    return _checked_sizes(name, array.axes[:outer_ndim], array.shape[:outer_ndim])


def _checked_sizes(name: Place, axes: str, shape: Sequence[int]) -> Sizes:
    """As `named_sizes`, but raise if several axes have no name, so that none can be taken for time."""
    sizes = named_sizes(axes, shape)
    if sizes is None:
        listed = " and ".join(f"{axis} (unnamed, {size})" for axis, size in zip(axes, shape, strict=True))
        raise VideoError(
            f"{name}: besides Y and X it has the axes {listed}, and does not say which is time. Save it "
            'again with tifffile, and name them, as in metadata={"axes": "TCYX"}.'
        )
    return sizes
