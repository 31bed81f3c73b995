"""A state gives the same rest in a pipeline that has changed, or an error that says what has."""

import collections
import contextlib
import json
import os
import random
import shutil
import warnings

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import DTensorDataset, TFDataServiceConfig, to_numpy
from dtensor_input.state.format import checksum
from tests.sources.tfdata.generated import Dataset, Generated, plain
from tests.support.oracle import number, write_records


@pytest.fixture
def make(mesh):
    def make(rows, **options):
        return DTensorDataset(rows, mesh=mesh, global_batch_size=8, batch_dim="batch", **options)

    return make


def rows_of(batches):
    found = to_numpy(list(batches))
    return [row for b in found for row in (b["id"] if isinstance(b, dict) else b).tolist()]


def saved_at(dataset, step):
    """The rows before `step`, the state there, and the rest of the epoch."""
    iterator = iter(dataset)
    before = rows_of(next(iterator) for _ in range(step))
    return before, json.loads(json.dumps(iterator.state_dict())), rows_of(iterator)


def loaded(dataset, state):
    dataset.load_state_dict(state)
    return dataset


def as_format_1(state):
    source = {k: v for k, v in state["source"].items() if k not in ("stages", "contents")}
    source["snapshot"] = {
        k: v for k, v in source["snapshot"].items() if k not in ("names", "listing")
    }
    old = {**state, "version": 1, "source": source}
    del old["checksum"]
    return {**old, "checksum": checksum(old)}


@contextlib.contextmanager
def on_one_core():
    """For this thread, and those it starts."""
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, [min(allowed)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def woven(cycle=None, block=None, calls=None, first=0):
    block_of = plain(lambda k: Dataset.range(10 * k, 10 * k + 10))
    return Dataset.range(first, first + 8).interleave(block_of, cycle, block, calls)


DEFAULT_CYCLES = {
    "sequential": woven,
    "nested": lambda: Dataset.range(2).flat_map(plain(lambda k: woven(first=8 * k))),
    "an element": lambda: Dataset.from_tensors(woven()).flat_map(plain(lambda rows: rows)),
    "read again": lambda: Dataset.zip(
        woven(), Dataset.from_generator(lambda: range(80), tf.int64, [])
    ).map(plain(lambda i, _: i)),
    "augmented": lambda: woven().map(plain(lambda i: {"id": i, "noise": tf.random.uniform([])})),
    "enumerated": lambda: woven().enumerate().map(plain(lambda _, i: i)),
    "repeated and shuffled": lambda: woven().repeat(2).shuffle(5, seed=1),
}


@pytest.mark.parametrize("name", DEFAULT_CYCLES)
def test_a_run_keeps_the_default_cycle_of_the_machine_it_began_on(make, name):
    dataset = make(DEFAULT_CYCLES[name]())
    before, state, rest = saved_at(dataset, 3)
    at_the_end, following = dataset.state_dict(), rows_of(dataset)
    with on_one_core():
        assert rows_of(make(DEFAULT_CYCLES[name]())) != before + rest
        _, again, _ = saved_at(loaded(make(DEFAULT_CYCLES[name]()), state), 1)
        dataset = loaded(make(DEFAULT_CYCLES[name]()), again)
        assert (rows_of(dataset), rows_of(dataset)) == (rest[8:], following)
        assert rows_of(loaded(make(DEFAULT_CYCLES[name]()), at_the_end)) == following


def test_so_does_one_through_the_service(make):
    server = tf.data.experimental.service.DispatchServer()
    options = {"tf_data_service_config": TFDataServiceConfig(server.target, "job")}
    with make(woven(), **options) as dataset:
        _, state, rest = saved_at(dataset, 3)
        with on_one_core(), make(woven(), **options) as other:
            assert rows_of(loaded(other, state)) == rest
    server.stop()


def test_a_state_of_format_1_shows_its_settings(make):
    _, state, rest = saved_at(make(woven().shuffle(9)), 3)
    with on_one_core():
        assert rows_of(loaded(make(woven().shuffle(9)), as_format_1(state))) == rest
    with pytest.raises(ValueError, match=r"shuffle\(buffer_size=9\)"):
        loaded(make(woven().shuffle(20)), as_format_1(state))


def within(rows):
    return Dataset.range(1).flat_map(plain(lambda _: rows()))


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda new: woven(2 if new else 4),
        lambda new: woven(4, calls=4) if new else woven(2, calls=2),
        lambda new: woven(3, 1 if new else 7),
        lambda new: Dataset.range(80).shuffle(60 if new else 30, seed=1),
        lambda new: Dataset.range(40).shuffle(9 if new else 50, seed=1).repeat(2),
        lambda new: within(lambda: Dataset.range(80).shuffle(9 if new else 30, seed=1)),
    ],
)
def test_an_edit_of_the_order_takes_effect_in_the_next_epoch(make, pipeline):
    _, state, rest = saved_at(make(pipeline(False)), 3)
    dataset, fresh = loaded(make(pipeline(True)), state), make(pipeline(True))
    fresh.set_epoch(1)
    assert (rows_of(dataset), rows_of(dataset)) == (rest, rows_of(fresh))


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: rows.ignore_errors(),
        lambda rows: rows.prefetch(7),
        lambda rows: rows.map(tf.identity, 2),
        lambda rows: rows.batch(4, drop_remainder=True).unbatch(),
    ],
)
def test_edits_that_keep_the_rows_load(make, edit):
    def rows():
        return woven(3).shuffle(9, seed=1)

    _, state, rest = saved_at(make(rows()), 3)
    assert rows_of(loaded(make(edit(rows())), state)) == rest


