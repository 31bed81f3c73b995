"""The processes that one attempt runs on this host, each under a keeper."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from .output import STDERR, STDOUT, relay


def script(name: str) -> list[str]:
    """The command for one of this package's files. No module of the user's can shadow its own."""
    return [sys.executable, "-P", str(Path(__file__).absolute().with_name(name))]


class Group:
    """Starts processes, reports their ends in order on `exits`, and stops them."""

    def __init__(self, grace: float) -> None:
        self.exits: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()
        self._grace = grace
        self._keepers: dict[str, tuple[socket.socket, threading.Thread]] = {}
        self._relays: list[threading.Thread] = []

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, the terminal's Ctrl-C reaches it only through us.
            keeper = subprocess.Popen(
                [*script("keeper.py"), str(self._grace), *command],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
        self._keepers[name] = ours, _in_thread(self._watch, name, keeper, ours)
        self._relays.append(_in_thread(relay, name, keeper.stdout, STDOUT))
        self._relays.append(_in_thread(relay, name, keeper.stderr, STDERR))

    def _watch(self, name: str, keeper: subprocess.Popen[bytes], line: socket.socket) -> None:
        try:
            report = line.recv(64)
        except OSError:
            report = b""
        self.exits.put((name, int(report) if report else keeper.wait() or 1))
        if keeper.wait():  # The keeper itself was killed, and could not clear up.
            with contextlib.suppress(OSError):
                os.killpg(keeper.pid, signal.SIGKILL)

    def stop(self, first: Collection[str], number: int, hurry: Callable[[], bool]) -> None:
        """Signals the processes named in `first`, then the rest. `hurry()` cuts the grace short."""
        for names in (self._keepers.keys() & first, self._keepers.keys() - first):
            keepers = [self._keepers[name] for name in names]
            # Beyond the grace, only a process stuck in the kernel can still be there.
            deadline, order = time.monotonic() + self._grace + 10, number
            while keepers and time.monotonic() < deadline:
                for line, _ in keepers:
                    with contextlib.suppress(OSError):
                        line.send(bytes([order]), socket.MSG_DONTWAIT)
                keepers[0][1].join(0.1)
                keepers = [keeper for keeper in keepers if keeper[1].is_alive()]
                order = signal.SIGKILL if hurry() else number
        for line, _ in self._keepers.values():
            line.close()
        deadline = time.monotonic() + 30
        while any(t.is_alive() for t in self._relays) and time.monotonic() < deadline:
            time.sleep(0.01)
            if hurry():
                break


def _in_thread(function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
