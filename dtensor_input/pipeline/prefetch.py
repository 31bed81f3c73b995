"""The thread that makes steps ahead of the training loop.

Even with no prefetch the work is done here, so that the loop's waits have deadlines and Ctrl-C.
"""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable

from ..core.errors import InputError
from .steps import Stages, Step, make_step

_running: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


class Prefetcher:
    """Makes one step for each `ask`. The last item in `ready` is the end, or an exception."""

    def __init__(self, stages: Stages, begin: Callable[[], None], depth: int) -> None:
        self.stages = stages
        # Simple queues may be used from a finalizer, which can run while any lock is held.
        self.ready: queue.SimpleQueue[Step | BaseException] = queue.SimpleQueue()
        self._asked: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._reason: str | None = None
        for _ in range(depth):
            self.ask()
        self._thread = threading.Thread(
            target=self._run, args=(begin,), name="dtensor-input-prefetch", daemon=True
        )
        _running.add(self)
        # Exit handlers run last to first, and this one must come before the transport's.
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)
        self._thread.start()

    def ask(self) -> None:
        self._asked.put(True)

    def stop(self, reason: str) -> None:
        """Ends the thread soon. Clients that still wait on this one raise `reason`."""
        self._reason = self._reason or reason
        self._asked.put(False)
        self.stages.agreement.interrupt()
        # Wakes a read on another thread.
        self.ready.put(InputError(reason))

    def join(self, timeout: float) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _run(self, begin: Callable[[], None]) -> None:
        agreement, ended = self.stages.agreement, False
        try:
            begin()
            while not ended and self._asked.get() and not self._reason:
                step = make_step(self.stages)
                ended = not step.rows
                self.ready.put(step)
                del step
        except BaseException as error:
            # Once stopped, no one reads it, and its traceback would keep the batches alive.
            reason = self._reason or error
            if reason is error:
                self.ready.put(error)
            agreement.leave(reason)
            del reason
        else:
            agreement.leave(None if ended else self._reason)


def _stop_all() -> None:
    """A thread that returns from TensorFlow while Python shuts down would abort the process."""
    prefetchers = list(_running)
    for prefetcher in prefetchers:
        prefetcher.stop(f"Client {prefetcher.stages.role.client} has exited.")
        if reader := prefetcher.stages.reader:
            reader.close()
            reader.abandon()
    deadline = time.monotonic() + 2
    for prefetcher in prefetchers:
        prefetcher.join(max(0, deadline - time.monotonic()))
