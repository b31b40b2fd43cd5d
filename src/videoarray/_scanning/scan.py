"""Build a file's index: from its header, its packets, or as a last resort its pictures."""

import contextlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import av
import numpy as np
from av.stream import Discard

from videoarray._bitstream import framing, mp4
from videoarray._bitstream.codecs import syntax_for
from videoarray._bitstream.syntax import Ordering
from videoarray._decoding.cursor import Cursor
from videoarray._decoding.demuxer import SourceFile
from videoarray._decoding.stream import Stream
from videoarray._scanning import headers, order
from videoarray._scanning.assemble import Clock, assemble
from videoarray._scanning.opening import check_limits, open_demuxer, pick_stream
from videoarray._scanning.order import Order
from videoarray._scanning.playback import Playback
from videoarray._scanning.table import Keys, Row, Table, TableBuilder, rows_of
from videoarray._storage.source import Source
from videoarray._values.errors import VideoError
from videoarray._values.index import EDITED_OUT, FOLLOWS_HOLE, INCOMPLETE, Header, Index
from videoarray._values.progress import scan_bar
from videoarray._values.status import MISSING
from videoarray._values.text import printable

READ_AHEAD_BYTES = 2**23
STARTS_WITH_A_KEYFRAME = ("mov", "matroska", "avi", "flv")
LONGEST_TAG = 4096


def scan(source: Source, stream: int | None) -> Index:
    moov = mp4.read_moov(source.read, source.size)
    with contextlib.closing(_Scan(source, stream, moov, [])) as first:
        index = first.index()
    if holes := first.fragment_holes:
        with contextlib.closing(_Scan(source, stream, moov, holes)) as second:
            return second.index()
    return index


