"""A VideoArray is a torch dataset as it stands, and `func` may return tensors."""

import multiprocessing
import os

import clips
import manual
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from servers import serve
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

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


@pytest.mark.parametrize("form", [lambda tensor: tensor, list, lambda tensor: list(tensor[:, None])])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_requires_grad_or_is_bfloat16_is_stored(clip, form, dtype):
    def func(batch):
        return form(torch.full((len(batch),), 1.5, dtype=dtype, requires_grad=True) * 2)

    assert_array_equal(
        va.map_frames(func, clip, progress=False)["result"], np.full(120, 3, "f4"), strict=True
    )


class Shuffled(IterableDataset):
    def __init__(self, video):
        self.video, self.rank, self.ranks = (
            video,
            torch.distributed.get_rank(),
            torch.distributed.get_world_size(),
        )

    def __iter__(self):
        worker = get_worker_info()
        shard = self.rank * worker.num_workers + worker.id, self.ranks * worker.num_workers
        return self.video.batches(8, shuffle=True, seed=0, shard=shard)


def train(rank, clip, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    seen = torch.zeros(120)
    for frames, batch in DataLoader(
        Shuffled(va.VideoArray(clip)), batch_size=None, num_workers=2, multiprocessing_context="fork"
    ):
        assert clips.numbers_of(batch.numpy()) == frames.tolist()
        torch.distributed.all_reduce(
            step := torch.bincount(frames, minlength=120)
        )  # it waits for the other rank
        seen += step
    assert (seen == 1).all()


def test_batches_in_an_iterable_dataset_with_workers_and_two_ranks(clip, tmp_path):
    assert (
        torch.multiprocessing.spawn(train, (clip, tmp_path), nprocs=2) is None
    )  # or it raises a rank's failure


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    for at in range(12):
        clips.write(folder / f"{at}.mp4", 3 + 4 * at, first=100 * at)
    return va.Clips(folder, (4, 2), per_video=2)


def items(batches):
    """Each item's video and first frame, once its pixels are checked."""
    found = []
    for batch in batches:
        for pixels, video, frames in zip(batch["pixels"], batch["video"], batch["frames"], strict=True):
            assert clips.numbers_of(pixels.numpy()) == (100 * video + frames).tolist()
            found.append((int(video), int(frames[0])))
    return found


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("persistent", [False, True])
def test_clips_in_workers_follow_the_epoch(dataset, method, persistent):
    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": persistent}
    loader, seen = DataLoader(dataset, batch_size=5, timeout=120, **options), []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        seen.append(items(loader))
        assert seen[-1] == items(DataLoader(dataset))
    assert seen[0] != seen[1]


def test_clips_are_shared_out_among_ranks(dataset):
    shares = [items(DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 2, rank))) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == sorted(items(DataLoader(dataset)))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_of_clips_resumes(dataset, workers):
    dataset.set_epoch(3)
    first, second = (StatefulDataLoader(dataset, 4, shuffle=True, num_workers=workers) for _ in range(2))
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert len(rest := items(batches)) == 16 and items(second) == rest


def test_the_manuals_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = manual.run(manual.ROOT / "docs" / "inference.md", "torch")
    embeddings = names["embeddings"]["result"]
    assert embeddings.shape == (600, 8) and embeddings.dtype == "float32"

    torch.manual_seed(0)
    network = names["load_network"]()
    with torch.no_grad(), torch.autocast(names["device"], torch.bfloat16):
        expected = names["embed"](names["video"][::50], network).float().cpu()
    # The batches differ, so the last of bfloat16's eight bits may.
    np.testing.assert_allclose(embeddings[::50], expected, rtol=2**-6, atol=1e-3)


def test_the_manuals_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(manual.make_files(tmp_path))
    assert manual.run(manual.ROOT / "docs" / "training.md", "torch")["seen"] == 2 * 600


@pytest.mark.parametrize("prepare", [lambda model: model, lambda model: model.bfloat16(), torch.jit.script])
def test_a_models_weights_are_part_of_its_job(clip, tmp_path, prepare):
    def run(seed):
        torch.manual_seed(seed)
        model = prepare(torch.nn.Linear(3, 2))

        @torch.no_grad()
        def func(batch):
            return model(torch.from_numpy(batch[:, 0, 0]).to(model.weight.dtype)).float()

        return va.map_frames(func, clip, tmp_path / "out", frames=[0, 1], resume=True, progress=False)

    assert run(0).identical(run(0))
    with pytest.raises(ValueError, match="func no longer gives the saved rows"):
        run(1)


def test_no_grad_and_autocast_around_the_call_reach_func(clip, truth, tmp_path):
    def load():
        torch.manual_seed(0)
        return torch.nn.Linear(3, 2)

    def func(batch, model):
        output = model(torch.from_numpy(batch[:, -1, 0]).float())
        assert not output.requires_grad and output.dtype == torch.bfloat16
        return output

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = func(truth, load()).float()
        for call in (va.map_frames, va.map_videos):
            for _ in range(2):
                result = call(func, clip, tmp_path / call.__name__, setup=load, resume=True, progress=False)
                assert_array_equal(result["result"], expected.numpy(), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_other_rounding_resumes_and_further_training_does_not(clip, tmp_path, dtype):
    """Another layout in memory makes torch sum in another order, as another GPU would."""
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 3), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(32 * 44 * 60, 100)).to(dtype)

    def func(batch):
        logits = model(torch.from_numpy(batch).permute(0, 3, 1, 2).contiguous().to(dtype) / 255)
        return {"logits": logits, "label": logits.argmax(1)}

    def run():
        return va.map_frames(func, clip, tmp_path / "out", frames=slice(24), resume=True, progress=False)

    first = run().load()
    model.to(memory_format=torch.channels_last)
    assert run().identical(first)
    with torch.no_grad():
        for weights in model.parameters():  # as a GPU's TF32 rounds them, and some more
            weights *= 1 + 0.002 * torch.randn_like(weights)
        assert run().identical(first)
        model[0].weight += 0.03 * torch.randn_like(model[0].weight)
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run()
