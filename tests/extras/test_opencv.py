"""Jobs with OpenCV's networks and objects, and with settings in other libraries' classes."""

import os

import cv2
import dask
import hooks
import numpy as np
import onnx
import pint
import pydantic
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

import videoarray as va

QUIET = {"batch_size": 1, "progress": False}
UNITS = pint.UnitRegistry()


def save_network(path, seed):
    weights = np.random.default_rng(seed).standard_normal((64, 3, 7, 7), "f4")
    steps = [
        helper.make_node("Conv", ["pixels", "weights"], ["maps"], kernel_shape=[7, 7]),
        helper.make_node("GlobalAveragePool", ["maps"], ["features"]),
    ]
    pixels = helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, [1, 3, 48, 64])
    features = helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, [1, 64, 1, 1])
    graph = helper.make_graph(
        steps, "net", [pixels], [features], [numpy_helper.from_array(weights, "weights")]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), path)
    return str(path)


def embed(batch, net):
    net.setInput(cv2.dnn.blobFromImages(list(batch), 1 / 255))
    return net.forward().reshape(len(batch), -1)


def test_a_network_gives_the_rows_of_a_loop(clip, truth, tmp_path, monkeypatch):
    hooks.set_cores(monkeypatch, 4)
    path = save_network(tmp_path / "net.onnx", 0)
    net = cv2.dnn.readNet(path)
    expected = np.concatenate([embed(frame[None], net) for frame in truth])
    for call in (va.map_frames, va.map_videos):
        assert_array_equal(
            call(embed, clip, setup=lambda: cv2.dnn.readNet(path), **QUIET)["result"], expected
        )
        assert_array_equal(call(lambda batch: embed(batch, net), clip, **QUIET)["result"], expected)
    with dask.config.set(num_workers=4):
        lazy = va.apply(lambda batch: embed(batch, net), va.imread(clip, chunks=12), batch_size=1)
        assert_array_equal(lazy.compute(), expected)


def with_network(level, folder):
    path = save_network(folder / "net.onnx", level)
    return lambda batch: embed(batch, cv2.dnn.readNet(path))


def with_clahe(level, folder):
    clahe = cv2.createCLAHE((1.0, 40.0)[level], (1, 1))
    return lambda batch: [clahe.apply(frame[..., 0].copy()).mean() for frame in batch]


def with_pydantic(level, folder):
    class Settings(pydantic.BaseModel):
        gain: int = 1 + level

    return lambda batch: batch[:, -1, 0] / Settings().gain


def with_units(level, folder):
    size = UNITS.Quantity(np.ones(3), ("mm", "cm")[level])
    return lambda batch: batch[:, -1, 0] * size.to("m").magnitude


@pytest.mark.parametrize("make", [with_network, with_clahe, with_pydantic, with_units])
def test_a_change_inside_a_librarys_object_is_refused(clip, tmp_path, make):
    def run(level):
        return va.map_frames(
            make(level, tmp_path), clip, tmp_path / "out", frames=slice(9), resume=True, **QUIET
        )

    assert run(0).identical(run(0))
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run(1)


def resumed(func, setup, clip, store, monkeypatch):
    def stopping(batch, model, *, frames):
        if os.getenv("STOP") and frames[0] >= 90:
            raise ZeroDivisionError
        return func(batch, model)

    options = {"setup": setup, "batch_size": 6, "resume": True, "progress": False}
    cv2.setRNGSeed(0)  # as in a new process
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("STOP", "1")
        va.map_frames(stopping, clip, store, **options)
    cv2.setRNGSeed(0)
    return va.map_frames(stopping, clip, store, **options)


@pytest.mark.parametrize("setup", [cv2.createBackgroundSubtractorMOG2, cv2.createBackgroundSubtractorKNN])
def test_a_background_model_outside_a_carry_is_refused_a_resume(clip, tmp_path, monkeypatch, setup):
    with pytest.raises(ValueError, match="Keep that state in carry"):
        resumed(
            lambda b, model: np.stack([model.apply(f) for f in b]), setup, clip, tmp_path / "out", monkeypatch
        )


def test_opencvs_random_numbers_are_noise(clip, tmp_path, monkeypatch):
    def noise(batch, _):
        return cv2.randn(np.zeros((len(batch), 1)), 0, 1)

    assert resumed(noise, dict, clip, tmp_path / "out", monkeypatch)["result"].shape == (120, 1)
