"""The real napari, on a screen: run these under ``xvfb-run``, with the ``napari`` extra installed."""

import os
import shutil
import subprocess
import sys
import threading
import warnings

import clips
import napari
import numpy as np
import pytest
import tifffile
from napari.utils.notifications import notification_manager
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication

import videoarray as va
from videoarray._pixels.convert import Converter
from videoarray._reading.single_frames import AHEAD_BATCHES


@pytest.fixture(scope="module")
def window(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NAPARI_CONFIG", str(tmp_path_factory.mktemp("napari") / "settings.yaml"))
        viewer = napari.Viewer()
        yield viewer
        viewer.close()


@pytest.fixture
def viewer(window):
    yield window
    window.layers.clear()
    window.dims.ndisplay = 2
    settle()


@pytest.fixture(params=["add_image", "plugin"])
def layer(request, viewer, long_gops, tmp_path):
    path = shutil.copy(long_gops, tmp_path)  # or napari's dask cache would serve frames of earlier tests
    if request.param == "plugin":
        return viewer.open(path, plugin="videoarray")[0]
    return viewer.add_image(va.imread(path))


def settle():
    """Wait for the frames that are being read ahead."""
    for thread in threading.enumerate():
        if thread.name == "videoarray":
            thread.join()


def slide(viewer, frame):
    viewer.window._qt_viewer.dims.slider_widgets[0].slider.setValue(frame)
    settle()


def on_screen(viewer):
    """The number that the canvas shows, cut out of a screenshot."""
    viewer.canvas.overlays.text.visible = False
    QApplication.processEvents()
    shot = viewer.screenshot(canvas_only=True, flash=False)[..., :3]
    lit = shot.max(axis=2) > 8
    rows, columns = np.flatnonzero(lit.any(axis=1)), np.flatnonzero(lit.any(axis=0))
    return clips.number_of(shot[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])


def test_the_screen_shows_the_frame_of_the_slider(viewer, layer):
    assert viewer.dims.nsteps[0] == 600
    for frame in (0, 1, 437, 436, 199, 200, 599, 23):
        slide(viewer, frame)
        assert on_screen(viewer) == frame


def test_a_step_decodes_about_one_frame_either_way(viewer, layer, counts):
    for frames in (range(150, 250), range(599, 399, -1)):
        slide(viewer, frames[0])
        counts.packets.clear()
        for frame in frames[1:]:
            slide(viewer, frame)
        assert 0.9 * len(frames) <= len(counts.packets) <= 1.1 * len(frames)
        assert on_screen(viewer) == frames[-1]


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "gray16le"])
@pytest.mark.parametrize("plugin", [False, True])
def test_opening_decodes_only_the_frames_shown(viewer, tmp_path, counts, pix_fmt, plugin):
    path = clips.write(tmp_path / "cells.mkv", 200, "ffv1", gop=1, pix_fmt=pix_fmt)
    frames = va.imread(path)
    counts.packets.clear()
    (layer,) = viewer.open(path, plugin="videoarray") if plugin else [viewer.add_image(frames)]
    assert 1 <= len(counts.packets) <= 3
    assert layer.rgb == (pix_fmt == "yuv420p")
    slide(viewer, 77)
    assert on_screen(viewer) == 77


@pytest.mark.parametrize("way", ["operators", "apply"])
def test_a_jump_on_a_processed_layer_computes_one_frame(viewer, long_gops, tmp_path, monkeypatch, way):
    long_gops = shutil.copy(long_gops, tmp_path)  # or napari's dask cache would have the frame
    x, calls, converted, convert = va.imread(long_gops, chunks=20), [], [], Converter.__call__
    if way == "apply":
        viewer.add_image(va.apply(lambda batch: (calls.append(len(batch)), batch)[1], x))
    else:
        viewer.add_image(abs(x.astype("f4") - np.ones(x.shape[1:])).astype("u1"))
    monkeypatch.setattr(Converter, "__call__", lambda *args: (converted.append(None), convert(*args))[1])
    calls.clear()
    slide(viewer, 390)
    assert on_screen(viewer) == 390 and len(converted) == 1 and calls == [1] * (way == "apply")


def test_playing_reads_ahead(viewer, tmp_path, counts):
    viewer.open(clips.write(tmp_path / "intra.avi", 60, "mjpeg", pix_fmt="yuvj420p"), plugin="videoarray")
    slide(viewer, 0)
    counts.packets.clear()
    for frame in range(1, 11):
        slide(viewer, frame)
    assert len(counts.packets) >= 10 + AHEAD_BATCHES
    assert on_screen(viewer) == 10


def test_the_play_button_plays(viewer, layer):
    slide(viewer, 0)
    viewer.window._qt_viewer.dims.play(0, fps=60, loop_mode="once")
    while viewer.dims.current_step[0] < 20:
        QTest.qWait(10)
    viewer.window._qt_viewer.dims.stop()
    while viewer.window._qt_viewer.dims.is_playing:
        QTest.qWait(10)
    QApplication.processEvents()
    assert on_screen(viewer) == viewer.dims.current_step[0]


