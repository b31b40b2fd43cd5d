"""Clips with sound, in which a click is heard at the very start of known frames."""

from fractions import Fraction
from types import SimpleNamespace

import av
import clips
import numpy as np

from videoarray._audio import blocks
from videoarray._audio.track import AudioTrack

FPS = 25
VIDEO_CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4"}


def signal(seconds, rate=48_000, channels=2, clicks=()):
    """Quiet noise and a tone, which differ between the channels, and a click at each of these times."""
    times = np.arange(round(seconds * rate)) / rate
    random = np.random.default_rng(0)
    tones = 0.05 * np.sin(2 * np.pi * times[:, None] * (300 + 70 * np.arange(channels)))
    samples = tones + random.normal(0, 0.01, tones.shape)
    for time in clicks:
        samples[round(time * rate) + np.arange(-8, 9)] += 0.8 * np.hanning(17)[:, None]
    return samples.astype("f4")


def click_near(sound, time):
    """The time of the loudest sample within a tenth of a second."""
    near = sound.sel(time=slice(time - 0.1, time + 0.1)).isel(channel=0)
    assert near.max() > 0.4
    return float(near.idxmax())


def write(
    path,
    samples,
    codec="aac",
    rate=48_000,
    *,
    frames=None,
    fps=FPS,
    delay=0,
    gap=None,
    first=0,
    offset=0,
    size=(48, 64),
    options=None,
    muxer_options=None,
    jitter=0,
):
    """The sound begins `delay` s after the picture. Its packets after ``gap[0]`` s are ``gap[1]`` late.

    The file's clock begins at `offset`. The `options` are the audio encoder's. Each packet's time is off by
    up to `jitter` s.
    """
    frames = frames or round(len(samples) / rate * fps)
    layout, tick, lead = f"{samples.shape[1]}c", Fraction(1, rate), max(0, -delay) + offset
    with av.open(str(path), "w", options=muxer_options) as out:
        video = out.add_stream(name := VIDEO_CODECS.get(path.suffix, "libx264"), fps)
        context = video.codec_context
        (context.height, context.width), context.gop_size = size, 20
        context.options = {"libx264": {"preset": "veryfast"}, "libvpx-vp9": {"cpu-used": "8"}}.get(name, {})
        audio = out.add_stream(codec, rate, options, layout=layout)
        audio.codec_context.time_base, packets = tick, []
        random = np.random.default_rng(0)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(clips.draw(first + number, *size))
            frame.pts, frame.time_base = number + round(lead * fps), 1 / Fraction(fps)
            packets += video.encode(frame)
        packets += video.encode()
        for start in [*range(0, len(samples), 1000), None]:
            if (frame := start) is not None:
                frame = av.AudioFrame.from_ndarray(
                    samples[start : start + 1000].reshape(1, -1), "flt", layout
                )
                frame.sample_rate, frame.pts, frame.time_base = (
                    rate,
                    start + round((delay + lead) * rate),
                    tick,
                )
            for packet in audio.encode(frame):
                if gap and packet.pts * packet.time_base >= gap[0]:
                    packet.pts = packet.dts = packet.pts + round(gap[1] / packet.time_base)
                if jitter:
                    packet.pts = packet.dts = packet.pts + round(random.uniform(0, jitter) / packet.time_base)
                packets.append(packet)
        for packet in sorted(packets, key=lambda packet: packet.dts * packet.time_base):
            out.mux_one(packet)
    return path


def played(path):
    """The samples that one decoder gives from the start of a file to its end, by time and channel."""
    with av.open(str(path)) as file:
        resampler = av.AudioResampler("fltp")
        parts = [part for frame in file.decode(audio=0) for part in resampler.resample(frame)]
    return np.hstack([part.to_ndarray() for part in parts]).T


def count_packets(monkeypatch):
    """Lists that grow by an item for each packet of sound that a read has `demuxed` and `decoded`."""
    seen = SimpleNamespace(demuxed=[], decoded=[])
    timed_packets, decode_packet = AudioTrack._timed_packets, blocks._decode_packet

    def demux(track):
        for timed_packet in timed_packets(track):
            seen.demuxed.append(None)
            yield timed_packet

    def decode(decoder, packet):
        seen.decoded.append(None)
        return decode_packet(decoder, packet)

    monkeypatch.setattr(AudioTrack, "_timed_packets", demux)
    monkeypatch.setattr(blocks, "_decode_packet", decode)
    return seen


def changing(folder, codec, settings, seconds=6):
    """A broadcast with a tone of 1 kHz, whose rate and number of channels change every so many seconds."""
    parts = []
    for at, (rate, channels) in enumerate(settings):
        tone = 0.3 * np.sin(2 * np.pi * 1000 * np.arange(seconds * rate) / rate)
        samples = np.tile(tone[:, None], channels).astype("f4")
        parts.append(write(folder / f"{at}.ts", samples, codec, rate, offset=1 + at * seconds).read_bytes())
    (folder / "broadcast.ts").write_bytes(b"".join(parts))
    return folder / "broadcast.ts"
