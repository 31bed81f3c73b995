"""The source of an IndexedDataset."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...batches.signature import Signature
from ...core.types import INFINITE, Json
from ...order import permutation
from ...order.arguments import Ordering
from ...order.computed import ANY_COUNT, check_state
from ...order.schedule import Schedule
from ...order.user_sampler import saved_mark
from ...sharding.assignment import Assignment
from ...state.format import Saved
from ...tables.regions import RegionPlan
from ...workers.inline import run_here
from .bad_rows import Allowance
from .contents import Contents, warn_of_seed
from .fetch import Fetcher, Request
from .source import TableReader, TableSource

if TYPE_CHECKING:
    from .tf_transform import TfTransform


class IndexedSource(TableSource):
    def __init__(
        self,
        fetcher: Fetcher,
        ordering: Ordering,
        assignment: Assignment,
        num_workers: int,
        find_signature: Callable[[], Signature] | None,
        tf_transform: "TfTransform | None" = None,
        max_bad_rows: int = 0,
    ) -> None:
        self._ordering, self._tf_transform = ordering, tf_transform
        ordering.check_batch_size(assignment.global_batch_size)
        self.seeds = ordering.seeds(assignment)
        self.num_rows = INFINITE if ordering.repeat else ordering.length
        self.reorders = ordering.reorders
        table, probe = fetcher.rows, fetcher
        # A row that is bad for one client alone would leave its group with parts of two rows.
        untouched = fetcher.direct and not tf_transform and not max_bad_rows
        alone, regions = untouched and table.plain, set()
        if untouched and (plan := RegionPlan(table, assignment.windows)).names:
            regions, reads_rest = plan.names, alone or assignment.reads
            probe = dataclasses.replace(fetcher, rows=plan.table(False, True))
            fetcher = dataclasses.replace(fetcher, rows=plan.table(True, reads_rest))
        fetches_alone = alone or bool(regions)
        super().__init__(
            {None: table}, fetcher, assignment, num_workers, max_bad_rows, fetches_alone
        )
        self.reads_in_bulk &= tf_transform is None
        try:
            self._contents = Contents({None: table}, assignment.check_data)
            self.signature = find_signature() if find_signature else self._learn_signature(probe)
        except BaseException:
            self.close()
            raise
        self.element = self.signature.element
        if not alone:
            self.read_regions_of(regions)

    def _learn_signature(self, probe: Fetcher) -> Signature:
        pick = self._ordering.first(self.assignment, self.seeds[1])
        request = Request(pick.indices, pick.positions, self.seeds[:1], 0)
        loaded = self.load(
            request,
            lambda request: run_here(probe, request, "the first batch"),
            lambda place, attempt: permutation.another(self._ordering.size, 0, 0, place, attempt),
            Allowance(self.allowance.limit, logs=False),
        )
        varying = self._tf_transform.varying if self._tf_transform else None
        self.signature = Signature.inferred(loaded.batch, self.assignment.padded, varying)
        self.leaves(loaded)
        # Plain rows cost next to nothing to read again, and may have been changed by then.
        costly = self.pool.num_workers or not probe.plain or self._tf_transform
        if self.fetches and costly and probe is self.fetcher and not loaded.bad:
            self.first = loaded
        return self.signature

    def finish(self, request: Request, fetched: Any) -> Any:
        return self._tf_transform(fetched, request) if self._tf_transform else fetched

    def identity(self) -> dict[str, Json]:
        return {"kind": "indexed", **self._ordering.facts()}

    def settings(self) -> dict[str, Json]:
        seeds = {"seed": self.seeds[0], "the sampler's seed": self.seeds[1]}
        return {**seeds, **self._contents.to_compare(strictly=True)}

    def hints(self) -> dict[str, Json]:
        return self._contents.to_compare(strictly=False)

    def summary(self) -> str:
        ordering = self._ordering
        return (
            f"IndexedDataset of {ordering.size} rows ({ordering.describe()}"
            f"{', repeated' if ordering.repeat else ''}; seed {self.seeds[0]}); {self.who_reads()}"
        )

    def schedule(self, epoch: int, saved: Saved | None) -> Schedule:
        if saved is None:
            return self._ordering.schedule(self.assignment, self.seeds, epoch, 0, None)
        state = saved.state
        check_state(state, {}, {"seed": ANY_COUNT, "order_seed": ANY_COUNT})
        self._contents.check({None: state.get("fingerprint")})
        seeds = state["seed"], state["order_seed"]
        given = self._ordering.given_seeds
        warn_of_seed("seed", given[0], seeds[0])
        warn_of_seed("The sampler's seed", given[1], seeds[1])
        mark = state.get("sampler", {})
        schedule = self._ordering.schedule(self.assignment, seeds, epoch, saved.rows, mark)
        self.seeds = seeds
        return schedule

    def open_at(self, seeds: tuple[int, int], epoch: int, rows: int, mark: Json) -> TableReader:
        schedule = self._ordering.schedule(self.assignment, seeds, epoch, rows, mark or {})
        self.seeds = seeds
        return TableReader(self, schedule)

    def state(self, schedule: Any) -> Json:
        return self._state((schedule.seeds[0], schedule.order_seed), schedule.mark)

    def state_at_start(self, epoch: int) -> Json:
        return self._state(self.seeds, self._ordering.mark_at_start(epoch))

    def _state(self, seeds: tuple[int, int], mark: Any) -> Json:
        state: dict[str, Json] = {"seed": seeds[0], "order_seed": seeds[1]}
        if fingerprint := self._contents.fingerprints[None]:
            state["fingerprint"] = fingerprint
        if mark is not None:
            state["sampler"] = saved_mark(mark)
        return state
