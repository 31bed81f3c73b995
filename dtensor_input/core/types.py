"""The types that every layer shares."""

import dataclasses
import sys
import time
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Json: TypeAlias = Any

# The values of tf.data's cardinalities.
INFINITE = -1
UNKNOWN = -2


@dataclasses.dataclass(frozen=True)
class LeafSpec:
    """One row of one leaf. Strings are `bytes` of dtype `object`; None is an unknown size."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class RaggedRows:
    """Rows of one rank and unequal shapes, which the pipeline pads."""

    values: Array  # every row, raveled, end to end
    shapes: Array  # int64 [rows, rank of a row]


Leaf: TypeAlias = Array | RaggedRows


@dataclasses.dataclass(frozen=True)
class Wait:
    """A wait on another process, which the pipeline reports and puts a deadline on."""

    kind: Literal["worker", "service", "client", "devices"]
    what: str  # reads after "waiting for": "worker 1 to load rows 3, 17, 40"
    since: float = dataclasses.field(default_factory=time.monotonic)


class Origin(NamedTuple):
    """Where a row of a batch came from. None is for what does not apply."""

    source: str | None  # its name in a mix
    index: int  # type: ignore[assignment]
    file: str | None
    record: int | None  # from 0, in `file`


def is_a(value: Any, module: str, *classes: str) -> bool:
    """`isinstance` without the import: nothing is of a class that was never loaded."""
    loaded = sys.modules.get(module)
    return isinstance(value, tuple(getattr(loaded, name, ()) for name in classes))
