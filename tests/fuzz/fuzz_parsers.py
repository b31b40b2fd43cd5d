"""Fuzz the project's own parsers. None may raise, hang or allocate without bound.

    pip install atheris
    python tests/fuzz/fuzz_parsers.py -max_total_time=60 -timeout=5 -rss_limit_mb=1024

The first byte of an input picks the parser. Seeds are made from the tests' own clips.
"""

import sys
import tempfile
from pathlib import Path

import atheris
import av
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))
import clips

with atheris.instrument_imports(include=["videoarray._bitstream"]):
    from videoarray._bitstream import framing, mp4
    from videoarray._bitstream.codecs import syntax_for

SEPARATOR = b"\xde\xad\xbe"
ENCODERS = {
    "h264": "libx264",
    "hevc": "libx265",
    "mpeg2video": "mpeg2video",
    "mpeg4": "mpeg4",
    "vp8": "libvpx",
    "vp9": "libvpx-vp9",
}
CONTAINERS = {"mp4": "mp4", "matroska,webm": "mkv", "avi": "avi", "flv": "flv", "mpegts": "ts"}
TARGETS = [*ENCODERS, *CONTAINERS]


def fuzz_codec(codec, data):
    extradata, *packets = data.split(SEPARATOR)
    syntax = syntax_for(codec, extradata)
    for packet in packets:
        syntax.note_headers(packet)
        syntax.note_picture(packet, bool(syntax.starts_cleanly(packet)))
        syntax.is_disposable(packet), syntax.is_malformed(packet), syntax.has_hole(packet), syntax.preamble()
        syntax.colour_headers(packet)
        if codec == "h264":
            assert len(syntax.without_slice_data(packet)) == len(packet)
    if ordering := syntax.ordering():
        assert len(set(ordering.packets)) == len(ordering.packets)
        assert {*ordering.packets, *ordering.jumps} <= set(range(len(packets)))


def fuzz_container(container, data):
    def read(start, stop):
        assert start >= 0
        return data[start:stop]

    if container == "mp4":
        mp4.fragment_holes(read, len(data))
        moov = mp4.read_moov(read, len(data))
        if moov:
            mp4.first_h264_sample(moov)
            track = mp4.Track(read, len(data), 1)
            track.composition_offsets(np.array([48]), 100_000_000), track.edits(), track.crop(48, 64)
        return
    framing.is_cut_short(container, read, len(data))
    framing.break_after(container, read, len(data) // 2, len(data))
    if container == "mpegts":
        framing.transport_is_intact(data), framing.transport_loses_data(data)
    else:
        framing.first_break(container, data, len(data))


def fuzz(data):
    target = TARGETS[sum(data[:1]) % len(TARGETS)]
    (fuzz_codec if target in ENCODERS else fuzz_container)(target, data[1:])


def seeds(folder):
    for codec, encoder in ENCODERS.items():
        for suffix in ("mkv", "nut", "ts")[: 3 if codec in ("h264", "hevc") else 1]:
            path = clips.write(folder / f"clip.{suffix}", 10, encoder, gop=5)
            with av.open(str(path)) as container:
                extradata = container.streams.video[0].codec_context.extradata or b""
                yield (
                    codec,
                    SEPARATOR.join([extradata, *(bytes(p)[:120] for p in container.demux() if p.size)]),
                )
    for container, suffix in CONTAINERS.items():
        yield container, clips.write(folder / f"clip.{suffix}", 6).read_bytes()
    fragments = {"movflags": "frag_keyframe+empty_moov"}
    yield "mp4", clips.write(folder / "clip.mp4", 6, gop=2, container_options=fragments).read_bytes()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        corpus.mkdir()
        for number, (target, seed) in enumerate(seeds(Path(scratch))):
            (corpus / str(number)).write_bytes(bytes([TARGETS.index(target)]) + seed)
        atheris.Setup([*sys.argv, str(corpus)], fuzz)
        atheris.Fuzz()
