import concurrent.futures
import queue
import signal
import threading
import time

import pytest

from dtensor_input.core.safe_queue import SafeQueue


@pytest.mark.timeout(20)
def test_a_wait_ends_though_a_signal_handler_outlasts_it():
    previous = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    timer = threading.Timer(0.02, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    timer.start()
    try:
        with pytest.raises(queue.Empty):
            SafeQueue().get(timeout=0.2)
    finally:
        timer.join(10)
        signal.signal(signal.SIGUSR1, previous)


def test_several_threads_get_each_item_once_and_in_order():
    items = SafeQueue()
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        takers = [pool.submit(lambda: [items.get(20) for _ in range(2000)]) for _ in range(3)]
        for first in range(2):
            pool.submit(list, map(items.put, range(first, 6000, 2)))
    parts = [taker.result() for taker in takers]
    assert sorted(item for part in parts for item in part) == list(range(6000))
    assert all((even := [n for n in part if n % 2 == 0]) == sorted(even) for part in parts)
    assert items.empty()
