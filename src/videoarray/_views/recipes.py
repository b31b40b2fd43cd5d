"""What a dask array remembers of how it was made from a video, and how a selection is replayed on that."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import dask.array as da

from videoarray._model.index import Ints
from videoarray._planning.selecting import Frames

Rows = slice | Ints  # a selection along time
ALL = slice(None)


@dataclass
class Replay:
    """One selection on its way down to the videos. An array that is used twice is selected from once."""

    rows: Rows
    longest: int | None = None  # frames in a block
    constants: dict[str, da.Array] | None = (
        None  # if given, operands without time are computed, and kept here
    )
    done: dict[tuple[str, int], da.Array] = field(default_factory=dict)

    def of(self, array: da.Array, axis: int) -> Any:
        if (key := (array.name, axis)) not in self.done:
            recipe = recipe_of(array)
            is_time = recipe is not None and recipe.axis == axis
            self.done[key] = recipe.select(self) if recipe and is_time else array[(*[ALL] * axis, self.rows)]
        return self.done[key]

    def constant(self, operand: Any) -> Any:
        if self.constants is None or not isinstance(operand, da.Array):
            return operand
        if operand.name not in self.constants:
            self.constants[operand.name] = da.from_array(operand.compute(), operand.chunks)
        return self.constants[operand.name]


class Recipe(Protocol):
    """How an array was made from the frames of a video."""

    @property
    def axis(self) -> int | None:
        """Its axis of time; None for a single frame."""

    @property
    def steps(self) -> int:
        """The operations between it and the video."""

    @property
    def origin(self) -> tuple[Any, Frames]:
        """The `VideoArray`, and its number for each of this array's frames."""

    def signature(self, signer: "Signer") -> str:
        """An id for what was done to the frames, wherever the video lies."""

    def select(self, replay: Replay) -> da.Array: ...

    def narrowed(self, key: Any) -> da.Array | None:
        """The result of indexing, if there is a quicker way to it than by `select`."""

    def __reduce__(self) -> Any:
        """How to make the *array* again."""


def recipe_of(array: Any) -> Recipe | None:
    """None for any array but a `FrameArray` that was not changed in place."""
    made: tuple[str, Recipe | None] | None = getattr(array, "_made", None)
    return made[1] if made and made[0] == array.name else None


@dataclass
class Signer:
    """Gives arrays an id for their values, wherever their videos lie, so that a job knows them again."""

    own: str  # names the job's own frames, of which it keeps checksums as it goes
    replay: Replay  # which keeps the operands without time
    done: dict[str, str] = field(default_factory=dict)

    def of(self, array: da.Array) -> str:
        """One that knows its frames goes by its recipe, and any other by its name."""
        if array.name not in self.done:
            self.done[array.name] = recipe.signature(self) if (recipe := recipe_of(array)) else _named(array)
        return self.done[array.name]

    def constant(self, operand: Any) -> str:
        """An operand without time, such as a background, goes by its values."""
        if not isinstance(operand, da.Array):
            return repr(operand)
        return _named(operand if operand.name.startswith("array-") else self.replay.constant(operand))


def _named(array: da.Array) -> str:
    """Dask names an array in memory by its values."""
    return f"{array.name}{array.shape}"
