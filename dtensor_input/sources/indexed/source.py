"""The Source and Reader of an IndexedDataset."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...batches.leaves import namer
from ...batches.signature import Signature
from ...core.errors import InputError
from ...core.types import INFINITE, Json, Leaf
from ...order.arguments import Ordering
from ...order.computed import ANY_COUNT, check_state
from ...order.schedule import Pick
from ...order.user_sampler import saved_mark
from ...sharding.assignment import Assignment, Role
from ...state.format import Saved
from ...workers.pool import WorkerFuture, WorkerPool
from ..base import Chunk, Reader, Source
from .fetch import Fetcher, Request

# One request to work on and one in the queue, so that no worker waits for its next.
_REQUESTS_PER_WORKER = 2


class IndexedSource(Source):
    elastic = True

    def __init__(
        self,
        fetcher: Fetcher,
        ordering: Ordering,
        assignment: Assignment,
        num_workers: int,
        find_signature: Callable[[], Signature] | None,
    ) -> None:
        self.fetcher, self._ordering, self._assignment = fetcher, ordering, assignment
        self._schedule = ordering.schedule(assignment)
        self.seeds = ordering.seeds(assignment)
        self.num_rows = INFINITE if ordering.repeat else ordering.length
        self.reorders = ordering.reorders
        self.fetches = assignment.reads or fetcher.plain
        # Before anything is read here: data that has opened its files may no longer pickle.
        self.pool = WorkerPool(fetcher, num_workers) if num_workers and self.fetches else None
        self._first: tuple[Request, list[Leaf]] | None = None
        try:
            self.signature = (find_signature or self._learn_signature)()
        except BaseException:
            self.close()
            raise
        self.element = self.signature.element

    def _learn_signature(self) -> Signature:
        pick = self._schedule.first(self.seeds[1])
        request = Request(pick.indices, pick.positions, self.seeds[0], 0)
        batch = self.fetcher(request)
        signature = Signature.inferred(batch, self._assignment.padded)
        leaves = signature.check(batch, len(pick.indices), namer(pick.indices))
        # Plain rows cost next to nothing to read again, and may have been changed by then.
        if self.fetches and (self.pool or not self.fetcher.plain):
            self._first = request, leaves
        return signature

    def claim_first(self, request: Request) -> list[Leaf] | None:
        """The batch that gave the signature, if the first request of all is for the same."""
        first, self._first = self._first, None
        if first is None:
            return None
        pairs: Any = zip(first[0], request, strict=True)
        return first[1] if all(np.array_equal(*pair) for pair in pairs) else None

    def identity(self) -> dict[str, Json]:
        return {"kind": "indexed", **self._ordering.facts()}

    def settings(self) -> dict[str, Json]:
        return {"seed": self.seeds[0], "the sampler's seed": self.seeds[1]}

    def role(self, usual: Role) -> Role:
        return usual.alone() if self.fetcher.plain else usual

    def summary(self) -> str:
        ordering, assignment = self._ordering, self._assignment
        where = f"{self.pool.num_workers} workers" if self.pool else "this process"
        return (
            f"IndexedDataset of {ordering.size} rows ({ordering.describe()}"
            f"{', repeated' if ordering.repeat else ''}; seed {self.seeds[0]}); "
            f"{len(assignment.rows)} rows of each {assignment.global_batch_size} are read by "
            f"{where if self.fetches else 'another client'}"
        )

    def open(self, epoch: int, saved: Saved | None = None) -> "IndexedReader":
        seeds, start, mark = self.seeds, 0, None
        if saved:
            check_state(saved.state, {}, {"seed": ANY_COUNT, "order_seed": ANY_COUNT})
            seeds, start = (saved.state["seed"], saved.state["order_seed"]), saved.rows
            if not self._ordering.repeat and start > self._ordering.length:
                raise ValueError(
                    f"The state is at row {start}, but an epoch has {self._ordering.length} rows."
                )
            if not self._ordering.computed:
                mark = saved.state.get("sampler", {})
        picks, mark = self._schedule.open(seeds[1], epoch, start, mark)
        self.seeds = seeds
        return IndexedReader(self, picks, seeds, epoch, mark)

    def state_at_start(self, epoch: int) -> Json:
        return _state(self.seeds, self._schedule.mark_at_start(epoch))

    def close(self) -> None:
        self._first = None
        if self.pool:
            self.pool.close()


def _state(seeds: tuple[int, int], mark: Any) -> Json:
    state: dict[str, Json] = {"seed": seeds[0], "order_seed": seeds[1]}
    if mark is not None:
        state["sampler"] = saved_mark(mark)
    return state


@dataclasses.dataclass
class _Pending:
    """A step that is planned but not yet read."""

    pick: Pick
    request: Request | None = None  # None if nothing is to be fetched
    future: WorkerFuture | None = None
    leaves: list[Leaf] | None = None


class IndexedReader(Reader):
    # For a caller that does not watch `wait` itself.
    timeout: float | None = None

    def __init__(
        self,
        source: IndexedSource,
        picks: Iterator[Pick],
        seeds: tuple[int, int],
        epoch: int,
        mark: Any,
    ) -> None:
        self._source, self._picks, self._seeds, self._epoch = source, picks, seeds, epoch
        self._mark = mark
        self._depth = source.pool.num_workers * _REQUESTS_PER_WORKER + 1 if source.pool else 1
        self._pending: collections.deque[_Pending] = collections.deque()
        # A sampler's error, which is kept for the step that it belongs to.
        self._fault: Exception | None = None
        self._closed = False

    def read(self) -> Chunk | None:
        self._plan_ahead()
        # `close` may have come too early to see the latest futures.
        if self._closed:
            self.close()
            raise InputError("This iterator is closed.")
        if not self._pending:
            if self._fault:
                raise self._fault
            return None
        step = self._pending[0]
        try:
            leaves = self._leaves(step)
        finally:
            self.wait = None
            self._pending.popleft()
        return Chunk(len(step.pick.indices), leaves, step.pick.digest, mark=step.pick.mark)

    def commit(self, chunk: Chunk) -> None:
        self._mark = chunk.mark

    def state(self) -> Json:
        return _state(self._seeds, self._mark)

    def close(self) -> None:
        self._closed = True
        for step in self._pending.copy():
            if future := step.future:
                future.cancel()

    def _plan_ahead(self) -> None:
        source = self._source
        while len(self._pending) < self._depth and not self._closed:
            try:
                pick = next(self._picks, None)
            except Exception as error:
                pick, self._fault = None, error
            if pick is None:
                return
            step = _Pending(pick)
            if source.fetches and len(pick.indices):
                step.request = Request(pick.indices, pick.positions, self._seeds[0], self._epoch)
                step.leaves = source.claim_first(step.request)
                if source.pool and step.leaves is None:
                    step.future = source.pool.submit(step.request, pick)
            self._pending.append(step)

    def _leaves(self, step: _Pending) -> list[Leaf] | None:
        if step.request is None or step.leaves is not None:
            return step.leaves
        if step.future:
            if not step.future.done():
                self.wait = step.future.wait
            batch = step.future.result(self.timeout)
        else:
            batch = self._source.fetcher(step.request)
        indices = step.pick.indices
        return self._source.signature.check(batch, len(indices), namer(indices))
