"""The labels of files that have one page each and are no set, where each says when or where it was taken."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import ParseError

import numpy as np

from videoarray._bitstream.tiff import DESCRIPTION, Chain, as_text
from videoarray._decoding.tiff import TiffReader
from videoarray._decoding.tiff_pages import Unreadable
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import REQUESTS, Source
from videoarray._runtime.look_ahead import map_in_order
from videoarray._runtime.progress import scan_bar
from videoarray._tiff import metamorph, scanimage
from videoarray._tiff.labels import Labels
from videoarray._tiff.ome import Ome, is_ome


def labels_of(places: Sequence[Place]) -> Labels | None:
    """None if the first file has no such metadata. Then no other is read."""
    with contextlib.suppress(Unreadable):
        tiff = TiffReader(Source.open(places[0]), places[0])
        with tiff.guarded():
            if is_ome(tiff.head):
                is_timed = any(map(math.isfinite, _moment(tiff.head.description)))
                return _of_ome(_descriptions(places)) if is_timed else None
            if scanimage.is_scanimage(tiff) and not tiff.head.is_imagej:
                return scanimage.labels_of(tiff, _descriptions(places))
            if tiff.head.is_metaseries:
                return metamorph.of_metaseries(_descriptions(places))
    return None


def _descriptions(places: Sequence[Place]) -> Iterator[str]:
    files = ImageFiles.listed(places)

    def description(number: int) -> str:
        source = files.source_of(number)
        with source.kept_open() as read:
            first = next(Chain(read, source.size).walk(), None)
            return as_text(first.value(DESCRIPTION)) if first else ""

    with scan_bar("Opening", len(places), "files") as bar:
        for text in map_in_order(description, range(len(places)), 1 if places[0].local else REQUESTS):
            yield text
            bar.update()


def _of_ome(texts: Iterator[str]) -> Labels:
    """Either all files count their seconds from one start, or each from its own date."""
    dates, seconds = np.array(list(map(_moment, texts))).T
    if not (np.diff(seconds) > 0).all() and np.isfinite(dates).any():
        seconds = dates - np.nanmin(dates) + np.nan_to_num(seconds)
    return Labels.in_time(len(seconds), seconds)


def _moment(text: str) -> tuple[float, float]:
    """The date of a file's one page, and its seconds since then."""
    with contextlib.suppress(ParseError, ValueError):
        if (ome := Ome(text, 1)).is_of_one_file:
            labels = ome.labels(np.zeros(1, np.int64))
            return labels.date, float(labels.times[0])
    return math.nan, math.nan
