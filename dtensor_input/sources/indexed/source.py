"""What the sources of IndexedDataset and MixedDataset share: reading the rows of a schedule."""

import abc
import collections
import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...batches.signature import Signature
from ...core import tree
from ...core.types import Array, Json, Origin
from ...order.permutation import MAX_LENGTH
from ...order.schedule import ComputedSchedule, Pick, Schedule
from ...sharding.assignment import Assignment, Role
from ...state.format import Saved
from ...tables.base import Table
from ...workers.driver import Driver, Future, make_pool
from ..base import Chunk, Reader, Source
from .bad_rows import Allowance, BadRows
from .bulk import Bulk
from .fetch import Fetcher, MixFetcher, Naming, Request


class Loaded(NamedTuple):
    batch: Any  # None if no row is left
    request: Request  # of the rows that it holds
    places: Array | None = None  # of those rows, if some became filler
    bad: Sequence[Origin] = ()


class TableSource(Source):
    """Tables in an order. Its position is a count of rows, so it means the same on any mesh."""

    elastic = True
    signature: Signature
    # With the epoch, they fix a pass that starts afresh.
    seeds: tuple[int, int]
    # Whether one epoch's rows differ from another's.
    reorders: bool

    def __init__(
        self,
        tables: dict[Any, Table],
        fetcher: Fetcher | MixFetcher,
        assignment: Assignment,
        num_workers: int,
        max_bad_rows: int,
        alone: bool,
    ) -> None:
        """`tables` are by their names in a mix. With `alone`, no client reads for another."""
        self.tables, self.fetcher, self.assignment = tables, fetcher, assignment
        self.allowance, self._alone = Allowance(max_bad_rows), alone
        self.own_leaves: frozenset[int] = frozenset()
        self.fetches = assignment.reads or alone
        # Before anything is read here: data that has opened its files may no longer pickle.
        overlap = fetcher.plain and any(table.remote for table in tables.values())
        self.pool = make_pool(fetcher, num_workers if self.fetches else 0, overlap=overlap)
        self.reads_in_bulk = (
            self.fetches
            and fetcher.plain
            and not (num_workers or overlap)
            and all(table.frozen for table in tables.values())
        )
        self.first: Loaded | None = None  # read for its signature, and kept for its step
        self.latest: Schedule | None = None

    @abc.abstractmethod
    def schedule(self, epoch: int, saved: Saved | None) -> Schedule:
        """As `open`."""

    @abc.abstractmethod
    def state(self, schedule: Any) -> Json:
        """What `schedule` needs to continue from that one's position."""

    @abc.abstractmethod
    def open_at(self, seeds: tuple[int, int], epoch: int, rows: int, mark: Json) -> "TableReader":
        """Continues a pass from its `seeds` and a user's sampler's `mark`, without a state."""

    def finish(self, request: Request, fetched: Any) -> Any:
        """The batch from a fetcher's result, after what only this process can run."""
        return fetched

    def open(self, epoch: int, saved: Saved | None = None) -> "TableReader":
        return TableReader(self, self.schedule(epoch, saved))

    def role(self, usual: Role) -> Role:
        if self._alone and not self.own_leaves:
            return usual.alone()
        return Role(usual.client, usual.reader, usual.followers, self.own_leaves)

    def close(self) -> None:
        self.first = None
        self.pool.close()

    def who_reads(self) -> str:
        rows, workers = self.assignment.rows, self.pool.num_workers
        who = f"{workers} workers" if workers else "this process"
        return (
            f"{len(rows)} rows of each {self.assignment.global_batch_size} are read by "
            f"{who if self.fetches else 'another client'}"
        )

    def origins(self, pick: Pick | Request) -> list[Origin]:
        sources = np.zeros_like(pick.indices) if pick.sources is None else pick.sources
        named, origins = list(self.tables.items()), {}
        for source in np.unique(sources).tolist():
            (name, table), where = named[source], np.flatnonzero(sources == source)
            indices = pick.indices[where]
            found = zip(where.tolist(), indices.tolist(), table.places(indices), strict=True)
            origins.update({at: Origin(name, index, *place) for at, index, place in found})
        return [origins[at] for at in range(len(sources))]

    def load(
        self,
        request: Request,
        fetch: Callable[[Request], Any],
        substitute: Callable[[int, int], int] | None,
        allowance: Allowance,
    ) -> Loaded:
        """The batch of `request`. A bad row yields to `substitute(place, attempt)`, or filler."""
        places: Array | None = None
        bad: list[Origin] = []
        attempts: dict[int, int] = collections.defaultdict(int)
        while len(request.indices):
            try:
                return Loaded(self.finish(request, fetch(request)), request, places, bad)
            except BadRows as failed:
                origins, indices = self.origins(request), request.indices.copy()
                for place, error in failed.errors.items():
                    other = substitute(place, attempts[place]) if substitute else None
                    allowance.forgive(origins[place], error, attempts[place], other)
                    bad.append(origins[place])
                    if other is not None:
                        indices[place], attempts[place] = other, attempts[place] + 1
                request = request._replace(indices=indices)
                if substitute is None:
                    kept = np.delete(np.arange(len(indices)), list(failed.errors))
                    places = kept if places is None else places[kept]
                    left = Pick(indices, request.positions, request.sources)[kept]
                    request = Request(left.indices, left.positions, *request[2:4], left.sources)
        return Loaded(None, request, places, bad)

    def leaves(self, loaded: Loaded) -> list[Any] | None:
        if not len(loaded.request.indices):
            return None
        count, name_row = len(loaded.request.indices), self.fetcher.namer(loaded.request)
        return self.signature.check(loaded.batch, count, name_row)

    def claim_first(self, request: Request) -> Loaded | None:
        """The batch that gave the signature, if the first request of all is for the same."""
        first, self.first = self.first, None
        same = first and all(map(np.array_equal, first.request, request))  # type: ignore[arg-type]
        return first if same else None

    def read_regions_of(self, names: set[str]) -> None:
        leaves = tree.names(self.signature.element)
        self.own_leaves = frozenset(i for i, name in enumerate(leaves) if name in names)


