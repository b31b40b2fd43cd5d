"""Check a resume by running it: compute some saved batches again, and compare them with the saved rows."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from videoarray._expressions.nodes import windows_in
from videoarray._jobs.call_state import state_of
from videoarray._jobs.comparing import NETWORK, PLAIN, Changed, Outputs, Tolerance, differences, within_reach
from videoarray._jobs.model import Code, Model
from videoarray._jobs.remembering import Memory
from videoarray._jobs.rerunning import Rerun, Sample, Unreadable
from videoarray._jobs.shared import Shared


class Check(NamedTuple):
    """What to compute again, and what is known of the batches that the saved rows came from."""

    samples: Sequence[Sample]
    has_same_batches: bool  # each sample was a batch then too
    has_other_batch_size: bool  # the user has changed it since
    has_run_here: bool  # the client's process has run this job before
    is_finished: bool
    may_lose_state: bool  # the code may keep one, and has no carry to save it
    progress: bool


class Difference(NamedTuple):
    """Where a function no longer gives the saved rows."""

    output: str
    video: str
    frame: int


def run_check(shared: Shared, code: Code, check: Check) -> Difference | None:
    """The first difference that is a change of the job, and neither rounding nor the function's own noise."""
    call = state_of(shared.call_id, shared.client_id)
    with call.working(), contextlib.suppress(Unreadable):
        if not (model := call.model(code)):
            return None
        with shared.gate.passed():
            compare = _changed_with_carry if shared.batching.is_serial else _changed_outputs
            changed = compare(shared, model, check)
        if changed:
            output = min(changed, key=changed.__getitem__)
            rows = [(sample.stretch.entry, frame) for sample in check.samples for frame in sample.frames]
            entry, frame = rows[changed[output]]
            return Difference(output, entry.get("name", ""), int(frame))
    return None


def _changed_with_carry(shared: Shared, model: Model, check: Check) -> Changed:
    """The rows before the sample are mostly empty, so a carry that has not seen them is tried first."""
    (sample,) = check.samples
    stretch = sample.stretch
    if stretch.state:
        stretch = stretch._replace(state=model.usable_state(stretch.entry, stretch.state, shared.signer))
    if len(stretch.before) and not sample.is_replayed:
        shortcut = sample._replace(stretch=stretch._replace(before=range(0)))
        with contextlib.suppress(Exception):  # `func` may count on seeing the first frame first
            if not _with_variables_kept(shared, model, check._replace(samples=[shortcut])):
                return {}
    return _with_variables_kept(shared, model, check._replace(samples=[sample._replace(stretch=stretch)]))


def _with_variables_kept(shared: Shared, model: Model, check: Check) -> Changed:
    """A tracker takes numbers from its counter while it is checked, and the job must not miss those."""
    before = model.variables.copy()
    try:
        return _changed_outputs(shared, model, check)
    finally:
        if not model.has_kept(check.samples[0].stretch.entry):
            model.variables.undo_changes(before)


def _changed_outputs(shared: Shared, model: Model, check: Check) -> Changed:
    rerun = Rerun(shared, model, check.samples, progress=check.progress)
    windows = windows_in(*(sample.stretch.part.expression for sample in check.samples))
    tolerance = NETWORK if model.may_run_network([window.func for window in windows]) else PLAIN
    without_flips = tolerance._replace(flips=0)
    can_regroup = not shared.batching.carries  # a carry's batches are never shared, and it may count them

    first = rerun.as_saved()
    expected, changed = [rerun.saved], differences(rerun.saved, first, tolerance)
    if check.has_other_batch_size and can_regroup:
        expected.append(rerun.regrouped())
        of_batches = tolerance if tolerance is NETWORK else without_flips  # a GPU rounds by a batch's size
        changed = differences(first, expected[-1], of_batches) | changed
    is_replayed = check.samples[0].is_replayed
    if not changed:
        if is_replayed and rerun.last_carry:
            model.keep(check.samples[0].stretch.entry, rerun.last_carry)
        return {}
    if is_replayed and check.has_run_here and model.variables.unpicklable:
        return changed  # what the last call left in that variable stays, and would spoil the replay

    noisy = _noisy_outputs(rerun, first, without_flips)
    varying = {name: row for name, row in changed.items() if name in noisy}
    if varying and check.may_lose_state:
        memory = Memory(model, rerun, first, without_flips)
        if not check.is_finished:
            memory.refuse_if_lost(varying)
        elif not shared.opening:  # or else the video may have followed others
            noisy -= memory.changed_in_first_batch(varying)
    changed = _without(changed, noisy)
    if changed and can_regroup and not (check.has_same_batches or check.has_other_batch_size):
        changed = _without(changed, set(differences(first, rerun.regrouped(), without_flips)))
    if changed and tolerance is NETWORK:
        changed = _without(changed, within_reach(first, expected, rerun.perturbed()))
    return changed


def _without(changed: Changed, excused: set[str]) -> Changed:
    return {name: row for name, row in changed.items() if name not in excused}


def _noisy_outputs(rerun: Rerun, first: Outputs, tolerance: Tolerance) -> set[str]:
    """Those that differ from run to run."""
    noisy: set[str] = set()
    for _ in range(rerun.runs_for_noise):
        noisy |= differences(first, rerun.as_saved(), tolerance).keys()
        if noisy >= first.keys():
            break
    return noisy
