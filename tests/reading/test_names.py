"""Which folders, globs and lists are one recording, and what a refusal tells the user to pass instead."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

import clips
import dask
import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from servers import serve

import videoarray as va


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("one") / "one.avi", 1, "mpeg4").read_bytes()


@pytest.fixture
def rig(tmp_path, content):
    """Makes a folder of files with these names, and gives a glob for it if they are in subfolders."""

    def make(names):
        for name in names:
            (path := tmp_path / "rig [1]" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return tmp_path / "rig [1]" / ("**/*" if "/" in "".join(names) else "")

    return make


def split(names):
    return [name.replace("~", " ") for name in names.split()]


def opened(source):
    return [
        re.split(r"rig(?: \[1\])?/", segment.source.replace(os.sep, "/"))[-1]
        for segment in va.VideoArray(source, index=False).segments
    ]


def refusal(source):
    """The message, and the source that it ends with."""
    with pytest.raises(ValueError, match="pass ") as caught:
        va.VideoArray(source)
    said, _, remedy = str(caught.value).rpartition("pass ")
    return said, eval(remedy)


def counted(form, numbers):
    return " ".join(form.format(number) for number in numbers)


RECORDINGS = {
    "one file": "anything.mp4",
    "Miniscope 3": counted("msCam{}.avi", range(1, 12)),
    "Miniscope 3, sessions": "H9_M5_S3/behavCam1.avi H9_M5_S3/behavCam2.avi H10_M15_S0/behavCam1.avi",
    "Miniscope 4": counted("{}.avi", range(11)),
    "Miniscope 4, sessions": "2021_03_04/10_11_12/Miniscope/0.avi 2021_03_04/10_11_12/Miniscope/1.avi "
    "2021_03_04/14_00_59/Miniscope/0.avi 2021_03_09/09_01_02/Miniscope/0.avi",
    "Motif": counted("{:06}.mp4", range(3)),
    "Motif, long": counted("{:06}.mp4", range(58, 102)),
    "GoPro": "GH011552.MP4 GH021552.MP4 GH031552.MP4",
    "GoPro HEVC": "GX010007.MP4 GX020007.MP4",
    "older GoPro": "GOPR0007.MP4 GP010007.MP4 GP020007.MP4",
    "AVCHD": "00000.MTS 00001.MTS 00002.MTS",
    "DJI": "DJI_0099.MP4 DJI_0100.MP4 DJI_0101.MP4",
    "DJI, dated": "DJI_20240131235500_0007_D.MP4 DJI_20240201000012_0008_D.MP4",
    "ffmpeg, after a camera": "cam_000.mp4 cam_001.mp4",
    "after a subject": "arena_1.mp4 arena_2.mp4",
    "timed, after a camera": "cam_09-30-00.mp4 cam_10-00-00.mp4",
    "Sony": "C0009.MP4 C0010.MP4",
    "ffmpeg": "out998.ts out999.ts out1000.ts",
    "dashcam": "2024_0131_235800_041F.MP4 2024_0131_235900_042F.MP4 2024_0201_000000_043F.MP4",
    "dashcam, short year": "FILE231231-235900-000123F.MP4 FILE240101-000000-000124F.MP4",
    "dashcam, no counter": "20240131_125900_NF.mp4 20240131_130000_NF.mp4 20240131_170312_NF.mp4",
    "recorder": "ch01_20240131230000.mp4 ch01_20240201000000.mp4",
    "start and end": "20240131230000-20240131233000.mp4 20240131233000-20240201000000.mp4",
    "dated": "2024-01-31_23-00.mp4 2024-02-01_00-00.mp4 2024-02-01_00-30.mp4",
    "dates alone": "2023-12-30.mp4 2023-12-31.mp4 2024-01-05.mp4",
    "dates without zeros": "2024-9-30.mp4 2024-10-1.mp4",
    "dated, after a camera": "cam_2024-01-31_23-00-00.mp4 cam_2024-02-01_00-00-00.mp4",
    "dated, after a mouse": "mouse3_2024-01-31.mp4 mouse3_2024-02-02.mp4",
    "hours and minutes": "20240131_1230.mp4 20240131_1300.mp4 20240131_1415.mp4",
    "every minute": "20240131_0959.mp4 20240131_1000.mp4 20240131_1001.mp4",
    "Bonsai": "video2024-01-31T09_59_58.avi video2024-01-31T10_59_59.avi",
    "OBS": "2024-01-31~23-45-01.mkv 2024-02-01~00-00-02.mkv",
    "milliseconds": "20240131_100000_923.mp4 20240131_100100_057.mp4 20240131_100200_411.mp4",
    "dotted": "2024.01.31~-~09.59.58.mp4 2024.01.31~-~10.02.03.mp4",
    "short year": "240131_235900.mp4 240201_000000.mp4",
    "since 1970": "1706742000.mp4 1706742061.mp4 1706742119.mp4",
    "times alone": "09-30-00.mp4 10-00-00.mp4 10-30-01.mp4",
    "date and counter": "2024-01-31_0.avi 2024-01-31_1.avi 2024-02-01_0.avi",
    "date and running counter": "20240131_0001.avi 20240131_0002.avi 20240201_0003.avi",
    "counter and date": "1_31-01-2024.avi 2_01-02-2024.avi",
    "one date, year last": "01-31-2024_9.avi 01-31-2024_10.avi",
    "one time with PM": "2024-01-31~9.05~PM_1.avi 2024-01-31~9.05~PM_2.avi",
    "dated folders": "2024/01/31/22.mp4 2024/01/31/23.mp4 2024/02/01/00.mp4 2024/02/05/00.mp4",
    "days": "day9/a/0.avi day9/a/1.avi day10/a/0.avi",
    "days in names": "day1_0.avi day1_1.avi day2_0.avi",
    "one camera": "cam1_0.mp4 cam1_1.mp4",
    "first frames": "0.avi 1000.avi 2000.avi 3000.avi",
    "uneven first frames": "f0.avi f998.avi f2003.avi",
    "unnumbered first": "rec.avi rec~(2).avi rec~(3).avi",
    "unnumbered before 1": "rec.avi rec_001.avi rec_002.avi",
    "unnumbered before a part": "m3_20240131.avi m3_20240131-part2.avi",
    "decimals": "t0.25.avi t0.5.avi t1.avi t1.125.avi t10.0.avi",
    "counter after a dot": counted("take7.{}.avi", range(1, 12)),
}


@pytest.mark.parametrize("scheme", RECORDINGS)
def test_ordinary_rigs_open_in_order(rig, scheme):
    names = split(RECORDINGS[scheme])
    assert opened(rig(names)) == names


# The files that the remedy opens, the others, and words of the message.
REFUSED = {
    "cameras": ("cam1_0.mp4 cam1_1.mp4", "cam2_0.mp4 cam2_1.mp4", "cam2_0.mp4, cam2_1.mp4"),
    "cameras, a file each": ("Camera~1.mp4", "Camera~2.mp4", "Camera 2.mp4"),
    "cameras, dated": ("ch1_2024-01-31.mp4 ch1_2024-02-01.mp4", "ch2_2024-02-02.mp4", "ch2_"),
    "cameras in folders": ("cam1/0.avi cam1/1.avi", "cam2/0.avi cam2/1.avi", "cam2/0.avi"),
    "cameras by number": ("1_0.mp4 1_1.mp4", "2_0.mp4 2_1.mp4", "two numbers count"),
    "cameras by two digits": ("01_00.mp4 01_01.mp4", "02_00.mp4 02_01.mp4", "02_00.mp4"),
    "cameras by a letter": ("c0_2024-01-31_10-00-00.avi", "c1_2024-01-31_10-00-01.avi", "c1_"),
    "cameras by a long word": ("usbcam0_000.mp4", "usbcam1_000.mp4", "usbcam1"),
    "cameras by serial number": ("21187335.mp4", "22053411.mp4", "22053411"),
    "Motif's cameras": (
        "a_20240131_101010.21187335/000000.mp4 a_20240131_101010.21187335/000001.mp4",
        "a_20240131_101010.22053411/000000.mp4",
        "22053411",
    ),
    "Miniscope's cameras": ("msCam1.avi msCam2.avi", "behavCam1.avi behavCam2.avi", "behavCam1"),
    "sides": ("left.mp4", "right.mp4", "right.mp4"),
    "sides with parts": ("0_left.mp4 1_left.mp4", "0_right.mp4", "0_right.mp4"),
    "front and rear": (
        "2024_0131_235800_041F.MP4 2024_0131_235900_043F.MP4",
        "2024_0131_235800_042R.MP4",
        "R.",
    ),
    "animals": ("mouse1.mp4", "mouse2.mp4", "mouse2"),
    "GoPro": ("GH011552.MP4 GH021552.MP4", "GH011553.MP4", "GH011553"),
    "older GoPro": ("GOPR0007.MP4 GP010007.MP4", "GOPR0008.MP4", "GOPR0008"),
    "GoPro, a chapter lost": ("GH011552.MP4", "GH031552.MP4", "missing"),
    "labelled": ("msCam1.avi msCam2.avi", "msCamAll.avi msCam1DLC_labeled.avi", "msCam1DLC_labeled.avi"),
    "all labelled": ("0.avi 1.avi", "0_labeled.avi 1_labeled.avi", "0_labeled.avi"),
    "copy": ("0.avi 1.avi", "1~-~Copy.avi", "1 - Copy.avi"),
    "numbered copy": (counted("{}.avi", range(11)), "1~(2).avi", "1 (2).avi"),
    "second download": ("rec.avi", "rec~(1).avi", "rec (1).avi"),
    "converted": ("0.avi 1.avi", "0.mp4", "0.mp4"),
    "same number": ("01.avi 02.avi", "2.avi", "same number"),
    "sizes": ("a_720p.mp4", "a_1080p.mp4", "a_1080p"),
    "versions": ("cut_v1.mp4", "cut_v2.mp4", "cut_v2"),
    "joined": ("rec_0.avi rec_1.avi", "rec.avi", "rec.avi"),
    "joined and converted": ("rec_1.avi rec_2.avi", "rec.mp4", "rec.mp4"),
    "output": ("rec.avi rec~(2).avi", "overlay.mp4", "overlay.mp4"),
    "missing": ("0.avi 1.avi", "3.avi", "missing between these: 1.avi, 3.avi"),
    "missing of three": ("000000.mp4", "000002.mp4", "missing"),
    "missing in the hundreds": ("000100.mp4 000101.mp4", "000103.mp4", "missing"),
    "missing of many": (counted("{}.avi", range(12)), "13.avi 14.avi", "11.avi, 13.avi"),
    "missing thousand": ("0.avi 1000.avi", "3000.avi", "missing"),
    "missing second part": ("rec~(3).avi rec~(4).avi", "rec.avi", "rec.avi"),
    "missing in a dashcam": (
        "20240131235800_041.MP4 20240131235900_042.MP4",
        "20240201000100_044.MP4",
        "044",
    ),
    "missing after a date": ("20240131_0001.avi 20240131_0002.avi", "20240131_0004.avi", "missing"),
    "missing in a folder": ("day1/0.avi day1/1.avi", "day2/1.avi day2/2.avi", "missing"),
    "missing, and a stray": ("0.avi 1.avi", "3.avi out.mp4", "out.mp4"),
    "day first": ("31-01-2024.mp4 01-02-2024.mp4", "", "do not begin with the year"),
    "month first": ("12_31_2023.mp4 1_1_2024.mp4", "", "do not begin with the year"),
    "day first, no dashes": ("31012024_1000.mp4 01022024_0900.mp4", "", "do not begin with the year"),
    "short year last": ("12-31-23.mp4 01-01-24.mp4", "", "do not begin with the year"),
    "short year last, no dashes": ("310124.mp4 010224.mp4", "", "do not begin with the year"),
    "AM and PM": ("2024-01-11~10.00.00~AM.mov 2024-01-11~9.00.00~PM.mov", "", "AM or PM"),
    "over midnight": ("23-30-00.mp4 00-00-00.mp4", "", "no date"),
    "animals in folders": ("mouse_1/0.avi", "mouse_2/0.avi", "mouse_2"),
    "noon": ("12pm.mov 1pm.mov", "", "AM or PM"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_odd_files_and_a_source_that_opens(rig, case):
    kept, others, words = REFUSED[case]
    said, remedy = refusal(rig(split(f"{kept} {others}")))
    assert words in said.partition("by its names")[2]
    assert opened(remedy) == split(kept)


def test_the_remedy_is_a_glob_where_one_will_do(rig):
    folder = rig(split("cam1_0.mp4 cam1_1.mp4 cam2_0.mp4"))
    assert refusal(folder)[1] == str(folder / "cam1_*.mp4")


def test_a_remedy_takes_no_file_that_the_users_glob_left_out(rig):
    folder = rig(split("a0.mp4 a1.mp4 b0.mp4 all.mp4"))
    assert opened(refusal(folder / "??.mp4")[1]) == ["a0.mp4", "a1.mp4"]


@pytest.mark.parametrize(
    "names",
    [
        counted("{}.avi", range(11)),
        "9.avi 10.avi",
        "rec.avi rec~(2).avi rec~(3).avi",
        "day2/0.avi day10/0.avi",
        "cam1_2.avi cam1_10.avi cam2_2.avi cam2_10.avi",
        "1_2.avi 1_10.avi 2_2.avi 2_10.avi",
    ],
)
@pytest.mark.parametrize("kind", [str, Path])
def test_a_list_sorted_as_text_is_refused(rig, tmp_path, names, kind):
    rig(names := split(names))
    said, remedy = refusal(sorted(kind(tmp_path / "rig [1]" / name) for name in names))
    assert "sorted as text" in said and opened(remedy) == names


@pytest.mark.parametrize(
    "names",
    [
        "2.avi 1.avi",
        "0.avi 2.avi",
        "left.avi right.avi",
        "10.avi 2.avi 1.avi",
        "01-02-2024.avi 31-01-2024.avi",
    ],
)
def test_any_other_list_is_taken_as_given(rig, names):
    folder = rig(names := split(names))
    assert opened([folder / name for name in names]) == names


def test_a_glob_in_a_list_allows_the_order_of_text(rig):
    folder = rig(["10.avi", "2.avi"])
    assert opened([folder / "1[0].avi", folder / "2.avi"]) == ["10.avi", "2.avi"]


def test_separate_videos_need_no_pattern(rig):
    folder = rig(["left.avi", "10.avi", "2.avi"])
    found = va.map_videos(lambda batch: batch[:, 0, 0, 0], folder, progress=False)
    assert [Path(source).name for source in found["source"].values] == ["2.avi", "10.avi", "left.avi"]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_a_dangling_link_is_not_passed_over(rig, tmp_path):
    folder = rig(["day1/0.avi", "day1/1.avi"]).parent.parent
    (folder / "day1/2.avi").symlink_to(tmp_path / "unmounted")
    for source in (folder / "day1", folder / "day1/*.avi"):
        said, remedy = refusal(source)
        assert "links to nothing: 2.avi" in said and opened(remedy) == ["day1/0.avi", "day1/1.avi"]
    (folder / "day1/2.avi").unlink()
    (folder / "day2").symlink_to(tmp_path / "unmounted")
    for pattern in ("day*/*.avi", "day*/**/*.avi"):
        with pytest.raises(ValueError, match="day2 is a link to nothing"):
            va.VideoArray(folder / pattern)


class Flaky(MemoryFileSystem):
    """Its listing of the folder day2 fails `failures` times."""

    protocol, failures = "flaky", 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("flaky://", "memory://"))

    def ls(self, path, detail=True, **options):
        if path.rstrip("/").endswith("day2") and Flaky.failures:
            Flaky.failures -= 1
            raise ConnectionResetError
        return super().ls(path, detail, **options)


@pytest.mark.parametrize("pattern", ["day*/*.avi", "**/*.avi", "**"])
def test_a_listing_that_fails_is_tried_again_and_then_raises(content, tmp_path, pattern):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    root, names = f"flaky://{tmp_path.name}/rig", ["day1/0.avi", "day2/0.avi"]
    Flaky().pipe({f"{root}/{name}": content for name in names})
    with dask.config.set({"videoarray.retries": 1}):
        Flaky.failures = 1
        assert opened(f"{root}/{pattern}") == names
        Flaky.failures = 2
        with pytest.raises(OSError, match=r"day2.*2 attempt"):
            va.VideoArray(f"{root}/{pattern}")
    Flaky().rm(root, recursive=True)


def test_an_index_pages_links_are_read_as_a_browser_reads_them(content, tmp_path):
    (folder := tmp_path / "rig").mkdir()
    names = ["a&b.avi", "a&b (2).avi", "a&b (3).avi"]
    for name in names:
        (folder / name).write_bytes(content)
    links = [
        "../",
        "?C=N&amp;O=D",
        "../other.avi",
        "./a&amp;b.avi",
        "a%26b%20%282%29.avi",
        "./a&amp;b (2).avi",
    ]
    links += ["/rig/a&amp;b%20(3).avi#t=1"]
    (folder / "index.html").write_text("<html>" + "".join(f'<a href="{link}">a</a>' for link in links))
    with serve(tmp_path) as server:
        for pattern in ("", "*.avi", "a&b*"):
            video = va.VideoArray(server.url("rig") + "/" + pattern)
            assert [unquote(segment.source).rpartition("/")[2] for segment in video.segments] == names


@pytest.mark.parametrize(
    ("kinds", "format"),
    [
        (("gray16le", "gray10le"), None),
        (("yuv420p10le", "yuv420p12le"), "luma"),
        (("gray", "yuv420p"), "luma"),
    ],
)
def test_segments_whose_levels_differ_are_refused(tmp_path, kinds, format):
    for number, kind in enumerate(kinds):
        clips.write(tmp_path / f"{number}.mkv", 1, "ffv1", pix_fmt=kind)
    with pytest.raises(va.VideoError, match=r"1\.mkv: its levels.*format='gray16'"):
        va.VideoArray(tmp_path, format=format)
    first, second = va.VideoArray(tmp_path, format="gray16")[:].mean(axis=(1, 2))
    assert np.isclose(first, second, rtol=0.02)
