"""What is known of the pages of one TIFF from that file alone. Its saved index keeps this."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from videoarray._decoding.tiff import TiffReader
from videoarray._io.source import Source
from videoarray._model.index import Index, Ints, pack_numbers, unpack_numbers
from videoarray._tiff import metamorph, micromanager, scanimage, series
from videoarray._tiff.labels import Labels
from videoarray._tiff.listing import Layout, Listing, texts_of
from videoarray._tiff.ome import Ome, is_ome


@dataclass(frozen=True, eq=False)
class Stack:
    """The arrays have a row for each packet of the file's index."""

    labels: Labels
    directories: Ints
    layouts: list[Layout]
    layout_numbers: Ints
    may_be_in_a_set: bool = False
    uuid: str = ""

    def plain(self) -> dict[str, Any]:
        """As JSON, for `Header.stack`. The pages' times go to the index's own."""
        labels = self.labels
        return {
            "axes": [[axis, _packed(numbers)] for axis, numbers in labels.axes.items()],
            "step": labels.step if math.isfinite(labels.step) else None,
            "is_step_guessed": bool(labels.is_step_guessed),
            "are_times_made_up": labels.are_times_made_up,
            "date": labels.date if math.isfinite(labels.date) else None,
            "names": {axis: list(names) for axis, names in labels.names.items()},
            "doubtful_axis": labels.doubtful_axis,
            "why_unnamed": labels.why_unnamed,
            "may_end_in_a_volume": bool(labels.may_end_in_a_volume),
            "follows_on": bool(labels.follows_on),
            "directories": _packed(self.directories),
            "layouts": [[list(shape), dtype] for shape, dtype in self.layouts],
            "layout_numbers": _packed(self.layout_numbers),
            "may_be_in_a_set": self.may_be_in_a_set,
            "uuid": self.uuid,
        }

    @classmethod
    def of(cls, index: Index) -> "Stack":
        plain = index.header.stack
        assert plain is not None
        labels = Labels(
            {axis: _unpacked(numbers) for axis, numbers in plain["axes"]},
            index.times,
            step=math.nan if plain["step"] is None else plain["step"],
            is_step_guessed=plain["is_step_guessed"],
            are_times_made_up=plain["are_times_made_up"],
            date=math.nan if plain["date"] is None else plain["date"],
            names=plain["names"],
            doubtful_axis=plain["doubtful_axis"],
            why_unnamed=plain["why_unnamed"],
            may_end_in_a_volume=plain["may_end_in_a_volume"],
            follows_on=plain["follows_on"],
        )
        return cls(
            labels,
            _unpacked(plain["directories"]),
            [(tuple(shape), dtype) for shape, dtype in plain["layouts"]],
            _unpacked(plain["layout_numbers"]),
            plain["may_be_in_a_set"],
            plain["uuid"],
        )


def described(tiff: TiffReader, source: Source, listing: Listing) -> Stack:
    """Ask the file's dialect where its pages belong."""
    head, is_page = tiff.head, listing.samples == 0
    header = micromanager.header_of(tiff)
    labels, stamped, ome = None, Labels.in_time(int(is_page.sum())), None
    if header or head.is_micromanager:
        places, times = micromanager.read_pages(texts_of(listing, source))
        labels, stamped = micromanager.labels_of(header, places, times), replace(stamped, times=times)
    if is_ome(head) and (labels is None or np.isnan(labels.times).all()):
        ome = Ome(head.description, head.samplesperpixel)
        if ome.is_of_one_file:
            by_ome = ome.labels(listing.directories[is_page])
            labels = by_ome if labels is None else labels.with_times_of(by_ome)

    is_of_ome_set = bool(ome and ome.is_of_a_set)
    if labels is None and (why_unnamed := _why_unnamed(listing, header, ome)):
        labels = Labels.of({"Q": np.arange(len(stamped))}, why_unnamed=why_unnamed)
    if labels is None:
        labels = _by_other_dialects(tiff, source, listing)
    if len(labels) == len(stamped):
        labels = labels.with_times_of(stamped)
    if len(labels) < len(listing):
        labels = labels.take(np.cumsum(is_page) - 1)
        labels = replace(labels, axes={**labels.axes, "C" if head.is_lsm else "S": listing.samples})
    may_be_in_a_set, uuid = bool(header) or is_of_ome_set, ome.uuid if ome else ""
    return Stack(labels, listing.directories, listing.layouts, listing.layout_numbers, may_be_in_a_set, uuid)


def _why_unnamed(listing: Listing, header: dict[str, Any], ome: Ome | None) -> str:
    """A sentence if the file's pages have metadata that lies elsewhere, or is lost."""
    if ome and ome.is_of_a_set:
        missing_file = ome.metadata_file or "Each other file of its set"
    elif micromanager.is_ndtiff(header):
        missing_file = micromanager.NDTIFF_INDEX
    else:
        return "It is cut short, and has lost the metadata at its end." if listing.has_lost_metadata else ""
    return f"{missing_file} would say what its pages are: put that in the same folder."


def _by_other_dialects(tiff: TiffReader, source: Source, listing: Listing) -> Labels:
    head, page_count = tiff.head, int((listing.samples == 0).sum())
    if head.is_imagej:
        return series.of_imagej(tiff.file.imagej_metadata, page_count, head.samplesperpixel)
    if scanimage.is_scanimage(tiff):
        return scanimage.labels_of(tiff, texts_of(listing, source, scanimage.PAGE_TEXT_BYTES))
    if head.is_metaseries:
        return metamorph.of_metaseries(texts_of(listing, source))
    if head.is_stk:
        return metamorph.of_stk(series.of_series(tiff, listing, page_count), tiff.file.stk_metadata)
    if listing.arrays:
        return series.with_described_times(series.of_arrays(source.place, listing), head.description)
    if page_count > 1 and series.has_dialect(tiff):
        return series.of_series(tiff, listing, page_count)
    return series.with_described_times(Labels.in_time(page_count), head.description)


def _packed(numbers: Ints) -> str:
    return pack_numbers(numbers).hex()


def _unpacked(text: str) -> Ints:
    return unpack_numbers(bytes.fromhex(text))
