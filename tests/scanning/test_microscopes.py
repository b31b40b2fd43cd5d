"""No channel, depth or position is taken for time, and each plane has its own pages and times."""

import json
import re
import shutil
import struct

import microscopes
import numpy as np
import pytest
import tifffile
from microscopes import pixels
from numpy.testing import assert_allclose, assert_array_equal

import videoarray as va


def refusal(source, **options):
    with pytest.raises(va.VideoError) as raised:
        va.VideoArray(source, **options)
    return str(raised.value)


def assert_planes(source, values, axes, times=None):
    """`values` have the `axes`, and then those of a frame. The refusal gives a plane that opens."""
    message, others = refusal(source), axes.replace("T", "")
    for axis, size in zip(axes, values.shape, strict=False):
        assert re.search(rf"{axis} \(\w+, {size}\)", message)
    assert json.loads(re.search(r"plane=(\{.*?\})", message)[1]) == dict.fromkeys(others, 0)
    for numbers in np.ndindex(tuple(values.shape[axes.index(axis)] for axis in others)):
        plane = dict(zip(others, numbers, strict=True))
        key = tuple(plane.get(axis, slice(None)) for axis in axes)
        assert_video(va.VideoArray(source, plane=plane), values[key], None if times is None else times[key])


def assert_video(video, frames, times=None):
    assert_array_equal(video[:], frames, strict=True)
    assert video.check(progress=False).ok
    if times is not None:
        assert_allclose(video.times, times - times[0], atol=1e-6)
        assert not video.info.times_repaired


def uneven_times(*sizes):
    """Rising from page to page."""
    return np.random.default_rng(1).uniform(0.1, 0.2, np.prod(sizes)).cumsum().round(3).reshape(sizes)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZC", {"imagej": True}),
        ("TZC", {"ome": True}),
        ("CTZ", {"ome": True}),
        ("THC", {"ome": True}),  # it keeps a lifetime within another axis
        ("ZTC", {}),
    ],
)
def test_hyperstacks(tmp_path, axes, options, compression):
    path = tmp_path / "a.tif"
    tifffile.imwrite(
        path, pixels(5, 3, 2), metadata={"axes": axes + "YX"}, compression=compression, **options
    )
    assert_planes(path, tifffile.imread(path), axes)


def test_imagej_in_another_order_and_with_slices_for_time(tmp_path):
    values, said = pixels(2, 6), "ImageJ=1.11a\nimages=12\nchannels=2\n"
    flat = values.reshape(12, *values.shape[2:])
    tifffile.imwrite(tmp_path / "a.tif", flat, description=said + "frames=6\norder=tzc\n", metadata=None)
    assert_planes(tmp_path / "a.tif", values, "CT")
    tifffile.imwrite(tmp_path / "b.tif", flat, description=said + "slices=6\n", metadata=None)
    assert_planes(tmp_path / "b.tif", flat.reshape(6, 2, *values.shape[2:]), "TC")


