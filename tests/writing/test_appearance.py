"""What `imwrite` writes looks like what it was given: colours, depth, the shape of pixels, and time."""

import os
from fractions import Fraction

import av
import clips
import hooks
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import videoarray as va

Y, X = np.mgrid[:48, :64]
RAMP = np.stack([40 + 2 * X, 60 + 3 * Y, 200 - 2 * X], axis=-1).astype("u1")
PQ = {"color_primaries": 9, "color_trc": 16, "colorspace": 9, "color_range": 1}
MASTERING = (
    "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=900,400"
)
TELLS_SITING = hasattr(av.VideoFrame, "chroma_location")


def write(path, frames, **options):
    va.imwrite(path, frames, progress=False, **options)
    return path


def source(path, pix_fmt="yuv420p", codec="libx264", options=None, count=6, turn=0, **fields):
    """A smooth ramp that brightens from frame to frame, with these fields set on its encoder."""
    with av.open(str(path), "w") as out:
        stream = out.add_stream(codec, 10, options or ({"qp": "0"} if codec == "libx264" else {}))
        context = stream.codec_context
        context.height, context.width, context.pix_fmt, context.gop_size = 48, 64, pix_fmt, 3
        for name, value in fields.items():
            setattr(context, name, value)
        if turn:
            stream.set_display_rotation(turn)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(RAMP + 8 * number).reformat(format=pix_fmt)
            frame.pts, frame.time_base = number, Fraction(1, 10)
            for name in fields.keys() & PQ.keys():
                setattr(frame, name, fields[name])
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return path


