"""Run the tasks of one call on the active `Client` or on dask's local scheduler."""

import abc
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cloudpickle
import dask.base
import dask.local
import dask.threaded
import numpy as np
from dask.callbacks import Callback
from dask.task_spec import Task

from videoarray._jobs.call_state import POLL_SECONDS, clients_of_calls, state_of, stop_on_worker
from videoarray._jobs.model import Code
from videoarray._jobs.progress import Report
from videoarray._runtime import ctrl_c
from videoarray._runtime.cluster import scheduler
from videoarray._runtime.limits import cores

Function = Callable[[Any, Code, Any], Any]  # takes what all tasks share, the code, and one task
Receive = Callable[[Any], list[Any]]

STOP_SECONDS = 10
INLINE_CODE_BYTES = 2**16
ROUND_TASKS_A_CORE = 32


class Runner(abc.ABC):
    """Runs the tasks of one call of `map_frames` or `map_videos`."""

    def __init__(self, call_id: str, code: Code) -> None:
        self.report: Report = lambda number, count: None  # hears of progress, from any thread
        self.has_run = False  # anything at all
        self.client_id: str | None = None
        self.is_here = True  # tasks run in this process
        self.reads_ahead = True  # unless the user has asked for no threads
        self._id, self._code = call_id, code
        self._numbers = itertools.count()

    @abc.abstractmethod
    def call(self, function: Function, shared: Any, task: Any) -> Any:
        """The result of one task, which runs on the calling thread unless there is a cluster."""

    @abc.abstractmethod
    def run(
        self,
        function: Function,
        shared: Callable[[], Any],
        tasks: Sequence[Any],
        receive: Receive,
        *,
        may_grow: bool,
        least_threads: int,
    ) -> None:
        """Run tasks side by side. `receive` gets each result in the calling thread, and gives more."""


@contextlib.contextmanager
def running(call_id: str, code: Code) -> Iterator[Runner]:
    """A block for one call. At its end the tasks save what they have, and each process drops the model."""
    client, get = scheduler()
    with (_OnCluster(call_id, code, client) if client else _Local(call_id, code, get)).running() as runner:
        yield runner


