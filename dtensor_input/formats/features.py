"""Parses `tf.train.Example`s into NumPy values. Only this file of the formats needs TensorFlow."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ..batches.leaves import owned
from ..core.errors import DataError
from ..core.once import once_property
from ..core.types import Array, Leaf, RaggedRows

_VARIABLE = (tf.io.VarLenFeature, tf.io.FixedLenSequenceFeature)
_KINDS = (*_VARIABLE, tf.io.FixedLenFeature, tf.io.RaggedFeature, tf.io.SparseFeature)


class Features:
    """A row never depends on the rows beside it, so nothing is padded here."""

    def __init__(self, features: Mapping[str, Any]) -> None:
        if not isinstance(features, Mapping) or not features:
            raise TypeError(
                "features must be a dict such as {'label': tf.io.FixedLenFeature([], tf.int64)}, "
                f"got {features!r:.60}."
            )
        for name, feature in features.items():
            if not isinstance(name, str) or not isinstance(feature, _KINDS):
                raise TypeError(f"features[{name!r}] is no feature of tf.io's: {feature!r:.60}.")
            if tf.as_dtype(feature.dtype) not in (tf.int64, tf.float32, tf.string):
                raise ValueError(
                    f"features[{name!r}] is of {feature.dtype!r}, but an Example holds only "
                    "tf.int64, tf.float32 and tf.string. Cast it in a transform."
                )
            if not getattr(feature, "allow_missing", True):
                raise ValueError(f"features[{name!r}] needs allow_missing=True, as in tf.io.")
        self._features, self.names = dict(features), list(features)
        # Whether every row of every feature is one array.
        self.flat = not any(getattr(feature, "partitions", ()) for feature in features.values())

    def __reduce__(self) -> tuple[Any, ...]:
        # The classes of partitions cannot be pickled, so they go by name.
        features, partitions = dict(self._features), {}
        for name, feature in self._features.items():
            if isinstance(feature, tf.io.RaggedFeature):
                partitions[name] = [(type(part).__name__, *part) for part in feature.partitions]
                features[name] = feature._replace(partitions=())
        return _unpickle, (features, partitions)

    def __repr__(self) -> str:
        with np.printoptions(threshold=1 << 62):
            return repr(self._features)

    def batch(self, records: list[bytes]) -> dict[str, Leaf]:
        leaves: dict[str, Leaf] = {}
        for name, value in self._parse(records).items():
            if isinstance(value, tuple):
                values, lengths = value
                shapes = np.empty((len(lengths), values.ndim), np.int64)
                shapes[:, 0], shapes[:, 1:] = lengths, values.shape[1:]
                if (lengths != lengths[0]).any():
                    leaves[name] = RaggedRows(values.reshape(-1), shapes)
                    continue
                value = values.reshape(len(lengths), *shapes[0])
            leaves[name] = value if value.dtype == object else owned(value)
        return leaves

    def examples(self, records: list[bytes]) -> list[dict[str, Any]]:
        columns = [
            np.split(value[0], value[1].cumsum()[:-1]) if isinstance(value, tuple) else value
            for value in self._parse(records).values()
        ]
        return [dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _parse(self, records: list[bytes]) -> dict[str, Any]:
        """For each feature an array of rows, a list of rows, or their items and lengths."""
        with tf.init_scope(), tf.device("/device:CPU:0"):
            try:
                parsed = self._function(tf.constant(np.array(records, object), tf.string))
            except tf.errors.InvalidArgumentError as error:
                # TensorFlow puts a stack trace before the reason, and may quote a whole record.
                lines = re.sub(r"\[\[.*|\[Op:.*", "", error.message).strip().splitlines()
                raise DataError(f"{lines[-1].strip():.300}") from None
            except UnicodeDecodeError:
                raise DataError("It is no tf.train.Example.") from None
            return {name: self._to_numpy(name, parsed[name]) for name in self.names}

    def _to_numpy(self, name: str, value: Any) -> Any:
        if isinstance(value, tf.RaggedTensor):
            return [row.numpy() for row in value]
        if not isinstance(value, tuple):
            return value.numpy()
        values: Array = value[0].numpy()
        shape = tuple(getattr(self._features[name], "shape", ()))
        lengths, left = np.divmod(np.diff(value[1].numpy()), max(math.prod(shape), 1))
        if left.any():
            raise DataError(f"The values of {name!r} make no whole number of items {shape}.")
        return values.reshape(lengths.sum(), *shape), lengths

    @once_property
    def _function(self) -> Any:
        asked = {
            name: tf.io.RaggedFeature(feature.dtype) if isinstance(feature, _VARIABLE) else feature
            for name, feature in self._features.items()
        }

        def parse(records: tf.Tensor) -> dict[str, Any]:
            parsed = tf.io.parse_example(records, asked)
            for name, value in parsed.items():
                if isinstance(value, tf.SparseTensor):
                    parsed[name] = tf.sparse.to_dense(tf.sparse.reorder(value))
                elif isinstance(value, tf.RaggedTensor) and not asked[name].partitions:
                    parsed[name] = value.values, value.row_splits
            return parsed

        function = tf.function(parse, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([None], tf.string))


def _unpickle(features: dict[str, Any], partitions: dict[str, list[Any]]) -> Features:
    for name, parts in partitions.items():
        made = [getattr(tf.io.RaggedFeature, kind)(value) for kind, value in parts]
        features[name] = features[name]._replace(partitions=tuple(made))
    return Features(features)
