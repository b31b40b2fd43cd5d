"""The alpha of VP8 and VP9, which Matroska keeps beside each packet and only libvpx decodes."""

from dataclasses import replace

from videoarray._bitstream import matroska
from videoarray._io.source import Source
from videoarray._model.index import Header, Index

DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# A decoder takes the alpha as side data of this kind, which begins with this prefix.
KIND = "matroska_block_additional"
PREFIX = matroska.ALPHA.to_bytes(8)
READ_BYTES = 2**16  # a remote request goes on for this many


def is_hidden_in(header: Header) -> bool:
    """True if the stream has alpha that its usual decoder drops."""
    is_marked = any(key.lower() == "alpha_mode" and value == "1" for key, value in header.tags.items())
    return is_marked and header.codec in DECODERS and header.container.startswith("matroska")


def index_for(index: Index, format: str | None) -> Index:
    """Return the index to decode by: one that names libvpx as its decoder, if `format` needs hidden alpha."""
    header = index.header
    if format != "rgba" or not is_hidden_in(header):
        return index
    return replace(index, header=replace(header, decoder=DECODERS[header.codec]))


def of_packet(source: Source, index: Index, packet: int) -> bytes:
    """Read the coded alpha that follows a packet. It is empty unless the index names a decoder for alpha."""
    if index.header.decoder not in DECODERS.values() or not index.header.by_position:
        return b""

    def read(start: int, stop: int) -> bytes:
        return source.read(start, stop, start + READ_BYTES)

    packet_end = index.packet_positions.item(packet) + index.packet_sizes.item(packet)
    return matroska.alpha_after(read, packet_end, source.size)
