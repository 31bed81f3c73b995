import collections
import hashlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dtensor_input.order.permutation import drawn, row_rng, shuffled

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def order(length, seed=0, epoch=0):
    return shuffled(np.arange(length), length, seed, epoch)


def assert_even(counts):
    """A chi-squared test, two-sided, at five standard deviations."""
    counts = np.ravel(counts)
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(statistic - (counts.size - 1)) < 5 * math.sqrt(2 * counts.size)


def reference(position, length, seed, epoch):
    """The released order once more, in Python's own integers."""

    def mix(word):
        word %= 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    raw = b"".join(hashlib.blake2b(f"shuffle {seed} {epoch} {h}".encode()).digest() for h in "01")
    keys = [int.from_bytes(raw[at : at + 8], "little") for at in range(0, 128, 8)]
    lap, index = divmod(position, length)
    if length <= 1024:
        salt = mix(lap + keys[0])
        return sorted(range(length), key=lambda i: mix(mix(i + salt) ^ keys[1]))[index]
    height = math.isqrt(length - 1) + 1
    width, salt = -(-length // height), mix(lap + keys[8])
    while True:
        row, column = divmod(index, width)
        for step in range(0, 8, 2):
            row = (row + (mix((column + keys[step]) ^ salt) >> 1)) % height
            column = (column + (mix((row + keys[step + 1]) ^ salt) >> 1)) % width
        if (index := row * width + column) < length:
            return index


def test_released_values():
    assert order(10, seed=0).tolist() == [2, 7, 5, 9, 0, 4, 1, 3, 8, 6]
    assert order(10, seed=7, epoch=3).tolist() == [1, 4, 3, 2, 7, 0, 9, 8, 5, 6]
    assert order(50_000, seed=1)[:5].tolist() == [23726, 44702, 855, 33201, 23855]
    assert shuffled(np.array([0, 10**9]), 2**62, 2**64 - 1, 9).tolist() == [
        3695311212543628937,
        3475437543427107683,
    ]
    assert drawn(np.arange(6), 1000, 5, 2).tolist() == [52, 297, 366, 583, 73, 308]
    assert row_rng(3, 1, 4).bit_generator.random_raw(2).tolist() == [
        16480100297720942127,
        2237373662041205047,
    ]


@quick
@given(
    st.integers(1, 1100) | st.integers(1, 2**62),
    st.integers(0, 2**62),
    st.integers(0, 2**64 - 1),
    st.integers(0, 99),
)
def test_order_is_plain_integer_arithmetic(length, position, seed, epoch):
    found = shuffled(np.array([position]), length, seed, epoch)
    assert found.dtype == np.int64
    assert found.tolist() == [reference(position, length, seed, epoch)]


def test_every_length_gives_a_bijection():
    for length in [*range(1, 70), *range(1020, 1100), 4096, 4097, 65_537, 300_007]:
        assert np.array_equal(np.sort(order(length, seed=length)), np.arange(length))


@quick
@given(st.integers(2**32, 2**62), st.integers(0, 2**64 - 1))
def test_huge_lengths_stay_in_range_without_repeats(length, seed):
    indices = shuffled(np.arange(length - 2000, length), length, seed, 0)
    assert 0 <= indices.min() <= indices.max() < length
    assert len(set(indices.tolist())) == 2000


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_orders_of_a_few_rows_are_equally_likely(length):
    orders = (tuple(order(length, seed % 60, seed // 60)) for seed in range(3600))
    counts = collections.Counter(orders)
    assert len(counts) == math.factorial(length)
    assert_even(np.array(list(counts.values())))


@pytest.mark.parametrize("length", [100, 1025, 1031, 5000])
def test_places_and_neighbours_are_even(length):
    orders = np.array([order(length, seed) for seed in range(300)])
    # The bins are of unequal size unless they divide the length.
    bins = next(count for count in (25, 1) if length % count == 0)
    if bins > 1:
        places = np.broadcast_to(np.arange(length), orders.shape)
        cells = (places * bins // length) * bins + orders * bins // length
        counts = np.bincount(cells.ravel())
        # Rows and columns have fixed sums, which takes away degrees of freedom.
        statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
        assert abs(statistic - (bins - 1) ** 2) < 5 * math.sqrt(2) * bins
    for gap in (1, math.isqrt(length), math.isqrt(length) + 1):
        steps = (orders[:, gap:] - orders[:, :-gap]) % length
        assert_even(np.bincount(steps.ravel(), minlength=length)[1:])


def test_seeds_epochs_and_laps_give_unrelated_orders():
    length = 3000
    orders = [order(length, seed, epoch) for seed in (0, 1, 2, 11) for epoch in (0, 1, 2, 11)]
    orders.append(shuffled(np.arange(length, 2 * length), length, 0, 0))
    for number, one in enumerate(orders):
        for other in orders[:number]:
            assert (one == other).sum() < 10
            assert abs(np.corrcoef(one, other)[0, 1]) < 0.08


def test_draws_are_even_also_where_a_remainder_would_not_be():
    assert_even(np.bincount(drawn(np.arange(70_000), 70, 0, 0)))
    length = 2**64 * 2 // 9  # a plain remainder would favour the lower half by a quarter
    assert abs((drawn(np.arange(40_000), length, 0, 0) < length // 2).mean() - 0.5) < 0.01


def test_row_generators_depend_on_each_argument_and_spawn_alike():
    keys = [(s, e, p) for s in (0, 1, 11) for e in (0, 1, 11) for p in (0, 1, 11, 2**40)]
    assert len({row_rng(*key).random() for key in keys}) == len(keys)
    assert row_rng(1, 2, 3).spawn(1)[0].random() == row_rng(1, 2, 3).spawn(1)[0].random()
