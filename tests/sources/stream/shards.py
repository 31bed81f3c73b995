"""Shards in the styles people write, an oracle, and short ways to read them on a mesh."""

import itertools
import json

import numpy as np

import dtensor_input as di
from tests.support.processes import DEADLINE


class Plain:
    """No state. Its order depends on the epoch."""

    def __init__(self, first, size):
        self.first, self.size, self.epoch = first, size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(self.size) + self.first


class Counting:
    """Goes on from its counter, which it resets at the end."""

    def __init__(self, first, size):
        self.first, self.size, self.at = first, size, 0

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield self.example(self.first + self.at - 1)
        self.at = 0

    def example(self, number):
        return number

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Marked(Counting):
    """Starts over unless a state was just loaded. After a pass its state still says the end."""

    mark = 0

    def __iter__(self):
        start, self.mark = self.mark, 0
        for self.at in range(start + 1, self.size + 1):  # noqa: B020
            yield self.first + self.at - 1

    def load_state_dict(self, state):
        self.mark = self.at = state["at"]


class Reshuffling:
    """Has no set_epoch: one generator, carried from pass to pass, shuffles a list in place."""

    def __init__(self, first, size, seed=0):
        self.order, self.at = list(range(first, first + size)), 0
        self.rng = np.random.default_rng(seed)
        self.rng.shuffle(self.order)

    def __iter__(self):
        while self.at < len(self.order):
            self.at += 1
            yield self.order[self.at - 1]
        self.at = 0
        self.rng.shuffle(self.order)

    def state_dict(self):
        return {"order": self.order, "at": self.at, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.order, self.at = state["order"], state["at"]
        self.rng.bit_generator.state = state["rng"]


class OwnIterator(Counting):
    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == self.size:
            raise StopIteration
        self.at += 1
        return self.first + self.at - 1


class WithIterator:
    """The state is in its iterator."""

    def __init__(self, first, size):
        self.arguments = first, size

    def __iter__(self):
        return iter(OwnIterator(*self.arguments))


def listed(first, size):
    return list(range(first, first + size))


STYLES = [listed, Plain, Counting, Marked, Reshuffling, OwnIterator, WithIterator]


def shards_of(style, sizes):
    return [style(1000 * index, size) for index, size in enumerate(sizes)]


def oracle(shards, count, epoch=0):
    """One epoch's batches, from a plain Python pass over each shard."""
    rows = []
    for shard in shards:
        if hasattr(shard, "set_epoch"):
            shard.set_epoch(epoch)
        rows.append(list(shard))
    turns = sorted(
        (start, index)
        for index, shard in enumerate(rows)
        for start in range(0, len(shard) - count + 1, count)
    )
    rest = [row for shard in rows for row in shard[len(shard) - len(shard) % count :]]
    return [rows[index][start : start + count] for start, index in turns] + [
        rest[start : start + count] for start in range(0, len(rest), count)
    ]


def opened(shards, count=4, mesh=None, last_batch="pad", prefetch=2, check_data=True, **options):
    return di.DTensorDataset(
        shards if isinstance(shards, di.StreamDataset) else di.StreamDataset(shards, **options),
        mesh=mesh or di.testing.cpu_mesh(batch=1),
        global_batch_size=count,
        batch_dim="batch",
        last_batch=last_batch,
        prefetch=prefetch,
        check_data=check_data,
        timeout=DEADLINE,
    )


def read(batches, epoch=None, steps=None):
    """The real rows of each batch; of a dict, those under "x"."""
    if epoch is not None:
        batches.set_epoch(epoch)
    found = []
    for step in map(di.to_numpy, itertools.islice(batches, steps)):
        batch, mask = step if isinstance(step, tuple) else (step, slice(None))
        found.append((batch["x"] if isinstance(batch, dict) else batch)[mask].tolist())
    return found


def saved(holder):
    return json.loads(json.dumps(holder.state_dict(), allow_nan=False, sort_keys=True))


def state_after(steps, shards, **options):
    with opened(shards, **options) as dataset:
        iterator = iter(dataset)
        read(iterator, steps=steps)
        return saved(iterator)


def resume(state, shards, **options):
    with opened(shards, **options) as dataset:
        dataset.load_state_dict(state)
        return read(dataset)


def check_every_position(make, saving=0, restoring=0, epochs=3):
    """Restores from every step of all epochs but the last, and compares all that follows."""
    states, expected = [], []
    with opened(make(), num_workers=saving) as dataset:
        for _ in range(epochs):
            states.append(saved(dataset))
            iterator, batches = iter(dataset), []
            while batch := read(iterator, steps=1):
                batches += batch
                states.append(saved(iterator))
            expected.append(batches)
    with opened(make(), num_workers=restoring) as dataset:
        for state in reversed([state for state in states if state["epoch"] < epochs - 1]):
            dataset.load_state_dict(state)
            assert saved(dataset) == state
            assert read(dataset) == expected[state["epoch"]][state["step"] :]
            assert read(dataset) == expected[state["epoch"] + 1]
    return expected
