"""The job's token, which the ports of our own ask of every caller."""

import os
import re
import secrets

from ..config.job import ENV_TOKEN, JobConfig
from .output import CommandError, say

_MAKE_ONE = "python -c 'import secrets; print(secrets.token_hex())'"


def job_token(config: JobConfig, num_hosts: int) -> str:
    """A new token for one machine; else the user's, which no message ever shows."""
    if num_hosts == 1:
        return secrets.token_hex()
    if token := os.environ.get(ENV_TOKEN, "").strip():
        source = ENV_TOKEN
    elif path := config.token_file:
        source = f"token_file {path}"
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                token = file.read(4096).strip()
            if path.stat().st_mode & 0o044:
                say(f"warning: other users can read {path}; chmod 600 it.")
        except OSError as error:
            raise CommandError(f"{config.path}: {source}: {error.strerror}.", 2) from None
    else:
        raise CommandError(
            f"a job on several hosts needs the same secret on each: set {ENV_TOKEN}, or name a "
            f"token_file in {config.path}. To make one: {_MAKE_ONE}",
            2,
        )
    if not re.fullmatch(r"[!-~]{16,1024}", token):
        raise CommandError(
            f"{source} must hold 16 to 1024 ASCII characters without spaces; it has "
            f"{len(token)} characters. To make one: {_MAKE_ONE}",
            2,
        )
    return token
