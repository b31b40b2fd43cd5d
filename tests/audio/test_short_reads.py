"""A short read decodes little, and still gives the samples of a long one, and of playing the file."""

import numpy as np
import pytest
import sounds
import xarray
from numpy.testing import assert_array_equal

import videoarray as va

STEP_OF_16_BITS = 2**-15
VOICE = {"application": "voip", "b": "10000"}


def hum(rate, pitch=50):
    """A low sawtooth, which Opus predicts from far back."""
    times = np.arange(7 * rate) / rate
    return np.tile(0.7 * (2 * (pitch * times[:, None] % 1) - 1), 2).astype("f4")


def bursts(rate):
    """Sound that begins just before each even second, after a pause in which an encoder saves up its bits."""
    samples = hum(rate, 130) + 10 * sounds.signal(7, rate)
    samples[(np.arange(len(samples)) / rate + 0.1) % 2 > 0.5] = 0
    return samples / 2


@pytest.mark.parametrize(
    ("codec", "rate", "options", "signal", "tolerance"),
    [
        ("aac", 48_000, {"aac_pns": "0"}, bursts, 0),  # with none of the noise that a decoder makes up
        ("aac", 8000, {"aac_pns": "0"}, bursts, 0),
        ("libopus", 48_000, {"b": "64000"}, hum, STEP_OF_16_BITS),
        ("libopus", 48_000, {"frame_duration": "60"}, hum, STEP_OF_16_BITS),
        ("libopus", 48_000, VOICE, bursts, STEP_OF_16_BITS),
        ("libmp3lame", 48_000, {"b": "32000"}, bursts, 0),
        ("libmp3lame", 24_000, {"b": "8000"}, bursts, 0),
        ("libmp3lame", 22_050, {"b": "8000"}, bursts, 0),
        ("libmp3lame", 8000, {"b": "8000"}, bursts, 0),
    ],
)
def test_the_preroll_is_long_enough(tmp_path, codec, rate, options, signal, tolerance):
    path = sounds.write(tmp_path / "a.mkv", signal(rate), codec, rate, fps=1, options=options)
    played, video = sounds.played(path), va.VideoArray(path)
    for start in (1, 3, 5):
        ours = video.audio(start, start + 1.5).values
        assert np.abs(ours).max() > 0.1
        assert np.abs(ours - played[start * rate :][: len(ours)]).max() <= tolerance


@pytest.mark.parametrize(("codec", "kind"), [("aac", "mp4"), ("libopus", "webm"), ("ac3", "ts")])
@pytest.mark.parametrize("timing", [{"jitter": 0.0009}, {"jitter": 0.005}, {"gap": (3.5, 0.3)}])
def test_every_bit_is_that_of_a_long_read(tmp_path, codec, kind, timing):
    path = sounds.write(tmp_path / f"a.{kind}", sounds.signal(5), codec, fps=1, **timing)
    video = va.VideoArray(path)
    whole = video.audio(0, 6).values
    for start in (4.9, 2.001, 0, 3.99, 1.97, 3.4, 2.07, 0.8):
        for seconds in (0.001, 0.3):
            part = video.audio(start, start + seconds).values
            assert_array_equal(part, whole[round(start * 48_000) :][: len(part)])


@pytest.mark.parametrize(
    ("codec", "kind", "most_packets"), [("aac", "mp4", 29), ("aac", "mkv", 29), ("libopus", "webm", 58)]
)
def test_decoding_stops_where_the_read_does(tmp_path, monkeypatch, codec, kind, most_packets):
    video = va.VideoArray(sounds.write(tmp_path / f"a.{kind}", sounds.signal(5), codec, fps=1))
    packets = sounds.count_packets(monkeypatch)
    assert video.audio(2.2, 2.5).any()
    assert 0 < len(packets.decoded) <= most_packets


@pytest.mark.parametrize("muxer_options", [{}, {"live": "1"}])  # a live recording lists no keyframes
def test_matroska_is_demuxed_from_near_the_read(tmp_path, monkeypatch, counts, muxer_options):
    samples = sounds.signal(30, 16_000, 1, clicks=[18.5])
    path = sounds.write(
        tmp_path / "a.mkv",
        samples,
        "libopus",
        16_000,
        fps=2,
        options={"b": "256000"},
        muxer_options=muxer_options,
    )
    video = va.VideoArray(path)
    video.audio(25, 26)
    packets = sounds.count_packets(monkeypatch)
    counts.bytes.clear()
    assert sounds.click_near(video.audio(18.2, 19), 18.5) == pytest.approx(18.5, abs=1e-3)
    # From the keyframe to the end of the block, there are ten seconds of 50 packets each.
    assert 0 < len(packets.demuxed) < 200
    assert 0 < sum(counts.bytes) < 0.6 * path.stat().st_size


def test_the_array_is_what_xarray_would_build(tmp_path):
    path = sounds.write(tmp_path / "a.mp4", sounds.signal(1), fps=1)
    sound = va.VideoArray(path).audio(0.5, 0.75)
    times = "time", np.arange(24_000, 36_000) / 48_000, {"units": "s"}
    attributes = {"source": sound.attrs["source"], "rate": 48_000}
    expected = xarray.DataArray(sound.values, {"time": times}, ("time", "channel"), "audio", attributes)
    xarray.testing.assert_identical(sound, expected)
    xarray.testing.assert_identical(sound.sel(time=0.625), expected.isel(time=6000))
