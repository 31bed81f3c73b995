"""Gathers from many separate buffers at once, as if they were one array."""

import types
from collections.abc import Sequence

import numpy as np

from ...batches.leaves import owned
from ...core import buffers
from ...core.types import Array
from .values import DAMAGED

# From here on a run's copy costs more than a turn of a Python loop, which saves a second copy.
_LONG_RUN_BYTES = 4096


class Scattered:
    """Contiguous 1-D arrays of one dtype, such as the chunks of an Arrow column.

    A shuffled batch takes about every row from another chunk, so a loop over chunks would be a
    loop over rows. Instead, one NumPy call gathers them all by their addresses.
    """

    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts = list(parts)  # keeps the memory alive
        self.dtype = parts[0].dtype
        self._sizes = np.array([len(part) for part in parts], np.int64)
        starts = np.array([part.__array_interface__["data"][0] for part in parts], np.int64)
        used = self._sizes > 0
        self._base = int(starts[used].min()) if used.any() else 0
        self._starts = starts - self._base
        self._span = int((self._starts + self._sizes * self.dtype.itemsize)[used].max(initial=0))
        self._windows: dict[int, Array] = {}

    def items(self, parts: Array, places: Array) -> Array:
        """`[self.parts[p][i] for p, i in zip(parts, places)]`, not aligned for TensorFlow."""
        self.check(parts, places, places + 1)
        return self._gather(parts, places, 1)

    def rows(self, parts: Array, starts: Array, length: int) -> Array:
        """The runs of `length` items from each start, as an owned array `[runs, length]`.

        The runs must lie within ranges that have passed `check`.
        """
        if 0 < length * self.dtype.itemsize < _LONG_RUN_BYTES:
            return owned(self._gather(parts, starts, length).reshape(-1, length))
        rows = buffers.empty((len(parts), length), self.dtype)
        for row, part, start in zip(rows, parts.tolist(), starts.tolist(), strict=True):
            row[:] = self.parts[part][start : start + length]
        return rows

    def joined(self, parts: Array, starts: Array, stops: Array) -> Array:
        """Runs of any lengths, end to end."""
        self.check(parts, starts, stops)
        runs = zip(parts.tolist(), starts.tolist(), stops.tolist(), strict=True)
        return np.concatenate([self.parts[part][start:stop] for part, start, stop in runs])

    def check(self, parts: Array, starts: Array, stops: Array) -> None:
        """Nothing else keeps a damaged file from making `_gather` read outside the buffers."""
        if ((starts < 0) | (stops < starts) | (stops > self._sizes[parts])).any():
            raise ValueError(DAMAGED)

    def _gather(self, parts: Array, starts: Array, length: int) -> Array:
        size = length * self.dtype.itemsize
        window = self._windows.get(size)
        if window is None:
            # Item `i` is the `size` bytes from address `base + i`. Gaps are never touched.
            interface = {
                "version": 3,
                "data": (self._base, True),
                "typestr": f"|V{size}",
                "shape": (self._span - size + 1,),
                "strides": (1,),
            }
            window = np.asarray(types.SimpleNamespace(__array_interface__=interface))
            self._windows[size] = window
        return window[self._starts[parts] + starts * self.dtype.itemsize].view(self.dtype)
