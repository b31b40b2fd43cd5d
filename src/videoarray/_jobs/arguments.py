"""Check the arguments that `map_frames` and `map_videos` share, before any file is opened."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from videoarray._expressions.batching import Batching
from videoarray._model.options import check_choice, is_store, whole_number


def check(
    func: object, setup: object, store: object, version: object, resume: bool | str, overwrite: bool
) -> None:
    """Raise for a bad argument among those that say what to run and where to save it."""
    if not callable(func) or not (setup is None or callable(setup)):
        raise TypeError("func, which comes first, and setup must be functions")
    if not (isinstance(store, str | os.PathLike | None) or is_store(store)):
        raise TypeError(f"store must be a path, a URL, a zarr Store or None, not {type(store).__name__}")
    if not isinstance(version, str | None):
        raise TypeError(f"version must be a text that names the model, or None, not {version!r:.80}")
    if isinstance(resume, str):  # any other value counts as true or false
        check_choice("resume", resume, (True, False, "force"))
    if resume and overwrite:
        raise ValueError("resume and overwrite exclude each other")
    if resume and store is None:
        raise ValueError(f"resume={resume!r} needs a store")


def batching(
    func: Callable[..., Any],
    carry: object,
    size: object,
    overlap: object,
    clip: object,
    warmup: object,
    pad: bool,
) -> Batching:
    """Check the arguments that shape batches, and return them as one value."""
    checked = Batching.checked(size, overlap, clip)._replace(carries=carry is not None, pad=bool(pad))
    if warmup is not None:
        checked = checked._replace(warmup=whole_number("warmup", warmup, 0))
    if carry is None:
        if warmup is not None:
            raise ValueError("warmup needs carry, which makes the object that it warms up")
    elif not callable(carry):
        raise TypeError("carry must be a function or a class that makes the object, as in carry=Tracker")
    elif pad and (warmup is not None or any(checked.overlap)):
        raise ValueError("with warmup or overlap, pad would show the carry frames that are not there")
    elif not _may_take_carry(func):
        raise TypeError("with carry, func must take it by that name: def func(batch, *, carry)")
    return checked


def _may_take_carry(func: Callable[..., Any]) -> bool:
    """False if the signature of `func` shows that it takes no argument named ``carry``."""
    try:
        parameters = inspect.signature(func).parameters
    except ValueError:  # some built-in functions have no signature
        return True
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return "carry" in parameters or takes_any_keyword
