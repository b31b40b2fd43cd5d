"""`imwrite`: check the arguments, settle the times and the sound, and write a TIFF stack or a video."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any

from dask.base import is_dask_collection
from numpy.typing import ArrayLike

from videoarray._audio.sound import Sound
from videoarray._expressions.nodes.arrays import input_places
from videoarray._frame_source import FrameSource, check_not_one_frame, frame_source
from videoarray._io.overwriting import check_not_an_input
from videoarray._io.place import Place
from videoarray._model.options import PathLike, check_choice
from videoarray._model.wording import printable
from videoarray._pixels.ycbcr import PictureChanged
from videoarray._reading import inputs
from videoarray._reading.array_places import places_in
from videoarray._runtime.progress import progress_bar
from videoarray._writing import target as targets
from videoarray._writing import tiff
from videoarray._writing.appearance import appearance_of
from videoarray._writing.audio import (
    SoundEncoding,
    SoundRange,
    choose_encoding,
    range_of_frames,
    sound_of_frames,
)
from videoarray._writing.frames import check_frame_count, counted, frames_in_order, length_of, peek
from videoarray._writing.settings import TIFF, WriteRequest, candidate_settings, checked_request
from videoarray._writing.timestamps import Timestamps, source_times_of
from videoarray._writing.trial import settings_that_work
from videoarray._writing.video_file import write_video_file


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
        Rising seconds, one a frame, in place of the video's own. They are shifted to start at 0.
    codec : str, optional
        An FFmpeg encoder. By default H.264, or the container's own.
    crf : float, optional
        Lower is better and larger. For H.264 the default is 18.
    lossless : bool
        Keep every bit. Few players show such a file.
    gop : int, optional
        Frames from one keyframe to the next. By default those of a second.
    audio : bool
        Carry over the sound. The frames must be an unbroken range of a video at its own times, processed or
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

    **Times.** The first frame is at 0 in the file, and the last frame lasts as long as it did in its
    video. An MP4 whose last frames are uneven gets no B-frames, since it would then list a wrong duration.

    **Codecs.** Any encoder will do that FFmpeg can put in the container and read back, which is tried first
    with two frames. Times, HDR or a shape of pixels that the file cannot hold are a ValueError.

    **Safety.** The file is written under a hidden name and then moved, so ``kill -9`` can leave a
    ``.partial`` file. On a cluster each chunk begins with a keyframe, and all workers need the same PyAV.
    """
    check_choice("audio", audio, (True, False))
    place = Place.parse(target, storage_options or {})
    request = checked_request(printable(place.basename), codec, crf, lossless, gop)
    source = frame_source(frames)
    destination = Destination(place, overwrite=overwrite, progress=progress)
    write(destination, source, request, fps=fps, times=times, audio=bool(audio))


@dataclass(frozen=True)
class Destination:
    """Where a file is written, whether it may replace another, and whether a progress bar is shown."""

    place: Place
    overwrite: bool
    progress: bool

    @contextlib.contextmanager
    def staged(self) -> Iterator[str]:
        """Give a temporary path to write to, which becomes the file if the block ends well.

        Meanwhile, reading from a video that the file would replace is an error.
        """
        targets.check_free(self.place, self.overwrite)
        check_reader = cache(lambda reader: check_not_an_input(reader.places, self.place))
        with targets.staged(self.place, self.overwrite) as path, inputs.watched(check_reader):
            yield path

    def progress_bar(self, frame_count: int | None) -> Any:
        title = f"Writing {printable(self.place.basename)}"
        return progress_bar(title, frame_count, disable=not self.progress)


def write(
    destination: Destination,
    source: FrameSource,
    request: WriteRequest,
    *,
    fps: Any,
    times: Any,
    audio: bool | SoundRange,
) -> None:
    """Write the frames, for `imwrite` and ``videoarray clip``. Times and sound are checked before any work.

    `audio` is True for the sound that belongs to the frames, False for none, or else the range to take.
    """
    check_not_one_frame(source)
    frame_count = length_of(source.frames)
    _check_is_no_input(destination.place, source)
    source_times = source_times_of(source)
    sound = sound_of_frames(source, request.container) if audio is True else None
    if request.container == TIFF:
        timing = tiff.timing_of(source, fps, times, source_times)
        check_frame_count(frame_count, timing.time_count)
        _write_tiff(destination, source, frame_count, timing)
    else:
        timestamps = Timestamps(request.container, fps, times, source_times)
        check_frame_count(frame_count, timestamps.time_count)
        sound_encoding = _sound_encoding(audio, sound, source, timestamps, request)
        _write_video(destination, source, frame_count, request, timestamps, sound_encoding)


def _check_is_no_input(place: Place, source: FrameSource) -> None:
    """Raise if writing to `place` would replace a file that the frames are read from."""
    if source.expression:
        check_not_an_input(input_places(source.expression), place)
    if is_dask_collection(source.frames):
        from videoarray._views.dask_operands import places_of  # dask.array takes long to import

        check_not_an_input(places_of(source.frames), place)
    elif hasattr(source.frames, "shape"):
        check_not_an_input(places_in(source.frames), place)


def _sound_encoding(
    audio: bool | SoundRange,
    sound: Sound | None,
    source: FrameSource,
    timestamps: Timestamps,
    request: WriteRequest,
) -> SoundEncoding | None:
    """Settle which sound the file gets, if any, and its codec.

    If `audio` is a range, it is that range. If `audio` is True, it is the part of `sound` that belongs to the
    frames. If `audio` is False, `sound` is None too.
    """
    if isinstance(audio, SoundRange):
        return choose_encoding(Sound(audio.video), audio, request.container, request.lossless)
    if sound is None:
        return None
    return choose_encoding(sound, range_of_frames(source, timestamps), request.container, request.lossless)


def _write_tiff(
    destination: Destination, source: FrameSource, frame_count: int | None, timing: tiff.WrittenTiming
) -> None:
    with destination.staged() as path, destination.progress_bar(frame_count) as bar:
        frames = counted(frames_in_order(source), timing.time_count, bar)
        is_bgr = appearance_of(source.expression).is_bgr
        written_count = tiff.write_pages(path, frames, frame_count, timing, is_bgr=is_bgr)
        check_frame_count(written_count, timing.time_count)


def _write_video(
    destination: Destination,
    source: FrameSource,
    frame_count: int | None,
    request: WriteRequest,
    timestamps: Timestamps,
    sound: SoundEncoding | None,
) -> None:
    """Write the video with the best settings that work."""
    with destination.staged() as path:
        frames, shape, dtype = peek(source.frames)
        source = source._replace(frames=frames)
        appearance = appearance_of(source.expression)
        candidates = candidate_settings(request, shape, dtype, timestamps, appearance)
        for settings in settings_that_work(candidates, request, path):
            # An exact copy of the planes is given up for RGB if the pictures change part-way.
            with contextlib.suppress(PictureChanged), destination.progress_bar(frame_count) as bar:
                write_video_file(path, source, settings, timestamps, sound, bar)
                return
