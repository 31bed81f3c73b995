"""Samplers as users write them. `drawn` counts the indices that each has yielded."""

import random

import pytest

from dtensor_input import RandomSampler


class Base:
    def __init__(self, length):
        self.length, self.drawn = length, 0

    def __len__(self):
        return self.length


class ByEpoch(Base):
    """No state; it looks at its epoch for every index."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for position in range(self.length):
            self.drawn += 1
            yield (3 * self.epoch - position) % self.length


class RunsOn(Base):
    """No state and no epoch: one seeded generator shuffles one list in place, pass after pass."""

    def __init__(self, length, seed=0):
        super().__init__(length)
        self.random, self.order = random.Random(seed), list(range(length))

    def __iter__(self):
        self.random.shuffle(self.order)
        return iter(self.order)


class Counting(ByEpoch):
    """Counts on the sampler itself, and resets only when the next pass first runs."""

    done, loaded = 0, None

    def __iter__(self):
        self.done, self.loaded = self.loaded or 0, None
        while self.done < self.length:
            self.done += 1
            self.drawn += 1
            yield (5 * self.epoch + self.done) % self.length

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.loaded = state["done"]


class Drawing(Base):
    """Draws as it goes, and resets at the end of a pass. Its state is not JSON."""

    def __init__(self, length):
        super().__init__(length)
        self.random, self.done = random.Random(4), 0

    def __iter__(self):
        while self.done < self.length:
            self.done += 1
            self.drawn += 1
            yield self.random.randrange(self.length)
        self.done = 0

    def state_dict(self):
        return {0: self.done, "random": self.random.getstate()}

    def load_state_dict(self, state):
        self.done = state[0]
        self.random.setstate(state["random"])


class Mirrored(RandomSampler):
    """A subclass of ours that changes the order."""

    def __init__(self, length):
        super().__init__(range(length), seed=6)

    def __iter__(self):
        return (len(self) - 1 - index for index in super().__iter__())


def torchdata_random(length):
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    import torch

    return samplers.RandomSampler(range(length), generator=torch.Generator().manual_seed(3))


def torchdata_distributed(length):
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return samplers.StatefulDistributedSampler(range(length), num_replicas=1, rank=0)


def reverse(length):
    return list(range(length))[::-1]


KINDS = [
    reverse,
    ByEpoch,
    RunsOn,
    Counting,
    Drawing,
    Mirrored,
    torchdata_random,
    torchdata_distributed,
]


def plain_epochs(sampler, count):
    """What a plain loop over the sampler gives."""
    epochs = []
    for epoch in range(count):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        epochs.append(list(sampler))
    return epochs
