"""Sound in files that the ffmpeg command wrote, and in ours as that command hears it."""

import json
import subprocess

import hooks
import numpy as np
import pytest
import sounds

import videoarray as va

RATE, CLICK_FRAME = 48_000, 130
EVERY_FRAME = "-an", "-vsync", "0", "-f", "rawvideo", "-pix_fmt", "gray", "-"
KINDS = {
    "mp4": ["aac", "libopus", "libmp3lame", "ac3"],
    "mov": ["aac", "libmp3lame", "ac3", "pcm_s16le", "pcm_s24be"],
    "mkv": ["aac", "libopus", "libmp3lame", "ac3", "pcm_s16le", "libvorbis"],
    "webm": ["libopus", "libvorbis"],
    "avi": ["aac", "libmp3lame", "ac3", "pcm_s16le", "pcm_u8"],
    "ts": ["aac", "libopus", "libmp3lame", "ac3"],
}


def ffmpeg(*arguments, input=None):
    command = ["ffmpeg", "-v", "error", *map(str, arguments)]
    return subprocess.run(command, input=input, capture_output=True, check=True).stdout


def made(path, codec):
    """A frame is white while a click is heard."""
    flash = f"color=black:64x48:25:8,drawbox=c=white:t=fill:enable='eq(n,{CLICK_FRAME})'"
    video = {".webm": "libvpx-vp9", ".avi": "mpeg4"}.get(path.suffix, "libx264")
    inputs = "-f", "lavfi", "-i", flash, "-f", "f32le", "-ar", RATE, "-ac", 2, "-i", "-"
    ffmpeg(
        *inputs,
        "-c:v",
        video,
        "-c:a",
        codec,
        path,
        input=sounds.signal(8, clicks=[CLICK_FRAME / 25]).tobytes(),
    )
    return path


def lag_by_ffmpeg(path):
    """From the white frame to the click, in seconds, on the file's own clock."""

    def times(stream):
        entries = (
            "-select_streams",
            stream,
            "-show_entries",
            "frame=best_effort_timestamp_time",
            "-of",
            "json",
        )
        found = json.loads(subprocess.check_output(["ffprobe", "-v", "error", *entries, path]))
        return [float(frame["best_effort_timestamp_time"]) for frame in found["frames"]]

    frames = np.frombuffer(ffmpeg("-i", path, *EVERY_FRAME), "u1").reshape(-1, 48 * 64)
    samples = np.frombuffer(ffmpeg("-i", path, "-vn", "-ac", 1, "-ar", RATE, "-f", "f32le", "-"), "f4")
    return times("a")[0] + samples.argmax() / RATE - times("v")[frames.mean(axis=1).argmax()]


def our_lag(path):
    video = va.VideoArray(path)
    time = video.times[video[:].mean(axis=(1, 2, 3)).argmax()]
    return sounds.click_near(video.audio(time - 0.2, time + 0.2), time) - time


@pytest.mark.parametrize(("kind", "codec"), [(kind, codec) for kind in KINDS for codec in KINDS[kind]])
def test_the_click_is_where_ffmpeg_hears_it(tmp_path, kind, codec):
    path = made(tmp_path / f"a.{kind}", codec)
    rounding = 1e-3 if kind in ("mkv", "webm") else 0  # ffprobe's times are those of the container's clock
    assert our_lag(path) == pytest.approx(lag_by_ffmpeg(path), abs=rounding + 1.5 / RATE)


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.webm", "a.avi", "copy.mp4", "copy.mov"])
def test_ffmpeg_hears_our_clips_in_step(tmp_path, name):
    source, path = made(tmp_path / "source.mp4", "aac"), tmp_path / name
    assert (
        hooks.run_command(
            ["clip", str(source), str(path), "--frames", "33:181", *["--copy"] * ("copy" in name)]
        )
        == 0
    )
    assert abs(lag_by_ffmpeg(path)) < 2e-3
    assert len(ffmpeg("-i", path, *EVERY_FRAME)) == 148 * 64 * 48


@pytest.mark.parametrize("kind", ["mp4", "ts", "mkv"])
def test_ffmpegs_segments_have_no_hole_in_their_sound(tmp_path, kind):
    source = made(tmp_path / "source.mov", "aac")
    keys = "-force_key_frames", "expr:gte(t,n_forced*2)"
    (tmp_path / "rig").mkdir()
    ffmpeg(
        "-i",
        source,
        *keys,
        "-c:a",
        "copy",
        "-f",
        "segment",
        "-segment_time",
        2,
        tmp_path / "rig" / f"%d.{kind}",
    )
    video = va.VideoArray(tmp_path / "rig")
    assert len(video.segments) == 4 and (video.audio(0.1, 7.9)[:, 0] == 0).sum() < 3 * RATE / 1000


def test_the_main_profile_of_aac_gives_the_sound_of_a_plain_decoding(tmp_path):
    tones = "aevalsrc=0.3*sin(2*PI*440*t)+0.2*sin(2*PI*1234*t):s=48000:d=12"
    inputs = "-f", "lavfi", "-i", "color=black:64x48:1:12", "-f", "lavfi", "-i", tones
    ffmpeg(*inputs, "-c:a", "aac", "-profile:a", "aac_main", "-aac_pns", 0, tmp_path / "main.mp4")
    played = sounds.played(tmp_path / "main.mp4")
    sound = va.VideoArray(tmp_path / "main.mp4").audio(7, 11).values
    assert np.abs(sound).max() > 0.1
    assert np.abs(sound - played[7 * RATE : 11 * RATE]).max() <= 2**-15
