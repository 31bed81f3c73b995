"""IndexedDataset: data that can be read in any order."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...batches.collate import Collator
from ...batches.signature import Signature, parse_output_signature
from ...core.errors import check_bool, check_int
from ...order.arguments import Ordering
from ...sharding.assignment import Assignment
from ...tables.opening import column_list, open_table
from ..base import PythonDataset, Source
from .fetch import Fetcher
from .source import IndexedSource


class IndexedDataset(PythonDataset):
    """Rows with random access, for a DTensorDataset.

    A step's rows follow from the seed, the epoch and the position alone, so they are the same on
    any mesh and any number of clients and workers, and each client reads only its own.

    Args:
        data: Anything with `__len__` and `__getitem__`; an array or memory map; a tuple or dict
            of columns of one length; a Hugging Face `Dataset`; a `pyarrow.Table`.
        shuffle: Reads each epoch in a new order, which is computed and never stored.
        seed: For `shuffle` and `transform`. None draws one, which all clients share and the
            state records.
        sampler: In place of `shuffle`: a sized iterable of indices, the order for the whole mesh.
        repeat: Makes the dataset endless. Batches run across the ends of epochs.
        columns: The keys of each example to keep, before `transform`.
        transform: `transform(example, rng)` gives the example to use. `rng` is a
            `numpy.random.Generator` fixed by the seed, the epoch and the position.
        collate_fn: `collate_fn(examples, **collate_fn_args)` gives a structure of arrays, with a
            row for each example. The default stacks each leaf.
        output_signature: A `tf.TensorSpec` for each leaf of a batch. Without it, a first batch is
            read at once, in this process, and later ones must be like it.
        num_workers: Processes that read, transform and collate. With 0, a thread does.
    """

    def __init__(
        self,
        data: Any,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        sampler: Any = None,
        repeat: bool = False,
        columns: str | Sequence[str] | None = None,
        transform: Callable[[Any, np.random.Generator], Any] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        collate_fn_args: Mapping[str, Any] | None = None,
        output_signature: Any = None,
        num_workers: int = 0,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, got {transform!r}.")
        self._num_workers = check_int("num_workers", num_workers, 0)
        self._declared = None
        if output_signature is not None:
            self._declared = parse_output_signature(output_signature)
        collator = Collator(collate_fn, collate_fn_args)
        rows = open_table(data, column_list("columns", columns))
        self._ordering = Ordering(rows.size, shuffle, seed, sampler, check_bool("repeat", repeat))
        self._fetcher = Fetcher(rows, self._ordering.length, transform, collator)

    def _bind(self, assignment: Assignment) -> Source:
        declared = None
        if self._declared is not None:
            declared = functools.partial(Signature.declared, self._declared, assignment)
        return IndexedSource(self._fetcher, self._ordering, assignment, self._num_workers, declared)
