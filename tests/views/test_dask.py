import copy
import pickle
import subprocess
import sys
import time

import clips
import dask
import dask.array as da
import numpy as np
import pytest
from dask.graph_manipulation import bind, clone
from paper_pool import PaperPool

import videoarray as va
from videoarray._reading import arrays
from videoarray._views import layers


def test_it_is_a_dask_array_with_keyframe_chunks(clip, truth):
    array = va.imread(clip, chunks="gop")
    assert isinstance(array, da.Array) and array.chunks == ((12,) * 10, (48,), (64,), (3,))
    assert va.imread(clip, chunks=30).chunks[0] == (24,) * 5
    assert va.imread(clip, chunks=5).chunks[0] == (4,) * 30
    with dask.config.set({"array.chunk-size": 40 * truth[0].nbytes}):
        assert va.imread(clip).chunks[0] == (36, 36, 36, 12)
    np.testing.assert_array_equal(array.compute(), truth)
    np.testing.assert_array_equal(array.mean(axis=0).compute(), truth.mean(axis=0))
    assert "<svg" in array._repr_html_()


def test_a_task_seeks_once_and_decodes_each_packet_once(clip, counts):
    va.imread(clip, chunks=24).sum().compute(scheduler="sync")
    assert (len(counts.seeks), len(counts.packets)) == (5, 120)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("select", "numbers", "most_packets"),
    [
        (lambda x: x[50][None], [50], 15),
        (lambda x: x[40:100][10:11], [50], 15),
        (lambda x: x[::-1][69:70], [50], 15),
        (lambda x: x[[5, 90, 7, 5]], [5, 90, 7, 5], 26),
        (lambda x: x[np.arange(120) % 59 == 0], [0, 59, 118], 36),
        (lambda x: x[::24], [0, 24, 48, 72, 96], 60),
        (lambda x: x[:, :, :, ::-1][60:63], [60, 61, 62], 15),
    ],
)
def test_a_selection_reads_only_what_it_needs(clip, counts, fuse, select, numbers, most_packets):
    with dask.config.set({"optimization.fuse.active": fuse}):
        assert clips.numbers_of(select(va.imread(clip)).compute()) == numbers
    assert len(counts.packets) <= most_packets


def test_a_list_decodes_each_gop_once_though_it_is_split(long_gops, counts):
    wanted = [590, 10, 399, 150, 220, 11, 410, 90]
    assert clips.numbers_of(va.imread(long_gops, chunks=10)[wanted].compute()) == wanted
    assert len(counts.seeks) == 3


def test_one_frame_is_one_task_however_many_chunks(clip, tmp_path, monkeypatch):
    array = va.imread(clips.remux(clip, tmp_path / "long.mp4", repeats=100), chunks=1)
    assert array.numblocks[0] == 12000
    planned, plan = [], layers.plan
    monkeypatch.setattr(layers, "plan", lambda blocks: (planned.append(len(blocks)), plan(blocks))[1])
    frame = array[7000:][205]
    assert len(frame.dask) == 1 and clips.number_of(frame.compute()) == 5
    assert set(planned) == {1}


def test_a_block_is_read_without_those_before_it(long_gops, monkeypatch):
    reads, read = [], arrays.read
    monkeypatch.setattr(
        arrays, "read", lambda reader, frames, *rest: (reads.append(frames), read(reader, frames, *rest))[1]
    )
    array = va.imread(long_gops, chunks=20)
    assert clips.numbers_of(array.blocks[8].compute()) == list(range(160, 180))
    assert clips.numbers_of(array[170:190].compute()) == list(range(170, 190))
    assert reads == [range(160, 180), range(170, 180), range(180, 190)]


@pytest.mark.parametrize(
    "reduce", [lambda x: x.mean(), lambda x: x.max(axis=0), lambda x: x.std(axis=(1, 2, 3))]
)
def test_a_reduction_over_split_gops_holds_few_chunks(long_gops, counts, frames_alive, reduce):
    reduce(va.imread(long_gops, chunks=5)).compute(scheduler="sync")
    assert max(frames_alive) <= 10  # of 200 in a GOP
    assert len(counts.packets) == 600


def slow_copy(block):
    time.sleep(0.02)
    return block.copy()


