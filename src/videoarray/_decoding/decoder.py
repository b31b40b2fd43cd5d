"""One FFmpeg decoder, made from the index alone.

Note [Late damage flags]
    H.264's decoder copies a reordered picture's damage flag when it outputs the picture, perhaps while
    another thread still decodes it. So pictures are held back by one more for each thread. A drain outputs
    them all at once, so it is preceded by one packet a thread that neither holds nor releases a picture
    (test_damage.py::test_threads_do_not_hide_damage and the tests after it).
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from videoarray._model.errors import VideoError
from videoarray._runtime.forking import leak_in_children
from videoarray._runtime.limits import limit

Settings = dict[str, Any]
SideData = Iterable[tuple[str, bytes]]
# Other decoders gain little from threads, or stop reporting damage with them. AV1's outputs a picture that
# failed, and says so packets later or never (test_damage.py::test_av1_gives_each_picture_with_its_packet).
THREAD_TYPES = {
    **dict.fromkeys(("h264", "hevc", "vvc", "vp8", "vp9"), "FRAME"),
    **dict.fromkeys(("ffv1", "prores", "jpeg2000", "dnxhd"), "SLICE"),
}
# H.264's decoder marks its pictures instead. TIFF's would refuse sound tags that it has no use for.
NEVER_STRICT = ("h264", "tiff")
MOST_THREADS = 8
SMALL_PIXELS = 320 * 240  # below this, handing a packet to a thread costs more than it saves
H264_MOST_DELAY = 16  # pictures that its decoder can hold back
H264_DELIMITER = b"\x09\xf0"
_SETTINGS = (
    *("width", "height", "pix_fmt", "bits_per_coded_sample", "bits_per_raw_sample", "reorder_depth"),
    *("color_range", "colorspace", "color_primaries", "color_trc", "field_order", "chroma_sample_location"),
)


def settings_of(context: Any) -> Settings:
    """Return what a demuxer told its decoder, as plain values that an index can store."""
    settings: Settings = {}
    for name in _SETTINGS:
        value = getattr(context, name, None)
        if value is not None:
            settings[name] = value if isinstance(value, str) else int(value)
    try:
        settings["codec_tag"] = context.codec_tag
    except UnicodeDecodeError as error:
        settings["codec_tag"] = error.object.decode(errors="replace")
    return settings


def limiting_options() -> dict[str, str]:
    """Options that make a decoder refuse an oversized picture before it allocates one."""
    return {"max_pixels": str(min(limit("max-pixels"), 2**31 - 1))}


def check_memory(pixels: int, error: Exception | None = None) -> None:
    """Raise MemoryError if a failure to decode pictures of this size is from lack of memory, not damage.

    Many decoders report a failed allocation as invalid data, so this asks FFmpeg for a few pictures' worth
    (test_out_of_memory.py).
    """
    if not isinstance(error, MemoryError):
        with contextlib.suppress(MemoryError):
            av.Packet(min(2**24 + 16 * pixels, 2**30))
            return
    raise MemoryError(
        "FFmpeg ran out of memory. Give the process more, or lower videoarray.threads and "
        "videoarray.decoders in dask.config."
    ) from None


def make_packet(data: bytes, number: int, side_data: SideData = (), *, is_key: bool = False) -> Any:
    """A packet for a decoder, with its number as its pts: see Note [Pictures are named by packet]."""
    packet = av.Packet(len(data))  # FFmpeg reads past the end, and only its own buffers are padded
    packet.update(data)
    packet.pts = number
    if is_key:  # without the flag, a PNG is added to the picture before it
        packet.is_keyframe = True
    for kind, value in side_data:
        entry = PacketSideData(packet_sidedata_type_from_literal(kind), len(value))  # type: ignore[call-arg, arg-type]
        entry.update(value)
        packet.set_sidedata(entry)
    return packet


class Decoder:
    """An FFmpeg decoder. With `strict`, it raises the errors that it would otherwise hide."""

    def __init__(self, name: str, settings: Settings, extradata: bytes, threads: int, strict: bool) -> None:
        try:
            context: Any = av.CodecContext.create(name, "r")
        except ValueError:
            raise VideoError(f"this build of PyAV has no {name} decoder") from None
        options = limiting_options() | _apply_settings(context, settings)
        context.extradata = extradata or None
        self.threads = threads_for(name, settings, threads)
        context.thread_count = self.threads
        context.thread_type = THREAD_TYPES.get(name, "SLICE")
        self._filler_packets: list[bytes] = []  # to send before a drain
        if name == "h264" and self.threads > 1 and context.reorder_depth:  # see Note [Late damage flags]
            context.reorder_depth += self.threads
            self._filler_packets = [_h264_filler_packet(extradata)] * (self.threads - 1)
        if strict and name not in NEVER_STRICT:
            options["err_detect"] = "crccheck+explode"
        context.options = options
        self.context = context
        if self.threads > 1:
            leak_in_children(self)

    def decode(self, packet: Any) -> list[av.VideoFrame]:
        """Decode a packet, and return the pictures that are now ready. None drains all that are left."""
        pictures: list[av.VideoFrame] = []
        if packet is None and self._filler_packets:
            self.context.skip_frame = "NONREF"  # or a packet with no picture is an error
            try:
                for filler in self._filler_packets:
                    pictures += self.context.decode(make_packet(filler, -1))
            finally:
                self.context.skip_frame = "DEFAULT"
        pictures += self.context.decode(packet)
        return pictures


def _apply_settings(context: Any, settings: Settings) -> dict[str, str]:
    """Set the settings that PyAV has attributes for on a codec context. Return the rest as FFmpeg options."""
    options = {}
    for name, value in settings.items():
        if name == "codec_tag":
            if value.isascii():
                context.codec_tag = value
        elif hasattr(type(context), name):
            setattr(context, name, value)
        else:
            options[name] = str(value)
    return options


def _h264_filler_packet(extradata: bytes) -> bytes:
    """A packet with no picture: just an access unit delimiter, framed as the stream's other units are."""
    is_avcc = len(extradata) > 6 and extradata[0] == 1  # units follow their lengths, not start codes
    if not is_avcc:
        return b"\0\0\0\1" + H264_DELIMITER
    length_bytes = (extradata[4] & 3) + 1
    return len(H264_DELIMITER).to_bytes(length_bytes) + H264_DELIMITER


def overlaps_pictures(name: str) -> bool:
    """True if threads let this decoder work on several pictures at once."""
    return THREAD_TYPES.get(name) == "FRAME"


def threads_for(name: str, settings: Settings, threads: int) -> int:
    """How many of `threads` a decoder can use."""
    is_small = settings.get("height", 0) * settings.get("width", 0) < SMALL_PIXELS
    if is_small and not limit("threads"):  # a user who sets the threads gets them
        return 1
    if name == "h264":  # each thread holds back one more picture: see Note [Late damage flags]
        threads = max(1, min(threads, H264_MOST_DELAY - settings.get("reorder_depth", 0)))
    return min(threads, MOST_THREADS) if name in THREAD_TYPES else 1