def pictures(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def planes(path):
    """Each picture's three planes, without the padding of their rows."""
    return [
        [
            np.frombuffer(plane, "u1" if picture.format.components[0].bits == 8 else "<u2")
            .reshape(plane.height, -1)[:, : plane.width]
            .tolist()
            for plane in picture.planes
        ]
        for picture in pictures(path)
    ]


def assert_alike(found, expected, levels=2.5):
    assert found.shape == expected.shape and np.abs(found.astype(int) - expected).mean() < levels


@pytest.fixture(scope="module")
def ramp(tmp_path_factory):
    return source(tmp_path_factory.mktemp("ramp") / "ramp.mp4")


@pytest.fixture(scope="module")
def hdr(tmp_path_factory):
    options = {"x265-params": f"log-level=none:pools=none:qp=4:{MASTERING}"}
    return source(tmp_path_factory.mktemp("hdr") / "hdr.mp4", "yuv420p10le", "libx265", options, **PQ)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return source(tmp_path_factory.mktemp("wide") / "wide.mp4", sample_aspect_ratio=Fraction(2))


@pytest.mark.parametrize(
    ("of_bgr", "of_rgb"),
    [
        (lambda x: x, None),
        (lambda x: x[::2, 4:20, 8:40], None),
        (lambda x: x // 2, None),
        (lambda x: np.where(x.max(axis=-1, keepdims=True) > 150, x, 0).astype("u1"), None),
        (lambda x: np.concatenate([x, x // 2], axis=2), None),
        (lambda x: x.swapaxes(1, 2), None),
        (lambda x: va.apply(np.copy, x), None),
        (lambda x: np.stack([x[..., 0], x[..., 1] // 2, x[..., 2]], axis=-1), None),
        (lambda x: np.concatenate([x, x[..., 1:2]], axis=-1), None),
        (lambda x: x[..., ::-1], lambda x: x),
        (lambda x: x[..., [2, 1, 0]] // 2, lambda x: x // 2),
        (lambda x: x[..., ::-1][:, 2:, :, ::-1], lambda x: x[:, 2:]),
        (lambda x: np.stack([x[..., 2], x[..., 1], x[..., 0]], axis=-1), lambda x: x),
        (lambda x: x[..., 0], lambda x: x[..., 2]),
    ],
)
def test_bgr_is_written_in_its_colours(ramp, tmp_path, of_bgr, of_rgb):
    expected = (of_rgb or of_bgr)(va.imread(ramp)).compute()
    path = write(tmp_path / "a.mkv", of_bgr(va.imread(ramp, format="bgr24")), lossless=True)
    assert_array_equal(
        va.VideoArray(path, format="rgba" if expected.shape[3:] == (4,) else None)[:], expected
    )


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.avi", "a.gif"])
def test_bgr_in_each_container(ramp, tmp_path, name):
    path = write(tmp_path / name, va.VideoArray(ramp, format="bgr24"))
    assert_alike(va.VideoArray(path)[:], va.VideoArray(ramp)[:], 4)


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *[(f"a.{extension}", None) for extension in ("mp4", "webm", "avi", "gif")],
        *[("a.mov", codec) for codec in ("hevc", "mjpeg", "rawvideo")],
        *[("a.mkv", codec) for codec in ("vp8", "ffv1", "huffyuv")],
    ],
)
def test_gray_and_white_stay_neutral(tmp_path, name, codec, channels):
    levels = np.array([0, 128, 255], "u1")
    frames = np.broadcast_to(levels.reshape(3, 1, 1, *[1] * len(channels)), (3, 64, 64, *channels))
    found = va.VideoArray(write(tmp_path / name, frames, fps=10, codec=codec, gop=1), format="rgb24")[:, 9, 9]
    assert_allclose(found[:, 1], levels, atol=1)
    assert not np.ptp(found, axis=1).any()


def test_gray_and_white_are_at_their_levels_in_ten_bits(tmp_path):
    frames = np.broadcast_to(np.array([0, 255], "u1")[:, None, None], (2, 16, 16))
    found = planes(write(tmp_path / "a.mov", frames, fps=10, codec="prores"))
    assert [[plane[4][4] for plane in picture] for picture in found] == [[64, 512, 512], [940, 512, 512]]


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv422p"])
def test_a_selection_goes_from_its_planes_to_the_encoder(tmp_path, pix_fmt):
    given = source(tmp_path / "in.mp4", pix_fmt)
    order = [4, 1, 1, 5]
    found = planes(write(tmp_path / "a.mp4", va.imread(given)[order][:, 4:20, 8:40], crf=0, fps=10))
    for ours, theirs in zip(found, [planes(given)[at] for at in order], strict=True):
        assert_array_equal(ours[0], np.array(theirs[0])[4:20, 8:40])
        chroma = np.array(theirs[1:])[:, :, 4:20]
        assert_allclose(ours[1:], chroma.reshape(2, 24, -1, 16).mean(axis=2)[:, 2:10], atol=0.5)


def test_rewriting_keeps_the_brightness(tmp_path):
    path = first = write(tmp_path / "0.mp4", [RAMP] * 3, fps=10)
    for turn in range(5):
        path = write(tmp_path / f"{turn + 1}.mp4", va.imread(path))
    assert (
        abs(va.VideoArray(path, format="luma")[:].mean() - va.VideoArray(first, format="luma")[:].mean())
        < 0.5
    )


SOURCES = {
    "untagged": {},
    "bt709": {"colorspace": 1, "color_range": 1},
    "full range": {"colorspace": 1, "color_range": 2},
    "jpeg": {"pix_fmt": "yuvj422p", "codec": "mjpeg", "options": {"qmax": "2"}},
    "ten bits": {"pix_fmt": "yuv444p10le", "colorspace": 9},
    "packed": {"pix_fmt": "uyvy422", "codec": "rawvideo"},
    "turned": {"turn": 90},
}


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", None), ("a.avi", None), ("a.mov", "mjpeg"), ("a.mov", "prores")]
)
@pytest.mark.parametrize("kind", SOURCES)
def test_planes_keep_their_colours_in_any_matrix_range_and_depth(tmp_path, kind, name, codec):
    video = va.VideoArray(source(tmp_path / "in.mov", **SOURCES[kind]))
    assert_alike(va.VideoArray(write(tmp_path / name, video, codec=codec))[:], video[:], 3)


@pytest.mark.parametrize(
    "options", [{"width": 24}, {"height": 64, "width": 64, "fit": "pad"}, {"rotate": False}]
)
def test_planes_are_scaled_fitted_and_turned_as_frames_are(tmp_path, options):
    x = va.imread(source(tmp_path / "in.mov", turn=270), **options)
    for at, frames in enumerate((x, x[::-1, 1:-1, ::-1].swapaxes(1, 2))):
        found = va.VideoArray(write(tmp_path / f"{at}.mp4", frames, fps=10, crf=0))[:]
        assert_alike(found, frames.compute(), 4)


def test_segments_whose_colours_are_coded_differently(tmp_path):
    kinds = [SOURCES["bt709"], SOURCES["jpeg"], SOURCES["ten bits"], {"pix_fmt": "rgb24", "codec": "png"}]
    video = va.VideoArray([source(tmp_path / f"{at}.mov", **kind) for at, kind in enumerate(kinds)])
    found = va.VideoArray(write(tmp_path / "a.mp4", video, crf=0))
    for at in range(0, 24, 6):
        assert_alike(found[at], video[at])
    assert_array_equal(va.VideoArray(write(tmp_path / "a.mkv", video, lossless=True))[:], video[:])


def test_a_missing_frame_is_black(clip, tmp_path):
    (path := tmp_path / "bad.mp4").write_bytes(clip.read_bytes())
    clips.overwrite(path, *clips.packet_spans(clip)[49])
    missing = va.VideoArray(path).check(progress=False).missing
    with pytest.warns(va.DecodeWarning):
        write(tmp_path / "a.mp4", path, crf=0)
    assert len(missing) and not va.VideoArray(tmp_path / "a.mp4")[missing].any()


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", None), ("a.mkv", "hevc"), ("a.webm", None), ("a.mov", "prores")]
)
def test_hdr_keeps_its_tags_and_its_depth(hdr, tmp_path, name, codec):
    path = write(tmp_path / name, va.imread(hdr)[1:], codec=codec)
    picture, given = pictures(path)[0], pictures(hdr)[0]
    assert {tag: getattr(picture, tag) for tag in PQ} == PQ and picture.format.components[0].bits == 10
    assert_alike(va.VideoArray(path, format="luma")[:], va.VideoArray(hdr, format="luma")[1:], 8)
    if codec != "prores":
        assert bytes(picture.side_data["CONTENT_LIGHT_LEVEL"]) == bytes(
            given.side_data["CONTENT_LIGHT_LEVEL"]
        )
        ours, theirs = (
            np.frombuffer(bytes(own.side_data["MASTERING_DISPLAY_METADATA"]), "i4", 20).reshape(10, 2)
            for own in (picture, given)
        )
        assert_allclose(ours[:, 0] / ours[:, 1], theirs[:, 0] / theirs[:, 1], atol=1e-4)


@pytest.mark.parametrize(("name", "codec"), [("a.gif", None), ("a.avi", None), ("a.mkv", "vp8")])
def test_hdr_is_refused_where_it_would_be_lost(hdr, tmp_path, name, codec):
    with pytest.raises(ValueError, match="HDR"):
        write(tmp_path / name, hdr, codec=codec)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("kind", ["untagged", "full range", "ten bits", "hdr"])
def test_lossless_keeps_the_frames_and_where_it_can_their_planes(hdr, tmp_path, kind):
    given = hdr if kind == "hdr" else source(tmp_path / "in.mp4", **SOURCES[kind])
    path = write(tmp_path / "a.mkv", va.imread(given)[1:], lossless=True)
    assert_array_equal(va.VideoArray(path)[:], va.VideoArray(given)[1:])
    assert pictures(path)[0].color_trc == pictures(given)[0].color_trc
    assert (planes(path) == planes(given)[1:]) == TELLS_SITING


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(f"a.{extension}", {}) for extension in ("mp4", "mov", "mkv", "webm", "avi")],
        *[(f"a.{extension}", {"lossless": True}) for extension in ("mp4", "mkv", "webm")],
        *[("a.mkv", {"codec": codec}) for codec in ("vp9", "huffyuv")],
    ],
)
def test_pixels_keep_their_shape(wide, tmp_path, name, options):
    x = va.imread(wide)
    for frames, ratio in ((x, 2), (x.swapaxes(1, 2) // 2, Fraction(1, 2))):
        video = va.VideoArray(write(tmp_path / name, frames, overwrite=True, **options))
        assert video.info.sample_aspect_ratio == ratio and video.check(progress=False).ok
        assert_alike(video[:], frames.compute(), 3)


@pytest.mark.parametrize(
    ("make", "ratio"),
    [
        (lambda path: va.imread(path).transpose(0, 2, 1, 3)[:, 2:, 4:].swapaxes(1, 2), 2),
        (lambda path: va.imread(path).max(axis=-1).transpose(0, 2, 1), 0.5),
        (lambda path: va.VideoArray(path).to_xarray().transpose("x", "y", "time", "channel"), 0.5),
        (lambda path: va.apply(lambda batch: np.rot90(batch, axes=(1, 2)), va.imread(path)), 0.5),
        (lambda path: va.imread(path, width=32), 2),
        (lambda path: va.imread(path, height=32, width=32, fit="crop"), 2),
        (lambda path: va.imread(path, height=24, width=64), 1),
    ],
)
def test_the_shape_of_pixels_follows_their_axes(wide, tmp_path, make, ratio):
    assert va.VideoArray(write(tmp_path / "a.mp4", make(wide))).info.sample_aspect_ratio == ratio


@pytest.mark.parametrize(("name", "lossless"), [("a.gif", False), ("a.avi", True)])
def test_a_shape_of_pixels_that_would_be_lost_is_refused(wide, tmp_path, name, lossless):
    with pytest.raises(ValueError, match=r"2 times as wide as high.*height= and width="):
        write(tmp_path / name, wide, lossless=lossless)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "codec", "lossless"),
    [
        ("a.avi", "hevc", False),
        *[(f"a.{extension}", "rawvideo", False) for extension in ("mov", "avi", "mkv")],
        *[
            ("a.mkv", codec, lossless)
            for codec in ("huffyuv", "utvideo", "png")
            for lossless in (False, True)
        ],
        ("a.mov", "rawvideo", True),
        ("a.avi", "huffyuv", True),
    ],
)
def test_what_ffmpeg_holds_is_written_and_reads_back(tmp_path, name, codec, lossless):
    frames = RAMP + np.arange(0, 40, 8, "u1")[:, None, None, None]
    video = va.VideoArray(write(tmp_path / name, frames, fps=10, codec=codec, lossless=lossless))
    assert video.info.codec == codec and video.check(progress=False).ok
    assert_allclose(video.times, np.arange(5) / 10)
    assert_alike(video[::-1], frames[::-1], 1e-9 if lossless else 3)


@pytest.mark.parametrize("codec", ["av1", "vp8", "vp9"])
def test_a_crf_of_0_is_the_best(tmp_path, codec):
    frames = np.stack([clips.draw(number, 64, 64) for number in range(4)])
    paths = [write(tmp_path / f"{crf}.mkv", frames, fps=10, codec=codec, crf=crf) for crf in (0, 20)]
    assert paths[0].stat().st_size > paths[1].stat().st_size


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv"])
@pytest.mark.parametrize("gap_before", [58, 59, 60])
def test_a_late_gap_counts_in_the_listed_duration(tmp_path, name, gap_before):
    times = np.arange(61) / 30 + 8 * (np.arange(61) >= gap_before)
    with av.open(str(write(tmp_path / name, [RAMP] * 61, times=times))) as file:
        assert file.duration / av.time_base == pytest.approx(times[-1] + 1 / 30, abs=2e-3)


@pytest.mark.parametrize("extension", ["mp4", "mov", "mkv", "webm", "avi", "gif"])
def test_the_last_frame_lasts_as_long_as_it_did(tmp_path, extension):
    first, *rest = (Image.fromarray(clips.draw(number)) for number in range(6))
    first.save(
        tmp_path / "in.gif", save_all=True, append_images=rest, duration=[100, 100, 100, 700, 100, 3000]
    )
    x = va.imread(tmp_path / "in.gif")
    for frames, seconds in ((x, 4.1), (x // 2, 4.1), (x[:4], 1), (x[:3], 0.3), (x[:3:2], 0.4), (x[5:], 3)):
        video = va.VideoArray(write(tmp_path / f"a.{extension}", frames, overwrite=True))
        assert (len(video), video.info.duration_seconds) == (len(frames), pytest.approx(seconds))
        assert video.check(progress=False).ok


def test_napari_saves_the_same(hdr, wide, tmp_path):
    first, second = (Image.fromarray(clips.draw(number)) for number in range(2))
    first.save(held := tmp_path / "held.gif", save_all=True, append_images=[second], duration=[100, 900])
    for path in (hdr, wide, held):
        video = va.VideoArray(path)
        layer = {"rgb": True, "metadata": {"times": video.times, "fps": video.fps}}
        hooks.save_napari_layer(str(saved := tmp_path / "saved.mkv"), video.to_dask(), layer)
        info = va.VideoArray(saved).info
        assert info.duration_seconds == pytest.approx(video.info.duration_seconds)
        assert info.sample_aspect_ratio == video.info.sample_aspect_ratio
        assert (pictures(saved)[0].color_trc == 16) == (info.pixel_format == "yuv420p10le") == (path == hdr)


def test_a_cluster_writes_the_same(ramp, hdr, wide, tmp_path):
    with Client(
        n_workers=1,
        threads_per_worker=2,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
    ):
        write(tmp_path / "planes.mp4", va.imread(ramp, chunks=3), crf=0)
        write(
            tmp_path / "bgr.mkv",
            va.imread(wide, chunks=3, format="bgr24") // 2,
            codec="huffyuv",
            lossless=True,
        )
        write(tmp_path / "hdr.mp4", va.imread(hdr, chunks=3))
        write(tmp_path / "hevc.avi", va.imread(ramp, chunks=3), codec="hevc")
        write(tmp_path / "mixed.mkv", va.imread([ramp, hdr]), lossless=True)
    assert planes(tmp_path / "planes.mp4") == planes(ramp)
    assert_array_equal(video := va.VideoArray(tmp_path / "bgr.mkv"), va.VideoArray(wide)[:] // 2)
    assert video.info.sample_aspect_ratio == 2
    assert {(own.format.name, own.color_trc) for own in pictures(tmp_path / "hdr.mp4")} == {
        ("yuv420p10le", 16)
    }
    assert_alike(va.VideoArray(tmp_path / "hevc.avi")[:], va.VideoArray(ramp)[:], 3)
    assert_array_equal(va.VideoArray(tmp_path / "mixed.mkv"), va.VideoArray([ramp, hdr]))


@pytest.mark.parametrize("name", ["gray.tif", "gray.mkv"])
@pytest.mark.parametrize(
    "one_channel", [lambda x: x.max(axis=-1, keepdims=True), lambda x: va.apply(lambda b: b[..., :1], x)]
)
def test_one_channel_that_is_made_of_bgr_is_written_as_gray(tmp_path, clip, name, one_channel):
    frames = one_channel(va.imread(clip, format="bgr24")[:3])
    va.imwrite(tmp_path / name, frames, progress=False)
    written = va.VideoArray(tmp_path / name, format="gray")[:]
    assert written.shape == (3, 48, 64)
    most_mean_error = 0 if name.endswith(".tif") else 3
    assert np.abs(written.astype(int) - frames.compute()[..., 0]).mean() <= most_mean_error
