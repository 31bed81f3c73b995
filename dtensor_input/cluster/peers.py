"""This process among the job's clients: its transport, and the names that they all arrive at.

Whatever is counted is counted for each set of clients, since a mesh may leave some out.
"""

import atexit
import collections
import hashlib
import os
import secrets
import threading
from collections.abc import Mapping, Sequence

import tensorflow as tf

from ..config.job import ENV_TOKEN
from . import store
from .exchange import Exchange
from .transport import Transport

dtensor = tf.experimental.dtensor
_lock = threading.Lock()
_counts: collections.Counter[str] = collections.Counter()
_transport: Transport | None = None


def transport(timeout: float = 300.0) -> Transport:
    """This process's transport, started and made known to the other clients on first use."""
    global _transport
    with _lock:
        if _transport is None:
            client = dtensor.client_id()
            token = os.environ.get(ENV_TOKEN) or _job_secret("token")
            started = Transport(client, token, lambda peer: store.peek(f"address/{peer}"))
            address = started.listen(dtensor.jobs()[client].rpartition(":")[0], timeout)
            atexit.register(started.stop)
            store.publish(f"address/{client}", address)
            _transport = started
        return _transport


def exchange(
    kind: str,
    clients: Sequence[int],
    timeout: float | None = None,
    routes: Mapping[str, Sequence[int]] | None = None,
) -> Exchange:
    """The n-th exchange of a `kind` among `clients` here meets the n-th on the others."""
    return Exchange(transport(), _next_name(kind, clients), clients, timeout, routes)


def shared_seed(clients: Sequence[int], timeout: float) -> int:
    """A random number below 2**63. The n-th is the same on all `clients`, and none waits for it."""
    if len(clients) == 1:
        return secrets.randbits(63)
    transport(timeout)
    text = f"{_job_secret('seed')}/{_next_name('seed', clients)}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


def _next_name(kind: str, clients: Sequence[int]) -> str:
    name = f"{kind}/{hashlib.sha256(repr(tuple(clients)).encode()).hexdigest()[:16]}"
    with _lock:
        _counts[name] += 1
        return f"{name}/{_counts[name]}"


def _job_secret(name: str) -> str:
    """Whoever asks first draws it."""
    return store.publish(name, secrets.token_hex(16))
