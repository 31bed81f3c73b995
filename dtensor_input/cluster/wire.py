"""Arrays as bytes, exactly, for a receiver that knows their shapes and dtypes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..core import buffers
from ..core.types import Array


def dump(arrays: Iterable[Array]) -> bytes:
    parts: list[Any] = []
    for array in arrays:
        if array.dtype.hasobject:
            parts.append(np.array([len(text) for text in array.flat], "<i8").tobytes())
            parts.extend(array.flat)
        else:
            parts.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return b"".join(parts)


class Parser:
    """Reads back, one by one, the arrays that `dump` wrote."""

    def __init__(self, message: bytes) -> None:
        self._message = message
        self._at = 0

    def array(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        array = buffers.empty(shape, dtype)
        if dtype.hasobject:
            lengths = self.array([math.prod(shape)], np.dtype("<i8")).tolist()
            bounds = list(itertools.accumulate(lengths, initial=self._at))
            array.reshape(-1)[:] = np.array(
                [self._message[a:b] for a, b in itertools.pairwise(bounds)], object
            )
            self._at = bounds[-1]
        elif array.size:
            raw = array.reshape(-1).view(np.uint8)
            raw[:] = np.frombuffer(self._message, np.uint8, raw.size, self._at)
            self._at += raw.size
        return array
