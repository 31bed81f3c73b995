"""A function that runs in worker processes."""

import functools
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from ..core.errors import InputError, check_int
from ..core.types import Wait
from .codec import Codec
from .crew import Crew, Job
from .process import Launch

_CHECK_EVERY = 0.1
_CLOSE_TIMEOUT = 5.0


class WorkerPool:
    """Calls a copy of `handler` in each of `num_workers` processes, which start at once.

    Any threads may share a pool. The request of a worker that dies is run again. Numeric arrays
    in a result are writable, C-contiguous and aligned, and stay intact as long as they live.
    """

    def __init__(self, handler: Callable[[Any], Any], num_workers: int) -> None:
        self.num_workers = check_int("num_workers", num_workers, 1)
        launch = Launch(handler)
        self._codec = Codec(launch.program.classes)
        self._crew = Crew(launch, self.num_workers)
        weakref.finalize(self, self._crew.stop)

    @property
    def pids(self) -> list[int]:
        """The ids of the processes now running."""
        return self._crew.pids()

    def submit(
        self, request: Any, what: object = "a batch", *, worker: int | None = None, deaths: int = 0
    ) -> "Future":
        """Queues `handler(request)`, without blocking.

        Args:
            what: Names the work in messages, after "loading". Formatted only when needed.
            worker: The only worker that may run it. Such requests run in the order given.
            deaths: `Future.deaths` of an earlier request that this one continues.
        """
        job = Job(self._codec.dumps(request), what, worker, deaths, worker)
        self._crew.add(job)
        return Future(self, job)

    def close(self) -> None:
        """Kills the workers. Unfinished futures raise InputError; results stay valid."""
        self._crew.stop()
        self._crew.join(_CLOSE_TIMEOUT)


class Future:
    """One request's result. It holds the result's memory, so drop it once that is taken."""

    def __init__(self, pool: WorkerPool, job: Job) -> None:
        self._pool, self._job = pool, job

    @functools.cached_property
    def wait(self) -> Wait:
        """For `Reader.wait`. Its clock starts when it is first asked for."""
        who = "a worker" if self._job.worker is None else f"worker {self._job.worker}"
        return Wait("worker", f"{who} to load {self._job.what}")

    @property
    def deaths(self) -> int:
        """How many workers died over this request."""
        return self._job.deaths

    def done(self) -> bool:
        return self._job.done.is_set()

    def result(self, timeout: float | None = None) -> Any:
        """Returns what the handler returned, or raises what it raised.

        Raises InputError after `timeout` seconds, and `concurrent.futures.CancelledError` after
        `cancel`. Whoever gives no timeout must see to it that `cancel` is called in time.
        """
        job, start = self._job, time.monotonic()
        while not job.done.wait(_CHECK_EVERY):
            self._pool._crew.unblock(job)
            if timeout is not None and time.monotonic() - start > timeout:
                raise InputError(
                    f"Waited {timeout:g} s for {self.wait.what}. If that is only slow, raise "
                    "`timeout`; to see where it stalls, use num_workers=0."
                )
        outcome = job.outcome
        if outcome is None or isinstance(outcome, BaseException):
            raise outcome or CancelledError
        if outcome.failed:
            raise self._pool._codec.load_error(outcome.data)
        return self._pool._codec.loads(outcome.data, outcome.large)

    def cancel(self) -> None:
        """Gives up the result and wakes `result`. It never blocks."""
        self._job.cancel()
