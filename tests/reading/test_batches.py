"""`VideoArray.batches`."""

import itertools
import tracemalloc

import clips
import dask
import hooks
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import videoarray as va


def numbers(video, *args, **options):
    """The frames of each batch, once its pixels are shown to be theirs."""
    found = []
    for frames, batch in video.batches(*args, **options):
        assert clips.numbers_of(batch.reshape(-1, *video.shape[1:])) == frames.ravel().tolist()
        assert batch.shape == (*frames.shape, *video.shape[1:])
        found.append(frames)
    return found


@pytest.mark.parametrize(
    "frames", [None, slice(5, None, 7), slice(None, None, -1), [90, 3, 3, -1, 40], []], ids=str
)
def test_in_order_only_the_last_is_short(clip, truth, frames):
    found, wanted = (
        list(va.VideoArray(clip).batches(7, frames=frames)),
        np.arange(120)[slice(None) if frames is None else frames],
    )
    assert [own.tolist() for own, _ in found] == [
        wanted[at : at + 7].tolist() for at in range(0, len(wanted), 7)
    ]
    assert all(np.array_equal(batch, truth[own]) for own, batch in found)


def test_clips_lie_end_to_end_or_where_asked_and_within_a_segment(tmp_path):
    video = va.VideoArray([clips.write(tmp_path / f"{first}.mp4", 20, first=first) for first in (0, 20)])
    assert np.concatenate(numbers(video, 4, clip=(3, 3))).tolist() == [
        [0, 3, 6],
        [9, 12, 15],
        [20, 23, 26],
        [29, 32, 35],
    ]
    asked = np.concatenate(numbers(video, 4, clip=(3, 3), frames=[33, 13, 0]))
    assert asked[:, 0].tolist() == [33, 13, 0]
    stepped = np.concatenate(numbers(video, 4, clip=(3, 3), frames=slice(1, None, 7)))
    assert stepped[:, 0].tolist() == [1, 8, 22, 29]


@pytest.mark.parametrize(
    "frames", [[0, 74], [-46], range(70, 75), slice(70, 75), slice(74, None), np.arange(160) == 74], ids=str
)
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shard": (0, 2)}], ids=str)
def test_a_clip_that_was_named_and_does_not_fit_is_refused(tmp_path, frames, options):
    video = va.VideoArray([clips.write(tmp_path / f"{at}.mp4", 40) for at in range(4)])
    with pytest.raises(
        ValueError, match=r"clip at frame (74|114) needs frames up to (80|120), but its file ends"
    ):
        video.batches(frames=frames, clip=(3, 3), **options)


def test_a_video_that_is_shorter_than_any_clip_is_refused(clip):
    with pytest.raises(ValueError, match="shorter clip"):
        va.VideoArray(clip).batches(clip=(16, 8))


@pytest.mark.parametrize(
    "options", [{}, {"frames": slice(0, None, 3)}, {"clip": (4, 5), "frames": slice(None)}], ids=str
)
@pytest.mark.parametrize("buffer", [0, "300kB", "1GB"])
def test_a_shuffled_epoch_has_each_item_once_for_under_two_passes(clip, counts, options, buffer):
    video, epochs = va.VideoArray(clip), []
    plain = np.concatenate(numbers(video, **options))
    for threads, seed in ((1, 0), (4, 0), (4, 1)):
        hooks.forget_decoders(), counts.packets.clear()
        with dask.config.set({"videoarray.threads": threads, "videoarray.shuffle-buffer": buffer}):
            epochs.append(np.concatenate(numbers(video, shuffle=True, seed=seed, **options)).tolist())
        assert len(counts.packets) < 2 * 120 and sorted(epochs[-1]) == plain.tolist()
    assert epochs[0] == epochs[1] != epochs[2]


