"""Streams on two real clients."""

import itertools
import warnings

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import StreamDataset
from tests.cluster.checks import batches, by_batch, real_rows
from tests.sources.stream import shards
from tests.support.clients import on_clients
from tests.support.processes import worker_processes


def case_each_row_group_reads_its_own_shards_in_turn(client):
    def make():
        return [style(1000 * n, 3 * n) for n, style in enumerate(shards.STYLES[1:])]

    mesh, plain = client.mesh(batch=2), make()[client.id :: 2]
    with by_batch(StreamDataset(make()), mesh, 4, last_batch="pad") as dataset:
        for epoch in range(3):
            own = [[r for r in s if r // 1000 % 2 == client.id] for s in real_rows(client, dataset)]
            assert list(filter(None, own)) == shards.oracle(plain, 2, epoch)
    with by_batch(StreamDataset([[], [np.int16(7)]]), mesh, 4, last_batch="pad") as dataset:
        assert dataset.element_spec[0].dtype == tf.int16
        assert real_rows(client, dataset) == [[7]]
    with pytest.raises(ValueError, match=r"1 shards.*2 row groups"):
        by_batch(StreamDataset([[1]]), mesh, 4)
    stream, before = StreamDataset([range(4)], num_workers=1), worker_processes()
    with by_batch(stream, client.mesh(model=2, batch=2), 4) as dataset:
        assert batches(client, dataset) == [[0, 1, 2, 3]]
        assert len(worker_processes() - before) == (client.id == 0)


def case_a_stream_that_another_group_ends_does_not_depend_on_prefetch(client):
    def next_state(prefetch):
        stream = StreamDataset(shards.shards_of(shards.Reshuffling, [2, 2, 7, 2]))
        dataset = by_batch(stream, client.mesh(batch=2), 4, prefetch=prefetch)
        with warnings.catch_warnings(action="ignore"), dataset:
            list(dataset)
            return dataset.state_dict()

    assert next_state(0) == next_state(1) == next_state(9)


def case_shards_that_moved_between_row_groups(client):
    def make(order):
        streams = [shards.Counting(1000 * n, 2 + 8 * n) for n in order]
        for stream in streams:
            stream.path = f"data/{stream.first}"
        return by_batch(StreamDataset(streams), client.mesh(batch=2), 4, last_batch="pad")

    with make([0, 1]) as dataset:
        iterator = iter(dataset)
        list(itertools.islice(iterator, 3))  # the first group has run out by then
        state, rest = iterator.state_dict(), real_rows(client, iterator)
    with make([0, 1]) as dataset:
        dataset.load_state_dict(state)
        assert real_rows(client, dataset) == rest
    with make([1, 0]) as dataset, pytest.raises(ValueError, match="another order"):
        dataset.load_state_dict(state)
    with make([client.id, 1 - client.id]) as dataset, pytest.warns(match="order of the shards"):
        list(dataset)


test_on_two = on_clients(__name__, 2)
