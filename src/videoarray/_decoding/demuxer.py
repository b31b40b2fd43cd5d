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
FUTILE_ERRORS = 64  # a demuxer that fails this often in a row is at its end


class SourceFile:
    """A file object for PyAV, whose callbacks lose exceptions: a failure is kept, and raised afterwards."""

    def __init__(self, source: Source, patches: Sequence[Sequence[int]] = ()) -> None:
        extension = os.path.splitext(source.place.basename)[1]
        self.name = "video" + (extension if extension[1:].isascii() and extension[1:].isalnum() else "")
        self.source, self.position = source, 0
        self.reach = 0  # how far a remote request should go
        self.read_ahead = BLOCK_BYTES  # and by how much at least
        self._block_start, self.block = 0, b""  # held here, since many threads would overrun the byte cache
        self._patches = [(start, min(size, 2**32 - 1).to_bytes(4) + b"free") for start, size in patches]
        self._failure: BaseException | None = None
        self._waiting = False

    def read(self, size: int) -> bytes:
        start = self.position
        if self._failure:
            return b""
        try:
            self._waiting = True
            if start < self.reach:
                if not 0 <= start - self._block_start < len(self.block):
                    self._block_start, self.block = start, self.source.read(start, self.reach)
                data = self.block[start - self._block_start : start - self._block_start + size]
            else:
                data = self.source.read(start, start + size, start + self.read_ahead)
            self._waiting = False
        except BaseException as error:
            self._waiting, self._failure = False, error
            return b""
        for at, patch in self._patches:
            if start - len(patch) < at < start + len(data):
                cut = max(0, start - at)
                data = (data[: at + cut - start] + patch[cut:] + data[at + len(patch) - start :])[: len(data)]
        self.position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, self.source.size)[whence])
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
            if self._waiting:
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
        """The packets that hold data, going on past whatever the demuxer cannot read."""
        errors, ended = 0, False
        demuxed: Any = self.container.demux(list(streams))
        try:
            while not ended and errors < FUTILE_ERRORS:
                found, size = [], 0
                with self.file.guarded():
                    try:
                        for packet in demuxed:
                            if packet.size:
                                found.append(packet)
                                errors, size = 0, size + packet.size
                                if len(found) >= batch or size > 2**20:
                                    break
                        else:
                            ended = True
                    except (av.FFmpegError, IndexError) as error:  # IndexError: a stream appeared part-way
                        if isinstance(error, MemoryError):
                            self.file.check_memory()
                        errors += 1
                        demuxed = self.container.demux(list(streams))
                yield from found
        finally:
            # PyAV's generator leaks its packet unless it is closed, and each such leak pins a stretch of the
            # heap (test_load.py::test_ffmpegs_heap_does_not_grow).
            demuxed.close()

    def close(self) -> None:
        self.container.close()

    def __del__(self) -> None:
        # A container and its streams refer to each other, and would keep their buffers until a collection.
        if hasattr(self, "container"):
            self.close()


def _looks_like_transport(head: bytes) -> bool:
    return any(head[at::size][:5] == b"G" * 5 for size in TS_PACKET_BYTES for at in range(size))
