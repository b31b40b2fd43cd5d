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
            self.constants[operand.name] = da.from_array(
                operand.compute(), operand.chunks, name=f"kept-{operand.name}"
            )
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

    def signature(self, known: dict[str, str]) -> str:
        """An id for what was done to the frames, wherever the video lies. `known` saves repeating work."""

    def select(self, replay: Replay) -> da.Array: ...

    def narrowed(self, key: Any) -> da.Array | None:
        """The result of indexing, if there is a quicker way to it than by `select`."""

    def __reduce__(self) -> Any:
        """How to make the *array* again."""


def recipe_of(array: Any) -> Recipe | None:
    """None for any array but a `FrameArray` that was not changed in place."""
    made: tuple[str, Recipe | None] | None = getattr(array, "_made", None)
    return made[1] if made and made[0] == array.name else None


def signature_of(operand: Any, known: dict[str, str]) -> str:
    if not isinstance(operand, da.Array):
        return repr(operand)
    if operand.name not in known:
        recipe = recipe_of(operand)
        # The name of an array in memory comes from its values. Other names may hold the video's path.
        is_in_memory = operand.name.startswith("array-")
        known[operand.name] = (
            recipe.signature(known) if recipe else operand.name * is_in_memory + str(operand.shape)
        )
    return known[operand.name]
