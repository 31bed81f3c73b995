"""Runs a call that reads in a loop or a branch, and gives it each batch when it asks."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from .. import _tf
from ..core import background
from ..mesh import devices
from ..pipeline.run import Pipeline
from .queues import DeviceQueues

# How long a call may take to wind down after Ctrl-C.
_CTRL_C_SECONDS = 2.0


class OpErrors:
    """A scope in which any fault becomes an OpError with the same message, as in a graph."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, tf.errors.OpError):
            lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
            raise tf.errors.UnknownError(None, None, "\n".join(lines)) from error


def run(launch: Callable[[], Any], lines: Sequence[tuple[Pipeline, DeviceQueues]]) -> Any:
    """Returns once the call has finished, since until then it may ask for more."""
    # A failing call cancels all pending work, so the steps before it are let finish.
    background.start(_tf.dtensor.wait_for_devices).result()
    unwanted = threading.Event()
    faults: list[Exception] = []

    def answer(pipeline: Pipeline, queues: DeviceQueues, requests: Iterator[Any]) -> None:
        for _ in requests:
            try:
                if unwanted.is_set():
                    raise KeyboardInterrupt
                with OpErrors():
                    queues.put(pipeline.take(unwanted))
            except BaseException as error:
                faults.extend([error] if isinstance(error, Exception) else [])
                queues.put_failure()

    def wind_down() -> None:
        try:
            _tf.dtensor.wait_for_devices()
        finally:
            for _, queues in lines:
                queues.hang_up()
            concurrent.futures.wait(servers)

    # Other threads do the blocking, so that this one sees Ctrl-C.
    servers = [
        background.start(functools.partial(answer, pipeline, queues, queues.requests()))
        for pipeline, queues in lines
    ]
    done = None
    try:
        outputs = launch()
        (done := background.start(wind_down)).result()
        return outputs
    except BaseException as error:
        unwanted.set()
        ended = background.finishes(done or background.start(wind_down), _CTRL_C_SECONDS)
        for _, queues in lines:
            queues.abandoned = not ended
            if ended:
                devices.recover(queues.mesh)
                queues.reset()
        if faults and isinstance(error, tf.errors.OpError):
            raise faults[0] from faults[0].__cause__
        raise
