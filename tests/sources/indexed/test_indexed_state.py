import json
import random

import numpy as np
import pytest

from dtensor_input import DistributedSampler, IndexedDataset, RandomSampler
from dtensor_input.order import user_sampler
from dtensor_input.state.format import Saved
from tests.order import sampler_kinds
from tests.order.sampler_kinds import ByEpoch, Counting, Drawing, RunsOn, plain_epochs
from tests.sources.indexed.helpers import bind, chunks, rows_of, saved, through_json

each_kind = pytest.mark.parametrize("kind", sampler_kinds.KINDS, ids=lambda kind: kind.__name__)


def over(sampler, size=4, **options):
    return bind(IndexedDataset(np.arange(len(sampler)), sampler=sampler, **options), size)


def test_released_state():
    source = bind(IndexedDataset(range(10), shuffle=True), 4)
    assert source.identity() == {
        "kind": "indexed",
        "rows": 10,
        "order": "shuffled",
        "repeat": False,
    }
    state = {"seed": 7, "order_seed": 7}
    reader = source.open(3, Saved(1, 4, state))
    assert rows_of(reader) == [7, 0, 9, 8, 5, 6]
    assert reader.state() == state


@pytest.mark.parametrize(("size", "groups"), [(12, 1), (12, 4), (6, 2)])
def test_a_state_continues_on_other_clients_and_batch_sizes(size, groups):
    def make(size, group, groups, seed):
        dataset = IndexedDataset(
            range(240), shuffle=True, transform=lambda row, rng: row + rng.random()
        )
        return bind(dataset, size, np.split(np.arange(size), groups)[group], seed=seed)

    whole = make(12, 0, 1, seed=1)
    expected = rows_of(whole.open(0))[84:] + rows_of(whole.open(1))
    readers = [make(12, group, 2, seed=1).open(0) for group in range(2)]
    assert [len(chunks(reader, 7)) for reader in readers] == [7, 7]
    assert readers[0].state() == readers[1].state()

    sources = [make(size, group, groups, seed=2) for group in range(groups)]
    parts = [chunks(s.open(0, saved(readers[0], 84))) + chunks(s.open(1)) for s in sources]
    steps = zip(*parts, strict=True)
    assert [row for step in steps for chunk in step for row in chunk.leaves[0]] == expected
    assert sources[0].settings() == whole.settings()
    assert sources[0].state_at_start(2) == whole.state_at_start(2)


def test_restoring_far_in_reads_only_what_follows():
    sampler = DistributedSampler(range(2**62), 2, 1, shuffle=False, seed=2**64 - 1)
    source = bind(IndexedDataset(range(2**62), sampler=sampler, seed=2**64 - 1), 4)
    state = source.state_at_start(0)
    assert len(json.dumps([state, source.identity()])) < 300
    assert rows_of(source.open(0, Saved(0, 2**61 - 2, state))) == [2**62 - 3, 2**62 - 1]


def test_a_loaded_state_replaces_a_samplers_seed():
    first = over(RandomSampler(range(20)))
    second = over(RandomSampler(range(20), seed=1))
    reader = second.open(0, Saved(0, 0, first.state_at_start(0)))
    assert rows_of(reader) == rows_of(first.open(0))
    assert rows_of(second.open(1)) == rows_of(first.open(1))


@pytest.mark.parametrize(
    "bad",
    [
        Saved(0, 0, None),
        Saved(0, 0, {"seed": 1}),
        Saved(0, 0, {"seed": -1, "order_seed": 1}),
        Saved(0, 9, {"seed": 1, "order_seed": 1}),
    ],
)
def test_a_bad_state_leaves_the_source_as_it_was(bad):
    source = bind(IndexedDataset(range(8), shuffle=True), 4)
    before = rows_of(source.open(0))
    with pytest.raises(ValueError, match="The state"):
        source.open(0, bad)
    assert rows_of(source.open(0)) == before


@each_kind
@pytest.mark.parametrize("size", [1, 4, 11])
def test_a_users_sampler_resumes_from_every_step_whatever_was_prefetched(kind, size):
    epochs = plain_epochs(kind(11), 3)
    source, states = over(kind(11), size), []
    for epoch in range(2):
        if epoch:
            states.append((epoch, Saved(0, 0, through_json(source.state_at_start(epoch)))))
        reader, rows = source.open(epoch), []
        states.append((epoch, saved(reader, 0)))
        for chunk in list(iter(reader.read, None)):
            reader.commit(chunk)
            rows += chunk.leaves[0].tolist()
            states.append((epoch, saved(reader, len(rows))))
        assert rows == epochs[epoch]

    for epoch, state in states:
        restored = over(kind(11), 3)
        reader = restored.open(epoch, state)
        assert through_json(reader.state()) == state.state
        assert rows_of(reader) == epochs[epoch][state.rows :]
        assert rows_of(restored.open(epoch + 1)) == epochs[epoch + 1]


