"""Small values that all clients of a job can see, in TensorFlow's coordination service."""

import time

import tensorflow as tf

from .. import _tf
from ..core.errors import InputError

_PREFIX = "dtensor_input/"
# Keys are written once, so the first client's service is asked for each only once.
_known: dict[str, str] = {}


def publish(key: str, value: str) -> str:
    """Sets `key` unless some client already has, and returns the value that stands."""
    if key in _known:
        return _known[key]
    if not _tf.coordination.has_store():
        raise ValueError(
            "A mesh over several clients needs DTensor's coordination service: call "
            "dtensor_input.initialize(), or initialize_accelerator_system with "
            "enable_coordination_service=True."
        )
    try:
        _tf.coordination.store_set(_PREFIX + key, value)
    except tf.errors.AlreadyExistsError:
        return fetch(key, 30, "the coordination service on client 0")
    except tf.errors.OpError as error:
        raise InputError(f"The coordination service on client 0 failed: {error.message}") from None
    return _known.setdefault(key, value)


def peek(key: str) -> str | None:
    """The value of `key`, or None after a short wait, which lets the caller look at its clock."""
    try:
        if key not in _known:
            _known[key] = _tf.coordination.store_get(_PREFIX + key, 250)
        return _known[key]
    except tf.errors.OpError:
        time.sleep(0.05)
        return None


def fetch(key: str, timeout: float, what: str) -> str:
    deadline = time.monotonic() + timeout
    while (value := peek(key)) is None:
        if time.monotonic() > deadline:
            raise InputError(f"Gave up after {timeout:g} s of waiting for {what}.")
    return value
