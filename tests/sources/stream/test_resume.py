"""Saving, restoring and losing workers."""

import copy
import os
import random
import signal
import time
import warnings

import numpy as np
import pytest

from dtensor_input import InputError
from dtensor_input.state.format import checksum
from dtensor_input.state.values import decode
from dtensor_input.workers.process import Process
from tests.sources.stream.shards import (
    STYLES,
    Counting,
    Plain,
    Reshuffling,
    check_every_position,
    opened,
    oracle,
    read,
    resume,
    saved,
    shards_of,
    state_after,
)
from tests.support.processes import worker_processes

SIZES = [13, 0, 3, 8, 6, 3]


@pytest.mark.parametrize("style", STYLES)
def test_every_position_resumes_exactly(style):
    epochs = check_every_position(lambda: shards_of(style, SIZES))
    plain = shards_of(style, SIZES)
    assert epochs == [oracle(plain, 4, epoch) for epoch in range(3)]


@pytest.mark.parametrize("sizes", [[9] * 7, [0, 3, 4, 0, 3, 8, 2]])
def test_every_position_resumes_on_another_number_of_workers(sizes):
    def make():
        return [style(1000 * index, sizes[index]) for index, style in enumerate(STYLES)]

    plain = make()
    assert check_every_position(make, 2, 1) == [oracle(plain, 4, epoch) for epoch in range(3)]


def test_the_state_carries_a_generator_that_had_no_seed():
    check_every_position(lambda: [Reshuffling(0, 9, None), Reshuffling(50, 3, None)])


def test_a_restored_epoch_that_is_abandoned_is_followed_by_the_same_one():
    with opened(shards_of(Reshuffling, [5, 30])) as dataset:
        read(dataset)
        iterator = iter(dataset)
        read(iterator, steps=4)
        state, expected = saved(iterator), read(dataset)
    with opened(shards_of(Reshuffling, [5, 30])) as dataset:
        dataset.load_state_dict(state)
        iter(dataset)
        assert read(dataset) == expected


def test_of_a_shard_with_state_only_the_first_rows_are_read_again():
    seen = []

    class Logged(Counting):
        def example(self, number):
            seen.append(number)
            return number

    state = state_after(10, shards_of(Counting, [48, 48]), count=8)
    with opened(shards_of(Logged, [48, 48]), 8) as dataset:
        seen.clear()
        dataset.load_state_dict(state)
        read(dataset)
    # Those of shard 0 are known from the batch that gave the signature.
    assert seen == [*range(1000, 1004), *range(40, 48), *range(1040, 1048)]


def test_a_fresh_one_shot_generator_resumes():
    state = state_after(1, [iter(range(11))])
    assert resume(state, [iter(range(11))]) == [[4, 5, 6, 7], [8, 9, 10]]


class Busy(Counting):
    def __init__(self, first, size):
        super().__init__(first, size)
        self.state = {"seen": [], "counts": np.zeros(100, np.int32), "warm_up": 1, 7: (b"\0", 0)}

    def example(self, number):
        self.state["seen"].append(number)
        self.state["counts"][number] += 1
        if number == 5:
            del self.state["warm_up"]
            self.state[7] = {"now": "a dict"}
        return number

    def state_dict(self):
        self.state["at"] = self.at
        return self.state


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_change_is_in_the_saved_state_and_none_from_reading_ahead(num_workers):
    with opened([Busy(0, 40)], num_workers=num_workers) as dataset:
        iterator = iter(dataset)
        for rows in (4, 8, 12):
            next(iterator)
            state = decode(saved(iterator)["source"]["shards"][0]["state"])["shard"]
            assert state["seen"] == list(range(rows))
            assert state["counts"].tolist() == [1] * rows + [0] * (100 - rows)
            assert ("warm_up" in state) == (rows == 4)
            assert state[7] == ((b"\0", 0) if rows == 4 else {"now": "a dict"})


