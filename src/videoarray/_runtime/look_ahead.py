"""Several streams of results, made side by side on threads and handed over in order.

No thread waits for the caller. One that finds no room leaves, and the caller starts another once it has made
some. An iterator that is left half-way therefore soon has nothing running.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, Self, TypeVar

from videoarray._runtime.helper_threads import HELPER_THREADS
from videoarray._runtime.threads import Recipient, Unwanted, stoppable_context

Item = TypeVar("Item")
Job = TypeVar("Job")
NEXT_ITEMS = 2  # the stream that the caller is reading may have so many ready, whatever the others hold
GROWTH_ITEMS = 4  # each time that the caller has to wait, the room grows by so many items a thread
JOBS_A_THREAD = 8  # so many may be done before their turn


class Sized(NamedTuple, Generic[Item]):
    """A stream each of whose items takes up to `size` of the room, such as so many bytes."""

    items: Iterator[Item]
    size: int


@dataclass
class _Lane(Generic[Item]):
    """One stream, and its items that are made and wait for their turn."""

    items: Iterator[Item]
    item_size: int = 1
    next_items: int = NEXT_ITEMS
    ready: deque[Item] = field(default_factory=deque)
    is_claimed: bool = False  # by a thread that is making its next item, or for good once it has ended
    has_ended: bool = False
    failure: BaseException | None = None


def _lanes(streams: Iterable[Iterator[Item] | Sized[Item]]) -> Iterator[_Lane[Item]]:
    """Yield a lane for each stream.

    Any thread may be the one that asks for the next stream. If that fails, the error therefore becomes a last
    lane, and is raised to the caller in its turn.
    """
    try:
        for stream in streams:
            if isinstance(stream, Sized):
                yield _Lane(stream.items, item_size=stream.size, next_items=1)
            else:
                yield _Lane(stream)
    except (Exception, Unwanted) as error:
        yield _Lane(iter(()), is_claimed=True, failure=error)


class LookAhead(Generic[Item]):
    """Iterates like ``chain(*streams)``, while threads make items ahead of the caller. No item may be None.

    There is *room* for up to `most_items` to be made before their turn, where an item of a `Sized` stream
    counts as its size. Unless `eager`, the room starts at nothing and grows whenever the caller has to wait.
    So a slow caller costs little memory, and one that stops early little work.

    With `caller_helps`, the caller is one of the `threads`, and makes items where it would otherwise wait.
    That saves two handovers, but an item that is ready may then have to wait for the caller.
    """

    def __init__(
        self,
        streams: Iterable[Iterator[Item] | Sized[Item]],
        threads: int,
        most_items: int,
        *,
        eager: bool = False,
        caller_helps: bool = False,
    ) -> None:
        self._future_lanes = _lanes(streams)
        self._lanes: deque[_Lane[Item]] = deque()  # those begun. The caller reads the first
        self._caller_helps = caller_helps
        self._most_threads = threads - 1 if caller_helps else threads
        self._thread_count = 0
        self._most_room = most_items
        self._room = most_items if eager else 0
        self._room_used = 0  # by items that are ready or being made
        self._paused = False
        self._changed = threading.Condition(threading.Lock())  # guards all the above. The caller waits on it
        self._recipient = Recipient()

    def __iter__(self) -> Iterator[Item]:
        try:
            while True:
                self._recipient.is_waiting = True
                item = self._take()
                self._recipient.is_waiting = False
                if item is None:
                    return
                yield item
                del item  # so that its memory can serve a later one
        finally:  # without `_changed`, which a forked child may have inherited held
            self._recipient.is_waiting = False
            self._recipient.given_up.set()

    def start(self) -> Self:
        """Begin before the first item is asked for."""
        with self._changed:
            self._begin_next_lane()
            self._start_threads()
        return self

    def pause(self) -> None:
        """Let the threads finish the items in hand, and wait for that. No more are made."""
        with self._changed:
            self._paused = True
            while self._thread_count:
                self._changed.wait(0.25)

    def _take(self) -> Item | None:
        """Wait for the next item in order, and return it. None after the last."""
        while True:
            with self._changed:
                if not self._lanes and not self._begin_next_lane():
                    return None
                lane = self._lanes[0]
                if lane.ready:
                    item = lane.ready.popleft()
                    self._room_used -= lane.item_size
                    if not self._caller_helps:  # one that does is soon back, and claims a lane first
                        self._start_threads()
                    return item
                if lane.failure:
                    raise lane.failure
                if lane.has_ended:
                    self._lanes.popleft()
                    continue
                # The caller has to wait, so let the threads work further ahead.
                growth = GROWTH_ITEMS * self._most_threads * lane.item_size
                self._room = min(self._most_room, self._room + growth)
                callers_lane = self._claim() if self._caller_helps else None
                self._start_threads()
                if callers_lane is None:
                    self._changed.wait(0.25)  # on Windows, Ctrl-C cannot end a wait without a limit
                    continue
            self._make_item(callers_lane, Exception)  # Ctrl-C must not wait for the lane's turn

    def _begin_next_lane(self) -> _Lane[Item] | None:
        """Add the next stream to the lanes, and return its lane. None if there are no more."""
        lane = next(self._future_lanes, None)
        if lane:
            self._lanes.append(lane)
        return lane

    def _start_threads(self) -> None:
        """Start a thread for each lane that can be claimed, up to their limit."""
        while self._thread_count < self._most_threads:
            lane = self._claim()
            if lane is None:
                return
            self._thread_count += 1
            context = stoppable_context(self._recipient)
            HELPER_THREADS.start(partial(context.run, self._work, lane))

    def _claim(self) -> _Lane[Item] | None:
        """Reserve for one thread the earliest lane that may make another item, and room for that item."""
        if self._recipient.given_up.is_set() or self._paused or not self._lanes:
            return None
        first = self._lanes[0]
        first_needs_item = not first.is_claimed and len(first.ready) < first.next_items
        lane = first if first_needs_item else self._free_lane_with_room()
        if lane:
            lane.is_claimed = True
            self._room_used += lane.item_size
        return lane

    def _free_lane_with_room(self) -> _Lane[Item] | None:
        """The earliest lane that no thread has, or else a new one. None unless its next item fits."""
        if self._room_used >= self._room:
            return None
        lane = next((lane for lane in self._lanes if not lane.is_claimed), None)
        if lane is None:
            lane = self._begin_next_lane()
        if lane is None or lane.is_claimed or self._room_used + lane.item_size > self._room:
            return None
        return lane

    def _make_item(self, lane: _Lane[Item], kept_errors: type[BaseException]) -> None:
        """Make the next item of a claimed lane. One of the `kept_errors` is raised later, in its turn."""
        try:
            item = next(lane.items, None)
        except kept_errors as error:
            item = None
            lane.failure = error
        with self._changed:
            if item is None:
                lane.has_ended = True
                self._room_used -= lane.item_size
            else:
                lane.ready.append(item)
                lane.is_claimed = False
            if self._lanes and lane is self._lanes[0]:
                self._changed.notify()

    def _work(self, lane: _Lane[Item] | None) -> None:
        """The body of a thread: make one item of the claimed lane, then claim again, while there is work."""
        while lane:
            self._make_item(lane, BaseException)
            with self._changed:
                lane = self._claim()
                if lane is None:
                    self._thread_count -= 1
                if self._paused:
                    self._changed.notify()


def map_in_order(work: Callable[[Job], Item], jobs: Iterable[Job], threads: int) -> Iterator[Item]:
    """Like ``map(work, jobs)``, but on threads, which work ahead of the caller."""
    if threads == 1:
        return map(work, jobs)

    def stream_of(job: Job) -> Iterator[tuple[Item]]:
        yield (work(job),)  # in a tuple, since a result may be None

    results = LookAhead(map(stream_of, jobs), threads, JOBS_A_THREAD * threads, eager=True)
    return (result for (result,) in results)
