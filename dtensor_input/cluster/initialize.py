"""Takes this process into a DTensor job and, at exit, out of it again."""

import atexit
import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import tensorflow as tf
from absl import logging
from tensorflow.experimental import dtensor

from .. import _tf
from ..config.addresses import join_address, split_address
from ..config.job import (
    ENV_CLIENT_ID,
    ENV_CONFIG,
    ENV_DISPATCHER,
    ENV_JOBS,
    ConfigError,
    JobConfig,
    load_config,
)
from ..config.service import TFDataServiceConfig
from ..core.errors import InputError
from . import store

_WATCHDOG = """
import os, select, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not select.select([0], [], [], float(sys.argv[2]))[0] and os.getppid() == int(sys.argv[1]):
    try:
        print(sys.argv[3], file=sys.stderr, flush=True)
    finally:
        os.kill(int(sys.argv[1]), signal.SIGKILL)
"""


@dataclasses.dataclass(frozen=True)
class Job:
    """This process's place in the job.

    Attributes:
        mesh: The mesh over the devices of all clients.
        service: For `DTensorDataset(tf_data_service_config=...)`; None without a service.
        client_id: This client's number, from 0.
        num_clients: How many clients the job has.
    """

    mesh: dtensor.Mesh
    service: TFDataServiceConfig | None
    client_id: int
    num_clients: int


_joined: tuple[JobConfig | None, Job] | None = None


def initialize(config: str | os.PathLike[str] | None = None) -> Job:
    """Sets up DTensor and builds the mesh. Call it before any TensorFlow op.

    With several clients it waits for all of them, at most the file's `join_timeout`, and a
    program that ends normally waits at exit for the others, at most `exit_timeout`.
    Calling it again with the same file returns the same job.

    Args:
        config: A TOML file. By default the one that `dtensor-input launch` was given; without
            a launcher, every device goes on one mesh dimension, `batch`.

    Raises:
        ValueError: The file has a mistake, or does not fit the environment or the devices.
        InputError: A client is late or has another mesh, or this client's port is taken.
    """
    global _joined
    if config is not None and not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be the path of a TOML file, got {config!r}.")
    path = config if config is not None else os.environ.get(ENV_CONFIG) or None
    loaded = None if path is None else load_config(os.path.abspath(path))
    if _joined is None:
        _joined = loaded, _join(loaded)
    elif config is not None and loaded != _joined[0]:
        earlier = _joined[0].path if _joined[0] else "no file"
        raise ValueError(
            f"initialize() was already called with {earlier}, and now with {config}; "
            "a process can be set up only once."
        )
    return _joined[1]


def _join(config: JobConfig | None) -> Job:
    client_id, addresses = _clients(config)
    service = _service(config) if config else None
    # With this optimisation, an optimizer can silently skip the updates of some weights.
    os.environ.setdefault("DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION", "0")
    kind = config.clients.device_type if config else dtensor.preferred_device_type()
    cpus = config.devices_per_client if config and kind == "CPU" else None
    limits = config or JobConfig
    if len(addresses) > 1:
        if _tf.dtensor.runtime_started():
            raise ValueError(
                "TensorFlow is already running, and cannot join other clients any more; "
                "call initialize() before any TensorFlow op."
            )
        os.environ[ENV_JOBS] = ",".join(addresses)
        _wait_for_clients(client_id, addresses, limits.join_timeout)
        with _or_die(limits.join_timeout, "a client went away while TensorFlow was starting"):
            dtensor.initialize_accelerator_system(kind, num_logical_cpu_devices=cpus)
        _meet_at_exit(client_id, len(addresses), limits.exit_timeout)
    else:
        os.environ.pop(ENV_JOBS, None)
        # If TensorFlow is running already, its devices may still be enough.
        if not _tf.dtensor.runtime_started():
            dtensor.initialize_accelerator_system(kind, num_logical_cpu_devices=cpus)
    num_clients = max(len(addresses), 1)
    return Job(_mesh(config, kind, num_clients), service, client_id, num_clients)


