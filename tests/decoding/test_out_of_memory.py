"""Running out of memory inside FFmpeg is a MemoryError, and never damage."""

import subprocess
import sys

import clips
import pytest

CODE = """
import resource, sys, warnings, dask, numpy, psutil, videoarray as va
warnings.simplefilter("error", va.DecodeWarning)
dask.config.set({"videoarray.threads": int(sys.argv[2])})
video = va.VideoArray(sys.argv[1], height=48, width=64)
truth, failures = video[3], 0
unlimited = resource.getrlimit(resource.RLIMIT_AS)
for read in (lambda: video[3], lambda: va.VideoArray(sys.argv[1], height=48, width=64, index=False)[3]):
    for room in range(8, 200, 24):
        video.close()
        most = psutil.Process().memory_info().vms + room * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (most, unlimited[1]))
        try:
            assert numpy.array_equal(read(), truth)
        except MemoryError:
            failures += 1
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
assert failures and numpy.array_equal(video[3], truth)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize(
    ("name", "threads", "settings"),
    [
        *(("a.mp4", threads, {"options": {"preset": "ultrafast"}}) for threads in (1, 2)),
        ("a.mkv", 1, {"codec": "libx265", "options": {"preset": "ultrafast"}}),
        ("a.avi", 1, {"codec": "mpeg4"}),
        ("a.avi", 1, {"codec": "rawvideo"}),
    ],
    ids=["h264", "h264 with threads", "hevc", "mpeg4", "raw"],
)
def test_a_read_is_exact_or_a_memory_error(name, threads, settings, tmp_path, monkeypatch):
    small = clips.draw
    monkeypatch.setattr(clips, "draw", lambda number, *_: small(number).repeat(48, 0).repeat(64, 1))
    path = clips.write(tmp_path / name, 4, size=(2304, 4096), **settings)
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that what is freed leaves the address space
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    done = subprocess.run([sys.executable, "-c", CODE, path, str(threads)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
