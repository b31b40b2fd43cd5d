"""sleap-nn's own predictor runs on our frames, and its labels load without us."""

import json
import subprocess
import sys

import manual
import numpy as np
import pytest
import sleap_io
import torch
from numpy.testing import assert_allclose
from PIL import Image
from sleap_nn.inference.layers.backends.torch_backend import TorchBackend
from sleap_nn.inference.layers.single_instance import SingleInstanceLayer
from sleap_nn.inference.predictor import Predictor

import videoarray as va
from videoarray.sleap import Provider

COUNT = 90
Y, X = np.mgrid[:48, :128]
SPOTS = np.array([250 * np.exp(-((Y - 20) ** 2 + (X - 10 - frame) ** 2) / 8) for frame in range(COUNT)], "u1")
LOAD = """
import json, sys, sleap_io
labels = sleap_io.load_slp(sys.argv[1])
rows = [[labels.videos.index(f.video), f.frame_idx, f.instances[0].numpy()[0, 0]] for f in labels]
assert "videoarray" not in sys.modules and labels.videos[0][0].shape[:2] == (48, 128)
print(json.dumps(rows))
"""


class Brightness(torch.nn.Module):
    """A model with no weights, whose confidence map is the gray picture. Its peak tells the frame."""

    def forward(self, images):
        assert images.shape[-3] == 1
        return {"SingleInstanceConfmapsHead": images.flatten(0, -4) / images.max()}


@pytest.fixture
def predictor():
    layer = SingleInstanceLayer(TorchBackend(Brightness(), device="cpu"), output_stride=1)
    return Predictor(layer=layer, skeleton=sleap_io.Skeleton(["spot"]))


def saved_rows(labels, path):
    labels.save(path)
    done = subprocess.run([sys.executable, "-c", LOAD, path], check=True, capture_output=True, text=True)
    return np.array(json.loads(done.stdout))


def test_every_frame_of_a_file_with_dropped_frames_gets_its_prediction(tmp_path, predictor):
    times = (np.arange(COUNT) + 40 * (np.arange(COUNT) >= 30)) / 30
    va.imwrite(path := tmp_path / "dropped.mkv", SPOTS, times=times, progress=False)
    own = sleap_io.load_video(path)
    assert len(own) != COUNT or own[60].max(axis=(0, 2)).argmax() != 70
    rows = saved_rows(predictor.predict(Provider(path)), tmp_path / "labels.slp")
    assert_allclose(rows, [[0, frame, 10 + frame] for frame in range(COUNT)], atol=0.6)


def test_segments_images_and_chosen_frames(tmp_path, predictor):
    for number in range(3):
        va.imwrite(tmp_path / "rig" / f"{number}.mp4", SPOTS[30 * number :][:30], fps=30, progress=False)
    provider = Provider(tmp_path / "rig", batch_size=2, frames=[5, 29, 30, 88, 89])
    assert (len(provider), provider.num_frames()) == (3, 5)
    rows = saved_rows(predictor.predict(provider), tmp_path / "rig.slp")
    assert_allclose(rows, [[0, 5, 15], [0, 29, 39], [1, 0, 40], [2, 28, 98], [2, 29, 99]], atol=0.6)
    for number in range(12):
        Image.fromarray(SPOTS[number]).save(tmp_path / f"{number}.png")
    rows = saved_rows(predictor.predict(Provider(tmp_path)), tmp_path / "images.slp")
    assert_allclose(rows, [[0, frame, 10 + frame] for frame in range(12)], atol=0.6)
    with pytest.raises(ValueError, match="scaled frames"):
        Provider(va.VideoArray(tmp_path, height=24))


def test_the_manuals_example(tmp_path, predictor, monkeypatch):
    monkeypatch.chdir(tmp_path)
    va.imwrite("video.mp4", SPOTS, fps=30, progress=False)
    monkeypatch.setattr(Predictor, "from_model_paths", lambda paths: predictor)
    manual.run(next(page for page in manual.PAGES if page.name == "migrating.md"), "sleap")
    assert len(sleap_io.load_slp("predictions.slp")) == COUNT


def test_colours_are_rgb_whatever_the_format(tmp_path):
    frames = np.stack([SPOTS, SPOTS // 2, SPOTS // 3], axis=-1)[:4]
    va.imwrite(path := tmp_path / "a.mkv", frames, fps=30, lossless=True, progress=False)
    for format in ("rgb24", "bgr24", "rgba"):
        (batch,) = Provider(va.VideoArray(path, format=format))
        assert_allclose(batch.images, frames)
