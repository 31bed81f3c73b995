"""Saving, restoring and losing workers, without a mesh."""

import copy
import dataclasses
import os
import random
import signal
import time

import numpy as np
import pytest

from dtensor_input import InputError
from dtensor_input.state.values import decode
from dtensor_input.workers.process import Process
from tests.sources.stream.test_stream_kit import (
    STYLES,
    Counting,
    Loop,
    Plain,
    Reshuffling,
    bound,
    oracle,
    saved_at,
    shards_of,
)
from tests.support.processes import worker_processes

SIZES = [13, 0, 3, 8, 6, 3]


def check_every_position(make, count=4, saving=0, restoring=0, epochs=3, **options):
    """Restores from every step of all epochs but the last, and compares all that follows."""
    saves, expected = [], []
    with bound(make(), count, num_workers=saving, **options) as source:
        for epoch in range(epochs):
            saves.append((epoch, saved_at(0, source.state_at_start(epoch))))
            loop, batches = Loop(source, epoch), []
            while batch := loop.next():
                batches.append(batch)
                saves.append((epoch, loop.save()))
            expected.append(batches)
    with bound(make(), count, num_workers=restoring, **options) as source:
        for epoch, saved in reversed([save for save in saves if save[0] < epochs - 1]):
            loop = Loop(source, epoch, saved)
            assert loop.save() == saved
            assert loop.rest() == expected[epoch][saved.step :]
            assert Loop(source, epoch + 1).rest() == expected[epoch + 1]
    return expected


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("saving", "restoring"), [(0, 0), (2, 1)])
def test_every_position_resumes_exactly(style, saving, restoring):
    epochs = check_every_position(lambda: shards_of(style, SIZES), 4, saving, restoring)
    plain = shards_of(style, SIZES)
    assert epochs == [oracle(plain, 4, epoch) for epoch in range(3)]


def test_the_state_carries_a_generator_that_had_no_seed():
    check_every_position(lambda: [Reshuffling(0, 9, None), Reshuffling(50, 3, None)])


def test_a_restored_epoch_that_is_abandoned_is_followed_by_the_same_one():
    def run(restore):
        with bound(shards_of(Reshuffling, [5, 30])) as source:
            Loop(source).rest()
            loop = Loop(source, 1)
            [loop.next() for _ in range(4)]
            loop.reader.close()
            if not restore:
                return Loop(source, 2).rest()
        with bound(shards_of(Reshuffling, [5, 30])) as source:
            Loop(source, 1, loop.save()).reader.close()
            return Loop(source, 2).rest()

    assert run(restore=True) == run(restore=False)


def test_a_group_that_has_run_out_resumes_at_the_other_groups_step():
    with bound([range(5), range(50)], groups=2) as source:
        loop = Loop(source)
        loop.rest()
        assert Loop(source, 0, dataclasses.replace(loop.save(), step=9)).rest() == []


def test_a_shard_with_state_is_not_read_again():
    read = []

    class Logged(Counting):
        def example(self, number):
            read.append(number)
            return number

    with bound([Logged(0, 50)]) as source:
        loop = Loop(source)
        [loop.next() for _ in range(10)]
        read.clear()
        Loop(source, 0, loop.save()).rest()
    assert read == list(range(40, 50))


def test_a_fresh_one_shot_generator_resumes():
    with bound([iter(range(11))]) as source:
        loop = Loop(source)
        loop.next()
    with bound([iter(range(11))]) as source:
        assert Loop(source, 0, loop.save()).rest() == [[4, 5, 6, 7], [8, 9, 10]]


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
    with bound([Busy(0, 40)], num_workers=num_workers) as source:
        loop = Loop(source)
        for rows in (4, 8, 12):
            loop.next()
            state = decode(loop.save().state["shards"][0]["state"])["shard"]
            assert state["seen"] == list(range(rows))
            assert state["counts"].tolist() == [1] * rows + [0] * (100 - rows)
            assert ("warm_up" in state) == (rows == 4)
            assert state[7] == ((b"\0", 0) if rows == 4 else {"now": "a dict"})


def test_20_mb_of_unchanging_state_is_neither_sent_nor_encoded_again(monkeypatch):
    class Heavy(Counting):
        def __init__(self, first, size):
            super().__init__(first, size)
            self.blob = bytes([first % 7]) * 20_000_000

        def state_dict(self):
            return {"at": self.at, "blob": self.blob}

    sizes, receive = [], Process.receive

    def measured(process):
        reply = receive(process)
        sizes.append(len(reply.data) + sum(array.nbytes for array in reply.large))
        return reply

    monkeypatch.setattr(Process, "receive", measured)
    expected = oracle(shards_of(Counting, [400, 400]), 4)
    with bound(shards_of(Heavy, [400, 400]), num_workers=2) as source:
        loop = Loop(source)
        [loop.next() for _ in range(37)]
        state = loop.reader.state()
        assert loop.rest() == expected[37:]
        assert len(sizes) >= 200 and max(sizes) < 1000

        def blob_text(state):
            return dict(dict(state["shards"][0]["state"]["dict"])["shard"]["dict"])["blob"]["bytes"]

        assert blob_text(loop.reader.state()) is blob_text(state)
        assert len(str(state)) < 55_000_000  # each blob once
        assert Loop(source, 0, saved_at(37, state)).rest() == expected[37:]


