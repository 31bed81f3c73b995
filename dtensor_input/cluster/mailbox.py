"""Messages between clients, over gRPC: one small server per process, guarded by the job's token.

Collectives cannot do this work: they are not exact, take no strings, and cannot be issued from a
prefetch thread.
"""

import atexit
import collections
import functools
import hmac
import json
import os
import threading
from collections.abc import Callable
from typing import Any

import grpc
import tensorflow as tf

from ..config.job import ENV_TOKEN
from ..core import background
from ..core.errors import InputError
from . import store
from .probe import CHANNEL_OPTIONS

_SERVICE = "dtensor_input.Mailbox"
# Longer messages go in pieces of this size.
PIECE_BYTES = 1 << 25
_LIMITS = (
    ("grpc.max_receive_message_length", PIECE_BYTES + 4096),
    ("grpc.max_send_message_length", PIECE_BYTES + 4096),
)


class Inbox:
    """What has arrived for one conversation, by sender and number."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.pieces: dict[tuple[int, int], memoryview] = {}
        # What this client is waiting for, told to clients that are waiting for this one.
        self.status: Callable[[], str] = lambda: ""


class Mailbox:
    def __init__(self, host: str, token: str) -> None:
        self._metadata = (("token-bin", token.encode()),)
        self._lock = threading.RLock()
        self._inboxes: dict[str, Inbox] = {}
        # Late messages for these are dropped, so that they do not pile up.
        self._closed: collections.deque[str] = collections.deque(maxlen=1024)
        self._calls: dict[str, dict[str, Any]] = {}
        self.messages_sent = 0
        handlers = {
            "Put": grpc.unary_unary_rpc_method_handler(self._put),
            "Status": grpc.unary_unary_rpc_method_handler(self._status),
        }
        self._server = grpc.server(
            background.Executor(2, "dtensor-input-mailbox"),
            [grpc.method_handlers_generic_handler(_SERVICE, handlers)],
            options=(*_LIMITS, ("grpc.so_reuseport", 0)),
        )
        try:
            port = self._server.add_insecure_port(f"{host}:0")
        except RuntimeError:
            raise InputError(
                f"Cannot listen on {host}, this client's host in DTENSOR_JOBS. "
                "It must be an address of this machine."
            ) from None
        self.address = f"{host}:{port}"
        self._server.start()

    def stop(self) -> None:
        # The grace lets replies out, so that no sender takes a delivered message for lost.
        self._server.stop(grace=0.5).wait(1)

    def inbox(self, topic: str) -> Inbox:
        with self._lock:
            if topic not in self._inboxes:
                if topic in self._closed:
                    return Inbox()
                self._inboxes[topic] = Inbox()
            return self._inboxes[topic]

    def discard(self, topic: str) -> None:
        with self._lock:
            self._inboxes.pop(topic, None)
            self._closed.append(topic)

    def put(
        self, address: str, topic: str, sender: int, number: int, piece: bytes, timeout: float
    ) -> None:
        """Delivers one piece or raises `grpc.RpcError`. Delivering it twice does no harm."""
        self.messages_sent += 1
        head = json.dumps([topic, sender, number]).encode()
        self._call(address, "Put", b"".join((head, b"\n", piece)), timeout)

    def status(self, address: str, topic: str, timeout: float) -> str:
        return self._call(address, "Status", topic.encode(), timeout).decode()

    def _call(self, address: str, method: str, request: bytes, timeout: float) -> bytes:
        with self._lock:
            if address not in self._calls:
                channel = grpc.insecure_channel(address, (*CHANNEL_OPTIONS, *_LIMITS))
                self._calls[address] = {
                    name: channel.unary_unary(f"/{_SERVICE}/{name}") for name in ("Put", "Status")
                }
        return self._calls[address][method](request, timeout=timeout, metadata=self._metadata)

    def _admit(self, context: Any) -> None:
        token = dict(context.invocation_metadata()).get("token-bin", b"")
        if not hmac.compare_digest(token, self._metadata[0][1]):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "This port needs the job's token.")

    def _put(self, request: bytes, context: Any) -> bytes:
        self._admit(context)
        end = request.index(b"\n")
        topic, sender, number = json.loads(request[:end])
        inbox = self.inbox(topic)
        with inbox.changed:
            inbox.pieces[sender, number] = memoryview(request)[end + 1 :]
            inbox.changed.notify_all()
        return b""

    def _status(self, request: bytes, context: Any) -> bytes:
        self._admit(context)
        inbox = self._inboxes.get(request.decode())
        return (inbox.status() if inbox else "").encode()


def own_host() -> str:
    """This client's host in DTENSOR_JOBS."""
    dtensor = tf.experimental.dtensor
    return dtensor.jobs()[dtensor.client_id()].rpartition(":")[0]


@functools.cache
def job_mailbox() -> Mailbox:
    """This process's mailbox, started and made known to the other clients on first use."""
    mailbox = Mailbox(own_host(), os.environ.get(ENV_TOKEN) or store.job_secret("token"))
    store.publish(f"mailbox/{tf.experimental.dtensor.client_id()}", mailbox.address)
    atexit.register(mailbox.stop)
    return mailbox
