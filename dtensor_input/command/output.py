"""What the command prints: its own messages, and its processes' lines under their names."""

import contextlib
import os
import select
import threading
from typing import IO

STDOUT, STDERR = 1, 2
EXPOSED = "TensorFlow's servers listen on every interface, without authentication"

_CHUNK = 65536
# One lock for both streams, which are often the same pipe.
_LOCK = threading.Lock()


class CommandError(Exception):
    """Ends the command with a message. Status 2 is for a mistake in how it was called."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def fill_closed_streams() -> None:
    """Else a socket would take a closed stream's number, and receive what is printed."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(number, True)
    os.close(number)


def say(message: str) -> None:
    # A reader that has stalled, such as a pager, must not keep the launcher from stopping a job.
    line = f"[dtensor-input] {message}\n".encode(errors="backslashreplace")
    writer = threading.Thread(target=_write, args=(STDERR, line), daemon=True)
    writer.start()
    writer.join(2)


def relay(name: str, source: IO[bytes], stream: int) -> None:
    """Copies `source` to `stream` until it ends, in whole lines that start with `name`."""
    prefix, rest = f"[{name}] ".encode(), b""
    with source:
        while chunk := os.read(source.fileno(), _CHUNK):
            # A carriage return ends a line too, so that progress bars show.
            lines = (rest + chunk).splitlines(keepends=True)
            rest = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
            if len(rest) > 16 * _CHUNK:
                lines, rest = [*lines, rest + b"\n"], b""
            _write(stream, b"".join(prefix + line for line in lines))
    if rest:
        _write(stream, prefix + rest + b"\n")


def _write(stream: int, data: bytes) -> None:
    # The job carries on when nobody reads its output any more.
    with _LOCK, contextlib.suppress(OSError):
        while data:
            try:
                data = data[os.write(stream, data) :]
            except BlockingIOError:  # Another program has made the terminal or pipe non-blocking.
                select.select([], [stream], [])
