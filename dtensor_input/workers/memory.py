"""Shared memory for results: slots that a worker fills and its parent lends out as arrays.

A slot is a file without a name, so nothing is left behind however its processes end, and on Linux
the size of /dev/shm does not matter.
"""

import collections
import ctypes
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import buffers
from ..core.types import Array

# Free slots that a worker keeps.
MAX_SPARE = 16

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def nameless_file() -> int:
    """The descriptor of an empty file that lives as long as something refers to it."""
    try:
        return os.memfd_create("dtensor-input")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def aligned(offset: int) -> int:
    return offset + -offset % buffers.ALIGNMENT


class _Mapping:
    """Unlike `mmap.mmap` it keeps no descriptor, of which kept batches would use up all."""

    def __init__(self, descriptor: int) -> None:
        self.size = size = os.fstat(descriptor).st_size
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"Cannot map {size} bytes of shared memory")
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }


class SlotUse(NamedTuple):
    """Where the arrays of one result lie."""

    slot: int
    spans: list[tuple[int, int]]
    dropped: list[int]  # slots that will not be used again


class Slots:
    """The worker's side."""

    def __init__(self) -> None:
        self._memory: dict[int, Array] = {}
        self._free: list[int] = []
        self._numbers = itertools.count()

    def release(self, slots: Sequence[int]) -> None:
        self._free += slots

    def place(self, arrays: Sequence[Array]) -> tuple[SlotUse, int | None]:
        """Copies `arrays` to a slot. The caller sends and closes the descriptor of a new one."""
        spans, end = [], 0
        for array in arrays:
            start = aligned(end)
            end = start + array.nbytes
            spans.append((start, end))
        descriptor, dropped = None, []
        # The slot freed last is the likeliest to be in the processor's cache.
        slot = next((s for s in reversed(self._free) if len(self._memory[s]) >= end), None)
        if slot is None:
            # Some room to spare, for batches whose size varies.
            slot, descriptor = self._create(end + end // 8)
            dropped, self._free = self._free[:1], self._free[1:]
        else:
            self._free.remove(slot)
        dropped += self._free[:-MAX_SPARE]
        del self._free[:-MAX_SPARE]
        for old in dropped:
            del self._memory[old]
        for array, (start, _) in zip(arrays, spans, strict=True):
            np.ndarray(array.shape, array.dtype, self._memory[slot].data, start)[...] = array
        return SlotUse(slot, spans, dropped), descriptor

    def _create(self, size: int) -> tuple[int, int]:
        descriptor = nameless_file()
        try:
            # Claimed now, a lack of room is an OSError. At first touch it would be a SIGBUS.
            with open(descriptor, "wb", closefd=False) as file:
                file.write(bytes(size))
            memory = np.asarray(_Mapping(descriptor))
        except OSError:
            os.close(descriptor)
            raise
        slot = next(self._numbers)
        self._memory[slot] = memory
        return slot, descriptor


class Leases:
    """The parent's side, for one worker process."""

    def __init__(self, lent: set[Any], limit: int) -> None:
        self._mappings: dict[int, _Mapping] = {}
        # Finalizers run on any thread, at any allocation, so these two are used without a lock.
        self._returned: collections.deque[int] = collections.deque()
        self._lent = lent  # by all workers of the pool
        self._limit = limit

    def open(self, use: SlotUse, descriptors: collections.deque[int]) -> list[Array]:
        """The bytes of each array. The slot is not written to again while any view lives."""
        slot = use.slot
        if slot not in self._mappings:
            if not descriptors:
                raise OSError("no file descriptor is left for shared memory; raise `ulimit -n`")
            self._mappings[slot] = _Mapping(descriptors[0])
            os.close(descriptors.popleft())
        for old in use.dropped:
            del self._mappings[old]
        # Views keep the array that wraps a foreign buffer alive, so it dies with the last of them.
        lease = np.asarray(self._mappings[slot])
        key = object()
        self._lent.add(key)
        weakref.finalize(lease, _give_back, self._lent, key, self._returned, slot).atexit = False
        parts = [lease[start:end] for start, end in use.spans]
        # So many slots are out that the user must be keeping batches: they get private memory.
        return list(map(private_copy, parts)) if len(self._lent) > self._limit else parts

    def returned(self) -> list[int]:
        """The slots that became free since the last call."""
        return [self._returned.popleft() for _ in range(len(self._returned))]


def _give_back(lent: set[Any], key: object, returned: collections.deque[int], slot: int) -> None:
    lent.discard(key)
    returned.append(slot)


def private_copy(data: Any) -> Array:
    copy = buffers.empty((len(data),), np.uint8)
    copy.data[:] = data
    return copy
