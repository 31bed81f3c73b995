"""Cases for three clients, whose devices do not line up with the replicas."""

import numpy as np
import tensorflow as tf

from dtensor_input import DTensorDataset, IndexedDataset
from tests.cluster.checks import Dataset, assert_steps, by_batch, whole
from tests.support.oracle import layout


def case_one_row_group_through_overlaps(client):
    mesh, data = client.mesh(batch=2, model=3), np.arange(12 * 6).reshape(12, 6)
    for source in (Dataset.from_tensor_slices(data), IndexedDataset(list(data))):
        dataset = by_batch(source, mesh, 4, layouts=layout(mesh, "batch", "model"))
        assert "one row group" in dataset.describe() or isinstance(source, IndexedDataset)
        assert_steps(dataset, data, 4)
    random = Dataset.range(8).map(lambda _: tf.random.uniform([]))
    assert len(whole(client, by_batch(random, mesh, 4))) == 2


def case_a_replicated_leaf_beside_sharded_ones(client):
    mesh, data = client.mesh(batch=3, model=2), (np.arange(18), -np.arange(18))
    layouts = layout(mesh, "batch"), layout(mesh, None)
    source = Dataset.from_tensor_slices(data)
    assert_steps(DTensorDataset(source, mesh=mesh, global_batch_size=6, layouts=layouts), data, 6)
