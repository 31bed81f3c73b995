"""Runs one command, and sees to it that nothing it started outlives it or the launcher.

Run by its path: `reaper.py GRACE COMMAND...`. Standard input is a socket to the launcher. Each byte
that arrives is a signal to pass on, and its closing, even by a SIGKILL of the launcher, means
SIGTERM. The command's return code goes back on it. `GRACE` seconds later, what is left is killed.
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_LAUNCHER = 0


def _signal_all(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _report(code: int) -> None:
    with contextlib.suppress(OSError):
        os.write(_LAUNCHER, b"%d\n" % code)


def reap(grace: float, command: list[str]) -> None:
    if sys.platform == "linux":
        # Orphans become our children, so not even a daemon gets out of sight.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        _report(126)
        return

    sources, deadline = [woken, _LAUNCHER], math.inf
    while True:
        requests: list[int] = []
        for source in select.select(sources, [], [], None if deadline == math.inf else 0.05)[0]:
            try:
                received = os.read(source, 64)
            except ConnectionError:
                received = b""
            if not received:
                sources.remove(source)
            requests += [n for n in received or [signal.SIGTERM] if n != signal.SIGCHLD]
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child.pid:
                    child.returncode = os.waitstatus_to_exitcode(ended[1])
                    _report(child.returncode)
                    requests.append(signal.SIGTERM)
        except ChildProcessError:
            return
        if requests and deadline == math.inf:
            _signal_all(requests[0])
            deadline = time.monotonic() + grace
        if signal.SIGKILL in requests or time.monotonic() > deadline:
            deadline = 0
            _signal_all(signal.SIGKILL)


if __name__ == "__main__":
    reap(float(sys.argv[1]), sys.argv[2:])
    if sys.platform != "linux":  # Orphans were not adopted, but most are still in our group.
        os.killpg(0, signal.SIGKILL)
