"""What `imwrite` writes, as the system's ffprobe sees it."""

import json
import subprocess

import clips
import numpy as np
import pytest

import videoarray as va


@pytest.mark.parametrize("extension", ["mp4", "mov", "mkv", "webm", "avi", "gif"])
def test_frames_times_and_tags(tmp_path, extension):
    times = np.r_[0:9, 14:33, 50, 300] / 25
    va.imwrite(path := tmp_path / f"a.{extension}", map(clips.draw, range(30)), times=times, progress=False)
    probe = subprocess.run(
        ["ffprobe", "-v", "warning", "-show_frames", "-show_streams", "-of", "json", path],
        capture_output=True,
        check=True,
    )
    found = json.loads(probe.stdout)
    np.testing.assert_allclose(
        [float(frame["best_effort_timestamp_time"]) for frame in found["frames"]], times, atol=1e-6
    )
    assert not probe.stderr
    if extension not in ("avi", "gif"):
        tags = [
            found["streams"][0][key] for key in ("pix_fmt", "color_range", "color_space", "color_primaries")
        ]
        assert tags == ["yuv420p", "tv", "bt709", "bt709"]