class _Local(Runner):
    """Runs tasks on threads, or with the local scheduler that the user has set."""

    def __init__(self, call_id: str, code: Code, get: Any) -> None:
        super().__init__(call_id, code)
        self.is_here = get in (None, dask.threaded.get, dask.local.get_sync)
        self.reads_ahead = get is not dask.local.get_sync
        self._get = get
        self._check_ctrl_c: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def running(self) -> Iterator[Runner]:
        state = state_of(self._id)
        try:
            with ctrl_c.remembered(hold_first=False) as self._check_ctrl_c:  # `func` may run in this thread
                state.report = self._batch_done
                yield self
        finally:
            state.stop()
            state.wait_until_idle()

    def _batch_done(self, number: int, count: int) -> None:
        self.report(number, count)
        self._check_ctrl_c()

    def call(self, function: Function, shared: Any, task: Any) -> Any:
        self.has_run = True
        return function(shared, self._code, task)

    def run(
        self,
        function: Function,
        shared: Callable[[], Any],
        tasks: Sequence[Any],
        receive: Receive,
        *,
        may_grow: bool,
        least_threads: int,
    ) -> None:
        self.has_run, waiting = True, deque(tasks)
        threads = max(least_threads, dask.config.get("num_workers", None) or cores())

        def finished(key: Any, result: Any, *_: object) -> None:
            if key in graph:
                following[key] = receive(result)
            self._check_ctrl_c()

        with self._scheduler(threads) as get:
            while waiting:
                # A local graph cannot grow, so a job whose tasks give more tasks goes in rounds.
                count = min(ROUND_TASKS_A_CORE * threads, len(waiting)) if may_grow else len(waiting)
                # Dask starts with the greatest key, so they count down for a video to be done from its start.
                keys = [(self._id, f"{10**12 - 1 - next(self._numbers)}") for _ in range(count)]
                arguments = shared(), self._code
                graph = {key: Task(key, function, *arguments, waiting.popleft()) for key in keys}
                following: dict[Any, list[Any]] = {}
                get(graph, keys, callbacks=[*Callback.active, Callback(posttask=finished)._callback])
                waiting.extendleft(reversed([task for key in keys for task in following.get(key, ())]))

    @contextlib.contextmanager
    def _scheduler(self, threads: int) -> Iterator[Any]:
        """Dask's own threads outlive a call, and a forked child would wait for ever for its parent's."""
        pool = ThreadPoolExecutor(threads, "videoarray-job", partial(np.seterr, **np.geterr()))
        is_users = self._get not in (None, dask.threaded.get) or dask.config.get("pool", None)
        try:
            yield (self._get or dask.threaded.get) if is_users else partial(dask.threaded.get, pool=pool)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class _OnCluster(Runner):
    """Runs tasks on the workers of a `Client`."""

    def __init__(self, call_id: str, code: Code, client: Any) -> None:
        super().__init__(call_id, code)
        self.client_id, self.is_here, self._client = client.id, False, client
        self._futures: dict[Any, Any] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[Runner]:
        try:
            yield self
        finally:
            if self.has_run:
                with contextlib.suppress(Exception):  # the cluster may be what failed
                    self._client.cancel(list(self._futures.values()))
                    self._client.unsubscribe_topic(self._id)
                _stop(self._client, self._id)

    def call(self, function: Function, shared: Any, task: Any) -> Any:
        results = []

        def keep(result: Any) -> list[Any]:
            results.append(result)
            return []

        self.run(function, lambda: shared, [task], keep, may_grow=False, least_threads=0)
        return results[0]

    def run(
        self,
        function: Function,
        shared: Callable[[], Any],
        tasks: Sequence[Any],
        receive: Receive,
        *,
        may_grow: bool,
        least_threads: int,
    ) -> None:
        from distributed import as_completed

        completed = as_completed(loop=self._client.loop)

        def submit(tasks: Sequence[Any], priority: int) -> None:
            keys = [(self._id, next(self._numbers)) for _ in tasks]
            arguments = [shared()] * len(tasks), [self._code] * len(tasks), tasks
            submitted = self._client.map(
                function, *arguments, key=keys, **({"priority": priority} if priority else {})
            )
            self._futures.update(zip(keys, submitted, strict=True))
            completed.update(submitted)

        with ctrl_c.remembered(hold_first=True) as check_ctrl_c:
            if not self.has_run:
                self._begin()
            submit(tasks, 0)
            while not completed.is_empty():
                check_ctrl_c()
                if completed.has_ready():
                    if following := receive((future := next(completed)).result()):
                        submit(following, 1)  # what has begun is finished first
                    self._futures.pop(future.key).release()
                else:
                    time.sleep(POLL_SECONDS)

    def _begin(self) -> None:
        _stop_abandoned_calls(self._client)
        self._code = cloudpickle.dumps(self._code)  # so that the scheduler need not import the model
        if len(self._code) > INLINE_CODE_BYTES:
            # It travels once to each worker. Unlike scattered data, it outlives the worker that holds it.
            self._code = self._client.submit(bytes, self._code, key=f"func-{self._id}")
        self.has_run = True
        self._client.subscribe_topic(self._id, lambda event: self.report(*event[1]))


def _stop_abandoned_calls(client: Any) -> None:
    """Stop the calls of killed clients, whose models may fill the workers' GPUs."""
    with contextlib.suppress(OSError):
        found = client.run(clients_of_calls, on_error="ignore", callback_timeout=STOP_SECONDS)
        if owners := {call_id: owner for calls in found.values() for call_id, owner in calls.items()}:
            connected = client.run_on_scheduler(_connected_clients)
            for call_id, owner in owners.items():
                if owner not in connected:
                    _stop(client, call_id)


def _connected_clients(dask_scheduler: Any) -> list[str]:
    return list(dask_scheduler.clients)


def _stop(client: Any, call_id: str) -> None:
    with contextlib.suppress(Exception):
        client.run(stop_on_worker, call_id, on_error="ignore", callback_timeout=STOP_SECONDS)
