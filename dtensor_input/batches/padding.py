"""Padding: the value each leaf is filled with, and growing it to the sizes of its step."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import buffers, tree
from ..core.types import Array, Leaf, RaggedRows


def longest(leaf: Leaf) -> tuple[int, ...]:
    """The largest size of each dimension of a row."""
    if isinstance(leaf, RaggedRows):
        return tuple(leaf.shapes.max(axis=0, initial=0).tolist())
    return leaf.shape[1:]


def pad_leaf(leaf: Leaf, rows: int, row_shape: Sequence[int], fill: Any) -> Array:
    """An array `[rows, *row_shape]` that starts with `leaf` in every dimension, then has `fill`."""
    shape = (rows, *row_shape)
    if not isinstance(leaf, RaggedRows) and leaf.shape == shape:
        return leaf
    padded = buffers.empty(shape, leaf.values.dtype if isinstance(leaf, RaggedRows) else leaf.dtype)
    # Wrapped, because NumPy would strip a bytes object's trailing zeros on the way in.
    padded[...] = np.array(fill, padded.dtype)
    if not isinstance(leaf, RaggedRows):
        padded[tuple(map(slice, leaf.shape))] = leaf
        return padded
    start = 0
    for row, sizes, end in zip(
        padded, leaf.shapes.tolist(), leaf.shapes.prod(axis=1).cumsum().tolist(), strict=False
    ):
        row[tuple(map(slice, sizes))] = leaf.values[start:end].reshape(sizes)
        start = end
    return padded


def fill_values(padding_values: Any, element: Any) -> list[Any]:
    """The `padding_values` argument as one value, or None, for each leaf of `element`."""
    names = tree.names(element)
    given = tree.names(padding_values)
    if given == ["element"]:
        return [padding_values] * len(names)
    if given != names:
        raise ValueError(
            f"padding_values has the leaves {', '.join(given)}, but the element has "
            f"{', '.join(names)}. Give one value, or one per leaf in the element's structure."
        )
    return tree.flatten(padding_values)


def as_fill(value: Any, dtype: np.dtype[Any], name: str) -> Any:
    """`value` as a scalar of `dtype`. Text means zero to numbers, and a number b"" to text."""
    if hasattr(value, "numpy"):
        value = value.numpy()
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if value is not None and np.ndim(value):
        raise ValueError(f"padding_values for {name} must be a scalar, got {value!r}.")
    is_text = isinstance(value, str | bytes)
    if dtype.hasobject:
        return (value.encode() if isinstance(value, str) else bytes(value)) if is_text else b""
    if value is None or is_text:
        return np.zeros((), dtype)
    if not isinstance(value, numbers.Number | np.generic):
        raise TypeError(f"padding_values for {name} must be a number or a string, got {value!r}.")
    given = np.asarray(value)
    if not given.dtype.hasobject and (given.dtype.kind != "c" or dtype.kind == "c"):
        with np.errstate(all="ignore"):
            fill = given.astype(dtype)
        # Floats may round, but nothing may wrap around, lose its fraction or overflow.
        rounds = "float" in dtype.name or dtype.kind == "c"
        if np.isfinite(fill) == np.isfinite(given) if rounds else fill.item() == given.item():
            return fill
    raise ValueError(
        f"padding_values {value!r} does not fit {name}, whose dtype is {dtype.name}. "
        "Give one value per leaf, in the element's structure."
    )
