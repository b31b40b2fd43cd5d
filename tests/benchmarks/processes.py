"""A new process for every measurement, forked from one that has imported that reader and no other."""

import contextlib
import importlib
import multiprocessing
from multiprocessing.connection import Connection

from readers import READERS
from stopwatch import Job, Timing, measure


class ReaderError(Exception):
    """A reader could not be imported, raised or crashed."""


class Launcher:
    def __init__(self, reader: str):
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(reader, far_end))
        self._process.start()
        far_end.close()
        self._answer()

    def measure(self, job: Job) -> Timing:
        self._pipe.send(job)
        return self._answer()

    def close(self) -> None:
        self._pipe.close()
        self._process.join()

    def _answer(self):
        answer = self._pipe.recv()
        if isinstance(answer, ReaderError):
            raise answer
        return answer


def _serve(reader: str, pipe: Connection) -> None:
    try:
        library, *_ = (importlib.import_module(name) for name in READERS[reader].modules)
        for name in getattr(library, "__all__", ()) if reader == "videoarray" else ():
            getattr(library, name)  # Public names may be imported on first use.
    except Exception as error:
        pipe.send(_summary(error))
        return
    if reader not in ("videoarray", "limit"):
        with contextlib.suppress(ImportError):
            importlib.import_module("cv2")  # For `Reader.converted`.
    pipe.send(None)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_in_a_fork(pipe.recv()))


def _in_a_fork(job: Job) -> Timing | ReaderError:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(job, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return ReaderError("its process crashed")
    finally:
        child.join()


def _report(job: Job, pipe: Connection) -> None:
    try:
        pipe.send(measure(job))
    except Exception as error:
        pipe.send(_summary(error))
        if job.reader == "videoarray":
            raise


def _summary(error: Exception) -> ReaderError:
    first_line = str(error).strip().partition("\n")[0]
    return ReaderError(f"{type(error).__name__}: {first_line[:160]}")
