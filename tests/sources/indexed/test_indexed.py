import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import psutil
import pytest
import tensorflow as tf

from dtensor_input import BatchSampler, IndexedDataset, InputError, RandomSampler
from tests.sources.indexed.helpers import columns_of, load, real_batches, rows_of
from tests.support.oracle import wait_until


def noisy(example, rng):
    return example, rng.random()


class Logged:
    def __init__(self, size):
        self.size, self.reads = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert type(index) is int
        self.reads.append(index)
        return index


ANY_ROWS = tf.TensorSpec([None], tf.int64)


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def test_long_epochs_cross_blocks_of_positions():
    dataset = load(IndexedDataset(np.arange(9001), shuffle=True, seed=3), 70)
    assert rows_of(dataset) == list(RandomSampler(range(9001), seed=3))


def test_transform_draws_depend_on_seed_epoch_and_position_alone():
    def draws(size, epoch=0, steps=None, **options):
        dataset = load(IndexedDataset(range(12), transform=noisy, **{"seed": 1, **options}), size)
        dataset.set_epoch(epoch)
        return rows_of(dataset, steps, leaf=1)

    first = draws(4)
    assert first[:2] == pytest.approx([0.15847711, 0.65943241], abs=1e-7)
    assert draws(5) == draws(4, shuffle=True) == first
    assert draws(8, steps=3, repeat=True) == first + draws(4, epoch=1)
    assert len({*first, *draws(4, epoch=1), *draws(4, seed=2)}) == 36


def test_dropped_rows_and_a_declared_signature_cost_no_reads():
    data = Logged(10)
    dataset = load(IndexedDataset(data, output_signature=ANY_ROWS), last_batch="drop")
    assert data.reads == []
    assert len(list(dataset)) == 2 and data.reads == list(range(8))


def test_kinds_of_data(tmp_path):
    values = np.arange(30, dtype=np.int16).reshape(10, 3)
    np.save(tmp_path / "x.npy", values)
    records = np.array([(i, i / 2) for i in range(10)], [("a", "u1"), ("b", "f8")])
    data = {
        "map": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "views": (values[::-1, ::2], values.astype(">f4")),
        "list": list("abcdefghij"),
        "field": records["b"],
    }
    order = list(RandomSampler(range(10), seed=0))
    for transform in (None, lambda example, rng: example):
        dataset = IndexedDataset(data, shuffle=True, seed=0, transform=transform)
        assert columns_of(dataset) == (
            {
                "map": values[order].tolist(),
                "views": (values[::-1, ::2][order].tolist(), values[order].tolist()),
                "list": [b"abcdefghij"[i : i + 1] for i in order],
                "field": [i / 2 for i in order],
            },
            {"map": "int16", "views": ("int16", "float32"), "list": "object", "field": "float64"},
        )
    assert columns_of(IndexedDataset(records, columns="a")) == (
        {"a": list(range(10))},
        {"a": "uint8"},
    )


def test_a_data_frame_is_read_by_position():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": np.int8([5, 6, 7]), "s": list("abc")}, index=[2, 0, 1])
    assert columns_of(IndexedDataset(frame))[0] == {"x": [5, 6, 7], "s": [b"a", b"b", b"c"]}


def test_batched_reads_are_used_where_offered():
    class Batched(Logged):
        def __getitems__(self, indices):
            self.reads.append(indices)
            return indices

    class OnDisk(Logged):
        shape, dtype, __array__ = (5,), np.dtype(int), None

        def __getitem__(self, index):
            self.reads.append(index)
            return np.arange(5)[index]

    for data, reads in [(Batched(5), [[0, 1, 2], [3, 4]]), (OnDisk(5), [slice(0, 3), slice(3, 5)])]:
        assert columns_of(IndexedDataset(data), 3)[0] == [0, 1, 2, 3, 4]
        assert data.reads == reads


def test_columns_are_chosen_before_transform():
    data = [{"x": 1, "y": object()}, {"x": 2, "y": object()}, {"y": 3}]
    dataset = IndexedDataset(data, columns=["x"], transform=lambda example, rng: len(example))
    iterator = iter(load(dataset, 2))
    assert rows_of(iterator, 1) == [1, 1]
    with pytest.raises(ValueError, match=r"Row 2 has no column 'x'. Its columns are \['y'\]"):
        next(iterator)


