"""Gathers numbers, and nested lists of them, straight from an Arrow column's buffers."""

import math
from collections.abc import Callable
from typing import Self, TypeAlias

import numpy as np
import pyarrow as pa

from ...core.types import Array, Leaf, RaggedRows
from . import schema
from .scattered import Scattered
from .schema import Shape
from .values import DAMAGED, own_buffer

# Up to this many rows, a look at all offsets takes milliseconds and saves one in every batch.
_SCAN_UP_TO = 1 << 22

# A level of lists is its offsets or, for lists of a fixed size, that size and each chunk's start.
_Level: TypeAlias = Scattered | tuple[int, Array]


class NumericColumn:
    """A column without nulls. Each level of lists maps a range of items to a range below."""

    def __init__(self, levels: list[_Level], values: Scattered, rows: Array, shape: Shape) -> None:
        self._levels, self._values = levels, values
        if levels and rows.sum() <= _SCAN_UP_TO:
            length = _common_length(levels[0])
            shape = (length if shape[0] in (None, length) else None, *shape[1:])
        # Rows of one shape are found without their offsets, which for images outweigh the pixels.
        self._shape = tuple(size or 0 for size in shape)
        self._size = math.prod(self._shape)
        chunks = np.arange(len(rows))
        starts, stops = np.zeros_like(rows), rows
        for level in levels:
            starts, stops = _below(level, chunks, starts), _below(level, chunks, stops)
        self._even = self._size > 0 and bool((stops - starts == rows * self._size).all())
        self._starts = starts
        if self._even:
            values.check(chunks, starts, stops)

    @classmethod
    def of(cls, chunks: list[pa.Array], shape: Shape) -> Self | None:
        """None unless the chunks hold numbers only. `shape` is what the type says of a row."""
        rows = np.array([len(chunk) for chunk in chunks])
        levels: list[_Level] = []
        while chunks and not any(chunk.null_count for chunk in chunks):
            kind = chunks[0].type
            if (dtype := schema.number_dtype(kind)) is not None:
                values = Scattered([own_buffer(chunk, dtype, len(chunk)) for chunk in chunks])
                return cls(levels, values, rows, shape) if len(levels) == len(shape) else None
            if schema.tensor_shape(kind) is not None:
                chunks = [chunk.storage for chunk in chunks]
                continue
            if schema.has_offsets(kind):
                width = np.int32 if pa.types.is_list(kind) else np.int64
                levels.append(Scattered([own_buffer(c, width, len(c) + 1) for c in chunks]))
            elif pa.types.is_fixed_size_list(kind):
                # That of a `fixed_shape_tensor` stands for several dimensions.
                starts = np.array([chunk.offset for chunk in chunks])
                for size in shape[len(levels) : len(shape) - len(schema.shape_of(kind.value_type))]:
                    levels.append((size or 0, starts))
                    starts = np.zeros_like(starts)
            else:
                break
            chunks = [chunk.values for chunk in chunks]
        return None

    def gather(self, chunks: Array, places: Array, usual: Callable[[], Shape]) -> Leaf | None:
        """The rows at `places` of `chunks`, or None if one of them makes no array.

        `usual` gives the sizes that an empty list has below it.
        """
        if self._even:
            starts = self._starts[chunks] + places * self._size
            return self._values.rows(chunks, starts, self._size).reshape(len(places), *self._shape)

        starts, stops = places, places + 1
        shapes = np.empty((len(places), len(self._levels)), np.int64)
        for depth, level in enumerate(self._levels):
            first, last = _below(level, chunks, starts), _below(level, chunks, stops)
            if not isinstance(level, Scattered):
                shapes[:, depth] = level[0]
            elif not depth:
                shapes[:, depth] = last - first
            else:
                lists = stops - starts
                shapes[:, depth] = (last - first) // np.maximum(lists, 1)
                ends = level.joined(chunks, starts + 1, stops + 1)
                lengths = ends - level.joined(chunks, starts, stops)
                if (lengths != shapes[:, depth].repeat(lists)).any():
                    return None
                if not lists.all():
                    shapes[lists == 0, depth] = shapes[:, depth].max() or usual()[depth] or 0
            starts, stops = first, last
        if (shapes != shapes[0]).any():
            return RaggedRows(self._values.joined(chunks, starts, stops), shapes)
        shape = shapes[0].tolist()
        self._values.check(chunks, starts, stops)
        return self._values.rows(chunks, starts, math.prod(shape)).reshape(len(places), *shape)

    def bounds(self, chunks: Array, places: Array) -> tuple[Array, Array]:
        """For rows that are 1-D: where each starts and stops among its chunk's values."""
        (level,) = self._levels
        starts, stops = _below(level, chunks, places), _below(level, chunks, places + 1)
        if (stops < starts).any():
            raise ValueError(DAMAGED)
        return starts, stops

    def spans(self, chunks: Array, places: Array, starts: Array, stops: Array) -> Array:
        first, last = self.bounds(chunks, places)
        stops = np.minimum(first + stops, last)
        return self._values.joined(chunks, np.minimum(first + starts, stops), stops)


def _common_length(level: _Level) -> int | None:
    if not isinstance(level, Scattered):
        return level[0]
    length = int(level.parts[0][1] - level.parts[0][0])
    return length if all((np.diff(part) == length).all() for part in level.parts) else None


def _below(level: _Level, chunks: Array, places: Array) -> Array:
    if isinstance(level, Scattered):
        return level.items(chunks, places).astype(np.int64)
    size, starts = level
    return (starts[chunks] + places) * size