@pytest.mark.parametrize("gop", [1000, 150])
def test_slow_consumers_of_split_gops_hold_few_chunks(tmp_path, counts, frames_alive, gop):
    array = va.imread(clips.write(tmp_path / "a.mp4", 300, gop=gop), chunks=5)
    array.map_blocks(slow_copy, meta=array._meta).compute(scheduler="threads", num_workers=4)
    assert len(frames_alive) == 60 and max(frames_alive) <= 12 * 5
    assert len(counts.packets) == 300


@pytest.mark.parametrize("gop", [1000, 150])
def test_two_consumers_of_split_gops_share_each_read(tmp_path, counts, frames_alive, gop):
    array = va.imread(clips.write(tmp_path / "a.mp4", 300, gop=gop), chunks=5)
    slow = array.map_blocks(slow_copy, meta=array._meta)
    dask.compute(slow.sum(), array.max(axis=0), scheduler="threads", num_workers=4)
    assert len(frames_alive) == 60 and len(counts.packets) == 300


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gop", [1000, 150])
def test_two_consumers_of_split_gops_hold_few_chunks(tmp_path, monkeypatch, counts, frames_alive, gop, seed):
    """The bound rests on reads that outlast empty tasks (Note [Chains]), which a tiny clip's need not."""
    pool, read = PaperPool(4, seed), arrays.read
    monkeypatch.setattr(arrays, "read", lambda *args: (pool.spend(10), read(*args))[1])

    def slow(block):
        pool.spend(200)
        return block.copy()

    array = va.imread(clips.write(tmp_path / "a.mp4", 300, gop=gop), chunks=5)
    dask.compute(array.map_blocks(slow, meta=array._meta).sum(), array.max(axis=0), scheduler=pool)
    assert len(frames_alive) == 60 and max(frames_alive) <= 12 * 5
    assert len(counts.packets) == 300


@pytest.mark.parametrize("key", [slice(None), np.s_[[3, 150, 420], 2:], 77])
def test_split_gops_can_be_cloned_and_bound(long_gops, counts, key):
    array, packets_before = va.imread(long_gops, chunks=50)[key], []
    parent = dask.delayed(lambda: packets_before.append(len(counts.packets)))()
    assert np.array_equal(bind(array, parent).compute(), clips.play(long_gops)[key])
    assert packets_before == [0]
    assert np.array_equal(clone(array).compute(), array.compute())


def test_a_single_keyframe_costs_linear_time(tmp_path, counts):
    array = va.imread(clips.write(tmp_path / "one.mp4", 400, gop=1000), chunks=5)
    array.sum().compute(num_workers=2)
    assert array.numblocks[0] == 80 and len(counts.packets) == 400


def test_parts_of_a_gop_are_right_in_any_order(long_gops):
    array = va.imread(long_gops, chunks=50)
    for block in (7, 5, 6, 0, 11):
        assert clips.numbers_of(array.blocks[block].compute()) == list(range(50 * block, 50 * block + 50))


def test_names_are_tokens_of_the_file_and_the_options(clip, tmp_path):
    path = tmp_path / "copy.mp4"
    path.write_bytes(clip.read_bytes())
    name = va.imread(path)[3:50].name
    code = f"import videoarray; print(videoarray.imread({str(path)!r})[3:50].name)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == name
    options = [
        {},
        {"format": "bgr24"},
        {"height": 24},
        {"chunks": "gop"},
        {"errors": "raise"},
        {"rotate": False},
    ]
    names = {va.imread(path, **option)[3:50].name for option in options} | {va.imread(path)[3:51].name}
    clips.write(path, 120, first=1)
    assert len(names | {va.imread(path)[3:50].name}) == len(options) + 2


def test_copies_stay_narrow_and_changes_in_place_are_kept(clip, truth):
    array = va.imread(clip, chunks="gop")
    for twin in (array.copy(), copy.copy(array), copy.deepcopy(array), pickle.loads(pickle.dumps(array))):
        assert twin.name == array.name and len(twin[50].dask) == 1
        np.testing.assert_array_equal(twin[50].compute(), truth[50])
    changed = array.copy()
    changed[50] = 7
    assert (changed[50].compute() == 7).all() and (
        pickle.loads(pickle.dumps(changed))[50].compute() == 7
    ).all()
    np.testing.assert_array_equal(array[50].compute(), truth[50])


def test_dask_can_index_with_its_own_arrays(clip):
    array = va.imread(clip, chunks="gop")
    assert clips.numbers_of(array[da.arange(120, chunks=12) % 50 == 0].compute()) == [0, 50, 100]
