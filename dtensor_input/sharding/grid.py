"""A mesh as plain numbers, and the slice of a tensor that each of its devices holds.

A *device* is a place in the mesh, counted in row-major order. A *spec* names, for each dimension
of a tensor, the mesh dimension that shards it, or None.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from ..core.once import once_property

Ints: TypeAlias = npt.NDArray[np.int64]
Spec: TypeAlias = tuple[str | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    owners: Ints  # the client of each device

    @classmethod
    def in_blocks(cls, dims: dict[str, int], num_clients: int = 1) -> "Grid":
        """A grid whose clients own equal runs of devices, as `create_distributed_mesh` makes."""
        size = math.prod(dims.values())
        return cls(tuple(dims), tuple(dims.values()), np.arange(size) * num_clients // size)

    @once_property
    def coordinates(self) -> Ints:
        """`[devices, mesh rank]`."""
        return np.indices(self.sizes, np.int64).reshape(len(self.sizes), len(self.owners)).T

    @once_property
    def clients(self) -> tuple[int, ...]:
        return tuple(np.unique(self.owners).tolist())

    def devices_of(self, client: int) -> Ints:
        return np.flatnonzero(self.owners == client)

    def shard_counts(self, spec: Spec) -> tuple[int, ...]:
        """Into how many parts each dimension of a tensor is cut."""
        return tuple(1 if name is None else self.sizes[self.names.index(name)] for name in spec)

    def slice_shape(self, spec: Spec, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(n // parts for n, parts in zip(shape, self.shard_counts(spec), strict=True))

    def index_matrix(self, spec: Spec, shape: Sequence[int]) -> Ints:
        """`[mesh rank, tensor rank]`: a device's coordinates times this are its slice's offsets."""
        matrix = np.zeros((len(self.names), len(spec)), np.int64)
        for axis, (name, size) in enumerate(zip(spec, self.slice_shape(spec, shape), strict=True)):
            if name is not None:
                matrix[self.names.index(name), axis] = size
        return matrix

    def offsets(self, spec: Spec, shape: Sequence[int], devices: Ints) -> Ints:
        """`[len(devices), tensor rank]`: where each device's slice starts."""
        return self.coordinates[devices] @ self.index_matrix(spec, shape)

    def __str__(self) -> str:
        return " x ".join(f"{n}={size}" for n, size in zip(self.names, self.sizes, strict=True))


def window(offsets: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The index of the slice of `shape` that starts at `offsets`."""
    return tuple(slice(start, start + n) for start, n in zip(offsets, shape, strict=True))


def nearest_multiples(number: int, of: int) -> str:
    """The way out of a size that does not divide: "8 or 12"."""
    below = number // of * of
    return f"{below} or {below + of}" if below else str(of)
