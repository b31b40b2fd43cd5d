"""The pages of a TIFF, decoded by tifffile."""

import contextlib
import io
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._runtime.limits import limit

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
BUFFER_BYTES, READ_AHEAD_BYTES = 2**12, 2**16
# What tifffile decodes by itself, by the numbers of the TIFF tags: none, Deflate, PackBits and LZMA.
OWN_COMPRESSIONS, OWN_PREDICTORS, OWN_BITS = (1, 8, 32946, 32773, 34925), (1, 2), (1, 8, 16, 32, 64)
COLOUR_PHOTOMETRICS = (2, 6)  # RGB, and the YCbCr of JPEG


class Unreadable(VideoError):
    """An image is damaged."""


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

    def __init__(self, source: Source | bytes, name: Place, *, pages_only: bool = False) -> None:
        from tifffile import TiffFile  # slow to import

        self.source, self.name = source, name
        self._raw = None if isinstance(source, bytes) else _File(source)
        file = io.BufferedReader(self._raw, BUFFER_BYTES) if self._raw else io.BytesIO(source)  # type: ignore[arg-type]
        plain: Any = dict.fromkeys(("is_lsm", "is_ndpi", "is_scanimage") if pages_only else (), False)
        with self.guarded():
            self.file: Any = TiffFile(file, _multifile=False, **plain)
            self.first = self.file.pages.first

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

    def layout(self, page: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape and the dtype of a page as a frame. Raises VideoError if it is none."""
        planes, depth, height, width, samples = page.shaped
        if page.dtype is None or not height * width:
            raise Unreadable(f"{self.name}: this TIFF has a page with no pixels, or of an unknown type.")
        is_colour = page.photometric in COLOUR_PHOTOMETRICS and planes * samples in (3, 4)
        is_colour = is_colour and (page.photometric == 2 or page.compression in (6, 7))
        if depth > 1 or (planes * samples > 1 and not is_colour) or page.dtype.kind not in "biuf":
            raise VideoError(
                f"{self.name}: its pages have the axes {page.axes}, the shape {page.shape} and the dtype "
                f"{page.dtype}, but a frame is gray or RGB. Read it with tifffile, and save one channel."
            )
        if height * width > limit("max-pixels"):
            raise VideoError(
                f"{self.name}: it claims frames of {height} x {width}, over the limit of "
                f"{limit('max-pixels')}. If that is real, raise videoarray.max-pixels in dask.config."
            )
        is_own = page.compression in OWN_COMPRESSIONS and page.predictor in OWN_PREDICTORS
        if not (is_own and page.bitspersample in OWN_BITS) and not find_spec("imagecodecs"):
            raise VideoError(
                f"{self.name}: its compression ({compression_of(page)}, {page.bitspersample} bits) needs "
                "imagecodecs, the extra 'tiff': pip install 'videoarray[tiff]'"
            )
        return (height, width, *[planes * samples] * is_colour), np.dtype(page.dtype).newbyteorder("=")

    def values(self, page: Any, threads: int = 1) -> NDArray[Any]:
        shape, _ = self.layout(page)
        if end_of(page) > self.file.filehandle.size:  # tifffile would fill in zeros
            raise Unreadable(f"{self.name}: this TIFF is cut short.")
        values: NDArray[Any] = page.asarray(squeeze=False, maxworkers=None if threads > 1 else 1)
        return np.moveaxis(values, 0, -1).reshape(shape)


def is_truncated(page: Any) -> bool:
    """True if tifffile wrote the pixels of more pages behind this one's, with no directories."""
    return '"truncated": true' in page.description


def end_of(page: Any) -> int:
    """One past the last byte of a page's pixels."""
    return int(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))))


def compression_of(page: Any) -> str:
    return (
        "raw" if page.compression == 1 else str(getattr(page.compression, "name", page.compression)).lower()
    )
