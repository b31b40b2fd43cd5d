"""Run under Wine only, to show that sitecustomize.py is in effect."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

CALLS = 1000


@pytest.mark.parametrize("kind", ["ProactorEventLoop", "SelectorEventLoop"])
def test_every_call_from_a_thread_sends_its_wake_up(kind):
    with contextlib.closing(getattr(asyncio, kind)()) as loop:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(loop.call_soon_threadsafe, [int] * CALLS))
        loop._csock.send(b"!")
        loop._ssock.setblocking(True)
        with loop._ssock.makefile("rb") as received:
            assert len(list(iter(lambda: received.read(1), b"!"))) == CALLS
