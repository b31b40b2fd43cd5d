"""The parsers of codec headers, on bytes that are written out bit by bit."""

import pytest

from videoarray._bitstream import nal
from videoarray._bitstream.bits import Bits
from videoarray._bitstream.codecs import syntax_for

START = b"\0\0\1"


def bits(text):
    text = text.replace(" ", "")
    text += "0" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8)


def scanned(codec, packets):
    syntax = syntax_for(codec, b"")
    for packet in packets:
        syntax.note_headers(packet)
        syntax.note_picture(packet, False)
    return syntax


def test_fields_are_read_from_the_highest_bit():
    reader = Bits(bits("101 1 010 00111 010 011 00100"))
    assert (reader.fixed(3), reader.fixed(0)) == (5, 0)
    assert [reader.golomb() for _ in range(3)] == [0, 1, 6]
    assert [reader.signed() for _ in range(3)] == [1, -1, 2]
    assert Bits.unescaped(b"\0\0\3\1").fixed(24) == 1


@pytest.mark.parametrize(
    ("data", "problem"),
    [(b"", "cut short"), (bytes(4), "cut short"), (b"\1", "cut short"), (b"\x38", "range")],
)
def test_a_bad_field_is_a_value_error(data, problem):
    with pytest.raises(ValueError, match=problem):
        Bits(data).golomb(5)


def test_order_counts_unwrap_to_the_nearest():
    assert [nal.unwrap(low, 16, 14) for low in (0, 6, 7, 12)] == [16, 22, 7, 12]
    assert nal.unwrap(14, 16, 0) == -2


@pytest.mark.parametrize(("count", "sound"), [(2, True), (None, False), (6, False)])
def test_an_unreadable_or_repeated_count_fills_the_vacancy(count, sound):
    pictures = [(0, 1, 0), (1, 1, 6), (2, 1, count), (3, 1, 4), (4, 2, 0), (5, 2, 2)]
    assert nal.sort_by_count(pictures) == ([0, 2, 3, 1, 4, 5], sound)


def test_units_are_parted_by_start_codes_or_lengths():
    by_codes, by_lengths = syntax_for("h264", b""), syntax_for("h264", b"\1\x64\0\x0a\xfd\xe0\0")
    units = [b"\x09\xf0", b"\x65abcdef"]
    assert list(by_codes.units(b"".join(START + unit for unit in units), 3)) == [units[0], b"\x65ab"]
    packet = b"".join(len(unit).to_bytes(2) + unit for unit in units)
    assert list(by_lengths.units(packet)) == units and not by_lengths.is_malformed(packet)
    assert list(by_lengths.units(packet[:-1])) == [units[0], b"\x65abcde"]
    assert by_lengths.is_malformed(packet[:-1]) and by_codes.is_malformed(packet)
    assert list(by_lengths.units(b"\0\x09\x67cut")) == []
    assert nal.length_prefixed(packet, 0, 2) == (units, len(packet))


def test_zeros_are_a_hole_only_inside_a_slice():
    syntax, picture = syntax_for("h264", b""), START + b"\x65abc" + bytes(40)
    assert syntax.has_hole(picture + b"def") and not syntax.has_hole(picture)


def recovery_point(frames):
    return START + b"\x06\x06\x01" + bits(frames) + b"\x80"


H264_INTRA, H264_PREDICTED = START + b"\x41" + bits("1 011"), START + b"\x41" + bits("1 1")
VC1_SEQUENCE = START + b"\x0f" + b"\xc0\x11\x11\x11\x11"


