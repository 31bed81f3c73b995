"""Cuts a row group's rows into the slices of a client's devices."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..batches.row_list import RowList
from ..core import background, buffers, machine
from ..core.types import Array
from ..sharding.grid import window
from .plan import LeafPlan, Plan

_CORES = machine.cores()
_BYTES_PER_THREAD = 1 << 22


@dataclasses.dataclass(frozen=True)
class Cut:
    """How one leaf is cut for one client. Devices that hold the same slice share one piece."""

    shape: tuple[int, ...]  # of each piece
    windows: list[tuple[slice, ...]]  # into the row group's rows, in ascending order
    piece_of_device: list[int]

    def pieces(self, rows: Any) -> list[Array]:
        views = [rows[index] for index in self.windows]
        if not isinstance(rows, RowList) and views[0].flags.c_contiguous:
            return views
        copies = [buffers.empty(view.shape, view.dtype) for view in views]
        tasks: list[tuple[int, Array, Array]] = []
        for index, copy, view in zip(self.windows, copies, views, strict=True):
            if isinstance(view, RowList):
                tasks += zip(itertools.count(index[0].start), copy[:, None], view.rows)
            else:
                tasks.append((index[0].start, copy, view))
        # The pieces of a row are copied together, while it is in the cache.
        tasks.sort(key=operator.itemgetter(0))
        # One thread cannot use all of the memory's bandwidth.
        threads = max(1, min(_CORES, copies[0].nbytes * len(copies) // _BYTES_PER_THREAD))
        size = -(-len(tasks) // threads)
        own, *others = (tasks[start : start + size] for start in range(0, len(tasks), size))
        helpers = [background.start(functools.partial(_copy, part)) for part in others]
        _copy(own)
        for helper in helpers:
            helper.result()
        return copies


def _copy(tasks: list[tuple[int, Array, Array]]) -> None:
    for _, target, source in tasks:
        np.copyto(target, source)


class Slicer:
    def __init__(self, plan: Plan) -> None:
        self._cached = functools.lru_cache(maxsize=256)(functools.partial(_cuts, plan))

    def cuts(self, client: int, row_shapes: Sequence[tuple[int, ...]]) -> list[Cut]:
        """A cut for each of the plan's outputs, in a step with these row shapes."""
        return self._cached(client, tuple(row_shapes))


def _cuts(plan: Plan, client: int, row_shapes: tuple[tuple[int, ...], ...]) -> list[Cut]:
    return [
        _cut(plan, client, leaf, shape)
        for leaf, shape in zip(plan.outputs, row_shapes, strict=True)
    ]


def _cut(plan: Plan, client: int, leaf: LeafPlan, row_shape: tuple[int, ...]) -> Cut:
    placement = plan.placement
    grid = placement.grid
    devices = placement.devices if client == placement.client else grid.devices_of(client)
    shape = (plan.options.global_batch_size, *row_shape)
    offsets = grid.offsets(leaf.spec, shape, devices)
    # A slice's rows are adjacent in the global batch, and so also among the group's rows.
    offsets[:, 0] = np.searchsorted(placement.group.rows, offsets[:, 0])
    distinct, piece_of_device = np.unique(offsets, axis=0, return_inverse=True)
    piece_shape = grid.slice_shape(leaf.spec, shape)
    return Cut(
        piece_shape,
        [window(start, piece_shape) for start in distinct.tolist()],
        piece_of_device.reshape(-1).tolist(),
    )
