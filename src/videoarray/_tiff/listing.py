"""List the pages of a TIFF: where the pixels of each lie, and whether they need decoding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from videoarray._bitstream.tiff import DESCRIPTION, Chain, Directory, as_text
from videoarray._decoding import tiff_pages
from videoarray._decoding.tiff import TiffReader, array_in, is_truncated, samples_are_frames
from videoarray._io.source import Source
from videoarray._model.index import INCOMPLETE, Ints
from videoarray._runtime.progress import scan_bar
from videoarray._runtime.size_checks import check_frame_count

MICRO_MANAGER_TAG = 51123
MOST_TEXT_BYTES = 2**20  # of the metadata of one page

Layout = tuple[tuple[int, ...], str]  # the shape and the dtype of a frame


class StoredArray(NamedTuple):
    """An array of several frames that tifffile has written to the file. Its axes include those of a frame."""

    first_frame: int
    frame_count: int
    axes: str
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Listing:
    """Where the frames of a TIFF lie, as parallel arrays with a row for each.

    A frame is a page, or one of a page's samples if those are not colours.
    """

    positions: Ints  # of its pixels in the file
    sizes: Ints
    flags: Ints  # as `Index.packet_flags`
    coded_offsets: Ints  # the offset of its directory if it needs decoding, or else 0
    directories: Ints  # the number of its directory, in which previews count too
    layout_numbers: Ints  # which of the `layouts` it has
    samples: Ints  # which sample of its page it is
    text_spans: Ints  # the start and the stop of its page's metadata
    layouts: list[Layout]
    arrays: list[StoredArray]
    claimed_frames: int  # how many the file says that it has
    is_broken: bool  # the last directory links to another, which is not there
    has_loop: bool  # a directory links to an earlier one
    has_lost_metadata: bool  # the description of the first page is cut off
    is_one_run: bool  # one directory has told where all frames lie

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def is_cut_short(self) -> bool:
        return self.claimed_frames > len(self) or self.is_broken or self.has_lost_metadata


class _FrameRun(NamedTuple):
    """Frames of one size that follow each other in the file without a gap."""

    position: int
    frame_bytes: int
    frame_count: int
    coded_offset: int
    directory: int
    layout_number: int
    first_sample: int
    frames_per_page: int
    text_start: int
    text_stop: int


class _PageFormat(NamedTuple):
    """How to read the pages whose tags for size, samples and coding are the same."""

    page: Any  # the first such page, as tifffile has parsed it
    layout_number: int
    frames_per_page: int
    frame_bytes: int
    is_plain: bool  # its frames need no decoding, and are stored like those of the file's first page


def list_pages(tiff: TiffReader, source: Source, *, trusted_bytes: int | None = None) -> Listing:
    """Walk the directories of a TIFF and list its frames. `trusted_bytes` is as for `Chain.walk`."""
    with source.kept_open() as read, scan_bar(f"Indexing {source.place}", source.size, "bytes") as bar:
        lister = _Lister(tiff, source, Chain(read, source.size))
        for count, directory in enumerate(lister.image_directories(trusted_bytes), 1):
            lister.add(directory)
            if count % 256 == 0:
                bar.update(max(0, directory.offset - bar.n))
    return lister.finish()


def page_texts(listing: Listing, source: Source, most_bytes: int = MOST_TEXT_BYTES) -> Iterator[str]:
    """Read the metadata of each page: Micro-Manager's JSON, or else its description."""
    spans = listing.text_spans[listing.samples == 0].tolist()
    for data in source.read_each((start, min(stop, start + most_bytes)) for start, stop in spans):
        yield as_text(data)


