"""Build a file's index: from its header, its packets, or as a last resort its pictures."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
from av.stream import Discard

from videoarray._bitstream import mp4, stamps
from videoarray._bitstream.codecs import needs_proof, syntax_for
from videoarray._bitstream.nal import NalSyntax
from videoarray._bitstream.syntax import Ordering
from videoarray._decoding.cursor import Cursor
from videoarray._decoding.demuxer import SourceFile
from videoarray._decoding.stream import Stream
from videoarray._decoding.tiff import is_tiff
from videoarray._io.source import Source
from videoarray._model.errors import VideoError
from videoarray._model.index import EDITED_OUT, Index, Ints
from videoarray._model.status import MISSING
from videoarray._model.wording import printable
from videoarray._runtime.progress import scan_bar
from videoarray._scanning import describe, duration, edits, headers, losses, order
from videoarray._scanning.assemble import assemble
from videoarray._scanning.opening import check_limits, open_demuxer, part_of_a_stream, pick_stream
from videoarray._scanning.order import Order
from videoarray._scanning.playback import Playback, with_proven_keys
from videoarray._scanning.table import ColourWatch, Row, Table, TableBuilder, rows_of
from videoarray._scanning.tiff import scan_tiff
from videoarray._scanning.timing import StreamClock

Holes = list[list[int]]  # the position and size of each
READ_AHEAD_BYTES = 2**23


def scan(source: Source, stream: int | None) -> Index:
    if is_tiff(source):
        return scan_tiff(source, stream)
    moov = mp4.read_moov(source.read, source.size)
    with contextlib.closing(_Scan(source, stream, moov, [])) as done:
        index = done.index()
    if holes := done.fragment_holes:
        with contextlib.closing(_Scan(source, stream, moov, holes)) as done:
            index = done.index()
    if done.edits and index.header.by_position:
        stretches = list(edits.shown_stretches(index, done.edits))
        if not stretches:
            raise _hides_every_frame(source)
        check_limits(source, frames=sum(len(frames) for _, frames, *_ in stretches))
        index = edits.edited(index, stretches)
    elif done.edits:  # packets that only the demuxer can give must come in its order
        with contextlib.closing(_Scan(source, stream, moov, holes, own_edits=False)) as done:
            index = done.index()
    index = duration.with_last_frame(source, index, done.last_seconds)
    return replace(index, header=replace(index.header, crop=describe.crop_of(source, index.header)))


def _hides_every_frame(source: Source) -> VideoError:
    return VideoError(f"{source.place}: its edit list hides every frame, so a player shows none.")


class _Scan:
    """One pass of the demuxer over a file. With `own_edits`, it leaves several `edits` unapplied."""

    def __init__(
        self, source: Source, wanted: int | None, moov: bytes | None, patches: Holes, own_edits: bool = True
    ) -> None:
        self.source, self.wanted, self.moov, self.patches = source, wanted, moov, patches
        self.fragmented = bool(moov and mp4.find(moov, b"mvex"))
        self.fragment_holes: Holes = []
        self.cut_short = False
        self.last_seconds = 0.0  # how long the demuxer says that the last frame lasts
        self.edits: list[mp4.Edit] = []
        self._open()
        self.track = mp4.Track(source.read, source.size if moov else 0, self.stream.id)
        if own_edits and edits.are_several(listed := self.track.edits()):
            self.edits = listed
            self.close()
            self._open()

    def _open(self) -> None:
        # Left to itself, FFmpeg visits every fragment before the first packet, and so reads a file twice.
        options = {"fflags": "+ignidx+genpts"} if self.fragmented else {}
        options |= {"ignore_editlist": "1"} if self.edits else {}
        self.demuxer = open_demuxer(SourceFile(self.source, self.patches), **options)
        try:
            self.stream = pick_stream(self.demuxer, self.wanted)
        except BaseException:
            self.close()
            raise
        self.container: str = self.demuxer.container.format.name
        self.codec: str = self.stream.codec_context.codec.canonical_name
        self.needs_proof = needs_proof(self.codec, self.stream.codec_context.name)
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
        reorders = bool(self.stream.codec_context.has_b_frames or self.head.settings["reorder_depth"])
        self.clock = describe.clock_of(self.stream, self.source.read, reorders)
        claimed = 0 if self.fragmented else self.stream.frames
        self.header = partial(describe.header_of(self.stream, self.head), frames_from_header=claimed)
        return self._from_header(builder.table()) or self._from_packets(self._read_all(builder, avi_entries))

    def _builder(self, container: str) -> TableBuilder:
        colours = ColourWatch(self.stream.codec_context.name, self.head.extradata)
        return TableBuilder(self.source, container, syntax_for(self.codec, self.head.extradata), colours)

    def _play_head(self, builder: TableBuilder) -> None:
        head = self.head
        for row in self._rows(batch=1):
            builder.add(row)
            head.feed(row)
            if head.enough:
                break
        else:
            head.feed(None)
        if self.fragmented and not len(builder):
            raise part_of_a_stream(self.source, "the init file")
        if head.first is None:
            raise VideoError(
                f"{self.source.place}: none of its {len(builder)} {self.codec} packets gives a picture. "
                "The file is encrypted, damaged throughout or no video; check whether a player shows it."
            )
        check_limits(self.source, head.first.height, head.first.width)

    def _from_header(self, start: Table) -> Index | None:
        syntax = syntax_for(self.codec, self.head.extradata)
        # An edit must start at a safe keyframe, so all their headers are read.
        if not self.moov or self.fragmented or (self.edits and syntax.tells_keyframes):
            return None
        table = headers.mp4_table(self.source, self.track, self.stream, start, syntax)
        # Parameter sets that change may bring B-frames or fields with them.
        if table is None or len(set(table.keys.preambles)) > 1:
            return None
        if self.needs_proof and len(table.keys.packets) > 1:
            return None
        found = order.predict(table, None, self.head, self.clock._replace(kind="pts"))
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
        end = int(table.positions[-1] + table.sizes[-1])
        if own := stamps.own_stamps(self.container, self.source.read, len(table.sizes), end):
            table.pts = table.dts = own[0]
            self.clock = StreamClock(own[1], 0, "pts", reorders=self.clock.reorders)
        found = order.predict(table, ordering, self.head, self.clock)
        are_unread = syntax.tells_keyframes and set(table.keys.clean) == {None}
        to_prove = (self.needs_proof or are_unread) and table.keys.packets not in ([], [0])
        played = cache(partial(self._play_all, len(table.sizes), to_prove))
        if builder.colours.found_change:
            table.side_data += played().colour_changes()
        loses_pictures = syntax.loses_pictures and (self.clock.reorders or self.codec != "hevc")
        if to_prove:
            table.keys.clean = [False] * len(table.keys.clean)
        if found is None or loses_pictures or to_prove:
            found = order.observed(played(), len(table.sizes))
            losses.mark_lost_start(table, self.head, found)
            index = self._assemble(table, found, may_skip=False)
            return with_proven_keys(self.source, index, played()) if to_prove else index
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
        """True if the last packet of a file that is cut short gives no picture, which only decoding tells."""
        frame = int(index.packet_frames[-1])
        if frame < 0 or len(index) == 1:
            return False
        return next(Cursor(Stream(self.source, index)).pictures([frame], 1)).status == MISSING

    def _play_all(self, packet_count: int, with_checksums: bool) -> Playback:
        self.close()
        self._open()
        self.demuxer.file.read_ahead = READ_AHEAD_BYTES
        playback = Playback(self.stream, with_checksums=with_checksums)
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
            raise _hides_every_frame(self.source)
        self.last_seconds = float(table.last_ticks * self.clock.tick)
        header = partial(self.header, may_skip=may_skip, cut_short=self.cut_short, patches=self.patches)
        return assemble(table, found, self.clock, header)
