"""The manual's recipe for NWB, with the real package."""

import clips
import manual
import numpy as np


def test_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(manual.make_files(tmp_path))
    names = manual.run(manual.ROOT / "docs" / "recipes.md", "nwb")
    video, again = names["video"], names["again"]
    assert clips.numbers_of(again) == list(range(60)) and again.segments == video.segments
    assert np.array_equal(again.times, video.times) and names["starts"] == [0, 20, 40]
