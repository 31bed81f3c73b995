"""The contract of a plan: from a packed row to the pieces of documents that it holds.

Saved states rely on a plan's results, so they may never change.
"""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.types import Array
from ...order.permutation import shuffled
from ..base import by_owner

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


class JoinedPlan(Plan):
    """The rows of several plans end to end, over their documents end to end."""

    def __init__(self, plans: Sequence[Plan], documents: Sequence[int]) -> None:
        self._plans, self._first_documents = plans, np.cumsum([0, *documents])
        self._first_rows = np.cumsum([0, *(plan.rows for plan in plans)])
        self.rows, self.tokens = int(self._first_rows[-1]), sum(plan.tokens for plan in plans)

    def pieces(self, rows: Array) -> Pieces:
        owners, order, own = zip(*by_owner(self._first_rows, rows), strict=True)
        parts = [self._plans[owner].pieces(some) for owner, some in zip(owners, own, strict=True)]
        counts, documents, *rest = map(np.concatenate, zip(*parts, strict=True))
        documents += self._first_documents[list(owners)].repeat([len(p.sizes) for p in parts])
        back = np.concatenate(order).argsort()
        places = runs((counts.cumsum() - counts)[back], counts[back])
        return Pieces(counts[back], *(each[places] for each in (documents, *rest)))


def runs(starts: Array, counts: Array) -> Array:
    """`range(start, start + count)` of each pair, end to end."""
    if len(counts) == 1:  # A source of a large mix often has one row in a batch.
        return np.arange(starts[0], starts[0] + counts[0])
    ends = counts.cumsum()
    return (starts - ends + counts).repeat(counts) + np.arange(ends[-1])


def in_order(ranks: Array, size: int, seed: int | None) -> Array:
    """Which of `size` things are packed at `ranks`. No epoch's shuffle has the same order."""
    return ranks if seed is None else shuffled(ranks, size, seed, epoch=-1)
