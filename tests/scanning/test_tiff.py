"""A TIFF stack gives the values that tifffile gives, or is refused for what it is."""

import pickle
import shutil
import struct
import subprocess
import sys
import zlib

import hooks
import numpy as np
import pytest
import servers
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

import videoarray as va

STACK = np.random.default_rng(0).integers(0, 4096, (12, 32, 48)).astype("u2")
RGB = np.stack([STACK, STACK // 2, STACK // 3], axis=-1)
COLOUR = {"photometric": "rgb"}


def page_by_page(path, frames, **options):
    """With a directory after each page, as cameras write them."""
    with tifffile.TiffWriter(path, bigtiff=options.pop("bigtiff", False)) as file:
        for frame in frames:
            file.write(frame, **{"metadata": None} | options)
    return path


def assert_reads(source, expected):
    video = va.VideoArray(source)
    assert_array_equal(video[:], expected, strict=True)
    assert_array_equal(video[len(video) // 2], expected[len(video) // 2], strict=True)
    assert_array_equal(list(video), expected)
    assert_array_equal(video.to_dask(5)[::-2, 3:].compute(), expected[::-2, 3:], strict=True)
    assert video.check(progress=False).ok
    return video


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8", "?"])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib", "byteorder": ">"}])
def test_values_keep_their_dtype(tmp_path, dtype, options):
    stack = STACK > 2000 if dtype == "?" else (STACK.astype("i2") - 2000).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stack, **options)
    assert_reads(tmp_path / "a.tif", stack)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (STACK, {"bigtiff": True}),
        (STACK, {"tile": (16, 32)}),
        (STACK, {"rowsperstrip": 5}),
        (STACK, {"compression": "lzw", "predictor": 2}),
        (STACK, {"compression": "zstd"}),
        (STACK, {"bitspersample": 12}),
        (STACK, {"metadata": None}),
        (STACK, {"truncate": True}),
        (STACK, {"imagej": True}),
        (STACK, {"imagej": True, "compression": "zlib"}),
        (STACK, {"imagej": True, "truncate": True, "byteorder": ">"}),  # as ImageJ writes past 4 GB
        (STACK, {"ome": True, "metadata": {"axes": "TYX"}}),
        (STACK, {"ome": True, "metadata": {"axes": "TYX"}, "compression": "zlib"}),
        (STACK, {"imagej": True, "metadata": {"axes": "ZYX"}}),  # as ImageJ calls the frames of any stack
        (STACK, {"photometric": "miniswhite"}),
        (STACK[:, None], {}),
        (STACK[:1], {}),
        (STACK.astype("u1"), {"colormap": np.zeros((3, 256), "u2")}),
        (RGB, COLOUR),
        (RGB.astype("f4"), COLOUR),
        (RGB.astype("u1"), {"imagej": True}),
        (RGB.astype("u1"), {"ome": True, "metadata": {"axes": "TYXS"}}),
    ],
)
def test_layouts(tmp_path, pixels, options):
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, **options)
    assert_reads(path, pixels[:, 0] if pixels.shape[1] == 1 else pixels)
    assert_array_equal(va.VideoArray(path.read_bytes())[-1], pixels[-1].squeeze())


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"truncate": True}])
def test_colours_in_planes(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(RGB, 3, 1), planarconfig="separate", **COLOUR, **options)
    assert_reads(tmp_path / "a.tif", RGB)


def test_jpeg_pages_are_rgb(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", (RGB >> 4).astype("u1"), compression="jpeg")
    assert_reads(path, tifffile.imread(path))


@pytest.mark.parametrize("options", [{}, {"metadata": {}}, {"bigtiff": True, "compression": "zlib"}])
def test_pages_that_were_written_one_by_one(tmp_path, options):
    assert_reads(page_by_page(tmp_path / "a.tif", STACK, **options), STACK)


@pytest.mark.parametrize("options", [{}, {"truncate": True}])
def test_stacks_that_were_appended(tmp_path, options):
    for part in (STACK[:7], STACK[7:]):
        tifffile.imwrite(tmp_path / "a.tif", part, append=True, **options)
    assert_reads(tmp_path / "a.tif", STACK)


def test_pillows_stack_and_a_preview_page(tmp_path):
    first, *rest = map(Image.fromarray, STACK)
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=rest, compression="tiff_lzw")
    assert_reads(path, STACK)
    with tifffile.TiffWriter(path := tmp_path / "b.tif") as file:
        file.write(STACK)
        file.write(STACK[0, ::4, ::4], subfiletype=1)
    assert_reads(path, STACK)


