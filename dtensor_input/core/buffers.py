"""Arrays that TensorFlow can alias, on memory that is reused once nothing refers to it."""

import collections
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

ALIGNMENT = 64
# Fresh memory of this size comes from the kernel, and faulting it in costs more than filling it.
_REUSE_FROM = 1 << 17
_SPARE_BYTES = 1 << 28
_SPARE_BLOCKS = 64

# Finalizers run on any thread, at any allocation, so this takes no lock: deques are atomic.
_spare: collections.deque[npt.NDArray[np.uint8]] = collections.deque(maxlen=_SPARE_BLOCKS)


def empty(shape: Sequence[int], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """Like `numpy.empty`, but aligned."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or not size:
        return np.empty(shape, dtype)
    if size < _REUSE_FROM:
        return _aligned(size).view(dtype).reshape(shape)
    block = _take(size)
    # Views keep the array that wraps a foreign buffer alive, so it dies with the last of them.
    lease = np.frombuffer(block.data, np.uint8, size)
    weakref.finalize(lease, _give_back, block).atexit = False
    return lease.view(dtype).reshape(shape)


def _aligned(size: int) -> npt.NDArray[np.uint8]:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % ALIGNMENT
    return raw[start : start + size]


def _take(size: int) -> npt.NDArray[np.uint8]:
    for _ in range(len(_spare)):
        try:
            block = _spare.pop()
        except IndexError:
            break
        if size <= len(block) <= size + size // 4:
            return block
        _spare.appendleft(block)
    return _aligned(size)


def _give_back(block: npt.NDArray[np.uint8]) -> None:
    _spare.append(block)
    try:
        while sum(map(len, _spare.copy())) > max(_SPARE_BYTES, len(block)):
            _spare.popleft()
    except IndexError:
        pass
