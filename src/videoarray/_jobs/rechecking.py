"""Check a resume by running it: compute some saved batches again, and compare them with the saved rows."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from videoarray._jobs import feeding
from videoarray._jobs.calling import Caller, Output
from videoarray._jobs.carry import say
from videoarray._jobs.comparing import NETWORK, PLAIN, Rows, Tolerance, differences
from videoarray._jobs.model import Code, Model
from videoarray._jobs.plan import Stretch
from videoarray._jobs.schedule import state_of
from videoarray._jobs.shared import Shared
from videoarray._model.index import Ints
from videoarray._model.pieces import Entry
from videoarray._runtime.threads import share

NOISE_ROWS, MOST_RUNS = 64, 16
REMEMBERS = (
    "cannot resume: func's rows depend on {}, which earlier batches have changed and which was not saved. "
    'Keep that state in carry, and start again with overwrite=True. With resume="force" the job goes on '
    "without it. The saved work is untouched."
)
MAY_REMEMBER = (
    "func gave its first saved batch again, but gives other rows at each further call. That is harmless if "
    "it draws seeded noise. If it remembers earlier frames, as a tracker does, a resume cannot bring those "
    "back: keep that state in carry, and start again."
)


class Sample(NamedTuple):
    """Some saved rows of one video, and the stretch that computes them."""

    stretch: Stretch
    frames: Ints
    saved: dict[str, Rows]
    is_replayed: bool  # its video has no saved carry, so the job can go on with the one that this makes


class Check(NamedTuple):
    """What to compute again, and what is known of the batches that the saved rows came from."""

    samples: Sequence[Sample]
    has_same_batches: bool  # each sample was a batch then too
    has_other_batch_size: bool  # the user has changed it since
    has_run_here: bool  # the client's process has run this job before
    is_finished: bool


class Difference(NamedTuple):
    """Where a function no longer gives the saved rows."""

    output: str
    video: str
    frame: int


class _Unreadable(Exception):
    """A sample could not be read, so there is nothing to compare."""


def run_check(shared: Shared, code: Code, check: Check) -> Difference | None:
    """The first difference that is a change of the job, and neither rounding nor the function's own noise."""
    call = state_of(shared.call_id, shared.client_id)
    with call.working(), contextlib.suppress(_Unreadable):
        if not (model := call.model(code)):
            return None
        with shared.gate.passed():
            found = (
                _with_variables_kept(shared, model, check)
                if shared.signer
                else _differences(shared, model, check)
            )
        if found:
            output = min(found, key=found.__getitem__)
            rows = [(sample.stretch.entry, frame) for sample in check.samples for frame in sample.frames]
            entry, frame = rows[found[output]]
            return Difference(output, entry.get("name", ""), int(frame))
    return None


def _with_variables_kept(shared: Shared, model: Model, check: Check) -> dict[str, int]:
    """A tracker takes numbers from its counter while it is checked, and the job must not miss those."""
    (sample,) = check.samples
    stretch = sample.stretch
    if stretch.state:
        stretch = stretch._replace(state=model.usable_state(stretch.entry, stretch.state, shared.signer))
    check = check._replace(samples=[sample._replace(stretch=stretch)])
    before = model.variables.copy()
    try:
        return _differences(shared, model, check)
    finally:
        if not model.has_kept(stretch.entry):
            model.variables.find_changes()
            model.variables.restore(model.variables.changed_among(before))


def _differences(shared: Shared, model: Model, check: Check) -> dict[str, int]:
    """The outputs that have changed, each with the first of the samples' rows at which it has."""
    as_saved, caller = _as_saved(check.samples), Caller(shared, None)
    first = _computed(shared, model, as_saved, caller)
    tolerance = NETWORK if model.may_run_network else PLAIN
    without_flips = tolerance._replace(flips=0)
    changed = differences(_joined([sample.saved for sample in check.samples]), first, tolerance)
    if check.has_other_batch_size:
        of_batches = tolerance if tolerance is NETWORK else without_flips  # a GPU rounds by a batch's size
        changed = _depending_on_batch(shared, model, check, first, of_batches) | changed
    is_replayed = check.samples[0].is_replayed
    if not changed:
        if caller.carry and is_replayed:
            model.keep(check.samples[0].stretch.entry, caller.carry)
        return {}
    if is_replayed and check.has_run_here and model.variables.unpicklable:
        return changed  # what the last call left in that variable stays, and would spoil the replay
    checksums = model.variables.checksums()
    excused = _noisy_outputs(shared, model, check, first, without_flips)
    began_alike = not check.samples[0].stretch.start and min(changed.values()) >= len(check.samples[0].frames)
    if excused and began_alike and not check.is_finished and not shared.batching.carries:
        _object_to_memory(model, checksums)
    if not (check.has_same_batches or check.has_other_batch_size):
        excused |= _depending_on_batch(shared, model, check, first, without_flips).keys()
    return {output: row for output, row in changed.items() if output not in excused}


