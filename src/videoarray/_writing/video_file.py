"""Write one local video file with given settings, encoding in this process or on the cluster."""

from dataclasses import replace
from typing import Any

from videoarray._array import VideoArray
from videoarray._frame_source import FrameSource
from videoarray._model.errors import VideoError
from videoarray._runtime.limits import cores, current_worker, limit
from videoarray._runtime.log import warn_at_caller
from videoarray._writing.appearance import in_ycbcr
from videoarray._writing.audio import SoundEncoding
from videoarray._writing.encoder import Encoder, encode_chunk, warn_of_lost_alpha
from videoarray._writing.frames import (
    active_client,
    check_frame_count,
    counted,
    frames_in_order,
    is_dask_array,
)
from videoarray._writing.muxer import Muxer, muxing
from videoarray._writing.settings import EncoderSettings
from videoarray._writing.timestamps import Timestamps

MOST_THREADS = 16


def write_video_file(
    path: str,
    source: FrameSource,
    settings: EncoderSettings,
    timestamps: Timestamps,
    sound: SoundEncoding | None,
    bar: Any,
) -> None:
    """Encode the frames, and mux them and the sound into the file at `path`."""
    _warn_of_padding(settings)
    if source.expression and settings.coding and settings.input_format == "ycbcr":
        source = source._replace(expression=in_ycbcr(source.expression, settings.coding))
    client = None if settings.codec == "gif" else active_client()  # a GIF's packets cannot be joined
    dask_frames = _as_dask_array(source, settings) if client else None
    is_on_cluster = dask_frames is not None
    frames: Any = dask_frames if is_on_cluster else frames_in_order(source)
    settings = replace(settings, threads=_encoder_threads(is_on_cluster))
    with muxing(path, settings, timestamps, sound) as muxer:
        if is_on_cluster:
            frame_count, lost_alpha = _encode_on_cluster(frames, client, muxer, settings, bar)
        else:
            frame_count, lost_alpha = _encode_here(
                counted(frames, timestamps.time_count, bar), muxer, settings
            )
        if muxer.packet_count != frame_count:
            raise VideoError(
                f"{settings.codec} gave {muxer.packet_count} packets for {frame_count} frames. Use another "
                "codec."
            )
        if lost_alpha:
            warn_of_lost_alpha()
        check_frame_count(frame_count, timestamps.time_count)


def _warn_of_padding(settings: EncoderSettings) -> None:
    height, width = settings.shape[:2]
    stored_height, stored_width = settings.size
    if (height, width) != settings.size:
        warn_at_caller(
            f"{settings.pixel_format} needs even sizes, so the last row or column is repeated: frames "
            f"of {height} x {width} are written as {stored_height} x {stored_width}. "
            "lossless=True keeps any size.",
            UserWarning,
        )


def _as_dask_array(source: FrameSource, settings: EncoderSettings) -> Any:
    """The frames as a dask array that workers can encode, or None if they are not lazy."""
    if source.expression and (isinstance(source.frames, VideoArray) or settings.input_format == "ycbcr"):
        from videoarray._views.frame_array import array_of  # dask.array takes long to import

        return array_of(source.expression)
    return source.frames if is_dask_array(source.frames) else None


def _encoder_threads(is_on_cluster: bool) -> int:
    """The threads of an encoder. One that has the machine to itself gets as many as x264 would take."""
    if is_on_cluster or current_worker():
        return limit("threads", 1)
    return limit("threads", min(MOST_THREADS, cores() * 3 // 2))


def _encode_here(frames: Any, muxer: Muxer, settings: EncoderSettings) -> tuple[int, bool]:
    """Encode and mux the frames in this process. Gives their number, and whether any alpha was lost."""
    encoder = Encoder(muxer.context, settings)
    for packet in encoder.encode(frames):
        muxer.write(packet)
    return encoder.frame_count, encoder.lost_alpha


def _encode_on_cluster(
    frames: Any, client: Any, muxer: Muxer, settings: EncoderSettings, bar: Any
) -> tuple[int, bool]:
    """Have workers encode the chunks of a dask array, and mux their packets here, in order.

    Gives the number of frames, and whether any alpha was lost.
    """
    from videoarray._views import in_order  # dask.array takes long to import

    lost_alpha = False
    for chunk in in_order.on_cluster(frames, client, encode_chunk, settings, muxer.context.flags):
        muxer.write_chunk(chunk)
        bar.update(len(chunk.packets))
        lost_alpha |= chunk.lost_alpha
    return len(frames), lost_alpha
