"""Random orders as pure functions of a seed, an epoch and a position.

Saved states rely on these results, so they may never change. They use nothing but BLAKE2 and
integer arithmetic, which no version of NumPy can alter.
"""

import hashlib
import math
from typing import Any

import numpy as np

from ..core.errors import check_int
from ..core.types import Array

MAX_LENGTH = 2**62

_ROUNDS = 8
# A Feistel network with narrow halves favours some orders, so up to here random keys are sorted.
_SORT_UP_TO = 1024


def check_seed(seed: Any) -> int:
    number = check_int("seed", seed, 0)
    if number >= 2**64:
        raise ValueError(f"seed must be below 2**64, got {number}.")
    return number


def shuffled(positions: Array, length: int, seed: int, epoch: int) -> Array:
    """The indices at `positions` of a permutation of `range(length)`.

    Positions from `length` on run through further, unrelated permutations.
    """
    keys = _keys("shuffle", seed, epoch)
    laps, places = np.divmod(positions.astype(np.uint64), np.uint64(length))
    if length <= _SORT_UP_TO:
        distinct, which = np.unique(laps, return_inverse=True)
        salts = _mix(distinct + keys[0])[:, None]
        ranks = _mix(_mix(np.arange(length, dtype=np.uint64) + salts) ^ keys[1])
        return np.argsort(ranks, axis=1, kind="stable")[which, places].astype(np.int64)

    # The network permutes a rectangle just larger than `length`; what falls outside goes again.
    salts = _mix(laps + keys[_ROUNDS])
    indices = _feistel(places, length, keys, salts)
    outside = np.flatnonzero(indices >= np.uint64(length))
    while outside.size:
        indices[outside] = _feistel(indices[outside], length, keys, salts[outside])
        outside = outside[indices[outside] >= np.uint64(length)]
    return indices.astype(np.int64)


def drawn(positions: Array, length: int, seed: int, epoch: int) -> Array:
    """The indices at `positions` of independent, uniform draws from `range(length)`."""
    keys = _keys("draw", seed, epoch)
    starts = _mix(positions.astype(np.uint64) + keys[0])
    words = _mix(starts ^ keys[1])
    # Words above the last whole multiple of `length` would favour low indices.
    last = np.uint64(2**64 - 2**64 % length - 1)
    while (unfair := np.flatnonzero(words > last)).size:
        starts[unfair] = _mix(starts[unfair] + keys[2])
        words[unfair] = _mix(starts[unfair] ^ keys[1])
    return (words % np.uint64(length)).astype(np.int64)


def row_rng(seed: int, epoch: int, position: int) -> np.random.Generator:
    """The generator that `transform` gets for one position of one epoch."""
    digest = hashlib.blake2b(f"row {seed} {epoch} {position}".encode(), digest_size=16).digest()
    entropy = np.frombuffer(digest, "<u4")
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(entropy)))


def _keys(purpose: str, seed: int, epoch: int) -> Array:
    halves = (hashlib.blake2b(f"{purpose} {seed} {epoch} {half}".encode()) for half in (0, 1))
    return np.frombuffer(b"".join(half.digest() for half in halves), "<u8")


def _feistel(values: Array, length: int, keys: Array, salts: Array) -> Array:
    side = math.isqrt(length - 1) + 1
    height, width = np.uint64(side), np.uint64(-(-length // side))
    row, column = np.divmod(values, width)
    for step in range(0, _ROUNDS, 2):
        row = (row + (_mix((column + keys[step]) ^ salts) >> np.uint64(1))) % height
        column = (column + (_mix((row + keys[step + 1]) ^ salts) >> np.uint64(1))) % width
    return row * width + column


def _mix(words: Array) -> Array:
    """SplitMix64's finaliser: a bijection in which each bit of input flips half the output."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
