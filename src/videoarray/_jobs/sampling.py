"""Choose the saved batches that a resume computes again: a few that are cheap to read, and not empty."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from videoarray._expressions.batching import Batching
from videoarray._expressions.nodes import Expression, labels
from videoarray._expressions.parts import Subexpression, earliest_frames
from videoarray._io.place import Place
from videoarray._jobs import opening, plan
from videoarray._jobs.assembly import Catalogue
from videoarray._jobs.carry import State
from videoarray._jobs.opening import Opening
from videoarray._jobs.plan import Done, RowRange, Unopened
from videoarray._jobs.rerunning import Sample
from videoarray._jobs.saved_rows import BEST_SCORE, SavedVideo, SavedVideos
from videoarray._model.index import Ints
from videoarray._model.pieces import Entry
from videoarray._planning.selecting import Numbers, as_array
from videoarray._video_sets.sources import Listed

MOST_BATCHES = 3
MOST_REPLAYED_ROWS = 1024  # that are decoded or replayed only to reach a batch that tells more
LEAST_FILLED_SHARE = 1 / 4  # of as many rows as an output fills in its best batch
VIDEOS_A_SEARCH, MOST_SEARCHES = 32, 4  # another search follows if none of those videos is as it was


class Candidate(NamedTuple):
    """A video whose saved rows may be computed again. Its tasks began at the `edges`."""

    entry: Entry
    expression: Expression
    rows: Numbers
    edges: Ints
    saved: SavedVideo
    forced: Done  # rows that other code made, and that the user has chosen to keep
    state: State | None = None  # with which it goes on
    is_replayed: bool = False


def samples(candidates: Sequence[Candidate], batching: Batching, *, may_lose_state: bool) -> list[Sample]:
    """Up to three batches, shared out among the videos."""
    if batching.is_serial:
        return [sample for candidate in candidates[:1] for sample in _first_batches(candidate, batching)]
    found: list[Sample] = []
    for at, candidate in enumerate(candidates):
        count = (MOST_BATCHES - len(found)) // (len(candidates) - at)
        chosen = _best_batches(candidate, batching, count, may_lose_state=may_lose_state)
        found += [_sample(candidate, rows, batching) for rows in chosen]
    return found


def _batches(candidate: Candidate, batching: Batching) -> Iterator[range]:
    """The batches of a video, as ranges of its rows, but for those that cannot be compared."""
    is_comparable = candidate.saved.is_comparable.copy()
    for start, stop in candidate.forced:
        is_comparable[start:stop] = False
    fitted = batching.fitted(len(candidate.expression), candidate.expression.row_bytes)
    for start, end in pairwise(candidate.edges.tolist()):
        for rows, _ in fitted.spans(as_array(candidate.rows[start:end])):
            stop = start + len(rows)
            if is_comparable[start:stop].all():
                yield range(start, stop)
            start = stop


def _first_batches(candidate: Candidate, batching: Batching) -> list[Sample]:
    """The first that have something in them, since a carry may have to be replayed up to there."""
    batches: list[range] = []
    for rows in _batches(candidate, batching):
        if rows.start != (batches[-1].stop if batches else 0):  # the carry has seen rows that may vary
            break
        batches.append(rows)
    if not batches:
        return []
    starts = np.array([rows.start for rows in batches])
    is_filled = candidate.saved.scores[:, : batches[-1].stop] > 0
    filled_rows = np.add.reduceat(is_filled, starts, axis=1, dtype=int)  # by output and batch
    first_filled = starts[filled_rows.any(axis=0).argmax()]
    filled_rows = filled_rows[:, starts <= first_filled + MOST_REPLAYED_ROWS]
    # A stray detection does not make a batch worth comparing.
    is_full = filled_rows > LEAST_FILLED_SHARE * filled_rows.max(axis=1, keepdims=True)
    best = int(is_full.sum(axis=0).argmax())
    # A tracker treats its first frame unlike the others, so the sample begins a batch early.
    chosen = batches[0 if best < MOST_BATCHES else best - 1 :][:MOST_BATCHES]
    return [_sample(candidate, range(chosen[0].start, chosen[-1].stop), batching)]


def _best_batches(
    candidate: Candidate, batching: Batching, count: int, *, may_lose_state: bool
) -> list[range]:
    """Those with the most in their rows, and of those the nearest to keyframes, spread over the video."""
    batches = list(_batches(candidate, batching))
    if batching.carries:  # only at the start of a task had the carry seen just the rows of its warmup
        batches = [rows for rows in batches if rows.start in candidate.edges]
    if not batches:
        return []
    distances = _distances_from_keyframes(candidate, batches)
    chosen: list[range] = []
    if may_lose_state:
        near = [rows for rows in batches if distances[rows] <= MOST_REPLAYED_ROWS]
        chosen = _latest_batches(candidate, near)[: max(count - 1, 0)]
    batch_size = max(map(len, batches))
    ranked: dict[tuple[int, int], list[range]] = {}
    for rows in batches:
        if rows not in chosen:
            ranked.setdefault((-_score(candidate, rows), distances[rows] // batch_size), []).append(rows)
    for _, equals in sorted(ranked.items()):
        places = np.linspace(0, len(equals) - 1, min(len(equals), count - len(chosen))).round()
        chosen += [equals[int(place)] for place in places]
    return sorted(chosen, key=lambda rows: rows.start)


def _latest_batches(candidate: Candidate, batches: Sequence[range]) -> list[range]:
    """The last batch that has something in it and the very last, if the video has rows left to do.

    The first has a tracker's highest identity, which a new tracker would not give. The second leaves the
    function with the frames that it had last seen.
    """
    if not batches or candidate.saved.is_complete:
        return []
    last = batches[-1]
    last_filled = next((rows for rows in reversed(batches) if _score(candidate, rows)), last)
    return [last] if last_filled == last else [last_filled, last]


def _score(candidate: Candidate, rows: range) -> int:
    """How much a batch has in its rows."""
    return int(candidate.saved.scores[:, rows.start : rows.stop].max(axis=1).sum())


def _distances_from_keyframes(candidate: Candidate, batches: Sequence[range]) -> dict[range, int]:
    """For each batch, how many frames must be decoded before its first."""
    firsts = as_array(candidate.rows)[[rows.start for rows in batches]]
    frames = as_array(earliest_frames(candidate.expression, firsts)).clip(0)
    keyframes = np.union1d(0, candidate.expression.origin.reader.safe_keyframes)
    distances = frames - keyframes[keyframes.searchsorted(frames, "right") - 1]
    return dict(zip(batches, distances.tolist(), strict=True))


def _sample(candidate: Candidate, chosen: range, batching: Batching) -> Sample:
    expression, rows = candidate.expression, candidate.rows[chosen.start : chosen.stop]
    fitted = batching.fitted(len(expression), expression.row_bytes)
    before = fitted.lead(candidate.rows[: chosen.start])
    part = Subexpression(
        expression, fitted.needed(as_array(candidate.rows[chosen.start - len(before) : chosen.stop]))
    )
    state = candidate.state if candidate.state and not candidate.state.stop else None
    stretch = RowRange(candidate.entry, part, rows, chosen.start, before, state)
    frames = labels(expression, rows)["frames"]
    return Sample(stretch, frames, candidate.saved.outputs(chosen), candidate.is_replayed)


def candidates_among(
    given: Sequence[Unopened],
    how: Opening,
    batching: Batching,
    saved: SavedVideos,
    catalogue: Catalogue,
    forced: Mapping[str, Done],
) -> list[Candidate]:
    """Up to three videos of `map_videos` that still exist unchanged, and whose rows have the most in them.

    Those that this call was `given` come first, and then the small ones.
    """
    listed = [unopened.video for unopened in given]
    by_id = {unopened.entry["id"]: unopened.video for unopened in given if unopened.entry}
    entries = [entry for entry in catalogue.latest.values() if catalogue.done(entry)]
    entries = [entry for entry in entries if plan.saved_prefix(forced.get(entry["id"], ())) < entry["rows"]]
    entries.sort(
        key=lambda entry: (not saved.may_have_items(entry), entry["id"] not in by_id, entry["stamp"][0])
    )
    videos = ((entry, by_id.get(entry["id"]) or _former(entry, listed)) for entry in entries)
    existing = ((entry, video) for entry, video in videos if video)
    found: list[Candidate] = []
    for _ in range(MOST_SEARCHES):
        for entry, video, rows in _fullest_first(islice(existing, VIDEOS_A_SEARCH), saved):
            if opened := opening.reopened(video, entry, catalogue.checksums(entry), how, batching.clip):
                edges = np.array([0, entry["rows"]])
                found.append(Candidate(*opened, edges, rows, forced.get(entry["id"], ())))
            if len(found) == MOST_BATCHES:
                break
        if found:
            break
    return found


def _fullest_first(
    videos: Iterable[tuple[Entry, Listed]], saved: SavedVideos
) -> Iterator[tuple[Entry, Listed, SavedVideo]]:
    """A video that has something in every output is given at once, so that the others need not be read."""
    others = []
    for entry, video in videos:
        rows = saved.video(entry)
        best = rows.scores.max(axis=1, initial=0)
        if (best == BEST_SCORE).all():
            yield entry, video, rows
        else:
            others.append((int(best.sum()), entry, video, rows))
    for _, entry, video, rows in sorted(others, key=lambda other: -other[0]):
        yield entry, video, rows


def _former(entry: Entry, listed: Sequence[Listed]) -> Listed | None:
    """A file that an earlier call listed, and this one does not.

    A store may come from anyone, so a URL in it is followed only into a folder that this call names.
    """
    name = entry["name"]
    if entry["key"] != name or entry["stamp"][0] < 0:  # it is not known by the path of one file
        return None
    if "://" not in name and not name.startswith(("\\\\", "//")):  # nor is it on a server of Windows's
        return Listed(name, name, [Place(name, True)], is_file=True) if os.path.isfile(name) else None
    folder, _, basename = name.rpartition("/")
    beside = (
        video.places[0] for video in listed if video.is_file and video.name.rpartition("/")[0] == folder
    )
    place = next(beside, None)
    return Listed(name, name, [place.folder / basename], is_file=True) if place else None
