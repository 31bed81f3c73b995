"""Helpers for unit tests of training code and of data sources."""

import itertools
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from . import _tf
from .core import tree
from .core.errors import check_int
from .core.types import INFINITE
from .dataset import DTensorDataset
from .mesh.gather import to_numpy

__all__ = ["assert_resumable", "cpu_mesh"]

# The count is fixed once TensorFlow starts, so a small first mesh leaves room for later ones.
_LEAST_DEVICES = 8


def cpu_mesh(**dims: int) -> Any:
    """A mesh of logical CPU devices with these dimensions, in order: `cpu_mesh(batch=4, model=2)`.

    Called before any TensorFlow op, it splits the CPU into as many devices as needed, at least 8.
    """
    if not dims:
        raise ValueError("Name the mesh's dimensions, as in cpu_mesh(batch=4, model=2).")
    sizes = {name: check_int(name, size, 1) for name, size in dims.items()}
    needed = math.prod(sizes.values())
    cpu = tf.config.list_physical_devices("CPU")[0]
    if (
        not _tf.dtensor.runtime_started()
        and len(tf.config.get_logical_device_configuration(cpu) or ()) < needed
    ):
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * max(needed, _LEAST_DEVICES)
        )
    available = len(tf.config.list_logical_devices("CPU"))
    if available < needed:
        raise ValueError(
            f"The mesh needs {needed} CPU devices, but TensorFlow has already started with "
            f"{available}. Make the largest cpu_mesh first, before any TensorFlow op."
        )
    devices = [f"CPU:{index}" for index in range(needed)]
    return tf.experimental.dtensor.create_mesh(list(sizes.items()), devices=devices)


def assert_resumable(
    make_dataset: Callable[[], DTensorDataset], *, epochs: int = 2, max_steps: int = 100
) -> None:
    """Restores from every step of a run, and checks that the rest of the run is the same.

    Each state goes through JSON into a new dataset, as after a crash.

    Args:
        make_dataset: Builds the same `DTensorDataset` from scratch on every call.
        epochs: How many epochs the run has.
        max_steps: Where an epoch is cut short. An infinite dataset runs for one such epoch.
    """
    check_int("epochs", epochs, 1)
    check_int("max_steps", max_steps, 1)
    batches: list[list[Any]] = []
    saves: list[tuple[str, int, int, str]] = []
    with make_dataset() as dataset:
        first = dataset.epoch
        stop = first + (1 if int(dataset.cardinality()) == INFINITE else epochs)
        for epoch in range(first, stop):
            iterator = iter(dataset)
            batches.append([])
            for step in itertools.count():
                where = f"step {step} of epoch {epoch}"
                saves.append((where, epoch, step, json.dumps(iterator.state_dict())))
                if step == max_steps:
                    break
                if (batch := next(iterator, None)) is None:
                    where = f"the end of epoch {epoch}"
                    saves.append((where, epoch + 1, 0, json.dumps(iterator.state_dict())))
                    break
                batches[-1].append(to_numpy(batch))
    for where, epoch, step, state in saves:
        with make_dataset() as dataset:
            dataset.load_state_dict(json.loads(state))
            for later in range(epoch, stop):
                start = step if later == epoch else 0
                found = [to_numpy(b) for b in itertools.islice(dataset, max_steps - start)]
                context = f"Restored at {where}, epoch {later}"
                _compare(context, start, found, batches[later - first][start:])


def _compare(context: str, start: int, found: list[Any], expected: list[Any]) -> None:
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=False), start):
        leaves = zip(tree.names(theirs), tree.flatten(ours), tree.flatten(theirs), strict=True)
        for name, got, wanted in leaves:
            same = got.shape == wanted.shape and (
                np.array_equal(got, wanted)
                if got.dtype.hasobject
                else got.tobytes() == wanted.tobytes()
            )
            if not same:
                raise AssertionError(
                    f"{context} differs at step {step} in {name}:\n{got}\n"
                    f"The uninterrupted run had:\n{wanted}"
                )
    if len(found) != len(expected):
        raise AssertionError(
            f"{context} ends after step {start + len(found)}, and the uninterrupted one after "
            f"step {start + len(expected)}."
        )
