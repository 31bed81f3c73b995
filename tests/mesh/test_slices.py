"""Promises 1 to 3 on one client: right slices, read once, the same batches on any mesh."""

import collections
import math
import random

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import DTensorDataset, to_numpy
from dtensor_input.testing import cpu_mesh
from tests.support.oracle import (
    assert_holds,
    dtensor,
    layout,
    number,
    parts,
    rows_of,
    write_records,
)

Pair = collections.namedtuple("Pair", "left right")
Dataset = tf.data.Dataset


def by_batch(dataset, mesh, size, **options):
    return DTensorDataset(dataset, mesh=mesh, global_batch_size=size, batch_dim="batch", **options)


def first_parts(dataset):
    return [part.tolist() for part in parts(next(iter(dataset)))]


@pytest.mark.parametrize("seed", range(40))
def test_random_meshes_layouts_and_structures(seed):
    rng = random.Random(seed)
    sizes = rng.choice([[1], [3], [8], [2, 2], [2, 3], [4, 2], [1, 4], [2, 2, 2], [2, 1, 2, 2]])
    names = rng.sample("abcd", len(sizes))
    devices = [f"CPU:{index}" for index in rng.sample(range(8), math.prod(sizes))]
    mesh = dtensor.create_mesh(list(zip(names, sizes, strict=True)), devices=devices)
    size, rows = 24, 24 * 3 + 5

    def leaf():
        spec = rng.sample([*names, None, None, None], rng.randint(1, 4))
        shape = [(mesh.dim_size(name) if name else 1) * rng.randint(1, 2) for name in spec[1:]]
        values = np.random.default_rng(rng.randrange(99)).integers(0, 99, (rows, *shape))
        dtype = rng.choice([np.int32, np.float32, np.uint8, bytes])
        return values.astype(dtype).astype(object if dtype is bytes else dtype), layout(mesh, *spec)

    def nest(depth):
        kind = rng.choice(["leaf", "tuple", "dict", "named"]) if depth else "leaf"
        if kind == "leaf":
            return leaf()
        one, two = nest(depth - 1), nest(depth - 1)
        make = {"tuple": lambda *x: x, "dict": lambda z, a: {"z": z, "a": a}, "named": Pair}[kind]
        return make(one[0], two[0]), make(one[1], two[1])

    data, layouts = nest(2)
    source = Dataset.from_tensor_slices(data)
    iterator = iter(DTensorDataset(source, mesh=mesh, global_batch_size=size, layouts=layouts))
    for step, read in enumerate(
        [
            next,
            tf.function(lambda it: next(it)),
            tf.function(lambda it: it.get_next_as_optional().get_value()),
        ]
    ):
        batch = read(iterator)
        tf.nest.assert_same_structure(batch, data)
        for tensor, whole, wanted in zip(
            *map(tf.nest.flatten, (batch, data, layouts)), strict=True
        ):
            expected = whole[step * size : (step + 1) * size]
            assert dtensor.fetch_layout(tensor) == wanted
            assert_holds(tensor, expected)
            np.testing.assert_array_equal(to_numpy(tensor), expected, strict=True)
    assert next(iterator, None) is None


DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex64 complex128 string qint8""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_arrives_bit_for_bit(mesh, name):
    dtype = tf.as_dtype(name)
    if dtype == tf.string:
        whole = np.array([b"", b"\0", b"a\0\0", "é𝄞".encode()] * 5, object).reshape(10, 2)
    else:
        raw = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 20 * dtype.size)
        whole = raw.astype(np.uint8).view(dtype.as_numpy_dtype).reshape(10, 2)
    source = Dataset.from_tensor_slices(tf.constant(whole, dtype))
    layouts = layout(mesh, "batch", "model")
    batches = [batch for batch, _ in by_batch(source, mesh, 8, layouts=layouts, last_batch="pad")]
    assert batches[0].dtype == dtype
    found = np.concatenate(to_numpy(batches))[:10]
    assert found.dtype == whole.dtype
    assert (
        found.tolist() == whole.tolist() if name == "string" else found.tobytes() == whole.tobytes()
    )


def test_an_unseeded_shuffle_gives_equal_copies_and_every_row():
    batches = list(by_batch(Dataset.range(32).shuffle(32), cpu_mesh(batch=2, model=2), 4))
    for batch in batches:
        one, copy, two, other = (part.tolist() for part in parts(batch))
        assert (one, two) == (copy, other)
    assert sorted(np.ravel(rows_of(batches))) == list(range(32))


