"""A new process for every measurement, forked from one that has imported that reader and no other."""

import contextlib
import importlib
import multiprocessing
import os
import signal
from multiprocessing.connection import Connection

from readers import READERS
from stopwatch import Job, measure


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

    def start(self, job: Job) -> tuple[int, Connection]:
        """The id of a stopped process, and the pipe where it will put a `Timing` or a `ReaderError`."""
        receiver, sender = multiprocessing.Pipe(duplex=False)
        with sender:
            self._pipe.send((job, sender))
            return self._answer(), receiver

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
            pipe.send(_stopped_fork(*pipe.recv()))


def _stopped_fork(job: Job, pipe: Connection) -> int:
    child = multiprocessing.get_context("fork").Process(target=_report, args=(job, pipe))
    with pipe:
        child.start()
    os.waitpid(child.pid, os.WUNTRACED)
    return child.pid


def _report(job: Job, pipe: Connection) -> None:
    os.kill(os.getpid(), signal.SIGSTOP)
    try:
        pipe.send(measure(job))
    except Exception as error:
        pipe.send(_summary(error))
        if job.reader == "videoarray":
            raise


def _summary(error: Exception) -> ReaderError:
    first_line = str(error).strip().partition("\n")[0]
    return ReaderError(f"{type(error).__name__}: {first_line[:160]}")
