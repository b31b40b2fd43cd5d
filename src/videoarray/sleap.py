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
        array = video if isinstance(video, VideoArray) else VideoArray(video)
        _check_can_be_labelled(array)
        self._array = array
        self._is_bgr = array._options.pixels.format == "bgr24"
        self._batch_size = batch_size
        self._frames = frames
        selection: Any = slice(None) if frames is None else frames
        self._frame_count = np.arange(len(array))[selection].size
        self._batch_count = len(self._batches())
        self._channels = 3 if _has_colour(array) else 1
        files: list[tuple[Any, range]] = list(array.segments)
        if array._video.is_series:  # to sleap-io, a list of images is one video
            image_names = [name for name, _ in files]
            files = [(image_names, range(len(array)))]
        self._video_starts = np.array([file_frames.start for _, file_frames in files])
        self.videos = [self._sleap_video(name, len(file_frames)) for name, file_frames in files]

    def _sleap_video(self, name: str | list[str], length: int) -> Any:
        """Describe a file, or a list of images, to sleap-io.

        Its own reader is not opened, and so cannot fail.
        """
        metadata = {
            "filename": name,
            "shape": (length, *self._array.shape[1:3], self._channels),
            "grayscale": self._channels == 1,
            "fps": self._array.fps,
        }
        if isinstance(name, list):
            metadata["filename"] = name[0]
            metadata["filenames"] = name
        return sleap_io.Video(name, backend_metadata=metadata, open_backend=False)

    def _batches(self) -> Any:
        return self._array.batches(self._batch_size, frames=self._frames)

    def __iter__(self) -> Iterator[Any]:
        """Yield batches of RGB or gray images, each image with its video and its frame number in that."""
        for frames, pixels in self._batches():
            video_numbers = self._video_starts.searchsorted(frames, "right") - 1
            frames_in_video = frames - self._video_starts[video_numbers]
            if self._is_bgr:
                pixels = pixels[..., ::-1]
            with_channel_axis = pixels.reshape(*pixels.shape[:3], -1)
            images = np.ascontiguousarray(with_channel_axis[..., : self._channels])
            yield Batch(images, frames_in_video, video_numbers)

    def __len__(self) -> int:
        return self._batch_count

    def num_frames(self) -> int:
        """The number of frames in all batches."""
        return int(self._frame_count)


def _check_can_be_labelled(array: VideoArray) -> None:
    """Raise unless sleap-nn takes these frames, and labels of them would fit the file itself."""
    if any(index.header.plane for index in array._video.indexes):
        raise ValueError("labels of one plane would not fit the file. Save the plane with imwrite first.")
    if array.dtype != np.uint8:
        raise ValueError(f"sleap-nn takes uint8, not {array.dtype}. Pass a VideoArray with format='gray'.")
    read_options = array._video.read_options
    if array.shape[1:3] != (read_options["source_height"], read_options["source_width"]):
        raise ValueError("labels of scaled frames would not fit the file. Leave out height= and width=.")


def _has_colour(array: VideoArray) -> bool:
    """True if red and blue differ anywhere in the first, the middle or the last frame."""
    if array.ndim != 4:
        return False
    sampled = array[np.unique([0, len(array) // 2, len(array) - 1])]
    return not np.array_equal(sampled[..., 0], sampled[..., 2])
