"""A bad file gives frames, a DecodeWarning or a VideoError, and makes the library open nothing else."""

import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import av
import clips
import crafted
import dask
import hooks
import pytest

import videoarray as va

PLAYLISTS = {
    "concat": "ffconcat version 1.0\nfile '{target}'\n",
    "m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n"
    "#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n",
    "mpd": '<?xml version="1.0"?><MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static">'
    '<Period><AdaptationSet mimeType="video/mp4"><Representation id="1"><BaseURL>{target}</BaseURL>'
    "</Representation></AdaptationSet></Period></MPD>",
}


def test_mutated_and_truncated_files():
    """In a process of its own, which has a cap on memory and time and may crash."""
    script = Path(__file__).parents[1] / "fuzz" / "mutate_files.py"
    done = subprocess.run([sys.executable, script, "0", "8"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    cases, opened = map(int, re.findall(r"(\d+) cases, (\d+) opened", done.stdout)[0])
    assert cases / 4 < opened < cases


@pytest.fixture
def no_decoding(monkeypatch):
    hooks.watch(monkeypatch, "scanned packet", lambda *args: pytest.fail("a packet was decoded"))


def test_a_header_that_claims_too_many_frames_is_refused_at_once(tmp_path, no_decoding):
    path = crafted.claim_frames(clips.write(tmp_path / "long.avi", 5, "mpeg4"), 2_000_000_000)
    with pytest.raises(va.VideoError, match=r"claims 2000000000 frames.*videoarray\.max-frames"):
        va.VideoArray(path)


@pytest.mark.parametrize("side", [20_000, 60_000])
def test_a_header_that_claims_huge_frames_is_refused_at_once(side, tmp_path, no_decoding):
    path = clips.write(tmp_path / "wide.avi", 2, "rawvideo", pix_fmt="gray")
    data = bytearray(path.read_bytes())
    at = data.index(b"strf") + 12
    data[at : at + 8] = side.to_bytes(4, "little") * 2
    path.write_bytes(data)
    with pytest.raises(va.VideoError, match=r"videoarray\.max-pixels"):
        va.VideoArray(path)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "h264"])
@pytest.mark.parametrize(("key", "enough"), [("max-frames", 60), ("max-pixels", 48 * 64)])
def test_the_user_sets_the_limits(key, enough, suffix, tmp_path):
    path = clips.write(tmp_path / f"clip.{suffix}")
    with dask.config.set({f"videoarray.{key}": enough - 1}), pytest.raises(va.VideoError, match=key):
        va.VideoArray(path)
    with dask.config.set({f"videoarray.{key}": enough}):
        assert clips.number_of(va.VideoArray(path)[-1]) == 59


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"frame,seconds\n" * 200, "not a video"), (bytes(5000), "not a video")],
    ids=["empty", "text", "zeros"],
)
@pytest.mark.parametrize("suffix", ["mp4", "txt"])
def test_what_is_no_video_is_named_as_such(content, cause, suffix, tmp_path):
    (path := tmp_path / f"file.{suffix}").write_bytes(content)
    with pytest.raises(va.VideoError, match=cause):
        va.VideoArray(path)


def test_an_mp4_that_was_never_finished(clip, tmp_path):
    data = clip.read_bytes()
    (path := tmp_path / "unfinished.mp4").write_bytes(data[: data.rindex(b"moov") - 4])
    with pytest.raises(va.VideoError, match="no moov box"):
        va.VideoArray(path)


@pytest.fixture(params=["file", "url"])
def bait(request, tmp_path, monkeypatch):
    """The name of a file or URL of the test's own, and a list that grows whenever that is opened."""
    opened = []
    if request.param == "url":

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                opened.append(self.path)
                self.send_error(404)

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}/bait.ts", opened
            server.shutdown()
        return
    if not hasattr(os, "mkfifo"):
        pytest.skip("needs a named pipe")
    monkeypatch.chdir(tmp_path)
    os.mkfifo(pipe := tmp_path / "bait.ts")

    def wait_for_a_reader():
        with pipe.open("wb"):
            opened.append(pipe)

    (writer := threading.Thread(target=wait_for_a_reader, daemon=True)).start()
    yield pipe.name, opened
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    writer.join()
    os.close(reader)


@pytest.mark.parametrize("kind", PLAYLISTS)
def test_a_playlist_opens_nothing_else(kind, bait, tmp_path):
    target, opened = bait
    for suffix in (kind, "mp4"):
        (path := tmp_path / f"list.{suffix}").write_text(PLAYLISTS[kind].format(target=target))
        with pytest.raises(va.VideoError, match="playlist"):
            va.VideoArray(path)
        # The demuxer must hold by itself, for a playlist that is not recognised as one.
        with pytest.raises(av.FFmpegError):
            hooks.open_with_ffmpeg_unchecked(path)
    assert not opened


def test_control_characters_stay_text(tmp_path):
    name = "clip.mkv" if sys.platform == "win32" else "a\x1b[2J\x07.mkv"
    path = clips.write(tmp_path / name, prepare=lambda stream: stream.metadata.update(title="\x1b]0;x\x07"))
    clips.overwrite(path, *clips.packet_spans(path)[13], seed=0)
    video = va.VideoArray(path, errors="raise")
    assert video.info.tags["title"] == "\x1b]0;x\x07"
    with pytest.raises(va.DecodeError) as raised:
        video[:]
    shown = [repr(video), repr(video.info), str(video.check()), str(raised.value), video._repr_html_()]
    assert not re.search("[\x1b\x07]", "".join(shown))
