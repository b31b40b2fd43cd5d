"""Choose the saved batches that a resume computes again: a few that are cheap to read, and not empty."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from videoarray._expressions.batching import Batching
from videoarray._expressions.labels import labels
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.parts import earliest_frames
from videoarray._io.place import Place
from videoarray._jobs import plan
from videoarray._jobs.carry import State
from videoarray._jobs.opening import Opening, reopened
from videoarray._jobs.plan import Unopened
from videoarray._jobs.rerunning import Sample
from videoarray._jobs.saved_rows import BEST_SCORE, SavedVideo, SavedVideos
from videoarray._model.entries import SavedRanges, VideoEntry, saved_prefix
from videoarray._model.index import Ints
from videoarray._model.spans import Span, key_suffix
from videoarray._planning.selecting import Numbers, as_array
from videoarray._video_sets.sources import ListedVideo

MOST_BATCHES = 3
MOST_REPLAYED_ROWS = 1024  # that are decoded or replayed only to reach a batch that tells more
LEAST_FILLED_FRACTION = 1 / 4  # of as many rows as an output fills in its best batch
VIDEOS_A_SEARCH = 32
MOST_SEARCHES = 4  # another search follows if none of those videos is as it was


class Candidate(NamedTuple):
    """A video whose saved rows may be computed again."""

    entry: VideoEntry
    expression: Expression
    rows: Numbers
    edges: Ints  # where among those rows its tasks began, and last their number
    saved: SavedVideo
    forced: SavedRanges  # rows that other code made, and that the user has chosen to keep
    state: State | None = None  # with which it goes on
    is_replayed: bool = False  # it has no saved carry, so the job will run it again from its start


def samples(candidates: Sequence[Candidate], batching: Batching, *, may_lose_state: bool) -> list[Sample]:
    """Up to three batches, divided among the videos. With a serial carry, all are of the first."""
    if batching.is_serial:
        return _first_batches(candidates[0], batching) if candidates else []
    chosen: list[Sample] = []
    for position, candidate in enumerate(candidates):
        batch_count = (MOST_BATCHES - len(chosen)) // (len(candidates) - position)
        batches = _best_batches(candidate, batching, batch_count, may_lose_state=may_lose_state)
        chosen += [_sample(candidate, batch, batching) for batch in batches]
    return chosen


def _comparable_batches(candidate: Candidate, batching: Batching) -> Iterator[range]:
    """The batches of a video, as ranges of its rows, but for those with an unsaved, damaged or forced row."""
    is_comparable = candidate.saved.is_comparable.copy()
    for start, stop in candidate.forced:
        is_comparable[start:stop] = False
    fitted = batching.fitted(len(candidate.expression), candidate.expression.row_bytes)
    for task_start, task_stop in pairwise(candidate.edges.tolist()):
        start = task_start
        for rows, _ in fitted.spans(as_array(candidate.rows[task_start:task_stop])):
            stop = start + len(rows)
            if is_comparable[start:stop].all():
                yield range(start, stop)
            start = stop


def _first_batches(candidate: Candidate, batching: Batching) -> list[Sample]:
    """The one sample for a job whose carry sees every row, or none if no batch can be compared.

    The carry must be replayed from the video's start up to the sample. So it lies early in the video, but
    where the saved outputs are not empty, since empty ones would prove little.
    """
    batches: list[range] = []
    next_row = 0
    for batch in _comparable_batches(candidate, batching):
        if batch.start != next_row:  # after a gap, the carry has seen rows that may vary
            break
        batches.append(batch)
        next_row = batch.stop
    if not batches:
        return []
    best = _fullest_early_batch(candidate, batches)
    # The check may also run the sample with a new carry. A tracker treats its first frame unlike the others,
    # so the sample begins a batch early.
    first = 0 if best < MOST_BATCHES else best - 1
    chosen = batches[first : first + MOST_BATCHES]
    return [_sample(candidate, range(chosen[0].start, chosen[-1].stop), batching)]


def _fullest_early_batch(candidate: Candidate, batches: Sequence[range]) -> int:
    """Which of a video's first `batches` fills the most outputs, soon after the first that fills any."""
    starts = np.array([batch.start for batch in batches])
    is_filled = candidate.saved.scores[:, : batches[-1].stop] > 0
    filled_rows = np.add.reduceat(is_filled, starts, axis=1, dtype=int)  # by output and batch
    first_filled = starts[filled_rows.any(axis=0).argmax()]
    filled_rows = filled_rows[:, starts <= first_filled + MOST_REPLAYED_ROWS]
    # A stray detection does not make a batch worth comparing.
    is_full = filled_rows > LEAST_FILLED_FRACTION * filled_rows.max(axis=1, keepdims=True)
    return int(is_full.sum(axis=0).argmax())


