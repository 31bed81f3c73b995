"""Columns of Arrow tables and Hugging Face datasets, read in place."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ...batches.collate import blame, name_rows
from ...batches.leaves import namer
from ...core.types import Array, Leaf, RaggedRows
from ..base import Table
from .numeric import NumericColumn, has_offsets, number_dtype
from .pickling import by_reference


def table_columns(table: Any, names: Sequence[str]) -> dict[str, Table]:
    return {name: ArrowColumn.of(table.column(name)) for name in names}


def dataset_columns(dataset: Any, choose: Callable[[list[str]], list[str]]) -> dict[str, Table]:
    """The chosen columns of a Hugging Face dataset, among those that its format shows."""
    shown = dataset.format["columns"]
    if dataset.format["output_all_columns"]:
        shown = dataset.column_names
    # `select`, `shuffle` and `filter` leave the table as it is, and list the rows they keep.
    selection = None if dataset._indices is None else ArrowColumn.of(dataset._indices.column(0))
    features = dataset.features
    columns: dict[str, Table] = {}
    for name in choose([name for name in dataset.column_names if name in shown]):
        chunks, shape = _unwrap(dataset.data.column(name))
        if features._column_requires_decoding[name]:
            decoder = type(features)({name: features[name]})
            columns[name] = DecodedColumn(chunks, selection, decoder)
        else:
            columns[name] = ArrowColumn(chunks, shape, selection)
    return columns


def _unwrap(column: Any) -> tuple[list[pa.Array], tuple[int, ...] | None]:
    """The chunks without their extension type, and the shape that it gives every row."""
    chunks = [c for c in getattr(column, "chunks", [column]) if len(c)]
    kind = column.type
    if not isinstance(kind, pa.BaseExtensionType):
        return chunks, None
    order = list(getattr(kind, "permutation", None) or ())
    if order != sorted(order):
        raise ValueError(f"Tensors with permuted dimensions are not supported, got {kind}.")
    shape = getattr(kind, "shape", None)
    fixed = shape is not None and None not in shape
    return [chunk.storage for chunk in chunks], tuple(shape or ()) if fixed else None


class ArrowColumn(Table):
    """One column, or the rows of it that `selection` lists."""

    plain = True

    def __init__(
        self, chunks: list[pa.Array], shape: tuple[int, ...] | None, selection: "ArrowColumn | None"
    ) -> None:
        self._chunks, self._shape, self._selection = chunks, shape, selection
        self._starts = np.cumsum([0, *map(len, chunks)])
        self._numeric = NumericColumn.of(chunks, shape)
        self.size = selection.size if selection else int(self._starts[-1])

    @classmethod
    def of(cls, column: Any) -> "ArrowColumn":
        return ArrowColumn(*_unwrap(column), None)

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        # `_numeric` holds addresses, which mean nothing in a worker.
        return type(self), (by_reference(self._chunks), self._shape, self._selection)

    def batch(self, indices: Array, name: str = "element") -> Any:
        leaf = self._gather(indices)
        return super().batch(indices, name) if leaf is None else leaf

    def examples(self, indices: Array) -> list[Any]:
        leaf = self._gather(indices)
        if leaf is None:
            rows = _to_rows(self._take(indices))
            if self._shape is None:
                return rows
            return [row.reshape(self._shape) if _is_array(row) else row for row in rows]
        if not isinstance(leaf, RaggedRows):
            return list(leaf)
        runs = np.split(leaf.values, leaf.shapes.prod(axis=1).cumsum()[:-1])
        return [run.reshape(shape) for run, shape in zip(runs, leaf.shapes.tolist(), strict=True)]

    def extremes(self) -> list[int]:
        if self._shape is not None or not self._chunks or not _is_list(self._chunks[0].type):
            return []
        # The number that each row of the table has here, or -1.
        numbers = None
        if self._selection:
            numbers = np.full(self._starts[-1], -1)
            for start in range(0, self.size, 1 << 16):
                part = np.arange(start, min(start + (1 << 16), self.size))
                numbers[self._selection.batch(part)] = part
        found: dict[int, list[tuple[int, int]]] = {}
        for chunk, (start, stop) in zip(
            self._chunks, itertools.pairwise(self._starts), strict=True
        ):
            owners = np.arange(start, stop) if numbers is None else numbers[start:stop]
            for depth in itertools.count():
                lengths = chunk.value_lengths().fill_null(0).to_numpy()
                if (kept := np.flatnonzero(owners >= 0)).size:
                    ends = kept[[lengths[kept].argmin(), lengths[kept].argmax()]]
                    found.setdefault(depth, []).extend(
                        zip(lengths[ends], owners[ends], strict=True)
                    )
                if not _is_list(chunk.type.value_type):
                    break
                chunk, owners = chunk.flatten(), owners.repeat(lengths)
        return [int(pick(pairs)[1]) for pairs in found.values() for pick in (min, max)]

    def _locate(self, indices: Array) -> tuple[Array, Array]:
        if self._selection:
            indices = self._selection.batch(indices).astype(np.int64)
        chunks = self._starts.searchsorted(indices, "right") - 1
        return chunks, indices - self._starts[chunks]

    def _gather(self, indices: Array) -> Leaf | None:
        return self._numeric.gather(*self._locate(indices)) if self._numeric else None

    def _take(self, indices: Array) -> pa.Array:
        """Not `ChunkedArray.take`, which joins all chunks first."""
        chunks, places = self._locate(indices)
        breaks = np.flatnonzero((np.diff(chunks) != 0) | (np.diff(places) != 1)) + 1
        bounds = [0, *breaks.tolist(), len(indices)]
        runs = [
            self._chunks[chunks[start]].slice(places[start], stop - start)
            for start, stop in itertools.pairwise(bounds)
        ]
        if pa.types.is_dictionary(runs[0].type):
            runs = [run.dictionary_decode() for run in runs]
        return pa.concat_arrays(runs)


class DecodedColumn(Table):
    """A Hugging Face column that its feature decodes, such as images."""

    def __init__(
        self, chunks: list[pa.Array], selection: ArrowColumn | None, features: Any
    ) -> None:
        self._stored = ArrowColumn(chunks, None, selection)
        self._features = features
        self.size = self._stored.size

    def examples(self, indices: Array) -> list[Any]:
        (name,) = self._features
        try:
            values = self._features.decode_column(self._stored._take(indices).to_pylist(), name)
            return [_decoded(value) for value in values]
        except Exception as error:
            rows = name_rows(len(indices), namer(indices))
            raise blame(error, f"the decoding of column {name!r}, on {rows}")  # noqa: B904


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decoded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return np.array(value) if hasattr(value, "__array_interface__") else value


def _is_list(kind: pa.DataType) -> bool:
    return has_offsets(kind) or pa.types.is_fixed_size_list(kind)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _to_rows(array: pa.Array) -> list[Any]:
    """Any small array's rows as NumPy values, strings and dicts of them. A null is None."""
    rows = _to_items(array)
    return rows if isinstance(rows, list) else list(rows)


