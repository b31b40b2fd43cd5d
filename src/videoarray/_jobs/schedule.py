"""Run the tasks of one call on the active `Client` or on dask's local scheduler, and show their progress."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import dask.base
import dask.local
import dask.threaded
from dask.callbacks import Callback
from dask.task_spec import Task

from videoarray._jobs import hashing
from videoarray._model.lazy import cached_property
from videoarray._runtime import ctrl_c
from videoarray._runtime.cluster import scheduler
from videoarray._runtime.forking import after_fork
from videoarray._runtime.limits import cores
from videoarray._runtime.progress import progress_bar

Code = tuple[Any, Any, Any] | bytes  # func, setup and carry, perhaps pickled
Report = Callable[[int, int], None]  # a task's number, and how many of its rows are done

POLL_SECONDS, DRAW_SECONDS, STOP_SECONDS = 0.02, 0.2, 10
REMEMBERED_CALLS = 64  # a task may start just after its call was stopped, and must find that out
INLINE_CODE_BYTES = 2**16
ROUND_TASKS_A_CORE = 32


class Model:
    """The user's code in one process, with what `setup` has made there."""

    def __init__(self, code: Code) -> None:
        self._code = self._func, setup, self.make_carry = (
            cloudpickle.loads(code) if isinstance(code, bytes) else code
        )
        self._made = [setup()] if setup else []

    def __call__(self, batch: Any, **keywords: Any) -> Any:
        return self._func(batch, *self._made, **keywords)

    @cached_property
    def definitions(self) -> dict[str, Any]:
        """What a saved carry refers to by name."""
        return hashing.definitions(*self._code) | dict(zip(["what setup makes"], self._made, strict=False))


class Call(NamedTuple):
    """One call of `map_frames` or `map_videos`, as its client holds it."""

    id: str
    code: Code
    run: Callable[[Any, Code, Any], Any]  # takes what all tasks share, the code, and one task
    shared: Callable[[bool, str | None], Any]  # takes whether tasks run in this process, and the client's id
    tasks: Sequence[Any]
    report: Report  # hears of progress, from any thread
    receive: Callable[[Any], list[Any]]  # gets each result in the calling thread, and gives more tasks
    may_grow: bool


def run_tasks(call: Call) -> None:
    client, get = scheduler()
    if client:
        return _on_cluster(client, call)
    if get not in (None, dask.threaded.get) or dask.config.get("pool", None):
        return _locally(get or dask.threaded.get, call, get in (None, dask.threaded.get, dask.local.get_sync))
    # Dask's own threads outlive a call, and a forked child would wait for ever for its parent's.
    threads = ThreadPoolExecutor(dask.config.get("num_workers", None) or cores(), "videoarray-job")
    try:
        _locally(partial(dask.threaded.get, pool=threads), call, True)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _locally(get: Any, call: Call, is_here: bool) -> None:
    state, waiting, numbers = state_of(call.id), deque(call.tasks), itertools.count()
    # A local graph cannot grow, so a job whose tasks give more tasks goes in rounds.
    most = ROUND_TASKS_A_CORE * (dask.config.get("num_workers", None) or cores())

    def finished(key: Any, result: Any, *_: object) -> None:
        if key in graph:
            following[key] = call.receive(result)
        check_ctrl_c()

    def batch_done(number: int, count: int) -> None:
        call.report(number, count)
        check_ctrl_c()

    try:
        with ctrl_c.remembered(hold_first=False) as check_ctrl_c:  # `func` may be running in this thread
            state.report = batch_done
            while waiting:
                count = min(most, len(waiting)) if call.may_grow else len(waiting)
                # Dask starts with the greatest key, so they count down for a video to be done from its start.
                keys = [(call.id, f"{10**12 - 1 - next(numbers)}") for _ in range(count)]
                shared = call.shared(is_here, None)
                graph = {key: Task(key, call.run, shared, call.code, waiting.popleft()) for key in keys}
                following: dict[Any, list[Any]] = {}
                get(graph, keys, callbacks=[*Callback.active, Callback(posttask=finished)._callback])
                waiting.extendleft(reversed([task for key in keys for task in following.get(key, ())]))
    finally:
        state.stop()
        state.wait_until_idle()


