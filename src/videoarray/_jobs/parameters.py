"""What must be the same for a job to be resumed: its video and its parameters.

A store records each parameter under the name by which an error calls it, so neither those names nor the way
that their values are made may change.
"""

from collections.abc import Callable
from typing import Any

from videoarray._expressions.batching import Batching, keywords_of
from videoarray._expressions.fingerprints import fingerprint_of
from videoarray._expressions.labels import has_times, times_of
from videoarray._expressions.nodes.arrays import ArrayOrigin
from videoarray._expressions.nodes.base import Expression
from videoarray._expressions.nodes.window import windows_in
from videoarray._expressions.traversal import reads_in, walk
from videoarray._model.entries import PacketChecksums
from videoarray._model.identity import Identity, digest_of, frames_id, query_id
from videoarray._model.index import Ints
from videoarray._model.options import Options
from videoarray._reading.opened_video import Video
from videoarray._runtime.log import warn_at_caller
from videoarray._scanning.upgrade import was_misread
from videoarray._stores.result_records import TIMES, JobParameters
from videoarray._stores.results import ResultStore

SELECTION = "selection of frames"
QUOTED = ("version", "fps", "function", "count", "clip", "warmup", "overlap")  # an error gives their values


def of_map_frames(
    func: Callable[..., Any],
    version: str | None,
    batching: Batching,
    expression: Expression,
    rows: Ints,
    order: Ints,
    first_date: tuple[int, str] | None,
) -> JobParameters:
    """The parameters of `map_frames`, less those `of_identity`. Its result has `rows` in that `order`."""
    video = expression.video_of_origin
    return (
        JobParameters({"function": "map_frames", "version": version})
        | _of_batching(batching)
        | (_of_times(expression) if video is None else of_reading(video))
        | of_selection(expression, rows, order, batching)
        | _of_paths(func, expression)
        | JobParameters({"first date": list(first_date) if first_date else None})
    )


def of_map_videos(
    version: str | None, batching: Batching, options: Options, fps: float | None, count: int | None
) -> JobParameters:
    """The parameters of `map_videos`. Its videos are not among them, since those may come and go."""
    return (
        JobParameters({"function": "map_videos", "fps": fps, "count": count, "version": version})
        | _of_batching(batching)
        | _of_options(options, options.stream, options.plane)
    )


def _of_batching(batching: Batching) -> JobParameters:
    return JobParameters(
        {
            "overlap": list(batching.overlap),
            "clip": list(batching.clip) if batching.clip else None,
            "use of carry": batching.carries,
            "warmup": batching.warmup,
        }
    )


def _of_options(options: Options, stream: int | None, plane: object) -> JobParameters:
    """The parameter that says which stream and plane of a file are read, and as what pixels."""
    values = {**options.pixels.recorded_fields, "stream": stream}
    if plane:
        values["plane"] = plane
    return JobParameters({"set of options": values})


def of_reading(video: Video) -> JobParameters:
    """The parameters of `map_frames` that say how its video is read."""
    header = video.indexes[0].header
    times = JobParameters({TIMES: digest_of(video.times.astype("<f8").tobytes())})
    return _of_options(video.options, header.stream_position, header.plane) | times


def _of_times(expression: Expression) -> JobParameters:
    """The parameter for the times of an array that is taken for a video. It is None if the rows have none."""
    times = times_of(expression, range(len(expression)))
    return JobParameters({TIMES: digest_of(times.astype("<f8").tobytes()) if has_times(expression) else None})


def of_selection(expression: Expression, rows: Ints, order: Ints, batching: Batching) -> JobParameters:
    """The parameter that says which rows are done, in which `order`, and how they are made."""
    operations = [] if expression.is_plain_video else [fingerprint_of(expression, batching.needed(rows))]
    return JobParameters({SELECTION: digest_of(rows[order].astype("<i8").tobytes(), *operations)})