def test_fifty_million_rows_are_shuffled_without_storing_the_order():
    tracemalloc.start()
    try:
        rows = rows_of(load(IndexedDataset(range(50_000_000), shuffle=True), 64), 3)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(set(rows)) == 192 and max(rows) > 25_000_000
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ([], {}, ValueError, "empty"),
        ({}, {}, ValueError, "no columns"),
        (iter([1]), {}, TypeError, "StreamDataset"),
        ("text", {}, TypeError, "no rows"),
        (np.array(3), {}, TypeError, "no rows"),
        ((1, 2), {}, TypeError, r"data\[0\] is 1.*in a list"),
        (np.ma.masked_equal([1, 2], 2), {}, ValueError, "masked"),
        ({"a": [1], "b": [1, 2]}, {}, ValueError, r"data\['b'\] has 2 rows but data\['a'\] has 1"),
        ({"a": [1]}, {"columns": ["b"]}, ValueError, r"no column 'b'.*\['a'\]"),
        ({"a": [1]}, {"columns": ["a", "a"]}, ValueError, "duplicates"),
        ({"a": [1]}, {"columns": 3}, TypeError, "columns"),
        (np.ones(2), {"columns": "a"}, ValueError, "no named columns"),
        ([1], {"shuffle": "yes"}, TypeError, "shuffle"),
        ([1], {"repeat": 3}, TypeError, "repeat"),
        ([1], {"seed": 1.5}, TypeError, "seed"),
        ([1], {"num_workers": -1}, ValueError, "num_workers"),
        ([1], {"transform": 3}, TypeError, "transform"),
        ([1], {"tf_transform": 3}, TypeError, "tf_transform"),
        ([1], {"tf_transform": max, "collate_fn": max}, ValueError, "not both"),
        ([1], {"max_bad_rows": -1}, ValueError, "max_bad_rows"),
        ([1], {"read_regions": "yes"}, TypeError, "read_regions"),
        ([1], {"collate_fn": 3}, TypeError, "collate_fn"),
        ([1], {"collate_fn_args": {"a": 1}}, ValueError, "no collate_fn"),
        ([1], {"shuffle": True, "sampler": [0]}, ValueError, "not both"),
        ([1], {"sampler": []}, ValueError, "empty"),
        ([1], {"sampler": iter([0])}, TypeError, "must have a length"),
        ([1], {"sampler": BatchSampler([0], 1, False)}, TypeError, "single indices"),
        ([1], {"sampler": RandomSampler(range(2))}, ValueError, "from 2 rows, but the data has 1"),
    ],
)
def test_bad_arguments(data, options, error, message):
    with pytest.raises(error, match=message):
        IndexedDataset(data, **options)


class Claims(list):
    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("sampler", "error", "message"),
    [
        ([0, 4], ValueError, "index 4.*4 rows"),
        ([0, -1], ValueError, "index -1"),
        ([[0, 1]], TypeError, r"single integer indices, got \[0, 1\]"),
        ([0.0], TypeError, "got 0.0"),
        (np.array([True, False]), TypeError, "True"),
        (Claims([0, 1]), ValueError, "length 3, but yields only 2"),
        (Claims([0, 1, 2, 3]), ValueError, "length 3, but yields more"),
    ],
)
def test_bad_samplers(sampler, error, message):
    with pytest.raises(error, match=message):
        columns_of(IndexedDataset(range(4), sampler=sampler))


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("where", ["__getitem__", "transform", "collate_fn"])
def test_an_exception_keeps_its_type_and_gains_the_row(where, num_workers):
    class Fault(Exception):
        pass

    def fail(here, index):
        if here == where and index == 6:
            raise Fault("no good")
        return index

    class Data(Logged):
        def __getitem__(self, index):
            return fail("__getitem__", index)

    dataset = IndexedDataset(
        Data(12),
        transform=lambda example, rng: fail("transform", example),
        collate_fn=lambda examples: [fail("collate_fn", example) for example in examples],
        num_workers=num_workers,
    )
    with load(dataset) as batches:
        iterator = iter(batches)
        assert rows_of(iterator, 1) == [0, 1, 2, 3]
        with pytest.raises(Fault, match=f"no good\nRaised in .*{where}.*row 6"):
            next(iterator)


@pytest.mark.parametrize("row", [0, 5])
@pytest.mark.parametrize("end", [StopIteration, SystemExit])
def test_an_error_in_a_transform_does_not_pass_for_the_end(end, row):
    def transform(example, rng):
        if example == row:
            raise end(0)
        return example

    message = rf"{end.__name__}.*\nRaised in transform, on row {row}"
    with pytest.raises(RuntimeError, match=message):
        list(load(IndexedDataset(range(8), transform=transform)))


