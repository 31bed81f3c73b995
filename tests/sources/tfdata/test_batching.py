"""Padding, where tf.data itself makes the batch."""

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import DTensorDataset, to_numpy
from dtensor_input.testing import assert_resumable

Dataset = tf.data.Dataset
LENGTHS = [1, 2, 3, 5, 0, 4]


def padded(rows, mesh, **options):
    options = {"padding_values": 0, "padding_side": "left", "last_batch": "pad", **options}
    return DTensorDataset(rows, mesh=mesh, global_batch_size=4, batch_dim="batch", **options)


def tokens():
    return Dataset.from_tensor_slices(LENGTHS).map(lambda n: tf.range(1, n + 1))


@pytest.mark.parametrize("multiple", [1, 8])
def test_tokens_lie_at_the_right_edge(mesh, multiple):
    batches = to_numpy(list(padded(tokens(), mesh, pad_to_multiple_of=multiple)))
    for (batch, _), lengths in zip(batches, [LENGTHS[:4], [*LENGTHS[4:], 0, 0]], strict=True):
        width = max(*lengths, multiple)
        assert batch.tolist() == [[0] * (width - n) + list(range(1, n + 1)) for n in lengths]


def test_every_dimension_grows_at_its_start_and_strings_too(mesh):
    rows = Dataset.range(1, 5).map(lambda n: (tf.ones([n, 5 - n]), tf.fill([n], "a")))
    (((grids, words), _),) = to_numpy(list(padded(rows, mesh, padding_values=(-1, "?"))))
    for n, grid, row in zip(range(1, 5), grids, words.tolist(), strict=True):
        expected = np.pad(np.ones((n, 5 - n)), [(4 - n, 0), (n - 1, 0)], constant_values=-1)
        assert (grid.tolist(), row) == (expected.tolist(), [b"?"] * (4 - n) + [b"a"] * n)


@pytest.mark.parametrize("size", [1, 4])
def test_batches_of_the_user_grow_on_the_left(mesh, size):
    rows = Dataset.range(1, 5).map(lambda n: tf.ones([n if size == 1 else 2], tf.int32))
    options = {"dataset_already_batched": True, "pad_to_multiple_of": 4, "last_batch": "drop"}
    unknown = rows.map(lambda row: tf.boolean_mask(row, row > 0)).batch(size, drop_remainder=True)
    (batch,) = to_numpy(list(padded(unknown, mesh, **options)))
    lengths = [1, 2, 3, 4] if size == 1 else [2] * 4
    assert batch.tolist() == [[0] * (4 - n) + [1] * n for n in lengths]


def test_a_state_keeps_its_side(mesh):
    assert_resumable(lambda: padded(tokens(), mesh), epochs=1)
    iterator = iter(padded(tokens(), mesh, padding_side="right"))
    next(iterator)
    with pytest.raises(ValueError, match="another padding_side"):
        padded(tokens(), mesh).load_state_dict(iterator.state_dict())


def test_a_dict_may_leave_out_what_is_never_padded(mesh):
    rows = Dataset.range(1, 5).map(lambda n: {"id": n, "text": tf.range(n), "tags": tf.range(n)})
    values = {"text": -1, "tags": -2}
    ((batch, _),) = to_numpy(list(padded(rows, mesh, padding_values=values, padding_side="right")))
    assert (batch["text"][1].tolist(), batch["tags"][1].tolist()) == (
        [0, 1, -1, -1],
        [0, 1, -2, -2],
    )
    with pytest.raises(ValueError, match="tags"):
        list(padded(rows, mesh, padding_values={"text": -1}))
