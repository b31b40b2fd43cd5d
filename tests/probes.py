"""What runs on the workers of test_cluster.py: models that leave a trace, and counters."""

import os
import signal
import time
import uuid
import weakref
from pathlib import Path

import clips
import numpy as np

from videoarray._decoding.decoder import Decoder
from videoarray._decoding.pool import IDLE
from videoarray._io.place import Place
from videoarray._jobs import task
from videoarray._reading import batches
from videoarray._scanning import reuse
from videoarray._stores import user_cache

seen = {"decoder_threads": [], "scans": []}  # one entry for each packet decoded, and for each scan
states = weakref.WeakSet()


def dask_setup(worker):
    """Dask calls this in each worker that preloads the module: give it a folder of its own, and count."""
    os.chdir(worker.local_directory)
    home = Place(os.path.abspath("cache"), True)
    user_cache.folder = lambda: home
    decode, scan = Decoder.decode, reuse.scan

    def counted_decode(decoder, packet):
        if packet is not None:
            seen["decoder_threads"].append(decoder.threads)
        return decode(decoder, packet)

    def counted_scan(*args):
        seen["scans"].append(None)
        return scan(*args)

    Decoder.decode, reuse.scan, batches.scan = counted_decode, counted_scan, counted_scan


def reset():
    IDLE.clear()
    for log in seen.values():
        log.clear()


def treat_every_task_as_long():
    task.SAVE_SECONDS, task.LONG_TASK_ROWS = -1, 0


async def add_gpu(dask_worker):
    await dask_worker.set_resources(GPU=1)


def report():
    return {**seen, "has_cache": os.path.exists("cache"), "states": len(states)}


def press_ctrl_c_in_a_finalizer():
    """Python drops an exception that is raised there."""
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def model(batch):
    numbers = np.array(clips.numbers_of(batch))
    return {
        "number": numbers,
        "zero": np.zeros(len(batch)),
        "boxes": [np.full((number % 3, 4), number) for number in numbers],
        "batch_start": np.full(len(batch), numbers[0]),
    }


class Traced:
    """`model`, which notes its work in a folder. At one frame it raises, or waits until it is let go."""

    def __init__(self, folder, waits_at=None, fails_at=None):
        self.folder, self.waits_at, self.fails_at = Path(folder), waits_at, fails_at
        self.folder.mkdir(exist_ok=True)

    def setup(self):
        (self.folder / f"setup-{os.getpid()}-{uuid.uuid4().hex}").touch()
        states.add(self)
        return self

    def __call__(self, batch, state=None):
        output = model(batch)
        if self.fails_at in output["number"]:
            raise ZeroDivisionError("the model failed")
        if self.waits_at in output["number"] and not self.waiting():
            (self.folder / f"waiting-{os.getpid()}").touch()
            wait_for((self.folder / "go").exists)
        (self.folder / f"done-{output['number'][0]}-{len(batch)}-{uuid.uuid4().hex}").touch()
        return output

    def let_go(self):
        (self.folder / "go").touch()

    def waiting(self):
        """The id of the process that has reached `waits_at`, or None."""
        return next((int(path.name.split("-")[1]) for path in self.folder.glob("waiting-*")), None)

    def set_up_in(self):
        return sorted(int(path.name.split("-")[1]) for path in self.folder.glob("setup-*"))

    def done(self):
        batches = (map(int, path.name.split("-")[1:3]) for path in self.folder.glob("done-*"))
        return sorted(number for first, count in batches for number in range(first, first + count))


class Net:
    """A model that keeps its input between two steps, as OpenCV's does. It counts its calls under way."""

    def __init__(self):
        self.under_way, self.most_at_once = [], 0

    def __call__(self, batch, pause=lambda: time.sleep(0.002)):
        self.under_way.append(None)
        self.most_at_once = max(self.most_at_once, len(self.under_way))
        self.input = batch
        pause()
        numbers = np.array(clips.numbers_of(self.input))
        self.under_way.pop()
        return numbers


NET = Net()  # one that all tasks of a process share


class Chain:
    """A state that depends on every frame so far, and on their order."""

    def __init__(self):
        self.value = 0

    def update(self, number):
        self.value = (31 * self.value + int(number) + 1) % 1_000_003
        return self.value


def chained(numbers):
    return np.array(list(map(Chain().update, numbers)))


def fails_at():
    return None


def note(number):
    pass


def visit(number):
    if number == fails_at():
        raise ZeroDivisionError("the tracker failed")
    note(number)


def follow(batch, *, carry):
    return [visit(number) or carry.update(number) for number in clips.numbers_of(batch)]
