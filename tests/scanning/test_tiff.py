"""A TIFF gives its own values, or is refused for what it is."""

import hooks
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import videoarray as va

PAGE = np.arange(32 * 48, dtype="u2").reshape(32, 48)
STACK, RGB = np.stack([PAGE] * 5), np.dstack([PAGE, PAGE // 2, PAGE // 3]).astype("u1")


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (PAGE, {}),
        (PAGE, {"byteorder": ">", "rowsperstrip": 5}),
        (PAGE, {"compression": "zlib", "predictor": 2}),
        (PAGE, {"imagej": True}),
        (PAGE.astype("u1"), {}),
        (RGB, {}),
    ],
)
def test_one_plain_page_has_its_values(tmp_path, pixels, options):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    assert_array_equal(va.VideoArray(tmp_path / "a.tif")[:], pixels[None], strict=True)


@pytest.mark.parametrize(
    ("pixels", "options", "words"),
    [
        (STACK, {}, "TIFF stack"),
        (STACK, {"byteorder": ">"}, "TIFF stack"),
        (STACK, {"imagej": True, "truncate": True}, "TIFF stack"),
        (STACK, {"truncate": True}, "TIFF stack"),
        (STACK, {"volumetric": True}, "TIFF stack"),
        (PAGE, {"bigtiff": True}, "BigTIFF"),
        (PAGE, {"tile": (16, 16)}, "tiles"),
        (PAGE.astype("i2"), {}, "signed"),
        (PAGE.astype("i1"), {}, "signed"),
        (PAGE.astype("f4"), {}, "floating"),
        (PAGE.astype("f2"), {}, "floating"),
        (PAGE.astype("u4"), {}, "32-bit"),
        (PAGE > 5, {}, "1-bit"),
        (PAGE, {"photometric": "miniswhite"}, "not plain gray"),
        (PAGE.astype("u1"), {"colormap": np.zeros((3, 256), "u2")}, "not plain gray"),
        (RGB, {"photometric": "minisblack", "planarconfig": "contig"}, "not plain gray"),
    ],
)
def test_what_ffmpeg_would_misread_is_refused_under_any_name(tmp_path, pixels, options, words):
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, **options)
    for source in (path, path.read_bytes()):
        with pytest.raises(va.VideoError, match=f"{words}.*tifffile"):
            va.VideoArray(source)


@pytest.mark.parametrize("length", [4, 8, 20])
def test_a_tiff_that_is_cut_short_is_refused(tmp_path, length):
    tifffile.imwrite(path := tmp_path / "a.tif", PAGE)
    with pytest.raises(va.VideoError):
        va.VideoArray(path.read_bytes()[:length])


def test_an_index_saved_before_does_not_bring_the_misreading_back(tmp_path, monkeypatch, counts):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK)
    with monkeypatch.context() as as_released:
        hooks.accept_every_tiff(as_released)
        assert len(va.VideoArray(path, index=tmp_path / "index.zarr")) == 1
    with pytest.raises(va.VideoError, match="TIFF stack"):
        va.VideoArray(path, index=tmp_path / "index.zarr")
    assert len(counts.scans) == 1