def _clients(config: JobConfig | None) -> tuple[int, list[str]]:
    """This client's id and all clients' addresses, from the environment or else the file."""
    addresses = [
        entry.strip() for entry in os.environ.get(ENV_JOBS, "").split(",") if entry.strip()
    ]
    if config and addresses and len(addresses) != config.num_clients:
        raise ConfigError(
            f"{config.path} describes {config.num_clients} clients, but {ENV_JOBS} lists "
            f"{len(addresses)}; pass the launcher's file, or none."
        )
    if config and not addresses and config.num_clients > 1:
        if not config.clients.port or ENV_CLIENT_ID not in os.environ:
            raise ConfigError(
                f"{config.path} describes {config.num_clients} clients: start them with "
                f"`dtensor-input launch {config.path} -- python YOUR_SCRIPT`, or set clients.port "
                f"and start each with its own {ENV_CLIENT_ID}."
            )
        addresses = [join_address(*place) for place in config.client_ports]
    count = max(len(addresses), 1)
    value = os.environ.get(ENV_CLIENT_ID, "0" if count == 1 else None)
    if value is None or not value.isdecimal() or int(value) >= count:
        raise ConfigError(f"{ENV_CLIENT_ID} must be from 0 to {count - 1}, got {value!r}.")
    return int(value), addresses


def _service(config: JobConfig) -> TFDataServiceConfig | None:
    if (service := config.service) is None:
        return None
    address = os.environ.get(ENV_DISPATCHER)
    if not address and not service.port:
        raise ConfigError(
            f"{config.path}: the dispatcher's address is unknown; start the program with "
            "`dtensor-input launch`, or set service.port and run `dtensor-input serve`."
        )
    return TFDataServiceConfig(
        address or join_address(service.host, service.port),
        service.job_name,
        service.sharding,
        service.workers,
        service.connect_timeout,
    )


def _mesh(config: JobConfig | None, kind: str, num_clients: int) -> dtensor.Mesh:
    devices = dtensor.local_devices(kind)
    if config and len(devices) < config.devices_per_client:
        way_out = "call initialize() before any TensorFlow op"
        raise ConfigError(
            f"{config.path} needs {config.devices_per_client} {kind} devices on each client, but "
            f"this one has {len(devices)}; "
            f"{way_out if kind == 'CPU' else 'change [mesh] or clients.device_type'}."
        )
    dims = config.mesh if config else {"batch": len(devices) * num_clients}
    if kind == "TPU":  # A TPU mesh always takes every core.
        return dtensor.create_distributed_mesh(dims, device_type=kind)
    devices = devices[: config.devices_per_client] if config else devices
    if num_clients == 1:
        return dtensor.create_mesh(dims, devices=devices)
    if (theirs := store.publish("initialize/mesh", str(dims))) != str(dims):
        raise InputError(
            f"Client {dtensor.client_id()} has the mesh {dims}, but another client has {theirs}; "
            "give all of them the same file."
        )
    return dtensor.create_distributed_mesh(dims, local_devices=devices)


def _is_listening(place: tuple[str, int]) -> bool:
    try:
        with socket.create_connection(place, timeout=1) as connection:
            # On one machine, a call to a closed port is now and then connected to itself.
            return connection.getsockname() != connection.getpeername()
    except OSError:
        return False


def _wait_for_clients(client_id: int, addresses: list[str], timeout: float) -> None:
    """Waits until every client has come this far, which TensorFlow would do without a limit.

    The other clients show that they are here by listening on the port that TensorFlow will take
    over; nothing is ever read or sent on it. Client 0 starts TensorFlow when it has seen them
    all, and its port opening tells them to follow.
    """
    try:
        places = [split_address(address) for address in addresses]
    except ValueError as error:
        raise ConfigError(f"{ENV_JOBS}: {error}") from None
    deadline = time.monotonic() + timeout
    try:
        family, _, _, _, own = socket.getaddrinfo(*places[client_id], type=socket.SOCK_STREAM)[0]
        sign = socket.socket(family)
        try:
            sign.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sign.bind(own)
            if client_id:
                sign.listen()
        except OSError:
            sign.close()
            raise
    except OSError as error:
        raise InputError(
            f"Client {client_id} cannot listen on {addresses[client_id]}: {error.strerror}. "
            "The host must be this machine and the port free."
        ) from None
    with sign:
        sign.setblocking(False)
        for awaited in places[:1] if client_id else places[1:]:
            while not _is_listening(awaited):
                if time.monotonic() > deadline:
                    _raise_absent(client_id, places, timeout)
                with contextlib.suppress(OSError):  # Health checks must not fill the backlog.
                    sign.accept()[0].close()
                time.sleep(0.05)


