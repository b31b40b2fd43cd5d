"""Damage never ends a job, shifts a frame or passes in silence."""

import pickle
import shutil
import warnings

import av
import clips
import crafted
import dask
import hooks
import numpy as np
import pytest
from store_files import saved_index_of

import videoarray as va
from videoarray._decoding.decoder import Decoder, make_packet
from videoarray._model.index import FOLLOWS_HOLE
from videoarray._reading.batches import RunReader
from videoarray._reading.policy import MOST_MESSAGES

quietly = pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
B_FRAMES = {"options": {"bf": "2"}}
FRAGMENTS = {"container_options": {"movflags": "frag_keyframe+empty_moov"}}
CODECS = {
    "h264.mp4": {},
    "h264.mkv": {},
    "h264.avi": {},
    "h264_no_b_frames.mp4": {"params": "bframes=0"},
    "h264_open_gop.mp4": {"gop": 14, "params": "open-gop=1"},
    "hevc.mp4": {"codec": "libx265", "params": "open-gop=0"},
    "hevc.mkv": {"codec": "libx265", "params": "open-gop=0"},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg4_b_frames.avi": {"codec": "mpeg4", **B_FRAMES},
    "mpeg2.mkv": {"codec": "mpeg2video", **B_FRAMES},
    "vp8.webm": {"codec": "libvpx"},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"cpu-used": "8"}},
    "av1.mp4": {"codec": "libsvtav1", "size": (64, 64), "options": {"svtav1-params": "lp=1"}},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "ffv1.mkv": {"codec": "ffv1", "options": {"level": "3"}},
}
CONTAINERS = {
    "plain.mp4": {"container_options": {"movflags": "faststart"}},
    "fragmented.mp4": FRAGMENTS,
    "plain.mkv": {"container_options": {"cluster_time_limit": "300"}},
    "indexed.avi": {},
    "unindexed.avi": {},
    "mjpeg_indexed.avi": CODECS["mjpeg.avi"],
    "mjpeg_unindexed.avi": CODECS["mjpeg.avi"],
    "mpeg4_unindexed.avi": CODECS["mpeg4.avi"],
    "plain.ts": {},
    "plain.flv": {},
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Gives the path of an undamaged clip, and its frames."""
    folder, made = tmp_path_factory.mktemp("sound"), {}

    def get(name):
        if name not in made:
            path = clips.write(folder / name, 60 if name in CODECS else 120, **{**CODECS, **CONTAINERS}[name])
            made[name] = crafted.without_index(path) if "unindexed" in name else path, clips.play(path)
        return made[name]

    return get


def garbled(source, path, *packets):
    spans = clips.packet_spans(source)
    shutil.copy(source, path)
    for packet in packets:
        clips.overwrite(path, *spans[packet], seed=packet)
    return path


def key_packets(path):
    return [number for number, (_, is_key) in enumerate(crafted.payloads(path)) if is_key]


def refused(path, order, truth):
    """The frames for which errors="raise" raises, read one at a time. All others must be exact."""
    hooks.forget_decoders()
    video, found = va.VideoArray(path, errors="raise"), set()
    for number in order:
        try:
            assert np.array_equal(video[number], truth[number]), f"frame {number}"
        except va.DecodeError:
            found.add(number)
    return sorted(found)


@quietly
@pytest.mark.parametrize("where", ["first", "key", "key + 1", "last"])
@pytest.mark.parametrize("name", CODECS)
def test_a_garbled_packet_costs_one_gop_at_most_in_any_order(sound, name, where, tmp_path):
    source, truth = sound(name)
    key = key_packets(source)[2]
    packet = {"first": 0, "key": key, "key + 1": key + 1, "last": -1}[where] % 60
    path = garbled(source, tmp_path / name, packet)
    if (name, where) == ("h264.avi", "first"):  # FFmpeg finds no parameters there, and gives up
        with pytest.raises(va.VideoError):
            va.VideoArray(path)
        return
    video = va.VideoArray(path)
    assert len(video) == 60
    np.testing.assert_allclose(video.times, np.arange(60) / 30, atol=1e-3)
    report = video.check()
    damaged = report.damaged.tolist()
    assert damaged and not report.ok and set(report.missing) <= set(damaged)
    # Pictures that lead a keyframe depend on the GOPs on both sides.
    assert damaged[-1] - damaged[0] < np.diff([*key_packets(source), 60]).max() + 3
    assert np.array_equal(np.delete(video[:], damaged, 0), np.delete(truth, damaged, 0))
    for order in (range(60), range(59, -1, -1), np.random.default_rng(0).permutation(60).tolist()):
        assert refused(path, order, truth) == damaged


@pytest.fixture
def hurt(clip, tmp_path):
    """Frames 25 to 35 depend on a garbled packet."""
    return garbled(clip, tmp_path / "hurt.mp4", 25)


def test_the_warning_names_the_file_and_the_frames_at_the_users_line(hurt):
    with pytest.warns(va.DecodeWarning, match=r"hurt\.mp4: damage in frames 25-35;") as said:
        frames = va.VideoArray(hurt)[:]
    assert [warning.filename for warning in said] == [__file__]
    assert not frames[28].any()


def test_sound_frames_of_a_damaged_file_give_no_warning(hurt, truth):
    numbers = [*range(25), *range(36, 120)]
    assert np.array_equal(va.VideoArray(hurt)[numbers], truth[numbers])


def test_the_error_carries_source_and_frames_through_pickling(hurt):
    with pytest.raises(va.DecodeError, match="frames 30-35") as raised:
        va.imread(hurt, errors="raise")[30:40].compute()
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.source, error.frames, str(error)) == (str(hurt), tuple(range(30, 36)), str(raised.value))


def test_the_report_is_in_plain_words(hurt):
    report = va.VideoArray(hurt, errors="raise").check()
    assert report.missing.tolist() == [28]
    assert "Damage in frames 25-35" in str(report)
    assert "No picture at all for frame 28" in str(report)


@pytest.mark.parametrize(
    "read",
    [list, lambda video: [video[i] for i in range(len(video))], lambda video: video.to_dask(4).compute()],
    ids=["iterating", "one by one", "dask"],
)
def test_warnings_do_not_flood(hurt, read, tmp_path):
    sound = clips.write(tmp_path / "sound.mp4", 240, gop=4, params="bframes=0")
    riddled = garbled(sound, tmp_path / "riddled.mp4", *range(5, 240, 4))
    for path, most in ((hurt, 1), (riddled, MOST_MESSAGES + 1)):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("default")
            read(va.VideoArray(path))
        assert 1 <= len({str(w.message) for w in said if w.category is va.DecodeWarning}) <= most
        assert len(said) <= 2 * most + 2


@quietly
def test_threads_do_not_hide_damage(tmp_path):
    """A picture cut off part-way is concealed without an error, so its flag is the only sign."""
    source = clips.write(tmp_path / "sound.mp4", 24, size=(480, 640), params="bframes=0:cabac=0:qp=10")
    for packet in (13, 17, 23):
        start, stop = clips.packet_spans(source)[packet]
        path = shutil.copy(source, tmp_path / f"{packet}.mp4")
        clips.overwrite(path, (start + 9 * stop) // 10, stop)
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            assert [frame.is_corrupt for frame in container.decode(video=0)].index(True) == packet
        for threads in (2, 4, 8) * 3:
            hooks.forget_decoders()
            with dask.config.set({"videoarray.threads": threads}), pytest.raises(va.DecodeError):
                va.VideoArray(path, errors="raise")[packet]


def assert_threads_see_damage(path):
    with dask.config.set({"videoarray.threads": 1}):
        frame = va.VideoArray(path).check().damaged[0]
    for threads in (2, 4, 8) * 5:
        hooks.forget_decoders()
        with dask.config.set({"videoarray.threads": threads}), pytest.raises(va.DecodeError):
            va.VideoArray(path, errors="raise")[frame]


@quietly
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("frames", [13, 14, 16])
def test_threads_do_not_hide_damage_in_a_run_of_few_packets(tmp_path, name, frames):
    path = clips.write(tmp_path / name, frames, size=(480, 640), params="cabac=0:qp=10")
    start, stop = clips.packet_spans(path)[-1]
    assert_threads_see_damage(clips.overwrite(path, (start + 9 * stop) // 10, stop))


@quietly
@pytest.mark.parametrize("packet", [15, 16, 20])
def test_threads_do_not_hide_damage_where_b_frames_begin_part_way(tmp_path, packet):
    parts = [
        clips.write(
            tmp_path / "part.h264", 12, size=(480, 640), params=f"{params}:cabac=0:qp=10"
        ).read_bytes()
        for params in ("bframes=0", "bframes=3")
    ]
    (path := tmp_path / "joined.h264").write_bytes(b"".join(parts))
    start, stop = clips.packet_spans(path)[packet]
    path.write_bytes((data := path.read_bytes())[: (start + stop) // 2] + data[stop:])
    assert_threads_see_damage(path)


def test_av1_gives_each_picture_with_its_packet(sound):
    """So an error cannot come after the picture that it is about."""
    path, _ = sound("av1.mp4")
    header = saved_index_of(path).attrs["videoarray"]["header"]
    decoder = Decoder(
        header["decoder"], header["decoder_settings"], bytes.fromhex(header["extradata"]), 4, True
    )
    for number, (data, _) in enumerate(crafted.payloads(path)):
        assert [picture.pts for picture in decoder.decode(make_packet(data, number))] == [number]


def statuses_in_one_run(video, frames, threads=1):
    """By one decoder, which no public call would use for several GOPs when it has several threads."""
    with dask.config.set({"videoarray.threads": threads}):
        batch = RunReader(video._video.reader, frames, threads).skip(len(frames))
    return [batch.damage.get(frame, [0])[0] for frame in frames]


@quietly
@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4", "vp9.webm", "av1.mp4", "ffv1.mkv"])
def test_threads_change_no_frames_status(sound, name, tmp_path):
    source, _ = sound(name)
    spans, damaged = clips.packet_spans(source), 0
    for packet in range(13, 60, 4):
        start, stop = spans[packet]
        path = shutil.copy(source, tmp_path / f"{packet}-{name}")
        video = va.VideoArray(clips.overwrite(path, start + (stop - start) // 8, stop, packet))
        found = []
        for threads in (1, 2, 6):
            hooks.forget_decoders()
            found.append(statuses_in_one_run(video, range(60), threads))
        assert found[0] == found[1] == found[2]
        damaged += any(found[0])
    assert damaged


def statuses(path):
    """Each frame's status, once it is shown to be the same alone as in a pass."""
    video = va.VideoArray(path, index=False)
    alone = []
    for number in range(len(video)):
        hooks.forget_decoders()
        alone += statuses_in_one_run(video, range(number, number + 1))
    hooks.forget_decoders()
    assert alone == statuses_in_one_run(video, range(len(video)))
    return alone


@quietly
@pytest.mark.parametrize(("name", "written"), [("a.avi", CODECS["mpeg2.mkv"]), ("a.mkv", {})])
def test_a_jump_does_not_skip_the_sign_of_a_hole(tmp_path, name, written):
    """That sign may be on a picture that nothing refers to."""
    source = clips.write(tmp_path / name, 48, gop=36, **written)
    data, spans, damaged = source.read_bytes(), clips.packet_spans(source), 0
    for packet in range(3, 33):
        path = tmp_path / f"{packet}-{name}"
        path.write_bytes(data[: spans[packet][0]] + data[spans[packet + 1][0] :])
        damaged += any(statuses(path))
    assert damaged > 20


@quietly
@pytest.mark.parametrize("name", ["h264.mkv", "vp9.webm", "mpeg2.mkv", "h264_open_gop.mp4"])
def test_a_keyframe_just_after_a_hole_is_sound(tmp_path, name):
    source = clips.write(tmp_path / "a.mkv", container_options={"cluster_size_limit": "1"}, **CODECS[name])
    key, truth, spans = key_packets(source)[2], clips.play(source), clips.packet_spans(source)
    for lost in range(1, 9):  # so that the hole falls at each place in a round
        path = shutil.copy(source, tmp_path / f"{lost}.mkv")
        video = va.VideoArray(clips.overwrite(path, spans[key - lost - 1][1] + 8, spans[key - 1][1], seed=1))
        index, first = saved_index_of(path), video.keyframes[2]
        assert index["packet_flags"][index["key_packets"][2]] == FOLLOWS_HOLE
        assert not any(statuses(path)[first:])
        np.testing.assert_array_equal(video[first:], truth[first - len(video) :])


def packet_places(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def says_cut_short(data, path):
    path.write_bytes(data)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        va.VideoArray(path, index=False)
    return any("cut short" in str(warning.message) for warning in said)


@pytest.mark.parametrize("name", [name for name in CONTAINERS if "unindexed" not in name])
def test_a_cut_at_any_byte_between_two_packets_shows_if_the_file_can_show_it(sound, name, tmp_path):
    source, _ = sound(name)
    data, places = source.read_bytes(), packet_places(source)
    cuts = {places[packet][0] + offset for packet in (18, 24) for offset in range(-12, 13)}
    cuts |= {sum(places[23]) + offset for offset in range(-1, 2)}
    whole = set()  # lengths at which nothing tells the file from a shorter recording
    if name == "plain.ts":
        cuts |= {size * (len(data) // size - back) for size in (192, 204) for back in (1, 2)}
        whole = {cut for cut in cuts if cut % 188 == 0}
    elif name == "fragmented.mp4":
        whole = {sum(places[23])}
    assert {cut for cut in cuts if not says_cut_short(data[:cut], tmp_path / name)} == whole
    assert not says_cut_short(data, tmp_path / name)


def test_a_live_flv_that_states_no_size_is_not_called_cut_short(tmp_path):
    path = clips.write(tmp_path / "live.flv", 24, container_options={"flvflags": "no_duration_filesize"})
    assert b"filesize" not in path.read_bytes() and not says_cut_short(path.read_bytes(), path)


@pytest.mark.parametrize("share", [0.5, 0.71])
@pytest.mark.parametrize("name", [name for name in CONTAINERS if "unindexed" not in name])
def test_a_cut_file_gives_all_that_plays_and_says_so(sound, name, share, tmp_path):
    source, truth = sound(name)
    path = tmp_path / name
    start, size = packet_places(source)[int(share * 120)]
    path.write_bytes(source.read_bytes()[: (start + size // 2) | 1])  # odd, so inside a transport packet
    with pytest.warns(va.DecodeWarning, match="cut short"):
        video = va.VideoArray(path)
    played, report = clips.play(path), video.check()
    assert len(video) == len(played) > 20
    assert not report.ok and "cut short" in str(report) and len(report.damaged) <= 4
    good = np.delete(np.arange(len(video)), report.damaged)
    assert np.array_equal(video[good], played[good])
    if name != "indexed.avi":  # which has no timestamps to show that its last B-frames are lost
        assert np.array_equal(video[good], truth[np.round(video.times[good] * 30).astype(int)])


@quietly
@pytest.mark.parametrize("seed", [None, 1], ids=["zeros", "garbage"])
@pytest.mark.parametrize(("first", "last"), [(40, 42), (38, 65)], ids=["small", "large"])
@pytest.mark.parametrize("name", [name for name in CONTAINERS if "flv" not in name])
def test_a_hole_does_not_hide_what_follows(sound, name, first, last, seed, tmp_path):
    source, truth = sound(name)
    with av.open(str(source)) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
    # Garbage in a packet's tail can decode without complaint. Only a break in the framing then betrays it.
    inside = seed is None or not name.endswith(".mp4")
    starts = [packet.pos + inside * packet.size // 2 for packet in packets]
    path = clips.overwrite(shutil.copy(source, tmp_path / name), starts[first], starts[last], seed)
    video = va.VideoArray(path)
    report = video.check()
    assert not report.ok
    good = np.delete(np.arange(len(video)), report.damaged)
    frames = video[good]
    numbers = clips.numbers_of(frames)
    assert np.array_equal(frames, truth[numbers]) and numbers == sorted(set(numbers))
    assert {*range(36), *range((last // 12 + 1) * 12, 120)} <= set(numbers)
    if name in ("plain.mp4", "indexed.avi", "mjpeg_indexed.avi"):
        assert len(video) == 120
    if len(video) == 120:
        assert numbers == good.tolist()
    else:
        assert len(report.gaps) and "lost frames" in str(report)
    # Without an index, an AVI's lost frames are estimated from the size of the hole.
    error = np.abs(video.times[good] * 30 - numbers).max()
    assert error < (8 if "unindexed" in name else 0.05)
    by_number = dict(zip(good.tolist(), frames, strict=True))
    order = np.random.default_rng(0).permutation(len(video))[:40].tolist()
    assert refused(path, order, {n: by_number.get(n) for n in order}) == sorted(set(order) - set(by_number))


@pytest.mark.parametrize("name", ["h264.mp4", "h264.avi", "hevc.mp4", "hevc.ts"])
def test_zeros_inside_a_slice_are_damage_whatever_the_decoder_says(name, tmp_path):
    source = clips.write(tmp_path / name, 24, f"libx26{4 + ('hevc' in name)}", params="bframes=0:qp=5")
    data = source.read_bytes()
    for packet, (payload, _) in list(enumerate(crafted.payloads(source)))[13:]:
        pieces = (payload[at : at + 50] for at in range(len(payload) - 60, 0, -10))
        at = next(data.index(piece) for piece in pieces if piece in data)  # a TS splits its packets
        path = clips.overwrite(shutil.copy(source, tmp_path / f"{packet}{name}"), at, at + 40)
        assert va.VideoArray(path).check().damaged.tolist() == list(range(packet, 24))


@pytest.mark.parametrize("seed", [None, 1], ids=["zeros", "garbage"])
def test_a_hole_that_no_cluster_follows_is_reported(sound, seed, tmp_path):
    source, truth = sound("plain.mkv")
    spans = clips.packet_spans(source)
    path = clips.overwrite(shutil.copy(source, tmp_path / "end.mkv"), spans[-3][0] + 8, spans[-2][1], seed)
    with pytest.warns(va.DecodeWarning, match="cut short"):
        video = va.VideoArray(path)
    assert len(video) < 120 and not video.check().ok
    assert np.array_equal(video[:116], truth[:116])


@pytest.mark.parametrize("name", ["plain.mp4", "fragmented.mp4", "plain.mkv", "unindexed.avi", "plain.ts"])
@quietly
def test_a_hole_of_megabytes(name, tmp_path):
    noisy = {"size": (240, 320), "params": "qp=0:bframes=0", "options": {"preset": "ultrafast"}}
    path = clips.write(tmp_path / name, 60, **noisy, **CONTAINERS[name])
    size = (crafted.without_index(path) if "unindexed" in name else path).stat().st_size
    middles = [start + length // 2 for start, length in packet_places(path)]
    clips.overwrite(path, middles[7], middles[44])
    assert size > 2 * 2**20
    video = va.VideoArray(path)
    assert clips.numbers_of(video[-12:]) == list(range(48, 60))
    assert not video.check().ok and video.times[-1] == pytest.approx(59 / 30, abs=0.2)


@quietly
@pytest.mark.parametrize("name", ["hevc.mp4", "h264.mp4"])
def test_a_hole_of_zeros_takes_the_packet_in_which_it_begins(sound, name, tmp_path):
    source, truth = sound(name)
    spans = clips.packet_spans(source)
    for packet in range(13, 24, 2):
        path = shutil.copy(source, tmp_path / f"{packet}{name}")
        video = va.VideoArray(clips.overwrite(path, spans[packet][1] - 6, spans[packet + 2][1]))
        good = np.delete(np.arange(60), video.check().damaged)
        assert np.array_equal(video[good], truth[good])


def test_garbage_that_looks_like_a_parameter_set_spoils_no_later_keyframe(sound, tmp_path):
    source, truth = sound("hevc.mp4")
    data, (start, stop) = bytearray(source.read_bytes()), clips.packet_spans(source)[24]
    data[start:stop] = b"\x7f\xff\xff\xff\x40\x01".ljust(stop - start, b"\x55")
    (path := tmp_path / "garbage.mp4").write_bytes(data)
    assert np.array_equal(va.VideoArray(path, errors="raise")[36:], truth[36:])


@pytest.mark.parametrize("codec", ["mpeg2video", "libx264", "libx265"])
@pytest.mark.parametrize(("suffix", "loss"), [("ts", "packets"), ("m2ts", "packets"), ("ts", "header")])
def test_a_frame_lost_whole_from_a_ts_damages_those_that_depend_on_it(codec, suffix, loss, tmp_path):
    path = clips.write(tmp_path / f"lossy.{suffix}", 36, codec, params="bframes=0")
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux(video=0)]
    data = path.read_bytes()
    if loss == "packets":
        path.write_bytes(data[: starts[16]] + data[starts[17] :])
    else:
        header = data.index(b"\0\0\1\xe0", starts[16])
        clips.overwrite(path, header, header + 4)
    report = va.VideoArray(path).check()
    assert report.gaps.tolist() == [16] and "lost frames near frame 16" in str(report)
    assert set(range(16, 23)) <= set(report.damaged) <= set(range(15, 23))
