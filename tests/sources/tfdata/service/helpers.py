import tensorflow as tf

from dtensor_input import TFDataServiceConfig, to_numpy
from tests.mesh.test_slices import by_batch

service = tf.data.experimental.service
SHARDINGS = ["static", "dynamic"]
_kept = []


def lasting(dispatcher):
    """It lives as long as the process, as a worker that has run Python does."""
    _kept.append(dispatcher)
    return dispatcher


def through(address, source, mesh, sharding="static", workers="local", **options):
    config = TFDataServiceConfig(getattr(address, "target", address), "job", sharding, workers, 60)
    return by_batch(source, mesh, 4, tf_data_service_config=config, **options)


def real_rows(batches):
    return [row for rows, mask in to_numpy(list(batches)) for row in rows[mask].tolist()]
