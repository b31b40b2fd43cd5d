"""Every kind of awkward file is read exactly, has true times, and is indexed by the cheapest exact method."""

import pickle
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import av
import clips
import crafted
import dask
import hooks
import numpy as np
import pytest
from clips import write
from store_files import saved_index_of

import videoarray as va

PTS, HEADERS, PLAIN, DECODING = "timestamps", "picture headers", "packet order", "decoding"
DROPPED = [*range(20), *range(27, 67)]
VARIABLE = np.cumsum([0, *[1, 2, 4] * 20])[:60].tolist()
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}
B_FRAMES = {"bf": "2"}
NO_B = "bframes=0"


class Kind(NamedTuple):
    name: str
    make: Callable[[Any], Any]
    method: str
    ticks: Any = None  # the true times in frame periods; None for 0, 1, 2 ...
    rate: float = 30


def made(*args, **kwargs):
    return lambda path: write(path, 60, *args, **kwargs)


def copied(name, change=None, *args, **kwargs):
    return lambda path: clips.remux(write(path.with_name(name), 60, *args, **kwargs), path, change)


def earlier_by(frames):
    def change(number, packet):
        ticks = round(Fraction(frames, 30) / packet.time_base)
        packet.pts, packet.dts = packet.pts - ticks, packet.dts - ticks
        return packet

    return change


def dropping(count):
    return lambda number, packet: packet if number >= count else None


def stamped(stamp):
    def change(number, packet):
        packet.pts = packet.dts = stamp(number)
        return packet

    return change


def falsely_key(number, packet):
    packet.is_keyframe |= number % 12 in (3, 4, 5, 9)
    return packet


def two_parts(suffix, first, second, codec="libx264"):
    def make(path):
        parts = (
            write(path.with_name(f"{n}{suffix}"), 36, codec, first=36 * n, **settings)
            for n, settings in enumerate([first, second])
        )
        return crafted.joined(path, *parts)

    return make


def contained(make, suffix=".h264", **kwargs):
    """Put an elementary stream in a container, stamped in file order."""

    def remake(path):
        source = make(path.with_suffix(suffix))
        return crafted.mux(source, path, crafted.payloads(source), **kwargs)

    return remake


def parameters_sent_once(path):
    """The parameter sets change at frame 36, and no later keyframe repeats them."""
    data = two_parts(".h264", {"params": NO_B}, {"params": f"{NO_B}:cabac=0:qp=20"})(path).read_bytes()
    units = re.split(b"(?=\0\0\1)", data)
    path.write_bytes(b"".join(u for i, u in enumerate(units) if u not in units[:i] or u[3] & 31 < 7))
    return path


def fields(in_fields):
    return lambda path: crafted.raw_h264(path, in_fields=in_fields)


def unfinished_matroska(path):
    class Pipe:
        write = None

    with path.open("wb") as file:
        pipe = Pipe()
        pipe.write = file.write
        with av.open(str(write(path.with_suffix(".mp4")))) as old, av.open(pipe, "w", "matroska") as new:
            stream = new.add_stream_from_template(old.streams.video[0])
            for packet in old.demux(video=0):
                if packet.size:
                    packet.stream = stream
                    new.mux(packet)
    return path


def cut_at_second_keyframe(*args, **kwargs):
    def make(path):
        source = write(path.with_name("whole.mp4"), 60, *args, **kwargs)
        second = [number for number, (_, is_key) in enumerate(crafted.payloads(source)) if is_key][1]
        return clips.remux(source, path, dropping(second))

    return make


