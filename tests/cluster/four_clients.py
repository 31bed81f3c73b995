"""Cases for four clients."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import IndexedDataset, InputError
from dtensor_input.cluster import peers
from tests.cluster.checks import (
    Dataset,
    assert_decoded_once,
    assert_steps,
    batches,
    by_batch,
    records,
    whole,
)


def case_augmented_replicas_split_over_clients(client):
    for dims in ({"batch": 2, "model": 2}, {"model": 2, "batch": 2}):
        for rows in (Dataset.range(16).shuffle(16), records(client, [4] * 4)):
            source = rows.map(lambda i: (i, tf.random.uniform([3])))
            ids, images = zip(*by_batch(source, client.mesh(**dims), 4), strict=True)
            assert len(whole(client, images)) == 4
            assert sorted(np.concatenate(whole(client, ids))) == list(range(16))


def case_several_replicas_on_a_client(client):
    assert_steps(by_batch(Dataset.range(48), client.mesh(batch=8), 16), np.arange(48), 16)


def case_each_row_is_decoded_once(client):
    assert_decoded_once(client)


def case_a_step_takes_two_messages_for_each_other_client(client):
    dataset, before = (
        by_batch(Dataset.range(400), client.mesh(batch=4), 4),
        peers.transport().messages_sent,
    )
    assert len(list(dataset)) == 100
    # With the handshake and the end, there are 102 rounds. A slow delivery is tried again.
    assert 102 * 6 <= sum(client.gather(peers.transport().messages_sent - before)) < 102 * 7


def case_an_error_reaches_clients_that_never_talk_to_the_failing_one(client):
    def make(context):
        return Dataset.range(9).map(lambda i: i // (i - 3 if client.id == 3 else 1))

    with pytest.raises(tf.errors.OpError if client.id == 3 else InputError, match="by zero"):
        list(by_batch(make, client.mesh(batch=4), 4))


def case_restore_what_two_clients_saved(client):
    state, rest = json.loads(Path(os.environ["TEST_ELASTIC"]).read_text())
    dataset = by_batch(IndexedDataset(np.arange(240), shuffle=True), client.mesh(batch=4), 12)
    dataset.load_state_dict(json.loads(state))
    assert batches(client, dataset) == rest
