"""A TableSource's epochs as a tf.data pipeline.

Not `from_generator`: that costs more for each batch, and on its first use TensorFlow retunes the
whole process's malloc, which slows every large allocation afterwards.
"""

import contextlib
import threading
import weakref
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..batches.leaves import values_of
from ..core.errors import InputError
from ..core.types import Array, Json
from ..sources.indexed.source import TableReader, TableSource

_WORKER_TIMEOUT = 300.0
# tf.data does not tell when an iterator is dropped, and an open reader holds batches.
_MOST_OPEN = 4


class _Place(NamedTuple):
    """It is part of tf.data's own state, so a restored iterator finds its way back."""

    seed: int
    epoch: int
    step: int


class _Passes:
    """The readers of unfinished passes. One that is not read for a while is closed until it is."""

    def __init__(self, source: TableSource, batch_size: int, steps: int, batched: bool) -> None:
        self._source, self._size, self._steps, self._batched = source, batch_size, steps, batched
        self.next_epoch = 0
        self.reorders = source.reorders
        self._lock = threading.Lock()
        self._idle: dict[_Place, TableReader] = {}  # the least recently read first
        self._marks: dict[_Place, Json] = {}  # a user's sampler, in a pass that was closed

    def begin(self) -> tuple[np.uint64, np.int64]:
        with self._lock:
            place = _Place(self._source.seeds[1], self.next_epoch, 0)
            self.next_epoch += 1
            self._keep(place, self._source.open(place.epoch))
        return np.uint64(place.seed), np.int64(place.epoch)

    def read(self, *numbers: int) -> list[Array]:
        place = _Place(*map(int, numbers))
        with self._lock:
            reader = self._idle.pop(place, None) or self._reopen(place)
        reader.timeout = _WORKER_TIMEOUT
        try:
            chunk = reader.read()
        except BaseException:
            reader.close()
            raise
        assert chunk and chunk.leaves
        reader.commit(chunk)
        with self._lock:
            self._keep(place._replace(step=place.step + 1), reader)
        return [array if self._batched else array[0, ...] for array in map(values_of, chunk.leaves)]

    def _keep(self, place: _Place, reader: TableReader) -> None:
        if place.step < self._steps:
            self._idle[place] = reader
        if len(self._idle) > _MOST_OPEN:
            oldest = next(iter(self._idle))
            reader = self._idle.pop(oldest)
            reader.close()
            # A sampler's state that cannot be saved is an error only if this pass is read again.
            with contextlib.suppress(KeyError, TypeError, ValueError):
                self._marks[oldest] = reader.state()["sampler"]

    def _reopen(self, place: _Place) -> TableReader:
        mark = self._marks.pop(place, None)
        seeds, rows = (place.seed, place.seed), place.step * self._size
        try:
            reader = self._source.open_at(seeds, place.epoch, rows, mark)
        except ValueError as error:
            raise InputError(
                f"to_tf_dataset cannot take its sampler up again at step {place.step} of epoch "
                f"{place.epoch}. Make a new iterator; for exact resume, use IndexedDataset."
            ) from error
        self.next_epoch = max(self.next_epoch, place.epoch + 1)
        return reader


def as_tf_dataset(
    source: TableSource, specs: list[tf.TensorSpec], batch_size: int | None, steps: int
) -> tf.data.Dataset:
    """Tuples of the source's leaves, for `steps` steps of a new epoch in each pass."""
    passes = _Passes(source, batch_size or 1, steps, batch_size is not None)
    # Older TensorFlow keeps a numpy_function for ever, and so would keep the workers running. So
    # the graphs, which end with the dataset, hold the only strong references.
    weak = weakref.proxy(passes)
    plain = tf.autograph.experimental.do_not_convert

    def begin(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        tf.compat.v1.get_default_graph().dtensor_input_passes = passes
        return tuple(tf.numpy_function(lambda: weak.begin(), [], [tf.uint64, tf.int64]))

    def one_pass(seed: tf.Tensor, epoch: tf.Tensor) -> tf.data.Dataset:
        def read(step: tf.Tensor) -> tuple[tf.Tensor, ...]:
            leaves = tf.numpy_function(
                lambda *place: weak.read(*place),
                [seed, epoch, step],
                [spec.dtype for spec in specs],
            )
            leaves = tf.nest.flatten(leaves)
            for leaf, spec in zip(leaves, specs, strict=True):
                leaf.set_shape(spec.shape)
            return tuple(leaves)

        return tf.data.Dataset.range(steps).map(plain(read))

    dataset = tf.data.Dataset.range(1).map(plain(begin)).flat_map(plain(one_pass))
    return dataset.apply(tf.data.experimental.assert_cardinality(steps))
