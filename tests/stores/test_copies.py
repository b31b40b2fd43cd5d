"""A copy of a video is that video, and one changed byte makes another."""

import os
import pickle
import shutil
import tarfile

import clips
import dask
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from servers import serve
from store_files import contents

import videoarray as va
from videoarray._apps.cli import main
from videoarray._decoding.pool import IDLE
from videoarray._io.remote.byte_cache import BYTE_CACHE

KINDS = {
    "small.mov": {"frames": 30},
    "large.mov": {"frames": 100},  # indexed from its header
    "large.avi": {"frames": 100},
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    for name, settings in KINDS.items():
        clips.write(
            folder / name,
            codec="rawvideo",
            size=(160, 192),
            pix_fmt="rgb24" if "mov" in name else "bgr24",
            **settings,
        )
    return folder


@pytest.fixture(params=KINDS)
def video(request, originals, tmp_path):
    (tmp_path / "project").mkdir()
    return shutil.copy(originals / request.param, tmp_path / "project" / request.param)


def sums(batch):
    return batch.sum(axis=(1, 2, 3))


def run(func, video, **options):
    return va.map_frames(
        func, video, video.parent / "out.zarr", frames=slice(20), progress=False, **{"resume": True} | options
    )


def work_on(video):
    assert main(["index", str(video)]) == 0
    return va.VideoArray(video, frame_cache=video.parent / "frames.zarr")[:20], run(sums, video)[
        "result"
    ].values


def copied(video, name="copy"):
    copy = shutil.copytree(video.parent, video.parent.parent / name, copy_function=shutil.copy) / video.name
    os.utime(copy, (10**9 + len(name),) * 2)
    return copy


def edit(path, frame):
    """Change one byte of a frame, where no sample lies."""
    before, data = va.VideoArray(path, index=False)._video.contents[0], bytearray(path.read_bytes())
    data[clips.packet_spans(path)[frame][0] + 777] ^= 0x55
    path.write_bytes(data)
    os.utime(path, (12 * 10**8,) * 2)
    assert va.VideoArray(path, index=False)._video.contents[0].samples == before.samples


@pytest.mark.parametrize("way", ["cp", "tar", "touch"])
def test_all_stored_work_survives_a_copy(video, tmp_path, counts, way):
    frames, results = work_on(video)
    if way == "tar":
        with tarfile.open(tmp_path / "a.tar", "w", format=tarfile.GNU_FORMAT) as archive:
            archive.add(video.parent, "moved")
        shutil.unpack_archive(tmp_path / "a.tar", tmp_path, filter="data")
    copy = {
        "cp": lambda: copied(video),
        "tar": lambda: tmp_path / "moved" / video.name,
        "touch": lambda: video,
    }[way]()
    os.utime(copy, (10**9, 10**9))
    before = contents(copy.parent)
    IDLE.clear(), counts.scans.clear(), counts.packets.clear()
    assert_array_equal(va.VideoArray(copy, frame_cache=copy.parent / "frames.zarr")[:20], frames)
    assert not counts.packets
    assert_array_equal(run(sums, copy)["result"], results)  # which decodes its one batch, to check it
    assert not counts.scans and len(counts.packets) == 20 and contents(copy.parent) == before


def test_an_unfinished_job_and_the_users_cache_go_on_with_a_copy(video, counts):
    def fails(batch):
        return 1 / 0 if 15 in clips.numbers_of(batch) else sums(batch)

    with dask.config.set(scheduler="synchronous"), pytest.raises(ZeroDivisionError):
        run(fails, video, batch_size=5)
    frames, copy, seen = va.VideoArray(video, frame_cache=True)[:20], copied(video), []
    assert_array_equal(
        run(lambda batch: seen.extend(batch) or sums(batch), copy, resume="force")["result"], sums(frames)
    )
    counts.packets.clear()
    assert_array_equal(va.VideoArray(copy, frame_cache=True)[:20], frames)
    assert len(seen) == 5 and not counts.packets


@pytest.mark.filterwarnings("ignore:.*another version:RuntimeWarning")
def test_one_changed_byte_is_never_served_stale_work(video):
    frames, _ = work_on(video)
    va.VideoArray(video, frame_cache=True)[:20]
    edit(video, 10)
    before, truth = contents(video.parent / "out.zarr"), clips.play(video)[:20]
    assert (truth != frames).sum() == 1
    assert_array_equal(va.VideoArray(video, frame_cache=True)[:20], truth)
    if video.name == "large.mov":
        assert_array_equal(va.VideoArray(video, frame_cache=video.parent / "frames.zarr")[:20], truth)
    else:
        with pytest.raises(va.VideoError, match="another video"):
            va.VideoArray(video, frame_cache=video.parent / "frames.zarr")
    with pytest.raises(ValueError, match=r"another video.*bytes differ") as refusal:
        run(sums, video)
    assert "overwrite" not in str(refusal.value) and contents(video.parent / "out.zarr") == before


@pytest.mark.filterwarnings("ignore:.*another version:RuntimeWarning")
def test_what_an_edited_copy_adds_to_a_cache_is_not_served_to_the_original(originals, tmp_path):
    first, second = (shutil.copy(originals / "large.mov", tmp_path / name) for name in ("a.mov", "b.mov"))
    edit(second, 10)
    va.VideoArray(first, frame_cache=tmp_path / "frames.zarr")[:5]
    for path in (second, first):
        assert_array_equal(
            va.VideoArray(path, frame_cache=tmp_path / "frames.zarr")[:20], clips.play(path)[:20]
        )


def test_a_large_copy_is_read_once_to_prove_it(originals, tmp_path, counts):
    video = shutil.copy(originals / "large.avi", tmp_path)
    assert main(["index", video]) == 0
    counts.scans.clear()
    with serve(tmp_path) as server:
        for least, most in ((1, 1.01), (0, 0.01)):
            BYTE_CACHE.clear(), server.reset()
            va.VideoArray(server.url("large.avi"))
            assert least <= server.bytes / os.path.getsize(video) < most and not counts.scans


def test_checksums_cost_no_second_download(originals, tmp_path):
    with serve(originals) as server:
        video = va.VideoArray(server.url("large.mov"), frame_cache=tmp_path / "frames.zarr")
        va.map_frames(sums, video, tmp_path / "out.zarr", progress=False)
        assert server.bytes < 1.1 * (originals / "large.mov").stat().st_size and server.requests < 20


def test_an_upload_to_s3_keeps_the_work(video, s3, counts):
    frames, results = work_on(video)
    s3.filesystem.pipe({f"{s3.root}/p/{name}": data for name, data in contents(video.parent).items()})
    counts.packets.clear()
    remote = va.VideoArray(
        f"{s3.root}/p/{video.name}", frame_cache=f"{s3.root}/p/frames.zarr", storage_options=s3.options
    )
    result = va.map_frames(sums, remote, f"{s3.root}/p/out.zarr", frames=slice(20), resume=True)
    assert_array_equal(remote[:20], frames)
    assert_array_equal(result["result"], results)
    assert not counts.packets


@pytest.mark.parametrize("make", [va.VideoArray, va.imread])
def test_a_worker_reads_its_own_copy_but_not_an_edited_file(video, make):
    truth, sent = clips.play(video), pickle.dumps(make(video))
    kept = video.rename(video.with_name("kept"))
    shutil.copy(kept, video)
    assert_array_equal(pickle.loads(sent)[8:12], truth[8:12])
    kept.replace(video)
    edit(video, 10)
    with pytest.raises(va.VideoError, match="changed after it was opened"):
        np.asarray(pickle.loads(sent)[8:12])


def test_files_that_look_alike_each_keep_an_index_in_one_folder(originals, tmp_path, counts):
    paths = [shutil.copy(originals / "small.mov", tmp_path / name) for name in ("a.mov", "b.mov")]
    edit(paths[1], 10)
    counts.scans.clear()
    for _ in range(2):
        va.VideoArray(paths, index=tmp_path / "indexes")
    assert len(counts.scans) == 2


PROCESSED = {
    "differences": lambda x: x[:10] / 1 - x[10:20],
    "a frame": lambda x: x[:10] / 1 - x[15],
    "a lazy background": lambda x: x[:10] - x[10:20].mean(axis=0),
}


@pytest.mark.parametrize("name", PROCESSED)
def test_a_processed_array_is_known_by_all_the_frames_that_it_uses(video, tmp_path, name):
    def job(func, path, process=PROCESSED[name]):
        array = process(va.imread(path))
        return va.map_frames(func, array, path.parent / "out.zarr", resume="force", progress=False)["result"]

    done = job(sums, video)
    copy = shutil.copytree(video.parent, tmp_path / "copy", copy_function=shutil.copy) / video.name
    assert_array_equal(job(lambda batch: 1 / 0, copy), done)
    with pytest.raises(ValueError, match="same operations and operands"):
        job(sums, copy, lambda x: x[:10] - x[10:20].max(axis=0) / 1)
    data = bytearray(copy.read_bytes())
    data[sum(clips.packet_spans(copy)[15]) // 2] ^= 1
    (edited := copy.with_stem("edited")).write_bytes(data)
    with pytest.raises(ValueError, match="cannot resume"):
        job(sums, edited)
