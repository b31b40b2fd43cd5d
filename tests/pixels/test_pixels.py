"""Formats, sizes, colour tags and orientation."""

import av
import clips
import numpy as np
import pytest

import videoarray as va
from videoarray._pixels import convert, planes


@pytest.mark.parametrize(
    ("format", "ffmpeg_name"),
    [
        ("rgb24", "rgb24"),
        ("bgr24", "bgr24"),
        ("rgba", "rgba"),
        ("rgb48", "rgb48le"),
        ("gray", "gray"),
        ("gray16", "gray16le"),
    ],
)
@pytest.mark.parametrize("size", [{}, {"height": 30, "width": 50}])
def test_formats_equal_pyavs(clip, format, ffmpeg_name, size):
    expected = clips.play(clip, ffmpeg_name, **size)[20:30]
    np.testing.assert_array_equal(va.VideoArray(clip, format=format, **size)[20:30], expected, strict=True)


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuvj420p", "yuv422p", "yuv444p"])
def test_the_fast_gray_is_swscales_for_every_level(pix_fmt):
    frame = av.VideoFrame(700, 400, pix_fmt)
    for plane in frame.planes:
        plane.update(np.random.default_rng(0).bytes(plane.buffer_size))
    shortcut = convert._gray_shortcut(pix_fmt, int(frame.color_range))
    found = shortcut(planes.first_plane(frame, "uint8"), None)
    np.testing.assert_array_equal(found, frame.to_ndarray(format="gray"))


def test_one_side_keeps_the_proportions(clip):
    assert va.VideoArray(clip, height=24)[0].shape == (24, 32, 3)
    assert va.VideoArray(clip, width=16, format="luma")[0].shape == (12, 16)


def write_planes(path, pix_fmt, values, codec="ffv1", **tags):
    """Frames whose first plane holds `values`, and whose others hold 90."""
    with av.open(str(path), "w") as out:
        stream = out.add_stream(codec, 30, height=values.shape[1], width=values.shape[2], pix_fmt=pix_fmt)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for picture in values:
            frame = av.VideoFrame(values.shape[2], values.shape[1], pix_fmt)
            for plane in frame.planes:
                np.frombuffer(plane, values.dtype)[:] = 90
            np.frombuffer(frame.planes[0], values.dtype).reshape(len(picture), -1)[:, : picture.shape[1]] = (
                picture
            )
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("pix_fmt", "bits", "format"),
    [
        *[("gray", 8, None), ("gray10le", 10, None), ("gray12le", 12, None), ("gray16le", 16, None)],
        *[
            ("yuv420p", 8, "luma"),
            ("yuv420p10le", 10, "luma"),
            ("yuv444p12le", 12, "luma"),
            ("yuv422p16le", 16, "luma"),
        ],
    ],
)
def test_gray_files_and_luma_keep_their_values(tmp_path, pix_fmt, bits, format):
    values = np.random.default_rng(0).integers(0, 2**bits, (5, 34, 50)).astype("u1" if bits == 8 else "u2")
    video = va.VideoArray(write_planes(tmp_path / "a.mkv", pix_fmt, values), format=format)
    np.testing.assert_array_equal(video[:], values, strict=True)
    np.testing.assert_array_equal(video[3], values[3], strict=True)


def test_big_endian_gray_and_packed_luma(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**16, (2, 16, 32)).astype(">u2")
    video = va.VideoArray(write_planes(tmp_path / "a.mov", "gray16be", values, "png"))
    np.testing.assert_array_equal(video[1], values[1].astype("u2"), strict=True)
    packed = write_planes(tmp_path / "b.avi", "yuyv422", values.astype("<u2"), "rawvideo")
    np.testing.assert_array_equal(va.VideoArray(packed, format="luma")[:], values & 255)


def test_luma_is_refused_for_rgb_and_monochrome_h264_is_rgb(tmp_path):
    with pytest.raises(ValueError, match=r"rgb\.avi.*coded as bgr24"):
        va.VideoArray(clips.write(tmp_path / "rgb.avi", 2, "rawvideo", pix_fmt="bgr24"), format="luma")
    assert va.VideoArray(clips.write(tmp_path / "mono.mp4", 2, pix_fmt="gray")).shape == (2, 48, 64, 3)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("colorspace", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
def test_colour_tags_are_honoured_when_only_the_container_has_them(
    tmp_path, full_range, colorspace, red, blue
):
    tags = {"colorspace": colorspace, "color_range": 1 + full_range}
    path = write_planes(tmp_path / "a.mkv", "yuv444p", np.full((1, 16, 16), 170, "u1"), **tags)
    y, c = (170, 90 - 128) if full_range else ((170 - 16) * 255 / 219, (90 - 128) * 255 / 224)
    r, b = y + 2 * (1 - red) * c, y + 2 * (1 - blue) * c
    np.testing.assert_allclose(
        va.VideoArray(path)[0, 8, 8], [r, (y - red * r - blue * b) / (1 - red - blue), b], atol=1.5
    )


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_turns_and_mirrors(clip, truth, tmp_path, degrees, mirror):
    path = clips.remux(
        clip, tmp_path / "a.mp4", prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirror)
    )
    expected = np.rot90(truth[7], degrees // 90)[:, :: -1 if mirror else 1]
    video = va.VideoArray(path)
    np.testing.assert_array_equal(video[7], expected)
    np.testing.assert_array_equal(va.imread(path)[5:9, 3:20, 1:9].compute()[2], expected[3:20, 1:9])
    np.testing.assert_array_equal(va.VideoArray(path, rotate=False)[7], truth[7])
    assert va.VideoArray(path, height=20, width=30)[0].shape == (20, 30, 3)
    assert mirror or video.info.rotation % 360 == degrees


@pytest.mark.parametrize("colorspace", [1, 6, 9])
def test_gray_is_the_files_luma_at_full_range_whatever_the_matrix(tmp_path, colorspace):
    path = write_planes(
        tmp_path / "a.mkv", "yuv420p", np.full((1, 32, 32), 170, "u1"), colorspace=colorspace, color_range=1
    )
    level = (170 - 16) / 219
    for size in (None, 16):
        assert (va.VideoArray(path, format="gray", height=size)[0] == round(255 * level)).all()
        np.testing.assert_allclose(
            va.VideoArray(path, format="gray16", height=size)[0] / 65535, level, atol=0.004
        )
