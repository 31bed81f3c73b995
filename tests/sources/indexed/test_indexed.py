import concurrent.futures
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
from hypothesis import given, settings
from hypothesis import strategies as st

from dtensor_input import (
    BatchSampler,
    DistributedSampler,
    IndexedDataset,
    InputError,
    RandomSampler,
)
from dtensor_input.core.types import INFINITE
from tests.order import sampler_kinds
from tests.sources.indexed.helpers import bind, chunks, columns_of, rows_of

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)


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


def any_rows():
    import tensorflow as tf

    return tf.TensorSpec([None], tf.int64)


@quick
@given(
    st.integers(1, 40),
    st.lists(st.integers(0, 2), min_size=1, max_size=9),
    st.sampled_from(["sequential", "shuffle", "ours", "theirs"]),
    st.booleans(),
    st.booleans(),
)
def test_row_groups_together_read_the_epochs_order(length, owners, kind, pad, repeat):
    def options():
        return {
            "sequential": {},
            "shuffle": {"shuffle": True},
            "ours": {"sampler": RandomSampler(range(length), True, length + 3, seed=2)},
            "theirs": {"sampler": sampler_kinds.Counting(length)},
        }[kind]

    size = len(owners)
    default = RandomSampler(range(length), seed=5) if kind == "shuffle" else range(length)
    epochs = sampler_kinds.plain_epochs(options().get("sampler", default), 60)
    order = [index for epoch in epochs[1 : None if repeat else 2] for index in epoch]
    steps = 6 if repeat else (len(order) + pad * (size - 1)) // size

    found, digests = {}, set()
    for group in set(owners):
        rows = np.flatnonzero(np.array(owners) == group)
        dataset = IndexedDataset(np.arange(length), seed=5, repeat=repeat, **options())
        source = bind(dataset, size, rows, pad=pad, clients=3)
        assert source.num_rows == (INFINITE if repeat else len(order))
        read = chunks(source.open(1), steps if repeat else None)
        assert len(read) == steps
        digests.add(tuple(chunk.order for chunk in read))
        for step, chunk in enumerate(read):
            assert (chunk.leaves is None) == (chunk.count == 0)
            for place in range(chunk.count):
                found[step * size + rows[place]] = chunk.leaves[0][place]
    assert found == dict(enumerate(order[: steps * size]))
    assert len(digests) == 1


def test_long_epochs_cross_blocks_of_positions():
    source = bind(IndexedDataset(np.arange(9001), shuffle=True, seed=3), 7)
    assert rows_of(source.open(0)) == list(RandomSampler(range(9001), seed=3))


def test_transform_draws_depend_on_seed_epoch_and_position_alone():
    def draws(size, rows=None, epoch=0, steps=None, **options):
        dataset = IndexedDataset(range(12), transform=noisy, **{"seed": 1, **options})
        return rows_of(bind(dataset, size, rows).open(epoch), steps, leaf=1)

    first = draws(4)
    assert first[:2] == pytest.approx([0.15847711, 0.65943241], abs=1e-7)
    assert draws(5) == draws(4, shuffle=True) == first
    assert draws(4, [1, 3]) == first[1::2]
    assert draws(8, steps=3, repeat=True) == first + draws(4, epoch=1)
    assert len({*first, *draws(4, epoch=1), *draws(4, seed=2)}) == 36


def test_a_missing_seed_is_the_shared_one():
    expected = list(RandomSampler(range(20), seed=123))
    for options in ({"shuffle": True}, {"sampler": RandomSampler(range(20))}):
        source = bind(IndexedDataset(range(20), **options), 4, clients=2, seed=123)
        assert rows_of(source.open(0)) == expected
        assert set(source.settings().values()) == {123}


def test_clients_can_tell_a_per_rank_sampler():
    ours = [IndexedDataset(range(8), sampler=DistributedSampler(range(8), 2, r)) for r in (0, 1)]
    assert bind(ours[0], 4).identity() != bind(ours[1], 4).identity()
    theirs = [bind(IndexedDataset(range(8), sampler=range(r, 8, 2)), 4) for r in (0, 1)]
    assert theirs[0].open(0).read().order != theirs[1].open(0).read().order


def test_a_group_reads_each_of_its_rows_once_and_no_other():
    data = Logged(10)
    source = bind(IndexedDataset(data), 4, [2, 3])
    assert rows_of(source.open(0)) == data.reads == [2, 3, 6, 7]


