"""The schedule of one pass over indexed data: which rows a row group reads at each step."""

import abc
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.types import Array, Json
from ..sharding.assignment import Assignment
from . import permutation
from .computed import BLOCK, Order
from .user_sampler import Pass, Passes


@dataclasses.dataclass(slots=True)
class Pick:
    """Some rows, as a rule a row group's real rows of one step."""

    indices: Array
    # In the order of each row's source. Those past its length are in later laps.
    positions: Array
    sources: Array | None = None  # in a mix
    sampled: "Sampled | None" = None

    def __getitem__(self, places: Any) -> "Pick":
        sources = None if self.sources is None else self.sources[places]
        return Pick(self.indices[places], self.positions[places], sources, self.sampled)


@dataclasses.dataclass(frozen=True)
class Sampled:
    """What a user's sampler gave for one step."""

    batch: Array  # the whole mesh's indices
    epoch: Array | None  # the whole epoch's, where they are held
    mark: Any  # the sampler, after this step

    @property
    def digest(self) -> str:
        return hashlib.blake2b(self.batch.astype("<i8").tobytes(), digest_size=8).hexdigest()


class Schedule(abc.ABC):
    """Step `t` from `position` covers the positions from `position + tB` to the next step's."""

    # The position after the last step that reached the training loop, and a sampler's mark there.
    position: int
    mark: Any = None
    # Each source's seed for transforms, and the epoch of its first lap.
    seeds: tuple[int, ...]
    epoch: int

    def __init__(self, assignment: Assignment, end: int | None, position: int) -> None:
        if end is not None and position > end:
            raise ValueError(f"The state is at row {position}, but an epoch has {end} rows.")
        self.end, self.position = end, position
        self.batch_size = assignment.global_batch_size
        self._rows = np.asarray(assignment.rows, np.int64)
        # The fewest rows that make a step.
        self._least = 1 if assignment.keeps_partial else self.batch_size

    @abc.abstractmethod
    def steps(self) -> Iterator[Pick]:
        """The steps from `position` on."""

    @abc.abstractmethod
    def substitute(self, pick: Pick, place: int, attempt: int) -> int:
        """The index to read in place of a bad row. It follows from seed, epoch and position."""

    def rows_in(self, steps: int) -> int:
        """How many rows the next `steps` steps hold."""
        if self.end is None:
            return steps * self.batch_size
        left = self.end - self.position
        rest = left % self.batch_size
        return min(steps * self.batch_size, left - rest * (rest < self._least))

    def _has_step(self, position: int) -> bool:
        return self.end is None or self.end - position >= self._least


class ComputedSchedule(Schedule):
    """The rows at any position follow from it, in constant time."""

    @abc.abstractmethod
    def locate(self, positions: Array) -> Pick:
        """The rows at `positions`, which ascend."""

    def steps(self) -> Iterator[Pick]:
        return self._steps(self.position)

    def _steps(self, start: int) -> Iterator[Pick]:
        size, rows = self.batch_size, self._rows
        count = max(1, min(BLOCK // len(rows), (self.end or BLOCK * size) // size + 1))
        offsets = (np.arange(count)[:, None] * size + rows).reshape(-1)
        for block in itertools.count(start, count * size):
            positions = offsets + block
            pick = self.locate(positions if self.end is None else positions[positions < self.end])
            for step in range(count):
                if not self._has_step(block + step * size):
                    return
                yield pick[step * len(rows) : (step + 1) * len(rows)]


class OrderSchedule(ComputedSchedule):
    def __init__(
        self,
        order: Order,
        repeat: bool,
        assignment: Assignment,
        seeds: tuple[int, int],
        epoch: int,
        position: int,
    ) -> None:
        super().__init__(assignment, None if repeat else order.length, position)
        self._order, self.seeds, self.order_seed, self.epoch = order, seeds[:1], seeds[1], epoch

    def locate(self, positions: Array) -> Pick:
        order, seed = self._order, self.order_seed
        if self.end is not None:
            return Pick(order.indices(positions, seed, self.epoch), positions)
        laps, places = np.divmod(positions, order.length)
        distinct, starts = np.unique(laps, return_index=True)
        parts = zip(distinct.tolist(), np.split(places, starts[1:]), strict=True)
        indices = [order.indices(part, seed, self.epoch + lap) for lap, part in parts]
        return Pick(np.concatenate(indices), positions)

    def substitute(self, pick: Pick, place: int, attempt: int) -> int:
        lap, position = divmod(int(pick.positions[place]), self._order.length)
        seed, epoch = self.order_seed, self.epoch + lap
        other = permutation.another(self._order.length, seed, epoch, position, attempt)
        return int(self._order.indices(np.array([other]), seed, epoch)[0])


class SampledSchedule(Schedule):
    """Every client reads all of a user's sampler, and keeps its own rows."""

    def __init__(
        self,
        passes: Passes,
        repeat: bool,
        assignment: Assignment,
        seeds: tuple[int, int],
        epoch: int,
        position: int,
        mark: Json,
    ) -> None:
        self._length = passes.length or 0
        super().__init__(assignment, None if repeat else self._length, position)
        self._passes, self.seeds, self.order_seed, self.epoch = passes, seeds[:1], seeds[1], epoch
        if mark is None:
            self._first = passes.start(epoch)
        else:
            # At the very end of a lap, the mark is still that lap's.
            lap = max(position - 1, 0) // self._length
            self._first = passes.resume(epoch + lap, position - lap * self._length, mark)
        self.mark = self._first.mark()

    def steps(self) -> Iterator[Pick]:
        return self._steps(self._first, self.position)

    def _steps(self, current: Pass, start: int) -> Iterator[Pick]:
        size = self.batch_size
        for position in itertools.takewhile(self._has_step, itertools.count(start, size)):
            indices = current.take(size)
            while self.end is None and len(indices) < size:
                current = self._passes.start(current.epoch + 1)
                indices = np.concatenate([indices, current.take(size - len(indices))])
            rows = self._rows[self._rows < len(indices)]
            sampled = Sampled(indices, current.listed, current.mark())
            yield Pick(indices[rows], position + rows, None, sampled)

    def substitute(self, pick: Pick, place: int, attempt: int) -> int:
        # Only a row that the sampler gave: the others may be held out.
        assert pick.sampled
        given = pick.sampled.batch if pick.sampled.epoch is None else pick.sampled.epoch
        lap, position = divmod(int(pick.positions[place]), self._length)
        seed, epoch = self.order_seed, self.epoch + lap
        return int(given[permutation.another(len(given), seed, epoch, position, attempt)])
