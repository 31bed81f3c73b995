"""Clients that are threads of this process, each with a real server."""

import concurrent.futures
import functools
import itertools

from dtensor_input.cluster.exchange import Exchange
from dtensor_input.cluster.transport import Transport

_topics = itertools.count()


class Clients:
    def __init__(self, count):
        self.addresses = {}
        self.transports = [Transport(c, "token", self.addresses.get) for c in range(count)]
        for transport in self.transports:
            self.addresses[transport.client] = transport.listen("127.0.0.1", 10)

    def run(self, program, clients, timeout=30):
        """What `program(client, connect)` returns or raises on each of `clients`."""
        number = next(_topics)

        def connect(client, kind, clients, routes=None):
            return Exchange(self.transports[client], f"{kind}/{number}", clients, timeout, routes)

        with concurrent.futures.ThreadPoolExecutor(len(clients)) as pool:
            futures = {c: pool.submit(program, c, functools.partial(connect, c)) for c in clients}
        return {c: future.exception() or future.result() for c, future in futures.items()}


@functools.cache
def shared():
    return Clients(40)
