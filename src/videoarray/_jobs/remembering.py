"""Tell a function that remembers earlier batches from one with noise. Both give other rows at each run.

The same batches are run up to three times, each time with the same random numbers:

| Run | On | If its rows equal those of the first |
|---|---|---|
| 1 | A new model | |
| 2 | That model again | The function only draws random numbers |
| 3 | Another new model, with the variables set back | It remembers |
"""

import contextlib
from typing import NamedTuple

from videoarray._code.generators import rewinder
from videoarray._jobs.comparing import Changed, Outputs, Tolerance, differences, first_rows
from videoarray._jobs.model import Model
from videoarray._jobs.rerunning import Rerun

REMEMBERS = (
    "cannot resume: func's rows depend on {}, which earlier batches have changed and which was not saved. "
    'Keep that state in carry, and start again with overwrite=True. With resume="force" the job goes on '
    "without it. The saved work is untouched."
)


class _Findings(NamedTuple):
    """What those runs show."""

    remembered: set[str]  # the outputs that depend on earlier batches
    unexplained: set[str]  # those with noise from another source, or a state that cannot be set back
    unlike_first: set[str]  # those whose first batch no run gave as the check's very first did
    variables: list[str]  # that the runs have changed


class Memory:
    """Looks for a state in a job with no carry. `first` has the rows of the check's first run.

    The `varying` outputs differ from the saved rows, and from run to run.
    """

    def __init__(self, model: Model, rerun: Rerun, first: Outputs, tolerance: Tolerance) -> None:
        self._model, self._rerun, self._first, self._tolerance = model, rerun, first, tolerance

    def refuse_if_lost(self, varying: Changed) -> None:
        """Raise if the rows that are left to do need a state that was not saved."""
        found = self._find()
        began_alike = {name for name, row in varying.items() if row >= self._rerun.first_batch_rows}
        # Noise would not have given the saved first batch once, and then never again.
        cannot_be_set_back = began_alike & found.unexplained & found.unlike_first
        if found.remembered & varying.keys() or cannot_be_set_back:
            raise ValueError(REMEMBERS.format(", ".join(found.variables) or "a state in its model"))

    def changed_in_first_batch(self, varying: Changed) -> set[str]:
        """The outputs whose first batch every new model gives alike, and not as it was saved."""
        began_otherwise = {name for name, row in varying.items() if row < self._rerun.first_batch_rows}
        if not began_otherwise or not self._model.has_setup:
            return set()
        found = self._find()
        return (began_otherwise & found.remembered) - found.unlike_first

    def _find(self) -> _Findings:
        model, rerun = self._model, self._rerun
        model.set_up_again()
        before, rewind = model.variables.copy(), rewinder(model.objects())
        on_new_model = rerun.repeated()
        rewind()
        varying = self._differing(on_new_model, rerun.repeated())
        if not varying:
            return _Findings(set(), set(), set(), [])

        with contextlib.suppress(ValueError):  # the outputs that depend on that variable stay unexplained
            model.variables.undo_changes(before)
        variables = list(model.variables.current())
        model.set_up_again()
        rewind()
        on_another = rerun.repeated()
        unexplained = varying & self._differing(on_new_model, on_another)
        unlike_first = self._unlike_first(on_new_model) & self._unlike_first(on_another)
        return _Findings(varying - unexplained, unexplained, unlike_first, variables)

    def _unlike_first(self, run: Outputs) -> set[str]:
        count = self._rerun.first_batch_rows
        return self._differing(first_rows(self._first, count), first_rows(run, count))

    def _differing(self, one: Outputs, other: Outputs) -> set[str]:
        return set(differences(one, other, self._tolerance))