def test_imagej_past_4_gb(tmp_path, counts):
    shape = (2100, 1024, 1024)  # of a sparse file
    pixels = tifffile.memmap(path := tmp_path / "a.tif", shape=shape, dtype=">u2", imagej=True, truncate=True)
    pixels[-1, :32, :48] = STACK[0]
    pixels.flush()
    del pixels
    video = va.VideoArray(path)
    assert video.shape == shape and sum(counts.bytes) < 3 * 2**20
    assert_array_equal(video[-1, :32, :48], STACK[0])
    path.unlink()


@pytest.mark.parametrize(
    ("options", "step", "is_repaired"),
    [
        ({"imagej": True, "metadata": {"axes": "TYX", "finterval": 0.2}}, 0.2, False),
        ({"imagej": True, "metadata": {"axes": "TYX", "finterval": 50, "tunit": "ms"}}, 0.05, False),
        ({"imagej": True, "metadata": {"axes": "TYX", "fps": 10}}, 0.1, True),
        ({"imagej": True, "metadata": {"axes": "TYX", "finterval": 2, "tunit": "frame"}}, 0.04, True),
        (
            {"ome": True, "metadata": {"axes": "TYX", "TimeIncrement": 2, "TimeIncrementUnit": "min"}},
            120,
            False,
        ),
        (
            {"ome": True, "metadata": {"axes": "TYX", "Plane": {"DeltaT": [3 + t / 2 for t in range(12)]}}},
            0.5,
            False,
        ),
        ({}, 0.04, True),
    ],
)
def test_times_are_the_files_or_are_called_made_up(tmp_path, options, step, is_repaired):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, **options)
    video = va.VideoArray(path)
    assert_allclose(video.times, np.arange(12) * step)
    assert video.info.times_repaired == is_repaired and video.fps == pytest.approx(1 / step)
    assert va.map_frames(len_of, video, progress=False).attrs["times_repaired"] == is_repaired
    assert va.map_videos(len_of, [path], progress=False)["times_repaired"].values.tolist() == [is_repaired]
    assert not va.VideoArray(path, timestamps=np.arange(12.0)).info.times_repaired


def len_of(batch):
    return np.ones(len(batch))


@pytest.mark.parametrize(
    ("pixels", "options", "words"),
    [
        (STACK.reshape(6, 2, 32, 48), {"compression": "zlib"}, r"Q \(unnamed, 6\) and Q"),
        (STACK, {"volumetric": True}, "ZYX"),
        (RGB[..., :2], {"photometric": "minisblack", "planarconfig": "contig"}, "YXS"),
        (STACK.astype("c8"), {}, "complex64"),
    ],
)
def test_what_is_no_row_of_frames_is_refused_with_its_axes(tmp_path, pixels, options, words):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    with pytest.raises(va.VideoError, match=f"a.tif.*{words}.*tifffile"):
        va.VideoArray(tmp_path / "a.tif")


def test_a_description_of_the_users_own_and_a_time_that_repeats(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK, description='{"roi": {"shape": [20, 30]}}', metadata=None)
    assert_reads(tmp_path / "a.tif", STACK)
    said = {"axes": "TYX", "TimeIncrement": 0.1, "Plane": {"DeltaT": [0, 0.1, 0.1, 4, 9, 10]}}
    tifffile.imwrite(tmp_path / "b.ome.tif", STACK[:6], metadata=said)
    video = va.VideoArray(tmp_path / "b.ome.tif")
    assert video.info.times_repaired and video.times[3:] == pytest.approx([4, 9, 10])


@pytest.mark.parametrize("odd", [STACK[0, :16], STACK[0].astype("i2")])
def test_a_page_that_differs_from_the_others_is_refused(tmp_path, odd):
    with pytest.raises(va.VideoError, match=r"a\.tif: it has a page of"):
        va.VideoArray(page_by_page(tmp_path / "a.tif", [*STACK[:9], odd, *STACK[9:]]))