def test_other_rows_are_refused_by_the_stage(make):
    offset = tf.Variable(0, dtype=tf.int64)
    for words, pipeline in {
        r"shard\(index=0\), where this has shard\(index=1\)": lambda n: woven(2).shard(2, n),
        r"range\(start=0\)": lambda n: Dataset.range(80 * n, 80 * n + 80),
        r"cycle_length=2.*variable": lambda n: woven(2 + n).map(plain(lambda i: i + offset)),
        "shuffle": lambda n: woven(2).shuffle(9, seed=1) if n else woven(2).take(99),
    }.items():
        _, state, _ = saved_at(make(pipeline(0)), 3)
        iterator = iter(make(pipeline(1)))
        with pytest.raises(ValueError, match=words):
            iterator.load_state_dict(state)
        assert rows_of(iterator) == rows_of(make(pipeline(1)))


def test_elements_keep_their_own_python_functions_and_caches(make):
    alive = []

    def pipeline(offset):
        def add(i):
            return tf.ensure_shape(tf.py_function(lambda i: i + offset, [i], tf.int64), [])

        parts = [Dataset.range(k, k + 24).map(plain(add)).cache().shuffle(4) for k in (0, 24)]
        alive.extend(parts)
        return Dataset.from_tensor_slices(parts).interleave(plain(lambda rows: rows), 2)

    # The saving pipeline stays alive, as another would that had been given its names.
    other = make(pipeline(1000), prefetch=0)
    before, state, rest = saved_at(other, 1)
    found = rows_of(loaded(make(pipeline(2000)), state))
    assert [row % 1000 for row in found] == [row % 1000 for row in rest]
    # Only the rows in the two shuffles' buffers went through the saving pipeline's function.
    assert sum(row < 2000 for row in found) <= 8
    assert sorted(row % 1000 for row in before + found) == list(range(48))
    with pytest.raises(ValueError, match="read again"):
        loaded(make(pipeline(2000)), as_format_1(state))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_snapshot_survives_saves_and_every_state_loads(make, tmp_path, shuffled):
    def dataset():
        rows = Dataset.range(40).snapshot(str(tmp_path))
        return make(rows.shuffle(9) if shuffled else rows, prefetch=0)

    first, saves = dataset(), []
    for _ in range(2):
        iterator, states, rows = iter(first), [], []
        for batch in iterator:
            rows += rows_of([batch])
            states.append(iterator.state_dict())
        assert sorted(rows) == list(range(40))
        saves += [(state, rows[8 * step :]) for step, state in enumerate(states, 1)]
    assert "snapshot" in saves[-1][0]["source"]
    other = dataset()
    for state, rest in saves:
        assert rows_of(loaded(other, state)) == rest
    shutil.rmtree(tmp_path)
    assert rows_of(loaded(dataset(), saves[6][0])) == saves[6][1]


