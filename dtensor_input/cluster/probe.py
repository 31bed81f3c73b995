"""Asks whether a gRPC server answers. TensorFlow's own clients would wait for ever."""

import contextlib
import time

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

# Cluster traffic never goes through a web proxy, and a server that comes up late is found soon.
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
)
DISPATCHER = "/tensorflow.data.DispatcherService/GetVersion"
WORKER = "/tensorflow.data.WorkerService/GetWorkerTasks"
WORKER_LIST = "/tensorflow.data.DispatcherService/GetWorkers"


def workers(dispatcher: str, timeout: float) -> list[str]:
    """The addresses of the dispatcher's workers, or none if it does not answer."""
    with grpc.insecure_channel(dispatcher, CHANNEL_OPTIONS) as channel:
        try:
            return _addresses(channel.unary_unary(WORKER_LIST)(b"", timeout=timeout))
        except grpc.RpcError:
            return []


def _addresses(worker_list: bytes) -> list[str]:
    def first_fields(message: bytes) -> list[bytes]:
        # TensorFlow ships no Python classes for these messages.
        fields = UnknownFieldSet(Empty.FromString(message))
        return [field.data for field in fields if field.field_number == 1]

    return [name.decode() for worker in first_fields(worker_list) for name in first_fields(worker)]


def answers(address: str, method: str, timeout: float, naming: str = "") -> bool:
    """Whether `method`, given an empty request, replies within `timeout` s and lists `naming`."""
    deadline = time.monotonic() + timeout
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(grpc.RpcError):
                reply = channel.unary_unary(method)(b"", timeout=left, wait_for_ready=True)
                if not naming or naming in _addresses(reply):
                    return True
            time.sleep(min(0.05, left))
    return False
