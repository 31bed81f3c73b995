"""What the cases on several clients have in common."""

import numpy as np
import tensorflow as tf

from dtensor_input import DTensorDataset, TFDataServiceConfig
from tests.support.oracle import assert_holds, dtensor, number, parts, write_records

Dataset = tf.data.Dataset


def by_batch(source, mesh, size, **options):
    options = {"batch_dim": "batch", "timeout": 30, **options}
    return DTensorDataset(source, mesh=mesh, global_batch_size=size, **options)


def service(client, **options):
    return {"tf_data_service_config": TFDataServiceConfig(client.dispatcher, "job", **options)}


def records(client, counts):
    paths = client.once(lambda: write_records(client.folder / str(counts), counts))
    return tf.data.TFRecordDataset(paths).map(number)


def whole(client, tensors):
    """The global value of each tensor sharded on its rows alone. Copies must be equal."""
    local = []
    for tensor in tensors:
        layout = dtensor.fetch_layout(tensor)
        places = [where[layout.sharding_specs[0]] for where in layout.mesh.local_device_locations()]
        local.append(list(zip(places, parts(tensor), strict=True)))
    told = client.gather(local)
    assert len({len(each) for each in told}) == 1, "the clients ended at different steps"
    values = []
    for slices in zip(*told, strict=True):
        by_place = {}
        for place, part in (pair for each in slices for pair in each):
            assert by_place.setdefault(place, part).tolist() == part.tolist()
        values.append(np.concatenate([by_place[place] for place in sorted(by_place)]))
    return values


def batches(client, dataset):
    return [batch.tolist() for batch in whole(client, dataset)]


def real_rows(client, dataset):
    """The rows of a padded epoch that its masks let through, step by step."""
    values, masks = zip(*dataset, strict=True)
    pairs = zip(whole(client, values), whole(client, masks), strict=True)
    return [rows[mask].tolist() for rows, mask in pairs]


def every_row_once(client, dataset, count):
    rows = [row for step in real_rows(client, dataset) for row in step]
    assert sorted(rows) == list(range(count))
    return rows


def assert_steps(dataset, data, size):
    """`dataset` gives `data` in order, read eagerly and in a graph by turns."""
    iterator, read = iter(dataset), tf.function(lambda it: next(it))
    for step in range(len(tf.nest.flatten(data)[0]) // size):
        batch = read(iterator) if step % 2 else next(iterator)
        for tensor, rows in zip(tf.nest.flatten(batch), tf.nest.flatten(data), strict=True):
            assert_holds(tensor, rows[step * size : (step + 1) * size])
    assert next(iterator, None) is None


def counted(dataset, calls):
    def count(row):
        calls.append(int(row))
        return row

    return dataset.map(lambda i: tf.ensure_shape(tf.numpy_function(count, [i], tf.int64), []))


def assert_decoded_once(client):
    """By file, by a function and by the dispatcher, the whole cluster decodes each row once."""
    mesh, calls = client.mesh(batch=client.count), []
    files = counted(records(client, [6] * 8), calls)
    numbers = counted(Dataset.range(48), calls)

    def make(context):
        rows = Dataset.range(48).shard(context.num_input_pipelines, context.input_pipeline_id)
        return counted(rows, calls)

    for source, options in [
        (files, {}),
        (files, service(client)),
        (make, {}),
        (numbers, service(client, sharding="dynamic")),
    ]:
        calls.clear()
        with by_batch(source, mesh, 8, last_batch="pad", **options) as dataset:
            every_row_once(client, dataset, 48)
        assert sorted(row for each in client.gather(calls) for row in each) == list(range(48))
