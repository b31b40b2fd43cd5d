"""The rows of the table: what is read, by whom, and how fast videoarray should be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from videos import Video

PEERS = ("torchcodec", "decord2", "opencv", "pims")
FASTEST = "fastest peer"


@dataclass(frozen=True)
class Work:
    """One way of reading. Rows that share a work share its trials."""

    method: str  # A method of the readers, or "cold" or "open", which the stopwatch arranges itself.
    numbers: Callable[[Video], Sequence[int]]
    mode: str = "rgb"
    on: str = "excerpt"  # Or "video", or "tenfold": the video ten times over.
    workers: int = 0  # Cores to use; 0 for all, with default settings.
    primed: bool = False  # Whether an unmeasured run comes first, to fill the caches on disk.


@dataclass(frozen=True)
class Row:
    title: str
    work: Work
    targets: dict[str, float | None]  # How many times faster than each rival it should be, if that is set.
    peers: tuple[str, ...] = PEERS
    peer_work: Work | None = None  # Where peers have no such feature, the nearest thing they do.
    others: dict[str, Work] = field(default_factory=dict)  # Shown beside the peers, never as the fastest.


def scattered(video: Video) -> list[int]:
    """Frames in random GOPs at evenly spread depths, so that a few cost what many random ones would."""
    edges = [*video.keyframes, video.frames]
    depths = np.array([4, 12, 1, 9, 7, 15, 3, 13]) / 16
    gops = np.random.default_rng(0).permutation(len(video.keyframes))
    picks = zip(np.resize(gops, len(depths)), depths, strict=True)
    return [int(edges[gop] + depth * (edges[gop + 1] - edges[gop])) for gop, depth in picks]


def random_64(video: Video) -> list[int]:
    return np.random.default_rng(0).permutation(video.frames)[:64].tolist()


def backwards(video: Video) -> range:
    """250 steps back from the middle of a GOP in the middle of the video."""
    edges = [*video.keyframes, video.frames]
    gop = len(video.keyframes) // 2
    start = (edges[gop] + edges[gop + 1]) // 2
    return range(start, max(start - 250, -1), -1)


def every_10th(video: Video) -> range:
    return range(0, video.frames, 10)


def everything(video: Video) -> range:
    return range(video.frames)


_COLD = Work("cold", scattered, on="video")
_RGB = Work("iterated", everything)
_REDUCED = Work("reduced", everything)
_FIRST_OPEN = Work("open", scattered, "unindexed", on="video")
ROWS = {
    "random": Row("One random frame, nothing cached", _COLD, {FASTEST: 1.5}),
    "batch": Row("64 random frames in one call", Work("at_once", random_64, on="video"), {FASTEST: 1.5}),
    "back": Row("Stepping back across GOPs", Work("one_by_one", backwards, on="video"), {FASTEST: 20}),
    "stride": Row("Every 10th frame", Work("strided", every_10th), {FASTEST: None}),
    "rgb": Row("Whole video in RGB, iterating", _RGB, {FASTEST: 1}, others={"limit": _RGB}),
    "map": Row("Whole video in RGB, `map_frames`", Work("mapped", everything), {FASTEST: 1}, peer_work=_RGB),
    "dask": Row(
        "Whole video in RGB, dask reduction",
        _REDUCED,
        {FASTEST: 1, "dask-image": 20},
        peer_work=_RGB,
        others={"dask-image": _REDUCED},
    ),
    "gray": Row("Whole video in gray", Work("iterated", everything, "gray"), {FASTEST: 1.3}),
    "scaled": Row("Whole video at 224 x 224", Work("iterated", everything, "scaled"), {FASTEST: None}),
    "luma": Row(
        'Whole video as `"luma"`, iterating',
        Work("iterated", everything, "luma"),
        {"limit": None},
        peers=(),
        others={"limit": _RGB},
    ),
    "luma-map": Row(
        'Whole video as `"luma"`, `map_frames`',
        Work("mapped", everything, "luma"),
        {"limit": None},
        peers=(),
        others={"limit": _RGB},
    ),
    "cached": Row(
        "Random frame from a warm Zarr cache",
        Work("cold", scattered, "cached", on="video", primed=True),
        {FASTEST: 50},
        peer_work=_COLD,
    ),
}
OPEN_ROWS = {
    "open": Row(
        "First open",
        _FIRST_OPEN,
        {"torchcodec": 1, "pims": 100},
        peers=(),
        others=dict.fromkeys(("torchcodec", "decord2", "pims"), _FIRST_OPEN),
    ),
    "reopen": Row(
        "Second open",
        Work("open", scattered, on="video", primed=True),
        {"torchcodec": 5},
        peers=(),
        others={"torchcodec": _FIRST_OPEN},
    ),
}
MEMORY_ROWS = {"memory": "iterated", "memory-map": "mapped", "memory-dask": "reduced"}
ALL_ROWS = (*ROWS, *MEMORY_ROWS, *OPEN_ROWS)
KIND_ROWS = ("random", "rgb")


def memory_works(name: str) -> list[Work]:
    return [Work(MEMORY_ROWS[name], everything, on=on, workers=2) for on in ("video", "tenfold")]
