"""How a reader has its requests run, by any number of workers or by none."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Protocol, TypeAlias

from ..core.errors import InputError
from ..core.types import Wait
from .inline import InlineFuture, InlinePool, OverlappingPool
from .pool import WorkerFuture, WorkerPool

Pool: TypeAlias = WorkerPool | InlinePool
Future: TypeAlias = WorkerFuture | InlineFuture

_CLOSED = "This iterator is closed."


def make_pool(
    handler: Callable[[Any], Any], num_workers: int, exclusive: bool = False, overlap: bool = False
) -> Pool:
    """`exclusive` is for a handler with state, which only one thread may be in at a time.

    `overlap` is for one that mostly waits, and that any thread may run.
    """
    if num_workers:
        return WorkerPool(handler, num_workers)
    return OverlappingPool(handler, False) if overlap else InlinePool(handler, exclusive)


class Waiter(Protocol):
    wait: Wait | None


class Driver:
    """One reader's requests to a pool. One thread uses it, and any may `close` it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # How many requests to keep submitted: for each worker one to run and one to follow.
        self.depth = 2 if isinstance(pool, OverlappingPool) else 2 * pool.num_workers + 1
        self._futures: set[Future] = set()
        self._closed = False

    def submit(
        self, request: Any, what: object, *, worker: int | None = None, deaths: int = 0
    ) -> Future:
        """As `WorkerPool.submit`."""
        future = self._pool.submit(request, what, worker=worker, deaths=deaths)
        self._futures.add(future)
        # Only now, or a `close` on another thread could miss this future.
        if self._closed:
            self.cancel(future)
            raise InputError(_CLOSED)
        return future

    def result(self, future: Future, waiter: Waiter, timeout: float | None = None) -> Any:
        """Takes the result, once. Meanwhile `waiter.wait` names what is being waited for."""
        waiter.wait = future.wait
        try:
            return future.result(timeout)
        except CancelledError:
            if self._closed:
                raise InputError(_CLOSED) from None
            raise
        finally:
            waiter.wait = None
            self.cancel(future)  # lets go of the result's memory

    def call(self, request: Any, what: object, waiter: Waiter, timeout: float | None = None) -> Any:
        """Runs one request out of turn, and waits for it."""
        return self.result(self.submit(request, what), waiter, timeout)

    def cancel(self, future: Future) -> None:
        future.cancel()
        self._futures.discard(future)

    def close(self) -> None:
        """Cancels every request and wakes `result`, without blocking. The pool lives on."""
        self._closed = True
        for future in list(self._futures):
            self.cancel(future)
