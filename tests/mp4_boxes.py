"""Take an MP4 apart into its boxes, and put it together with changes."""

from struct import pack


def box(kind, body=b""):
    return pack(">I4s", 8 + len(body), kind) + body


def split(data):
    """(kind, body) for each box."""
    found, at = [], 0
    while at < len(data):
        size = int.from_bytes(data[at : at + 4])
        found.append((data[at + 4 : at + 8], data[at + 8 : at + size]))
        at += size
    return found


def join(boxes):
    return b"".join(box(*item) for item in boxes)


def changed(data, path, change):
    """With ``change(body)`` as the body of the box at a path such as ``[b"moov", b"mvhd"]``."""
    if not path:
        return change(data)
    return join(
        (kind, changed(body, path[1:], change) if kind == path[0] else body) for kind, body in split(data)
    )


def with_edits(source, path, edits, rate=30):
    """Give a clip an edit list of (first frame or None for a pause, frames shown[, speed]).

    Its header must come last, and its movie clock count milliseconds.
    """
    data = source.read_bytes()
    clock = int.from_bytes(data[data.rindex(b"mdhd") + 16 :][:4])

    def entries(old):
        delay = int.from_bytes(old[12:16])
        rows = (
            pack(
                ">Iii",
                round(count * 1000 / rate),
                -1 if first is None else delay + round(first * clock / rate),
                round(speed * 2**16),
            )
            for first, count, speed in ((*edit, 1)[:3] for edit in edits)
        )
        return pack(">II", 0, len(edits)) + b"".join(rows)

    path.write_bytes(changed(data, [b"moov", b"trak", b"edts", b"elst"], entries))
    return path


def with_edit_lists(source, path, edits):
    """Give every track an edit list of (seconds shown, first second or None), where the header comes last."""
    movie = dict(split(dict(split(data := source.read_bytes()))[b"moov"]))
    movie_clock = int.from_bytes(movie[b"mvhd"][12:16])

    def track(body):
        clock = int.from_bytes(body[body.index(b"mdhd") + 16 :][:4])

        def entries(old):
            delay = int.from_bytes(old[12:16])
            starts = (-1 if start is None else delay + round(start * clock) for _, start in edits)
            rows = (
                pack(">Iii", edit[0] * movie_clock, start, 2**16)
                for edit, start in zip(edits, starts, strict=True)
            )
            return pack(">II", 0, len(edits)) + b"".join(rows)

        return changed(body, [b"edts", b"elst"], entries)

    path.write_bytes(changed(data, [b"moov", b"trak"], track))
    return path


def with_aperture(source, path, width, height, right=0, down=0):
    """Give a clip, whose header must come last, a clean aperture."""
    aperture = box(b"clap", pack(">8i", width, 1, height, 1, right, 1, down, 1))

    def add(table):
        ((kind, entry),) = split(table[8:])
        return table[:8] + box(kind, entry + aperture)

    path.write_bytes(
        changed(source.read_bytes(), [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd"], add)
    )
    return path
