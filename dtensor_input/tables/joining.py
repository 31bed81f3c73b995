"""Several tables as one, so that a batch of a mix is one read, however many sources it has."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import tree
from ..core.types import Array
from .base import Table
from .columns import ColumnTable
from .selection import Selection


def join(tables: Sequence[Table]) -> Table | None:
    """Their rows end to end, if each leaf is a table, or a slice of one, of a class that joins."""
    structures = [table.parts() for table in tables]
    if len({tuple(tree.names(structure)) for structure in structures}) > 1:
        return None
    leaves = [_join(each) for each in zip(*map(tree.flatten, structures), strict=True)]
    if not all(leaves):
        return None
    joined = tree.unflatten(structures[0], leaves)
    return joined if isinstance(joined, Table) else ColumnTable(joined)


def _join(tables: Sequence[Table]) -> Table | None:
    wholes, slices = zip(*map(_unwrap, tables), strict=True)
    if len(set(map(type, wholes))) > 1 or sum(whole.size for whole in wholes) >= 2**62:
        return None
    joined = wholes[0].joined(wholes)
    if joined is None or wholes == tuple(tables):
        return joined
    rows: Any = _Slices(slices, [whole.size for whole in wholes])
    return Selection(joined, rows)


def _unwrap(table: Table) -> tuple[Table, range]:
    if isinstance(table, Selection) and isinstance(table.rows, range):
        return table.table, table.rows
    return table, range(table.size)


class _Slices:
    """Stands for the array of the rows that `slices` take from tables of `sizes`."""

    def __init__(self, slices: Sequence[range], sizes: Sequence[int]) -> None:
        self._firsts = np.cumsum([0, *map(len, slices)])
        self._starts = np.cumsum([0, *sizes[:-1]]) + [rows.start for rows in slices]
        self._steps = np.array([rows.step for rows in slices])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, indices: Array) -> Array:
        owners = self._firsts.searchsorted(indices, "right") - 1
        return self._starts[owners] + (indices - self._firsts[owners]) * self._steps[owners]
