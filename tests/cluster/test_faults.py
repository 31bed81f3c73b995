"""A client that dies, freezes or stops stepping never leaves the others waiting for ever."""

import signal

import pytest

from tests.support.clients import clients
from tests.support.oracle import wait_until

PROGRAM = """
import pathlib, sys, time
import tensorflow as tf
import dtensor_input
from dtensor_input.pipeline import run

run.STALL_LOG_SECONDS = 0.5
dtensor = tf.experimental.dtensor
dtensor.initialize_accelerator_system("CPU", num_logical_cpu_devices=1)
mesh = dtensor.create_distributed_mesh({"batch": dtensor.num_clients()})
folder, mode, timeout, stalls = pathlib.Path(sys.argv[1]), *sys.argv[2:]
dataset = dtensor_input.DTensorDataset(
    tf.data.Dataset.range(10**9),
    mesh=mesh,
    global_batch_size=24,
    batch_dim="batch",
    timeout=float(timeout),
)
read = tf.function(lambda it: tf.reduce_sum(next(it))) if mode == "graph" else next
dtensor.barrier(mesh)
iterator = iter(dataset)
for step in range(10**6):
    read(iterator)
    if step == 20:
        (folder / f"running-{dtensor.client_id()}").touch()
        if stalls == str(dtensor.client_id()):
            time.sleep(600)
"""


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@pytest.mark.parametrize(
    ("count", "victim", "fault", "mode", "words"),
    [
        (2, 0, signal.SIGKILL, "eager", ["InputError", "Client 0 does not answer"]),
        # Clients 0 and 3 never talk to client 2.
        (4, 2, signal.SIGSTOP, "eager", ["InputError", "Client 2 does not answer"]),
        # The survivor's last steps wait in a collective, which must not block its exit.
        (2, 1, "stall", "graph", ["UnknownError", "waiting for client 1", "Client 1 is alive"]),
        heavy(8, 1, signal.SIGKILL, "eager", ["InputError", "Client 1 does not answer"]),
        heavy(8, 5, signal.SIGSTOP, "eager", ["InputError", "Client 5 does not answer"]),
        heavy(8, 3, "stall", "graph", ["Error", "Client 3 is alive"]),
    ],
)
def test_the_others_raise_and_exit(tmp_path, count, victim, fault, mode, words):
    arguments = ["-c", PROGRAM, tmp_path, mode, max(3, count), victim if fault == "stall" else None]
    with clients(count, arguments, tmp_path) as processes:
        wait_until(lambda: len(list(tmp_path.glob("running-*"))) == count, 120)
        if fault != "stall":
            processes[victim].send_signal(fault)
        logs = [tmp_path / f"client-{c}.log" for c in range(count) if c != victim]
        wait_until(lambda: all(w in log.read_text() for log in logs for w in words), 11 + count)
        for process in processes[:victim] + processes[victim + 1 :]:
            assert process.wait(60) != 0


def test_ctrl_c_while_waiting_for_a_client(tmp_path):
    with clients(2, ["-c", PROGRAM, tmp_path, "eager", 300, 1], tmp_path) as processes:
        log = tmp_path / "client-0.log"
        wait_until(lambda: (tmp_path / "running-1").exists(), 120)
        seen = len(log.read_text())
        wait_until(lambda: "now for client 1" in log.read_text()[seen:])
        processes[0].send_signal(signal.SIGINT)
        wait_until(lambda: "KeyboardInterrupt" in log.read_text(), 5)
        assert processes[0].wait(30) != 0
