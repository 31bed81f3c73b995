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
folder, mode, timeout = pathlib.Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
dataset = dtensor_input.DTensorDataset(
    tf.data.Dataset.range(10**9), mesh=mesh, global_batch_size=6, batch_dim="batch", timeout=timeout
)
read = tf.function(lambda it: tf.reduce_sum(next(it))) if mode == "graph" else next
dtensor.barrier(mesh)
iterator = iter(dataset)
for step in range(10**6):
    read(iterator)
    if step == 20:
        (folder / f"running-{dtensor.client_id()}").touch()
        if (folder / "stall").exists() and dtensor.client_id() == 1:
            time.sleep(600)
"""


@pytest.mark.parametrize(
    ("count", "victim", "fault", "mode", "words"),
    [
        (2, 0, signal.SIGKILL, "eager", ["InputError", "client 0", "dead or frozen"]),
        (3, 2, signal.SIGSTOP, "eager", ["InputError", "client 2"]),
        # The survivor's last steps wait in a collective, which must not block its exit.
        (2, 1, "stall", "graph", ["UnknownError", "waiting for client 1", "alive"]),
    ],
)
def test_the_others_raise_and_exit(tmp_path, count, victim, fault, mode, words):
    if fault == "stall":
        (tmp_path / "stall").touch()
    with clients(count, ["-c", PROGRAM, tmp_path, mode, 4], tmp_path) as processes:
        wait_until(lambda: len(list(tmp_path.glob("running-*"))) == count, 120)
        if fault != "stall":
            processes[victim].send_signal(fault)
        logs = [tmp_path / f"client-{c}.log" for c in range(count) if c != victim]
        wait_until(lambda: all(words[0] in log.read_text() for log in logs), 15)
        for word in words:
            assert all(word in log.read_text() for log in logs)
        for process in processes[:victim] + processes[victim + 1 :]:
            assert process.wait(60) != 0


def test_ctrl_c_while_waiting_for_a_client(tmp_path):
    (tmp_path / "stall").touch()
    with clients(2, ["-c", PROGRAM, tmp_path, "eager", 300], tmp_path) as processes:
        log = tmp_path / "client-0.log"
        wait_until(lambda: "now for client 1" in log.read_text(), 120)
        processes[0].send_signal(signal.SIGINT)
        wait_until(lambda: "KeyboardInterrupt" in log.read_text(), 5)
        assert processes[0].wait(30) != 0
