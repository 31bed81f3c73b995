"""Epochs, position, prefetch, errors and closing, read eagerly."""

import concurrent.futures
import itertools
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import InputError, StreamDataset, to_numpy
from dtensor_input.pipeline import run as pipeline
from tests.mesh.test_slices import Dataset, by_batch
from tests.support.forked import Process
from tests.support.oracle import ROOT, dtensor, rows_of, wait_until


def calling(function, dataset):
    """`dataset` with a Python function called on each row."""

    def call(row):
        function(int(row))
        return row

    return dataset.map(lambda i: tf.ensure_shape(tf.numpy_function(call, [i], tf.int64), []))


def prefetch_threads():
    return {t for t in threading.enumerate() if t.name == "dtensor-input-prefetch"}


def test_each_loop_is_the_next_epoch(mesh):
    dataset = by_batch(Dataset.range(8), mesh, 4)
    for epoch in range(30):
        assert dataset.epoch == epoch
        assert rows_of(dataset) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_iterators_are_independent(mesh):
    dataset = by_batch(Dataset.range(12), mesh, 4)
    first, second = iter(dataset), iter(dataset)
    assert rows_of([next(first), next(first), next(second)]) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [0, 1, 2, 3],
    ]
    assert (first.epoch, first.step, second.epoch, second.step) == (0, 2, 1, 1)


def test_get_next_and_optional(mesh):
    iterator = iter(by_batch(Dataset.range(8), mesh, 4))
    assert isinstance(iterator, tf.data.Iterator)
    assert iterator.element_spec == tf.TensorSpec([4], tf.int64)
    assert rows_of([iterator.get_next()]) == [[0, 1, 2, 3]]
    optional = iterator.get_next_as_optional()
    assert optional.has_value().numpy()
    assert rows_of([optional.get_value()]) == [[4, 5, 6, 7]]
    empty = iterator.get_next_as_optional()
    assert not empty.has_value()
    with pytest.raises(tf.errors.InvalidArgumentError):
        empty.get_value()
    with pytest.raises(tf.errors.OutOfRangeError):
        iterator.get_next()


def test_cardinality(mesh):
    assert by_batch(Dataset.range(9), mesh, 4).cardinality().numpy() == 2
    for source, expected, word in [
        (Dataset.range(4).repeat(), tf.data.INFINITE_CARDINALITY, "infinite"),
        (Dataset.range(4).filter(lambda _: True), tf.data.UNKNOWN_CARDINALITY, "unknown"),
    ]:
        dataset = by_batch(source, mesh, 4)
        assert dataset
        assert dataset.cardinality() == expected
        with pytest.raises(TypeError, match=word):
            len(dataset)


@pytest.mark.parametrize(("prefetch", "ahead"), [(0, 0), (3, 3), (None, 2), (tf.data.AUTOTUNE, 2)])
def test_prefetch_bounds_what_is_read_ahead(mesh, prefetch, ahead):
    seen = []
    source = calling(seen.append, Dataset.range(999))
    # tf.data fuses a last map with the batching, and then reads ahead by itself.
    iterator = iter(by_batch(source.take(999) if ahead else source, mesh, 4, prefetch=prefetch))
    next(iterator)
    wait_until(lambda: len(seen) >= 4 * (1 + ahead))
    time.sleep(0.2)
    assert (len(seen), iterator.step) == (4 * (1 + ahead), 1)


def test_an_error_arrives_as_it_is_after_the_good_batches(mesh):
    source = Dataset.from_tensor_slices([1.0] * 9 + [np.nan] * 9)
    dataset = by_batch(source.map(lambda x: tf.debugging.check_numerics(x, "my check")), mesh, 4)
    for _ in range(2):
        iterator = iter(dataset)
        batch = list(itertools.islice(iterator, 2))[1]
        for _ in range(2):
            with pytest.raises(tf.errors.InvalidArgumentError, match="my check"):
                next(iterator)
        assert tf.reduce_sum(batch).numpy() == 4


def test_everything_works_inside_default_mesh(mesh):
    source = Dataset.range(10).shuffle(10, seed=0)
    with dtensor.default_mesh(mesh):
        dataset = by_batch(source, mesh, 4, last_batch="pad", padding_values=0)
        assert len(dataset) == dataset.cardinality().numpy() == 3
        for _ in range(3):
            assert sum(tf.reduce_sum(batch).numpy() for batch, _ in dataset) == 45
        iterator = iter(dataset)
        assert iterator.get_next_as_optional().has_value()
        state, rest = iterator.state_dict(), to_numpy(list(iterator))
        iterator.load_state_dict(state)
        np.testing.assert_equal(to_numpy(list(iterator)), rest)


def test_close_and_dropping_stop_the_thread(mesh):
    others = prefetch_threads()
    with by_batch(Dataset.range(8).repeat(), mesh, 4) as dataset:
        for _ in range(5):
            kept = next(iter(dataset))
        wait_until(lambda: len(prefetch_threads() - others) == 1)
        iterator = iter(dataset)
    wait_until(lambda: prefetch_threads() <= others)
    assert rows_of([kept]) == [[0, 1, 2, 3]]
    with pytest.raises(InputError, match="closed"):
        next(iterator)
    with pytest.raises(InputError, match="closed"):
        iter(dataset)
    next(iter(by_batch(Dataset.range(8).repeat(), mesh, 4)))
    wait_until(lambda: prefetch_threads() <= others)


