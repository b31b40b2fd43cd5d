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
from videoarray._model.errors import VideoError
from videoarray._model.index import INCOMPLETE, Ints
from videoarray._runtime.limits import limit
from videoarray._runtime.progress import scan_bar

MICRO_MANAGER_TAG = 51123
MOST_TEXT_BYTES = 2**20  # of the metadata of one page

Layout = tuple[tuple[int, ...], str]  # the shape and the dtype of a frame


class Array(NamedTuple):
    """An array of several frames that tifffile has described. Its axes include those of a frame."""

    first: int  # the number of its first frame in the file
    length: int
    axes: str
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Listing:
    """Parallel arrays with a row for each frame: a page, or one of its samples if they are no colours."""

    positions: Ints
    sizes: Ints
    flags: Ints
    coded: Ints  # the offset of its directory if it needs decoding, or else 0
    directories: Ints  # the number of its directory, in which previews count too
    layout_numbers: Ints
    samples: Ints  # which sample of its page it is
    texts: Ints  # the start and the stop of its own metadata
    layouts: list[Layout]
    arrays: list[Array]
    claimed: int  # the frames that the file says it has
    is_broken: bool  # its last directory links to another
    has_loop: bool
    has_lost_metadata: bool  # the description of its first page is cut off
    is_in_a_row: bool  # one directory has told where all frames lie

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def is_cut_short(self) -> bool:
        return self.claimed > len(self) or self.is_broken or self.has_lost_metadata


class _Run(NamedTuple):
    """Frames of one size that follow each other without a gap."""

    position: int
    size: int
    length: int
    coded: int
    directory: int
    layout_number: int
    first_sample: int
    samples: int
    text_start: int
    text_stop: int


class _Format(NamedTuple):
    """What tifffile has made of the first of some pages whose bytes are read in the same way."""

    page: Any
    layout_number: int
    samples: int  # the frames in a page
    frame_bytes: int
    is_plain: bool  # its frames are read straight from their positions, in the way of the file's first


def list_pages(tiff: TiffReader, source: Source, *, trusted_bytes: int | None = None) -> Listing:
    with source.kept_open() as read, scan_bar(f"Indexing {source.place}", source.size, "bytes") as bar:
        lister = _Lister(tiff, source, Chain(read, source.size))
        for count, directory in enumerate(lister.images(trusted_bytes), 1):
            lister.add(directory)
            if count % 256 == 0:
                bar.update(max(0, directory.offset - bar.n))
    return lister.finished()


def texts_of(listing: Listing, source: Source, most_bytes: int = MOST_TEXT_BYTES) -> Iterator[str]:
    """The metadata of each page: Micro-Manager's JSON, or else its description."""
    spans = listing.texts[listing.samples == 0].tolist()
    for data in source.read_each((start, min(stop, start + most_bytes)) for start, stop in spans):
        yield as_text(data)


