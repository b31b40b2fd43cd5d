"""Run the tasks of one job: on threads of its own, on the user's local dask scheduler, or on a cluster."""

import abc
import contextlib
import itertools
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import cloudpickle
import dask
import dask.local
import dask.task_spec
import dask.threaded
import numpy as np
from dask.callbacks import Callback

from videoarray._code.libraries import package_of
from videoarray._jobs.job_state import POLL_SECONDS, clients_of_jobs, state_of, stop_on_worker
from videoarray._jobs.model import Code
from videoarray._jobs.progress import ReportProgress
from videoarray._runtime import ctrl_c
from videoarray._runtime.cluster import scheduler
from videoarray._runtime.limits import cores

TaskFunction = Callable[[Any, Code, Any], Any]  # takes what all tasks share, the user's code, and one task
Receive = Callable[[Any], list[Any]]  # takes the result of a task, and gives the tasks that follow from it

STOP_SECONDS = 10  # how long to wait for a cluster's workers to answer
WAKE_SECONDS = 0.25  # on Windows, Ctrl-C cannot end a wait that has no limit
INLINE_CODE_BYTES = 2**16  # pickled code up to this size is sent with each task
GRAPH_TASKS_PER_THREAD = 32


class Runner(abc.ABC):
    """Runs the tasks of one job, which is one call of `map_frames` or `map_videos`."""

    def __init__(self, job_id: str, code: Code) -> None:
        self.report: ReportProgress = lambda task_number, rows_done: None  # it is called from any thread
        self.has_run = False  # True once any task has been started
        self.client_id: str | None = None  # of the cluster's client, if there is one
        self.is_here = True  # True if tasks run in this process
        self.reads_ahead = True  # False if the user has asked for no threads
        self._job_id = job_id
        self._code = code
        self._key_numbers = itertools.count()

    @abc.abstractmethod
    def running(self) -> contextlib.AbstractContextManager[None]:
        """A block in which tasks may be run. Its end stops them, and waits for them to save their rows."""

    @abc.abstractmethod
    def call(self, function: TaskFunction, shared: Any, task: Any) -> Any:
        """Run one task and return its result. It runs on the calling thread unless there is a cluster."""

    @abc.abstractmethod
    def run(
        self,
        function: TaskFunction,
        current_shared: Callable[[], Any],
        tasks: Sequence[Any],
        receive: Receive,
        *,
        may_grow: bool,
        least_threads: int,
    ) -> None:
        """Run tasks side by side, until they and all that follow from them are done.

        `receive` gets each result on the calling thread. What tasks share changes as results come in, so
        `current_shared` is asked for it whenever tasks are started. `may_grow` says that many tasks may
        follow, as when tasks open videos. `least_threads` has no effect on a cluster.
        """


@contextlib.contextmanager
def running(job_id: str, code: Code) -> Iterator[Runner]:
    """A block for one job. At its end the tasks save what they have, and each process drops the model."""
    runner = _chosen_runner(job_id, code)
    with runner.running():
        yield runner


def _chosen_runner(job_id: str, code: Code) -> Runner:
    """The runner that fits the user's dask settings. If there are none, dask plays no part."""
    client, dask_get = scheduler()
    if client:
        return _OnCluster(job_id, code, client)
    if dask_get not in (None, dask.threaded.get):
        return _OnLocalScheduler(job_id, code, dask_get)
    if dask.config.get("pool", None):
        return _OnLocalScheduler(job_id, code, dask.threaded.get)
    if _user_has_dask_callbacks():
        return _OnLocalScheduler(job_id, code, None)
    return _OnThreads(job_id, code)


def _user_has_dask_callbacks() -> bool:
    """True within a block of dask's `ProgressBar`, `Profiler` or the like, which see only dask's tasks."""
    hooks = [hook for callback in Callback.active.copy() for hook in callback if hook]
    return any(package_of(hook) != "videoarray" for hook in hooks)


def _thread_count(least_threads: int) -> int:
    return max(least_threads, dask.config.get("num_workers", None) or cores())


