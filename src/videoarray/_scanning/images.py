"""Open a series of image files as one stream, and make the index of pictures that stand alone."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from videoarray._decoding import images
from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import TiffReader, is_tiff
from videoarray._decoding.tiff_pages import DamagedImage
from videoarray._io.finding import is_image, is_tiff_name
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.index import IMAGE_DECODER, Header, Index, Ints
from videoarray._model.options import Options
from videoarray._pixels.images import Image, pixel_format_of
from videoarray._scanning.timing import FALLBACK_RATE


class ImagePackets(NamedTuple):
    """Where the pictures of a TIFF or of a series of images lie, as parallel arrays."""

    positions: Ints  # in a series, the number of the file
    sizes: Ints
    flags: Ints
    coded_offsets: Ints  # the offset of the directory of a TIFF's page that needs decoding, or else 0


class _FirstImage(NamedTuple):
    """The first file of a series that can be decoded."""

    number: int
    image: Image
    codec: str


def open_series(places: Sequence[Place], options: Options) -> Stream | None:
    """The files as one stream with a frame each, or None if they are videos, animations or TIFF stacks."""
    if not all(map(is_image, places)):
        return None
    source = ImageFiles.listed(places)
    first = _decode_first_image(source, places, options.pixels.rotate)
    if first is None or _has_a_large_stack(source, places, first):
        return None
    check_stream(places[0], options.stream)
    file_count = len(places)
    packets = ImagePackets(
        positions=np.arange(file_count, dtype=np.int64),
        sizes=np.ones(file_count, np.int64),
        flags=np.zeros(file_count, np.int64),
        coded_offsets=np.zeros(file_count, np.int64),
    )
    index = index_of_images(
        first.image.shape,
        first.image.dtype,
        packets,
        container="images",
        codec=first.codec,
        decoder_settings={
            "has_palette": first.image.palette is not None,
            "has_trns": first.image.transparent is not None,
        },
    )
    return Stream(source.with_checksum_of(first.number), index)


def _decode_first_image(source: ImageFiles, places: Sequence[Place], rotate: bool) -> _FirstImage | None:
    """Decode the first file that is not damaged.

    The result is None if it is not a single image; raises if all are damaged.
    """
    errors = []
    for number, place in enumerate(places):
        try:
            if is_a_stack(place):
                return None
            image, codec = images.decode_file(source, number, rotate)
        except images.SeveralFrames:
            return None
        except DamagedImage as error:
            errors.append(error)
        else:
            return _FirstImage(number, image, codec)
    if len(places) == 1:  # it may be a video with a wrong name
        return None
    raise errors[0]


def _has_a_large_stack(source: ImageFiles, places: Sequence[Place], first: _FirstImage) -> bool:
    """True if a file that is too large for one image is a TIFF stack.

    Smaller files are not opened now. A stack among them is an error when it is read.
    """
    file_sizes = [size for size, _, _ in source.stamps]
    frame_bytes = math.prod(first.image.shape) * first.image.dtype.itemsize
    most_image_bytes = max(file_sizes[first.number], frame_bytes) + frame_bytes // 2 + 2**8
    return any(
        size > most_image_bytes and is_a_stack(place) for place, size in zip(places, file_sizes, strict=True)
    )


def are_single_images(places: Sequence[Place]) -> bool:
    """True if there are several files, all with the names of images, and the first is not a TIFF stack."""
    return len(places) > 1 and all(map(is_image, places)) and not is_a_stack(places[0])


def is_a_stack(place: Place) -> bool:
    """True for a TIFF of several pages. It reads only the start of the file."""
    if not is_tiff_name(place):
        return False
    source = Source.open(place)
    if not is_tiff(source):
        return False
    try:
        tiff = TiffReader(source, place)
        with tiff.guarded():
            return tiff.is_stack
    except DamagedImage:
        return False


def check_stream(place: Place, stream: int | None) -> None:
    """Raise if the option ``stream`` asks images for any stream but the first."""
    if stream:
        raise VideoError(f"{place}: stream={stream}, but images have only the video stream 0.")


def index_of_images(
    shape: tuple[int, ...], dtype: np.dtype[Any], packets: ImagePackets, **header_fields: Any
) -> Index:
    """An index in which each packet is a frame and a safe keyframe, at a rate that is made up.

    `header_fields` must give the container and the codec, and may replace any of the defaults.
    """
    frames = np.arange(len(packets.positions))
    step_seconds = 1 / FALLBACK_RATE
    times = frames * step_seconds
    defaults: dict[str, Any] = {
        "stream_id": 0,
        "stream_position": 0,
        "frames_from_header": 0,
        "by_position": True,
        "keys_inspected": True,
        "may_skip": True,
        "side_data": [],
        "display_matrix": [],
        "patches": [],
        "audio": [],
        "decoder": IMAGE_DECODER,
        "decoder_settings": {},
        "extradata": "",
        "preambles": [""],
        "primer": [int(packets.positions[0]), int(packets.sizes[0])],
        "method": "header",
        "pixel_format": pixel_format_of(shape, dtype),
        "height": shape[0],
        "width": shape[1],
        "sample_aspect_ratio": [1, 1],
        "start_seconds": 0.0,
        "duration_seconds": float(times[-1] + step_seconds),
        "times_repaired": True,
        "cut_short": False,
        "tags": {},
    }
    return Index(
        Header(**(defaults | header_fields)),
        packet_positions=packets.positions,
        packet_sizes=packets.sizes,
        packet_flags=packets.flags,
        packet_checksums=frames[:0],
        packet_ticks=packets.coded_offsets,
        frame_packets=frames,
        times=times,
        keyframes=frames,
        key_packets=frames,
        key_safe=np.ones_like(frames),
        key_preambles=np.zeros_like(frames),
    )
