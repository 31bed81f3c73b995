"""StreamDataset on a mesh of several devices: padding, graphs, stalls and exits."""

import itertools
import json
import time

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import DTensorDataset, InputError, StreamDataset, to_numpy
from dtensor_input.testing import assert_resumable
from tests.sources.stream.shards import STYLES, Counting, oracle, shards_of
from tests.support.processes import DEADLINE, is_gone, wait_until, worker_processes


def on(mesh, stream, **options):
    options = {"global_batch_size": 4, "timeout": DEADLINE, **options}
    return DTensorDataset(stream, mesh=mesh, batch_dim="batch", **options)


def rows(batches):
    return [to_numpy(batch).tolist() for batch in batches]


def mixed():
    return [style(1000 * index, 6 - index) for index, style in enumerate(STYLES)]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_drop_gives_the_full_batches_and_pad_every_row(mesh, num_workers):
    stream, expected = StreamDataset(mixed(), num_workers=num_workers), oracle(mixed(), 4)
    with on(mesh, stream) as dropping, on(mesh, stream, last_batch="pad") as padding:
        assert rows(dropping) == expected[:-1]
        assert [batch[mask].tolist() for batch, mask in map(to_numpy, padding)] == expected


def test_every_style_of_shard_is_resumable_when_the_last_batch_is_dropped(mesh):
    assert_resumable(lambda: on(mesh, StreamDataset(mixed())))


@pytest.mark.parametrize("collates", [False, True])
def test_rows_are_padded_on_the_left(mesh, collates):
    def pad_left(rows):
        return np.array([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])

    shards = [[[n] * n for n in sizes] for sizes in ([1, 2, 3, 5, 2], [3])]
    stream = StreamDataset(shards, collate_fn=pad_left if collates else None)
    options = {"padding_values": 0, "padding_side": "left", "pad_to_multiple_of": 8}
    with on(mesh, stream, last_batch="pad", **options) as dataset:
        found = [row for batch, mask in map(to_numpy, dataset) for row in batch[mask].tolist()]
    assert found == [[0] * (8 - n) + [n] * n for n in (1, 2, 3, 5, 2, 3)]


def test_reads_inside_tf_function_count_in_the_state(mesh):
    expected, read = oracle(mixed(), 4)[:-1], tf.function(lambda iterator: next(iterator))
    with on(mesh, StreamDataset(mixed(), num_workers=2)) as dataset:
        iterator = iter(dataset)
        assert rows([read(iterator), next(iterator), read(iterator)]) == expected[:3]
        state = json.loads(json.dumps(iterator.state_dict()))
    with on(mesh, StreamDataset(mixed(), num_workers=1)) as dataset:
        dataset.load_state_dict(state)
        assert rows(dataset) == expected[3:]


def test_ragged_rows_strings_and_a_collator_through_workers(mesh):
    shards = [[{"text": "é" * n, "ids": [n] * n} for n in sizes] for sizes in ([1, 3, 2], [5])]
    stream = StreamDataset(
        shards,
        collate_fn=lambda examples, keys: tuple([e[key] for e in examples] for key in keys),
        collate_fn_args={"keys": ["ids", "text"]},
        output_signature=(tf.TensorSpec([None, None], tf.int16), tf.TensorSpec([None], tf.string)),
        num_workers=2,
    )
    with on(mesh, stream, padding_values=(-1, None)) as dataset:
        ((ids, text),) = map(to_numpy, dataset)
    assert ids.dtype == np.int16
    assert ids.tolist() == [[n] * n + [-1] * (5 - n) for n in (1, 3, 2, 5)]
    assert text.tolist() == [("é" * n).encode() for n in (1, 3, 2, 5)]


def test_kept_batches_stay_intact_after_close(mesh):
    class Images(Counting):
        def example(self, number):
            return np.full(2000, number)

    with on(mesh, StreamDataset([Images(0, 400)], num_workers=1)) as dataset:
        kept = list(dataset)
    assert (np.concatenate(to_numpy(kept)) == np.arange(400)[:, None]).all()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_after_a_refused_state_the_iterator_goes_on(mesh, num_workers):
    with on(mesh, StreamDataset([range(50, 70), range(8)])) as other:
        next(iter(other))
        state = other.state_dict()
    shards = [range(20), Counting(100, 8)]
    with on(mesh, StreamDataset(shards, num_workers=num_workers)) as dataset:
        iterator = iter(dataset)
        found = rows(itertools.islice(iterator, 2))
        with pytest.raises(ValueError, match="fingerprint"):
            iterator.load_state_dict(state)
        assert found + rows(iterator) == oracle(shards, 4)


def test_a_stalled_worker_times_out_and_does_not_block_the_next_epoch(mesh):
    class Stalling:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield from range(4)
            time.sleep(600 if self.epoch == 1 else 0)

    with on(mesh, StreamDataset([Stalling()], num_workers=1), timeout=3) as dataset:
        assert rows(dataset) == [[0, 1, 2, 3]]
        with pytest.raises(InputError, match="worker 0 to load rows 4 to 7 of shard 0"):
            rows(dataset)
        assert rows(dataset) == [[0, 1, 2, 3]]


def test_a_dataset_that_is_dropped_ends_its_workers(mesh):
    before = worker_processes()
    dataset = on(mesh, StreamDataset(shards_of(Counting, [10**9] * 2), num_workers=2))
    assert len(rows(itertools.islice(dataset, 3))) == 3
    pids = worker_processes() - before
    del dataset
    assert len(pids) == 2
    wait_until(lambda: all(map(is_gone, pids)))


ENDLESS = """
import itertools, psutil
import dtensor_input as di

class Endless:
    def __iter__(self):
        return itertools.count()

mesh = di.testing.cpu_mesh(batch=2)
iterators = [
    iter(di.DTensorDataset(stream, mesh=mesh, global_batch_size=4, batch_dim="batch"))
    for stream in [di.StreamDataset([Endless(), Endless()], num_workers=n) for n in (0, 2)]
]
for _ in zip(range(10), *iterators):
    pass
print("workers:", *[child.pid for child in psutil.Process().children()], flush=True)
"""


def test_a_program_that_leaves_an_endless_stream_open_exits_cleanly(shell):
    output = shell.fork("-c", ENDLESS).ends(0).out
    pids = list(map(int, output.rpartition("workers:")[2].splitlines()[0].split()))
    assert len(pids) == 2
    wait_until(lambda: all(map(is_gone, pids)), 5)
