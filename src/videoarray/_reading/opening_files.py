"""Open several files side by side, each with its saved or new index."""

from collections.abc import Sequence
from typing import NamedTuple

from videoarray._decoding.stream import Stream
from videoarray._io.place import Place
from videoarray._io.source import SAMPLE_BYTES
from videoarray._model.errors import VideoError
from videoarray._model.options import Options
from videoarray._reading import recovery
from videoarray._runtime.limits import cores
from videoarray._runtime.look_ahead import map_in_order
from videoarray._runtime.progress import scan_bar
from videoarray._scanning import reuse

OPENING_THREADS = 16
BULK_BYTES = 2**21  # so that a short remote clip takes one request


class Segments(NamedTuple):
    """The streams of a video, and a sentence for each thing that was left out."""

    streams: list[Stream]
    losses: list[str]


def open_files(
    places: Sequence[Place], options: Options, in_bulk: bool, already_open: Stream | None = None
) -> Segments:
    """Open a stream for each file: the first on this thread, and then the others side by side.

    A file that cannot be read raises, unless ``recover=True`` leaves it out. `in_bulk` is as for
    `open_segments`.
    """
    shares_index_folder = in_bulk or len(places) > 1
    first_read_bytes = BULK_BYTES if in_bulk else SAMPLE_BYTES

    def open_file(place: Place) -> Stream | VideoError:
        if already_open is not None and place == already_open.source.place:
            return already_open
        try:
            return reuse.open_stream(place, options, shares_index_folder, first_read_bytes)
        except VideoError as error:
            return error

    outcomes = [open_file(places[0])]
    if len(places) > 1:
        threads = min(OPENING_THREADS, 2 * cores()) if places[0].local else OPENING_THREADS
        with scan_bar("Opening", len(places) - 1, "files") as bar:
            for outcome in map_in_order(open_file, places[1:], threads):
                outcomes.append(outcome)
                bar.update()
    streams, losses = recovery.readable_segments(outcomes, options.recover)
    return Segments(streams, losses)
