"""Hugging Face's `Dataset.to_tf_dataset`, on the machinery of IndexedDataset."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..batches.collate import Collator
from ..batches.leaves import Untyped, namer
from ..batches.signature import Signature, Wording, first_row_spec
from ..core import tree
from ..core.errors import check_int
from ..core.types import LeafSpec
from ..order.arguments import Ordering
from ..sharding.assignment import Assignment
from ..sources.indexed.fetch import Request
from ..sources.indexed.single import IndexedSource
from ..tables.opening import column_list, open_table
from .hf_columns import LABEL_NAMES, SelectingFetcher
from .tf_passes import as_tf_dataset

_PROBED = Wording(
    "a row of the test batches",
    "If that size varies, raise num_test_batches so that they see it; else pad in collate_fn.",
    "Give every row the same dtype.",
    "Pass a collate_fn that pads the rows of a batch to one length.",
)


def to_tf_dataset(
    dataset: Any,
    batch_size: int | None = None,
    columns: str | Sequence[str] | None = None,
    shuffle: bool = False,
    collate_fn: Callable[..., Any] | None = None,
    drop_remainder: bool = False,
    collate_fn_args: Mapping[str, Any] | None = None,
    label_cols: str | Sequence[str] | None = None,
    prefetch: bool = True,
    num_workers: int = 0,
    num_test_batches: int = 20,
    *,
    seed: int | None = None,
    sampler: Any = None,
    keep_dtypes: bool = False,
) -> tf.data.Dataset:
    """A plain `tf.data.Dataset` of known length. Each pass over it is the next epoch.

    Args:
        dataset: A Hugging Face `Dataset`, or any other data that IndexedDataset takes.
        batch_size: None gives single rows; `collate_fn` then gets lists of one.
        columns: The features: a dict of these columns, or the tensor itself if there is one.
            They may be columns that `collate_fn` makes.
        label_cols: Makes each element `(features, labels)`.
        num_test_batches: How many evenly spaced rows are collated, one at a time, to find the
            sizes that never change.
        keep_dtypes: Otherwise integers and bools become int64, and floats float32.

    The other arguments are those of IndexedDataset and of `tf.data.Dataset.batch`.
    """
    size = 1 if batch_size is None else check_int("batch_size", batch_size, 1)
    check_int("num_workers", num_workers, 0)
    check_int("num_test_batches", num_test_batches, 1)
    features = column_list("columns", columns) or []
    labels = column_list("label_cols", label_cols) or []
    if labels and not features:
        raise ValueError("Cannot specify label_cols without specifying columns.")
    collator = Collator(collate_fn, collate_fn_args)
    wanted = list(dict.fromkeys([*features, *labels, *LABEL_NAMES])) if features else None
    if wanted and collate_fn is None:
        # Nothing would look at the other label columns.
        asked = {*features, *labels}
        wanted = [c for c in wanted if c in asked or (c == "labels" and asked & {*LABEL_NAMES})]
    rows = open_table(dataset, wanted, optional=True)
    ordering = Ordering(rows.size, shuffle, seed, sampler, repeat=False)
    fetcher = SelectingFetcher(rows, collator, features, labels, keep_dtypes)

    assignment = Assignment(
        global_batch_size=size,
        rows=np.arange(size),
        group=0,
        num_groups=1,
        num_clients=1,
        reads=True,
        keeps_partial=not drop_remainder,
        masks=False,
        shared_seed=secrets.randbits(63),
        padded=lambda element: [False] * len(tree.flatten(element)),
    )
    # Where the batch size is not promised, a collator may add or drop rows.
    counted = batch_size is None or drop_remainder
    source = IndexedSource(
        fetcher,
        ordering,
        assignment,
        num_workers,
        lambda: _probe(fetcher, num_test_batches, counted),
    )
    leading = [] if batch_size is None else [min(size, ordering.length) if counted else None]
    specs = [
        tf.TensorSpec([*leading, *spec.shape], tf.as_dtype(spec.dtype))
        for spec in tree.flatten(source.element)
    ]
    element = source.element
    arrange = tf.autograph.experimental.do_not_convert(
        lambda *leaves: fetcher.split(tree.unflatten(element, leaves))
    )
    steps = ordering.length // size if drop_remainder else -(-ordering.length // size)
    result = as_tf_dataset(source, specs, None if batch_size is None else size, steps).map(arrange)
    return result.prefetch(tf.data.AUTOTUNE) if prefetch else result


def _probe(fetcher: SelectingFetcher, count: int, counted: bool) -> Signature:
    size = fetcher.rows.size
    spaced = (step * (size - 1) // max(min(count, size) - 1, 1) for step in range(min(count, size)))
    probes = [np.array([row]) for row in dict.fromkeys([*spaced, *fetcher.rows.extremes()])]
    batches = [fetcher(Request(row, row, (0,), 0)) for row in probes]
    columns = zip(*map(tree.flatten, batches), strict=False)
    element = tree.unflatten(batches[0], map(_common_spec, columns))
    signature = Signature(element, [False] * len(tree.flatten(element)), _PROBED, counted)
    for row, batch in zip(probes, batches, strict=True):
        signature.check(batch, 1, namer(row))
    return signature


def _common_spec(leaves: Sequence[Any]) -> LeafSpec:
    specs = [first_row_spec(leaf) for leaf in leaves]
    # An empty list tells neither its dtype nor its rank.
    filled = [spec for spec in specs if spec.shape != (0,)] or specs
    dtype, rank = filled[0].dtype, len(filled[0].shape)
    if isinstance(leaves[0], Untyped):
        dtype = next((spec.dtype for spec in filled if spec.dtype.kind == "f"), dtype)
    sizes = [{s.shape[axis] for s in specs if axis < len(s.shape)} for axis in range(rank)]
    return LeafSpec(dtype, tuple(seen.pop() if len(seen) == 1 else None for seen in sizes))