class _Pending(NamedTuple):
    """A step that is planned but not yet read."""

    pick: Pick
    request: Request | None = None  # None if nothing is to be fetched
    result: Future | Loaded | None = None


class TableReader(Reader):
    # For a caller that does not watch `wait` itself.
    timeout: float | None = None

    def __init__(self, source: TableSource, schedule: Schedule, last: int | None = None) -> None:
        self._source, self.schedule, self._picks = source, schedule, schedule.steps()
        source.latest = schedule
        # The last step's first position, or its rows from a user's sampler.
        self._last: int | Pick | None = last
        self._driver = Driver(source.pool)
        self._pending: collections.deque[_Pending] = collections.deque()
        # A sampler's error, which is kept for the step that it belongs to.
        self._fault: Exception | None = None
        in_bulk = source.reads_in_bulk and isinstance(schedule, ComputedSchedule)
        self._bulk = Bulk(source.fetcher, source.signature.element) if in_bulk else None

    def read(self) -> Chunk | None:
        if self._bulk and self._bulk.steps and not self._pending:
            self._read_ahead(self._bulk)
        self._plan_ahead()
        if not self._pending:
            if self._fault:
                raise self._fault
            return None
        pick, request, result = self._pending.popleft()
        order = pick.sampled.digest if pick.sampled else None
        chunk = Chunk(len(pick.indices), None, order, mark=pick)
        if request is not None:
            loaded = result if isinstance(result, Loaded) else self._load(pick, request, result)
            chunk.leaves = self._source.leaves(loaded)
            chunk.places, chunk.bad = loaded.places, loaded.bad
        return chunk

    def commit(self, chunk: Chunk) -> None:
        schedule, sampled = self.schedule, chunk.mark.sampled
        self._last = chunk.mark if sampled else schedule.position
        schedule.position += schedule.rows_in(1)
        schedule.mark = sampled and sampled.mark

    def state(self) -> Json:
        return self._source.state(self.schedule)

    def origins(self) -> list[Origin]:
        schedule, last = self.schedule, self._last
        if last is None:
            raise ValueError("origins() is of the last batch, and none was read or skipped yet.")
        if isinstance(last, Pick):
            assert last.sampled
            return self._source.origins(Pick(last.sampled.batch, last.positions))
        assert isinstance(schedule, ComputedSchedule)
        return self._source.origins(schedule.locate(np.arange(last, schedule.position)))

    def after(self, steps: int) -> tuple[int, int, Reader] | None:
        if not isinstance(self.schedule, ComputedSchedule):
            return None
        moved = copy.copy(self.schedule)
        rows = moved.rows_in(steps)
        if moved.position + rows > MAX_LENGTH:
            raise ValueError(f"skip({steps}) would pass row 2**62, the last that has a position.")
        steps, last = -(-rows // moved.batch_size), self._last
        if steps:
            last = moved.position + (steps - 1) * moved.batch_size
        moved.position += rows
        assert not isinstance(last, Pick)
        return steps, rows, TableReader(self._source, moved, last)

    def close(self) -> None:
        self._driver.close()

    def _plan_ahead(self) -> None:
        while len(self._pending) < self._driver.depth:
            try:
                pick = next(self._picks, None)
            except Exception as error:
                pick, self._fault = None, error
            if pick is None:
                return
            self._plan(pick)

    def _plan(self, pick: Pick) -> None:
        if self._source.fetches and len(pick.indices):
            request = self._request(pick)
            result = self._source.claim_first(request) or self._submit(request)
            self._pending.append(_Pending(pick, request, result))
        else:
            self._pending.append(_Pending(pick))

    def _read_ahead(self, bulk: Bulk) -> None:
        picks = list(itertools.islice(self._picks, bulk.steps))
        requests = [self._request(pick) for pick in picks if len(pick.indices)]
        if picks and len(requests) == len(picks) and (batches := bulk.read(requests)):
            self._pending += map(_Pending, picks, requests, map(Loaded, batches, requests))
        else:
            for pick in picks:
                self._plan(pick)

    def _request(self, pick: Pick) -> Request:
        schedule = self.schedule
        return Request(pick.indices, pick.positions, schedule.seeds, schedule.epoch, pick.sources)

    def _submit(self, request: Request) -> Future:
        name_row = self._source.fetcher.namer(request)
        return self._driver.submit(request, Naming(len(request.indices), name_row))

    def _load(self, pick: Pick, planned: Request, future: Any) -> Loaded:
        def fetch(request: Request) -> Any:
            result = future if request is planned else self._submit(request)
            return self._driver.result(result, self, self.timeout)

        def substitute(place: int, attempt: int) -> int:
            return self.schedule.substitute(pick, place, attempt)

        source = self._source
        fills = source.assignment.keeps_partial and source.assignment.masks
        return source.load(planned, fetch, None if fills else substitute, source.allowance)
