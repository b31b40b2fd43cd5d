"""Whole jobs, each as the manual of each library would write it.

A job gets the library's name, a number of threads for a peer, and its input. It gives the count of items that
it did, and some of its pictures by frame number, or its "result".
"""

import importlib
import multiprocessing
import os
import tempfile
import time
import urllib.request
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

SIDE, PASS_FRAMES, LOOP_FRAMES, WORK_SECONDS = 224, 750, 1000, 0.005
MODULES = {
    "videoarray": ["videoarray", "dask.array", "xarray", "zarr"],
    "own pass": ["videoarray"],
    "torchcodec": ["torchcodec.decoders", "torchcodec.transforms"],
    "decord2": ["decord"],
    "opencv": ["cv2"],
    "pyav": ["av"],
}


def library(name):
    return importlib.import_module(MODULES[name][0])


class Peer:
    """A peer's reader: `one` frame, or `many` in one call."""

    def __init__(self, name, path, threads=0, scaled=False):
        self.name, self.scaled, self.position, own = name, scaled, 0, library(name)
        if name == "torchcodec":
            resize = (
                [importlib.import_module("torchcodec.transforms").Resize((SIDE, SIDE))] if scaled else None
            )
            self.video = own.VideoDecoder(
                path, dimension_order="NHWC", num_ffmpeg_threads=threads, transforms=resize
            )
            self.length, self.fps = len(self.video), self.video.metadata.average_fps
        elif name == "decord2":
            self.video = own.VideoReader(
                str(path), num_threads=threads, **{"height": SIDE, "width": SIDE} if scaled else {}
            )
            self.length, self.fps = len(self.video), self.video.get_avg_fps()
        else:
            self.video = own.VideoCapture(str(path), own.CAP_FFMPEG, [own.CAP_PROP_N_THREADS, threads])
            self.length, self.fps = (
                int(self.video.get(own.CAP_PROP_FRAME_COUNT)),
                self.video.get(own.CAP_PROP_FPS),
            )

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        if self.name != "opencv":
            return self.video[number].numpy() if self.name == "torchcodec" else self.video[number].asnumpy()
        cv2 = library("opencv")
        if not 0 <= number - self.position <= 100:  # a seek decodes from a keyframe
            self.video.set(cv2.CAP_PROP_POS_FRAMES, number)
            self.position = number
        for _ in range(number - self.position):
            self.video.grab()
        picture, self.position = self.video.read()[1], number + 1
        return cv2.cvtColor(cv2.resize(picture, (SIDE, SIDE)) if self.scaled else picture, cv2.COLOR_BGR2RGB)

    def __iter__(self):
        if self.name == "decord2":
            return (self.video.next().asnumpy() for _ in range(self.length))
        return (self[number] for number in range(self.length))

    def many(self, numbers):
        if self.name == "torchcodec":
            return self.video.get_frames_at(numbers).data.numpy()
        if self.name == "decord2":
            return self.video.get_batch(numbers).asnumpy()
        return np.stack([self[number] for number in numbers])


def opened(name, path, threads=0):
    return library(name).VideoArray(path) if name in ("videoarray", "own pass") else Peer(name, path, threads)


def _shuffled(name, threads, path, clip, peer_calls):
    """A whole epoch. A peer does a few calls on each of its `threads`, as a DataLoader's workers would."""
    if name == "videoarray":
        count, video = 0, library(name).VideoArray(path, height=SIDE, width=SIDE)
        for frames, batch in video.batches(8 if clip else 32, clip=clip, shuffle=True, seed=0):  # noqa: B007
            count += len(batch)
        return count, dict(zip(frames.ravel()[:4].tolist(), batch.reshape(-1, SIDE, SIDE, 3), strict=False))

    def work(seed):
        video, random = Peer(name, path, 1, scaled=True), np.random.default_rng(seed)
        start = time.perf_counter()  # opening is paid once in many calls
        for _ in range(peer_calls):
            numbers = (
                random.integers(len(video) - 64) + 4 * np.arange(16)
                if clip
                else np.sort(random.choice(len(video), 32))
            )
            batch = video.many(numbers.tolist())
        return time.perf_counter() - start, {int(numbers[-1]): batch[-1]}

    with ThreadPoolExecutor(threads) as pool:
        seconds, pictures = zip(*pool.map(work, range(threads)), strict=True)
    return threads * peer_calls * (1 if clip else 32), pictures[0], np.mean(seconds)


def shuffled_frames(name, threads, path):
    return _shuffled(name, threads, path, None, 1)


def shuffled_clips(name, threads, path):
    return _shuffled(name, threads, path, (16, 4), 8)


def _embed(batch):
    return batch[:, ::8, ::8].mean(axis=(1, 2, 3))


