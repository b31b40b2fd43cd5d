"""The player's half in the kernel. tests/extras/test_browser.py has it in JupyterLab."""

import base64
import contextlib
import io
import shutil
import sys

import clips
import numpy as np
import pytest
import traitlets
import xarray as xr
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
    assert ask(va.show(truth), seconds=1)[0]["label"] == "row 30"


def test_a_large_frame_is_sent_at_screen_size(clip):
    player = va.show(va.VideoArray(clip, height=1620))
    assert [ask(player, row=3, density=density)[1].shape[:2] for density in (1, 2)] == [
        (540, 720),
        (1080, 1440),
    ]


def test_damage_and_errors_are_said_beside_the_frame(clip, tmp_path):
    clips.overwrite(path := shutil.copy(clip, tmp_path / "bad.mp4"), *clips.packet_spans(clip)[49])
    assert ask(va.show(path), row=55)[0]["note"] == "damaged"
    shown, pixels = ask(va.show(va.VideoArray(path, errors="raise")), row=55)
    assert "DecodeError" in shown["note"] and pixels is None


def seconds_of(player):
    """How long each row is on screen."""
    shown = [ask(player, row=row)[0] for row in range(player._facts["length"])]
    return np.array([each["stop"] - each["start"] for each in shown])


def test_frame_is_read_set_and_observed(clip):
    player, seen = va.show(clip, frame=np.int64(7)), []
    player.observe(lambda change: seen.append((change.new, player._shown["number"])), "frame")
    assert (player.frame, player._shown["label"]) == (7, "frame 7, 0.233 s")
    ask(player, row=31)
    player.frame = np.uint8(100)
    assert seen == [(31, 31), (100, 100)] and type(player.frame) is int
    assert clips.number_of(np.asarray(Image.open(io.BytesIO(player._shown["picture"])))) == 100


@pytest.mark.parametrize(
    "select",
    [
        lambda clip: va.imread(clip)[100:10:-3],
        lambda clip: va.VideoArray(clip).to_xarray().isel(time=slice(100, 10, -3)),
        lambda clip: xr.open_dataarray(clip, engine="videoarray").isel(time=slice(100, 10, -3)),
        lambda clip: xr.open_dataarray(clip, engine="videoarray").isel(time=slice(100, 10, -3)).load(),
    ],
)
def test_a_selection_has_the_numbers_of_its_video(clip, select):
    player = va.show(select(clip), frame=94)
    assert player._shown["row"] == 2
    assert clips.number_of(ask(player, row=5)[1]) == player.frame == 85
    with pytest.raises(ValueError, match=r"frame 50 is not among .* nearest is 49"):
        player.frame = 50
    assert player.frame == 85
    assert clips.number_of(ask(player, number=50)[1]) == player.frame == 49


def test_a_frame_that_is_selected_twice_keeps_its_row(clip):
    player = va.show(va.imread(clip)[[5, 9, 5, 2]])
    ask(player, row=2)
    player.frame = 5
    assert player._shown["row"] == 2


def test_an_array_that_does_not_know_its_frames_counts_rows(clip, truth):
    for frames in (va.imread(clip)[10:100:3].map_blocks(lambda block: block), truth[10:100:3]):
        player = va.show(frames, frame=4)
        assert player._shown["label"] == "row 4"
        shown, pixels = ask(player, row=20)
        assert (shown["label"], player.frame, clips.number_of(pixels)) == ("row 20", 20, 70)
        with pytest.raises(ValueError, match="row from 0 to 29, not 70"):
            player.frame = 70


def test_a_slice_of_a_video_array_says_that_it_counts_rows_and_what_keeps_the_numbers(clip):
    player = va.show(va.VideoArray(clip)[10:100:3])
    assert "counts its rows" in player._facts["hint"] and "imread" in player._facts["hint"]
    assert repr(player) == "<videoarray player, 30 rows>"
    assert va.show(va.imread(clip)[10:100:3])._facts["hint"] == ""


@pytest.mark.parametrize(("steps", "number"), [(0, 40), (1, 43), (-2, 34), (100, 97), (-100, 10)])
def test_steps_from_a_typed_number_count_rows(clip, steps, number):
    player = va.show(va.imread(clip)[10:100:3])
    assert clips.number_of(ask(player, number=40, steps=steps)[1]) == player.frame == number


def test_a_request_of_the_clock_does_not_undo_a_frame_set_meanwhile(clip):
    player = va.show(clip)
    player.frame = 100
    assert ask(player, seconds=1, moves=0)[0]["row"] == player.frame == 100
    assert ask(player, seconds=1, moves=1)[0]["row"] == player.frame == 30


