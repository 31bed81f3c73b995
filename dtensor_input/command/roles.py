"""Which processes a job has, and the command and environment of each."""

import dataclasses
import os
from collections.abc import Mapping

from ..cluster import probe
from ..config import job as settings
from ..config.job import JobConfig
from .group import script
from .output import CommandError

DISPATCHER = "dispatcher"
_PROBES = {
    DISPATCHER: probe.DISPATCHER,
    "worker": probe.WORKER,
    "client": "/tensorflow.WorkerService/GetStatus",
}


@dataclasses.dataclass(frozen=True)
class Role:
    """One process of the job. Its port is 0 for a free one, and None if it listens on none."""

    kind: str
    index: int
    host: str
    port: int | None
    external: bool = False

    @property
    def name(self) -> str:
        return self.kind if self.kind == DISPATCHER else f"{self.kind} {self.index}"

    @property
    def port_key(self) -> str:
        return "service.port" if self.kind == DISPATCHER else f"{self.kind}s.port"

    @property
    def fixed_address(self) -> str | None:
        return settings.join_address(self.host, self.port) if self.port else None

    def answers(self, address: str, timeout: float) -> bool:
        return probe.answers(address, _PROBES[self.kind], timeout)

    def is_ready(self, addresses: Mapping[str, str], timeout: float) -> bool:
        """A worker answers before it has joined the dispatcher, and gets no work until then."""
        address = addresses[self.name]
        if not self.answers(address, timeout):
            return False
        # An external worker may have joined under another name.
        if self.kind != "worker" or self.external:
            return True
        return probe.answers(addresses[DISPATCHER], probe.WORKER_LIST, timeout, naming=address)


def roles(config: JobConfig) -> list[Role]:
    """The job's processes, in the order in which they become ready."""
    service, workers, several = config.service, config.workers, config.num_clients > 1
    found = [Role(DISPATCHER, 0, service.host, service.port, service.external)] if service else []
    for i, host in enumerate(workers.hosts):
        found.append(Role("worker", i, host, workers.port, workers.external))
    for i, (host, port) in enumerate(config.client_ports):
        found.append(Role("client", i, host, port if several else None))
    return found


def launcher_hosts(config: JobConfig) -> list[str]:
    """The hosts that need a launcher. The first client's comes first, and leads."""
    needed = {role.host for role in roles(config) if not role.external}
    return [host for host in config.hosts if host in needed]


def server_command(role: Role, addresses: Mapping[str, str]) -> list[str]:
    own = addresses[role.name]
    if role.kind == DISPATCHER:
        return [*script("servers.py"), role.kind, own.rpartition(":")[2]]
    return [*script("servers.py"), role.kind, own, addresses[DISPATCHER]]


def client_variables(
    config: JobConfig, role: Role, addresses: Mapping[str, str], restart: int
) -> dict[str, str]:
    """What a client is told, but for the token: all of this may be printed."""
    variables = {
        settings.ENV_CONFIG: os.path.abspath(config.path),
        settings.ENV_CLIENT_ID: str(role.index),
        settings.ENV_RESTART: str(restart),
    }
    if config.num_clients > 1:
        clients = (addresses[f"client {i}"] for i in range(config.num_clients))
        variables[settings.ENV_JOBS] = ",".join(clients)
    if config.service:
        variables[settings.ENV_DISPATCHER] = addresses[DISPATCHER]
    if config.clients.device_type == "GPU":
        variables["CUDA_VISIBLE_DEVICES"] = _gpus(config, role.index % config.clients.per_host)
    return variables


def _gpus(config: JobConfig, place: int) -> str:
    """A client's own part of the GPUs that the launcher may use."""
    each = config.devices_per_client
    needed = each * config.clients.per_host
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(needed))))
    gpus = [gpu.strip() for gpu in allowed.split(",") if gpu.strip() not in ("", "-1")]
    if len(gpus) < needed:
        raise CommandError(
            f"{config.path} needs {needed} GPUs on each host, but CUDA_VISIBLE_DEVICES is "
            f"{allowed!r}; unset it, or change [mesh].",
            2,
        )
    return ",".join(gpus[place * each : (place + 1) * each])


def base_environment(config: JobConfig) -> dict[str, str]:
    """This process's environment, without what another job may have left in it."""
    stale = (settings.ENV_JOBS, settings.ENV_DISPATCHER, settings.ENV_TOKEN)
    environment = {name: value for name, value in os.environ.items() if name not in stale}
    environment.setdefault("PYTHONUNBUFFERED", "1")
    if environment.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        # TensorFlow's gRPC would send the job's own traffic to the web proxy.
        exempt = environment.get("no_grpc_proxy", environment.get("no_proxy"))
        environment["no_grpc_proxy"] = ",".join(filter(None, [exempt, "localhost", *config.hosts]))
    return environment
