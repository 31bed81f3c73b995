"""Watches a dispatcher's input-only workers, so that an error can name the one at fault.

TensorFlow's client tries a lost worker for ever, and never says which it is.
"""

import contextlib
import os
import threading
import time

import grpc

from .... import _tf
from ....cluster import probe
from ....config.addresses import bypass_proxy
from ....core import background

_EXEMPT = "no_grpc_proxy"
_PERIOD = 1.0
_PATIENCE = 3.0


class WorkerMonitor:
    def __init__(self, dispatcher: str) -> None:
        self._dispatcher = dispatcher
        self._channels: dict[str, grpc.Channel] = {}
        self._silent_at: dict[str, float] = {}  # when each last failed to answer
        # Workers that TensorFlow may have met before they were exempt from the web proxy.
        self._proxied_at: dict[str, float] = {}
        self._stopped = threading.Event()
        self.list_workers()
        background.start(self._run)

    def suspects(self, since: float) -> str:
        """Words to follow the service's name, for what was seen from `since` on."""
        silent, proxied = (
            ", ".join(sorted(address for address, at in dict(seen).items() if at >= since))
            for seen in (self._silent_at, self._proxied_at)
        )
        notes = [f"no answer came from worker {silent}"] if silent else []
        if proxied:
            notes.append(
                f"worker {proxied} joined late, so the web proxy (http_proxy, https_proxy or "
                "grpc_proxy) may be in the way: list the workers' hosts in no_grpc_proxy"
            )
        return f" ({'; '.join(notes)})" if notes else ""

    def stop(self) -> None:
        self._stopped.set()

    def list_workers(self) -> list[str]:
        """The input-only workers, whose hosts it exempts from the web proxy."""
        listed = probe.workers(self._dispatcher, _PATIENCE)
        workers = [address for address in listed if not _tf.service.is_colocated(address)]
        for address in workers:
            before = os.environ.get(_EXEMPT)
            bypass_proxy([address.rpartition(":")[0].strip("[]")])
            if os.environ.get(_EXEMPT) != before:
                self._proxied_at[address] = time.monotonic()
        return workers

    def _run(self) -> None:
        with contextlib.ExitStack() as channels:
            while not self._stopped.wait(_PERIOD):
                calls = {}
                for address in self.list_workers():
                    if address not in self._channels:
                        channel = grpc.insecure_channel(address, probe.CHANNEL_OPTIONS)
                        self._channels[address] = channels.enter_context(channel)
                    method = self._channels[address].unary_unary(probe.WORKER)
                    calls[address] = method.future(b"", timeout=_PATIENCE)
                for address, call in calls.items():
                    if call.exception():
                        self._silent_at[address] = time.monotonic()
