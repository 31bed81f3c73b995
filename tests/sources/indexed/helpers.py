"""Reads indexed data through a DTensorDataset on one device, which takes any batch size."""

import itertools
import json

import numpy as np
import tensorflow as tf

from dtensor_input import DTensorDataset, to_numpy
from dtensor_input.core import tree
from dtensor_input.testing import cpu_mesh

ONE_DEVICE = cpu_mesh(batch=1)


def load(data, size=4, **options):
    options = {"last_batch": "pad", "mesh": ONE_DEVICE, "timeout": 60, **options}
    return DTensorDataset(data, global_batch_size=size, batch_dim="batch", **options)


def real_batches(steps, count=None):
    """The leaves of each of the next `count` padded steps, less their filler rows."""
    batches = map(to_numpy, itertools.islice(steps, count))
    return [[leaf[mask] for leaf in tree.flatten(element)] for element, mask in batches]


def rows_of(steps, count=None, leaf=0):
    """One leaf's rows, over the next steps."""
    return [row for leaves in real_batches(steps, count) for row in leaves[leaf].tolist()]


def columns_of(data, size=4, padded=False):
    """An epoch, as the element's structure with a list of rows for each leaf, and the dtypes."""
    # A place that differs under two padding values is padding, for strings and numbers alike.
    runs = []
    for value in (1, "x") if padded else (None,):
        with load(data, size, padding_values=value) as dataset:
            runs.append(real_batches(dataset))
    element = dataset.element_spec[0]
    columns = [
        [
            _unpadded(*pair)
            for pairs in zip(*steps, strict=True)
            for pair in zip(*pairs, strict=True)
        ]
        for steps in zip(*(zip(*run, strict=True) for run in runs), strict=True)
    ]
    dtypes = ["object" if s.dtype == tf.string else s.dtype.name for s in tree.flatten(element)]
    assert all([str(leaf.dtype) for leaf in leaves] == dtypes for leaves in runs[0])
    return tree.unflatten(element, columns), tree.unflatten(element, dtypes)


def _unpadded(row, other=None):
    if other is None or not np.ndim(row) or not row.size:
        return row.tolist() if hasattr(row, "tolist") else row
    real = np.argwhere((row == other) | (row != row))
    return row[tuple(map(slice, real.max(axis=0) + 1))].tolist() if len(real) else []


def through_json(state):
    return json.loads(json.dumps(state))


def restored(dataset, state):
    """An iterator at `state`, which has been through a file."""
    dataset.load_state_dict(through_json(state))
    return iter(dataset)
