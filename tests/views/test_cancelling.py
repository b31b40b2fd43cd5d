"""The tasks of a computation that was given up stop decoding."""

import signal
import threading
import time

import dask
import dask.array as da
import hooks
import numpy as np
import pytest
from dask.threaded import ContextAwareThreadPoolExecutor
from distributed import Client

import videoarray as va


@pytest.fixture
def pause(monkeypatch):
    """Holds every decoder at its next packet from the tenth on, until `go` is set."""
    reached, go, packets = threading.Event(), threading.Event(), []

    def before(decoder, packet):
        packets.append(None)
        if len(packets) >= 10:
            reached.set()
            assert go.wait(60)

    hooks.watch(monkeypatch, "packet", before)
    yield reached, go, packets
    go.set()


def one_long_task(clip):
    x = va.imread(clip)
    return x.mean(axis=0), len(x)


@pytest.mark.parametrize(
    "compute",
    [
        lambda mean: mean.compute(),
        lambda mean: dask.compute(mean, da.ones(3)),
        lambda mean: da.sum(mean.rechunk(9)).compute(),
    ],
)
@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it sends a signal to one thread")
def test_after_ctrl_c(clip, pause, compute):
    reached, go, packets = pause
    mean, length = one_long_task(clip)

    def interrupt():
        assert reached.wait(60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with ContextAwareThreadPoolExecutor(2) as pool, dask.config.set({"pool": pool, "videoarray.threads": 1}):
        with pytest.raises(KeyboardInterrupt):
            compute(mean)
        go.set()
    assert len(packets) < length / 2
    assert np.allclose(mean.compute(), va.VideoArray(clip)[:].mean(axis=0))


def test_on_a_cluster(clip, pause):
    reached, go, packets = pause
    mean, length = one_long_task(clip)
    settings = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set({"videoarray.threads": 1}),
        Client(processes=False, protocol="tcp", **settings) as client,
    ):
        future = client.compute(mean)
        assert reached.wait(60)
        future.cancel()
        (worker,) = client.cluster.workers.values()
        while not any(task.state == "cancelled" for task in list(worker.state.tasks.values())):
            time.sleep(0.01)
        go.set()
        client.submit(int).result()  # the one thread is free again
        assert len(packets) < length / 2
        assert np.allclose(mean.compute(), va.VideoArray(clip)[:].mean(axis=0))
