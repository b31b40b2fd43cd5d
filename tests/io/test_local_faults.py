"""Local reads that fail, as on a network mount, and limits that are set oddly."""

import errno
import warnings
from types import SimpleNamespace

import clips
import dask
import numpy as np
import pytest

import videoarray as va
from videoarray._io import source
from videoarray._runtime.limits import limit


@pytest.fixture
def mount(monkeypatch, pauses):
    """Opening a video raises each of `failures` in turn."""
    state = SimpleNamespace(failures=[], pauses=pauses)

    def flaky_open(*args, **kwargs):
        if state.failures:
            raise state.failures.pop()
        return open(*args, **kwargs)

    monkeypatch.setattr(source, "open", flaky_open, raising=False)
    return state


def test_a_passing_local_failure_is_retried(clip, truth, mount):
    video = va.VideoArray(clip)
    mount.failures += [OSError(errno.ESTALE, "Stale file handle")] * 5
    np.testing.assert_array_equal(video[50], truth[50])
    assert len(mount.pauses) == 5 and mount.pauses == sorted(mount.pauses)


@pytest.mark.parametrize(("number", "retries"), [(errno.EIO, 5), (errno.EACCES, 0)])
def test_a_lasting_local_failure_keeps_its_errno_and_is_not_damage(clip, truth, mount, number, retries):
    video = va.VideoArray(clip)
    mount.failures += [OSError(number, "failed")] * (retries + 1)
    with pytest.raises(OSError) as raised:
        video[50]
    assert raised.value.errno == number and len(mount.pauses) == retries
    np.testing.assert_array_equal(video[50], truth[50])


@pytest.mark.parametrize(("value", "meaning"), [(-1, 0), (0.5, 1), (float("inf"), 2**63 - 1), ("1kB", 1000)])
def test_any_number_will_do_as_a_limit(clip, truth, value, meaning):
    keys = ("decoders", "retries", "look-ahead", "picture-cache")
    with dask.config.set({f"videoarray.{key}": value for key in keys}):
        assert limit("decoders") == meaning
        video = va.VideoArray(clip)
        assert clips.number_of(video[5]) == 5
        np.testing.assert_array_equal(list(video), truth)


@pytest.mark.parametrize("value", ["plenty", [1], float("nan")])
def test_a_limit_that_is_no_number_is_named(clip, value):
    with (
        dask.config.set({"videoarray.look-ahead": value}),
        pytest.raises(ValueError, match=r"videoarray\.look-ahead must be a number"),
    ):
        next(iter(va.VideoArray(clip)))


def test_a_scan_does_not_make_python_repeat_its_warnings(clip, tmp_path):
    path = clips.remux(clip, tmp_path / "clip.ts")
    va.VideoArray(path, index=False)
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(3):
            warnings.warn("the user's own", stacklevel=1)
            va.VideoArray(path, index=False)
    assert len(shown) == 1
