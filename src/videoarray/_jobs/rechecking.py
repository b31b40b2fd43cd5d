"""Check a resume by running it: compute some saved batches again, and compare them with the saved rows."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from videoarray._expressions.nodes.window import windows_in
from videoarray._jobs.comparing import (
    NETWORK,
    PLAIN,
    Changed,
    differences,
    within_perturbation,
)
from videoarray._jobs.job_state import state_of
from videoarray._jobs.model import Code, Model
from videoarray._jobs.plan import RowRange
from videoarray._jobs.remembering import StateProbe
from videoarray._jobs.rerunning import Rerun, Sample, UnreadableSample
from videoarray._jobs.shared import SharedSettings


class Check(NamedTuple):
    """What to compute again, and what is known of the batches that the saved rows came from."""

    samples: Sequence[Sample]
    has_same_batches: bool  # each sample was one batch when it was saved, too
    has_other_batch_size: bool  # the user has changed ``batch_size`` since
    has_run_here: bool  # the client's process has run this job before
    is_finished: bool  # the job has no rows left to do
    may_lose_state: bool  # the code may keep a state, and has no carry to save it
    progress: bool  # show a progress bar


class Difference(NamedTuple):
    """Where a function no longer gives the saved rows."""

    output: str
    video: str
    frame: int


def run_check(shared: SharedSettings, code: Code, check: Check) -> Difference | None:
    """Compute the samples again, and return the first place where they differ from the saved rows.

    Rounding and the function's own noise do not count. If a sample cannot be read, nothing differs.
    """
    state = state_of(shared.job_id, shared.client_id)
    with state.working(), contextlib.suppress(UnreadableSample):
        model = state.model(code)
        if not model:
            return None
        with shared.gate.passed():
            if shared.batching.is_serial:
                changed = _changed_with_carry(shared, model, check)
            else:
                changed = _changed_outputs(shared, model, check)
        if changed:
            return _earliest_difference(changed, check.samples)
    return None


def _earliest_difference(changed: Changed, samples: Sequence[Sample]) -> Difference:
    """Name the output, the video and the frame of the first changed row. Rows count through all samples."""
    output = min(changed, key=lambda name: changed[name])
    rows = [(sample.row_range.entry, frame) for sample in samples for frame in sample.frames]
    entry, frame = rows[changed[output]]
    return Difference(output, entry.name, int(frame))


def _changed_with_carry(shared: SharedSettings, model: Model, check: Check) -> Changed:
    """`_changed_outputs` for a job whose carry must see all earlier rows. Such a job has one sample.

    The rows before the sample are mostly empty, so a carry that has not seen them is tried first.
    """
    (sample,) = check.samples
    row_range = sample.row_range
    if row_range.state:
        usable_state = model.usable_state(row_range.entry, row_range.state, shared.signer)
        row_range = row_range._replace(state=usable_state)

    def changed_in(row_range: RowRange) -> Changed:
        samples = [sample._replace(row_range=row_range)]
        return _changed_with_variables_restored(shared, model, check._replace(samples=samples))

    if len(row_range.before) and not sample.is_replayed:
        with contextlib.suppress(Exception):  # `func` may count on seeing the first frame first
            if not changed_in(row_range._replace(before=range(0))):
                return {}
    return changed_in(row_range)


def _changed_with_variables_restored(shared: SharedSettings, model: Model, check: Check) -> Changed:
    """`_changed_outputs`, after which the code's variables are set back, unless the job keeps the carry.

    A tracker takes ids from its counter while it is checked, and the job must not skip those.
    """
    values_before = model.variables.copy()
    try:
        return _changed_outputs(shared, model, check)
    finally:
        if not model.has_kept(check.samples[0].row_range.entry):
            model.variables.undo_changes(values_before)


def _changed_outputs(shared: SharedSettings, model: Model, check: Check) -> Changed:
    """Compute the samples again, and return the outputs that differ for no harmless reason."""
    comparison = _Comparison(shared, model, check)
    changed = comparison.differing_outputs()
    sample = check.samples[0]
    if not changed:
        carry = comparison.rerun.last_carry
        if sample.is_replayed and carry:
            model.keep(sample.row_range.entry, carry)  # so that the job need not replay the video again
        return {}
    if sample.is_replayed and check.has_run_here and model.variables.unpicklable:
        return changed  # what the last job left in that variable stays, and would spoil the replay

    changed = _without(changed, comparison.explained_by_noise(changed))
    if changed:
        changed = _without(changed, comparison.explained_by_batching())
    if changed:
        changed = _without(changed, comparison.explained_by_network_rounding())
    return changed


def _without(changed: Changed, excused: set[str]) -> Changed:
    return {name: row for name, row in changed.items() if name not in excused}


class _Comparison:
    """Compares a first run of the samples with the saved rows. Further runs may explain the differences.

    Making it does the first run. Each ``explained_by`` method returns the names of some outputs.
    """

    def __init__(self, shared: SharedSettings, model: Model, check: Check) -> None:
        self._shared = shared
        self._model = model
        self._check = check
        self.rerun = Rerun(shared, model, check.samples, progress=check.progress)
        windows = windows_in(*(sample.row_range.part.expression for sample in check.samples))
        self._may_run_network = model.may_run_network([window.func for window in windows])
        self._tolerance = NETWORK if self._may_run_network else PLAIN
        self._tolerance_without_flips = self._tolerance._replace(flips=0)
        # A carry's batches never hold several videos, and it may count them.
        self._can_regroup = not shared.batching.carries
        self._first_run = self.rerun.as_saved()
        self._references = [self.rerun.saved]  # all that the first run should equal

    def differing_outputs(self) -> Changed:
        """The outputs that differ from the saved rows, or that depend on a batch size which was changed."""
        changed = differences(self.rerun.saved, self._first_run, self._tolerance)
        if self._check.has_other_batch_size and self._can_regroup:
            regrouped = self.rerun.regrouped()
            self._references.append(regrouped)
            # How a GPU rounds depends on the size of the batch.
            tolerance = self._tolerance if self._may_run_network else self._tolerance_without_flips
            changed = differences(self._first_run, regrouped, tolerance) | changed
        return changed

    def explained_by_noise(self, changed: Changed) -> set[str]:
        """The outputs that differ from run to run anyway.

        So do those of a function that remembers earlier batches. If the rows that are left to do need that
        state, which was not saved, this raises.
        """
        noisy = self._varying_outputs()
        changed_and_noisy = {name: row for name, row in changed.items() if name in noisy}
        if changed_and_noisy and self._check.may_lose_state:
            probe = StateProbe(self._model, self.rerun, self._first_run, self._tolerance_without_flips)
            if not self._check.is_finished:
                probe.refuse_if_lost(changed_and_noisy)
            elif not self._shared.opening:  # in `map_videos`, the video may have followed others
                noisy -= probe.changed_in_first_batch(changed_and_noisy)
        return noisy

    def _varying_outputs(self) -> set[str]:
        """Run the samples several more times, and return the outputs that differ from the first run."""
        varying: set[str] = set()
        for _ in range(self.rerun.runs_for_noise):
            later_run = self.rerun.as_saved()
            varying.update(differences(self._first_run, later_run, self._tolerance_without_flips))
            if varying >= self._first_run.keys():
                break
        return varying

    def explained_by_batching(self) -> set[str]:
        """The outputs that depend on what else is in the batch, if the saved rows may have had other batches.

        That is no excuse if the user has changed the batch size.
        """
        if not self._can_regroup or self._check.has_same_batches or self._check.has_other_batch_size:
            return set()
        return set(differences(self._first_run, self.rerun.regrouped(), self._tolerance_without_flips))

    def explained_by_network_rounding(self) -> set[str]:
        """The outputs of a neural network that slightly perturbed frames move about as far."""
        if not self._may_run_network:
            return set()
        return within_perturbation(self._first_run, self._references, self.rerun.perturbed())
