import collections
import itertools

import pytest

from dtensor_input import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler
from tests.order import sampler_kinds
from tests.sources.indexed.helpers import through_json

DATA = range(11)
MAKERS = {
    "sequential": lambda: SequentialSampler(DATA),
    "random": lambda: RandomSampler(DATA),
    "replacement": lambda: RandomSampler(DATA, True, 14),
    "more samples": lambda: RandomSampler(DATA, num_samples=25),
    "distributed": lambda: DistributedSampler(DATA, 3, 2, seed=5),
    "batches": lambda: BatchSampler(RandomSampler(DATA), 4, False),
    "whole batches": lambda: BatchSampler(RandomSampler(DATA), 4, True),
    **{
        f"batches of {kind.__name__}": lambda kind=kind: BatchSampler(kind(11), 4, False)
        for kind in sampler_kinds.KINDS
    },
}
each_sampler = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def test_released_order_and_state():
    state = {
        "version": 1,
        "size": 10,
        "length": 10,
        "shuffle": True,
        "replacement": False,
        "num_replicas": 1,
        "seed": 7,
        "epoch": 3,
        "position": 4,
    }
    sampler = RandomSampler(range(10))
    sampler.load_state_dict(state)
    assert sampler.state_dict() == state
    assert list(sampler) == [7, 0, 9, 8, 5, 6]


def test_sequential():
    assert list(SequentialSampler("abcde")) == [0, 1, 2, 3, 4]
    assert list(SequentialSampler(range(5000))) == list(range(5000))
    assert list(SequentialSampler([])) == []


@pytest.mark.parametrize("count", [1, 10, 11, 12, 40])
def test_random_runs_through_whole_permutations(count):
    sampler = RandomSampler(DATA, num_samples=count, seed=0)
    indices = list(sampler)
    assert len(indices) == len(sampler) == sampler.num_samples == count
    assert {type(index) for index in indices} == {int}
    laps = [tuple(indices[start : start + 11]) for start in range(0, count, 11)]
    assert all(len(set(lap)) == len(lap) and set(lap) <= set(DATA) for lap in laps)
    assert len(set(laps)) == len(laps)


def test_replacement_draws_independently():
    counts = collections.Counter(RandomSampler(DATA, True, 5500, seed=0))
    assert sorted(counts) == list(DATA)
    assert 400 < min(counts.values()) < max(counts.values()) < 600


def test_seeds():
    data = range(50)
    assert list(RandomSampler(data, seed=1)) == list(RandomSampler(data, seed=1))
    assert list(RandomSampler(data, seed=1)) != list(RandomSampler(data, seed=2))
    assert list(RandomSampler(data)) != list(RandomSampler(data))


def test_data_may_grow_between_epochs():
    data = [0, 1]
    sampler = RandomSampler(data)
    list(sampler)
    data.append(2)
    assert sorted(sampler) == [0, 1, 2]


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_divide_as_in_torch(drop_last):
    torch_data = pytest.importorskip("torch.utils.data")
    for size, replicas in itertools.product([0, 1, 2, 7, 12], [1, 3, 5]):
        for rank in range(replicas):
            arguments = range(size), replicas, rank, False, 0, drop_last
            ours, theirs = DistributedSampler(*arguments), torch_data.DistributedSampler(*arguments)
            assert (len(ours), list(ours)) == (len(theirs), list(theirs))


def test_shuffled_ranks_take_turns_through_one_order():
    order = list(RandomSampler(DATA, seed=9))
    ranks = [list(DistributedSampler(DATA, 3, rank, seed=9)) for rank in range(3)]
    assert [index for turn in zip(*ranks, strict=True) for index in turn] == [*order, order[0]]


@pytest.mark.parametrize("inner", [SequentialSampler, list, iter])
def test_batches(inner):
    assert list(BatchSampler(inner(range(5)), 2, False)) == [[0, 1], [2, 3], [4]]
    assert list(BatchSampler(inner(range(5)), 2, True)) == [[0, 1], [2, 3]]
    assert list(BatchSampler(inner(range(0)), 2, False)) == []


def test_each_pass_is_the_next_epoch_unless_one_is_set():
    sampler = RandomSampler(range(40), seed=0)
    epochs = [list(sampler) for _ in range(4)]
    assert len(set(map(tuple, epochs))) == 4
    for _ in range(2):
        sampler.set_epoch(2)
        assert list(sampler) == epochs[2]
    assert list(sampler) == epochs[3]
    sampler.set_epoch(0)
    assert next(iter(sampler)) == epochs[0][0]
    assert list(BatchSampler(sampler, 40, False)) == [epochs[1]]


