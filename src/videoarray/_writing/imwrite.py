"""`imwrite`: check the arguments, choose the settings, and encode here or on the cluster."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from typing import Any

from dask.base import is_dask_collection
from numpy.typing import ArrayLike

from videoarray._array import VideoArray
from videoarray._audio.sound import Sound
from videoarray._expressions.nodes import Read, walk
from videoarray._frame_source import FrameSource, check_not_one_frame, frame_source
from videoarray._io.files import check_spared
from videoarray._io.place import Place
from videoarray._model.errors import VideoError
from videoarray._model.options import PathLike, check_choice
from videoarray._model.wording import printable
from videoarray._pixels.ycbcr import PictureChanged
from videoarray._reading import inputs
from videoarray._runtime.cluster import scheduler
from videoarray._runtime.limits import cores, current_worker, limit
from videoarray._runtime.log import warn_at_caller
from videoarray._runtime.progress import progress_bar
from videoarray._writing import audio as sounds
from videoarray._writing import target as targets
from videoarray._writing import tiff
from videoarray._writing.appearance import appearance_of, in_ycbcr
from videoarray._writing.encoder import Encoder, encode_chunk, warn_of_lost_alpha
from videoarray._writing.frames import described, in_turn, is_dask_array, length_of
from videoarray._writing.muxer import Muxer, Soundtrack, muxing
from videoarray._writing.settings import TIFF, Request, Settings, candidates, checked_request
from videoarray._writing.timestamps import Timestamps, own_times
from videoarray._writing.trial import those_that_hold

MOST_THREADS = 16


def imwrite(
    target: PathLike,
    frames: Any,
    *,
    fps: float | Fraction | None = None,
    times: ArrayLike | None = None,
    codec: str | None = None,
    crf: float | None = None,
    lossless: bool = False,
    gop: int | None = None,
    audio: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write frames as a video or a TIFF stack, with their times. The file appears whole or not at all.

    With an active dask `Client`, workers encode the chunks of a lazy array, and only packets travel.

    Parameters
    ----------
    target : str or Path
        A path or an fsspec URL. Its extension picks the container:
        .mp4, .m4v, .mov, .mkv, .webm, .avi, .gif or .tif.
    frames : source, VideoArray, array or iterable of frames
        Gray, RGB or RGBA, as uint8 or bool, or with `lossless` uint16. A TIFF takes numbers of any dtype. A
        video, and a lazy array made from one, keep its order of channels and its shape of pixels, and a
        selection its colours and HDR. For lossy video, an odd height or width gains a copy of its last row
        or column.
    fps : float, optional
        An even rate, in place of the video's own times.
    times : array-like, optional
        Rising seconds, one a frame, in place of the video's own. The file starts at the first.
    codec : str, optional
        An FFmpeg encoder. By default H.264, or the container's own.
    crf : float, optional
        Lower is better and larger. For H.264 the default is 18.
    lossless : bool
        Keep every bit. Few players show such a file.
    gop : int, optional
        Frames from one keyframe to the next. By default those of a second.
    audio : bool
        Carry over the sound. The frames must be an unbroken stretch of a video at its own times, processed or
        not. It is off by default, since a blurred face should not keep its voice. Of several
        tracks, the main one is taken. Ultrasound, and many channels that are no surround sound, are written
        without loss.
    overwrite : bool
        Replace a file that is there, unless it is an input.
    progress : bool
        Show frames done, rate and time left.
    storage_options : dict, optional
        Passed to fsspec, for `target`.

    Notes
    -----
    **A selection** of a video, made by indexing or transposing, goes to the encoder from its own planes, with
    their tags. HDR keeps 10 bits, its mastering display and its light levels, but not Dolby Vision or HDR10+
    data; few players show that as H.264, so pass ``codec="hevc"``. All other frames are taken as BT.709 RGB.
    A function in `apply` must keep the order of channels.

    **Lossless** video keeps the frames as they were read, so open deep colour with ``format="rgb48"``. Lossy
    video drops alpha, with a warning. Masked values are written as 0.

    **A TIFF** is not compressed, and needs no times. It has no sound, and its pixels are square. It is a
    BigTIFF if it takes over 4 GB, or if the frames have no length.

    **Times.** The file starts at the first frame's time, and the last frame lasts as long as it did in its
    video. An MP4 whose last frames are uneven gets no B-frames, since it would then list a wrong duration.

    **Codecs.** Any encoder will do that FFmpeg can put in the container and read back, which is tried first
    with two frames. Times, HDR or a shape of pixels that the file cannot hold are a ValueError.

    **Safety.** The file is written under a hidden name and then moved, so ``kill -9`` can leave a
    ``.partial`` file. On a cluster each chunk begins with a keyframe, and all workers need the same PyAV.
    """
    check_choice("audio", audio, (True, False))
    place = Place.parse(target, storage_options or {})
    request = checked_request(printable(place.basename), codec, crf, lossless, gop)
    write(
        place, frame_source(frames), request, fps, times, bool(audio), overwrite=overwrite, progress=progress
    )


