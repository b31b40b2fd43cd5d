"""URLs that differ only in their query or their credentials."""

import base64
import os
import pickle

import dask.base
import numpy as np
import pytest
import servers

import videoarray as va
from videoarray._io.urls import selectors

SIGNATURES = [
    "X-Amz-Algorithm=A&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Signature={0}",
    "AWSAccessKeyId={0}&Expires={0}&Signature={0}",
    "X-Goog-Date={0}&X-Goog-Signature={0}",
    "sv=1&sr=b&sp=r&st={0}&se={0}&skoid={0}&sig={0}",
    "Policy={0}&Signature={0}&Key-Pair-Id={0}",
]


def middle(video):
    return int(video[2].max())


@pytest.fixture(params=["equal ETags", "no ETags"])
def server(request, tmp_path, monkeypatch):
    """Serves `get` as the file "200" to a request that holds that number anywhere, or else as "50".

    The two differ only in their middle frames, whose pixels are the file's name.
    """
    for value in (50, 200):
        frames = (b"FRAME\n" + bytes([level]) * 96 * 96 for level in (0, value, value, value, 0))
        (path := tmp_path / str(value)).write_bytes(b"YUV4MPEG2 W96 H96 F25:1 Cmono\n" + b"".join(frames))
        os.utime(path, (10**9, 10**9))
    real = servers._Handler.do_GET

    def get(handler):
        path, _, query = handler.path.partition("?")
        user = base64.b64decode(handler.headers.get("Authorization", "Basic ")[6:]).decode()
        if path == "/get":
            handler.path = (
                f"/{200 if '200' in query + user + handler.headers.get('X-Id', '') else 50}?{query}"
            )
        real(handler)

    monkeypatch.setattr(servers._Handler, "do_GET", get)
    with servers.serve(tmp_path, etags=request.param == "equal ETags") as server:
        yield server


@pytest.mark.parametrize("way", ["query", "signature", "password", "options"])
def test_nothing_warm_is_shared(server, way):
    url = server.url("get")
    opened = [
        {
            "query": lambda n: va.VideoArray(f"{url}?id={n}"),
            "signature": lambda n: va.VideoArray(f"{url}?signature={n}"),
            "password": lambda n: va.VideoArray(url.replace("://", f"://me:{n}@")),
            "options": lambda n: va.VideoArray(url, storage_options={"headers": {"X-Id": str(n)}}),
        }[way](number)
        for number in (50, 200)
    ]
    for frame in range(5):  # as a viewer plays them side by side
        assert [video[frame].max() for video in opened] == ([50, 200] if 0 < frame < 4 else [0, 0])
    arrays = [video.to_dask() for video in opened]
    for some in (arrays, pickle.loads(pickle.dumps(arrays))):
        assert dask.compute(*(array[2].max() for array in some)) == (50, 200)
    assert dask.base.tokenize(opened[0]) != dask.base.tokenize(opened[1])


@pytest.mark.parametrize("index", [None, "folder", "one"])
def test_nothing_stored_is_shared(server, tmp_path, counts, index):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "notes.txt").touch()
    options = {"frame_cache": True, "index": index and tmp_path / index}
    assert [middle(va.VideoArray(f"{server.url('get')}?id={n}", **options)) for n in (50, 200)] == [50, 200]
    assert len(counts.scans) == 2


@pytest.mark.parametrize("first", ["", "?id=50"])
def test_a_named_store_of_another_query_is_refused(server, tmp_path, first):
    url = server.url("get")
    video = va.VideoArray(url + first, frame_cache=tmp_path / "frames")
    va.map_frames(np.copy, video, tmp_path / "out", progress=False)
    with pytest.raises(va.VideoError, match="another video"):
        va.VideoArray(f"{url}?id=200", frame_cache=tmp_path / "frames")
    with pytest.raises(ValueError, match="another video"):
        va.map_frames(np.copy, f"{url}?id=200", tmp_path / "out", resume=True)


@pytest.mark.parametrize("signature", SIGNATURES)
@pytest.mark.parametrize("query", ["", "id=50&"])
def test_a_new_signature_finds_every_store(server, tmp_path, counts, query, signature):
    for cache in (True, tmp_path / "frames"):
        for word, func in (("old", np.copy), ("new", pytest.fail)):
            counts.packets.clear()
            video = va.VideoArray(f"{server.url('get')}?{query}{signature.format(word)}", frame_cache=cache)
            assert middle(video) == 50
            va.map_frames(func, video, tmp_path / "out", resume="force", progress=False)
        assert not counts.packets
    assert len(counts.scans) == 1


def test_a_renewed_url_is_never_read_with_the_old_signature(server):
    va.VideoArray(f"{server.url('get')}?Signature=old")[1]
    server.reset()
    with dask.config.set({"videoarray.byte-cache": 0}):
        assert va.VideoArray(f"{server.url('get')}?Signature=new")[2:][1].max() == 50
    assert server.log and all(path.endswith("=new") for path, _ in server.log)


@pytest.mark.parametrize(
    ("url", "names"),
    [
        ("https://host/a.mp4?token=1", []),
        ("https://host/download?token=1", ["token"]),
        ("https://host/get.php?token=1", ["token"]),
        ("https://host/a.mp4?st=10&se=20", ["se", "st"]),
        ("https://host/a.mp4?sig=1&se=2&snapshot=3", ["snapshot"]),
        ("https://host/get?50", ["50"]),
        ("s3://bucket/a.mp4?versionId=1", ["versionId"]),
        ("s3://bucket/a?.mp4", []),
    ],
)
def test_what_may_pick_a_file_is_not_taken_for_a_signature(url, names):
    assert [name for name, _ in selectors(url)] == names
