"""What `serve` and `worker` share: one TensorFlow server in this process, until a signal."""

import argparse
import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ..config.job import JobConfig, Service, join_address
from . import records
from .network import Port, check_is_here
from .output import EXPOSED, CommandError, say
from .roles import Role, base_environment
from .servers import load_service


def port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, got {text!r}")
    return int(text)


def require_service(config: JobConfig) -> Service:
    if config.service is None:
        raise CommandError(f"{config.path} has no [service] table; add one.", 2)
    if config.isolate:
        raise CommandError(
            f"{config.path} sets isolate = true, so no client could reach a server started "
            "apart from it; use launch, which starts the servers too.",
            2,
        )
    return config.service


def hold_port(config: JobConfig, role: Role) -> Port:
    check_is_here(config, role.host)
    return Port(role.port or 0, role.name, f"stop what uses it, or change {role.port_key}")


def run_server(config: JobConfig, role: Role, port: Port, start: Callable[[str], Any]) -> NoReturn:
    """`start` takes the server's address. SIGINT and SIGTERM end the process with status 0."""
    address = join_address(role.host, port.number)
    say(f"warning: {EXPOSED}; keep to a private network or use a firewall.")
    os.environ.update(base_environment(config))
    load_service()
    # The import takes seconds, in which another server may have taken the port.
    Port(port.number, role.name, "another server has just taken it").close()
    try:
        server = start(address)  # noqa: F841 - a server stops when it is collected.
    except Exception as error:
        raise CommandError(f"TensorFlow could not start the {role.kind}: {error}") from None
    with contextlib.suppress(KeyboardInterrupt), records.published(config, {role.name: address}):
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        say(f"{role.name} is ready at {address}")
        while True:
            time.sleep(0.2)  # Any thread may receive the signal, so pause() could miss it.
    # An orderly stop waits for every caller, without a limit; the journal is on disk already.
    os._exit(0)
