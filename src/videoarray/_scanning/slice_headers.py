"""Open an H.264 MP4 without decoding its pixels.

Note [Slice headers]
    A scan needs the size, format and order of the first pictures, but not their pixels. H.264's decoder takes
    all of that from parameter sets, SEI and slice headers, and gives a picture whatever its slice data holds.
    So FFmpeg gets the first packets without their slice data: both in the scan, and when it probes the file.
    The result is used only if no packet fails, and the MP4's own tables predict those pictures. Any other
    file is opened again, and played as it is (test_slice_headers.py).
"""

from videoarray._bitstream import mp4
from videoarray._bitstream.h264 import H264
from videoarray._decoding.demuxer import SourceFile
from videoarray._io.source import Source
from videoarray._scanning.table import DemuxedPacket

# The missing data is no damage, so the decoder must neither conceal it nor log it as an error.
DECODER_OPTIONS = {"ec": "0", "log_level_offset": "64"}
MOST_SAMPLE_BYTES = 2**25  # a table that claims more may be garbled


class SliceDataFilter:
    """Keeps the slice data of an H.264 track from FFmpeg."""

    def __init__(self, source: Source, first_sample: mp4.FirstSample) -> None:
        self._syntax = H264(first_sample.extradata)
        self._first_position = first_sample.start
        self._first_packet = source.read(first_sample.start, first_sample.stop)
        self._first_headers = self._syntax.without_slice_data(self._first_packet)

    @classmethod
    def for_movie(cls, source: Source, moov: bytes) -> "SliceDataFilter | None":
        """The filter for an MP4 with this header, or None if it has no H.264."""
        first_sample = mp4.first_h264_sample(moov)
        if first_sample is None or first_sample.stop - first_sample.start > MOST_SAMPLE_BYTES:
            return None
        return cls(source, first_sample)

    def apply_to(self, file: SourceFile) -> None:
        """Filter the first packet as the demuxer reads it, since opening a file always decodes that."""
        file.overwrite(self._first_position, self._first_headers)

    def restored(self, packet: DemuxedPacket) -> DemuxedPacket:
        """A packet from that demuxer, with the bytes that the file has."""
        if packet.position == self._first_position and packet.data == self._first_headers:
            return packet._replace(data=self._first_packet)
        return packet

    def filtered(self, packet: DemuxedPacket) -> DemuxedPacket:
        """A packet without its slice data."""
        return packet._replace(data=self._syntax.without_slice_data(packet.data))
