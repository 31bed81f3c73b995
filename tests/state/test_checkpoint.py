import pytest
import tensorflow as tf

from dtensor_input.testing import cpu_mesh
from tests.mesh.test_slices import by_batch
from tests.state.test_resume import SOURCES, take
from tests.support.oracle import dtensor, layout


def weight(mesh, value):
    return dtensor.DVariable(dtensor.copy_to_mesh(tf.constant([value]), layout(mesh, None)))


@pytest.mark.parametrize("holder", [iter, lambda dataset: dataset], ids=["iterator", "dataset"])
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_beside_variables_and_onto_another_mesh(mesh, tmp_path, kind, holder, deferred):
    dataset = by_batch(SOURCES[kind](), mesh, 4)
    iterator = iter(dataset)
    take(iterator, 5)
    with dtensor.default_mesh(mesh):
        held = iterator if holder is iter else dataset
        checkpoint = tf.train.Checkpoint(weight=weight(mesh, 3.0), input=held)
        path = tf.train.CheckpointManager(checkpoint, tmp_path, 1).save(checkpoint_number=5)
    expected = take(iterator), take(dataset)

    other = cpu_mesh(batch=2)
    dataset = by_batch(SOURCES[kind](), other, 4)
    held = holder(dataset)
    with dtensor.default_mesh(other):
        checkpoint = tf.train.Checkpoint(weight=weight(other, 0.0))
        if not deferred:
            checkpoint.input = held
        status = checkpoint.restore(path)
        checkpoint.input = held
        status.assert_consumed()
    assert checkpoint.weight.numpy() == 3
    assert (take(held), take(dataset)) == expected


def test_without_variables(mesh, tmp_path):
    iterator = iter(by_batch(SOURCES["tf.data"](), mesh, 4))
    next(iterator)
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    path, rest = checkpoint.save(tmp_path / "save"), take(iterator)
    checkpoint.restore(path).assert_consumed()
    assert take(iterator) == rest


def test_an_asynchronous_save_is_refused(mesh, tmp_path):
    checkpoint = tf.train.Checkpoint(input=by_batch(SOURCES["indexed"](), mesh, 4))
    with pytest.raises(ValueError, match="asynchronous"):
        checkpoint.save(tmp_path / "save", tf.train.CheckpointOptions(enable_async=True))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_dataset_beside_its_iterator(mesh, tmp_path, names):
    dataset = by_batch(SOURCES["tf.data"](), mesh, 4)
    iterator = iter(dataset)
    take(iterator, 5)
    checkpoint = tf.train.Checkpoint(**dict(zip(names, (dataset, iterator), strict=True)))
    path, expected = checkpoint.save(tmp_path / "save"), (take(iterator), take(dataset))
    checkpoint.restore(path)
    assert (take(iterator), take(dataset)) == expected
