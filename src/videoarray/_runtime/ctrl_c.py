"""Keep a Ctrl-C from being lost.

Python raises it wherever the main thread happens to be. In a finalizer or a weak reference's callback it is
printed and dropped, and the job would go on. On the way into a `threading.Condition` it leaves the lock held,
and a cluster's client, whose event loop needs that lock, would hang.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def intercepted(hear: Callable[[BaseException], None]) -> Iterator[None]:
    """A block in which the main thread's Ctrl-C goes, as its exception, to `hear`, which may raise it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.getsignal(signal.SIGINT) if in_main_thread else None
    if not callable(previous):
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except BaseException as error:
            hear(error)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:  # else the user's code has set one of its own
            signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def remembered(*, hold_first: bool) -> Iterator[Callable[[], None]]:
    """A block that gives a check, for any thread, which raises once Ctrl-C has come. So does its end.

    With `hold_first`, only a second Ctrl-C is raised where it lands.
    """
    heard: list[BaseException] = []

    def hear(error: BaseException) -> None:
        heard.append(error)
        if not hold_first or len(heard) > 1:
            raise error

    def check() -> None:
        if heard:
            raise heard[0]

    with intercepted(hear):
        yield check
    check()
