"""What must be the same for a job to be resumed: its video, its terms and its code."""

import contextlib
import hashlib
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from videoarray._array import VideoArray
from videoarray._expressions.batching import Batching, keywords_of
from videoarray._expressions.nodes import Array, Constant, Expression, Operation, Read, Take, Window, walk
from videoarray._expressions.parts import needed_rows
from videoarray._frame_source import expression_of
from videoarray._jobs.hashing import BLOCK_BYTES, Hasher
from videoarray._model.identity import Identity, digest_of, frames_id, query_id
from videoarray._model.index import Ints
from videoarray._planning.selecting import Frames, as_array
from videoarray._reading import packet_checksums
from videoarray._reading.opened_video import Video
from videoarray._scanning.upgrade import was_misread
from videoarray._stores.results import ResultStore
from videoarray._stores.zarr_files import Node

Hashes = dict[str, str]
SELECTION = "selection of frames"
IN_VIDEO = " in the video "
MOST_NAMED = 8

# By a store's claim and recorded code, the hashes at the end of this process's last call. What `func` itself
# has changed by then, such as a counter or a model that it loads on first use, is no change of the user's.
_left_by_func: dict[str, Hashes] = {}


def code_of(code: Sequence[object], expressions: Mapping[str, Expression]) -> Hashes:
    """The hashes of func, setup and carry, and of the functions in the videos, which are given by name."""
    hasher, of_videos = Hasher(_of_video), Hashes()
    for name, value in zip(("func", "setup", "carry"), code, strict=True):
        hasher.add(name, value)
    for name, expression in expressions.items():
        _add_functions(own := Hasher(_of_video) if name else hasher, expression)
        of_videos |= {f"{key}{IN_VIDEO}{name}": value for key, value in own.hashes().items() if name}
    return hasher.hashes() | of_videos


def with_other_videos(before: Hashes, now: Hashes) -> tuple[Hashes, Hashes]:
    """Each with the hashes of the videos that only the other has, since videos may come and go."""
    return tuple(  # type: ignore[return-value]
        {name: value for name, value in other.items() if IN_VIDEO in name} | own
        for own, other in ((before, now), (now, before))
    )


def _add_functions(hasher: Hasher, expression: Expression) -> None:
    for node in walk(expression):
        if isinstance(node, Window):
            hasher.add("the function in apply", node.func)
        elif isinstance(node, Operation):
            hasher.of(node.function)  # it may wrap one of the user's


def _of_video(hasher: Hasher, value: Any) -> str | None:
    """A video that the code refers to counts by its content and options, so that it need not be decoded."""
    kinds = ("dask.array", "Array"), ("xarray", "DataArray")
    lazy = (getattr(sys.modules[module], name) for module, name in kinds if module in sys.modules)
    is_array = isinstance(value, (VideoArray, *lazy))
    if is_array and value.dtype.kind in "biufc":
        with contextlib.suppress(TypeError):  # it does not know its frames
            _add_functions(hasher, expression := expression_of(value))
            return _by_value(expression, range(len(expression)), reads_packets=False)
    return None


def _by_value(expression: Expression, rows: Frames, *, reads_packets: bool) -> str:
    """A hash of how these rows are made, wherever their videos lie. The user's functions are left out."""
    needed, hasher = needed_rows([(expression, rows)]), Hasher(lambda *_: None)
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
            if (
                reads_packets
                and node.token != expression.origin.token
                and len(frames := needed[node.token][1])
            ):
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
        elif isinstance(node, Constant):
            own.append(hasher.of(node.values.read()[0] if hasattr(node.values, "part") else node.values))
        elif isinstance(node, Array):
            own.append(_rows_hash(node, needed[node.token][1]))
        hashes[node] = digest_of(type(node).__name__, *own)
    return hashes[expression]


def _rows_hash(node: Array, rows: Frames) -> str:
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


def of_expression(expression: Expression, rows: Frames | None = None) -> str:
    """A hash of how some rising rows, or all, are made from their videos."""
    return _by_value(expression, range(len(expression)) if rows is None else rows, reads_packets=True)


def of_frames(func: Callable[..., Any], expression: Expression, rows: Ints, needed: Frames) -> Node:
    """The terms of `map_frames` that say which rows are done. The `needed` ones include the neighbours."""
    video = expression.origin.video
    made = [] if isinstance(expression, Read) else [of_expression(expression, needed)]
    functions = [func, *(node.func for node in walk(expression) if isinstance(node, Window))]
    is_told = any("source" in keywords_of(function) for function in functions)
    reads = (node for node in walk(expression) if isinstance(node, Read))
    return {
        "set of options": {**video.options.pixels.terms, "stream": video.indexes[0].header.stream_position},
        "set of timestamps": digest_of(video.times.astype("<f8").tobytes()),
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


def recorded(store: ResultStore, changes: list[Node]) -> tuple[Node, Hashes | None]:
    """The store's terms and code, after the `changes` of later calls. An earlier release recorded no code."""
    terms, code = store.record["job"], store.record["code"]
    for change in changes:
        terms, code = terms | change["terms"], change["code"]
    return terms, code


def check_terms(store: ResultStore, started: Node, terms: Node) -> None:
    """Raise unless the store was `started` with these terms. One that it does not record fits any value."""
    if differing := [key for key, value in terms.items() if started.get(key, value) != value]:
        raise refusal(store, differing[0])


def changed_code(store: ResultStore, recorded: Hashes, before: Hashes, now: Hashes) -> list[str]:
    """The names of what differs. Those that only one side has are left out if others explain them."""
    left = before | _left_by_func.get(digest_of(store.claim, recorded), {})
    names = [name for name in now | before if now.get(name) not in (before.get(name), left.get(name))]
    return [name for name in names if name in before and name in now] or names


def remember_code(store: ResultStore, before: Hashes, left: Hashes) -> None:
    _left_by_func[digest_of(store.claim, before)] = left


def code_refusal(store: ResultStore, names: list[str]) -> ValueError:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ValueError(
        f"cannot resume {store.place}: the code, or a value that it refers to, has changed since its rows "
        f"were saved: {', '.join(names[:MOST_NAMED])}{more}. Pass overwrite=True in place of resume to "
        'compute all rows again, or resume="force" to keep the saved ones, as after mending a crash. The '
        "saved work is untouched."
    )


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
