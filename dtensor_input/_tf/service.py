"""The tf.data service."""

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import service_config_pb2
from tensorflow.python.data.experimental.ops import data_service_ops

# A plain gRPC address, but unlike other workers'. The dispatcher's list of workers has no tags.
_COLOCATED = "dns:///"


def is_colocated(address: str) -> bool:
    return address.startswith(_COLOCATED)


def start_colocated_worker(dispatcher: str, host: str, timeout: float) -> Any:
    # The tag keeps other processes from reading this worker, and from waiting for it once gone.
    return tf.data.experimental.service.WorkerServer(
        service_config_pb2.WorkerConfig(
            dispatcher_address=dispatcher,
            worker_address=f"{_COLOCATED}{host}:%port%",
            protocol="grpc",
            worker_tags=["COLOCATED"],
            heartbeat_interval_ms=1000,
            dispatcher_timeout_ms=int(np.ceil(timeout * 1000)),
        )
    )


# Unlike the public function, this takes `task_refresh_interval_hint_ms`.
from_dataset_id = data_service_ops._from_dataset_id
