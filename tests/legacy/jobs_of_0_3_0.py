"""The jobs in ``fixtures/jobs-of-0.3.0.zip``. Version 0.3.0 ran each, and stopped at a frame of the level 17.

Their hashes are of bytecode, so the archive has a folder for each version of Python. Never change their code.
"""

import functools
import os
import re

import fsspec
import numpy as np
import pandas as pd

import videoarray as va

GAIN, OFFSETS, PATTERN = 2, np.arange(12), re.compile("a+")
TABLE = pd.DataFrame({"weight": np.arange(12.0)})
GENERATOR = np.random.default_rng(0)


def video(name, first):
    frames = b"".join(b"FRAME\n" + bytes([first + at]) * 24 for at in range(12))
    url = f"memory://released-0.3.0/{name}.y4m"
    fsspec.filesystem("memory").pipe_file(url, b"YUV4MPEG2 W6 H4 F25:1 Cmono\n" + frames)
    return url


def levels(batch):
    if os.getenv("STOP_AT") in map(str, batch[:, 0, 0]):
        raise ZeroDivisionError
    return batch[:, 0, 0].astype("i8")


def plain(batch, *, frames):
    return levels(batch) * GAIN + OFFSETS[frames] + TABLE["weight"].values[frames] + len(PATTERN.pattern)


@np.errstate(all="ignore")
def with_objects(batch, scale):
    return scale(levels(batch)) + int(GENERATOR.random() > 1)


class Total:
    def __init__(self):
        self.value = 0


def summed(batch, *, carry):
    rows = carry.value + levels(batch).cumsum()
    carry.value = rows[-1]
    return rows


class Track:
    count = 0


def numbered(batch, *, carry):
    rows = levels(batch) * 0 + Track.count
    Track.count += 1
    return rows


def cameras():
    """The second's path sorts first, so 0.3.0 took its frames' numbers."""
    top, side = va.imread(video("top", 10))[:10], va.imread(video("side", 50))[2:]
    return (np.concatenate([top, side], axis=2).astype("i2") * np.int16(1))[1:]


def run(name, folder):
    options = {"batch_size": 2, "resume": True, "progress": False}
    store, top = os.path.join(folder, f"{name}.zarr"), video("top", 10)
    if name == "videos":
        return va.map_videos(plain, [video("side", 50), top], store, **options)
    func, source, more = {
        "plain": (plain, top, {}),
        "objects": (with_objects, top, {"setup": lambda: functools.partial(np.multiply, 3)}),
        "carry": (summed, top, {"carry": Total}),
        "counter": (numbered, top, {"carry": dict}),
        "cameras": (levels, cameras(), {}),
    }[name]
    return va.map_frames(func, source, store, **options, **more)


NAMES = ["plain", "objects", "carry", "counter", "cameras", "videos"]
