"""Runs each benchmark in a process of its own, and ends in one table.

python -m benchmarks [NAME...] [--write]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .harness import HEADINGS, Result, show

NAMES = ("one_client", "cluster", "python_sources", "files", "files_at_scale", "resume", "scale")
DOCS = Path(__file__).parent.parent / "docs"


def run(name: str) -> list[Result]:
    print(f"Running {name}...", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        ended = subprocess.run(
            [sys.executable, "-m", f"benchmarks.{name}", figures],
            env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2"},
            capture_output=True,
            text=True,
            timeout=1800,
        )
        if ended.returncode:
            sys.exit(f"{ended.stdout}{ended.stderr}\nThe benchmark {name} failed.")
        return [Result(**fields) for fields in json.loads(figures.read_text())]


def write_table(results: list[Result]) -> None:
    lines = [HEADINGS, ["---"] * len(HEADINGS), *(result.cells() for result in results)]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    page = DOCS / "performance.md"
    page.write_text(re.sub(r"\| Workload \| Ours .*\n(\|.*\n)*", lambda _: table, page.read_text()))


def write_chart(results: list[Result]) -> None:
    """Each workload against its fastest peer."""
    from matplotlib.figure import Figure

    ratios: dict[str, tuple[float, str]] = {}
    for result in results:
        if result.speedup and result.unit == "ms":
            pair = (result.ratio, result.against)
            ratios[result.workload] = min(pair, ratios.get(result.workload, pair))
    figure = Figure(figsize=(9, 0.8 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    values = [ratio for ratio, _ in ratios.values()]
    bars = axes.barh(list(ratios), [value - 1 for value in values], left=1, color="#3b78b5")
    axes.bar_label(
        bars, [f"{r:.1f}x {peer}" if r >= 1 else "" for r, peer in ratios.values()], padding=3
    )
    for place, (ratio, peer) in enumerate(ratios.values()):
        if ratio < 1:
            axes.annotate(
                f"{ratio:.2f}x {peer}", (1, place), (3, 0), textcoords="offset points", va="center"
            )
    axes.set(xscale="log", xlim=(0.5, 100 * max(values)), xlabel="Speed-up over the fastest peer")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(y=0.01)
    axes.invert_yaxis()
    figure.savefig(DOCS / "performance.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(NAMES)}; by default all")
    parser.add_argument("--write", action="store_true", help="put the table and chart in the docs")
    args = parser.parse_args()
    if set(args.names) - set(NAMES) or (args.write and args.names):
        parser.error(f"give some of {', '.join(NAMES)}, or --write, which runs all")
    results: list[Result] = []
    try:
        for name in args.names or NAMES:
            results += run(name)
    finally:
        show(results)
    if args.write:
        write_table(results)
        write_chart(results)


if __name__ == "__main__":
    main()
