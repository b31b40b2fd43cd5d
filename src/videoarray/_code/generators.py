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
    """Save the present states of random generators, and return a function that restores them.

    It covers the generators among `objects`, and the global ones of Python, NumPy, torch and OpenCV. OpenCV's
    state cannot be read, so it gets a new seed now, and the same seed again at each rewind.
    """
    restorers: list[Callable[[], object]] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
    ]
    if "cv2" in sys.modules:
        seed_opencv = partial(sys.modules["cv2"].setRNGSeed, secrets.randbits(31))
        seed_opencv()
        restorers.append(seed_opencv)
    torch = sys.modules.get("torch")
    if torch:
        objects = [*objects, torch.default_generator, *torch.cuda.default_generators]
    for value in objects:
        value_type = type(value)
        if value_type is random.Random:
            restorers.append(partial(value.setstate, value.getstate()))
        elif issubclass(value_type, np.random.RandomState) or (torch and value_type is torch.Generator):
            restorers.append(partial(value.set_state, value.get_state()))
        elif issubclass(value_type, np.random.Generator):
            restorers.append(partial(_set_back, value.bit_generator, copy.deepcopy(value.bit_generator)))

    def rewind() -> None:
        for restore in restorers:
            restore()

    return rewind


def _set_back(generator: np.random.BitGenerator, earlier: np.random.BitGenerator) -> None:
    """Make a generator like an earlier copy. Its `state` alone leaves out how many it has spawned."""
    generator.__setstate__(copy.deepcopy(earlier).__getstate__())  # type: ignore[attr-defined]
