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
    """Its axes are time, then those of `values`, and then those of a frame.

    A plane is opened when it is first shown. What was not recorded, as the end of a last volume, is black.
    """

    def __init__(self, source: Any, channel: Mapping[str, int], values: Mapping[str, list[int]]) -> None:
        self._source, self._channel, self._values = source, channel, values
        self._opened: dict[tuple[int, ...], VideoArray | None] = {}
        sizes = tuple(map(len, values.values()))
        self.first = next(video for place in np.ndindex(sizes) if (video := self._plane(place)) is not None)
        self.shape = (len(self.first), *sizes, *self.first.shape[1:])
        self.dtype, self.ndim, self.size = self.first.dtype, len(self.shape), math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> NDArray[Any]:
        """It takes numbers and slices, as napari gives them."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if any(one is ... for one in keys):
            at = keys.index(...)
            keys[at : at + 1] = [slice(None)] * (self.ndim - len(keys) + 1)
        keys += [slice(None)] * (self.ndim - len(keys))
        outer = 1 + len(self._values)
        chosen = [np.arange(size)[own] for size, own in zip(self.shape[:outer], keys, strict=False)]
        frames, *along = [np.atleast_1d(numbers) for numbers in chosen]
        part = np.broadcast_to(0, self.shape[outer:])[tuple(keys[outer:])].shape

        shape = (len(frames), *map(len, along), *part)
        check_fits(shape, self.dtype)
        result = np.zeros(shape, self.dtype)
        for slot, place in zip(np.ndindex(result.shape[1:outer]), itertools.product(*along), strict=True):
            if (video := self._plane(place)) is not None:
                is_recorded = frames < len(video)
                result[(is_recorded, *slot)] = video[frames[is_recorded]][:, *keys[outer:]]
        return result.reshape([*(size for numbers in chosen for size in numbers.shape), *part])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def _plane(self, place: tuple[int, ...]) -> VideoArray | None:
        if place not in self._opened:
            plane = {axis: values[at] for (axis, values), at in zip(self._values.items(), place, strict=True)}
            try:
                self._opened[place] = VideoArray(self._source, plane={**self._channel, **plane}, recover=True)
            except NoSuchPlane:
                self._opened[place] = None
        return self._opened[place]
