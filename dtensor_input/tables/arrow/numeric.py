"""Gathers numbers, and nested lists of them, straight from an Arrow column's buffers."""

import math
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ...core.types import Array, Leaf, RaggedRows
from .scattered import Scattered

# Up to this many rows, a look at all offsets takes milliseconds and saves one in every batch.
_SCAN_UP_TO = 1 << 22


def has_offsets(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def number_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.bit_width // 8}")
    if pa.types.is_integer(kind):
        return np.dtype(f"{'i' if pa.types.is_signed_integer(kind) else 'u'}{kind.bit_width // 8}")
    return None


def _buffer(array: pa.Array, dtype: Any, count: int) -> Array:
    """The array's own values or offsets, without a copy."""
    if not len(array):
        return np.zeros(count, dtype)
    start = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1], dtype, count, start)


class NumericColumn:
    """A column without nulls. Each level of lists maps a range of items to a range below."""

    def __init__(
        self,
        levels: list[Scattered | tuple[int, Array]],
        values: Scattered,
        shape: tuple[int, ...] | None,
    ) -> None:
        # A level is its offsets or, for lists of a fixed size, that size and each chunk's start.
        self._levels, self._values, self._shape = levels, values, shape

    @classmethod
    def of(cls, chunks: list[pa.Array], shape: tuple[int, ...] | None) -> Self | None:
        """None unless the chunks hold numbers only. `shape` is what the type says of a row."""
        rows = np.array([len(chunk) for chunk in chunks])
        levels: list[Scattered | tuple[int, Array]] = []
        while chunks and not any(chunk.null_count for chunk in chunks):
            kind = chunks[0].type
            if (dtype := number_dtype(kind)) is not None:
                values = Scattered([_buffer(chunk, dtype, len(chunk)) for chunk in chunks])
                column = cls(levels, values, None)
                if shape is None and len(levels) == 1 and rows.sum() <= _SCAN_UP_TO:
                    shape = _common_length(levels[0])
                return column if shape is None else column._fixed(rows, shape)
            if has_offsets(kind):
                width = np.int32 if pa.types.is_list(kind) else np.int64
                levels.append(Scattered([_buffer(c, width, len(c) + 1) for c in chunks]))
            elif pa.types.is_fixed_size_list(kind):
                levels.append((kind.list_size, np.array([chunk.offset for chunk in chunks])))
            else:
                break
            chunks = [chunk.values for chunk in chunks]
        return None

    def _fixed(self, rows: Array, shape: tuple[int, ...]) -> Self:
        """Skips the offsets of arrays of a fixed shape: for images they outweigh the pixels."""
        chunks = np.arange(len(rows))
        starts, stops = np.zeros_like(rows), rows
        for level in self._levels:
            starts, stops = _below(level, chunks, starts), _below(level, chunks, stops)
        size = math.prod(shape)
        if not size or (stops - starts != rows * size).any():
            return self
        return type(self)([(1, starts)], self._values, shape)

    def gather(self, chunks: Array, places: Array) -> Leaf | None:
        """The rows at `places` of `chunks`, or None if one of them makes no array."""
        if self._shape is not None:
            size = math.prod(self._shape)
            starts = _below(self._levels[0], chunks, places * size)
            return self._values.rows(chunks, starts, size).reshape(len(places), *self._shape)

        starts, stops = places, places + 1
        shapes = np.empty((len(places), len(self._levels)), np.int64)
        for depth, level in enumerate(self._levels):
            first, last = _below(level, chunks, starts), _below(level, chunks, stops)
            lists = stops - starts
            if isinstance(level, Scattered):
                shapes[:, depth] = (last - first) // np.maximum(lists, 1)
                if depth:
                    ends = level.joined(chunks, starts + 1, stops + 1)
                    lengths = ends - level.joined(chunks, starts, stops)
                    if (lengths != shapes[:, depth].repeat(lists)).any():
                        return None
                    # An empty list says nothing about the dimensions below it.
                    shapes[lists == 0, depth] = shapes[:, depth].max()
            else:
                shapes[:, depth] = level[0]
            starts, stops = first, last
        if (shapes != shapes[0]).any():
            return RaggedRows(self._values.joined(chunks, starts, stops), shapes)
        shape = shapes[0].tolist()
        return self._values.rows(chunks, starts, math.prod(shape)).reshape(len(places), *shape)


def _common_length(level: Scattered | tuple[int, Array]) -> tuple[int] | None:
    if not isinstance(level, Scattered):
        return (level[0],)
    length = int(level.parts[0][1] - level.parts[0][0])
    return (length,) if all((np.diff(part) == length).all() for part in level.parts) else None


def _below(level: Scattered | tuple[int, Array], chunks: Array, places: Array) -> Array:
    if isinstance(level, Scattered):
        return level.items(chunks, places).astype(np.int64)
    size, starts = level
    return (starts[chunks] + places) * size