def test_any_number_of_workers_gives_the_same_batches_in_every_epoch():
    def epochs(num_workers):
        data = IndexedDataset(
            np.arange(100), shuffle=True, seed=0, transform=noisy, num_workers=num_workers
        )
        found, pids, others = [], [], children()
        with load(data, 8) as dataset:
            for _ in range(2):
                found.append([[leaf.tolist() for leaf in step] for step in real_batches(dataset)])
                pids.append(children() - others)
        assert pids[0] <= pids[1] and len(pids[1]) >= num_workers
        assert not any(map(psutil.pid_exists, pids[1]))
        return found

    expected = epochs(0)
    assert list(map(len, expected)) == [13, 13]
    for num_workers in (1, 2, 4):
        assert epochs(num_workers) == expected


def test_a_killed_workers_batch_is_redone(tmp_path):
    def transform(example, rng):
        if example == 9 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return example, rng.random()

    found = columns_of(IndexedDataset(range(20), seed=0, transform=transform, num_workers=2))
    assert (tmp_path / "died").exists()
    assert found == columns_of(IndexedDataset(range(20), seed=0, transform=noisy))


def test_a_worker_that_keeps_dying_names_the_rows():
    def transform(example, rng):
        return os._exit(3) if example == 5 else example

    with pytest.raises(InputError, match="row 4, row 5"):
        columns_of(IndexedDataset(range(8), transform=transform, num_workers=1), 2)


def test_close_ends_a_wait_for_a_worker(tmp_path):
    def transform(example, rng):
        if example == 2:
            (tmp_path / "stalled").touch()
            time.sleep(600)
        return example

    def close():
        wait_until((tmp_path / "stalled").exists)
        dataset.close()

    dataset = load(IndexedDataset(range(8), transform=transform, num_workers=1), 2)
    iterator, closer = iter(dataset), threading.Thread(target=close)
    next(iterator)
    closer.start()
    with pytest.raises(InputError, match="closed"):
        next(iterator)
    closer.join(30)


def test_data_that_opens_files_on_first_use_reaches_workers(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(8)))

    class Lazy(Logged):
        lock = None

        def __getitem__(self, index):
            self.lock = self.lock or threading.Lock()
            return (tmp_path / "bytes").read_bytes()[index]

    assert columns_of(IndexedDataset(Lazy(8), num_workers=1))[0] == list(range(8))


def test_workers_reopen_a_sliced_memory_map(tmp_path):
    values = np.arange(400_000).reshape(-1, 1000)
    np.save(tmp_path / "x.npy", values)
    data = np.load(tmp_path / "x.npy", mmap_mode="r")[7:300:3, 5:]
    others = children()
    with load(IndexedDataset(data, num_workers=1), 16) as dataset:
        assert rows_of(dataset) == values[7:300:3, 5:].tolist()
        maps = [m.path for pid in children() - others for m in psutil.Process(pid).memory_maps()]
    assert str(tmp_path / "x.npy") in maps


def test_grains_endless_mix_is_read_in_its_own_order():
    grain = pytest.importorskip("grain")
    parts = [grain.MapDataset.range(start, start + 5).repeat() for start in (0, 100)]
    mixed = grain.MapDataset.mix(parts, [3, 1])
    dataset = load(IndexedDataset(mixed))
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    iterator = iter(dataset)
    assert rows_of(iterator, 4) == [mixed[row] for row in range(16)]
    iterator.skip(10**9)
    assert rows_of(iterator, 1) == [mixed[4 * 10**9 + row] for row in range(16, 20)]
    with pytest.raises(ValueError, match=r"leave shuffle and sampler out.*data\[:n\]"):
        IndexedDataset(mixed, shuffle=True)


def test_the_source_needs_no_heavy_import():
    code = (
        "import sys, dtensor_input, dtensor_input.interop.hf_columns;"
        "dtensor_input.IndexedDataset([1], sampler=dtensor_input.RandomSampler([1]));"
        "one = dtensor_input.IndexedDataset([1], tf_transform=max);"
        "dtensor_input.MixedDataset({'a': one}, {'a': 1});"
        "print({'tensorflow', 'pyarrow', 'datasets', 'torch'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert result.stdout.strip() == b"set()", result.stderr


def test_a_wrapper_that_forwards_an_arrays_attributes_is_read_row_by_row():
    class Scaled:
        array = np.array([[1, 2], [2, 8]])

        def __getattr__(self, name):
            return getattr(self.array, name)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.array[index] / self.array[index].max()

    assert columns_of(IndexedDataset(Scaled()))[0] == [[0.5, 1], [0.25, 1]]


@pytest.mark.parametrize(("value", "dtype"), [(1, "Int64"), ("a", "string"), (1, "category")])
def test_a_pandas_null_is_an_error_that_names_the_column_and_row(value, dtype):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": pandas.Series([value, None], dtype=dtype)})
    with pytest.raises(ValueError, match=r"row 1, element\['x'\] holds None"):
        columns_of(IndexedDataset(frame))
