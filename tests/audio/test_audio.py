"""Sound is sample-exact on the clock of the frames, whatever was read before."""

import datetime
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import av
import clips
import dask
import hooks
import mp4_boxes
import numpy as np
import pytest
import servers
import sounds
from numpy.testing import assert_allclose, assert_array_equal

import videoarray as va

CLICKS = (0.2, 3.0, 6.0, 8.88)
KINDS = [
    *(("aac", kind, rate) for kind in ("mp4", "mov", "mkv", "ts") for rate in (44_100, 48_000)),
    *(("libopus", kind, 48_000) for kind in ("mp4", "mkv", "webm", "ts")),
    *((codec, kind, 44_100) for codec in ("libmp3lame", "ac3") for kind in ("mp4", "mkv", "ts")),
    *(("pcm_s16le", kind, 44_100) for kind in ("mov", "mkv", "avi")),
    ("flac", "mkv", 44_100),
]


@pytest.fixture(scope="module")
def pcm(tmp_path_factory):
    samples = np.round(sounds.signal(9, clicks=CLICKS) * 2**15) / 2**15
    return sounds.write(tmp_path_factory.mktemp("pcm") / "a.mov", samples, "pcm_s16le"), samples


def assert_stretches_are_of_the_whole(path, seconds=9, **options):
    whole = va.VideoArray(path).audio(-1, seconds + 1, **options)
    for start in np.random.default_rng(0).uniform(-0.5, seconds, 12).tolist():
        part = va.VideoArray(path).audio(start, start + 0.37, **options)
        assert_allclose(part, whole.sel(time=part["time"]), rtol=0, atol=1e-6)
    return whole


@pytest.mark.parametrize(("codec", "kind", "rate"), KINDS)
def test_a_click_is_heard_at_its_frame(tmp_path, codec, kind, rate):
    path = sounds.write(tmp_path / f"a.{kind}", sounds.signal(9, rate, clicks=CLICKS), codec, rate)
    video, whole = va.VideoArray(path), assert_stretches_are_of_the_whole(path)
    assert video.info.audio[:2] == (rate, 2) and video.audio().shape == (9 * rate, 2)
    assert whole.dims == ("time", "channel") and whole.dtype == np.float32
    errors = [sounds.click_near(whole, time) - video.times[round(time * 25)] for time in CLICKS]
    assert np.abs(errors).max() * rate < 1.5
    assert not whole.sel(time=slice(-1, -0.05)).any() and not whole.sel(time=slice(9.05, 10)).any()