def test_a_snapshot_that_is_being_written_resumes_under_augmentation(make, tmp_path):
    def dataset(seed):
        rows = Dataset.range(40).snapshot(str(tmp_path)).shuffle(9, seed=seed)
        return make(rows.map(plain(lambda i: {"id": i, "same": 1, "noise": tf.random.uniform([])})))

    _, state, rest = saved_at(dataset(1), 2)
    assert rows_of(loaded(dataset(1), state)) == rest
    with pytest.raises(ValueError, match="fingerprint is now"):
        loaded(dataset(2), state)


def test_a_saved_dataset_resumes(make, tmp_path):
    Dataset.range(40).save(str(tmp_path))
    _, state, rest = saved_at(make(Dataset.load(str(tmp_path)).shuffle(9)), 2)
    assert rows_of(loaded(make(Dataset.load(str(tmp_path)).shuffle(9)), state)) == rest


def test_files_that_have_moved_changed_places_or_grown(make, tmp_path):
    def dataset(paths, **options):
        return make(tf.data.TFRecordDataset(paths).map(plain(number)), prefetch=0, **options)

    paths = write_records(tmp_path / "here", [16] * 3)
    _, state, rest = saved_at(dataset(paths), 1)
    copies = write_records(tmp_path / "there", [16] * 3)
    assert rows_of(loaded(dataset(copies), state)) == rest
    with pytest.raises(ValueError, match="same files in another order"):
        loaded(dataset(paths[::-1]), state)
    write_records(tmp_path / "here", [16, 16, 24])
    with pytest.warns(UserWarning, match="other data.*check_data=False"):
        loaded(dataset(paths), state)
    assert rows_of(loaded(dataset(paths, check_data=False), state)) == list(range(8, 56))


def test_a_list_that_is_already_in_a_shuffle_may_change_its_order(make):
    def dataset(names):
        return make(Dataset.from_tensor_slices(names).shuffle(99).map(plain(number)))

    names = list(map(str, range(40)))
    _, state, rest = saved_at(dataset(names), 1)
    assert rows_of(loaded(dataset(names[::-1]), state)) == rest


def test_other_rows_in_memory_are_a_warning(make):
    _, state, _ = saved_at(make(Dataset.from_tensor_slices(np.arange(40))), 1)
    swapped = Dataset.from_tensor_slices(np.roll(np.arange(40), 20))
    with pytest.warns(UserWarning, match="other data"):
        loaded(make(swapped), state)
    loaded(make(swapped, check_data=False), state)


@pytest.mark.parametrize("rest", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_a_thousand_concatenations(make, rest):
    rows, one = Dataset.range(24).shuffle(24, seed=1), Dataset.range(1)
    for _ in range(1104):
        rows = rows.concatenate(one)
    iterator = iter(dataset := make(rows))
    before, state, following = rows_of([next(iterator)]), iterator.state_dict(), next(iterator)
    iterator = iter(loaded(dataset, state))
    assert rows_of([next(iterator)]) == rows_of([following])
    if rest:
        assert sorted(before + rows_of([following, *iterator])) == [0] * 1104 + list(range(24))


def check_generated(make, folder, seed):
    rng, first = random.Random(seed), Generated(seed, folder)
    changed = rng.choice([None, *range(first.settings)])
    second = Generated(seed, folder, changed)
    dataset = make(first.dataset)
    if rng.random() < 0.3:
        assert collections.Counter(rows_of(dataset)) == first.ids, first
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*shuffle has no seed")
        before, state, rest = saved_at(dataset, rng.randint(1, 2))
    assert collections.Counter(before + rest) == first.ids, first
    try:
        found = rows_of(loaded(make(second.dataset), state))
    except ValueError as error:
        assert "read again" in str(error), second
        assert first.noisy or not first.repeatable, f"{second}: {error}"
        print(second, str(error)[:90])
        return False
    assert collections.Counter(before + found) == first.ids, second
    assert found == rest or not first.repeatable, second
    return True


@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 300), marks=pytest.mark.heavy)], ids=["few", "many"]
)
def test_generated_pipelines_across_a_save_and_an_edit(make, tmp_path, seeds):
    loads = [check_generated(make, tmp_path / str(seed), seed) for seed in seeds]
    assert np.mean(loads) > 0.6
