"""Each codec's syntax against what real encoders write, and against the same packets cut and garbled."""

from functools import cache

import av
import clips
import numpy as np
import pytest

from videoarray._bitstream.codecs import needs_proof, syntax_for

FRAMES, GOP = 14, 6
ENCODERS = {
    "h264": {"codec": "libx264"},
    "h264 in TS": {"codec": "libx264", "container": "mpegts"},
    "h264 with scaling lists": {"codec": "libx264", "params": "cqm=jvt", "pix_fmt": "yuv444p"},
    "h264 interlaced": {"codec": "libx264", "params": "interlaced=1"},
    "hevc": {"codec": "libx265"},
    "hevc in TS": {"codec": "libx265", "container": "mpegts"},
    "mpeg2": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mpeg4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "vp8": {"codec": "libvpx"},
    "vp9": {"codec": "libvpx-vp9"},
    "av1": {"codec": "libsvtav1", "size": (64, 64)},
    "ffv1": {"codec": "ffv1"},
    "flv1": {"codec": "flv", "container": "flv"},
    "h263": {"codec": "h263", "size": (96, 128), "container": "mov"},
    "h263p": {"codec": "h263p", "container": "nut"},
    "msmpeg4v3": {"codec": "msmpeg4", "container": "avi"},
    "wmv2": {"codec": "wmv2", "container": "avi"},
}
REORDERING = [name for name in ENCODERS if name.startswith(("h264", "hevc", "mpeg"))]


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """Gives the codec, the extradata, and each packet's bytes, keyframe flag and pts."""

    @cache
    def encode(name):
        path = tmp_path_factory.mktemp("encoded") / "clip"
        clips.write(path, FRAMES, gop=GOP, **{"container": "matroska", **ENCODERS[name]})
        with av.open(str(path)) as container:
            context = container.streams.video[0].codec_context
            packets = [(bytes(p), p.is_keyframe, p.pts) for p in container.demux() if p.size]
            return context.codec.canonical_name, context.extradata or b"", *zip(*packets, strict=True)

    return encode


def scanned(codec, extradata, packets, keys):
    syntax = syntax_for(codec, extradata)
    for packet, is_key in zip(packets, keys, strict=True):
        syntax.note_headers(packet)
        syntax.note_picture(packet, is_key)
    return syntax


@pytest.mark.parametrize("name", ENCODERS)
def test_headers_tell_the_encoders_keyframes(encoded, name):
    codec, extradata, packets, keys, _ = encoded(name)
    syntax = scanned(codec, extradata, packets, keys)
    assert 1 < sum(keys) < len(keys) and syntax.tells_keyframes
    assert tuple(bool(syntax.starts_cleanly(packet)) for packet in packets) == keys
    assert not any(syntax.is_malformed(packet) or syntax.has_hole(packet) for packet in packets)


@pytest.mark.parametrize("name", [*REORDERING, "vp8", "vp9"])
def test_headers_give_the_order_of_the_timestamps(encoded, name):
    codec, extradata, packets, keys, pts = encoded(name)
    ordering = scanned(codec, extradata, packets, keys).ordering()
    assert ordering.packets == np.argsort(pts).tolist()
    assert (ordering.packets != sorted(ordering.packets)) == (name in REORDERING)
    assert ordering.regular and not ordering.jumps


@pytest.mark.parametrize("name", ["h264", "h264 in TS", "hevc", "mpeg2", "mpeg4"])
def test_no_picture_needs_a_disposable_one(encoded, name):
    codec, extradata, packets, keys, _ = encoded(name)
    syntax = scanned(codec, extradata, packets, keys)

    def decoded(numbers):
        context = av.CodecContext.create(codec, "r")
        context.extradata, context.thread_count, pictures = extradata or None, 1, []
        for number in numbers:
            packet = av.Packet(len(packets[number]))
            packet.update(packets[number])
            packet.pts = number
            pictures += context.decode(packet)
        return {picture.pts: picture.to_ndarray().tobytes() for picture in pictures + context.decode(None)}

    kept = [number for number, packet in enumerate(packets) if not syntax.is_disposable(packet)]
    whole = decoded(range(FRAMES))
    assert len(kept) < FRAMES
    assert decoded(kept) == {number: whole[number] for number in kept}


@pytest.mark.parametrize("name", ["h264", "hevc", "vp8", "vp9"])
def test_a_garbled_packet_keeps_its_place(encoded, name):
    codec, extradata, packets, keys, pts = encoded(name)
    garbled = [*packets[:3], bytes(len(packets[3])), *packets[4:]]
    syntax = scanned(codec, extradata, garbled, keys)
    assert syntax.is_malformed(garbled[3]) and syntax.starts_cleanly(garbled[3]) is None
    assert syntax.ordering().packets == np.argsort(pts).tolist()


def test_h264_notices_a_lost_reference_picture(encoded):
    codec, extradata, packets, keys, _ = encoded("h264")
    ordering = scanned(codec, extradata, packets[:1] + packets[3:], keys[:1] + keys[3:]).ordering()
    assert ordering.jumps == [1]


@pytest.mark.parametrize("name", ["h264", "hevc"])
def test_parameter_sets_in_packets_become_the_preamble(encoded, name):
    codec, extradata, packets, keys, _ = encoded(f"{name} in TS")
    syntax = scanned(codec, b"", packets, keys)
    kinds = {syntax.unit_type(unit) for unit in syntax.units(syntax.preamble())}
    assert syntax.has_parameters_in_band and kinds >= set(syntax.parameter_types)
    syntax.note_extradata(extradata)
    assert not syntax.has_parameters_in_band
    assert not scanned(*encoded(name)[:4]).has_parameters_in_band


@pytest.mark.parametrize("name", ENCODERS)
def test_cut_and_garbled_input_gives_sane_answers(encoded, name):
    codec, extradata, packets, _, _ = encoded(name)
    random = np.random.default_rng(0)

    def spoilt(data):
        data = np.frombuffer(data, np.uint8)[
            : random.integers(1, 64) if random.random() < 0.5 else None
        ].copy()
        head = data[:48]
        head[random.random(len(head)) < 0.1] = random.choice([0, 1, 255, random.integers(256)])
        return data.tobytes()

    for trial in range(30):
        bad = [spoilt(packet) for packet in packets]
        syntax = scanned(codec, spoilt(extradata) if trial % 2 else extradata, bad, [False] * len(bad))
        for packet in bad:
            assert syntax.starts_cleanly(packet) in (True, False, None)
            assert {syntax.is_disposable(packet), syntax.is_malformed(packet)} <= {True, False}
            assert isinstance(syntax.colour_headers(packet), bytes)
        if ordering := syntax.ordering():
            assert len(set(ordering.packets)) == len(ordering.packets)
            assert {*ordering.packets, *ordering.jumps} <= set(range(len(bad)))


def test_only_delta_codecs_with_unread_headers_need_proof():
    codecs = ("h264", "mjpeg", "png", "ffv1", "cinepak", "fraps")
    assert [codec for codec in codecs if needs_proof(codec, codec)] == ["cinepak", "fraps"]
