"""Build a file's index: from its header, its packets, or as a last resort its pictures."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial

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
from videoarray._model.index import EDITED_OUT, Header, Index
from videoarray._model.status import MISSING
from videoarray._model.wording import printable
from videoarray._runtime.progress import scan_bar
from videoarray._runtime.size_checks import check_frame_count, check_frame_size
from videoarray._scanning import describe, duration, edits, headers, losses, order, slice_headers
from videoarray._scanning.assemble import assemble
from videoarray._scanning.headers import HeaderEntries
from videoarray._scanning.opening import open_demuxer, part_of_a_stream, pick_stream
from videoarray._scanning.order import DisplayOrder
from videoarray._scanning.playback import Playback, with_proven_keys
from videoarray._scanning.slice_headers import SliceDataFilter
from videoarray._scanning.table import (
    ColourChangeDetector,
    DemuxedPacket,
    PacketTable,
    TableBuilder,
    copy_packets,
)
from videoarray._scanning.tiff import scan_tiff
from videoarray._scanning.timing import StreamClock

Holes = list[list[int]]  # the position and size of each
READ_AHEAD_BYTES = 2**23
USUAL_FIRST_PACKETS = 5  # so many give the first three pictures of a stream with a pyramid of B-frames


def scan(source: Source, stream: int | None) -> Index:
    """Build the index of a file's video stream of this number, or with None of its main one.

    An MP4 is scanned again if the first pass finds holes in it, or an edit list that FFmpeg must apply.
    """
    if is_tiff(source):
        return scan_tiff(source, stream)
    moov = mp4.read_moov(source.read, source.size)
    with contextlib.closing(_Scan(source, stream, moov, patches=[])) as last_pass:
        index = last_pass.build_index()
    holes = last_pass.fragment_holes
    if holes:
        with contextlib.closing(_Scan(source, stream, moov, patches=holes)) as last_pass:
            index = last_pass.build_index()
    if last_pass.unapplied_edits and index.header.by_position:
        index = _apply_edits(source, index, last_pass.unapplied_edits)
    elif last_pass.unapplied_edits:  # packets that only the demuxer can give must come in its order
        with contextlib.closing(_Scan(source, stream, moov, holes, demuxer_applies_edits=True)) as last_pass:
            index = last_pass.build_index()
    track = last_pass.track if moov else describe.track_of(source, index.header)
    index = duration.with_last_frame(source, index, track, last_pass.last_frame_seconds)
    return describe.with_crop(source, index, track)


def _apply_edits(source: Source, track: Index, edit_list: list[mp4.Edit]) -> Index:
    """The index of the movie that an edit list makes of a track: see Note [Edits]."""
    ranges = list(edits.shown_ranges(track, edit_list))
    if not ranges:
        raise _hides_every_frame(source)
    check_frame_count(source.place, sum(len(shown.frames) for shown in ranges))
    return edits.movie_index(track, ranges)


def _hides_every_frame(source: Source) -> VideoError:
    return VideoError(f"{source.place}: its edit list hides every frame, so a player shows none.")


class _Scan:
    """One pass of the demuxer over a file, which `build_index` makes.

    `moov` is the header of an MP4, and `patches` are holes for the demuxer to step over. An edit list of
    several entries is left in `unapplied_edits`, unless `demuxer_applies_edits`.
    """

    # These are set by `build_index`, once the first pictures are decoded.
    first_pictures: Playback
    clock: StreamClock
    make_header: "partial[Header]"

    def __init__(
        self,
        source: Source,
        stream_number: int | None,
        moov: bytes | None,
        patches: Holes,
        *,
        demuxer_applies_edits: bool = False,
    ) -> None:
        self.source = source
        self.stream_number = stream_number
        self.moov = moov
        self.patches = patches
        self.is_fragmented = bool(moov and mp4.find(moov, b"mvex"))
        self.fragment_holes: Holes = []  # that this pass has found
        self.is_cut_short = False
        self.last_frame_seconds = 0.0  # how long the demuxer says that the last frame lasts
        self.unapplied_edits: list[mp4.Edit] = []
        # It is dropped once the file proves to be one that must be played: see Note [Slice headers].
        self.slice_filter = None
        if moov and not self.is_fragmented and not demuxer_applies_edits:
            self.slice_filter = SliceDataFilter.for_movie(source, moov)
        self._open()
        self.track = mp4.Track(source.read, source.size if moov else 0, self.stream.id)
        edit_list = [] if demuxer_applies_edits else self.track.edits()
        if edits.are_several(edit_list):
            self.unapplied_edits = edit_list
            self._open_again()

    def _open(self) -> None:
        """Open the demuxer at the start of the file, and pick the stream."""
        options = {}
        if (
            self.is_fragmented
        ):  # or FFmpeg reads every fragment before the first packet, and so the file twice
            options["fflags"] = "+ignidx+genpts"
        if self.unapplied_edits:
            options["ignore_editlist"] = "1"
        file = SourceFile(self.source, self.patches)
        if self.slice_filter:
            self.slice_filter.apply_to(file)
            options |= slice_headers.DECODER_OPTIONS
        self.demuxer = open_demuxer(file, **options)
        try:
            self.stream = pick_stream(self.demuxer, self.stream_number)
        except BaseException:
            self.close()
            raise
        self.container: str = self.demuxer.container.format.name
        self.codec: str = self.stream.codec_context.codec.canonical_name
        self.keys_need_proof = needs_proof(self.codec, self.stream.codec_context.name)
        if self.moov:  # so that the demuxer does not read the packets of other tracks
            for other in self.demuxer.container.streams:
                other.discard = Discard.default if other.index == self.stream.index else Discard.all

    def _open_again(self) -> None:
        """Go back to the start of the file, with a new demuxer that sees the slice data."""
        self.close()
        self.slice_filter = None
        self._open()

    def close(self) -> None:
        self.demuxer.close()

    def build_index(self) -> Index:
        """Decode the first pictures, then index the file by its header or else by its packets."""
        if self.slice_filter:
            index = self._index_from_slice_headers(self.slice_filter)
            if index is not None:
                return index
            self._open_again()
        # This comes first, since FFmpeg adds to an AVI's entries as it demuxes.
        avi_entries = headers.entries_of(self.stream) if self.container == "avi" else None
        self.first_pictures = Playback(self.stream, {})
        builder = self._new_builder(self.container)
        self._play_first_pictures(builder)
        self._describe_stream()
        index = self._index_from_header(builder.table())
        if index is None:
            index = self._index_from_packets(self._read_all_packets(builder, avi_entries))
        return index

    def _index_from_slice_headers(self, slice_filter: SliceDataFilter) -> Index | None:
        """The index of a plain H.264 MP4, or None if it must be played: see Note [Slice headers]."""
        if self.stream.codec_context.name != "h264":
            return None
        playback = Playback(self.stream, slice_headers.DECODER_OPTIONS)
        self.first_pictures = playback
        builder = self._new_builder(self.container)
        for packet in map(slice_filter.restored, self._demux(batch=USUAL_FIRST_PACKETS)):
            builder.add(packet)
            playback.feed(slice_filter.filtered(packet))
            if playback.has_enough_pictures or playback.failed:
                break
        else:  # the file has ended
            playback.feed(None)
        if playback.failed or playback.shown[:1] != [0] or builder.keys.clean[:1] != [True]:
            return None
        self._describe_stream()
        return self._index_from_header(builder.table())

    def _describe_stream(self) -> None:
        """Check the size of the first picture, and set the clock and the header's fields that it gives."""
        picture = self.first_pictures.first_picture
        assert picture is not None
        check_frame_size(self.source.place, picture.height, picture.width)
        reorders = bool(
            self.stream.codec_context.has_b_frames or self.first_pictures.settings["reorder_depth"]
        )
        self.clock = describe.clock_of(self.stream, self.source.read, reorders)
        claimed_frames = 0 if self.is_fragmented else self.stream.frames
        self.make_header = partial(
            describe.header_of(self.stream, self.first_pictures), frames_from_header=claimed_frames
        )

    def _new_builder(self, container: str) -> TableBuilder:
        extradata = self.first_pictures.extradata
        colours = ColourChangeDetector(self.stream.codec_context.name, extradata)
        return TableBuilder(self.source, container, syntax_for(self.codec, extradata), colours)

    def _play_first_pictures(self, builder: TableBuilder) -> None:
        """Decode packets, and add them to the table, until there are enough pictures.

        Raises if there is none.
        """
        playback = self.first_pictures
        for packet in self._demux(batch=1):
            builder.add(packet)
            playback.feed(packet)
            if playback.has_enough_pictures:
                break
        else:  # the file has ended
            playback.feed(None)
        if self.is_fragmented and not len(builder):
            raise part_of_a_stream(self.source, "the init file")
        if playback.first_picture is None:
            raise VideoError(
                f"{self.source.place}: none of its {len(builder)} {self.codec} packets gives a picture. "
                "The file is encrypted, damaged throughout or no video; check whether a player shows it."
            )

    def _index_from_header(self, first_packets: PacketTable) -> Index | None:
        """The index of a plain MP4 from its header, or None if the file's packets must be read."""
        syntax = syntax_for(self.codec, self.first_pictures.extradata)
        if not self.moov or self.is_fragmented:
            return None
        # An edit must start at a safe keyframe, so all their headers are read.
        if self.unapplied_edits and syntax.tells_keyframes:
            return None
        table = headers.mp4_table(self.source, self.track, self.stream, first_packets, syntax)
        # Parameter sets that change may bring B-frames or fields with them.
        if table is None or len(set(table.keys.preambles)) > 1:
            return None
        if self.keys_need_proof and len(table.keys.packets) > 1:
            return None
        display_order = order.predict(table, None, self.first_pictures, self.clock._replace(kind="pts"))
        if display_order is None:
            return None
        picture = self.first_pictures.first_picture
        assert picture is not None
        return self._assemble(table, display_order, may_skip=not picture.interlaced_frame)

    def _read_all_packets(self, builder: TableBuilder, avi_entries: HeaderEntries | None) -> TableBuilder:
        """Add the remaining packets to the builder, and return it.

        For an AVI in which the demuxer lost packets, a new builder is filled from the file's own index
        instead.
        """
        builder.read_ahead_bytes = READ_AHEAD_BYTES
        self.demuxer.file.read_ahead = READ_AHEAD_BYTES
        for packet in self._with_progress("Indexing", self._demux(batch=256)):
            builder.add(packet)
        if avi_entries is None:
            return builder
        listed_packets = headers.avi_packets(self.source, avi_entries, builder.table())
        if listed_packets is None:
            return builder
        builder = self._new_builder("avi by its index")  # under this name, its framing is not checked
        for packet in self._with_progress("Indexing", listed_packets):
            builder.add(packet)
        return builder

    def _index_from_packets(self, builder: TableBuilder) -> Index:
        """The index from all the file's packets. The file is also played if they leave anything in doubt."""
        losses.note_garbled_start(builder, self.first_pictures)
        table = builder.table()
        syntax = builder.syntax
        ordering = syntax.ordering()
        self._note_losses(table, ordering)
        self._use_ignored_timestamps(table)
        predicted_order = order.predict(table, ordering, self.first_pictures, self.clock)

        are_key_headers_unreadable = syntax.tells_keyframes and set(table.keys.clean) == {None}
        has_later_keys = table.keys.packets not in ([], [0])
        must_prove_keys = has_later_keys and (self.keys_need_proof or are_key_headers_unreadable)
        may_lose_pictures = syntax.loses_pictures and (self.clock.reorders or self.codec != "hevc")
        if predicted_order is None or may_lose_pictures or must_prove_keys:
            playback = self._play_all(len(table.sizes), with_checksums=must_prove_keys)
            if builder.colours.found_change:
                table.side_data += playback.colour_changes()
            return self._index_from_playback(table, playback, must_prove_keys)
        if builder.colours.found_change:
            table.side_data += self._play_all(len(table.sizes), with_checksums=False).colour_changes()

        if isinstance(syntax, NalSyntax):  # its packets without a picture are no damage
            without_pictures = np.setdiff1d(np.arange(len(table.sizes)), predicted_order.packets)
            predicted_order = predicted_order._replace(undecodable=without_pictures)
        may_skip = ordering is None or ordering.regular
        index = self._assemble(table, predicted_order, may_skip)
        if self.is_cut_short and self._last_packet_fails(index):
            return self._assemble(table, predicted_order.without(len(table.sizes) - 1), may_skip)
        return index

    def _index_from_playback(self, table: PacketTable, playback: Playback, must_prove_keys: bool) -> Index:
        """The index with the order that playing the file has shown, and if asked with each keyframe tried."""
        if must_prove_keys:
            table.keys.clean = [False] * len(table.keys.clean)
        display_order = order.observed(playback, len(table.sizes))
        losses.mark_lost_start(table, self.first_pictures, display_order)
        index = self._assemble(table, display_order, may_skip=False)
        return with_proven_keys(self.source, index, playback) if must_prove_keys else index

    def _note_losses(self, table: PacketTable, ordering: Ordering | None) -> None:
        """Find out whether the file is cut short or has holes, and flag the packets that are affected."""
        mp4_entries = headers.entries_of(self.stream) if self.moov and not self.is_fragmented else None
        self.is_cut_short = losses.is_cut_short(self.source, self.container, table, mp4_entries)
        self.is_cut_short |= losses.ends_in_a_hole(self.source, self.container, table)
        if self.is_fragmented:
            self.fragment_holes, is_last_fragment_cut = losses.fragment_holes(self.source, table)
            self.is_cut_short |= is_last_fragment_cut
        if self.container == "mpegts":
            losses.mark_lost_transport(self.source, table)
        losses.mark_holes(table, self.patches, ordering)

    def _use_ignored_timestamps(self, table: PacketTable) -> None:
        """Put the file's timestamps into the table where FFmpeg ignores them, as in SER and CINE."""
        end_of_packets = int(table.positions[-1] + table.sizes[-1])
        recorded = stamps.stored_timestamps(
            self.container, self.source.read, len(table.sizes), end_of_packets
        )
        if recorded is None:
            return
        ticks, tick_seconds = recorded
        table.pts = ticks
        table.dts = ticks
        self.clock = StreamClock(tick_seconds, 0, "pts", reorders=self.clock.reorders)

    def _last_packet_fails(self, index: Index) -> bool:
        """True if the last packet of a file that is cut short gives no picture, which only decoding tells."""
        frame = int(index.packet_frames[-1])
        if frame < 0 or len(index) == 1:
            return False
        picture = next(Cursor(Stream(self.source, index)).pictures([frame], 1))
        return picture.status == MISSING

    def _play_all(self, packet_count: int, with_checksums: bool) -> Playback:
        """Open the file again and decode all of it.

        `packet_count` is how many packets the first reading gave.
        """
        self._open_again()
        self.demuxer.file.read_ahead = READ_AHEAD_BYTES
        playback = Playback(self.stream, {}, with_checksums=with_checksums)
        for packet in self._with_progress("Decoding to index", self._demux(batch=64)):
            playback.feed(packet)
        playback.feed(None)
        if not playback.shown or max(playback.shown) >= packet_count:
            raise VideoError(f"{self.source.place}: it does not read the same twice; its framing is damaged.")
        return playback

    def _demux(self, batch: int) -> Iterator[DemuxedPacket]:
        """The stream's packets from where the demuxer stands, which reads `batch` of them at a time."""
        return copy_packets(self.demuxer.packets([self.stream], batch))

    def _with_progress(self, label: str, packets: Iterable[DemuxedPacket]) -> Iterator[DemuxedPacket]:
        """Pass the packets on under a progress bar, and raise once there are more than the limit allows."""
        with scan_bar(f"{label} {printable(self.source.place.basename)}", self.source.size, "B") as bar:
            for count, packet in enumerate(packets):
                if count % 32 == 0:
                    check_frame_count(self.source.place, count)
                    bar.update(max(0, packet.position - bar.n))
                yield packet

    def _assemble(self, table: PacketTable, display_order: DisplayOrder, may_skip: bool) -> Index:
        """Check the number of frames, and build the index.

        With `may_skip`, reads may skip unneeded pictures.
        """
        check_frame_count(self.source.place, len(display_order.packets))
        if (table.flags[display_order.packets] & EDITED_OUT).all():
            raise _hides_every_frame(self.source)
        self.last_frame_seconds = float(table.last_ticks * self.clock.tick)
        make_header = partial(
            self.make_header, may_skip=may_skip, cut_short=self.is_cut_short, patches=self.patches
        )
        return assemble(table, display_order, self.clock, make_header)
