"""Waiting on calls that neither Ctrl-C nor a deadline can reach."""

import atexit
import concurrent.futures
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def start(call: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Runs `call` on a thread of its own, which, unlike an executor's, does not delay exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    thread = threading.Thread(
        target=_settle, args=(future, call), name="dtensor-input-call", daemon=True
    )
    thread.start()
    _threads.add(thread)
    return future


def _settle(future: concurrent.futures.Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


class Executor(concurrent.futures.Executor):
    """Its threads last as long as the process. Python's own stop before exit handlers run."""

    def __init__(self, threads: int, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        for _ in range(threads):
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    def _serve(self) -> None:
        while True:
            _settle(*self._calls.get())

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._calls.put((future, functools.partial(fn, *args, **kwargs)))
        return future


@atexit.register
def _let_finish() -> None:
    """A thread that returns from TensorFlow while Python shuts down would abort the process."""
    deadline = time.monotonic() + 1
    for thread in list(_threads):
        thread.join(max(0, deadline - time.monotonic()))


def finishes(future: concurrent.futures.Future[T], timeout: float) -> bool:
    return not concurrent.futures.wait([future], timeout).not_done
