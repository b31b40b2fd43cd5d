"""A folder, a glob or a list of images is one array, with the values that Pillow and tifffile give."""

import json
import os
import pickle
import shutil
import struct
import zlib

import clips
import dask
import hooks
import numpy as np
import pytest
import servers
import tifffile
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageFile

import videoarray as va

RGB = np.random.default_rng(0).integers(0, 256, (12, 32, 48, 3)).astype("u1")
GRAY, DEEP = RGB[..., 0], RGB[..., 0].astype("u2") * 13


def write(folder, frames, name="frame {}.png", numbers=None):
    folder.mkdir(exist_ok=True, parents=True)
    paths = [folder / name.format(number) for number in numbers or range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        tifffile.imwrite(
            path, frame, photometric=["minisblack", "rgb"][frame.ndim - 2]
        ) if ".tif" in name.lower() else Image.fromarray(frame).save(path)
    return paths


def by_pillow(paths, mode=None):
    return np.stack([np.asarray(Image.open(path).convert(mode)) for path in paths])


def means(batch):
    return batch.reshape(len(batch), -1).mean(axis=1)


@pytest.fixture
def reads(monkeypatch):
    """The names of the files whose bytes are read."""
    names = []
    hooks.watch(monkeypatch, "read", lambda source, *_: names.append(source.place.basename))
    return names


@pytest.mark.parametrize(
    ("frames", "name"),
    [
        (RGB, "frame {}.png"),
        (GRAY, "{}.PNG"),
        (DEEP, "{:04}.png"),
        (RGB, "IMG_{}.JPG"),
        (GRAY, "{}.jpeg"),
        (RGB, "{}.bmp"),
        (GRAY, "{}.Bmp"),
        (DEEP.astype("i2") - 99, "t{}.TIF"),
        (RGB.astype("f4"), "{}.tiff"),
    ],
)
def test_values_and_order(tmp_path, frames, name):
    paths = write(folder := tmp_path / "my images", frames, name)
    for stray in ("Thumbs.db", f"._{paths[0].name}", ".DS_Store", "notes.txt", "preview.gif"):
        (folder / stray).write_bytes(b"\0\5\26\7")
    expected = frames if ".tif" in name.lower() else by_pillow(paths)
    for source in (folder, folder / "*", folder / f"*{paths[0].suffix}", paths):
        assert_array_equal(va.VideoArray(source)[:], expected, strict=True)
    video = va.VideoArray(folder)
    assert_array_equal(list(video), expected)
    assert_array_equal(video[[11, 2, 2], 5:], expected[[11, 2, 2], 5:])
    assert_array_equal(va.VideoArray(paths[3])[:], expected[3:4], strict=True)
    assert_allclose(va.imread(folder, chunks=5).std(axis=0).compute(), expected.std(axis=0), rtol=1e-4)
    assert video.locate(10) == (str(paths[10]), 0) and video.segments[3] == (str(paths[3]), range(3, 4))
    assert video.info.times_repaired and "made up" in str(video.check(progress=False))


def test_palettes_alpha_and_deep_colours(tmp_path):
    Image.fromarray(RGB[0]).quantize(50).save(palette := tmp_path / "palette.png")
    assert_array_equal(va.VideoArray(palette)[:], by_pillow([palette], "RGB"))
    Image.fromarray(rgba := np.dstack([RGB[1], GRAY[2]])).save(alpha := tmp_path / "alpha.png")
    assert_array_equal(va.VideoArray([alpha, palette])[0], RGB[1])
    assert_array_equal(
        va.VideoArray([alpha, palette], format="rgba")[:], [rgba, *by_pillow([palette], "RGBA")]
    )
    deep = RGB[0].astype(">u2") * 251
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 48, 32, 16, 2, 0, 0, 0), b"IEND"
    rows = b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep))
    parts = (
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c))
        for c in (chunks[0], rows, chunks[1])
    )
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    assert_array_equal(va.VideoArray(tmp_path / "deep.png")[0], deep.astype("u2"), strict=True)


