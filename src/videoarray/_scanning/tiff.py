"""Refuse the TIFF files that FFmpeg would misread. It knows only one page of plain pixels."""

import re
import warnings
from typing import Any

from videoarray._decoding.demuxer import SourceFile
from videoarray._io.source import Source
from videoarray._model.errors import VideoError

CLASSIC, BIG = (b"II*\0", b"MM\0*"), (b"II+\0", b"MM\0+")
BITS, PHOTOMETRIC, DESCRIPTION, SAMPLES, TILE_WIDTH, SAMPLE_FORMAT = 258, 262, 270, 277, 322, 339
MORE_IMAGES = (330, 32997, 33629)  # the tags of nested images, of a volume, and of MetaMorph's planes
# ImageJ and tifffile may list only the first page of a stack, and say so in its description.
LISTS_ONE_PAGE = re.compile(r'\bimages=(?!1\b)\d|"truncated": true')
PLAIN_COLOURS = ((1, 1), (2, 3), (2, 4))  # gray from black, RGB and RGBA, with their samples in a pixel


def refuse_if_misread(source: Source) -> None:
    """Raise VideoError if the file is such a TIFF."""
    head = source.read(0, 8)
    if what := "a BigTIFF" if head[:4] in BIG else head[:4] in CLASSIC and len(head) == 8 and _oddity(source):
        raise VideoError(
            f"{source.place}: this is {what}, which FFmpeg does not read rightly. Read it with tifffile."
        )


def _oddity(source: Source) -> str | None:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2  # slow to import

    file: Any = SourceFile(source)
    page = ImageFileDirectory_v2(source.read(0, 8))
    with file.guarded(), warnings.catch_warnings(action="ignore"):  # of tags that it cannot read
        file.seek(page.next)
        page.load(file)
        tags: dict[int, Any] = dict(page)
    if not tags:
        return "a TIFF that is damaged or cut short"
    if page.next or tags.keys() & MORE_IMAGES or LISTS_ONE_PAGE.search(str(tags.get(DESCRIPTION))):
        return "a TIFF stack"
    if TILE_WIDTH in tags:
        return "a TIFF in tiles"
    if kinds := set(tags.get(SAMPLE_FORMAT, ())) - {1}:
        return f"a TIFF of {'signed' if kinds == {2} else 'floating-point or complex'} values"
    if not (bits := set(tags.get(BITS, [1]))) <= {8, 16}:
        return f"a TIFF of {max(bits)}-bit values"
    if (tags.get(PHOTOMETRIC), tags.get(SAMPLES, 1)) not in PLAIN_COLOURS:
        return "a TIFF whose values are not plain gray or RGB"
    return None
