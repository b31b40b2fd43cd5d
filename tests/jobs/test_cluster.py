"""dask.distributed with real processes. Workers fetch the video by URL and have folders of their own."""

import contextlib
import io
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import clips
import cloudpickle
import dask
import dask.array as da
import distributed
import fsspec
import hooks
import icechunk
import numpy as np
import probes
import psutil
import pytest
import xarray as xr
from computations import JOBS
from distributed import Client, Future, LocalCluster, SchedulerPlugin, WorkerPlugin
from moto.server import ThreadedMotoServer
from numpy.testing import assert_array_equal
from probes import Traced, wait_for
from servers import serve

import videoarray as va
from videoarray._jobs.job_state import clients_of_jobs
from videoarray._jobs.task import REPORT_SECONDS

QUIET = {"batch_size": 5, "progress": False}
CLIENT_SCRIPT = """
import signal, sys, distributed, probes, videoarray
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
address, url, store, folder = sys.argv[1:]
with distributed.Client(address):
    model = probes.Traced(folder, waits_at=66)
    videoarray.map_frames(model, url, store, setup=model.setup, batch_size=5, concurrency=2)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "preload": ["probes"]}
    folder = str(tmp_path_factory.mktemp("workers"))
    # So long after a worker's death, the cluster gives it up if it is absent, as after another test's kill.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            local_directory=folder,
            scheduler_kwargs={"dashboard": False},
            **settings,
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.run(probes.reset)
        yield client


@pytest.fixture
def url(clip):
    with serve(clip.parent) as server:
        yield server.url(clip.name)


@pytest.fixture(scope="module")
def expected(clip):
    with dask.config.set(scheduler="synchronous"):
        return va.map_frames(probes.model, va.VideoArray(clip, index=False), **QUIET)


@pytest.fixture
def damaged(clip, tmp_path):
    path = shutil.copy(clip, tmp_path / "damaged.mp4")
    return clips.overwrite(path, *clips.packet_spans(path)[49])


def on_workers(client, key):
    return [report[key] for report in client.run(probes.report).values()]


@contextlib.contextmanager
def python(*arguments):
    path = os.pathsep.join(filter(None, [str(Path(clips.__file__).parent), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], env={**os.environ, "PYTHONPATH": path}
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def saved_frames(store):
    spans = (map(int, path.parent.name.split("-")[1:]) for path in store.glob("_unfinished/*/zarr.json"))
    return sorted(frame for start, stop in spans for frame in range(start, stop))


def test_plain_dask_gives_the_same_and_workers_never_scan(client, url, truth, tmp_path):
    x = va.imread(url, chunks="gop")
    assert_array_equal(x.compute(), truth)
    assert_array_equal(x.map_blocks(np.invert).compute(), ~truth)
    assert_array_equal(x.max(axis=0).compute(), truth.max(axis=0))
    assert_array_equal(x[[100, 3, 57], 5:9].compute(), truth[[100, 3, 57], 5:9])
    assert_array_equal(x[77].compute(), truth[77])
    assert_array_equal(va.VideoArray(url).to_xarray(24).sum(("y", "x")), truth.sum(axis=(1, 2)))
    x.to_zarr(tmp_path / "frames.zarr")
    assert_array_equal(da.from_zarr(tmp_path / "frames.zarr").compute(scheduler="synchronous"), truth)
    assert all(on_workers(client, "decoder_threads"))
    assert on_workers(client, "scans") == [[], []] and on_workers(client, "has_cache") == [False, False]


@pytest.mark.parametrize("gop", [200, 600])
def test_split_gops_cost_at_most_two_packets_a_frame_on_one_thread(client, tmp_path, gop):
    path = clips.write(tmp_path / "long.mp4", 600, gop=gop)
    with serve(tmp_path) as server:
        x = va.imread(server.url(path.name), chunks=10)
        assert x.numblocks[0] == 60
        assert_array_equal(x.sum(axis=(1, 2, 3)).compute(), clips.play(path).sum(axis=(1, 2, 3)))
    packets = np.concatenate(on_workers(client, "decoder_threads"))
    assert 600 <= len(packets) <= 1200 and set(packets) == {1}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("job", JOBS)
def test_selections_share_their_reads(client, long_gops, job, fuse):
    work, most_packets = JOBS[job]
    with dask.config.set({"optimization.fuse.active": fuse}):
        found = dask.compute(*work(va.imread(long_gops, chunks=20)))
    np.testing.assert_allclose(found, work(clips.play(long_gops)))
    assert sum(map(len, on_workers(client, "decoder_threads"))) <= 1.5 * most_packets * 600


def test_processed_arrays_run_on_workers(client, url, truth):
    x = va.imread(url, chunks=5)
    moving = va.apply(lambda batch, *, frames: batch.sum(axis=(1, 2, 3)) + frames, x - x[::9].min(axis=0))
    expected = (truth - truth[::9].min(axis=0)).sum(axis=(1, 2, 3)) + np.arange(120)
    assert_array_equal(moving.compute(), expected)
    assert_array_equal(va.map_frames(np.copy, moving, **QUIET)["result"], expected)
    assert_array_equal(xr.open_dataarray(url, chunks={}).max("time"), truth.max(axis=0))
    assert on_workers(client, "scans") == [[], []]


def test_a_virtual_store_and_a_store_that_stays_with_the_client(client, clip, truth, expected, tmp_path):
    va.VideoArray(shutil.copy(clip, tmp_path)).to_virtual_zarr(tmp_path / "video.zarr")
    assert_array_equal(xr.open_zarr(tmp_path / "video.zarr")["frames"].max("time"), truth.max(axis=0))
    assert any(on_workers(client, "decoder_threads"))
    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "ice")))
    store = repository.writable_session("main").store
    xr.testing.assert_equal(va.map_frames(probes.model, clip, store, **QUIET), expected)


def test_map_videos_on_a_bucket_with_a_long_video_and_bytes(client, s3, clip, long_gops, tmp_path):
    s3.filesystem.pipe(
        {f"{s3.root}/{at}.mp4": path.read_bytes() for at, path in enumerate([clip] * 9 + [long_gops])}
    )
    s3.filesystem.pipe(f"{s3.root}/bad.mp4", b"no video")
    model, settings = (
        Traced(tmp_path / "trace"),
        {"storage_options": s3.options, "resume": "force", "progress": False},
    )
    for func in (model, pytest.fail):
        with pytest.warns(va.DecodeWarning, match=r"bad\.mp4"):
            result = va.map_videos(
                func,
                [f"{s3.root}/*.mp4", clip.read_bytes()],
                f"{s3.root}/out.zarr",
                setup=model.setup,
                **settings,
            )
        assert result["number"].values.tolist() == [*range(120)] * 9 + [*range(600)] + [*range(120)] * 2
    assert len(model.set_up_in()) == len(set(model.set_up_in())) and any(on_workers(client, "scans"))
    xr.testing.assert_identical(va.open_results(f"{s3.root}/out.zarr", storage_options=s3.options), result)
    assert_array_equal(
        va.imread(clip.read_bytes(), chunks="gop").max(axis=0).compute(), clips.play(clip).max(axis=0)
    )


@pytest.mark.parametrize(
    "name", ["a.mp4", "a.webm", "a.avi", "a.gif", "lossless.mkv", "hevc.mp4", "mpeg4.mkv"]
)
def test_workers_encode_and_the_client_joins_their_packets(client, clip, truth, tmp_path, name, counts):
    times = np.r_[0:50, 60:130] / 25
    frames = va.imread(clip, chunks=3, timestamps=times)
    options = {"lossless": "lossless" in name, "codec": {"hevc.mp4": "hevc", "mpeg4.mkv": "mpeg4"}.get(name)}
    va.imwrite(path := tmp_path / name, np.maximum(frames, 0), progress=False, **options)
    assert not counts.packets and any(on_workers(client, "decoder_threads"))
    assert (
        clips.numbers_of(clips.play(path))
        == clips.numbers_of(va.VideoArray(path)[::-1])[::-1]
        == list(range(120))
    )
    np.testing.assert_allclose(va.VideoArray(path).times, times)
    assert "lossless" not in name or np.array_equal(clips.play(path), truth)


def test_a_job_takes_an_operand_that_lies_on_the_cluster(client, clip, truth):
    x = va.imread(clip, chunks=12)
    peaks = x.max(axis=(1, 2, 3), keepdims=True).persist()
    found = va.map_frames(lambda batch: batch[:, 0, 0], x / peaks, progress=False)["result"]
    np.testing.assert_array_equal(found, truth[:, 0, 0] / truth.max(axis=(1, 2, 3))[:, None])


def test_a_ten_hour_video_has_a_small_graph_and_smaller_tasks(client, tmp_path):
    gop = clips.write(tmp_path / "gop.mp4", 250, gop=250, size=(16, 16), params="qp=51")
    video = va.VideoArray(clips.remux(gop, tmp_path / "day.mp4", repeats=4320))
    x = video.to_dask("gop")
    assert len(x) == 10 * 3600 * 30
    (optimised,) = dask.optimize(x.mean(axis=(1, 2, 3)))
    assert len(pickle.dumps(x.dask)) < 5 * len(x)
    assert len(pickle.dumps(optimised.dask)) < 10 * len(x)
    assert len(pickle.dumps(x.dask[x.name, 4000, 0, 0, 0])) < 5000
    assert_array_equal(x[-500:].compute(), np.tile(clips.play(gop), (2, 1, 1, 1)))
    assert on_workers(client, "scans") == [[], []]


def test_a_decode_warning_reaches_the_client(client, damaged):
    with pytest.warns(va.DecodeWarning, match=r"damaged\.mp4: damage in frames \d+-59"):
        va.imread(damaged, chunks="gop").sum().compute()


def test_a_decode_error_reaches_the_client_whole(client, damaged):
    video = va.VideoArray(damaged, errors="raise")
    for read in (video.to_dask("gop").sum().compute, lambda: va.map_frames(probes.model, video, **QUIET)):
        with pytest.raises(va.DecodeError, match=r"damaged\.mp4") as caught:
            read()
        assert caught.value.source == str(damaged)
        assert caught.value.frames and set(caught.value.frames) <= set(video.check().damaged)


def test_map_frames_marks_damage_and_warns_once(client, damaged):
    with pytest.warns(va.DecodeWarning, match="status marks them") as caught:
        result = va.map_frames(probes.model, damaged, **QUIET)
    assert [warning.category for warning in caught].count(va.DecodeWarning) == 1
    assert_array_equal(np.flatnonzero(result["status"]), va.VideoArray(damaged).check().damaged)


def test_map_frames_sets_up_once_a_process_and_lets_go(client, url, expected, tmp_path, capsys):
    model = Traced(tmp_path / "trace")
    xr.testing.assert_equal(va.map_frames(model, url, setup=model.setup, batch_size=5), expected)
    assert model.set_up_in() == sorted(client.run(os.getpid).values())
    assert model.done() == list(range(120))
    assert "120/120" in capsys.readouterr().err
    assert on_workers(client, "scans") == [[], []] and on_workers(client, "states") == [0, 0]


def test_progress_moves_while_a_task_is_under_way(client, long_gops, tmp_path):
    def watch():
        try:
            return wait_for(lambda: "50/200" in shown.getvalue())
        finally:
            model.let_go()

    def slow(batch):
        time.sleep(REPORT_SECONDS * 1.1)
        return model(batch)

    model = Traced(tmp_path / "trace", waits_at=50)
    with contextlib.redirect_stderr(shown := io.StringIO()), ThreadPoolExecutor(1) as watcher:
        seen = watcher.submit(watch)
        va.map_frames(slow, long_gops, frames=slice(200), batch_size=50)
    assert seen.result()


def test_annotations_choose_the_workers(client, url, tmp_path):
    model, (address, pid) = Traced(tmp_path / "trace"), client.run(os.getpid).popitem()
    client.run(probes.add_gpu, workers=[address])
    with dask.annotate(resources={"GPU": 1}):
        va.map_frames(model, url, setup=model.setup, **QUIET)
    assert model.set_up_in() == [pid]


def test_overlap_reaches_beyond_the_gops_of_a_task(client, url):
    def ends(batch):
        return np.stack([clips.numbers_of(batch[:-70]), clips.numbers_of(batch[70:])], axis=1)

    result = va.map_frames(ends, url, overlap=(40, 30), **QUIET)
    assert_array_equal(result["result"], (np.arange(120)[:, None] + [-40, 30]).clip(0, 119))


def test_a_large_func_is_not_in_every_task(client, cluster, url):
    weights = np.random.default_rng(0).random(2**17)

    def look_up(batch):
        return weights[clips.numbers_of(batch)]

    class Sizes(SchedulerPlugin):
        def transition(self, key, start, finish, *args, **kwargs):
            if finish == "processing":
                sizes[key] = len(cloudpickle.dumps(cluster.scheduler.tasks[key].run_spec))

    sizes = {}
    cluster.scheduler.add_plugin(Sizes(), name="sizes")
    try:
        assert_array_equal(va.map_frames(look_up, url, **QUIET)["result"], weights[:120])
    finally:
        cluster.scheduler.remove_plugin("sizes")
    assert [size > weights.nbytes for size in sorted(sizes.values())] == [False] * 11 + [
        True
    ]  # the first batch goes alone


@pytest.mark.parametrize("place", ["{}/out.zarr", "memory://{}/out.zarr"], ids=["shared", "client's own"])
def test_resume_after_an_exception(client, url, expected, tmp_path, place):
    store, first, second = (
        place.format(tmp_path.as_posix()),
        Traced(tmp_path / "1", fails_at=66),
        Traced(tmp_path / "2"),
    )
    with pytest.raises(ZeroDivisionError) as caught:
        va.map_frames(first, url, store, **QUIET)
    assert "func raised this for frames 65-69" in caught.value.__notes__
    assert not xr.open_zarr(store).variables
    xr.testing.assert_equal(va.map_frames(second, url, store, resume="force", **QUIET), expected)
    assert set(first.done() + second.done()) == set(range(120))
    if "://" not in place:  # else the batches of tasks that were cut short never left their workers
        assert len(first.done() + second.done()) == 120


@pytest.mark.parametrize(
    "end", ["kill", pytest.param("ctrl-c", marks=pytest.mark.skipif(os.name == "nt", reason="no SIGINT"))]
)
def test_resume_after_the_client_ends(client, url, expected, tmp_path, end):
    store, first, second = tmp_path / "out.zarr", Traced(tmp_path / "1"), Traced(tmp_path / "2")
    with python("-c", CLIENT_SCRIPT, client.scheduler.address, url, store, first.folder) as process:
        wait_for(lambda: first.waiting() and {*range(60), *range(72, 120)} <= set(saved_frames(store)))
        if end == "kill":
            process.kill()
        else:
            process.send_signal(signal.SIGINT)
            wait_for(lambda: not any(client.run(clients_of_jobs).values()))
            first.let_go()
        assert process.wait() != 0
    first.let_go()
    wait_for(lambda: len(saved_frames(store)) == (120 if end == "kill" else 118))
    wait_for(lambda: not any(client.processing().values()))
    assert not xr.open_zarr(store).variables
    if end == "kill":  # the task that was under way outlived its client; take its work away
        shutil.rmtree(next(store.glob("_unfinished/*-60-*")))
        assert any(on_workers(client, "states"))
    missing = sorted(set(range(120)).difference(saved_frames(store)))
    xr.testing.assert_equal(va.map_frames(second, url, store, resume="force", **QUIET), expected)
    assert second.done() == missing
    assert on_workers(client, "states") == [0, 0]


@pytest.mark.parametrize("presses", ["in a finalizer", 1, 2])
def test_ctrl_c_waits_for_a_safe_moment_unless_it_is_repeated(client, url, monkeypatch, presses):
    def result(future):
        if presses == "in a finalizer":
            probes.press_ctrl_c_in_a_finalizer()
        else:
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
        fetched.append(real(future))
        return fetched[-1]

    fetched, real, handler = [], Future.result, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(Future, "result", result)
    with pytest.raises(KeyboardInterrupt):
        va.map_frames(probes.model, url, **QUIET)
    assert len(fetched) == (0 if presses == 2 else 1)
    assert not any(client.run(clients_of_jobs).values())
    assert signal.getsignal(signal.SIGINT) is handler


def test_resume_with_the_video_and_the_store_on_s3(client, clip, expected, tmp_path):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "testing", "secret": "not-a-real-secret", "endpoint_url": endpoint}
        filesystem = fsspec.filesystem("s3", use_listings_cache=False, **options)
        filesystem.call_s3("create_bucket", Bucket="inference")
        filesystem.pipe_file("inference/clip.mp4", clip.read_bytes())
        video = va.VideoArray("s3://inference/clip.mp4", storage_options=options)
        store, settings = "s3://inference/out.zarr", {"frames": slice(48, 72), **QUIET}
        first, second = Traced(tmp_path / "1", fails_at=66), Traced(tmp_path / "2")
        with pytest.raises(ZeroDivisionError):
            va.map_frames(first, video, store, **settings)
        result = va.map_frames(second, video, store, resume="force", **settings)
        assert 60 not in second.done()  # the worker itself saved the batch before the failure
        xr.testing.assert_equal(result["batch_start"], expected["batch_start"][48:72])
        xr.testing.assert_equal(xr.open_zarr(store, storage_options=options, chunks=None), result)
        assert not filesystem.find("inference/out.zarr/_unfinished")
        assert options["secret"].encode() not in filesystem.cat_file("inference/out.zarr/zarr.json")
    finally:
        server.stop()


def test_a_worker_is_killed_part_way(url, expected, tmp_path):
    contact = tmp_path / "scheduler.json"
    common = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        contact,
    ]
    own = ["--no-nanny", "--nthreads", 1, "--preload", "probes", "--local-directory", tmp_path]
    with contextlib.ExitStack() as stack:
        stack.enter_context(python("-m", "dask", "scheduler", *common, "--port", 0))
        started = [stack.enter_context(python("-m", "dask", "worker", *common, *own)) for _ in range(2)]
        client = stack.enter_context(Client(scheduler_file=str(contact), timeout=120))
        client.wait_for_workers(len(started), timeout=120)
        client.run(probes.treat_every_task_as_long)
        workers, model = client.run(os.getpid).values(), Traced(tmp_path / "trace", waits_at=66)
        killer = stack.enter_context(ThreadPoolExecutor(1))
        killed = killer.submit(lambda: psutil.Process(wait_for(model.waiting)).kill())
        result = va.map_frames(model, url, tmp_path / "out.zarr", setup=model.setup, **QUIET)
        killed.result()
        assert list(client.run(os.getpid).values()) == [pid for pid in workers if pid != model.waiting()]
    xr.testing.assert_equal(result, expected)
    assert model.set_up_in() == sorted(workers)
    assert model.done() == list(range(120))  # the other worker took up the batches that were saved


class SaveEveryBatch(WorkerPlugin):
    def setup(self, worker):
        hooks.save_every_batch(patch := pytest.MonkeyPatch())
        self.undo = patch.undo

    def teardown(self, worker):
        self.undo()


@pytest.mark.parametrize("shares_the_store", [True, False])
def test_a_carry_outlasts_a_killed_worker_and_a_failure(client, url, tmp_path, monkeypatch, shares_the_store):
    class Local:  # it travels by value, as a notebook's class does
        def __init__(self):
            self.chain = probes.Chain()

    def follow(batch, *, carry):
        numbers = clips.numbers_of(batch)
        with open(tmp_path / "seen", "a") as file:
            print(numbers[0], file=file)
        if numbers[0] in (40, 80) and not (mark := tmp_path / f"stopped at {numbers[0]}").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL) if numbers[0] == 40 else 1 / 0
        return probes.follow(batch, carry=carry.chain)

    def run():
        return va.map_frames(follow, url, store, carry=Local, resume=True, **QUIET)

    store = tmp_path / "out.zarr" if shares_the_store else f"memory://{tmp_path.name}/out.zarr"
    client.register_plugin(SaveEveryBatch(), name="saving")
    try:
        with pytest.raises(ZeroDivisionError):
            run()
        assert_array_equal(run()["result"], probes.chained(range(120)))
    finally:
        client.unregister_worker_plugin("saving")
        client.wait_for_workers(2)
    assert list(map(int, (tmp_path / "seen").read_text().split())) == [
        *(*range(0, 45, 5), *range(40, 85, 5)),
        *(0, 5, 10),  # which the resume checks
        *range(80, 120, 5),
    ]


def test_sessions_clips_and_warmup(client, url, clip):
    sessions = {
        "open": va.VideoArray(url, timestamps=np.arange(120) + 5),
        "lazy": va.imread(url)[::-1],
        "url": url,
    }
    ds = va.map_videos(probes.follow, sessions, carry=probes.Chain, **QUIET)
    orders = range(120), range(119, -1, -1), range(120)
    assert_array_equal(ds["result"], np.concatenate(list(map(probes.chained, orders))))
    ds = va.map_videos(lambda batch: clips.numbers_of(batch[:, -1]), sessions, clip=(4, 2), count=2, **QUIET)
    assert ds["result"].values.tolist() == [6, 119, 113, 0, 6, 119]

    def previous(batch, *, carry):
        carry += clips.numbers_of(batch)
        return carry[-len(batch) - 1 : -1]

    ds = va.map_frames(previous, url, carry=lambda: [0], warmup=1, **QUIET)
    assert ds["result"].values.tolist() == [0, *range(119)]


@pytest.mark.parametrize("concurrency", [None, 2])
def test_concurrency_holds_in_each_worker(client, tmp_path, concurrency):
    def func(batch, net):
        net(batch, lambda: time.sleep(0.02))
        return [net.most_at_once] * len(batch)

    video = va.VideoArray(clips.write(tmp_path / "a.mp4", 240))
    most = va.map_frames(func, video, setup=probes.Net, concurrency=concurrency, **QUIET)["result"].max()
    assert most == 1 if concurrency is None else most <= 2
    lazy = va.apply(lambda batch: probes.NET(batch), video.to_dask(12), batch_size=3)
    assert_array_equal(lazy.compute(), range(240))
    assert max(client.run(lambda: probes.NET.most_at_once).values()) == 1


def test_a_resume_is_checked_on_a_worker(client, url, tmp_path):
    def setup():
        return distributed.get_worker() and np.load(tmp_path / "weights.npy")

    def run(gain):
        np.save(tmp_path / "weights.npy", gain)
        return va.map_frames(
            lambda b, w: b[:, -1, 0] * w, url, tmp_path / "out", setup=setup, resume=True, **QUIET
        )

    xr.testing.assert_identical(run(1.0), run(1.0))
    with pytest.raises(ValueError, match="no longer gives the saved rows"):
        run(2.0)
    assert not any(client.run(clients_of_jobs).values())


def test_trackers_that_share_a_workers_counter_keep_their_identities(client, url, tmp_path):
    class Track:
        count = 0

    def follow(batch, *, carry, frames, source):
        if source[0] == "c" and frames[0] == 60 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise ZeroDivisionError
        for frame in frames:
            Track.count += frame % 20 == 0
            carry.append(Track.count if frame % 20 == 0 else carry[-1])
        return carry[-len(batch) :]

    def run():
        return va.map_videos(
            follow, dict.fromkeys("abcdef", url), tmp_path / "out", carry=list, resume=True, **QUIET
        )

    client.register_plugin(SaveEveryBatch(), name="saving")
    try:
        with pytest.raises(ZeroDivisionError):
            run()
        ids = run()["result"].values.reshape(6, 120)
    finally:
        client.unregister_worker_plugin("saving")
    assert_array_equal(ids - ids[:, :1], np.tile(np.arange(120) // 20, (6, 1)))