def test_a_photo_is_turned_as_viewers_turn_it(tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(RGB[0]).save(path := tmp_path / "a.jpg", exif=exif)
    assert_array_equal(va.VideoArray(path, rotate=False)[:], stored := by_pillow([path]))
    assert_array_equal(va.VideoArray(path)[0], np.rot90(stored[0], -1))


def test_formats_and_sizes(tmp_path):
    paths, deep = write(tmp_path / "rgb", RGB), write(tmp_path / "deep", DEEP)
    assert_array_equal(va.VideoArray(paths, format="gray")[:], by_pillow(paths, "L"))
    assert_array_equal(va.VideoArray(paths, format="bgr24")[:], RGB[..., ::-1])
    assert_array_equal(va.VideoArray(paths, format="rgb48")[:], RGB.astype("u2") * 257, strict=True)
    assert_array_equal(va.VideoArray(deep, format="rgb24")[..., 1], (DEEP / 257).round())
    small = np.asarray(Image.fromarray(RGB[4]).resize((24, 16), Image.Resampling.BILINEAR))
    assert_array_equal(va.VideoArray(paths, height=16)[4], small)
    assert_array_equal(va.VideoArray(paths, height=16, width=16, fit="crop")[4], small[:, 4:20])
    assert_array_equal(va.VideoArray(paths, height=24, width=24, fit="pad")[4, 4:20], small)
    signed = write(tmp_path / "signed", DEEP.astype("i2") - 999, "{}.tif")
    expected = Image.fromarray(DEEP[4].astype("f4") - 999).resize((24, 16), Image.Resampling.BILINEAR)
    assert_array_equal(va.VideoArray(signed, width=24)[4], np.round(expected).astype("i2"), strict=True)
    with pytest.raises(ValueError, match=r"int16.*Leave format out"):
        va.VideoArray(signed, format="gray")


@pytest.mark.parametrize("odd", [GRAY[7, :20], DEEP[7], RGB[7]])
def test_another_size_or_dtype_names_its_file(tmp_path, odd):
    write(tmp_path, [*GRAY[:7], odd, *GRAY[8:]])
    with pytest.raises(va.VideoError, match=r"frame 7\.png: its frames are .*height=, width= and format="):
        va.VideoArray(tmp_path)[:]
    assert va.VideoArray(tmp_path, height=8, width=8, format="gray")[:].shape == (12, 8, 8)


def test_a_stack_among_single_images_loses_no_page(tmp_path):
    write(tmp_path, DEEP[:3] // 999, "{}.tif")
    tifffile.imwrite(tmp_path / "3.tif", DEEP[3:5] // 999)
    assert_array_equal(va.VideoArray(tmp_path)[:], DEEP[:5] // 999)
    tifffile.imwrite(tmp_path / "3.tif", DEEP[3:5] // 999, compression="zlib")  # too small to stand out
    with pytest.raises(va.VideoError, match=r"3\.tif: it has several frames"):
        va.VideoArray(tmp_path)[:]


def test_gaps_are_fine_but_strays_and_several_series_are_not(tmp_path, clip):
    write(tmp_path, RGB[:5], "img{:03}.png", [7, 8, 90, 415, 1200])
    assert_array_equal(va.VideoArray(tmp_path)[:], RGB[:5])
    for stray in ("img007 - Copy.png", "background.png", "img007.jpg", "mask008.png"):
        Image.fromarray(RGB[0]).save(tmp_path / stray)
        with pytest.raises(ValueError, match=f"not one recording.*{stray}"):
            va.VideoArray(tmp_path)
        (tmp_path / stray).unlink()
    shutil.copy(clip, tmp_path)
    assert len(va.VideoArray(tmp_path)) == 120


@pytest.mark.parametrize("name", ["{}.png", "{}.tif"])
def test_opening_reads_one_file_and_a_frame_costs_one(tmp_path, reads, name):
    write(tmp_path, np.tile(GRAY, (30, 1, 1)), name)
    video = va.VideoArray(tmp_path)
    assert len(video) == 360 and set(reads) == {name.format(0)}
    reads.clear()
    assert_array_equal(video[200], GRAY[8])
    assert_array_equal((video.to_dask() // 2)[301].compute(), GRAY[1] // 2)
    assert reads == [name.format(200), name.format(301)]


@pytest.mark.parametrize("name", ["{}.png", "{}.jpg", "{}.bmp", "{}.tif"])
@pytest.mark.parametrize("lenient", [False, True])
def test_a_damaged_image_follows_errors(tmp_path, monkeypatch, name, lenient):
    paths = write(tmp_path, RGB, name)
    expected = va.VideoArray(paths)[:]
    paths[0].write_bytes(b"")
    paths[5].write_bytes(paths[5].read_bytes()[: paths[5].stat().st_size * 3 // 4])
    expected[[0, 5]] = 0
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)  # as many training scripts set it
    with pytest.warns(va.DecodeWarning, match=f"{paths[0].name}|{paths[5].name}"):
        assert_array_equal(va.VideoArray(tmp_path)[:], expected)
    with pytest.raises(va.DecodeError, match=paths[5].name):
        va.VideoArray(tmp_path, errors="raise")[1:]
    assert va.VideoArray(tmp_path).check(progress=False).missing.tolist() == [0, 5]


def test_one_wrong_byte_in_a_png_is_damage(tmp_path):
    paths = write(tmp_path, RGB)
    data = bytearray(paths[3].read_bytes())
    data[data.index(b"IDAT") + 2000] ^= 1
    paths[3].write_bytes(data)
    assert va.VideoArray(tmp_path).check(progress=False).damaged.tolist() == [3]


def test_an_image_that_changes_after_opening_is_not_mixed_in(tmp_path):
    paths = write(tmp_path, RGB, "{}.bmp")
    saved = pickle.dumps(video := va.VideoArray(tmp_path))
    Image.fromarray(RGB[0]).save(paths[5])
    os.utime(paths[5], (1, 1))
    for array in (video, pickle.loads(saved)):
        with pytest.raises(va.VideoError, match="changed after it was opened"):
            array[5]
    assert video.to_dask().name != va.imread(tmp_path).name


def test_stores_know_a_copy_from_other_images(tmp_path):
    def job(name):
        return va.map_frames(means, tmp_path / name, tmp_path / "a.zarr", resume=True, progress=False)

    write(tmp_path / "a", RGB, "{}.bmp")
    write(tmp_path / "copy", RGB, "{}.bmp")
    write(tmp_path / "other", other := RGB[[0, 1, 2, 3, 5, 4, *range(6, 12)]], "{}.bmp")
    assert job("a").equals(job("copy"))
    with pytest.raises(ValueError, match="another video"):
        job("other")
    assert_array_equal(va.VideoArray(tmp_path / "a", frame_cache=True)[:], RGB)
    with pytest.warns(RuntimeWarning, match="another version"):
        assert_array_equal(va.VideoArray(tmp_path / "other", frame_cache=True)[:], other)


def test_a_warm_cache_reads_no_image(tmp_path, reads):
    write(tmp_path / "a", RGB)
    va.VideoArray(tmp_path / "a", frame_cache=tmp_path / "cache.zarr")[:]
    video = va.VideoArray(tmp_path / "a", frame_cache=tmp_path / "cache.zarr")
    reads.clear()
    assert_array_equal(video[:], RGB)
    assert not reads


def test_a_folder_is_one_video_of_a_job_and_of_a_training_set(tmp_path):
    write(tmp_path / "a", RGB[:7])
    write(tmp_path / "b", RGB[7:], "{}.tif")
    for sources in ([tmp_path / "a", tmp_path / "b"], tmp_path / "*" / "*"):
        found = va.map_videos(means, sources, progress=False)
        assert found.sizes["video"] == 2 and found["frame"].values.tolist() == [*range(7), *range(5)]
        assert_allclose(found["result"], means(RGB))
    item = va.Clips([tmp_path / "a", tmp_path / "b"], clip=(2, 2))[1]
    assert_array_equal(item["pixels"], RGB[7 + item["frames"]])


def test_on_a_cluster_each_row_knows_its_file(tmp_path):
    paths = write(tmp_path / "a", RGB)

    def named(batch, *, source):
        return {"mean": means(batch), "name": [os.path.basename(name) for name in source]}

    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None):
        found = va.map_frames(named, tmp_path / "a", tmp_path / "a.zarr", batch_size=2, progress=False)
        assert_array_equal(va.imread(tmp_path / "a", chunks=5)[4:].compute(), RGB[4:])
    assert found["name"].values.tolist() == [path.name for path in paths]
    assert_allclose(found["mean"], means(RGB))


def test_in_a_bucket(tmp_path, s3):
    for path in write(tmp_path, frames := np.tile(GRAY, (6, 1, 1))):
        s3.filesystem.pipe_file(f"{s3.root}/images/{path.name}", path.read_bytes())
    s3.log.clear()
    video = va.VideoArray(f"{s3.root}/images", storage_options=s3.options)
    assert len(s3.log) < 10
    assert_array_equal(pickle.loads(pickle.dumps(video))[:], frames)


def test_a_web_server_may_replace_an_image_between_two_jobs(tmp_path):
    paths = write(tmp_path, RGB, "{}.bmp")
    with servers.serve(tmp_path) as server:
        urls = [server.url(path.name) for path in paths]
        assert len(va.VideoArray(urls)) == 12 and server.requests == 1
        first = va.map_frames(means, urls, tmp_path / "a.zarr", progress=False)
        assert first.equals(va.map_frames(means, urls, tmp_path / "a.zarr", resume=True, progress=False))
        Image.fromarray(RGB[0]).save(paths[5])
        with pytest.raises(ValueError, match="another video"):
            va.map_frames(means, urls, tmp_path / "a.zarr", resume=True, progress=False)


def test_images_become_a_video(tmp_path):
    frames = np.stack([clips.draw(number) for number in range(9)])
    write(tmp_path / "a", frames)
    times = np.arange(9) / 4
    va.imwrite(
        tmp_path / "a.mkv", va.VideoArray(tmp_path / "a", timestamps=times), lossless=True, progress=False
    )
    assert_array_equal(clips.play(tmp_path / "a.mkv"), frames)
    assert_allclose(va.VideoArray(tmp_path / "a.mkv").times, times)
    with pytest.raises(ValueError, match="would destroy"):
        os.link(tmp_path / "a" / "frame 4.png", tmp_path / "link.mp4")
        va.imwrite(tmp_path / "link.mp4", tmp_path / "a", overwrite=True)


def test_the_command_the_card_and_the_player(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = np.stack([clips.draw(number)[..., 0] for number in range(9)]).astype("f4") / 100 - 1
    paths = write(tmp_path / "a", frames, "{}.tif")
    assert hooks.run_command(["info", "a", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dtype"] == "float32"
    for command in ("clip a a.mp4", "demo a", "index a", "cache a", "check a"):
        assert hooks.run_command(command.split()) == 0
    assert np.corrcoef(va.VideoArray("a.mp4", format="gray")[:].ravel(), frames.ravel())[0, 1] > 0.99
    assert sorted(os.listdir("a")) == sorted(path.name for path in paths)
    assert va.VideoArray("a")._repr_html_().count("<img") == 6
    assert "9 frames" in repr(va.show("a"))
    paths[4].write_bytes(b"II*\0")
    capsys.readouterr()
    assert hooks.run_command(["check", "a"]) == 1
    assert [line for line in capsys.readouterr().out.splitlines() if ".tif" in line] == [
        f"  {paths[4]}: 1 frame, damaged"
    ]


@pytest.mark.parametrize("frames", [RGB // 128 * 200, GRAY // 64, GRAY.astype("u2") // 64 * 999, GRAY > 99])
def test_the_transparent_colour_of_a_png(tmp_path, frames):
    clear = frames[0, 0, 0].astype(int).tolist()
    paths = [tmp_path / f"{number}.png" for number in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        Image.fromarray(frame).save(path, transparency=tuple(clear) if frames.ndim == 4 else clear)
    is_opaque = (frames != clear).reshape(*frames.shape[:3], -1).any(axis=-1)
    found = va.VideoArray(paths, format="rgba")[:]
    assert_array_equal(found[..., 3], is_opaque * 255)
    assert_array_equal(found[..., :3], va.VideoArray(paths, format="rgb24")[:])
    assert va.VideoArray(paths).shape == frames.shape


@pytest.mark.parametrize("name", ["{}.png", "img_{:06}.png", "2024-05-01_{:04}_left.png", "t1.{}.png"])
def test_hundreds_of_images_are_in_the_order_of_their_counter(tmp_path, name):
    numbers = [*range(5, 300), 1000, 1002]
    paths = write(tmp_path, GRAY[:1, :2, :2].repeat(len(numbers), 0), name, numbers)
    assert [segment.source for segment in va.VideoArray(tmp_path).segments] == list(map(str, paths))
    shutil.copy(paths[0], tmp_path / name.replace("{", "0{").format(5))
    with pytest.raises(ValueError, match="same number"):
        va.VideoArray(tmp_path)


def test_hundreds_of_wells_are_no_recording(tmp_path):
    write(tmp_path, GRAY[:1, :2, :2].repeat(384, 0), "well{}.png")
    with pytest.raises(ValueError, match="not one recording"):
        va.VideoArray(tmp_path)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_frames_over_the_limit_are_the_fault_of_the_file_or_of_the_options(suffix, tmp_path):
    path = tmp_path / f"image.{suffix}"
    Image.fromarray(GRAY[0]).save(path)
    with (
        dask.config.set({"videoarray.max-pixels": 32 * 48 - 1}),
        pytest.raises(va.VideoError, match="frames of 32 x 48 are over the limit of 1535 pixels"),
    ):
        va.VideoArray(path)
    with dask.config.set({"videoarray.max-pixels": 32 * 48}):
        assert va.VideoArray(path).shape == (1, 32, 48)
        with pytest.raises(ValueError, match="frames of 64 x 96 are over the limit of 1536 pixels"):
            va.VideoArray(path, height=64)
