"""The parsers of containers, on real files and on hand-built bytes."""

from fractions import Fraction
from itertools import pairwise
from struct import pack

import av
import clips
import mp4_boxes
import numpy as np
import pytest
from mp4_boxes import box

from videoarray._bitstream import framing, matroska, mp4, stamps

SUFFIXES = {"matroska,webm": "mkv", "avi": "avi", "flv": "flv", "mpegts": "ts"}


def reader(data):
    def read(start, stop):
        assert start >= 0
        return data[start:stop]

    return read


def track_of(data, track_id=1):
    return mp4.Track(reader(data), len(data), track_id)


def element(kind, *children):
    body = b"".join(children)
    return kind.to_bytes(4).lstrip(b"\0") + (0x4000 | len(body)).to_bytes(2) + body


def test_boxes_have_three_kinds_of_size():
    data = box(b"free", b"ab") + pack(">I4sQ", 1, b"mdat", 17) + b"c" + pack(">I4s", 0, b"skip") + b"de"
    found = [(own.kind, data[own.body : own.stop]) for own in mp4.boxes(reader(data), 0, len(data))]
    assert found == [(b"free", b"ab"), (b"mdat", b"c"), (b"skip", b"de")]
    assert mp4.find(pack(">I4s", 4, b"free") + data, b"free") == []
    assert mp4.find(box(b"moov", box(b"trak", b"1") + box(b"trak", b"2")), b"moov", b"trak") == [b"1", b"2"]


def test_a_track_agrees_with_the_demuxer(clip):
    data = clip.read_bytes()
    with av.open(str(clip)) as container:
        positions, offsets = np.array([(p.pos, p.pts - p.dts) for p in container.demux() if p.size]).T
    track = track_of(data)
    assert track.codec_tag() == b"avc1" and track.crop(48, 64) == [0, 0, 0, 0]
    assert offsets.any() and track.composition_offsets(positions, 120).tolist() == offsets.tolist()
    assert track.composition_offsets(positions, 119) is None
    assert track.composition_offsets(positions + 1, 120) is None
    assert data.endswith(mp4.read_moov(reader(data), len(data)))
    assert mp4.read_moov(reader(data[:2000]), 2000) is None
    assert (track_of(data, 2).codec_tag(), track_of(data, 2).edits()) == (b"", [])


def test_edits_and_apertures_are_read(clip, tmp_path):
    path = mp4_boxes.with_edits(clip, tmp_path / "a.mp4", [(None, 15), (30, 60, 2)])
    pause, shown = track_of(path.read_bytes()).edits()
    assert pause == (0.5, None, 1, 0.001)
    assert shown == pytest.approx((2, 1 + 2 / 30, 2, 0.001))  # B-frames delay the track by two frames
    path = mp4_boxes.with_aperture(clip, tmp_path / "b.mp4", 40, 30, right=2, down=-1)
    assert track_of(path.read_bytes()).crop(48, 64) == [8, 10, 14, 10]


def test_a_spoilt_mp4_header_gives_sane_answers(clip):
    whole, random = clip.read_bytes(), np.random.default_rng(0)
    header = np.frombuffer(whole[whole.rindex(b"moov") - 4 :], np.uint8)
    for trial in range(200):
        data = header[: random.integers(1, len(header)) if trial % 2 else None].copy()
        data[random.integers(len(data), size=8)] = random.choice([0, 1, 255], 8)
        track = track_of(data.tobytes())
        offsets = track.composition_offsets(np.array([48]), 1000)
        assert offsets is None or offsets.shape == (1,)
        assert len(track.edits()) <= 1 and len(track.crop(48, 64)) == 4


def test_holes_between_fragments_are_found():
    fragment = box(b"moof", box(b"mfhd", bytes(8)) + box(b"traf", box(b"trun"))) + box(b"mdat", b"picture")
    size = len(fragment)

    def holes(data):
        return mp4.fragment_holes(reader(data), len(data))

    assert holes(fragment + box(b"what") + fragment) == ([], False)
    assert holes(fragment + b"\xff" * 50 + fragment) == ([[size, 50]], False)
    assert holes(fragment + fragment[:-1]) == holes(fragment + b"\xff" * 50) == ([], True)


def test_matroska_elements_have_sizes_of_any_length():
    assert framing.ebml_element(b"\xa3\x85") == (0xA3, 2, 5)
    assert framing.ebml_element(b"\x75\xa1\x41\x00") == (0x75A1, 4, 256)
    assert framing.ebml_element(b"\x1f\x43\xb6\x75\xff") == (matroska.CLUSTER, 5, None)


def test_a_matroska_crop_belongs_to_its_track():
    video = element(matroska.VIDEO, element(0x54BB, b"\2"), element(0x54DD, b"\1\0"))
    tracks = element(matroska.TRACKS, element(matroska.TRACK), element(matroska.TRACK, video))
    data = element(matroska.SEGMENT, tracks)
    crops = [matroska.crop(reader(data), len(data), track) for track in range(3)]
    assert crops == [[0, 0, 0, 0], [2, 0, 0, 256], [0, 0, 0, 0]]
    assert {matroska.crop(reader(data[:size]), size, 1)[0] for size in range(len(data))} == {0, 2}


