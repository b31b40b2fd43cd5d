"""Make the chunks of a long GOP wait for each other, so that one decoder gives them all.

Note [Chains]
    Dask runs independent tasks in any order, and each part of a split GOP would then decode from the keyframe
    again. So a part depends on the part before it, and finds the decoder where that one left it. It does so
    through an empty result, so that the earlier part can be freed while the later is read. That result claims
    the part's weight, since only a heavy dependency keeps a cluster from moving the chain to another worker.

    Dask would run such a chain to its end before consuming any of it. On a cluster it doesn't when each part
    also has a root task of its own. Local schedulers run whatever became ready last, and an idle thread uses
    up all the roots at once. So a part becomes a chunk by one more task, which gets ready beside the weight
    and runs first, since the next part's turn waits for both. The weight then lies under the chunk's
    consumers (test_dask.py::test_slow_consumers_of_split_gops_hold_few_chunks).

        part 1 waits for root 1, weight 1 and turn 1
        turn 1 waits for chunk 0 and weight 1
        chunk 0 and weight 1 wait for part 0

    The bound is not strict. A thread that comes free just as a chunk is made takes the weight early, and a
    second consumer of that chunk then lies under the chain. A thread that comes free during a read takes such
    consumers up again. Reads last far longer, so few pile up.
"""

from dask.task_spec import Task, TaskRef

from videoarray._views import tasks
from videoarray._views.steps import Step


def link_tasks(step: Step) -> list[Task]:
    """The empty tasks that a step in a chain must wait for. A step that is in no chain has none."""
    if not step.previous and not step.has_next:
        return []
    root = Task(_link_key("root", step), tasks.wait)
    previous = step.previous
    if not previous:
        return [root]
    weight = Task(_link_key("weight", step), tasks.weight, TaskRef(previous.key))
    previous_chunk_key = previous.block.key if previous.block else previous.key
    turn = Task(_link_key("turn", step), tasks.wait, TaskRef(previous_chunk_key), TaskRef(weight.key))
    return [root, weight, turn]


def _link_key(kind: str, step: Step) -> tuple[str, int]:
    """The key of a link.

    Of two equal tasks, dask first runs the one whose key sorts last, which is no link.
    """
    return f"_{kind}{step.key.removeprefix('decode')}", 0
