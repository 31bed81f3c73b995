"""One worker process, as its parent sees it."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any, NamedTuple

from ..core.types import Array
from .channel import Channel
from .memory import Leases, private_copy
from .program import Program

# A fresh interpreter: a fork of TensorFlow's threads is unsafe, and `multiprocessing` would run
# the user's script again. Unbuffered, so that killing a worker loses nothing it printed.
_START = (
    "-uPc",
    "import sys; sys.path[:] = sys.argv[4:]; from dtensor_input.workers.child import main; "
    "main(*map(int, sys.argv[1:4]))",
)
_NO_ACCELERATOR = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
}
# The workers are the parallelism; a pool of threads in each would fight over the cores.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Else `hash(word)`, and the order of a set of strings, would differ from worker to worker.
_SAME_HASHES = {"PYTHONHASHSEED": "0"}


class WorkerSpec:
    """How a pool starts workers, fixed at first so that a replacement is like the original."""

    def __init__(self, handler: Any) -> None:
        self.program = Program(handler)
        self.directory = os.getcwd()
        self.path = [p or self.directory for p in sys.path if isinstance(p, str)]
        # In case the package was found through a path that has since been removed.
        self.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
        self.environment = {**_ONE_THREAD, **_SAME_HASHES, **os.environ, **_NO_ACCELERATOR}


class Reply(NamedTuple):
    failed: bool
    data: bytes
    large: list[Array]


class Process:
    """The kernel kills it when the thread that made it ends, so that thread must call `reap`."""

    def __init__(self, spec: WorkerSpec, leases: Leases) -> None:
        self._leases = leases
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        descriptors = theirs.fileno(), spec.program.descriptor
        try:
            self._popen = subprocess.Popen(
                [sys.executable, *_START, *map(str, (os.getpid(), *descriptors)), *spec.path],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                cwd=spec.directory if os.path.isdir(spec.directory) else None,
                env=spec.environment,
                # Out of reach of the terminal's Ctrl-C from the first instruction on.
                process_group=0,
            )
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
        self.pid = self._popen.pid
        self._channel.post(spec.program.unshared)

    def wait_until_ready(self) -> None:
        self._channel.receive()

    def post(self, request: bytes) -> None:
        self._channel.post(pickle.dumps((self._leases.returned(), request)))

    def receive(self) -> Reply:
        """The answer to the oldest request. Raises EOFError once the process has gone."""
        failed, data, use, inline = pickle.loads(self._channel.receive())
        if use:
            return Reply(failed, data, self._leases.open(use, self._channel.descriptors))
        return Reply(failed, data, list(map(private_copy, inline)))

    def hang_up(self) -> None:
        """Ends `receive`, from any thread."""
        self._channel.hang_up()

    def has_exited(self) -> bool:
        return self._popen.poll() is not None

    def reap(self) -> str:
        """Ends the process and any it started, and says how it ended."""
        self._channel.close()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.kill()
        status = self._popen.wait()
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