def test_alpha_is_the_first_addition_beside_its_own_block():
    def alpha(before, *number):
        data = before + element(0x75A1, element(0xA6, *number, element(0xA5, b"alpha")))
        return matroska.alpha_after(reader(data), 0, len(data))

    assert alpha(b"") == alpha(element(0xFB, b"\1"), element(0xEE, b"\1")) == b"alpha"
    assert alpha(b"", element(0xEE, b"\4")) == alpha(element(0xA3, b"next block")) == b""


@pytest.mark.parametrize("container", ["matroska,webm", "avi", "flv"])
def test_framing_breaks_at_zeros_between_packets(container, tmp_path):
    path = clips.write(
        tmp_path / f"clip.{SUFFIXES[container]}", 8, "flv" if container == "flv" else "mpeg4", gop=3
    )
    data = path.read_bytes()
    for (start, stop), (following, _) in pairwise(clips.packet_spans(path)):
        assert framing.first_break(container, data[stop:following], stop - start) is None
        assert framing.first_break(container, bytes(40), stop - start) in (0, 1)
    if container != "avi":
        holed = data[:stop] + bytes(len(data) - stop)
        assert framing.break_after(container, reader(data), stop, len(data)) is None
        assert framing.break_after(container, reader(holed), stop, len(data)) == 0


@pytest.mark.parametrize("container", SUFFIXES)
def test_a_file_that_is_cut_short_is_noticed(container, tmp_path):
    data = clips.write(tmp_path / f"clip.{SUFFIXES[container]}", 6).read_bytes()
    sizes = (len(data), len(data) - 1, len(data) - 101)
    assert [framing.is_cut_short(container, reader(data[:n]), n) for n in sizes] == [False, True, True]
    assert {framing.is_cut_short(container, reader(data[:n]), n) for n in range(64)} <= {False, True}


@pytest.mark.parametrize("prefix", [b"", b"time"])
def test_transport_packets_must_be_in_step_and_count_on(prefix):
    def packets(*counters, stream=1):
        return b"".join(prefix + bytes([0x47, 0, stream, 0x10 | c]) + b"\xff" * 184 for c in counters)

    assert framing.transport_is_intact(packets(1, 2, 3))
    assert not framing.transport_is_intact(packets(1) + bytes(188) + packets(3))
    assert not framing.transport_loses_data(packets(14, 15, 15) + packets(7, stream=2) + packets(0))
    assert framing.transport_loses_data(packets(1, 2, 4))
    assert framing.transport_loses_data(packets(1, 2).replace(b"\x47\0\1\x12", b"\x47\x40\1\x12"))


@pytest.mark.parametrize(
    ("container", "head", "expected"),
    [
        ("matroska,webm", b"", False),
        ("h264", b"", True),
        ("yuv4mpegpipe", b"YUV4MPEG2 W2 H2 F30:1\n", False),
        ("yuv4mpegpipe", b"YUV4MPEG2 W2 H2 F0:0\nFRAME F30:1", True),
        ("avi", bytes(40) + b"vids" + bytes(16) + pack("<II", 1, 30), False),
        ("avi", bytes(40) + b"vids" + bytes(24), True),
        ("avi", b"\1" * 40 + b"vids" + bytes(24), False),
        ("gif", b"GIF89a\x21\xf9\x04\0\4\0", False),
        ("gif", b"GIF89a\x21\xf9\x04\0", True),
        ("apng", b"fcTL" + bytes(21) + b"\1", False),
        ("apng", b"fcTL" + bytes(22), True),
    ],
)
def test_whether_times_are_made_up(container, head, expected):
    assert stamps.are_made_up(container, reader(head)) is expected


def test_a_ser_file_has_stamps_after_its_frames():
    def own(*ticks):
        return stamps.stored_timestamps("ser", reader(b"frames" + np.array(ticks, "<u8").tobytes()), 3, 6)

    ticks, tick = own(50, 60, 80)
    assert (ticks.tolist(), tick) == ([0, 10, 30], Fraction(1, 10**7))
    assert own(50, 60) is own(0, 0, 0) is own(50, 50, 50) is None


def test_a_cine_file_has_stamps_in_a_tagged_block():
    blocks = pack("<IHH", 8, 1000, 0) + pack("<IHH2Q", 24, 1002, 0, 4 + 1, 44 + 2)
    data = bytes(28) + pack("<II", 36, 180 + len(blocks)) + bytes(142) + pack("<H", 144) + blocks
    ticks, tick = stamps.stored_timestamps("cine", reader(data), 2, 0)
    assert (ticks.tolist(), tick) == ([0, 10], Fraction(1, 2**30))
    assert all(
        stamps.stored_timestamps("cine", reader(data[:size]), 2, 0) is None for size in range(len(data))
    )
