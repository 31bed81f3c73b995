"""SIGKILLs of processes in the middle of indexing, beside others that share their cache.

`python -m soak.indexing FOLDER` is one such process: it opens the tables and checks every row.
"""

import contextlib
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from . import files
from .report import Finding, SoakError, at_least, exactly
from .rows import IDS, make_row

KILLS = 20
_PROCESSES = 3
_PATIENCE = 120


def _check_rows(folder: Path) -> None:
    for name, table in files.tables(folder).items():
        numbers = files.MIXED.get(name, IDS)
        found = [files.decode(table[index]) for index in range(len(table))]
        if not np.array_equal(found, [make_row(number) for number in numbers]):
            sys.exit(f"The table of {name} has wrong rows.")


def _draft(process: subprocess.Popen[bytes]) -> str | None:
    """The unfinished cache entry that `process` has open."""
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            if (path := os.readlink(descriptor)).endswith(".tmp"):
                return path
    return None


def _kill_within_an_entry(victim: subprocess.Popen[bytes], spared: int) -> bool:
    """Lets it begin `spared` entries first. False if it ended before, or finished that one."""
    seen, deadline = set(), time.monotonic() + _PATIENCE
    while victim.poll() is None and time.monotonic() < deadline:
        if draft := _draft(victim):
            seen.add(draft)
            if len(seen) > spared:
                victim.send_signal(signal.SIGSTOP)
                hit = _draft(victim) is not None
                victim.kill()
                return hit
        time.sleep(0.0005)
    return False


def _round(folder: Path, spared: int) -> bool:
    shutil.rmtree(files.cache(folder), ignore_errors=True)
    with contextlib.ExitStack() as stack, (folder / "indexing.log").open("ab") as log:

        def start() -> subprocess.Popen[bytes]:
            command = [sys.executable, "-m", __name__, folder]
            root = Path(__file__).parent.parent
            process = stack.enter_context(subprocess.Popen(command, cwd=root, stderr=log))
            stack.callback(process.kill)
            return process

        victim, *others = (start() for _ in range(_PROCESSES))
        hit = _kill_within_an_entry(victim, spared)
        # The last is the victim's successor, which meets whatever was left behind.
        for process in (*others, start()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE)
            if process.returncode != 0:
                raise SoakError(
                    f"An indexing process failed or hung:\n{Path(log.name).read_text()}"
                )
    return hit


def run(folder: Path, seed: int, _sources: list[str], scale: float) -> list[Finding]:
    files.write(folder)
    due, draw, hits, drafts = math.ceil(KILLS * scale), random.Random(seed), 0, 0
    for _ in range(10 * due):
        hits += _round(folder, draw.randrange(3))
        drafts += len(list(files.cache(folder).rglob("*.tmp")))
        if hits == due:
            break
    return [
        at_least("kills within an index, and then every row right", hits, due),
        exactly("unfinished entries left", drafts, 0),
    ]


if __name__ == "__main__":
    _check_rows(Path(sys.argv[1]))
