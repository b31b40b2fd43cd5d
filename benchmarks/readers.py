"""Each reader behind one interface. Libraries are imported on use, so that a process loads only its own."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
from reference import column_maxima, grid
from videos import derived

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SCALED = 224
Frames = Iterator[tuple[int, np.ndarray]]


class Reader:
    """An open video.

    `mode` is "rgb", "gray", "luma", "scaled", "cached" (RGB through a frame cache) or "unindexed" (RGB, with
    nothing kept from an earlier opening). With 0 `threads` the library chooses.
    """

    distribution: str
    modules: tuple[str, ...]  # Imported before any clock starts.
    thread_settings: tuple[int, ...] = (0,)

    def __init__(self, path: Path, mode: str, threads: int):
        self.mode = mode
        self.video = self.open(path, threads)

    def open(self, path: Path, threads: int):
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.video)

    def frame(self, number: int) -> np.ndarray:
        return self.converted(self.video[number])

    def one_by_one(self, numbers: Sequence[int]) -> Frames:
        return ((number, self.frame(number)) for number in numbers)

    def at_once(self, numbers: Sequence[int]) -> Frames:
        return self.one_by_one(sorted(numbers))

    def strided(self, numbers: range) -> Frames:
        return self.one_by_one(numbers)

    def iterated(self, numbers: range) -> Frames:
        return self.one_by_one(numbers)

    def close(self) -> None:
        del self.video

    def converted(self, picture: np.ndarray, order: str = "RGB") -> np.ndarray:
        """Do with OpenCV, the quickest tool at hand, what the reader could not do while decoding."""
        if self.mode not in ("gray", "scaled") and order == "RGB":
            return picture
        import cv2

        if self.mode == "gray":
            return cv2.cvtColor(picture, getattr(cv2, f"COLOR_{order}2GRAY"))
        if self.mode == "scaled" and picture.shape[:2] != (SCALED, SCALED):
            picture = cv2.resize(picture, (SCALED, SCALED))
        return picture if order == "RGB" else cv2.cvtColor(picture, cv2.COLOR_BGR2RGB)


class VideoArray(Reader):
    distribution = "videoarray"
    modules = ("videoarray", "dask.array", "xarray", "zarr", "tqdm")

    def open(self, path, threads):
        import dask

        import videoarray

        if threads:
            dask.config.set({"videoarray.threads": threads, "num_workers": threads})
        options = {
            "rgb": {"format": "rgb24"},
            "unindexed": {"format": "rgb24"},
            "gray": {"format": "gray"},
            "luma": {"format": "luma"},
            "scaled": {"format": "rgb24", "height": SCALED, "width": SCALED},
            "cached": {"format": "rgb24", "frame_cache": True},
        }
        return videoarray.VideoArray(path, **options[self.mode])

    def frame(self, number):
        return self.video[number]

    def at_once(self, numbers):
        return zip(numbers, self.video[list(numbers)], strict=True)

    def strided(self, numbers):
        return zip(numbers, self.video[numbers.start : numbers.stop : numbers.step], strict=True)

    def iterated(self, numbers):
        return zip(numbers, self.video, strict=True)

    def mapped(self, numbers):
        import videoarray

        func = grid if self.mode == "luma" else column_maxima
        result = videoarray.map_frames(func, self.video, progress=False)["result"]
        return zip(numbers, result.values, strict=True)

    def reduced(self, numbers):
        return zip(numbers, column_maxima(self.video.to_dask()).compute(), strict=True)

    def shuffled(self, numbers):
        for frames, batch in self.video.batches(shuffle=True, seed=0):
            yield from zip(frames.tolist(), batch, strict=True)

    def close(self):
        self.video.close()


class Torchcodec(Reader):
    distribution = "torchcodec"
    modules = ("torchcodec.decoders", "torchcodec.transforms")
    thread_settings = (1, 0)

    def open(self, path, threads):
        from torchcodec.decoders import VideoDecoder
        from torchcodec.transforms import Resize

        transforms = [Resize((SCALED, SCALED))] if self.mode == "scaled" else None
        return VideoDecoder(
            path, seek_mode="exact", dimension_order="NHWC", num_ffmpeg_threads=threads, transforms=transforms
        )

    def frame(self, number):
        return self.converted(self.video[number].numpy())

    def at_once(self, numbers):
        return zip(numbers, self.video.get_frames_at(list(numbers)).data.numpy(), strict=True)


class Decord(Reader):
    distribution = "decord2"
    modules = ("decord",)
    thread_settings = (1, 0)

    def open(self, path, threads):
        import decord

        size = {"height": SCALED, "width": SCALED} if self.mode == "scaled" else {}
        return decord.VideoReader(str(path), num_threads=threads, **size)

    def frame(self, number):
        return self.converted(self.video[number].asnumpy())

    def at_once(self, numbers):
        numbers = sorted(numbers)
        return zip(numbers, self.video.get_batch(numbers).asnumpy(), strict=True)

    def iterated(self, numbers):
        return ((number, self.converted(self.video.next().asnumpy())) for number in numbers)


class OpenCV(Reader):
    distribution = "opencv-python-headless"
    modules = ("cv2",)
    thread_settings = (1, 0)
    grab_up_to = 100  # A seek decodes from a keyframe, so short steps forward are cheaper without one.

    def open(self, path, threads):
        import cv2

        self.position = 0
        return cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads])

    def frame(self, number):
        import cv2

        self.video.set(cv2.CAP_PROP_POS_FRAMES, number)
        self.position = number
        return self._ahead(number)

    def at_once(self, numbers):
        return self.strided(sorted(numbers))

    def strided(self, numbers):
        for number in numbers:
            yield number, (self._ahead if number - self.position <= self.grab_up_to else self.frame)(number)

    iterated = strided

    def _ahead(self, number):
        for _ in range(number - self.position):
            self.video.grab()
        self.position = number + 1
        return self.converted(self.video.read()[1], "BGR")


class Pims(Reader):
    distribution = "pims"
    modules = ("pims",)

    def open(self, path, threads):
        import pims

        if self.mode == "unindexed":
            return pims.PyAVReaderIndexed(path)
        # Its table of contents costs a whole decode, which only the rows about opening should wait for.
        toc = derived(
            path, "pims.json", lambda to: to.write_text(json.dumps(pims.PyAVReaderIndexed(path).toc))
        )
        return pims.PyAVReaderIndexed(path, toc=json.loads(toc.read_text()))


class DaskImage(Reader):
    distribution = "dask-image"
    modules = ("dask_image.imread",)

    def open(self, path, threads):
        from dask_image.imread import imread

        return imread(path)

    def reduced(self, numbers):
        import dask

        return zip(numbers, dask.compute(*(column_maxima(self.video[n]) for n in numbers)), strict=True)


class Limit(Reader):
    """Decoding alone, a GOP a core, from packets already in memory. It gives no pictures."""

    distribution = "av"
    modules = ("av",)
    shortest_run = 15  # Packets; shorter GOPs share a decoder.

    def open(self, path, threads):
        self.threads = threads or CORES
        self.container = av.open(path)
        return [packet for packet in self.container.demux(video=0) if packet.size]

    def iterated(self, numbers):
        starts = [0]
        for number, packet in enumerate(self.video):
            if packet.is_keyframe and number - starts[-1] >= self.shortest_run:
                starts.append(number)
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(self._decode, (self.video[a:b] for a, b in pairwise([*starts, None]))))
        return ((number, None) for number in numbers)

    def _decode(self, packets):
        header = self.container.streams.video[0].codec_context
        decoder = av.CodecContext.create(header.name, "r")
        decoder.extradata, decoder.width, decoder.height = header.extradata, header.width, header.height
        decoder.thread_count = 1
        for packet in [*packets, None]:
            decoder.decode(packet)


READERS: dict[str, type[Reader]] = {
    "videoarray": VideoArray,
    "torchcodec": Torchcodec,
    "decord2": Decord,
    "opencv": OpenCV,
    "pims": Pims,
    "dask-image": DaskImage,
    "limit": Limit,
}