class _Lister:
    """Builds a `Listing` from one directory after another. tifffile parses only one page of each format."""

    def __init__(self, tiff: TiffReader, source: Source, chain: Chain) -> None:
        self._tiff = tiff
        self._source = source
        self._chain = chain
        self._runs: list[_FrameRun] = []
        self._formats: dict[tuple[tuple[object, ...], bool], _PageFormat] = {}
        self._first_format_tags: tuple[object, ...] | None = None
        self._layout_numbers: dict[Layout, int] = {}
        self._arrays: list[StoredArray] = []
        self._frame_count = 0
        self._claimed_frames = 0  # up to the end of the current array
        self._samples_are_frames = False  # in the current array
        self._has_lost_metadata = False
        self._directories_to_skip = 0  # their pages were listed along with an earlier one

    def image_directories(self, trusted_bytes: int | None) -> Iterator[Directory]:
        """The directories of the pages, without previews unless there is nothing else."""
        directories = self._chain.walk(trusted_bytes=trusted_bytes)
        if self._tiff.first_image.is_reduced:
            return directories
        return filter(None, map(self._chain.image_of, directories))

    def add(self, directory: Directory) -> None:
        """List the frames of this directory's page, or of a whole array if its pixels lie in one block."""
        if self._directories_to_skip:
            self._directories_to_skip -= 1
            return
        offsets, sizes = directory.segments
        if not offsets:  # it is cut off, or holds only metadata
            return
        if not self._runs:
            self._has_lost_metadata = directory.is_cut_off(DESCRIPTION)

        begins_an_array = self._frame_count >= self._claimed_frames
        description = self._json_description(directory) if begins_an_array else ""
        format = self._format_of(directory, description, begins_an_array)
        page_count = self._begin_array(format, description) if begins_an_array else 1

        start = offsets[0]
        page_bytes = format.frame_bytes * format.frames_per_page
        if format.is_plain and page_count > 1 and _is_one_block(directory, start, page_count * page_bytes):
            pages_in_file = max(0, min(page_count, (self._source.size - start) // page_bytes))
            self._append(directory, format, start, format.frame_bytes, pages_in_file * format.frames_per_page)
            self._directories_to_skip = 0 if is_truncated(description) else page_count - 1
        elif format.is_plain and _is_contiguous(offsets, sizes, page_bytes):
            self._append(directory, format, start, format.frame_bytes, format.frames_per_page)
        else:
            self._add_coded_page(directory, format, offsets, sizes)

    def _add_coded_page(
        self, directory: Directory, format: _PageFormat, offsets: tuple[int, ...], sizes: tuple[int, ...]
    ) -> None:
        """List the frames of a page that tifffile must decode.

        Each covers the bytes of its strips or tiles.
        """
        segments_per_frame = len(offsets) // format.frames_per_page
        for sample in range(format.frames_per_page):
            segments = slice(sample * segments_per_frame, (sample + 1) * segments_per_frame)
            start = offsets[segments.start] if format.frames_per_page > 1 else min(offsets)
            segment_ends = map(sum, zip(offsets[segments], sizes[segments], strict=False))
            stop = max(segment_ends, default=start)
            self._append(
                directory, format, start, stop - start, 1, coded_offset=directory.offset, first_sample=sample
            )

    def _json_description(self, directory: Directory) -> str:
        """The page's description if it begins like the JSON that tifffile writes, or else an empty string."""
        start, stop = directory.span(DESCRIPTION)
        if start == stop or self._chain.read(start, start + 1, stop) != b"{":
            return ""
        return as_text(directory.value(DESCRIPTION))

    def _format_of(self, directory: Directory, description: str, begins_an_array: bool) -> _PageFormat:
        """How to read a page. Whether its samples are frames is decided at the first page of each array."""
        format_tags = directory.format
        format = self._cached_format(directory, format_tags, split_samples=False)
        if tiff_pages.separate_samples_of(format.page) == 1:
            return format
        if begins_an_array:
            self._samples_are_frames = self._takes_samples_for_frames(directory, format.page, description)
        if self._samples_are_frames:
            return self._cached_format(directory, format_tags, split_samples=True)
        return format

    def _takes_samples_for_frames(self, directory: Directory, page: Any, description: str) -> bool:
        """True if each separately stored sample of the page is to be a gray frame.

        Three unnamed frames in a page look just like RGB. They count as frames only if the page is the file's
        only one, or if the file's first frame is gray.
        """
        verdict = samples_are_frames(page, description)
        if verdict != "perhaps":
            return verdict == "yes"
        if not self._runs:
            return not directory.link
        first_shape, _ = list(self._layout_numbers)[self._runs[0].layout_number]
        return len(first_shape) == 2

    def _cached_format(
        self, directory: Directory, format_tags: tuple[object, ...], *, split_samples: bool
    ) -> _PageFormat:
        key = (format_tags, split_samples)
        format = self._formats.get(key)
        if format is None:
            format = self._parse_format(directory, split_samples)
            self._formats[key] = format
        return format

    def _parse_format(self, directory: Directory, split_samples: bool) -> _PageFormat:
        """Have tifffile parse a page. Separate samples that are not colours are always split into frames."""
        page = self._tiff.page_at(directory.offset)
        sample_count = tiff_pages.separate_samples_of(page)
        if sample_count > 1 and tiff_pages.colours_of(page) is None:
            split_samples = True
        shape, dtype = tiff_pages.layout_of(page, self._source.place, split_samples=split_samples)
        value_count = math.prod(shape)
        is_micro_manager = MICRO_MANAGER_TAG in directory.tags
        if is_micro_manager and sum(page.databytecounts) == value_count == page.nbytes // 2:
            dtype = np.dtype(np.uint8)  # NDTiff's writer for Python says that all gray pages have 16 bits
        if not self._first_format_tags:
            self._first_format_tags = directory.format
        return _PageFormat(
            page,
            layout_number=self._layout_numbers.setdefault((shape, dtype.name), len(self._layout_numbers)),
            frames_per_page=sample_count if split_samples else 1,
            frame_bytes=value_count * dtype.itemsize,
            is_plain=tiff_pages.is_plain(page) and directory.format == self._first_format_tags,
        )

    def _begin_array(self, format: _PageFormat, description: str) -> int:
        """Note how many pages the metadata describes from this one on, and return that number."""
        tiff = self._tiff
        array = array_in(description)
        is_first_page = not self._runs
        if array:
            page_count: int = max(1, math.prod(array.shape) // format.page.size)
        elif is_first_page and tiff.head.is_stk:
            page_count = tiff.file.stk_metadata["NumberPlanes"]
        elif is_first_page and tiff.head.is_imagej and not tiff.head.is_micromanager:
            page_count = max(1, int(tiff.file.imagej_metadata.get("images", 1)))
        else:
            page_count = 1
        frame_count = page_count * format.frames_per_page
        if array and frame_count > 1:
            self._arrays.append(StoredArray(self._frame_count, frame_count, array.axes, array.shape))
        self._claimed_frames = self._frame_count + frame_count
        check_frame_count(self._source.place, self._claimed_frames)
        return page_count

    def _append(
        self,
        directory: Directory,
        format: _PageFormat,
        position: int,
        frame_bytes: int,
        frame_count: int,
        *,
        coded_offset: int = 0,
        first_sample: int = 0,
    ) -> None:
        """List a run of frames that begins in this directory's page."""
        text_tag = MICRO_MANAGER_TAG if MICRO_MANAGER_TAG in directory.tags else DESCRIPTION
        text_start, text_stop = directory.span(text_tag)
        run = _FrameRun(
            position,
            frame_bytes,
            frame_count,
            coded_offset,
            directory.number,
            format.layout_number,
            first_sample,
            format.frames_per_page,
            text_start,
            text_stop,
        )
        self._runs.append(run)
        self._frame_count += frame_count

    def finish(self) -> Listing:
        """Expand the runs to a row for each frame, and flag the frames that reach beyond the file's end."""
        runs = np.array(self._runs, np.int64).reshape(-1, len(_FrameRun._fields))
        run_lengths = runs[:, _FrameRun._fields.index("frame_count")]
        # Each field of `_FrameRun`, with a value for each frame.
        columns = dict(zip(_FrameRun._fields, np.repeat(runs, run_lengths, axis=0).T, strict=True))
        run_starts = np.cumsum(run_lengths) - run_lengths
        number_in_run = np.arange(self._frame_count) - np.repeat(run_starts, run_lengths)
        positions = columns["position"] + number_in_run * columns["frame_bytes"]
        is_whole = positions + columns["frame_bytes"] <= self._source.size
        # Those after the last whole frame were cut off, or never written.
        kept = slice(np.flatnonzero(is_whole).max(initial=-1) + 1)
        return Listing(
            positions=np.where(is_whole, positions, 0)[kept],
            sizes=np.where(is_whole, columns["frame_bytes"], 0)[kept],
            flags=np.where(is_whole, 0, INCOMPLETE)[kept],
            coded_offsets=columns["coded_offset"][kept].copy(),
            directories=(columns["directory"] + number_in_run // columns["frames_per_page"])[kept],
            layout_numbers=columns["layout_number"][kept],
            samples=((columns["first_sample"] + number_in_run) % columns["frames_per_page"])[kept],
            text_spans=np.stack([columns["text_start"], columns["text_stop"]], axis=1)[kept],
            layouts=list(self._layout_numbers),
            arrays=self._arrays,
            claimed_frames=max(self._claimed_frames, self._frame_count),
            is_broken=self._chain.is_broken and not self._directories_to_skip,
            has_lost_metadata=self._has_lost_metadata,
            has_loop=self._chain.has_loop,
            is_one_run=len(self._runs) == 1,
        )


def _is_one_block(directory: Directory, start: int, array_bytes: int) -> bool:
    """True if an array's pixels can be one block from `start` on, with no directory among them.

    ImageJ and tifffile put all pixels behind the first directory, and the other directories last or nowhere.
    """
    stop = start + array_bytes
    next_comes_too_soon = 0 < directory.link < stop
    return not next_comes_too_soon and not start < directory.offset < stop


def _is_contiguous(offsets: tuple[int, ...], sizes: tuple[int, ...], page_bytes: int) -> bool:
    """True if a page's strips follow each other without a gap, and have all its bytes."""
    if len(offsets) != len(sizes) or sum(sizes) < page_bytes:
        return False
    strips = zip(offsets, sizes, offsets[1:], strict=False)
    return all(start + size == next_start for start, size, next_start in strips)
