"""Cases for two clients."""

import itertools
import json
import re
import time
import warnings

import grpc
import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import (
    DistributedSampler,
    DTensorDataset,
    IndexedDataset,
    InputError,
    StreamDataset,
    to_numpy,
)
from dtensor_input.cluster import store, transport
from tests.cluster.checks import (
    Dataset,
    assert_decoded_once,
    assert_steps,
    batches,
    by_batch,
    counted,
    every_row_once,
    real_rows,
    records,
    service,
    whole,
)
from tests.graph.loops import sum_of_two
from tests.support.oracle import assert_holds, dtensor, layout, number, with_policy, write_records


def case_the_global_batches_of_one_client(client):
    dataset = by_batch(Dataset.range(16), client.mesh(batch=4), 8)
    assert len(dataset) == 2
    assert batches(client, dataset) == [list(range(8)), list(range(8, 16))]


def case_every_shape_of_mesh(client):
    data = np.arange(24 * 4 * 2).reshape(24, 4, 2), np.arange(24).astype(bytes).astype(object)
    for dims, grid, rows in [
        ({"batch": 2, "model": 2}, ("batch", "model", None), "batch"),
        ({"model": 2, "batch": 2}, ("batch", None, "model"), "batch"),
        ({"model": 2, "batch": 4}, ("model", "batch", None), "batch"),
        ({"model": 4}, (None, "model", None), None),
    ]:
        mesh = client.mesh(**dims)
        layouts = layout(mesh, *grid), layout(mesh, rows)
        for source in (Dataset.from_tensor_slices(data), IndexedDataset(data)):
            dataset = DTensorDataset(source, mesh=mesh, global_batch_size=8, layouts=layouts)
            assert_steps(dataset, data, 8)
            np.testing.assert_equal(to_numpy(next(iter(dataset))), (data[0][:8], data[1][:8]))


def case_devices_dealt_out_in_turn(client):
    devices = [f"/job:worker/replica:0/task:{client.id}/device:CPU:{i}" for i in range(2)]
    mesh = dtensor.Mesh(["batch"], np.arange(4), [client.id, client.id + 2], devices, "dealt")
    assert_steps(by_batch(Dataset.range(16), mesh, 8), np.arange(16), 8)


