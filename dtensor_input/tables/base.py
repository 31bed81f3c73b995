"""The contract of a table: from indices to rows."""

import abc
import hashlib
import itertools
import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..batches.collate import transpose
from ..batches.leaves import namer
from ..core.types import Array, LeafSpec

# A row's file, and its number there from 0. None is for what does not apply.
Place: TypeAlias = tuple[str | None, int | None]

_ITERATION_BLOCK = 256


class Table(abc.ABC):
    """Data of `size` rows, which pickles without open files. Any thread may read it.

    A subclass gives `size` and `examples`; the rest is optional. The `indices` that its methods get
    are int64, in range and at least one. What they return shares no memory with the table.

    A row whose stored bytes are bad raises `DataError`, which `max_bad_rows` may forgive. A store
    that is away, or a file that has changed, raises a plain `InputError`.
    """

    size: int
    # Reading runs none of the user's code, so it gives the same bytes in every process.
    plain = False
    # `fingerprint` is of files that we read, so a state with another one is refused. Otherwise
    # that is a warning.
    stored = False
    # Reading mostly waits for a store, so it pays to read two batches at once.
    remote = False
    # Its rows cannot change unnoticed, so they may be read further ahead than `prefetch` says.
    frozen = False
    # Where `cache_key` is not None, the cache that holds what is worked out from this table.
    cache_dir: str | None = None
    # For messages: the data's columns, chosen or not, where they are known without reading.
    all_columns: Sequence[Any] = ()

    @abc.abstractmethod
    def examples(self, indices: Array) -> list[Any]:
        """The rows one by one, for user code."""

    def batch(self, indices: Array, name: str = "element") -> Any:
        """The default collation of the rows."""
        return transpose(self.examples(indices), name, namer(indices))

    def peek(self, indices: Array) -> Iterator[Any]:
        """The rows, perhaps not copied: each may only be read, and only until the next is taken."""
        return iter(self.examples(indices))

    def extremes(self) -> list[int]:
        """Rows that hold the shortest and longest lists, where that is known without reading."""
        return []

    def places(self, indices: Array) -> list[Place]:
        """Where the rows are stored. It reads none of them."""
        return [(None, None)] * len(indices)

    def fingerprint(self) -> str | None:
        """A digest of sizes, counts and a small sample of the stored bytes, if there are any.

        It is the same for a copy elsewhere, runs no code of the user's, and survives damaged rows.
        Saved states hold it, so the way it is made may never change.
        """
        return None

    def cache_key(self) -> str | None:
        """Text that changes whenever any row does, if the table can tell without reading."""
        return None

    def column(self, key: Any) -> "Table | None":
        """One column of rows that are dicts, if it can be read alone."""
        return None

    def parts(self) -> Any:
        """The rows' structure with a table for each leaf, where those can be read apart."""
        return self

    def row_spec(self) -> LeafSpec | None:
        """For rows that are numeric arrays of one shape, of which `region` reads just a part."""
        return None

    def region(self, indices: Array, within: tuple[slice, ...]) -> Array:
        """`row[within]` of each row, stacked."""
        return np.stack([row[within] for row in self.examples(indices)])

    def lengths(self, indices: Array) -> Array | None:
        """For rows that are 1-D arrays: their int64 lengths, if they are known without reading."""
        return None

    def spans(self, indices: Array, starts: Array, stops: Array) -> Array:
        """For rows that are 1-D arrays: `row[start:stop]` of each, end to end."""
        parts = zip(self.peek(indices), starts.tolist(), stops.tolist(), strict=True)
        return np.concatenate([np.array(row[start:stop]) for row, start, stop in parts])

    @classmethod
    def joined(cls, tables: Sequence[Any]) -> "Table | None":
        """The rows of `tables` of this class end to end, if one table reads them faster."""
        return None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        try:
            numbers = [operator.index(index) for index in indices]
        except TypeError:
            raise TypeError(
                f"A table is indexed by integers, got {indices!r:.60}. Use select for a part of it."
            ) from None
        for number in numbers:
            if not -self.size <= number < self.size:
                raise IndexError(f"Row {number} is outside a table of {self.size} rows.")
        return self.examples(np.array(numbers, np.int64) % self.size) if numbers else []

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, self.size, _ITERATION_BLOCK):
            yield from self.examples(np.arange(start, min(start + _ITERATION_BLOCK, self.size)))

    def __bool__(self) -> bool:
        return True


def as_slice(indices: Array) -> slice | None:
    """The slice that `indices` are, if they are consecutive."""
    first, last = int(indices[0]), int(indices[-1])
    if last - first == len(indices) - 1 and (np.diff(indices) == 1).all():
        return slice(first, last + 1)
    return None


def by_owner(firsts: Array, indices: Array) -> list[tuple[int, Array, Array]]:
    """For tables end to end from `firsts`: each one's number, places in `indices` and own rows."""
    order = indices.argsort()
    owners = firsts.searchsorted(indices[order], "right") - 1
    own = indices[order] - firsts[owners]
    cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(indices)]
    return [(int(owners[a]), order[a:b], own[a:b]) for a, b in itertools.pairwise(cuts)]


def sample_indices(size: int, count: int = 16) -> Array:
    """The evenly spaced rows, first and last among them, that a fingerprint looks at."""
    count = min(count, size)
    return np.array([step * (size - 1) // max(count - 1, 1) for step in range(count)], np.int64)


def digest(*facts: Any) -> str:
    """A short hash of JSON values and bytes, which is the same in every release."""
    text = json.dumps(facts, default=bytes.hex)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def check_columns(columns: Sequence[Any], known: Sequence[Any], where: str = "The data") -> None:
    for column in columns:
        if column not in known:
            raise ValueError(f"{where} has no column {column!r}. Its columns are {list(known)}.")
