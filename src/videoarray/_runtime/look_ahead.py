"""Several streams of results, made side by side on threads and handed over in order.

No thread waits long for the caller. One that finds no room for a moment ends, and the caller starts another
once it has made some. An iterator that is left half-way therefore soon has nothing running.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Self, TypeVar

from videoarray._runtime.threads import Unwanted, until

Item = TypeVar("Item")
Job = TypeVar("Job")
NEXT_ITEMS = 2  # of the stream that the caller is at, so many may wait whatever the others hold
GROWTH_ITEMS = 4
LINGER_SECONDS = 0.02  # starting a thread for each item would cost a slow caller a tenth of its time
JOBS_A_THREAD = 8  # so many may be done before their turn


class Sized(NamedTuple, Generic[Item]):
    """A stream each of whose items takes up to `size` of the room, such as so many bytes."""

    items: Iterator[Item]
    size: int


@dataclass
class _Lane(Generic[Item]):
    """One stream, and its items that wait for their turn."""

    items: Iterator[Item]
    item_size: int = 1
    next_items: int = NEXT_ITEMS
    ready: deque[Item] = field(default_factory=deque)
    taken: bool = False  # by a thread, or for good once it has ended
    ended: bool = False
    failure: BaseException | None = None


def _lanes(streams: Iterable[Iterator[Item] | Sized[Item]]) -> Iterator[_Lane[Item]]:
    """Any thread may ask for the next stream, so a failure of that waits for its turn like any other."""
    try:
        for stream in streams:
            yield _Lane(stream.items, stream.size, 1) if isinstance(stream, Sized) else _Lane(stream)
    except (Exception, Unwanted) as error:
        yield _Lane(iter(()), taken=True, failure=error)


class LookAhead(Generic[Item]):
    """As ``chain(*streams)``, where no item is None.

    Up to `most_items` are made before their turn, where an item of a `Sized` stream counts as its size.
    Unless `eager`, that room is taken only as the caller is found waiting, so a slow caller costs little
    memory, and one that stops early little work.
    """

    def __init__(
        self,
        streams: Iterable[Iterator[Item] | Sized[Item]],
        threads: int,
        most_items: int,
        *,
        eager: bool = False,
    ) -> None:
        self._unbegun = _lanes(streams)
        self._lanes: deque[_Lane[Item]] = deque()
        self._most_threads, self._most_items = threads, most_items
        self._threads, self._held, self._room, self._paused = 0, 0, most_items * eager, False
        self._changed = threading.Condition(lock := threading.Lock())
        self._has_room = threading.Condition(lock)
        self._given_up = threading.Event()

    def __iter__(self) -> Iterator[Item]:
        try:
            while (item := self._take()) is not None:
                yield item
                del item  # so that its memory can serve a later one
        finally:
            self._given_up.set()  # without `_changed`, which a forked child may have inherited held

    def start(self) -> Self:
        """Begin before the first item is asked for."""
        with self._changed:
            self._begin()
            self._start_threads()
        return self

    def pause(self) -> None:
        """Let the threads finish the items in hand, and wait for that. No more are made."""
        with self._changed:
            self._paused = True
            self._has_room.notify_all()
            while self._threads:
                self._changed.wait(0.25)

    def _take(self) -> Item | None:
        with self._changed:
            while self._lanes or self._begin():
                lane = self._lanes[0]
                if lane.ready:
                    item, self._held = lane.ready.popleft(), self._held - lane.item_size
                    self._start_threads()
                    return item
                if lane.failure:
                    raise lane.failure
                if lane.ended:
                    self._lanes.popleft()
                    continue
                growth = GROWTH_ITEMS * self._most_threads * lane.item_size
                self._room = min(self._most_items, self._room + growth)
                self._start_threads()
                self._changed.wait(0.25)  # on Windows, Ctrl-C cannot end a wait without a limit
        return None

    def _begin(self) -> _Lane[Item] | None:
        if lane := next(self._unbegun, None):
            self._lanes.append(lane)
        return lane

    def _start_threads(self) -> None:
        self._has_room.notify_all()
        while self._threads < self._most_threads and (lane := self._claim()):
            self._threads += 1
            context = until(self._given_up)
            threading.Thread(target=context.run, args=(self._work, lane), name="videoarray").start()

    def _claim(self) -> _Lane[Item] | None:
        """The earliest lane that there is room to advance by one item."""
        if self._given_up.is_set() or self._paused or not self._lanes:
            return None
        first = self._lanes[0]
        lane: _Lane[Item] | None = None
        if not first.taken and len(first.ready) < first.next_items:
            lane = first
        elif self._held < self._room:
            lane = next((lane for lane in self._lanes if not lane.taken), None) or self._begin()
            if lane and (lane.taken or self._held + lane.item_size > self._room):
                return None
        if lane:
            lane.taken, self._held = True, self._held + lane.item_size
        return lane

    def _work(self, lane: _Lane[Item] | None) -> None:
        while lane:
            try:
                item = next(lane.items, None)
            except BaseException as error:
                item, lane.failure = None, error
            with self._changed:
                if item is None:
                    lane.ended, self._held = True, self._held - lane.item_size
                else:
                    lane.ready.append(item)
                    lane.taken = False
                if self._lanes and lane is self._lanes[0]:
                    self._changed.notify()
                while not (lane := self._claim()) and self._linger():
                    pass
                self._threads -= lane is None
                if self._paused:
                    self._changed.notify()

    def _linger(self) -> bool:
        """Wait a moment for room, unless no stream can need this thread. False if none was made."""
        if self._paused or self._given_up.is_set() or all(lane.taken for lane in self._lanes):
            return False
        return self._has_room.wait(LINGER_SECONDS)


def map_in_order(work: Callable[[Job], Item], jobs: Iterable[Job], threads: int) -> Iterator[Item]:
    """As ``map(work, jobs)``, on threads."""
    if threads == 1:
        return map(work, jobs)
    streams = (((work(job),) for job in [job]) for job in jobs)
    return (result for (result,) in LookAhead(streams, threads, JOBS_A_THREAD * threads, eager=True))
