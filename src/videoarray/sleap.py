"""Frames for sleap-nn's inference: ``predictor.predict(videoarray.sleap.Provider("video.mp4"))``."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sleap_io
from numpy.typing import ArrayLike
from sleap_nn.inference.providers import Batch

from videoarray._array import VideoArray

__all__ = ["Provider"]


class Provider:
    """Batches of exact frames, as sleap-nn's ``Predictor`` takes them. Its labels load without videoarray.

    Each segment of a recording is one video in the labels, with its own frame numbers. Footage without
    colour has one channel, as it has in sleap-io.

    Parameters
    ----------
    video : source or VideoArray
        Its frames must be uint8.
    batch_size : int
        Frames in a batch.
    frames : slice or list of int, optional
        The frames to predict, by their numbers in the whole recording. By default all.
    """

    def __init__(self, video: Any, *, batch_size: int = 4, frames: slice | ArrayLike | None = None) -> None:
        self._array = array = video if isinstance(video, VideoArray) else VideoArray(video)
        if any(index.header.plane for index in array._video.indexes):
            raise ValueError("labels of one plane would not fit the file. Save the plane with imwrite first.")
        if array.dtype != np.uint8:
            raise ValueError(
                f"sleap-nn takes uint8, not {array.dtype}. Pass a VideoArray with format='gray'."
            )
        read = array._video.how_read
        if array.shape[1:3] != (read["source_height"], read["source_width"]):
            raise ValueError("labels of scaled frames would not fit the file. Leave out height= and width=.")
        self._is_bgr = array._options.pixels.format == "bgr24"
        self._size, self._frames = batch_size, frames
        self._count = np.arange(len(array))[slice(None) if frames is None else frames].size  # type: ignore[index]
        self._batch_count = len(self._batches())
        sample = array[np.unique([0, len(array) // 2, len(array) - 1])] if array.ndim == 4 else None
        self._channels = 1 if sample is None or np.array_equal(sample[..., 0], sample[..., 2]) else 3
        files: list[tuple[Any, range]] = list(array.segments)
        if array._video.is_series:
            files = [([name for name, _ in files], range(len(array)))]
        self._starts = np.array([own.start for _, own in files])
        self.videos = [self._described(name, len(own)) for name, own in files]

    def _described(self, name: Any, length: int) -> Any:
        """The file as sleap-io knows it. Its own reader is not opened, and so cannot fail."""
        shape = (length, *self._array.shape[1:3], self._channels)
        known = {"filename": name, "shape": shape, "grayscale": self._channels == 1, "fps": self._array.fps}
        known |= {"filename": name[0], "filenames": name} if isinstance(name, list) else {}
        return sleap_io.Video(name, backend_metadata=known, open_backend=False)

    def _batches(self) -> Any:
        return self._array.batches(self._size, frames=self._frames)

    def __iter__(self) -> Iterator[Any]:
        for frames, pixels in self._batches():
            videos = self._starts.searchsorted(frames, "right") - 1
            colours = pixels[..., ::-1] if self._is_bgr else pixels
            images = colours.reshape(*pixels.shape[:3], -1)[..., : self._channels]
            yield Batch(np.ascontiguousarray(images), frames - self._starts[videos], videos)

    def __len__(self) -> int:
        return self._batch_count

    def num_frames(self) -> int:
        """The number of frames in all batches."""
        return int(self._count)