@pytest.mark.parametrize(
    ("codec", "extradata", "packet", "expected"),
    [
        ("h264", b"", START + b"\x65\x88", True),
        ("h264", b"", H264_INTRA, False),
        ("h264", b"", recovery_point("1") + H264_INTRA, True),
        ("h264", b"", recovery_point("010") + H264_INTRA, False),
        ("h264", b"", recovery_point("1") + H264_PREDICTED, False),
        ("h264", b"", START + b"\x41", None),
        ("hevc", b"", START + b"\x2a\x01\x80", True),
        ("hevc", b"", START + b"\x02\x01\x80", False),
        ("mpeg2video", b"", START + b"\0\0", None),
        ("vp8", b"", b"\xf0\xff\xff", None),
        ("vp9", b"", bits("10 00 0 0 1"), True),
        ("vp9", b"", bits("10 11 0 0 0 1"), True),
        ("vp9", b"", bits("10 00 1 0 0"), False),
        ("av1", b"", b"\x12\0\x32\1" + bits("0 00 1"), True),
        ("av1", b"", b"\x36\0\1" + bits("0 01 1"), False),
        ("av1", b"", b"\x30" + bits("0 00 0"), False),
        ("av1", b"", b"\x0a\1\x18\x32\1\xff", True),
        ("av1", b"", b"\x12\0\x32\xff", None),
        ("theora", b"", b"\x3f", True),
        ("vp6a", b"", b"\0\0\0\x80", False),
        ("vp6a", b"", b"\0\0\0", None),
        ("h263", b"", b"\xff" * 12, None),
        ("wmv3", bytes(4), bits("00 0 0"), True),
        ("wmv3", b"\0\0\0\x10", bits("00 0 0"), False),
        ("wmv3", b"", b"\0", None),
        ("vc1", VC1_SEQUENCE + b"\x01", bits("110"), True),
        ("vc1", VC1_SEQUENCE + b"\x01", bits("0"), False),
        ("vc1", VC1_SEQUENCE + b"\x41", bits("11 001"), True),
        ("vc1", b"", bits("110"), None),
        ("vvc", b"", START + b"\0\x79x" + START + b"\0\x41", True),
        ("vvc", b"\xfe", b"\0\0\0\2\0\x79\0\0\0\2\0\x01", False),
        ("vvc", b"\xfe", b"\0\0\0\2\0\x79", None),
        ("cinepak", b"", b"anything", None),
    ],
)
def test_whether_a_packet_starts_cleanly(codec, extradata, packet, expected):
    assert syntax_for(codec, extradata).starts_cleanly(packet) is expected


def test_hevc_knows_where_waiting_pictures_are_dropped():
    syntax, end, cra = syntax_for("hevc", b""), START + b"\x48\x01", START + b"\x2a\x01\x80"
    assert syntax.ends_sequence(cra + end + b"\0") and not syntax.ends_sequence(end + cra)
    assert syntax.discards_pictures(cra, True) and syntax.discards_pictures(end + cra, False)
    assert not syntax.discards_pictures(cra, False)
    idr = START + b"\x26\x01"
    assert syntax.discards_pictures(idr + b"\xc0", False) and not syntax.discards_pictures(
        idr + b"\x80", True
    )


def mpeg2(kind):
    return START + b"\0\0" + bytes(["?IPB".index(kind) << 3])


def test_an_unreadable_mpeg_picture_follows_the_pattern():
    ordering = scanned("mpeg2video", map(mpeg2, "IPBBPB?P")).ordering()
    assert (ordering.packets, ordering.regular) == ([0, 2, 3, 1, 5, 6, 4, 7], False)


@pytest.mark.parametrize("size", [b"abc", b"xyz"])
def test_a_change_of_size_loses_an_mpeg_picture(size):
    headers = [START + b"\xb3" + own for own in (b"abc", size)]
    syntax = scanned("mpeg2video", [header + mpeg2("I") for header in headers])
    assert (syntax.loses_pictures, syntax.preamble()) == (size != b"abc", headers[1])


def test_packed_mpeg4_pictures_are_irregular():
    i, p, b = (START + b"\xb6" + bytes([kind << 6]) + b"picture" for kind in range(3))
    syntax = scanned("mpeg4", [i, p + b, p[:6]])
    assert (syntax.ordering().packets, syntax.ordering().regular) == ([0, 2, 1], False)
    assert not syntax.loses_pictures and scanned("mpeg4", [i, p[:6]]).loses_pictures


def test_hidden_vpx_frames_have_no_place():
    assert scanned("vp8", [b"\x30\0\0x", b"\x21\0\0x", b"\x31\0\0x"]).ordering().packets == [0, 2]
    hidden, superframe_end = bits("10 00 0 1 0"), b"\xc1"
    assert scanned("vp9", [hidden, hidden + superframe_end, bits("10 00 1")]).ordering().packets == [1, 2]


def test_colour_headers_are_the_bytes_that_may_hold_tags():
    assert syntax_for("av1", b"").colour_headers(b"\x12\0\x0a\2ab\x32\1\x10") == b"ab"
    jpeg = syntax_for("mjpeg", b"")
    assert jpeg.colour_headers(b"\xff\xd8CS=ITU601") and not jpeg.colour_headers(b"\xff\xd8")
