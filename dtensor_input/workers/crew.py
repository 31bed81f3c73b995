"""Hands jobs to worker processes, and replaces those that die."""

import collections
import dataclasses
import math
import os
import threading
import time
from typing import Any

from ..core.errors import InputError
from .memory import Leases
from .process import Launch, Process, Reply

# Deaths over one job before it fails.
MAX_DEATHS = 3
# Slots that a pool lends out, beside two for each worker, before it makes private copies.
MAX_LENT = 32
# Seconds that a cancelled job may hold up others before its worker is replaced.
GRACE = 0.5
# Jobs sent to a worker at once: it never idles between two, and the rest can still be cancelled.
_DEPTH = 2


@dataclasses.dataclass(eq=False)
class Job:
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


class _Seat:
    """The place of one worker, which outlasts its processes."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.process: Process | None = None
        self.waiting: collections.deque[Job] = collections.deque()
        self.sent: collections.deque[Job] = collections.deque()  # the first is running
        self.running_since = math.inf  # infinite until the process is ready
        self.needed = threading.Event()


class Crew:
    """Each seat has a thread that starts its processes and receives their replies."""

    def __init__(self, launch: Launch, size: int) -> None:
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._stopped = False
        self._lent: set[Any] = set()
        self._waiting: collections.deque[Job] = collections.deque()
        self._seats = [_Seat(number) for number in range(size)]
        self._threads = [
            threading.Thread(
                target=self._staff, args=(seat, launch), name="dtensor-input-worker", daemon=True
            )
            for seat in self._seats
        ]
        for thread in self._threads:
            thread.start()

    def pids(self) -> list[int]:
        return [process.pid for seat in self._seats if (process := seat.process)]

    def add(self, job: Job) -> None:
        if os.getpid() != self._owner:
            raise InputError("Workers cannot be used after a fork. Make the dataset in the child.")
        with self._lock:
            if self._stopped:
                job.end(_closed(job))
                return
            self._queue_of(job).append(job)
            self._feed()

    def unblock(self, job: Job) -> None:
        """Replaces workers that keep `job` waiting for no good reason."""
        with self._lock:
            for seat in self._seats:
                if not (seat.process and seat.sent and job.worker in (None, seat.number)):
                    continue
                since = max(seat.sent[0].cancelled_at, seat.running_since)
                # A process that the worker forked can hold the socket open after its death.
                if time.monotonic() - since > GRACE or seat.process.has_exited():
                    seat.process.hang_up()

    def stop(self) -> None:
        """Has the threads end their processes. Takes no lock, as a finalizer calls it."""
        if os.getpid() != self._owner:
            return
        self._stopped = True
        for seat in self._seats:
            if process := seat.process:
                process.hang_up()
            seat.needed.set()

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def _queue_of(self, job: Job) -> collections.deque[Job]:
        return self._waiting if job.pinned is None else self._seats[job.pinned].waiting

    def _feed(self) -> None:
        for depth in range(_DEPTH):
            for seat in self._seats:
                while len(seat.sent) <= depth and (queue := seat.waiting or self._waiting):
                    if queue[0].done.is_set():
                        queue.popleft()
                    elif seat.process is None:
                        seat.needed.set()
                        break
                    else:
                        self._send(seat, seat.process, queue.popleft())

    def _send(self, seat: _Seat, process: Process, job: Job) -> None:
        job.worker = seat.number
        seat.sent.append(job)
        process.post(job.request)

    def _staff(self, seat: _Seat, launch: Launch) -> None:
        while not self._stopped:
            self._run_process(seat, launch)
            # Started again only for work, or one that cannot start would be started without end.
            if not self._stopped:
                seat.needed.wait()
        with self._lock:
            for queue in (seat.waiting, self._waiting):
                while queue:
                    job = queue.popleft()
                    job.end(_closed(job))

    def _run_process(self, seat: _Seat, launch: Launch) -> None:
        try:
            process = Process(launch, Leases(self._lent, MAX_LENT + 2 * len(self._seats)))
        except Exception as fault:
            with self._lock:
                if queue := seat.waiting or self._waiting:
                    seat.sent.append(queue.popleft())
                self._vacate(seat, f"could not be started ({fault})")
            return
        cause = None
        try:
            with self._lock:
                seat.process = process
                self._feed()
            if not self._stopped:
                process.wait_until_ready()
                seat.running_since = time.monotonic()
            while not self._stopped:
                self._deliver(seat, process.receive())
        except EOFError:
            pass
        except Exception as fault:
            cause = f"could not deliver its result ({fault})"
        with self._lock:
            seat.process = None
        ending = process.reap()
        with self._lock:
            self._vacate(seat, cause or ending)

    def _deliver(self, seat: _Seat, reply: Reply) -> None:
        with self._lock:
            job = seat.sent.popleft()
            seat.running_since = time.monotonic()
            self._feed()
        job.end(reply)

    def _vacate(self, seat: _Seat, cause: str) -> None:
        """Puts the jobs of a process that has gone back in line."""
        seat.running_since = math.inf
        seat.needed.clear()
        if seat.sent and not self._stopped:
            job = seat.sent[0]
            job.deaths += 1
            if job.deaths >= MAX_DEATHS:
                job.end(
                    InputError(
                        f"Workers died {job.deaths} times while loading {job.what}; the last, "
                        f"worker {seat.number}, {cause}. If memory ran out, use fewer workers or "
                        "smaller batches; to debug a crash, use num_workers=0."
                    )
                )
        while seat.sent:
            job = seat.sent.pop()
            job.worker = job.pinned
            self._queue_of(job).appendleft(job)
        if not self._stopped:
            self._feed()


def _closed(job: Job) -> InputError:
    return InputError(f"The workers were closed before they loaded {job.what}.")