@pytest.mark.parametrize(("codec", "kind", "rate"), KINDS)
def test_no_sample_is_lost_or_doubled_between_blocks(tmp_path, codec, kind, rate):
    path = sounds.write(tmp_path / f"a.{kind}", sounds.signal(9, rate, clicks=CLICKS), codec, rate)
    played = sounds.played(path)[:, 0]
    ours = va.VideoArray(path).audio(0.1, 8.9).values[:, 0]
    played = played[played[: rate // 2].argmax() - ours[: rate // 4].argmax() :][: len(ours)]
    # The noise that AAC and AC-3 make up depends on where their decoder began.
    assert np.abs(ours - played).max() < (0.08 if codec in ("aac", "ac3") else 1e-3)
    assert abs(ours[-rate:].argmax() - played[-rate:].argmax()) <= (codec in ("aac", "ac3"))


def test_plain_samples_are_the_very_same(pcm):
    path, samples = pcm
    sound = (video := va.VideoArray(path)).audio()
    assert_array_equal(sound, samples)
    assert_array_equal(sound["time"], np.arange(len(samples)) / 48_000)
    assert_array_equal(video.audio(video.times[7], video.times[9]), samples[7 * 1920 : 9 * 1920])
    assert_array_equal(video.audio(datetime.timedelta(seconds=8)), samples[8 * 48_000 :])
    assert video.audio(2, 2).shape == (0, 2)
    with ThreadPoolExecutor(4) as threads:
        parts = threads.map(lambda start: pickle.loads(pickle.dumps(video)).audio(start, start + 1), range(9))
        assert_array_equal(np.vstack(list(parts)), samples)


@pytest.mark.parametrize("kind", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("delay", [-1, 2.5])
def test_sound_that_starts_before_or_after_the_picture(tmp_path, kind, delay):
    path = sounds.write(tmp_path / f"a.{kind}", sounds.signal(5, clicks=[0.5, 4]), delay=delay, frames=225)
    whole = assert_stretches_are_of_the_whole(path)
    for time in (0.5 + delay, 4 + delay):
        assert sounds.click_near(whole, time) == pytest.approx(time, abs=1e-3)
    assert (
        not whole.sel(time=slice(-2, delay - 0.05)).any()
        and not whole.sel(time=slice(5.05 + delay, 10)).any()
    )


@pytest.mark.parametrize(
    ("codec", "kind"), [("aac", "mp4"), ("aac", "ts"), ("aac", "mkv"), ("libopus", "webm")]
)
@pytest.mark.parametrize("gap", [0.0107, 4.5])
def test_a_gap_is_silent_and_shifts_nothing(tmp_path, codec, kind, gap):
    samples = sounds.signal(7, clicks=[1, 3, 6.5])
    path = sounds.write(tmp_path / f"a.{kind}", samples, codec, gap=(2.5, gap), frames=300)
    whole = assert_stretches_are_of_the_whole(path, 12)
    errors = [sounds.click_near(whole, time) - time for time in (1, 3 + gap, 6.5 + gap)]
    assert np.abs(errors).max() < (1e-3 if kind in ("mkv", "webm") else 4e-5)
    assert (whole.sel(time=slice(2.4, 2.6 + gap))[:, 0] == 0).sum() == pytest.approx(gap * 48_000, abs=48)


def test_an_edit_list_that_plays_stretches_in_another_order(pcm, tmp_path):
    path, samples = pcm
    edited = mp4_boxes.with_edit_lists(path, tmp_path / "a.mov", [(2, 6), (1, None), (3, 0.8)])
    expected = np.vstack([samples[6 * 48_000 : 8 * 48_000], np.zeros((48_000, 2)), samples[38_400:182_400]])
    assert_array_equal(va.VideoArray(edited).audio(), expected)


def test_segments_with_other_rates_or_no_sound(tmp_path):
    paths = [
        clips.write(tmp_path / "0.mp4", 25, rate=25),
        sounds.write(tmp_path / "1.mp4", sounds.signal(3, clicks=[1, 2.5]), frames=50),  # its sound is longer
        sounds.write(tmp_path / "2.mkv", sounds.signal(2, 32_000, 1, clicks=[1]), "flac", 32_000),
    ]
    video, whole = va.VideoArray(paths), assert_stretches_are_of_the_whole(paths, 5)
    assert video.info.audio == (48_000, 2, "aac") and not video.audio(0, 1).any()
    assert [sounds.click_near(whole, time) for time in (2, 4)] == pytest.approx([2, 4], abs=4e-5)
    assert whole.sel(time=slice(3.4, 3.6)).max() < 0.2


@pytest.mark.parametrize("lag", [-0.064, 0.064])
def test_sound_that_was_not_cut_where_the_frames_were(tmp_path, lag):
    samples, cut = np.round(sounds.signal(4) * 2**15) / 2**15, round((2 + lag) * 48_000)
    paths = [
        sounds.write(tmp_path / "0.nut", samples[:cut], "pcm_s16le", frames=50),
        sounds.write(
            tmp_path / "1.nut",
            np.vstack([np.zeros((3840 + round(lag * 48_000), 2), "f4"), samples[cut:]]),
            "pcm_s16le",
            frames=50,
            delay=-0.08,
        ),
    ]
    assert_array_equal(assert_stretches_are_of_the_whole(paths, 4).sel(time=slice(0, 3.99999)), samples)


@pytest.mark.parametrize("rate", [16_000, 44_100, 22_051, 96_000])
def test_another_rate(pcm, rate):
    whole = assert_stretches_are_of_the_whole(pcm[0], rate=rate)
    assert len(whole) == 11 * rate and whole.attrs["rate"] == rate
    assert [sounds.click_near(whole, time) for time in CLICKS] == pytest.approx(CLICKS, abs=1.01 / rate)


def test_the_sound_follows_timestamps_that_only_shift(pcm):
    path, samples = pcm
    shifted = va.VideoArray(
        [path, path], timestamps=np.r_[100 + np.arange(225) / 25, 200 + np.arange(225) / 25]
    )
    assert_array_equal(shifted.audio(201, 202), samples[48_000:96_000])
    assert_array_equal(shifted.audio(stop=101), samples[:48_000])
    dates = np.datetime64("2024-05-01T10:00") + np.arange(225) * np.timedelta64(40, "ms")
    assert_array_equal(
        va.VideoArray(path, timestamps=dates).audio(dates[25], dates[50]), samples[48_000:96_000]
    )
    with pytest.raises(ValueError, match=r"timestamps= move its frames by up to 0\.373 s"):
        va.VideoArray(path, timestamps=np.arange(225) / 24).audio()


def test_joined_transport_streams_are_refused(tmp_path):
    path = sounds.write(tmp_path / "a.ts", sounds.signal(3))
    with pytest.raises(ValueError, match="clock restarts"):
        va.VideoArray(path.read_bytes() * 2).audio()


@pytest.mark.parametrize("rate", [None, 11_025])
def test_a_long_stretch_is_read_in_pieces_that_meet(tmp_path, rate):
    path = sounds.write(tmp_path / "a.mkv", sounds.signal(130, 8000, 1), "aac", 8000, fps=1)
    whole, seam = va.VideoArray(path).audio(rate=rate), va.VideoArray(path).audio(59, 121, rate=rate)
    assert_allclose(seam, whole.sel(time=seam["time"]), rtol=0, atol=1e-6)
    assert whole["time"].attrs == {"units": "s"}


def test_bad_calls(pcm, clip):
    assert va.VideoArray(clip).info.audio is None
    with pytest.raises(ValueError, match="has no sound"):
        va.VideoArray(clip).audio()
    video = va.VideoArray(pcm[0])
    for bad in (
        {"start": 3, "stop": 2},
        {"start": np.nan},
        {"stop": np.inf},
        {"stop": 1e308},
        {"rate": 0},
        {"rate": 1.5},
    ):
        with pytest.raises(ValueError, match="must be"):
            video.audio(**bad)
    with pytest.raises(MemoryError, match="shorter stretch"):
        video.audio(0, 1e9)
    with dask.config.set({"videoarray.max-read": "1MB"}), pytest.raises(MemoryError):
        video.audio()


def test_damage_is_silent_and_follows_errors(tmp_path):
    path = sounds.write(tmp_path / "a.mp4", sounds.signal(6, clicks=[5]))
    with av.open(str(path)) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux(audio=0)][150]
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xbf" * size)
    with pytest.warns(va.DecodeWarning, match="damage in the sound at 3"):
        whole = va.VideoArray(path).audio()
    assert (
        sounds.click_near(whole, 5) == pytest.approx(5, abs=4e-5) and not whole[149 * 1024 : 150 * 1024].any()
    )
    assert va.VideoArray(path, errors="raise").audio(0, 3).any()
    with pytest.raises(va.DecodeError, match="damage in the sound"):
        va.VideoArray(path, errors="raise").audio(3, 4)


@pytest.mark.parametrize("kind", ["mp4", "mkv", "ts", "avi"])
def test_a_short_stretch_of_a_long_remote_file_reads_only_near_it(tmp_path, as_large, kind):
    codec = "pcm_s16le" if kind == "avi" else "ac3"
    path = sounds.write(
        tmp_path / f"a.{kind}", sounds.signal(400, 32_000, clicks=[300]), codec, 32_000, fps=5
    )
    with servers.serve(tmp_path) as server:
        video = va.VideoArray(server.url(path.name))
        video.audio(0, 1)
        hooks.forget_bytes()
        server.reset()
        assert sounds.click_near(video.audio(299.5, 300.5), 300) == pytest.approx(300, abs=1e-4)
        assert server.bytes < path.stat().st_size / 20


def test_the_card_and_the_command_tell_of_the_sound(pcm, clip, capsys):
    assert "pcm_s16le, 48000 Hz, 2 channel" in va.VideoArray(pcm[0])._repr_html_()
    for path, words in ((pcm[0], "48000 Hz, 2 channel"), (clip, "sound      none")):
        hooks.run_command(["info", str(path)])
        assert words in capsys.readouterr().out
    hooks.run_command(["info", str(pcm[0]), "--json"])
    assert json.loads(capsys.readouterr().out)["audio"] == {
        "rate": 48_000,
        "channels": 2,
        "codec": "pcm_s16le",
    }


def test_an_index_of_an_earlier_release_is_kept_and_the_file_is_asked(pcm, tmp_path, monkeypatch, counts):
    with monkeypatch.context() as as_released:
        hooks.index_no_sound(as_released)
        va.VideoArray(pcm[0], index=tmp_path / "index.zarr")
    assert va.VideoArray(pcm[0], index=tmp_path / "index.zarr").info.audio.rate == 48_000
    assert len(counts.scans) == 1


@pytest.mark.parametrize("codec", ["aac", "mp2", "ac3"])
@pytest.mark.parametrize(
    "settings",
    [[(48_000, 2), (44_100, 2)], [(32_000, 1), (48_000, 2), (32_000, 1)], [(48_000, 2), (48_000, 1)]],
)
@pytest.mark.parametrize("rate", [None, 16_000])
def test_a_change_of_rate_or_channels_makes_no_click(tmp_path, codec, settings, rate):
    path = sounds.changing(tmp_path, codec, settings)
    whole = assert_stretches_are_of_the_whole(path, 6 * len(settings), rate=rate)
    for start in range(0, 6 * len(settings), 6):
        tone = whole.sel(time=slice(start + 0.3, start + 5.7)).isel(channel=0)
        angles = 2 * np.pi * 1000 * tone["time"].values
        waves = np.c_[np.sin(angles), np.cos(angles)]
        weights = np.linalg.lstsq(waves, tone.values)[0]
        assert np.hypot(*weights) > 0.2 and np.abs(tone.values - waves @ weights).max() < 0.02


def test_the_limit_counts_the_times_too(pcm):
    video = va.VideoArray(pcm[0])
    sound = video.audio(0, 1)
    size = sound.nbytes + sound["time"].nbytes
    with dask.config.set({"videoarray.max-read": size}):
        assert video.audio(0, 1).equals(sound)
        with pytest.raises(MemoryError):
            video.audio(0, 1.01)
    for rate in (10**7 + 1, 10**10, 10**400):
        with pytest.raises(ValueError, match="rate must be at most"):
            video.audio(0, 1e-6, rate=rate)
    assert len(video.audio(1, 1 + 1e-5, rate=10**7 - 1)) == 100
