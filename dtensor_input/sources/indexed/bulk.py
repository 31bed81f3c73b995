"""Reads several small steps in one go, since most of a small read's time is spent per call."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...batches.leaves import values_of
from ...core import tree
from ...core.types import LeafSpec, RaggedRows
from .fetch import Request

_MOST_STEPS = 8
_MOST_BYTES = 1 << 22
# A longer read could outlast what is prefetched, where one step at a time would not.
_MOST_SECONDS = 0.01


class Bulk:
    """One reader's. The rows of a step are the same however many are read with it."""

    def __init__(self, fetch: Callable[[Request], Any], element: Any) -> None:
        self._fetch, self._specs = fetch, tree.flatten(element)
        # How many to read next; 0 once it has proved of no use.
        self.steps = 1

    def read(self, requests: Sequence[Request]) -> list[Any] | None:
        """A batch for each, or None to have them read one by one, so that an error has its step."""
        began, self.steps = time.perf_counter(), 0
        try:
            whole = self._fetch(_joined(requests))
        except Exception:
            self.steps = 1
            return None
        leaves = tree.flatten(whole)
        if len(leaves) != len(self._specs) or not all(map(_divides, leaves, self._specs)):
            return [whole] if len(requests) == 1 else None
        size = sum(values_of(leaf).nbytes + _text_bytes(leaf) for leaf in leaves)
        room = min(_MOST_SECONDS / (time.perf_counter() - began), _MOST_BYTES / max(size, 1), 2)
        self.steps = min(max(int(room * len(requests)), 1), _MOST_STEPS)
        bounds = np.cumsum([0, *(len(request.indices) for request in requests)]).tolist()
        parts = zip(*(_divided(leaf, bounds) for leaf in leaves), strict=True)
        return [tree.unflatten(whole, part) for part in parts]


def _joined(requests: Sequence[Request]) -> Request:
    indices, positions, seeds, epochs, sources = zip(*requests, strict=True)
    mixed = None if sources[0] is None else np.concatenate(sources)
    return Request(np.concatenate(indices), np.concatenate(positions), seeds[0], epochs[0], mixed)


def _divides(leaf: Any, spec: LeafSpec) -> bool:
    """Not where a row's dtype, or the sizes below an empty list, could come from other rows."""
    plain = isinstance(leaf, np.ndarray)
    ragged = isinstance(leaf, RaggedRows) and leaf.shapes.shape[1] == 1
    return (plain or ragged) and values_of(leaf).dtype == spec.dtype


def _text_bytes(leaf: Any) -> int:
    values = values_of(leaf)
    return sum(map(len, values.flat)) if values.dtype.hasobject else 0


def _divided(leaf: Any, bounds: list[int]) -> list[Any]:
    steps = list(map(slice, bounds, bounds[1:]))
    if isinstance(leaf, np.ndarray):
        return [leaf[step] for step in steps]
    ends = np.concatenate([[0], leaf.shapes[:, 0].cumsum()])
    return [RaggedRows(leaf.values[ends[s.start] : ends[s.stop]], leaf.shapes[s]) for s in steps]
