"""``videoarray check``: a verdict on a video, and on each of its files."""

from collections.abc import Callable, Iterator
from typing import Any

from videoarray._array import VideoArray
from videoarray._io import urls
from videoarray._io.finding import find_files, given_places
from videoarray._io.place import Place
from videoarray._model.facts import VERDICTS, Report
from videoarray._model.wording import printable
from videoarray._reading.findings import file_faults
from videoarray._reading.segments import find_segments

Result = dict[str, Any]

STATUSES = ("sound", "damaged", "unreadable")  # by exit status


def checked(source: str, options: dict[str, Any], complain: Callable[[Exception], object]) -> Result:
    """For several files it has `files`, with a result for each, whether or not they open as one video."""
    name, files = urls.redacted(source) if "://" in source else source, []
    try:
        files = find_files(source, {})
        find_segments(given_places(source, {}))
    except ValueError as doubt:
        if len(files) > 1:
            return _apart(name, str(doubt), [_alone(file, options) for file in files])
    except Exception:  # opening says why
        pass
    try:
        array = VideoArray(source, **options)
        report = array.check()
    except Exception as error:
        complain(error)
        result, known = _unreadable(name, error), []
    else:
        result, known = _verdict(name, len(array), report), _by_file(array, report)
        if array._video.is_series:  # a line for each sound image would hide the others
            return result | {"files": [file for file in known if not file["ok"]]}
    if len(files) > 1:
        is_plane = known and options["plane"]  # the files of other planes are not its own
        names = {file["source"] for file in known}
        others = [] if is_plane else [file for file in files if file.name not in names]
        result["files"] = known + [_alone(file, options) for file in others]
    return result


def lines(result: Result, indent: str = "") -> Iterator[str]:
    name = indent + printable(result["source"])
    if "apart" in result:
        yield f"{name}: {len(result['files'])} videos, checked apart, since {result['apart']}"
    elif result["status"] != "unreadable":
        yield f"{name}: {result['frames']} frames, {VERDICTS[result['ok']]}"
        yield from (f"{indent}  {finding}" for finding in result.get("findings", ()))
    elif indent or "files" in result:
        cause = printable(result["error"]).removeprefix(f"{name.strip()}: ")
        yield f"{name}: unreadable" + (f": {cause}" if indent else " as one video")
    for file in result.get("files", ()):
        yield from lines(file, "  ")


def _by_file(array: VideoArray, report: Report) -> list[Result]:
    """From one check of the whole, whose findings name the files."""
    results, listed = [], {key: getattr(report, key) for key in ("damaged", "missing", "gaps")}
    for (name, frames), faults in zip(array.segments, file_faults(array._video), strict=True):
        own = {
            key: numbers[slice(*numbers.searchsorted([frames.start, frames.stop]))] - frames.start
            for key, numbers in listed.items()
        }
        results.append(
            _verdict(name, len(frames), Report(not (faults or len(own["damaged"])), **own, findings=()))
        )
    return results


def _apart(name: str, reason: str, files: list[Result]) -> Result:
    """Files that are no one recording, such as a training set, have the status of the worst."""
    status = max((file["status"] for file in files), key=STATUSES.index)
    return {"source": name, "status": status, "ok": status == STATUSES[0], "apart": reason, "files": files}


def _alone(file: Place, options: dict[str, Any]) -> Result:
    try:
        return _verdict(file.name, len(array := VideoArray(file.url, plane=options["plane"])), array.check())
    except Exception as error:
        return _unreadable(file.name, error)


def _verdict(name: str, length: int, report: Report) -> Result:
    listed = {key: getattr(report, key).tolist() for key in ("damaged", "missing", "gaps")}
    return {
        "source": name,
        "status": STATUSES[not report.ok],
        "ok": report.ok,
        "frames": length,
        **listed,
        "findings": report.findings,
    }


def _unreadable(name: str, error: Exception) -> Result:
    return {"source": name, "status": "unreadable", "ok": False, "error": str(error)}