class _Lister:
    """Takes one directory after another."""

    def __init__(self, tiff: TiffReader, source: Source, chain: Chain) -> None:
        self._tiff, self._source, self._chain = tiff, source, chain
        self._runs: list[_Run] = []
        self._formats: dict[tuple[object, ...], _Format] = {}
        self._first_format: tuple[object, ...] | None = None
        self._layouts: dict[Layout, int] = {}
        self._arrays: list[Array] = []
        self._length = self._claimed = 0
        self._samples_are_frames = self._has_lost_metadata = False
        self._listed_ahead = 0  # directories to come whose pages have been listed

    def images(self, trusted_bytes: int | None) -> Iterator[Directory]:
        """The directories of the pages, without previews unless there is nothing else."""
        walk = self._chain.walk(trusted_bytes=trusted_bytes)
        return walk if self._tiff.first.is_reduced else filter(None, map(self._chain.image_of, walk))

    def add(self, directory: Directory) -> None:
        if self._listed_ahead:
            self._listed_ahead -= 1
            return
        offsets, sizes = directory.segments
        if not offsets:  # it is cut off, or holds only metadata
            return
        if not self._runs:
            self._has_lost_metadata = directory.is_cut_off(DESCRIPTION)
        begins_an_array = self._length >= self._claimed
        description = self._description(directory) if begins_an_array else ""
        format = self._format(directory, description)
        page_count = self._begin_array(format, description) if begins_an_array else 1
        page_bytes = format.frame_bytes * format.samples
        if format.is_plain and self._lies_in_a_row(directory, offsets[0], page_count, page_bytes):
            fitting = min(page_count, (self._source.size - offsets[0]) // page_bytes)
            self._append(directory, format, offsets[0], format.frame_bytes, max(0, fitting) * format.samples)
            self._listed_ahead = 0 if is_truncated(description) else page_count - 1
        elif format.is_plain and _is_contiguous(offsets, sizes, page_bytes):
            self._append(directory, format, offsets[0], format.frame_bytes, format.samples)
        else:
            each = len(offsets) // format.samples
            for sample in range(format.samples):
                own = slice(sample * each, (sample + 1) * each)
                start = offsets[own.start] if format.samples > 1 else min(offsets)
                stop = max(map(sum, zip(offsets[own], sizes[own], strict=False)), default=start)
                self._append(directory, format, start, stop - start, 1, directory.offset, sample)

    def _description(self, directory: Directory) -> str:
        """The page's description, if tifffile may have written it."""
        start, stop = directory.span(DESCRIPTION)
        if start == stop or self._chain.read(start, start + 1, stop) != b"{":
            return ""
        return as_text(directory.value(DESCRIPTION))

    def _format(self, directory: Directory, description: str) -> _Format:
        """Three unnamed frames in a page look just like RGB, so they count only alone or after gray ones."""
        key = directory.format
        format = self._formats.get(key) or self._new_format(directory, key, apart=False)
        if format.page.shaped[0] == 1:
            return format
        if self._length >= self._claimed:  # it holds for the whole array that begins here
            verdict = samples_are_frames(format.page, description)
            may_be_gray = len(self._first_layout[0]) == 2 if self._runs else not directory.link
            self._samples_are_frames = verdict == "yes" or (verdict == "perhaps" and may_be_gray)
        if not self._samples_are_frames:
            return format
        return self._formats.get((*key, "apart")) or self._new_format(directory, (*key, "apart"), apart=True)

    @property
    def _first_layout(self) -> Layout:
        return list(self._layouts)[self._runs[0].layout_number]

    def _new_format(self, directory: Directory, key: tuple[object, ...], *, apart: bool) -> _Format:
        page = self._tiff.page_at(directory.offset)
        apart = apart or (page.shaped[0] > 1 and tiff_pages.colours_of(page) is None)
        shape, dtype = tiff_pages.layout_of(page, self._source.place, apart=apart)
        pixel_count = math.prod(shape)
        if (
            MICRO_MANAGER_TAG in directory.tags
            and sum(page.databytecounts) == pixel_count == page.nbytes // 2
        ):
            dtype = np.dtype(np.uint8)  # NDTiff's writer for Python gives all gray pages 16 bits
        self._first_format = self._first_format or directory.format
        is_plain = tiff_pages.is_plain(page) and directory.format == self._first_format
        layout_number = self._layouts.setdefault((shape, dtype.name), len(self._layouts))
        samples = page.shaped[0] if apart else 1
        self._formats[key] = _Format(page, layout_number, samples, pixel_count * dtype.itemsize, is_plain)
        return self._formats[key]

    def _begin_array(self, format: _Format, description: str) -> int:
        """The number of pages that the metadata describes from this one on."""
        file, page_count = self._tiff.file, 1
        if array := array_in(description):
            page_count = max(1, math.prod(array[1]) // format.page.size)
            if page_count * format.samples > 1:
                self._arrays.append(Array(self._length, page_count * format.samples, *array))
        elif not self._runs and self._tiff.head.is_stk:
            page_count = file.stk_metadata["NumberPlanes"]
        elif not self._runs and self._tiff.head.is_imagej and not self._tiff.head.is_micromanager:
            page_count = max(1, int(file.imagej_metadata.get("images", 1)))
        self._claimed = self._length + page_count * format.samples
        if self._claimed > limit("max-frames"):
            raise VideoError(
                f"{self._source.place}: it claims {self._claimed} frames, over the limit of "
                f"{limit('max-frames')}. If that is real, raise videoarray.max-frames in dask.config."
            )
        return page_count

    def _lies_in_a_row(self, directory: Directory, start: int, page_count: int, page_bytes: int) -> bool:
        """ImageJ and tifffile put all pixels behind the first directory, and the others last or nowhere."""
        stop = start + page_count * page_bytes
        is_followed = directory.link and directory.link < stop
        return page_count > 1 and not is_followed and not start < directory.offset < stop

    def _append(
        self,
        directory: Directory,
        format: _Format,
        position: int,
        size: int,
        length: int,
        coded: int = 0,
        first_sample: int = 0,
    ) -> None:
        text = directory.span(MICRO_MANAGER_TAG if MICRO_MANAGER_TAG in directory.tags else DESCRIPTION)
        kind = format.layout_number, first_sample, format.samples
        self._runs.append(_Run(position, size, length, coded, directory.number, *kind, *text))
        self._length += length

    def finished(self) -> Listing:
        table = np.array(self._runs, np.int64).reshape(-1, len(_Run._fields))
        lengths = table[:, _Run._fields.index("length")]
        run = dict(zip(_Run._fields, np.repeat(table, lengths, axis=0).T, strict=True))
        within = np.arange(self._length) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        positions = run["position"] + within * run["size"]
        is_whole = positions + run["size"] <= self._source.size
        # Those after the last whole frame were cut off, or never written.
        kept = slice(np.flatnonzero(is_whole).max(initial=-1) + 1)
        return Listing(
            positions=np.where(is_whole, positions, 0)[kept],
            sizes=np.where(is_whole, run["size"], 0)[kept],
            flags=np.where(is_whole, 0, INCOMPLETE)[kept],
            coded=run["coded"][kept].copy(),
            directories=(run["directory"] + within // run["samples"])[kept],
            layout_numbers=run["layout_number"][kept],
            samples=((run["first_sample"] + within) % run["samples"])[kept],
            texts=np.stack([run["text_start"], run["text_stop"]], axis=1)[kept],
            layouts=list(self._layouts),
            arrays=self._arrays,
            claimed=max(self._claimed, self._length),
            is_broken=self._chain.is_broken and not self._listed_ahead,
            has_lost_metadata=self._has_lost_metadata,
            has_loop=self._chain.has_loop,
            is_in_a_row=len(self._runs) == 1,
        )


def _is_contiguous(offsets: tuple[int, ...], sizes: tuple[int, ...], page_bytes: int) -> bool:
    if len(offsets) != len(sizes) or sum(sizes) < page_bytes:
        return False
    return all(start + size == after for start, size, after in zip(offsets, sizes, offsets[1:], strict=False))
