"""The schedule of an IndexedDataset: which rows a row group reads at each step."""

import abc
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..batches.collate import name_rows
from ..batches.leaves import namer
from ..core.types import Array, Json
from ..sharding.assignment import Assignment
from .computed import BLOCK, Order
from .user_sampler import Pass, Passes


@dataclasses.dataclass(frozen=True)
class Pick:
    """A row group's real rows of one step."""

    indices: Array
    positions: Array  # in the epoch's order, and with `repeat` beyond its length
    digest: str | None = None  # of the whole mesh's indices, where clients could differ
    mark: Any = None  # a user's sampler, after this step

    def __str__(self) -> str:
        return name_rows(len(self.indices), namer(self.indices))


class Schedule(abc.ABC):
    """Step `t` from position `start` covers positions `[start + tB, start + (t + 1)B)`."""

    def __init__(self, length: int, repeat: bool, assignment: Assignment) -> None:
        self.length, self.repeat = length, repeat
        self._size = assignment.global_batch_size
        self._rows = np.asarray(assignment.rows, np.int64)
        # The fewest rows that make a step.
        self._least = 1 if assignment.keeps_partial else self._size

    @abc.abstractmethod
    def open(self, seed: int, epoch: int, start: int, mark: Json) -> tuple[Iterator[Pick], Any]:
        """The steps from position `start`, and the mark before the first."""

    @abc.abstractmethod
    def first(self, seed: int) -> Pick:
        """Rows to learn the element from: the group's first ones or, if it has none, any."""

    def mark_at_start(self, epoch: int) -> Any:
        return None

    def _first_positions(self) -> Array:
        positions = self._rows[self._rows < self.length]
        return positions if len(positions) else np.zeros(1, np.int64)


class ComputedSchedule(Schedule):
    def __init__(self, order: Order, repeat: bool, assignment: Assignment) -> None:
        super().__init__(order.length, repeat, assignment)
        self._order = order

    def open(self, seed: int, epoch: int, start: int, mark: Json) -> tuple[Iterator[Pick], Any]:
        return self._steps(seed, epoch, start), None

    def first(self, seed: int) -> Pick:
        positions = self._first_positions()
        return Pick(self._indices(positions, seed, 0), positions)

    def _steps(self, seed: int, epoch: int, start: int) -> Iterator[Pick]:
        size, rows = self._size, self._rows
        count = max(1, min(BLOCK // len(rows), self.length // size + 1))
        offsets = (np.arange(count)[:, None] * size + rows).reshape(-1)
        for block in itertools.count(start, count * size):
            positions = offsets + block
            if not self.repeat:
                positions = positions[positions < self.length]
            indices = self._indices(positions, seed, epoch)
            for step in range(count):
                if not self.repeat and self.length - block - step * size < self._least:
                    return
                part = slice(step * len(rows), (step + 1) * len(rows))
                yield Pick(indices[part], positions[part])

    def _indices(self, positions: Array, seed: int, epoch: int) -> Array:
        if not self.repeat:
            return self._order.indices(positions, seed, epoch)
        laps, places = np.divmod(positions, self.length)
        distinct, starts = np.unique(laps, return_index=True)
        parts = zip(distinct.tolist(), np.split(places, starts[1:]), strict=True)
        return np.concatenate([self._order.indices(p, seed, epoch + lap) for lap, p in parts])


class SampledSchedule(Schedule):
    """Every client reads all of a user's sampler, and keeps its own rows."""

    def __init__(self, passes: Passes, length: int, repeat: bool, assignment: Assignment) -> None:
        super().__init__(length, repeat, assignment)
        self._passes = passes

    def open(self, seed: int, epoch: int, start: int, mark: Json) -> tuple[Iterator[Pick], Any]:
        if mark is None:
            current = self._passes.start(epoch)
        else:
            # At the very end of a lap, the mark is still that lap's.
            lap = max(start - 1, 0) // self.length
            current = self._passes.resume(epoch + lap, start - lap * self.length, mark)
        return self._steps(current, start), current.mark()

    def first(self, seed: int) -> Pick:
        positions = self._first_positions()
        return Pick(self._passes.prepare(0).peek(int(positions[-1]) + 1)[positions], positions)

    def mark_at_start(self, epoch: int) -> Any:
        return self._passes.mark_at_start(epoch)

    def _steps(self, current: Pass, start: int) -> Iterator[Pick]:
        for position in itertools.count(start, self._size):
            if not self.repeat and self.length - position < self._least:
                return
            indices = current.take(self._size)
            while self.repeat and len(indices) < self._size:
                current = self._passes.start(current.epoch + 1)
                indices = np.concatenate([indices, current.take(self._size - len(indices))])
            rows = self._rows[self._rows < len(indices)]
            digest = hashlib.blake2b(indices.astype("<i8").tobytes(), digest_size=8).hexdigest()
            yield Pick(indices[rows], position + rows, digest, current.mark())
