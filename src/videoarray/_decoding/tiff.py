"""A TIFF that is open in tifffile, through a `Source`."""

import contextlib
import io
import json
import math
import operator
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal

from videoarray._bitstream.tiff import Chain, Directory
from videoarray._decoding.tiff_pages import Unreadable
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.lazy import cached_property

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
BUFFER_BYTES, READ_AHEAD_BYTES = 2**12, 2**14


def is_tiff(source: Source) -> bool:
    return source.read(0, 4) in SIGNATURES


class _File(io.RawIOBase):
    """A source as a file. tifffile takes a failed read for the end, so the failure is kept."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        out = memoryview(buffer).cast("B")[: max(0, self._source.size - start)]
        try:
            self._source.read_into(start, out, start + READ_AHEAD_BYTES)
        except Exception as error:
            self.failure = error
            raise
        self._position += len(out)
        return len(out)


class TiffReader:
    """A TIFF that is open in tifffile. It opens no other file, whatever its metadata names."""

    def __init__(self, source: Source | bytes, name: Place) -> None:
        from tifffile import TiffFile  # slow to import

        self.source, self.name = source, name
        self._raw = None if isinstance(source, bytes) else _File(source)
        file = io.BufferedReader(self._raw, BUFFER_BYTES) if self._raw else io.BytesIO(source)  # type: ignore[arg-type]
        with self.guarded():  # with these flags, tifffile would go through all pages at once
            self.file: Any = TiffFile(file, _multifile=False, is_lsm=False, is_ndpi=False, is_scanimage=False)
            self.head = self.file.pages.first  # it has the metadata, but may be a preview

    @cached_property
    def first(self) -> Any:
        """The first page that is no preview, if there is one."""
        image = next(self._images(), None) if self.head.is_reduced else None
        return self.page_at(image.offset) if image else self.head

    @property
    def is_stack(self) -> bool:
        """True if it has more than one frame, not counting previews, or says that it has."""
        claims_more = self.head.is_imagej and self.file.imagej_metadata.get("images", 1) > 1
        if claims_more or self.head.is_stk or is_truncated(self.head.description):
            return True
        if samples_are_frames(self.first, self.first.description) == "yes":
            return True
        return len(list(islice(self._images(), 2))) > 1

    def _images(self) -> Iterator[Directory]:
        source = self.source
        if isinstance(source, bytes):
            chain = Chain(lambda start, stop, _: source[start:stop], len(source))
        else:
            chain = Chain(source.read, source.size)
        return filter(None, map(chain.image_of, chain.walk()))

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """In this block, whatever tifffile makes of bad bytes is raised as `Unreadable`."""
        try:
            yield
        except (VideoError, MemoryError):
            raise
        except Exception as error:
            raise Unreadable(f"{self.name}: this TIFF is damaged or cut short ({error}).") from None
        finally:
            if self._raw and self._raw.failure:
                raise self._raw.failure from None

    def page_at(self, offset: int) -> Any:
        from tifffile import TiffPage

        self.file.filehandle.seek(offset)
        return TiffPage(self.file, 0)


def array_in(description: str) -> tuple[str, tuple[int, ...]] | None:
    """The axes and the shape of the array that tifffile has written from this page on. Q is unnamed."""
    if not description.startswith("{"):
        return None
    try:
        said = json.loads(description)
        shape = tuple(map(operator.index, said["shape"]))
    except (ValueError, KeyError, TypeError):  # the description is the user's own
        return None
    axes = said.get("axes")
    is_named = isinstance(axes, str) and len(axes) == len(shape)
    return (axes.upper() if is_named else "Q" * len(shape), shape) if min(shape, default=0) > 0 else None


def is_truncated(description: str) -> bool:
    """True if tifffile wrote the pixels of more pages behind this one's, with no directories."""
    return '"truncated": true' in description


def samples_are_frames(page: Any, description: str) -> Literal["yes", "no", "perhaps"]:
    """tifffile saves three or four gray frames as the planes of one RGB page, unless it is told otherwise."""
    count = page.shaped[0]
    axes, shape = (array_in(description) if count in (3, 4) else None) or ("", ())
    if shape[-3:] != page.shape or axes[-3] == "S" or (axes[-3], count, page.dtype) == ("C", 3, "uint8"):
        return "no"
    if axes[-3] != "Q":
        return "yes"
    if math.prod(shape) > page.size:
        return "no"
    return "yes" if count == 4 else "perhaps"
