"""Every format against values worked out from the stored planes with NumPy, since PyAV can be wrong too."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

import av
import numpy as np
import pytest

import videoarray as va
from videoarray._io.place import Place
from videoarray._io.source import Source
from videoarray._model.options import Pixels
from videoarray._pixels import convert
from videoarray._scanning.scan import scan
from videoarray._scanning.upgrade import was_converted_wrongly

FORMATS = (None, "rgb24", "bgr24", "rgba", "rgb48", "gray", "gray16", "luma")
# The weights of red and blue, by the matrix's number in H.273. Untagged is BT.601.
WEIGHTS = {1: (0.2126, 0.0722), 4: (0.3, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
BT601 = 0.299, 0.114
LIMITED, FULL = 1, 2

RAW = """yuv410p yuv411p yuv420p yuv422p yuv440p yuv444p yuv420p10le yuv422p10be yuv444p12le yuv420p16le
yuva420p yuva420p10le yuva444p16le nv12 yuyv422 uyvy422 gray gray10le gray12be gray16le gray16be ya8 monob
monow pal8 rgb24 bgr24 argb bgra bgr0 rgb555le rgb565le rgb48le rgb48be rgba64be gbrp gbrp10le gbrap gbrap12le
bayer_rggb8 bayer_gbrg8 bayer_bggr16le bayer_grbg16be"""
CODECS = dict.fromkeys(RAW.split(), "rawvideo") | {"ya16be": "pam", "grayf32le": "pfm"}
# Each stored size with the sizes that it is scaled to.
SIZES = {(48, 64): [(24, 32), (48, 41)], (48, 65): [], (49, 67): [(71, 97)], (5, 3): []}


@dataclass
class Drawing:
    """A picture, and the values in it: planes of R, G and B or of Y, Cb and Cr, in which white is 1."""

    picture: av.VideoFrame
    planes: list
    alpha: np.ndarray | None = None
    luma: np.ndarray | None = None  # as stored
    is_yuv: bool = False


def rows(picture, number, dtype):
    plane = picture.planes[number]
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)


def draw(name, height, width, matrix=2, color_range=0):
    """Slow waves, so that neither the siting of chroma nor the shape of a filter matters much."""
    picture = av.VideoFrame(width, height, name)
    picture.colorspace, picture.color_range = matrix, color_range
    for plane in picture.planes:
        plane.update(bytes(plane.buffer_size))
    stored = picture.format
    bits = (8 if name.endswith("8") else 16) if stored.is_bayer else stored.components[0].bits
    order, top = ">" if stored.is_big_endian else "<", 2**bits - 1
    dtype, has_alpha = order + ("u2" if bits > 8 else "u1"), len(stored.components) in (2, 4)

    def wave(number, top=top, shape=(height, width)):
        y, x = np.indices(shape) + 0.5
        y, x = y * height / shape[0], x * width / shape[1]
        waves = (
            0.5 + 0.4 * np.sin(x / 19 + y / 23 - 1),
            0.42 + 0.2 * np.sin(x / 31 - y / 37),
            0.6 + 0.2 * np.cos(x / 37 + y / 29 + 1),
            0.5 + 0.5 * np.sin(x / 17 - y / 29),
        )
        return np.rint(waves[number] * top)

    def interleave(planes, number=0):
        packed = np.stack(planes, axis=-1).reshape(len(planes[0]), -1)
        rows(picture, number, dtype)[:, : packed.shape[1]] = packed

    values = [wave(number) for number in range(4)] if bits <= 16 else []
    alpha = values[3] / top if has_alpha else None
    if name.startswith("mono"):  # a dither, which scaling must turn into the right gray
        white = np.indices((height, width)).sum(0) % 4 == 0
        interleave([np.packbits(white == (name == "monob"), axis=1)])
        return Drawing(picture, [white * 1.0] * 3)
    if name == "grayf32le":
        rows(picture, 0, "<f4")[:, :width] = gray = wave(0, 1000) / 1000
        return Drawing(picture, [gray] * 3)
    if name == "pal8":
        level = np.arange(256)
        palette = np.stack([level, level // 2, 255 - level, level // 3 + 170], axis=-1)
        *colours, alpha = np.moveaxis(palette[values[0].astype(int)] / 255, -1, 0)
        return Drawing(paletted(values[0], palette), colours, alpha)
    if name.startswith(("gray", "ya")):
        interleave([values[0], values[3]][: 1 + has_alpha])
        return Drawing(picture, [values[0] / top] * 3, alpha, values[0])
    if name.startswith(("rgb555", "rgb565")):
        tops = [2 ** int(digit) - 1 for digit in name[3:6]]
        red, green, blue = (wave(number, most) for number, most in enumerate(tops))
        rows(picture, 0, "<u2")[:, :width] = (red * (tops[1] + 1) + green) * 32 + blue
        return Drawing(picture, [red / 31, green / tops[1], blue / 31])
    if stored.is_rgb:
        named = dict(zip("rgba0", [*values, 0 * values[0]], strict=True))
        if stored.is_bayer:
            y, x = np.indices((height, width))
            interleave([np.choose(y % 2 * 2 + x % 2, [named[letter] for letter in name[6:10]])])
        elif stored.is_planar:
            for number, letter in enumerate("gbra"[: 3 + has_alpha]):
                interleave([named[letter]], number)
        else:
            interleave([named[letter] for letter in re.match("[rgba0]+", name)[0]])
        return Drawing(picture, [value / top for value in values[:3]], alpha)
    shape = stored.chroma_height(height), stored.chroma_width(width)
    y, u, v = values[0], wave(1, top, shape), wave(2, top, shape)
    if name in ("yuyv422", "uyvy422"):
        lumas = iter(np.pad(y, ((0, 0), (0, width % 2)), "edge")[:, start::2] for start in (0, 1))
        interleave([next(lumas) if letter == "y" else {"u": u, "v": v}[letter] for letter in name[:4]])
    else:
        layout = [[y], [u, v]] if name == "nv12" else [[y], [u], [v], [values[3]]][: 3 + has_alpha]
        for number, planes in enumerate(layout):
            interleave(planes, number)
    unit = 2 ** (bits - 8)
    is_full = color_range == FULL or name.startswith("yuvj")
    black, span, chroma_span = (0, top, top) if is_full else (16 * unit, 219 * unit, 224 * unit)
    planes = [(y - black) / span, (u - 128 * unit) / chroma_span, (v - 128 * unit) / chroma_span]
    return Drawing(picture, planes, alpha, y, is_yuv=True)


def paletted(entries, palette):
    """`palette` has 256 rows of R, G, B and A."""
    picture = av.VideoFrame(entries.shape[1], entries.shape[0], "pal8")
    rows(picture, 0, "u1")[:, : entries.shape[1]] = entries
    picture.planes[1].update((palette @ [2**16, 2**8, 1, 2**24]).astype("u4").tobytes())
    return picture


def resized(plane, size):
    def weights(old, new):
        distance = abs((np.arange(new)[:, None] + 0.5) * old / new - 0.5 - np.arange(old))
        triangle = np.maximum(0, 1 - distance / max(old / new, 1))
        return triangle / triangle.sum(1, keepdims=True)

    return weights(plane.shape[0], size[0]) @ plane @ weights(plane.shape[1], size[1]).T


def expected(drawing, format, size):
    """With white at 1."""
    planes = [resized(plane, size) for plane in drawing.planes]
    red, blue = WEIGHTS.get(drawing.picture.colorspace, BT601) if drawing.is_yuv else BT601
    if format.startswith("gray"):
        gray = planes[0] if drawing.is_yuv else np.tensordot([red, 1 - red - blue, blue], planes, 1)
        return gray.clip(0, 1)
    if drawing.is_yuv:
        y, cb, cr = planes
        r, b = y + 2 * (1 - red) * cr, y + 2 * (1 - blue) * cb
        planes = [r, (y - red * r - blue * b) / (1 - red - blue), b]
    if format == "rgba":
        planes.append(np.ones(size) if drawing.alpha is None else resized(drawing.alpha, size))
    return np.stack(planes[::-1] if format == "bgr24" else planes, axis=-1).clip(0, 1)


def write(path, pictures, codec="rawvideo", options=None, **settings):
    first = pictures[0]
    with av.open(str(path), "w", "nut" if path.suffix == ".nut" else None) as out:
        stream = out.add_stream(codec, 30, options, height=first.height, width=first.width)
        tags = {
            "pix_fmt": first.format.name,
            "colorspace": first.colorspace,
            "color_range": first.color_range,
        }
        for name, value in (tags | settings).items():
            setattr(stream.codec_context, name, value)
        for number, picture in enumerate(pictures):
            picture.pts, picture.time_base = number, Fraction(1, 30)
            out.mux(stream.encode(picture))
        out.mux(stream.encode())
    return path


def decoded(path):
    with av.open(str(path)) as container:
        return next(container.decode(video=0))


def header_of(path):
    return scan(Source.open(Place(str(path), True)), None).header


def plainly_converted(picture, format, size):
    """What the first release gave: swscale's result in one step, or None if it refused."""
    target = convert.TARGETS[format][0]
    matrix = "ITU601" if format.startswith("gray") and not picture.format.is_rgb else None
    try:
        return picture.reformat(*size[::-1], target, matrix, matrix, threads=1).to_ndarray()
    except av.FFmpegError:
        return None


