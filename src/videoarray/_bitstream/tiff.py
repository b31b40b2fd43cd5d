"""The directories of a TIFF, with their tags left unparsed until they are asked for.

tifffile takes ten times as long for each page, and follows a loop of pages for ever.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

Read = Callable[[int, int, int], bytes]  # from a start to a stop; a remote request may go on to the third
Tag = tuple[int, int, bytes]  # its type, its count, and its value or the offset of that

# The codes of tags.
NEW_SUBFILE_TYPE = 254
SUBFILE_TYPE = 255
DESCRIPTION = 270
STRIP_OFFSETS = 273
STRIP_SIZES = 279
TILE_OFFSETS = 324
TILE_SIZES = 325
SUB_IFDS = 330
# The tags that say how a page's bytes are to be read: its size, samples, coding, palette and tiles.
FORMAT_TAGS = frozenset((256, 257, 258, 259, 262, 266, 277, 284, 317, 320, 322, 323, 338, 339, 530, 32997))
TYPE_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}  # others have 1
UNSIGNED_FORMATS = {1: "B", 2: "H", 4: "I", 8: "Q"}  # by their bytes
MOST_TAGS = 4096
USUAL_BYTES = 512  # of a directory
# A remote request for a directory reads ahead: far, if the last two lay near each other, and else a little.
NEAR_BYTES = 2**14
LONG_REACH_BYTES = 2**16
SHORT_REACH_BYTES = 2**12
_ABSENT: Tag = (0, 0, b"")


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
        """The encoding that a file's first four bytes announce: either byte order, and TIFF or BigTIFF."""
        order = "<" if signature.startswith(b"II") else ">"
        is_bigtiff = b"+" in signature
        formats = ("Q", "HHQ8s", "Q") if is_bigtiff else ("H", "HHI4s", "I")
        return cls(order, *(struct.Struct(order + format) for format in formats))


class Directory:
    """The tags of one page. `number` counts the directories before it, and `link` is where the next lies.

    A tag holds its value itself if that is short enough, and otherwise the offset of the value in the file.
    """

    def __init__(self, chain: "Chain", number: int, offset: int, entries: bytes, link: int) -> None:
        self.number = number
        self.offset = offset
        self.entries = entries  # the bytes of all its tags
        self.link = link
        self.shift = 0  # is added to every offset that a tag holds
        self._chain = chain
        self.tags: dict[int, Tag] = {}
        for code, data_type, count, value in chain.encoding.tag.iter_unpack(entries):
            if code not in self.tags:
                self.tags[code] = data_type, count, value

    def span(self, code: int) -> tuple[int, int]:
        """Where a tag's value starts and stops in the file. Empty if the tag is absent or holds it itself."""
        data_type, count, value = self.tags.get(code, _ABSENT)
        size_bytes = count * TYPE_BYTES.get(data_type, 1)
        if size_bytes <= len(value):
            return 0, 0
        (offset,) = self._chain.encoding.offset.unpack(value)
        start = offset + self.shift
        return min(start, self._chain.size), min(start + size_bytes, self._chain.size)

    def is_cut_off(self, code: int) -> bool:
        """True if a tag's value reaches beyond the end of the file."""
        data_type, count, value = self.tags.get(code, _ABSENT)
        size_bytes = count * TYPE_BYTES.get(data_type, 1)
        start, stop = self.span(code)
        return size_bytes > max(len(value), stop - start)

    def value(self, code: int) -> bytes:
        """The bytes of a tag's value, from the tag itself or from the file. Empty if the tag is absent."""
        data_type, count, value = self.tags.get(code, _ABSENT)
        size_bytes = count * TYPE_BYTES.get(data_type, 1)
        if size_bytes <= len(value):
            return value[:size_bytes]
        start, stop = self.span(code)
        return self._chain.read(start, stop, 0)

    def numbers(self, code: int) -> tuple[int, ...]:
        """The values of a tag of unsigned integers, as far as the file has them."""
        if code not in self.tags:
            return ()
        data_type, _, _ = self.tags[code]
        item_bytes = TYPE_BYTES.get(data_type, 1)
        data = self.value(code)
        format = f"{self._chain.encoding.byteorder}{len(data) // item_bytes}{UNSIGNED_FORMATS[item_bytes]}"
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
        """True if the page is marked as a smaller version of another, by the new tag or the old."""
        flags = self.numbers(NEW_SUBFILE_TYPE)
        return bool(flags and flags[0] & 1) or self.numbers(SUBFILE_TYPE) == (2,)


