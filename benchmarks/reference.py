"""Whether a reader gave the right frames, judged by a sequential PyAV decode.

Exact results are compared by checksum. Peers convert colours and scale a little differently, so their
pictures, and everyone's gray and scaled ones, are compared by thumbnail: no other frame of the video may be
clearly more like the picture than the frame that was asked for.
"""

import functools
import zlib
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from PIL import Image
from videos import Video, derived

_LIKENESS_MARGIN = 1.05
_SAME_PICTURE = 1e-5  # Mean squared differences of thumbnails, whose variance is 1.
_OTHER_PICTURE = 0.1


@dataclass(frozen=True)
class Fingerprint:
    checksum: int
    thumbnail: np.ndarray


def column_maxima(frames):
    """The reduction in the dask and `map_frames` rows: cheap, yet it reads every pixel.

    Few columns are kept, so that the result does not count towards a long video's peak memory.
    """
    return frames.max(axis=-3)[..., ::32, :]


def grid(planes):
    """The reduction of luma, which is held against the limit: so it costs next to nothing."""
    return planes[..., ::32, ::32]


def fingerprint(picture: np.ndarray) -> Fingerprint:
    picture = np.ascontiguousarray(picture)
    gray = Image.fromarray(picture).convert("L").resize((224, 224), Image.Resampling.BOX)
    blocks = np.asarray(gray, np.float32).reshape(56, 4, 56, 4).mean(axis=(1, 3)).ravel()
    return Fingerprint(zlib.crc32(picture), (blocks - blocks.mean()) / (blocks.std() + 1))


def wrong_frames(video: Video, got: dict[int, Fingerprint], comparison: str) -> list[int]:
    """Numbers of the frames that fail `comparison`: "likeness", or the name of a checksum in `_decode`."""
    truth = _truth((video.origin or video).path)

    def is_right(number: int, found: Fingerprint) -> bool:
        number %= len(truth["rgb"])
        if comparison != "likeness":
            return found.checksum == truth[comparison][number]
        distances = np.square(truth["thumbnails"] - found.thumbnail).mean(axis=1)
        return distances[number] <= min(_LIKENESS_MARGIN * distances.min() + _SAME_PICTURE, _OTHER_PICTURE)

    return [number for number, found in got.items() if not is_right(number, found)]


@functools.lru_cache(maxsize=2)
def _truth(path: Path) -> dict[str, np.ndarray]:
    with np.load(derived(path, "truth.npz", lambda target: _decode(path, target))) as stored:
        return dict(stored)


def _decode(path: Path, target: Path) -> None:
    truth = {"rgb": [], "luma": [], "reduced": [], "grid": [], "thumbnails": []}
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        for frame in container.decode(video=0):
            rgb = frame.to_ndarray(format="rgb24")
            found = fingerprint(rgb)
            truth["rgb"].append(found.checksum)
            truth["thumbnails"].append(found.thumbnail)
            truth["reduced"].append(zlib.crc32(column_maxima(rgb).tobytes()))
            luma = _luma(frame)
            truth["luma"].append(zlib.crc32(luma.tobytes()))
            truth["grid"].append(zlib.crc32(grid(luma).tobytes()))
    np.savez(target, **truth)


def _luma(frame: av.VideoFrame) -> np.ndarray:
    dtype = np.uint8 if frame.format.components[0].bits <= 8 else np.uint16
    return np.frombuffer(frame.planes[0], dtype).reshape(frame.height, -1)[:, : frame.width]