def test_imagej_with_three_rgb_channels_and_with_a_short_last_part(tmp_path):
    values = pixels(5, 3, frame=(8, 8, 3)).astype("u1")
    tifffile.imwrite(tmp_path / "a.tif", values, imagej=True, metadata={"axes": "TCYXS"})
    assert_planes(tmp_path / "a.tif", values, "TC")
    frames, as_channels = pixels(13), {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite"}}
    for number in range(3):
        tifffile.imwrite(tmp_path / f"{number}.tif", frames[5 * number :][:5], **as_channels)
    assert_video(va.VideoArray(tmp_path / "[012].tif"), frames)


def test_a_hyperstack_that_is_cut_short_keeps_its_axes(tmp_path):
    values, path = pixels(6, 2), tmp_path / "a.tif"
    tifffile.imwrite(path, values, imagej=True, metadata={"axes": "TCYX", "finterval": 0.5})
    with tifffile.TiffFile(path) as file:
        cut = file.pages[9].dataoffsets[0] + 10
    path.write_bytes(path.read_bytes()[:cut])
    assert "C (channel, 2)" in refusal(path)
    for channel, count in enumerate((5, 4)):
        with pytest.warns(va.DecodeWarning, match="cut short"):
            video = va.VideoArray(path, plane={"C": channel})
        assert_array_equal(video[:], values[:count, channel])
        assert_allclose(video.times, np.arange(count) / 2)


@pytest.mark.parametrize(
    ("axis", "options"),
    [
        ("Z", {"ome": True, "metadata": {"axes": "ZYX"}}),
        ("Z", {"imagej": True, "metadata": {"axes": "ZYX", "spacing": 2.0}}),
        ("C", {"imagej": True, "metadata": {"axes": "CYX"}}),
        ("C", {"metadata": {"axes": "CYX"}}),
    ],
)
def test_a_volume_is_no_video_unless_the_user_says_so(tmp_path, axis, options):
    values = pixels(3, 2)
    for number, volume in enumerate(values):
        tifffile.imwrite(tmp_path / f"t{number}.tif", volume, **options)
    assert f'plane={{"{axis}": "time"}}' in refusal(tmp_path / "t1.tif")
    assert_video(va.VideoArray(tmp_path / "t1.tif", plane={axis: "time"}), values[1])
    assert_planes(tmp_path, values, "T" + axis)
    assert_video(va.VideoArray(tmp_path, plane={axis: "time"}), np.concatenate(values))


def test_imagejs_slices_are_depth_in_files_of_one_length(tmp_path):
    values, as_slices = pixels(3, 5), {"imagej": True, "metadata": {"axes": "ZYX"}}
    for number, volume in enumerate(values):
        tifffile.imwrite(tmp_path / f"t{number}.tif", volume, **as_slices)
    assert_planes(tmp_path, values, "TZ")
    tifffile.imwrite(tmp_path / "t2.tif", values[2, :2], **as_slices)
    assert_video(va.VideoArray(tmp_path), np.concatenate(values)[:12])


@pytest.mark.parametrize("axes", ["ZYX", "TZYX"])
def test_volumes_that_were_appended(tmp_path, axes):
    values = pixels(6, 2)
    for part in values if axes == "ZYX" else (values[:4], values[4:]):
        tifffile.imwrite(tmp_path / "a.tif", part, append=True, metadata={"axes": axes})
    assert_planes(tmp_path / "a.tif", values, "TZ")


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_channels_in_the_samples_of_a_page(tmp_path, compression):
    values, options = pixels(6, 2), {"planarconfig": "separate", "compression": compression}
    microscopes.pages(tmp_path / "a.tif", values, [None] * 6, photometric="minisblack", **options)
    assert_planes(tmp_path / "a.tif", values, "TS")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(("axes", "sizes"), [("TC", (5, 4)), ("TC", (5, 3)), ("TZ", (5, 3)), ("CT", (2, 3))])
def test_a_named_axis_that_tifffile_saved_as_colours(tmp_path, axes, sizes, compression):
    as_planes = {"photometric": "rgb", "planarconfig": "separate"}  # its defaults for such shapes
    path, metadata = tmp_path / "a.tif", {"axes": axes + "YX"}
    tifffile.imwrite(path, pixels(*sizes), metadata=metadata, compression=compression, **as_planes)
    assert_planes(path, pixels(*sizes), axes)


def test_tifffiles_series_names_the_axes_of_other_dialects(tmp_path):
    values = pixels(5, 3)
    header = np.zeros(1, np.dtype(tifffile.TIFF.MM_HEADER).newbyteorder("<"))
    header["Dimensions"]["Size"] = 1
    for at, (name, size) in enumerate(zip(("X", "Y", "Z", "TIME"), values.shape[::-1], strict=True)):
        header["Dimensions"]["Name"][0, at], header["Dimensions"]["Size"][0, at] = name, size
    fluoview = [(34361, 1, header.nbytes, header.tobytes(), False), (34362, 12, 8, [0.0] * 8, False)]
    microscopes.pages(tmp_path / "a.tif", np.concatenate(values), [None] * 15, extratags=fluoview)
    assert_planes(tmp_path / "a.tif", values, "TZ")


@pytest.mark.parametrize(
    "name", ["Pos{}.tif", "cell_position_{}.tif", "xy0{}.tif", "plane{}.tif", "a_z00{}.tif"]
)
def test_files_that_are_named_as_positions_or_depths_are_not_joined(tmp_path, name):
    for number, frames in enumerate(pixels(2, 6)):
        tifffile.imwrite(tmp_path / name.format(number), frames)
    with pytest.raises(ValueError, match="not one recording"):
        va.VideoArray(tmp_path)


# ScanImage

FAST_2015 = {
    "hFastZ.enable": "true",
    "hFastZ.discardFlybackFrames": "true",
    "hFastZ.numDiscardFlybackFrames": 1,
}
FAST_4 = {"fastZEnable": 1, "fastZDiscardFlybackFrames": 1, "fastZNumDiscardFrames": 1}
FAST_2020 = {
    "hStackManager.enable": "true",
    "hStackManager.stackMode": "'fast'",
    "hStackManager.actualNumSlices": 3,
    "hStackManager.framesPerSlice": 1,
    "hStackManager.numFramesPerVolume": 3,
    "hStackManager.numFramesPerVolumeWithFlyback": 4,
}
CHANNELS = {"hChannels.channelSave": "[1;2]"}


@pytest.mark.parametrize(
    ("version", "settings"),
    [
        (4, {"channelsSave": "[1;2]", "stackNumSlices": 3, "acqNumFrames": 1, **FAST_4}),
        (2015, {"hStackManager.numSlices": 3, **CHANNELS, **FAST_2015}),
        (
            2016,
            {"hStackManager.numSlices": 3, "hStackManager.framesPerSlice": "Inf", **CHANNELS, **FAST_2015},
        ),
        (2016, {"hStackManager.numSlices": 2, "hFastZ.numFramesPerVolume": 4, **CHANNELS, **FAST_2015}),
        (2016, {"hFastZ.useArbitraryZs": "true", "hFastZ.userZs": "[0 5 9]", **CHANNELS, **FAST_2015}),
        (2020, CHANNELS | FAST_2020),
    ],
)
@pytest.mark.parametrize("frames_a_file", [20, 7, 2])
def test_scanimages_volumes_with_flyback_in_files_that_end_anywhere(
    tmp_path, version, settings, frames_a_file
):
    values = pixels(5, 4, 2).astype("i2")
    frames = np.concatenate(values)
    for part, first in enumerate(range(0, 20, frames_a_file), 1):
        own = np.concatenate(frames[first : first + frames_a_file])
        path = tmp_path / f"scan_00001_{part:05}.tif"
        microscopes.scanimage(path, own, settings, version=version, channels=2, first=first + 1)
    times = np.arange(20).repeat(2).reshape(5, 4, 2) * 0.03
    assert_planes(tmp_path, values[:, :3], "TZC", times[:, :3])


@pytest.mark.parametrize("version", [3, 2015, 2020])
def test_scanimages_slow_stacks_with_averaged_frames(tmp_path, version):
    settings = {
        "hStackManager.numSlices": 3,
        "hStackManager.framesPerSlice": 8,
        "hScan2D.logAverageFactor": 2,
    }
    settings |= CHANNELS | ({"hStackManager.enable": "true"} if version == 2020 else {})
    if version == 3:
        settings = {"acq.numberOfZSlices": 3, "acq.numberOfFrames": 8, "acq.numAvgFramesSave": 2}
        settings |= {"acq.savingChannel1": 1, "acq.savingChannel2": 0, "acq.savingChannel3": 1}
    values = pixels(3, 4, 2)
    pages, numbering = values.reshape(24, *values.shape[3:]), {"channels": 2, "first": 2, "stride": 2}
    microscopes.scanimage(tmp_path / "a.tif", pages, settings, version=version, **numbering)
    assert_planes(tmp_path / "a.tif", values, "ZTC")


@pytest.mark.parametrize("channels", [1, 2])
def test_scanimage_3_has_its_last_page_and_its_rate(tmp_path, channels):
    values = pixels(6, channels)
    settings = {"acq.numberOfFrames": 6, "acq.numberOfChannelsSave": channels, "acq.frameRate": 8}
    path = microscopes.scanimage(tmp_path / "a.tif", np.concatenate(values), settings, version=3)
    times = (np.arange(6) / 8).repeat(channels).reshape(6, channels)
    if channels == 1:
        assert_video(va.VideoArray(path), values[:, 0], times[:, 0])
    else:
        assert_planes(path, values, "TC", times)


@pytest.mark.parametrize(
    "settings",
    [
        {"hStackManager.enable": "false", "hStackManager.numSlices": 5, "hStackManager.framesPerSlice": 2},
        {"hFastZ.enable": "false", "hStackManager.numSlices": 5, "hStackManager.framesPerSlice": "Inf"},
    ],
)
def test_scanimages_slices_that_were_not_scanned_and_a_pause_between_files(tmp_path, settings):
    frames, numbers = pixels(12), np.r_[1:7, 101:107]
    for part in range(2):
        own = slice(6 * part, 6 * part + 6)
        microscopes.scanimage(tmp_path / f"a_{part}.tif", frames[own], settings, first=numbers[own][0])
    assert_video(va.VideoArray(tmp_path), frames, numbers * 0.03)
    microscopes.scanimage(tmp_path / "a_1.tif", frames[6:], settings)
    assert va.VideoArray(tmp_path).info.times_repaired  # the clock starts again


@pytest.mark.parametrize("count", [262, 520])
def test_a_classic_scanimage_file_past_2_and_4_gb(tmp_path, count):
    """The file is sparse. Its offsets stay at the largest signed number once they have reached it."""
    with (path := tmp_path / "a.tif").open("wb") as file:
        file.write(b"II*\0" + struct.pack("<I", 8))
        for number in range(count):
            text = file.tell() + 126
            end = text + 256 + 2**23
            tags = [(256, 4, 1, 2048), (257, 4, 1, 2048), (258, 3, 1, 16), (259, 3, 1, 1), (262, 3, 1, 1)]
            tags += [(270, 2, 256, min(text, 2**31 - 1)), (273, 4, 1, min(text + 256, 2**31 - 1))]
            tags += [(277, 3, 1, 1), (278, 4, 1, 2048), (279, 4, 1, 2**23)]
            file.write(struct.pack("<H", 10) + b"".join(struct.pack("<HHII", *tag) for tag in tags))
            file.write(struct.pack("<I", min(end, 2**31 - 1) * (number + 1 < count)))
            said = f"frameNumbers = {number + 1}\nframeTimestamps_sec = {number**2}\nscanimage.SI.a = 1"
            file.write(said.encode().ljust(256, b"\0") + struct.pack("<H", number))
            file.seek(end)
        file.truncate(end)
    video = va.VideoArray(path)
    assert_array_equal(video.times, np.arange(count) ** 2)
    assert video[[0, 254, 255, 256, -1], 0, 0].tolist() == [0, 254, 255, 256, count - 1]
    path.unlink()


def test_scanimages_headers_in_json(tmp_path):
    values = pixels(6, 2)
    text = json.dumps(
        {"SI": {"hChannels": {"channelSave": [1, 2]}, "hStackManager": {"framesPerSlice": "_Inf_"}}}
    )
    header = struct.pack("<4I", 117637889, 3, len(text) + 1, 0) + text.encode() + b"\0"
    times = np.arange(6).repeat(2) / 8
    own = [json.dumps({"frameNumbers": 1 + at // 2, "frameTimestamps_sec": times[at]}) for at in range(12)]
    microscopes.pages(tmp_path / "a.tif", np.concatenate(values), own, header)
    assert_planes(tmp_path / "a.tif", values, "TC", times.reshape(6, 2))


def test_scanimage_with_a_file_for_each_frame(tmp_path):
    values = pixels(4, 4)
    for at, frame in enumerate(np.concatenate(values), 1):
        microscopes.scanimage(tmp_path / f"a_{at:05}.tif", frame[None], FAST_2020, first=at)
    assert_planes(tmp_path, values[:, :3], "TZ", np.arange(16).reshape(4, 4)[:, :3] * 0.03)


def test_scanimage_3_has_a_date_for_each_file_but_no_frame_numbers(tmp_path):
    values, settings = pixels(3, 2), {"acq.numberOfZSlices": 2, "acq.numberOfFrames": 1, "acq.frameRate": 8}
    for at, volume in enumerate(values):
        date = {"internal.triggerTimeString": f"'5/1/2024 10:0{at**2}:00.250'"}
        microscopes.scanimage(tmp_path / f"a{at}.tif", volume, settings | date, version=3)
    assert_planes(tmp_path, values, "TZ", np.array([[0, 0], [60, 60], [240, 240]]))
    microscopes.scanimage(tmp_path / "a1.tif", pixels(3), settings, version=3)
    assert "ends within a volume" in refusal(tmp_path, plane={"Z": 0})


# OME

FILES = {
    "in time": lambda r, t, z, c: f"run{f'_{t // 2}' * (t > 1)}.ome.tif",
    "against the order of names": lambda r, t, z, c: f"{'cba'[t // 2]}.ome.tif",
    "by channel": lambda r, t, z, c: f"run_C{c}.ome.tif",
    "a page each": lambda r, t, z, c: f"TSeries_Cycle{t + 1:05}_Ch{c + 1}_{z + 1:06}.ome.tif",
}


@pytest.mark.parametrize("file_of", FILES.values(), ids=FILES)
@pytest.mark.parametrize("xml_in", ["each", "the first", "a companion"])
def test_an_ome_set_opens_by_its_folder_or_by_any_file(tmp_path, file_of, xml_in):
    values, times = pixels(1, 5, 2, 2), uneven_times(1, 5, 2, 2)
    times[:, 2:] += 30
    holder = {"each": None, "the first": file_of(0, 0, 0, 0), "a companion": "run.companion.ome"}[xml_in]
    paths = microscopes.ome_set(tmp_path, values, file_of, times=times, xml_in=holder)
    if holder is None:
        assert_array_equal(tifffile.imread(paths[0]), values[0])
    for source in (tmp_path, paths[0], paths[-1]):
        assert_planes(source, values[0], "TZC", times[0])


@pytest.mark.parametrize("name", ["in time", "a page each"])
def test_an_ome_set_of_one_plane_has_all_frames_and_its_pauses(tmp_path, name):
    values, times = pixels(1, 6, 1, 1), uneven_times(1, 6, 1, 1)
    times[:, 4:] += 30
    paths = microscopes.ome_set(tmp_path, values, FILES[name], times=times, xml_in=FILES[name](0, 0, 0, 0))
    frames, times = values.squeeze(), times.squeeze()
    for source in (tmp_path, paths[0], paths):
        assert_video(va.VideoArray(source), frames, times)
    kept = len(frames) * (len(paths) - 1) // len(paths)
    assert_video(va.VideoArray(paths[:-1]), frames[:kept], times[:kept])
    backwards = va.VideoArray(paths[::-1])  # a list is joined as given
    assert_array_equal(backwards[-1], frames[len(frames) - kept - 1])
    assert backwards.info.times_repaired

    paths[-1].unlink()
    for source in (paths[0], tmp_path):
        with pytest.warns(va.DecodeWarning, match=f"not beside it: {paths[-1].name}"):
            video = va.VideoArray(source)
        assert_array_equal(video[:], frames[:kept])
        assert not video.check(progress=False).ok


def test_one_channel_of_a_prairie_folder_by_a_glob(tmp_path):
    values, times = pixels(1, 5, 1, 2), uneven_times(1, 5, 1, 2)
    file_of = FILES["a page each"]
    microscopes.ome_set(tmp_path, values, file_of, times=times, xml_in=file_of(0, 0, 0, 0))
    assert_video(va.VideoArray(tmp_path / "*_Ch2_*"), values[0, :, 0, 1], times[0, :, 0, 1])


def test_a_file_of_a_set_without_its_metadata_is_not_guessed_at(tmp_path):
    values = pixels(1, 4, 1, 2)
    first, second = microscopes.ome_set(tmp_path, values, FILES["in time"], xml_in="run.ome.tif")
    first.unlink()
    assert "run.ome.tif would say what its pages are" in refusal(second)
    assert_video(va.VideoArray(second, plane={"Q": "time"}), np.concatenate(values[0, 2:, 0]))


def test_files_of_a_set_that_were_renamed_replaced_or_named_elsewhere(tmp_path):
    values, times = pixels(1, 4, 1, 1), uneven_times(1, 4, 1, 1)
    paths = microscopes.ome_set(tmp_path / "a", values, FILES["in time"], times=times)
    (tmp_path / "renamed").mkdir()
    for number, path in enumerate(paths):
        shutil.copy(path, tmp_path / "renamed" / f"mouse_{number}.ome.tif")
    assert_video(va.VideoArray(tmp_path / "renamed"), values.squeeze(), times.squeeze())

    shutil.copy(microscopes.ome_set(tmp_path / "b", values + 1, FILES["in time"])[1], paths[1])
    assert "of another recording" in refusal(paths[0])

    paths = microscopes.ome_set(
        tmp_path / "c", values, lambda r, t, z, c: ["x.ome.tif", "../y.ome.tif"][t // 2]
    )
    with pytest.warns(va.DecodeWarning, match="not beside it"):
        assert len(va.VideoArray(paths[0])) == 2


@pytest.mark.parametrize("name", ["all.ome.tif", "run_{}.ome.tif"])
def test_the_images_of_ome_are_positions(tmp_path, name):
    values, times = pixels(2, 4, 1, 1), uneven_times(2, 4, 1, 1)
    paths = microscopes.ome_set(tmp_path, values, lambda r, t, z, c: name.format(r), times=times)
    assert_planes(tmp_path, values.squeeze(), "RT", times.squeeze())
    assert_video(va.VideoArray(paths[0], plane={"R": 1}), values[1].squeeze())
    if len(paths) > 1:  # a file stands for its own position
        assert_video(va.VideoArray(paths[1]), values[1].squeeze(), times[1].squeeze())


def test_images_of_other_sizes_and_previews_in_one_ome_file(tmp_path):
    overview, frames = pixels(1, frame=(20, 20)), pixels(6)
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        file.write(overview, metadata={"axes": "TYX"})
        file.write(frames[0, ::2, ::2], subfiletype=1)
        file.write(frames, metadata={"axes": "TYX"})
        file.write(frames[0, ::2, ::2], subfiletype=1)
    assert "R (position, 2)" in refusal(path)
    assert_video(va.VideoArray(path, plane={"R": 0}), overview)
    assert_video(va.VideoArray(path, plane={"R": 2}), frames)


def test_an_ome_file_that_has_lost_the_xml_at_its_end_is_not_guessed_at(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.ome.tif", pixels(5, 2), metadata={"axes": "TCYX"})
    path.write_bytes(path.read_bytes()[:-10])
    assert "has lost the metadata" in refusal(path)
    with pytest.warns(va.DecodeWarning, match="cut short"):
        assert len(va.VideoArray(path, plane={"Q": "time"})) == 10


@pytest.mark.parametrize(
    ("sizes", "first", "end"),
    [
        ('SizeT="6" DimensionOrder="xyczt"', 0, ""),
        ('SizeT="6"', 1, "<!-- saved by a macro -->"),
        ('SizeT="0"', None, ""),
    ],
)
def test_odd_ome_xml(tmp_path, sizes, first, end):
    times = None if first is None else np.arange(6.0) ** 2
    planes = (
        "".join(f'<Plane TheT="{t + first}" DeltaT="{t**2}"/>' for t in range(6)) if first is not None else ""
    )
    xml = f"<OME><Image><Pixels {sizes}><TiffData/>{planes}</Pixels></Image></OME>{end}"
    assert_video(
        va.VideoArray(microscopes.pages(tmp_path / "a.tif", pixels(6), [xml, *[None] * 5])), pixels(6), times
    )


def test_ome_files_of_one_page_with_their_dates(tmp_path):
    values = pixels(3, 1, 1, 1)
    for at in range(3):
        name, date = f"{at}.ome.tif", f"2024-05-01T10:0{at**2}:00"
        microscopes.ome_set(tmp_path, values[[at]], lambda *_, name=name: name, date=date)
    assert_video(va.VideoArray(tmp_path), values.squeeze(), np.array([0, 60, 240]))


def test_pages_that_the_xml_leaves_out_are_reported(tmp_path):
    xml = '<OME><Image><Pixels SizeT="4"><TiffData IFD="0" PlaneCount="4"/></Pixels></Image></OME>'
    path = microscopes.pages(tmp_path / "a.tif", pixels(6), [xml, *[None] * 5])
    with pytest.warns(va.DecodeWarning, match="Left out 2 of the pages"):
        assert len(va.VideoArray(path)) == 4


@pytest.mark.parametrize("name", ["in time", "a page each"])
def test_stamps_that_are_all_zero_leave_the_increment(tmp_path, name):
    values, increment = pixels(1, 5, 1, 1), 'TimeIncrement="250" TimeIncrementUnit="ms"'
    microscopes.ome_set(tmp_path, values, FILES[name], times=np.zeros((1, 5, 1, 1)), attributes=increment)
    assert_video(va.VideoArray(tmp_path), values.squeeze(), np.arange(5) / 4)


def test_separate_ome_files_lie_apart_by_their_dates(tmp_path):
    values, own_times = pixels(3, 4, 1, 1), np.arange(4).reshape(1, 4, 1, 1) * 0.3
    for number, date in enumerate(["2024-05-01T10:00:00", "2024-05-01T10:01:00", "2024-05-01T10:01:01"]):
        name = f"{number}.ome.tif"
        microscopes.ome_set(
            tmp_path, values[[number]], lambda *_, name=name: name, times=own_times, date=date
        )
    times = np.add.outer([0, 60, 61.2], own_times.ravel())  # dates have whole seconds
    assert_video(va.VideoArray(tmp_path), np.concatenate(values.squeeze()), times.ravel())


# Micro-Manager and Pycro-Manager


@pytest.mark.parametrize("most_pages", [1000, 7])
def test_micromanagers_stacks(tmp_path, most_pages):
    values, times = pixels(2, 5, 2, 2), uneven_times(2, 5, 2, 2)
    paths = microscopes.micromanager(tmp_path, values, times, most_pages)
    series = tifffile.TiffFile(paths[0]).series[0]
    assert_array_equal(series.asarray().transpose([*map(series.axes.index, "RTZCYX")]), values)
    series.parent.close()
    assert_planes(tmp_path, values, "RTZC", times)
    assert_planes(paths[-1], values[1], "TZC", times[1])
    assert "0 is GFP, 1 is DAPI" in refusal(paths[0])
    assert_video(va.VideoArray(paths[0], plane={"R": 1, "Z": 0, "C": 1}), values[1, :, 0, 1])


def test_micromanagers_files_that_were_renamed_or_copied(tmp_path):
    values, times = pixels(1, 6, 1, 1), uneven_times(1, 6, 1, 1)
    paths = microscopes.micromanager(tmp_path, values, times, 4)
    paths = [path.rename(path.with_name(path.name.replace("run", "mouse"))) for path in paths]
    tifffile.imwrite(tmp_path / "mouse_MMStack_Pos0_registered.tif", pixels(6))
    assert_video(va.VideoArray(paths[0]), values.squeeze(), times.squeeze())
    shutil.copy(paths[1], tmp_path / "mouse_MMStack_Pos0_1 - Copy.ome.tif")
    (tmp_path / "mouse_MMStack_Pos0_notes.tif").touch()
    assert_video(va.VideoArray(paths[0]), values.squeeze(), times.squeeze())
    shutil.copy(paths[1], tmp_path / "mouse_MMStack_Pos0_2.ome.tif")
    assert "as copies do" in refusal(paths[0])


def test_a_file_that_is_missing_within_micromanagers_stacks(tmp_path):
    values, times = pixels(1, 6, 1, 1), uneven_times(1, 6, 1, 1)
    paths = microscopes.micromanager(tmp_path, values, times, 2)
    paths[1].unlink()
    for source in (tmp_path, paths[0]):
        with pytest.warns(va.DecodeWarning, match=f"not beside it: {paths[1].name}"):
            assert_allclose(va.VideoArray(source).times, times.ravel()[[0, 1, 4, 5]] - times.min())


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("img_channel{c:03}_position000_time{t:09}_z{z:03}.tif", '"Metadata-Default/{name}": {{'),
        ("img_{t:09}_{colour}_{z:03}.tif", '"FrameKey-{t}-{c}-{z}": {{"FileName": "{name}",'),
    ],
)
def test_micromanagers_separate_images(tmp_path, name, entry):
    values, times, entries = pixels(4, 3, 2), uneven_times(4, 3, 2), ""
    for t, z, c in np.ndindex(times.shape):
        own = name.format(t=t, z=z, c=c, colour=["GFP", "DAPI"][c])
        tifffile.imwrite(tmp_path / own, values[t, z, c], metadata=None)
        entries += entry.format(t=t, z=z, c=c, name=own) + f' "ElapsedTime-ms": {1000 * times[t, z, c]}}},\n'
    (tmp_path / "metadata.txt").write_text('{"Summary": {},\n' + entries)
    assert_planes(tmp_path, values, "TZC", times)


def ndtiff_places(*sizes):
    return [{"time": t, "z": z - 1, "channel": ["red", "green"][c]} for t, z, c in np.ndindex(sizes)]


@pytest.mark.parametrize("most_pages", [1000, 7])
@pytest.mark.parametrize("pages_have_axes", [True, False])
def test_ndtiff(tmp_path, most_pages, pages_have_axes):
    values, times = pixels(5, 3, 2), uneven_times(5, 3, 2)
    frames, places = values.reshape(30, *values.shape[3:]), ndtiff_places(5, 3, 2)
    paths = microscopes.ndtiff(
        tmp_path, frames, places, times.ravel(), most_pages, pages_have_axes=pages_have_axes
    )
    assert_array_equal(tifffile.imread(paths[0]), values)
    for source in (tmp_path, paths[0]):
        assert_planes(source, values, "TZC", times)
    assert "0 is red, 1 is green" in refusal(tmp_path)

    (tmp_path / "NDTiff.index").unlink()
    if not pages_have_axes:
        assert "NDTiff.index would say" in refusal(paths[0])
    elif len(paths) == 1:
        assert_planes(paths[0].read_bytes(), values, "TZC", times)
    else:  # the second file begins with green
        assert "do not all have the same axis C" in refusal(paths[0], plane={"Z": 0, "C": 0})


def test_ndtiff_of_8_bits_and_with_an_axis_of_the_users_own(tmp_path):
    frames, times = pixels(6).astype("u1"), uneven_times(6)
    microscopes.ndtiff(tmp_path, frames, [{"frame": number} for number in range(6)], times)
    assert_video(va.VideoArray(tmp_path), frames, times)
    microscopes.ndtiff(tmp_path, frames, [{"time": t, "led": led} for t, led in np.ndindex(3, 2)], times)
    assert_planes(tmp_path, frames.reshape(3, 2, *frames.shape[1:]), "TQ", times.reshape(3, 2))


def test_a_channel_that_skips_moments_has_its_own_times(tmp_path):
    places = [{"time": t, "channel": c} for t, c in np.ndindex(6, 2) if not (c and t % 3)]
    frames, times = pixels(len(places)), uneven_times(len(places))
    microscopes.ndtiff(tmp_path, frames, places, times)
    assert_video(va.VideoArray(tmp_path, plane={"C": 1}), frames[[1, 5]], times[[1, 5]])


# MetaMorph


def test_stk(tmp_path):
    frames, milliseconds = pixels(6), np.array([1000, 1500, 2100, 2500, 3000, 9000])
    path = microscopes.stk(tmp_path / "a.stk", frames, milliseconds)
    assert_video(va.VideoArray(path), frames, milliseconds / 1000)
    path = microscopes.stk(tmp_path / "b.stk", frames, milliseconds, wavelengths=[340, 380] * 3)
    assert_planes(path, frames.reshape(3, 2, *frames.shape[1:]), "TC", milliseconds.reshape(3, 2) / 1000)
    volumes, milliseconds = frames.reshape(3, 2, *frames.shape[1:]), milliseconds.reshape(3, 2)
    paths = [microscopes.stk(tmp_path / f"t{t}.stk", volumes[t], milliseconds[t], z_step=2) for t in range(3)]
    assert_planes(paths, volumes, "TZ", milliseconds / 1000)


def test_metaseries(tmp_path):
    frames, seconds = pixels(6), np.array([0.5, 1.05, 1.5, 2.005, 3, 4])
    dates = [{"acquisition-time-local": f"20240501 10:00:0{int(s)}.{round(s % 1 * 1000)}"} for s in seconds]
    drifting = [date | {"z-position": z} for date, z in zip(dates, [5, 5.1, 5.1, 4.9, 5.3, 5], strict=True)]
    assert_video(va.VideoArray(microscopes.metaseries(tmp_path / "a.tif", frames, drifting)), frames, seconds)
    for axis, key, values in (
        ("C", "_IllumSetting_", "abc"),
        ("Z", "z-position", (1, 2, 3, 1.01, 2.01, 3.01)),
    ):
        properties = [date | {key: values[at % len(values)]} for at, date in enumerate(dates)]
        path = microscopes.metaseries(tmp_path / f"{axis}.tif", frames, properties)
        assert_planes(path, frames.reshape(2, 3, *frames.shape[1:]), "T" + axis, seconds.reshape(2, 3))
    paths = [
        microscopes.metaseries(tmp_path / f"t{at}.tif", frames[[at]], [own])
        for at, own in enumerate(properties)
    ]
    assert_planes(paths, frames.reshape(2, 3, *frames.shape[1:]), "TZ", seconds.reshape(2, 3))
    drifting = [date | {"z-position": 5 + at / 40} for at, date in enumerate(dates)]
    assert_video(va.VideoArray(microscopes.metaseries(tmp_path / "b.tif", frames, drifting)), frames, seconds)
