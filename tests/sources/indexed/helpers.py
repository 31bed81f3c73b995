"""Drives an IndexedDataset's Source as the pipeline does, without TensorFlow."""

import json

import numpy as np

from dtensor_input.core import tree
from dtensor_input.core.types import RaggedRows
from dtensor_input.sharding.assignment import Assignment
from dtensor_input.state.format import Saved


def bind(dataset, size, rows=None, *, pad=True, padded=False, reads=True, clients=1, seed=77):
    rows = np.arange(size) if rows is None else np.array(rows)
    return dataset._bind(
        Assignment(
            global_batch_size=size,
            rows=rows,
            group=0,
            num_groups=max(1, size // len(rows)),
            num_clients=clients,
            reads=reads,
            keeps_partial=pad,
            shared_seed=seed,
            padded=lambda element: [padded] * len(tree.flatten(element)),
        )
    )


def chunks(reader, steps=None):
    """Reads and commits `steps` chunks, or all."""
    reader.timeout = 60
    found = []
    while len(found) != steps and (chunk := reader.read()):
        reader.commit(chunk)
        found.append(chunk)
    return found


def as_lists(leaf):
    if not isinstance(leaf, RaggedRows):
        return leaf.tolist()
    runs = np.split(leaf.values, leaf.shapes.prod(axis=1).cumsum()[:-1])
    return [run.reshape(shape).tolist() for run, shape in zip(runs, leaf.shapes, strict=True)]


def rows_of(reader, steps=None, leaf=0):
    """One leaf's rows, over the next steps."""
    return [row for c in chunks(reader, steps) if c.count for row in as_lists(c.leaves[leaf])]


def columns_of(dataset, size=4, **options):
    """An epoch, as the element's structure with a list of rows for each leaf, and the dtypes."""
    source = bind(dataset, size, **options)
    try:
        steps = [chunk.leaves for chunk in chunks(source.open(0))]
    finally:
        source.close()
    columns = [[row for leaf in ls for row in as_lists(leaf)] for ls in zip(*steps, strict=True)]
    dtypes = [str(spec.dtype) for spec in tree.flatten(source.element)]
    for leaves in steps:
        assert [str(getattr(leaf, "values", leaf).dtype) for leaf in leaves] == dtypes
    return tree.unflatten(source.element, columns), tree.unflatten(source.element, dtypes)


def through_json(state):
    return json.loads(json.dumps(state))


def saved(reader, rows):
    return Saved(0, rows, through_json(reader.state()))
