"""The threads that make steps ahead of the training loop, and copy them to GPUs.

Even with no prefetch the work is done here, so that the loop's waits have deadlines and Ctrl-C.
"""

import atexit
import contextlib
import itertools
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from .. import _tf
from ..core.errors import InputError
from ..core.safe_queue import SafeQueue
from ..core.types import Wait
from ..mesh import devices, meshes
from .steps import Stages, Step, make_step

# The most batches that wait on each GPU, however large `prefetch` is.
DEVICE_BATCHES = 2

_running: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


class Prefetcher:
    """Makes one step for each `ask`. The last item in `ready` is the end, or an exception.

    On a GPU mesh, steps pass through the device stage on their way there.
    """

    def __init__(self, stages: Stages, begin: Callable[[], None], depth: int) -> None:
        self.stages = stages
        # The steps up to this one will be skipped, and need no copy.
        self.skipping_to = 0
        # These queues may be used from a finalizer, which can run while any lock is held.
        self.ready: SafeQueue[Step | BaseException] = SafeQueue()
        self._made = self.ready
        self._may_make: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._may_copy: queue.SimpleQueue[bool] | None = None
        self._copying: Wait | None = None
        self._reason: str | None = None
        self._threads = [_thread("prefetch", self._make, begin)]
        mesh = stages.plan.placement.mesh
        self.copies = mesh.device_type() == "GPU"
        if self.copies:
            self._made, self._may_copy = SafeQueue(), queue.SimpleQueue()
            self._threads.append(_thread("devices", self._copy, meshes.device_names(mesh)))
            on_devices = min(stages.plan.options.prefetch, DEVICE_BATCHES)
            depth = max(depth, on_devices)
            for _ in range(on_devices):
                self._may_copy.put(True)
        for _ in range(depth):
            self._may_make.put(True)
        _running.add(self)
        # Exit handlers run last to first, and this one must come before the transport's.
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)
        for thread in self._threads:
            thread.start()

    @property
    def wait(self) -> Wait | None:
        """What the next step is held up by, unless that is this process's own reading."""
        return self._copying or self.stages.wait

    def ask(self, more: bool = True) -> None:
        self._may_make.put(more)
        if self._may_copy:
            self._may_copy.put(more)

    def stop(self, reason: str) -> None:
        """Ends the threads soon. Clients that still wait on this one raise `reason`."""
        self._reason = self._reason or reason
        self.ask(False)
        self.stages.agreement.interrupt()
        # Wakes the device stage, and a read on another thread.
        for waited_on in {self._made, self.ready}:
            waited_on.put(InputError(reason))

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def drop_steps(self) -> None:
        for made in (self._made, self.ready):
            with contextlib.suppress(queue.Empty):
                while True:
                    made.get(timeout=0)
        if self.copies:
            self._made.put(InputError(self._reason))

    def _make(self, begin: Callable[[], None]) -> None:
        agreement, ended = self.stages.agreement, False
        try:
            with _tf.eager.on_host():
                begin()
                while not ended and self._may_make.get() and not self._reason:
                    step = make_step(self.stages)
                    ended = not step.rows
                    self._made.put(step)
                    del step
        except BaseException as error:
            # Once stopped, no one reads it, and its traceback would keep the batches alive.
            reason = self._reason or error
            if reason is error:
                self._made.put(error)
            agreement.leave(reason)
            del reason
        else:
            agreement.leave(None if ended else self._reason)

    def _copy(self, names: list[str]) -> None:
        assert self._may_copy
        for number in itertools.count(1):
            if not self._may_copy.get() or self._reason:
                return
            step = self._made.get()
            if isinstance(step, Step) and step.rows and number > self.skipping_to:
                self._copying = Wait("devices", "the copy to the devices")
                try:
                    step.slices = devices.copy_to_gpus(step.slices, names)
                except Exception as error:
                    step = error
                self._copying = None
            if not self._reason:
                self.ready.put(step)
            if not (isinstance(step, Step) and step.rows):
                return
            del step


def _thread(name: str, run: Callable[[Any], None], argument: Any) -> threading.Thread:
    return threading.Thread(target=run, args=(argument,), name=f"dtensor-input-{name}", daemon=True)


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
