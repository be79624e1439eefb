"""Runs each benchmark in its own process, and exits with status 1 if a target is missed."""

import subprocess
import sys
from importlib import import_module

from benchmarks.common import NoDataError

NAMES = [
    "kernels",
    "audit",
    "scaling",
    "startup",
    "vqa",
    "sweep",
    "presets",
    "statistics",
    "blackbox",
    "pruning",
    "training",
    "adaptation",
    "coverage",
    "nothing_to_see",
    "gate",
    "leakage",
    "comparison",
    "large_sets",
    "redaction",
]


def run(name: str) -> bool:
    met = True
    try:
        for row in import_module(f"benchmarks.{name}").measure():
            target = f"{'at least' if row.at_least else 'at most'} {row.target:g}"
            print(
                f"{'met   ' if row.met else 'MISSED'} {row.work}: {row.value:.3g} ({target}; {row.detail})",
                flush=True,
            )
            met &= row.met
    except NoDataError as reason:
        print(f"not run: {name}: {reason}")
    return met


if __name__ == "__main__":
    names = sys.argv[1:] or NAMES
    if unknown := set(names) - set(NAMES):
        sys.exit(f"Unknown benchmarks {sorted(unknown)}: choose from {', '.join(NAMES)}.")
    if len(names) == 1:
        sys.exit(not run(names[0]))
    sys.exit(max([subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode for name in names]))