def test_dropped_rows_and_a_declared_signature_cost_no_reads():
    data = Logged(10)
    source = bind(IndexedDataset(data, output_signature=any_rows()), 4, pad=False)
    assert data.reads == []
    assert rows_of(source.open(0)) == data.reads == list(range(8))


def test_a_client_that_is_sent_its_slices_fetches_nothing():
    data = Logged(6)
    dataset = IndexedDataset(data, sampler=range(6), output_signature=any_rows(), num_workers=2)
    source = bind(dataset, 4, reads=False)
    read = chunks(source.open(0))
    assert [(chunk.count, chunk.leaves) for chunk in read] == [(4, None), (2, None)]
    assert all(chunk.order for chunk in read)
    assert data.reads == [] and source.pool is None


def test_only_rows_that_no_user_code_touches_are_repeatable():
    data = np.arange(4)
    assert rows_of(bind(IndexedDataset({"x": data}), 4, reads=False).open(0)) == [0, 1, 2, 3]
    for dataset in (
        IndexedDataset(data, transform=noisy),
        IndexedDataset(data, collate_fn=np.stack),
        IndexedDataset((data, Logged(4))),
    ):
        assert not bind(dataset, 4).repeatable


def test_collate_fn_gets_real_rows_only():
    calls = []

    def collate(examples):
        calls.append(examples)
        return np.array(examples)

    source = bind(IndexedDataset(range(9), collate_fn=collate), 4, [1, 3])
    assert [chunk.count for chunk in chunks(source.open(0))] == [2, 2, 0]
    assert calls == [[1, 3], [5, 7]]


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
    reader = bind(dataset, 2).open(0)
    assert rows_of(reader, 1) == [1, 1]
    with pytest.raises(ValueError, match=r"Row 2 has no column 'x'. Its columns are \['y'\]"):
        reader.read()


def test_fifty_million_rows_are_shuffled_without_storing_the_order():
    tracemalloc.start()
    try:
        source = bind(IndexedDataset(range(50_000_000), shuffle=True), 64)
        rows = rows_of(source.open(0), 3)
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
    source = bind(dataset, 4)
    reader = source.open(0)
    assert rows_of(reader, 1) == [0, 1, 2, 3]
    with pytest.raises(Fault, match=f"no good\nRaised in .*{where}.*row 6"):
        reader.read()
    source.close()


def test_stop_iteration_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match=r"StopIteration.\nRaised in transform, on row 0"):
        bind(IndexedDataset([1], transform=lambda example, rng: next(iter(()))), 1)


def test_any_number_of_workers_gives_the_same_batches_in_every_epoch():
    def epochs(num_workers):
        dataset = IndexedDataset(
            np.arange(100), shuffle=True, seed=0, transform=noisy, num_workers=num_workers
        )
        source = bind(dataset, 8, pad=False)
        found, pids = [], []
        for epoch in range(2):
            found.append([[leaf.tolist() for leaf in c.leaves] for c in chunks(source.open(epoch))])
            pids.append(set(source.pool.pids) if num_workers else set())
        source.close()
        assert pids[0] <= pids[1] and not any(map(psutil.pid_exists, pids[1]))
        return found

    expected = epochs(0)
    assert list(map(len, expected)) == [12, 12]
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


def test_a_wait_for_a_worker_is_reported_and_ended_by_close():
    def transform(example, rng):
        return time.sleep(600) if example == 2 else example

    source = bind(IndexedDataset(range(8), transform=transform, num_workers=1), 2)
    reader = source.open(0)
    reader.read()
    reader.timeout = 60
    threads = concurrent.futures.ThreadPoolExecutor(1)
    read = threads.submit(reader.read)
    deadline = time.monotonic() + 30
    while not reader.wait and time.monotonic() < deadline:
        time.sleep(0.01)
    assert reader.wait.kind == "worker" and "row 2, row 3" in reader.wait.what
    reader.close()
    assert isinstance(read.exception(30), concurrent.futures.CancelledError)
    source.close()
    threads.shutdown()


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
    source = bind(IndexedDataset(data, num_workers=1), 16)
    assert rows_of(source.open(0)) == values[7:300:3, 5:].tolist()
    (pid,) = source.pool.pids
    assert str(tmp_path / "x.npy") in [m.path for m in psutil.Process(pid).memory_maps()]
    source.close()


def test_the_source_needs_no_heavy_import():
    code = (
        "import sys, dtensor_input, dtensor_input.interop.hf_columns;"
        "dtensor_input.IndexedDataset([1], sampler=dtensor_input.RandomSampler([1]));"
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
