"""Eight real clients: a tree of three levels below the first."""

import numpy as np
import psutil
import pytest
import tensorflow as tf

from dtensor_input import IndexedDataset, InputError, to_numpy
from dtensor_input.cluster import peers
from tests.cluster.checks import (
    Dataset,
    assert_steps,
    by_batch,
    every_row_once,
    real_rows,
    records,
)
from tests.support.clients import on_clients
from tests.support.oracle import dtensor, layout

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]


def case_rows_on_every_shape_of_mesh(client):
    for dims in ({"batch": 8}, {"batch": 2, "model": 4}, {"model": 8, "batch": 1}):
        mesh = client.mesh(**dims)
        assert_steps(by_batch(Dataset.range(48), mesh, 16), np.arange(48), 16)
        random = Dataset.range(3).interleave(lambda k: Dataset.range(9 * k, 9 * k + 9).shuffle(9))
        for source in (random, IndexedDataset(np.arange(27), shuffle=True)):
            every_row_once(client, by_batch(source, mesh, 8, last_batch="pad"), 27)


def case_padded_shapes_and_to_numpy(client):
    rows = IndexedDataset([np.ones(n % 11, np.int32) for n in range(16)])
    steps = to_numpy(list(by_batch(rows, client.mesh(batch=8), 8, padding_values=0)))
    assert [step.shape for step in steps] == [(8, 7), (8, 10)]
    assert np.concatenate([step.sum(1) for step in steps]).tolist() == [n % 11 for n in range(16)]


def case_no_client_is_busier_than_with_four(client):
    dataset, transport = by_batch(Dataset.range(800), client.mesh(batch=8), 8), peers.transport()
    messages, descriptors = transport.messages_sent, psutil.Process().num_fds()
    assert len(list(dataset)) == 100
    assert transport.messages_sent - messages < 3.5 * 100
    assert psutil.Process().num_fds() - descriptors <= 6


def case_a_checkpoint_of_uneven_files(client):
    mesh, rows = client.mesh(batch=8), records(client, range(3, 11))
    weight = dtensor.DVariable(dtensor.copy_to_mesh(tf.constant(1.0), layout(mesh)))
    iterator = iter(by_batch(rows, mesh, 16, last_batch="pad"))
    next(iterator)
    dataset, prefix = by_batch(rows, mesh, 16, last_batch="pad"), str(client.folder / "save")
    with dtensor.default_mesh(mesh):
        tf.train.Checkpoint(weight=weight, input=iterator).write(prefix)
        client.gather("The first client has finished the files.")
        tf.train.Checkpoint(weight=weight, input=dataset).read(prefix).assert_consumed()
    rest = real_rows(client, iterator)
    assert sum(map(len, rest)) == 52 - 16
    assert real_rows(client, dataset) == rest


def case_a_failing_or_disagreeing_client_is_named_on_all(client):
    mesh = client.mesh(batch=8)
    for odd in (0, 2, 3, 7):
        fails = client.id == odd
        rows = Dataset.range(9).map(lambda i, fails=fails: i // (i - 3 if fails else 1))
        iterator = iter(by_batch(lambda _, rows=rows: rows, mesh, 8))
        error, who = (tf.errors.OpError, "") if fails else (InputError, f"client {odd} failed")
        with pytest.raises(error, match=f"(?s){who}.*by zero"):
            list(iterator)
        assert iterator.step == 3
        with pytest.raises(InputError, match=f"global_batch_size.*client {odd} has 16"):
            list(by_batch(Dataset.range(32), mesh, 16 if fails else 8))


test_on_eight_clients = on_clients(__name__, 8)
