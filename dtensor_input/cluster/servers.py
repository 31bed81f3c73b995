"""TensorFlow's dispatcher and input-only worker.

The launcher runs this file by its path: `servers.py KIND ADDRESS DISPATCHER_ADDRESS`.
"""

import os
import signal
import sys
from typing import Any


def become_server() -> None:
    """Imports TensorFlow in a process that only serves, leaving the GPUs to the clients."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Python's own handler cannot interrupt a server that is waiting.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _service()


def _service() -> Any:
    import tensorflow as tf

    return tf.data.experimental.service


def start_dispatcher(port: int, journal: str | None = None) -> Any:
    service = _service()
    return service.DispatchServer(
        service.DispatcherConfig(port=port, work_dir=journal, fault_tolerant_mode=bool(journal))
    )


def start_worker(address: str, dispatcher_address: str) -> Any:
    service = _service()
    port = int(address.rpartition(":")[2])
    # Left to itself, a worker would tell the dispatcher that it is on "localhost".
    return service.WorkerServer(
        service.WorkerConfig(dispatcher_address, worker_address=address, port=port)
    )


if __name__ == "__main__":
    become_server()
    kind, own, dispatcher = sys.argv[1:]
    port = int(own.rpartition(":")[2])
    server = start_worker(own, dispatcher) if kind == "worker" else start_dispatcher(port)
    while True:
        signal.pause()
