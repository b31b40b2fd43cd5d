"""The order of a recording's files, and signs in their names that joining them in that order is wrong."""

import re
from collections import defaultdict
from itertools import pairwise
from typing import Any

from videoarray._io.place import Place
from videoarray._model.wording import printable

GOPRO = re.compile(
    r"(G[HXLS])\d\d(\d{4}\.\w+)|G(?:OPR|P\d\d)(\d{4}\.\w+)", re.IGNORECASE
)  # chapter, recording
CAMERA = re.compile(r"(?<![a-z])(cam(era)?|ch(annel)?|view)[-_ ]?\d+", re.IGNORECASE)


def natural_key(place: Place) -> tuple[list[Any], str]:
    pieces = re.split(r"(\d+)", place.name)
    return [int(piece) if i % 2 else piece.casefold() for i, piece in enumerate(pieces)], place.name


def alphabetical(found: list[list[Place]]) -> str | None:
    """A warning for a list that was sorted as text, so that 10 comes before 2."""
    places = [places[0] for places in found]
    names = [place.name for place in places]
    if names != sorted(names) and names != sorted(names, key=str.casefold):
        return None
    for before, after in pairwise(places):
        if _pattern(before.name) == _pattern(after.name) and natural_key(before)[0] > natural_key(after)[0]:
            return (
                f"The list is in alphabetical order, with {before} before {after}, and is joined so. For "
                "the order of their numbers, pass the folder or a glob."
            )
    return None


def interleaved(places: list[Place]) -> str | None:
    """A warning for a folder or a glob whose files are of several recordings or cameras."""
    series: dict[str, set[tuple[str, ...]]] = defaultdict(set)  # by glob: the numbers that vary in it
    for name in (place.basename for place in places):
        if chapter := GOPRO.fullmatch(name):
            series[f"{chapter[1]}??{chapter[2]}" if chapter[1] else f"G???{chapter[3]}"].add((name[:4],))
        else:
            camera = CAMERA.search(name)
            before, own, after = (
                (name[: camera.start()], camera[0], name[camera.end() :]) if camera else (name, "", "")
            )
            numbers = re.findall(r"\d+(?=.*\.)", f"{before} {after}")
            series[_pattern(f"{before}.")[:-1] + own + _pattern(after) if camera else _pattern(name)].add(
                tuple(numbers or [""] * bool(camera))
            )
    # Series overlap if a number of one comes again in another. Single files may just be named one by one.
    numbers = [number for own in series.values() for number in own if number]
    cameras = sum(len(own) > 1 for glob, own in series.items() if CAMERA.search(glob))
    if (len(set(numbers)) == len(numbers) and cameras < 2) or (
        max(map(len, series.values())) == 1 and GOPRO.fullmatch(places[0].basename)
    ):
        return None
    globs = sorted(series, key=lambda glob: -len(series[glob]))
    folder = places[0].name.removesuffix(places[0].basename)
    return printable(
        f"The files in {folder} seem to be {len(globs)} recordings or cameras ({', '.join(globs[:4])}), and "
        f"are joined as one. For one of them, open the glob {folder}{globs[0]}"
    )


def _pattern(name: str) -> str:
    """The name as a glob for any numbers. One in the extension, as in mp4, stays."""
    return re.sub(r"\d+(?=.*\.)", "*", name)


def skipped(places: list[Place]) -> Place | None:
    """The first file after which the numbers in the names, which count by one, leave some out."""
    if len({_pattern(place.name) for place in places}) > 1:
        return None
    columns = zip(*(map(int, re.findall(r"\d+(?=.*\.)", place.name)) for place in places), strict=False)
    varying = [numbers for numbers in columns if len(set(numbers)) > 1]
    if len(varying) != 1:
        return None
    steps = [after - before for before, after in pairwise(varying[0])]
    counts_by_one = min(steps) == 1 or varying[0][-1] < 10
    return next(
        (place for place, step in zip(places, steps, strict=False) if step > 1 and counts_by_one), None
    )
