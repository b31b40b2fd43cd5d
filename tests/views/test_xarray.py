import inspect
import pickle

import clips
import dask.config
import numpy as np
import pytest
import xarray as xr

import videoarray as va
from videoarray._apps.xarray_engine import VideoBackend

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
WAYS = {
    "lazy": lambda path: xr.open_dataarray(path, engine="videoarray"),
    "chunked": lambda path: xr.open_dataarray(path, engine="videoarray", chunks={}),
    "to_xarray": lambda path: va.VideoArray(path).to_xarray(),
}


@pytest.fixture(params=WAYS)
def opened(request):
    return WAYS[request.param]


@pytest.fixture(scope="module")
def intra(tmp_path_factory):
    """25 seconds in which every frame is a keyframe, so packets decoded are frames read."""
    return clips.write(tmp_path_factory.mktemp("clip") / "intra.avi", 250, "mpeg4", gop=1, rate=10)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Two segments, with keyframes at 0, 12, 17, 29 and 41."""
    folder = tmp_path_factory.mktemp("uneven")
    clips.write(folder / "0.mp4", 17)
    clips.write(folder / "1.mp4", 31, first=17)
    return folder


def test_a_video_is_a_labelled_array(opened, clip, truth):
    frames = opened(clip)
    assert (frames.name, frames.dims) == ("frames", ("time", "y", "x", "channel"))
    np.testing.assert_allclose(frames.time, np.arange(120) / 30)
    np.testing.assert_array_equal(frames.frame, np.arange(120))
    assert (frames.fps, frames.codec, frames.source) == (30, "h264", str(clip))
    np.testing.assert_array_equal(frames, truth)


def test_the_engine_is_guessed_for_video_extensions(clip, tmp_path):
    (shouted := tmp_path / "CLIP.MP4").write_bytes(clip.read_bytes())
    assert list(xr.open_dataset(shouted)) == ["frames"]
    assert xr.open_dataarray(str(clip)).shape == (120, 48, 64, 3)
    guess = VideoBackend().guess_can_open
    assert all(map(guess, ["s3://bucket/a.mkv", "https://127.0.0.1/a.mp4?signature=x", "why?.avi"]))
    assert not any(map(guess, ["a.nc", "a.mp4.index.zarr", "", b"a.mp4", {"a.mp4": 1}]))


def test_the_engine_takes_every_option(clip, tmp_path):
    options = {
        "format": "gray",
        "height": 24,
        "width": 16,
        "rotate": False,
        "stream": 0,
        "errors": "raise",
        "index": tmp_path / "index.zarr",
        "frame_cache": tmp_path / "frames.zarr",
        "timestamps": 100 + np.arange(120.0),
        "fit": "stretch",
        "recover": False,
        "plane": None,
        "storage_options": {},
    }
    assert {"source", *options} == set(inspect.signature(va.VideoArray).parameters)
    frames = xr.open_dataarray(clip, chunks={}, **options)
    assert (frames.dims, frames.shape) == (("time", "y", "x"), (120, 24, 16))
    assert options["index"].exists()
    assert options["frame_cache"].exists()
    expected = va.VideoArray(clip, format="gray", height=24, width=16)[7]
    np.testing.assert_array_equal(frames.sel(time=107), expected)
    with pytest.raises(ValueError, match="format must be one of"):
        xr.open_dataset(clip, format="grey")
    with pytest.raises(ValueError, match="stream must be"):
        xr.open_dataset(clip, stream=1)


def test_opening_and_showing_read_no_frames(opened, intra, counts):
    va.VideoArray(intra)
    counts.packets.clear()
    frames = opened(intra)
    assert "250" in repr(frames)
    assert "250" in frames._repr_html_()
    assert not counts.packets


@pytest.mark.parametrize(
    ("labels", "expected"),
    [({"time": 12.52, "method": "nearest"}, [125]), ({"time": slice(10, 20)}, list(range(100, 201)))],
    ids=["nearest", "slice"],
)
def test_selecting_by_time_reads_only_those_frames(opened, intra, counts, labels, expected):
    chosen = opened(intra).sel(**labels)
    counts.packets.clear()
    assert clips.numbers_of(chosen.compute().values.reshape(-1, 48, 64, 3)) == expected
    assert len(expected) <= len(counts.packets) <= len(expected) + 2


@pytest.mark.parametrize("way", ["lazy", "to_xarray"])
def test_a_list_of_times_reads_only_those_frames(way, intra, counts):
    chosen = WAYS[way](intra).sel(time=[24, 0.5, 13, 0.5], method="nearest")
    counts.packets.clear()
    assert clips.numbers_of(chosen.values) == [240, 5, 130, 5]
    assert 3 <= len(counts.packets) <= 5


def test_any_isel_matches_numpy(opened, clip, truth):
    frames, random = opened(clip), np.random.default_rng(6)
    expected = frames.copy(data=truth)

    def indexer(size):
        start, stop = sorted(random.integers(size + 1, size=2).tolist())
        some = random.integers(-size, size, 3)
        return [
            int(some[0]),
            some,
            slice(None),
            slice(start, stop),
            slice(None, None, -2),
            random.random(size) < 0.5,
            xr.DataArray(some, dims="point"),
        ][random.integers(7)]

    for _ in range(40):
        key = {name: indexer(size) for name, size in frames.sizes.items()}
        xr.testing.assert_equal(frames.isel(key).compute(), expected.isel(key))


def test_lists_select_along_their_own_dimensions(opened, clip, truth):
    frames = opened(clip)
    np.testing.assert_array_equal(frames.isel(time=5, channel=[2, 1, 0]), truth[5, ..., ::-1])
    np.testing.assert_array_equal(frames.isel(time=[3, 9], y=[0, 40]), truth[[3, 9]][:, [0, 40]])


def test_chunks_follow_the_keyframes(uneven):
    assert xr.open_dataarray(uneven, engine="videoarray").chunks is None
    with dask.config.set({"array.chunk-size": 12 * 48 * 64 * 3}):
        frames = xr.open_dataarray(uneven, engine="videoarray", chunks={})
    assert frames.chunks == ((12, 5, 12, 12, 7), (48,), (64,), (3,))
    assert va.VideoArray(uneven).to_xarray("gop").chunks == frames.chunks
    assert clips.numbers_of(frames.values) == list(range(48))


def test_a_list_of_segments_opens(uneven):
    frames = xr.open_dataarray([uneven / "1.mp4", uneven / "0.mp4"], engine="videoarray", chunks={})
    assert clips.numbers_of(frames[30:32].values) == [47, 0]


def test_it_writes_to_zarr_with_its_attributes(opened, clip, tmp_path):
    frames = opened(clip)
    frames.to_zarr(tmp_path / "copy.zarr")
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "copy.zarr")["frames"], frames)


def test_uneven_chunks_write_to_zarr_in_both_documented_ways(uneven, tmp_path):
    frames = va.VideoArray(uneven).to_xarray("gop")
    frames.to_zarr(tmp_path / "single.zarr", encoding={"frames": {"chunks": (1, *frames.shape[1:])}})
    frames.chunk(time=10).to_zarr(tmp_path / "even.zarr")
    for name in ("single.zarr", "even.zarr"):
        xr.testing.assert_identical(xr.open_zarr(tmp_path / name)["frames"], frames)


def test_a_pickled_array_reads_without_a_scan(opened, clip, truth, counts):
    frames = opened(clip)
    counts.scans.clear()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(frames))[50], truth[50])
    assert not counts.scans


def test_drop_variables_and_close(clip, truth):
    with xr.open_dataset(clip, drop_variables="frame") as dataset:
        assert set(dataset.variables) == {"frames", "time"}
    np.testing.assert_array_equal(dataset.frames[3], truth[3])


@pytest.mark.parametrize("way", ["lazy", "to_xarray"])
def test_values_that_cannot_fit_are_a_quick_error(way, clip, counts):
    frames = WAYS[way](clip)
    counts.packets.clear()
    with dask.config.set({"videoarray.max-read": "100KiB"}), pytest.raises(MemoryError, match=r"1\.05 MiB"):
        np.asarray(frames)
    assert not counts.packets


def test_it_mixes_with_plain_dask_arrays_in_one_dataset(clip, truth):
    frames = va.VideoArray(clip).to_xarray()
    both = xr.Dataset({"ours": frames.max("channel"), "plain": xr.DataArray(np.arange(9)).chunk(3)}).compute()
    assert np.array_equal(both["ours"], truth.max(axis=-1))
