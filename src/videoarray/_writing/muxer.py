"""Packets to a local file, with their times."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import av

from videoarray._model.errors import VideoError
from videoarray._writing import headers
from videoarray._writing.audio import AudioStream
from videoarray._writing.encoder import Chunk, configure
from videoarray._writing.settings import Settings
from videoarray._writing.timestamps import Timestamps

Soundtrack = Callable[[Any], AudioStream]  # adds the sound to a container
REORDERING = 2  # x264 and x265 show a picture at most so many places after they code it
READ_LATE = ("libx26", "mpeg1", "mpeg2")  # from an AVI, each picture gets the time of a later one


class Muxer:
    """One video stream in an open container, and the sound that keeps up with it."""

    def __init__(
        self, container: Any, settings: Settings, timestamps: Timestamps, sound: Soundtrack | None
    ) -> None:
        self._container, self._timestamps, self.count = container, timestamps, 0
        if settings.container == "avi" and settings.codec.startswith(READ_LATE) and timestamps.has_gaps:
            raise ValueError(
                f"FFmpeg would shift the gaps in time of {settings.codec} in .avi. Leave codec out, or write "
                f".mp4."
            )
        self._is_avi = settings.container == "avi"
        self.context: Any
        if stands_in := headers.needs_stand_in(settings):
            height, width = settings.size
            self._stream = container.add_mux_stream(
                headers.STAND_IN, settings.rate, height=height, width=width
            )
            self.context = av.CodecContext.create(settings.codec, "w")
        else:
            self._stream = container.add_stream(settings.codec, settings.rate)
            self.context = self._stream.codec_context
        configure(self.context, settings)
        self._stream.time_base = timestamps.tick
        if room := headers.room(settings):
            self._stream.metadata["title"] = " " * room
        if settings.codec == "libx265" and settings.container in ("mp4", "mov"):
            self.context.codec_tag = "hvc1"  # the only tag that QuickTime plays
        self._audio = sound(container) if sound else None
        try:
            if stands_in:
                self.context.open()
            container.start_encoding()
        except (
            av.error.ArgumentError,
            av.error.ExternalError,
            av.error.InvalidDataError,
            av.error.PatchWelcomeError,
        ) as error:
            raise ValueError(
                f"{settings.codec} cannot encode frames of {settings.size[0]} x {settings.size[1]} at "
                f"{float(settings.rate):g} fps into {settings.container} ({error.strerror}). Try another "
                "size, rate or codec."
            ) from None
        reorders = settings.codec.startswith(("libx26", "mpeg", "libvvenc")) and "bf" not in settings.options
        self._delay = REORDERING * reorders

    def write(self, packet: Any, first: int = 0) -> None:
        """`first` is the frame from which the packet's pts counts."""
        ticks, frame = self._timestamps.ticks, first + packet.pts
        packet.stream, packet.time_base = self._stream, self._timestamps.tick
        packet.pts, packet.dts = ticks(frame), ticks(self.count - self._delay)
        packet.duration = ticks(frame + 1) - ticks(frame)
        if self._audio:
            self._audio.write_until(packet.dts * float(self._timestamps.tick))
        self._container.mux_one(packet)
        self.count += 1

    def finish(self) -> None:
        """An AVI has no durations, so an empty chunk marks the last slot that the last frame fills."""
        if self._audio:
            self._audio.write_until(math.inf)
        ticks = self._timestamps.ticks
        if self._is_avi and ticks(self.count) - ticks(self.count - 1) > 1:
            packet = av.Packet(0)
            packet.stream, packet.time_base = self._stream, self._timestamps.tick
            packet.pts = packet.dts = ticks(self.count) - 1
            self._container.mux_one(packet)

    def write_chunk(self, chunk: Chunk) -> None:
        if chunk.extradata != (self.context.extradata or b""):
            raise VideoError(
                "a worker's encoder differs from the client's. Install the same PyAV on all of them."
            )
        first = self.count
        for data, frame, is_key in chunk.packets:
            packet = av.Packet(len(data))
            packet.update(data)
            packet.pts, packet.is_keyframe = frame, is_key
            self.write(packet, first)


@contextlib.contextmanager
def muxing(
    path: str, settings: Settings, timestamps: Timestamps, sound: Soundtrack | None = None
) -> Iterator[Muxer]:
    options = {"movflags": "+faststart"} if settings.container in ("mp4", "mov") else {}
    if options:  # the edit list counts in the movie's clock, and a coarse one can cut off a frame
        options["movie_timescale"] = options["video_track_timescale"] = str(timestamps.tick.denominator)
    if headers.room(settings):
        options["write_crc32"] = "0"  # the header will change
    container = av.open(path, "w", settings.container, container_options=options)
    try:
        yield (muxer := Muxer(container, settings, timestamps, sound))
        muxer.finish()
    except BaseException:
        with contextlib.suppress(Exception):
            container.close()
        raise
    container.close()
    headers.complete(path, settings)
