"""Each way through a video with 64 cores: its threads, its memory and its packets."""

import threading
import tracemalloc

import clips
import dask
import hooks
import psutil
import pytest

import videoarray as va

CORES, FRAMES, LOOK_AHEAD = 64, 960, 2**24


def corner(batch):
    return batch[:, 0, 0]


# The work, and the most frames that it may hold: its room or a batch a core, and a little for each thread.
WAYS = {
    "iteration": (lambda video, out: sum(1 for _ in video), 150),
    "loop": (lambda video, out: [video[i].shape for i in range(len(video))], 40),
    "batches": (lambda video, out: sum(1 for _ in video.batches(8)), 200),
    "shuffle": (lambda video, out: sum(1 for _ in video.batches(8, shuffle=True)), 300),
    "check": (lambda video, out: video.check(progress=False), 40),
    "map_frames": (lambda video, out: va.map_frames(corner, video, batch_size=2, progress=False), 4 * CORES),
    "map_videos": (
        lambda video, out: va.map_videos(corner, video.locate(0)[0], batch_size=2, progress=False),
        8 * CORES,
    ),
    "imwrite": (lambda video, out: va.imwrite(out / "a.mp4", video, crf=51, progress=False), 150),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    gop = clips.write((folder := tmp_path_factory.mktemp("cores")) / "gop.mp4", 12, size=(240, 320))
    return clips.remux(gop, folder / "a.mp4", repeats=FRAMES // 12)


@pytest.mark.parametrize("way", WAYS)
def test_threads_memory_and_packets_stay_bounded(path, tmp_path, monkeypatch, counts, way):
    hooks.set_cores(monkeypatch, CORES)
    (work, most_frames), video, process = WAYS[way], va.VideoArray(path), psutil.Process()
    va.map_frames(corner, video, frames=[0], progress=False)  # for the imports
    threads, lock = [process.num_threads()], threading.Lock()

    def watched(decoder, packet):
        with lock:
            threads.append(process.num_threads() if len(threads) % 16 == 0 else 0)

    hooks.watch(monkeypatch, "packet", watched)
    counts.packets.clear(), tracemalloc.start()
    try:
        with dask.config.set({"videoarray.look-ahead": LOOK_AHEAD, "videoarray.shuffle-buffer": LOOK_AHEAD}):
            work(video, tmp_path)
        held = tracemalloc.get_traced_memory()[1] / video[0].nbytes
    finally:
        hooks.stop_tracing_memory()
    assert held < most_frames and max(threads) - threads[0] < 3 * CORES
    assert FRAMES <= len(counts.packets) < 1.15 * FRAMES
