"""What must be the same for a job to be resumed: its video and its terms."""

import hashlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from videoarray._code.hashing import BLOCK_BYTES, Hasher
from videoarray._expressions.batching import Batching, keywords_of
from videoarray._expressions.nodes import (
    Array,
    Constant,
    Expression,
    Operation,
    Read,
    Take,
    Window,
    is_lazy,
    walk,
    windows_in,
)
from videoarray._expressions.parts import needed_rows
from videoarray._model.identity import Identity, digest_of, frames_id, query_id
from videoarray._model.index import Ints
from videoarray._planning.selecting import Numbers, as_array
from videoarray._reading import packet_checksums
from videoarray._reading.opened_video import Video
from videoarray._scanning.upgrade import was_misread
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node

SELECTION = "selection of frames"


def _by_value(expression: Expression, rows: Numbers, *, reads: bool) -> str:
    """A hash of how these rows are made, wherever their videos lie. The user's functions are left out.

    Unless it `reads`, so are the packets of large files, and the values of lazy operands.
    """
    needed, hasher = needed_rows([(expression, rows)]), Hasher()
    several = len({node.token for node in walk(expression) if isinstance(node, Read)}) > 1
    hashes: dict[Expression, str] = {}
    for node in walk(expression):
        own: list[Any] = [
            node.shape,
            str(node.dtype),
            node.axis,
            [hashes[operand] for operand in node.operands],
        ]
        if isinstance(node, Read):
            video = node.video
            own += [
                frames_id(video.content_hash, video.indexes, video.options.pixels),
                hasher.of(video.times),
            ]
            own.append(several and video.options.errors)  # or else the saved status tells
            if reads and node.token != expression.origin.token and len(frames := needed[node.token][1]):
                # A job keeps checksums of its own video as it goes, so only those of others are read now.
                own += [spans for *_, spans in packet_checksums.checksums_of(video.reader, frames)]
        elif isinstance(node, Take):
            own += [hasher.of(as_array(node.rows).astype("<i8")), hasher.of(node.times)]
        elif isinstance(node, Operation):
            own += [
                getattr(node.function, "__name__", ""),
                hasher.of((node.arguments, sorted(node.keywords.items()))),
            ]
        elif isinstance(node, Window):
            own += [node.batching.overlap, hasher.of(node.options)]
        elif is_lazy(node) and not reads:
            pass
        elif isinstance(node, Constant):
            own.append(hasher.of(node.values.read()[0] if hasattr(node.values, "part") else node.values))
        elif isinstance(node, Array):
            own.append(_rows_hash(node, needed[node.token][1]))
        hashes[node] = digest_of(type(node).__name__, *own)
    return hashes[expression]


def _rows_hash(node: Array, rows: Numbers) -> str:
    """A lazy operand is read a few blocks at a time, and its hash does not depend on them."""
    values, masks = (hashlib.sha1(usedforsecurity=False) for _ in range(2))
    step = max(1, BLOCK_BYTES // node.row_bytes, *np.diff(getattr(node.values, "edges", [])).tolist())
    for start in range(0, len(rows), step):
        block = node.read(rows[start : start + step])[0]
        values.update(np.ascontiguousarray(np.ma.filled(block, 0)).tobytes())
        masks.update(np.ma.getmaskarray(block).tobytes() if node.masked else b"")
    return digest_of(values.hexdigest(), masks.hexdigest())


def of_batches(how: Batching) -> Node:
    clip = how.clip and list(how.clip)
    return {"overlap": list(how.overlap), "clip": clip, "use of carry": how.carries, "warmup": how.warmup}


def of_expression(expression: Expression, rows: Numbers | None = None) -> str:
    """A hash of how some rising rows, or all, are made from their videos."""
    return _by_value(expression, range(len(expression)) if rows is None else rows, reads=True)


def of_unread_expression(expression: Expression) -> str:
    """As much of that hash as is known without reading a packet or a lazy array."""
    return _by_value(expression, range(len(expression)), reads=False)


def of_reading(video: Video) -> Node:
    """The terms of `map_frames` that say how its video is read."""
    header = video.indexes[0].header
    plane = {"plane": header.plane} if header.plane else {}
    return {
        "set of options": {**video.options.pixels.terms, "stream": header.stream_position, **plane},
        "set of timestamps": digest_of(video.times.astype("<f8").tobytes()),
    }


def of_frames(func: Callable[..., Any], expression: Expression, rows: Ints, needed: Numbers) -> Node:
    """The terms of `map_frames` that say which rows are done. The `needed` ones include the neighbours."""
    video = expression.origin.video
    made = [] if isinstance(expression, Read) else [of_expression(expression, needed)]
    functions = [func, *(node.func for node in windows_in(expression))]
    is_told = any("source" in keywords_of(function) for function in functions)
    reads = (node for node in walk(expression) if isinstance(node, Read))
    return {
        **of_reading(video),
        SELECTION: digest_of(rows.astype("<i8").tobytes(), *made),
        **(
            {"path": digest_of(sorted({p.name for read in reads for p in read.video.places}))}
            if is_told
            else {}
        ),
    }


def of_video(video: Video, identity: Identity) -> Node:
    """The terms that go with the `identity` by which a store knows its video."""
    return {
        "query in the video's URL": query_id(video.contents) if identity.version else None,
        "numbering of frames": frames_id(
            identity.version or identity.content_hash, video.indexes, video.options.pixels
        ),
    }


def check_video(store: ResultStore, video: Video, checksums: list[Any]) -> None:
    if not video.matches(Identity(**store.record["identity"], packet_checksums=checksums)):
        raise refusal(store, "video")
    if "reader_version" not in store.record and any(
        was_misread(i, video.options.pixels) for i in video.indexes
    ):
        warnings.warn(
            f"{store.place} was computed by a videoarray that may have misread {video.name}. "
            "Pass overwrite=True to compute it again.",
            RuntimeWarning,
            stacklevel=5,
        )


def check_terms(store: ResultStore, started: Node, terms: Node) -> None:
    """Raise unless the store was `started` with these terms. One that it does not record fits any value."""
    if differing := [key for key, value in terms.items() if started.get(key, value) != value]:
        raise refusal(store, differing[0])


def refusal(store: ResultStore, term: str) -> ValueError:
    remedy = "Call with the same one, or give a new place."
    if term == "video" and store.record["identity"].get("version"):
        remedy = (
            "videoarray 0.1.0 started it, and knew a video by its size, samples and modification time. If "
            "this is a copy, give it the time of the original (touch -r) to go on. Or else give a new place."
        )
    elif term == "video":
        remedy = "This one's bytes differ. Call with the original or a copy of it, or give a new place."
    elif term == SELECTION:
        remedy = f"A processed array must also have the same operations and operands. {remedy}"
    elif term == "path":
        remedy = f"It counts because the function takes source. {remedy}"
    elif term in ("version", "fps", "function", "count", "clip", "warmup", "overlap"):
        remedy = f"That was {store.record['job'][term]!r}. {remedy}"
    return ValueError(
        f"cannot resume {store.place}: it was started with another {term}. {remedy} The saved work is "
        "untouched, and open_results shows it."
    )
