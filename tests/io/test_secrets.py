"""Passwords and tokens that are awkward to tell from the rest of a URL, and the user's cache folder."""

import json
import os
import shutil
import subprocess
import sys
import traceback

import clips
import fsspec
import pytest
from hooks import run_command
from servers import serve
from store_files import cache_folder, contents

import videoarray as va


@pytest.fixture
def server(clip, tmp_path):
    (folder := tmp_path / "served").mkdir()
    shutil.copy(clip, folder)
    with serve(folder) as server:
        yield server


def shown_by(call, kinds=(OSError, ValueError)):
    with pytest.raises(kinds) as caught:
        call()
    return "".join(traceback.format_exception(caught.value))


PASSWORDS = ["OPEN/SESAME", "OPEN?SESAME", "OPEN#SESAME", "/OPENSESAME", "OPEN::SESAME", "OPEN/@SESAME"]
PASSWORDS += ["OPEN/a=b?SESAME=", "99999/SESAME", "OPEN SESAME/", "{port}?SESAME", "{port}#SESAME"]


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize("start", ["http://", "ftp://", "simplecache::http://", "zip://a.mp4::http://"])
def test_a_password_that_cuts_the_url_short_is_refused_unshown(server, clip, start, password, capsys):
    host = f"127.0.0.1:{server.server_port}"
    url = f"{start}127.0.0.1:{password.format(port=server.server_port)}@{host}/clip.mp4"
    texts = [
        shown_by(lambda: va.VideoArray(url)),
        shown_by(lambda: va.VideoArray(clip, frame_cache=url)),
        shown_by(lambda: va.map_frames(clips.numbers_of, clip, url)),
        shown_by(lambda: va.imwrite(url, va.VideoArray(clip))),
    ]
    assert run_command(["check", "--json", url, str(clip)]) == 2
    printed = capsys.readouterr()
    assert [result["status"] for result in json.loads(printed.out)] == ["unreadable", "sound"]
    for text in (*texts, *printed):
        assert f"{start}{host}/clip.mp4: the password" in text and "OPEN" not in text and "SESAME" not in text
    assert not server.requests


def test_what_may_be_a_password_or_a_folder_is_opened_and_not_shown(server, clip, truth):
    word = "SESAME"
    url = f"{server.url('')}{word}@127.0.0.1/clip.mp4"
    assert word not in shown_by(lambda: va.VideoArray(url), FileNotFoundError)
    (folder := server.folder / f"{word}@127.0.0.1").mkdir()
    shutil.copy(clip, folder)
    assert len(video := va.VideoArray(url)) == len(truth) and word not in repr(video)


@pytest.mark.parametrize("name", ["a@2x.mp4", "@me/a.mp4", "12:30/a@b.mp4"])
def test_an_at_sign_in_a_path_is_no_password(server, clip, name):
    (server.folder / name.replace(":", "-")).parent.mkdir(exist_ok=True)
    shutil.copy(clip, server.folder / name.replace(":", "-"))
    fsspec.filesystem("memory").pipe_file(name, clip.read_bytes())
    for url in (server.url("") + name.replace(":", "-"), f"memory://{name}"):
        assert va.VideoArray(url).segments[0].source == url


@pytest.mark.parametrize("end", ["#token={}", "#t=5&access_token={}", "?signature=1#{}"])
def test_a_fragment_is_in_no_message_or_store(server, tmp_path, end):
    word, url = "SESAME", server.url("clip.mp4")
    video = va.VideoArray(url + end.format(word), frame_cache=tmp_path / "frames")
    results = va.map_frames(clips.numbers_of, video, tmp_path / "results", frames=[3], progress=False)
    assert video.segments[0].source == url and results["result"].values.tolist() == [3]
    assert word not in repr([video, video.to_xarray(), results, contents(tmp_path), contents(cache_folder())])
    assert word not in shown_by(lambda: va.VideoArray(server.url("absent.mp4") + end.format(word)))


def test_outside_http_a_hash_is_part_of_the_name_unless_it_brings_a_token(clip):
    fsspec.filesystem("memory").pipe_file("take#1.mp4", clip.read_bytes())
    assert va.VideoArray("memory://take#1.mp4").segments[0].source == "memory://take#1.mp4"
    url = "memory://absent.mp4#token=SESAME"
    shown = shown_by(lambda: va.VideoArray(url))
    assert "memory://absent.mp4" in shown and "SESAME" not in shown


@pytest.mark.parametrize("login", ["me:SESAME@", "me:OPEN/SESAME@", "me:OPEN 'SESAME\\@"])
@pytest.mark.parametrize(
    "line",
    ["{}", "info a.mp4 {}", "info a.mp4 --nosuch={}", "clip a b --height {}", "cache a --format={}"],
)
def test_a_misused_command_does_not_echo_secrets(capsys, login, line):
    url = f"https://{login}127.0.0.1/a.mp4?signature=SESAME#token=SESAME"
    with pytest.raises(SystemExit):
        run_command([word.format(url) for word in line.split()])
    printed = capsys.readouterr().err
    assert "https://127.0.0.1/a.mp4" in printed and "SESAME" not in printed and "OPEN" not in printed


@pytest.mark.skipif(sys.platform != "linux", reason="needs modes and XDG_CACHE_HOME")
@pytest.mark.parametrize("exists", [False, True])
def test_the_cache_folder_is_private(clip, exists):
    if exists:
        cache_folder().mkdir()
        cache_folder().chmod(0o755)
    program = "import sys, videoarray as va; va.VideoArray(sys.argv[1], frame_cache=True)[0]"
    subprocess.run([sys.executable, "-c", program, clip], umask=0, check=True)
    assert any(cache_folder().glob("frames/*/frames/c.0*"))
    assert os.stat(cache_folder()).st_mode & 0o777 == 0o700


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_no_frame_goes_to_a_cache_folder_that_cannot_be_made_private(clip, truth, monkeypatch):
    def refuse(*arguments, **options):  # as for another user's folder
        raise PermissionError("Operation not permitted")

    cache_folder().mkdir()
    cache_folder().chmod(0o777)
    monkeypatch.setattr(os, "chmod", refuse)
    with pytest.warns(RuntimeWarning, match="cannot write the frame cache"):
        assert (va.VideoArray(clip, frame_cache=True)[3] == truth[3]).all()
    assert not contents(cache_folder())