B_FRAMES_LATE = two_parts(".h264", {"params": NO_B}, {})
OPEN = {"gop": 14, "params": "open-gop=1"}
KINDS = [
    *(Kind(f"h264.{suffix}", made(), PTS) for suffix in ("mp4", "mov", "mkv", "flv", "ts", "m2ts")),
    Kind("no_b_frames.mp4", made(params=NO_B), PLAIN),
    Kind("one_keyframe.mp4", made(gop=100), PTS),
    Kind("one_frame.mp4", lambda path: write(path, 1), PTS),
    Kind("hevc.mp4", made("libx265"), PTS),
    Kind("hevc_temporal_layers.mkv", made("libx265", params="temporal-layers=2"), PTS),
    Kind("vp9.webm", made("libvpx-vp9", options={"cpu-used": "8"}), PLAIN),
    Kind("av1.mp4", made("libsvtav1", size=(64, 64), options={"svtav1-params": "lp=1"}), PLAIN),
    Kind("mjpeg.avi", made("mjpeg", pix_fmt="yuvj420p"), PLAIN),
    Kind("ffv1.mkv", made("ffv1"), PLAIN),
    Kind("raw.avi", made("rawvideo", pix_fmt="bgr24"), PLAIN),
    # Containers whose seeks land anywhere.
    Kind("program_stream.mpg", made("mpeg2video", options=B_FRAMES), PTS),
    Kind("mpeg2.ts", made("mpeg2video", options=B_FRAMES), PTS),
    Kind("wmv2.asf", made("wmv2"), PLAIN),
    Kind("vp8.ogg", made("libvpx"), PLAIN),
    Kind("mpeg2.mxf", made("mpeg2video", options=B_FRAMES, rate=25), PTS, rate=25),
    # Counts that lie.
    Kind("claims_more.avi", lambda path: crafted.claim_frames(write(path, 60, "mpeg4"), 75), PLAIN),
    Kind("claims_fewer.avi", lambda path: crafted.claim_frames(write(path, 60, "mpeg4"), 40), PLAIN),
    Kind("edit_list.mp4", copied("whole.mp4", earlier_by(5)), PTS),
    Kind("edit_list_past_a_gop.mp4", copied("whole.mp4", earlier_by(17)), PTS),
    Kind("edit_list_open_gop.mp4", copied("whole.mp4", earlier_by(13), **OPEN), PTS),
    Kind(
        "hidden_vp8.webm",
        lambda path: crafted.hidden_vp8(path, {5, 24, 50}),
        PLAIN,
        [n for n in range(60) if n not in (5, 24, 50)],
    ),
    Kind("hidden_vp9.ivf", crafted.hidden_vp9, PLAIN),
    Kind("fields.h264", fields(lambda number: True), HEADERS, rate=25),
    Kind("some_fields.h264", fields(lambda number: number % 5 < 2), HEADERS, rate=25),
    *(
        Kind(f"fields.{suffix}", contained(fields(lambda number: True), rate=60), HEADERS)
        for suffix in ("m2ts", "mp4")
    ),
    Kind("interlaced.ts", made(params="interlaced=1", size=(64, 64)), PTS),
    # Reordering that the timestamps do not show.
    Kind("h264_b_frames.avi", made(), HEADERS),
    Kind("h264_b_frames_open_gop.avi", made(**OPEN), HEADERS),
    Kind("remuxed_from_avi.mp4", contained(made(), ".avi"), HEADERS),
    Kind("remuxed_from_avi.mkv", contained(made(), ".avi"), HEADERS),
    Kind("mpeg4_b_frames.avi", made("mpeg4", options=B_FRAMES), HEADERS),
    *(Kind(f"packed_{n}.avi", lambda path, n=n: crafted.packed_b_frames(path, n), HEADERS) for n in (1, 2)),
    Kind("elementary.h264", made(), HEADERS),
    Kind("elementary.hevc", made("libx265"), HEADERS),
    Kind("elementary.m2v", made("mpeg2video", options=B_FRAMES), HEADERS),
    Kind("order_type_1.h264", lambda path: crafted.raw_h264(path, 45, order_type=1), DECODING, rate=25),
    # Starts and keyframes that lean on something earlier.
    Kind("starts_mid_gop.ts", copied("whole.ts", dropping(5)), PTS),
    Kind("starts_mid_gop.mkv", copied("whole.mkv", dropping(5)), PTS),
    Kind("mpeg2_starts_mid_gop.ts", copied("whole.ts", dropping(5), "mpeg2video", options=B_FRAMES), PTS),
    Kind("h264_open_gop.mp4", made(**OPEN), PTS),
    Kind("hevc_open_gop.mp4", made("libx265", **OPEN), PTS),
    Kind("hevc_open_gop.ts", made("libx265", **OPEN), PTS),
    Kind("h264_cut_at_open_gop.mkv", cut_at_second_keyframe(**OPEN), PTS),
    Kind("hevc_cut_at_open_gop.mkv", cut_at_second_keyframe("libx265", **OPEN), PTS),
    Kind("intra_refresh.mp4", made(params=f"{NO_B}:intra-refresh=1"), PLAIN),
    Kind("false_keys_h264.mp4", copied("true.mp4", falsely_key), PTS),
    Kind("false_keys_mpeg4.avi", copied("true.avi", falsely_key, "mpeg4"), PLAIN),
    Kind("false_keys_wmv2.avi", copied("true.avi", falsely_key, "wmv2"), PLAIN),
    # Timestamps.
    *(Kind(f"dropped.{suffix}", made(pts=DROPPED), PTS, DROPPED) for suffix in ("mp4", "mkv", "ts")),
    Kind("dropped.avi", made("mpeg4", pts=DROPPED), PLAIN, DROPPED),
    Kind("variable_rate.mp4", made(pts=VARIABLE), PTS, VARIABLE),
    Kind("late_start.mkv", made(pts=range(300, 360)), PTS),
    Kind("repeat.mkv", copied("true.mkv", stamped(lambda n: round(n // 2 * 200 / 3)), params=NO_B), PLAIN),
    Kind("all_zero.mkv", copied("true.mkv", stamped(lambda n: 0), params=NO_B), PLAIN),
    Kind("all_zero_no_rate.mkv", copied("true.mkv", stamped(lambda n: 0), "ffv1"), PLAIN, rate=25),
    *(Kind(f"fps{r}.mkv", made(rate=r, params=NO_B), PLAIN, rate=r) for r in (700, 2000, 2500)),
    Kind("fps2000_b_frames.mkv", made(rate=2000), HEADERS, rate=2000),
    Kind("wrap.ts", made(pts=range(2**33 // 3000 - 30, 2**33 // 3000 + 30)), PTS),
    Kind("restart.ts", two_parts(".ts", {}, {}), PTS),
    # Changes part-way.
    Kind("size_changes.ts", two_parts(".ts", {}, {"size": (96, 128)}), PTS),
    Kind("size_changes.hevc", two_parts(".hevc", {}, {"size": (96, 128)}, "libx265"), HEADERS),
    Kind("size_changes.m2v", two_parts(".m2v", {}, {"size": (96, 128)}, "mpeg2video"), DECODING),
    Kind(
        "size_changes.m4v",
        two_parts(".m4v", {"container": "m4v"}, {"container": "m4v", "size": (96, 128)}, "mpeg4"),
        DECODING,
    ),
    Kind("joined_open_gops.hevc", two_parts(".hevc", OPEN, OPEN, "libx265"), HEADERS),
    Kind("parameters_sent_once.h264", parameters_sent_once, PLAIN),
    Kind("parameters_sent_once.mp4", contained(parameters_sent_once), PLAIN),
    *(Kind(f"b_frames_late.{suffix}", contained(B_FRAMES_LATE), HEADERS) for suffix in ("avi", "mp4", "mkv")),
    Kind("fields_late.h264", fields(lambda number: number > 28), HEADERS, rate=25),
    # Recordings that were never finished.
    Kind("fragmented.mp4", made(container_options=FRAGMENTS), PTS),
    Kind("unfinished.mkv", unfinished_matroska, PTS),
    Kind("unfinished.avi", lambda path: crafted.without_index(write(path)), HEADERS),
]


@pytest.fixture(scope="module", params=KINDS, ids=lambda kind: kind.name)
def case(request, tmp_path_factory):
    kind = request.param
    path = kind.make(tmp_path_factory.mktemp("kind") / kind.name)
    return kind, path, clips.play(path)


def assert_exact(video, truth):
    assert len(video) == len(truth)
    jumps = np.random.default_rng(0).integers(0, len(truth), 16).tolist()
    for number in [*jumps, *reversed(range(len(truth)))]:
        assert np.array_equal(video[number], truth[number]), f"frame {number}"
    assert np.array_equal(video[::7], truth[::7])
    video.close()
    chunked = video.to_dask("gop")
    blocks = [chunked.blocks[at].compute(scheduler="sync") for at in reversed(range(chunked.numblocks[0]))]
    assert np.array_equal(np.concatenate(blocks[::-1]), truth)


def test_every_read_is_exact(case):
    _, path, truth = case
    assert_exact(va.VideoArray(path, format="rgb24"), truth)


def as_on_a_worker(array):
    """Compute it from tasks that were pickled, and so hold only their part of the index."""
    (optimised,) = dask.optimize(array)
    return pickle.loads(pickle.dumps(optimised)).compute(scheduler="sync")


def test_a_pickled_task_is_exact(case):
    _, path, truth = case
    video = va.VideoArray(path, format="rgb24")
    for first in reversed(range(0, len(truth), 11)):
        video.close()
        assert np.array_equal(as_on_a_worker(video.to_dask()[first : first + 11]), truth[first : first + 11])


def test_a_task_that_holds_only_false_keyframes_scans_to_start_earlier(tmp_path, monkeypatch):
    def flag(number, packet):
        packet.is_keyframe |= number % 10 == 0
        return packet

    plain = clips.write(tmp_path / "plain.mp4", 60, "libvpx-vp9", gop=600, options={"cpu-used": "8"})
    path, scans = clips.remux(plain, tmp_path / "false.mp4", flag), []
    hooks.watch(monkeypatch, "second scan", after=scans.append)
    video = va.VideoArray(path)
    assert video.keyframes.tolist() == [0, 10, 20, 30, 40, 50]
    assert np.array_equal(as_on_a_worker(video.to_dask()[42:48]), clips.play(plain)[42:48])
    assert len(scans) == 1


def test_times_are_true_and_the_file_is_sound(case):
    kind, path, truth = case
    video = va.VideoArray(path)
    ticks = np.arange(len(truth)) if kind.ticks is None else np.array(kind.ticks)
    np.testing.assert_allclose(video.times, ticks / kind.rate, rtol=0, atol=min(1.1e-3, 0.04 / kind.rate))
    report = video.check()
    assert report.ok, report
    if kind.ticks is not VARIABLE:
        assert report.gaps.tolist() == (np.flatnonzero(np.diff(ticks) > 1) + 1).tolist()


def test_the_cheapest_exact_method_is_used(case, counts):
    kind, path, truth = case
    fed = counts.scanned_packets
    assert saved_index_of(path).attrs["videoarray"]["header"]["method"] == kind.method
    assert len(fed) > len(truth) if kind.method == DECODING else len(fed) <= 16


def make(name, folder):
    return next(kind for kind in KINDS if kind.name == name).make(folder / name)


@pytest.mark.parametrize("name", ["fields.h264", "order_type_1.h264", "packed_2.avi", "hidden_vp9.ivf"])
def test_crafted_streams_show_their_frames_in_order(name, tmp_path):
    numbers = clips.numbers_of(clips.play(make(name, tmp_path)))
    assert numbers == list(range(max(40, len(numbers))))


def test_an_ordinary_mp4_is_indexed_from_its_header(long_gops, monkeypatch):
    hooks.watch(monkeypatch, "indexed packet", after=(rows := []).append)
    assert len(va.VideoArray(long_gops)) == 600
    assert 0 < len(rows) < 10


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("claims_more.avi", "header counts 75 frames, but 60 play"),
        ("edit_list.mp4", "55 play (an edit list hides some)"),
        ("dropped.mp4", "before frame 20: about 7 dropped"),
        ("restart.ts", "were repaired"),
        ("repeat.mkv", "were repaired"),
        ("elementary.h264", "were repaired"),
        ("intra_refresh.mp4", "Unsafe keyframes at frames 12, 24"),
    ],
)
def test_the_report_says_what_is_odd(name, finding, tmp_path):
    video = va.VideoArray(make(name, tmp_path))
    assert finding in str(video.check())
    assert video.info.times_repaired == ("repaired" in finding)


def test_an_ordinary_file_has_nothing_to_report(clip):
    assert str(va.VideoArray(clip).check()) == "no damage found"


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_timestamps_that_stop_showing_the_order_late_in_the_file(clip, truth, suffix, tmp_path):
    def change(number, packet):
        if number >= 84:
            packet.pts = packet.dts + 2 * packet.duration
        return packet

    video = va.VideoArray(clips.remux(clip, tmp_path / f"late.{suffix}", change))
    assert_exact(video, truth)
    np.testing.assert_allclose(video.times, np.arange(120) / 30, atol=1e-3)


def test_a_picture_that_never_comes_is_damage_and_not_another_frame(tmp_path):
    """An MP4's header cannot tell that a late sample holds no picture."""
    plain = write(tmp_path / "plain.mp4", 60, params=NO_B)
    filler = b"\0\0\0\3\x0c\xff\x80"
    path = clips.remux(
        plain, tmp_path / "late.mp4", lambda n, p: crafted.packet_like(p, filler) if n == 47 else p
    )
    video = va.VideoArray(path, errors="raise")
    with pytest.raises(va.DecodeError):
        video[47]
    assert clips.numbers_of(video[[46, 48, 59]]) == [46, 48, 59]


def test_only_a_slow_scan_shows_progress(tmp_path, monkeypatch, capsys):
    path = write(tmp_path / "slow.avi")
    hooks.show_progress_after(monkeypatch, 1000)
    va.VideoArray(path, index=False)
    assert not capsys.readouterr().err
    hooks.show_progress_after(monkeypatch, 0)
    va.VideoArray(path, index=False)
    assert "Indexing slow.avi" in capsys.readouterr().err
