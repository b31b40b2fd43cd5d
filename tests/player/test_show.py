"""The player's half in the kernel. tests/extras/test_browser.py has it in JupyterLab."""

import contextlib
import io
import shutil
import sys

import clips
import numpy as np
import pytest
from PIL import Image

import videoarray as va
from videoarray._decoding.pool import IDLE
from videoarray._runtime import progress


def ask(player, **request):
    player._answer(player, {"id": 1, "density": 1, **request}, [])
    shown = player._shown
    return shown, np.asarray(Image.open(io.BytesIO(shown["picture"]))) if shown["picture"] else None


@pytest.mark.parametrize(
    "process",
    [
        lambda x: x,
        lambda x: x[..., 0] > 128,
        lambda x: x[..., 0].astype("u2") * 16,
        lambda x: x.mean(axis=-1) / 255 - 0.5,
        lambda x: np.where(x > 30, x, np.nan),
    ],
)
def test_any_dtype_shows_its_frame_with_its_number_and_time(clip, counts, process):
    player = va.show(process(va.imread(clip))[::2])
    IDLE.clear(), counts.packets.clear()
    shown, pixels = ask(player, row=36)
    assert shown["label"] == "frame 72, 2.400 s" and len(counts.packets) < 6
    assert clips.number_of(pixels) == 72


def test_playing_follows_the_true_times_and_a_plain_array_30_fps(clip, truth):
    player = va.show(va.VideoArray(clip, timestamps=np.r_[5:65, 100:160]))
    assert [ask(player, seconds=seconds)[0]["row"] for seconds in (0, 1.5, 80, 95, 999)] == [
        0,
        1,
        59,
        60,
        119,
    ]
    assert ask(va.show(truth), seconds=1)[0]["label"] == "frame 30"


def test_a_large_frame_is_sent_at_screen_size_and_a_still_is_kept(clip):
    player = va.show(va.VideoArray(clip, height=1620))
    assert [ask(player, row=3, density=density)[1].shape[:2] for density in (1, 2)] == [
        (540, 720),
        (1080, 1440),
    ]
    assert {"image/jpeg", "application/vnd.jupyter.widget-view+json"} <= player._repr_mimebundle_()[0].keys()


def test_damage_and_errors_are_said_beside_the_frame(clip, tmp_path):
    clips.overwrite(path := shutil.copy(clip, tmp_path / "bad.mp4"), *clips.packet_spans(clip)[49])
    assert ask(va.show(path), row=55)[0]["note"] == "damaged"
    shown, pixels = ask(va.show(va.VideoArray(path, errors="raise")), row=55)
    assert "DecodeError" in shown["note"] and pixels is None


def test_refusals(clip, monkeypatch):
    with pytest.raises(ValueError, match="shape"):
        va.show(np.zeros((4, 4)))
    with pytest.raises(ValueError, match="one colour frame"):
        va.show(va.imread(clip)[0])
    monkeypatch.setitem(sys.modules, "anywidget", None)
    monkeypatch.delitem(sys.modules, "videoarray._player.widget", raising=False)
    with pytest.raises(ImportError, match="pip install"):
        va.show(clip)


def test_a_log_gets_few_lines_however_long_the_work(clip, capsys):
    with progress.progress_bar("Work", 3600, mininterval=0) as bar:
        for _ in range(3600):
            bar.start_t -= 1
            bar.update()
    lines = capsys.readouterr().err.split("\n")
    assert len(lines) < 15 and "3600/3600" in lines[-2] and "\r" not in "".join(lines)
    with contextlib.redirect_stderr(shown := io.StringIO()):
        va.VideoArray(clip).check(progress=False)
    assert not shown.getvalue()
