import math
from fractions import Fraction

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dtensor_input.order import permutation
from dtensor_input.order.mixing import Mix, parse_weights

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
weight = st.integers(0, 9) | st.floats(1e-9, 1e3)
weights = st.lists(weight, min_size=1, max_size=20).filter(any)
rows = st.integers(0, 50) | st.integers(2**32 - 99, 2**32 + 99) | st.integers(0, 2**62 - 400)


def mix_of(*stages):
    names = [f"s{number}" for number in range(len(stages[0][1]))]
    named = [(row, dict(zip(names, stage, strict=True))) for row, stage in stages]
    return Mix(parse_weights(names, named))


def assert_counts_up(mix, first, count=300):
    """Each row is the next of its source, by a tally kept one row at a time."""
    tally = mix.positions(first).tolist()
    for source, position in zip(*mix.locate(np.arange(first, first + count)), strict=True):
        assert position == tally[source]
        tally[source] += 1
    assert tally == mix.positions(first + count).tolist()


@quick
@given(weights, rows)
def test_every_count_is_near_its_exact_share_and_grows_row_by_row(weights, row):
    mix, exact = mix_of((0, weights)), [Fraction(str(weight)) for weight in weights]
    assert_counts_up(mix, row)
    counts = mix.positions(row).tolist()
    assert sum(counts) == row
    for count, weight in zip(counts, exact, strict=True):
        assert abs(count - row * weight / sum(exact)) <= (1 + math.log2(len(exact))) * bool(weight)


@quick
@given(st.data(), st.integers(1, 6), st.lists(st.integers(1, 120), min_size=1, max_size=4), rows)
def test_positions_run_on_through_a_schedule(data, sources, lengths, far):
    stage = st.lists(weight, min_size=sources, max_size=sources).filter(any)
    firsts = [0, *(far + np.cumsum(lengths) // 2 + np.arange(len(lengths)) + 1).tolist()]
    stages = [(first, data.draw(stage)) for first in firsts]
    mix = mix_of(*stages)
    assert_counts_up(mix, far)
    for (first, weights), end in zip(stages, firsts[1:], strict=False):
        alone = mix_of((0, weights)).positions(end - first)
        assert (mix.positions(end) - mix.positions(first)).tolist() == alone.tolist()


def test_a_tiny_weight_gets_its_rows():
    assert mix_of((0, [0.999, 0.001])).positions(5000).tolist() == [4995, 5]
    assert mix_of((0, [1, 2e-6])).positions(5_000_000).tolist() == [4_999_990, 10]


def test_the_scale_of_the_weights_changes_nothing():
    first, *others = (
        [0.6, 0.3, 0.1],
        [6, 3, 1],
        [1 / 5, 1 / 10, 1 / 30],
        np.float32([0.6, 0.3, 0.1]),
    )
    expected = mix_of((0, first)).locate(np.arange(5000))[0].tolist()
    for weights in others:
        assert mix_of((0, weights)).locate(np.arange(5000))[0].tolist() == expected


@quick
@given(
    st.lists(st.tuples(st.integers(1, 3000) | rows.map(lambda n: n + 1), rows, rows), min_size=1)
)
def test_many_shuffles_at_once_are_each_alone(orders):
    which = np.arange(40) % len(orders)
    places = np.array([(7919 * row) % orders[one][0] for row, one in enumerate(which)])
    pairs = zip(places, which, strict=True)
    alone = [permutation.shuffled(np.array([place]), *orders[one])[0] for place, one in pairs]
    assert permutation.shuffled_each(places, orders, which).tolist() == alone
