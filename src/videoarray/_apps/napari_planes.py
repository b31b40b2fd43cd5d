"""The planes of one channel of a TIFF recording, as one array for napari's sliders."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from videoarray._array import VideoArray
from videoarray._runtime.memory import check_fits
from videoarray._tiff.planes import NoSuchPlane


class PlaneStack:
    """A lazy array of all the planes of one channel. Its axes are time, the sliders, and those of a frame.

    `sliders` has the values along each of the recording's other axes, such as depth. A plane is opened when
    it is first shown. What was not recorded, such as the end of a last volume, is black.
    """

    def __init__(self, source: Any, channel: Mapping[str, int], sliders: Mapping[str, list[int]]) -> None:
        self._source = source
        self._channel = channel
        self._sliders = sliders
        self._planes: dict[tuple[int, ...], VideoArray | None] = {}  # by the sliders' positions
        slider_lengths = tuple(map(len, sliders.values()))
        planes = map(self._plane_at, np.ndindex(slider_lengths))
        self.first_plane = next(plane for plane in planes if plane is not None)
        self.shape = (len(self.first_plane), *slider_lengths, *self.first_plane.shape[1:])
        self.dtype = self.first_plane.dtype
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> NDArray[Any]:
        """Read the part that `key` selects. It may have numbers and slices, as napari gives them."""
        keys = _key_for_each_axis(key, self.ndim)
        y_axis = 1 + len(self._sliders)  # the first axis of a frame
        crop = tuple(keys[y_axis:])
        cropped_shape = np.broadcast_to(0, self.shape[y_axis:])[crop].shape
        # For time and each slider, the chosen positions: an array, or a scalar if the key drops that axis.
        chosen = [np.arange(self.shape[axis])[keys[axis]] for axis in range(y_axis)]
        frames, *slider_positions = [np.atleast_1d(positions) for positions in chosen]
        slider_shape = tuple(map(len, slider_positions))

        shape = (len(frames), *slider_shape, *cropped_shape)
        check_fits(shape, self.dtype)
        result = np.zeros(shape, self.dtype)
        for slot, positions in zip(
            np.ndindex(slider_shape), itertools.product(*slider_positions), strict=True
        ):
            plane = self._plane_at(positions)
            if plane is not None:
                is_recorded = frames < len(plane)
                result[(is_recorded, *slot)] = plane[frames[is_recorded]][:, *crop]
        kept_lengths = itertools.chain.from_iterable(positions.shape for positions in chosen)
        return result.reshape([*kept_lengths, *cropped_shape])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def _plane_at(self, positions: tuple[int, ...]) -> VideoArray | None:
        """The plane at these positions of the sliders, or None if it was not recorded."""
        if positions not in self._planes:
            plane = dict(self._channel)
            for (axis, values), position in zip(self._sliders.items(), positions, strict=True):
                plane[axis] = values[position]
            try:
                self._planes[positions] = VideoArray(self._source, plane=plane, recover=True)
            except NoSuchPlane:
                self._planes[positions] = None
        return self._planes[positions]


def _key_for_each_axis(key: Any, ndim: int) -> list[Any]:
    """Spell out an index, with a whole slice for each axis that it leaves out or covers by an ellipsis."""
    keys = list(key) if isinstance(key, tuple) else [key]
    if any(item is ... for item in keys):
        position = keys.index(...)
        keys[position : position + 1] = [slice(None)] * (ndim - len(keys) + 1)
    return keys + [slice(None)] * (ndim - len(keys))
