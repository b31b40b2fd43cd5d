"""Write packets to a local file, and give them their times."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import av

from videoarray._model.errors import VideoError
from videoarray._writing import headers
from videoarray._writing.audio import SoundEncoding, add_encoded_stream
from videoarray._writing.encoder import EncodedChunk, configure
from videoarray._writing.settings import EncoderSettings
from videoarray._writing.timestamps import Timestamps

REORDERING_FRAMES = 2  # x264 and x265 show a picture at most so many places after they code it
# These are the starts of encoders' names.
REORDERING_CODECS = ("libx26", "mpeg", "libvvenc")
READ_LATE_FROM_AVI = ("libx26", "mpeg1", "mpeg2")  # each picture gets the time of a later one


class Muxer:
    """One video stream in an open container, and the sound that keeps up with it.

    `context` is the stream's codec context, which is open and ready for an `Encoder`.
    """

    def __init__(
        self, container: Any, settings: EncoderSettings, timestamps: Timestamps, sound: SoundEncoding | None
    ) -> None:
        self._container = container
        self._timestamps = timestamps
        self._is_avi = settings.container == "avi"
        self.packet_count = 0
        if self._is_avi and settings.codec.startswith(READ_LATE_FROM_AVI) and timestamps.has_gaps:
            raise ValueError(
                f"FFmpeg would shift the gaps in time of {settings.codec} in .avi. Leave codec out, or write "
                f".mp4."
            )
        self._stream, self.context = _add_video_stream(container, settings, timestamps)
        self._audio = add_encoded_stream(container, sound) if sound else None
        self._start_encoding(settings)
        has_b_frames = settings.codec.startswith(REORDERING_CODECS) and "bf" not in settings.options
        # Decoding runs so far ahead that no dts is after its pts.
        self._decoding_lead_frames = REORDERING_FRAMES if has_b_frames else 0

    def _start_encoding(self, settings: EncoderSettings) -> None:
        """Open the encoders and write the file's header. Raises ValueError if FFmpeg refuses the settings."""
        try:
            if headers.needs_stand_in(settings):  # the container does not know this context
                self.context.open()
            self._container.start_encoding()
        except (
            av.error.ArgumentError,
            av.error.ExternalError,
            av.error.InvalidDataError,
            av.error.PatchWelcomeError,
        ) as error:
            height, width = settings.size
            raise ValueError(
                f"{settings.codec} cannot encode frames of {height} x {width} at "
                f"{float(settings.rate):g} fps into {settings.container} ({error.strerror}). Try another "
                "size, rate or codec."
            ) from None

    def write(self, packet: Any, first_frame: int = 0) -> None:
        """Mux the next packet, and the sound up to it.

        Its pts is a frame's number, counted from `first_frame`.
        """
        ticks = self._timestamps.ticks
        frame = first_frame + packet.pts
        packet.stream = self._stream
        packet.time_base = self._timestamps.tick
        packet.pts = ticks(frame)
        packet.dts = ticks(self.packet_count - self._decoding_lead_frames)
        packet.duration = ticks(frame + 1) - ticks(frame)
        if self._audio:
            self._audio.write_until(packet.dts * float(self._timestamps.tick))
        self._container.mux_one(packet)
        self.packet_count += 1

    def write_chunk(self, chunk: EncodedChunk) -> None:
        """Mux the packets that a worker has encoded, as the next frames."""
        if chunk.extradata != (self.context.extradata or b""):
            raise VideoError(
                "a worker's encoder differs from the client's. Install the same PyAV on all of them."
            )
        first_frame = self.packet_count
        for data, frame_in_chunk, is_keyframe in chunk.packets:
            packet = av.Packet(len(data))
            packet.update(data)
            packet.pts = frame_in_chunk
            packet.is_keyframe = is_keyframe
            self.write(packet, first_frame)

    def finish(self) -> None:
        """Mux the rest of the sound, and make the last frame last as long as it should."""
        if self._audio:
            self._audio.write_until(math.inf)
        if self._is_avi:
            self._mark_end_of_avi()

    def _mark_end_of_avi(self) -> None:
        """Write an empty packet at the last tick that the last frame fills, since an AVI has no durations."""
        last_frame_ticks = self._timestamps.ticks(self.packet_count - 1)
        end_ticks = self._timestamps.ticks(self.packet_count)
        if end_ticks - last_frame_ticks > 1:
            packet = av.Packet(0)
            packet.stream = self._stream
            packet.time_base = self._timestamps.tick
            packet.pts = packet.dts = end_ticks - 1
            self._container.mux_one(packet)


def _add_video_stream(container: Any, settings: EncoderSettings, timestamps: Timestamps) -> tuple[Any, Any]:
    """Add the video stream to the container.

    Gives it, and the configured codec context that encodes for it.
    """
    context: Any
    if headers.needs_stand_in(settings):
        height, width = settings.size
        stream = container.add_mux_stream(headers.STAND_IN, settings.rate, height=height, width=width)
        context = av.CodecContext.create(settings.codec, "w")
    else:
        stream = container.add_stream(settings.codec, settings.rate)
        context = stream.codec_context
    configure(context, settings)
    stream.time_base = timestamps.tick
    reserved_bytes = headers.bytes_to_reserve(settings)
    if reserved_bytes:
        stream.metadata["title"] = " " * reserved_bytes
    if settings.codec == "libx265" and settings.container in ("mp4", "mov"):
        context.codec_tag = "hvc1"  # the only tag that QuickTime plays
    return stream, context


@contextlib.contextmanager
def muxing(
    path: str, settings: EncoderSettings, timestamps: Timestamps, sound: SoundEncoding | None = None
) -> Iterator[Muxer]:
    """Give a `Muxer` that writes to `path`. If the block ends well, the file is complete."""
    options = _container_options(settings, timestamps)
    container = av.open(path, "w", settings.container, container_options=options)
    try:
        muxer = Muxer(container, settings, timestamps, sound)
        yield muxer
        muxer.finish()
    except BaseException:
        with contextlib.suppress(Exception):
            container.close()
        raise
    container.close()
    headers.patch(path, settings)


def _container_options(settings: EncoderSettings, timestamps: Timestamps) -> dict[str, str]:
    if settings.container in ("mp4", "mov"):
        # The edit list counts in the movie's clock, and a coarse one can cut off a frame.
        timescale = str(timestamps.tick.denominator)
        return {"movflags": "+faststart", "movie_timescale": timescale, "video_track_timescale": timescale}
    if headers.bytes_to_reserve(settings):
        return {"write_crc32": "0"}  # the header will change
    return {}
