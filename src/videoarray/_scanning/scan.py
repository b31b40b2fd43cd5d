"""Build a file's index: from its header, its packets, or as a last resort its pictures."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import cache, partial

import numpy as np
from av.stream import Discard

from videoarray._bitstream import mp4
from videoarray._bitstream.codecs import syntax_for
from videoarray._bitstream.nal import NalSyntax
from videoarray._bitstream.syntax import Ordering, Syntax
from videoarray._decoding.cursor import Cursor
from videoarray._decoding.demuxer import SourceFile
from videoarray._decoding.stream import Stream
from videoarray._scanning import describe, headers, losses, order
from videoarray._scanning.assemble import assemble
from videoarray._scanning.colour_watch import ColourWatch
from videoarray._scanning.opening import check_limits, open_demuxer, pick_stream
from videoarray._scanning.order import Order
from videoarray._scanning.playback import Playback
from videoarray._scanning.table import Row, Table, TableBuilder, rows_of
from videoarray._storage.source import Source
from videoarray._values.errors import VideoError
from videoarray._values.index import EDITED_OUT, Index, Ints
from videoarray._values.progress import scan_bar
from videoarray._values.status import MISSING
from videoarray._values.text import printable

READ_AHEAD_BYTES = 2**23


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
        if self.moov:
            for other in self.demuxer.container.streams:
                other.discard = Discard.default if other.index == self.stream.index else Discard.all

    def close(self) -> None:
        self.demuxer.close()

    def index(self) -> Index:
        # FFmpeg adds to an AVI's entries as it demuxes.
        avi_entries = headers.entries_of(self.stream) if self.container == "avi" else None
        self.head = Playback(self.stream)
        builder = self._builder(self.container)
        self._play_head(builder)
        self.reorders = bool(self.stream.codec_context.has_b_frames or self.head.settings["reorder_depth"])
        self.clock = describe.clock_of(self.stream)
        self.header = partial(
            describe.header_of(self.stream, self.head),
            frames_from_header=0 if self.fragmented else self.stream.frames,
            patches=self.patches,
        )
        return self._from_header(builder.table()) or self._from_packets(self._read_all(builder, avi_entries))

    def _builder(self, container: str) -> TableBuilder:
        colours = ColourWatch(self.stream.codec_context.name, self.head.extradata)
        return TableBuilder(self.source, container, self._syntax(), colours)

    def _syntax(self) -> Syntax:
        return syntax_for(self.codec, self.head.extradata)

    def _play_head(self, builder: TableBuilder) -> None:
        head = self.head
        for row in self._rows(batch=1):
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

    def _from_header(self, start: Table) -> Index | None:
        if not self.moov or self.fragmented:
            return None
        table = headers.mp4_table(self.source, self.moov, self.stream, start, self._syntax())
        # Parameter sets that change may bring B-frames or fields with them.
        if table is None or len(set(table.keys.preambles)) > 1:
            return None
        found = order.predict(table, None, self.head, has_pts=True, reorders=self.reorders)
        assert self.head.first is not None
        return found and self._assemble(table, found, may_skip=not self.head.first.interlaced_frame)

    def _read_all(self, builder: TableBuilder, avi_entries: Ints | None) -> TableBuilder:
        builder.read_ahead = self.demuxer.file.read_ahead = READ_AHEAD_BYTES
        for row in self._with_progress("Indexing", self._rows(batch=256)):
            builder.add(row)
        if avi_entries is not None and (rows := headers.avi_rows(self.source, avi_entries, builder.table())):
            builder = self._builder("avi by its index")
            for row in self._with_progress("Indexing", rows):
                builder.add(row)
        return builder

    def _from_packets(self, builder: TableBuilder) -> Index:
        losses.note_garbled_start(builder, self.head)
        table, syntax = builder.table(), builder.syntax
        ordering = syntax.ordering()
        self._note_losses(table, ordering)
        has_pts = self.clock.kind == "pts"
        found = order.predict(table, ordering, self.head, has_pts=has_pts, reorders=self.reorders)
        played = cache(partial(self._play_all, len(table.sizes)))
        if builder.colours.found_change:
            table.side_data += played().colour_changes()
        if found is None or syntax.loses_pictures:
            found = order.observed(played(), len(table.sizes))
            losses.mark_lost_start(table, self.head, found)
            return self._assemble(table, found, may_skip=False)
        if isinstance(syntax, NalSyntax):  # its packets without a picture are no damage
            found = found._replace(undecodable=np.setdiff1d(np.arange(len(table.sizes)), found.packets))
        may_skip = ordering is None or ordering.regular
        index = self._assemble(table, found, may_skip)
        if self.cut_short and self._last_packet_fails(index):
            return self._assemble(table, found.without(len(table.sizes) - 1), may_skip)
        return index

    def _note_losses(self, table: Table, ordering: Ordering | None) -> None:
        listed = headers.entries_of(self.stream) if self.moov and not self.fragmented else None
        self.cut_short = losses.is_cut_short(self.source, self.container, table, listed)
        self.cut_short |= losses.ends_in_a_hole(self.source, self.container, table)
        if self.fragmented:
            self.fragment_holes, cut = losses.fragment_holes(self.source, table)
            self.cut_short |= cut
        if self.container == "mpegts":
            losses.mark_lost_transport(self.source, table)
        losses.mark_holes(table, self.patches, ordering)

    def _last_packet_fails(self, index: Index) -> bool:
        """The length is what plays, and only decoding tells whether a packet that is cut short does."""
        frame = int(index.packet_frames[-1])
        if frame < 0 or len(index) == 1:
            return False
        pictures = Cursor(Stream(self.source, index, "")).pictures([frame], 1, stepping=False)
        return next(pictures).status == MISSING

    def _play_all(self, packet_count: int) -> Playback:
        self.close()
        self._open()
        self.demuxer.file.read_ahead = READ_AHEAD_BYTES
        playback = Playback(self.stream)
        for row in self._with_progress("Decoding to index", self._rows(batch=64)):
            playback.feed(row)
        playback.feed(None)
        if not playback.shown or max(playback.shown) >= packet_count:
            raise VideoError(f"{self.source.place}: it does not read the same twice; its framing is damaged.")
        return playback

    def _rows(self, batch: int) -> Iterator[Row]:
        return rows_of(self.demuxer.packets([self.stream], batch))

    def _with_progress(self, label: str, rows: Iterable[Row]) -> Iterator[Row]:
        with scan_bar(f"{label} {printable(self.source.place.basename)}", self.source.size, "B") as bar:
            for count, row in enumerate(rows):
                if count % 32 == 0:
                    check_limits(self.source, frames=count)
                    bar.update(max(0, row.position - bar.n))
                yield row

    def _assemble(self, table: Table, found: Order, may_skip: bool) -> Index:
        check_limits(self.source, frames=len(found.packets))
        if (table.flags[found.packets] & EDITED_OUT).all():
            raise VideoError(f"{self.source.place}: its edit list hides every frame, so a player shows none.")
        header = partial(self.header, may_skip=may_skip, cut_short=self.cut_short)
        return assemble(table, found, self.clock, header)
