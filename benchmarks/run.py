"""Time videoarray beside other video readers, check their frames, and print Markdown tables.

    pip install -r benchmarks/requirements.txt
    python benchmarks/run.py                      # synthetic videos of every kind
    python benchmarks/run.py mine.mp4 --rows random rgb --readers videoarray torchcodec

Videos and reference decodes are made once, and kept in $VIDEOARRAY_BENCHMARK_DIR or the temporary folder.
The exit status is 1 if videoarray failed or gave a wrong frame. Needs `fork`: Linux or macOS.
"""

import argparse
import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import report
import rows
import videos
from contest import Contest, Result
from processes import Launcher, ReaderError
from readers import READERS


def main() -> int:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    videos.SCRATCH.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=videos.SCRATCH)), "cache")
        os.environ["XDG_CACHE_HOME"] = str(cache)
        launchers = {}
        for name in dict.fromkeys(arguments.readers):
            try:
                launchers[name] = stack.enter_context(contextlib.closing(Launcher(name)))
            except ReaderError as error:
                print(f"Skipped {name}, which can't be imported: {error}\n")
        print(report.preamble(launchers, arguments.repeats))
        failed = False
        for video, names, is_kind in programme(arguments.videos, arguments.rows):
            print(report.heading(video))
            contest = Contest(
                video, launchers, cache, arguments.repeats, arguments.thorough, arguments.unbroken
            )
            results = [
                *speed_table(contest, names, list(launchers), is_kind),
                *memory_table(contest, names),
            ]
            if any(result.work.on == "excerpt" for result in results) and contest.excerpt is not video:
                print(f"\nTimed passes and strides cover the first {contest.excerpt.frames:,} frames.")
            if faults := dict.fromkeys(report.fault_line(result) for result in results if result.fault):
                print("", *faults, sep="\n")
            failed |= any(result.fault for result in results if result.reader == "videoarray")
    return int(failed)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    synthetic = [*videos.GENERAL, "kinds", *videos.KINDS]
    add = parser.add_argument
    add(
        "videos", nargs="*", metavar="VIDEO", default=synthetic[:2], help=f"a path, or {', '.join(synthetic)}"
    )
    add("--rows", nargs="+", choices=rows.ALL_ROWS, metavar="ROW", help=", ".join(rows.ALL_ROWS))
    add("--readers", nargs="+", choices=READERS, default=READERS, metavar="READER", help=", ".join(READERS))
    add("--repeats", type=int, default=3, metavar="N", help="runs behind each median (default 3)")
    add("--thorough", action="store_true", help="pass over whole files, and repeat more peers; much slower")
    add("--unbroken", action="store_true", help="run rivals one after another, not in short turns; noisier")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {arguments.repeats}")
    for source in arguments.videos:
        if source not in synthetic and not Path(source).is_file():
            parser.error(f"{source} is neither a file nor one of {', '.join(synthetic)}")
    return arguments


def programme(sources: list[str], chosen: list[str] | None) -> Iterator[tuple[videos.Video, list[str], bool]]:
    """Each video with its rows, and whether it is one of the other kinds, where the target is to be level."""
    asked_for = set()
    for source in (name for given in sources for name in (videos.KINDS if given == "kinds" else [given])):
        is_kind = source in videos.KINDS
        wanted = chosen or (rows.KIND_ROWS if is_kind else rows.ALL_ROWS)
        asked_for.update(wanted)
        if names := [name for name in wanted if name not in rows.OPEN_ROWS]:
            video = (
                videos.made(source) if is_kind or source in videos.GENERAL else videos.describe(Path(source))
            )
            if (
                not chosen and video.height != 1080
            ):  # The memory target is stated for 1080p, and slow to check.
                names = [name for name in names if name not in rows.MEMORY_ROWS]
            yield video, names, is_kind
    if names := [name for name in rows.OPEN_ROWS if name in asked_for]:
        yield videos.one_hour(), names, False


def speed_table(contest: Contest, names: list[str], readers: list[str], is_kind: bool) -> Iterator[Result]:
    opening = names[0] in rows.OPEN_ROWS
    table = [row for name, row in (rows.OPEN_ROWS if opening else rows.ROWS).items() if name in names]
    taking_part = {"videoarray", *(name for row in table for name in (*row.peers, *row.others))}
    readers = [name for name in readers if name in taking_part]
    if table:
        print(report.speed_header(readers, "ms" if opening else "ms a frame"))
    for row in table:
        if is_kind and rows.FASTEST in row.targets:
            row = dataclasses.replace(
                row, targets={rows.FASTEST: 1 if row.work.method == "iterated" else None}
            )
        results = contest.row(row)
        print(report.speed_line(row, results, readers, contest.video.frames if opening else 1))
        yield from results.values()


def memory_table(contest: Contest, names: list[str]) -> Iterator[Result]:
    works = [work for name in names if name in rows.MEMORY_ROWS for work in rows.memory_works(name)]
    results = contest.in_turn([("videoarray", work) for work in works], repeats=1)
    if results:
        print(report.memory_header(), *map(report.memory_line, results[::2], results[1::2]), sep="\n")
    yield from results


if __name__ == "__main__":
    sys.exit(main())