@contextlib.contextmanager
def _thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool for one job, whose threads have the caller's `np.errstate`. Its end does not wait for them.

    Dask's own pool outlives a job, and a forked child would wait for ever for its parent's threads.
    """
    pool = ThreadPoolExecutor(thread_count, "videoarray-job", partial(np.seterr, **np.geterr()))
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _LocalRunner(Runner):
    """What the runners without a cluster have in common: single tasks run on the calling thread."""

    def __init__(self, job_id: str, code: Code) -> None:
        super().__init__(job_id, code)
        self._check_ctrl_c: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        state = state_of(self._job_id)
        try:
            with ctrl_c.remembered(hold_first=False) as check_ctrl_c:  # `func` may run in this thread
                self._check_ctrl_c = check_ctrl_c
                state.report = self._after_batch
                yield
        finally:
            state.stop()
            state.wait_until_idle()

    def _after_batch(self, task_number: int, rows_done: int) -> None:
        self.report(task_number, rows_done)
        self._check_ctrl_c()

    def call(self, function: TaskFunction, shared: Any, task: Any) -> Any:
        self.has_run = True
        return function(shared, self._code, task)


class _OnThreads(_LocalRunner):
    """Runs tasks on a pool of threads in this process."""

    def run(
        self,
        function: TaskFunction,
        current_shared: Callable[[], Any],
        tasks: Sequence[Any],
        receive: Receive,
        *,
        may_grow: bool,
        least_threads: int,
    ) -> None:
        self.has_run = True
        thread_count = _thread_count(least_threads)
        waiting = deque(tasks)
        running_count = 0
        # Unlike `concurrent.futures.wait`, this queue holds no lock that a Ctrl-C could leave locked.
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        with _thread_pool(thread_count) as pool:
            while waiting or running_count:
                while waiting and running_count < thread_count:
                    future = pool.submit(function, current_shared(), self._code, waiting.popleft())
                    future.add_done_callback(finished.put)
                    running_count += 1
                result = _next_result(finished)
                running_count -= 1
                following = receive(result)
                waiting.extendleft(reversed(following))  # a video that was begun is finished first
                self._check_ctrl_c()


def _next_result(finished: queue.SimpleQueue[Future[Any]]) -> Any:
    """Wait for the next task that ends, and return its result or raise its error."""
    while True:
        try:
            future = finished.get(timeout=WAKE_SECONDS)
        except queue.Empty:
            continue
        return future.result()


class _OnLocalScheduler(_LocalRunner):
    """Runs tasks as dask graphs, for a user who has set a local scheduler, a pool or callbacks in dask.

    `dask_get` is the scheduler's function. With None, dask's threaded scheduler gets a pool for this job.
    """

    def __init__(self, job_id: str, code: Code, dask_get: Any) -> None:
        super().__init__(job_id, code)
        self.is_here = dask_get in (None, dask.threaded.get, dask.local.get_sync)
        self.reads_ahead = dask_get is not dask.local.get_sync
        self._dask_get = dask_get

    def run(
        self,
        function: TaskFunction,
        current_shared: Callable[[], Any],
        tasks: Sequence[Any],
        receive: Receive,
        *,
        may_grow: bool,
        least_threads: int,
    ) -> None:
        self.has_run = True
        thread_count = _thread_count(least_threads)
        waiting = deque(tasks)
        with _thread_pool(thread_count) as pool:  # it starts no thread unless it is used
            dask_get = self._dask_get or partial(dask.threaded.get, pool=pool)
            while waiting:
                # A local graph cannot grow, so the tasks that follow must wait for the next graph.
                task_count = len(waiting)
                if may_grow:
                    task_count = min(task_count, GRAPH_TASKS_PER_THREAD * thread_count)
                graph_tasks = [waiting.popleft() for _ in range(task_count)]
                following = self._run_graph(dask_get, function, current_shared(), graph_tasks, receive)
                waiting.extendleft(reversed(following))

    def _run_graph(
        self, dask_get: Any, function: TaskFunction, shared: Any, tasks: Sequence[Any], receive: Receive
    ) -> list[Any]:
        """Compute the tasks as one graph, and return the tasks that follow from them, in their order."""
        graph = {}
        for task in tasks:
            # Dask starts with the greatest key, so keys count down for a video to be done from its start.
            key = (self._job_id, str(10**12 - 1 - next(self._key_numbers)))
            graph[key] = dask.task_spec.Task(key, function, shared, self._code, task)
        following_by_key: dict[Any, list[Any]] = {}

        def after_task(key: Any, result: Any, *_: object) -> None:
            if key in graph:
                following_by_key[key] = receive(result)
            self._check_ctrl_c()

        # `with Callback(...)` is global: a computation on another thread could take it away from this one.
        callbacks = [*Callback.active, Callback(posttask=after_task)._callback]
        dask_get(graph, list(graph), callbacks=callbacks)
        return [task for key in graph for task in following_by_key.get(key, ())]


class _OnCluster(Runner):
    """Runs tasks on the workers of a dask.distributed `Client`."""

    def __init__(self, job_id: str, code: Code, client: Any) -> None:
        super().__init__(job_id, code)
        self.client_id = client.id
        self.is_here = False
        self._client = client
        self._futures: dict[Any, Any] = {}  # of the tasks whose results have not been received, by key

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.has_run:
                with contextlib.suppress(Exception):  # the cluster may be what failed
                    self._client.cancel(list(self._futures.values()))
                    self._client.unsubscribe_topic(self._job_id)
                _stop_on_workers(self._client, self._job_id)

    def call(self, function: TaskFunction, shared: Any, task: Any) -> Any:
        results = []

        def keep(result: Any) -> list[Any]:
            results.append(result)
            return []

        self.run(function, lambda: shared, [task], keep, may_grow=False, least_threads=0)
        return results[0]

    def run(
        self,
        function: TaskFunction,
        current_shared: Callable[[], Any],
        tasks: Sequence[Any],
        receive: Receive,
        *,
        may_grow: bool,
        least_threads: int,
    ) -> None:
        from distributed import as_completed

        completed = as_completed(loop=self._client.loop)
        with ctrl_c.remembered(hold_first=True) as check_ctrl_c:
            if not self.has_run:
                self._prepare_cluster()
            completed.update(self._submit(function, current_shared(), tasks))
            while not completed.is_empty():
                check_ctrl_c()
                if not completed.has_ready():
                    time.sleep(POLL_SECONDS)
                    continue
                future = next(completed)
                following = receive(future.result())
                if following:  # a video that was begun is finished first
                    completed.update(self._submit(function, current_shared(), following, priority=1))
                self._futures.pop(future.key).release()

    def _submit(self, function: TaskFunction, shared: Any, tasks: Sequence[Any], **options: Any) -> list[Any]:
        """Send tasks to the cluster, and return their futures. The `options` are those of `Client.map`."""
        keys = [(self._job_id, next(self._key_numbers)) for _ in tasks]
        count = len(tasks)
        futures: list[Any] = self._client.map(
            function, [shared] * count, [self._code] * count, tasks, key=keys, **options
        )
        self._futures.update(zip(keys, futures, strict=True))
        return futures

    def _prepare_cluster(self) -> None:
        """Before the first task: stop abandoned jobs, send the user's code, and listen for progress."""
        _stop_abandoned_jobs(self._client)
        self._code = cloudpickle.dumps(self._code)  # so that the scheduler need not import the model
        if len(self._code) > INLINE_CODE_BYTES:
            # It travels once to each worker. Unlike scattered data, it outlives the worker that holds it.
            self._code = self._client.submit(bytes, self._code, key=f"func-{self._job_id}")
        self.has_run = True
        self._client.subscribe_topic(self._job_id, self._on_progress_event)

    def _on_progress_event(self, event: tuple[float, tuple[int, int]]) -> None:
        _timestamp, (task_number, rows_done) = event
        self.report(task_number, rows_done)


def _stop_abandoned_jobs(client: Any) -> None:
    """Stop the jobs of clients that were killed, whose models may fill the workers' GPUs."""
    with contextlib.suppress(OSError):
        jobs_by_worker = client.run(clients_of_jobs, on_error="ignore", callback_timeout=STOP_SECONDS)
        client_by_job: dict[str, str] = {}
        for jobs in jobs_by_worker.values():
            client_by_job |= jobs
        if not client_by_job:
            return
        connected = client.run_on_scheduler(_connected_clients)
        for job_id, client_id in client_by_job.items():
            if client_id not in connected:
                _stop_on_workers(client, job_id)


def _connected_clients(dask_scheduler: Any) -> list[str]:
    return list(dask_scheduler.clients)


def _stop_on_workers(client: Any, job_id: str) -> None:
    """Stop a job on every worker that can be reached."""
    with contextlib.suppress(Exception):
        client.run(stop_on_worker, job_id, on_error="ignore", callback_timeout=STOP_SECONDS)