def test_a_state_that_cannot_be_saved_is_an_error_only_when_saving():
    class Odd(Counting):
        def state_dict(self):
            return {"at": self.at, "rng": random.Random(0)}

    with bound([Odd(0, 8)]) as source:
        loop = Loop(source)
        assert len(loop.rest()) == 2
        with pytest.raises(TypeError, match=r"shards\[0\].*\['rng'\] is of type random.Random"):
            loop.save()


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("steps", "other", "message"),
    [
        (2, [range(1, 11), range(3)], "Shard 0 .* rows 4 to 7 have the fingerprint"),
        (2, [range(5), range(3)], "Shard 0 .* ended after 5 rows, not 8"),
        (3, [range(10), range(2)], "Shard 1 .* had 3 rows"),
        (3, [range(10), range(1, 4)], "leftovers are not what they were"),
    ],
)
def test_other_data_is_refused_and_the_source_stays_usable(num_workers, steps, other, message):
    with bound([range(10), range(3)]) as source:
        loop = Loop(source)
        [loop.next() for _ in range(steps)]
    with bound(other, num_workers=num_workers) as source:
        with pytest.raises(ValueError, match=message):
            source.open(0, loop.save())
        assert Loop(source).rest() == oracle(other, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": 1}, r"shards \[0\], but this client reads \[1\]"),
        ({"count": 3}, "does not fit step 1 with 3 rows"),
        ({"count": 2}, "does not fit step 1 with 2 rows"),
        ({"shards": [range(9)] * 2}, "state_dict.*range lacks"),
        ({"shards": shards_of(Reshuffling, [9, 9])}, r"KeyError\('order'\).*shard 0"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(options, message):
    with bound(shards_of(Counting, [9, 9]), groups=2) as source:
        loop = Loop(source)
        loop.next()
    options = {"shards": shards_of(Counting, [9, 9]), "groups": 2, **options}
    with bound(**options) as source, pytest.raises(ValueError, match=message):
        source.open(0, loop.save())


def test_a_damaged_state_is_refused_or_harmless():
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    refused = 0
    with bound([Counting(0, 9), Plain(50, 6), range(2)]) as source:
        loop = Loop(source)
        [loop.next() for _ in range(3)]
        saved = loop.save()
        for number in range(len(list(places(saved.state)))):
            for junk in (None, -1, 2**70, "x", [], [[]], {}):
                state = copy.deepcopy(saved.state)
                node, key = list(places(state))[number]
                node[key] = junk
                try:
                    source.open(0, saved_at(3, state)).close()
                except ValueError:
                    refused += 1
        assert refused > 300
        assert Loop(source, 0, saved).rest() == loop.rest()


@pytest.mark.parametrize("seed", range(2))
def test_killed_workers_change_no_batch(seed):
    def make():
        return [style(1000 * index, 30 + index) for index, style in enumerate(STYLES)]

    rng, plain, before, kills = random.Random(seed), make(), worker_processes(), 0
    with bound(make(), num_workers=2) as source:
        for epoch in range(2):
            loop, batches, expected = Loop(source, epoch), [], oracle(plain, 4, epoch)
            # Among the last steps too, and between epochs.
            fatal = {*rng.sample(range(len(expected)), 2), len(expected) - 6 * epoch}
            while batch := loop.next():
                batches.append(batch)
                if loop.step in fatal and (pids := sorted(worker_processes() - before)):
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
    with bound([Dying(tmp_path / "died")], num_workers=1) as source:
        assert Loop(source).rest() == oracle([range(24)], 4)
    assert (tmp_path / "died").exists()


def test_a_shard_that_a_new_worker_cannot_repeat_is_an_error(tmp_path):
    with (
        bound([Dying(tmp_path / "died", shuffled=True)], num_workers=1) as source,
        pytest.raises(InputError, match=r"Shard 0 lost its worker.*fingerprint"),
    ):
        Loop(source).rest()


def test_a_row_that_kills_every_worker_is_an_error():
    with (
        bound([Dying()], num_workers=1) as source,
        pytest.raises(InputError, match="died 3 times while loading rows 16 to 19 of shard 0"),
    ):
        Loop(source).rest()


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
    with bound([Noisy(style)], num_workers=num_workers) as source:
        loop = Loop(source)
        assert loop.next() == expected[0]
        saved = loop.save()
    with bound([Noisy(style)], num_workers=num_workers) as source:
        assert Loop(source, saved=saved).rest() == expected[1:]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_torchdata_nodes_loader_resumes(steps):
    nodes = pytest.importorskip("torchdata.nodes")
    with bound([nodes.Loader(nodes.IterableWrapper(range(8)))]) as source:
        loop = Loop(source)
        done = [loop.next() for _ in range(steps)]
        saved = loop.save()
    with bound([nodes.Loader(nodes.IterableWrapper(range(8)))]) as source:
        assert done + Loop(source, saved=saved).rest() == [[0, 1, 2, 3], [4, 5, 6, 7]]
