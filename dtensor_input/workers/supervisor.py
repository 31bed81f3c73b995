"""Hands tasks to worker processes, and replaces those that die."""

import collections
import dataclasses
import math
import os
import threading
import time
from typing import Any

from ..core.errors import InputError
from .memory import Leases
from .process import Process, Reply, WorkerSpec

# Deaths over one task before it fails.
MAX_DEATHS = 3
# Slots that a pool lends out, beside two for each worker, before it makes private copies.
MAX_LENT = 32
# Seconds that a cancelled task may hold up others before its worker is replaced.
GRACE = 0.5
# Tasks sent to a worker at once: it never idles between two, and the rest can still be cancelled.
_DEPTH = 2


@dataclasses.dataclass(eq=False)
class Task:
    request: bytes
    what: object
    pinned: int | None  # the only worker that may run it
    deaths: int
    worker: int | None  # the one it was sent to
    outcome: Reply | BaseException | None = None
    cancelled_at: float = math.inf
    done: threading.Event = dataclasses.field(default_factory=threading.Event)

    def end(self, outcome: Reply | BaseException) -> None:
        if not self.done.is_set():
            self.outcome = outcome
            self.done.set()

    def cancel(self) -> None:
        self.cancelled_at = min(self.cancelled_at, time.monotonic())
        self.outcome = None
        self.done.set()


class _Worker:
    """It outlasts its processes."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.process: Process | None = None
        self.waiting: collections.deque[Task] = collections.deque()
        self.sent: collections.deque[Task] = collections.deque()  # the first is running
        self.running_since = math.inf  # infinite until the process is ready
        self.needed = threading.Event()


class Supervisor:
    """Each worker has a thread that starts its processes and receives their replies."""

    def __init__(self, spec: WorkerSpec, size: int) -> None:
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._stopped = False
        self._lent: set[Any] = set()
        self._waiting: collections.deque[Task] = collections.deque()
        self._workers = [_Worker(number) for number in range(size)]
        self._threads = [
            threading.Thread(
                target=self._supervise,
                args=(worker, spec),
                name="dtensor-input-worker",
                daemon=True,
            )
            for worker in self._workers
        ]
        for thread in self._threads:
            thread.start()

    def pids(self) -> list[int]:
        return [process.pid for worker in self._workers if (process := worker.process)]

    def add(self, task: Task) -> None:
        if os.getpid() != self._owner:
            raise InputError("Workers cannot be used after a fork. Make the dataset in the child.")
        with self._lock:
            if self._stopped:
                task.end(_closed(task))
                return
            self._queue_of(task).append(task)
            self._feed()

    def unblock(self, task: Task) -> None:
        """Replaces workers that keep `task` waiting for no good reason."""
        with self._lock:
            for worker in self._workers:
                if not (worker.process and worker.sent and task.worker in (None, worker.number)):
                    continue
                since = max(worker.sent[0].cancelled_at, worker.running_since)
                # A process that the worker forked can hold the socket open after its death.
                if time.monotonic() - since > GRACE or worker.process.has_exited():
                    worker.process.hang_up()

    def stop(self) -> None:
        """Has the threads end their processes. Takes no lock, as a finalizer calls it."""
        if os.getpid() != self._owner:
            return
        self._stopped = True
        for worker in self._workers:
            if process := worker.process:
                process.hang_up()
            worker.needed.set()

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def _queue_of(self, task: Task) -> collections.deque[Task]:
        return self._waiting if task.pinned is None else self._workers[task.pinned].waiting

    def _feed(self) -> None:
        for depth in range(_DEPTH):
            for worker in self._workers:
                while len(worker.sent) <= depth and (queue := worker.waiting or self._waiting):
                    if queue[0].done.is_set():
                        queue.popleft()
                    elif worker.process is None:
                        worker.needed.set()
                        break
                    else:
                        self._send(worker, worker.process, queue.popleft())

    def _send(self, worker: _Worker, process: Process, task: Task) -> None:
        task.worker = worker.number
        worker.sent.append(task)
        process.post(task.request)

    def _supervise(self, worker: _Worker, spec: WorkerSpec) -> None:
        while not self._stopped:
            self._run_process(worker, spec)
            # Started again only for work, or one that cannot start would be started without end.
            if not self._stopped:
                worker.needed.wait()
        with self._lock:
            for queue in (worker.waiting, self._waiting):
                while queue:
                    task = queue.popleft()
                    task.end(_closed(task))

    def _run_process(self, worker: _Worker, spec: WorkerSpec) -> None:
        try:
            process = Process(spec, Leases(self._lent, MAX_LENT + 2 * len(self._workers)))
        except Exception as fault:
            with self._lock:
                if queue := worker.waiting or self._waiting:
                    worker.sent.append(queue.popleft())
                self._requeue(worker, f"could not be started ({fault})")
            return
        cause = None
        try:
            with self._lock:
                worker.process = process
                self._feed()
            if not self._stopped:
                process.wait_until_ready()
                worker.running_since = time.monotonic()
            while not self._stopped:
                self._deliver(worker, process.receive())
        except EOFError:
            pass
        except Exception as fault:
            cause = f"could not deliver its result ({fault})"
        with self._lock:
            worker.process = None
        ending = process.reap()
        with self._lock:
            self._requeue(worker, cause or ending)

    def _deliver(self, worker: _Worker, reply: Reply) -> None:
        with self._lock:
            task = worker.sent.popleft()
            worker.running_since = time.monotonic()
            self._feed()
        task.end(reply)

    def _requeue(self, worker: _Worker, cause: str) -> None:
        """Puts the tasks of a process that has gone back in line."""
        worker.running_since = math.inf
        worker.needed.clear()
        if worker.sent and not self._stopped:
            task = worker.sent[0]
            task.deaths += 1
            if task.deaths >= MAX_DEATHS:
                task.end(
                    InputError(
                        f"Workers died {task.deaths} times while loading {task.what}; the last, "
                        f"worker {worker.number}, {cause}. If memory ran out, use fewer workers or "
                        "smaller batches; to debug a crash, use num_workers=0."
                    )
                )
        while worker.sent:
            task = worker.sent.pop()
            task.worker = task.pinned
            self._queue_of(task).appendleft(task)
        if not self._stopped:
            self._feed()


def _closed(task: Task) -> InputError:
    return InputError(f"The workers were closed before they loaded {task.what}.")