def test_at_224_a_batch_draws_on_at_least_8_gops_in_bounded_memory(tmp_path):
    gop = clips.write(tmp_path / "gop.mp4", 250, gop=250, size=(16, 16))
    video = va.VideoArray(
        clips.remux(gop, tmp_path / "a.mp4", repeats=30), height=224, width=224, format="gray"
    )
    buffer = 2**29 // 3  # as many frames as by default in RGB
    with dask.config.set({"videoarray.shuffle-buffer": buffer, "videoarray.look-ahead": 2**24}):
        tracemalloc.start()
        try:
            gops = [len(set(frames // 250)) for frames, _ in video.batches(shuffle=True, seed=0)]
            assert tracemalloc.get_traced_memory()[1] < 1.3 * buffer
        finally:
            hooks.stop_tracing_memory()
    assert np.percentile(gops, 5) >= 8


def test_a_long_shuffled_epoch_is_planned_a_part_at_a_time(tmp_path):
    gops = clips.write(tmp_path / "gops.mp4", 60, gop=30, size=(16, 32))
    video, seen = va.VideoArray(clips.remux(gops, tmp_path / "hour.mp4", repeats=1800), format="gray"), []
    with dask.config.set({"videoarray.shuffle-buffer": "1MB", "videoarray.look-ahead": "1MB"}):
        epoch = video.batches(64, frames=slice(None), clip=(64, 1), shuffle=True, seed=0)
        tracemalloc.start()
        try:
            for frames, batch in itertools.islice(epoch, 40):
                assert clips.numbers_of(batch[:, -1]) == (frames[:, -1] % 60).tolist()
                seen += frames[:, 0].tolist()
            assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
        finally:
            hooks.stop_tracing_memory()
    assert len(set(seen)) == 40 * 64


def test_a_warm_cache_is_shuffled_fully(long_gops, tmp_path, counts):
    video = va.VideoArray(long_gops, frame_cache=tmp_path / "frames.zarr")
    with dask.config.set({"videoarray.shuffle-buffer": 0}):
        assert len(set(numbers(video, shuffle=True, seed=0)[0] // 200)) == 1
        counts.packets.clear()
        assert len(set(numbers(video, shuffle=True, seed=0)[0] // 200)) == 3 and not counts.packets


@pytest.mark.parametrize(("count", "size"), [(4, 8), (7, 4), (7, 17), (14, 2), (7, 1)])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "seed": 3}], ids=str)
def test_shards_hold_every_frame_once_in_as_many_batches(clip, count, size, options):
    shards = [numbers(va.VideoArray(clip), size, shard=(at, count), **options) for at in range(count)]
    assert_array_equal(np.sort(np.concatenate([frames for shard in shards for frames in shard])), range(120))
    assert np.ptp([len(shard) for shard in shards]) == (size == 1)
    assert all(len(frames) == size for shard in shards for frames in shard[:-2])


def test_the_seed_deals_the_gops_among_shards_whatever_is_cached(clip, tmp_path):
    cold, warm = (
        va.VideoArray([clip] * 8, height=8, frame_cache=store) for store in (None, tmp_path / "a.zarr")
    )
    warm[:]

    def share(video, seed):
        return {int(i) for frames, _ in video.batches(shuffle=True, seed=seed, shard=(0, 2)) for i in frames}

    shares = [share(cold, seed) for seed in (0, 1, None)]
    assert all({frame // 120 for frame in own} == set(range(8)) for own in shares)
    assert shares[0] != shares[1] == share(warm, 1)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"clip": (3, 1)}], ids=str)
def test_damage_follows_the_error_policy(tmp_path, options):
    path = clips.write(tmp_path / "garbled.mp4")
    clips.overwrite(path, *clips.packet_spans(path)[24])
    with pytest.warns(va.DecodeWarning, match="24"):
        list(va.VideoArray(path).batches(4, **options))
    seen = []
    with pytest.raises(va.DecodeError, match="24"):
        for frames, _ in va.VideoArray(path, errors="raise").batches(4, **options):
            seen += frames.ravel().tolist()
    assert 24 not in seen and ("shuffle" in options or seen == list(range(24)))


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"clip": 3}, {"clip": (0, 1)}, {"shard": (2, 2)}, {"frames": 3}], ids=str
)
def test_bad_arguments_are_refused_at_the_call(clip, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        va.VideoArray(clip).batches(**options)


RESULTS = {
    "the array": lambda x: x,
    "a selection": lambda x: x[100:10:-3, 4:20],
    "arithmetic": lambda x: (x / 255 - 0.5)[..., 0],
    "a number a frame": lambda x: x.max(axis=(1, 2, 3)),
    "differences": lambda x: x[1:] - x[:-1],
    "a gain a frame": lambda x: x * np.arange(120)[:, None, None, None],
    "a lazy background": lambda x: x - x[:10].max(axis=0),
    "masked frames": lambda x: (
        x[np.ma.masked_greater(np.arange(0, 150, 3), 119)]
        if hasattr(x, "dask")
        else np.ma.concatenate([x[::3], np.ma.masked_all_like(x[:10])])
    ),
}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True, "seed": 1}, {"shuffle": True, "clip": (3, 1)}], ids=str
)
def test_a_frame_by_frame_result_has_batches_too(clip, truth, counts, name, options):
    expected, rows = RESULTS[name](truth), []
    with dask.config.set({"videoarray.shuffle-buffer": "200kB"}):
        for frames, batch in RESULTS[name](va.imread(clip)).batches(7, **options):
            assert_array_equal(np.ma.filled(batch, 9), np.ma.filled(expected[frames], 9), strict=True)
            rows += frames.ravel().tolist()
            batch[...] = 0
    assert sorted(rows) == list(range(len(expected) - ("clip" in options) * (len(expected) % 3)))
    assert len(counts.packets) < 1.6 * 120