def write(
    place: Place,
    given: FrameSource,
    request: Request,
    fps: Any,
    times: Any,
    audio: bool | sounds.Stretch,
    *,
    overwrite: bool,
    progress: bool,
) -> None:
    """`audio` is whether to take the frames' own sound, or else the sound to take."""
    check_not_one_frame(given)
    length, video = length_of(given.frames), given.video
    _spare_inputs(given, place)
    own = (
        None if given.times is None else own_times(given.times, given.numbers, video.clock if video else None)
    )
    if audio is True:
        sounds.check_frames(given, request.container)
    if request.container == TIFF:
        timing = tiff.timing_of(given, fps, times, own)
        _check_count(length, timing.count)
        with _staged(place, overwrite) as path, _bar(place, length, progress) as bar:
            frames = _counted(in_turn(given), timing.count, bar)
            is_bgr = appearance_of(given.expression).is_bgr
            _check_count(tiff.write_pages(path, frames, length, timing, is_bgr=is_bgr), timing.count)
        return
    timestamps = Timestamps(request.container, fps, times, own)
    _check_count(length, timestamps.count)
    stretch = sounds.stretch_for(given, timestamps) if audio is True else audio
    if stretch:  # so that a refusal comes before any work
        sounds.encoding_for(Sound(stretch.video), request.container, request.lossless)
    sound = partial(sounds.encoded, stretch=stretch, lossless=request.lossless) if stretch else None
    with _staged(place, overwrite) as path:
        source, shape, dtype = described(given.frames)
        looks = appearance_of(given.expression)
        for settings in those_that_hold(candidates(request, shape, dtype, timestamps, looks), request, path):
            # An exact copy of the planes is given up for RGB if the pictures change part-way.
            with contextlib.suppress(PictureChanged), _bar(place, length, progress) as bar:
                return _write(path, given._replace(frames=source), settings, timestamps, sound, bar)


@contextlib.contextmanager
def _staged(place: Place, overwrite: bool) -> Iterator[str]:
    """A path to write to. The target may be none of the videos that are read meanwhile."""
    targets.check_free(place, overwrite)
    spare = cache(lambda reader: check_spared(reader.places, place))
    with targets.staged(place, overwrite) as path, inputs.watched(spare):
        yield path


def _bar(place: Place, length: int | None, progress: bool) -> Any:
    return progress_bar(f"Writing {printable(place.basename)}", length, disable=not progress)


def _write(
    path: str,
    given: FrameSource,
    settings: Settings,
    timestamps: Timestamps,
    sound: Soundtrack | None,
    bar: Any,
) -> None:
    if settings.size != (shape := settings.shape)[:2]:
        warn_at_caller(
            f"{settings.pixel_format} needs even sizes, so the last row or column is repeated: frames "
            f"of {shape[0]} x {shape[1]} are written as {settings.size[0]} x {settings.size[1]}. "
            "lossless=True keeps any size.",
            UserWarning,
        )
    if given.expression and settings.coding and settings.given_format == "ycbcr":
        given = given._replace(expression=in_ycbcr(given.expression, settings.coding))
    frames, client = _for_the_cluster(given, settings) or (in_turn(given), None)
    settings = replace(settings, threads=_threads(alone=not (client or current_worker())))
    with muxing(path, settings, timestamps, sound) as muxer:
        _check_count(_encode(frames, client, muxer, settings, timestamps, bar), timestamps.count)


def _check_count(count: int | None, time_count: int | None) -> None:
    if count == 0:
        raise ValueError("there are no frames to write")
    if count is not None and time_count not in (None, count):
        raise ValueError(f"there are {time_count} times for {count} frames")


def _spare_inputs(given: FrameSource, place: Place) -> None:
    for node in walk(given.expression) if given.expression else ():
        check_spared(node.video.places if isinstance(node, Read) else [], place)
    if is_dask_collection(given.frames):
        from videoarray._views import in_order  # dask.array takes long to import

        check_spared(in_order.places_of(given.frames), place)


def _for_the_cluster(given: FrameSource, settings: Settings) -> tuple[Any, Any] | None:
    """A dask array and the active client, if its workers can encode. A GIF's packets cannot be joined."""
    if settings.codec == "gif" or not (client := scheduler()[0]):
        return None
    if given.expression and (isinstance(given.frames, VideoArray) or settings.given_format == "ycbcr"):
        from videoarray._views.frame_array import array_of  # dask.array takes long to import

        return array_of(given.expression), client
    return (given.frames, client) if is_dask_array(given.frames) else None


def _threads(alone: bool) -> int:
    """An encoder that has the machine to itself gets as many threads as x264 would take."""
    return limit("threads", min(MOST_THREADS, cores() * 3 // 2) if alone else 1)


def _encode(
    frames: Any, client: Any, muxer: Muxer, settings: Settings, timestamps: Timestamps, bar: Any
) -> int:
    """Gives the number of frames."""
    lost_alpha = False
    if client:
        from videoarray._views import in_order  # dask.array takes long to import

        for chunk in in_order.on_cluster(frames, client, encode_chunk, settings, muxer.context.flags):
            muxer.write_chunk(chunk)
            bar.update(len(chunk.packets))
            lost_alpha |= chunk.lost_alpha
        count = len(frames)
    else:
        encoder = Encoder(muxer.context, settings)
        for packet in encoder.encode(_counted(frames, timestamps.count, bar)):
            muxer.write(packet)
        count, lost_alpha = encoder.count, encoder.lost_alpha
    if muxer.count != count:
        raise VideoError(
            f"{settings.codec} gave {muxer.count} packets for {count} frames. Use another codec."
        )
    if lost_alpha:
        warn_of_lost_alpha()
    return count


def _counted(frames: Iterable[Any], time_count: int | None, bar: Any) -> Iterator[Any]:
    for count, frame in enumerate(frames):
        if count == time_count:
            raise ValueError(f"there are {time_count} times, but more frames")
        yield frame
        bar.update()
