"""The dynamic service on two real clients, whose Python functions the first one's graph names."""

import tensorflow as tf

from dtensor_input import TFDataServiceConfig
from tests.cluster.checks import by_batch, every_row_once
from tests.sources.tfdata.service.helpers import lasting, service
from tests.support.clients import on_clients

Dataset = tf.data.Dataset


def generated(piece):
    rows = lambda start: range(start, start + 5)  # noqa: E731
    spec = tf.TensorSpec([], tf.int64)
    return Dataset.from_generator(rows, output_signature=spec, args=[5 * piece])


def case_generators_inside_flat_map(client):
    address = client.once(lambda: lasting(service.DispatchServer()).target)
    config = TFDataServiceConfig(address, "job", "dynamic")
    options = {"last_batch": "pad", "tf_data_service_config": config}
    # The order of a graph's functions is a matter of chance.
    for _ in range(2):
        source = Dataset.range(8).flat_map(generated)
        with by_batch(source, client.mesh(batch=2), 4, **options) as dataset:
            every_row_once(client, dataset, 40)


test_on_two = on_clients(__name__, 2)