def _best_batches(
    candidate: Candidate, batching: Batching, count: int, *, may_lose_state: bool
) -> list[range]:
    """The `count` batches with the most in their rows, and of those the nearest to keyframes.

    Among batches that are equally good, it takes some that are spread over the video.
    """
    batches = list(_comparable_batches(candidate, batching))
    if batching.carries:  # only at the start of a task had the carry seen just the rows of its warmup
        batches = [batch for batch in batches if batch.start in candidate.edges]
    if not batches:
        return []
    distances = _distances_from_keyframes(candidate, batches)
    chosen: list[range] = []
    if may_lose_state:
        near_keyframes = [batch for batch in batches if distances[batch] <= MOST_REPLAYED_ROWS]
        chosen = _latest_batches(candidate, near_keyframes)[: max(count - 1, 0)]

    batch_size = max(map(len, batches))
    by_rank: dict[tuple[int, int], list[range]] = defaultdict(list)  # the lowest rank is the best
    for batch in batches:
        if batch not in chosen:
            by_rank[-_score(candidate, batch), distances[batch] // batch_size].append(batch)
    for rank in sorted(by_rank):
        chosen += _evenly_spread(by_rank[rank], count - len(chosen))
    return sorted(chosen, key=lambda batch: batch.start)


def _evenly_spread(batches: Sequence[range], count: int) -> list[range]:
    """Up to `count` of the batches, from the first to the last."""
    positions = np.linspace(0, len(batches) - 1, min(len(batches), count)).round()
    return [batches[int(position)] for position in positions]


def _latest_batches(candidate: Candidate, batches: Sequence[range]) -> list[range]:
    """The last batch that has something in it and the very last, if the video has rows left to do.

    The first has a tracker's highest identity, which a new tracker would not give. The second leaves the
    function with the frames that it had last seen.
    """
    if not batches or candidate.saved.is_complete:
        return []
    last = batches[-1]
    last_filled = next((batch for batch in reversed(batches) if _score(candidate, batch)), last)
    return [last] if last_filled == last else [last_filled, last]


def _score(candidate: Candidate, batch: range) -> int:
    """How much a batch has in its rows: the sum of each output's best score."""
    return int(candidate.saved.scores[:, batch.start : batch.stop].max(axis=1).sum())


def _distances_from_keyframes(candidate: Candidate, batches: Sequence[range]) -> dict[range, int]:
    """For each batch, how many frames must be decoded before its first."""
    first_rows = as_array(candidate.rows)[[batch.start for batch in batches]]
    frames = as_array(earliest_frames(candidate.expression, first_rows)).clip(0)
    keyframes = np.union1d(0, candidate.expression.origin.keyframes)
    distances = frames - keyframes[keyframes.searchsorted(frames, "right") - 1]
    return dict(zip(batches, distances.tolist(), strict=True))


def _sample(candidate: Candidate, positions: range, batching: Batching) -> Sample:
    """Read the saved outputs of a video's rows at these `positions`, and plan to compute them again."""
    expression = candidate.expression
    fitted = batching.fitted(len(expression), expression.row_bytes)
    # A state for a later row has seen the sample already. One for row 0 has the variables to begin with.
    state = candidate.state if candidate.state and candidate.state.stop == 0 else None
    row_range = plan.range_of_rows(candidate.entry, expression, candidate.rows, positions, fitted, state)
    frames = labels(expression, row_range.rows)["frames"]
    return Sample(row_range, frames, candidate.saved.outputs(positions), candidate.is_replayed)


def candidates_among(
    videos: Sequence[Unopened],
    opening: Opening,
    batching: Batching,
    saved: SavedVideos,
    forced_rows: Mapping[str, SavedRanges],
) -> list[Candidate]:
    """Up to three videos of `map_videos` that still exist unchanged, and whose rows have the most in them.

    They need not be among the `videos` of this run.
    """
    existing = _existing_videos(videos, saved, forced_rows)
    candidates: list[Candidate] = []
    for _ in range(MOST_SEARCHES):
        for entry, listed, saved_video in _fullest_first(islice(existing, VIDEOS_A_SEARCH), saved):
            opened = reopened(listed, entry, saved.catalogue.checksums(entry), opening, batching)
            if opened is None:
                continue
            edges = np.array([0, entry.row_count])
            candidates.append(Candidate(*opened, edges, saved_video, forced_rows.get(entry.id, ())))
            if len(candidates) == MOST_BATCHES:
                break
        if candidates:
            break
    return candidates


def _existing_videos(
    videos: Sequence[Unopened], saved: SavedVideos, forced_rows: Mapping[str, SavedRanges]
) -> Iterator[tuple[VideoEntry, ListedVideo]]:
    """The store's videos that have rows to compare, and whose files may still be there.

    Those with items in a ragged output come first, then the `videos` of this run, and then the small files.
    """
    catalogue = saved.catalogue
    listed = [unopened.video for unopened in videos]
    listed_by_id = {unopened.entry.id: unopened.video for unopened in videos if unopened.entry}

    def has_rows_to_compare(entry: VideoEntry) -> bool:
        is_all_forced = saved_prefix(forced_rows.get(entry.id, ())) >= entry.row_count
        return bool(catalogue.saved_ranges(entry)) and not is_all_forced

    def rank(entry: VideoEntry) -> tuple[bool, bool, int]:
        return not saved.may_have_items(entry), entry.id not in listed_by_id, entry.stamp.size

    for entry in sorted(filter(has_rows_to_compare, catalogue.latest.values()), key=rank):
        video = listed_by_id.get(entry.id) or _formerly_listed(entry, listed)
        if video:
            yield entry, video


def _fullest_first(
    videos: Iterable[tuple[VideoEntry, ListedVideo]], saved: SavedVideos
) -> Iterator[tuple[VideoEntry, ListedVideo, SavedVideo]]:
    """The videos with their saved rows, those with the most in their rows first.

    One that has something in every output is given at once, so that the others need not be read.
    """
    by_score = defaultdict(list)
    for entry, listed in videos:
        saved_video = saved.video(entry)
        best_scores = saved_video.scores.max(axis=1, initial=0)  # of each output
        if (best_scores == BEST_SCORE).all():
            yield entry, listed, saved_video
        else:
            by_score[int(best_scores.sum())].append((entry, listed, saved_video))
    for score in sorted(by_score, reverse=True):
        yield from by_score[score]


def _formerly_listed(entry: VideoEntry, listed: Sequence[ListedVideo]) -> ListedVideo | None:
    """The file of a video that an earlier run listed and this one does not, if it can safely be reached.

    A store may come from anyone, so a URL in it is followed only into a folder that this run has `listed`.
    """
    if entry.stamp.size < 0:  # it is not known by the path of one file
        return None
    path = entry.key.removesuffix(key_suffix(entry.span))
    span = Span.from_text(entry.span) if entry.span else None

    def at(place: Place) -> ListedVideo:
        return ListedVideo(path, entry.name, [place], is_file=True, span=span)

    is_remote = "://" in path or path.startswith(("\\\\", "//"))  # the latter lie on a server of Windows's
    if not is_remote:
        return at(Place(path, True)) if os.path.isfile(path) else None
    if path != entry.name:  # a query in its URL picks it, and the store has only a hash of that
        return None
    folder, _, basename = path.rpartition("/")
    for video in listed:
        video_folder, _, _ = video.name.rpartition("/")
        if video.is_file and video_folder == folder:
            return at(video.places[0].folder / basename)
    return None
