"""Tables side by side, as the columns of one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..batches.collate import like
from ..core import tree
from ..core.types import Array
from .base import Place, Table, check_columns, digest


class ColumnTable(Table):
    """A tuple or dict of columns, nested to any depth."""

    def __init__(self, structure: Any) -> None:
        self._structure = structure
        self._columns: list[Table] = tree.flatten(structure)
        self._paths = tree.names(structure, "")
        if not self._columns:
            raise ValueError("The data has no columns.")
        self.size = self._columns[0].size
        self.plain = all(column.plain for column in self._columns)
        self.remote = any(column.remote for column in self._columns)
        self.frozen = all(column.frozen for column in self._columns)
        self.stored = any(column.stored for column in self._columns)
        self.cache_dir = next(filter(None, (column.cache_dir for column in self._columns)), None)
        for path, column in zip(self._paths, self._columns, strict=True):
            if column.size != self.size:
                raise ValueError(
                    f"The column data{path} has {column.size} rows but data{self._paths[0]} has "
                    f"{self.size}. A tuple or dict holds columns of one length; pass examples as "
                    "a list."
                )

    def examples(self, indices: Array) -> list[Any]:
        return _zip(self._structure, indices)

    def batch(self, indices: Array, name: str = "element") -> Any:
        pairs = zip(self._paths, self._columns, strict=True)
        return tree.unflatten(self._structure, [c.batch(indices, name + p) for p, c in pairs])

    def column(self, key: Any) -> Table | None:
        found = self._structure.get(key) if isinstance(self._structure, Mapping) else None
        return found if isinstance(found, Table) else None

    def extremes(self) -> list[int]:
        return [row for column in self._columns for row in column.extremes()]

    def parts(self) -> Any:
        return tree.unflatten(self._structure, [column.parts() for column in self._columns])

    def places(self, indices: Array) -> list[Place]:
        found = (column.places(indices) for column in self._columns)
        return next((places for places in found if places[0][0]), super().places(indices))

    def fingerprint(self) -> str | None:
        found = [column.fingerprint() for column in self._columns]
        return digest(found) if any(found) else None

    def cache_key(self) -> str | None:
        keys = [column.cache_key() for column in self._columns]
        return json.dumps([self._paths, keys]) if all(keys) else None


class _Chosen(Table):
    """Some columns of a table whose rows are dicts."""

    def __init__(self, table: Table, columns: Sequence[Any], optional: bool) -> None:
        self._table, self._columns, self._optional = table, columns, optional
        self.size, self.plain, self.stored = table.size, table.plain, table.stored
        self.remote, self.frozen = table.remote, table.frozen
        self.cache_dir, self.all_columns = table.cache_dir, table.all_columns

    def examples(self, indices: Array) -> list[Any]:
        rows = zip(self._table.examples(indices), indices.tolist(), strict=True)
        return [pick_columns(row, self._columns, self._optional, index) for row, index in rows]

    def batch(self, indices: Array, name: str = "element") -> Any:
        parts = {key: self._table.column(key) for key in self._columns}
        if None not in parts.values():
            return ColumnTable(parts).batch(indices, name)
        return super().batch(indices, name)

    def column(self, key: Any) -> Table | None:
        return self._table.column(key) if key in self._columns else None

    def extremes(self) -> list[int]:
        return self._table.extremes()

    def places(self, indices: Array) -> list[Place]:
        return self._table.places(indices)

    def fingerprint(self) -> str | None:
        return self._table.fingerprint()

    def cache_key(self) -> str | None:
        return self._table.cache_key()


def choose_columns(table: Table, columns: Sequence[Any], optional: bool) -> Table:
    """With `optional`, those of `columns` that the table has."""
    if known := table.all_columns:
        present = [column for column in columns if column in known]
        if not (optional and present):
            check_columns(columns, known)
        columns = present
    return _Chosen(table, columns, optional)


def pick_columns(example: Any, columns: Sequence[Any], optional: bool, index: int) -> Any:
    if not isinstance(example, Mapping):
        raise TypeError(
            f"columns={list(columns)} needs examples that are dicts, but row {index} is a "
            f"{type(example).__name__}. Leave columns out."
        )
    if not optional:
        check_columns(columns, list(example), f"Row {index}")
    return {column: example[column] for column in columns if column in example}


def _zip(structure: Any, indices: Array) -> list[Any]:
    if isinstance(structure, Table):
        return structure.examples(indices)
    keyed = isinstance(structure, Mapping)
    columns = [_zip(child, indices) for child in (structure.values() if keyed else structure)]
    rows = zip(*columns, strict=True) if columns else [()] * len(indices)
    if keyed:
        return [dict(zip(structure, row, strict=True)) for row in rows]
    return [like(structure, row) for row in rows]
