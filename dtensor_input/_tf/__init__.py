"""All use of TensorFlow's private APIs, which a new TensorFlow release is checked against."""

from . import (
    coordination,
    data,
    dtensor,
    eager,
    function,
    iterator_state,
    nodes,
    queues,
    service,
    stages,
)

__all__ = [
    "coordination",
    "data",
    "dtensor",
    "eager",
    "function",
    "iterator_state",
    "nodes",
    "queues",
    "service",
    "stages",
]
