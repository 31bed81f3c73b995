"""From a step's indices to a batch, in this process or in a worker."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...batches.collate import Collator, blame, detach
from ...batches.leaves import namer
from ...core.types import Array
from ...order.permutation import row_rng
from ...tables.base import Table


class Request(NamedTuple):
    indices: Array
    positions: Array
    seed: int
    epoch: int


class Fetcher:
    """Reads, transforms and collates the rows of a step. Each worker has a copy."""

    def __init__(
        self,
        rows: Table,
        length: int,
        transform: Callable[[Any, np.random.Generator], Any] | None,
        collator: Collator,
    ) -> None:
        self.rows = rows
        self._length = length  # of an epoch
        self._transform, self._collator = transform, collator
        self._direct = transform is None and collator.function is None

    @property
    def plain(self) -> bool:
        """No code of the user's touches the rows."""
        return self._direct and self.rows.plain

    def __call__(self, request: Request) -> Any:
        indices, positions, seed, epoch = request
        if self._direct:
            return self.rows.batch(indices)
        examples = self.rows.examples(indices)
        if self._transform is not None:
            for place, position in enumerate(positions.tolist()):
                lap, position = divmod(position, self._length)
                try:
                    result = self._transform(examples[place], row_rng(seed, epoch + lap, position))
                except Exception as error:
                    raise blame(error, f"transform, on row {indices[place]}")  # noqa: B904
                examples[place] = detach(result)
        return self._collator(examples, namer(indices))
