"""Named arrays in the cache."""

import mmap
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from ..core.types import Array, Json
from .entry import Entry, cache_folder, fill
from .layout import Writer

Advance: TypeAlias = Callable[[float], None]
Make: TypeAlias = Callable[[Advance], Mapping[str, Array]]


class CachedArrays:
    """The arrays of numbers that `make` gives, under a `key` that says all they depend on.

    `make(advance)` calls `advance` with each fraction of its work that it has done.
    """

    def __init__(self, cache_dir: str | None, key: str, make: Make, what: str) -> None:
        self._make = make
        self._entry = Entry(cache_folder(cache_dir), f"arrays {key}", self._write, what)

    def load(self) -> dict[str, Array]:
        """The arrays, mapped and read-only. They are made first if they are missing or damaged."""
        fill([self._entry], f"Making {self._entry.what}")
        data = self._entry.mapped(_map)
        return {
            name: np.ndarray(shape, dtype, data, start)
            for name, dtype, shape, start in self._entry.facts
        }

    def _write(self, writer: Writer) -> Json:
        facts = []
        for name, array in self._make(writer.advance).items():
            writer.write(bytes(-writer.size % 64))
            facts.append([name, array.dtype.str, array.shape, writer.size])
            writer.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return facts


def _map(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
