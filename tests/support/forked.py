"""Starts Python programs by forking a process that has imported TensorFlow, which saves seconds.

A program gets its own environment, folder and log, and ends as under `python`, exit handlers
included. What Python or TensorFlow read at import is fixed: that needs `subprocess`.
"""

import atexit
import contextlib
import functools
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_lock = threading.Lock()


class Process:
    """Like `subprocess.Popen`. `arguments` are those of `python`: a script, -m or -c.

    Programs of another `family`, 0 or 1, have other string hashes and memory addresses.
    """

    def __init__(self, arguments, log, environment=None, cwd=ROOT, family=0):
        self.args, self.returncode = list(map(str, arguments)), None
        self._server = _servers()[family]
        Path(log).write_text("")
        environment = {**os.environ, **(environment or {})}
        self.pid = self._ask("start", self.args, str(log), environment, str(cwd))

    def _ask(self, *request):
        with _lock:
            print(json.dumps(request), file=self._server.stdin, flush=True)
            return json.loads(self._server.stdout.readline())

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask("poll", self.pid)
        return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait(30)


@functools.cache
def _servers():
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    command = [sys.executable, "-m", "tests.support.forked"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return [stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes)) for _ in range(2)]


def _serve():
    """Returns only in a forked program. At the end of its input, it kills those that are left."""
    running = set()
    while line := sys.stdin.readline():
        kind, *request = json.loads(line)
        if kind == "poll":
            ended, status = os.waitpid(*request, os.WNOHANG)
            running.discard(ended)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif answer := os.fork():
            running.add(answer)
        else:
            return request
        print(json.dumps(answer), flush=True)
    for pid in running:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _become(arguments, log, environment, cwd):
    for descriptor, file in [(0, os.devnull), (1, log), (2, log)]:
        os.dup2(opened := os.open(file, os.O_RDWR | os.O_APPEND), descriptor)
        os.close(opened)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["numpy"].random.seed()
    first, *rest = arguments
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(rest[0], vars(main))
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(first).parent))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    import numpy.random  # noqa: F401
    import pytest  # noqa: F401
    import tensorflow  # noqa: F401

    gc.freeze()
    _become(*_serve())
