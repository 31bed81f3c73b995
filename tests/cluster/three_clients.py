"""Cases for three clients, whose devices do not line up with the replicas."""

import numpy as np
import tensorflow as tf

from dtensor_input import DTensorDataset, IndexedDataset, to_numpy
from tests.cluster.checks import Dataset, assert_steps, by_batch, whole
from tests.support.oracle import dtensor, layout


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


def case_meshes_of_some_clients_leave_the_others_counts_alone(client):
    def unseeded(mesh):
        for source in (Dataset.range(24).shuffle(24), IndexedDataset(np.arange(24), shuffle=True)):
            dataset = by_batch(source, mesh, 6)
            assert sorted(np.concatenate(to_numpy(list(dataset)))) == list(range(24))
            dataset.serialize()

    def device(task):
        return f"/job:worker/replica:0/task:{task}/device:CPU:0"

    for number, (some, listed) in enumerate([([0, 1], True), ([1, 2], False), ([2], False)]):
        if client.id in some:
            own = [some.index(client.id)], [device(client.id)], f"some{number}"
            everyone = [device(task) for task in some] if listed else None
            unseeded(dtensor.Mesh(["batch"], np.arange(len(some)), *own, everyone))
        unseeded(client.mesh(batch=3))