class Chain:
    """A TIFF's directories, each of which links to the next. A walk ends at a link that leads nowhere new."""

    def __init__(self, read: Read, size: int) -> None:
        self.read = read
        self.size = size
        head = read(0, 16, 0).ljust(16, b"\0")
        self.encoding = _Encoding.of(head[:4])
        # The first link lies as many bytes into the file as it is long: 4, or 8 in a BigTIFF.
        (self._first_offset,) = self.encoding.offset.unpack_from(head, self.encoding.offset.size)
        # What the last walk ended in.
        self.is_broken = False
        self.has_loop = False

    def walk(self, *, trusted_bytes: int | None = None) -> Iterator[Directory]:
        """Yield the directories in order, and set `is_broken` and `has_loop` if the chain ends badly.

        Beyond `trusted_bytes`, links are ignored, and directories are sought at even distances.
        """
        seen_offsets: set[int] = set()
        offset = self._first_offset
        distance = 0  # from the directory before
        while offset:
            self.has_loop = offset in seen_offsets
            reach = LONG_REACH_BYTES if 0 < distance < NEAR_BYTES else SHORT_REACH_BYTES
            directory = None if self.has_loop else self._read_directory(len(seen_offsets), offset, reach)
            if directory is None:
                self.is_broken = True
                return
            yield directory
            seen_offsets.add(offset)
            if trusted_bytes and distance > 0 and offset + 2 * distance > trusted_bytes:
                yield from self._evenly_after(directory, distance)
                return
            distance = directory.link - offset
            offset = directory.link

    def image_of(self, directory: Directory) -> Directory | None:
        """The directory itself, or for a preview the SubIFD that has its full image, if there is one."""
        if not directory.is_preview:
            return directory
        for offset in directory.numbers(SUB_IFDS)[:MOST_TAGS]:
            sub_directory = self._read_directory(directory.number, offset, SHORT_REACH_BYTES)
            if sub_directory and not sub_directory.is_preview:
                return sub_directory
        return None

    def _evenly_after(self, last: Directory, distance: int) -> Iterator[Directory]:
        """Yield a directory every `distance` bytes after `last`, while one with the same tags lies there.

        The offsets in those are not trusted either, so each is a copy of `last` with its offsets shifted.
        """
        for step_count, offset in enumerate(range(last.offset + distance, self.size, distance), 1):
            stored = self._read_directory(last.number + step_count, offset, SHORT_REACH_BYTES)
            if not stored or stored.tags.keys() != last.tags.keys():
                self.is_broken = offset + distance <= self.size  # there was room for another page
                return
            shifted = Directory(self, stored.number, offset, last.entries, link=offset + distance)
            shifted.shift = step_count * distance
            yield shifted

    def _read_directory(self, number: int, offset: int, reach: int) -> Directory | None:
        """The directory at `offset`, or None if none can be there. A request may read `reach` bytes."""
        _, count_field, tag_field, link_field = self.encoding
        if offset + count_field.size > self.size:
            return None
        data = self.read(offset, offset + USUAL_BYTES, offset + reach)
        (tag_count,) = count_field.unpack_from(data)
        tags_end = count_field.size + tag_count * tag_field.size
        if not 0 < tag_count <= MOST_TAGS or offset + tags_end > self.size:
            return None
        size_bytes = tags_end + link_field.size
        if len(data) < size_bytes:
            data = self.read(offset, offset + size_bytes, 0)
            data = data.ljust(size_bytes, b"\xff")  # so a link that is cut off leads beyond the end
        (link,) = link_field.unpack_from(data, tags_end)
        return Directory(self, number, offset, data[count_field.size : tags_end], link)