def test_players_can_be_linked(clip):
    first, second = va.show(clip), va.show(va.imread(clip) // 2)
    traitlets.link((first, "frame"), (second, "frame"))
    ask(first, row=40)
    assert second._shown["row"] == 40
    ask(second, row=50)
    assert first._shown["row"] == 50


@pytest.mark.parametrize(
    ("rows", "thirtieths"),
    [
        (np.r_[100:115, 500:515], [1] * 30),
        (np.r_[500:515, 100:115, 110:120], [1] * 40),
        (np.r_[0:40:10, 500:540:10], [10] * 8),
        (np.r_[0:100:10], [10] * 10),
        (np.r_[9:0:-1], [1] * 9),
        ([0, 2, 5, 7, 10, 12], [2, 3, 2, 3, 2, 2]),
        ([3, 3, 4, 400], [1] * 4),
        ([10, 300, 590], [30] * 3),
        ([7], [1]),
    ],
)
def test_a_selection_keeps_its_pace_and_plays_bouts_back_to_back(long_gops, rows, thirtieths):
    assert seconds_of(va.show(va.imread(long_gops)[rows])) * 30 == pytest.approx(thirtieths)


def test_a_gap_of_the_video_is_waited_out_within_a_bout(clip):
    frames = va.imread(clip, timestamps=np.r_[0:5, 95:210] / 30)
    assert seconds_of(va.show(frames[np.r_[3:7, 60:62]])) * 30 == pytest.approx([1, 91, 1, 1, 1, 1])


def ramps(*tops):
    return np.stack([np.tile(np.linspace(0, top, 64), (48, 1)) for top in tops])


def test_one_bright_frame_does_not_black_out_the_others():
    player = va.show(ramps(0, 1, 1e6, 1))
    for row in (1, 2, 3):
        assert ask(player, row=row)[1][0, [0, 32, 63]].tolist() == [0, 130, 255]
    assert player._shown["note"] == "levels 0 to 1"


def test_levels_widen_until_they_are_reset():
    player = va.show(ramps(1, 3))
    assert ask(player, row=1)[0]["note"] == "levels 0 to 3"
    shown, pixels = ask(player, row=0)
    assert shown["can_reset"] and pixels.max() == 85
    shown, pixels = ask(player, row=0, reset_levels=True)
    assert shown["note"] == "levels 0 to 1" and pixels.max() == 255


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f2", "f8"])
def test_given_levels_hold_for_every_frame(dtype):
    player = va.show(ramps(63, 252).astype(dtype), levels=np.array([21, 42]))
    assert ask(player, row=0)[1][0, [10, 21, 28, 42, 60]].tolist() == [0, 0, 85, 255, 255]
    shown, pixels = ask(player, row=1)
    assert (shown["note"], shown["can_reset"], pixels[0, 7]) == ("levels 21 to 42", False, 85)


def test_levels_may_be_lazy_and_leave_alpha_alone(clip):
    frames = va.imread(clip, format="gray")
    assert va.show(frames, levels=(0, frames.max()))._shown["note"] == f"levels 0 to {int(frames.max())}"
    for pixel, levels in ((np.uint8([10, 20, 0, 51]), (0, 20)), (np.array([500, 1000, 0, 0.2]), None)):
        player = va.show(np.tile(pixel, (2, 8, 8, 1)), levels=levels)
        assert ask(player, row=1)[1][0, 0].tolist() == [128, 255, 0, 51]


def test_a_mask_of_ones_is_visible_and_a_fade_does_not_flash():
    masks = ramps(0, 1.9, 200, 1.9).astype(np.uint8)
    player = va.show(masks)
    assert [ask(player, row=row)[1].max() for row in range(4)] == [0, 255, 200, 255]
    assert ask(va.show(masks, frame=2), row=3)[1].max() == 1


def test_a_mask_of_labels_is_visible_whatever_labels_come_later():
    masks = np.zeros((3, 48, 64), np.uint8)
    masks[:, 0, :2] = [[1, 2], [1, 0], [1, 200]]
    player = va.show(masks)
    shown, pixels = ask(player, row=0)
    assert (shown["note"], shown["can_reset"], pixels[0, :3].tolist()) == (
        "levels 0 to 2",
        True,
        [128, 255, 0],
    )
    assert ask(player, row=1)[1].max() == 128
    assert ask(player, row=1, reset_levels=True)[1].max() == 255
    masks[2, 0, 1] = 17
    assert [ask(player, row=row)[0]["note"] for row in (2, 1)] == ["levels 0 to 17"] * 2


@pytest.mark.parametrize("channels", [0, slice(None)], ids=["gray", "rgb"])
def test_a_dim_difference_is_visible(clip, channels):
    frames = va.imread(clip)[..., channels].astype("i2")
    dim = (abs(frames[1:] - frames[:-1]) // 16).astype("u1")
    shown, pixels = ask(va.show(dim, frame=40), number=40)
    assert shown["note"] == f"levels 0 to {int(dim[39].max())}" and shown["can_reset"] and pixels.max() == 255


@pytest.mark.parametrize("tops", [(0, 5, 20, 120, 250), (250, 120, 20, 5, 0)], ids=["in", "out"])
def test_a_fade_is_shown_as_it_is_until_its_levels_are_reset(tops):
    player = va.show(ramps(*tops).astype(np.uint8))
    assert tuple(ask(player, row=row)[1].max() for row in range(5)) == tops
    assert not ask(player, row=tops.index(250))[0]["note"]
    shown, _ = ask(player, row=2)
    assert (shown["note"], shown["can_reset"]) == ("levels 0 to 255", True)
    shown, pixels = ask(player, row=2, reset_levels=True)
    assert (shown["note"], pixels.max()) == ("levels 0 to 20", 255)


@pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
@pytest.mark.parametrize("first_row", range(7))
def test_zero_is_one_gray_in_a_signed_difference(dtype, first_row):
    darkest_and_brightest = [(0, 0), (0, 90), (-7, 0), (-33, 201), (-3000, 11), (0, 49), (-110, 13)]
    frames = np.zeros((7, 48, 64), dtype)
    frames[:, :8, :2] = np.array(darkest_and_brightest)[:, None]
    player = va.show(frames, frame=first_row)
    for row in np.roll(range(7), -first_row).tolist():
        _, pixels = ask(player, row=row)
        assert pixels[-1, -1] == 128 and pixels[0, 0] <= 128 <= pixels[0, 1]
    shown, pixels = ask(player, row=1, reset_levels=True)
    assert (shown["note"], pixels[-1, -1], pixels[0, 1]) == ("levels -90 to 90", 128, 255)


def test_zero_is_black_where_nothing_is_negative_and_other_frames_are_read_once(clip):
    asked = []

    def sparse(batch, *, frames):
        asked.extend(frames.tolist())
        if 119 in frames:
            raise ValueError("the last frame fails")
        return np.where(batch[..., 0] > 250, 1.0, 0.0)

    frames = va.apply(sparse, clip, batch_size=1)
    asked.clear()
    player = va.show(frames, frame=3)
    assert ask(player, row=4)[1].min() == 0
    assert asked == [3, 60, 119, 4]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"frame": 120}, ValueError, "frames 0-119"),
        ({"frame": -1}, ValueError, "frame -1 is not among"),
        ({"frame": 10**30}, ValueError, "nearest is 119"),
        *(({"frame": bad}, TypeError, "integer") for bad in (1.0, "3", True, [1], np.ma.masked)),
        *(
            ({"levels": bad}, TypeError, "two numbers")
            for bad in (5, "01", (1,), (0, 1, 2), (0, None), (0, 1j))
        ),
        *(({"levels": bad}, ValueError, "black below") for bad in ((1, 1), (2, 1), (0, np.nan), (0, np.inf))),
    ],
)
def test_bad_options(clip, options, error, words):
    with pytest.raises(error, match=words):
        va.show(clip, **options)


