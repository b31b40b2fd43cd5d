"""Answer the evaluator's request for frames of a video, by the way of reading that suits it."""

from collections.abc import Iterator

import numpy as np

from videoarray._expressions.columns import rising_runs
from videoarray._expressions.requests import RowRequest, RowsWithStatus, Status
from videoarray._model.status import GOOD
from videoarray._planning.selecting import Crop, Numbers, as_array
from videoarray._reading import arrays, inputs, policy
from videoarray._reading.frame_reader import Reader
from videoarray._reading.iteration import read_runs
from videoarray._reading.single_frames import one_frame
from videoarray._runtime.threads import check_wanted

MOST_SINGLE_FRAMES = 16  # that are read one by one for a single row, as a viewer's are


def decoded_rows(
    reader: Reader, request: RowRequest, crop: Crop, usual_batch_size: int
) -> Iterator[RowsWithStatus]:
    """The frames that are asked for, in batches. Nothing is read until the first batch is taken."""
    if request.settings.is_one_row and len(request.rows) <= MOST_SINGLE_FRAMES:
        return _one_by_one(reader, request, crop)
    runs = _runs(request)
    if request.batch_edges is None:
        return _in_batches(reader, request, runs, crop, usual_batch_size)
    batch_sizes = np.diff(request.batch_edges)
    if len(runs) == 1 and len(batch_sizes) == 1:
        return _all_at_once(reader, request, runs[0], crop)
    return _in_batches(reader, request, runs, crop, int(batch_sizes.max()))


def _runs(request: RowRequest) -> list[Numbers]:
    """The frames, cut into rising runs.

    A run that the caller has announced stays apart even if it follows on, so that it can have its own core.
    """
    hint = request.settings.run_hint
    if hint is None:
        return rising_runs(request.rows)
    return rising_runs(request.rows, request.due.searchsorted(hint.starts))


def _one_by_one(reader: Reader, request: RowRequest, crop: Crop) -> Iterator[RowsWithStatus]:
    """Read each frame as ``video[i]`` does, which keeps recent pictures and reads ahead of a viewer."""
    for frame in request.rows.tolist():
        damage: policy.Damage = {}
        with policy.gathered(reader.token, damage):
            pixels = one_frame(reader, frame, crop)
        yield pixels[None], _checked_status(reader, request, range(frame, frame + 1), damage)


def _all_at_once(
    reader: Reader, request: RowRequest, frames: Numbers, crop: Crop
) -> Iterator[RowsWithStatus]:
    damage: policy.Damage = {}
    with policy.gathered(reader.token, damage):
        pixels = arrays.read(reader, frames, crop, request.settings.threads)
    yield pixels, _checked_status(reader, request, frames, damage)


def _in_batches(
    reader: Reader, request: RowRequest, runs: list[Numbers], crop: Crop, batch_size: int
) -> Iterator[RowsWithStatus]:
    settings = request.settings
    reads_ahead = settings.reads_ahead and settings.threads != 1
    for batch in read_runs(
        reader,
        runs,
        batch_size,
        crop=crop,
        threads=settings.threads,
        ahead=reads_ahead,
        cut=settings.splits_runs,
    ):
        yield batch.pixels, _checked_status(reader, request, batch.frames, batch.damage)
        del batch  # so that its memory can serve the next


def _checked_status(reader: Reader, request: RowRequest, frames: Numbers, damage: policy.Damage) -> Status:
    """The status of frames that were just read. Damage raises or warns, as the video's error policy says.

    It also records the video as an input that must not be overwritten, and ends work that nobody waits for.
    """
    inputs.note_use(reader)
    check_wanted()
    if not damage:
        return np.zeros(len(frames), np.uint8)
    if request.settings.warns:
        policy.apply(reader, damage, np.unique(request.rows))
    else:
        policy.check(reader, damage, np.unique(request.rows))
    status = np.full(len(frames), GOOD, np.uint8)
    for position, frame in enumerate(as_array(frames).tolist()):
        if frame in damage:
            status[position], *_ = damage[frame]
    return status
