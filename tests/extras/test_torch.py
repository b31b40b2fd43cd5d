"""A VideoArray is a torch dataset as it stands, and `func` may return tensors."""

import multiprocessing

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from servers import serve
from torch.utils.data import DataLoader

import videoarray as va

METHODS = [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("remote", [False, True], ids=["file", "url"])
def test_dataloader(clip, truth, method, remote):
    order = np.random.default_rng(0).permutation(len(truth)).tolist()
    with serve(clip.parent) as server:
        video = va.VideoArray(server.url(clip.name) if remote else clip)
        assert_array_equal(video[5], truth[5])  # forked workers inherit a warm decoder
        loader = DataLoader(
            video,
            batch_size=16,
            sampler=order,
            num_workers=2,
            multiprocessing_context=method,
            persistent_workers=True,
            timeout=120,
        )
        for _ in range(2):
            assert_array_equal(torch.cat(list(loader)).numpy(), truth[order], strict=True)
        assert_array_equal(video[6], truth[6])


@pytest.mark.filterwarnings("error")
def test_frames_and_batches_become_tensors_without_a_copy_or_a_warning(clip, truth):
    def model(batch):
        pixels = torch.from_numpy(batch)
        return {"brightest": pixels.amax(dim=(1, 2)), "spots": [(frame > 250).nonzero() for frame in pixels]}

    video = va.VideoArray(clip)
    assert_array_equal(torch.from_numpy(video[3]).numpy(), truth[3])
    result = va.map_frames(model, video, progress=False)
    assert_array_equal(result["brightest"], truth.max(axis=(1, 2)), strict=True)
    assert_array_equal(np.column_stack([result["spots_frame"], result["spots"]]), np.argwhere(truth > 250))


def test_a_tensor_that_needs_detaching_is_explained(clip):
    with pytest.raises(TypeError, match=r"frames 0-3 .*detach"):
        va.map_frames(
            lambda batch: torch.ones(len(batch), requires_grad=True), clip, frames=slice(4), progress=False
        )
