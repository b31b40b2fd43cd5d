"""Chains of indexing, under any chunking, against NumPy."""

from itertools import pairwise

import clips
import dask
import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import videoarray as va
from videoarray._planning.chunks import chunk_boundaries

drawn = settings(max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Open GOPs of uneven length."""
    folder = tmp_path_factory.mktemp("uneven")
    parts = [
        clips.write(folder / f"{i}.mp4", n, gop=g, size=(16, 32), first=40 * i, params="open-gop=1")
        for i, (n, g) in enumerate([(23, 6), (1, 1), (30, 22)])
    ]
    return parts, np.concatenate([clips.play(part) for part in parts])


def items(size):
    basic = st.slices(size) | st.builds(
        slice, *[st.none() | st.integers(-size - 3, size + 3)] * 2, st.sampled_from([1, -1, 7, -3])
    )
    if not size:
        return basic
    number = st.integers(-size, size - 1)
    mask = st.lists(st.booleans(), min_size=size, max_size=size).map(np.array)
    return st.one_of(basic, basic, number, st.lists(number, min_size=1, max_size=6), mask)


@st.composite
def keys(draw, shape):
    key = [draw(items(size)) for size in shape[: draw(st.integers(0, len(shape)))]]
    if draw(st.booleans()) and len(key) == len(shape):
        start = draw(st.integers(0, len(key)))
        key[start : draw(st.integers(start, len(key)))] = [...]
    if draw(st.integers(0, 4)) == 0:
        key.insert(draw(st.integers(0, len(key))), None)
    return tuple(key)


@seed(1)
@drawn
@given(data=st.data())
def test_videoarray_indexes_as_numpy_does(uneven, data):
    video, truth = va.VideoArray(uneven[0]), uneven[1]
    for _ in range(3):
        key = data.draw(keys(truth.shape))
        try:
            expected = truth[key]
        except IndexError:
            with pytest.raises(IndexError):
                video[key]
        else:
            np.testing.assert_array_equal(video[key], expected, strict=True)


@seed(2)
@drawn
@given(data=st.data(), chunks=st.sampled_from(["auto", "gop", 1, 3, 10, "8kB"]), fuse=st.booleans())
def test_chains_on_the_dask_array_index_as_numpy_does(uneven, data, chunks, fuse):
    array, expected = va.imread(uneven[0], chunks=chunks), uneven[1]
    for _ in range(data.draw(st.integers(1, 3))):
        key = data.draw(keys(expected.shape))
        try:
            expected = expected[key]
        except IndexError:  # its lists do not broadcast
            with pytest.raises(IndexError):
                array[key]
            break
        array = array[key]
        if type(array) is dask.array.Array:  # from here on the indexing is dask's own
            break
    assert array.shape == expected.shape
    with dask.config.set({"optimization.fuse.active": fuse}):
        np.testing.assert_array_equal(array.compute(), expected, strict=True)


@seed(3)
@drawn
@given(gops=st.lists(st.integers(1, 90), min_size=1, max_size=12), target=st.integers(1, 60))
def test_chunks_follow_keyframes(gops, target):
    edges = np.cumsum([0, *gops])
    boundaries = chunk_boundaries(edges[:-1], edges[-1], 1000, target)
    assert np.array_equal(boundaries, chunk_boundaries(edges[:-1], edges[-1], 1000, f"{target}kB"))
    assert boundaries[0] == 0 and boundaries[-1] == edges[-1] and (np.diff(boundaries) > 0).all()
    for start, stop in pairwise(boundaries):
        if ((edges > start) & (edges < stop)).any():
            assert start in edges and stop in edges and stop - start <= target
    for start, stop in pairwise(edges):
        parts = np.diff([start, *boundaries[(boundaries > start) & (boundaries < stop)], stop])
        assert (len(parts) > 1) == (stop - start > 2 * target)
        assert np.ptp(parts) <= 1 and (len(parts) == 1 or parts.max() <= target)
