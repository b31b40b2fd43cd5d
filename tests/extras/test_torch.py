"""A VideoArray is a torch dataset as it stands, and `func` may return tensors."""

import multiprocessing
import os

import clips
import manual
import numpy as np
import pandas as pd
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


@pytest.mark.filterwarnings("ignore:Replaced as unreadable")
def test_the_manuals_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    page = manual.ROOT / "docs" / "training.md"
    names = manual.run(page, "torch", manual.run(page))
    assert len(names["losses"]) == 6 * 7 and np.mean(names["losses"][-7:]) < 0.2  # chance gives 0.69
    assert names["seen"] == 2 * 600


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:Replaced as unreadable")
def test_a_table_of_spans_gives_the_same_batches_in_workers(clip, method):
    table = pd.DataFrame({"source": [clip, "absent.mp4", clip, clip], "start": range(4)})
    table["stop"] = table["start"] + [2, 1, 0.1, 9]
    dataset = va.Clips(table, 6, fps=8, per_video=2, unreadable="replace")
    expected = list(DataLoader(dataset, 4))
    assert {name: tuple(values.shape[:2]) for name, values in expected[0].items()} == {
        "video": (4,),
        **dict.fromkeys(["pixels", "frames", "times", "status"], (4, 6)),
    }
    loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context=method, timeout=120)
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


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


def test_no_grad_and_autocast_around_compute_reach_a_function_in_apply(clip, truth):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)

    def func(batch):
        output = model(torch.from_numpy(batch[:, -1, 0]).float())
        assert not output.requires_grad and output.dtype == torch.bfloat16
        return output

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        rows, expected = va.apply(func, clip).compute(), func(truth).float().numpy()
    np.testing.assert_allclose(rows, expected, rtol=2**-7, strict=True)  # the batches differ


@pytest.mark.parametrize("seed", [0, 1])
def test_a_softmax_of_bfloat16_logits_resumes_with_other_rounding_but_not_with_other_weights(
    clip, tmp_path, seed
):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(48 * 64 * 3, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 100)).requires_grad_(False)
    model[-1].weight *= 200  # so that its logits are as large as a trained network's

    def probabilities(batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(torch.from_numpy(batch).flatten(1) / 255).float().softmax(1)

    def run():
        return va.map_frames(probabilities, clip, tmp_path / "out", resume=True, progress=False)

    first = run().load()
    model[0].weight *= 1 + 2**-11 * torch.randn_like(model[0].weight)  # a few of them now round otherwise
    assert (probabilities(va.VideoArray(clip)[:]).numpy() != first["result"].values).any()
    assert run().identical(first)
    model[0].weight *= 1 + 0.3 * torch.randn_like(model[0].weight)
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run()


def test_a_network_may_round_as_far_as_the_least_change_of_its_frames_moves_it(clip, tmp_path):
    """As ResNet-50's do in bfloat16, its logits are off by up to a quarter, anew after any change."""

    def probabilities(batch, settings):
        gpu, seed = settings
        weights = np.random.default_rng(seed).standard_normal((batch[0].size, 20))
        logits = torch.from_numpy(batch.reshape(len(batch), -1) / 255 @ weights / 50)
        return (logits + torch.sin(1e9 * logits + gpu) / 4).softmax(1)

    def run(gpu, seed):
        np.save(path := tmp_path / "settings.npy", [gpu, seed])
        options = {"setup": lambda: np.load(path), "resume": True, "progress": False}
        return va.map_frames(probabilities, clip, tmp_path / "out", **options)

    assert run(gpu=0, seed=0).identical(run(gpu=2, seed=0))
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run(gpu=0, seed=1)


def test_an_output_that_any_change_of_the_frames_replaces_is_still_compared(clip, tmp_path):
    def func(batch, level):
        return [level + frame.tobytes() for frame in torch.from_numpy(batch).numpy()]

    def run(level):
        (path := tmp_path / "level").write_text(level)
        return va.map_frames(func, clip, tmp_path / "out", setup=path.read_bytes, resume=True, progress=False)

    assert run("1").identical(run("1"))
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run("2")


def test_a_network_in_apply_gets_a_networks_room_for_rounding(clip, tmp_path):
    def run(gain):
        np.save(path := tmp_path / "gain.npy", gain)
        video = va.apply(lambda b: torch.from_numpy(b).float().mean((1, 2)) * float(np.load(path)), clip)
        return va.map_frames(np.copy, video, tmp_path / "out", resume=True, progress=False)

    assert run(1.0).identical(run(1.01))
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run(1.1)


def test_a_numpy_model_gets_no_more_room_for_rounding_where_torch_is_loaded(clip, tmp_path):
    def run(gain):
        np.save(path := tmp_path / "gain.npy", gain)
        options = {"setup": lambda: np.load(path), "resume": True, "progress": False}
        return va.map_frames(lambda b, gain: gain * b.mean((1, 2, 3)), clip, tmp_path / "out", **options)

    run(1.0)
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run(1.01)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_seeded_dropout_is_noise_and_no_memory(clip, tmp_path, monkeypatch):
    def load():
        torch.manual_seed(0)
        return torch.nn.Dropout()

    def func(batch, dropout, *, frames):
        if os.getenv("STOP") and frames[0] >= 60:
            raise ZeroDivisionError
        return dropout(torch.ones(len(batch), 50))

    options = {"setup": load, "batch_size": 6, "resume": True, "progress": False}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("STOP", "1")
        va.map_frames(func, clip, tmp_path / "out", **options)
    assert va.map_frames(func, clip, tmp_path / "out", **options)["result"].shape == (120, 50)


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
