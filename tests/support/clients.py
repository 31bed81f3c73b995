"""Real clients that run many cases in one launch.

A case is a function named `case_...` that takes a `Client`, and runs on all clients at once.
"""

import contextlib
import importlib
import itertools
import math
import os
import pickle
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import pytest

from tests.support import simulated_gpu
from tests.support.commands import free_ports
from tests.support.forked import Process
from tests.support.oracle import dtensor, wait_until


class Client:
    def __init__(self, folder):
        self.id, self.count = dtensor.client_id(), dtensor.num_clients()
        self.folder = folder
        self.folder.mkdir(exist_ok=True)
        self.dispatcher = os.environ.get("TEST_DISPATCHER")
        self._rounds = itertools.count()

    def mesh(self, **dims):
        devices = [f"CPU:{index}" for index in range(math.prod(dims.values()) // self.count)]
        return dtensor.create_distributed_mesh(list(dims.items()), local_devices=devices)

    def gather(self, value):
        """Every client's value, by way of files, so that the library has no part in it."""
        round_ = next(self._rounds)
        paths = [self.folder / f"{round_}-{client}" for client in range(self.count)]
        paths[self.id].with_suffix(".new").write_bytes(pickle.dumps(value))
        paths[self.id].with_suffix(".new").rename(paths[self.id])
        wait_until(lambda: all(path.exists() for path in paths), 120)
        return [pickle.loads(path.read_bytes()) for path in paths]

    def once(self, make):
        return self.gather(make() if self.id == 0 else None)[0]


def case_names(module):
    wanted = os.environ.get("TEST_CASES", "")
    return [name for name in vars(module) if name.startswith("case_") and wanted in name]


@contextlib.contextmanager
def clients(count, arguments, folder, **environment):
    """Starts clients as a user without the launcher would, and kills what is left of them."""
    jobs = ",".join(f"127.0.0.1:{port}" for port in free_ports(count))
    with contextlib.ExitStack() as stack:

        def start(client):
            own = {**environment, "DTENSOR_JOBS": jobs, "DTENSOR_CLIENT_ID": str(client)}
            return Process(arguments, folder / f"client-{client}.log", own, family=client % 2)

        yield [stack.enter_context(start(client)) for client in range(count)]


def run_group(module, count, folder, names=None, **environment):
    """Runs the cases of `module`, and returns a function that asserts that one of them passed."""
    arguments = ["-m", "tests.support.clients", module.__name__, folder]
    deadline = time.monotonic() + 280
    with clients(count, arguments + (names or case_names(module)), folder, **environment) as group:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in group:
                process.wait(deadline - time.monotonic())
        statuses = [process.poll() for process in group]

    def check(name):
        failures = []
        for client in range(count):
            result = folder / f"{name}-{client}.result"
            log = (folder / f"client-{client}.log").read_text()[-3000:]
            if not result.exists():
                failures.append(f"client {client} did not get there:\n{log}")
            elif failure := result.read_text():
                failures.append(f"on client {client}:\n{failure}")
        assert not failures, "\n".join(failures)
        assert statuses == [0] * count, log

    return check


def on_clients(module_name, count, **environment):
    """A test for each case of a module: `test_on_two = on_clients(__name__, 2)`, at its end.

    The cases that pytest has selected run together, when the first is due.
    """
    module, checks = sys.modules[module_name], []

    @pytest.mark.parametrize("name", case_names(module))
    def test(name, request, tmp_path):
        if not checks:
            items = [i for i in request.session.items if getattr(i, "function", None) is test]
            names = [item.callspec.params["name"] for item in items]
            checks.append(run_group(module, count, tmp_path, names, **environment))
        checks[0](name)

    return test


def main(module_name, folder, names):
    if not (gpus := int(os.environ.get("SIMULATED_GPUS", 0))):
        dtensor.initialize_accelerator_system("CPU", num_logical_cpu_devices=4)
    else:
        simulated_gpu.load(gpus)
        if dtensor.num_clients() > 1:
            dtensor.initialize_accelerator_system("GPU")
        else:
            del os.environ["DTENSOR_JOBS"]  # as a script that only calls create_mesh
    module = importlib.import_module(module_name)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*(___pyct_anno|to randrange)")  # as in pyproject.toml
    meeting = Client(folder / "meeting")
    for name in names:
        start, failure = time.monotonic(), ""
        try:
            getattr(module, name)(Client(folder / name))
        except BaseException:
            failure = traceback.format_exc()
        print(f"{name}: {time.monotonic() - start:.1f} s {failure}", flush=True)
        (folder / f"{name}-{meeting.id}.result").write_text(failure)
        meeting.gather(None)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
