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
from videoarray._tiff.listing import Layout, Listing, page_texts
from videoarray._tiff.ome import Ome, is_ome


@dataclass(frozen=True, eq=False)
class Stack:
    """The labels and the layouts of a TIFF's frames. The arrays have a row for each packet of its index."""

    labels: Labels
    directories: Ints  # the number of each frame's directory
    layouts: list[Layout]
    layout_numbers: Ints  # which of the `layouts` each frame has
    may_be_in_a_set: bool = False
    uuid: str = ""  # of the file, in its OME-XML

    def to_json(self) -> dict[str, Any]:
        """The stack as JSON values, for `Header.stack`.

        The pages' times are left out: `Index.times` has them.
        """
        labels = self.labels
        return {
            "axes": [[axis, _packed(numbers)] for axis, numbers in labels.axes.items()],
            "step": labels.step_seconds if math.isfinite(labels.step_seconds) else None,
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
    def from_index(cls, index: Index) -> "Stack":
        """The stack that `to_json` has put into the index of a TIFF."""
        saved = index.header.stack
        assert saved is not None
        labels = Labels(
            {axis: _unpacked(numbers) for axis, numbers in saved["axes"]},
            index.times,
            step_seconds=math.nan if saved["step"] is None else saved["step"],
            is_step_guessed=saved["is_step_guessed"],
            are_times_made_up=saved["are_times_made_up"],
            date=math.nan if saved["date"] is None else saved["date"],
            names=saved["names"],
            doubtful_axis=saved["doubtful_axis"],
            why_unnamed=saved["why_unnamed"],
            may_end_in_a_volume=saved["may_end_in_a_volume"],
            follows_on=saved["follows_on"],
        )
        return cls(
            labels,
            _unpacked(saved["directories"]),
            [(tuple(shape), dtype) for shape, dtype in saved["layouts"]],
            _unpacked(saved["layout_numbers"]),
            saved["may_be_in_a_set"],
            saved["uuid"],
        )


def describe_stack(tiff: TiffReader, source: Source, listing: Listing) -> Stack:
    """Label the frames of a TIFF by its metadata: Micro-Manager's first, then OME-XML, then any other."""
    head = tiff.head
    is_first_of_page = listing.samples == 0
    page_count = int(is_first_of_page.sum())
    labels = None
    timestamps = Labels.time_series(page_count)  # Micro-Manager's times hold even if its axes are unknown
    micromanager_header = micromanager.header_of(tiff)
    if micromanager_header or head.is_micromanager:
        coordinates, times = micromanager.parse_pages(page_texts(listing, source))
        labels = micromanager.labels_of(micromanager_header, coordinates, times)
        timestamps = replace(timestamps, times=times)

    ome = None
    if is_ome(head) and (labels is None or np.isnan(labels.times).all()):
        ome = Ome(head.description, head.samplesperpixel)
        if ome.is_of_one_file:
            ome_labels = ome.labels(listing.directories[is_first_of_page])
            labels = ome_labels if labels is None else labels.with_times_of(ome_labels)

    if labels is None:
        why_unnamed = _why_unnamed(listing, micromanager_header, ome)
        if why_unnamed:
            labels = Labels.of({"Q": np.arange(page_count)}, why_unnamed=why_unnamed)
        else:
            labels = _labels_by_other_dialects(tiff, source, listing, page_count)
    if len(labels) == len(timestamps):
        labels = labels.with_times_of(timestamps)
    if len(labels) < len(listing):
        labels = _for_each_sample(labels, listing, sample_axis="C" if head.is_lsm else "S")
    return Stack(
        labels,
        listing.directories,
        listing.layouts,
        listing.layout_numbers,
        may_be_in_a_set=bool(micromanager_header) or (ome is not None and ome.is_of_a_set),
        uuid=ome.uuid if ome else "",
    )


def _why_unnamed(listing: Listing, micromanager_header: dict[str, Any], ome: Ome | None) -> str:
    """A sentence for the user if the pages' metadata lies in another file or is lost, or else nothing."""
    if ome and ome.is_of_a_set:
        missing_file = ome.metadata_file or "Each other file of its set"
    elif micromanager.is_ndtiff(micromanager_header):
        missing_file = micromanager.NDTIFF_INDEX
    elif listing.has_lost_metadata:
        return "It is cut short, and has lost the metadata at its end."
    else:
        return ""
    return f"{missing_file} would say what its pages are: put that in the same folder."


def _labels_by_other_dialects(tiff: TiffReader, source: Source, listing: Listing, page_count: int) -> Labels:
    """Label the pages of a file that neither Micro-Manager nor OME describes.

    Without metadata they are times.
    """
    head = tiff.head
    if head.is_imagej:
        return series.imagej_labels(tiff.file.imagej_metadata, page_count, head.samplesperpixel)
    if scanimage.is_scanimage(tiff):
        return scanimage.labels_of(tiff, page_texts(listing, source, scanimage.PAGE_TEXT_BYTES))
    if head.is_metaseries:
        return metamorph.metaseries_labels(page_texts(listing, source))
    if head.is_stk:
        return metamorph.stk_labels(series.series_labels(tiff, listing, page_count), tiff.file.stk_metadata)
    if listing.arrays:
        return series.with_described_times(series.array_labels(source.place, listing), head.description)
    if page_count > 1 and series.has_dialect(tiff):
        return series.series_labels(tiff, listing, page_count)
    return series.with_described_times(Labels.time_series(page_count), head.description)


def _for_each_sample(page_labels: Labels, listing: Listing, sample_axis: str) -> Labels:
    """Repeat a page's labels for each of its samples that is a frame, and number those along a new axis."""
    page_of_frame = np.cumsum(listing.samples == 0) - 1
    labels = page_labels.take(page_of_frame)
    return replace(labels, axes={**labels.axes, sample_axis: listing.samples})


def _packed(numbers: Ints) -> str:
    return pack_numbers(numbers).hex()


def _unpacked(text: str) -> Ints:
    return unpack_numbers(bytes.fromhex(text))
