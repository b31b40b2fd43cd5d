"""``fit="crop"`` and ``"pad"``."""

import clips
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import videoarray as va


@pytest.mark.parametrize("turn", [0, 90])
@pytest.mark.parametrize("format", ["rgb24", "gray16"])
@pytest.mark.parametrize("size", [(48, 64), (96, 32), (34, 34)])
def test_one_shape_from_any_aspect_ratio_and_rotation(tmp_path, turn, format, size):
    path = clips.write(
        tmp_path / "a.mp4", 3, size=size, prepare=lambda stream: stream.set_display_rotation(turn)
    )
    shown = np.array(size[::-1] if turn else size)
    for fit, scale in (("crop", 25 / shown.min()), ("pad", 25 / shown.max())):
        height, width = (round(side) for side in shown * scale)
        scaled, options = (
            va.VideoArray(path, height=height, width=width, format=format)[:],
            {"height": 25, "width": 25, "fit": fit, "format": format},
        )
        top, left = abs(height - 25) // 2, abs(width - 25) // 2
        expected = scaled[:, top : top + 25, left : left + 25]
        if fit == "pad":
            expected = np.pad(
                scaled, [(0, 0), (top, 25 - height - top), (left, 25 - width - left), (0, 0)][: scaled.ndim]
            )
        video = va.VideoArray(path, **options)
        for frames in (
            video[:],
            list(video),
            [video[i] for i in range(3)],
            va.imread(path, **options),
            xr.open_dataarray(path, **options),
        ):
            assert_array_equal(np.asarray(frames), expected, strict=True)
        assert video[0][video.info.crop].shape[:2] == ((25, 25) if fit == "crop" else (height, width))


def test_a_cache_serves_one_fit_and_a_fit_needs_both_sides(clip, tmp_path):
    va.VideoArray(clip, height=8, width=8, frame_cache=tmp_path / "frames")
    with pytest.raises(va.VideoError, match="options"):
        va.VideoArray(clip, height=8, width=8, fit="pad", frame_cache=tmp_path / "frames")
    with pytest.raises(ValueError, match="both height and width"):
        va.VideoArray(clip, height=8, fit="crop")
