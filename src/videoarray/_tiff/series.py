"""The axes of a TIFF by tifffile's series, and by the descriptions that ImageJ and tifffile write.

A series answers for every dialect that has no module of its own. Those two are read from their descriptions
because their series give up on a file that is cut short, and leave its channels unnamed.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from videoarray._decoding.tiff import TiffReader, array_in
from videoarray._decoding.tiff_pages import Unreadable
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._tiff.labels import SECONDS, Labels, Sizes, named_sizes, number, unravelled
from videoarray._tiff.listing import Array, Listing

# tifffile's flags that are no dialect, or whose metadata has been read already and has named no axes.
PLAIN_FLAGS = {"shaped", "multipage", "subifd", "micromanager", "ome"}
MOST_USUAL_CHANNELS = 4


def has_dialect(tiff: TiffReader) -> bool:
    return bool(tiff.head.flags - PLAIN_FLAGS)


def of_series(tiff: TiffReader, listing: Listing, page_count: int) -> Labels:
    if listing.has_loop:  # tifffile would follow it for ever
        raise Unreadable(f"{tiff.name}: this TIFF is damaged: its pages link in a loop.")
    tiff.file.is_lsm = tiff.head.is_lsm
    series = tiff.file.series[0]
    outer = series.ndim - series.keyframe.ndim
    sizes = _sizes(tiff.name, series.axes[:outer], series.shape[:outer])
    return Labels.of(unravelled(np.arange(page_count), sizes))


def of_imagej(said: dict[str, Any], page_count: int, samples: int) -> Labels:
    counts = {
        axis: int(said.get(key, 1)) for axis, key in (("T", "frames"), ("Z", "slices"), ("C", "channels"))
    }
    # Bio-Formats calls R, G and B channels.
    if counts["C"] == samples and said.get("images") != math.prod(counts.values()):
        counts["C"] = 1
    order = str(said.get("order", "czt")).upper()
    sizes = [(axis, counts[axis]) for axis in (order[::-1] if sorted(order) == list("CTZ") else "TZC")]
    long_axes = [axis for axis, size in sizes if size > 1]

    step = number(said.get("finterval")) * SECONDS.get(str(said.get("tunit", "s")).lower(), math.nan)
    is_guessed = not step > 0
    if is_guessed:
        step = 1 / (number(said.get("fps")) or math.nan)  # it is a speed for playing
    timing: dict[str, Any] = {"step": step, "is_step_guessed": is_guessed}

    # tifffile calls the frames of a plain movie channels, and ImageJ calls them slices.
    doubtful_axis = ""
    if long_axes == ["C"] and counts["C"] > MOST_USUAL_CHANNELS:
        doubtful_axis = "C"
    elif "Z" in long_axes and "T" not in long_axes and "spacing" not in said:
        doubtful_axis = "Z"
    is_shown_as_movie = doubtful_axis == "C" and said.get("mode") not in ("composite", "color")
    if doubtful_axis and (is_shown_as_movie or math.isfinite(step)):
        sizes = [("T" if axis == doubtful_axis else axis, size) for axis, size in sizes if axis != "T"]
        doubtful_axis = ""
    if not any(size > 1 and axis != "T" for axis, size in sizes):
        return Labels.in_time(page_count, **timing)
    return Labels.of(unravelled(np.arange(page_count), sizes), doubtful_axis=doubtful_axis, **timing)


def with_described_times(labels: Labels, description: str) -> Labels:
    """With the times in tifffile's description of an array, as `imwrite` puts them there."""
    if not array_in(description):
        return labels
    said = json.loads(description)
    planes = said["Plane"] if isinstance(said.get("Plane"), dict) else {}
    stamps = planes["DeltaT"] if isinstance(planes.get("DeltaT"), list) else []
    if len(stamps) >= len(labels) and "DeltaTUnit" not in planes:
        labels = replace(labels, times=np.array([number(stamp) for stamp in stamps[: len(labels)]]))
    step = number(said.get("TimeIncrement")) * SECONDS.get(str(said.get("TimeIncrementUnit", "s")), math.nan)
    return replace(labels, step=step, are_times_made_up=said.get("times_repaired") is True)


def of_arrays(name: Place, listing: Listing) -> Labels:
    """Arrays that were appended to each other follow each other in time."""
    is_one_page_each = len(listing) == sum(array.length for array in listing.arrays) and all(
        listing.directories[array.first] == listing.directories[array.first + array.length - 1]
        and set(array.axes) == {"Q"}
        for array in listing.arrays
    )
    if is_one_page_each:  # a few gray frames, or the samples of one
        axes = {"T": np.cumsum(listing.samples == 0) - 1, "S": listing.samples}
        return Labels.of(axes, doubtful_axis="S" if len(listing.arrays) == 1 else "")
    grids = [_sizes_of(name, array) for array in listing.arrays]
    other_axes = {tuple((axis, size) for axis, size in sizes if axis != "T") for sizes in grids}
    if not any(size > 1 for sizes in other_axes for _, size in sizes):
        zeros = {axis: np.zeros(len(listing), np.int64) for sizes in other_axes for axis, _ in sizes}
        return Labels.of({"T": np.arange(len(listing))} | zeros)
    if len(other_axes) > 1 or sum(array.length for array in listing.arrays) < len(listing):
        raise VideoError(
            f"{name}: it holds several arrays whose axes differ. Read it with tifffile, and save each as a "
            "stack of its own."
        )
    parts, first_time = [], 0
    for array, sizes in zip(listing.arrays, grids, strict=True):
        axes = unravelled(np.arange(min(array.length, len(listing) - array.first)), sizes)
        parts.append(axes | {"T": axes["T"] + first_time})
        first_time += dict(sizes).get("T", 1)
    return Labels.of({axis: np.concatenate([part[axis] for part in parts]) for axis in parts[0]})


def _sizes_of(name: Place, array: Array) -> Sizes:
    """The array's axes but for the last ones, which lie within a frame."""
    outer = len(array.shape)
    while outer and math.prod(array.shape[:outer]) > array.length:
        outer -= 1
    return _sizes(name, array.axes[:outer], array.shape[:outer])


def _sizes(name: Place, axes: str, shape: Sequence[int]) -> Sizes:
    sizes = named_sizes(axes, shape)
    if sizes is None:
        listed = " and ".join(f"{axis} (unnamed, {size})" for axis, size in zip(axes, shape, strict=True))
        raise VideoError(
            f"{name}: besides Y and X it has the axes {listed}, and does not say which is time. Save it "
            'again with tifffile, and name them, as in metadata={"axes": "TCYX"}.'
        )
    return sizes
