"""A job's progress bar, to which tasks report from any thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from videoarray._runtime.progress import progress_bar

ReportProgress = Callable[[int, int], None]  # takes a task's number, and how many of its rows are done

DRAW_SECONDS = 0.2


@contextlib.contextmanager
def shown_progress(
    label: str, total: int, initial: int, show: bool, count_videos_done: Callable[[], int] | None = None
) -> Iterator[ReportProgress]:
    """A block with a progress bar. It gives the function that reports to it: from any thread, late or twice.

    With `count_videos_done`, the bar counts videos and shows the frames beside them.

    The bar is drawn by a new thread, because Jupyter puts a thread's output in the cell that started it, and
    dask's threads belong to earlier cells.
    """
    rows_by_task: dict[int, int] = {}
    lock = threading.Lock()
    ended = threading.Event()

    def report(task_number: int, rows_done: int) -> None:
        with lock:
            rows_by_task[task_number] = max(rows_done, rows_by_task.get(task_number, 0))

    def draw() -> None:
        with lock:
            frames_done = initial + sum(rows_by_task.values())
        if count_videos_done:
            bar.set_postfix_str(f"{frames_done} frames", refresh=False)
            bar.update(count_videos_done() - bar.n)
        else:
            bar.update(frames_done - bar.n)

    def keep_drawing() -> None:
        while not ended.wait(DRAW_SECONDS):
            draw()
        draw()

    if not show:
        yield report
        return
    unit = "videos" if count_videos_done else "frames"
    with progress_bar(label, total, unit, initial=initial, miniters=0) as bar:
        drawer = threading.Thread(target=keep_drawing, name="videoarray-progress", daemon=True)
        drawer.start()
        try:
            yield report
        finally:
            ended.set()
            drawer.join()