@each_sampler
def test_resumes_from_every_position(make):
    sampler, states, items = make(), [], []
    # None marks the end of an epoch, so a state must come back into the right one.
    for _ in range(2):
        states.append(through_json(sampler.state_dict()))
        for item in sampler:
            items.append(item)
            states.append(through_json(sampler.state_dict()))
        items.append(None)
    assert len(items) == 2 * len(sampler) + 2
    items += [*sampler, None]

    for position, state in enumerate(states):
        restored = make()
        restored.load_state_dict(state)
        iter(restored)  # never read, so it uses nothing up
        assert restored.state_dict() == state
        rest = [item for _ in range(items[position:].count(None)) for item in (*restored, None)]
        assert rest == items[position:]


def test_set_epoch_keeps_a_loaded_position_in_that_epoch_only():
    sampler = RandomSampler(DATA, seed=0)
    indices = iter(sampler)
    next(indices)
    state, rest, following = sampler.state_dict(), list(indices), list(sampler)
    for epoch, expected in enumerate([rest, following]):
        sampler.load_state_dict(state)
        sampler.set_epoch(epoch)
        assert list(sampler) == expected


def test_resume_does_not_replay():
    sampler = DistributedSampler(range(2**62), 2, 1, shuffle=False)
    sampler.load_state_dict({**sampler.state_dict(), "position": 2**61 - 2})
    assert list(iter(sampler)) == [2**62 - 3, 2**62 - 1]


def test_one_ranks_state_serves_another():
    first, second = (DistributedSampler(DATA, 2, rank) for rank in range(2))
    next(iter(first))
    expected = list(second)[1:]
    second.load_state_dict(first.state_dict())
    assert list(second) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: None, "must be a dict"),
        (lambda state: {"yielded": 3}, "lacks"),
        (lambda state: {**state, "position": -1}, "position must be"),
        (lambda state: {**state, "position": 12}, "from 0 to 11, got 12"),
        (lambda state: {**state, "epoch": 1.0}, "epoch must be"),
        (lambda state: {**state, "seed": "1"}, "seed must be"),
        (lambda state: {**state, "version": 2}, "'version': 2.*'version': 1"),
        (lambda state: RandomSampler(range(12)).state_dict(), "'size': 12.*'size': 11"),
        (lambda state: SequentialSampler(DATA).state_dict(), "'shuffle': False"),
    ],
)
def test_bad_state_is_refused_and_changes_nothing(change, message):
    sampler = RandomSampler(DATA, seed=0)
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(change(RandomSampler(DATA, seed=1).state_dict()))
    assert list(sampler) == list(RandomSampler(DATA, seed=0))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SequentialSampler(iter(DATA)), TypeError, "must have a length"),
        (lambda: RandomSampler(DATA, replacement=1), TypeError, "replacement"),
        (lambda: RandomSampler(DATA, num_samples=0), ValueError, "num_samples"),
        (lambda: RandomSampler(DATA, num_samples=2.0), ValueError, "num_samples"),
        (lambda: RandomSampler([]), ValueError, "empty"),
        (lambda: RandomSampler(DATA, seed=-1), ValueError, "seed"),
        (lambda: RandomSampler(DATA, seed=2**64), ValueError, "seed"),
        (lambda: RandomSampler(range(2**62 + 1)), ValueError, "at most"),
        (lambda: RandomSampler(DATA).set_epoch(-1), ValueError, "epoch"),
        (lambda: DistributedSampler(DATA, 2, 2), ValueError, "Invalid rank 2"),
        (lambda: DistributedSampler(DATA, 2, -1), ValueError, "rank"),
        (lambda: DistributedSampler(DATA, 0, 0), ValueError, "num_replicas"),
        (lambda: BatchSampler(DATA, True, False), ValueError, "batch_size"),
        (lambda: BatchSampler(DATA, 2, None), ValueError, "drop_last"),
        (lambda: BatchSampler(3, 2, False), TypeError, "iterable"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [
        lambda sampler: {"sampler": sampler, "batch_size": 4},
        lambda sampler: {"sampler": sampler, "batch_size": 4, "drop_last": True},
        lambda sampler: {"sampler": sampler, "batch_size": None},
        lambda sampler: {"batch_sampler": BatchSampler(sampler, 4, False)},
        lambda sampler: {"sampler": sampler, "batch_size": 4, "num_workers": 1},
    ],
    ids=["batched", "drop_last", "unbatched", "batch_sampler", "worker"],
)
def test_in_torchdatas_loader(options):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make(seed):
        chosen = options(RandomSampler(DATA, seed=seed))
        return stateful.StatefulDataLoader(
            DATA, collate_fn=repr, timeout=60 * chosen.get("num_workers", 0), **chosen
        )

    loader, states, items = make(seed=0), [], []
    for _ in range(2):
        for item in loader:
            items.append(item)
            states.append(loader.state_dict())
        items.append(None)
        states.append(loader.state_dict())
    items += [*loader, None]
    assert items[0].strip("[]").split(",")[0] == str(next(iter(RandomSampler(DATA, seed=0))))

    for position, state in enumerate(states[: len(loader) + 2], 1):
        restored = make(seed=1)
        restored.load_state_dict(state)
        rest = [item for _ in range(items[position:].count(None)) for item in (*restored, None)]
        assert rest == items[position:]
