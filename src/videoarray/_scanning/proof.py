"""Show by decoding which keyframes are safe, where no header tells: see Note [Safe keyframes]."""

from dataclasses import replace

import numpy as np

from videoarray._decoding.cursor import Cursor
from videoarray._decoding.stream import Stream
from videoarray._io.source import Source
from videoarray._model.index import Index
from videoarray._model.wording import printable
from videoarray._runtime.progress import scan_bar
from videoarray._scanning.playback import Playback

MOST_PASSES = 4  # over the video, by all trials together; the keyframes that are then left stay unsafe


def with_proven_keys(source: Source, index: Index, played: Playback) -> Index:
    """A keyframe is safe if decoding from it gives the pictures of `played`, up to the next safe one."""
    cursor, safe = Cursor(Stream(source, index)), np.zeros_like(index.key_safe)
    safe[0], stop, budget = 1, len(index), MOST_PASSES * len(index)
    damage = np.flatnonzero(np.isin(index.frame_packets, played.failed))  # what follows it proves nothing
    with scan_bar(
        f"Trying the keyframes of {printable(source.place.basename)}", len(safe) - 1, "keyframes"
    ) as bar:
        for key in range(len(safe) - 1, 0, -1):
            first = int(index.keyframes[key])
            frames, agreeing = range(first, int(damage[damage >= first].min(initial=stop))), 0
            for picture in cursor.pictures_from(key, frames if budget > 0 else ()):
                packet = index.frame_packets.item(picture.frame)
                if not picture.pixels or played.checksum(picture.pixels) not in played.checksums[packet]:
                    break
                agreeing += 1
            budget -= agreeing
            if agreeing == len(frames) > 0:
                safe[key], stop = 1, first
            bar.update()
    return replace(index, key_safe=safe)
