"""The frame cache: decoded once, served to anyone, and never wrong."""

import errno
import io
import os
import pickle
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import clips
import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from hooks import go_cold, run_command
from store_files import SEEDS, cache_folder, cached_bytes, contents, mutate

import videoarray as va

FRAME_BYTES = 48 * 64 * 3


@pytest.fixture
def store(tmp_path):
    return tmp_path / "frames.zarr"


def cached(store):
    return sorted(int(path.name.split(".")[1]) for path in Path(store).glob("frames/c.*"))


def user_stores():
    return list(cache_folder().glob("frames/*.zarr"))


def test_frames_are_decoded_once_and_served_in_any_order(clip, truth, store, counts):
    video = va.VideoArray(clip, frame_cache=store)
    assert np.array_equal(video[50], truth[50]) and cached(store) == [50]
    assert np.array_equal(video.to_dask("gop").compute(), truth)
    go_cold()
    counts.packets.clear()
    order = np.random.default_rng(0).permutation(120)
    again = pickle.loads(pickle.dumps(video))
    assert np.array_equal([again[i] for i in order], truth[order])
    assert np.array_equal(va.imread(clip, frame_cache=store)[::-3, 5:9].compute(), truth[::-3, 5:9])
    assert np.array_equal(list(again), truth)
    assert not counts.packets


def test_a_crop_caches_the_whole_frame_and_results_are_the_users_own(clip, truth, store):
    video = va.VideoArray(clip, frame_cache=store)
    video[7, :5, :5]
    video[7][:] = 0
    assert cached(store) == [7] and np.array_equal(video[7], truth[7])


def test_the_store_holds_the_index(clip, store, counts):
    va.VideoArray(clip, frame_cache=store)
    assert run_command(["cache", "--clear"]) == 0
    va.VideoArray(clip, frame_cache=store)
    assert len(counts.scans) == 1


@pytest.mark.parametrize("options", [[], ["--format", "gray16", "--height", "24"]])
def test_a_full_store_opens_with_plain_zarr_and_xarray(clip, store, options):
    assert run_command(["cache", str(clip), str(store), *options]) == 0
    video = va.VideoArray(clip, **({"format": "gray16", "height": 24} if options else {}))
    with warnings.catch_warnings(action="error"):
        group, dataset = zarr.open(store, mode="r"), xr.open_zarr(store)
        assert np.array_equal(group["frames"][:], video[:])
        assert np.array_equal(group["time"][:], video.times)
        assert dataset.frames.dims == ("time", "y", "x", "channel")[: video.ndim]
        assert dataset.frames.dtype == video.dtype and np.array_equal(dataset.frames, video[:])
        assert np.array_equal(dataset.time, video.times)
        (index,) = group["index"].group_values()
        seen = {name for name, _ in group.members(max_depth=None)}
        assert seen == {path.parent.relative_to(store).as_posix() for path in store.glob("*/**/zarr.json")}
    assert index.attrs["keyframes"] == video.keyframes.tolist()


def test_segments_and_given_timestamps(tmp_path, store):
    paths = [clips.write(tmp_path / f"{first}.mp4", 5, first=first) for first in (0, 5)]
    va.VideoArray(paths, frame_cache=store)[:]
    va.VideoArray(paths, frame_cache=store, timestamps=np.arange(10) ** 2)
    dataset = xr.open_zarr(store)
    assert clips.numbers_of(dataset.frames.values) == list(range(10))
    assert dataset.time.values.tolist() == [i**2 for i in range(10)]
    with pytest.raises(va.VideoError, match="another video"):
        va.VideoArray(paths[::-1], frame_cache=store)


def test_the_command_shows_progress_and_carries_on(clip, store, counts, capsys):
    va.VideoArray(clip, frame_cache=store)[:96]
    go_cold()
    counts.packets.clear()
    assert run_command(["cache", str(clip), str(store)]) == 0
    assert 24 <= len(counts.packets) < 30
    shown = capsys.readouterr()
    assert "96/120" in shown.err and "120 of 120 frames cached" in shown.out


def test_a_black_frame_is_not_a_missing_one(tmp_path, store, counts):
    (path := tmp_path / "black.y4m").write_bytes(
        b"YUV4MPEG2 W16 H16 F30:1 Cmono\n" + 3 * (b"FRAME\n" + bytes(256))
    )
    va.VideoArray(path, frame_cache=store)[:]
    go_cold()
    counts.packets.clear()
    assert not va.VideoArray(path, frame_cache=store)[:].any()
    assert cached(store) == [0, 1, 2] and not counts.packets