def test_megabytes_of_unchanging_state_is_neither_sent_nor_encoded_again(monkeypatch):
    class Heavy(Counting):
        def __init__(self, first, size):
            super().__init__(first, size)
            self.blob = bytes([first % 7]) * 2_000_000

        def state_dict(self):
            return {"at": self.at, "blob": self.blob}

    sizes, receive = [], Process.receive

    def measured(process):
        reply = receive(process)
        sizes.append(len(reply.data) + sum(array.nbytes for array in reply.large))
        return reply

    monkeypatch.setattr(Process, "receive", measured)
    expected = oracle(shards_of(Counting, [400, 400]), 4)
    with opened(shards_of(Heavy, [400, 400]), num_workers=2) as dataset:
        iterator = iter(dataset)
        read(iterator, steps=37)
        state = iterator.state_dict()
        assert read(iterator, steps=160) == expected[37:197]
        assert len(sizes) >= 197 and max(sizes) < 1000

        def blob_text(state):
            return dict(dict(state["source"]["shards"][0]["state"]["dict"])["shard"]["dict"])[
                "blob"
            ]

        assert blob_text(iterator.state_dict())["bytes"] is blob_text(state)["bytes"]
        assert len(str(state)) < 5_500_000  # each blob once
        dataset.load_state_dict(state)
        assert read(dataset) == expected[37:]


def test_a_state_that_cannot_be_saved_is_an_error_only_when_saving():
    class Odd(Counting):
        def state_dict(self):
            return {"at": self.at, "rng": random.Random(0)}

    with opened([Odd(0, 8)]) as dataset:
        iterator = iter(dataset)
        assert len(read(iterator, steps=2)) == 2
        with pytest.raises(TypeError, match=r"shards\[0\].*\['rng'\] is of type random.Random"):
            iterator.state_dict()


@pytest.mark.parametrize(
    ("num_workers", "steps", "other", "message"),
    [
        (1, 2, [range(1, 11), range(3)], "Shard 0 .* rows 4 to 7 have the fingerprint"),
        (0, 2, [range(5), range(3)], "Shard 0 .* ended after 5 rows, not 8"),
        (0, 3, [range(10), range(2)], "Shard 1 .* had 3 rows"),
        (1, 3, [range(10), range(1, 4)], "leftovers are not what they were"),
    ],
)
def test_other_data_is_refused_and_the_source_stays_usable(num_workers, steps, other, message):
    state = state_after(steps, [range(10), range(3)])
    with opened(other, num_workers=num_workers) as dataset:
        with pytest.raises(ValueError, match=message):
            dataset.load_state_dict(state)
        assert read(dataset) == oracle(other, 4)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([range(9), range(1000, 1009)], "state_dict.*range lacks"),
        (shards_of(Reshuffling, [9, 9]), r"KeyError\('order'\).*shard 0"),
    ],
)
def test_the_state_of_another_kind_of_shard_is_refused(shards, message):
    with pytest.raises(ValueError, match=message):
        resume(state_after(1, shards_of(Counting, [9, 9])), shards)


def edited(state, **changes):
    content = {key: value for key, value in {**state, **changes}.items() if key != "checksum"}
    return {**content, "checksum": checksum(content)}


def test_a_state_whose_rows_do_not_add_up_is_refused():
    state = state_after(1, shards_of(Counting, [9, 9]))
    with pytest.raises(ValueError, match="does not fit step 0 with 4 rows"):
        resume(edited(state, step=0), shards_of(Counting, [9, 9]))
    state["source"]["shards"].reverse()
    with pytest.raises(ValueError, match=r"shards \[1, 0\], but this client reads \[0, 1\]"):
        resume(edited(state), shards_of(Counting, [9, 9]))


