"""Two clients with two simulated GPUs each."""

import numpy as np
import tensorflow as tf

import dtensor_input as di
from tests.cluster.checks import Dataset, assert_steps, batches, by_batch, every_row_once, records
from tests.graph.loops import total
from tests.support.clients import on_clients
from tests.support.oracle import assert_holds, dtensor, layout

IDS = np.arange(24, dtype=np.int32)


def gpus(**dims):
    return dtensor.create_distributed_mesh(list(dims.items()), device_type="GPU")


def case_layouts_across_clients(_):
    mesh, whole = gpus(model=2, batch=2), np.arange(64).reshape(16, 4)
    data = (whole.astype(np.float32), whole.astype("S").astype(object))
    layouts = (layout(mesh, "batch", "model"), layout(mesh, "batch", None))
    for source in (Dataset.from_tensor_slices(data), di.IndexedDataset(data)):
        assert_steps(by_batch(source, mesh, 4, layouts=layouts), data, 4)


def case_uneven_files_and_both_service_modes(client):
    mesh, files = gpus(batch=4), records(client, [9, 2, 5, 3])
    every_row_once(client, by_batch(files, mesh, 8, last_batch="pad"), 19)
    dispatcher = tf.data.experimental.service.DispatchServer() if client.id == 0 else None
    target = client.once(lambda: dispatcher.target)
    for source, sharding in [(files, "static"), (Dataset.range(19), "dynamic")]:
        config = di.TFDataServiceConfig(target, "job", sharding=sharding)
        with by_batch(source, mesh, 8, last_batch="pad", tf_data_service_config=config) as dataset:
            every_row_once(client, dataset, 19)
    client.gather(None)


def case_a_graph_loop(_):
    dataset = by_batch(di.IndexedDataset(IDS), gpus(batch=4), 4)
    for _ in range(2):
        assert_holds(total(iter(dataset)), IDS.reshape(6, 4).sum(0))


def case_skipping_and_checkpoints(client):
    streams = di.StreamDataset([range(12), range(12, 24)])
    indexed = di.IndexedDataset(IDS, shuffle=True, seed=0)
    # With "model" first, one client reads and sends the other its slices.
    for mesh in (gpus(batch=4), gpus(model=2, batch=2)):
        for source in (records(client, [12, 12]), streams, indexed):
            expected = batches(client, by_batch(source, mesh, 4))
            first, second = (iter(by_batch(source, mesh, 4)) for _ in range(2))
            next(first)
            first.skip(2)
            saved = client.gather(first.serialize())[0]
            second.deserialize(saved)
            assert batches(client, first) == batches(client, second) == expected[3:]


test_on_gpus = on_clients(__name__, 2, SIMULATED_GPUS="2")
