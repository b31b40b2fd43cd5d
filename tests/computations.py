"""Computations with several selections of one video, and the most packets a frame that each may decode."""

import numpy as np


def arenas(x):
    return [
        x[:, y : y + 24, left : left + 16].mean(axis=(1, 2)) for y in (0, 24) for left in range(0, 64, 16)
    ]


def windows(x):
    return [np.stack([x[i : i + 30].mean(axis=0) for i in range(0, len(x) - 29, 15)])]


JOBS = {
    "arenas": (arenas, 1.1),
    "subtraction": (lambda x: [(x[1:] - x[:-1]).sum(axis=(1, 2, 3))], 1.1),
    "diff": (lambda x: [np.diff(x, axis=0).sum(axis=(1, 2, 3))], 1.1),
    "windows": (windows, 1.1),
}
