"""An array or memory map as a table."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..batches.collate import adopt, detach
from ..batches.leaves import is_numeric, namer, owned
from ..core import buffers
from ..core.types import Array
from .base import Table, as_slice


class ArrayTable(Table):
    """An array or memory map."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.size = len(array)
        self.plain = not array.dtype.hasobject

    def examples(self, indices: Array) -> list[Any]:
        rows = list(self._take(indices))
        return rows if self.plain else [detach(row) for row in rows]

    def batch(self, indices: Array, name: str = "element") -> Any:
        rows = self._take(indices)
        return rows if is_numeric(rows.dtype) else adopt(rows, name, namer(indices))

    def peek(self, indices: Array) -> Iterator[Any]:
        return map(self._array.__getitem__, indices.tolist())

    def lengths(self, indices: Array) -> Array | None:
        array = self._array
        return np.full(len(indices), array.shape[1]) if array.ndim == 2 and self.plain else None

    def _take(self, indices: Array) -> Array:
        array = self._array
        if not is_numeric(array.dtype):
            return array[indices]
        if run := as_slice(indices):
            return owned(array[run])
        # `take` would first copy the whole of any other array.
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            return owned(array[indices])
        rows = buffers.empty((len(indices), *array.shape[1:]), array.dtype)
        # Only the default mode, "raise", goes through a buffer.
        return array.take(indices, axis=0, out=rows, mode="clip")
