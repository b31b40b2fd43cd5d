"""`VideoArray` and `imread`."""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from videoarray import _legacy
from videoarray._audio.sound import Sound
from videoarray._decoding import pool
from videoarray._expressions import epochs
from videoarray._expressions.nodes.base import Read
from videoarray._io.finding import Sources, given_places
from videoarray._io.place import Place
from videoarray._io.zarr_stores import can_be_sent
from videoarray._model import timeline
from videoarray._model.errors import VideoError
from videoarray._model.facts import Info, Report, Segment
from videoarray._model.identity import Identity
from videoarray._model.lazy import cached_property
from videoarray._model.options import (
    Fit,
    Options,
    Pixels,
    Plane,
    StoreLike,
    check_choice,
    check_options,
    whole_number,
)
from videoarray._planning import absent
from videoarray._planning.chunks import check_chunks
from videoarray._planning.epochs import EpochOptions
from videoarray._planning.selecting import Selection, normalise
from videoarray._reading import arrays, inputs, passes, single_frames
from videoarray._reading.findings import warn_of_losses
from videoarray._reading.iteration import iterate
from videoarray._reading.opened_video import Video
from videoarray._reading.segments import find_segments
from videoarray._runtime.memory import check_fits
from videoarray._views import card, labelled

if TYPE_CHECKING:
    import dask.array
    import xarray

COMPUTE_WITH_DASK = (
    "NumPy's functions load every frame of a VideoArray. Give them its to_dask() instead, as in "
    "np.median(video.to_dask(), axis=0).compute()."
)


