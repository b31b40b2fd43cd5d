"""Workers for dask's local scheduler whose time is kept on paper, so that load cannot reorder their tasks."""

import heapq
import random
from concurrent.futures import Executor, Future


class PaperPool(Executor):
    """Runs a task at once, and reports tasks in the order in which real workers would end them.

    A task lasts 1, plus what it says it will `spend`, each within a half either way as the seed has it.
    """

    def __init__(self, workers, seed):
        self._max_workers, self._random = workers, random.Random(seed)
        self._now, self._length, self._running = 0, 0, []

    def spend(self, length):
        self._length += length * self._random.uniform(0.5, 1.5)

    def submit(self, function, *args):
        self._length = 0
        self.spend(1)
        result = function(*args)
        heapq.heappush(self._running, (self._now + self._length, result))
        future = Future()
        future.set_result(None)
        future.result = self._next_to_end  # a result names its task, so any future may carry it
        return future

    def _next_to_end(self):
        self._now, result = heapq.heappop(self._running)
        return result
