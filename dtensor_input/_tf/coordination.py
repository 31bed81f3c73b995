"""The coordination service: its heartbeats, and its key-value store, whose keys are write-once."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from tensorflow.python.eager import context
from tensorflow.python.framework import errors


@contextlib.contextmanager
def default_heartbeat_limit(seconds: float) -> Iterator[None]:
    """For a service that starts meanwhile. Older releases read no variable for it."""
    runtime = context.context()
    configure = runtime.configure_coordination_service

    def with_limit(*args: Any, heartbeat_timeout_in_ms: int = 0, **options: Any) -> None:
        limit = heartbeat_timeout_in_ms or math.ceil(1000 * seconds)
        configure(*args, heartbeat_timeout_in_ms=limit, **options)

    runtime.configure_coordination_service = with_limit
    try:
        yield
    finally:
        del runtime.configure_coordination_service


def heartbeat_limit() -> float:
    """The seconds without a heartbeat after which the service gives up a client."""
    service = context.context().coordination_service
    if service is None or not service.enable_health_check:
        return math.inf
    return service.heartbeat_timeout_in_ms / 1000 or 10


def report_failure(message: str) -> None:
    """Fails the job on every client, as a missed heartbeat does."""
    context.context().report_error_to_cluster(errors.UNAVAILABLE, message)


def has_store() -> bool:
    return context.context().coordination_service is not None


def store_set(key: str, value: str) -> None:
    context.context().set_config_key_value(key, value)


def store_get(key: str, milliseconds: int) -> str:
    return context.context().get_config_key_value(key, milliseconds)