class VideoArray:
    """The frames of a video, indexed like a NumPy array and decoded on demand.

    Frame ``i`` is the ``i``-th picture that playing the file shows, bit for bit, whatever was read before.
    The object pickles small, can be shared among threads and across a fork, and needs no closing.

    Parameters
    ----------
    source : str, Path, bytes, binary file, or list of them
        A path or an fsspec URL. A list, a glob or a folder gives segments joined along time, globs and
        folders in the order of the counter or date in their names; ValueError if the names show none. A page
        of a TIFF stack is a frame, and so is each of a series of PNG, JPEG, BMP or TIFF files. One file of
        an OME, Micro-Manager or NDTiff set stands for the whole recording of its stage position.
    format : {None, "rgb24", "bgr24", "rgba", "rgb48", "gray", "gray16", "luma"}
        None gives the values of gray video and of images in their own dtype, without alpha, and ``"rgb24"``
        for all else. ``"luma"`` is the stored Y plane at its own depth, with no conversion.
    height, width : int, optional
        The size of the result, scaled bilinearly. One alone keeps the proportions.
    fit : {"stretch", "crop", "pad"}
        With both `height` and `width`: ``"crop"`` scales to cover and keeps the centre, and ``"pad"`` scales
        to fit and adds zeros.
    rotate : bool
        Apply the file's turns and mirrors, as players do.
    stream : int, optional
        Which video stream, counting from 0. By default FFmpeg's best, never cover art.
    plane : dict, optional
        For a TIFF that has other axes besides time: the number along each, counting from 0, as in
        ``{"C": 0, "Z": 3}``. The letters are tifffile's: C is the channel, Z the depth and R the position.
        ``"time"`` in place of a number says that an axis is really time.
    errors : {"warn", "raise"}
        For damaged frames: go on with a `DecodeWarning`, or raise `DecodeError`.
    index : str, Path, zarr Store, False or None
        Where the index is kept. None: the sidecar ``<video>.index.zarr`` if there is one, else the user's
        cache folder. False: nowhere.
    frame_cache : str, Path, zarr Store, True or None
        A Zarr store for decoded frames. True: in the user's cache folder.
    timestamps : array-like, optional
        Seconds or dates, one a frame, in place of the file's own times.
    recover : bool
        For a recording that ended badly: leave out unreadable segments and surplus frames or `timestamps` at
        the end, and spread equal `timestamps`. Each gives a `DecodeWarning`, and a finding in `check`.
    storage_options : dict, optional
        Passed to fsspec.

    Raises
    ------
    FileNotFoundError
        There is no such file, or nothing matches.
    VideoError
        The file is no readable video, or a TIFF of several planes of which none is chosen. The message names
        the cause.

    Notes
    -----
    **Sources.** An existing file's name is never taken for a glob. Bytes and open files are read whole, and
    travel in the pickle. A folder gives its videos; rarer kinds such as ``.dav``, ``.ser`` and ``.cine`` only
    if it has none of the usual ones, and images or GIFs only if it has neither.

    **Indexing** is NumPy's, with slices, lists, masks and crops. A list decodes each GOP at most once. Masked
    frame numbers give masked frames. A result that would not fit in memory is a MemoryError at once.

    **Colours** are converted by the file's range and matrix, as PyAV converts them, except where PyAV's
    values don't follow the stored planes. A matrix that FFmpeg lacks, such as YCgCo or ICtCp, is a VideoError
    for RGB. ``"gray"`` and ``"gray16"`` are the file's own luma over the whole range, or the levels of a gray
    palette. Monochrome H.264 decodes as YUV, so it gives RGB by default. An image's palette or white-is-zero
    counts only with a `format` other than ``"luma"``. Images of signed or floating-point values take none.

    **Sizes.** `height` and `width` are those after rotation. Pixels that are not square, and rotations by
    other angles than quarter turns, are left as stored, and shown in `info`.
    """

    __module__ = "videoarray"

    def __init__(
        self,
        source: Sources,
        *,
        format: str | None = None,
        height: int | None = None,
        width: int | None = None,
        fit: Fit = "stretch",
        rotate: bool = True,
        stream: int | None = None,
        plane: Plane | None = None,
        errors: str = "warn",
        index: StoreLike | bool | None = None,
        frame_cache: StoreLike | bool | None = None,
        timestamps: ArrayLike | None = None,
        recover: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._options = check_options(
            format=format,
            height=height,
            width=width,
            fit=fit,
            rotate=rotate,
            stream=stream,
            plane=plane,
            errors=errors,
            index=index,
            frame_cache=frame_cache,
            timestamps=timestamps,
            recover=recover,
            storage_options=storage_options,
        )
        self._places = find_segments(given_places(source, self._options.storage_options))
        self._video = Video(self._places, self._options)
        self._identity = self._video.identity
        warn_of_losses(self._video)

    @cached_property
    def _video(self) -> Video:
        """The opened video. An unpickled array opens its files here, when it is first used."""
        video = Video(self._places, self._options)
        if not video.matches(self._identity):
            raise VideoError(f"{video.name}: the video changed after it was opened. Open it again.")
        return video

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only where the video is, its options and its identity, under earlier releases' keys."""
        options = {**vars(self._options), "pixels": astuple(self._options.pixels)}
        for name in ("index", "frame_cache"):
            if not can_be_sent(options[name]):  # a store that another process could not use
                options[name] = None
        return {
            "places": [place.plain() for place in self._places],
            "options": options,
            "id": self._identity.version,
            "likeness": (self._identity.sampled_hash, self._identity.inodes),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "places" not in state:
            state = _legacy.array_state(state)
        self._places = [Place(*plain) for plain in state["places"]]
        sampled_hash, inodes = state.get("likeness") or ("", "")
        self._identity = Identity(state["id"], sampled_hash=sampled_hash, inodes=inodes)
        pixels = Pixels(*state["options"]["pixels"])
        self._options = Options(**{**state["options"], "pixels": pixels})

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        """What dask hashes to name tasks: the frames, and any times and date that the user gave them."""
        users_times = False if self._options.timestamps is None else self.times.tobytes()
        return self._video.reader.token, users_times, self._options.first_date

    @property
    def shape(self) -> tuple[int, ...]:
        """``(frames, height, width)``, then the channels unless the format is gray."""
        return self._video.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """uint8 or uint16, or for a TIFF the dtype of its pages."""
        return self._video.dtype

    @property
    def ndim(self) -> int:
        """3 for gray frames, and else 4."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values in all frames."""
        return math.prod(self.shape)

    @property
    def times(self) -> NDArray[np.float64]:
        """Seconds, one a frame, strictly rising from 0.

        Given `timestamps` are kept. Dates count from the first, and xarray and results then get a
        ``datetime`` coordinate, in UTC if they have a time zone.
        """
        return self._video.times

    @property
    def keyframes(self) -> NDArray[np.int64]:
        """The frames where the file says that decoding can start. The first is always 0."""
        return self._video.keyframes

    @property
    def fps(self) -> float:
        """The average rate, which is the number of frames over the duration."""
        return self._video.fps

    @property
    def info(self) -> Info:
        """Container, codec, pixel format, duration, rotation, tags and sound."""
        return self._video.info

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> NDArray[Any]:
        """Decode just the frames that `key` selects, in file order and each GOP at most once."""
        reader = self._video.reader
        length = len(self)
        inputs.note_use(reader)
        if type(key) is int and -length <= key < length:  # the commonest key needs no taking apart
            return single_frames.one_frame(reader, key % length)
        masked_key = absent.split_masked_key(key)
        if masked_key:
            return absent.masked_frames(self.__getitem__, *masked_key)
        selection, remaining_key = Selection.whole(self.shape).narrowed(key)
        array = arrays.select(reader, selection)
        return array if remaining_key is None else array[remaining_key]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        """Every frame in turn, in bounded memory."""
        return iterate(self._video.reader)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a video has no array to share: its frames must be decoded")
        check_fits(self.shape, self.dtype, remedy=COMPUTE_WITH_DASK)
        return np.asarray(self[:], dtype)

    def frame_at(
        self,
        seconds: Any,
        *,
        method: Literal["previous", "nearest"] = "previous",
        tolerance: Any = None,
        missing: Literal["raise", "mask"] = "raise",
    ) -> Any:
        """The number of the frame at each time: an int for one time, else an array.

        A time that differs from a frame's only by the rounding of the file's clock, or of its own dtype, is
        that frame's.

        Parameters
        ----------
        seconds : array-like
            Seconds, time spans, or dates if `timestamps` were dates.
        method : {"previous", "nearest"}
            The frame on screen then, or the one whose time is nearest.
        tolerance : float or time span, optional
            The furthest that the frame's time may lie. Without it, a time in a gap gets a frame beside the
            gap.
        missing : {"raise", "mask"}
            For a time with no frame: a ValueError, or a masked array. Indexing with that gives masked frames.
        """
        check_choice("method", method, ("previous", "nearest"))
        check_choice("missing", missing, ("raise", "mask"))
        frames, has_frame = timeline.frames_at(self._video.clock, seconds, method == "nearest", tolerance)
        if missing == "mask":  # no frame has the number under the mask, so that code which drops it fails
            return np.ma.masked_array(np.where(has_frame, frames, len(self)), ~has_frame)
        if not has_frame.all():
            raise timeline.no_frame_error(self._video.clock, seconds, has_frame, tolerance)
        return frames if frames.ndim else int(frames)

    @property
    def segments(self) -> tuple[Segment, ...]:
        """For each file, its `source` (without credentials) and its `frames`, a range."""
        edges = [*self._video.reader.file_starts.tolist(), len(self)]
        names = [place.name for place in self._video.places]
        ranges = [range(start, stop) for start, stop in pairwise(edges)]
        return tuple(Segment(name, frames) for name, frames in zip(names, ranges, strict=True))

    @overload
    def locate(self, frame: int) -> tuple[str, int]: ...
    @overload
    def locate(self, frame: ArrayLike) -> tuple[NDArray[Any], NDArray[np.int64]]: ...
    def locate(self, frame: ArrayLike) -> tuple[Any, Any]:
        """The path or URL (without credentials) of the file that holds each frame, and its number there."""
        if np.ma.is_masked(frame):
            raise ValueError("a masked frame number lies in no file. Pass numbers.compressed().")
        key: Any = frame
        key = np.asarray(key).tolist() if np.ndim(key) else operator.index(key)
        numbers, *_ = normalise(key, self.shape[:1])
        sources, numbers_in_file = self._video.reader.locate_each(np.asarray(numbers, np.int64))
        if np.ndim(numbers_in_file) == 0:
            return sources, int(numbers_in_file)
        return sources, numbers_in_file

    def batches(
        self,
        size: int = 32,
        *,
        frames: slice | ArrayLike | None = None,
        clip: tuple[int, int] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        shard: tuple[int, int] = (0, 1),
        start: int = 0,
    ) -> epochs.Batches:
        """Yield ``(frames, batch)``, where ``batch`` is ``self[frames]``, decoded ahead on all cores.

        Parameters
        ----------
        size : int
            Items in a batch. Only the last is short, or in a shard the last two.
        frames : slice or list of int, optional
            The items, or the first frames of the clips. By default all frames, or clips end to end.
        clip : (int, int), optional
            Make each item a clip of this length and step, within one segment. One that `frames` names and
            that doesn't fit is a ValueError. A slice with no stop gives those that fit.
        shuffle : bool
            Take GOPs in random order and mix their items in ``videoarray.shuffle-buffer``. With a warm frame
            cache, or where GOPs are so short that it costs about the same, shuffle fully.
        seed : int, optional
            The same seed gives the same order, whatever the threads.
        shard : (int, int)
            ``(i, n)`` gives the i-th of n shards, which together hold every item once and have the same
            number of batches. With `shuffle` the seed deals the GOPs among them, so all shards need the same
            seed.
        start : int
            Leave out so many batches of the same order, to resume an epoch. ``len()`` counts the others.

        Notes
        -----
        The dask array has this method too, and so has any frame-by-frame result of it. There ``frames``
        counts the array's own rows. Shards can differ by one batch only if `size` is 1, or if there are fewer
        items than shards. An epoch that is resumed keeps the kind of shuffle that it began with.
        """
        options = EpochOptions.checked(size, frames, clip, shuffle, seed, shard, start)
        return epochs.batches(Read.of(self._video), options)

    def audio(self, start: Any = None, stop: Any = None, *, rate: int | None = None) -> "xarray.DataArray":
        """The sound between two times, as float32 on the dimensions ``time`` and ``channel``.

        Sample ``k`` is heard at ``k / rate`` seconds on the clock of `times`, and has the same value in every
        range that holds it. Only the part of the file near the range is read. Where the file has no
        sound, as in a gap or outside its ends, there is silence. Damage is silent too, and follows `errors`.
        Sound whose clock drifts against the file's is put back in step every two seconds. Of several tracks,
        the main one is read. One that changes its rate or its channels is converted to those of `info`.

        Parameters
        ----------
        start, stop : float, time span or date, optional
            From `start` on, and before `stop`. By default from the first frame to the end of the last.
        rate : int, optional
            Samples a second. By default the file's own, and at most ten million.

        Raises
        ------
        ValueError
            The video has no sound, as ``info.audio`` tells, or `timestamps` differ from a file's own times by
            more than a constant.
        """
        sound = Sound(self._video, None if rate is None else whole_number("rate", rate, 1))
        start_seconds, stop_seconds = timeline.time_range(self._video.clock, start, stop)
        return labelled.label_sound(sound, sound.sample_at(start_seconds), sound.sample_at(stop_seconds))

    def to_dask(self, chunks: int | str = "auto") -> "dask.array.Array":
        """The frames as a dask array. See `imread` for `chunks`."""
        from videoarray._views.frame_array import array_of  # dask.array takes long to import

        array: dask.array.Array = array_of(Read.of(self._video, self._video.chunk_boundaries(chunks), self))
        return array

    def to_xarray(self, chunks: int | str = "auto") -> "xarray.DataArray":
        """A lazy DataArray on ``time``, ``y``, ``x`` and ``channel``, with a ``frame`` coordinate too.

        Its attributes are ``source``, ``fps`` and the plain facts of `info`.
        """
        return labelled.label(self._video, self.to_dask(chunks))

    def to_virtual_zarr(self, store: StoreLike) -> None:
        """Write a small Zarr store in which the video itself, not a copy, is the array ``frames``.

        zarr and xarray read it wherever videoarray is installed. It may be moved together with the video.
        A video outside the store's folder or bucket must be in the reader's ``videoarray.allowed-sources``,
        and so must any video of an Icechunk store. Writing reads the whole video once, for its checksums. A
        video that is missing or has changed is then a VideoError. A series of image files is refused.
        """
        from videoarray._views import virtual_store  # zarr takes long to import

        virtual_store.write(self._video, store)

    def check(self, *, progress: bool = True) -> Report:
        """Decode everything, on all cores, and report damaged frames and gaps. Never raises for damage.

        A gap is a step in time of more than one and a half times the usual one.
        """
        return passes.check(self._video, progress)

    def close(self) -> None:
        """Free this video's idle decoders and their pictures now. It can still be read afterwards."""
        if "_video" in vars(self):
            single_frames.release(self._video.reader)
            pool.release(self._video.streams)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return card.one_line(self._video)

    def _repr_html_(self) -> str:
        return card.card(self._video)


def imread(
    source: Sources,
    *,
    chunks: int | str = "auto",
    format: str | None = None,
    height: int | None = None,
    width: int | None = None,
    fit: Fit = "stretch",
    rotate: bool = True,
    stream: int | None = None,
    plane: Plane | None = None,
    errors: str = "warn",
    index: StoreLike | bool | None = None,
    frame_cache: StoreLike | bool | None = None,
    timestamps: ArrayLike | None = None,
    recover: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> "dask.array.Array":
    """Open a video as a dask array whose chunks follow its keyframes.

    A task seeks once and decodes one contiguous run. Indexing the array reads only the frames selected, and
    NumPy's operations on it run frame by frame. It and its results also have ``batches`` and ``to_xarray``.

    Parameters
    ----------
    source : str, Path or list of them
        A path, an fsspec URL, a glob, a folder or a list.
    chunks : "auto", "gop", int or str
        ``"gop"`` is one GOP a chunk. Otherwise a target: dask's ``array.chunk-size`` for ``"auto"``, a number
        of frames, or a size such as ``"64MiB"``. Whole GOPs are grouped up to the target, and only a GOP of
        more than twice the target is split, into equal parts.
    format, height, width, fit, rotate, stream, plane, errors, index, frame_cache, timestamps, recover
        As for `VideoArray`.
    storage_options : dict, optional
        Passed to fsspec.
    """
    check_chunks(chunks)
    video = VideoArray(
        source,
        format=format,
        height=height,
        width=width,
        fit=fit,
        rotate=rotate,
        stream=stream,
        plane=plane,
        errors=errors,
        index=index,
        frame_cache=frame_cache,
        timestamps=timestamps,
        recover=recover,
        storage_options=storage_options,
    )
    return video.to_dask(chunks)
