"""Waiting for DTensor's asynchronous work, and putting a mesh right after a step has failed."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _tf
from ..core import background
from . import meshes


def free_stuck_collectives(message: str) -> None:
    """Fails steps that wait for a client which has stopped; they would block even the exit."""
    pending = background.start(_tf.dtensor.wait_for_devices)
    if not background.finishes(pending, 0.5):
        _tf.dtensor.abort_collectives(message)
        background.finishes(pending, 0.5)


def recover(mesh: Any) -> None:
    """Clears the cancellation that a failed step leaves on every later op.

    DTensor resets itself only when it fails to launch an op, and it does so behind a failed one.
    """
    pack = _tf.dtensor.packer(meshes.make_layout((), mesh))
    one = pack([_tf.eager.alias(np.ones((), np.float32))] * mesh.num_local_devices())
    with contextlib.suppress(tf.errors.CancelledError):
        first = tf.negative(one)
        with contextlib.suppress(tf.errors.OpError):
            first.numpy()
        tf.negative(first)
    with contextlib.suppress(tf.errors.CancelledError):
        _tf.dtensor.wait_for_devices()