def test_a_compression_that_needs_imagecodecs_names_the_extra(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "lzw.tif", STACK, compression="lzw")
    tifffile.imwrite(tmp_path / "deflate.tif", STACK, compression="zlib")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(va.VideoError, match=r"lzw.*videoarray\[tiff\]"):
        va.VideoArray(tmp_path / "lzw.tif")
    assert len(va.VideoArray(tmp_path / "deflate.tif")) == 12


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"compression": "zlib"}, None])
def test_a_stack_that_is_cut_short_gives_its_whole_pages(tmp_path, options):
    path = tmp_path / "a.tif"
    page_by_page(path, STACK) if options is None else tifffile.imwrite(path, STACK, **options)
    with tifffile.TiffFile(path) as file:
        cut = file.pages[8].dataoffsets[0] + 10
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.warns(va.DecodeWarning, match="cut short"):
        video = va.VideoArray(path)
    assert_array_equal(video[:], STACK[:8])
    assert not video.check(progress=False).ok


@pytest.mark.parametrize("length", [4, 8, 20, 300])
def test_a_tiff_with_no_whole_page_is_refused(tmp_path, length):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK[0])
    with pytest.raises(va.VideoError, match="cut short"):
        va.VideoArray(path.read_bytes()[:length])


def test_a_damaged_page_follows_errors(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, compression="zlib")
    with tifffile.TiffFile(path) as file, path.open("r+b") as raw:
        raw.seek(file.pages[5].dataoffsets[0] + 100)
        raw.write(bytes(50))
    with pytest.warns(va.DecodeWarning, match="frame 5"):
        frames = va.VideoArray(path)[:]
    assert_array_equal(frames, STACK * (np.arange(12) != 5)[:, None, None])
    with pytest.raises(va.DecodeError):
        va.VideoArray(path, errors="raise")[3:]
    assert va.VideoArray(path).check(progress=False).missing.tolist() == [5]


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}])
def test_a_remote_frame_costs_its_page_and_a_failure_is_no_damage(tmp_path, as_large, pauses, options):
    stack = np.random.default_rng(0).integers(0, 4096, (24, 512, 384), "u2")
    tifffile.imwrite(tmp_path / "a.tif", stack, **options)
    with servers.serve(tmp_path) as server:
        video = va.VideoArray(server.url("a.tif"))
        hooks.go_cold()
        server.reset()
        assert_array_equal(video[17], stack[17])
        assert server.bytes < stack[0].nbytes + 2**18
        server.always = 503
        with pytest.raises(OSError, match="503"):
            video[3]


def test_stacks_are_segments_with_an_index_a_cache_and_a_virtual_store(tmp_path, counts):
    (folder := tmp_path / "rig").mkdir()
    for number, part in enumerate((STACK[:1], STACK[1:7], STACK[7:])):
        tifffile.imwrite(folder / f"Run {9 + number}.TIF", part, photometric="minisblack")
    video = assert_reads(folder, STACK)
    assert video.locate(8) == (str(folder / "Run 11.TIF"), 1)
    assert_array_equal(pickle.loads(pickle.dumps(video))[8], STACK[8])
    assert_array_equal(va.VideoArray(folder, frame_cache=tmp_path / "cache.zarr")[:], STACK)
    assert_array_equal(zarr.open(tmp_path / "cache.zarr")["frames"][:], STACK)
    video.to_virtual_zarr(tmp_path / "virtual.zarr")
    assert_array_equal(zarr.open(tmp_path / "virtual.zarr")["frames"][3:9], STACK[3:9])
    assert len(counts.scans) == 3


def test_a_job_on_a_large_stack_knows_a_copy_from_another_stack(tmp_path, as_large):
    def job(name):
        return va.map_frames(sums, tmp_path / name, tmp_path / "a.zarr", resume=True, progress=False)

    tifffile.imwrite(tmp_path / "a.tif", STACK)
    shutil.copy(tmp_path / "a.tif", tmp_path / "copy.tif")
    (other := STACK.copy())[6, 5, 5] += 1
    tifffile.imwrite(tmp_path / "other.tif", other)
    assert job("a.tif").equals(job("copy.tif"))
    with pytest.raises(ValueError, match="another video"):
        job("other.tif")


def sums(batch):
    return batch.sum(axis=(1, 2))