def _to_items(array: pa.Array) -> list[Any] | Array:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _to_items(array.storage)
    if pa.types.is_dictionary(kind):
        return _to_items(array.dictionary_decode())
    if array.null_count:
        # NumPy would get NaN for a null, and floats for the integers beside it.
        valid = array.is_valid()
        present = iter(_to_rows(array.filter(valid)))
        return [next(present) if flag else None for flag in valid.to_pylist()]
    if number_dtype(kind) is not None or pa.types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if pa.types.is_struct(kind):
        fields = zip(*map(_to_rows, array.flatten()), strict=True)
        return [dict(zip((field.name for field in kind), row, strict=True)) for row in fields]
    if not _is_list(kind):
        return array.to_pylist()
    items = _to_items(array.flatten())
    bounds = [0, *itertools.accumulate(array.value_lengths().to_pylist())]
    return [_nest(items[a:b], kind.value_type) for a, b in itertools.pairwise(bounds)]


def _nest(items: list[Any] | Array, kind: pa.DataType) -> Any:
    """One list's items as an array, where they make one."""
    if not isinstance(items, list):
        return items
    if not items:
        while _is_list(kind):
            kind = kind.value_type
        if pa.types.is_struct(kind) or pa.types.is_null(kind):
            return items
        return np.empty(0, bool if pa.types.is_boolean(kind) else number_dtype(kind) or object)
    if all(isinstance(item, str | bytes) for item in items):
        return np.fromiter(items, object, len(items))
    if all(isinstance(item, np.ndarray | np.generic) for item in items):
        return np.stack(items) if len({item.shape for item in items}) == 1 else items
    return items
