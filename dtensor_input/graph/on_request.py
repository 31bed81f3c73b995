"""Runs a call that reads in a loop or a branch, and gives it each batch when it asks."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .. import _tf
from ..core import background
from ..mesh import devices
from ..pipeline.run import Pipeline
from .ports import Port

# How long a call may take to wind down after Ctrl-C.
_CTRL_C_SECONDS = 2.0


def as_op_error(error: Exception) -> Exception:
    """Inside `tf.function`, any fault is an OpError with the same message."""
    if isinstance(error, tf.errors.OpError):
        return error
    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    wrapped = tf.errors.UnknownError(None, None, "\n".join(lines))
    wrapped.__cause__ = error
    return wrapped


def run(launch: Callable[[], Any], lines: Sequence[tuple[Pipeline, Port]]) -> Any:
    """Returns once the call has finished, since until then it may ask for more."""
    # A failing call cancels all pending work, so the steps before it are let finish.
    background.start(_tf.dtensor.wait_for_devices).result()
    unwanted, taking = threading.Event(), threading.Lock()
    faults: list[Exception] = []

    def answer(pipeline: Pipeline, port: Port) -> None:
        for _ in port.requests():
            try:
                if unwanted.is_set():
                    raise KeyboardInterrupt
                with taking:
                    port.put(pipeline.take(unwanted))
            except BaseException as error:
                faults.extend([as_op_error(error)] if isinstance(error, Exception) else [])
                port.put_failure()

    def wind_down() -> None:
        try:
            _tf.dtensor.wait_for_devices()
        finally:
            for _, port in lines:
                port.hang_up()
            concurrent.futures.wait(servers)

    # Other threads do the blocking, so that this one sees Ctrl-C.
    servers = [background.start(functools.partial(answer, *line)) for line in lines]
    done = None
    try:
        outputs = launch()
        (done := background.start(wind_down)).result()
        return outputs
    except BaseException as error:
        unwanted.set()
        ended = background.finishes(done or background.start(wind_down), _CTRL_C_SECONDS)
        for _, port in lines:
            port.abandoned = not ended
            if ended:
                devices.recover(port.mesh)
                port.reset()
        if faults and isinstance(error, tf.errors.OpError):
            raise faults[0] from faults[0].__cause__
        raise
