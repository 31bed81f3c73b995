"""Whole programs: how workers start, and that none is left behind."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import DEADLINE, is_gone, wait_until

# It has no `if __name__ == "__main__"`.
SCRIPT = """
import ctypes, os, sys, time
from pathlib import Path
import numpy as np
from dtensor_input.workers.pool import WorkerPool

with open("runs", "a") as file:
    file.write("run")

class Handler:
    def __call__(self, stall):
        if stall:
            Path("stalled").write_text(str(os.getpid()))
            Path("stalled").rename("pid")
            ctypes.PyDLL(None).sleep(600)  # holds the interpreter lock
        return np.ones(10**5)

pool = WorkerPool(Handler(), 1)
kept = pool.submit(False).result(60)
if not os.fork():
    sys.exit()  # runs the exit handlers, which must leave the parent's workers alone
os.wait()
future = pool.submit(True)
try:
    os.mkdir("waiting")  # on a busy machine the worker can stall before this is reached
    sys.stdin.read()
except KeyboardInterrupt:
    pass
assert future.deaths == 0 and kept.all()
"""


@pytest.mark.parametrize("ending", ["return", "Ctrl-C", "SIGKILL"])
def test_no_worker_or_segment_outlives_the_program(tmp_path, ending):
    if ending == "SIGKILL" and sys.platform != "linux":
        pytest.skip("only Linux can end a worker that holds the interpreter lock")
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as program:
        try:
            wait_until((tmp_path / "pid").exists)
            wait_until((tmp_path / "waiting").exists)
            worker = int((tmp_path / "pid").read_text())
            if sys.platform == "linux":
                with open(f"/proc/{worker}/maps") as maps:
                    assert "/dev/shm" not in maps.read()
            if ending != "return":
                os.killpg(program.pid, signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
                program.wait(DEADLINE)
            _, errors = program.communicate(timeout=DEADLINE)
        finally:
            program.kill()
    assert program.returncode == (-signal.SIGKILL if ending == "SIGKILL" else 0)
    assert b"Traceback" not in errors
    wait_until(lambda: is_gone(worker), 5)
    assert (tmp_path / "runs").read_text() == "run"


LIMITED = """
import resource
import numpy as np
from dtensor_input.workers.pool import WorkerPool

resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
data = np.arange(10**6), list(map(str, range(300_000)))
pool = WorkerPool(lambda n: (data[0] + n, data[1][n]), 1)
for n in range(3):
    array, text = pool.submit(n).result(60)
    assert (array == data[0] + n).all() and text == str(n)
"""


def test_data_and_batches_may_be_larger_than_the_file_size_limit():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", LIMITED], env=environment, timeout=DEADLINE, check=True)