@pytest.mark.parametrize("make", [lambda x: x[3], lambda x: x.sum(axis=0), lambda x: x.swapaxes(0, 1)])
def test_an_array_without_time_first_is_refused(clip, make):
    with pytest.raises(ValueError, match="time as its first axis"):
        make(va.imread(clip)).batches()


@pytest.mark.parametrize("room", [0, "256MiB"])
@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"shuffle": True}, 600),
        ({"clip": (16, 4), "frames": slice(None)}, 600),
        ({"clip": (16, 4), "frames": slice(None), "shuffle": True}, 600 + 2 * 64),
        ({"clip": (8, 1), "frames": slice(0, None, 3), "shuffle": True}, 600 + 2 * 12),
    ],
    ids=str,
)
def test_an_epoch_decodes_each_gop_once_however_small_the_look_ahead(long_gops, counts, room, options, most):
    with dask.config.set({"videoarray.look-ahead": room, "videoarray.shuffle-buffer": "1MB"}):
        assert numbers(va.VideoArray(long_gops), 8, seed=0, **options)
    assert len(counts.packets) <= most


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True}, {"shuffle": True, "clip": (3, 2), "shard": (1, 3)}, {"frames": [9, 2, 50] * 9}],
    ids=str,
)
@pytest.mark.parametrize("room", [0, "200kB", "1GB"])
def test_an_epoch_resumes_at_any_batch(clip, truth, options, room):
    with dask.config.set({"videoarray.shuffle-buffer": room}):
        whole = [frames.tolist() for frames, _ in va.VideoArray(clip).batches(4, seed=1, **options)]
        for start in (0, 1, len(whole) - 1, len(whole), len(whole) + 1):
            rest = va.imread(clip).batches(4, seed=1, start=start, **options)
            assert len(rest) == len(whole[start:])
            for expected, (frames, batch) in zip(whole[start:], rest, strict=True):
                assert frames.tolist() == expected
                assert_array_equal(batch, truth[frames])


def test_a_resumed_epoch_decodes_only_the_gops_that_it_needs(clip, counts):
    with dask.config.set({"videoarray.shuffle-buffer": "100kB"}):
        frames = np.concatenate(
            [own for own, _ in va.VideoArray(clip).batches(4, shuffle=True, seed=0, start=25)]
        )
    assert len(counts.conversions) == 20 and len(counts.packets) <= 12 * len(set(frames // 12)) < 100
    with pytest.raises(ValueError, match="start needs a seed"):
        va.VideoArray(clip).batches(shuffle=True, start=1)


def test_a_resumed_epoch_keeps_its_order_although_the_cache_has_filled(long_gops, tmp_path):
    video = va.VideoArray(long_gops, frame_cache=tmp_path / "frames.zarr", height=8)
    for _ in ("cold", "warm"):
        whole = [frames.tolist() for frames, _ in video.batches(shuffle=True, seed=0)]
        assert [frames.tolist() for frames, _ in video.batches(shuffle=True, seed=0, start=3)] == whole[3:]


@pytest.mark.parametrize(("gop", "is_full"), [(1, True), (2, True), (12, False)])
def test_short_gops_are_shuffled_fully(tmp_path, counts, gop, is_full):
    video = va.VideoArray(clips.write(tmp_path / "a.mp4", 240, gop=gop))
    with dask.config.set({"videoarray.shuffle-buffer": 0}):
        order = np.concatenate(numbers(video, shuffle=True, seed=0))
    assert sorted(order) == list(range(240)) and len(counts.packets) <= min(gop, 2) * 240
    assert (np.mean(np.diff(order) == 1) < 0.05) == is_full
