"""LengthGroupedSampler."""

import hashlib
import itertools
import json

import numpy as np
import pytest

import dtensor_input as di

LENGTHS = np.random.default_rng(0).integers(1, 30, 70)


def test_each_window_of_a_shuffle_is_sorted_into_batches():
    for case in range(60):
        rng = np.random.default_rng(case)
        size, batch, window = int(rng.choice([1, 40, 2500])), *rng.integers(1, 9, 2).tolist()
        lengths = rng.integers(0, 50, size + case)
        grouped = di.LengthGroupedSampler(lengths, batch, window, seed=case)
        plain = di.RandomSampler(lengths, seed=case)
        for _ in range(2):
            found, shuffled = list(grouped), list(plain)
            whole = len(lengths) // batch * batch
            assert found[whole:] == shuffled[whole:]
            for start in range(0, whole, batch * window):
                part = slice(start, min(start + batch * window, whole))
                expected = sorted(shuffled[part], key=lambda index: -lengths[index])
                batches = [
                    np.reshape(rows, (-1, batch)).tolist() for rows in (found[part], expected)
                ]
                assert sorted(batches[0]) == sorted(batches[1])


def test_batches_need_little_padding_and_come_in_no_order_of_length():
    lengths = np.random.default_rng(0).lognormal(6, 1, 32_000).clip(1, 2048).astype(int)
    batches = lengths[list(di.LengthGroupedSampler(lengths, 32, seed=0))].reshape(-1, 32)
    longest = batches.max(axis=1)
    assert batches.sum() / (longest.sum() * 32) > 0.9
    assert abs(np.corrcoef(longest, np.arange(1000) % 50)[0, 1]) < 0.1


def test_a_released_order_never_changes():
    order = list(di.LengthGroupedSampler([at * at % 41 for at in range(3001)], 8, 5, seed=3))
    assert hashlib.sha256(repr(order).encode()).hexdigest()[:16] == "b8fcd47f68466745"


def test_its_own_state_resumes_anywhere_but_not_on_other_lengths():
    sampler = di.LengthGroupedSampler(LENGTHS, 4, 3)
    iterator, states, found = iter(sampler), [], []
    for _ in LENGTHS:
        states.append(json.loads(json.dumps(sampler.state_dict())))
        found.append(next(iterator))
    following = list(sampler)
    assert following != found
    for position, state in enumerate(states):
        resumed = di.LengthGroupedSampler(LENGTHS.tolist(), 4, 3)
        resumed.load_state_dict(state)
        assert (list(resumed), list(resumed)) == (found[position:], following)
    for other in [(LENGTHS[::-1], 4, 3), (LENGTHS, 2, 3), (LENGTHS, 4, 2)]:
        with pytest.raises(ValueError, match="was saved with"):
            di.LengthGroupedSampler(*other).load_state_dict(states[3])


def on_mesh(mesh, lengths=LENGTHS, batch_size=8, **options):
    sampler = di.LengthGroupedSampler(lengths, batch_size, 3, seed=5)
    source = di.IndexedDataset(np.arange(70), sampler=sampler, **options)
    return di.DTensorDataset(source, mesh=mesh, global_batch_size=8, batch_dim="batch")


def test_on_a_mesh_it_is_computed_and_resumed_without_iterating(mesh, monkeypatch):
    sampler = di.LengthGroupedSampler(LENGTHS, 8, 3, seed=5)
    expected = [*sampler, *sampler]
    monkeypatch.setattr(di.LengthGroupedSampler, "__iter__", None)
    with on_mesh(mesh, repeat=True) as dataset:
        found = [di.to_numpy(batch) for batch in itertools.islice(dataset, 5)]
        state = dataset.state_dict()
    with on_mesh(mesh, repeat=True) as dataset:
        dataset.load_state_dict(state)
        found += [di.to_numpy(batch) for batch in itertools.islice(dataset, 12)]
    assert np.concatenate(found).tolist() == expected[:136]
    refused = pytest.raises(ValueError, match="grouped by the lengths")
    with on_mesh(mesh, LENGTHS[::-1], repeat=True) as dataset, refused:
        dataset.load_state_dict(state)


def test_a_batch_size_that_is_not_the_global_one_gets_a_warning(mesh):
    with pytest.warns(UserWarning, match="batch_size=2, but global_batch_size is 8"):
        on_mesh(mesh, batch_size=2).close()


@pytest.mark.parametrize("count", [69, 71])
def test_lengths_of_other_data_are_refused(mesh, count):
    with pytest.raises(ValueError, match=f"from {count} rows, but the data has 70"):
        on_mesh(mesh, np.ones(count))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([], 2), "lengths is empty"),
        (([1, -1], 2), r"lengths\[1\] is -1"),
        (([1, np.nan], 2), r"lengths\[1\] is nan"),
        (([[1], [1, 2]], 2), "one number for each row"),
        (([[1], [2]], 2), "one number for each row"),
        (([1, None], 2), "one number for each row"),
        ((5, 2), "one number for each row"),
        (([1], 0), "batch_size must be at least 1"),
        (([1], 1, 0), "window must be at least 1"),
        (([1], 1, 1, -1), "seed must be at least 0"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        di.LengthGroupedSampler(*arguments)
