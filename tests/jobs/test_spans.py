"""A table of spans as the sources of `Clips` and `map_videos`."""

import io
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import clips
import hooks
import numpy as np
import pandas as pd
import pyarrow
import pytest
import xarray as xr
from distributed import Client
from numpy.testing import assert_array_equal
from servers import serve

import videoarray as va
from videoarray._expressions.labels import timeline_of

QUIET = {"progress": False}
BOTH = pytest.mark.parametrize(
    "take", [lambda table: va.Clips(table, (2, 1)), lambda table: va.map_videos(numbers, table, **QUIET)]
)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Three seconds each. b.mkv shows the numbers from 100 on, and its times are rounded to milliseconds."""
    folder = tmp_path_factory.mktemp("spans")
    clips.write(folder / "a.mp4", 30, rate=10)
    clips.write(folder / "b.mkv", 90, first=100)
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "set"))
    return tmp_path / "set"


def table_of(*rows):
    return pd.DataFrame(rows, columns=["source", "start", "stop"])


def numbers(batch):
    return clips.numbers_of(batch)


def rows_by_video(result):
    return [
        result["result"].values[result["row_video"] == at].tolist() for at in range(result.sizes["video"])
    ]


class Counting:
    def __init__(self):
        self.seen = []

    def __call__(self, batch):
        self.seen += numbers(batch)
        return numbers(batch)


SPANS = [
    (("a.mp4", 0.5, 1.0), range(5, 10)),
    (("a.mp4", 0.51, 1.01), range(6, 11)),
    (("a.mp4", 0.1 * 3, 0.1 * 7), range(3, 7)),  # both products are a little too large
    (("a.mp4", 2.5, 99), range(25, 30)),
    (("a.mp4", 2.9, np.inf), range(29, 30)),
    (("a.mp4", -1, 0.2), range(2)),
    (("a.mp4", None, 0.3), range(3)),
    (("a.mp4", 2.7, None), range(27, 30)),
    (("a.mp4", None, None), range(30)),
    (("b.mkv", 1, 2), range(130, 160)),
    (("a.mp4", 0.5, 1.0), range(5, 10)),
]


def test_a_row_has_the_frames_from_its_start_to_before_its_stop():
    table = table_of(*(row for row, _ in SPANS)).set_axis(range(50, 50 - len(SPANS), -1))
    assert rows_by_video(va.map_videos(numbers, table, **QUIET)) == [list(shown) for _, shown in SPANS]

    dataset = va.Clips(table, (40, 1))
    assert dataset.sources == tuple(table["source"])
    for position, ((source, _, _), shown) in enumerate(SPANS):
        item = dataset[position]
        assert item["video"] == position
        assert numbers(item["pixels"]) == [*shown, *[shown[-1]] * (40 - len(shown))]
        assert_array_equal(item["frames"], np.array(numbers(item["pixels"])) % 100)
        assert_array_equal(item["times"], va.VideoArray(source).times[item["frames"]], strict=True)


def test_random_clips_cover_a_span_and_never_leave_it():
    dataset = va.Clips(table_of(("a.mp4", 1, 2)), (3, 2), per_video=60)
    assert {tuple(item["frames"]) for item in dataset} == {(at, at + 2, at + 4) for at in range(10, 16)}
    spread = va.Clips(table_of(("a.mp4", 1, 2)), (3, 2), per_video=2, random=False)
    assert [item["frames"][0] for item in spread] == [10, 15]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fps": 1}, [101, 131]),
        ({"count": 2}, [116, 146]),
        ({"clip": (2, 29), "count": 2}, [101, 131]),
    ],
)
def test_map_videos_samples_within_a_span(options, expected):
    def first(batch):
        return numbers(batch[:, 0] if "clip" in options else batch)

    result = va.map_videos(first, table_of(("b.mkv", 0.03, 2.03)), **options, **QUIET)
    assert rows_by_video(result) == [expected]


def test_a_rate_takes_no_frame_for_the_moment_at_which_a_selection_ends():
    selections = {start: va.imread("b.mkv")[start : start + 60] for start in range(4)}
    result = va.map_videos(numbers, selections, fps=1, **QUIET)
    assert rows_by_video(result) == [[100 + start, 130 + start] for start in range(4)]


def test_a_store_with_such_a_frame_loses_it_on_a_resume(monkeypatch):
    def as_in_0_3_0(expression, fps):
        clock = timeline_of(expression, fps)
        return clock._replace(duration=clock.times[-1] - clock.times[0] + 1 / 30)

    sources = {"slice": va.imread("b.mkv")[:60], "whole": "a.mp4"}
    with monkeypatch.context() as patch:
        patch.setattr("videoarray._jobs.opening.timeline_of", as_in_0_3_0)
        assert rows_by_video(va.map_videos(numbers, sources, "out", fps=1, **QUIET))[0] == [100, 130, 159]
    result = va.map_videos(numbers, sources, "out", fps=1, resume=True, **QUIET)
    assert rows_by_video(result) == [[100, 130], [0, 10, 20]]


def test_neighbours_and_a_carry_stay_within_a_span():
    def before(batch):
        return numbers(batch[:-1])

    def count(batch, *, carry):
        carry.extend(batch)
        return np.arange(len(carry) - len(batch), len(carry))

    table = table_of(("a.mp4", 1, 1.3), ("a.mp4", 1.3, 1.5))
    assert rows_by_video(va.map_videos(before, table, overlap=(1, 0), **QUIET)) == [[10, 10, 11], [13, 13]]
    assert rows_by_video(va.map_videos(count, table, carry=list, **QUIET)) == [[0, 1, 2], [0, 1]]


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.astype({"start": "float32", "stop": "float32"}),
        lambda table: table.astype({"start": str, "stop": str, "source": "category"}),
        lambda table: table.convert_dtypes(),
        lambda table: table.astype({"stop": "Sparse[float]"}),
        lambda table: pd.read_csv(io.StringIO(table.to_csv()), keep_default_na=False),
        lambda table: pd.read_csv(io.StringIO(table.to_csv()), dtype=pd.ArrowDtype(pyarrow.string())),
        lambda table: table.assign(stop=pd.to_timedelta(table["stop"], "s").astype(object)),
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: table.assign(**{name: pd.to_timedelta(table[name], "s") for name in ("start", "stop")}),
        lambda table: table.assign(source=table["source"].map(Path)),
        lambda table: pd.read_csv(io.BytesIO(table.to_csv(lineterminator="\r\n").encode("utf-8-sig"))),
    ],
)
def test_columns_of_any_dtype_give_the_same_frames(convert):
    table = convert(table_of(("a.mp4", 0.1, 0.3), ("a.mp4", 2.7, None), ("a.mp4", 1.1, 1.2)))
    assert [item["frames"].tolist() for item in va.Clips(table, (3, 1))] == [
        [1, 2, 2],
        [27, 28, 29],
        [11] * 3,
    ]


def test_a_source_may_be_anything_that_is_one_video(folder):
    with tarfile.open("shard.tar", "w") as shard:
        shard.add("a.mp4")
    for at in range(2):
        clips.write(folder / f"part{at}.mp4", 10, rate=10, first=10 * at)
    parts = ["part0.mp4", "part1.mp4"]
    timed = xr.DataArray(va.VideoArray("a.mp4")[:], dims=["time", "y", "x", "channel"])
    timed["time"] = np.arange(30) / 10
    sources = ["tar://a.mp4::shard.tar", (folder / "a.mp4").read_bytes(), parts, np.array(parts), "part*.mp4"]
    sources += [timed, va.VideoArray("a.mp4"), va.VideoArray("a.mp4")]
    table = pd.DataFrame({"source": np.fromiter(sources, object), "start": 0.9, "stop": 1.1})
    assert [numbers(item["pixels"]) for item in va.Clips(table, (2, 1))] == [[9, 10]] * len(sources)
    assert rows_by_video(va.map_videos(numbers, table, **QUIET)) == [[9, 10]] * len(sources)


def test_bytes_from_parquet_are_sent_once_and_have_a_store(folder):
    data = (folder / "a.mp4").read_bytes()
    table_of(*((data, at / 10, at / 10 + 0.05) for at in range(20))).to_parquet("set.parquet")
    table = pd.read_parquet("set.parquet")
    sent = pickle.dumps(va.Clips(table, (1, 1)))
    assert len(sent) < 2 * len(data)
    assert [numbers(item["pixels"]) for item in pickle.loads(sent)] == [[at] for at in range(20)]
    assert va.map_videos(numbers, table, "out", **QUIET)["result"].values.tolist() == list(range(20))


def test_a_large_table_touches_no_file_and_pickles_as_a_few_arrays(folder, counts, monkeypatch):
    row_count = 500_000
    real = f"{folder}/a.mp4"
    sources = [real, *(f"{folder}/{at}.mp4" for at in range(row_count - 2)), real]
    table = pd.DataFrame({"source": sources, "start": 1.0, "stop": 2.0, "label": "x"})
    looks = []
    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "scandir"):
            patch.setattr(f"os.{name}", lambda *arguments, **options: looks.append(arguments))
        dataset = va.Clips(table, 4, fps=8)
        sent = pickle.dumps(dataset)
    assert len(dataset) == row_count and not looks and not counts.opens
    assert len(sent) < 40 * row_count
    assert pickle.loads(sent)[-1]["video"] == row_count - 1


def test_a_dataset_keeps_its_table_and_its_folder(tmp_path, monkeypatch):
    table = table_of(("a.mp4", 1.0, 1.1))
    dataset = va.Clips(table, (1, 1))
    table.loc[0, ["start", "stop"]] = 2.0, 2.1
    monkeypatch.chdir(tmp_path)
    assert dataset[0]["frames"].tolist() == [10]


@pytest.mark.small_files
@pytest.mark.parametrize("cores", [1, 4])
def test_a_file_is_scanned_once_for_all_its_spans(counts, monkeypatch, cores):
    hooks.set_cores(monkeypatch, cores)
    table = table_of(*((source, at / 2, at / 2 + 0.1) for at in range(6) for source in ("a.mp4", "b.mkv")))
    list(va.Clips(table, (1, 1)))
    assert len(counts.scans) == 2
    va.map_videos(numbers, table, concurrency=1, **QUIET)
    assert len(counts.scans) == 4


@BOTH
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda table: table.rename(columns={"source": "path"}),
            "no column 'source', but has 'path', 'start'",
        ),
        (lambda table: table.rename(columns={"stop": "end"}), "no column 'stop', but has 'end'"),
        (lambda table: table.rename(columns={"stop": "duration"}), "no column 'stop', but has 'duration'"),
        (
            lambda table: table.add_suffix("Time").assign(source="a.mp4"),
            "no column 'start', but has 'startTime'",
        ),
        (lambda table: table.rename(columns={"start": " start"}), "no column 'start', but has ' start'"),
        (lambda table: table.set_axis(["source", "start", "start"], axis=1), "more than one column 'start'"),
        (lambda table: table.assign(start=[0, 2.5]), "row 1 of the table has the start 2.5 and the stop 2.0"),
        (lambda table: table.assign(start=[0, 2]), "row 1 of the table has the start 2.0 and the stop 2.0"),
        (
            lambda table: table.assign(stop=["1", "00:02"]),
            "row 1 .* '00:02', which is no number.*to_timedelta",
        ),
        (lambda table: table.rename(columns={"stop": "endtime"}), "no column 'stop', but has 'endtime'"),
        (lambda table: table.rename(columns={"start": "event_start_s"}), "but has 'event_start_s'"),
        (lambda table: table.set_index("stop"), "no column 'stop', but has 'stop' in its index"),
        (
            lambda table: table.assign(stop="00:00:02").convert_dtypes(dtype_backend="pyarrow"),
            "row 0 .* no number",
        ),
        (lambda table: table.assign(stop=True), "row 0 .* no number"),
        (lambda table: "spans.csv", "Read it with pandas"),
        (lambda table: table.assign(stop=pd.Timestamp(0)), "row 0 .* no number"),
        (lambda table: table.assign(source=["a.mp4", None]), "row 1 of the table has no source"),
        (lambda table: table.assign(source=["a.mp4", ""]), "row 1 of the table has no source"),
        (lambda table: table.assign(source=["a.mp4", 7]), "row 1 of the table: source must be .* not int"),
        (lambda table: table.assign(source=["a.mp4", {"bytes": b""}]), "row 1 of the table: .* dict"),
        (pyarrow.Table.from_pandas, r"to_pandas\(\)"),
    ],
)
def test_a_bad_table_is_refused_at_once(take, change, message, counts):
    with pytest.raises((ValueError, TypeError), match=message):
        take(change(table_of(("a.mp4", 0, 1), ("a.mp4", 1, 2))))
    assert not counts.opens


def test_other_columns_are_ignored():
    table = pd.DataFrame({"source": ["a.mp4"], "duration": 1, "weekend": True, "start_date": "x", 3: 3})
    assert va.map_videos(numbers, table, **QUIET).sizes["row"] == 30


@pytest.mark.parametrize("span", [(3.0, 4.0), (1500, None), (1.01, 1.02)])
def test_a_span_without_frames_is_an_error_that_names_its_row(span):
    table = table_of(("a.mp4", 0, 0.1), ("a.mp4", *span))
    message = r"row 1 of the table: .*a\.mp4 has no frame from .* go from 0\.000 s to 2\.900 s"
    for unreadable in ("raise", "replace"):
        with pytest.raises(ValueError, match=message):
            va.Clips(table, (2, 1), unreadable=unreadable)[1]
    with pytest.warns(va.DecodeWarning, match=message):
        result = va.map_videos(numbers, table, "out", **QUIET)
    assert rows_by_video(result) == [[0], []] and "row 1 of the table" in result["error"].values[1]


def test_a_span_of_an_array_needs_times():
    table = pd.DataFrame({"source": np.fromiter([np.zeros((5, 4, 4))], object), "start": 1})
    with pytest.raises(ValueError, match="row 0 of the table has a start or a stop, but this array has no"):
        va.Clips(table, (2, 1))[0]


def test_a_store_has_each_span_and_a_resume_does_only_the_new_ones(folder, counts):
    first = table_of(("a.mp4", 0, 0.2), ("a.mp4", 0.1, 0.3), ("b.mkv", 1, 1.05))
    assert rows_by_video(va.map_videos(Counting(), first, "out", **QUIET)) == [[0, 1], [1, 2], [130, 131]]

    later = table_of(("b.mkv", 1, 1.05), ("a.mp4", 0.1, 0.4), ("a.mp4", 0.1, 0.3), ("a.mp4", 2.8, None))
    func = Counting()
    result = va.map_videos(func, later, "out", resume="force", **QUIET)
    assert rows_by_video(result) == [[130, 131], [1, 2, 3], [1, 2], [28, 29]]
    assert sorted(func.seen) == [1, 2, 3, 28, 29]
    assert_array_equal(result["stop"], later["stop"])

    for stored in (va.open_results("out"), xr.open_zarr("out").compute()):
        assert rows_by_video(stored) == [[0, 1], [1, 2], [130, 131], [1, 2, 3], [28, 29]]
        assert_array_equal(stored["start"], [0, 0.1, 1, 0.1, 2.8])
        assert_array_equal(stored["stop"], [0.2, 0.3, 1.05, 0.4, np.nan])

    counts.opens.clear(), counts.packets.clear()
    va.map_videos(Counting(), later, "out", resume="force", **QUIET)
    assert not counts.opens and not counts.packets


def test_spans_are_added_to_a_store_of_whole_files():
    func = Counting()
    va.map_videos(func, ["a.mp4"], "out", **QUIET)
    table = table_of(("a.mp4", 1, 1.1), ("a.mp4", None, None))
    result = va.map_videos(func, table, "out", resume="force", **QUIET)
    assert rows_by_video(result) == [[10], list(range(30))] and len(func.seen) == 31


def test_a_stopped_job_of_spans_goes_on(monkeypatch):
    table = table_of(*(("b.mkv", at / 10, at / 10 + 0.2) for at in range(28)))
    whole = va.map_videos(numbers, table, **QUIET)
    hooks.save_every_batch(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        hooks.fail_after_pieces(patch, 3, ZeroDivisionError())
        va.map_videos(numbers, table, "out", batch_size=4, **QUIET)
    so_far = va.open_results("out")
    assert 0 < so_far.sizes["row"] < whole.sizes["row"]
    assert_array_equal(so_far["start"], table["start"])
    xr.testing.assert_equal(va.map_videos(numbers, table, "out", batch_size=4, resume=True, **QUIET), whole)


def test_spans_follow_a_moved_file_and_are_done_again_for_a_changed_one(folder, tmp_path, monkeypatch):
    table = table_of(("a.mp4", 0, 0.1), ("a.mp4", 1, 1.1), ("b.mkv", 0, 0.01))
    va.map_videos(Counting(), table, "out", **QUIET)
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "moved"))
    clips.write("b.mkv", 5, first=500)
    func = Counting()
    assert rows_by_video(va.map_videos(func, table, "out", resume="force", **QUIET)) == [[0], [10], [500]]
    assert func.seen == [500]


def test_a_resume_with_only_new_spans_is_checked_on_the_earlier_ones(tmp_path):
    def run(gain, *rows):
        np.save(tmp_path / "gain.npy", gain)
        options = {"setup": lambda: np.load(tmp_path / "gain.npy"), "resume": True, **QUIET}
        return va.map_videos(lambda batch, gain: gain * numbers(batch), table_of(*rows), "out", **options)

    run(1, ("a.mp4", 1, 2))
    run(1, ("b.mkv", 0, 1))
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run(2, ("b.mkv", 1, 2))


def test_the_other_columns_are_joined_by_video_or_by_the_span():
    def detect(batch):
        return {"number": numbers(batch), "spots": [[{"x": n}, {"x": -n}] for n in numbers(batch)]}

    spans = table_of(("b.mkv", 1, 1.05), ("a.mp4", 2.9, None), ("a.mp4", 0.1, 0.2)).assign(label=list("xyz"))
    va.map_videos(detect, spans[::-1], "out", **QUIET)
    result = va.map_videos(detect, spans, "out", resume=True, **QUIET)
    expected = {130: "x", 131: "x", 29: "y", 1: "z"}

    table = va.to_table(result, rows="spots").join(spans["label"], on="video")
    assert dict(zip(table["x"].abs(), table["label"], strict=True)) == expected
    xr.testing.assert_equal(
        *(va.to_table(ds).drop(columns="spots_x").to_xarray() for ds in (result, result.sortby("start")))
    )
    with pytest.raises(ValueError, match="left out"):
        va.to_table(result.drop_sel(video=0))
    stored = va.to_table("out")
    assert "video" not in stored  # its order is another
    table = stored.merge(spans, on=["source", "start", "stop"])
    assert dict(zip(table["number"], table["label"], strict=True)) == expected


def test_a_table_without_spans_gives_video_too():
    table = va.to_table(
        va.map_videos(numbers, pd.DataFrame({"source": ["b.mkv", "a.mp4"]}), count=1, **QUIET)
    )
    assert list(table) == ["source", "video", "frame", "time", "status", "result"]
    assert table[["video", "result"]].values.tolist() == [[0, 145], [1, 15]]


def test_an_output_may_be_called_start_only_without_spans():
    def func(batch):
        return {"start": numbers(batch)}

    assert va.to_table(va.map_videos(func, ["a.mp4"], **QUIET))["start"].tolist() == list(range(30))
    with pytest.raises(ValueError, match="must not use the key 'start'"):
        va.map_videos(func, table_of(("a.mp4", 0, 1)), **QUIET)
    with pytest.warns(va.DecodeWarning):
        va.map_videos(func, table_of(("a.mp4", 8, 9)), "out", **QUIET)
    result = va.map_videos(func, ["a.mp4"], "out", resume=True, **QUIET)
    assert va.to_table(result)["start"].tolist() == list(range(30))


def test_spans_of_urls_on_a_cluster_keep_their_secrets(folder):
    with (
        serve(folder) as server,
        Client(host="127.0.0.1", protocol="tcp", processes=False, n_workers=2, dashboard_address=None),
    ):
        url = " " + server.url("a.mp4") + "?X-Amz-Signature=secret"
        table = table_of(*((url, at / 10, at / 10 + 0.05) for at in range(20)))
        result = va.map_videos(numbers, table, folder / "out", **QUIET)
    assert rows_by_video(result) == [[at] for at in range(20)]
    assert set(result["source"].values) == set(va.Clips(table, (1, 1)).sources) == {server.url("a.mp4")}
    assert not any(b"secret" in path.read_bytes() for path in (folder / "out").rglob("zarr.json"))


def test_a_column_of_missing_dates_is_empty():
    assert va.Clips(table_of(("a.mp4", pd.NaT, pd.NaT)), (30, 1))[0]["frames"].tolist() == list(range(30))


def test_float32_allows_for_no_more_than_a_millisecond():
    video = va.VideoArray("b.mkv", timestamps=864000 + np.arange(90) / 30)
    table = pd.DataFrame({"source": np.fromiter([video], object), "start": np.float32(864001)})
    assert va.Clips(table, (60, 1))[0]["frames"].tolist() == list(range(30, 90))


def test_a_span_that_a_spreadsheet_has_rounded_is_the_same_one():
    table = table_of(("a.mp4", 1 / 3, 2 / 3))
    va.map_videos(Counting(), table, "out", **QUIET)
    func = Counting()
    assert rows_by_video(va.map_videos(func, table.round(14), "out", resume="force", **QUIET)) == [[4, 5, 6]]
    assert not func.seen


def test_the_items_of_a_frame_that_is_taken_twice_are_divided_among_its_rows():
    def detect(batch):
        return {"boxes": [np.arange(number % 3) for number in numbers(batch)]}

    result = va.map_videos(detect, table_of(("a.mp4", 0.1, 0.4), ("a.mp4", 0.2, 0.3)), fps=20, **QUIET)
    table = va.to_table(result)
    assert table["frame"].tolist() == [1, 1, 2, 2, 3, 3, 2, 2]
    assert [boxes.tolist() for boxes in table["boxes"]] == [list(range(at % 3)) for at in table["frame"]]


def test_two_videos_of_one_name_are_refused():
    sources = np.fromiter([va.VideoArray("a.mp4"), va.VideoArray("a.mp4", height=24)], object)
    with pytest.raises(ValueError, match="row 1 of the table and an earlier one"):
        va.map_videos(numbers, pd.DataFrame({"source": sources, "start": [0, 1]}), **QUIET)


@pytest.fixture
def bad_sources(folder):
    with tarfile.open("whole.tar", "w") as shard:
        shard.add("a.mp4")
    with zipfile.ZipFile("garbled.zip", "w") as shard:
        shard.write("a.mp4")
    clips.overwrite(folder / "garbled.zip", 100, 200)
    (folder / "cut.tar").write_bytes((folder / "whole.tar").read_bytes()[:2048])
    for name in ("text.tar", "text.tar.gz", "text.zip"):
        (folder / name).write_bytes(b"not found")
    archives = ["cut.tar", "text.tar", "text.tar.gz", "absent.tar"]
    in_zips = [f"zip://a.mp4::{name}" for name in ("garbled.zip", "text.zip")]
    return [*(f"tar://a.mp4::{name}" for name in archives), *in_zips, "tar://[a].mp4::whole.tar", "[a].mp4"]


def test_a_bad_archive_or_a_missing_name_with_brackets_is_an_unreadable_file(bad_sources, pauses):
    table = pd.DataFrame({"source": ["a.mp4", *bad_sources], "stop": 0.1})
    with pytest.warns(va.DecodeWarning):
        assert {item["video"] for item in va.Clips(table, (1, 1), unreadable="replace")} == {0}
        result = va.map_videos(numbers, table, **QUIET)
    assert (result["error"].values != "").tolist() == [False] + [True] * len(bad_sources)
    assert "the archive is damaged" in result["error"].values[1] and not pauses