def _noisy_outputs(
    shared: Shared, model: Model, check: Check, first: dict[str, Rows], tolerance: Tolerance
) -> set[str]:
    """Those that differ from run to run. A few rows are run several times, since they may agree by chance."""
    rows = sum(len(sample.frames) for sample in check.samples)
    noisy: set[str] = set()
    for _ in range(min(MOST_RUNS, -(-NOISE_ROWS // rows))):
        noisy |= differences(first, _computed(shared, model, _as_saved(check.samples)), tolerance).keys()
        if noisy >= first.keys():
            break
    return noisy


def _depending_on_batch(
    shared: Shared, model: Model, check: Check, first: dict[str, Rows], tolerance: Tolerance
) -> dict[str, int]:
    """The outputs that differ when the same rows come in other batches."""
    if shared.batching.carries:  # its batches are never shared, and it may count them
        return {}
    return differences(first, _computed(shared, model, _regrouped(check.samples)), tolerance)


def _object_to_memory(model: Model, checksums: Mapping[str, object]) -> None:
    """Refuse or warn for a function whose rows depend on earlier calls, with no carry to save those."""
    variables = [name for name, now in model.variables.checksums().items() if now != checksums.get(name)]
    if variables:
        raise ValueError(REMEMBERS.format(", ".join(variables)))
    say(MAY_REMEMBER)


def _as_saved(samples: Sequence[Sample]) -> list[Stretch | None]:
    return [part for sample in samples for part in (sample.stretch, None)]


def _regrouped(samples: Sequence[Sample]) -> Iterator[Stretch | None]:
    """The same rows in other batches: the first of each sample alone, or with others that have only one."""
    for sample in samples:
        stretch = sample.stretch
        yield stretch._replace(rows=stretch.rows[:1])
        if len(stretch.rows) > 1:
            yield from (None, stretch._replace(rows=stretch.rows[1:], start=stretch.start + 1), None)


def _computed(
    shared: Shared, model: Model, stretches: Iterable[Stretch | None], caller: Caller | None = None
) -> dict[str, Rows]:
    caller, failures, batches = caller or Caller(shared, None), list[Entry](), []
    for shares in feeding.batches(shared, stretches, failures, share(1)[1]):
        if output := caller(model, shares, 0):
            batches.append(_by_row(output))
    if failures:
        raise _Unreadable
    return _joined(batches)


def _by_row(output: Output) -> dict[str, Rows]:
    count, found = len(output.arrays["frame"]), {}
    for name, kind in output.schema.items():
        values = output.arrays[name]
        if kind.ragged:
            edges = output.arrays[f"{kind.group or name}_frame"].searchsorted(np.arange(1, count))
            found[name] = Rows(np.split(values, edges), is_ragged=True)
        else:
            found[name] = Rows([values[at, ...] for at in range(count)], is_ragged=False)
    return found


def _joined(batches: Sequence[dict[str, Rows]]) -> dict[str, Rows]:
    """The rows of several batches. One that had no detections lacks their keys, and gets no items."""
    is_ragged = {name: rows.is_ragged for batch in batches for name, rows in batch.items()}
    arrays: dict[str, list[Any]] = {name: [] for name in is_ragged}
    for batch in batches:
        count = max((len(rows.arrays) for rows in batch.values()), default=0)
        for name in arrays:
            arrays[name] += batch[name].arrays if name in batch else [np.empty(0)] * count
    return {name: Rows(arrays[name], is_ragged[name]) for name in arrays}
