"""One client on four simulated GPUs, with the one host device that plain `create_mesh` leaves."""

import functools
import gc
import json
import logging
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import dtensor_input as di
from tests.cluster.checks import Dataset, assert_steps, by_batch
from tests.graph.loops import total
from tests.support import simulated_gpu
from tests.support.clients import on_clients
from tests.support.oracle import assert_holds, dtensor, layout, number, wait_until, write_records

read = tf.function(lambda iterator: next(iterator))
IDS = np.arange(24, dtype=np.int32)


@functools.cache
def gpus():
    mesh = dtensor.create_mesh({"batch": 2, "model": 2}, device_type="GPU")
    assert len(tf.config.list_logical_devices("CPU")) == 1
    return mesh


def ids(size=4, **options):
    return by_batch(Dataset.from_tensor_slices(IDS), gpus(), size, **options)


def shuffled(dataset):
    # Its seeds are computed with kernels that the simulated GPUs lack.
    with tf.device("CPU:0"):
        return dataset.shuffle(24, seed=0)


def rows_of(batches):
    return [row for batch in batches for row in di.to_numpy(batch).tolist()]


def copies():
    return simulated_gpu.counter("copies")


def case_layouts_and_dtypes(_):
    whole = np.arange(64).reshape(16, 4)
    names = "bool uint8 int16 int32 int64 uint32 float16 float32 float64 complex64"
    data = {name: (whole % 61).astype(name) for name in names.split()}
    data["text"] = np.char.encode(whole.astype(str)).astype(object)
    data["more text"] = data["text"]
    specs = [("batch", "model"), ("model", "batch"), (None, "model"), ("batch", None), (None, None)]
    layouts = {name: layout(gpus(), *specs[i % 5]) for i, name in enumerate(data)}
    source = Dataset.from_tensor_slices(data)
    dataset = di.DTensorDataset(source, mesh=gpus(), global_batch_size=4, layouts=layouts)
    assert_steps(dataset, data, 4)
    iterator = iter(dataset)
    twice = tf.function(lambda it: (next(it), next(it)))(iterator)
    for step, batch in enumerate([*twice, next(iterator)]):
        for name, leaf in batch.items():
            assert dtensor.fetch_layout(leaf) == layouts[name]
            assert_holds(leaf, data[name][4 * step : 4 * step + 4])


def case_padding_and_masks(_):
    source = Dataset.range(1, 7).map(lambda n: (tf.range(n), tf.strings.as_string(tf.range(n))))
    options = {"layouts": (layout(gpus(), "batch", "model"),) * 2, "padding_values": (-1, "")}
    dataset = by_batch(source, gpus(), 4, last_batch="pad", **options)
    for way in (next, read):
        iterator = iter(dataset)
        for lengths, width in [([1, 2, 3, 4], 4), ([5, 6, 0, 0], 6)]:
            (tokens, words), mask = way(iterator)
            expected = np.where(np.arange(width) < np.c_[lengths], np.arange(width), -1)
            assert_holds(tokens, expected)
            assert_holds(words, np.where(expected < 0, b"", expected.astype("S")).astype(object))
            assert_holds(mask, np.array(lengths) > 0)
            assert way is read or words.shape == tokens.shape == (4, width)
        assert next(iterator, None) is None


def case_loops_and_branches(_):
    @tf.function
    def some(iterator, steps):
        result = next(iterator)
        for _ in tf.range(steps - 2):
            result += next(iterator)
        if steps > 2:
            result += next(iterator)
        return result

    @tf.function
    def branch_in_a_loop(iterator):
        for step in tf.range(3):
            if step != 1:
                next(iterator)

    @tf.function
    def read_after_a_branch(iterator):
        batch = next(iterator)
        if tf.size(batch) > 2:
            batch = next(iterator)
        return batch, next(iterator)

    dataset, steps = ids(), IDS.reshape(6, 4)
    for _ in range(2):
        assert_holds(total(iter(dataset)), steps.sum(0))
        iterator = iter(dataset)
        assert_holds(some(iterator, tf.constant(3)), steps[:3].sum(0))
        assert_holds(next(iterator), steps[3])
        for function in (branch_in_a_loop, read_after_a_branch):
            with pytest.raises(TypeError, match="Read before the branch"):
                function(iterator)
        assert_holds(some(iterator, tf.constant(2)), steps[4])
        with pytest.raises(tf.errors.OutOfRangeError):
            some(iterator, tf.constant(4))

    def fails(row, _):
        if row == 9:
            raise tf.errors.OutOfRangeError(None, None, "no such row")
        return row

    with pytest.raises(tf.errors.UnknownError, match="no such row"):
        total(iter(by_batch(di.IndexedDataset(IDS, transform=fails), gpus(), 4)))
    with dtensor.default_mesh(gpus()):
        assert_holds(total(iter(dataset)), steps.sum(0))