def test_the_3d_button_on_hours_of_video_is_a_quick_error(viewer, clip, tmp_path, counts, monkeypatch):
    """With no limit set: four hours of 1080p are more than any machine's memory."""
    hour = clips.remux(clip, tmp_path / "hour.mp4", repeats=900)
    viewer.add_image(va.imread([hour] * 4, height=1080, width=1920))
    errors = []
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, trace: errors.append(error))
    button = viewer.window._qt_viewer.viewerButtons.ndisplayButton
    counts.packets.clear()
    QTest.mouseClick(button, Qt.MouseButton.LeftButton)
    assert isinstance(errors[0], MemoryError)
    assert "(432000, 1080, 1920, 3) takes 2.44 TiB" in str(errors[0])
    assert not counts.packets
    QTest.mouseClick(button, Qt.MouseButton.LeftButton)
    assert viewer.dims.ndisplay == 2
    slide(viewer, 400_077)
    assert on_screen(viewer) == 400_077 % 120


def test_16_bit_gray_keeps_its_values(viewer, tmp_path):
    path = clips.write(tmp_path / "CELLS.MKV", 20, "ffv1", pix_fmt="gray16le")
    (layer,) = viewer.open(path, plugin="videoarray")
    assert (layer.name, layer.dtype, list(layer.contrast_limits)) == ("CELLS", np.uint16, [0, 65535])
    slide(viewer, 13)
    assert on_screen(viewer) == 13
    assert layer.get_value((13, 40, 9)) == clips.play(path, "gray16le")[13, 40, 9]


def test_a_folder_is_one_layer(viewer, tmp_path):
    (folder := tmp_path / "mouse 3").mkdir()
    for segment in range(11):
        clips.write(folder / f"{segment}.avi", 5, "mpeg4", first=5 * segment)
    (folder / "times.csv").write_text("frame,seconds\n")
    (layer,) = viewer.open(folder, plugin="videoarray")
    assert (layer.name, viewer.dims.nsteps[0]) == ("mouse 3", 55)
    for frame in (9, 10, 54, 49):
        slide(viewer, frame)
        assert on_screen(viewer) == frame


def test_the_napari_command_opens_a_video(clip, tmp_path):
    """The command's own entry point, with its endless event loop exchanged for a report."""
    script = """
import sys, napari, napari.__main__
def report(*args, **kwargs):
    (layer,) = napari.current_viewer().layers
    print("layer", layer.name, layer.data.shape, layer.source.reader_plugin, flush=True)
    napari.current_viewer().close()
napari.run = report
sys.argv[0] = "napari"
napari.__main__.main()
"""
    done = subprocess.run(
        [sys.executable, "-c", script, "--plugin", "videoarray", str(clip)],
        capture_output=True,
        text=True,
        env=os.environ | {"NAPARI_CONFIG": str(tmp_path / "settings.yaml")},
        timeout=150,
    )
    assert "layer clip (120, 48, 64, 3) videoarray" in done.stdout, done.stderr


def test_the_slider_is_named_and_the_canvas_shows_the_time(viewer, long_gops):
    viewer.open(long_gops, plugin="videoarray")
    slide(viewer, 45)
    assert viewer.window._qt_viewer.dims.slider_widgets[0].axis_label.text() == "frame"
    text = viewer.canvas.overlays.text
    assert text.visible and text.text == "frame 45, 1.500 s"
    viewer.layers.clear()
    assert not text.visible


@pytest.mark.parametrize("kind", ["opened", "float", "plain"])
def test_a_layer_is_saved_as_a_video(viewer, clip, truth, tmp_path, kind):
    layer = {
        "opened": lambda: viewer.open(clip, plugin="videoarray")[0],
        "float": lambda: viewer.add_image(va.imread(clip).mean(axis=-1) / 255, contrast_limits=(0, 1)),
        "plain": lambda: viewer.add_image(truth, metadata={"fps": 30}),
    }[kind]()
    assert layer.save(path := str(tmp_path / "saved.mp4"), plugin="videoarray") == [path]
    assert clips.numbers_of(clips.play(path)) == list(range(120)) and va.VideoArray(path).fps == 30


def test_a_crashed_rig_opens_with_a_notice(viewer, clip, tmp_path):
    shutil.copy(clip, tmp_path / "0.mp4"), (tmp_path / "1.mp4").touch()
    with warnings.catch_warnings(action="always"), notification_manager:
        assert len(viewer.open(tmp_path, plugin="videoarray")[0].data) == 120
        assert any("Left out" in record.message for record in notification_manager.records)


def test_each_channel_is_a_layer_and_depth_is_a_slider(viewer, tmp_path):
    values = np.random.default_rng(0).integers(4096, size=(6, 3, 2, 20, 24), dtype="u2")
    tifffile.imwrite(tmp_path / "scan.tif", values, imagej=True, metadata={"axes": "TZCYX", "finterval": 2})
    layers = viewer.open(tmp_path / "scan.tif", plugin="videoarray")
    assert [layer.colormap.name for layer in layers] == ["green", "magenta"]
    assert viewer.dims.nsteps == (6, 3, 20, 24)
    slide(viewer, 4)
    viewer.window._qt_viewer.dims.slider_widgets[1].slider.setValue(2)
    assert [layer.get_value((4, 2, 7, 9)) for layer in layers] == values[4, 2, :, 7, 9].tolist()
    assert viewer.canvas.overlays.text.text == "frame 4, 8.000 s"
    viewer.dims.ndisplay = 3
    assert viewer.screenshot(canvas_only=True, flash=False)[..., :3].any()
