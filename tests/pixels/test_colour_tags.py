"""Streams whose headers change the colour tags: see Note [Changing colour tags]."""

import itertools
import pickle
from fractions import Fraction
from functools import partial

import av
import clips
import crafted
import dask
import numpy as np
import pytest
from store_files import edit_metadata, saved_index_of

import videoarray as va

FRAMES = 20  # of each part, in two GOPs
TAGS = {
    "none": {},
    "full": {"color_range": 2},
    "709": {"color_range": 1, "colorspace": 1},
    "709 full": {"color_range": 2, "colorspace": 1},
    "601": {"color_range": 1, "colorspace": 6},
}
CODECS = {"h264": "libx264", "hevc": "libx265", "m2v": "mpeg2video", "m4v": "mpeg4"}


def set_tags(name, stream):
    for key, value in TAGS[name].items():
        setattr(stream.codec_context, key, value)


def tag_mpeg4(data, tags):
    """FFmpeg's encoder writes no tags, so they are added to its visual object header."""
    fields = "11101" + str(tags["color_range"] - 1)
    fields += f"1{1:08b}{1:08b}{tags['colorspace']:08b}" if "colorspace" in tags else "0"
    bits = "10101001000" + fields + "0"
    bits += "1" * (-len(bits) % 8)
    start = b"\0\0\1\xb5"
    assert start + b"\xa9\x13" in data
    return data.replace(start + b"\xa9\x13", start + int(bits, 2).to_bytes(len(bits) // 8))


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tags")

    def part(suffix, name):
        def prepare(stream):
            stream.codec_context.max_b_frames = 2
            set_tags(name, stream)

        path = folder / f"{name}.{suffix}"
        if not path.exists():
            container = "m4v" if suffix == "m4v" else None
            clips.write(path, FRAMES, CODECS[suffix], gop=10, prepare=prepare, container=container)
        data = path.read_bytes()
        return tag_mpeg4(data, TAGS[name]) if suffix == "m4v" and TAGS[name] else data

    def join(suffix, *names):
        path = folder / f"{'+'.join(names)}-joined.{suffix}"
        path.write_bytes(b"".join(part(suffix, name) for name in names))
        return path

    return join


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("first", ["none", "709 full"])
def test_every_read_gives_the_colours_that_playing_does(joined, suffix, first):
    for later in itertools.permutations(TAGS, 2):
        path = joined(suffix, first, *later)
        video, truth = va.VideoArray(path, index=False), clips.play(path)
        for threads in (1, 3):
            with dask.config.set({"videoarray.threads": threads}):
                for frame in (55, 39, 25, 19, 5):
                    video.close()
                    assert np.array_equal(video[frame], truth[frame]), (later, threads, frame)
                assert np.array_equal(list(video), truth), (later, threads)
                assert np.array_equal(video[25:], truth[25:]), (later, threads)


@pytest.mark.parametrize(
    ("codec", "name", "order"),
    [("libsvtav1", "a.ivf", ["none", "709", "none"]), ("mjpeg", "a.avi", ["full", "601", "full"])],
)
def test_codecs_whose_keyframes_stand_alone(tmp_path, codec, name, order):
    packets = []
    for tags in order:
        written = {"gop": 10, "size": (64, 64), "options": {"strict": "unofficial"}}
        part = clips.write(tmp_path / name, FRAMES, codec, prepare=partial(set_tags, tags), **written)
        packets += crafted.payloads(part)

    def swap(number, packet):
        new = av.Packet(packets[number][0])
        new.pts = new.dts = number
        new.time_base, new.stream, new.is_keyframe = Fraction(1, 30), packet.stream, packet.is_keyframe
        return new

    path = clips.remux(part, tmp_path / f"joined-{name}", swap, repeats=3)
    np.testing.assert_array_equal(va.VideoArray(path)[55], clips.play(path)[55])


@pytest.mark.parametrize("options", [{}, {"format": "gray"}, {"format": "luma"}, {"height": 20}], ids=str)
def test_saved_indexes_and_tasks_keep_the_tags(joined, tmp_path, counts, options):
    path = joined("h264", "709", "709 full", "709", "601", "none", "none")
    with dask.config.set({"videoarray.threads": 1}):
        played = va.VideoArray(path, **options)[:]
    reopened = va.imread(path, chunks="gop", **options)
    assert np.array_equal(pickle.loads(pickle.dumps(reopened + 0)).compute(), played)
    assert len(counts.scans) == 1


def test_only_a_change_of_tags_costs_a_decode(joined, tmp_path, counts):
    resized = clips.write(tmp_path / "resized.h264", 10, size=(32, 48))
    resized.write_bytes(resized.read_bytes() + joined("h264", "none").read_bytes())
    for path, length in ((resized, 10 + FRAMES), (joined("m2v", "709", "709"), 2 * FRAMES)):
        counts.scanned_packets.clear()
        assert len(va.VideoArray(path)) == length > len(counts.scanned_packets)
    data = bytearray(joined("h264", "709", "709").read_bytes())
    at = data.rindex(b"\0\0\1\x67") + 8
    data[at : at + 3] = b"\xff" * 3  # a parameter set with which its keyframe fails
    (garbled := tmp_path / "garbled.h264").write_bytes(data)
    counts.scanned_packets.clear()
    assert len(saved_index_of(garbled).attrs["videoarray"]["header"]["preambles"]) > 1
    assert len(counts.scanned_packets) < 2 * FRAMES
    assert len(va.VideoArray(joined("h264", "none", "709"))) == 2 * FRAMES < len(counts.scanned_packets)


@pytest.mark.parametrize(("later", "scans"), [("none", 1), ("709", 2)])
def test_an_index_of_the_first_scanner_is_rebuilt_only_if_headers_change(
    joined, tmp_path, counts, later, scans
):
    path, store = joined("h264", "none", later), tmp_path / "index.zarr"
    va.VideoArray(path, index=store)
    edit_metadata(store, scanner_version=1)
    va.VideoArray(path, index=store)
    assert len(counts.scans) == scans
