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
    """What the three runs show. The sets hold names of outputs."""

    remembered: set[str]  # they depend on earlier batches
    unexplained: set[str]  # they have noise from another source, or a state that cannot be set back
    unlike_first_run: set[str]  # no new model gave their first batch as the check's first run did
    changed_variables: list[str]  # that the runs have changed


class StateProbe:
    """Finds out whether the function of a job with no carry keeps a state between batches.

    `first_run` holds the rows of the check's first run. The methods take the `varying` outputs: those that
    differ from the saved rows, and also from run to run.
    """

    def __init__(self, model: Model, rerun: Rerun, first_run: Outputs, tolerance: Tolerance) -> None:
        self._model = model
        self._rerun = rerun
        self._first_run = first_run
        self._tolerance = tolerance

    def refuse_if_lost(self, varying: Changed) -> None:
        """Raise if the rows that are left to do need a state that was not saved."""
        findings = self._run_three_times()
        began_as_saved = {name for name, row in varying.items() if row >= self._rerun.first_batch_rows}
        # Noise would not have given the saved first batch once, and then never again.
        cannot_be_set_back = began_as_saved & findings.unexplained & findings.unlike_first_run
        remembered = findings.remembered & varying.keys()
        if remembered or cannot_be_set_back:
            culprit = ", ".join(findings.changed_variables) or "a state in its model"
            raise ValueError(REMEMBERS.format(culprit))

    def changed_in_first_batch(self, varying: Changed) -> set[str]:
        """The outputs that have really changed: all new models agree on a first batch unlike the saved one.

        No state can explain that, since a video's first batch has no earlier one.
        """
        began_otherwise = {name for name, row in varying.items() if row < self._rerun.first_batch_rows}
        if not began_otherwise or not self._model.has_setup:
            return set()
        findings = self._run_three_times()
        return (began_otherwise & findings.remembered) - findings.unlike_first_run

    def _run_three_times(self) -> _Findings:
        """Do the runs of the table at the top of this file. The third is left out if the second agrees."""
        model = self._model
        model.set_up_again()
        values_before = model.variables.copy()
        rewind_random_numbers = rewinder(model.objects())
        on_new_model = self._rerun.repeated()

        rewind_random_numbers()
        on_same_model = self._rerun.repeated()
        varying = self._differing(on_new_model, on_same_model)
        if not varying:
            return _Findings(set(), set(), set(), [])

        with contextlib.suppress(ValueError):  # the outputs that depend on that variable stay unexplained
            model.variables.undo_changes(values_before)
        changed_variables = list(model.variables.current())
        model.set_up_again()
        rewind_random_numbers()
        on_another_model = self._rerun.repeated()

        unexplained = varying & self._differing(on_new_model, on_another_model)
        unlike_first_run = self._unlike_first_run(on_new_model) & self._unlike_first_run(on_another_model)
        return _Findings(varying - unexplained, unexplained, unlike_first_run, changed_variables)

    def _unlike_first_run(self, run: Outputs) -> set[str]:
        """The outputs whose first batch in `run` differs from that in the check's first run."""
        row_count = self._rerun.first_batch_rows
        return self._differing(first_rows(self._first_run, row_count), first_rows(run, row_count))

    def _differing(self, old: Outputs, new: Outputs) -> set[str]:
        return set(differences(old, new, self._tolerance))
