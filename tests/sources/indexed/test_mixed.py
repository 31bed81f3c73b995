import itertools

import numpy as np
import pytest
import tensorflow as tf

from dtensor_input import IndexedDataset, MixedDataset, Origin, RandomSampler, select, to_numpy
from dtensor_input.testing import assert_resumable
from tests.sources.indexed.helpers import columns_of, load, restored, rows_of

SIZES = {"a": 7, "b": 2000, "c": 13, "d": 5}
BASE = {name: 10_000 * number for number, name in enumerate(SIZES)}
WEIGHTS = {"a": 0.6, "b": 0.3, "c": 0.1}


def source(name, **options):
    return IndexedDataset(BASE[name] + np.arange(SIZES[name]), **{"shuffle": True, **options})


def mix(weights=WEIGHTS, **options):
    names = weights if isinstance(weights, dict) else weights[0][1]
    return MixedDataset({name: source(name) for name in names}, weights, **{"seed": 0, **options})


def of(name, rows):
    return [row - BASE[name] for row in rows if row // 10_000 == BASE[name] // 10_000]


def alone(name, count):
    """A source's first rows in a mix of seed 0, which do not depend on the others."""
    return of(name, rows_of(load(mix({name: 1}), count), 1))


def test_released_sequence():
    iterator = iter(load(mix(), 12))
    assert rows_of(iterator, 1) == [1, 11543, 5, 11754, 6, 2, 20003, 0, 10701, 3, 4, 11945]
    iterator.skip(10**11)
    assert rows_of(iterator, 1) == [6, 11548, 3, 0, 20012, 4, 10083, 5, 1, 11607, 0, 10749]


def test_each_source_is_read_through_in_the_order_that_it_has_alone():
    sources = {"a": source("a", seed=3), "b": source("b", seed=4), "c": source("c", shuffle=False)}
    rows = rows_of(load(MixedDataset(sources, WEIGHTS), 1000), 20)
    for name, seed in [("a", 3), ("b", 4)]:
        sampler, expected = RandomSampler(range(SIZES[name]), seed=seed), []
        for lap in range(3):
            sampler.set_epoch(lap)
            expected += sampler
        assert of(name, rows)[: len(expected)] == expected
    assert of("c", rows) == [row % 13 for row in range(2000)]
    assert [len(of(name, rows)) for name in "abc"] == [12_000, 6000, 2000]


def test_equal_weights_put_both_sources_in_every_batch():
    sources = {name: IndexedDataset({"x": np.arange(200)}) for name in "ba"}
    found, dtypes = columns_of(
        MixedDataset(sources, {"a": 1, "b": 1}, length=400, source_key="s"), 8
    )
    assert found == {"x": np.repeat(range(200), 2).tolist(), "s": [1, 0] * 200}
    assert dtypes["s"] == "int32"


def test_the_listing_order_the_batch_size_and_workers_change_nothing():
    expected = rows_of(load(mix(), 12), 5)
    assert rows_of(load(mix({"c": 1, "b": 3, "a": 6, "d": 0}), 5), 12) == expected
    with load(mix(num_workers=2), 20) as dataset:
        assert rows_of(dataset, 3) == expected
    assert rows_of(load(mix(seed=1), 12), 5) != expected


def test_transforms_draw_as_they_do_alone_and_a_collator_sees_every_source():
    def noisy(row, rng):
        return row + rng.random()

    sources = {name: source(name, seed=5, transform=noisy) for name in "ac"}
    data = MixedDataset(
        sources,
        {"a": 1, "c": 1},
        collate_fn=lambda rows, key: {key: np.array(rows)},
        collate_fn_args={"key": "x"},
        source_key="z",
    )
    rows = rows_of(load(data, 8), 5)
    for first, name in enumerate("ac"):
        single = source(name, seed=5, transform=noisy, repeat=True, collate_fn=np.array)
        assert rows[first::2] == rows_of(load(single, 20), 1)


@pytest.mark.parametrize(("length", "last_batch"), [(None, "drop"), (8, "drop"), (10, "pad")])
def test_resumes_from_every_step_of_a_schedule(length, last_batch):
    stages = [(0, WEIGHTS), (6, {"a": 0, "b": 1, "c": 1}), (12, {"a": 2, "b": 0, "c": 1})]
    assert_resumable(
        lambda: load(mix(stages, length=length, seed=None), last_batch=last_batch), max_steps=6
    )


def test_epochs_carry_on_even_past_a_remainder_of_another_batch_size():
    expected, dataset = rows_of(load(mix(), 72), 1), load(mix(length=24), 5)
    assert rows_of(dataset) + rows_of(dataset) == expected[:48]
    dataset.set_epoch(2)
    assert rows_of(dataset) == expected[48:]

    iterator = iter(load(mix(length=24), 12))
    rows = rows_of(iterator, 1)
    other = load(mix(length=24), 8, last_batch="drop")
    rows += np.ravel(list(map(to_numpy, restored(other, iterator.state_dict())))).tolist()
    assert len(rows) == 20
    rows += rows_of(restored(load(mix(length=24)), other.state_dict()))
    assert rows == expected[:44]


def test_an_endless_mix_begins_each_iteration_with_the_next_laps():
    dataset = load(mix({"c": 1}), 13)
    laps = rows_of(dataset, 2)
    assert rows_of(dataset, 1) == laps[13:] != laps[:13]


def test_new_weights_at_a_resume_are_a_stage_of_a_schedule(caplog):
    later = {"a": 1, "b": 1, "c": 5}
    iterator = iter(load(mix(), 7))
    rows = rows_of(iterator, 3)
    for size in (5, 11):
        iterator = restored(load(mix(later), size), iterator.state_dict())
        rows += rows_of(iterator, 2)
    assert rows == rows_of(load(mix([(0, WEIGHTS), (21, later)]), 53), 1)
    assert caplog.text.count("the mix has changed at row") == 1
    assert "row 21" in caplog.text and "'c' went from 0.1 to 0.7143" in caplog.text


@pytest.mark.parametrize("length", [None, 12])
def test_sources_come_and_go_and_none_repeats_or_skips_a_row(length, caplog):
    rows, state = [], None
    for size, weights in zip(
        itertools.cycle([4, 3, 6]),
        [WEIGHTS, {"b": 1, "d": 2}, {"d": 1, "c": 0}, {"a": 1, "c": 1}, {"c": 2, "b": 1, "d": 1}],
    ):
        dataset = load(mix(weights, length=length, seed=None if state else 0), size)
        if state:
            dataset.load_state_dict(state)
        steps = itertools.chain.from_iterable(itertools.repeat(dataset))
        rows += rows_of(steps, 7)
        state = dataset.state_dict()
    for name in SIZES:
        assert len(of(name, rows)) > 10 and of(name, rows) == alone(name, len(of(name, rows)))
    assert "'a' was removed" in caplog.text and "'d' was added at 0.6667" in caplog.text


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (IndexedDataset(np.arange(8), shuffle=True), "'a' was saved with 7 rows.*has 8 rows"),
        (IndexedDataset(np.arange(7)), "'a' was saved with.*shuffle=True.*shuffle=False"),
    ],
)
def test_a_source_whose_position_means_other_rows_is_refused(changed, message):
    with pytest.raises(ValueError, match=message):
        load(MixedDataset({"a": changed}, {"a": 1})).load_state_dict(load(mix()).state_dict())