def many_clips(name, threads, sources):
    def work(source):
        if name == "torchcodec" and source.startswith("http"):  # given the URL, it fails after its scan
            with urllib.request.urlopen(source) as reply:
                source = reply.read()
        video = Peer(name, source, 1, scaled=True)
        return _embed(video.many(list(range(0, len(video), round(video.fps)))))

    if name == "videoarray":
        rows = (
            library(name)
            .map_videos(_embed, sources, fps=1, height=SIDE, width=SIDE, progress=False)["result"]
            .values
        )
    else:
        with ThreadPoolExecutor(threads) as pool:
            rows = np.concatenate(list(pool.map(work, sources)))
    return len(sources), {"result": rows}


def first_opens(name, threads, sources):
    """The length and the size of each file, which no process has opened before."""

    def shape(source):
        video = opened(name, source, threads)
        if name == "videoarray":
            return video.shape[:3]
        cv2 = library(name)
        return len(video), *map(video.video.get, (cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH))

    return len(sources), {"result": np.array([shape(source) for source in sources])}


class PeerClips:
    """The dataset that a peer's user writes. It has the starts of videoarray's, so that results compare."""

    def __init__(self, name, threads, sources):
        self.name, self.threads, self.sources, self.epoch = (
            name,
            threads,
            sources,
            multiprocessing.RawValue("i"),
        )

    def set_epoch(self, epoch):
        self.epoch.value = epoch

    def __len__(self):
        return len(self.sources)

    def __getitem__(self, at):
        video = Peer(self.name, self.sources[at], self.threads, scaled=True)
        start = np.random.default_rng([0, self.epoch.value, at]).integers(max(1, len(video) - 60))
        return {"pixels": video.many(np.minimum(start + 4 * np.arange(16), len(video) - 1).tolist())}


def first_epoch(name, threads, sources, epochs=1):
    """A DataLoader with a persistent worker a core. The last epoch is timed."""
    from torch.utils.data import DataLoader

    start, sources = time.perf_counter(), sources[:200]
    if name == "videoarray":
        dataset = library(name).Clips(sources, (16, 4), height=SIDE, width=SIDE)
    else:
        dataset = PeerClips(name, threads, sources)
    loader = DataLoader(dataset, 4, num_workers=os.cpu_count(), persistent_workers=True)
    for epoch in range(epochs):
        start = time.perf_counter() if epoch else start
        dataset.set_epoch(epoch)
        rows = np.concatenate([_embed(batch["pixels"].numpy()[:, -1]) for batch in loader])
    return len(sources), {"result": rows}, time.perf_counter() - start


def later_epoch(name, threads, sources):
    return first_epoch(name, threads, sources, 2)


def random_frames(name, threads, path, count=1):
    video = opened(name, path, threads)
    start = time.perf_counter()
    for first in (firsts := np.random.default_rng(0).integers(len(video) - count, size=400).tolist()):
        numbers = list(range(first, first + count))
        if count == 1:
            picture = video[first]
        else:
            picture = (video[numbers] if name == "videoarray" else video.many(numbers))[-1]
    return len(firsts), {numbers[-1]: picture}, time.perf_counter() - start


def random_windows(name, threads, path):
    return random_frames(name, threads, path, 3)


