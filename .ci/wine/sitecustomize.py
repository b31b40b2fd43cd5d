"""Keeps asyncio and dask.distributed from hanging under Wine. Every Python process there imports it first.

A thread wakes an event loop by sending it a byte, and takes a refusal to mean that bytes are waiting already.
Wine 8 also refuses a send while another thread's is under way, and the loop may have read that byte by then.
zarr runs all its work on such a loop. So here the threads send in turn.

distributed waits until five readings of the clock are equal, as they soon are on Windows. Wine's clock is too
fine for that, so here it counts milliseconds.
"""

import functools
import threading
import time
from asyncio.proactor_events import BaseProactorEventLoop
from asyncio.selector_events import BaseSelectorEventLoop

TURN = threading.RLock()  # a finalizer may wake a loop too


def in_turn(wake):
    def wake_in_turn(loop):
        with TURN:
            wake(loop)

    return wake_in_turn


for kind in (BaseProactorEventLoop, BaseSelectorEventLoop):
    kind._write_to_self = in_turn(kind._write_to_self)

time.time = functools.partial(lambda clock: clock() // 10**6 / 1000, time.time_ns)
