"""Try I/O again, after growing pauses, while its failure may be transient."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn, TypeVar

from videoarray._model.wording import counted
from videoarray._runtime.limits import limit
from videoarray._runtime.log import LOG, warn_at_caller
from videoarray._runtime.threads import check_wanted

T = TypeVar("T")
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 10
PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
BUGS = (TypeError, AttributeError, LookupError, NameError, NotImplementedError)  # no retry mends them
TRANSIENT_STATUSES = (408, 421, 425, 429)  # and those from 500 on
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone


class Throttled(OSError):
    """The server has said how long to wait."""

    def __init__(self, status: int, seconds: float) -> None:
        super().__init__(f"HTTP {status}")
        self.seconds = seconds


def attempts() -> Iterator[int]:
    """Counts from 1 for as long as ``videoarray.retries`` allows, with a pause before each but the first."""
    yield 1
    pause_seconds = FIRST_PAUSE_SECONDS
    for retry in range(limit("retries")):
        check_wanted()
        time.sleep(pause_seconds * _jitter.uniform(0.5, 1))
        pause_seconds = min(LONGEST_PAUSE_SECONDS, 2 * pause_seconds)
        yield retry + 2


def with_retries(action: Callable[[], T], where: object, scrub: Callable[[str], str]) -> T:
    """Run `action`, and again after each failure that may be transient.

    The last failure becomes an OSError that names `where`, with its text passed through `scrub` to remove
    secrets. It is raised outside the `except`, since a chained error of the client might quote a URL.
    """
    for attempt in attempts():
        try:
            return _with_retry_after(action, where)
        except PERMANENT as error:
            error_class = next(candidate for candidate in PERMANENT if isinstance(error, candidate))
            cause = "no such file" if error_class is FileNotFoundError else scrub(str(error))
            failure: OSError = error_class(f"{where}: {cause}")
            break
        except Exception as error:
            if type(error).__module__ == "videoarray" or isinstance(error, ImportError | MemoryError):
                raise
            cause = f"{type(error).__name__}: {scrub(str(error))}"
            failure = OSError(f"{where}: I/O failed, {counted(attempt, 'attempt')} made ({cause})")
            if isinstance(error, (ValueError, *BUGS)):
                break
            LOG.info("%s: attempt %d failed (%s)", where, attempt, cause)
    raise failure


def raise_for_status(status: int, headers: Mapping[str, str] | None = None) -> NoReturn:
    """Raise the error by which `with_retries` knows whether an HTTP failure is worth a retry."""
    if status in (404, 410):
        raise FileNotFoundError
    if 400 <= status < 500 and status not in (407, 416, *TRANSIENT_STATUSES):  # 407 is the proxy's doing
        raise PermissionError(f"the server refused access (HTTP {status})")
    if status in (429, 503):
        wait_seconds = _seconds_in((headers or {}).get("Retry-After", ""))
        if wait_seconds > 0:
            raise Throttled(status, wait_seconds)
    if status in TRANSIENT_STATUSES or (status >= 500 and status != 501):
        raise OSError(f"HTTP {status}")  # which is retried
    raise ValueError(f"HTTP {status}")  # which is not


def _seconds_in(retry_after: str) -> float:
    """The wait that a Retry-After header asks for, as a number or a date, or 0 if it is neither."""
    import urllib3  # only a throttled process pays for the import

    with contextlib.suppress(ValueError):
        return float(retry_after)  # servers send fractions too, which urllib3 refuses
    with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return urllib3.Retry().parse_retry_after(retry_after)
    return 0


def _with_retry_after(action: Callable[[], T], where: object) -> T:
    """Run `action`, and again after each wait that the server asks for. That does not count as a retry.

    The waits may take ``videoarray.retry-after-seconds`` in all.
    """
    seconds_left = limit("retry-after-seconds")
    while True:
        try:
            return _with_plain_errors(action)
        except Throttled as error:
            refusal = str(error)
            seconds = math.ceil(min(error.seconds, 2**31))
        seconds_left -= seconds
        if seconds_left < 0:
            raise ValueError(
                f"{refusal}: the server asks for a wait of {seconds} s, over the limit "
                f"videoarray.retry-after-seconds"
            )
        LOG.info("%s: %s, waiting for %d s", where, refusal, seconds)
        warn_at_caller(
            f"{where}: the server limits requests ({refusal}). Waiting for {seconds} s, as it asks.",
            RuntimeWarning,
        )
        for _ in range(seconds):
            check_wanted()
            time.sleep(1)


def _with_plain_errors(action: Callable[[], T]) -> T:
    """Run `action`, and turn any HTTP client's error that has a status into that of `raise_for_status`."""
    try:
        return action()
    except Exception as error:
        reply = getattr(error, "response", error)  # that of requests or httpx, or aiohttp's error itself
        status = getattr(reply, "status_code", getattr(reply, "status", None))
        if isinstance(status, int) and status >= 400:
            raise_for_status(status, getattr(reply, "headers", None))
        raise