def case_every_source_resumes(client):
    files = Dataset.from_tensor_slices(write_records(client.folder, [5, 7]))
    records = files.interleave(tf.data.TFRecordDataset, 1).map(number)
    np.arange(48, dtype=np.uint16).tofile(client.folder / "tokens.bin")
    tokens = di.read_tokens(client.folder / "tokens.bin", "uint16", cache_dir=client.folder / "c")
    packed = di.IndexedDataset(di.pack(tokens, 4), columns="tokens")
    halves = {"a": di.IndexedDataset(IDS[:6]), "b": di.IndexedDataset(IDS[6:12])}
    for source, expected in [
        (shuffled(records), range(12)),
        (lambda _: Dataset.range(12), range(12)),
        (di.IndexedDataset(IDS[:12], shuffle=True, seed=0, num_workers=1), range(12)),
        (
            di.IndexedDataset(IDS[:12], tf_transform=lambda row, _: tf.cast(row, "float32") * 2),
            IDS[::2],
        ),
        (
            di.IndexedDataset(IDS[:12], transform=lambda row, _: (tf.constant(2.0) * row).numpy()),
            IDS[::2],
        ),
        (di.StreamDataset([range(5), range(5, 12)]), range(12)),
        (packed, range(48)),
        (di.MixedDataset(halves, {"a": 1, "b": 1}, seed=0, length=12), range(12)),
    ]:
        with by_batch(source, gpus(), 4) as dataset:
            iterator = iter(dataset)
            first = [tf.nest.flatten(read(iterator))[0]]
            state = json.loads(json.dumps(iterator.state_dict()))
            rest = rows_of(tf.nest.flatten(batch)[0] for batch in iterator)
            assert sorted(np.ravel(rows_of(first) + rest)) == list(expected)
            iterator.load_state_dict(state)
            assert rows_of(tf.nest.flatten(batch)[0] for batch in iterator) == rest
            dataset.load_state_dict(dataset.state_dict())
            assert len(list(dataset)) == 3


def case_both_service_modes(_):
    dispatcher = tf.data.experimental.service.DispatchServer()
    host = dtensor.create_mesh({"batch": 1}, devices=["CPU:0"])
    for mesh, sharding in [(gpus(), "static"), (gpus(), "dynamic"), (host, "static")]:
        config = di.TFDataServiceConfig(dispatcher.target, "job", sharding=sharding)
        source = shuffled(Dataset.range(12))
        with by_batch(source, mesh, 4, tf_data_service_config=config) as dataset:
            for _ in range(2):
                assert sorted(rows_of(dataset)) == list(range(12))


def case_checkpoints(client):
    source = shuffled(Dataset.range(24))
    first, second = (iter(by_batch(source, gpus(), 4)) for _ in range(2))
    next(first), read(first)
    path = tf.train.Checkpoint(data=first).save(client.folder / "checkpoint")
    tf.train.Checkpoint(data=second).restore(path).assert_consumed()
    assert second.step == 2
    assert rows_of(second) == rows_of(first)


def case_batches_are_copied_ahead_and_no_further(_):
    data = np.zeros((64, 1 << 16), np.float32)
    slice_bytes = data[:2].nbytes

    def held():
        return tf.config.experimental.get_memory_info("GPU:3")["current"] // slice_bytes

    for source in (di.IndexedDataset(data), Dataset.from_tensor_slices(data)):
        for prefetch, ahead in [(0, 0), (1, 1), (None, 2), (8, 2)]:
            gc.collect()
            before, by_loop = copies(), simulated_gpu.counter("copies_by_main_thread")
            with by_batch(source, gpus(), 4, prefetch=prefetch) as dataset:
                iterator = iter(dataset)
                for _ in range(3):
                    batch = next(iterator)
                wait_until(lambda: copies() - before >= 4 * (3 + ahead))  # noqa: B023
                time.sleep(0.05)
                assert (copies() - before, held()) == (4 * (3 + ahead), 1 + ahead)
                assert simulated_gpu.counter("copies_by_main_thread") == by_loop
            del batch
            wait_until(lambda: held() == 0)


def case_a_copied_batch_needs_no_more_copies(_):
    before, iterator = copies(), iter(ids())
    wait_until(lambda: copies() == before + 8)
    time.sleep(0.05)
    with simulated_gpu.copies_held():
        batches = [next(iterator), next(iterator)]
        # All devices at once, and without the GIL.
        wait_until(lambda: simulated_gpu.counter("copies_under_way") == 4)
    assert rows_of([*batches, *iterator]) == IDS.tolist()


def case_slow_copies_show_in_the_stats_and_the_log(_):
    lines, logged = [], threading.Event()

    def note(record):
        lines.append(record.getMessage())
        logged.set()

    def hold():
        with simulated_gpu.copies_held():
            holding.set()
            logged.wait(30)

    holding = threading.Event()
    threading.Thread(target=hold).start()
    assert holding.wait(30)
    logging.getLogger("absl").addFilter(note)
    iterator = iter(by_batch(di.IndexedDataset(IDS), gpus(), 4, timeout=2))
    assert rows_of(iterator) == IDS.tolist()
    logging.getLogger("absl").removeFilter(note)
    assert "for the copy to the devices" in lines[0]
    assert next(iter(iterator.stats()["waited_for"])) == "devices"
    assert iterator.stats()["wait_seconds"] >= 1

    with simulated_gpu.copies_held(), pytest.raises(di.InputError, match="copy to the devices"):
        next(iter(ids(timeout=0.2)))


def case_skipping_copies_nothing_that_it_passes(_):
    many = np.arange(400, dtype=np.int32)
    for source in (Dataset.from_tensor_slices(many), di.IndexedDataset(many)):
        wait_until(lambda: not simulated_gpu.counter("copies_under_way"))
        before, iterator = copies(), iter(by_batch(source, gpus(), 4))
        next(iterator)
        iterator.skip(90)
        assert_holds(next(iterator), many[364:368])
        assert copies() - before < 4 * 10
    assert [origin.index for origin in iterator.origins()] == [364, 365, 366, 367]


test_on_gpus = on_clients(__name__, 1, SIMULATED_GPUS="4")
