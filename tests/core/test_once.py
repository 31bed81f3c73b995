import concurrent.futures
import pickle
import threading
import time

import pytest

from dtensor_input.core.once import once, once_property


def together(call, threads=4):
    barrier = threading.Barrier(threads)

    def run(index):
        barrier.wait(10)
        return call(index)

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, range(threads), timeout=20))


def slowly(*_):
    time.sleep(0.02)
    return object()


class Holder:
    @once_property
    def made(self):
        return slowly()


def test_threads_that_miss_together_get_one_value_for_each_key():
    get = once(slowly)
    a, b, c, d = together(lambda index: get(index % 2))
    assert a is c and b is d and a is not b


def test_different_keys_do_not_wait_for_each_other():
    both = threading.Barrier(2)
    assert sorted(together(once(lambda _: both.wait(10)), threads=2)) == [0, 1]


def test_an_error_is_not_kept():
    divisors = iter([0, 2])
    get = once(lambda: 4 // next(divisors))
    with pytest.raises(ZeroDivisionError):
        get()
    assert get() == get() == 2


def test_a_property_is_made_once_for_each_instance_and_pickles():
    holders = [Holder(), Holder()]
    a, b, c, d = together(lambda index: holders[index % 2].made)
    assert a is c and b is d and a is not b
    assert list(vars(pickle.loads(pickle.dumps(holders[0])))) == ["made"]


def test_different_instances_do_not_wait_for_each_other():
    both = threading.Barrier(2)

    class Meeting:
        @once_property
        def place(self):
            return both.wait(10)

    assert sorted(together(lambda _: Meeting().place, threads=2)) == [0, 1]
