"""Reading inside tf.function."""

import contextlib
import itertools
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import DTensorDataset, IndexedDataset, to_numpy
from dtensor_input.graph import traced
from dtensor_input.graph.queues import DeviceQueues
from dtensor_input.testing import cpu_mesh
from tests.mesh.test_slices import Dataset, by_batch
from tests.pipeline.test_iteration import calling
from tests.support.forked import Process
from tests.support.oracle import assert_holds, dtensor, layout, rows_of

read = tf.function(lambda iterator: next(iterator))


@pytest.fixture
def small():
    """A function is instantiated on each device, so fewer are quicker where no race is sought."""
    return cpu_mesh(batch=2)


@tf.function
def total(iterator):
    result = tf.constant(0, tf.int64)
    for batch in iterator:
        result += tf.reduce_sum(batch)
    return result


def counter(mesh):
    zero = dtensor.copy_to_mesh(tf.constant(0, tf.int64), layout(mesh))
    return dtensor.DVariable(zero)


def test_all_ways_of_reading_share_one_position(small):
    iterator = iter(by_batch(Dataset.range(40), small, 4))
    captured = tf.function(lambda: iterator.get_next())
    optional = tf.function(lambda it: it.get_next_as_optional().get_value())
    twice = tf.function(lambda it: (read(it), next(it)))
    batches = [next(iterator), read(iterator), captured(), next(iterator), optional(iterator)]
    batches += [captured(), *twice(iterator)]
    assert iterator.step == 8
    assert rows_of(batches) == np.arange(32).reshape(8, 4).tolist()
    assert total(iterator).numpy() == sum(range(32, 40))
    assert next(iterator, None) is None


@pytest.mark.parametrize("scoped", [False, True])
def test_many_epochs_past_the_end_without_a_retrace(mesh, scoped):
    dataset, seen = by_batch(Dataset.range(12), mesh, 4), counter(mesh)
    step = tf.function(lambda it: seen.assign_add(tf.reduce_sum(next(it))))
    with dtensor.default_mesh(mesh) if scoped else contextlib.nullcontext():
        for epoch in range(1, 13):
            iterator = iter(dataset)
            with pytest.raises(tf.errors.OutOfRangeError):
                for _ in range(4):
                    step(iterator)
            assert total(iter(dataset)).numpy() == 66
            # The failing call must not have cancelled the step before it on any device.
            assert [part.numpy() for part in dtensor.unpack(seen + 0)] == [66 * epoch] * 8
    assert step.experimental_get_tracing_count() == 1


def test_optional_is_empty_at_the_end(small):
    iterator = iter(by_batch(Dataset.range(4), small, 4))
    has = tf.function(lambda it: [it.get_next_as_optional().has_value() for _ in range(3)])
    assert [bool(value.numpy()) for value in has(iterator)] == [True, False, False]
    assert [bool(value.numpy()) for value in has(iterator)] == [False] * 3


def test_loops_and_branches_read_only_what_they_use(small):
    iterator = iter(by_batch(Dataset.range(99), small, 4))
    captured = tf.function(lambda: next(iterator))

    @tf.function
    def some(steps):
        result = tf.constant(0, tf.int64)
        for step in tf.range(steps):
            if step != 1:
                result += tf.reduce_sum(read(iterator) if step == 0 else captured())
        return result

    assert some(tf.constant(4)).numpy() == sum(range(12))
    assert some(tf.constant(0)).numpy() == 0
    assert rows_of([next(iterator)]) == [[12, 13, 14, 15]]


def test_a_captured_iterator_in_a_for_loop_and_after_a_load(small):
    iterator = iter(by_batch(Dataset.range(12), small, 4))
    next(iterator)
    state = iterator.state_dict()

    @tf.function
    def rest():
        result = tf.constant(0, tf.int64)
        for batch in iterator:
            result += tf.reduce_sum(batch)
        return result

    assert [rest().numpy(), rest().numpy()] == [sum(range(4, 12)), 0]
    iterator.load_state_dict(state)
    assert rest().numpy() == sum(range(4, 12))


def test_two_iterators_in_one_function(small):
    dataset = by_batch(Dataset.range(12), small, 4)

    @tf.function
    def both(looped, stepped, once):
        result = tf.reduce_sum(next(once))
        for batch in looped:
            result += tf.reduce_sum(batch * next(stepped))
        return result

    assert both(iter(dataset), iter(dataset), iter(dataset)).numpy() == 6 + sum(np.arange(12) ** 2)


def test_under_a_gradient_tape(small):
    weight = dtensor.DVariable(dtensor.copy_to_mesh(tf.constant(2.0), layout(small)))
    loss = tf.function(lambda it: tf.reduce_sum(weight * tf.cast(next(it), tf.float32)))
    iterator = iter(by_batch(Dataset.range(8), small, 4))
    for expected in (6, 22):
        with tf.GradientTape() as tape:
            value = loss(iterator)
        assert tape.gradient(value, weight).numpy() == expected