def test_timeout_leaves_a_slow_source_alone_and_the_log_names_it(mesh, monkeypatch, caplog):
    monkeypatch.setattr(pipeline, "STALL_LOG_SECONDS", 0.1)
    slow = calling(lambda _: time.sleep(0.1), Dataset.range(4))
    iterator = iter(by_batch(slow, mesh, 4, timeout=0.1, prefetch=0))
    assert rows_of(iterator) == [[0, 1, 2, 3]]
    assert "step 0 of epoch 0 has been waiting" in caplog.text
    assert "for the source" in caplog.text
    stats = iterator.stats()
    assert (stats["steps"], stats["rows"], list(stats["waited_for"])) == (1, 4, ["source"])
    assert stats["wait_ms"]["p50"] >= 400
    assert 0.4 <= stats["wait_seconds"] <= stats["seconds"]
    assert stats["rows_per_second"] == 4 / stats["seconds"]
    assert stats["wait_fraction"] == stats["wait_seconds"] / stats["seconds"]


def test_ctrl_c_in_a_read_loses_nothing(mesh):
    release = threading.Event()

    def interrupt(row):
        if row == 0:
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(30)

    iterator = iter(by_batch(calling(interrupt, Dataset.range(8)), mesh, 4, prefetch=0))
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    release.set()
    assert rows_of(iterator) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("ending", ["close", "leave"])
def test_leaving_an_endless_source_exits_cleanly(ending, tmp_path):
    script = """
import itertools, sys, time
import tensorflow as tf
import dtensor_input

def rows():
    for row in itertools.count():
        time.sleep(0.002)
        yield row

mesh = dtensor_input.testing.cpu_mesh(batch=4)
source = tf.data.Dataset.from_generator(rows, output_signature=tf.TensorSpec([], tf.int32))
dataset = dtensor_input.DTensorDataset(
    source.prefetch(50), mesh=mesh, global_batch_size=8, batch_dim="batch"
)
iterator = iter(dataset)
step = tf.function(lambda it: tf.reduce_sum(next(it)))
for _ in range(5):
    next(iterator), step(iterator)
if sys.argv[1] == "close":
    dataset.close()
print("leaving", flush=True)
"""
    log = tmp_path / "log"
    with Process(["-c", script, ending], log) as process:
        wait_until(lambda: "leaving" in log.read_text(), 120)
        assert process.wait(5) == 0, log.read_text()


def test_first_use_from_two_threads(tmp_path):
    script = """
import tensorflow as tf
import dtensor_input as di

options = {"mesh": di.testing.cpu_mesh(batch=2), "global_batch_size": 4, "batch_dim": "batch"}
for dtype in ("int64", "int32", "uint8", "int16", "float32", "float64"):
    rows = tf.data.Dataset.range(8).map(lambda row: tf.cast(row, dtype))
    both = [di.DTensorDataset(rows, **options) for _ in range(2)]
    found = [[batch.tolist() for batch in di.to_numpy(pair)] for pair in zip(*both)]
    assert found == [[[0, 1, 2, 3]] * 2, [[4, 5, 6, 7]] * 2]
"""
    with Process(["-c", script], tmp_path / "log") as process:
        assert process.wait(120) == 0, (tmp_path / "log").read_text()


def test_threads_may_share_an_iterator(mesh):
    iterator = iter(by_batch(Dataset.range(400), mesh, 4, prefetch=0))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        taken = list(pool.map(list, [iterator] * 3, timeout=60))
    assert sorted(rows_of(itertools.chain(*taken))) == np.arange(400).reshape(-1, 4).tolist()


@pytest.mark.parametrize("kind", ["tf.data", "stream"])
def test_skipping_by_reading(mesh, kind):
    source = Dataset.range(24) if kind == "tf.data" else StreamDataset([range(24)])
    iterator, loaded = (iter(by_batch(source, mesh, 4)) for _ in range(2))
    next(iterator)
    iterator.skip(0)
    iterator.skip(3)
    loaded.load_state_dict(iterator.state_dict())
    assert rows_of([next(iterator), next(loaded)]) == [[16, 17, 18, 19]] * 2
    with pytest.raises(TypeError, match="needs an IndexedDataset"):
        iterator.origins()
    with pytest.raises(ValueError, match="steps must be at least 0"):
        iterator.skip(-1)
    iterator.skip(99)
    assert (iterator.step, list(iterator)) == (6, [])


def test_stats_after_a_reset_cover_only_what_follows(mesh):
    slow_start = calling(lambda row: time.sleep(0.1 * (row == 0)), Dataset.range(20))
    iterator = iter(by_batch(slow_start, mesh, 4, prefetch=0))
    next(iterator), next(iterator)
    began, first = time.perf_counter(), iterator.stats(reset=True)
    assert (first["steps"], first["wait_seconds"] >= 0.1) == (2, True)
    assert iterator.stats()["waited_for"] == {}
    list(iterator)
    rest = iterator.stats(reset=True)
    assert (rest["steps"], rest["rows"]) == (3, 12)
    assert rest["wait_ms"]["max"] / 1e3 <= rest["seconds"] <= time.perf_counter() - began
    assert (iterator.stats()["steps"], iterator.stats()["seconds"]) == (0, 0)


def test_import_leaves_tensorflow_alone():
    script = """
import sys, dtensor_input
assert "tensorflow" not in sys.modules
for name in dtensor_input.__all__:
    getattr(dtensor_input, name)
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=120).returncode == 0
