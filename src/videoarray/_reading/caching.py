"""Open a video's frame cache, and give it a copy of the index."""

import contextlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from videoarray._decoding.stream import Stream
from videoarray._model import identity
from videoarray._model.options import Options
from videoarray._scanning import reuse
from videoarray._scanning.upgrade import was_misread
from videoarray._stores import saved_index
from videoarray._stores.frame_cache import INDEXES, FrameCache


def open_cache(
    streams: Sequence[Stream],
    options: Options,
    shape: tuple[int, ...],
    dtype: str,
    times: NDArray[np.float64],
) -> FrameCache:
    contents, indexes = [s.source.content for s in streams], [s.index for s in streams]
    first, plain_id = streams[0].source.place, identity.frames_id(contents, indexes, options.pixels)
    misread = any(was_misread(index, options.pixels) for index in indexes)
    cache = FrameCache(
        first.beside(options.frame_cache, options.storage_options)
        if isinstance(options.frame_cache, str)
        else None,
        identity.digest_of(plain_id, "read rightly") if misread else plain_id,
        first.name,
        shape,
        dtype,
        identity.query_id(contents),
    )
    homes = [saved_index.in_folder(cache.place / INDEXES, s.source, options.stream) for s in streams]

    def former_ids() -> set[str]:
        """What an earlier release called these frames, by today's indexes and by those in its cache."""
        saved = [
            saved_index.load(home, s.source, options.stream) for home, s in zip(homes, streams, strict=True)
        ]
        earlier = [found[0] if found else index for found, index in zip(saved, indexes, strict=True)]
        return {plain_id, identity.frames_id(contents, earlier, options.pixels)}

    if cache.create(times, former_ids):
        with contextlib.suppress(OSError):  # frames will meet the same failure, and warn
            for home, stream in zip(homes, streams, strict=True):
                if not saved_index.load(home, stream.source, options.stream):
                    reuse.save(home, stream.source, options.stream, stream.index)
    return cache
