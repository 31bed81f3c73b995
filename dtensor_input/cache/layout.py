"""The bytes of a cache entry.

    content | a CRC-32C for each block of it | JSON | the JSON's length and CRC-32C

Every checksum starts from a seed that the entry's key gives, so no entry passes for another.
"""

import errno
import json
import os
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from google_crc32c import extend

from ..core.types import Json

BLOCK = 4096
FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_END = struct.Struct("<II")
_TAIL = 1024
_WRITE_FROM = 1 << 20


class DamagedEntry(Exception):
    """An entry does not match its checksums."""


class Footer(NamedTuple):
    size: int  # of the content
    facts: Json
    stamp: int  # a time before the entry was written
    sums: bytes | None  # where they are few


def _sums(seed: int, data: bytes) -> bytes:
    sums = [extend(seed, data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]
    return struct.pack(f"<{len(sums)}I", *sums)


def read_footer(descriptor: int, seed: int) -> Footer:
    end = os.fstat(descriptor).st_size
    tail = os.pread(descriptor, _TAIL, max(end - _TAIL, 0))
    length, crc = _END.unpack(tail[-_END.size :]) if len(tail) >= _END.size else (end, 0)
    start = end - _END.size - length
    if start < 0 or not 0 < length < 1 << 24:
        raise DamagedEntry
    if end - start > len(tail):
        tail = os.pread(descriptor, end - start, start)
    text = tail[start - end : -_END.size]
    if extend(seed, text) != crc:
        raise DamagedEntry
    size, facts, stamp = json.loads(text)
    if start != size + -(-size // BLOCK) * 4:
        raise DamagedEntry
    sums = tail[size - end : start - end] if end - size <= len(tail) else None
    return Footer(size, facts, stamp, sums)


def read_range(descriptor: int, seed: int, footer: Footer, start: int, stop: int) -> bytes:
    """Some of the content, checked."""
    size, _, _, sums = footer
    stop = min(stop, size)
    if stop <= start:
        return b""
    first, last = start // BLOCK, -(-stop // BLOCK)
    base = first * BLOCK
    data = pread(descriptor, base, min(last * BLOCK, size))
    if sums is None:
        sums = os.pread(descriptor, 4 * (last - first), size + 4 * first)
    else:
        sums = sums[4 * first : 4 * last]
    found = extend(seed, data).to_bytes(4, "little") if last - first == 1 else _sums(seed, data)
    if found != sums or len(data) < stop - base:
        raise DamagedEntry
    return data[start - base : stop - base]


def pread(descriptor: int, start: int, stop: int) -> bytes:
    """Short only at the file's end: one call of the kernel's gives 2 GB at most."""
    data = os.pread(descriptor, stop - start, start)
    while len(data) < stop - start:
        if not (more := os.pread(descriptor, stop - start - len(data), start + len(data))):
            break
        data += more
    return data


class Writer:
    """Takes an entry's content. On a full disk it only counts, so as to tell the room needed."""

    closed = False  # Arrow asks.

    def __init__(self, descriptor: int, seed: int, advance: Callable[[float], None]) -> None:
        self.advance = advance  # takes the part of the entry's `work` that was just done
        self.size = 0
        self.full: OSError | None = None
        self._descriptor, self._seed = descriptor, seed
        self._pending, self._sums = bytearray(), bytearray()

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if view.nbytes:
            view = view.cast("B")
            for start in range(0, len(view), _WRITE_FROM):
                self._pending += view[start : start + _WRITE_FROM]
                if len(self._pending) >= _WRITE_FROM:
                    self._flush(len(self._pending) // BLOCK * BLOCK)
        self.size += view.nbytes
        return view.nbytes

    def finish(self, facts: Json) -> None:
        self._flush(len(self._pending))
        text = json.dumps([self.size, facts, int(time.time()) - 60]).encode()
        tail = bytes(self._sums) + text + _END.pack(len(text), extend(self._seed, text))
        self.size += len(tail)
        self._put(tail)

    def _flush(self, count: int) -> None:
        data = bytes(memoryview(self._pending)[:count])
        del self._pending[:count]
        self._sums += _sums(self._seed, data)
        self._put(data)

    def _put(self, data: bytes) -> None:
        try:
            while data and not self.full:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            if error.errno not in FULL_DISK:
                raise
            self.full = error
            os.ftruncate(self._descriptor, 0)
