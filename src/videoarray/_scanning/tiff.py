"""Build the index of a TIFF, in which a page is a packet and a keyframe.

It lists the pages of all planes, with the times that the file states for them. `tiff_planes` makes a video's
index of it. A page of plain values is read straight from its position. Any other is decoded by tifffile, for
which `Index.packet_ticks` holds the offset of its directory.
"""

from dataclasses import replace

import numpy as np

from videoarray._decoding.tiff import TiffReader
from videoarray._decoding.tiff_pages import Unreadable, compression_of, palette_of
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.index import Index
from videoarray._scanning.images import check_stream, index_of
from videoarray._tiff import scanimage
from videoarray._tiff.listing import list_pages
from videoarray._tiff.stack import described

CLASSIC_BYTES = 2**32  # that the offsets of a file reach, unless it is a BigTIFF


def scan_tiff(source: Source, stream: int | None) -> Index:
    check_stream(source.place, stream)
    tiff = TiffReader(source, source.place)
    with tiff.guarded():
        listing = list_pages(tiff, source, trusted_bytes=_trusted_bytes(tiff, source))
        if not len(listing):
            raise Unreadable(f"{source.place}: this TIFF is cut short, and has no whole page.")
        stack, first = described(tiff, source, listing), tiff.first
        has_palette = palette_of(first) is not None
    shape, dtype = listing.layouts[listing.layout_numbers[0]]
    index = index_of(
        shape,
        np.dtype(dtype),
        np.stack([listing.positions, listing.sizes, listing.flags, listing.coded]),
        container="tiff",
        method="header" if listing.is_in_a_row else "packets",
        codec=compression_of(first),
        decoder_settings={
            "byteorder": tiff.file.byteorder,
            "planar": first.shaped[0] > 1 and len(shape) == 3,
            "has_palette": has_palette,
        },
        frames_from_header=listing.claimed,
        cut_short=listing.is_cut_short or stack.labels.is_cut_short,
        stack=stack.plain(),
    )
    return replace(index, times=np.array(stack.labels.times, np.float64))


def _trusted_bytes(tiff: TiffReader, source: Source) -> int | None:
    """How far the offsets in a file can be trusted, if its program lets them overflow."""
    if tiff.file.is_bigtiff:
        return None
    if tiff.head.is_lsm and source.size >= CLASSIC_BYTES:
        raise VideoError(
            f"{source.place}: the offsets in an LSM file of over 4 GB wrap around. Read it with tifffile, "
            "and save it as an OME-TIFF."
        )
    is_too_long = scanimage.is_scanimage(tiff) and source.size > scanimage.TRUSTED_BYTES
    return scanimage.TRUSTED_BYTES if is_too_long else None
