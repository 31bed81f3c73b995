"""Puts a dataset's or an iterator's state in a `tf.train.Checkpoint`."""

import abc
import json
from typing import Any

import tensorflow as tf

from .cluster import peers
from .core.types import Json
from .pipeline.epochs import Epochs


class Checkpointed(tf.train.experimental.PythonState):
    """A bare PythonState, which is the one kind of trackable that works beside DVariables."""

    _epochs: Epochs

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Json]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Json]) -> None: ...

    def serialize(self) -> str:
        """For `tf.train.Checkpoint`: a JSON list of the row groups' states."""
        epochs = self._epochs
        placement, own = epochs.plan.placement, json.dumps(self.state_dict())
        readers = sorted(group.clients[0] for group in placement.groups)
        if epochs.source.elastic or len(readers) == 1 or placement.client not in readers:
            return f"[{own}]"
        # TensorFlow keeps the first client's bytes alone, so each group's reader sends it its part.
        with peers.exchange("save", readers, epochs.plan.options.timeout) as exchange:
            return f"[{b','.join(exchange.gather(own.encode())).decode()}]"

    def deserialize(self, string_value: str | bytes) -> None:
        try:
            parts = json.loads(string_value)
            own = [part for part in parts if part["part"] == self._epochs.fit.part] or parts
            state = own[0]
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ValueError(f"The checkpoint holds no dtensor-input state: {error!r}") from None
        # A checkpoint may hold both a dataset and its iterator, and restores them in any order.
        if isinstance(self, tf.data.Iterator) or not self._epochs.stands_at(state):
            self.load_state_dict(state)

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        # Anything but NotImplementedError, on which TensorFlow would go on and save a later state.
        raise ValueError(
            "An asynchronous checkpoint would record a later position than the model's. "
            "Save without CheckpointOptions(enable_async=True)."
        )
