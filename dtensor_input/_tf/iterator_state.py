"""The saved state of a tf.data iterator."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import dataset_pb2, tensor_pb2


def serialize_iterator(iterator: tf.data.Iterator) -> bytes:
    # A stateful op in a map, such as a random flip, must not stop a save.
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
    )
    return tf.io.serialize_tensor(state).numpy()


def deserialize_iterator(iterator: tf.data.Iterator, state: bytes) -> None:
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource,
        serialized=tf.io.parse_tensor(state, tf.variant),
    )


_DRAWS_KEY = b"epoch_num_random_samples"


def seed_draws(state: bytes) -> int:
    """The numbers that a random stage's seed generator has drawn, from its iterator's state."""
    record = next(record for record in _records(state) if _DRAWS_KEY in record.metadata)
    return next(int(value) for key, value in _entries(record) if key.endswith(_DRAWS_KEY))


def with_seed_draws(state: bytes, draws: int) -> bytes:
    """The state of a random stage's iterator, changed to put its seed generator at `draws`."""
    records = _records(state)
    record = next(record for record in records if _DRAWS_KEY in record.metadata)
    entries = _entries(record)
    del record.tensors[:]
    for key, value in entries:
        record.tensors.append(
            tf.make_tensor_proto(np.int64(draws) if key.endswith(_DRAWS_KEY) else value.numpy())
        )
    proto = tensor_pb2.TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=records)
    proto.tensor_shape.dim.add(size=len(records))
    return proto.SerializeToString()


def has_spent_choice(state: bytes) -> bool:
    """Whether one of the inputs of a `sample_from_datasets` had run out in this state."""
    marker = b"data_input_impl_empty"
    records = [record for record in _records(state) if marker in record.metadata]
    return any(marker in key and value for r in records for key, value in _entries(r))


def cache_uses(state: bytes) -> set[str]:
    """What this state's iterators do with caches in memory: "fills", "reads" or "overfills".

    The last is one that began to fill a cache which is complete by now.
    """
    if b"MemoryCache" not in state:
        return set()
    keys = {names[0]: names[1:] for names in (r.metadata.split(b"@@") for r in _records(state))}
    uses = set()
    for prefix, own in keys.items():
        if b"cache_completed" in own:
            uses.add("reads" if b"index" in keys.get(prefix + b"Impl", ()) else "overfills")
        elif prefix.endswith(b"::MemoryCacheImpl") and b"num_elements" in own:
            uses.add("fills")
    return uses


def _records(state: bytes) -> list[Any]:
    """An iterator's state is a vector of variants: their sizes as varints, then their protos."""
    proto = tensor_pb2.TensorProto.FromString(state)
    content, at, sizes = proto.tensor_content, 0, []
    for _ in range(proto.tensor_shape.dim[0].size):
        size = shift = 0
        while content[at] & 0x80:
            size, shift, at = size | (content[at] & 0x7F) << shift, shift + 7, at + 1
        sizes.append(size | content[at] << shift)
        at += 1
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=at))
    return [tensor_pb2.VariantTensorDataProto.FromString(content[a:b]) for a, b in ends]


def _entries(record: Any) -> list[tuple[bytes, tf.Tensor]]:
    """A record has its keys as metadata, and its values as one compressed element."""
    (packed,) = record.tensors
    parts = dataset_pb2.CompressedElement.FromString(packed.variant_val[0].metadata)
    values = tf.raw_ops.UncompressElement(
        compressed=tf.io.parse_tensor(packed.SerializeToString(), tf.variant),
        output_types=[part.dtype for part in parts.component_metadata],
        output_shapes=[tf.TensorShape(part.tensor_shape) for part in parts.component_metadata],
    )
    return list(zip(record.metadata.split(b"@@")[1:], values, strict=True))
