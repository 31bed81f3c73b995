"""Our datasets in Keras's `fit`, `evaluate` and `predict`."""

import warnings
from typing import Any

import keras

from . import _tf
from .core.types import INFINITE
from .dataset import DTensorDataset
from .interop import keras_private
from .interop.keras_batches import Batches

__all__ = ["SetEpoch", "batches"]

_tf.dtensor.keep_variable_order()
keras_private.accept_host_values()


def batches(dataset: DTensorDataset) -> Batches:
    """What Keras 3 takes in place of `dataset`, inside `dtensor.default_mesh`.

    One Keras epoch is one epoch of the dataset, and a loaded state continues in the middle of it.
    Under `last_batch="pad"` the mask multiplies the sample weights, and `predict` returns the real
    rows.
    """
    if not isinstance(dataset, DTensorDataset):
        raise TypeError(
            f"batches takes a DTensorDataset, got a {type(dataset).__name__}. For Keras without a "
            "mesh, use to_tf_dataset."
        )
    keras_private.check_version()
    return Batches(dataset)


class SetEpoch(keras_private.Callback):
    """Keeps a dataset on Keras's epoch, so that a resumed `fit` has the unbroken run's order.

    Args:
        dataset: A `DTensorDataset`, or the result of `batches` or of `to_tf_dataset`.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset.dataset if isinstance(dataset, Batches) else dataset
        self._first = True
        if not callable(getattr(self._dataset, "set_epoch", None)):
            raise TypeError(
                f"SetEpoch got a {type(dataset).__name__}, which has no set_epoch. Pass the "
                "DTensorDataset, or the very result of to_tf_dataset, before any map or repeat."
            )

    def on_train_begin(self, logs: Any = None) -> None:
        self._first = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        dataset, steps = self._dataset, self.params.get("steps")
        first, self._first = self._first, False
        length = int(dataset.cardinality())
        if not isinstance(dataset, DTensorDataset):
            self._set_pass(epoch, steps or length, length, first)
        elif not isinstance(self.model, keras.Model):
            if first:
                keras_private.resume_tf_keras(epoch * (steps or 0))
        elif steps in (None, length):
            dataset.set_epoch(epoch)
        elif first:
            keras_private.running_feed().start = epoch * steps

    def _set_pass(self, epoch: int, steps: int, length: int, first: bool) -> None:
        passes = self._dataset.passes
        if length == INFINITE:
            if first:
                passes.set_epoch(0, epoch * steps)
        # Under a `repeat`, the next pass may have begun already, and would then come twice.
        elif first or (steps == length and passes.read_directly):
            number, step = divmod(epoch * steps, length)
            passes.set_epoch(number)
            if step:
                warnings.warn(
                    f"Keras's epoch {epoch} begins at step {step} of the dataset's epoch {number}, "
                    "so those steps come again. Leave steps_per_epoch out, or make the data "
                    "endless with IndexedDataset(repeat=True).",
                    stacklevel=1,
                )
