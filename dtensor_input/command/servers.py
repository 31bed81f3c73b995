"""TensorFlow's dispatcher and worker. The one file here that imports TensorFlow.

The launcher runs it by its path: `servers.py dispatcher PORT` or
`servers.py worker ADDRESS DISPATCHER_ADDRESS`.
"""

import os
import signal
import sys
from types import ModuleType
from typing import Any


def load_service() -> ModuleType:
    """Imports `tf.data.experimental.service`, leaving the GPUs to the clients."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Python's own handler cannot interrupt a server that is waiting.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    import tensorflow as tf

    return tf.data.experimental.service


def start_dispatcher(port: int, journal: str | None = None) -> Any:
    service = load_service()
    return service.DispatchServer(
        service.DispatcherConfig(port=port, work_dir=journal, fault_tolerant_mode=bool(journal))
    )


def start_worker(address: str, dispatcher_address: str) -> Any:
    service = load_service()
    port = int(address.rpartition(":")[2])
    # Left to itself, a worker would tell the dispatcher that it is on "localhost".
    return service.WorkerServer(
        service.WorkerConfig(dispatcher_address, worker_address=address, port=port)
    )


if __name__ == "__main__":
    kind, *arguments = sys.argv[1:]
    server = start_worker(*arguments) if kind == "worker" else start_dispatcher(int(arguments[0]))
    while True:
        signal.pause()
