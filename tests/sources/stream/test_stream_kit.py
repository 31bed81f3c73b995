"""Shards in the styles people write, an oracle, and a stand-in for the training loop."""

import contextlib
import json
import threading

import numpy as np

from dtensor_input import StreamDataset
from dtensor_input.core import tree
from dtensor_input.sharding.assignment import Assignment
from dtensor_input.state.format import Saved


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


@contextlib.contextmanager
def bound(shards, count=4, group=0, groups=1, reads=True, pad=True, padded=False, **options):
    dataset = shards if isinstance(shards, StreamDataset) else StreamDataset(shards, **options)
    source = dataset._bind(
        Assignment(
            global_batch_size=count * groups,
            rows=np.arange(count) + group * count,
            group=group,
            num_groups=groups,
            num_clients=groups,
            reads=reads,
            keeps_partial=pad,
            shared_seed=0,
            padded=lambda element: [padded] * len(tree.flatten(element)),
        )
    )
    try:
        yield source
    finally:
        source.close()


class Loop:
    """Reads one pass as the pipeline does: two steps ahead, with a deadline."""

    def __init__(self, source, epoch=0, saved=None, ahead=2):
        self.reader, self.step = source.open(epoch, saved), saved.step if saved else 0
        self._chunks, self._ahead = [], ahead

    def next(self):
        deadline = threading.Timer(60, self.reader.close)
        deadline.start()
        try:
            while len(self._chunks) <= self._ahead and None not in self._chunks:
                self._chunks.append(self.reader.read())
        finally:
            deadline.cancel()
        if self._chunks[0] is None:
            self.reader.finish()
            self.reader.close()
            return None
        chunk = self._chunks.pop(0)
        self.reader.commit(chunk)
        self.step += 1
        return chunk.leaves[0].tolist()

    def rest(self):
        return list(iter(self.next, None))

    def save(self):
        return saved_at(self.step, self.reader.state())


def saved_at(step, state):
    return Saved(step, 0, json.loads(json.dumps(state, allow_nan=False, sort_keys=True)))


def test_the_oracle_on_an_example_worked_by_hand():
    shards = [[1, 2, 3, 4, 5], [], [6], [7, 8, 9]]
    assert oracle(shards, 2) == [[1, 2], [7, 8], [3, 4], [5, 6], [9]]
