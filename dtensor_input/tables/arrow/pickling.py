"""Pickles Arrow arrays so that a worker maps the same files, where pickle would copy them."""

import functools
from typing import Any

import pyarrow as pa

from ...workers.files import Mappings, check_same, inode_of


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self._parts = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._parts


def by_reference(arrays: list[pa.Array]) -> list[Any]:
    """Stand-ins that unpickle as `arrays`."""
    # Arrow does not tell which of its buffers are files.
    mappings, inode_at = Mappings(), functools.cache(inode_of)
    # Slices of one array each list all of its buffers, which must be stored only once.
    seen: dict[tuple[int, int], Any] = {}

    def replace(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(replace, value))
        if not isinstance(value, pa.Buffer):
            return value
        address, size = value.address, value.size
        found = mappings.at(address)
        if (
            found
            and found.read_only
            and address + size <= found.stop
            and inode_at(found.path) == found.inode
        ):
            offset = found.offset + address - found.start
            value = _Call(_region, (found.path, found.inode, offset, size))
        return seen.setdefault((address, size), value)

    return [_Call(*replace(array.__reduce__())) for array in arrays]


def _region(path: str, inode: int, offset: int, size: int) -> pa.Buffer:
    return _whole_file(path, inode).slice(offset, size)


@functools.cache
def _whole_file(path: str, inode: int) -> pa.Buffer:
    check_same(path, inode)
    with pa.memory_map(path) as file:
        return file.read_buffer()
