"""A new kind of node is one class: see Note [Nodes]."""

import pickle
from dataclasses import dataclass, replace

import dask
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import videoarray as va
from videoarray._expressions.labels import joint_labels
from videoarray._expressions.nodes.base import Producer
from videoarray._views.frame_array import array_of, expression_of


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Echo(Producer):
    """The larger of each row and the one `lag` rows before it."""

    stored_name = "Echo"
    is_costly = True

    lag: int

    def with_earlier(self, rows):
        return np.concatenate([np.maximum(np.asarray(rows) - self.lag, 0), rows])

    def operand_rows(self, rows):
        return np.unique(self.with_earlier(rows))

    def make_rows(self, request, evaluator):
        groups = [self.with_earlier([row]) for row in request.rows]
        pairs = evaluator.batches_of(self.operands[0], groups, request.due)
        return ((pair.max(axis=0, keepdims=True), status.max(keepdims=True)) for pair, status in pairs)

    def fingerprint(self, rows, context):
        return [self.lag]

    def relabelled(self, operands, preferred):
        return replace(self, operands=operands, **joint_labels(operands))


def echo(array, lag):
    operand = expression_of(array)
    fields = {"shape": operand.shape, "dtype": operand.dtype, "token": f"echo-{lag}-{operand.token}"}
    return array_of(Echo(operands=(operand,), lag=lag, **fields, **joint_labels([operand])))


def echo_in_numpy(frames, lag):
    return np.maximum(frames, frames[np.maximum(np.arange(len(frames)) - lag, 0)])


@pytest.mark.parametrize("chunks", [5, "gop"])
def test_a_new_kind_of_node_is_selected_folded_and_shared(clip, truth, counts, chunks):
    lazy, expected = echo(va.imread(clip, chunks=chunks) // 2, 3), echo_in_numpy(truth // 2, 3)
    frames, brightest = dask.compute(lazy + 1, lazy.max(axis=0))
    assert_array_equal(frames, expected + 1)
    assert_array_equal(brightest, expected.max(axis=0))
    assert len(counts.packets) == 120
    assert_array_equal(pickle.loads(pickle.dumps(lazy))[[90, 7]].compute(), expected[[90, 7]])


def test_a_job_knows_a_new_kind_of_node_by_its_fingerprint(clip, truth, tmp_path):
    def run(lag):
        video = echo(va.imread(clip), lag)
        return va.map_frames(np.copy, video, tmp_path / "out.zarr", resume=True, progress=False)

    for _ in range(2):
        assert_array_equal(run(3)["result"], echo_in_numpy(truth, 3))
    with pytest.raises(ValueError, match="another selection of frames"):
        run(4)


def test_a_kind_of_node_that_gives_no_fingerprint_cannot_be_made():
    @dataclass(frozen=True, eq=False, repr=False, kw_only=True)
    class Forgetful(Producer):
        make_rows = Echo.make_rows
        relabelled = Echo.relabelled

    with pytest.raises(TypeError, match="fingerprint"):
        Forgetful(shape=(1,), dtype=np.dtype("u1"), token="")


def test_selections_may_be_of_any_depth(clip, truth):
    lazy = va.imread(clip)
    for _ in range(1100):
        lazy = lazy[::-1, ::-1]
    assert_array_equal(lazy[5].compute(), truth[5])
