"""A plain H.264 MP4 opens without decoding any pixels, and gets the index that playing it would give."""

import shutil
import warnings

import av
import clips
import crafted
import dask
import hooks
import mp4_boxes
import numpy as np
import pytest
import sounds
from store_files import saved_index_of

import videoarray as va

FRAMES = 14
HEADER_BYTES = 128  # of a slice, that a decoder gets
FILLER_BYTES = 5  # a slice that is longer by no more has no room for a filler, and stays whole
SLICE_TYPES = (1, 5)


def write(path, codec="libx264", frames=FRAMES, **options):
    """A clip of so high a quality that its slices are far longer than their headers."""
    return clips.write(path, frames, codec, gop=7, **{"options": {"qp": "4"}, **options})


def longest_slice(packet):
    """The size of the longest slice in a packet of an H.264 MP4."""
    sizes = [0]
    while packet:
        size = int.from_bytes(packet[:4])
        if packet[4] & 31 in SLICE_TYPES:
            sizes.append(size)
        packet = packet[4 + size :]
    return max(sizes)


def scanned_packets(monkeypatch):
    """A list that gets the bytes of each packet that a scan decodes."""
    packets = []
    hooks.watch(monkeypatch, "scanned packet", lambda _, packet: packet and packets.append(packet.data))
    return packets


def outcome_of(path):
    """All that opening a file gives: its saved index and its warnings, or its error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            record = saved_index_of(path).attrs["videoarray"]
        except va.VideoError as error:
            return str(error)
    for index in path.parent.glob("*.zarr"):
        shutil.rmtree(index)
    return record, [str(warning.message) for warning in caught]


def outcome_of_playing(path):
    with pytest.MonkeyPatch.context() as monkeypatch:
        hooks.play_first_pictures_whole(monkeypatch)
        return outcome_of(path)


def test_opening_and_the_first_read_decode_each_picture_once(tmp_path, monkeypatch, counts):
    path = write(tmp_path / "clip.mp4")
    start, stop = clips.packet_spans(path)[0]
    assert longest_slice(path.read_bytes()[start:stop]) > 4 * HEADER_BYTES
    scanned = scanned_packets(monkeypatch)
    probed = []

    def read_first_packet(demuxer, file):
        file.seek(start)
        probed.append(file.read(stop - start))
        file.seek(0)

    hooks.watch(monkeypatch, "open", read_first_packet)
    video = va.VideoArray(path)
    assert video.shape == (FRAMES, 48, 64, 3)
    assert len(scanned) == 5 and len(probed) == 1 and not counts.packets
    assert max(map(longest_slice, scanned + probed)) == HEADER_BYTES

    with dask.config.set({"videoarray.threads": 1}):
        assert np.array_equal(video[:], clips.play(path))
    assert len(counts.packets) == FRAMES and len(counts.opens) == 1


def test_the_missing_slice_data_is_not_logged(tmp_path):
    path = write(tmp_path / "clip.mp4")
    level = av.logging.get_level()
    av.logging.set_level(av.logging.WARNING)
    try:
        with av.logging.Capture() as lines:
            va.VideoArray(path)
    finally:
        av.logging.set_level(level)
    assert not [line for line in lines if line[1] == "h264"]


def turned(path):
    return clips.remux(
        write(path.with_name("upright.mp4")), path, prepare=lambda s: s.set_display_rotation(90)
    )


PLAIN = {
    "no B-frames": lambda path: write(path, params="bframes=0"),
    "baseline": lambda path: write(path, params="bframes=0:cabac=0:8x8dct=0:weightp=0"),
    "slices": lambda path: write(path, params="slices=3"),
    "interlaced": lambda path: write(path, params="tff=1"),
    "full range": lambda path: write(path, params="fullrange=on:colormatrix=bt709:sar=4/3:chromaloc=2"),
    "10 bits": lambda path: write(path, pix_fmt="yuv444p10le"),
    "cropped size": lambda path: write(path, size=(50, 70)),
    "parameters in band": lambda path: write(path, params="repeat-headers=1:aud=1"),
    "header first": lambda path: write(path, container_options={"movflags": "faststart"}),
    "two frames": lambda path: write(path, frames=2),
    "variable rate": lambda path: write(path, pts=np.cumsum([1, 3] * 7).tolist()),
    "one edit": lambda path: mp4_boxes.with_edits(write(path), path, [(2, 10)]),
    "turned": turned,
    "sound": lambda path: sounds.write(path, sounds.signal(0.5)),
}


@pytest.mark.parametrize("kind", PLAIN)
def test_a_plain_file_gets_the_index_of_playing_it(tmp_path, monkeypatch, counts, kind):
    path = PLAIN[kind](tmp_path / "clip.mp4")
    expected = outcome_of_playing(path)
    counts.opens.clear()
    scanned = scanned_packets(monkeypatch)
    assert outcome_of(path) == expected
    assert max(map(longest_slice, scanned)) <= HEADER_BYTES + FILLER_BYTES and len(counts.opens) == 1


def without_reordering_in_its_times(path):
    source = write(path.with_name("whole.mp4"))
    return crafted.mux(source, path, crafted.payloads(source))


def begun_within_a_gop(path):
    source = write(path.with_name("whole.mp4"))
    return clips.remux(source, path, lambda number, packet: packet if number >= 2 else None)


def with_a_zeroed_packet(path):
    start, stop = clips.packet_spans(write(path))[1]
    return clips.overwrite(path, start, stop)


def cut_short(path):
    write(path, container_options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[:-200])
    return path


PLAYED = {
    "B-frames that its times do not show": without_reordering_in_its_times,
    "a start within a GOP": begun_within_a_gop,
    "a packet that fails": with_a_zeroed_packet,
    "cut short": cut_short,
    "two edits": lambda path: mp4_boxes.with_edits(write(path), path, [(7, 5), (0, 5)]),
    "fragments": lambda path: write(path, container_options={"movflags": "frag_keyframe+empty_moov"}),
    "HEVC": lambda path: write(path, "libx265", size=(64, 64)),
    "Matroska": lambda path: write(path.with_suffix(".mkv")),
}


@pytest.mark.parametrize("kind", PLAYED)
def test_any_other_file_is_played(tmp_path, monkeypatch, kind):
    path = PLAYED[kind](tmp_path / "clip.mp4")
    scanned = scanned_packets(monkeypatch)
    expected = outcome_of_playing(path)
    played = scanned.copy()
    scanned.clear()
    assert outcome_of(path) == expected
    assert len(played) >= 3 and scanned[-len(played) :] == played


def test_damage_in_the_first_packets_has_the_outcome_of_playing(tmp_path):
    path = write(tmp_path / "clip.mp4")
    intact = path.read_bytes()
    spans = clips.packet_spans(path)
    first_slice = intact.index(b"\x65\x88", spans[0][0]) - 4
    for seed, start in enumerate([first_slice, spans[1][0], spans[2][0]]):
        for offset in (2, 4, 5, 7, HEADER_BYTES + 2, 200):
            path.write_bytes(intact)
            clips.overwrite(path, start + offset, start + offset + 6, seed)
            assert outcome_of(path) == outcome_of_playing(path)
