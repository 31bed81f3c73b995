"""A leaf whose rows still lie apart, so that cutting it into slices is its only copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt


class RowList:
    """Stands in for the array of its rows, as far as padding, slicing and checksums need."""

    def __init__(
        self, rows: Sequence[npt.NDArray[Any]], row_shape: Sequence[int], dtype: np.dtype[Any]
    ) -> None:
        self.rows = rows
        self.shape = (len(rows), *row_shape)
        self.dtype = dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "RowList":
        """By rows, as a slice or an array, or by a slice for every dimension."""
        chosen, *within = index if isinstance(index, tuple) else (index,)
        rows = [self.rows[row][tuple(within)] for row in np.arange(len(self))[chosen]]
        return RowList(rows, rows[0].shape if rows else self.shape[1:], self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.array(self.rows, dtype or self.dtype).reshape(self.shape)