class _Scan:
    def __init__(
        self, source: Source, wanted: int | None, moov: bytes | None, patches: list[list[int]]
    ) -> None:
        self.source, self.wanted, self.moov, self.patches = source, wanted, moov, patches
        self.fragmented = bool(moov and mp4.find(moov, b"mvex"))
        self.fragment_holes: list[list[int]] = []
        self.cut_short = False
        self._open()

    def _open(self) -> None:
        # Left to itself, FFmpeg visits every fragment before the first packet, and so reads a file twice.
        options = {"fflags": "+ignidx+genpts"} if self.fragmented else {}
        self.demuxer = open_demuxer(SourceFile(self.source, self.patches), **options)
        try:
            self.stream = pick_stream(self.demuxer, self.wanted)
        except BaseException:
            self.close()
            raise
        self.container: str = self.demuxer.container.format.name
        self.codec: str = self.stream.codec_context.codec.canonical_name

    def close(self) -> None:
        self.demuxer.close()

    def index(self) -> Index:
        head = Playback(self.stream)
        builder = TableBuilder(self.source, self.container, syntax_for(self.codec, head.extradata))
        entries = headers.entries_of(self.stream) if self.container == "avi" else None
        if self.moov:
            for other in self.demuxer.container.streams:
                other.discard = Discard.default if other.index == self.stream.index else Discard.all
        for row in rows_of(self.demuxer.packets([self.stream], batch=1)):
            builder.add(row)
            head.feed(row)
            if head.enough:
                break
        else:
            head.feed(None)
        if head.first is None:
            raise VideoError(
                f"{self.source.place}: none of its {len(builder)} {self.codec} packets gives a picture. "
                "The file is encrypted, damaged throughout or no video; check whether a player shows it."
            )
        check_limits(self.source, head.first.height, head.first.width)
        self.reorders = bool(self.stream.codec_context.has_b_frames or head.settings["reorder_depth"])
        self.clock, self.header = self._clock(), self._header(head)
        return self._from_header(head, builder) or self._from_packets(head, builder, entries)

    def _from_header(self, head: Playback, builder: TableBuilder) -> Index | None:
        if not self.moov or self.fragmented:
            return None
        syntax = syntax_for(self.codec, head.extradata)
        table = headers.mp4_table(self.source, self.moov, self.stream, builder.table(), syntax)
        # Parameter sets that change may bring B-frames or fields with them.
        if table is None or len(set(table.keys.preambles)) > 1:
            return None
        found = order.predict(table, None, head, has_pts=True, reorders=self.reorders)
        assert head.first is not None
        return found and self._assemble(table, found, may_skip=not head.first.interlaced_frame)

    def _from_packets(self, head: Playback, builder: TableBuilder, entries: Any) -> Index:
        builder.read_ahead = self.demuxer.file.read_ahead = READ_AHEAD_BYTES
        for row in self._with_progress("Indexing", rows_of(self.demuxer.packets([self.stream], batch=256))):
            builder.add(row)
        table = builder.table()
        if entries is not None and (rows := headers.avi_rows(self.source, entries, table)):
            builder = TableBuilder(self.source, "avi by its index", syntax_for(self.codec, head.extradata))
            for row in self._with_progress("Indexing", rows):
                builder.add(row)
            table = builder.table()
        ordering = builder.syntax.ordering()
        self._note_damage(table, ordering, head, builder)
        found = order.predict(table, ordering, head, has_pts=self.clock.kind == "pts", reorders=self.reorders)
        if found is None or (self.codec == "mpeg4" and ordering is None):
            found = self._play_all(len(table.sizes))
        elif self.codec in ("h264", "hevc"):  # their packets without a picture are no damage
            found = found._replace(undecodable=np.setdiff1d(np.arange(len(table.sizes)), found.packets))
        may_skip = found.method != "decoding" and (ordering is None or ordering.regular)
        index = self._assemble(table, found, may_skip)
        if self.cut_short and len(index) > 1 and (last := int(index.packet_frames[-1])) >= 0:
            # The length is what plays, and only decoding tells whether a packet that is cut short does.
            picture = next(Cursor(Stream(self.source, index, "")).pictures([last], 1, stepping=False))
            if picture.status == MISSING:
                rest = found.packets[found.packets != len(table.sizes) - 1]
                found = Order(rest, np.append(found.undecodable, len(table.sizes) - 1), found.method)
                index = self._assemble(table, found, may_skip)
        return index

    def _note_damage(
        self, table: Table, ordering: Ordering | None, head: Playback, builder: TableBuilder
    ) -> None:
        source, count = self.source, len(table.sizes)
        self.cut_short = bool(table.flags[-1] & INCOMPLETE) or framing.is_cut_short(
            self.container, source.read, source.size
        )
        if self.moov and not self.fragmented:
            entries = headers.entries_of(self.stream)
            self.cut_short |= bool((entries[:, 0] + entries[:, 1] > source.size).any())
        elif self.fragmented:
            # Walking the boxes of a remote file costs a request each, so it waits for a sign of loss.
            steps = np.diff(np.sort(table.pts))
            ends_early = source.size - table.positions[-1] > 2 * table.sizes.max() + READ_AHEAD_BYTES // 32
            if source.place.local or count < 2 or ends_early or steps.max() > 8 * np.median(steps):
                self.fragment_holes, cut = mp4.fragment_holes(source.read, source.size)
                self.cut_short |= cut
            after = np.searchsorted(table.positions, [start for start, _ in self.patches])
            table.flags[after[after < count]] |= FOLLOWS_HOLE
        if ordering and len(ordering.jumps) <= 2 + count // 50:  # more would be an encoder's habit
            table.flags[ordering.jumps] |= FOLLOWS_HOLE
        # A garbled first keyframe loses its flag, and must not pass for a start mid-GOP.
        garbled = 0 in head.failed and builder.syntax.starts_cleanly(builder.first_packet) is None
        if garbled and table.keys.packets[:1] != [0] and self.container.startswith(STARTS_WITH_A_KEYFRAME):
            keys = table.keys
            table.keys = Keys([0, *keys.packets], [None, *keys.clean], [b"", *keys.preambles])

    def _play_all(self, packet_count: int) -> Order:
        self.close()
        self._open()
        self.demuxer.file.read_ahead = READ_AHEAD_BYTES
        playback = Playback(self.stream)
        for row in self._with_progress(
            "Decoding to index", rows_of(self.demuxer.packets([self.stream], batch=64))
        ):
            playback.feed(row)
        playback.feed(None)
        if not playback.shown or max(playback.shown) >= packet_count:
            raise VideoError(f"{self.source.place}: it does not read the same twice; its framing is damaged.")
        return order.observed(playback, packet_count)

    def _with_progress(self, label: str, rows: Iterable[Row]) -> Iterator[Row]:
        with scan_bar(f"{label} {printable(self.source.place.basename)}", self.source.size, "B") as bar:
            for count, row in enumerate(rows):
                if count % 32 == 0:
                    check_limits(self.source, frames=count)
                    bar.update(max(0, row.position - bar.n))
                yield row

    def _assemble(self, table: Table, found: Order, may_skip: bool) -> Index:
        if (table.flags[found.packets] & EDITED_OUT).all():
            raise VideoError(f"{self.source.place}: its edit list hides every frame, so a player shows none.")
        return assemble(
            table, found, self.clock, partial(self.header, may_skip=may_skip, cut_short=self.cut_short)
        )

    def _clock(self) -> Clock:
        stream = self.stream
        unstamped = self.demuxer.container.format.flags & av.format.Flags.no_timestamps.value
        rates = (
            stream.codec_context.framerate if unstamped else None,
            stream.average_rate,
            stream.guessed_rate,
        )
        rate = next((r for r in map(_fraction, rates) if 0 < r < 10**7), 0)
        kind = "none" if unstamped else "slots" if self.container == "avi" else "pts"
        return Clock(abs(_fraction(stream.time_base)) or Fraction(1), float(rate), kind)

    def _header(self, head: Playback) -> "partial[Header]":
        stream, first = self.stream, head.first
        assert first is not None
        aspect = (
            _fraction(stream.sample_aspect_ratio) or _fraction(stream.codec_context.sample_aspect_ratio) or 1
        )
        tags = {**stream.metadata, **self.demuxer.container.metadata}
        return partial(
            Header,
            container=self.container,
            stream_id=stream.id,
            stream_position=stream.index,
            codec=self.codec,
            decoder=stream.codec_context.name,
            decoder_settings=head.decoder_settings(self.container),
            extradata=head.extradata.hex(),
            pixel_format=first.format.name,
            height=first.height,
            width=first.width,
            display_matrix=head.display_matrix(),
            sample_aspect_ratio=[aspect.numerator, aspect.denominator],
            frames_from_header=0 if self.fragmented else stream.frames,
            patches=self.patches,
            tags={_text(key): _text(value) for key, value in tags.items()},
        )


def _fraction(value: Any) -> Fraction:
    """PyAV 18 gives a Fraction or None, and PyAV 19 its own type."""
    return (
        Fraction(value.numerator, value.denominator)
        if value is not None and value.denominator
        else Fraction(0)
    )


def _text(tag: str) -> str:
    return tag[:LONGEST_TAG].encode(errors="replace").decode()
