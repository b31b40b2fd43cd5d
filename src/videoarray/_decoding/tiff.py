"""A TIFF that is open in tifffile, through a `Source`."""

import contextlib
import io
import json
import math
import operator
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple

from videoarray._bitstream.tiff import Chain, Directory
from videoarray._decoding.tiff_pages import DamagedImage, separate_samples_of
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.lazy import cached_property

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
BUFFER_BYTES = 2**12
READ_AHEAD_BYTES = 2**14


class ArrayDescription(NamedTuple):
    """The axes and the shape of an array, as tifffile notes them in the description of its first page."""

    axes: str  # a letter for each axis; Q stands for one that has no name
    shape: tuple[int, ...]


def is_tiff(source: Source) -> bool:
    return source.read(0, 4) in SIGNATURES


class _RawFile(io.RawIOBase):
    """A source with the methods of a binary file, for tifffile to read.

    tifffile takes a failed read for the end of the file, so the error is kept in `failure` to be raised
    later.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = (0, self._position, self._source.size)  # for SEEK_SET, SEEK_CUR and SEEK_END
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        remaining_bytes = max(0, self._source.size - start)
        out = memoryview(buffer).cast("B")[:remaining_bytes]
        try:
            self._source.read_into(start, out, start + READ_AHEAD_BYTES)
        except Exception as error:
            self.failure = error
            raise
        self._position += len(out)
        return len(out)


class TiffReader:
    """A TIFF that is open in tifffile. It opens no other file, whatever its metadata names.

    `file` is tifffile's `TiffFile`. `head` is the file's very first page, which has the metadata but may be a
    preview.
    """

    def __init__(self, source: Source | bytes, name: Place) -> None:
        from tifffile import TiffFile  # slow to import

        self.source = source
        self.name = name
        self._raw: _RawFile | None = None
        file: io.BytesIO | io.BufferedReader
        if isinstance(source, bytes):
            file = io.BytesIO(source)
        else:
            self._raw = _RawFile(source)
            file = io.BufferedReader(self._raw, BUFFER_BYTES)
        with self.guarded():
            # For the three dialects that are turned off here, tifffile would go through all pages at once.
            self.file: Any = TiffFile(file, _multifile=False, is_lsm=False, is_ndpi=False, is_scanimage=False)
            self.head = self.file.pages.first

    @cached_property
    def first_image(self) -> Any:
        """The first page that is not a preview, or `head` if all are previews."""
        if not self.head.is_reduced:
            return self.head
        directory = next(self._image_directories(), None)
        return self.page_at(directory.offset) if directory else self.head

    @property
    def is_stack(self) -> bool:
        """True if the file has more than one frame, not counting previews, or says that it has."""
        claims_more = self.head.is_imagej and self.file.imagej_metadata.get("images", 1) > 1
        if claims_more or self.head.is_stk or is_truncated(self.head.description):
            return True
        if samples_are_frames(self.first_image, self.first_image.description) == "yes":
            return True
        first_two = list(islice(self._image_directories(), 2))
        return len(first_two) == 2

    def _image_directories(self) -> Iterator[Directory]:
        """The directory of each page that is not a preview, in the order of the file."""
        source = self.source
        if isinstance(source, bytes):
            chain = Chain(lambda start, stop, _: source[start:stop], len(source))
        else:
            chain = Chain(source.read, source.size)
        return filter(None, map(chain.image_of, chain.walk()))

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Within this block, turn whatever tifffile raises for bad bytes into `DamagedImage`.

        If a read of the source has failed, that error is raised instead, even where tifffile ignored it.
        """
        try:
            yield
        except (VideoError, MemoryError):
            raise
        except Exception as error:
            raise DamagedImage(f"{self.name}: this TIFF is damaged or cut short ({error}).") from None
        finally:
            if self._raw and self._raw.failure:
                raise self._raw.failure from None

    def page_at(self, offset: int) -> Any:
        """Have tifffile parse the page whose directory lies at this offset."""
        from tifffile import TiffPage

        self.file.filehandle.seek(offset)
        return TiffPage(self.file, 0)


def array_in(description: str) -> ArrayDescription | None:
    """The array that begins at a page, or None if tifffile did not write the page's description."""
    if not description.startswith("{"):
        return None
    try:
        metadata = json.loads(description)
        shape = tuple(map(operator.index, metadata["shape"]))
    except (ValueError, KeyError, TypeError):  # the user wrote the description
        return None
    if min(shape, default=0) <= 0:
        return None
    axes = metadata.get("axes")
    if isinstance(axes, str) and len(axes) == len(shape):
        return ArrayDescription(axes.upper(), shape)
    return ArrayDescription("Q" * len(shape), shape)


def is_truncated(description: str) -> bool:
    """True if tifffile wrote the pixels of more pages behind this one's, with no directories."""
    return '"truncated": true' in description


def samples_are_frames(page: Any, description: str) -> Literal["yes", "no", "perhaps"]:
    """Whether the separately stored samples of a page are gray frames, and not the colours of one frame.

    tifffile saves three or four gray frames as the planes of one RGB page, unless it is told otherwise. Only
    the name of that axis in its `description` tells them apart. Three planes without a name may be either.
    """
    sample_count = separate_samples_of(page)
    if sample_count not in (3, 4):
        return "no"
    array = array_in(description)
    if array is None or array.shape[-3:] != page.shape:
        return "no"
    sample_axis = array.axes[-3]
    are_rgb_channels = sample_axis == "C" and sample_count == 3 and page.dtype == "uint8"
    if sample_axis == "S" or are_rgb_channels:
        return "no"
    if sample_axis != "Q":
        return "yes"
    has_more_pages = math.prod(array.shape) > page.size
    if has_more_pages:
        return "no"
    return "yes" if sample_count == 4 else "perhaps"
