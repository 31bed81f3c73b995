"""Graph loops that several tests run."""

import copy

import tensorflow as tf

from dtensor_input import _tf


@tf.function
def total(iterator):
    result = next(iterator)
    for batch in iterator:
        result += batch
    return result


def sum_of_two(name, read):
    """Its name is taken, as DTensor's compiler now and then brings about by chance."""
    other = copy.deepcopy(tf.function(lambda: tf.constant(0)).get_concrete_function().function_def)
    other.signature.name = f"{name}_cond"
    _tf.function.add_function_def(other)
    body = lambda n, total: (n + 1, total + tf.reduce_sum(read()))  # noqa: E731
    return tf.while_loop(lambda n, _: n < 2, body, (0, tf.constant(0, tf.int64)), name=name)[1]
