"""A queue that a finalizer may put to, and whose timed waits always end."""

import collections
import queue
import threading
import time
from typing import Generic, TypeVar

T = TypeVar("T")


class SafeQueue(Generic[T]):
    """`queue.Queue` deadlocks in a finalizer. `queue.SimpleQueue.get(timeout=...)` waits for ever
    if its deadline passes while a signal handler runs, or while its thread is not scheduled.
    """

    def __init__(self) -> None:
        self._items: collections.deque[T] = collections.deque()
        self._bell = threading.Lock()  # free when there may be something new

    def empty(self) -> bool:
        return not self._items

    def put(self, item: T) -> None:
        self._items.append(item)
        self._ring()

    def get(self, timeout: float | None = None) -> T:
        """Raises `queue.Empty` after `timeout`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if self._items:
                try:
                    item = self._items.popleft()
                except IndexError:
                    continue  # Another thread was quicker.
                if self._items:  # Another may be waiting for those.
                    self._ring()
                return item
            left = -1 if deadline is None else max(deadline - time.monotonic(), 0)
            if not self._bell.acquire(True, left):
                raise queue.Empty

    def _ring(self) -> None:
        if self._bell.locked():
            try:  # noqa: SIM105
                self._bell.release()
            except RuntimeError:
                pass  # Another thread has just rung.
