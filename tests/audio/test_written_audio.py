"""Sound in what `imwrite` and ``videoarray clip`` write, and cuts without re-encoding."""

import contextlib
import os
from fractions import Fraction

import av
import clips
import hooks
import numpy as np
import pytest
import sounds
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

import videoarray as va

CLICKS = (1.6, 4.0, 7.0)


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    samples = sounds.signal(8, 44_100, clicks=CLICKS)
    return sounds.write(tmp_path_factory.mktemp("talk") / "talk.mp4", samples, rate=44_100)


@pytest.fixture
def clip_command(capsys):
    def run(*arguments):
        status = hooks.run_command(["clip", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def assert_clicks(path, start, clicks=CLICKS, within=1e-4):
    sound = va.VideoArray(path).audio()
    assert [sounds.click_near(sound, time - start) + start for time in clicks] == pytest.approx(
        clicks, abs=within
    )


@pytest.mark.parametrize("kind", ["mp4", "mov", "mkv", "webm", "avi"])
@pytest.mark.parametrize("lossless", [False, True])
def test_a_processed_stretch_keeps_its_sound(talk, tmp_path, kind, lossless):
    frames = va.apply(lambda batch: 255 - batch, talk)[33:181]
    va.imwrite(path := tmp_path / f"a.{kind}", frames, audio=True, lossless=lossless, progress=False)
    video = va.VideoArray(path)
    assert clips.numbers_of(255 - video[:]) == list(
        range(33, 181)
    ) and video.info.duration_seconds == pytest.approx(5.92)
    assert_clicks(path, 33 / 25)
    assert not video.audio(5.95, 7).any() and video.audio(5.8, 5.9).any()


@pytest.mark.parametrize("channels", [1, 3, 4, 5, 6, 7, 8, 16])
def test_channels_keep_their_order(tmp_path, clip_command, channels):
    samples = sounds.signal(2, channels=channels)
    source = sounds.write(tmp_path / "source.mov", samples, "pcm_s16le")
    for name, *more in (
        ["a.mp4"],
        ["a.mkv"],
        ["a.avi"],
        ["a.webm"],
        ["b.mov", "--copy"],
        ["b.mp4", "--copy"],
    ):
        status, said = clip_command(source, tmp_path / name, *more)
        if channels in {".webm": (5, 7, 16), ".mp4": (16,)}.get(name[1:], ()):
            assert status == 2 and "Write .mov" in said and "Writing" not in said
            continue
        likeness = va.VideoArray(tmp_path / name).audio().values.T @ samples
        assert likeness.argmax(axis=1).tolist() == list(range(channels)), name
        assert_allclose(likeness.diagonal(), (samples**2).sum(axis=0), rtol=0.1)


@pytest.mark.parametrize("kind", ["mp4", "mkv", "webm"])
@pytest.mark.parametrize("channels", [6, 8])
def test_no_microphone_is_taken_for_the_bass_channel(tmp_path, kind, channels):
    tone = 0.3 * np.sin(2 * np.pi * 2000 * np.arange(48_000) / 48_000)
    source = sounds.write(
        tmp_path / "microphones.mkv", np.tile(tone[:, None], channels).astype("f4"), "pcm_f32le"
    )
    for name in (f"a.{kind}", f"again.{kind}"):
        va.imwrite(tmp_path / name, source, audio=True, progress=False)
        assert_allclose(va.VideoArray(source := tmp_path / name).audio().std("time"), tone.std(), rtol=0.1)


def test_surround_sound_stays_as_players_expect_it(tmp_path):
    source = sounds.write(tmp_path / "film.mkv", sounds.signal(1, channels=6), "ac3")
    va.imwrite(tmp_path / "a.mp4", source, audio=True, progress=False)
    assert va.VideoArray(tmp_path / "a.mp4").info.audio == (48_000, 6, "aac")


@pytest.mark.parametrize("kind", ["mp4", "mov", "mkv", "avi"])
def test_ultrasound_and_loud_floats_are_kept(tmp_path, clip_command, kind):
    samples = np.round(sounds.signal(1, 250_000, 1) * 2**15) / 2**15
    source = sounds.write(tmp_path / "calls.avi", samples, "pcm_s16le", 250_000)
    assert clip_command(source, tmp_path / f"a.{kind}")[0] == 0
    assert_array_equal(va.VideoArray(tmp_path / f"a.{kind}").audio(), samples)
    source = sounds.write(tmp_path / "loud.mov", loud := sounds.signal(1) * 50, "pcm_f32le")
    assert clip_command(source, tmp_path / f"b.{kind}", "--lossless")[0] == 0
    assert_array_equal(va.VideoArray(tmp_path / f"b.{kind}").audio(), loud)


def test_regular_gaps_keep_their_times(tmp_path):
    times = np.array([number / 30 for number in range(130) if number % 3 != 2])
    for name in ("a.mp4", "a.mov", "a.avi"):
        va.imwrite(tmp_path / name, map(clips.draw, range(len(times))), times=times, progress=False)
        assert_allclose(va.VideoArray(tmp_path / name).times, times, atol=1e-9)


def test_sound_is_left_out_by_default_and_written_from_a_cluster(talk, tmp_path):
    va.imwrite(tmp_path / "quiet.mp4", talk, progress=False)
    assert va.VideoArray(tmp_path / "quiet.mp4").info.audio is None
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None):
        va.imwrite(
            tmp_path / "a.mp4", va.imread(talk, chunks=40)[10:] // 2, audio=True, fps=25, progress=False
        )
    assert_clicks(tmp_path / "a.mp4", 0.4)


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_sound_and_picture_agree_at_the_end_of_an_hour(tmp_path, kind):
    samples, fps = np.zeros((3600 * 8000, 1), "f4"), Fraction(1000, 1001)
    for time in (1.001, 3590 * 1.001):
        samples[round((time - 0.5) * 8000) :][:8000] = sounds.signal(1, 8000, 1, clicks=[0.5]) * 0.9
    source = sounds.write(tmp_path / "hour.mov", samples, "pcm_s16le", 8000, fps=fps)
    va.imwrite(path := tmp_path / f"a.{kind}", source, audio=True, progress=False)
    video = va.VideoArray(path)
    for time in video.times[[1, 3590]].tolist():
        near = video.audio(time - 0.3, time + 0.3)[:, 0]
        assert float(near.idxmax()) == pytest.approx(time, abs=2e-3) and near.max() > 0.3


@pytest.mark.parametrize(
    ("name", "frames", "options", "words"),
    [
        ("a.mp4", lambda x: x[::-1], {}, "go back"),
        ("a.mp4", lambda x: x[[5, 3, 4]], {"fps": 25}, "go back"),
        ("a.mp4", lambda x: x[np.r_[0:9, 20:29]], {}, "skip"),
        ("a.mp4", lambda x: x, {"fps": 30}, "other times"),
        ("a.mp4", lambda x: x.map_blocks(np.copy), {"fps": 25}, "don't know their video"),
        ("a.gif", lambda x: x, {}, "GIF has no sound"),
        ("a.mp4", None, {}, "has no sound"),
    ],
)
def test_frames_without_a_stretch_of_sound_are_refused_at_once(
    talk, clip, tmp_path, counts, name, frames, options, words
):
    given = frames(va.imread(talk)) if frames else va.imread(clip)
    with pytest.raises(ValueError, match=words):
        va.imwrite(tmp_path / name, given, audio=True, **options)
    assert not counts.packets and not os.listdir(tmp_path)


def test_clip_keeps_the_sound_where_it_can(talk, clip, tmp_path, clip_command):
    assert clip_command(talk, tmp_path / "a.mp4", "--seconds", "1:7.5")[0] == 0
    assert_clicks(tmp_path / "a.mp4", 1)
    for source, name, *more in ((talk, "b.mp4", "--no-audio"), (talk, "c.gif"), (clip, "d.mp4")):
        status, said = clip_command(source, tmp_path / name, "--frames", ":9", *more)
        assert status == 0 and "no sound" in said and va.VideoArray(tmp_path / name).info.audio is None


@pytest.mark.parametrize("fps", [10, 60])
def test_clip_at_another_rate_keeps_its_length_and_its_sound(talk, tmp_path, clip_command, fps):
    assert clip_command(talk, tmp_path / "a.mp4", "--frames", "25:", "--fps", fps)[0] == 0
    video = va.VideoArray(tmp_path / "a.mp4")
    assert clips.numbers_of(video[:]) == [25 + 25 * at // fps for at in range(7 * fps)] and video.fps == fps
    assert_clicks(tmp_path / "a.mp4", 1)


def test_the_advice_for_a_fast_gif_keeps_its_length(tmp_path, clip_command):
    source = clips.write(tmp_path / "fast.mp4", 120, rate=60)
    status, said = clip_command(source, tmp_path / "a.gif")
    assert status == 2 and said.endswith("pass --fps 30.\n")
    assert clip_command(source, tmp_path / "a.gif", "--fps", 30)[0] == 0
    with pytest.raises(ValueError, match=r"frames\[::2\]"):
        va.imwrite(tmp_path / "b.gif", source)
    va.imwrite(tmp_path / "b.gif", va.imread(source)[::2], progress=False)
    for name in ("a.gif", "b.gif"):
        assert va.VideoArray(tmp_path / name).info.duration_seconds == pytest.approx(2, abs=0.02)


def assert_exact_copy(path, source, start, stop):
    copy, original = va.VideoArray(path), va.VideoArray(source)
    assert_array_equal(clips.play(path), clips.play(source)[start:stop])
    assert_array_equal(copy[:], original[start:stop])
    assert_allclose(copy.times, original.times[start:stop] - original.times[start], atol=1e-5)
    assert copy.check(progress=False).ok


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"params": "open-gop=1"}),
        ("a.mp4", {"codec": "libx265", "params": "open-gop=1"}),
        ("a.mp4", {"codec": "libsvtav1", "size": (64, 64)}),
        ("a.mp4", {"pts": np.r_[0:20, 30:70].tolist()}),
        ("a.mkv", {}),
        ("a.mp4", {"pix_fmt": "yuv444p"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.ts", {}),
        ("a.avi", {}),
        ("a.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
    ],
)
def test_a_copy_is_exactly_the_frames_asked_for(tmp_path, clip_command, name, options):
    source = clips.write(tmp_path / name, 60, **options)
    for at, (start, stop) in enumerate(
        [(0, 60), (0, 1), (17, 42), (22, 23), (23, 38), (24, 36), (46, 47), (59, 60)]
    ):
        status, said = clip_command(
            source, path := tmp_path / f"{at}.mp4", "--frames", f"{start}:{stop}", "--copy"
        )
        assert status == 0, said
        assert_exact_copy(path, source, start, stop)
    for start, stop in ((0, 25), (1, 24)):  # of a copy, which has hidden frames of its own
        again = "--frames", f"{start}:{stop}", "--copy", "--overwrite"
        assert clip_command(tmp_path / "2.mp4", tmp_path / "again.mp4", *again)[0] == 0
        assert_exact_copy(tmp_path / "again.mp4", source, 17 + start, 17 + stop)


@pytest.mark.parametrize("out", ["mp4", "mov"])
@pytest.mark.parametrize(
    ("codec", "kind"),
    [("aac", "mp4"), ("aac", "ts"), ("aac", "mkv"), ("libopus", "mkv"), ("ac3", "mkv"), ("pcm_s16le", "mov")],
)
def test_a_copy_has_exactly_its_sound(tmp_path, clip_command, codec, kind, out):
    source = sounds.write(tmp_path / f"a.{kind}", sounds.signal(8, clicks=CLICKS), codec)
    status, said = clip_command(source, path := tmp_path / f"b.{out}", "--frames", "33:181", "--copy")
    assert status == 0, said
    assert_exact_copy(path, source, 33, 181)
    assert_clicks(path, 33 / 25, within=4e-5)
    copy, original = va.VideoArray(path), va.VideoArray(source).audio(33 / 25, 181 / 25)
    assert_allclose(copy.audio(), original, atol={"pcm_s16le": 0, "libopus": 1e-3}.get(codec, 0.08))
    assert not copy.audio(-1, 0).any() and not copy.audio(5.92, 7).any()
    with av.open(str(path)) as file:
        assert file.duration == pytest.approx(5.92e6, abs=100)


def remuxed(path, streams):
    """A file of these streams, each given by its file and its kind. Each has another language."""
    with contextlib.ExitStack() as stack:
        out, packets = stack.enter_context(av.open(str(path), "w")), []
        for (source, kind), language in zip(streams, ("und", "eng", "ger", "fra"), strict=False):
            file = stack.enter_context(av.open(str(source)))
            own = out.add_stream_from_template(template := getattr(file.streams, kind)[0], opaque=True)
            own.metadata["language"] = language
            packets += [(packet, own) for packet in file.demux(template) if packet.size]
        for packet, own in sorted(packets, key=lambda pair: (pair[0].dts or 0) * pair[0].time_base):
            packet.stream = own
            out.mux_one(packet)
    return path


def test_a_copy_keeps_every_track(talk, tmp_path, clip_command):
    tracks = [(talk, 44_100, 4.0)]
    for name, codec, click in (("b.mov", "aac", 3.0), ("c.mov", "pcm_s16le", 5.0)):
        samples = sounds.signal(8, channels=1, clicks=[click])
        tracks.append((sounds.write(tmp_path / name, samples, codec), 48_000, click))
    source = remuxed(tmp_path / "all.mov", [(talk, "video"), *((path, "audio") for path, _, _ in tracks)])
    assert clip_command(source, tmp_path / "part.mov", "--frames", "50:150", "--copy")[0] == 0
    assert va.VideoArray(tmp_path / "part.mov").info.audio == va.VideoArray(source).info.audio
    with av.open(str(tmp_path / "part.mov")) as file:
        numbers = {stream.language: stream.index for stream in file.streams.audio}
    assert len(numbers) == 3
    for language, (_, rate, click) in zip(("eng", "ger", "fra"), tracks, strict=True):
        with av.open(str(tmp_path / "part.mov")) as file:
            frames = list(file.decode(file.streams[numbers[language]]))
        samples = np.hstack([frame.to_ndarray()[0] for frame in frames])
        assert frames[0].time + samples.argmax() / rate == pytest.approx(click - 2, abs=1e-4)


@pytest.mark.parametrize("codec", ["aac", "ac3"])
def test_a_copy_of_sound_that_changes_its_rate(tmp_path, clip_command, codec):
    source = sounds.changing(tmp_path, codec, [(48_000, 2), (44_100, 1)])
    if codec == "ac3":  # each packet states its rate, so an MP4 can hide a change too
        source = remuxed(tmp_path / "broadcast.mp4", [(source, "video"), (source, "audio")])
    assert clip_command(source, tmp_path / "a.mov", "--frames", "100:200", "--copy")[0] == 0
    assert_allclose(va.VideoArray(tmp_path / "a.mov").audio(), va.VideoArray(source).audio(4, 8), atol=1e-6)


def test_a_copy_keeps_rotation_and_hdr_tags(tmp_path, clip_command, counts):
    def prepare(stream):
        stream.set_display_rotation(90)
        stream.codec_context.color_primaries, stream.codec_context.color_trc = 9, 16
        stream.codec_context.colorspace = 9

    source = clips.write(tmp_path / "a.mp4", 200, "libx265", pix_fmt="yuv420p10le", prepare=prepare)
    path = tmp_path / "b.mov"
    assert clip_command(source, path, "--frames", "5:190", "--copy")[0] == 0
    assert len(counts.packets) < 60
    assert_exact_copy(path, source, 5, 190)
    with av.open(str(path)) as file:
        context = file.streams.video[0].codec_context
        assert (context.color_primaries, context.color_trc, context.colorspace) == (9, 16, 9)
    assert va.VideoArray(path).info.rotation == 90


def test_what_cannot_be_copied_exactly_is_refused_and_leaves_nothing(clip, tmp_path, clip_command):
    (rig := tmp_path / "rig").mkdir()
    for number in range(2):
        clips.write(rig / f"{number}.mp4", 20)
    vp8 = clips.write(rig.with_suffix(".webm"), 20, "libvpx")
    start, stop = clips.packet_spans(clip)[30]
    (damaged := rig.with_suffix(".mp4")).write_bytes(clip.read_bytes())
    clips.overwrite(damaged, start, stop)
    (out := tmp_path / "out").mkdir()
    alpha = clips.write(tmp_path / "alpha.webm", 5, "libvpx-vp9", pix_fmt="yuva420p")
    assert "its alpha" in clip_command(alpha, out / "a.mp4", "--copy")[1]
    for source, name, frames in (
        (clip, "a.mkv", ":"),
        (rig, "a.mp4", "15:25"),
        (vp8, "a.mp4", ":"),
        (damaged, "a.mp4", "5:34"),
    ):
        status, said = clip_command(source, out / name, "--frames", frames, "--copy")
        assert status == 2 and "--lossless" in said
    assert "cannot go with --height" in clip_command(clip, out / "a.mp4", "--copy", "--height", 20)[1]
    assert not os.listdir(out)
    assert "would destroy" in clip_command(damaged, damaged, "--copy", "--overwrite")[1]
    assert clip_command(rig, out / "a.mp4", "--frames", "23:31", "--copy")[0] == 0
    assert_exact_copy(out / "a.mp4", rig / "1.mp4", 3, 11)