def check(path, drawing, sizes=(), formats=FORMATS, slack=1):
    """Hold a file's first frame to the drawing, and to the first release unless that is said to be wrong."""
    picture, header = decoded(path), header_of(path)
    stored, own_size = picture.format.name, (picture.height, picture.width)
    assert stored == drawing.picture.format.name or stored == "ya16le"  # PAM swaps the bytes
    for size in [own_size, *sizes]:
        for asked in formats:
            if asked in (None, "bgr24") and size != own_size:
                continue
            case = f"{asked} from {own_size} to {size}"
            format = asked or ("luma" if re.match(r"gray(\d|$)", stored) else "rgb24")
            if format == "luma" and drawing.luma is None:
                with pytest.raises(ValueError, match=r"needs a Y plane.*Use 'gray'"):
                    va.VideoArray(path, format="luma")[0]
                continue
            found = va.VideoArray(path, format=asked, height=size[0], width=size[1])[0]
            if format == "luma":
                white = 2 ** picture.format.components[0].bits - 1
                error = abs(found - resized(drawing.luma, size)) * 255 / white
                assert size != own_size or not error.any(), case
            else:
                error = abs(found / np.iinfo(found.dtype).max - expected(drawing, format, size)) * 255
                if not was_converted_wrongly(header, Pixels(asked, *size)):
                    before = plainly_converted(decoded(path), format, size)
                    assert before is None or np.array_equal(found, before), case
            mean, most = (1.6, 6) if found.ndim == 2 else (2.6, 14)
            if stored.startswith(("rgb555", "rgb565")) and found.ndim == 3 and format != "rgb48":
                mean = 5  # scaled, these are PyAV's, whose white is 248
            if stored.startswith("mono") and size != own_size:
                assert abs(found[..., 0].mean() / np.iinfo(found.dtype).max - 0.25) < 0.025, case
            else:
                assert error.mean() < mean * slack and error.max() < most * slack, case