@pytest.fixture
def outputs(monkeypatch):
    """What the player gives to the notebook, each with its options."""
    given = []
    monkeypatch.setattr(
        "videoarray._player.widget.publish_display_data",
        lambda data, metadata=None, **options: given.append((data, options)),
    )
    return given


def test_the_still_follows_the_frame_at_rest(clip, outputs):
    player = va.show(va.VideoArray(clip, height=480))
    player.frame = 3
    assert not outputs
    player._ipython_display_()
    assert "application/vnd.jupyter.widget-view+json" in outputs.pop(0)[0]
    ask(player, row=20), ask(player, row=21)
    for _ in range(2):
        player._answer(player, {"at_rest": True}, [])
    player.frame = 60
    assert [options["update"] for _, options in outputs] == [False, True, True]
    for (data, _), number in zip(outputs, (3, 21, 60), strict=True):
        picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(data["image/jpeg"]))))
        assert clips.number_of(picture) == number
        assert f"frame {number}," in data["text/html"] and data["image/jpeg"] in data["text/html"]


def test_an_error_in_the_still_stays_text(clip, outputs):
    def fails(batch, *, frames):
        if 9 in frames:
            raise ValueError("<script>$1 and $2")
        return batch

    player = va.show(va.apply(fails, clip))
    player._ipython_display_()
    player.frame = 9
    html = outputs[-1][0]["text/html"]
    assert "&lt;script&gt;" in html and "<script" not in html and "$1 and $" not in html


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
