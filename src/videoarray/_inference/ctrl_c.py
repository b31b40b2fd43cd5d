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
def remembered(*, hold_first: bool) -> Iterator[Callable[[], None]]:
    """Gives a check, for any thread, that raises once Ctrl-C has come. The end of the block does so too.

    With `hold_first`, only a second Ctrl-C is raised where it lands.
    """
    previous = signal.getsignal(signal.SIGINT)
    heard: list[BaseException] = []

    def check() -> None:
        if heard:
            raise heard[0]

    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield check
        return

    def hear(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except BaseException as error:
            heard.append(error)
            if not hold_first or len(heard) > 1:
                raise

    signal.signal(signal.SIGINT, hear)
    try:
        yield check
    finally:
        if signal.getsignal(signal.SIGINT) is hear:  # else `func` has set one of its own
            signal.signal(signal.SIGINT, previous)
    check()
