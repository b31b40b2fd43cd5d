"""Build the index of a TIFF, in which a page is a packet and a keyframe.

It lists the pages of all planes, with the times that the file states for them. `tiff_planes` makes a video's
index of it. A page of plain values is read straight from its position. Any other is decoded by tifffile, for
which `Index.packet_ticks` holds the offset of its directory.
"""

from dataclasses import replace

import numpy as np

from videoarray._decoding.tiff import TiffReader
from videoarray._decoding.tiff_pages import DamagedImage, compression_of, palette_of, separate_samples_of
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.index import Index
from videoarray._scanning.images import ImagePackets, check_stream, index_of_images
from videoarray._tiff import scanimage
from videoarray._tiff.listing import list_pages
from videoarray._tiff.stack import describe_stack

CLASSIC_BYTES = 2**32  # that the offsets of a file reach, unless it is a BigTIFF


def scan_tiff(source: Source, stream: int | None) -> Index:
    """List and label the pages of a TIFF, and return the index of all of them."""
    check_stream(source.place, stream)
    tiff = TiffReader(source, source.place)
    with tiff.guarded():
        listing = list_pages(tiff, source, trusted_bytes=_trusted_bytes(tiff, source))
        if not len(listing):
            raise DamagedImage(f"{source.place}: this TIFF is cut short, and has no whole page.")
        stack = describe_stack(tiff, source, listing)
        first_page = tiff.first_image
        has_palette = palette_of(first_page) is not None
    shape, dtype = listing.layouts[listing.layout_numbers[0]]
    index = index_of_images(
        shape,
        np.dtype(dtype),
        ImagePackets(listing.positions, listing.sizes, listing.flags, listing.coded_offsets),
        container="tiff",
        method="header" if listing.is_one_run else "packets",
        codec=compression_of(first_page),
        decoder_settings={
            "byteorder": tiff.file.byteorder,
            "planar": separate_samples_of(first_page) > 1 and len(shape) == 3,
            "has_palette": has_palette,
        },
        frames_from_header=listing.claimed_frames,
        cut_short=listing.is_cut_short or stack.labels.is_cut_short,
        stack=stack.to_json(),
    )
    return replace(index, times=np.array(stack.labels.times, np.float64))


def _trusted_bytes(tiff: TiffReader, source: Source) -> int | None:
    """How far a file's offsets can be trusted, if its program lets them overflow. None if all of them can."""
    if tiff.file.is_bigtiff:
        return None
    if tiff.head.is_lsm and source.size >= CLASSIC_BYTES:
        raise VideoError(
            f"{source.place}: the offsets in an LSM file of over 4 GB wrap around. Read it with tifffile, "
            "and save it as an OME-TIFF."
        )
    is_too_long = scanimage.is_scanimage(tiff) and source.size > scanimage.TRUSTED_BYTES
    return scanimage.TRUSTED_BYTES if is_too_long else None
