"""Try I/O again, after growing pauses, while its failure may be a passing one."""

import random
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from videoarray._runtime.limits import limit
from videoarray._runtime.threads import check_wanted

T = TypeVar("T")
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 10
LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone


def attempts() -> Iterator[int]:
    """Counts from 1 for as long as ``videoarray.retries`` allows, with a pause before each but the first."""
    yield 1
    pause = FIRST_PAUSE_SECONDS
    for retry in range(limit("retries")):
        check_wanted()
        time.sleep(pause * _jitter.uniform(0.5, 1))
        pause = min(LONGEST_PAUSE_SECONDS, 2 * pause)
        yield retry + 2


def with_retries(action: Callable[[], T], where: object, scrub: Callable[[str], str]) -> T:
    """Run `action`. A failure becomes an OSError free of secrets, unchained since clients quote URLs."""
    for attempt in attempts():
        try:
            return _with_plain_errors(action)
        except LASTING as error:
            kind = next(kind for kind in LASTING if isinstance(error, kind))
            cause = "no such file" if kind is FileNotFoundError else scrub(str(error))
            failure: OSError = kind(f"{where}: {cause}")
            break
        except Exception as error:
            if type(error).__module__ == "videoarray" or isinstance(error, ImportError | MemoryError):
                raise
            cause = f"{type(error).__name__}: {scrub(str(error))}"
            failure = OSError(f"{where}: I/O failed, {attempt} attempt(s) made ({cause})")
            if isinstance(error, TypeError | ValueError):
                break
    raise failure


def raise_for_status(status: int) -> NoReturn:
    """Raise the error by which `with_retries` knows whether an HTTP failure may pass."""
    if status in (404, 410):
        raise FileNotFoundError
    if status in (401, 403):
        raise PermissionError(f"the server refused access (HTTP {status})")
    passing = status in (408, 429) or (status >= 500 and status != 501)
    raise (OSError if passing else ValueError)(f"HTTP {status}")


def _with_plain_errors(action: Callable[[], T]) -> T:
    try:
        return action()
    except Exception as error:
        if isinstance(status := getattr(error, "status", None), int) and status >= 400:  # aiohttp's
            raise_for_status(status)
        raise
