"""A leaf of which a client holds only the regions that its devices need."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..core import buffers
from ..core.types import Array

Window = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class Partial:
    """Stands in for an array of `shape`, as far as signatures, padding and slicing need."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # Each window into the row group's rows, and the real rows in it.
    boxes: list[tuple[Window, Array]]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, window: Window) -> Array:
        for box, values in self.boxes:
            pairs = list(zip(window, box, strict=True))
            if all(outer.start <= part.start and part.stop <= outer.stop for part, outer in pairs):
                return values[tuple(slice(p.start - o.start, p.stop - o.start) for p, o in pairs)]
        raise IndexError(f"The region {window} was not read.")

    def filled(self, rows: int, fill: Any) -> "Partial":
        """With filler in place of the rows after the real ones."""
        boxes = []
        for box, values in self.boxes:
            grown = buffers.empty([part.stop - part.start for part in box], self.dtype)
            grown[: len(values)], grown[len(values) :] = values, fill
            boxes.append((box, grown))
        return Partial((rows, *self.shape[1:]), self.dtype, boxes)
