import gc
import os
import resource
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

from dtensor_input.core.types import RaggedRows
from dtensor_input.workers.memory import MAX_SPARE
from dtensor_input.workers.supervisor import MAX_LENT
from tests.support.processes import DEADLINE

linux = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="looks for memfds in /proc")
SIZE = 10_000


def filled(number):
    return np.full(SIZE, number)


def slots():
    """The address ranges of this process's shared memory."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if "memfd:dtensor-input" in line)
    return {range(int(start, 16), int(end, 16)) for start, end in spans}


def is_shared(array):
    return any(array.ctypes.data in slot for slot in slots())


def samples(size):
    grid = np.arange(size * 3).reshape(size, 3)
    return [
        grid.T,
        grid[::-2, 1].astype(">i2"),
        np.broadcast_to(np.uint8(7), (size * 3 + 1,)),
        grid.astype(ml_dtypes.bfloat16),
        grid.astype("M8[s]"),
        grid > 2,
        grid[:0],
        np.array(1.5),
    ]


@pytest.mark.parametrize("size", [3, 20_000])
def test_arrays_anywhere_in_a_result_are_ready_for_tensors(make_pool, size):
    pool = make_pool(
        lambda n: {"a": [RaggedRows(x, np.array([b"\0"], object)) for x in samples(n)]}
    )
    for leaf, expected in zip(pool.submit(size).result(DEADLINE)["a"], samples(size), strict=True):
        array = leaf.values
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        assert array.tobytes() == expected.tobytes() and leaf.shapes.tolist() == [b"\0"]
        assert array.flags.writeable and array.flags.c_contiguous
        assert array.ctypes.data % 64 == 0 or not array.size


@linux
def test_slots_are_reused_without_the_garbage_collector(make_pool):
    pool, addresses = make_pool(filled), set()
    gc.disable()
    try:
        for number in range(100):
            array = pool.submit(number).result(DEADLINE)
            assert array[-1] == number and is_shared(array)
            addresses.add(array.ctypes.data)
    finally:
        gc.enable()
    assert len(addresses) <= 4


@linux
def test_kept_views_stay_intact_and_cost_no_descriptors_and_few_mappings(make_pool):
    gc.collect()
    before, descriptors = slots(), psutil.Process().num_fds()
    pool = make_pool(filled, 2)
    kept = [pool.submit(number).result(DEADLINE)[5:][::2] for number in range(500)]
    assert len(slots() - before) < MAX_LENT + 16
    pool.close()
    assert psutil.Process().num_fds() <= descriptors
    assert all((view == number).all() for number, view in enumerate(kept))
    del kept
    assert slots() <= before


@linux
def test_slots_that_are_spare_or_too_small_are_given_up(make_pool):
    before, pool = slots(), make_pool(np.ones)
    kept = [pool.submit(SIZE).result(DEADLINE) for _ in range(MAX_LENT)]
    kept.clear()
    for size in np.geomspace(SIZE, 100 * SIZE, 30).astype(int).tolist():
        assert pool.submit(size).result(DEADLINE).sum() == size
        assert len(slots() - before) <= MAX_SPARE + 3


def test_a_batch_outlives_its_worker(make_pool):
    pool = make_pool(filled)
    kept = pool.submit(1).result(DEADLINE)
    os.kill(pool.pids[0], signal.SIGKILL)
    assert [pool.submit(number).result(DEADLINE)[0] for number in range(5)] == list(range(5))
    assert (kept == 1).all()


@linux
def test_without_room_for_shared_memory_results_still_arrive(make_pool):
    def cramped(number):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        return filled(number)

    array = make_pool(cramped).submit(7).result(DEADLINE)
    assert (array == 7).all() and not is_shared(array)
    assert array.flags.writeable and array.ctypes.data % 64 == 0


def test_systems_without_memfd_use_temporary_files(make_pool, monkeypatch):
    def portable(number):
        vars(os).pop("memfd_create", None)
        return filled(number)

    monkeypatch.delattr(os, "memfd_create", raising=False)
    pool = make_pool(portable)
    kept = [pool.submit(number).result(DEADLINE) for number in range(3)]
    assert [set(array.tolist()) for array in kept] == [{0}, {1}, {2}]
