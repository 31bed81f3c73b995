"""Run the tf.data dispatcher alone, with a journal from which it can restart."""

import argparse
import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from ..cluster.servers import start_dispatcher
from ..config.job import load_config
from . import records
from .output import CommandError, say
from .roles import roles
from .standalone import hold_port, require_service, run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the job's TOML file")
    parser.add_argument("--work-dir", type=Path, help="the journal's folder, over service.work_dir")


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config)
    service, role = require_service(config), roles(config)[0]
    default = records.state_folder() / "journals" / records.file_key(config)
    journal = (args.work_dir or service.work_dir or default).absolute()
    with hold_port(config, role) as port, _locked(journal):
        say(f"the journal is in {journal}")
        run_server(config, role, port, lambda _: start_dispatcher(port.number, str(journal)))


@contextlib.contextmanager
def _locked(journal: Path) -> Iterator[None]:
    """Two dispatchers that wrote to one journal would ruin it."""
    with contextlib.ExitStack() as stack:
        try:
            journal.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((journal / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = (
                "another dispatcher uses it"
                if isinstance(error, BlockingIOError)
                else error.strerror
            )
            raise CommandError(
                f"cannot keep the journal in {journal}: {cause}; choose another service.work_dir."
            ) from None
        yield
