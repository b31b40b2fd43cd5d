"""``videoarray check``: a verdict on a video, and on each of its files."""

from collections.abc import Callable, Iterator
from typing import Any

from videoarray._array import VideoArray
from videoarray._io import urls
from videoarray._io.finding import find_files, given_places
from videoarray._io.place import Place
from videoarray._model.facts import VERDICTS, Report
from videoarray._model.index import Ints
from videoarray._model.wording import counted, printable
from videoarray._reading.findings import file_faults
from videoarray._reading.segments import find_segments

Verdict = dict[str, Any]  # the JSON object for a video or a file, which the command's help describes

STATUSES = ("sound", "damaged", "unreadable")  # by exit status


def check_source(source: str, options: dict[str, Any], print_error: Callable[[Exception], object]) -> Verdict:
    """Decode all of a video, and give the verdict on it.

    If it has several files, ``files`` has a verdict on each, whether or not they open as one video.
    """
    name = urls.redacted(source) if "://" in source else source
    files = []
    try:
        files = find_files(source, {})
        find_segments(given_places(source, {}))
    except ValueError as reason:  # they are not one recording
        if len(files) > 1:
            return _checked_apart(name, str(reason), [_check_file(file, options) for file in files])
    except Exception:  # opening says why
        pass
    try:
        array = VideoArray(source, **options)
        report = array.check()
    except Exception as error:
        print_error(error)
        verdict = _unreadable(name, error)
        if len(files) > 1:
            verdict["files"] = [_check_file(file, options) for file in files]
        return verdict

    verdict = _verdict(name, len(array), report)
    file_verdicts = _verdicts_by_file(array, report)
    if array._video.is_series:  # a line for each sound image would hide the others
        verdict["files"] = [file_verdict for file_verdict in file_verdicts if not file_verdict["ok"]]
    elif len(files) > 1:
        if not options["plane"]:  # with a plane, the files that the video left out are of other planes
            checked_names = {file_verdict["source"] for file_verdict in file_verdicts}
            file_verdicts += [_check_file(file, options) for file in files if file.name not in checked_names]
        verdict["files"] = file_verdicts
    return verdict


def lines(verdict: Verdict, indent: str = "") -> Iterator[str]:
    """Yield the lines to print for a verdict, followed by those for its files, which are indented.

    A video of one file that is unreadable gets no line, since its error was printed already.
    """
    name = indent + printable(verdict["source"])
    if "apart" in verdict:
        yield f"{name}: {len(verdict['files'])} videos, checked apart, since {verdict['apart']}"
    elif verdict["status"] != "unreadable":
        yield f"{name}: {counted(verdict['frames'], 'frame')}, {VERDICTS[verdict['ok']]}"
        for finding in verdict.get("findings", ()):
            yield f"{indent}  {finding}"
    elif indent:
        cause = printable(verdict["error"]).removeprefix(f"{name.strip()}: ")
        yield f"{name}: unreadable: {cause}"
    elif "files" in verdict:
        yield f"{name}: unreadable as one video"
    for file_verdict in verdict.get("files", ()):
        yield from lines(file_verdict, "  ")


def _verdicts_by_file(array: VideoArray, report: Report) -> list[Verdict]:
    """Split the report on a whole video into a verdict on each file, with frames numbered within the file.

    They have no findings, since those of the whole name the files.
    """
    verdicts = []
    for (name, frames), faults in zip(array.segments, file_faults(array._video), strict=True):
        damaged = _numbers_within(report.damaged, frames)
        file_report = Report(
            ok=not faults and not len(damaged),
            damaged=damaged,
            missing=_numbers_within(report.missing, frames),
            gaps=_numbers_within(report.gaps, frames),
            findings=(),
        )
        verdicts.append(_verdict(name, len(frames), file_report))
    return verdicts


def _numbers_within(numbers: Ints, frames: range) -> Ints:
    """Those of the sorted frame numbers that lie in `frames`, counted from its start."""
    start, stop = numbers.searchsorted([frames.start, frames.stop])
    return numbers[start:stop] - frames.start


def _checked_apart(name: str, reason: str, file_verdicts: list[Verdict]) -> Verdict:
    """The verdict on files that are not one recording, such as a training set. Its status is their worst."""
    status = max((verdict["status"] for verdict in file_verdicts), key=STATUSES.index)
    return {
        "source": name,
        "status": status,
        "ok": status == "sound",
        "apart": reason,
        "files": file_verdicts,
    }


def _check_file(file: Place, options: dict[str, Any]) -> Verdict:
    """Open and check one file as a video by itself."""
    try:
        array = VideoArray(file.url, plane=options["plane"])
        return _verdict(file.name, len(array), array.check())
    except Exception as error:
        return _unreadable(file.name, error)


def _verdict(name: str, frame_count: int, report: Report) -> Verdict:
    return {
        "source": name,
        "status": "sound" if report.ok else "damaged",
        "ok": report.ok,
        "frames": frame_count,
        "damaged": report.damaged.tolist(),
        "missing": report.missing.tolist(),
        "gaps": report.gaps.tolist(),
        "findings": report.findings,
    }


def _unreadable(name: str, error: Exception) -> Verdict:
    return {"source": name, "status": "unreadable", "ok": False, "error": str(error)}
