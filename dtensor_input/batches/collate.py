"""Makes a batch of a list of examples, by default or with the user's `collate_fn`.

A batch here is the element's structure with a `Leaf` or `Untyped` for each leaf. It shares no
memory with user code. `Signature.check` turns it into a chunk's leaves.
"""

import collections
import copy
import traceback
from array import ArrayType
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.types import Leaf, is_a
from .leaves import RowNamer, Untyped, is_numeric, owned, stack, to_array, to_numpy

_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})


class Collator:
    """Checks `collate_fn` and its arguments at once, and applies them when called."""

    def __init__(
        self, collate_fn: Callable[..., Any] | None, collate_fn_args: Mapping[str, Any] | None
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be callable, got {collate_fn!r}.")
        if collate_fn_args is not None and not isinstance(collate_fn_args, Mapping):
            raise TypeError(f"collate_fn_args must be a dict, got {collate_fn_args!r}.")
        if collate_fn_args and collate_fn is None:
            raise ValueError(
                f"collate_fn_args has {list(collate_fn_args)}, but there is no collate_fn to take "
                "them. Pass one, or leave collate_fn_args out."
            )
        self.function = collate_fn
        self._args = dict(collate_fn_args or {})

    def __call__(self, examples: list[Any], name_row: RowNamer) -> Any:
        """The batch of `examples`, which are at least one."""
        if self.function is None:
            return transpose(examples, "element", name_row)
        count = len(examples)
        try:
            result = self.function(examples, **self._args)
        except BaseException as error:
            raise blame(error, f"collate_fn, on {name_rows(count, name_row)}")  # noqa: B904
        # At the top, a list of arrays is a structure, as torch's collation returns for tuples.
        if isinstance(result, list) and result and all(map(_is_batch, result)):
            result = tuple(result)
        return adopt(result, "element", name_row)


def name_rows(count: int, name_row: RowNamer, most: int = 8) -> str:
    named = ", ".join(map(name_row, range(min(count, most))))
    return named if count <= most else f"{named} and {count - most} more"


def blame(error: BaseException, where: str) -> BaseException:
    """`error` from user code, to raise again, with a note of where it came from."""
    ends = isinstance(error, StopIteration | SystemExit | GeneratorExit)
    if ends or is_a(error, "tensorflow.python.framework.errors_impl", "OutOfRangeError"):
        # Left as it is, this would pass for the end of the epoch or of the program.
        said = traceback.format_exception_only(error)[0].strip()
        cause, error = error, RuntimeError(f"User code raised {said}.")
        error.__cause__ = cause
    error.add_note(f"Raised in {where}.")
    return error


def detach(example: Any) -> Any:
    """A copy of an example's containers and arrays.

    Its source may then reuse a buffer for the next example, and a transform may work in place.
    """
    if type(example) in _ATOMS:
        return example
    if isinstance(example, np.ndarray):
        return np.array(example)
    if isinstance(example, dict | collections.UserDict):
        clone = copy.copy(example)
        for key, value in example.items():
            clone[key] = detach(value)
        return clone
    if type(example) is list:
        plain = _ATOMS.issuperset(map(type, example))
        return example.copy() if plain else [detach(item) for item in example]
    if type(example) is collections.deque:
        return collections.deque(detach(list(example)), example.maxlen)
    if isinstance(example, bytearray | ArrayType | set):
        return copy.copy(example)
    if type(example) is tuple or (isinstance(example, tuple) and hasattr(example, "_fields")):
        return like(example, [detach(item) for item in example])
    if hasattr(example, "detach") and hasattr(example, "clone"):
        return example.detach().clone()
    return example


def adopt(value: Any, name: str, name_row: RowNamer) -> Any:
    """A batch of what is already collated: a structure of arrays, tensors or lists of rows."""
    if isinstance(value, Mapping):
        return {key: adopt(value[key], f"{name}[{key!r}]", name_row) for key in value}
    if isinstance(value, tuple):
        return like(value, [adopt(v, f"{name}[{i}]", name_row) for i, v in enumerate(value)])
    return _adopt_leaf(value, name, name_row)


def _adopt_leaf(value: Any, name: str, name_row: RowNamer) -> Leaf | Untyped:
    if isinstance(value, list) and value:
        return stack(value, name, name_row)
    array = to_numpy(value)
    if array.dtype == object and array.ndim and array.size:
        return stack(array.tolist(), name, name_row)
    array, _ = to_array(array, name)
    return owned(array) if is_numeric(array.dtype) else array


def _is_batch(value: Any) -> bool:
    return isinstance(value, Mapping | tuple) or len(getattr(value, "shape", ())) > 0


def like(template: tuple[Any, ...], children: Sequence[Any]) -> tuple[Any, ...]:
    return type(template)(*children) if hasattr(template, "_fields") else tuple(children)


def transpose(rows: Sequence[Any], name: str, name_row: RowNamer) -> Any:
    """The default collation. Mappings and tuples are structure; a list is an array."""
    first = rows[0]
    if not isinstance(first, Mapping | tuple):
        return stack(rows, name, name_row)
    check_alike(rows, name, name_row)
    if isinstance(first, Mapping):
        return {
            key: transpose([row[key] for row in rows], f"{name}[{key!r}]", name_row)
            for key in first
        }
    columns = enumerate(zip(*rows, strict=True))
    return like(first, [transpose(column, f"{name}[{i}]", name_row) for i, column in columns])


def check_alike(rows: Sequence[Any], name: str, name_row: RowNamer) -> None:
    """Refuses rows that differ in the top level of their structure."""
    outline = _outline(rows[0])
    for place, row in enumerate(rows):
        if _outline(row) != outline:
            raise ValueError(
                f"{name} is {_describe(row)} in {name_row(place)} but {_describe(rows[0])} in "
                f"{name_row(0)}. Give every example the same structure."
            )


def _outline(value: Any) -> Any:
    if isinstance(value, tuple):
        return len(value)
    return set(value) if isinstance(value, dict | Mapping) else None


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict of {list(value)}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else f"{value!r:.60}"
