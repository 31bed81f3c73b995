"""tf.data's datasets and iterators."""

from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import snapshot_pb2
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.data.ops import dataset_ops


def plain_options() -> tf.data.Options:
    """Options under which a pipeline runs exactly as written, on its caller's thread."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_symbolic_checkpoint = False
    options.experimental_warm_start = False
    return options


def flat_dataset(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The same pipeline with flat tuples for elements, which costs nothing per element."""
    return dataset_ops._RestructuredDataset(dataset, tuple(tf.nest.flatten(dataset.element_spec)))


def tiny_shuffle(seed: int, seed2: int, reshuffle: bool, generator: Any = None) -> tf.data.Dataset:
    """A shuffle of one element with exactly these seeds, or on another shuffle's generator."""
    dataset = tf.data.Dataset.range(1).shuffle(1, seed=1, reshuffle_each_iteration=reshuffle)
    dataset._variant_tensor_attr = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=dataset._input_dataset._variant_tensor,
        buffer_size=1,
        seed=seed,
        seed2=seed2,
        seed_generator=tf.raw_ops.DummySeedGenerator() if generator is None else generator,
        reshuffle_each_iteration=reshuffle,
        **dataset._flat_structure,
    )
    return dataset


def default_cycle_length(num_parallel_calls: int | None) -> int:
    """What an interleave takes on this machine when it is given none."""
    same = tf.autograph.experimental.do_not_convert(lambda _: tf.data.Dataset.range(0))
    graph = to_graph(tf.data.Dataset.range(0).interleave(same, None, 1, num_parallel_calls))
    nodes = {node.name: node for node in graph.node}
    interleave = next(node for node in graph.node if "Interleave" in node.op)
    return int(tf.make_ndarray(nodes[interleave.input[1]].attr["value"].tensor))


def snapshots_finished(folder: str) -> bool:
    """Whether the folder holds a snapshot, and none that was begun and not finished."""
    records = []
    for name in tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else ():
        if tf.io.gfile.exists(path := tf.io.gfile.join(folder, name, "snapshot.metadata")):
            with tf.io.gfile.GFile(path, "rb") as file:
                records.append(snapshot_pb2.SnapshotMetadataRecord.FromString(file.read()))
    return bool(records) and all(record.finalized for record in records)


def optimized(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """`dataset` as an iterator would rewrite it, which it does not once a function captures it."""
    variant = tf.raw_ops.FinalizeDataset(
        input_dataset=dataset._variant_tensor, **dataset._flat_structure
    )
    return _derived(variant, dataset).with_options(dataset.options())


def auto_shard(dataset: tf.data.Dataset, shards: int, index: int) -> tf.data.Dataset:
    return distribute._AutoShardDataset(dataset, shards, index)


def to_graph(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    text = dataset._as_serialized_graph(
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE
    )
    return tf.compat.v1.GraphDef.FromString(text.numpy())


def from_graph(graph: tf.compat.v1.GraphDef, like: tf.data.Dataset) -> tf.data.Dataset:
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return _derived(variant, like)


def _derived(variant: tf.Tensor, like: tf.data.Dataset) -> tf.data.Dataset:
    dataset = dataset_ops._VariantDataset(variant, like.element_spec)
    # The graph names Python functions and resources that the original keeps alive.
    dataset._original = like
    return dataset
