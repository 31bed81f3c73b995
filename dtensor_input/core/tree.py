"""Nested tuples, lists and mappings, in `tf.nest`'s order but without importing TensorFlow."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np


def flatten(structure: Any) -> list[Any]:
    """The leaves of `structure`. Mappings are read in the order of their sorted keys."""
    if type(structure) is np.ndarray:  # far quicker to tell than that it is no Mapping
        return [structure]
    if isinstance(structure, Mapping):
        return [leaf for key in sorted(structure) for leaf in flatten(structure[key])]
    if isinstance(structure, tuple | list):
        return [leaf for child in structure for leaf in flatten(child)]
    return [structure]


def names(structure: Any, prefix: str = "element") -> list[str]:
    """How messages call each leaf: `element['image']`, `element[0].label`."""
    if isinstance(structure, Mapping):
        children = [(f"[{key!r}]", structure[key]) for key in sorted(structure)]
    elif isinstance(structure, tuple) and hasattr(structure, "_fields"):
        children = [(f".{field}", getattr(structure, field)) for field in structure._fields]
    elif isinstance(structure, tuple | list):
        children = [(f"[{index}]", child) for index, child in enumerate(structure)]
    else:
        return [prefix]
    return [name for step, child in children for name in names(child, prefix + step)]


def unflatten(template: Any, leaves: Iterable[Any]) -> Any:
    """A structure like `template` that holds `leaves`."""
    return _fill(template, iter(leaves))


def _fill(template: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(template, Mapping):
        filled = {key: _fill(template[key], leaves) for key in sorted(template)}
        kind = OrderedDict if isinstance(template, OrderedDict) else dict
        return kind((key, filled[key]) for key in template)
    if isinstance(template, tuple | list):
        children = [_fill(child, leaves) for child in template]
        if hasattr(template, "_fields"):
            return type(template)(*children)
        return tuple(children) if isinstance(template, tuple) else children
    return next(leaves)
