"""The tracking how-to with motpy's tracker, killed on the way."""

import subprocess
import sys

import manual
import numpy as np
import pandas as pd

import videoarray as va

PAGE = manual.ROOT / "docs" / "tracking.md"
# The first batch after so many saved pieces ends the process.
KILLED = """
import os, videoarray._stores.results as results, videoarray._jobs.task as task
task.SAVE_SECONDS, saved, save = -1, [], results.ResultStore.save
def counted(*args):
    saved.append(os.kill(os.getpid(), 9) if len(saved) == 6 else None)
    return save(*args)
results.ResultStore.save = counted
"""


def test_identities_outlast_kills(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c"]
    script = "".join(manual.examples(PAGE, "motpy"))
    for saved in (192, 384):
        assert subprocess.run([*command, KILLED + script]).returncode == -9
        assert len(va.open_results("tracks.zarr")["frame"]) == saved
    subprocess.run([*command, script], check=True)
    assert len(va.VideoArray("tracks.mp4")) == 600

    names = {}
    exec(manual.examples(PAGE, "motpy")[0].partition("results = ")[0], names)
    tracker, frames = names["Tracker"](), names["video"][:]
    looped = pd.concat([pd.DataFrame(tracker.update(frame)) for frame in frames], ignore_index=True)
    table = va.to_table("tracks.zarr", rows="spots")
    pd.testing.assert_frame_equal(table[list(looped)], looped, check_exact=True)
    colours = frames[table["frame"], table["y"].round().astype(int), table["x"].round().astype(int)]
    is_red = pd.Series(colours[:, 0] > colours[:, 2]).groupby(table["animal"]).mean()
    assert np.allclose(sorted(is_red), [0, 1], atol=0.02)