def case_a_split_replica_gets_exact_bytes(client):
    mesh = client.mesh(model=2, batch=1)
    awkward = np.array([-0.0, 1e-45, np.nan, 1.0], np.float32)
    large = np.arange(4 * (transport.PIECE_BYTES // 32 + 9), dtype=np.uint64).reshape(4, -1) << 20
    source = Dataset.from_tensor_slices((awkward, large, [b"", b"\0", b"a", b"b\0"]))
    (batch,) = by_batch(source, mesh, 4)
    floats, integers, strings = (dtensor.unpack(leaf)[0].numpy() for leaf in batch)
    assert floats.tobytes() == awkward.tobytes()
    assert np.array_equal(integers, large)
    assert strings.tolist() == [b"", b"\0", b"a", b"b\0"]


def case_one_file(client):
    mesh = client.mesh(batch=2)
    dataset = by_batch(records(client, [100]), mesh, 10)
    assert batches(client, dataset) == np.arange(100).reshape(10, 10).tolist()
    assert real_rows(client, by_batch(records(client, [1]), mesh, 10, last_batch="pad")) == [[0]]


def case_uneven_files_end_together(client):
    mesh = client.mesh(batch=2)
    for counts in ([12, 4], [0, 7]):
        dataset = by_batch(records(client, counts), mesh, 4, last_batch="pad")
        assert "policy FILE" in dataset.describe()
        every_row_once(client, dataset, sum(counts))
    with pytest.warns(UserWarning, match=r'client 0 still has a full share.*"pad"'):
        steps = list(by_batch(records(client, [12, 4]), mesh, 4))
    assert batches(client, steps) == [[0, 1, 12, 13], [2, 3, 14, 15]]


def case_a_graph_loop_with_collectives(client):
    dataset = by_batch(records(client, [9, 2]), client.mesh(batch=4), 4, last_batch="pad")

    @tf.function
    def total(iterator):
        result = 0.0
        for rows, mask in iterator:
            result += tf.reduce_sum(tf.cast(rows + 1, tf.float32) * tf.cast(mask, tf.float32))
        return result

    step = tf.function(lambda it: tf.reduce_sum(next(it)[0]))
    for _ in range(3):
        iterator = iter(dataset)
        with pytest.raises(tf.errors.OutOfRangeError):
            for _ in range(6):
                step(iterator)
        assert total(iter(dataset)).numpy() == 66

    # After the loop above, which would otherwise risk the same clash.
    iterator = iter(by_batch(Dataset.range(8), client.mesh(batch=4), 4))
    with pytest.raises(tf.errors.InvalidArgumentError, match="by chance given two loops one name"):
        tf.function(lambda it: sum_of_two("taken", lambda: next(it)))(iterator)
    assert batches(client, iterator) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def case_padded_shapes_are_agreed(client):
    def make(context):
        lengths = [[3, 5], [9, 2, 1]][context.input_pipeline_id]
        return Dataset.from_tensor_slices(lengths).map(lambda n: tf.ones([n], tf.int32))

    mesh = client.mesh(batch=2)
    (first, _), (second, _) = by_batch(make, mesh, 4, padding_values=0, last_batch="pad")
    assert first.shape == (4, 9)
    assert_holds(first, np.arange(9) < np.c_[[3, 5, 9, 2]])
    assert_holds(second, [[0], [0], [1], [0]])
    unpadded = by_batch(
        lambda c: Dataset.from_tensors(2 + c.input_pipeline_id).map(tf.range), mesh, 2
    )
    with pytest.raises(InputError, match="padding_values"):
        list(unpadded)


def case_files_that_the_user_has_divided_or_cut(client):
    mesh = client.mesh(batch=2)
    paths = client.once(lambda: write_records(client.folder, [1] * 8))
    half = tf.data.TFRecordDataset(paths[client.id :: 2]).map(number)
    with pytest.raises(InputError, match=r"disagree on files.*client 1.*OFF"):
        next(iter(by_batch(half, mesh, 2)))
    every_row_once(client, by_batch(with_policy(half, "OFF"), mesh, 2, last_batch="pad"), 8)
    files = tf.data.TFRecordDataset(paths).map(number)
    assert batches(client, by_batch(files.take(2), mesh, 2)) == [[0, 1]]
    assert batches(client, by_batch(files.skip(2), mesh, 2)) == [[2, 3], [4, 5], [6, 7]]
    with pytest.raises(ValueError, match=r"FILE cannot divide.*take after the file list"):
        by_batch(with_policy(files.take(2), "FILE"), mesh, 2)
    with pytest.raises(InputError, match=r"order of the rows.*OFF"):
        next(iter(by_batch(files.shard(2, client.id), mesh, 2)))


def case_auto_chooses_by_the_number_of_files(client):
    mesh = client.mesh(batch=2)
    for count, policy in [(3, "DATA: 3 files would fall unevenly"), (4, "FILE"), (17, "FILE")]:
        assert f"policy {policy}" in by_batch(records(client, [1] * count), mesh, 2).describe()
    asked = with_policy(records(client, [2] * 3), "FILE")
    assert real_rows(client, by_batch(asked, mesh, 4, last_batch="pad")) == [[0, 1, 2, 3], [4, 5]]


def case_stages_that_tensorflow_does_not_divide_by_file(client):
    mesh, rows = client.mesh(batch=2), records(client, [7, 5])

    def bucketed(drop):
        lists = rows.map(lambda i: tf.fill([i % 2 + 1], i))
        buckets = lists.bucket_by_sequence_length(tf.size, [2], [2, 2], drop_remainder=drop)
        return buckets.unbatch().map(lambda row: row[0])

    for source, policy in [
        (rows.ignore_errors(), "FILE"),
        (bucketed(False), "FILE"),
        (bucketed(True), "DATA: each row group's batching would drop"),
        (rows.window(2, 1).flat_map(lambda w: w.batch(2)).map(lambda w: w[0]), "DATA: .* window"),
    ]:
        dataset = by_batch(source, mesh, 4, last_batch="pad")
        assert re.search(f"policy {policy}", dataset.describe())
        every_row_once(client, dataset, 12)


def case_unseeded_shuffles_give_each_row_once(client):
    mesh = client.mesh(batch=2)
    client.once(lambda: write_records(client.folder, [2] * 12))
    client.once(lambda: [(client.folder / f"{i}.txt").write_text(str(i)) for i in range(24)])
    keys = tf.lookup.KeyValueTensorInitializer(np.arange(24), np.arange(24)[::-1])
    table = tf.lookup.StaticHashTable(keys, -1)
    for source in [
        Dataset.from_tensor_slices(np.arange(24)).shuffle(24),
        Dataset.list_files(str(client.folder / "*.txt")).map(tf.io.read_file).map(number),
        Dataset.list_files(str(client.folder / "*.tfrecord"))
        .interleave(tf.data.TFRecordDataset)
        .map(number),
        Dataset.range(24).map(table.lookup).cache().shuffle(24),
        Dataset.sample_from_datasets([Dataset.range(9).shuffle(9), Dataset.range(9, 24)]),
    ]:
        dataset = by_batch(source, mesh, 4, last_batch="pad")
        orders = [every_row_once(client, dataset, 24) for _ in range(3)]
        assert orders[0] != orders[1] or orders[1] != orders[2]


def case_a_shuffle_that_cannot_be_seeded_is_named(client):
    offset = tf.Variable(0, dtype=tf.int64)
    with pytest.raises(ValueError, match=r"shuffle \(Shuffle < Range\) has no seed.*variable"):
        by_batch(Dataset.range(8).shuffle(8).map(lambda i: i + offset), client.mesh(batch=2), 4)


def case_a_cache_keeps_working_and_holds_only_its_own_rows(client):
    mesh, calls = client.mesh(batch=2), []
    source = counted(records(client, [4, 4]), calls).cache()
    assert len(list(source)) == 8
    calls.clear()
    dataset = by_batch(source, mesh, 4, last_batch="pad")
    for _ in range(2):
        every_row_once(client, dataset, 8)
    assert len(calls) == 4


def case_a_seeded_shuffle_keeps_its_order_with_and_without_the_service(client):
    mesh, plain = client.mesh(batch=2, model=2), Dataset.range(16).shuffle(16, seed=4)
    expected = [[batch.numpy().tolist() for batch in plain.batch(4)] for _ in range(3)]
    for options in ({}, service(client)):
        with by_batch(Dataset.range(16).shuffle(16, seed=4), mesh, 4, **options) as dataset:
            assert [batches(client, dataset) for _ in range(3)] == expected


def case_another_order_under_data_raises_before_its_batch(client):
    mesh = client.mesh(batch=2)
    order = np.arange(12) if client.id == 0 else np.r_[0:8, 9, 8, 10, 11]
    iterator = iter(by_batch(Dataset.from_tensor_slices((order, np.ones(12))), mesh, 4))
    assert len(list(itertools.islice(iterator, 2))) == 2
    with pytest.raises(InputError, match=r"step 2: element\[0\] differs .* client 1"):
        next(iterator)
    with pytest.raises(tf.errors.OpError, match="order of the rows"):
        tf.function(lambda it: next(it))(iterator)


def case_other_differences_are_named(client):
    mesh, rows, other = client.mesh(batch=2, model=2), Dataset.range(16), client.id == 1
    pairs = rows.map(lambda i: [i, i]).map(lambda *pair: tf.stack(pair))
    for what, dataset in [
        ("global_batch_size: client 0 has 4, client 1 has 8", by_batch(rows, mesh, 4 + 4 * other)),
        (
            "element spec.*int32",
            by_batch(Dataset.range(16, output_type=[tf.int64, tf.int32][other]), mesh, 4),
        ),
        (
            "layouts.*model",
            by_batch(pairs, mesh, 4, layouts=layout(mesh, "batch", [None, "model"][other])),
        ),
        ("last_batch", by_batch(rows, mesh, 4, last_batch=["drop", "pad"][other])),
        ("length", by_batch(Dataset.range(16 + other), mesh, 4)),
    ]:
        with pytest.raises(InputError, match=f"disagree on (the )?{what}"):
            next(iter(dataset))
    dataset = by_batch(rows, mesh, 4)
    dataset.set_epoch(client.id)
    with pytest.raises(InputError, match="disagree on epoch"):
        next(iter(dataset))


def case_a_failing_pipeline_raises_on_both(client):
    def make(context):
        rows = Dataset.from_tensor_slices([1.0] * 4 + [np.nan if client.id else 1.0] * 4)
        return rows.map(lambda x: tf.debugging.check_numerics(x, "my check"))

    iterator = iter(by_batch(make, client.mesh(batch=2), 4))
    assert len(list(itertools.islice(iterator, 2))) == 2
    error, message = (tf.errors.InvalidArgumentError, "") if client.id else (InputError, "client 1")
    with pytest.raises(error, match=f"(?s){message}.*my check"):
        next(iterator)


def case_a_client_that_leaves_early(client):
    iterator = iter(by_batch(Dataset.range(99), client.mesh(batch=2), 2))
    next(iterator)
    if client.id:
        iterator.close()
    else:
        with pytest.raises(InputError, match="Client 1 closed its iterator at step 1"):
            list(iterator)


def case_timeout_runs_only_in_a_read(client):
    dataset = by_batch(Dataset.range(99), client.mesh(batch=2), 2, timeout=1, prefetch=1)
    client.gather(None)
    iterator = iter(dataset)
    time.sleep(1.5)
    next(iterator)
    if client.id == 0:
        with pytest.raises(InputError, match=r"timeout=1 s of waiting for client 1.*alive"):
            list(iterator)
    client.gather(None)


def case_stats_name_the_slow_client(client):
    def make(context):
        slow = lambda: (time.sleep(0.05 * client.id) or row for row in range(6))  # noqa: E731
        return Dataset.from_generator(slow, output_signature=tf.TensorSpec([], tf.int32))

    iterator = iter(by_batch(make, client.mesh(batch=2), 2))
    assert len(list(iterator)) == 6
    assert next(iter(iterator.stats()["waited_for"])) == ["client 1", "source"][client.id]


def case_each_row_is_decoded_once(client):
    assert_decoded_once(client)


def case_two_datasets_through_the_service_at_once(client):
    mesh = client.mesh(batch=2)
    with (
        by_batch(Dataset.range(8), mesh, 4, **service(client)) as low,
        by_batch(Dataset.range(100, 108), mesh, 4, **service(client)) as high,
    ):
        for _ in range(2):
            steps = [tensor for pair in zip(low, high, strict=True) for tensor in pair]
            assert [step[0] for step in batches(client, steps)] == [0, 100, 4, 104]


def case_iterators_that_start_together_do_not_wait_for_each_other(client):
    """Their threads reach each exchange in another order on each client."""
    sources = [Dataset.range(8), Dataset.range(8), IndexedDataset(np.arange(8))]
    for dims in ({"batch": 2}, {"model": 2, "batch": 2}):
        datasets = [by_batch(source, client.mesh(**dims), 8) for source in sources * 2]
        for _ in range(15):
            (steps,) = zip(*datasets, strict=True)
            assert batches(client, steps) == [list(range(8))] * len(datasets)


def case_dynamic_sharding_over_epochs(client):
    source = Dataset.range(101).shuffle(4)
    for dims in ({"batch": 2}, {"model": 2, "batch": 2}):
        options = service(client, sharding="dynamic")
        with by_batch(source, client.mesh(**dims), 8, last_batch="pad", **options) as dataset:
            for _ in range(3):
                every_row_once(client, dataset, 101)
    with (
        warnings.catch_warnings(action="ignore"),
        by_batch(source, client.mesh(batch=2), 8, **options) as dataset,
    ):
        rows = [row for step in batches(client, dataset) for row in step]
    assert len(rows) == len(set(rows))


def case_dynamic_sharding_of_shuffled_files(client):
    paths = client.once(lambda: write_records(client.folder, [3] * 4))
    source = Dataset.list_files(paths, seed=1).interleave(tf.data.TFRecordDataset).map(number)
    options = service(client, sharding="dynamic")
    with by_batch(source, client.mesh(batch=2), 4, last_batch="pad", **options) as dataset:
        for _ in range(2):
            every_row_once(client, dataset, 12)
    grouped = source.group_by_window(lambda i: i % 2, lambda _, rows: rows, 2)
    with pytest.raises(ValueError, match="shuffle that comes before group_by_window"):
        by_batch(grouped, client.mesh(batch=2), 4, **options)


class Logged:
    def __init__(self, size):
        self.size, self.fetched = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.fetched.append(int(index))
        return index


def case_an_indexed_client_fetches_only_its_share(client):
    data = Logged(21)
    signature = tf.TensorSpec([None], tf.int64)
    source = IndexedDataset(data, shuffle=True, output_signature=signature)
    steps = list(by_batch(source, client.mesh(batch=2), 4, last_batch="pad"))
    every_row_once(client, steps, 21)
    fetched = client.gather(data.fetched)
    assert sorted(fetched[0] + fetched[1]) == list(range(21))


def case_a_random_collator_gives_equal_copies(client):
    source = IndexedDataset(
        range(8), collate_fn=lambda rows: np.random.default_rng().random(len(rows))
    )
    assert len(whole(client, by_batch(source, client.mesh(model=2, batch=2), 4))) == 2


def case_a_sampler_per_rank_is_caught(client):
    source = IndexedDataset(np.arange(16), sampler=DistributedSampler(range(16), 2, client.id))
    with pytest.raises(InputError, match="clients disagree"):
        next(iter(by_batch(source, client.mesh(batch=2), 4)))


def streams():
    return StreamDataset([range(0, 9), range(9, 12), range(12, 23)])


def case_streams(client):
    for dims in ({"batch": 2}, {"model": 2, "batch": 2}):
        every_row_once(client, by_batch(streams(), client.mesh(**dims), 4, last_batch="pad"), 23)


def case_checkpoints_bring_each_client_its_own_state(client):
    files = lambda: records(client, [13, 10]).shuffle(5, seed=1)  # noqa: E731
    for number_, (dims, make, options) in enumerate([
        ({"batch": 2}, files, {}),
        ({"batch": 2}, files, service(client)),
        ({"model": 2, "batch": 2}, files, {}),
        ({"batch": 2}, lambda: Dataset.range(23).shuffle(23, seed=1), {}),
        ({"batch": 2}, streams, {}),
        ({"model": 2, "batch": 2}, streams, {}),
        ({"batch": 2}, lambda: IndexedDataset(np.arange(23), shuffle=True), {}),
    ]):  # fmt: skip
        mesh = client.mesh(**dims)
        weight = dtensor.DVariable(dtensor.copy_to_mesh(tf.constant(1.0), layout(mesh)))
        with by_batch(make(), mesh, 4, last_batch="pad", **options) as dataset:
            iterator = iter(dataset)
            next(iterator), next(iterator)
            prefix = str(client.folder / f"save-{number_}")
            with dtensor.default_mesh(mesh):
                tf.train.Checkpoint(weight=weight, input=iterator).write(prefix)
            expected = real_rows(client, iterator), real_rows(client, dataset)
        with by_batch(make(), mesh, 4, last_batch="pad", **options) as dataset:
            with dtensor.default_mesh(mesh):
                tf.train.Checkpoint(weight=weight, input=dataset).read(prefix).assert_consumed()
            assert (real_rows(client, dataset), real_rows(client, dataset)) == expected


def case_an_unseeded_shuffle_resumes_with_its_later_passes(client):
    def make(options):
        source = Dataset.range(12).shuffle(12).repeat(3)
        return by_batch(source, client.mesh(batch=2), 4, **options)

    for options in ({}, service(client)):
        with make(options) as dataset:
            iterator = iter(dataset)
            next(iterator)
            state, rest = (
                iterator.state_dict(),
                (batches(client, iterator), batches(client, dataset)),
            )
        with make(options) as dataset:
            dataset.load_state_dict(state)
            assert (batches(client, dataset), batches(client, dataset)) == rest


def case_cache_files_and_dropped_remainders(client):
    mesh = client.mesh(batch=2)
    for name, rows in [("data", Dataset.range(24)), ("file", records(client, [12, 12]))]:
        dataset = by_batch(rows.cache(str(client.folder / name)), mesh, 4, last_batch="pad")
        for _ in range(2):
            every_row_once(client, dataset, 24)
    batched = rows.batch(8, drop_remainder=True)
    every_row_once(
        client, by_batch(batched, mesh, 8, dataset_already_batched=True, last_batch="pad"), 24
    )


def case_states_of_other_groups_and_positions_are_refused(client):
    dataset = by_batch(records(client, [8, 8]), client.mesh(batch=2), 4)
    iterator = iter(dataset)
    states = [iterator.state_dict(), (next(iterator), iterator.state_dict())[1]]
    with pytest.raises(ValueError, match="another batch size or row group"):
        iterator.load_state_dict(client.gather(states[1])[1 - client.id])
    assert len(list(iterator)) == 3
    dataset.load_state_dict(states[client.id])
    with pytest.raises(InputError, match="disagree on step"):
        next(iter(dataset))


def case_save_for_another_number_of_clients(client):
    source = IndexedDataset(np.arange(240), shuffle=True)
    iterator = iter(by_batch(source, client.mesh(batch=2), 12))
    for _ in range(7):
        next(iterator)
    state, other = client.gather(json.dumps(iterator.state_dict()))
    assert state == other
    assert len(state) < 1000
    rest = batches(client, iterator)
    client.once(
        lambda: (client.folder.parent / "elastic.json").write_text(json.dumps([state, rest]))
    )


def case_our_port_is_private(client):
    address = store.peek(f"address/{client.id}")
    assert address.startswith("127.0.0.1:")
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/dtensor_input.Transport/Put")(b"x 0 0\n", timeout=10)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