@pytest.mark.small_files
def test_only_a_stack_of_many_directories_gets_a_saved_index(tmp_path, counts):
    tifffile.imwrite(tmp_path / "short.tif", STACK, compression="zlib")
    page_by_page(tmp_path / "long.tif", np.zeros((2500, 2, 2), "u1"))
    for name, scans in (("short.tif", 2), ("long.tif", 3)):
        assert len(va.VideoArray(tmp_path / name)) == len(va.VideoArray(tmp_path / name))
        assert len(counts.scans) == scans


def test_an_index_that_ffmpeg_made_is_not_used(tmp_path, monkeypatch):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK)
    with monkeypatch.context() as as_released:
        hooks.leave_tiff_to_ffmpeg(as_released)
        assert len(va.VideoArray(path, index=tmp_path / "index.zarr")) == 1
    assert_array_equal(va.VideoArray(path, index=tmp_path / "index.zarr")[:], STACK)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "rowsperstrip": 5}])
@pytest.mark.parametrize("count", [3, 4])
def test_a_few_gray_frames_that_tifffile_saved_as_one_rgb_page(tmp_path, options, count):
    as_planes = {"photometric": "rgb", "planarconfig": "separate", **options}  # its defaults for such shapes
    tifffile.imwrite(tmp_path / "few.tif", STACK[:count], **as_planes)
    assert_reads(tmp_path / "few.tif", STACK[:count])

    (folder := tmp_path / "parts").mkdir()
    tifffile.imwrite(folder / "0.tif", STACK[:-count], **options)
    tifffile.imwrite(folder / "1.tif", STACK[-count:], **as_planes)
    assert_reads(folder, STACK)
    tifffile.imwrite(folder / "0.tif", STACK[-count:], append=True, **as_planes)
    assert_reads(folder / "0.tif", STACK)


def test_rgb_frames_in_planes_are_not_taken_apart(tmp_path):
    planes, as_planes = np.moveaxis(RGB, 3, 1), {"planarconfig": "separate", **COLOUR}
    assert_reads(page_by_page(tmp_path / "a.tif", planes, metadata={}, **as_planes), RGB)
    (folder := tmp_path / "images").mkdir()
    for number, frame in enumerate(planes):
        tifffile.imwrite(folder / f"{number}.tif", frame, **as_planes)
    assert_reads(folder, RGB)


@pytest.mark.parametrize("in_sub_ifd", [True, False])
def test_a_preview_is_not_read_in_place_of_its_image(tmp_path, in_sub_ifd):
    def write(path, frames):
        with tifffile.TiffWriter(path) as file:
            for frame in frames:
                file.write(frame[::4, ::4], subfiletype=1, subifds=int(in_sub_ifd), metadata=None)
                file.write(frame, metadata=None)
        return path

    assert_reads(write(tmp_path / "stack.tif", STACK), STACK)
    assert_reads([write(tmp_path / f"{at}.tif", STACK[at : at + 1]) for at in range(3)], STACK[:3])


def by_pillow(path, mode):
    with Image.open(path) as image:
        return np.stack([np.asarray(page.convert(mode)) for page in ImageSequence.Iterator(image)])


LEVELS = (STACK >> 4).astype("u1")
COLOUR_MAP = np.random.default_rng(1).integers(2**16, size=(3, 256), dtype="u2")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("values", "options"),
    [
        (LEVELS, {"colormap": COLOUR_MAP}),
        (LEVELS, {"photometric": "miniswhite"}),
        (LEVELS > 99, {"photometric": "miniswhite"}),
    ],
)
def test_with_a_format_values_are_shown_as_pillow_shows_them(tmp_path, values, options, compression):
    tifffile.imwrite(path := tmp_path / "a.tif", values, compression=compression, **options)
    images = [tmp_path / f"{number}.tif" for number in range(12)]
    for image, frame in zip(images, values, strict=True):
        tifffile.imwrite(image, frame, compression=compression, **options)
    for source in (path, images):
        for format, mode in (("rgb24", "RGB"), ("gray", "L"), ("rgba", "RGBA")):
            assert_array_equal(va.VideoArray(source, format=format)[:], by_pillow(path, mode), strict=True)
        for format in (None, "luma"):
            assert_array_equal(va.VideoArray(source, format=format)[:], values, strict=True)


