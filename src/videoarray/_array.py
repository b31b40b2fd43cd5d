"""`VideoArray` and `imread`."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from videoarray._decoding import pool
from videoarray._io.finding import Sources, find_segments
from videoarray._io.place import Place
from videoarray._io.zarr_stores import travels
from videoarray._model.facts import Info, Report
from videoarray._model.lazy import cached_property
from videoarray._model.options import Options, Pixels, StoreLike, check_options
from videoarray._model.timeline import frames_at
from videoarray._planning.chunks import check_chunks
from videoarray._planning.selecting import Selection, normalise
from videoarray._reading import arrays, passes, single_frames
from videoarray._reading.findings import warn_if_cut_short
from videoarray._reading.iteration import iterate
from videoarray._reading.opened_video import Video
from videoarray._views import card, labelled, virtual_store

if TYPE_CHECKING:
    import dask.array
    import xarray


class VideoArray:
    """The frames of a video, indexed like a NumPy array and decoded on demand.

    Frame ``i`` is the ``i``-th picture that playing the file shows, bit for bit, whatever was read before.
    The object pickles small, can be shared among threads and across a fork, and needs no closing.

    Parameters
    ----------
    source : str, Path or list of them
        A path or an fsspec URL. A list, a glob or a folder gives segments joined along time, globs and
        folders in natural order.
    format : {None, "rgb24", "bgr24", "rgba", "rgb48", "gray", "gray16", "luma"}
        None gives a gray file's values unchanged, and ``"rgb24"`` for all else. ``"luma"`` is the stored Y
        plane at its own depth, with no conversion.
    height, width : int, optional
        The size of the result, scaled bilinearly. One alone keeps the proportions.
    rotate : bool
        Apply the file's turns and mirrors, as players do.
    stream : int, optional
        Which video stream, counting from 0. By default FFmpeg's best, never cover art.
    errors : {"warn", "raise"}
        For damaged frames: go on with a `DecodeWarning`, or raise `DecodeError`.
    index : str, Path, zarr Store, False or None
        Where the index is kept. None: the sidecar ``<video>.index.zarr`` if there is one, else the user's
        cache folder. False: nowhere.
    frame_cache : str, Path, zarr Store, True or None
        A Zarr store for decoded frames. True: in the user's cache folder.
    timestamps : array-like, optional
        Seconds, one a frame, in place of the file's own times.
    storage_options : dict, optional
        Passed to fsspec.

    Raises
    ------
    FileNotFoundError
        There is no such file, or nothing matches.
    VideoError
        The file is no readable video. The message names the cause.
    """

    __module__ = "videoarray"
    _upgrade_state: Callable[[dict[str, Any]], dict[str, Any]]  # for older pickles; `_legacy` sets it

    def __init__(
        self,
        source: Sources,
        *,
        format: str | None = None,
        height: int | None = None,
        width: int | None = None,
        rotate: bool = True,
        stream: int | None = None,
        errors: str = "warn",
        index: StoreLike | bool | None = None,
        frame_cache: StoreLike | bool | None = None,
        timestamps: ArrayLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._options = check_options(
            format=format,
            height=height,
            width=width,
            rotate=rotate,
            stream=stream,
            errors=errors,
            index=index,
            frame_cache=frame_cache,
            timestamps=timestamps,
            storage_options=storage_options,
        )
        self._places = find_segments(source, self._options.storage_options)
        self._video = Video(self._places, self._options)
        self._id = self._video.id
        self._likeness: tuple[str, str] | None = self._video.likeness()
        warn_if_cut_short(self._video)

    @cached_property
    def _video(self) -> Video:
        """An unpickled array opens its files when it is first used."""
        (video := Video(self._places, self._options)).check_is(self._id, self._likeness)
        return video

    def __getstate__(self) -> dict[str, Any]:
        options = {**vars(self._options), "pixels": astuple(self._options.pixels)}
        options |= {name: None for name in ("index", "frame_cache") if not travels(options[name])}
        places = [place.plain() for place in self._places]
        return {"places": places, "options": options, "id": self._id, "likeness": self._likeness}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "places" in state else self._upgrade_state(state)
        self._places, self._id = [Place(*plain) for plain in state["places"]], state["id"]
        self._likeness = state.get("likeness")
        self._options = Options(**{**state["options"], "pixels": Pixels(*state["options"]["pixels"])})

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return self._video.reader.token, self._options.timestamps is not None and self.times.tobytes()

    @property
    def shape(self) -> tuple[int, ...]:
        """``(frames, height, width)``, then the channels unless the format is gray."""
        return self._video.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """uint8 or uint16."""
        return self._video.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def times(self) -> NDArray[np.float64]:
        """Seconds, one a frame, strictly rising from 0. Given `timestamps` are kept as given."""
        return self._video.times

    @property
    def keyframes(self) -> NDArray[np.int64]:
        """The frames where the file says that decoding can start. The first is always 0."""
        return self._video.keyframes

    @property
    def fps(self) -> float:
        """The average rate: frames over duration."""
        return self._video.fps

    @property
    def info(self) -> Info:
        """Container, codec, pixel format, duration, rotation and tags."""
        return self._video.info

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> NDArray[Any]:
        """Decode just the frames that `key` selects, in file order and each GOP at most once."""
        reader, length = self._video.reader, len(self)
        if type(key) is int and -length <= key < length:  # the commonest key needs no taking apart
            return single_frames.one_frame(reader, key % length)
        selection, rest = Selection.whole(self.shape).narrowed(key)
        array = arrays.select(reader, selection)
        return array if rest is None else array[rest]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        """Every frame in turn, in bounded memory."""
        return iterate(self._video.reader)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a video has no array to share: its frames must be decoded")
        return np.asarray(self[:], dtype)

    @overload
    def frame_at(self, seconds: float) -> int: ...
    @overload
    def frame_at(self, seconds: ArrayLike) -> NDArray[np.int64]: ...
    def frame_at(self, seconds: ArrayLike) -> int | NDArray[np.int64]:
        """The number of the frame on screen at each time, given in seconds or as a time span.

        A time that differs from a frame's only by the rounding of the file's clock, or of its own dtype, is
        that frame's. ValueError outside the video.
        """
        frames = frames_at(self.times, self.info.duration_seconds, self._video.clock_rounding, seconds)
        return frames if frames.ndim else int(frames)

    def locate(self, frame: int) -> tuple[str, int]:
        """The path or URL (without credentials) of the file that holds a frame, and its number there."""
        number = normalise(operator.index(frame), self.shape[:1])[0]
        place, own_number = self._video.reader.locate(number)
        return place.name, own_number

    def to_dask(self, chunks: int | str = "auto") -> "dask.array.Array":
        """The frames as a dask array. See `imread` for `chunks`."""
        from videoarray._views import selections  # dask.array takes long to import

        return selections.to_dask(self, self._video.reader, self._video.chunk_boundaries(chunks))

    def to_xarray(self, chunks: int | str = "auto") -> "xarray.DataArray":
        """A lazy DataArray on ``time``, ``y``, ``x`` and ``channel``, with a ``frame`` coordinate too."""
        return labelled.label(self._video, self.to_dask(chunks))

    def to_virtual_zarr(self, store: StoreLike) -> None:
        """Write a small Zarr store in which the video itself, not a copy, is the array ``frames``.

        zarr and xarray read it wherever videoarray is installed. It may be moved together with the video.
        A video outside the store's folder or bucket must be in the reader's ``videoarray.allowed-sources``.
        """
        virtual_store.write(self._video, store)

    def check(self) -> Report:
        """Decode everything, on all cores, and report damaged frames and gaps. Never raises for damage."""
        return passes.check(self._video)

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
    rotate: bool = True,
    stream: int | None = None,
    errors: str = "warn",
    index: StoreLike | bool | None = None,
    frame_cache: StoreLike | bool | None = None,
    timestamps: ArrayLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "dask.array.Array":
    """Open a video as a dask array whose chunks follow its keyframes.

    A task seeks once and decodes one contiguous run. Indexing the array reads only the frames selected.

    Parameters
    ----------
    source : str, Path or list of them
        A path, an fsspec URL, a glob, a folder or a list.
    chunks : "auto", "gop", int or str
        ``"gop"`` is one GOP a chunk. Otherwise a target: dask's ``array.chunk-size`` for ``"auto"``, a number
        of frames, or a size such as ``"64MiB"``. Whole GOPs are grouped up to the target, and only a GOP of
        more than twice the target is split, into equal parts.
    format, height, width, rotate, stream, errors, index, frame_cache, timestamps, storage_options
        As for `VideoArray`.
    """
    check_chunks(chunks)
    options = {name: value for name, value in locals().items() if name != "chunks"}
    return VideoArray(**options).to_dask(chunks)
