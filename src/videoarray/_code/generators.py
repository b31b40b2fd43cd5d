"""Set random generators back, so that a function draws the same numbers again."""

import copy
import random
import secrets
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np


def rewinder(objects: Iterable[Any]) -> Callable[[], None]:
    """A function that gives their present states to the generators among the objects, and to the shared ones.

    Those are Python's, NumPy's, torch's and OpenCV's. OpenCV's cannot be read, so it gets a new seed.
    """
    steps: list[Callable[[], object]] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
    ]
    if "cv2" in sys.modules:
        steps.append(partial(sys.modules["cv2"].setRNGSeed, secrets.randbits(31)))
        steps[-1]()
    torch = sys.modules.get("torch")
    if torch:
        objects = [*objects, torch.default_generator, *torch.cuda.default_generators]
    for value in objects:
        kind = type(value)
        if kind is random.Random:
            steps.append(partial(value.setstate, value.getstate()))
        elif issubclass(kind, np.random.RandomState) or (torch and kind is torch.Generator):
            steps.append(partial(value.set_state, value.get_state()))
        elif issubclass(kind, np.random.Generator):
            steps.append(partial(_set_back, value.bit_generator, copy.deepcopy(value.bit_generator)))

    def rewind() -> None:
        for step in steps:
            step()

    return rewind


def _set_back(generator: np.random.BitGenerator, earlier: np.random.BitGenerator) -> None:
    """Its `state` alone would leave out how many generators it has spawned."""
    generator.__setstate__(copy.deepcopy(earlier).__getstate__())  # type: ignore[attr-defined]
