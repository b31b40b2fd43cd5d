"""HTTP as real hosts serve it: redirects, signatures, proxies, replicas and rate limits."""

import io
import itertools
import logging
import os
import pickle
import shutil
import threading
from email.utils import formatdate

import clips
import dask
import fsspec
import numpy as np
import pytest
import xarray as xr
from hooks import go_cold
from numpy.testing import assert_array_equal
from servers import serve
from store_files import cache_folder

import videoarray as va
from videoarray._io import source
from videoarray._io.remote import ranges

SIGNED = "clip.mp4?Policy=a%2Fb%7Ec~d%3D&Signature=x%2By+z"


@pytest.fixture
def server(clip, tmp_path):
    shutil.copy(clip, tmp_path)
    with serve(tmp_path) as server:
        yield server


@pytest.mark.small_files
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_small_clip_is_opened_and_read_in_two_requests(server, clip, truth, name):
    clips.remux(clip, server.folder / name)
    assert_array_equal(va.VideoArray(server.url(name))[:], truth)
    assert (server.requests, server.bytes) == (2, (server.folder / name).stat().st_size)


@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}], ids=["header last", "header first"])
def test_a_long_mp4_opens_in_four_round_trips(tmp_path, monkeypatch, options):
    seed = clips.write(tmp_path / "seed.mp4", 48, size=(192, 256), params="qp=4")
    path = clips.remux(seed, tmp_path / "a.mp4", repeats=40, container_options=options)
    assert path.stat().st_size > 2**23
    trips, ask, side_by_side = [], ranges._whole_reply, source.map_in_order

    def alone(*arguments):
        trips.extend(["alone"] * (threading.current_thread() is threading.main_thread()))
        return ask(*arguments)

    def together(work, jobs, threads):
        before, results = server.requests, list(side_by_side(work, jobs, threads))
        trips.extend(["together"] * -(-(server.requests - before) // threads))
        return results

    monkeypatch.setattr(ranges, "_whole_reply", alone)
    monkeypatch.setattr(source, "map_in_order", together)
    with serve(tmp_path) as server:
        assert len(va.VideoArray(server.url("a.mp4"))) == 1920
        spans, data = clips.packet_spans(path), path.read_bytes()
        header = int.from_bytes(data[data.index(b"moov", 0 if options else spans[-1][1]) - 4 :][:4])
        assert len(trips) <= 4
        assert server.bytes <= header + spans[11][1] - spans[0][0] + 2 * 2**16 + 2**14


def test_a_first_pass_with_a_frame_cache_costs_no_more_requests(tmp_path, as_large):
    for name in ("a.avi", "a.mov"):
        clips.write(tmp_path / name, 60, "mjpeg", pix_fmt="yuvj420p")
        requests = []
        for cache in (None, tmp_path / f"{name}.zarr"):
            with serve(tmp_path) as server, dask.config.set({"videoarray.threads": 1}):
                video = va.VideoArray(server.url(name), frame_cache=cache)
                go_cold(), server.reset()
                assert clips.numbers_of(video[:]) == list(range(60))
                requests.append(server.requests)
        assert requests[1] <= requests[0] <= 2


@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
@pytest.mark.parametrize("large", [False, True])
def test_a_version_that_varies_is_no_change_but_other_bytes_are(
    server, clip, truth, header, name, large, request
):
    if large:
        request.getfixturevalue("as_large")
    path, numbers = clips.remux(clip, server.folder / name), itertools.count()
    server.etags, server.edit = (
        False,
        lambda headers: headers.update({header: formatdate(next(numbers), usegmt=True)}),
    )
    video = va.VideoArray(server.url(name))
    for key in (slice(None), 77):
        go_cold()
        assert_array_equal(video[key], truth[key])
    clips.overwrite(path, *clips.packet_spans(path)[0 if large and name == "clip.mp4" else 60])
    go_cold()
    with pytest.raises(va.VideoError, match="changed after it was opened"):
        video[60:72]


@pytest.mark.parametrize("name", ["assets/1/download/", "assets/1/download"])
def test_a_redirects_target_is_kept_until_it_is_refused(server, truth, as_large, name):
    with serve(server.folder) as front:
        front.always = (302, {"Location": server.url("") + SIGNED})
        video = va.VideoArray(front.url(name), storage_options={"headers": {"Authorization": "Bearer mine"}})
        go_cold(), front.reset()
        front.always = (302, {"Location": server.url("") + SIGNED + "2"})
        assert_array_equal(video[30], truth[30])
        assert not front.requests and {path for path, _ in server.log} == {f"/{SIGNED}"}
        go_cold(), server.fail(403)
        assert_array_equal(video[90], truth[90])
        assert front.requests == 1 and server.log[-1][0] == f"/{SIGNED}2"
    assert not any("Authorization" in headers for _, headers in server.log)


@pytest.mark.parametrize("refusal", [400, 503, (200, {})])
def test_any_refusal_of_a_target_leads_back_to_the_redirect(server, truth, as_large, refusal):
    with serve(server.folder) as front:
        front.always = (302, {"Location": server.url("clip.mp4")})
        video = va.VideoArray(front.url("download"))
        go_cold(), server.fail(refusal)
        before = front.requests
        assert_array_equal(video[90], truth[90])
        assert front.requests == before + 1


def test_only_what_no_url_may_hold_is_escaped(server):
    (server.folder / "clip.mp4").rename(server.folder / "a \u00e9.mp4")
    target = "/a \u00e9.mp4?s=a|b{c}%2f".encode().decode("latin-1")
    server.always = lambda name, *_: (302, {"Location": target}) if name == "get" else None
    assert len(va.VideoArray(server.url("get") + "?s=a|b")) == 120
    assert {path for path, _ in server.log} == {"/get?s=a|b", "/a%20%C3%A9.mp4?s=a|b{c}%2f"}


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_fsspecs_caches_notice_a_file_of_another_size(server, tmp_path, cache):
    options = {cache: {"cache_storage": str(tmp_path / "cache")}}
    url = f"{cache}::{server.url('a.mp4')}"
    clips.write(server.folder / "a.mp4", 5)
    assert clips.numbers_of(va.VideoArray(url, storage_options=options)) == list(range(5))
    clips.write(server.folder / "a.mp4", 9)
    if cache == "blockcache":
        with pytest.raises(va.VideoError, match="changed since fsspec cached"):
            va.VideoArray(url, storage_options=options)
    else:
        assert clips.numbers_of(va.VideoArray(url, storage_options=options)) == list(range(9))


def test_a_listing_is_still_a_folder(server):
    (server.folder / "index").write_text('<html><a href="clip.mp4">clip.mp4</a></html>')
    server.always = lambda name, *_: None if name else (302, {"Location": "/index"})
    assert va.VideoArray(server.url("")).segments[0].source == server.url("clip.mp4")


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_signed_url_is_sent_byte_for_byte(server, truth, chain):
    assert_array_equal(va.VideoArray(chain + server.url("") + SIGNED)[5], truth[5])
    assert {path for path, _ in server.log} == {f"/{SIGNED}"}
    shutil.copy(server.folder / "clip.mp4", server.folder / "50% é.mp4")
    assert len(va.VideoArray(server.url("") + "50% é.mp4")) == 120


@pytest.mark.parametrize("bypassed", [False, True])
def test_the_environments_proxy(server, truth, monkeypatch, bypassed):
    with serve(server.folder) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url(""))
        monkeypatch.setenv("no_proxy", "127.0.0.1" if bypassed else "")
        assert_array_equal(va.VideoArray(server.url("clip.mp4"))[9], truth[9])
    assert (bool(server.requests), bool(proxy.requests)) == (bypassed, not bypassed)


def test_a_server_that_does_not_tell_the_size(server, truth, as_large):
    server.edit = lambda headers: headers.update(
        {"Content-Range": headers["Content-Range"].split("/")[0] + "/*"}
    )
    assert_array_equal(va.VideoArray(server.url("clip.mp4"))[:], truth)


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured_with_a_notice_up_to_a_limit(server, pauses, status, caplog):
    server.fail(*[(status, {"Retry-After": "30"}), (status, {"Retry-After": "29.5"})] * 4)
    with pytest.warns(RuntimeWarning, match="Waiting for 30 s"), caplog.at_level(logging.INFO, "videoarray"):
        assert len(va.VideoArray(server.url("clip.mp4"))) == 120
    assert sum(pauses) == 240 and "waiting" in caplog.text and "scanning" in caplog.text
    server.reset()
    server.always = (
        status,
        {"Retry-After": "Fri, 01 Jan 2100 00:00:00 " + ("GMT" if status == 429 else "-0000")},
    )
    with pytest.raises(OSError, match="retry-after-seconds"):
        va.VideoArray(server.url("clip.mp4"))
    assert server.requests == 1


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO, "file", "fsspec"])
def test_bytes_and_open_files(clip, truth, form):
    with open(clip, "rb") as file, fsspec.open(str(clip)) as other:
        file.seek(9)
        given = {"file": file, "fsspec": other}.get(form) or form(clip.read_bytes())
        video = va.VideoArray(given)
        assert file.tell() == 9
    for thing in (video, video.to_dask("gop"), xr.open_dataarray(clip.read_bytes(), engine="videoarray")):
        assert_array_equal(np.asarray(pickle.loads(pickle.dumps(thing))[40:50]), truth[40:50])
    assert not any(cache_folder().glob("*/*.zarr")) and len(repr(video)) < 200


@pytest.mark.parametrize(
    "option", ["decode_times", "mask_and_scale", "decode_timedelta", "decode_coords", "decode_cf"]
)
def test_xarrays_decoders_can_be_turned_off(clip, option):
    xr.testing.assert_identical(xr.open_dataset(clip, **{option: False}), xr.open_dataset(clip))


def test_bytes_that_are_no_video_and_files_open_as_text(clip):
    with pytest.raises(va.VideoError, match="bytes://"):
        va.VideoArray(os.fsencode(clip))
    with open(clip) as file, pytest.raises(TypeError, match="'rb'"):
        va.VideoArray(file)
