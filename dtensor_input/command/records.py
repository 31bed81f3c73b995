"""Notes of what runs on this machine, through which other commands find free ports."""

import contextlib
import hashlib
import json
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from ..config.job import JobConfig


def state_folder() -> Path:
    return Path(
        os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "dtensor-input"
    )


def file_key(config: JobConfig) -> str:
    """Names this file on this machine: hosts may share a home folder."""
    name = f"{socket.gethostname()}:{config.path.resolve()}"
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


@contextlib.contextmanager
def published(config: JobConfig, addresses: Mapping[str, str | None]) -> Iterator[None]:
    """Notes processes by name. One that cannot be called from here has no address."""
    path = state_folder() / "running" / f"{file_key(config)}-{os.getpid()}.json"
    record = {"pid": os.getpid(), "since": psutil.Process().create_time(), "addresses": addresses}
    # A job must run without a writable home folder too.
    with contextlib.suppress(OSError):
        running(config)  # Clears what killed commands left.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def running(config: JobConfig) -> dict[str, str | None]:
    """What the live commands with this file have published."""
    addresses: dict[str, str | None] = {}
    for path in sorted((state_folder() / "running").glob(f"{file_key(config)}-*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(path.read_text())
            if _is_alive(record["pid"], record["since"]):
                addresses.update(record["addresses"])
            else:
                path.unlink()
    return addresses


def _is_alive(pid: int, since: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - since) < 5 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
