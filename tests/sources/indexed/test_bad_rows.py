import errno

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import IndexedDataset, InputError, MixedDataset, to_numpy, to_tf_dataset
from tests.order.sampler_kinds import Counting
from tests.sources.indexed.helpers import load, restored, rows_of


class Damaged:
    def __init__(self, size, bad, error=None):
        self.size, self.bad, self.error = size, bad, error or OSError("truncated")

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise self.error
        return index


def failing(where, size, bad, **options):
    """Rows that are their own index, of which `bad` fail."""
    if where == "data":
        return IndexedDataset(Damaged(size, bad), **options)
    if where == "transform":
        return IndexedDataset(range(size), transform=lambda i, rng: i // (i not in bad), **options)

    def tf_transform(row, seed):
        return row // tf.cast(tf.reduce_all(row != tf.constant(bad, tf.int64)), tf.int64)

    return IndexedDataset(range(size), tf_transform=tf_transform, **options)


def dropped(data, size):
    with load(data, size, last_batch="drop") as dataset:
        return np.concatenate(list(map(to_numpy, dataset))).tolist()


everywhere = pytest.mark.parametrize("where", ["data", "transform", "tf_transform"])


@everywhere
def test_another_row_takes_the_place_by_seed_epoch_and_position_alone(where, caplog):
    options = {"shuffle": True, "seed": 4, "max_bad_rows": 6}
    clean, bad = dropped(IndexedDataset(range(24), **options), 4), [0, 3, 4, 11, 17, 23]
    bad[0] = clean[0]
    found = dropped(failing(where, 24, bad, **options), 4)
    assert not set(found) & set(bad)
    assert [row in bad for row in clean] == [a != b for a, b in zip(clean, found, strict=True)]
    assert found == dropped(failing("data", 24, bad, **options), 6)
    assert found == dropped(failing(where, 24, bad, **options, num_workers=1), 24)
    for row in bad:
        assert f"Row {row} is bad, and row " in caplog.text


@everywhere
def test_under_pad_a_bad_row_is_filler(where):
    bad = [1, 4, 5, 6, 7, 9]
    with load(failing(where, 10, bad, max_bad_rows=6), padding_values=-1) as dataset:
        iterator = iter(dataset)
        rows, masks = np.array([to_numpy(step) for step in iterator]).transpose(1, 0, 2)
        assert rows.tolist() == [[0, -1, 2, 3], [-1] * 4, [8, -1, -1, -1]]
        assert masks.tolist() == (rows >= 0).tolist()
        assert iterator.stats()["bad_rows"] == 6
        assert [origin and origin.index for origin in iterator.origins()] == [8, 9, None, None]
        # The same rows again use up no more of the allowance.
        assert rows_of(dataset) == [0, 2, 3, 8]


def test_filler_among_rows_of_unequal_length():
    def transform(row, rng):
        return [row // (row != 1)] * (row + 1)

    data = IndexedDataset(range(3), transform=transform, max_bad_rows=1)
    rows, _ = to_numpy(next(iter(load(data, padding_values=9, padding_side="left"))))
    assert rows.tolist() == [[9, 9, 0], [9, 9, 9], [2, 2, 2], [9, 9, 9]]


@everywhere
def test_one_more_than_the_limit_is_an_error_at_its_step_and_the_state_is_kept(where):
    iterator = iter(load(failing(where, 16, [2, 5, 13], max_bad_rows=2)))
    assert len(rows_of(iterator, 3)) == 10
    with pytest.raises(
        InputError, match=r"Row 13 is bad, after the 2 that max_bad_rows forgives: .*(trunc|zero)"
    ):
        next(iterator)
    again = load(failing(where, 16, [2, 5, 13], max_bad_rows=2))
    assert rows_of(restored(again, iterator.state_dict())) == [12, 14, 15]


def test_data_that_is_all_bad_is_an_error_whatever_the_limit():
    with pytest.raises(InputError, match="nearly all must be"):
        load(failing("data", 5, range(5), max_bad_rows=10**9))


def wrapped(error):
    outer = KeyError("no such object")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        MemoryError(),
        InputError("The store is away."),
        OSError(errno.EMFILE, "Too many open files"),
        wrapped(ConnectionRefusedError()),
    ],
    ids=repr,
)
def test_a_fault_of_the_store_or_the_machine_is_no_bad_row(error):
    with pytest.raises(type(error)):
        list(load(IndexedDataset(Damaged(8, [6], error), max_bad_rows=5)))


@pytest.mark.parametrize("sampler", [lambda: range(0, 40, 2), lambda: Counting(20)])
def test_a_substitute_is_a_row_that_the_sampler_gives(sampler):
    given = set(sampler())
    found = dropped(failing("data", 1000, [2, 8, 16], sampler=sampler(), max_bad_rows=3), 10)
    assert len(found) == 20 and set(found) == given - {2, 8, 16}


@everywhere
def test_in_a_mix_the_substitute_is_of_the_same_source(where, caplog):
    sources = {"a": IndexedDataset(range(100, 110)), "b": failing(where, 10, [0, 7])}
    found = dropped(MixedDataset(sources, {"a": 1, "b": 1}, length=20, max_bad_rows=2), 4)
    assert found[::2] == list(range(100, 110))
    assert set(found[1::2]) == set(range(10)) - {0, 7}
    assert "Row 7 of 'b' is bad" in caplog.text


def test_without_a_mask_there_is_no_filler():
    batches = to_tf_dataset(failing("data", 6, [5], max_bad_rows=1), 4)
    first, last = (batch.numpy().tolist() for batch in batches)
    assert first == [0, 1, 2, 3] and last[0] == 4 and last[1] in range(5)
