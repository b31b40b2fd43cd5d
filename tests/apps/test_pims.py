"""PIMS, trackpy and dask-image read through videoarray."""

import pickle
import subprocess
import sys

import clips
import dask_image.imread
import dask_image.ndfilters
import numpy as np
import pims
import pytest
import scipy.ndimage
import trackpy
from numpy.testing import assert_allclose, assert_array_equal

import videoarray as va
from videoarray.pims import VideoReader


def test_pims_opens_exact_frames_with_their_numbers(clip, truth, counts):
    frames = pims.open(str(clip))
    assert type(frames) is VideoReader and frames.shape == truth.shape and frames.dtype == np.uint8
    assert frames[-1].frame_no == 119 and frames[-1].metadata == {"timestamp": va.VideoArray(clip).times[-1]}
    part = frames[100:10:-7]
    assert [frame.frame_no for frame in part] == list(range(100, 10, -7)) and part.frame_shape == (48, 64, 3)
    assert_array_equal(list(part), truth[100:10:-7])
    assert_array_equal(pickle.loads(pickle.dumps(frames))[50], truth[50])
    with pytest.raises(IndexError):
        frames[120]


def test_dask_image_gets_every_frame_of_a_file_with_b_frames_in_avi(tmp_path):
    path = clips.write(tmp_path / "a.avi", 30)
    assert clips.numbers_of(dask_image.imread.imread(path, nframes=5).compute()) == list(range(30))


@pytest.mark.parametrize("processes", [1, 2])
def test_trackpy_numbers_its_rows_by_the_video(tmp_path, processes):
    y, x = np.mgrid[:64, :200]
    spots = [250 * np.exp(-((y - 30) ** 2 + (x - 20 - frame) ** 2) / 8) for frame in range(130)]
    va.imwrite(path := tmp_path / "a.mp4", np.array(spots, "u1"), fps=30, progress=False)
    found = trackpy.batch(pims.open(str(path), format="gray")[100:120], 11, minmass=500, processes=processes)
    assert found["frame"].tolist() == list(range(100, 120))
    assert_allclose(found["x"], found["frame"] + 20, atol=0.2)


def test_the_library_imports_no_adapter_and_no_image_reader():
    code = "import sys, videoarray; assert not {'pims', 'sleap_io', 'tifffile'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_one_frame_of_dask_images_filter_costs_that_frame(long_gops, counts):
    x = va.imread(long_gops, format="gray")
    blurred = dask_image.ndfilters.gaussian_filter(x, (0, 2, 2))
    counts.conversions.clear()
    found = blurred[317].compute()
    assert len(counts.conversions) == 1
    assert_array_equal(found, scipy.ndimage.gaussian_filter(x[317].compute(), 2))
