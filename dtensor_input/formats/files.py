"""Files, local or in a store, and the reading of their bytes."""

import io
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from ..cache.layout import pread
from ..core.errors import InputError

if TYPE_CHECKING:
    from .stores import Store

Range: TypeAlias = tuple[int, int]

CHUNK = 1 << 20
_REMOTE_CHUNK = 1 << 23


class Content(Protocol):
    """Bytes that are read by ranges: a file's own, or its unpacked copy's."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def key(self) -> str: ...
    def read(self, ranges: Sequence[Range]) -> list[bytes]: ...


class File(NamedTuple):
    """A file as it was when it was found. Reading it once it has changed is an error."""

    store: "Store | None"  # None on this machine
    path: str
    name: str  # for people: the absolute path, or the URL without its secrets
    size: int
    version: str  # its time or ETag

    @property
    def key(self) -> str:
        where = self.store.url(self.path) if self.store else self.path
        return f"{where!r} {self.size} {self.version}"

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        if self.store:
            return read_together([(self, ranges)])[0]
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                parts = [pread(descriptor, start, stop) for start, stop in ranges]
                now = os.fstat(descriptor)  # Afterwards, so that it vouches for what was read.
            finally:
                os.close(descriptor)
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror}.") from error
        if now.st_size != self.size or str(now.st_mtime_ns) != self.version:
            raise self.changed()
        return parts

    def changed(self) -> InputError:
        return InputError(
            f"{self.name} has changed since it was opened. Leave files as they are while a job "
            "reads them, or make the table again."
        )


def is_remote(content: Content) -> bool:
    return isinstance(content, File) and content.store is not None


def read_together(requests: Sequence[tuple[Content, Sequence[Range]]]) -> list[list[bytes]]:
    """The ranges of several files. Those in stores are all asked for at once."""
    remote = [(file, ranges) for file, ranges in requests if isinstance(file, File) and file.store]
    if not remote:
        return [content.read(ranges) for content, ranges in requests]
    from .stores import fetch

    fetched = iter(fetch(remote))
    return [next(fetched) if is_remote(c) else c.read(ranges) for c, ranges in requests]


def read_at(content: Content, start: int, count: int) -> bytes:
    """Fewer than `count` bytes only at the end."""
    stop = min(start + count, content.size)
    return content.read([(start, stop)])[0] if start < stop else b""


def chunk_size(content: Content) -> int:
    return _REMOTE_CHUNK if is_remote(content) else CHUNK


def chunks(content: Content, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    stop, step = content.size if stop is None else stop, chunk_size(content)
    for at in range(start, stop, step):
        yield read_at(content, at, min(step, stop - at))


class Reader(io.RawIOBase):
    """A file object, for libraries that want one."""

    def __init__(self, content: Content) -> None:
        self._content, self._at = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._content.size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = read_at(self._content, self._at, size if size >= 0 else self._content.size)
        self._at += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