def test_a_damaged_state_is_refused_or_harmless():
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    refused = 0
    with opened([Counting(0, 9), Plain(50, 6), range(2)]) as dataset, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The state may be from other data")
        iterator = iter(dataset)
        read(iterator, steps=3)
        state, rest = saved(iterator), read(iterator)
        for number in range(len(list(places(state["source"])))):
            for junk in (None, -1, 2**70, "x", [], [[]], {}):
                source = copy.deepcopy(state["source"])
                node, key = list(places(source))[number]
                node[key] = junk
                try:
                    dataset.load_state_dict(edited(state, source=source))
                except ValueError:
                    refused += 1
        assert refused > 300
        dataset.load_state_dict(state)
        assert read(dataset) == rest


def test_killed_workers_change_no_batch():
    def make():
        return [style(1000 * index, 30 + index) for index, style in enumerate(STYLES)]

    rng, plain, before, kills = random.Random(0), make(), worker_processes(), 0
    with opened(make(), num_workers=2) as dataset:
        for epoch in range(2):
            iterator, batches, expected = iter(dataset), [], oracle(plain, 4, epoch)
            # Among the last steps too, and between epochs.
            fatal = {*rng.sample(range(len(expected)), 2), len(expected) - 6 * epoch}
            while batch := read(iterator, steps=1):
                batches += batch
                if len(batches) in fatal and (pids := sorted(worker_processes() - before)):
                    os.kill(rng.choice(pids), signal.SIGKILL)
                    kills += 1
            assert batches == expected
    assert kills >= 4


class Dying:
    """No state. Slow enough that a replay takes several requests."""

    def __init__(self, marker=None, shuffled=False):
        self.marker, self.shuffled = marker, shuffled

    def __iter__(self):
        for row in range(24):
            time.sleep(0.012)
            if row == 18 and not (self.marker and self.marker.exists()):
                self.marker and self.marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield os.getpid() if self.shuffled else row


def test_a_new_worker_replays_a_shard_without_state(tmp_path):
    with opened([Dying(tmp_path / "died")], num_workers=1) as dataset:
        assert read(dataset) == oracle([range(24)], 4)
    assert (tmp_path / "died").exists()


def test_a_shard_that_a_new_worker_cannot_repeat_is_an_error(tmp_path):
    with (
        opened([Dying(tmp_path / "died", shuffled=True)], num_workers=1) as dataset,
        pytest.raises(InputError, match=r"Shard 0 lost its worker.*fingerprint"),
    ):
        read(dataset)


def test_a_row_that_kills_every_worker_is_an_error():
    with (
        opened([Dying()], num_workers=1) as dataset,
        pytest.raises(InputError, match="died 3 times while loading rows 16 to 19 of shard 0"),
    ):
        read(dataset)


class Noisy(Counting):
    """Reaches its own generator through a function."""

    def __init__(self, style):
        super().__init__(0, 10)
        self.rng = rng = random.Random(0)
        draw = rng.randrange

        def inner():
            return self.rng.randrange(1000)

        self.noise = {
            "self": inner,
            "part": lambda: rng.randrange(1000),
            "method": lambda: draw(1000),
            "nested": lambda: inner() + 0,
            "default": lambda rng=rng: rng.randrange(1000),
            "keyword": lambda *, rng=rng: rng.randrange(1000),
        }[style]

    def example(self, number):
        return self.noise()

    def state_dict(self):
        return self.at, self.rng.getstate()

    def load_state_dict(self, state):
        self.at = state[0]
        self.rng.setstate(state[1])


@pytest.mark.parametrize(
    ("style", "num_workers"),
    [*((s, 0) for s in ("self", "part", "method", "nested", "default", "keyword")), ("self", 1)],
)
def test_a_closure_over_the_shard_follows_its_copy(style, num_workers):
    expected = oracle([Noisy(style)], 4)
    with opened([Noisy(style)], num_workers=num_workers) as dataset:
        iterator = iter(dataset)
        assert read(iterator, steps=1) == expected[:1]
        state = saved(iterator)
    assert resume(state, [Noisy(style)], num_workers=num_workers) == expected[1:]