@each_kind
def test_a_repeated_sampler_resumes_across_its_passes(kind):
    order = [index for epoch in plain_epochs(kind(6), 9) for index in epoch]
    reader = over(kind(6), repeat=True).open(0)
    for rows in range(0, 28, 4):
        restored = over(kind(6), 9, repeat=True).open(0, saved(reader, rows))
        assert rows_of(restored, 2) == order[rows : rows + 18]
        assert rows_of(reader, 1) == order[rows : rows + 4]


@each_kind
def test_open_readers_do_not_disturb_each_other(kind):
    epochs = plain_epochs(kind(11), 4)
    source, readers, found = over(kind(11), 2), [], [[], [], []]
    for epoch in range(3):
        readers.append(source.open(epoch))
        for reader, rows in zip(readers[::-1], found[epoch::-1], strict=True):
            rows += rows_of(reader, 1)
    for reader, rows in zip(readers[:2], found, strict=False):
        rows += rows_of(reader)
    assert found == [*epochs[:2], epochs[2][:2]]
    assert rows_of(source.open(3)) == epochs[3]


def test_two_datasets_may_share_a_sampler():
    sampler = Counting(10)
    first, second = over(sampler, 2).open(0), over(sampler, 2).open(0)
    found = [rows_of(reader, 1) for _ in range(5) for reader in (first, second)]
    assert found[::2] == found[1::2] == np.reshape(list(Counting(10)), (5, 2)).tolist()


@each_kind
def test_loading_into_a_used_source_leaves_its_open_reader_intact(kind):
    (epoch,) = plain_epochs(kind(11), 1)
    source = over(kind(11))
    reader = source.open(0)
    chunks(reader, 1)
    state = saved(reader, 4)
    chunks(reader, 1)
    restored = source.open(0, state)
    assert rows_of(restored, 1) == epoch[4:8]
    assert rows_of(reader) == rows_of(restored) == epoch[8:]


@pytest.mark.parametrize("kind", [Counting, Drawing])
def test_a_sampler_with_state_is_not_replayed(kind):
    reader = over(kind(1000), 10).open(0)
    chunks(reader, 90)
    sampler = kind(1000)
    assert rows_of(over(sampler, 10).open(0, saved(reader, 900)), 1) == rows_of(reader, 1)
    assert sampler.drawn < 30


def test_a_long_sampler_is_read_only_as_far_as_needed(monkeypatch):
    monkeypatch.setattr(user_sampler, "_SHORT", 5)
    epochs, sampler = plain_epochs(ByEpoch(100), 2), ByEpoch(100)
    source = over(sampler)
    first, second = source.open(0), source.open(1)
    for step in (slice(0, 4), slice(4, 8)):
        assert [rows_of(first, 1), rows_of(second, 1)] == [epochs[0][step], epochs[1][step]]
    assert sampler.drawn < 50
    assert rows_of(over(ByEpoch(100)).open(1, saved(second, 8))) == epochs[1][8:]


def test_a_sampler_that_does_not_repeat_its_order_is_refused_mid_epoch():
    reader = over(RunsOn(40, seed=1)).open(0)
    start = saved(reader, 0)
    chunks(reader, 2)
    other = over(RunsOn(40, seed=2))
    with pytest.raises(ValueError, match=r"does not repeat the order.*position 8"):
        other.open(0, saved(reader, 8))
    # At the start of an epoch no row can be lost.
    assert sorted(rows_of(other.open(0, start))) == list(range(40))


def test_a_state_that_lags_behind_its_sampler_is_refused():
    class Lagging(Counting):
        def state_dict(self):
            return {"done": self.done - 1}

    reader = over(Lagging(10)).open(0)
    chunks(reader, 1)
    with pytest.raises(ValueError, match="counts each index before yielding it"):
        over(Lagging(10)).open(0, saved(reader, 4))


@pytest.mark.parametrize(("one", "other"), [(Counting, ByEpoch), (ByEpoch, Counting)])
def test_the_state_of_another_kind_of_sampler_is_refused(one, other):
    reader = over(one(10)).open(0)
    chunks(reader, 1)
    with pytest.raises(ValueError, match="sampler"):
        over(other(10)).open(0, saved(reader, 4))


def test_a_state_that_cannot_be_saved_stops_only_the_save():
    class Opaque(Counting):
        def state_dict(self):
            return {"random": random.Random()}

    source = over(Opaque(10))
    for epoch, expected in enumerate(plain_epochs(Counting(10), 2)):
        reader = source.open(epoch)
        assert rows_of(reader) == expected
    with pytest.raises(TypeError, match=r"sampler's state\['random'\]"):
        reader.state()


def test_a_samplers_error_comes_at_its_step():
    class Failing(Counting):
        def __iter__(self):
            yield from range(5)
            raise KeyError("no more")

    source = over(Failing(8), 2, num_workers=1)
    reader = source.open(0)
    assert rows_of(reader, 2) == [0, 1, 2, 3]
    with pytest.raises(KeyError, match="no more"):
        reader.read()
    source.close()
