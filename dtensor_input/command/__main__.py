"""The command line. A subcommand is a module with `add_arguments(parser)`, `run(config, args)`."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from ..config.job import ConfigError, load_config
from . import launch, plan, serve, status, worker
from .output import STDOUT, CommandError, fill_closed_streams, say

SUBCOMMANDS = {"launch": launch, "serve": serve, "worker": worker, "status": status, "plan": plan}


def main(argv: Sequence[str] | None = None) -> int:
    fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that the locale lacks.
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="dtensor-input", description="Starts and inspects DTensor jobs and their input."
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in SUBCOMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.add_argument("config", metavar="CONFIG", help="the job's TOML file")
        module.add_arguments(subparser)
    # argparse would drop any further "--" from the user's command.
    cut = words.index("--") if "--" in words and words[0] == "launch" else len(words)
    args, unknown = parser.parse_known_args(words[:cut])
    if unknown:
        hint = "; the clients' command goes after --" if args.subcommand == "launch" else ""
        subparsers.choices[args.subcommand].error(f"unknown arguments: {' '.join(unknown)}{hint}")
    args.command = words[cut + 1 :]
    try:
        code = SUBCOMMANDS[args.subcommand].run(load_config(args.config), args)
        print(end="", flush=True)
        return code
    except BrokenPipeError:  # As with `| head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)
        return 128 + signal.SIGPIPE
    except (CommandError, ConfigError) as error:
        say(f"error: {error}")
        return error.status if isinstance(error, CommandError) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
