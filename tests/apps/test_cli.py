import json
import subprocess
import sys

import clips
import numpy as np
import pytest
from PIL import Image

import videoarray as va
from videoarray._apps.cli import main

HOSTILE = "a\x1b[2J\x07\r\nb\x9b\u202e"
SPELLED_OUT = r"a\x1b[2J\x07\r\nb\x9b\u202e"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Gives the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def garbled(tmp_path):
    """The keyframe of frames 24-35 is zeros."""
    path = clips.write(tmp_path / "garbled.mp4")
    return clips.overwrite(path, *clips.packet_spans(path)[24])


@pytest.fixture
def cut_short(tmp_path):
    path = clips.write(tmp_path / "short.mp4", container_options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: clips.packet_spans(path)[36][0]])
    return path


def steers_a_terminal(text):
    """A progress bar uses carriage returns, so the hostile one is looked for with its line feed."""
    return any(piece in text for piece in ("\x1b[2J", "\x07", "\r\nb", "\x9b", "\u202e"))


def test_the_demo_needs_no_video(run, tmp_path):
    status, out, err = run("demo")
    assert status == 0
    assert "(600, 360, 480, 3) uint8" in out
    assert "240, 240, 120" in out
    assert "600/600" in err
    sheet = np.asarray(Image.open(tmp_path / "videoarray-demo.png"))
    first = va.VideoArray(va.sample_video(), width=280)[0]
    np.testing.assert_array_equal(sheet[12:222, 12:292], first)
    plotted = (sheet[500:] == (42, 127, 212)).all(axis=2)
    assert plotted.any(axis=0).sum() > 1000
    assert plotted.any(axis=1).sum() > 200

    stamp = va.sample_video().stat().st_mtime_ns
    assert va.VideoArray(va.sample_video()).keyframes.tolist() == list(range(0, 600, 60))
    assert va.sample_video().stat().st_mtime_ns == stamp


def test_the_demo_finds_the_motion(run, tmp_path):
    for segment, first in enumerate([0, 0, 0, 255, 255]):
        clips.write(tmp_path / f"{segment}.avi", 1, "mpeg4", first=first)
    status, out, _ = run("demo", tmp_path, "-o", "sheet.png")
    assert status == 0
    assert "Most motion at frame 3, 0.10 s" in out
    assert Image.open(tmp_path / "sheet.png").format == "PNG"


@pytest.mark.parametrize(
    "kind",
    [{"frames": 1}, {"frames": 9, "size": (400, 16)}, {"frames": 9, "codec": "ffv1", "pix_fmt": "gray16le"}],
    ids=["one frame", "upright", "16-bit gray"],
)
def test_the_demo_takes_any_video(run, tmp_path, kind):
    assert run("demo", clips.write(tmp_path / "odd.mkv", **kind))[0] == 0
    assert Image.open(tmp_path / "videoarray-demo.png").height < 1000


@pytest.mark.filterwarnings("default::videoarray.DecodeWarning")
def test_the_demo_goes_on_through_damage(run, garbled, tmp_path):
    status, _, err = run("demo", garbled)
    assert status == 1
    assert "damage in frames 24-35" in err
    assert (tmp_path / "videoarray-demo.png").exists()


def test_the_demo_refuses_a_missing_folder_before_any_work(run, clip, counts):
    status, _, err = run("demo", clip, "-o", "nowhere/sheet.png")
    assert (status, counts.scans) == (2, [])
    assert "no folder nowhere" in err


def test_info_describes_a_file(run, clip):
    status, out, err = run("info", clip)
    assert (status, err) == (0, "")
    for fact in ("(120, 48, 64, 3) uint8", "4.00 s at 30 fps", "h264 yuv420p in mp4", "10, at most 12"):
        assert fact in out


def test_info_as_json(run, clip):
    status, out, _ = run("info", "--json", clip)
    described = json.loads(out)
    assert status == 0
    assert described.pop("tags")["handler_name"] == "VideoHandler"
    assert "mp4" in described.pop("container")
    assert described == {
        "source": str(clip),
        "segments": [str(clip)],
        "frames": 120,
        "shape": [120, 48, 64, 3],
        "dtype": "uint8",
        "fps": 30,
        "audio": None,
        "codec": "h264",
        "pixel_format": "yuv420p",
        "duration_seconds": 4,
        "start_seconds": 0,
        "rotation": 0,
        "sample_aspect_ratio": 1,
        "times_repaired": False,
        "crop": [[0, 48], [0, 64]],
        "keyframes": list(range(0, 120, 12)),
    }


@pytest.mark.filterwarnings("default::videoarray.DecodeWarning")
def test_info_says_that_a_file_is_cut_short(run, cut_short):
    status, out, err = run("info", "--json", cut_short)
    assert (status, json.loads(out)["frames"]) == (1, 36)
    assert err.startswith("warning: ")
    assert "36 of 60 frames" in err


