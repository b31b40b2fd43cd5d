"""What all the tasks of one job are given, and what each gives back."""

from dataclasses import dataclass, field

from videoarray._expressions.batching import Batching
from videoarray._jobs.carry import Signer
from videoarray._jobs.opening import Opening
from videoarray._jobs.plan import Task
from videoarray._model.entries import VideoEntry
from videoarray._model.pieces import Piece, Schema
from videoarray._runtime.gates import Gate
from videoarray._stores.results import ResultStore


@dataclass(frozen=True)
class SharedSettings:
    """The settings that all the tasks of one job have in common."""

    job_id: str  # a unique name for this run of the job
    batching: Batching
    keywords: tuple[str, ...]  # that `func` asks for
    taken: tuple[str, ...]  # names in the result, besides the usual ones
    opening: Opening | None  # with it, a file that cannot be read gets an error, and the job goes on
    keeps_checksums: bool  # pieces record the checksums of their packets, since they go to a store
    concurrency: int = 0  # the most calls of `func` at once in a process; 0 stands for one a thread
    task_count: int = 1
    schema: Schema | None = None  # of what the store holds already
    store: ResultStore | None = None  # without it, the client saves the pieces
    client_id: str | None = None  # of the dask `Client`, if the job runs on a cluster
    signer: Signer | None = None  # with it, a carry is saved
    is_named: bool = False  # a video's `source` is its name in a mapping

    @property
    def gate(self) -> Gate:
        """What a thread passes to run the user's code."""
        return Gate((self.job_id,), self.concurrency) if self.concurrency else Gate()


@dataclass
class TaskResult:
    """What a task gives back."""

    number: int  # of the task
    done: int = 0  # how many rows it has done
    pieces: list[Piece] = field(default_factory=list)
    # The entries of the videos that it opened, or failed to read.
    outcomes: list[VideoEntry] = field(default_factory=list)
    later: list[Task] = field(default_factory=list)  # the work that it hands back to the client
    keeps_state: bool = False  # of a trial: `func` has changed a value that it refers to