def sampled_on_a_cluster(name, threads, sources):
    """Workers have imported the library before the clock starts."""
    from distributed import Client

    def work(source):
        video = Peer(name, source, threads, scaled=True)
        return _embed(video.many(((2 * np.arange(8) + 1) * len(video) // 16).tolist()))

    with Client(host="127.0.0.1", threads_per_worker=1, dashboard_address=None) as client:
        client.run(lambda: [importlib.import_module(module).__name__ for module in MODULES[name]])
        start, sources = time.perf_counter(), sources[:200]
        if name == "videoarray":
            options = {"height": SIDE, "width": SIDE, "progress": False}
            rows = library(name).map_videos(_embed, sources, count=8, **options)["result"].values
        else:
            rows = np.concatenate(client.gather(client.map(work, sources)))
        return len(sources), {"result": rows}, time.perf_counter() - start


def tracker(name, threads, path, rounds=0, **options):
    """Each frame's distance from the mean of the last 25, after some `rounds` of work that frees the GIL."""

    def follow(batch, *, carry):
        rows = []
        for frame in batch:
            carry.append(frame[::8, ::8].astype("f4"))
            for _ in range(rounds):
                zlib.compress(frame[:128])
            rows.append(abs(carry[-1] - sum(carry) / len(carry)).mean())
        return rows

    video, make = opened(name, path), lambda: deque(maxlen=25)
    if name == "videoarray":
        with tempfile.TemporaryDirectory() as folder:
            found = library(name).map_frames(follow, video, folder, carry=make, progress=False, **options)
            rows = found["result"].values
    else:
        carry = make()
        rows = np.concatenate([follow(batch, carry=carry) for _, batch in video.batches()])
    return len(video), {"result": rows}


def slow_tracker(name, threads, path):
    return tracker(name, threads, path, 4, warmup=25)


def _spread(name, threads, path):
    numbers = np.linspace(0, len(video := opened(name, path, threads)) - 1, 100).astype(int).tolist()
    return video[numbers] if name == "videoarray" else video.many(numbers)


def spread_frames(name, threads, path):
    return 1, {0: _spread(name, threads, path)[0].copy()}


def background(name, threads, path):
    return 1, {"result": np.median(_spread(name, threads, path), axis=0, overwrite_input=True)}


def jumps(name, threads, path):
    def moving(frames):
        return abs(frames.astype("f4") - first) > 20

    first = (video := opened(name, path, threads))[0].astype("f4")
    layer = moving(video.to_dask()) if name == "videoarray" else None
    numbers = (
        np.array([6, 1, 5, 3, 0, 4, 2, 1]) * 250 + np.array([4, 12, 1, 9, 7, 15, 3, 13]) * 250 // 16
    ) % len(video)
    start = time.perf_counter()
    shown = [moving(video[i]) if layer is None else layer[i].compute() for i in numbers.tolist()]
    seconds = time.perf_counter() - start
    return len(shown), {"result": 255 * np.mean(shown, axis=(1, 2, 3))}, seconds


def arenas(name, threads, path):
    video = opened(name, path)
    height, width = video.shape[1] // 2, video.shape[2] // 4
    crops = [
        np.s_[..., y * height : (y + 1) * height, x * width : (x + 1) * width, :]
        for y in range(2)
        for x in range(4)
    ]
    if name == "videoarray":
        x = video.to_dask()
        rows = np.transpose(
            importlib.import_module("dask").compute(*(x[crop].mean(axis=(1, 2, 3)) for crop in crops))
        )
    else:
        rows = np.array([[frame[crop].mean() for crop in crops] for frame in video])
    return len(video), {"result": rows}


def differences(name, threads, path):
    video = opened(name, path)
    if name == "videoarray":
        x = video.to_dask().astype("i2")
        return len(video), {"result": abs(x[1:] - x[:-1]).mean(axis=(1, 2, 3)).compute()}
    frames, rows = (frame.astype("i2") for frame in video), []
    before = next(frames)
    for frame in frames:
        rows.append(abs(frame - before).mean())
        before = frame
    return len(video), {"result": np.array(rows)}


def _passing(frames, seconds, count=PASS_FRAMES):
    start = time.perf_counter()
    for _, frame in zip(range(count), frames, strict=False):  # noqa: B007
        if seconds:
            time.sleep(seconds)  # as a model on a GPU would
    return count, {count - 1: frame}, time.perf_counter() - start


def loop(name, threads, path, seconds=0):
    """As in a session: random frames, a list of them and some steps back come first, on the same object."""
    video = opened(name, path, threads)
    numbers = np.random.default_rng(0).integers(len(video), size=6).tolist()
    for number in numbers[:3]:
        video[number]
    video[numbers[3:]] if name == "videoarray" else video.many(numbers[3:])
    for number in range(280, 270, -1):
        video[number]
    return _passing((video[i] for i in range(LOOP_FRAMES)), seconds, LOOP_FRAMES)


def loop_with_work(name, threads, path):
    return loop(name, threads, path, WORK_SECONDS)


def iteration_with_work(name, threads, path):
    return _passing(opened(name, path, threads), WORK_SECONDS)


def first_frame(name, threads, path):
    return 1, {0: opened(name, path, threads)[0]}


def read_draw_write(name, threads, path, lazy=True):
    def draw(frame):
        frame[..., :8, :, :] = 255
        return frame

    av = library("pyav")
    target = Path(path).with_name(f"drawn-by-{name}.mp4")
    start = time.perf_counter()
    if name == "videoarray":
        video = opened(name, path)
        frames = library(name).apply(draw, video) if lazy else map(draw, video)
        library(name).imwrite(target, frames, times=video.times, overwrite=True, progress=False)
    else:
        with (
            av.open(path) as source,
            av.open(target, "w", container_options={"movflags": "faststart"}) as out,
        ):
            old = source.streams.video[0]
            new = out.add_stream("libx264", old.guessed_rate, {"crf": "18", "x264-params": "scenecut=0"})
            new.height, new.width, new.codec_context.gop_size = (
                old.height,
                old.width,
                round(float(old.guessed_rate)),
            )
            old.thread_type = new.codec_context.thread_type = "AUTO"
            for frame in source.decode(old):
                out.mux(
                    new.encode(av.VideoFrame.from_ndarray(draw(frame.to_ndarray(format="rgb24")), "rgb24"))
                )
            out.mux(new.encode())
    seconds = time.perf_counter() - start
    with av.open(target) as written:
        levels = [frame.to_ndarray(format="rgb24", height=8, width=8) for frame in written.decode(video=0)]
    return len(levels), {"result": np.array(levels)}, seconds


def read_draw_write_in_a_loop(name, threads, path):
    return read_draw_write(name, threads, path, lazy=False)
