"""Many steps and epochs in the same processes, which must not grow."""

import math
from pathlib import Path

from . import gauges
from .audit import audit
from .job import Job
from .plan import ROUND, Plan
from .report import Finding, at_least, exactly

# Steps and whole epochs, by the number of clients.
# Of four, one passes votes on, and two get their slices from another.
LENGTHS = {1: (50_000, 500), 2: (20_000, 200), 4: (5_000, 50)}
# Rounds in which functions are traced, and pools and allocators fill.
WARM_UP = 4


def run(folder: Path, seed: int, sources: list[str], scale: float, clients: int) -> list[Finding]:
    steps, epochs = (math.ceil(count * scale) for count in LENGTHS[clients])
    per_round = len(sources) * (ROUND - 1)
    plan = Plan(seed, sources, clients, WARM_UP + math.ceil(epochs / per_round))
    with Job(folder, plan) as job:
        job.launch("long_run_client")
        for done in range(1, plan.rounds + 1):
            job.wait_for(f"round {done}", lambda done=done: gauges.samples_taken(folder) >= done)
        left = job.finish()
    totals = audit(folder, plan, uncounted_epochs=WARM_UP * ROUND)
    return [
        at_least("audited steps, after the warm-up", totals.steps, steps),
        at_least("whole epochs, after the warm-up", totals.whole_epochs, epochs),
        *gauges.growth(folder, WARM_UP),
        exactly("processes left", left, 0),
    ]
