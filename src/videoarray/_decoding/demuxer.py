"""FFmpeg's demuxers over a `Source`, and over nothing else."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import av

from videoarray._bitstream.framing import TS_PACKET_BYTES
from videoarray._decoding.decoder import check_memory
from videoarray._io.source import Source
from videoarray._runtime import ctrl_c

BLOCK_BYTES = 2**16
MOST_BATCH_BYTES = 2**20  # of the packets that are demuxed at once
FUTILE_ERRORS = 64  # a demuxer that fails this often in a row is at its end


class SourceFile:
    """A file object for PyAV, whose callbacks lose exceptions: a failure is kept, and raised afterwards.

    `patches` are the position and size of holes in an MP4. Each is made to read as a "free" box, which the
    demuxer steps over.
    """

    def __init__(self, source: Source, patches: Sequence[Sequence[int]] = ()) -> None:
        extension = os.path.splitext(source.place.basename)[1]
        is_plain_extension = extension[1:].isascii() and extension[1:].isalnum()
        self.name = "video" + extension if is_plain_extension else "video"  # a hint of the format for FFmpeg
        self.source = source
        self.position = 0
        self.fetch_until = 0  # a read before this position fetches all the bytes up to it at once
        self.read_ahead = BLOCK_BYTES  # for any other read, a remote request goes on for so many bytes
        self.block = b""  # what was fetched so; held here, since many threads would overrun the byte cache
        self._block_start = 0
        self._patches = [(start, min(size, 2**32 - 1).to_bytes(4) + b"free") for start, size in patches]
        self._failure: BaseException | None = None
        self._is_fetching = False

    def overwrite(self, position: int, data: bytes) -> None:
        """Make later reads give `data` in place of the file's bytes at `position`."""
        self._patches.append((position, data))

    def read(self, size: int) -> bytes:
        """Read at most `size` bytes. After a failure it gives none, so the demuxer sees the file's end."""
        if self._failure:
            return b""
        try:
            self._is_fetching = True
            data = self._fetch(self.position, size)
            self._is_fetching = False
        except BaseException as error:
            self._is_fetching = False
            self._failure = error
            return b""
        for patch_position, patch in self._patches:
            data = _overwritten(data, patch_position - self.position, patch)
        self.position += len(data)
        return data

    def _fetch(self, start: int, size: int) -> bytes:
        """Get bytes from the source: by way of the held block, if they begin before `fetch_until`."""
        if start >= self.fetch_until:
            return self.source.read(start, start + size, start + self.read_ahead)
        if not 0 <= start - self._block_start < len(self.block):
            self.block = self.source.read(start, self.fetch_until)
            self._block_start = start
        offset = start - self._block_start
        return self.block[offset : offset + size]

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = (0, self.position, self.source.size)  # for SEEK_SET, SEEK_CUR and SEEK_END
        self.position = max(0, origins[whence] + offset)
        return self.position

    def tell(self) -> int:
        return self.position

    def check_memory(self) -> None:
        """Raise MemoryError if memory has really run out, and a garbled size has not just made it seem so."""
        check_memory(self.source.size // 16)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A block for calls into the demuxer, which raises at its end what failed in a callback.

        Ctrl-C at the wrong moment in a callback would be swallowed and look like the end of the file, so the
        interrupt is held until the call returns (test_remote.py::test_ctrl_c_during_a_scan).
        """

        def hold(error: BaseException) -> None:
            self._failure = error
            if self._is_fetching:  # then `read` catches it, and a slow fetch ends at once
                raise error

        try:
            with ctrl_c.intercepted(hold):
                yield
        except av.error.MemoryError:
            self.check_memory()
            raise
        finally:
            if self._failure:
                raise self._failure from None


def _overwritten(data: bytes, offset: int, patch: bytes) -> bytes:
    """Write `patch` over `data` at `offset`, which may be negative. What falls outside `data` is dropped."""
    if not -len(patch) < offset < len(data):
        return data
    patched = data[: max(0, offset)] + patch[max(0, -offset) :] + data[offset + len(patch) :]
    return patched[: len(data)]


class Demuxer:
    """An open FFmpeg container, which splits one file into packets."""

    def __init__(self, file: SourceFile, format: str | None = None, **options: str) -> None:
        self.file = file
        # With no protocol allowed, a playlist or a concat script cannot open what it names.
        options = {"protocol_whitelist": "none", **options}
        if format == "mpegts" or (format is None and _looks_like_transport(file.source.read(0, 2048))):
            options["resync_size"] = str(2**31 - 1)  # by default it gives up after a hole of 64 KiB
        lenient: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
        with file.guarded():
            self.container = av.open(file, "r", format, options, buffer_size=BLOCK_BYTES, **lenient)

    def packets(self, streams: Sequence[Any], batch: int) -> Iterator[Any]:
        """Yield the packets of `streams` that hold data, going on past whatever the demuxer cannot read.

        Up to `batch` are demuxed at once, since each entry into `SourceFile.guarded` has a cost.
        """
        errors_in_a_row = 0
        has_ended = False
        demuxed: Any = self.container.demux(list(streams))
        try:
            while not has_ended and errors_in_a_row < FUTILE_ERRORS:
                packets = []
                batch_bytes = 0
                with self.file.guarded():
                    try:
                        for packet in demuxed:
                            if not packet.size:
                                continue
                            packets.append(packet)
                            batch_bytes += packet.size
                            errors_in_a_row = 0
                            if len(packets) >= batch or batch_bytes > MOST_BATCH_BYTES:
                                break
                        else:
                            has_ended = True
                    except (av.FFmpegError, IndexError) as error:  # IndexError: a stream appeared part-way
                        if isinstance(error, MemoryError):
                            self.file.check_memory()
                        errors_in_a_row += 1
                        demuxed = self.container.demux(list(streams))
                yield from packets
        finally:
            # PyAV's generator leaks its packet unless it is closed, and each such leak pins a part of the
            # heap (test_load.py::test_ffmpegs_heap_does_not_grow).
            demuxed.close()

    def close(self) -> None:
        self.container.close()

    def __del__(self) -> None:
        # A container and its streams refer to each other, and would keep their buffers until a collection.
        if hasattr(self, "container"):
            self.close()


def _looks_like_transport(head: bytes) -> bool:
    """True if the start of a file has five of MPEG-TS's sync bytes in a row, each a packet apart."""
    offset = head.find(b"G")
    while 0 <= offset < max(TS_PACKET_BYTES):
        if any(offset < size and head[offset::size][:5] == b"G" * 5 for size in TS_PACKET_BYTES):
            return True
        offset = head.find(b"G", offset + 1)
    return False
