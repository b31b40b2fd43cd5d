"""Mutate and truncate clips in each container. The outcome must be frames, a DecodeWarning or a VideoError.

    python tests/fuzz/mutate_files.py FIRST_SEED STOP_SEED [CLIP ...]

Each case is named before it runs, so the last line of the output tells which one crashed or hung.
"""

import contextlib
import faulthandler
import random
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import dask
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))
import clips

import videoarray as va

CASE_SECONDS = 60
MEMORY_BYTES = 3 * 2**30
B_FRAMES = {"options": {"bf": "2"}}
CLIPS = {
    "h264.mp4": {"container_options": {"movflags": "faststart"}},
    "fragmented.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc.mov": {"codec": "libx265"},
    **{f"h264.{suffix}": {} for suffix in ("mkv", "avi", "ts", "flv", "h264")},
    "hevc.hevc": {"codec": "libx265"},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"cpu-used": "8"}},
    "vp8.ogg": {"codec": "libvpx"},
    "vp8.ivf": {"codec": "libvpx"},
    "mpeg4.avi": {"codec": "mpeg4", **B_FRAMES},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "gray.mkv": {"codec": "ffv1", "pix_fmt": "gray16le"},
    "mpeg2.mpg": {"codec": "mpeg2video", **B_FRAMES},
    "mpeg2.mxf": {"codec": "mpeg2video", "rate": 25, **B_FRAMES},
    "wmv2.asf": {"codec": "wmv2"},
}
EXTREMES = (b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\x80\0\0\0", b"\0\0\0\0", b"\0\0\0\1", b"\0\1\0\0")


def mutated(sound, seed):
    rng, data = random.Random(seed), bytearray(sound)
    for _ in range(rng.choice([1, 1, 2, 4, 16])):
        # Headers and indexes lie at the ends.
        near = min(len(data), 1200)
        at = int(rng.choice([rng.random() * len(data), rng.random() * near, len(data) - rng.random() * near]))
        size = rng.choice([1, 4, 30, 500])
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                data[at : at + size] = rng.choice([bytes(size), rng.randbytes(size)])
            case 2:
                data[at:at] = data[max(0, at - size) : at]
            case 3:
                del data[at : at + size]
            case 4 | 5:
                data[at : at + 4] = rng.choice(EXTREMES)
            case _:
                data[at : at + 1] = bytes([sum(data[at : at + 1]) ^ 1 << rng.randrange(8)])
    return data


def use(path):
    """Whether the file opened. It must then be readable to its end."""
    try:
        video = va.VideoArray(path, index=False)
    except va.VideoError:
        return False
    assert len(video.times) == len(video) and video.times[0] == 0 and (np.diff(video.times) > 0).all()
    assert 0 < video.info.duration_seconds < np.inf and video.keyframes[0] == 0
    with video, contextlib.suppress(va.VideoError):
        for number in (len(video) - 1, len(video) // 2, 0):
            assert video[number].shape == video.shape[1:]
        assert sum(1 for _ in video) == len(video)
        repr(video), str(video.check())
    return True


def main(seeds, names):
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    faulthandler.enable()
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", va.DecodeWarning)
    opened = failed = 0
    with tempfile.TemporaryDirectory() as scratch, dask.config.set({"videoarray.threads": 2}):
        for name in names:
            sound = clips.write(Path(scratch, name), 24, gop=8, **CLIPS[name]).read_bytes()
            for seed in seeds:
                print(name, seed, flush=True)
                faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
                path = Path(scratch, f"{seed}-{name}")
                path.write_bytes(mutated(sound, f"{name} {seed}"))
                try:
                    opened += use(path)
                except Exception:
                    failed += 1
                    print("FAILED", name, seed, traceback.format_exc(-3), flush=True)
    print(f"{len(names) * len(seeds)} cases, {opened} opened, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(range(int(sys.argv[1]), int(sys.argv[2])), sys.argv[3:] or list(CLIPS)))