def test_a_random_map_gives_equal_copies():
    source = Dataset.range(8).map(lambda i: tf.cast(i, tf.float32) + tf.random.uniform([]))
    one, copy, two, other = first_parts(by_batch(source, cpu_mesh(batch=2, model=2), 4))
    assert (one, two) == (copy, other)


def test_batch_as_the_second_mesh_dimension():
    dataset = by_batch(Dataset.range(64), cpu_mesh(model=2, batch=2), 4)
    assert first_parts(dataset) == [[0, 1], [2, 3], [0, 1], [2, 3]]
    assert len(dataset) == 16


def test_a_mesh_on_some_of_the_devices():
    dataset = by_batch(Dataset.range(64), cpu_mesh(batch=2, model=2), 4)
    assert first_parts(dataset) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_device_ids_in_another_order_and_from_an_offset():
    devices = [f"/job:localhost/replica:0/task:0/device:CPU:{index}" for index in range(4)]
    for ids, local in [(np.arange(4), [2, 0, 3, 1]), (np.arange(4, 8), [4, 5, 6, 7])]:
        mesh = dtensor.Mesh(["batch"], ids, local, devices)
        batch = next(iter(by_batch(Dataset.range(4), mesh, 4)))
        assert [part.item() for part in parts(batch)] == [i - min(ids) for i in local]
        assert to_numpy(batch).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("batched", [2, 4])
def test_already_batched_per_replica_or_globally(batched):
    mesh, whole = cpu_mesh(batch=2, model=2), np.arange(80).reshape(10, 8)
    source = Dataset.from_tensor_slices(whole).batch(batched, drop_remainder=True)
    layouts = layout(mesh, "batch", "model")
    dataset = by_batch(source, mesh, 4, layouts=layouts, dataset_already_batched=True)
    batches = list(dataset)
    assert len(batches) == len(dataset) == 2
    assert parts(batches[0])[1].tolist() == whole[:2, 4:].tolist()
    assert_holds(batches[1], whole[4:8])


def test_an_example_is_read_once(mesh):
    calls = []
    source = Dataset.range(32).map(
        lambda i: tf.ensure_shape(
            tf.numpy_function(lambda j: calls.append(j) or j, [i], i.dtype), []
        )
    )
    assert len(list(by_batch(source, mesh, 8))) == 4
    assert sorted(calls) == list(range(32))


def test_replicas_share_one_buffer(mesh):
    source = Dataset.from_tensor_slices(np.ones((8, 1024), np.float32))
    one, copy, other, *_ = (
        memoryview(p) for p in dtensor.unpack(next(iter(by_batch(source, mesh, 8))))
    )
    assert np.shares_memory(one, copy)
    assert not np.shares_memory(one, other)


def test_kept_batches_stay_intact_while_buffers_are_reused():
    mesh = cpu_mesh(batch=2, model=2)
    source = Dataset.range(80).map(lambda i: tf.fill([2, 40_000], i))
    batches = by_batch(source, mesh, 4, layouts=layout(mesh, "batch", "model", None))
    kept = [batch for step, batch in enumerate(batches) if step % 3 == 0]
    for step, batch in zip(range(0, 20, 3), kept, strict=True):
        assert (np.arange(4 * step, 4 * step + 4) == to_numpy(batch).T).all()


@pytest.mark.parametrize("counts", [[16], [12, 4]])
def test_files_give_all_rows_in_order(tmp_path, counts):
    source = tf.data.TFRecordDataset(write_records(tmp_path, counts)).map(number)
    dataset = by_batch(source, cpu_mesh(batch=2), 4)
    assert rows_of(dataset) == np.arange(16).reshape(4, 4).tolist()


def test_a_dataset_function_gets_one_pipeline(mesh):
    def make(context):
        assert (context.num_input_pipelines, context.input_pipeline_id) == (1, 0)
        size = context.get_per_replica_batch_size(8)
        assert size == 2
        return Dataset.range(16).batch(size, drop_remainder=True)

    dataset = by_batch(make, mesh, 8, dataset_already_batched=True)
    assert rows_of(dataset) == [list(range(8)), list(range(8, 16))]
