"""Open a series of image files as one stream, and make the index of pictures that stand alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from videoarray._decoding import images
from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import TiffReader, is_tiff
from videoarray._decoding.tiff_pages import Unreadable
from videoarray._io.finding import is_image, is_tiff_name
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.index import IMAGE_DECODER, Header, Index, Ints
from videoarray._model.options import Options
from videoarray._pixels.images import pixel_format_of

FPS = 25  # of images without times; it is what FFmpeg takes for a stream without any


def open_series(places: Sequence[Place], options: Options) -> Stream | None:
    """The files as one stream with a frame each, or None if they are videos, animations or TIFF stacks."""
    if not all(map(is_image, places)):
        return None
    source, failures = ImageFiles.listed(places), []
    for number, place in enumerate(places):
        try:
            if is_a_stack(place):
                return None
            first, codec = images.decoded(source, number, options.pixels.rotate)
            break
        except images.SeveralFrames:
            return None
        except Unreadable as error:
            failures.append(error)
    else:
        if len(places) == 1:  # it may be a video with a wrong name
            return None
        raise failures[0]
    # Only a file that is too large for one image is looked into now. Any other stack is an error when read.
    frame_bytes = math.prod(first.shape) * first.dtype.itemsize
    largest = max(source.stamps[number][0], frame_bytes) + frame_bytes // 2 + 2**8
    if any(
        size > largest and is_a_stack(place) for place, (size, *_) in zip(places, source.stamps, strict=True)
    ):
        return None
    check_stream(places[0], options.stream)
    count = len(places)
    index = index_of(
        first.shape,
        first.dtype,
        packets=np.stack([np.arange(count), np.ones(count, np.int64), *np.zeros((2, count), np.int64)]),
        container="images",
        codec=codec,
        decoder_settings={
            "has_palette": first.palette is not None,
            "has_trns": first.transparent is not None,
        },
    )
    return Stream(source.known_by(number), index)


def are_single_images(places: Sequence[Place]) -> bool:
    """True if the files have the names of images, and the first is no TIFF stack."""
    return len(places) > 1 and all(map(is_image, places)) and not is_a_stack(places[0])


def is_a_stack(place: Place) -> bool:
    """True for a TIFF of several pages. It reads only the start of the file."""
    if not is_tiff_name(place) or not is_tiff(source := Source.open(place)):
        return False
    try:
        with (tiff := TiffReader(source, place)).guarded():
            return tiff.is_stack
    except Unreadable:
        return False


def check_stream(place: Place, stream: int | None) -> None:
    if stream:
        raise VideoError(f"{place}: stream={stream}, but images have only the video stream 0.")


def index_of(shape: tuple[int, ...], dtype: np.dtype[Any], packets: Ints, **facts: Any) -> Index:
    """`packets` has four rows: positions, sizes, flags and the offsets of TIFF pages that need decoding.

    Its rate is made up.
    """
    positions, sizes, flags, offsets = packets
    frames = np.arange(len(positions))
    step = 1 / FPS
    times = frames * step
    known: dict[str, Any] = {
        **dict.fromkeys(("stream_id", "stream_position", "frames_from_header"), 0),
        **dict.fromkeys(("by_position", "keys_inspected", "may_skip"), True),
        **{name: [] for name in ("side_data", "display_matrix", "patches", "audio")},
        "decoder": IMAGE_DECODER,
        "decoder_settings": {},
        "extradata": "",
        "preambles": [""],
        "primer": [int(positions[0]), int(sizes[0])],
        "method": "header",
        "pixel_format": pixel_format_of(shape, dtype),
        "height": shape[0],
        "width": shape[1],
        "sample_aspect_ratio": [1, 1],
        "start_seconds": 0.0,
        "duration_seconds": float(times[-1] + step),
        "times_repaired": True,
        "cut_short": False,
        "tags": {},
    }
    return Index(
        Header(**known | facts),
        packet_positions=positions,
        packet_sizes=sizes,
        packet_flags=flags,
        packet_checksums=frames[:0],
        packet_ticks=offsets,
        frame_packets=frames,
        times=times,
        keyframes=frames,
        key_packets=frames,
        key_safe=np.ones_like(frames),
        key_preambles=np.zeros_like(frames),
    )
