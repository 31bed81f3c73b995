"""The plan of method="split": documents end to end, cut at even steps."""

import numpy as np

from ...core.types import Array
from .documents import Documents, blocks
from .plan import CACHED_FROM, Pieces, Plan, in_order, runs
from .storage import Stored

# Of a large corpus, only the start of every so many documents is kept.
_STRIDE = 16


class SplitPlan(Plan):
    """A document's rank is its place in the order of packing."""

    def __init__(
        self, documents: Documents, length: int, eos: bool, seed: int | None, overlap: int
    ) -> None:
        self._documents, self._eos, self._seed = documents, eos, seed
        self._length, self._step = length, length - overlap
        large = documents.size >= CACHED_FROM
        self._stride = _STRIDE if large else 1
        what = f"the plan to split {documents.columns} (eos {eos}, seed {seed}, by {self._stride})"
        self._stored = Stored(documents.table, what, self._make, slow=large)
        self._total = int(self._stored.arrays["marks"][-1])
        self.rows = max(1, -(-(self._total - overlap) // self._step)) if self._total else 0
        self.tokens = self._total + (self.rows - 1) * overlap

    def _make(self) -> dict[str, Array]:
        """`marks[k]` counts the tokens before rank `k * stride`. The last counts all."""
        size, stride = self._documents.size, self._stride
        marks = np.zeros(-(-size // stride) + 1, np.int64)
        order = []
        for ranks in blocks(size, stride << 12):
            documents = in_order(ranks, size, self._seed)
            sums = np.add.reduceat(self._sizes(documents), np.arange(0, len(ranks), stride))
            marks[ranks[0] // stride + 1 :][: len(sums)] = sums
            if stride == 1 and self._seed is not None:
                order.append(documents.astype(np.int32))
        marks.cumsum(out=marks)
        return {"marks": marks, "order": np.concatenate(order)} if order else {"marks": marks}

    def _sizes(self, documents: Array) -> Array:
        lengths = self._documents.lengths(documents)
        return lengths + (lengths > 0) if self._eos else lengths

    def pieces(self, rows: Array) -> Pieces:
        arrays, size, stride = self._stored.arrays, self._documents.size, self._stride
        marks = arrays["marks"]
        begins = rows * self._step
        ends = np.minimum(begins + self._length, self._total)
        first, stop = marks.searchsorted(begins, "right") - 1, marks.searchsorted(ends)
        if stride == 1:
            counts = stop - first
            ranks = runs(first, counts)
            documents = arrays["order"][ranks].astype(np.int64) if "order" in arrays else ranks
            lefts, rights = marks[ranks], marks[ranks + 1]
        else:
            counts = np.minimum(stop * stride, size) - first * stride
            documents = in_order(runs(first * stride, counts), size, self._seed)
            lengths = self._sizes(documents)
            rights = lengths.cumsum()
            rights += (marks[stop] - rights[counts.cumsum() - 1]).repeat(counts)
            lefts = rights - lengths
        lows, highs = np.maximum(lefts, begins.repeat(counts)), ends.repeat(counts)
        sizes = np.minimum(rights, highs) - lows
        found = documents, lows - lefts, sizes, rights <= highs
        if sizes.min() > 0:
            return Pieces(counts, *found)
        # Some documents are empty, or lie beside the row.
        kept = sizes > 0
        counts = np.add.reduceat(kept, counts.cumsum() - counts, dtype=np.int64)
        return Pieces(counts, *(each[kept] for each in found))
