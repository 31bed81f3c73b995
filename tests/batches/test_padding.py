import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import DTensorDataset, InputError, to_numpy
from dtensor_input.testing import cpu_mesh
from tests.mesh.test_slices import Dataset, by_batch
from tests.support.oracle import assert_holds, dtensor, layout


def ragged(*lengths):
    return Dataset.from_tensor_slices(list(lengths)).map(lambda n: tf.range(1, n + 1))


def padded(lengths, width, fill=0):
    return [[*range(1, n + 1), *[fill] * (width - n)] for n in lengths]


@pytest.mark.parametrize(("rows", "steps"), [(16, 2), (17, 3), (20, 3), (21, 3), (23, 3)])
def test_last_batch(rows, steps):
    mesh, source = cpu_mesh(batch=2), Dataset.range(1, rows + 1)
    dropping = by_batch(source, mesh, 8)
    assert len(list(dropping)) == len(dropping) == 2
    dataset = by_batch(source, mesh, 8, last_batch="pad")
    values, masks = map(np.concatenate, zip(*to_numpy(list(dataset)), strict=True))
    assert len(dataset) == steps
    assert masks.tolist() == [True] * rows + [False] * (8 * steps - rows)
    assert values.tolist() == [*range(1, rows + 1)] + [0] * (8 * steps - rows)


def test_the_mask_is_sharded_like_the_first_leaf(mesh):
    source = Dataset.range(3).map(lambda i: {"b": i, "a": tf.strings.as_string(i)})
    layouts = {"a": layout(mesh, "model"), "b": layout(mesh, "batch")}
    dataset = DTensorDataset(
        source, mesh=mesh, global_batch_size=4, layouts=layouts, last_batch="pad", padding_values=-1
    )
    ((batch, mask),) = dataset
    assert dataset.element_spec[1] == tf.TensorSpec([4], tf.bool)
    assert dtensor.fetch_layout(mask) == layouts["a"]
    assert_holds(mask, [True, True, True, False])
    assert_holds(batch["a"], np.array([b"0", b"1", b"2", b""], object))
    assert_holds(batch["b"], [0, 1, 2, -1])


@pytest.mark.parametrize(("multiple", "widths"), [(1, [6, 2]), (3, [6, 6]), (4, [8, 4])])
@pytest.mark.parametrize("in_graph", [False, True])
def test_lengths_round_up_to_the_multiple_and_the_shards(mesh, multiple, widths, in_graph):
    lengths = [3, 5, 0, 2, 1, 1, 0, 1]
    dataset = by_batch(
        ragged(*lengths),
        mesh,
        4,
        layouts=layout(mesh, "batch", "model"),
        padding_values=-7,
        pad_to_multiple_of=multiple,
    )
    assert dataset.element_spec == tf.TensorSpec([4, None], tf.int32)
    iterator, read = iter(dataset), tf.function(lambda it: next(it)) if in_graph else next
    assert_holds(read(iterator), padded(lengths[:4], widths[0], -7))
    assert_holds(read(iterator), padded(lengths[4:], widths[1], -7))


def test_a_value_for_each_leaf(mesh):
    source = ragged(1, 2, 3).map(lambda row: (row, tf.strings.as_string(row), tf.size(row)))
    dataset = by_batch(source, mesh, 4, padding_values=(9, "<pad>", None), last_batch="pad")
    (((numbers, words, sizes), _),) = to_numpy(list(dataset))
    assert numbers.tolist() == padded([1, 2, 3, 0], 3, 9)
    assert words[:, 2].tolist() == [b"<pad>", b"<pad>", b"3", b"<pad>"]
    assert sizes.tolist() == [1, 2, 3, 0]


def test_several_unknown_dimensions(mesh):
    source = Dataset.range(1, 5).map(lambda n: tf.ones([n, 2, 5 - n], tf.bfloat16))
    expected = np.full((4, 4, 2, 4), 0.5)
    for row in range(4):
        expected[row, : row + 1, :, : 4 - row] = 1
    (batch,) = by_batch(source, mesh, 4, padding_values=0.5)
    assert_holds(batch, expected)


def test_per_replica_batches_of_unequal_lengths():
    mesh = cpu_mesh(batch=2)
    source = ragged(2, 2, 4, 4).batch(2, drop_remainder=True)
    (batch,) = by_batch(source, mesh, 4, dataset_already_batched=True, padding_values=0)
    assert_holds(batch, padded([2, 2, 4, 4], 4))
    with pytest.raises(InputError, match=r"element .* \[2\] and \[4\]. Give padding_values"):
        list(by_batch(source, mesh, 4, dataset_already_batched=True))


def test_an_unpadded_leaf_may_change_between_batches_but_not_within(mesh):
    source = ragged(2, 2, 2, 2, 3, 3, 3, 3, 1, 1, 2, 1).map(lambda row: {"x": row, "y": row})
    iterator = iter(by_batch(source, mesh, 4, padding_values={"x": 0, "y": None}))
    assert [next(iterator)["y"].shape for _ in range(2)] == [(4, 2), (4, 3)]
    with pytest.raises(ValueError, match=r"element\['y'\].*padding_values"):
        next(iterator)


def test_an_unpadded_length_that_does_not_divide(mesh):
    dataset = by_batch(ragged(3, 3, 3, 3), mesh, 4, layouts=layout(mesh, "batch", "model"))
    with pytest.raises(InputError, match=r"size 3.*2 shards.*padding_values"):
        list(dataset)


def test_batches_of_unknown_size_are_regrouped_in_order(mesh):
    source = Dataset.range(11).batch(3)
    dataset = by_batch(source, mesh, 4, dataset_already_batched=True, last_batch="pad")
    rows = [values[mask].tolist() for values, mask in to_numpy(list(dataset))]
    assert rows == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]


@pytest.mark.parametrize(("size", "spec"), [(6, None), (40_000, "model")])
def test_a_shape_that_was_set_wrongly_is_not_padded_to(mesh, size, spec):
    def short(row):
        values = tf.numpy_function(lambda: np.ones(3, np.float32), [], tf.float32)
        values.set_shape([size])
        return values

    dataset = by_batch(Dataset.range(4).map(short), mesh, 4, layouts=layout(mesh, "batch", spec))
    with pytest.raises(InputError, match=rf"shape \[3\], but .* says \[{size}\]"):
        list(dataset)
