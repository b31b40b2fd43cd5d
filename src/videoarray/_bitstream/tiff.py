"""The directories of a TIFF, with their tags left unparsed until they are asked for.

tifffile takes ten times as long for each page, and follows a loop of pages for ever.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

Read = Callable[[int, int, int], bytes]  # from a start to a stop; a remote request may go on to the third
Tag = tuple[int, int, bytes]  # its type, its count, and its value or the offset of that

NEW_SUBFILE_TYPE, SUBFILE_TYPE, DESCRIPTION, SUB_IFDS = 254, 255, 270, 330
STRIP_OFFSETS, STRIP_SIZES, TILE_OFFSETS, TILE_SIZES = 273, 279, 324, 325
# The tags that say how a page's bytes are to be read: its size, samples, coding, palette and tiles.
FORMAT_TAGS = frozenset((256, 257, 258, 259, 262, 266, 277, 284, 317, 320, 322, 323, 338, 339, 530, 32997))
TYPE_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}  # others have 1
UNSIGNED_FORMATS = {1: "B", 2: "H", 4: "I", 8: "Q"}  # by their bytes
MOST_TAGS = 4096
USUAL_BYTES = 512  # of a directory
NEAR_BYTES, SHORT_REACH_BYTES, LONG_REACH_BYTES = 2**14, 2**12, 2**16


def as_text(value: bytes) -> str:
    """The text in a tag or a header, without the zeros that end it."""
    return value.rstrip(b"\0").decode("utf-8", "replace")


class _Encoding(NamedTuple):
    """How the numbers in a file's directories are written."""

    byteorder: str
    tag_count: struct.Struct
    tag: struct.Struct
    offset: struct.Struct

    @classmethod
    def of(cls, signature: bytes) -> "_Encoding":
        order = "<" if signature.startswith(b"II") else ">"
        formats = ("Q", "HHQ8s", "Q") if b"+" in signature else ("H", "HHI4s", "I")
        return cls(order, *(struct.Struct(order + format) for format in formats))


class Directory:
    """The tags of one page. `number` counts the directories before it, and `link` is where the next lies."""

    def __init__(self, chain: "Chain", number: int, offset: int, entries: bytes, link: int) -> None:
        self.number, self.offset, self.entries, self.link = number, offset, entries, link
        self.shift = 0  # is added to every offset that a tag holds
        self._chain = chain
        self.tags: dict[int, Tag] = {}
        for code, type, count, value in chain.encoding.tag.iter_unpack(entries):
            if code not in self.tags:
                self.tags[code] = type, count, value

    def span(self, code: int) -> tuple[int, int]:
        """The start and the stop of a tag's value. It is empty if the tag is absent or holds it itself."""
        type, count, value = self.tags.get(code, (0, 0, b""))
        size = count * TYPE_BYTES.get(type, 1)
        if size <= len(value):
            return 0, 0
        start = self._chain.encoding.offset.unpack(value)[0] + self.shift
        return min(start, self._chain.size), min(start + size, self._chain.size)

    def is_cut_off(self, code: int) -> bool:
        """True if a tag's value reaches beyond the end of the file."""
        type, count, value = self.tags.get(code, (0, 0, b""))
        size, (start, stop) = count * TYPE_BYTES.get(type, 1), self.span(code)
        return size > max(len(value), stop - start)

    def value(self, code: int) -> bytes:
        type, count, value = self.tags.get(code, (0, 0, b""))
        size = count * TYPE_BYTES.get(type, 1)
        return value[:size] if size <= len(value) else self._chain.read(*self.span(code), 0)

    def numbers(self, code: int) -> tuple[int, ...]:
        """The values of a tag of unsigned integers, as far as the file has them."""
        if code not in self.tags:
            return ()
        data, each = self.value(code), TYPE_BYTES.get(self.tags[code][0], 1)
        format = f"{self._chain.encoding.byteorder}{len(data) // each}{UNSIGNED_FORMATS[each]}"
        return struct.unpack_from(format, data)

    @property
    def format(self) -> tuple[object, ...]:
        """A value that is equal for pages whose bytes are read in the same way."""
        return tuple([(code, self.value(code)) for code in self.tags if code in FORMAT_TAGS])

    @property
    def segments(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The offsets and the sizes of its strips or tiles."""
        is_tiled = TILE_OFFSETS in self.tags
        offsets = self.numbers(TILE_OFFSETS if is_tiled else STRIP_OFFSETS)
        if self.shift:
            offsets = tuple(offset + self.shift for offset in offsets)
        return offsets, self.numbers(TILE_SIZES if is_tiled else STRIP_SIZES)

    @property
    def is_preview(self) -> bool:
        kinds = self.numbers(NEW_SUBFILE_TYPE)
        return bool(kinds and kinds[0] & 1) or self.numbers(SUBFILE_TYPE) == (2,)


class Chain:
    """A TIFF's directories, each of which links to the next. A walk ends at a link that leads nowhere new."""

    def __init__(self, read: Read, size: int) -> None:
        self.read, self.size = read, size
        head = read(0, 16, 0).ljust(16, b"\0")
        self.encoding = _Encoding.of(head[:4])
        self._first: int = self.encoding.offset.unpack_from(head, self.encoding.offset.size)[0]
        self.is_broken = self.has_loop = False  # what the last walk ended in

    def walk(self, *, trusted_bytes: int | None = None) -> Iterator[Directory]:
        """Beyond `trusted_bytes`, links are ignored, and directories are sought at even distances."""
        seen: set[int] = set()
        offset, distance = self._first, 0
        while offset:
            self.has_loop = offset in seen
            reach = LONG_REACH_BYTES if 0 < distance < NEAR_BYTES else SHORT_REACH_BYTES
            directory = None if self.has_loop else self._at(len(seen), offset, reach)
            if directory is None:
                self.is_broken = True
                return
            yield directory
            seen.add(offset)
            if trusted_bytes and distance > 0 and offset + 2 * distance > trusted_bytes:
                yield from self._evenly_after(directory, distance)
                return
            offset, distance = directory.link, directory.link - offset

    def image_of(self, directory: Directory) -> Directory | None:
        """The directory itself, or for a preview the SubIFD that has its full image, if there is one."""
        if not directory.is_preview:
            return directory
        for offset in directory.numbers(SUB_IFDS)[:MOST_TAGS]:
            below = self._at(directory.number, offset, SHORT_REACH_BYTES)
            if below and not below.is_preview:
                return below
        return None

    def _evenly_after(self, last: Directory, distance: int) -> Iterator[Directory]:
        for count, offset in enumerate(range(last.offset + distance, self.size, distance), 1):
            found = self._at(last.number + count, offset, SHORT_REACH_BYTES)
            if not found or found.tags.keys() != last.tags.keys():
                self.is_broken = offset + distance <= self.size
                return
            moved = Directory(self, found.number, offset, last.entries, offset + distance)
            moved.shift = count * distance
            yield moved

    def _at(self, number: int, offset: int, reach: int) -> Directory | None:
        _, count, tag, link = self.encoding
        if offset + count.size > self.size:
            return None
        data = self.read(offset, offset + USUAL_BYTES, offset + reach)
        (tag_count,) = count.unpack_from(data)
        end = count.size + tag_count * tag.size
        if not 0 < tag_count <= MOST_TAGS or offset + end > self.size:
            return None
        if len(data) < end + link.size:  # a link that is cut off leads beyond the end
            data = self.read(offset, offset + end + link.size, 0).ljust(end + link.size, b"\xff")
        return Directory(self, number, offset, data[count.size : end], link.unpack_from(data, end)[0])
