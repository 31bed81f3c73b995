"""The contract of a plan: from a packed row to the pieces of documents that it holds.

Saved states rely on a plan's results, so they may never change.
"""

import abc
from typing import NamedTuple

import numpy as np

from ...core.types import Array
from ...order.permutation import shuffled

# Fewer documents are planned in less time than the cache is worth.
CACHED_FROM = 1 << 20


class Pieces(NamedTuple):
    """Those of some rows, row after row. A document's `eos` counts as its last token."""

    counts: Array  # for each row; the rest is for each piece
    documents: Array
    starts: Array  # in the document
    sizes: Array
    last: Array  # whether it ends its document


class Plan(abc.ABC):
    rows: int
    tokens: int  # the places of all rows that hold one

    @abc.abstractmethod
    def pieces(self, rows: Array) -> Pieces: ...


def runs(starts: Array, counts: Array) -> Array:
    """`range(start, start + count)` of each pair, end to end."""
    ends = counts.cumsum()
    return (starts - ends + counts).repeat(counts) + np.arange(ends[-1])


def in_order(ranks: Array, size: int, seed: int | None) -> Array:
    """Which of `size` things are packed at `ranks`. No epoch's shuffle has the same order."""
    return ranks if seed is None else shuffled(ranks, size, seed, epoch=-1)
