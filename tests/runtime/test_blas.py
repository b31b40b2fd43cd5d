"""BLAS gets one thread inside ours, and afterwards has the user's limit again."""

import multiprocessing
import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import videoarray as va

USERS_LIMIT = 3


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def users_limit():
    """A limit that is the same on every machine. It is set by a thread that ends, and so does not own it."""
    if not blas_threads():
        pytest.skip("threadpoolctl cannot limit this BLAS")
    before = threadpool_info()

    def set_limits(limits):
        thread = threading.Thread(target=threadpool_limits, args=(limits, "blas"))
        thread.start()
        thread.join()

    set_limits(USERS_LIMIT)
    if blas_threads() != {USERS_LIMIT}:
        pytest.skip("this BLAS has a limit for each thread")
    yield
    after = blas_threads()
    set_limits(before)
    assert after == {USERS_LIMIT}


def in_overflow(callback):
    """Have NumPy call back from within a product that overflows."""
    return np.errstate(over="call", call=lambda *_: callback())


PRODUCTS = {
    "over time": lambda x: np.tensordot(np.full(len(x), 1e308), x[:, :2, :2], 1),
    "within frames": lambda x: x[:, :2, :2] @ np.full(3, 1e308),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_have_one_thread_of_blas(clip, name):
    seen = set()
    with in_overflow(lambda: seen.update(blas_threads())):
        PRODUCTS[name](va.imread(clip, chunks=12) | 128).compute()
    assert seen == {1}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_limit_is_lifted_after_an_error(clip, name):
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        PRODUCTS[name](va.imread(clip) | 128).compute(scheduler="sync")
    assert blas_threads() == {USERS_LIMIT}


def test_the_limit_lasts_until_the_last_of_two_threads_is_done(clip):
    product = PRODUCTS["within frames"](va.imread(clip)[:1] | 128)
    entered = [threading.Event(), threading.Event()]
    may_leave = [threading.Event(), threading.Event()]

    def compute(number):
        def wait():
            entered[number].set()
            may_leave[number].wait(60)

        with in_overflow(wait):
            product.compute(scheduler="sync")

    threads = [threading.Thread(target=compute, args=(number,)) for number in range(2)]
    for thread, event in zip(threads, entered, strict=True):
        thread.start()
        assert event.wait(60)
    seen = []
    for thread, event in zip(threads, may_leave, strict=True):
        event.set()
        thread.join()
        seen.append(blas_threads())
    assert seen == [{1}, {USERS_LIMIT}]


def test_a_function_that_runs_alone_keeps_its_threads(clip):
    gray = va.imread(clip) @ np.array([0.3, 0.6, 0.1])
    results = va.map_frames(
        lambda batch: {"threads": np.full(len(batch), min(blas_threads()))},
        gray,
        concurrency=1,
        progress=False,
    )
    assert set(results["threads"].values) == {USERS_LIMIT}


def test_functions_side_by_side_have_one_thread_each(clip):
    both_inside = threading.Barrier(2, timeout=60)
    is_armed = threading.Event()

    def threads_of(batch):
        if is_armed.is_set():
            both_inside.wait()
        threads = max(blas_threads())
        if is_armed.is_set():
            both_inside.wait()
        return np.full(len(batch), threads)

    lazy = va.apply(threads_of, va.imread(clip), concurrency=2)
    is_armed.set()
    found = []
    threads = [
        threading.Thread(target=lambda frame=frame: found.append(int(lazy[frame].compute(scheduler="sync"))))
        for frame in (0, 100)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [1, 1]


def exit_with_blas_threads():
    raise SystemExit(min(blas_threads()))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_product_has_the_users_limit(clip):
    child = multiprocessing.get_context("fork").Process(target=exit_with_blas_threads)
    with in_overflow(child.start):
        PRODUCTS["within frames"](va.imread(clip)[:1] | 128).compute(scheduler="sync")
    child.join(60)
    assert child.exitcode == USERS_LIMIT
