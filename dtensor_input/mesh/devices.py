"""Copying slices to a mesh's GPUs, and putting a mesh right after a step has failed."""

import concurrent.futures
import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _tf
from ..core import background
from ..core.once import once
from . import meshes


def copy_to_gpus(slices: list[list[tf.Tensor]], devices: list[str]) -> list[list[tf.Tensor]]:
    """Copies to all devices at once. Strings stay in host memory, as they do in TensorFlow."""

    def copy(device: str, tensors: tuple[tf.Tensor, ...]) -> list[tf.Tensor]:
        return [t if t.dtype == tf.string else _tf.eager.copy_to_gpu(t, device) for t in tensors]

    own = zip(devices, zip(*slices, strict=True), strict=True)
    futures = [_thread_of(device).submit(copy, device, tensors) for device, tensors in own]
    concurrent.futures.wait(futures)
    return [list(leaf) for leaf in zip(*(future.result() for future in futures), strict=True)]


@once
def _thread_of(device: str) -> background.Executor:
    return background.Executor(1, "dtensor-input-copy")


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
    one = pack([_tf.eager.alias(np.ones((), np.int32))] * mesh.num_local_devices())
    with contextlib.suppress(tf.errors.CancelledError):
        first = tf.negative(one)
        with contextlib.suppress(tf.errors.OpError):
            first.numpy()
        tf.negative(first)
    with contextlib.suppress(tf.errors.CancelledError):
        _tf.dtensor.wait_for_devices()
