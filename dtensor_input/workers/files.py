"""The files that this process has mapped, so that a worker can map the very same."""

import bisect
import os
from typing import NamedTuple

from ..core.errors import InputError


class Mapping(NamedTuple):
    start: int
    stop: int
    offset: int  # of `start` in the file
    read_only: bool
    inode: int
    path: str  # with " (deleted)" after it, once the file is removed or replaced


class Mappings:
    """As they are now. None are known outside Linux."""

    def __init__(self) -> None:
        try:
            with open("/proc/self/maps", errors="surrogateescape") as file:
                lines = [line.rstrip("\n").split(maxsplit=5) for line in file]
        except OSError:
            lines = []
        self._all = []
        for span, rights, offset, _, inode, *path in lines:
            if path:
                start, stop = (int(end, 16) for end in span.split("-"))
                read_only = rights.startswith("r--")
                self._all.append(
                    Mapping(start, stop, int(offset, 16), read_only, int(inode), *path)
                )

    def at(self, address: int) -> Mapping | None:
        place = bisect.bisect_right(self._all, address, key=lambda mapping: mapping.start) - 1
        return self._all[place] if place >= 0 and address < self._all[place].stop else None


def inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def check_same(path: str, inode: int) -> None:
    """In a worker, before it maps a file."""
    if inode_of(path) != inode:
        raise InputError(
            f"{path} was removed or replaced while in use, so a worker cannot read it. Keep the "
            "dataset's files until training ends."
        )
