"""Counts the pieces of a source that a service worker is handed.

The dispatcher hands out a piece once, even if its reply never arrives. Where the number of rows is
not known, only the number of pieces shows such a loss.
"""

import tensorflow as tf

from .... import _tf
from ....core.types import UNKNOWN
from .. import rewrite

# These read their input to its end, once.
_READ_ALL = {
    *("FlatMap", "Interleave", "ParallelInterleave", "Map", "ParallelMap", "Filter", "Shuffle"),
    *("Batch", "ParallelBatch", "PaddedBatch", "Unbatch", "GroupByWindow", "IgnoreErrors"),
    *("Concatenate", "ParseExample", "Prefetch", "Options", "Restructured"),
}


def counted(dataset: tf.data.Dataset, root: _tf.stages.Stage) -> tuple[tf.data.Dataset, int]:
    """A copy whose sources feed `taken`, and the pieces of an epoch; or `dataset` and UNKNOWN."""
    if (expected := _in_an_epoch(root)) is None:
        return dataset, UNKNOWN
    try:
        return rewrite.filter_sources(dataset, _count), expected
    except rewrite.CannotRewrite:
        return dataset, UNKNOWN


def _in_an_epoch(stage: _tf.stages.Stage) -> int | None:
    if stage.kind in ("Range", "Tensor", "TensorSlice"):
        return int(stage.dataset.cardinality())
    passes = stage.count if stage.kind == "Repeat" else 1 if stage.kind in _READ_ALL else -1
    counts = [count for count in map(_in_an_epoch, stage.inputs) if count is not None]
    return passes * sum(counts) if passes >= 0 and len(counts) == len(stage.inputs) else None


def _table() -> tf.Tensor:
    # A worker gives each of its tasks resources of its own, so the name is shared by one task.
    return tf.raw_ops.MutableHashTableV2(
        key_dtype=tf.int64, value_dtype=tf.int64, shared_name="dtensor_input_pieces"
    )


def taken() -> tf.Tensor:
    """In a pipeline's function: how many pieces this worker has had in this epoch."""
    zero = tf.constant(0, tf.int64)
    return tf.raw_ops.LookupTableFindV2(table_handle=_table(), keys=zero, default_value=zero)


def _count(*piece: tf.Tensor) -> tf.Tensor:
    zero = tf.constant(0, tf.int64)
    insert = tf.raw_ops.LookupTableInsertV2(table_handle=_table(), keys=zero, values=taken() + 1)
    with tf.control_dependencies([insert]):
        return tf.identity(True)