def test_a_damaged_frame_is_never_cached(clip, tmp_path, store, truth, capsys):
    path = Path(shutil.copy(clip, tmp_path))
    clips.overwrite(path, *clips.packet_spans(path)[41])
    damaged = va.VideoArray(path).check().damaged.tolist()
    with pytest.warns(va.DecodeWarning):
        va.VideoArray(path, frame_cache=store)[:]
    good = sorted(set(range(120)) - set(damaged))
    assert damaged and cached(store) == good
    strict = va.VideoArray(path, frame_cache=store, errors="raise")
    assert np.array_equal(strict[good], truth[good])
    with pytest.raises(va.DecodeError):
        strict[damaged[0]]
    assert run_command(["cache", str(path), str(store)]) == 1
    assert "left out" in capsys.readouterr().out and cached(store) == good


@pytest.mark.parametrize("other", ["video", {"format": "bgr24"}, {"width": 32}, {"rotate": False}])
def test_frames_of_another_video_or_options_are_never_served(clip, tmp_path, store, other):
    path = Path(shutil.copy(clip, tmp_path))
    for place in (store, True):
        va.VideoArray(path, frame_cache=place)[:5]
    before, options = contents(store), {} if other == "video" else other
    if other == "video":
        clips.write(path, 120, first=500)
    with pytest.raises(va.VideoError, match="another video, version or options"):
        va.VideoArray(path, frame_cache=store, **options)
    assert contents(store) == before
    expected = va.VideoArray(path, **options)[:5]
    assert np.array_equal(va.VideoArray(path, frame_cache=True, **options)[:5], expected)


def test_a_store_that_goes_to_another_video_is_not_written_to(clip, tmp_path, store):
    with dask.config.set({"videoarray.threads": 1}):
        frames = iter(video := va.VideoArray(clip, frame_cache=store))
        next(frames)
    shutil.rmtree(store)
    other = va.VideoArray(clips.write(tmp_path / "b.mp4", 20, first=500), frame_cache=store)
    for read in (lambda: list(frames), lambda: video[50]):
        with pytest.raises(va.VideoError, match="another video"):
            read()
    assert clips.numbers_of(other) == list(range(500, 520))


@pytest.mark.parametrize("kind", ["array", "group", "version 2", "folder", "file", "index"])
def test_a_store_that_holds_something_else_is_refused_untouched(clip, tmp_path, store, kind):
    {
        "array": lambda: zarr.create_array(store, data=np.arange(4)),
        "group": lambda: zarr.create_group(store).create_array("frames", data=np.arange(4)),
        "version 2": lambda: zarr.create_group(store, zarr_format=2),
        "folder": lambda: store.mkdir() or (store / "notes.txt").write_text("mine"),
        "file": lambda: store.write_text("mine"),
        "index": lambda: va.VideoArray(clip, index=store),
    }[kind]()
    before = contents(tmp_path)
    with pytest.raises(va.VideoError, match="left untouched"):
        va.VideoArray(clip, frame_cache=store)
    assert run_command(["cache", str(clip), str(store)]) == 2
    assert contents(tmp_path) == before


def test_a_mutated_store_never_gives_a_wrong_frame(tmp_path, store):
    path, refused = clips.write(tmp_path / "a.mp4", 16), 0
    truth = va.VideoArray(path, frame_cache=store)[:]
    written = contents(store)
    for seed in SEEDS:
        mutate(store, written, seed)
        try:
            video = va.VideoArray(path, frame_cache=store, index=False if seed % 2 else None)
        except va.VideoError:
            assert contents(store).get("zarr.json") != written["zarr.json"], seed
            refused += 1
            continue
        assert np.array_equal(video[:], truth), seed
        mended = contents(store)
        assert all(mended[name] == written[name] for name in written if name.startswith("frames/c.")), seed
    assert 0 < refused < len(SEEDS) / 2


def test_a_file_that_a_reader_holds_is_replaced_a_moment_later(clip, store, monkeypatch):
    video, real, refusals = va.VideoArray(clip, frame_cache=store), os.replace, [PermissionError] * 2

    def as_on_windows(*paths):
        if refusals:
            raise refusals.pop()
        real(*paths)

    monkeypatch.setattr(os, "replace", as_on_windows)
    video[5]
    assert cached(store) == [5] and not refusals


