"""The saved index: where it goes, when it is trusted, and what happens when it cannot be."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import clips
import dask
import fsspec
import numpy as np
import pytest
import zarr
from hooks import run_command
from store_files import (
    SEEDS,
    cache_folder,
    cached_bytes,
    cached_sources,
    contents,
    edit_metadata,
    mutate,
    tables_of,
)

import videoarray as va


@pytest.fixture
def path(clip, tmp_path):
    return Path(shutil.copy(clip, tmp_path))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_a_second_open_scans_nothing(tmp_path, counts, name):
    path = clips.write(tmp_path / name, 30)
    first, second = va.VideoArray(path), va.VideoArray(path)
    assert len(counts.scans) == 1
    assert clips.numbers_of(second[::-1]) == list(range(30))[::-1]
    assert second.info == first.info and np.array_equal(second.times, first.times)
    assert os.listdir(tmp_path) == [name]
    assert cached_sources() == cached_sources("indexes") == [str(path)]


def test_index_false_keeps_nothing(path, counts):
    va.VideoArray(path, index=False), va.VideoArray(path, index=False)
    assert len(counts.scans) == 2 and not any(cache_folder().glob("*/*.zarr"))


@pytest.mark.parametrize("place", ["{folder}/deep/down/kept.zarr", "memory://indexes/{name}.zarr"])
def test_the_index_goes_where_it_is_told(path, counts, place):
    place = place.format(folder=path.parent, name=path.parent.name)
    va.VideoArray(path, index=place), va.VideoArray(path, index=place)
    assert len(counts.scans) == 1 and not any(cache_folder().glob("*/*.zarr"))
    filesystem, root = fsspec.url_to_fs(place)
    assert filesystem.exists(f"{root}/zarr.json")


def test_plain_zarr_reads_it(path, tmp_path):
    video = va.VideoArray(path, index=tmp_path / "index.zarr")
    with warnings.catch_warnings(action="error"):
        group = zarr.open(tmp_path / "index.zarr", mode="r")
        arrays = tables_of(group)
    assert len(contents(tmp_path / "index.zarr")) == 3
    assert group.attrs["frame_count"] == 120
    assert group.attrs["keyframes"] == list(range(0, 120, 12)) == arrays["keyframes"].tolist()
    assert np.diff(group.attrs["chunk_boundaries"]).tolist() == list(video.to_dask().chunks[0])
    assert np.array_equal(arrays["times"], video.times)
    spans = zip(arrays["packet_positions"], arrays["packet_positions"] + arrays["packet_sizes"], strict=True)
    assert list(spans) == clips.packet_spans(path)


def test_the_command_writes_sidecars_that_move_with_the_video(path, tmp_path, counts):
    other = clips.write(tmp_path / "other.mkv", 5)
    assert run_command(["index", str(path), str(other)]) == 0
    assert run_command(["cache", "--clear"]) == 0
    (moved := tmp_path / "moved").mkdir()
    for name in ("clip.mp4", "clip.mp4.index.zarr", "other.mkv", "other.mkv.index.zarr"):
        os.rename(tmp_path / name, moved / name)
    assert len(va.VideoArray([moved / "clip.mp4", moved / "other.mkv"])) == 125
    assert len(counts.scans) == 2


def test_the_command_writes_one_index_or_a_folder_of_them(path, tmp_path, counts):
    other = clips.write(tmp_path / "other.mkv", 5)
    assert run_command(["index", str(path), "-o", str(tmp_path / "one.zarr")]) == 0
    assert run_command(["index", str(path), str(other), "-o", str(tmp_path / "all")]) == 0
    assert run_command(["cache", "--clear"]) == 0
    va.VideoArray(path, index=tmp_path / "one.zarr")
    va.VideoArray(other, index=tmp_path / "all")
    va.VideoArray([path, other], index=tmp_path / "all")
    assert len(counts.scans) == 2


def test_a_stale_sidecar_is_replaced(path, counts):
    assert run_command(["index", str(path)]) == 0
    clips.write(path, 9, first=300)
    va.VideoArray(path)
    assert run_command(["cache", "--clear"]) == 0
    assert clips.numbers_of(va.VideoArray(path)) == list(range(300, 309))
    assert len(counts.scans) == 2


@pytest.mark.parametrize("place", [None, "index.zarr"])
@pytest.mark.parametrize("change", ["replaced", "grown", "edited, with the same size and time"])
def test_a_changed_video_is_indexed_again(tmp_path, counts, place, change):
    path, index = tmp_path / "a.h264", place and tmp_path / place
    one, two = (clips.write(path, count, first=first).read_bytes() for count, first in ((20, 0), (9, 500)))
    path.write_bytes(one + two)
    before = path.stat()
    assert len(va.VideoArray(path, index=index)) == 29
    path.write_bytes({"replaced": two, "grown": one + two + one}.get(change, two + one))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(va.VideoArray(path, index=index)[::-1], clips.play(path)[::-1])
    assert len(counts.scans) == 2


def test_a_change_after_opening_is_an_error(path):
    video = va.VideoArray(path, frame_cache=True)
    array, pickled = va.imread(path), pickle.dumps(video)
    video[3]
    clips.write(path, 130, first=300)
    for read in (lambda: video[3], lambda: video[60:70], array[5].compute, lambda: pickle.loads(pickled)[0]):
        with pytest.raises(va.VideoError, match="changed after it was opened"):
            read()


@pytest.mark.parametrize(
    "change", [{"format_version": 3}, {"scanner_version": 0}, {"stream": 1}, {"header": {}}, {"lengths": 7}]
)
def test_an_index_of_another_version_is_rebuilt(path, tmp_path, truth, counts, change):
    va.VideoArray(path, index=(store := tmp_path / "index.zarr"))
    written = contents(store)
    edit_metadata(store, **change)
    assert np.array_equal(va.VideoArray(path, index=store)[77], truth[77])
    assert len(counts.scans) == 2 and contents(store) == written


def test_a_mixture_of_two_indexes_is_rebuilt(tmp_path, counts):
    for name, gop in (("a", 12), ("b", 10)):
        va.VideoArray(clips.write(tmp_path / f"{name}.mp4", 30, gop=gop), index=tmp_path / name)
    shutil.copy(tmp_path / "b/tables/c.0", tmp_path / "a/tables/c.0")
    assert va.VideoArray(tmp_path / "a.mp4", index=tmp_path / "a").keyframes.tolist() == [0, 12, 24]
    assert len(counts.scans) == 3


def test_a_mutated_index_never_gives_a_wrong_frame(tmp_path, counts):
    path, store = clips.write(tmp_path / "a.ts", 30), tmp_path / "index.zarr"
    truth, first = clips.play(path), va.VideoArray(path, index=store)
    written = contents(store)
    for seed in SEEDS:
        mutate(store, written, seed)
        video = va.VideoArray(path, index=store)
        assert video.shape == truth.shape and np.array_equal(video[seed % 30], truth[seed % 30]), seed
        assert video.info == first.info and np.array_equal(video.times, first.times), seed
    assert len(counts.scans) > len(SEEDS) / 3


def test_nothing_is_unpickled(path, tmp_path, truth):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    va.VideoArray(path, index=(store := tmp_path / "index.zarr"))
    for chunk in store.glob("*/c.0"):
        chunk.write_bytes(pickle.dumps(Trap()))
        node = json.loads((chunk.parent / "zarr.json").read_text())
        (chunk.parent / "zarr.json").write_text(json.dumps(node | {"codecs": [{"name": "numcodecs.pickle"}]}))
    assert np.array_equal(va.VideoArray(path, index=store)[40], truth[40])
    assert not (tmp_path / "sprung").exists()


def test_another_store_is_left_untouched(path, tmp_path):
    zarr.create_group(store := tmp_path / "mine.zarr").create_array("times", data=np.arange(5.0))
    before = contents(store)
    with pytest.warns(RuntimeWarning, match="something other than an index"):
        assert len(va.VideoArray(path, index=store)) == 120
    assert run_command(["index", str(path), "-o", str(store)]) == 2
    assert contents(store) == before


def test_a_folder_that_cannot_be_written_costs_only_the_saving(path, tmp_path, truth):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="cannot save the index"):
        assert np.array_equal(va.VideoArray(path, index=tmp_path / "file" / "index")[50], truth[50])

    shutil.rmtree(cache_folder(), ignore_errors=True)
    cache_folder().touch()  # permissions don't bind root, or a folder on Windows
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(va.VideoArray(path)[50], truth[50])


OPEN_TOGETHER = """
import sys, warnings, videoarray as va
warnings.simplefilter("error")
print(flush=True)
for folder in map(str.strip, sys.stdin):
    one, several = va.VideoArray(sys.argv[1], index=folder + "1"), va.VideoArray(sys.argv[1:], index=folder)
    print(len(one), len(several), int(one[77].sum()), flush=True)
