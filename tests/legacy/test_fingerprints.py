"""A store records a hash of its expression, so each must stay what the release that saved it made it."""

import dask.array as da
import jobs_of_0_3_0 as jobs
import numpy as np
import pytest

import videoarray as va
from videoarray._expressions.fingerprints import fingerprint_of
from videoarray._views.frame_array import expression_of

TABLE = np.array([[0, 1], [2, 1]])
GAINS = np.arange(12.0).reshape(-1, 1, 1)

# Each with the hash that version 0.3.0 gave it.
FINGERPRINTS = [
    (lambda x: x[[7, 3, 3]], "3e71e8b86939"),
    (lambda x: (x[1:] - x[:-1]).sum(axis=1), "87f1e733b3c2"),
    (lambda x: x - x[::4].mean(axis=0), "d8f867ea6b5c"),
    (lambda x: x * GAINS, "4d494948f79c"),
    (lambda x: x * da.from_array(GAINS, chunks=5), "4d494948f79c"),
    (lambda x: x @ np.ones(6), "3aef1bfe4b3f"),
    (lambda x: np.stack([x, va.imread(jobs.video("side", 50))], axis=-1), "05d420656905"),
    (lambda x: x.reshape(12, -1).astype("f4"), "0136614d221e"),
    (lambda x: va.apply(np.negative, x, overlap=(1, 0)), "4d51b386609e"),
    (lambda x: x.map_overlap(np.negative, depth={0: 1}, boundary="nearest", dtype="u1"), "661ca76bbf97"),
    (lambda x: x[..., None][:, 3, :, TABLE * 0].transpose(2, 0, 1, 3), "9ea1e5110348"),
]


@pytest.mark.parametrize(("make", "released"), FINGERPRINTS)
def test_fingerprints_are_those_of_0_3_0(make, released):
    array = make(va.imread(jobs.video("top", 10)))
    assert fingerprint_of(expression_of(array))[:12] == released
