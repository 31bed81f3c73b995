"""The pool of no workers, so that a source needs one code path for any number."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from ..core import background
from ..core.errors import InputError
from ..core.types import Wait

T = TypeVar("T")
_CHECK_EVERY = 0.1


def run_here(handler: Callable[[Any], T], request: Any, what: object) -> T:
    """Calls user code, whose `sys.exit` must not end the program as if nothing were wrong."""
    try:
        return handler(request)
    except (Exception, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise InputError(f"User code raised {error!r} while loading {what}.") from error


class InlinePool:
    """Like `WorkerPool`, but a request runs in the thread that asks for its result."""

    num_workers = 0

    def __init__(self, handler: Callable[[Any], Any], exclusive: bool) -> None:
        self._handler = handler
        # A closed reader's thread may still be inside the handler when the next one begins.
        self._busy = threading.Lock() if exclusive else None

    def submit(
        self, request: Any, what: object = "a batch", *, worker: int | None = None, deaths: int = 0
    ) -> "InlineFuture":
        return InlineFuture(self, request, what)

    def close(self) -> None:
        self._handler = _closed


class InlineFuture:
    deaths = 0

    def __init__(self, pool: InlinePool, request: Any, what: object) -> None:
        self._pool, self._request, self._what = pool, request, what
        self._cancelled = False

    @property
    def wait(self) -> Wait | None:
        """None unless another thread is in the way: the user's own code gets no deadline."""
        busy = self._pool._busy
        return Wait("worker", self._obstacle()) if busy and busy.locked() else None

    def _obstacle(self) -> str:
        return f"the read of a closed iterator to end, to load {self._what}"

    def result(self, timeout: float | None = None) -> Any:
        busy = self._pool._busy
        if busy is None:
            return self._run()
        start = time.monotonic()
        while not busy.acquire(timeout=_CHECK_EVERY):
            if self._cancelled:
                raise CancelledError
            if timeout is not None and time.monotonic() - start > timeout:
                raise InputError(f"Waited {timeout:g} s for {self._obstacle()}.")
        try:
            return self._run()
        finally:
            busy.release()

    def _run(self) -> Any:
        if self._cancelled:
            raise CancelledError
        return run_here(self._pool._handler, self._request, self._what)

    def cancel(self) -> None:
        self._cancelled = True


class OverlappingPool(InlinePool):
    """Starts each request at once, on a thread of its own."""

    def submit(self, request: Any, what: object = "a batch", **_: Any) -> InlineFuture:
        return _StartedFuture(self, request, what)


class _StartedFuture(InlineFuture):
    def __init__(self, pool: InlinePool, request: Any, what: object) -> None:
        super().__init__(pool, request, what)
        self._running = background.start(self._run)

    def result(self, timeout: float | None = None) -> Any:
        while not background.finishes(self._running, _CHECK_EVERY):
            if self._cancelled:
                raise CancelledError
        return self._running.result()


def _closed(request: Any) -> None:
    raise InputError("The dataset was closed.")