@pytest.mark.parametrize("pix_fmt", CODECS)
def test_every_format_matches_the_planes(tmp_path, pix_fmt):
    for size, scaled in SIZES.items():
        drawing, codec = draw(pix_fmt, *size), CODECS[pix_fmt]
        name = f"{size[1]}.{'nut' if codec == 'rawvideo' else codec}"
        check(write(tmp_path / name, [drawing.picture], codec), drawing, scaled)


@pytest.mark.parametrize("color_range", [LIMITED, FULL])
@pytest.mark.parametrize("matrix", [1, 4, 5, 6, 7, 9])
@pytest.mark.parametrize(("pix_fmt", "size"), [("yuv420p", (48, 64)), ("yuv420p10le", (49, 67))])
def test_matrices_and_ranges(tmp_path, pix_fmt, size, matrix, color_range):
    drawing = draw(pix_fmt, *size, matrix, color_range)
    check(write(tmp_path / "a.mkv", [drawing.picture], "ffv1"), drawing, [(23, 31)])


@pytest.mark.parametrize("pix_fmt", ["yuvj420p", "yuvj422p", "yuvj444p"])
def test_the_full_range_formats_of_jpeg(tmp_path, pix_fmt):
    for size in [(48, 64), (48, 65), (49, 67)]:
        drawing = draw(pix_fmt, *size, color_range=FULL)
        path = write(tmp_path / f"{size[1]}.avi", [drawing.picture], "ljpeg", {"strict": "-1"})
        check(path, drawing, [(23, 31)])