"""


def test_many_processes_open_one_new_file(path, tmp_path, truth, counts):
    paths = [path, clips.write(tmp_path / "other.mkv", 5)]
    command, pipe = [sys.executable, "-c", OPEN_TOGETHER, *paths], subprocess.PIPE
    processes = [subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) for _ in range(3)]
    try:
        assert [process.stdout.readline() for process in processes] == ["\n"] * 3
        for number in range(5):
            for process in processes:
                process.stdin.write(f"{tmp_path / str(number)}-\n")
            assert {process.stdout.readline() for process in processes} == {f"120 125 {truth[77].sum()}\n"}
    finally:
        for process in processes:
            process.communicate()
    for number in range(5):
        va.VideoArray(path, index=tmp_path / f"{number}-1")
        va.VideoArray(paths, index=tmp_path / f"{number}-")
    assert not counts.scans
    assert len(list(tmp_path.glob("*-/*.index.zarr"))) == 10


@pytest.mark.small_files
def test_no_index_is_saved_for_a_clip_that_is_quick_to_scan(clip, tmp_path):
    va.VideoArray(clip)
    assert not any(cache_folder().glob("*/*.zarr"))
    va.VideoArray(long := clips.remux(clip, tmp_path / "long.mp4", repeats=10))
    assert cached_sources() == [str(long)]


def test_indexes_count_in_the_limit_and_the_least_used_go_first(clip, tmp_path):
    paths = [shutil.copy(clip, tmp_path / f"{number}.mp4") for number in range(40)]
    with dask.config.set({"videoarray.disk-cache": 60_000}):
        for number, path in enumerate(paths):
            va.VideoArray(path)
            for file in cache_folder().glob(f"indexes/{number}.mp4*/**/*"):
                os.utime(file, (10**9 + number,) * 2)
            va.VideoArray(paths[0])
    assert 20_000 < cached_bytes() <= 60_000
    kept = set(cached_sources())
    assert {str(paths[0]), str(paths[-1])} <= kept and str(paths[1]) not in kept