@pytest.mark.parametrize("function", [read, total])
def test_an_error_is_an_op_error_and_leaves_the_mesh_usable(small, function):
    source = Dataset.range(12).map(lambda i: tf.ensure_shape(tf.range(1 + i // 6), [1])[0])
    iterator = iter(by_batch(source, small, 4))
    good = read(iterator)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Shape of tensor"):
        function(iterator)
    assert tf.reduce_sum(good + 1).numpy() == 4
    assert total(iter(by_batch(Dataset.range(12), small, 4))).numpy() == 66


def test_our_own_errors_keep_their_message(small):
    iterator = iter(by_batch(Dataset.range(4).map(tf.range), small, 4))
    with pytest.raises(tf.errors.OpError, match="Give padding_values"):
        read(iterator)


def test_a_failing_step_never_shifts_the_devices_against_each_other(mesh):
    iterator = iter(by_batch(Dataset.range(9999), mesh, 4))

    @tf.function
    def step(it, bad):
        batch = read(it)  # In a nested function, so that it comes through device queues.
        return batch + 0 * (batch // tf.where(batch % 4 == 0, 1 - bad, 1))

    good, bad = (tf.constant(value, tf.int64) for value in (0, 1))
    for _ in range(4):
        with contextlib.suppress(tf.errors.OpError):
            for _ in range(12):
                step(iterator, bad)
            dtensor.barrier(mesh)
        for _ in range(2):
            with contextlib.suppress(tf.errors.OpError):
                dtensor.barrier(mesh)
        for _ in range(15):
            batch = step(iterator, good)
            assert rows_of([batch]) == [list(range(4 * iterator.step - 4, 4 * iterator.step))]


def test_ctrl_c_in_a_graph_loop(small):
    release = threading.Event()

    def interrupt(row):
        if row == 8:
            time.sleep(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(30)

    total(iter(by_batch(Dataset.range(4), small, 4)))
    iterator = iter(by_batch(calling(interrupt, Dataset.range(16)), small, 4, prefetch=0))
    with pytest.raises(KeyboardInterrupt):
        total(iterator)
    release.set()
    assert total(iterator).numpy() == sum(range(8, 16))


def test_a_loop_with_next_past_the_end(small):
    @tf.function
    def steps(iterator, count):
        result = tf.constant(0, tf.int64)
        for _ in tf.range(count):
            result += tf.reduce_sum(next(iterator))
        return result

    dataset = by_batch(Dataset.range(12), small, 4)
    for _ in range(5):
        with pytest.raises(tf.errors.OutOfRangeError):
            steps(iter(dataset), tf.constant(4))
        assert steps(iter(dataset), tf.constant(3)).numpy() == 66


def test_one_iterator_under_two_names(mesh):
    iterator = iter(by_batch(Dataset.range(400), mesh, 4))
    both = tf.function(lambda it: (next(iterator), it.next()))
    for step in range(50):
        assert rows_of(both(iterator)) == (np.arange(8).reshape(2, 4) + 8 * step).tolist()


def test_an_iterator_passed_twice_is_read_in_order_or_refused(small):
    iterator = iter(by_batch(Dataset.range(20), small, 4))
    three = tf.function(lambda a, b: (next(a), read(b), next(a)))
    assert rows_of(three(iterator, iterator)) == np.arange(12).reshape(3, 4).tolist()
    with pytest.raises(tf.errors.OutOfRangeError):
        three(iterator, iterator)
    with pytest.raises(TypeError, match="under two names"):
        tf.function(lambda a, b: (total(a), next(b)))(iterator, iterator)
    assert tf.function(lambda _, b: total(b))(iterator, iterator).numpy() == sum(range(12, 20))


@pytest.mark.parametrize("looped", [False, True])
def test_a_read_in_a_branch_keeps_its_turn_on_every_device(mesh, looped):
    def four(it):
        first = next(it)
        taken = tf.reduce_sum(first) >= 0
        second, third = (tf.cond(taken, it.get_next, lambda: first) for _ in range(2))
        return first, second, third, next(it)

    def in_a_loop(it):
        return tf.while_loop(lambda n, _: n < 1, lambda n, _: (n + 1, four(it)), (0, four(it)))[1]

    step = tf.function(in_a_loop if looped else four, autograph=False)
    iterator = iter(by_batch(Dataset.range(999), mesh, 4))
    for _ in range(10):
        batches = step(iterator)
        last = np.arange(4 * iterator.step)[-16:]
        assert rows_of(batches) == last.reshape(4, 4).tolist()


def test_reads_in_and_around_loops_keep_their_turn_on_every_device(mesh):
    @tf.function
    def step(it):
        before, weighted = (
            next(it),
            dtensor.relayout(tf.zeros([4], tf.int64), layout(mesh, "batch")),
        )
        for weight in tf.range(1, 4, dtype=tf.int64):
            weighted += weight * next(it)
        for _ in tf.range(2):
            next(it)
        return before, weighted, next(it)

    iterator = iter(by_batch(Dataset.range(999), mesh, 4))
    for rows in np.arange(20 * 28).reshape(20, 7, 4):
        for found, expected in zip(
            step(iterator), (rows[0], [1, 2, 3] @ rows[1:4], rows[6]), strict=True
        ):
            assert_holds(found, expected)


def test_an_iterator_that_has_ended_costs_another_no_batch(small):
    long, short = (iter(by_batch(Dataset.range(rows), small, 4)) for rows in (12, 4))
    both = tf.function(lambda a, b: (next(a), next(b)))
    assert rows_of(both(long, short)) == [[0, 1, 2, 3]] * 2
    for _ in range(2):
        with pytest.raises(tf.errors.OutOfRangeError):
            both(long, short)
    assert rows_of(long) == [[4, 5, 6, 7], [8, 9, 10, 11]]


def test_one_trace_meets_iterators_of_other_layouts(mesh):
    whole = np.arange(64).reshape(8, 8)
    signature = [tf.data.IteratorSpec(tf.TensorSpec([8, 8], tf.int64))]
    nested = tf.function(lambda it: read(it), input_signature=signature)
    # Slices of one shape, so that a mix-up would raise nothing.
    square = dtensor.create_mesh({"x": 2, "y": 2}, devices=[f"CPU:{i}" for i in range(4)])
    for spec in [("x", "y"), ("y", "x"), ("x", None), ("x", "y")]:
        dataset = DTensorDataset(
            Dataset.from_tensor_slices(whole),
            mesh=square,
            global_batch_size=8,
            layouts=layout(square, *spec),
        )
        assert to_numpy(nested(iter(dataset))).tolist() == whole.tolist()


def test_an_iterator_that_does_not_fit_the_trace_is_refused(mesh):
    small, large = (iter(by_batch(Dataset.range(16), mesh, size)) for size in (4, 8))
    signature = [tf.data.IteratorSpec(small.element_spec)]
    signed = tf.function(lambda it: next(it), input_signature=signature)
    for function in (read.get_concrete_function(small), signed):
        with pytest.raises(TypeError, match="was traced for an iterator of"):
            function(large)
    assert large.step == 0


def test_a_loop_whose_result_has_an_unknown_shape(small):
    @tf.function
    def last(iterator):
        batch = next(iterator)
        for batch in iterator:  # noqa: B007
            pass
        return batch

    dataset = by_batch(Dataset.range(8).map(tf.range), small, 4, padding_values=0)
    assert to_numpy(last(iter(dataset)))[-1].tolist() == list(range(7))


def test_printing_a_pending_result_does_not_deadlock(tmp_path):
    script = """
import time
import tensorflow as tf
import dtensor_input

mesh = dtensor_input.testing.cpu_mesh(batch=4)
slow = lambda: (time.sleep(0.02) or row for row in range(16))
source = tf.data.Dataset.from_generator(slow, output_signature=tf.TensorSpec([], tf.int32))
dataset = dtensor_input.DTensorDataset(
    source, mesh=mesh, global_batch_size=4, batch_dim="batch", prefetch=0
)
step, iterator = tf.function(lambda it: tf.reduce_sum(next(it))), iter(dataset)
for expected in (22, 54):
    str(step(iterator))
    assert tf.experimental.dtensor.unpack(step(iterator))[0].numpy() == expected
"""
    with Process(["-c", script], tmp_path / "log") as process:
        assert process.wait(120) == 0, (tmp_path / "log").read_text()


def swapped(x, y, _):
    for _ in tf.range(3):
        x, y = y, x
    return next(x)


def after_a_loop(x, y, _):
    return next(tf.while_loop(lambda n, _: n < 2, lambda n, it: (n + 1, it), (0, x))[1])


def chosen(x, y, p):
    return next(x if p else y)


def chosen_optional(x, y, p):
    return tf.cond(p, x.get_next_as_optional, y.get_next_as_optional).get_value()


@pytest.mark.parametrize(
    "function",
    [
        chosen,
        swapped,
        after_a_loop,
        chosen_optional,
        lambda *arguments: tf.function(chosen)(*arguments),
        lambda x, y, p: next(tf.switch_case(tf.cast(p, tf.int32), [lambda: x, lambda: y])),
        lambda x, y, p: next(tf.function(lambda it: it)(x)),
        lambda x, y, p: next(tf.nest.map_structure(tf.identity, x, expand_composites=True)),
        lambda x, y, p: Dataset.range(1).map(lambda _: next(x)).get_single_element(),
    ],
)
def test_an_iterator_used_as_a_value_is_refused_and_loses_nothing(small, function):
    x, y = (iter(by_batch(Dataset.range(8), small, 4)) for _ in range(2))
    spec = tf.data.IteratorSpec(x.element_spec)
    for signature in (None, [spec, spec, tf.TensorSpec([], tf.bool)]):
        with pytest.raises(TypeError, match=r"as a value|this optional itself"):
            tf.function(function, input_signature=signature)(x, y, tf.constant(False))
    assert (x.step, y.step) == (0, 0)


def test_choosing_among_batches_reads_only_the_chosen(small):
    x, y = (iter(by_batch(Dataset.range(start, 99), small, 4)) for start in (0, 8))
    choose = tf.function(lambda p: tf.cond(p, x.get_next, y.get_next))
    found = [choose(tf.constant(p)) for p in (False, True, False)]
    assert rows_of(found) == [[8, 9, 10, 11], [0, 1, 2, 3], [12, 13, 14, 15]]


@pytest.mark.parametrize("error", [StopIteration(), tf.errors.OutOfRangeError(None, None, "gone")])
def test_a_transforms_error_does_not_pass_for_the_end(small, error):
    def transform(row, _):
        if row == 5:
            raise error
        return row

    dataset = by_batch(IndexedDataset(np.arange(12), transform=transform), small, 4)
    for function in (read, total, tf.function(lambda it: it.get_next_as_optional().has_value())):
        iterator = iter(dataset)
        next(iterator)
        for _ in range(2):
            with pytest.raises(tf.errors.UnknownError, match=type(error).__name__):
                function(iterator)
        assert iterator.step == 1


def test_skipping_after_a_call_that_looked_ahead(small):
    five = tf.function(lambda it: [next(it) for _ in range(5)])
    for source in (Dataset.range(20), IndexedDataset(np.arange(20))):
        iterator = iter(by_batch(source, small, 4))
        read(iterator)
        with pytest.raises(tf.errors.OutOfRangeError):
            five(iterator)
        iterator.skip(2)
        assert (rows_of([read(iterator)]), iterator.stats()["steps"]) == ([[12, 13, 14, 15]], 2)
    assert [origin.index for origin in iterator.origins()] == [12, 13, 14, 15]


def test_misuse_is_refused(small, monkeypatch):
    monkeypatch.setattr(traced, "_MOST_READS", 120)  # still past TensorFlow's own limit
    dataset = by_batch(Dataset.range(8), small, 4)
    with pytest.raises(TypeError, match="pass the iterator"):
        tf.function(lambda: next(iter(dataset)))()
    with pytest.raises(TypeError, match="never end"):
        tf.function(lambda it: list(itertools.chain(it)), autograph=False)(iter(dataset))
    with pytest.raises(TypeError, match="cannot be returned"):
        tf.function(lambda it: (next(it), it))(iter(dataset))
    assert to_numpy(read(iter(dataset))).tolist() == [0, 1, 2, 3]


def test_a_call_with_too_few_batches_left_uses_none(small):
    iterator = iter(by_batch(Dataset.range(20), small, 4, prefetch=0))
    three = tf.function(lambda it: [next(it) for _ in range(3)])
    three(iterator)
    with pytest.raises(tf.errors.OutOfRangeError):
        three(iterator)
    assert iterator.step == 3
    assert total(iterator).numpy() == sum(range(12, 20))


def test_signatures_and_the_iterator_as_a_loop_variable(small):
    iterator = iter(by_batch(Dataset.range(99), small, 4))
    for spec in (tf.type_spec_from_value(iterator), tf.data.IteratorSpec(iterator.element_spec)):
        tf.function(lambda it: next(it), input_signature=[spec])(iterator)

    def two(it):
        body = lambda n, it, sum_: (n + 1, it, sum_ + tf.reduce_sum(next(it)))  # noqa: E731
        return tf.while_loop(lambda n, *_: n < 2, body, (0, it, tf.constant(0, tf.int64)))[2]

    assert [two(iterator).numpy(), tf.function(two)(iterator).numpy()] == [92, 156]


def test_queues_are_not_drained_until_every_device_has_read(mesh):
    queues = DeviceQueues([layout(mesh, "batch")], [tf.int64], asks=False)
    queues.put([[tf.constant([device], tf.int64) for device in range(8)]])
    for device, iterator in enumerate(dtensor.unpack(queues.resource)):
        assert not queues.drained
        with tf.device(f"CPU:{device}"):
            found = tf.raw_ops.IteratorGetNext(
                iterator=iterator, output_types=[tf.int64], output_shapes=[[1]]
            )
        assert found[0].numpy() == device
    assert queues.drained
