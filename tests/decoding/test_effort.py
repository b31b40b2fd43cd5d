"""The fast paths, held by counting."""

import weakref

import clips
import dask
import hooks
import numpy as np
import pytest

import videoarray as va
from videoarray._decoding import cursor as cursors
from videoarray._decoding import stepping
from videoarray._runtime import buffers

PICTURE_BYTES = 48 * 64 * 3 // 2 + 4096


@pytest.fixture(autouse=True)
def two_threads():
    with dask.config.set({"videoarray.threads": 2}):
        yield


@pytest.fixture
def pictures_alive(monkeypatch):
    """Gives how many decoded pictures something still holds."""
    alive = weakref.WeakSet()

    class Tag:
        pass

    def tag(pictures):
        for picture in pictures:
            picture.opaque = own = Tag()
            alive.add(own)

    hooks.watch(monkeypatch, "packet", after=tag)
    return lambda: len(alive)


def test_a_jump_skips_what_nothing_refers_to_and_converts_one_frame(long_gops, counts):
    assert clips.number_of(va.VideoArray(long_gops)[380]) == 380
    assert len(counts.packets) <= 105 and len(counts.conversions) == 1  # of 181 up to that frame


def test_hevc_skips_too(tmp_path, counts):
    video = va.VideoArray(clips.write(tmp_path / "hevc.mp4", 100, "libx265", gop=100, size=(64, 64)))
    assert clips.number_of(video[90]) == 90
    assert len(counts.packets) <= 60


def test_every_tenth_frame_skips_as_well(long_gops, counts):
    assert clips.numbers_of(va.VideoArray(long_gops)[::10]) == list(range(0, 600, 10))
    assert len(counts.packets) <= 320


@pytest.mark.parametrize("name", ["clip.mp4", "clip.ts"])
def test_reading_on_never_seeks_again(long_gops, tmp_path, counts, name):
    video = va.VideoArray(clips.remux(long_gops, tmp_path / name))
    assert [clips.number_of(video[i]) for i in range(50, 450)] == list(range(50, 450))
    assert len(counts.seeks) == 1 and len(counts.packets) <= 450 + hooks.AHEAD_FRAMES


def test_readers_that_take_turns_each_keep_a_decoder(long_gops, counts):
    video = va.VideoArray(long_gops)
    for step in range(50):
        assert clips.numbers_of([video[20 + step], video[420 + step]]) == [20 + step, 420 + step]
    assert len(counts.seeks) == 2


@pytest.mark.parametrize(("pictures", "most_packets"), [(1000, 800), (50, 1500)])
def test_stepping_back_does_not_decode_the_gop_each_time(
    long_gops, counts, pictures_alive, pictures, most_packets
):
    video = va.VideoArray(long_gops)
    with dask.config.set({"videoarray.picture-cache": pictures * PICTURE_BYTES}):
        for frame in range(599, -1, -1):
            assert clips.number_of(video[frame]) == frame
            assert pictures_alive() <= pictures + 32
    assert len(counts.packets) <= most_packets


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.flv", "a.h264"])
def test_packets_are_read_by_position(clip, tmp_path, counts, name):
    video = va.VideoArray(clips.remux(clip, tmp_path / name))
    assert counts.opens
    counts.opens.clear(), counts.bytes.clear()
    assert clips.number_of(video[77]) == 77
    assert not counts.opens and 0 < sum(counts.bytes) < (tmp_path / name).stat().st_size / 2


def test_a_large_buffer_is_used_again_only_once_no_view_of_it_is_left(monkeypatch):
    monkeypatch.setattr(buffers, "IDLE_SECONDS", 30)
    pool, shape, dtype = buffers.Buffers(), (20, 2**20), np.dtype("u1")
    first = pool.empty(shape, dtype)
    address, view = first.ctypes.data, first[3:][:2].T
    del first
    second = pool.empty(shape, dtype)
    assert not np.shares_memory(second, view)
    del view
    assert pool.empty((21, 2**20), dtype).ctypes.data == address


@pytest.mark.parametrize("size", [2**18, 2**24 - 1, 2**24, 3840 * 2160 * 3, 2**25, 2**27])
def test_a_buffer_serves_the_next_array_of_its_size(monkeypatch, size):
    monkeypatch.setattr(buffers, "IDLE_SECONDS", 30)
    pool = buffers.Buffers()
    buffer = weakref.ref(pool.empty((size,), np.dtype("u1")).base.base.obj)
    assert pool.empty((size,), np.dtype("u1")).base.base.obj is buffer()


def test_buffers_of_two_sizes_are_both_used_again(monkeypatch):
    monkeypatch.setattr(buffers, "IDLE_SECONDS", 30)
    pool, sizes = buffers.Buffers(), (2**20, 2**21)
    arrays = [pool.empty((size,), np.dtype("u1")) for size in sizes]
    first_buffers = [weakref.ref(array.base.base.obj) for array in arrays]
    del arrays
    for size, buffer in 2 * [*zip(sizes, first_buffers, strict=True)]:
        assert pool.empty((size,), np.dtype("u1")).base.base.obj is buffer()


