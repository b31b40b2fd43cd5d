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
def intercepted(on_interrupt: Callable[[BaseException], None]) -> Iterator[None]:
    """Within this block, the exception of a Ctrl-C is passed to `on_interrupt`, which may raise it.

    It does nothing outside the main thread, which alone gets signals.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous_handler = signal.getsignal(signal.SIGINT) if in_main_thread else None
    if not callable(previous_handler):
        yield
        return

    def handle(signal_number: int, frame: FrameType | None) -> None:
        try:
            previous_handler(signal_number, frame)
        except BaseException as error:
            on_interrupt(error)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:  # else the user's code has set one of its own
            signal.signal(signal.SIGINT, previous_handler)


@contextlib.contextmanager
def remembered(*, hold_first: bool) -> Iterator[Callable[[], None]]:
    """Remember a Ctrl-C within this block, and raise it at the block's end even if it was dropped.

    The block gets a function that any thread may call, and that raises once a Ctrl-C has come. With
    `hold_first`, the first Ctrl-C is only remembered, and not raised where it lands.
    """
    interrupts: list[BaseException] = []

    def on_interrupt(error: BaseException) -> None:
        interrupts.append(error)
        if not hold_first or len(interrupts) > 1:
            raise error

    def check() -> None:
        if interrupts:
            raise interrupts[0]

    with intercepted(on_interrupt):
        yield check
    check()
