"""The manual's recipe for NWB, with the real package."""

from datetime import UTC, datetime

import manual
import numpy as np
import pynwb

import videoarray as va


def test_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = manual.ROOT / "docs" / "recordings.md"
    names = manual.run(page, "nwb", manual.run(page))
    with pynwb.NWBHDF5IO("session.nwb", "w") as file:
        file.write(pynwb.NWBFile("A session", "session-1", datetime.now(UTC), acquisition=[names["series"]]))
    with pynwb.NWBHDF5IO("session.nwb") as file:
        series, video = file.read().acquisition["camera"], names["video"]
        again = va.VideoArray(series.external_file, timestamps=series.timestamps)
        assert list(series.starting_frame) == [0, 100, 200]
    assert np.array_equal(again[:], video[:]) and again.segments == video.segments
    assert np.array_equal(again.times, video.times)