def test_check_tells_sound_damaged_and_unreadable_apart(run, clip, garbled, cut_short, tmp_path):
    (text := tmp_path / "notes.mp4").write_text("not a video\n" * 100)
    status, out, err = run("check", clip)
    assert (status, out) == (0, f"{clip}: 120 frames, no damage found\n")
    assert "Checking clip.mp4" in err

    status, out, _ = run("check", garbled, clip)
    assert status == 1
    assert "60 frames, damaged\n  Damage in frames 24-35" in out

    status, out, _ = run("check", cut_short)
    assert status == 1
    assert "36 of 60 frames" in out

    status, out, err = run("check", text, garbled, clip)
    assert status == 2
    assert f"error: {text}" in err
    assert "damaged" in out
    assert "no damage found" in out


def test_check_as_json(run, clip, garbled, tmp_path):
    gappy = clips.write(tmp_path / "gappy.mp4", 30, pts=[*range(10), *range(13, 33)])
    status, out, _ = run("check", "--json", clip, "garbled.mp4", gappy, "absent.mp4")
    sound, damaged, dropped, absent = json.loads(out)
    assert status == 2
    empty = {name: [] for name in ("damaged", "missing", "gaps", "findings")}
    assert sound == {"source": str(clip), "status": "sound", "ok": True, "frames": 120, **empty}
    assert (damaged["source"], damaged["status"], damaged["ok"]) == ("garbled.mp4", "damaged", False)
    assert damaged["damaged"] == list(range(24, 36))
    assert 24 in damaged["missing"]
    assert (dropped["status"], dropped["gaps"]) == ("sound", [10])
    assert "about 3 dropped" in dropped["findings"][0]
    assert (absent["status"], absent["ok"]) == ("unreadable", False)
    assert "absent.mp4" in absent["error"]


@pytest.mark.parametrize("command", ["demo", "info", "check"])
@pytest.mark.parametrize("name", ["absent.mp4", "empty.mp4", "*.avi", "", "x" * 300], ids=lambda n: n[:10])
def test_an_unreadable_video_is_one_line_and_status_2(run, tmp_path, command, name):
    (tmp_path / "empty.mp4").touch()
    status, out, err = run(command, name)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert err.startswith("error: ")
    assert name in err


@pytest.mark.parametrize("arguments", [[], ["play"], ["info"], ["check"], ["info", "--yaml", "a.mp4"]])
def test_misuse_is_status_2(run, arguments):
    status, _, err = run(*arguments)
    assert status == 2
    assert err.startswith("usage: videoarray")


@pytest.mark.parametrize(("fault", "expected"), [(KeyError("x"), 2), (KeyboardInterrupt(), 130)])
def test_a_fault_or_ctrl_c_is_never_taken_for_damage(run, clip, monkeypatch, fault, expected):
    def fail(self):
        raise fault

    monkeypatch.setattr(va.VideoArray, "check", fail)
    assert run("check", clip)[0] == expected


def test_control_characters_in_tags_stay_text(run, tmp_path):
    tags = {"title": HOSTILE, "KEY\x1b[2J": "value"}
    path = clips.write(tmp_path / "tagged.mkv", 3, prepare=lambda stream: stream.metadata.update(tags))
    out = run("info", path)[1]
    assert f"title: {SPELLED_OUT}" in out
    assert not steers_a_terminal(out)
    out = run("info", "--json", path)[1]
    assert out.isascii()
    assert out.strip().isprintable()
    assert json.loads(out)["tags"]["title"] == HOSTILE


@pytest.mark.skipif(sys.platform == "win32", reason="no such file names there")
@pytest.mark.filterwarnings("default::videoarray.DecodeWarning")
@pytest.mark.parametrize("command", ["demo", "info", "check"])
def test_control_characters_in_names_stay_text(run, tmp_path, cut_short, command):
    (folder := tmp_path / HOSTILE).mkdir()
    path = cut_short.rename(folder / f"{HOSTILE}.mp4")
    clips.write(folder / "z.mp4", 3)
    (empty := tmp_path / f"{HOSTILE}.avi").touch()
    for arguments in ([path], [folder], [empty], [f"{HOSTILE}.absent"], [path, f"--{HOSTILE}"]):
        _, out, err = run(command, *arguments)
        assert SPELLED_OUT in out + err
        assert not steers_a_terminal(out + err)
    if command != "demo":
        out = run(command, "--json", path)[1]
        assert out.isascii()
        assert out.strip().isprintable()
        assert (json.loads(out)[0] if command == "check" else json.loads(out))["source"] == str(path)


def test_the_exit_status_reaches_a_shell_that_knows_only_ascii(garbled, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    path = garbled.rename(garbled.with_name("zèbre.mp4"))
    done = subprocess.run([sys.executable, "-m", "videoarray", "check", path], capture_output=True, text=True)
    assert done.returncode == 1
    assert r"z\xe8bre.mp4: 60 frames, damaged" in done.stdout
