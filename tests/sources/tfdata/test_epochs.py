"""A seeded pipeline keeps tf.data's own order in every epoch, however the epoch is reached."""

import functools
import itertools
import time

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import to_numpy
from dtensor_input.testing import assert_resumable
from tests.mesh.test_slices import Dataset, by_batch
from tests.pipeline.test_iteration import calling


def shuffled(seed=1, rows=12, **options):
    return Dataset.range(rows).shuffle(rows, seed=seed, **options)


PIPELINES = {
    "shuffle": shuffled,
    "fixed": lambda: shuffled(reshuffle_each_iteration=False),
    "nested": lambda: (
        shuffled(rows=4).flat_map(lambda i: Dataset.range(3 * i, 3 * i + 3)).shuffle(5, seed=2)
    ),
    "repeated": lambda: shuffled(rows=6).repeat(2),
    "repeated after a map": lambda: shuffled(rows=6).map(lambda i: i + 1).repeat(2).prefetch(3),
    "cached": lambda: shuffled().cache().shuffle(3, seed=5),
    "concatenated": lambda: shuffled(rows=8).concatenate(shuffled(seed=2, rows=8)),
    "sampled": lambda: Dataset.sample_from_datasets(
        [Dataset.range(6), Dataset.range(6, 12)], seed=3, rerandomize_each_iteration=True
    ),
    "shuffled twice and repeated": lambda: shuffled(rows=6).shuffle(9, seed=2).map(abs).repeat(2),
    "datasets as elements": lambda: Dataset.from_tensor_slices(
        [shuffled(1, 6), shuffled(2, 6)]
    ).interleave(lambda rows: rows, 2),
    "captured": lambda: Dataset.range(1).flat_map(
        functools.partial(lambda rows, _: rows, shuffled())
    ),
    "cut short": lambda: shuffled(rows=5).repeat().take(12),
}


@functools.cache
def plain(name, epochs):
    dataset = PIPELINES[name]()
    return [[int(row) for row in dataset] for _ in range(epochs)]


def epoch_of(dataset):
    return np.concatenate(to_numpy(list(dataset))).tolist()


@pytest.mark.parametrize("name", PIPELINES)
def test_order_in_turn_and_going_back(mesh, name):
    expected, dataset = plain(name, 4), by_batch(PIPELINES[name](), mesh, 4)
    assert [epoch_of(dataset) for _ in range(4)] == expected
    dataset.set_epoch(1)
    assert [epoch_of(dataset) for _ in range(2)] == expected[1:3]


@pytest.mark.parametrize("name", sorted(set(PIPELINES) - {"cut short"}))
def test_skipping_ahead(mesh, name):
    dataset = by_batch(PIPELINES[name](), mesh, 4)
    dataset.set_epoch(3)
    assert epoch_of(dataset) == plain(name, 4)[3]


@pytest.mark.parametrize("name", PIPELINES)
def test_resume_from_every_step(mesh, name):
    assert_resumable(lambda: by_batch(PIPELINES[name](), mesh, 4), epochs=3)


def test_iterators_made_together_get_their_own_epochs(mesh):
    dataset = by_batch(PIPELINES["nested"](), mesh, 4)
    iterators = [iter(dataset) for _ in range(3)]
    assert [epoch_of(iterator) for iterator in reversed(iterators)] == plain("nested", 3)[::-1]


def test_an_unseeded_shuffle_changes_with_the_epoch(mesh):
    dataset = by_batch(Dataset.range(64).shuffle(64), mesh, 4)
    first, second = epoch_of(dataset), epoch_of(dataset)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(64))


def test_a_variable_in_the_pipeline_stays_live(mesh):
    offset = tf.Variable(0, dtype=tf.int64)
    dataset = by_batch(shuffled().map(lambda i: i + offset), mesh, 4)
    assert min(epoch_of(dataset)) == 0
    offset.assign(100)
    assert min(epoch_of(dataset)) == 100


def test_saves_peeks_and_refused_loads_leave_an_endless_order_alone(mesh):
    def make():
        return calling(lambda _: time.sleep(0.001), shuffled(rows=8)).repeat().prefetch(8)

    dataset = by_batch(make(), mesh, 4)
    other = by_batch(
        Dataset.from_generator(itertools.count, tf.int64, []).shuffle(8, seed=1).repeat(), mesh, 4
    )
    next(iter(other))
    iterator, seen = iter(dataset), []
    for step in range(40):
        seen += epoch_of([next(iterator)])
        iterator.state_dict()
        if step % 10 == 5:
            next(iter(dataset))
            with pytest.raises(ValueError, match="fingerprint"):
                iterator.load_state_dict(other.state_dict())
    assert seen == [int(row) for row in make().take(160)]


def test_a_cache_file_through_peeks_and_its_loss(mesh, tmp_path):
    dataset = by_batch(shuffled(rows=400).cache(str(tmp_path / "cache")), mesh, 4)
    for ending in (lambda it: it.close(), lambda it: None):
        iterator = iter(dataset)
        next(iterator)
        ending(iterator)
    iterator = iter(dataset)
    rows = epoch_of(iterator)
    assert rows == [int(row) for row in shuffled(rows=400)]
    next(iter(dataset))
    state = dataset.state_dict()
    for path in tmp_path.iterdir():
        path.unlink()
    dataset = by_batch(shuffled(rows=400).cache(str(tmp_path / "cache")), mesh, 4)
    dataset.load_state_dict(state)
    assert epoch_of(dataset) == rows[4:]
