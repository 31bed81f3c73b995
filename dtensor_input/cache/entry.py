"""Cache entries, which appear whole, are checked as they are read, and are made again if lost."""

import collections
import contextlib
import glob
import hashlib
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..core import background
from ..core.errors import InputError
from ..core.types import Json
from . import layout
from .layout import DamagedEntry, Footer, Writer
from .progress import Progress

T = TypeVar("T")

# How long another process may hold an entry's lock and write nothing, before we make it too.
PATIENCE_SECONDS = 30.0
_ATTEMPTS = 6
_ALWAYS_CHECKED_BYTES = 1 << 22


def cache_folder(cache_dir: Any = None) -> str:
    """The absolute path of the cache that a `cache_dir` argument means."""
    if cache_dir is None:
        cache_dir = os.environ.get("DTENSOR_INPUT_CACHE")
    elif not isinstance(cache_dir, str | os.PathLike):
        raise TypeError(f"cache_dir must be the path of a folder, got {cache_dir!r}.")
    if not cache_dir:
        import platformdirs

        cache_dir = platformdirs.user_cache_dir("dtensor-input")
    if "://" in (path := os.fsdecode(cache_dir)):
        raise ValueError(f"The cache must be a local or mounted folder, got {path!r}.")
    return os.path.abspath(os.path.expanduser(path))


class Entry:
    """Bytes and a few facts, which `make` can always produce again. It holds no open file.

    `make(writer)` writes the content and returns the facts. `key` says all that they depend on.
    `what` is a noun for messages, and `work` the entry's weight in the progress shown.
    """

    def __init__(
        self, folder: str, key: str, make: Callable[[Writer], Json], what: str, work: int = 1
    ) -> None:
        name = hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()[:40]
        self.folder, self.path = folder, f"{folder}/v1/{name[:2]}/{name[2:]}"
        self.what, self.work = what, work
        self._make, self._seed = make, int(name[:8], 16)
        self._footer = Footer(0, None, 0, None)
        self._made_here = False

    @property
    def size(self) -> int:
        return self._footer.size

    @property
    def facts(self) -> Json:
        return self._footer.facts

    def find(self) -> bool:
        """Whether it is there. That, or `fill`, comes before any other use."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                self._footer = layout.read_footer(descriptor, self._seed)
            finally:
                os.close(descriptor)
        except (OSError, DamagedEntry):
            return False
        return True

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        read, seed = layout.read_range, self._seed
        return self._use(lambda file: [read(file, seed, self._footer, *pair) for pair in ranges])

    def mapped(self, open_map: Callable[[str], T]) -> T:
        """What `open_map` makes of the entry's file, whose first `size` bytes are its content."""

        def use(descriptor: int) -> T:
            self._check_all(descriptor)
            return open_map(self.path)

        return self._use(use)

    def _check_all(self, descriptor: int) -> None:
        """A large entry that passes gets a stamp for its time, which any later write undoes."""
        footer = self._footer = layout.read_footer(descriptor, self._seed)
        large, fresh, self._made_here = footer.size > _ALWAYS_CHECKED_BYTES, self._made_here, False
        if large and (fresh or os.fstat(descriptor).st_mtime == footer.stamp):
            return
        for start in range(0, footer.size, 1 << 20):
            layout.read_range(descriptor, self._seed, footer, start, start + (1 << 20))
        if large:
            with contextlib.suppress(OSError):  # It may be another user's.
                os.fsync(descriptor)
                os.utime(descriptor, (time.time(), footer.stamp))

    def _use(self, use: Callable[[int], T]) -> T:
        for attempt in range(_ATTEMPTS):
            try:
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    return use(descriptor)
                finally:
                    os.close(descriptor)
            except (FileNotFoundError, DamagedEntry):
                # The first time, it may only have been made anew by another process.
                if attempt % 2:
                    with self._writing(), contextlib.suppress(FileNotFoundError):
                        os.unlink(self.path)
                fill([self], f"Making {self.what} again")
        raise InputError(
            f"The cache entry {self.path}, {self.what}, is damaged or gone each time it is made. "
            "Check that disk, or choose another with cache_dir or DTENSOR_INPUT_CACHE."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"The cache {self.folder} cannot be written: {error}. Choose another folder with "
                "cache_dir or DTENSOR_INPUT_CACHE."
            ) from error

    def _drafts(self) -> list[str]:
        return glob.glob(glob.escape(self.path) + ".*.tmp")

    def _drafted_bytes(self) -> int:
        with contextlib.suppress(OSError):
            return sum(map(os.path.getsize, self._drafts()))
        return 0

    def _try_to_make(self, advance: Callable[[float], None], force: bool) -> bool:
        """False if another process is at it. The lock only saves work: any writer is harmless."""
        import filelock

        lock = filelock.FileLock(self.path + ".lock")
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            if not force:
                return self.find()
        except (OSError, NotImplementedError):
            pass  # No locks here. If there are no files either, writing says so.
        try:
            for _ in range(_ATTEMPTS):
                if self.find():
                    return True
                for draft in self._drafts() if lock.is_locked else ():  # of killed processes
                    _remove(draft)
                self._write(advance)
            raise InputError(f"The cache entry {self.path}, {self.what}, vanishes as it is made.")
        finally:
            if lock.is_locked:
                _remove(lock.lock_file)
                lock.release()

    def _write(self, advance: Callable[[float], None]) -> None:
        draft = f"{self.path}.{secrets.token_hex(8)}.tmp"
        with self._writing():
            os.makedirs(os.path.dirname(draft), exist_ok=True)
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            try:
                writer = Writer(descriptor, self._seed, advance)
                writer.finish(self._make(writer))
            finally:
                with self._writing():
                    os.close(descriptor)
            if writer.full:
                raise _NoRoom(self, writer.size) from writer.full
            # The cache may have been deleted meanwhile.
            with self._writing(), contextlib.suppress(FileNotFoundError):
                os.replace(draft, self.path)
                self._made_here = True
        finally:
            _remove(draft)


