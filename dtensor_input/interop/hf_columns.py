"""Shapes a batch as Hugging Face's `to_tf_dataset` does: its columns, labels and dtypes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..batches.collate import Collator
from ..batches.leaves import STRING, Untyped, holds, owned, values_of, with_values
from ..core import tree
from ..core.types import Leaf
from ..sources.indexed.fetch import Fetcher, Request
from ..tables.base import Table, check_columns

# A collator gets these whatever `columns` says, and may rename the first two to the last.
LABEL_NAMES = ("label", "label_ids", "labels")


class SelectingFetcher(Fetcher):
    def __init__(
        self,
        rows: Table,
        collator: Collator,
        features: list[str],
        labels: list[str],
        keep_dtypes: bool,
    ) -> None:
        super().__init__(rows, rows.size, None, collator)
        self._features, self._labels, self._keep_dtypes = features, labels, keep_dtypes

    def __call__(self, request: Request) -> Any:
        batch = super().__call__(request)
        if self._features:
            if not isinstance(batch, Mapping):
                raise TypeError(
                    f"columns={self._features} needs batches that are dicts, got a "
                    f"{type(batch).__name__}. Have collate_fn return a dict, or leave columns out."
                )
            batch = {key: batch[key] for key in self._names(batch)}
        if self._keep_dtypes:
            return batch
        return tree.unflatten(batch, map(_widen, tree.flatten(batch)))

    def split(self, batch: Any) -> Any:
        """A batch of the selected columns as features, or as features and labels."""
        if not self._features:
            return batch
        parts = []
        for names in filter(None, (self._features, self._labels)):
            chosen = {name: batch[name] for name in _renamed(names, batch)}
            parts.append(chosen if len(chosen) > 1 else chosen.popitem()[1])
        return tuple(parts) if self._labels else parts[0]

    def _names(self, batch: Mapping[str, Any]) -> list[str]:
        names = [*_renamed(self._features, batch), *_renamed(self._labels, batch)]
        if not batch.keys() >= set(names):
            known = list(dict.fromkeys([*self.rows.all_columns, *batch]))
            check_columns(names, known, "The dataset")
            check_columns(names, list(batch), "The result of collate_fn")
        return names


def _renamed(names: list[str], batch: Mapping[str, Any]) -> list[str]:
    if "labels" not in batch or "labels" in names:
        return names
    return list(dict.fromkeys("labels" if name in LABEL_NAMES else name for name in names))


def _widen(leaf: Leaf | Untyped) -> Leaf | Untyped:
    """Leaves the dtype to the signature, which gives numbers int64 or float32."""
    inner = leaf.leaf if isinstance(leaf, Untyped) else leaf
    values = values_of(inner)
    if values.dtype == STRING:
        return leaf
    dtype = np.dtype({"b": "i8", "i": "i8", "u": "i8", "c": "c8"}.get(values.dtype.kind, "f4"))
    if values.dtype != dtype and holds(dtype, values):
        inner = with_values(inner, owned(values, dtype))
    return Untyped(inner)
