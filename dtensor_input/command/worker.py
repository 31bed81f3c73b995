"""Run an input-only tf.data worker."""

import argparse
import dataclasses

from ..cluster.servers import start_worker
from ..config.job import load_config
from . import records
from .network import choose_host
from .output import CommandError
from .roles import roles
from .standalone import hold_port, require_service, run_server


def _port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the job's TOML file")
    parser.add_argument("--host", help="this machine's name in workers.hosts, if it has several")
    parser.add_argument("--port", type=_port_number, help="over workers.port; 0 takes a free one")


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config)
    service = require_service(config)
    if not config.workers.hosts:
        raise CommandError(f"{config.path} has no [workers] table; add one with its hosts.", 2)
    host = choose_host(config, args.host, config.workers.hosts)
    dispatcher, *others = roles(config)
    role = next(role for role in others if role.kind == "worker" and role.host == host)
    if args.port is not None:
        role = dataclasses.replace(role, port=args.port)
    target = dispatcher.fixed_address or records.running(config).get(dispatcher.name)
    if not target:
        raise CommandError(
            f"{config.path} gives the dispatcher a free port, and none runs on this machine; "
            "set service.port, or start `dtensor-input serve` first."
        )
    with hold_port(config, role) as port:
        if not dispatcher.answers(target, service.connect_timeout):
            raise CommandError(
                f"no dispatcher answered at {target} within {service.connect_timeout:g} s "
                "(service.connect_timeout); run `dtensor-input serve` there."
            )
        run_server(config, role, port, lambda address: start_worker(address, target))
