"""The pool of no workers, so that a source needs one code path for any number."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from ..core.errors import InputError
from ..core.types import Wait

_CHECK_EVERY = 0.1


class InlinePool:
    """Like `WorkerPool`, but a request runs in the thread that asks for its result."""

    num_workers = 0

    def __init__(self, handler: Callable[[Any], Any]) -> None:
        self._handler = handler
        # A closed reader's thread may still be inside the handler when the next one begins.
        self._busy = threading.Lock()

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
        return Wait("worker", self._obstacle()) if self._pool._busy.locked() else None

    def _obstacle(self) -> str:
        return f"the read of a closed iterator to end, to load {self._what}"

    def result(self, timeout: float | None = None) -> Any:
        start = time.monotonic()
        while not self._cancelled:
            if self._pool._busy.acquire(timeout=_CHECK_EVERY):
                try:
                    if not self._cancelled:
                        return self._pool._handler(self._request)
                finally:
                    self._pool._busy.release()
            elif timeout is not None and time.monotonic() - start > timeout:
                raise InputError(f"Waited {timeout:g} s for {self._obstacle()}.")
        raise CancelledError

    def cancel(self) -> None:
        self._cancelled = True


def _closed(request: Any) -> None:
    raise InputError("The dataset was closed.")