@pytest.mark.parametrize(
    ("matrix", "name"), [(8, "YCgCo"), (10, "constant luminance"), (14, "ICtCp"), (11, "number 11")]
)
def test_a_refused_matrix_is_named_and_luma_still_works(tmp_path, matrix, name):
    drawing = draw("yuv420p10le", 49, 67, matrix, LIMITED)
    path = write(tmp_path / "a.mkv", [drawing.picture], "ffv1")
    for format in (None, "bgr24", "rgba", "rgb48"):
        with pytest.raises(va.VideoError, match=rf'a\.mkv.*colour matrix.*{name}.*format="luma"'):
            va.VideoArray(path, format=format)[0]
    check(path, drawing, [(23, 31), (72, 96)], ["luma", "gray", "gray16"])


def write_interlaced(path, picture):
    graph, size = av.filter.Graph(), {"width": picture.width, "height": picture.height}
    source = graph.add_buffer(**size, format=picture.format, time_base=Fraction(1, 30))
    graph.link_nodes(source, graph.add("setfield", "tff"), graph.add("buffersink")).configure()
    graph.push(picture)
    write(path, [graph.pull()], "ffv1", {"level": "3", "slices": "1"})
    assert decoded(path).interlaced_frame
    return path


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le", "yuv422p"])
@pytest.mark.parametrize("size", [(48, 64), (50, 64), (48, 65), (49, 65), (2, 4)], ids=str)
def test_interlaced_pictures(tmp_path, pix_fmt, size):
    drawing = draw(pix_fmt, *size)
    check(write_interlaced(tmp_path / "a.mkv", drawing.picture), drawing, [(size[0] + 2, 31)], slack=1.5)


def test_the_fields_of_an_interlaced_picture_keep_their_own_colours(tmp_path):
    picture = av.VideoFrame(16, 10, "yuv420p")
    for number in range(3):
        rows(picture, number, "u1")[:] = 128
    rows(picture, 2, "u1")[::2] = 200
    red = va.VideoArray(write_interlaced(tmp_path / "a.mkv", picture))[0, ..., 0]
    np.testing.assert_allclose(red[::2], 245, atol=3)
    np.testing.assert_allclose(red[1::2], 130, atol=3)


@pytest.mark.parametrize("pix_fmt", ["bgr24", "gray", "gray16le", "yuv420p", "yuv444p"])
def test_bottom_up_bitmaps(tmp_path, pix_fmt):
    drawing = draw(pix_fmt, 48, 64)
    path = write(tmp_path / "a.nut", [drawing.picture], extradata=b"BottomUp\0")
    assert decoded(path).planes[0].line_size < 0
    formats = ["gray", "luma"] if drawing.is_yuv else FORMATS  # the decoder turns only the first plane over
    luma = None if drawing.luma is None else drawing.luma[::-1]
    check(
        path,
        replace(drawing, planes=[plane[::-1] for plane in drawing.planes], luma=luma),
        [(23, 31)],
        formats,
    )


def gray_palette(levels):
    return np.stack([levels, levels, levels, np.full(256, 255)], axis=-1)


ENTRIES = np.arange(17 * 33).reshape(17, 33) % 256


