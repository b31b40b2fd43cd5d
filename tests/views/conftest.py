import weakref

import dask
import pytest

from videoarray._expressions import stream


@pytest.fixture
def frames_alive(monkeypatch):
    """How many decoded frames were in memory after each read, with no decoding ahead."""
    alive, most, read, read_runs = {}, [], stream.arrays.read, stream.read_runs

    def tracked(pixels):
        alive[key := object()] = len(pixels)
        weakref.finalize(pixels, alive.pop, key)
        most.append(sum(alive.copy().values()))
        return pixels

    def tracked_runs(*args, **kwargs):
        return map(lambda batch: (tracked(batch.pixels), batch)[1], read_runs(*args, **kwargs))  # noqa: C417

    monkeypatch.setattr(stream.arrays, "read", lambda *args: tracked(read(*args)))
    monkeypatch.setattr(stream, "read_runs", tracked_runs)
    with dask.config.set({"videoarray.look-ahead": 0}):
        yield most
