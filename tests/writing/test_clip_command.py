"""``videoarray clip``."""

import av
import clips
import hooks
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import videoarray as va


def run(*arguments):
    """The command's exit status."""
    return hooks.run_command(["clip", *map(str, arguments)])


def lossless(path, frames):
    va.imwrite(path, frames, fps=10, lossless=True, progress=False)
    return path


@pytest.mark.parametrize(
    ("flags", "frames"),
    [
        (["--frames", "17:32"], range(17, 32)),
        (["--frames=-3:"], range(117, 120)),
        (["--seconds", "0.1:0.6"], range(3, 18)),
        (["--seconds=-0.5:"], range(105, 120)),
        (["--seconds", "3:-0.7"], range(90, 99)),
        (["--seconds=-9:-3.9"], range(3)),
        ([], range(120)),
    ],
)
@pytest.mark.parametrize("name", ["in.mp4", "in.mkv"])
def test_it_gives_exactly_the_frames(clip, tmp_path, capsys, name, flags, frames):
    assert run(clips.remux(clip, tmp_path / name), path := tmp_path / "a.mp4", *flags, "--width", 128) == 0
    assert clips.numbers_of(clips.play(path)) == list(frames) and va.VideoArray(path).shape[1:3] == (96, 128)
    shown = capsys.readouterr()
    assert "It has no sound" in shown.out and f"{len(frames)}/{len(frames)}" in shown.err


def test_other_flags_and_refusals(clip, truth, tmp_path, capsys):
    paths = clip, tmp_path / "a.mkv"
    assert [run(*paths, *flags) for flags in ([], [], ["--overwrite", "--lossless", "--frames", "5:9"])] == [
        0,
        2,
        0,
    ]
    assert_array_equal(va.VideoArray(tmp_path / "a.mkv")[:], truth[5:9])
    assert "--overwrite" in capsys.readouterr().err
    for flag in ("--frames=5", "--frames=9:5", "--frames=0:121", "--frames=a:b", "--seconds=:nan"):
        assert run(*paths, "--overwrite", flag) == 2


@pytest.mark.parametrize("name", ["a.mkv", "a.mov"])
@pytest.mark.parametrize(
    ("dtype", "channels", "format"),
    [("u2", (), "gray16le"), ("u2", (3,), "rgb48le"), ("u1", (4,), "rgba"), ("u2", (4,), "rgba64le")],
)
def test_lossless_keeps_depth_and_alpha(tmp_path, name, dtype, channels, format):
    frames = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(3, 16, 24, *channels), dtype=dtype)
    assert run(lossless(tmp_path / "in.mov", frames), tmp_path / name, "--lossless") == 0
    with av.open(str(tmp_path / name)) as file:
        found = [picture.to_ndarray(format=format) for picture in file.decode()]
    assert_array_equal(found, frames)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "format"),
    [("in.mp4", "libx264", "yuv420p10le", "rgb48"), ("in.webm", "libvpx-vp9", "yuva420p", "rgba")],
)
@pytest.mark.parametrize("flags", [[], ["--width", "32"]])
def test_lossless_keeps_the_depth_and_alpha_of_ycbcr(tmp_path, name, codec, pix_fmt, format, flags):
    path = clips.write(tmp_path / name, 3, codec, pix_fmt=pix_fmt)
    assert run(path, tmp_path / "a.mkv", "--lossless", *flags) == 0
    found = va.VideoArray(tmp_path / "a.mkv", format=format)
    assert_array_equal(found, va.VideoArray(path, format=format, width=32 if flags else None))
    assert format != "rgba" or found.info.pixel_format == "bgra"


@pytest.mark.parametrize("channels", [(), (3,)])
def test_dim_deep_footage_is_scaled_by_its_levels(tmp_path, capsys, channels):
    frames = np.empty((3, 64, 64, *channels), "u2")
    frames[:, :16], frames[:, 16:48], frames[:, 48:], frames[:, 0, 0] = (
        100,
        200,
        300,
        65535,
    )  # with a hot pixel
    assert run(lossless(tmp_path / "in.mkv", frames), tmp_path / "a.mp4") == 0
    assert "Levels 100 to 300 are scaled" in capsys.readouterr().out
    assert_allclose(va.VideoArray(tmp_path / "a.mp4")[1, 8::24, 40, 1], [0, 128, 255], atol=3)
    assert run(lossless(tmp_path / "bright.mkv", frames * 128), tmp_path / "b.mp4") == 0
    assert "Levels" not in capsys.readouterr().out
    assert_allclose(va.VideoArray(tmp_path / "b.mp4")[1, 8::24, 40, 1], [50, 100, 150], atol=3)