class _NoRoom(Exception):
    def __init__(self, entry: Entry, needed: int) -> None:
        self.entry, self.needed = entry, needed

    def explain(self, missing: Sequence[Entry]) -> InputError:
        from rich.filesize import decimal

        entry, in_all = self.entry, ""
        if len(missing) > 1:
            estimate = self.needed * sum(other.work for other in missing) // max(entry.work, 1)
            in_all = f", and about {decimal(estimate)} for all {len(missing)} that are left"
        return InputError(
            f"The cache {entry.folder} has too little room ({self.__cause__}; "
            f"{decimal(shutil.disk_usage(entry.folder).free)} are free). It needs "
            f"{self.needed} bytes ({decimal(self.needed)}) for {entry.what}{in_all}. Make room, "
            "or choose another folder with cache_dir or DTENSOR_INPUT_CACHE."
        )


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def fill(entries: Sequence[Entry], title: str, threads: int = 1) -> None:
    """Makes the entries that are missing. Processes that share a cache divide the work."""
    missing = [entry for entry in entries if not entry.find()]
    if not missing:
        return
    # Each with the bytes that another process had written of it, and since when.
    todo = collections.deque((entry, -1, time.monotonic()) for entry in missing)
    stopped = threading.Event()
    errors: dict[Entry, Exception] = {}

    def work() -> None:
        shown = 0.0

        def advance(amount: float, ending: bool = False) -> None:
            nonlocal shown
            if stopped.is_set() and not ending:
                raise InterruptedError
            progress.advance(amount)
            shown += amount

        while not errors and not stopped.is_set():
            try:
                entry, drafted, since = todo.popleft()
            except IndexError:
                return
            shown, stalled = 0.0, drafted >= 0 and time.monotonic() - since > PATIENCE_SECONDS
            try:
                if entry._try_to_make(advance, stalled):
                    advance(entry.work - shown, ending=True)
                    continue
            except Exception as error:
                errors[entry] = error
                return
            now = entry._drafted_bytes()
            todo.append((entry, now, since if now == drafted else time.monotonic()))
            if drafted >= 0:
                time.sleep(0.02)

    with Progress(title, sum(entry.work for entry in missing)) as progress:
        helpers = [background.start(work) for _ in range(min(threads, len(missing)) - 1)]
        try:
            work()
            for helper in helpers:
                helper.result()
        finally:
            stopped.set()
    for error in filter(None, map(errors.get, missing)):
        if isinstance(error, _NoRoom):
            raise error.explain([entry for entry in missing if not entry.find()]) from None
        raise error