def _on_cluster(client: Any, call: Call) -> None:
    from distributed import as_completed

    _stop_abandoned_calls(client)
    code = cloudpickle.dumps(call.code)  # so that the scheduler need not import the model
    if len(code) > INLINE_CODE_BYTES:
        # It then travels once to each worker. Unlike scattered data, it outlives the worker that holds it.
        code = client.submit(bytes, code, key=f"func-{call.id}")
    futures: dict[Any, Any] = {}
    numbers, completed = itertools.count(), as_completed(loop=client.loop)

    def submit(tasks: Sequence[Any], priority: int) -> None:
        keys = [(call.id, next(numbers)) for _ in tasks]
        shared = ([call.shared(False, client.id)] * len(tasks), [code] * len(tasks))
        submitted = client.map(
            call.run, *shared, tasks, key=keys, **({"priority": priority} if priority else {})
        )
        futures.update(zip(keys, submitted, strict=True))
        completed.update(submitted)

    try:
        with ctrl_c.remembered(hold_first=True) as check_ctrl_c:
            client.subscribe_topic(call.id, lambda event: call.report(*event[1]))
            submit(call.tasks, 0)
            while not completed.is_empty():
                check_ctrl_c()
                if completed.has_ready():
                    if following := call.receive((future := next(completed)).result()):
                        submit(following, 1)  # what has begun is finished first
                    futures.pop(future.key).release()
                else:
                    time.sleep(POLL_SECONDS)
    finally:
        with contextlib.suppress(Exception):  # the cluster may be what failed
            client.cancel(list(futures.values()))
            client.unsubscribe_topic(call.id)
        _stop(client, call.id)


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


@dataclass
class CallState:
    """One process's state for one call: the model, the tasks at work, and the signal to stop."""

    client_id: str | None = None
    stopped: threading.Event = field(default_factory=threading.Event)
    report: Report | None = None
    busy: list[None] = field(default_factory=list)  # an entry for each task at work
    _setting_up: threading.Lock = field(default_factory=threading.Lock)
    _model: Model | None = None

    def model(self, code: Code) -> Model | None:
        """`func` with its state, made on first use. None once the call is stopped."""
        with self._setting_up:
            if self._model is None and not self.stopped.is_set():
                self._model = Model(code)
            if self.stopped.is_set():
                self._model = None
            return self._model

    def stop(self) -> None:
        """Tell the tasks to finish their batch and save what they have, and drop the model."""
        self.stopped.set()
        self._model = self.report = None

    def wait_until_idle(self) -> None:
        while self.busy:
            time.sleep(POLL_SECONDS)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self.busy.append(None)
        try:
            yield
        finally:
            self.busy.pop()


_states: dict[str, CallState] = {}
after_fork(_states.clear)


def state_of(call_id: str, client_id: str | None = None) -> CallState:
    state = _states.setdefault(call_id, CallState(client_id))
    ended = [key for key, other in _states.copy().items() if other.stopped.is_set() and key != call_id]
    for key in ended[:-REMEMBERED_CALLS]:
        _states.pop(key, None)
    return state


def clients_of_calls() -> dict[str, str]:
    """For each call that a client began here and has not stopped, that client."""
    calls = _states.copy().items()
    return {key: call.client_id for key, call in calls if call.client_id and not call.stopped.is_set()}


async def stop_on_worker(call_id: str) -> None:
    """Returns once the call's tasks have saved their work, without holding up the worker's event loop."""
    state = state_of(call_id)
    state.stop()
    while state.busy:
        await asyncio.sleep(POLL_SECONDS)


@contextlib.contextmanager
def shown_progress(
    label: str, total: int, initial: int, show: bool, videos: Callable[[], int] | None = None
) -> Iterator[Report]:
    """A progress bar, and a function that reports to it: from any thread, late or twice.

    With `videos`, which gives the number that are done, the bar counts those and shows the frames beside it.

    The bar is drawn by a thread of this call, because Jupyter puts a thread's output in the cell that started
    it, and dask's threads belong to earlier cells.
    """
    counts: dict[int, int] = {}
    lock, ended = threading.Lock(), threading.Event()

    def report(number: int, count: int) -> None:
        with lock:
            counts[number] = max(count, counts.get(number, 0))

    def keep_drawing() -> None:
        is_last = False
        while not is_last:
            is_last = ended.wait(DRAW_SECONDS)
            with lock:
                done = initial + sum(counts.values())
            if videos:
                bar.set_postfix_str(f"{done} frames", refresh=False)
            bar.update((videos() if videos else done) - bar.n)

    if not show:
        yield report
        return
    with progress_bar(label, total, "videos" if videos else "frames", initial=initial, miniters=0) as bar:
        drawer = threading.Thread(target=keep_drawing, name="videoarray-progress", daemon=True)
        drawer.start()
        try:
            yield report
        finally:
            ended.set()
            drawer.join()
