"""Label TIFFs of one page each that are not a set, if each says when or where it was taken."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import ParseError

import numpy as np

from videoarray._bitstream.tiff import DESCRIPTION, Chain, as_text
from videoarray._decoding.tiff import TiffReader
from videoarray._decoding.tiff_pages import DamagedImage
from videoarray._io.image_files import ImageFiles
from videoarray._io.place import Place
from videoarray._io.source import REQUESTS, Source
from videoarray._runtime.look_ahead import map_in_order
from videoarray._runtime.progress import scan_bar
from videoarray._tiff import metamorph, scanimage
from videoarray._tiff.labels import Labels
from videoarray._tiff.ome import Ome, is_ome


def labels_of(places: Sequence[Place]) -> Labels | None:
    """Labels with a row for each file, from the metadata of OME, ScanImage or MetaSeries.

    None if the first file has no such metadata. Then no other is read.
    """
    with contextlib.suppress(DamagedImage):
        tiff = TiffReader(Source.open(places[0]), places[0])
        with tiff.guarded():
            if is_ome(tiff.head):
                date, seconds = _ome_time(tiff.head.description)
                has_time = math.isfinite(date) or math.isfinite(seconds)
                return _ome_labels(_read_descriptions(places)) if has_time else None
            if scanimage.is_scanimage(tiff) and not tiff.head.is_imagej:
                return scanimage.labels_of(tiff, _read_descriptions(places))
            if tiff.head.is_metaseries:
                return metamorph.metaseries_labels(_read_descriptions(places))
    return None


def _read_descriptions(places: Sequence[Place]) -> Iterator[str]:
    """Read the description of each file's first page, under a progress bar."""
    files = ImageFiles.listed(places)

    def read_description(number: int) -> str:
        source = files.source_of(number)
        with source.kept_open() as read:
            first_directory = next(Chain(read, source.size).walk(), None)
            return as_text(first_directory.value(DESCRIPTION)) if first_directory else ""

    threads = 1 if places[0].local else REQUESTS
    with scan_bar("Opening", len(places), "files") as bar:
        for description in map_in_order(read_description, range(len(places)), threads):
            yield description
            bar.update()


def _ome_labels(descriptions: Iterator[str]) -> Labels:
    """A time series from each file's OME-XML.

    If the files' seconds rise, they all count from one start. Otherwise each counts from its file's date.
    """
    dates, seconds = np.array([_ome_time(description) for description in descriptions]).T
    are_rising = (np.diff(seconds) > 0).all()
    if not are_rising and np.isfinite(dates).any():
        seconds = dates - np.nanmin(dates) + np.nan_to_num(seconds)
    return Labels.time_series(len(seconds), seconds)


def _ome_time(description: str) -> tuple[float, float]:
    """The date in a file's OME-XML, and the seconds from then to its one page. Either may be NaN."""
    with contextlib.suppress(ParseError, ValueError):
        ome = Ome(description, samples_per_pixel=1)
        if ome.is_of_one_file:
            labels = ome.labels(np.zeros(1, np.int64))
            return labels.date, float(labels.times[0])
    return math.nan, math.nan