def test_each_page_has_its_own_palette_and_few_bits_reach_white(tmp_path):
    first, *rest = (Image.fromarray((frame >> 4).astype("u1")).quantize(40) for frame in RGB)
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=rest)
    assert_array_equal(va.VideoArray(path, format="rgb24")[:], by_pillow(path, "RGB"))
    tifffile.imwrite(path := tmp_path / "b.tif", LEVELS >> 4, bitspersample=4)
    assert_array_equal(va.VideoArray(path, format="gray")[:], by_pillow(path, "L"))
    tifffile.imwrite(path := tmp_path / "c.tif", STACK, photometric="miniswhite")
    assert_array_equal(va.VideoArray(path, format="gray16")[:], 65535 - STACK)


@pytest.mark.parametrize("mode", ["LA", "CMYK"])
def test_gray_with_alpha_and_cmyk(tmp_path, mode):
    samples = np.random.default_rng(2).integers(256, size=(5, 32, 48, len(mode)), dtype="u1")
    first, *rest = (Image.frombytes(mode, (48, 32), frame.tobytes()) for frame in samples)
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=rest)
    assert_reads(path, by_pillow(path, "RGB"))
    assert_array_equal(va.VideoArray(path, format="rgba")[:], by_pillow(path, "RGBA"))
    for number in range(2):
        rest[number].save(tmp_path / f"{number}.tif")
    assert_reads(tmp_path / "[01].tif", by_pillow(path, "RGB")[1:3])


@pytest.mark.parametrize(
    "options", [{"rowsperstrip": 8}, {"rowsperstrip": 8, "predictor": 2}, {"tile": (16, 16)}]
)
@pytest.mark.parametrize("kept", [0, 100])
def test_a_strip_that_is_too_short_is_damage(tmp_path, options, kept):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, compression="zlib", **options)
    with tifffile.TiffFile(path) as file:
        start, size = file.pages[5].dataoffsets[1], file.pages[5].databytecounts[1]
    data = bytearray(path.read_bytes())
    short = zlib.compress(zlib.decompress(data[start : start + size])[:kept])
    data[start : start + size] = short.ljust(size, b"\0")
    path.write_bytes(data)
    assert va.VideoArray(path).check(progress=False).missing.tolist() == [5]


@pytest.mark.parametrize("options", [{"metadata": None}, {"imagej": True}, {"ome": True}, {}])
def test_pages_that_link_in_a_loop_end_there(tmp_path, options):
    frames = np.arange(150, dtype="u1")[:, None, None].repeat(8, 1).repeat(8, 2)
    options = {"metadata": {"axes": "TYX"}} | options
    tifffile.imwrite(path := tmp_path / "a.tif", frames, compression="zlib", **options)
    with tifffile.TiffFile(path) as file, path.open("r+b") as raw:
        back = file.pages[120].offset
        raw.seek(file.pages.next_page_offset)
        raw.write(struct.pack("<I", back))
    with pytest.warns(va.DecodeWarning, match="cut short"):
        assert_array_equal(va.VideoArray(path)[:], frames)


CLAIMS = [
    "ImageJ=1.11a\nimages={0}\nframes={0}\n",
    "ImageJ=1.11a\nimages=1\nframes={0}\nchannels={0}\n",
    '{{"shape": [{0}, 8, 8], "truncated": true}}',
    '<OME><Image><Pixels SizeT="{0}"><TiffData IFD="0" PlaneCount="{0}"/></Pixels></Image></OME>',
    '<OME><Image><Pixels SizeT="{0}" SizeZ="{0}"><TiffData FirstT="{0}"/><TiffData/></Pixels></Image></OME>',
    "state.acq.numberOfZSlices={0}\rstate.acq.numberOfFrames={0}\r",
]


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
def test_a_tiny_file_that_claims_many_frames_takes_little_memory(tmp_path):
    paths = []
    for claim in CLAIMS:
        for count in (9 * 10**7, 10**9, 10**30):
            paths.append(tmp_path / f"{len(paths)}.tif")
            tifffile.imwrite(paths[-1], np.ones((8, 8), "u1"), description=claim.format(count), metadata=None)
    program = """
import resource, sys, psutil, tifffile, videoarray as va
cap = psutil.Process().memory_info().data + 2**27
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in sys.argv[1:]:
    try:
        print(len(va.VideoArray(path)))
    except va.VideoError:
        print("refused")
"""
    said = subprocess.check_output([sys.executable, "-W", "ignore", "-c", program, *paths], text=True).split()
    assert len(said) == len(paths) and set(said) == {"1", "refused"}
