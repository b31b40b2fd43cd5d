"""The manual's recipes for NWB and sleap-io, with the real packages."""

import clips
import manual
import numpy as np


def test_the_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(manual.make_files(tmp_path))
    names = manual.run(manual.ROOT / "docs" / "recipes.md", "nwb")
    video, again = names["video"], names["again"]
    assert clips.numbers_of(again) == list(range(60)) and again.segments == video.segments
    assert np.array_equal(again.times, video.times) and names["starts"] == [0, 20, 40]
    labelled = names["labelled"]
    assert labelled.shape == (60, 48, 64, 3) and clips.numbers_of(labelled[[45, 3]]) == [45, 3]
    assert clips.number_of(names["labels"][0].image) == 45