def test_a_state_keeps_its_seeds():
    other = load(MixedDataset({"a": source("a", seed=9)}, {"a": 1}))
    with pytest.warns(UserWarning, match="seed of the source 'a' is 9"):
        iterator = restored(other, load(mix({"a": 1})).state_dict())
    assert rows_of(iterator, 4) == alone("a", 16)


def test_origins_describe_and_checkpoints(tmp_path):
    dataset = load(mix(), 10)
    iterator = iter(dataset)
    iterator.skip(6)
    path = tf.train.Checkpoint(input=iterator).save(tmp_path / "run")
    rows = to_numpy(tf.function(lambda iterator: next(iterator)[0])(iterator)).tolist()
    assert iterator.origins() == [
        Origin("abc"[row // 10_000], row % 10_000, None, None) for row in rows
    ]
    text = " ".join(dataset.describe().split())
    assert "a 7 rows, share 60%, 6.00 laps" in text and "c 13 rows, share 10%, 0.54 laps" in text
    other = iter(load(mix(seed=None), 10))
    tf.train.Checkpoint(input=other).restore(path)
    assert rows_of(other, 1) == rows


def test_rows_of_unequal_length_strings_and_python_numbers_merge():
    sources = {
        "arrays": IndexedDataset({"x": np.int32([[2, 3], [4, 5]]), "s": ["a", "b\0"]}),
        "lists": IndexedDataset([{"x": [6, 7, 8], "s": "c"}, {"x": [], "s": ""}]),
    }
    data = MixedDataset(sources, {"arrays": 1, "lists": 1}, length=4)
    assert columns_of(data, 3, padded=True) == (
        {"x": [[2, 3], [6, 7, 8], [4, 5], []], "s": [b"a", b"c", b"b\0", b""]},
        {"x": "int32", "s": "object"},
    )
    with pytest.raises(ValueError, match=r"row 0 of 'lists'.*row 0 of 'arrays'.*padding_values"):
        load(data)


def test_an_error_names_the_source_and_the_row():
    sources = {"a": source("a"), "b": IndexedDataset(range(9), transform=lambda i, _: 1 // (i - 5))}
    with pytest.raises(ZeroDivisionError, match=r"on row 5.\nThat is in the source 'b'"):
        list(load(MixedDataset(sources, {"a": 1, "b": 1})))


ONE = {"a": source("a")}


def beside_a(data, **options):
    return {**ONE, "b": IndexedDataset(data, **options)}, {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (({}, {}), ValueError, "sources is empty"),
        (([source("a")], [1]), TypeError, "dict from names"),
        (({1: source("a")}, {1: 1}), TypeError, "name must be a string"),
        (({"a": np.arange(3)}, {"a": 1}), TypeError, "'a' is a ndarray"),
        ((ONE, [1]), TypeError, "weights must be a dict"),
        ((ONE, {"a": 1, "b": 1}), ValueError, r"names \['b'\]"),
        ((ONE, {}), ValueError, r"lacks the sources \['a'\]"),
        ((ONE, {"a": -1}), ValueError, "'a' must be finite and at least 0"),
        ((ONE, {"a": float("nan")}), ValueError, "'a' must be finite"),
        ((ONE, {"a": float("inf")}), ValueError, "'a' must be finite"),
        ((ONE, {"a": "1"}), TypeError, "'a' must be a number"),
        ((ONE, {"a": 0}), ValueError, "all 0"),
        ((ONE, [(5, {"a": 1})]), ValueError, "start at row 0"),
        ((ONE, [(0, {"a": 1}), (0, {"a": 2})]), ValueError, "ascend"),
        ((ONE, [(0, {"a": 1}), (4, {"a": 0})]), ValueError, "from row 4 are all 0"),
        (beside_a(select(range(3), [])), ValueError, "'b' is empty"),
        (beside_a([1], repeat=True, num_workers=2), ValueError, "'b' has repeat and num_workers"),
        (beside_a([1], sampler=[0]), ValueError, "'b' has sampler"),
        (beside_a(np.int32([1])), ValueError, r"int32\[\] in the source 'b' but int64\[\] in 'a'"),
        (beside_a([0.5]), ValueError, r"float32\[\] in the source 'b'"),
        (beside_a([[1]]), ValueError, r"int64\[1\] in the source 'b'"),
        (beside_a({"x": [1]}), ValueError, "source 'b' have the leaves.*'a' have"),
        (beside_a([1], transform=lambda row, rng: {}[0]), KeyError, "No row of the source 'b'"),
    ],
)
def test_bad_sources_and_weights_are_refused_at_once_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        MixedDataset(*arguments)


def test_other_bad_arguments():
    with pytest.raises(TypeError, match="source_key='s' needs batches that are dicts"):
        mix(source_key="s")
    with pytest.raises(ValueError, match="source_key='s' is a leaf of the rows"):
        MixedDataset({"a": IndexedDataset({"s": [1]})}, {"a": 1}, source_key="s")
    with pytest.raises(ValueError, match="length must be at least 1"):
        mix(length=0)
    with pytest.raises(ValueError, match=r"does not divide the mix's length=10.*length=12"):
        load(mix(length=10), last_batch="drop")
    with pytest.raises(ValueError, match="'b' has a tf_transform"):
        MixedDataset(*beside_a([1], tf_transform=max), collate_fn=list)