def _raise_absent(client_id: int, places: list[tuple[str, int]], timeout: float) -> NoReturn:
    """Names the first few clients that are not there. Client 0 shows no sign while it waits."""
    others = (i for i in range(1, len(places)) if i != client_id and not _is_listening(places[i]))
    absent = [i for _, i in zip(range(4), others, strict=False)] or [0]
    names = ", ".join(f"client {i} ({join_address(*places[i])})" for i in absent)
    raise InputError(
        f"Client {client_id} waited {timeout:g} s in initialize() and saw no sign of {names}. "
        "Start every client and check that the hosts reach each other, or raise join_timeout."
    )


@contextlib.contextmanager
def _or_die(timeout: float, cause: str) -> Iterator[None]:
    """Bounds a TensorFlow call that may block while holding the GIL.

    No thread or Python signal handler runs then, so another process keeps the time, and Ctrl-C
    gets its default action. SIGTERM's handler is put back too: TensorFlow's start replaces it with
    one that never ends the process.
    """
    message = f"dtensor-input: no progress for {timeout:g} s: {cause}. Ending this client."
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(os.getpid()), str(timeout), message]
    with contextlib.ExitStack() as stack:
        watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        stack.enter_context(watchdog)
        stack.callback(watchdog.kill)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(number)) is not None:
                    stack.callback(signal.signal, number, handler)
                if callable(handler):
                    signal.signal(number, signal.SIG_DFL)
        yield


def _meet_at_exit(client_id: int, num_clients: int, timeout: float) -> None:
    """Keeps a client that has finished from breaking what the others still have under way."""
    pid, real_exit = os.getpid(), sys.exit
    failed = False

    # Python does not tell exit handlers the exit status.
    def noting_exit(status: Any = None, /) -> NoReturn:
        nonlocal failed
        if threading.current_thread() is threading.main_thread():
            failed = status not in (None, 0)
        real_exit(status)

    def leave() -> None:
        # A client that failed goes at once: the others may be blocked until it has gone.
        if os.getpid() == pid and not failed and not hasattr(sys, "last_value"):
            with _or_die(timeout + 30, "this client ended with work that another never finished"):
                _meet(client_id, num_clients, timeout)

    sys.exit = noting_exit
    atexit.register(leave)


def _meet(client_id: int, num_clients: int, timeout: float) -> None:
    """Client 0 says that it is leaving only when all others have; they wait for its word."""
    key = "dtensor_input/leaving/{}".format
    try:
        _tf.dtensor.wait_for_devices()
    except (tf.errors.OutOfRangeError, tf.errors.CancelledError):
        pass  # What the end of input leaves behind.
    except tf.errors.OpError as error:
        logging.error("Work that client %d left running has failed: %s", client_id, error.message)
    deadline = time.monotonic() + timeout
    try:
        if client_id:
            _tf.coordination.store_set(key(client_id), "yes")
        for other in [0] if client_id else range(1, num_clients):
            _tf.coordination.store_get(
                key(other), max(1, int(1000 * (deadline - time.monotonic())))
            )
        if not client_id:
            _tf.coordination.store_set(key(0), "yes")
    except tf.errors.DeadlineExceededError:
        logging.warning(
            "Client %d ended %g s ago and leaves without the others; raise exit_timeout if they "
            "need it for longer.",
            client_id,
            timeout,
        )
    except tf.errors.OpError:
        pass  # Client 0 has gone, so there is nothing left to protect.