@pytest.mark.parametrize("codec", ["rawvideo", "png"])
def test_a_gray_palette_keeps_every_level(tmp_path, codec):
    """The palette is plain, then inverted, then shuffled."""
    levels = np.stack([np.arange(256), np.arange(256)[::-1], np.random.default_rng(0).permutation(256)])
    path = write(tmp_path / "a.avi", [paletted(ENTRIES, gray_palette(row)) for row in levels], codec)
    shown = levels.astype("u1")[:, ENTRIES]
    for format in ("gray", "luma"):
        np.testing.assert_array_equal(va.VideoArray(path, format=format)[:], shown, strict=True)
        small = va.VideoArray(path, format=format, height=8, width=11)[1]
        np.testing.assert_array_equal(
            small, av.VideoFrame.from_ndarray(shown[1].copy(), "gray").reformat(11, 8).to_ndarray()
        )
        assert was_converted_wrongly(header_of(path), Pixels(format))
    np.testing.assert_array_equal(
        va.VideoArray(path, format="gray16")[:], shown * np.uint16(257), strict=True
    )
    np.testing.assert_array_equal(va.VideoArray(path, format="rgb48")[:] >> 8, np.stack([shown] * 3, axis=-1))
    np.testing.assert_array_equal(va.VideoArray(path)[:], np.stack([shown] * 3, axis=-1), strict=True)


def test_a_palette_that_gains_a_colour(tmp_path):
    marked = gray_palette(np.arange(256))
    marked[255] = 255, 0, 0, 255
    pictures = [paletted(ENTRIES % 255, marked), paletted(ENTRIES, marked)]
    in_the_index, in_the_packets = (
        write(tmp_path / "a.avi", pictures),
        write(tmp_path / "b.avi", pictures, "png"),
    )
    gray = va.VideoArray(in_the_index, format="gray")
    np.testing.assert_array_equal(gray[0], ENTRIES % 255)
    np.testing.assert_allclose(gray[1], np.where(ENTRIES == 255, 76, ENTRIES), atol=1)
    with pytest.raises(ValueError, match=r"a\.avi.*palette of colours"):
        va.VideoArray(in_the_index, format="luma")
    luma = va.VideoArray(in_the_packets, format="luma")
    np.testing.assert_array_equal(luma[0], ENTRIES % 255)
    with pytest.raises(ValueError, match="palette of colours"):
        luma[1]


def test_running_out_of_memory_is_no_fault_of_the_file(clip, monkeypatch):
    class Reformatter:
        def reformat(self, *args, **kwargs):
            raise av.error.MemoryError(12, "Cannot allocate memory")

    monkeypatch.setattr(convert, "VideoReformatter", Reformatter)
    with pytest.raises(MemoryError):
        va.VideoArray(clip, format="rgb48")[0]


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "size", "scaled", "wrong"),
    [
        ("h264", "yuv420p", (1080, 1920), (None, None), ""),
        ("h264", "yuv420p10le", (270, 480), (225, 225), ""),
        ("h264", "yuv420p", (270, 480), (270, 225), "rgb48"),
        ("vp9", "yuv420p", (65, 97), (None, None), "rgb48"),
        ("vp9", "yuv420p", (65, 97), (65, 96), ""),
        ("vp9", "yuv444p", (65, 97), (None, None), ""),
        ("mjpeg", "yuvj420p", (480, 640), (None, None), ""),
        ("mjpeg", "yuvj422p", (486, 720), (None, None), ""),
        ("mpeg2video", "yuv420p", (486, 720), (None, None), "None rgb24 bgr24 rgba rgb48"),
        ("ffv1", "gray16le", (65, 97), (30, 31), ""),
        ("tiff", "ya16le", (65, 97), (None, None), "luma"),
        ("rawvideo", "pal8", (64, 96), (None, None), "rgb48 gray gray16 luma"),
    ],
)
def test_only_the_caches_that_may_be_wrong_are_called_so(clip, codec, pix_fmt, size, scaled, wrong):
    header = replace(header_of(clip), codec=codec, pixel_format=pix_fmt, height=size[0], width=size[1])
    found = [str(format) for format in FORMATS if was_converted_wrongly(header, Pixels(format, *scaled))]
    assert found == wrong.split()