WRITE = """
import sys, warnings, numpy, videoarray as va
warnings.simplefilter("error")
print(flush=True)
video = va.VideoArray(sys.argv[1], frame_cache=input())
for gop in numpy.random.default_rng(int(sys.argv[2])).permutation(10):
    video[12 * gop : 12 * gop + 12]
"""


def test_concurrent_writers_lose_nothing_when_one_is_killed(clip, truth, store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    writers = [subprocess.Popen([sys.executable, "-c", WRITE, clip, str(i)], **pipes) for i in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(f"{store}\n")
    while len(cached(store)) < 20 and writers[0].poll() is None:
        time.sleep(0.001)
    writers[0].kill()
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers[1:]] == [0, 0]
    assert np.array_equal(xr.open_zarr(store).frames, truth)


DIE_AT_EACH_STEP = """
import itertools, os, signal, sys, videoarray as va
va.VideoArray(sys.argv[1])
for step in itertools.count():
    if not (child := os.fork()):
        steps = itertools.count()
        def die(event, arguments):
            if event in ("os.mkdir", "os.link", "os.rename", "os.remove") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        va.VideoArray(sys.argv[1], frame_cache=f"{sys.argv[2]}/{step}.zarr")[:]
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and SIGKILL")
def test_kill_at_every_step_leaves_a_store_that_can_be_finished(tmp_path):
    path = clips.write(tmp_path / "a.mp4", 3)
    subprocess.run([sys.executable, "-c", DIE_AT_EACH_STEP, path, tmp_path], check=True)
    stores, truth = sorted(tmp_path.glob("*.zarr")), clips.play(path)
    assert len(stores) > 20 and any(tmp_path.rglob("*.partial"))
    finished = []
    for store in stores:
        assert np.array_equal(va.VideoArray(path, frame_cache=store)[:], truth)
        finished.append({name: data for name, data in contents(store).items() if ".partial" not in name})
    assert all(files == finished[0] for files in finished)
    assert np.array_equal(xr.open_zarr(stores[0]).frames, truth)


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_full_disk_warns_and_reading_goes_on(clip, truth, store, monkeypatch, room):
    class Filling(io.FileIO):
        def write(self, data):
            used = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
            if super().write(bytes(data)[: max(0, room - used)]) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return len(data)

    with monkeypatch.context() as disk, dask.config.set({"videoarray.threads": 1}):
        disk.setattr("videoarray._io.files.open", lambda path, mode, **_: Filling(path, mode), raising=False)
        with pytest.warns(RuntimeWarning, match="cannot write the frame cache .No space"):
            assert np.array_equal(va.VideoArray(clip, frame_cache=store)[:], truth)
        with warnings.catch_warnings(action="ignore"):
            assert run_command(["cache", str(clip), str(store)]) == 2
    assert len(cached(store)) < 12 and not any(store.rglob("*.partial"))
    assert run_command(["cache", str(clip), str(store)]) == 0
    assert np.array_equal(xr.open_zarr(store).frames, truth)


def test_the_users_folder_keeps_to_its_limit_by_dropping_the_least_used(clip, truth):
    most = 40 * FRAME_BYTES
    with dask.config.set({"videoarray.disk-cache": most}):
        video = va.VideoArray(clip, frame_cache=True)
        video[:20]
        (store,) = user_stores()
        for path in store.glob("frames/c.*"):
            os.utime(path, (10**9, 10**9))
        video[3]
        assert np.array_equal(video[60:85], truth[60:85])
        assert {3, *range(60, 85)} <= set(cached(store)) and len(cached(store)) < 40
        assert np.array_equal(va.VideoArray(clip, frame_cache=True, format="bgr24")[:], truth[..., ::-1])
        assert np.array_equal(video[:], truth)
        assert most / 2 < cached_bytes("frames") <= most
        assert run_command(["cache", str(clip)]) == 2


def test_a_limit_below_one_frame_caches_nothing(clip, truth):
    with dask.config.set({"videoarray.disk-cache": 0}):
        assert np.array_equal(va.VideoArray(clip, frame_cache=True)[:5], truth[:5])
    assert cached(*user_stores()) == []


def test_the_command_lists_and_clears_the_users_folder(clip, truth, capsys):
    video = va.VideoArray(clip, frame_cache=True)
    assert run_command(["cache", str(clip)]) == 0
    capsys.readouterr()
    assert run_command(["cache", "--list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if str(clip) in line] == ["frames", "indexes"]
    assert run_command(["cache", "--clear"]) == 0 and not any(cache_folder().glob("*/*.zarr"))
    assert np.array_equal(video[9], truth[9]) and cached(*user_stores()) == [9]
