"""A job's progress bar, to which tasks report from any thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from videoarray._runtime.progress import progress_bar

Report = Callable[[int, int], None]  # a task's number, and how many of its rows are done

DRAW_SECONDS = 0.2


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