def _of_paths(func: Callable[..., Any], expression: Expression) -> JobParameters:
    """The paths of the videos, which count only if one of the user's functions is told them."""
    functions = [func, *(node.func for node in windows_in(expression))]
    if not any("source" in keywords_of(function) for function in functions):
        return JobParameters()
    paths = {place.name for read in reads_in(expression) for place in read.video.places}
    paths |= {node.name[0] for node in walk(expression) if isinstance(node, ArrayOrigin)}
    return JobParameters({"path": digest_of(sorted(paths))})


def of_identity(video: Video, identity: Identity) -> JobParameters:
    """The parameters whose values depend on the kind of `identity` by which a store knows its video."""
    video_hash = identity.version or identity.content_hash
    return JobParameters(
        {
            "query in the video's URL": query_id(video.contents) if identity.version else None,
            "numbering of frames": frames_id(video_hash, video.indexes, video.options.pixels),
        }
    )


def identity_of_array(array: Expression) -> Identity:
    """What a store knows an array by. Its values are compared apart: see Note [Checksums of rows]."""
    return Identity(content_hash=digest_of("array", array.shape, array.dtype.name))


def recorded_identity(store: ResultStore) -> Identity:
    """What a store of `map_frames` knows its video by."""
    return store.record.job.identity or Identity()


def check_video(store: ResultStore, video: Video, checksums: PacketChecksums) -> None:
    """Raise unless the store's rows, whose packets have these `checksums`, came from this video."""
    if not video.matches(recorded_identity(store)._replace(packet_checksums=checksums)):
        raise _refusal(store, "video")
    is_of_first_release = store.record.reader_version is None
    if is_of_first_release and any(was_misread(index, video.options.pixels) for index in video.indexes):
        warn_at_caller(
            f"{store.place} was computed by a videoarray that may have misread {video.name}. "
            "Pass overwrite=True to compute it again.",
            RuntimeWarning,
        )


def check_array(store: ResultStore, array: Expression) -> None:
    """Raise unless the store was started with an array of this shape and dtype."""
    if recorded_identity(store) != identity_of_array(array):
        raise _refusal(store, "video, or an array of another shape or dtype")


def changed_array_error(store: ResultStore) -> ValueError:
    return _refusal(store, "array")


def check_parameters(store: ResultStore, recorded: JobParameters, current: JobParameters) -> None:
    """Raise if the `current` parameters differ from those `recorded`. One that was not fits any value."""
    name = current.first_difference(recorded)
    if name is not None:
        raise _refusal(store, name)


def _refusal(store: ResultStore, name: str) -> ValueError:
    """The error for a resume with another video, or with another value of the parameter of this name."""
    remedy = "Call with the same one, or give a new place."
    if name == "video" and recorded_identity(store).version:
        remedy = (
            "videoarray 0.1.0 started it, and knew a video by its size, samples and modification time. If "
            "this is a copy, give it the time of the original (touch -r) to go on. Or else give a new place."
        )
    elif name == "video":
        remedy = "This one's bytes differ. Call with the original or a copy of it, or give a new place."
    elif name == "array":
        remedy = (
            "This one, or a lazy operand, has other values in rows that are done. Call with the original or "
            "a copy of it, or give a new place."
        )
    elif name == SELECTION:
        remedy = f"A processed array must also have the same operations and operands. {remedy}"
        if store.was_begun_by_0_3_or_earlier:
            remedy += (
                " An earlier release began it, and computed windows, bins, quantiles and products over time "
                "otherwise. If the array has such an operand, finish the job with that release."
            )
    elif name == "path":
        remedy = f"It counts because the function takes source. {remedy}"
    elif name in QUOTED:
        remedy = f"That was {store.record.job.parameters.values[name]!r}. {remedy}"
    return ValueError(
        f"cannot resume {store.place}: it was started with another {name}. {remedy} The saved work is "
        "untouched, and open_results shows it."
    )