@pytest.mark.parametrize(("size", "is_kept"), [(2**22, True), (2**24, False)])
def test_only_a_large_new_buffer_takes_the_place_of_an_idle_one(monkeypatch, size, is_kept):
    monkeypatch.setattr(buffers, "IDLE_SECONDS", 30)
    pool = buffers.Buffers()
    idle = weakref.ref(pool.empty((2**20,), np.dtype("u1")).base.base.obj)
    pool.empty((size,), np.dtype("u1"))
    assert (idle() is not None) == is_kept


def test_pictures_kept_for_stepping_back_go_as_a_loop_moves_on(long_gops, monkeypatch, pictures_alive):
    monkeypatch.setattr(stepping, "FORWARD_BYTES", 10 * PICTURE_BYTES)
    video = va.VideoArray(long_gops)
    video[150], video[149]
    assert pictures_alive() >= 150
    assert [clips.number_of(video[i]) for i in range(150, 400)] == list(range(150, 400))
    hooks.wait_for_reading_ahead()
    assert pictures_alive() <= 10 + 8


def test_two_videos_that_step_back_together_share_the_cache(long_gops, tmp_path, counts):
    videos = [va.VideoArray(long_gops), va.VideoArray(clips.remux(long_gops, tmp_path / "twin.mkv"))]
    with dask.config.set({"videoarray.picture-cache": 100 * PICTURE_BYTES}):
        for frame in range(399, 199, -1):
            assert clips.numbers_of(video[frame] for video in videos) == [frame, frame]
    assert len(counts.packets) <= 3 * 400


def test_a_long_read_keeps_no_pictures_wherever_its_decoder_was_before(
    long_gops, monkeypatch, pictures_alive
):
    video, most = va.VideoArray(long_gops), []
    video[590:]
    hooks.watch(monkeypatch, "conversion", lambda *_: most.append(pictures_alive()))
    video[:200]
    assert 0 < max(most) <= 8 + 4  # a round, and those that wait for it to settle


def test_jumps_among_keyframes_reuse_one_decoder(tmp_path, counts):
    video = va.VideoArray(clips.write(tmp_path / "a.avi", 30, "mjpeg", pix_fmt="yuvj420p"))
    video[0]
    counts.packets.clear()
    with dask.config.set({"videoarray.picture-cache": 0}):
        assert clips.numbers_of(video[i] for i in (20, 5, 29)) == [20, 5, 29]
    assert len(counts.packets) == 3


@pytest.fixture
def rounds(monkeypatch):
    """The packets of each round, by number."""
    seen, decode = [], cursors.Cursor._decode

    def noting(cursor, ledger, packets):
        seen.append([packet.pts for packet in packets])
        decode(cursor, ledger, packets)

    monkeypatch.setattr(cursors.Cursor, "_decode", noting)
    return seen


@pytest.mark.parametrize(("size", "longest"), [((48, 64), 8), ((1080, 1920), 5), ((2160, 3840), 1)])
def test_larger_pictures_and_threads_get_shorter_rounds(tmp_path, rounds, size, longest):
    count = 2 * longest
    video = va.VideoArray(clips.write(tmp_path / "a.mp4", count, gop=50, size=size, params="bframes=0"))
    for threads, lengths in ((1, [longest, longest]), (2, [1] * count)):
        rounds.clear(), hooks.forget_decoders()
        with dask.config.set({"videoarray.threads": threads}):
            assert clips.numbers_of(video[:]) == list(range(count))
        assert [len(packets) for packets in rounds] == lengths


@pytest.mark.parametrize("key", [0, 199, 203, 380, np.s_[5:9], np.s_[190:215], np.s_[::7], [3, 41, 590]])
def test_rounds_decode_no_packet_that_one_at_a_time_would_not(long_gops, rounds, monkeypatch, key):
    decoded = []
    for most in (cursors.MOST_ROUND_PACKETS, 1):
        monkeypatch.setattr(cursors, "MOST_ROUND_PACKETS", most)
        hooks.forget_decoders()
        rounds.clear()
        frames = va.VideoArray(long_gops)[key].reshape(-1, 48, 64, 3)
        assert clips.numbers_of(frames) == np.ravel(np.arange(600)[key]).tolist()
        decoded.append(sorted(packet for packets in rounds for packet in packets))
    assert decoded[0] == decoded[1]


@pytest.fixture(scope="module")
def gops_of_two(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("short") / "a.mp4", 400, "mpeg4", gop=2, options={"bf": "0"})


@pytest.mark.parametrize(("length", "most_decoders"), [(1, 1), (3, 4)])
def test_random_reads_of_short_gops_reuse_their_decoders(gops_of_two, monkeypatch, length, most_decoders):
    video, decoders = va.VideoArray(gops_of_two), set()
    hooks.watch(monkeypatch, "seek", lambda cursor, *_: decoders.add(cursor))
    for first in 4 * (100, 300, 200, 50, 350, 150, 250, 0):
        assert clips.numbers_of(video[first : first + length]) == list(range(first, first + length))
    assert len(decoders) <= most_decoders


def test_readers_that_take_turns_in_short_gops_soon_each_keep_a_decoder(gops_of_two, counts):
    video = va.VideoArray(gops_of_two)
    for step in range(50):
        assert clips.numbers_of([video[20 + step], video[320 + step]]) == [20 + step, 320 + step]
    assert len(counts.packets) <= 104
