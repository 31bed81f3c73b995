"""Calls that DTensor cannot compile at the first try."""

import pytest
import tensorflow as tf

from tests.graph.loops import sum_of_two
from tests.graph.test_function import counter
from tests.mesh.test_slices import Dataset, by_batch
from tests.support.oracle import dtensor, rows_of


def inside(name, iterator):
    return sum_of_two(name, lambda: next(iterator))


def before(name, iterator):
    batch = next(iterator)
    return sum_of_two(name, lambda: batch)


def twice_before(name, iterator):
    batch = next(iterator) + next(iterator)
    return sum_of_two(name, lambda: batch)


def test_the_name_is_one_that_dtensor_wants(mesh):
    batch = next(iter(by_batch(Dataset.range(4), mesh, 4)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="function with the same name"):
        tf.function(lambda rows: sum_of_two("plain", lambda: rows))(batch)


@pytest.mark.skipif(
    tf.__version__.startswith("2.18"), reason="there a name that is staged so often clashes again"
)
@pytest.mark.parametrize(
    ("reading", "rows", "times"), [(inside, 8, 1), (before, 4, 2), (twice_before, 8, 2)]
)
def test_the_call_is_compiled_again_and_nothing_is_lost(mesh, reading, rows, times):
    iterator, seen = iter(by_batch(Dataset.range(99), mesh, 4)), counter(mesh)
    step = tf.function(lambda it: seen.assign_add(reading(reading.__name__, it)))
    seen.assign_add(seen + 1000)  # may still be pending
    for _ in range(3):
        step(iterator)
    expected = 1000 + times * sum(range(3 * rows))
    assert [part.numpy() for part in dtensor.unpack(seen + 0)] == [expected] * 8
    assert rows_of([next(iterator)]) == [list(range(3 * rows, 3 * rows + 4))]
