"""What tells one shard from another: its first rows, and the names of its files."""

import collections
import dataclasses
import itertools
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

# A checksum for each field of the examples, so that a random field does not hide the others.
Digests: TypeAlias = dict[str, int]

HEAD_ROWS = 4
_MAX_FIELDS = 16
_MAX_BYTES = 1 << 16
_MAX_DEPTH = 8
_MAX_OBJECTS = 200


def of_rows(examples: Sequence[Any]) -> Digests:
    """The same in every process. Values of unknown types, and folders, do not count."""
    digests: Digests = {}
    for example in examples[:HEAD_ROWS]:
        for name, data in _fields(example, "row", _MAX_DEPTH):
            if name in digests or len(digests) < _MAX_FIELDS:
                digests[name] = zlib.crc32(data, digests.get(name, 0))
    return digests


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, bytes]]:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _is_full_path(value)):
        value = os.path.basename(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "OSUT":
        value = value.tolist()
    if isinstance(value, str | bytes | int | float):
        yield name, ascii(value[:_MAX_BYTES] if isinstance(value, str | bytes) else value).encode()
    elif isinstance(value, bytearray) or hasattr(value, "__array_interface__"):
        yield name, np.asarray(value).reshape(-1)[:_MAX_BYTES].tobytes()
    elif hasattr(value, "numpy") and hasattr(value, "dtype"):
        try:
            array = value.numpy()
        except Exception:  # a tensor that NumPy cannot hold
            return
        yield from _fields(array, name, depth)
    elif depth:
        for suffix, item in itertools.islice(_items(value), _MAX_OBJECTS):
            yield from _fields(item, name + suffix, depth - 1)


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return ((f"[{key!a}]", item) for key, item in value.items() if isinstance(key, str | int))
    if isinstance(value, tuple):
        return ((f"[{place}]", item) for place, item in enumerate(value))
    return (("", item) for item in (value if isinstance(value, list) else ()))


def _is_full_path(text: str) -> bool:
    return (text.startswith("/") or "://" in text[:12]) and not any(map(str.isspace, text[:4096]))


def file_order(streams: Sequence[Any]) -> str:
    """Differs between lists that hold the same files in another order. Reads nothing."""
    names = list(map(_file_names, streams))
    ranks = sorted(range(len(names)), key=names.__getitem__)
    return f"{zlib.crc32(repr(ranks).encode()):08x}"


def _file_names(stream: Any) -> list[str]:
    """The paths among the attributes nearest to `stream`."""
    names, queue = [], collections.deque([stream])
    for _ in range(_MAX_OBJECTS):
        if not queue:
            break
        value = queue.popleft()
        if isinstance(value, os.PathLike) or (isinstance(value, str) and "/" in value):
            names.append(os.fsdecode(value))
        elif isinstance(value, list | tuple):
            queue.extend(value[:HEAD_ROWS])
        elif isinstance(held := getattr(value, "__dict__", value), dict):
            queue.extend(itertools.islice(held.values(), _MAX_OBJECTS))
    return names
