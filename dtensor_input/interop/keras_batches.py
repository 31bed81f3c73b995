"""A DTensorDataset's steps, as Keras 3's `fit`, `evaluate` and `predict` want them."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..core.types import INFINITE, UNKNOWN
from ..dataset import DTensorDataset
from ..iterator import DTensorIterator
from ..mesh.gather import to_numpy
from . import keras_private
from .keras_private import Call


class Batches(keras_private.Adapter):
    """The result of `dtensor_input.keras.batches`. It may serve any number of calls."""

    def __init__(self, dataset: DTensorDataset) -> None:
        self.dataset = dataset

    @property
    def num_batches(self) -> int | None:
        steps = int(self.dataset.cardinality())
        return steps if steps >= 0 else None

    def feed(self, call: Call) -> "_Feed":
        return _Feed(self.dataset, call)


class _Feed:
    """The epochs of one call."""

    def __init__(self, dataset: DTensorDataset, call: Call) -> None:
        self._dataset, self._call = dataset, call
        self._length = int(dataset.cardinality())
        self._steps = None if call.steps == self._length else call.steps
        self._iterator: DTensorIterator | None = None
        # From SetEpoch: the steps that the Keras epochs before the first one have taken.
        self.start: int | None = None
        if call.steps is None and self._length == INFINITE:
            name = "steps_per_epoch" if call.method == "fit" else "steps or validation_steps"
            raise ValueError(f"The dataset is endless, so {call.method} needs {name}.")
        self._padded = dataset._epochs.plan.options.pads_last_batch
        spec = dataset.element_spec[0] if self._padded else dataset.element_spec
        keras_private.build(call, spec)
        if self._padded and call.method != "predict":
            self._losses = keras_private.Losses(call, spec)

    def epoch(self) -> Iterator[tuple[int, int, Iterator[Any]]]:
        """The first and last step of each execution, and its batches, which are read when asked."""
        # With `steps_per_epoch`, the dataset's epochs follow each other across Keras's.
        chained = self._steps is not None and self._call.method == "fit"
        if chained and self._iterator:
            first = 0
        elif chained:
            first = self._resume()
        else:
            self._iterator = iter(self._dataset)
            first = 0 if self._steps else self._iterator.step
        stop = self._steps or self._length
        if not chained and self._length >= 0:
            stop = min(stop, self._length)
        size = self._call.steps_per_execution
        for step in range(first, stop, size) if stop >= 0 else itertools.count(first, size):
            count = min(size, stop - step) if stop >= 0 else size
            yield step, step + count - 1, self._execution(count, chained)
        assert self._iterator
        if not chained and self._iterator.step == self._length:
            # So that a state taken at the end of Keras's epoch is that of the next one.
            next(self._iterator, None)

    def _resume(self) -> int:
        """Opens the first of chained epochs. Returns the steps of it that have been taken."""
        assert self._steps
        self._iterator = iterator = iter(self._dataset)
        if iterator.step and self._length != UNKNOWN:
            taken = iterator.epoch * max(self._length, 0) + iterator.step
            if self.start is not None and 0 <= taken - self.start <= self._steps:
                return taken - self.start
            return taken % self._steps
        if iterator.step:
            return 0 if iterator.epoch else iterator.step % self._steps
        if self.start is not None and (self.start or iterator.epoch):
            epoch, rest = divmod(self.start, self._length) if self._length > 0 else (0, self.start)
            self._dataset.set_epoch(epoch)
            while True:
                self._iterator = iterator = iter(self._dataset)
                iterator.skip(rest)
                if iterator.step in (0, rest):
                    break
                rest -= iterator.step
        return 0

    def _execution(self, count: int, chained: bool) -> Iterator[Any]:
        for done in range(count):
            assert self._iterator
            batch = next(self._iterator, None)
            if batch is None and chained:
                self._iterator = iter(self._dataset)
                batch = next(self._iterator, None)
            if batch is None:
                if done:
                    return
                # Keras takes this for the end; a StopIteration would be lost in its `zip`.
                raise tf.errors.OutOfRangeError(None, None, "End of sequence")
            if self._call.method == "predict":
                yield _for_predict(*(batch if self._padded else (batch, None)))
            else:
                yield self._weighted(*batch) if self._padded else batch

    def _weighted(self, element: Any, mask: tf.Tensor) -> tuple[Any, Any, Any]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(element)
        ones = tf.cast(mask, keras.config.floatx())
        if filler := mask.shape[0] - int(tf.reduce_sum(tf.cast(mask, tf.int32))):
            self._losses.leave_out(filler)
            if inexact := self._losses.inexact():
                warnings.warn(
                    f"These figures of {self._call.method} count filler rows: "
                    f"{'; '.join(inexact)}.",
                    stacklevel=1,
                )

        def column(rank: int) -> tf.Tensor:
            """Keras would spread a flat one along the last dimension, and not along the rows."""
            return ones[(slice(None), *[None] * (rank - 1))] if rank > 1 else ones

        if weights is None:
            return x, y, keras.tree.map_structure(column, self._losses.ranks)
        masked = keras.tree.map_structure(
            lambda given: given * tf.cast(column(given.shape.rank), given.dtype), weights
        )
        return x, y, masked


def _for_predict(element: Any, mask: tf.Tensor | None) -> keras_private.PredictBatch:
    def real_rows(output: tf.Tensor) -> np.ndarray[Any, Any]:
        return to_numpy(output) if mask is None else to_numpy(output)[to_numpy(mask)]

    return keras_private.PredictBatch(keras.utils.unpack_x_y_sample_weight(element)[0], real_rows)
